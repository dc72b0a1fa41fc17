import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm.errors import PysbmError, SolverError

posix = pytest.mark.skipif(os.name != "posix", reason="looks for processes by their ids")
PYTHON = [sys.executable, "-I", "-S"]
WRITE = "open('results.csv', 'w').write"


def script(code, *arguments, **settings):
    settings = {"parameters": {"k": 0.1}, "outputs": ["y"], **settings}
    return pysbm.OutsideModel("script", command=[*PYTHON, "-c", code, *arguments], **settings)


def has_ended(process):
    for _ in range(200):
        try:
            os.kill(process, 0)
            if Path(f"/proc/{process}/stat").read_text().split()[2] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.05)
    return False


def sleeper(record, time_limit):
    """A command that starts a child, notes both ids and its folder, and never ends."""
    code = (
        "import os, subprocess, sys, time\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'])\n"
        "print(os.getpid(), child.pid, os.getcwd(), file=open('note', 'w'), flush=True)\n"
        "__import__('shutil').copy('note', sys.argv[1] + '~')\n"
        "os.rename(sys.argv[1] + '~', sys.argv[1])\n"
        "time.sleep(60)"
    )
    return script(code, record, time_limit=time_limit)


def test_a_function_is_given_dates_sites_converted_drivers_and_events():
    seen = {}

    def simulate(parameters, drivers):
        seen[drivers.attrs["site"]] = drivers
        return {"y": parameters["k"] * drivers["rain"].cumsum()}

    model = pysbm.OutsideModel(
        "bucket",
        simulate,
        parameters={"k": 1},
        drivers={"rain": "cm/day"},
        events={"manure": "g C/m2"},
        outputs=["y"],
    )
    days = pd.date_range("2020-02-27", periods=4)
    run = model.simulate(
        days[[1, 3]],
        {"k": [1, 2]},
        drivers={"time": days, "rain": [10, 20, 0, 40]},
        events={"time": ["2020-02-29"], "event": "manure", "amount": 1.0, "site": "b"},
        sites={"site": ["a", "b"]},
        units={"rain": "mm", "manure": "t C/ha"},
    )
    np.testing.assert_allclose(run["y"], [[3, 7], [6, 14]])
    assert list(seen["a"]["date"]) == list(days)
    np.testing.assert_allclose(seen["a"]["manure"], 0)
    np.testing.assert_allclose(seen["b"]["manure"], [0, 0, 100, 0])


def test_without_steps_a_function_is_asked_for_the_very_times():
    model = pysbm.OutsideModel("line", lambda p, d: {"y": 2 * d["time"]}, outputs=["y"], step=0)
    np.testing.assert_allclose(model.simulate([0.25, 1e6])["y"], [0.5, 2e6])


def test_a_command_gets_copies_of_its_files_with_the_templates_filled(tmp_path):
    (tmp_path / "site/in").mkdir(parents=True)
    original = b"d\xe9composition\r\n{{k:8.3f}} {{ k }}\r\n"
    (tmp_path / "site/in/fix.100").write_bytes(original)
    (tmp_path / "site/notes.txt").write_text("7")
    code = (
        "text = open('in/fix.100', 'rb').read()\n"
        "assert text == b'd\\xe9composition\\r\\n   0.333 0.3333333333333333\\r\\n', text\n"
        f"{WRITE}('y\\n' + open('notes.txt').read())\n"
        "open('notes.txt', 'w').write('spoilt')"
    )
    model = script(code, files=["site"], templates=["in/fix.100"], home=tmp_path)
    assert model.simulate([0], {"k": 1 / 3})["y"] == 7
    assert (tmp_path / "site/notes.txt").read_text() == "7"
    assert (tmp_path / "site/in/fix.100").read_bytes() == original


def test_a_site_name_reaches_the_command_as_one_plain_argument():
    name = "plot 1; $HOME's *"
    code = f"import sys; assert sys.argv[1:] == [{name!r}]; {WRITE}('y\\n1')"
    assert script(code, "{{site}}").simulate([0], sites={"site": [name]})["y"] == 1


def test_results_are_read_as_the_program_writes_them_and_matched_by_date():
    text = "Run 7\nyear doy  N2Oflux\n1999 365 9\n2000 2 5.0E-01\n2000 1 0.25\n"
    results = {"path": "out/nflux.out", "columns": {"y": "N2Oflux"}}
    model = script(f"open('out/nflux.out', 'w').write({text!r})", results=results)
    np.testing.assert_allclose(model.simulate(["2000-01-01", "2000-01-02"])["y"], [0.25, 0.5])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.exit('no soil file')", "ended with status 1 .no soil file.*k = 0.1"),
        ("pass", "left no results.*no such file"),
        (f"{WRITE}('time,y\\n0,1\\n1,1')", "missing or infinite.*time 2"),
        (f"{WRITE}('time,y\\n0,1\\n1,1\\n2,NaN')", "missing or infinite.*time 2"),
        (f"{WRITE}('time,y\\n0,1\\n1,1\\n2,******')", "left no results"),
        (f"{WRITE}('time,z\\n0,1\\n1,1\\n2,1')", "no numbers for y"),
        (f"{WRITE}('y\\n1\\n2')", "one y per row"),
        (f"{WRITE}('time,y\\n0,1\\n0.5,1\\n2,1')", "between its steps"),
        (f"{WRITE}('time,y\\n0,1\\n2,1\\n2,3')", "several results for one time"),
    ],
)
def test_a_run_without_whole_results_fails_with_its_cause(code, message):
    with pytest.raises(SolverError, match=message):
        script(code).simulate([0, 2])


