"""Ctrl-C, a full disk, a damaged fit and a busy folder: one message each, and nothing lost."""

import errno
import shutil
from pathlib import Path

import pytest

import pysbm
from pysbm import study
from pysbm.errors import FitError
from pysbm.study import folder, tasks

COMMANDS = {
    "run": (["run", "jar.toml", "--out", "out", "--workers", 1], "out"),
    "predict": (["predict", "out", "--workers", 1, "--draws", 20], "out/predictions"),
    "priors": (["priors", "jar.toml", "--out", "priors"], "priors"),
}
FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def here(finished, tmp_path, monkeypatch):
    """A copy of the finished study, whose file no longer asks for a sweep or predictions."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished[0].parent, tmp_path, dirs_exist_ok=True)
    Path("jar.toml").write_text(Path("jar.toml").read_text().partition("[[sweep]]")[0])


def contents(place):
    files = Path(place).rglob("*.*")
    return {path.read_bytes() for path in files if path.suffix in (".nc", ".csv", ".html")}


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("name", "fault"),
    [("run", FULL), ("predict", KeyboardInterrupt()), ("priors", FULL)],
)
def test_a_second_run_that_is_stopped_loses_nothing(here, command, monkeypatch, name, fault):
    arguments, place = COMMANDS[name]
    if name != "run":
        assert command(*arguments)[0] == 0
    before = contents(place)
    monkeypatch.setattr(folder, "write_csv", failing(fault))
    status, output = command(*arguments)
    if fault is FULL:
        assert status.startswith(f"Error: Cannot write {Path(place)}")
        assert "No space left" in status
    else:
        assert status == 130
    assert f"results are kept in {Path(place, 'earlier')}" in output
    assert not Path(place, "report.html").exists()
    assert contents(place) == before


@pytest.mark.parametrize("name", COMMANDS)
def test_a_folder_in_use_is_refused(here, command, name):
    arguments, place = COMMANDS[name]
    with folder.Folder.locked(Path(place), []):
        assert "Another run is writing" in command(*arguments)[0]


def test_predicting_from_a_truncated_fit_names_it(here, command):
    Path("out/wrong.nc").write_bytes(Path("out/wrong.nc").read_bytes()[:50_000])
    assert "wrong.nc cannot be read as a saved fit" in command("predict", "out")[0]


def test_a_copy_that_fills_the_disk_can_be_made_again(tmp_path, command, monkeypatch):
    def fill(path, content):
        path.touch()
        if path.suffix == ".csv":
            raise FULL

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        assert ".csv: No space left" in command("new", "warming", tmp_path)[0]
    assert command("new", "warming", tmp_path)[0] == 0


@pytest.mark.parametrize(
    ("fault", "kept"),
    [(FitError("no score"), 2), (ZeroDivisionError(), 2), (KeyboardInterrupt(), 1)],
)
def test_draws_are_kept_whatever_stops_their_scoring(here, monkeypatch, fault, kept):
    fit = pysbm.load("out/decay.nc")
    monkeypatch.setattr(tasks, "sample", lambda *arguments, **options: fit)
    monkeypatch.setattr(tasks, "score", failing(fault))
    monkeypatch.setattr(tasks, "_WORTH_SAVING", -1 if kept == 1 else 10)
    checked = study.read("jar.toml")
    with pytest.raises(type(fault)):
        study.run(checked, "new", workers=1)
    assert len(list(Path("new").glob("*.nc"))) == kept
    assert pysbm.load("new/decay.nc")["posterior"].equals(fit["posterior"])