def test_old_results_among_the_files_do_not_pass_for_new_ones(tmp_path):
    (tmp_path / "results.csv").write_text("y\n1")
    with pytest.raises(SolverError, match="left no results"):
        script("pass", files=[tmp_path]).simulate([0])


@posix
def test_the_time_limit_ends_a_command_and_its_children(tmp_path):
    with pysbm.outside.using() as tally, pytest.raises(SolverError, match="time limit of 2 s"):
        sleeper(tmp_path / "ids", 2).simulate([0])
    *processes, folder = (tmp_path / "ids").read_text().split(maxsplit=2)
    assert all(has_ended(int(process)) for process in processes)
    assert not Path(folder.strip()).exists()
    assert (tally.runs, tally.timed_out, tally.crashed) == (1, 1, 0)


@pytest.mark.parametrize("in_thread", [False, True])
def test_the_time_limit_stops_a_function_that_never_ends(in_thread):
    def run(parameters, drivers):
        while parameters["k"] > 1:
            with suppress(Exception):
                time.sleep(0.01)
        return {"y": drivers["time"]}

    model = pysbm.OutsideModel("f", run, parameters={"k": 2}, outputs=["y"], time_limit=0.3)
    with pysbm.outside.using() as tally, ThreadPoolExecutor(1) as thread:
        with pytest.raises(SolverError, match="time limit of 0.3 s"):
            thread.submit(model.simulate, [1]).result() if in_thread else model.simulate([1])
        assert model.simulate([1], {"k": 0})["y"] == 1
        time.sleep(0.35)  # The limit of a finished run interrupts nothing.
    assert (tally.runs, tally.timed_out, tally.crashed) == (2, 1, 0)


@posix
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_killed_worker_leaves_no_command_and_no_folder(tmp_path):
    model = sleeper(tmp_path / "ids", 60)
    worker = multiprocessing.get_context("fork").Process(target=model.simulate, args=([0],))
    worker.start()
    while worker.is_alive() and not (tmp_path / "ids").exists():
        time.sleep(0.05)
    worker.kill()
    worker.join()
    *processes, folder = (tmp_path / "ids").read_text().split(maxsplit=2)
    assert all(has_ended(int(process)) for process in processes)
    assert any(time.sleep(0.05) or not Path(folder.strip()).exists() for _ in range(100))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": "model -n 3"}, "No shell is used"),
        ({"command": ["./absent"]}, "no program './absent'"),
        ({"command": [*PYTHON, "{{kk}}"]}, "Did you mean 'k'"),
        ({"command": [*PYTHON, "{{k:10d}}"]}, "needs a format"),
        ({"command": PYTHON, "files": ["absent"]}, "no file or folder"),
        ({"command": PYTHON, "templates": ["fix.100"]}, "must be among files"),
        ({"command": PYTHON, "results": "../out.csv"}, "within the command's working folder"),
        ({"command": PYTHON, "results": "drivers.csv"}, "one of the command's inputs"),
        ({"command": PYTHON, "time_limit": 0}, "greater than 0"),
        ({"command": PYTHON, "timelimit": 5}, "Did you mean 'time_limit'"),
        ({"function": print, "files": ["x"]}, "Only a command has files"),
        ({"function": print, "drivers": ["date"]}, "reserved"),
        ({"function": print, "drivers": ["y"]}, "already has something named 'y'"),
        ({}, "needs a function or a command"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(settings, message):
    with pytest.raises(PysbmError, match=message):
        pysbm.OutsideModel("model", parameters={"k": 0.1}, outputs=["y"], **settings)


def test_the_digest_changes_with_the_code_and_its_files(tmp_path):
    def digest(model):
        return model.simulator().to_dict()["outside"]["digest"]

    def scaled(factor):
        return pysbm.OutsideModel("f", lambda p, d: {"y": factor * d["time"]}, outputs=["y"])

    (tmp_path / "soil.in").write_text("1")
    before = digest(script("pass", files=[tmp_path]))
    assert digest(script("pass", files=[tmp_path])) == before
    (tmp_path / "soil.in").write_text("2")
    assert digest(script("pass", files=[tmp_path])) != before
    assert digest(scaled(1)) == digest(scaled(1)) != digest(scaled(2))
