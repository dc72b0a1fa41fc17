"""Damaged, unwritable and contested caches of compiled code. Each test has a cache of its own."""

import errno
import multiprocessing
import os
import runpy
import subprocess
import sys
import time

import numba
import pytest

from pysbm.caches import explained, guards, ledger
from pysbm.errors import PysbmError

SOURCE = """
from pysbm.caches import guards

@guards.njit()
def doubled(x):
    return x + x

@guards.njit()
def halved(x):
    return x / 2
"""
DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbled": lambda content: b"garbage" * 100,
    "holed": lambda content: content[:900] + bytes(200) + content[1100:],
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Returns two cached functions, as a new process would find them."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "functions.py").write_text(SOURCE)

    def start():
        guards._guarded.cache_clear()
        names = runpy.run_path(str(tmp_path / "functions.py"), run_name="__main__")
        return names["doubled"], names["halved"]

    return start


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_the_others_stay(start, tmp_path, damage, suffix):
    doubled, halved = start()
    assert (doubled(3), halved(3)) == (6, 1.5)
    [entry] = tmp_path.rglob(f"*doubled*.{suffix}")
    if damage == "holed":  # Only a checksum shows this, and it is recorded as a process ends.
        guards._record(entry.parent)
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    for hits in ([0, 1], [1, 1]):
        doubled, halved = start()
        assert (doubled(3), halved(3)) == (6, 1.5)
        assert [f.stats.cache_hits.total() for f in (doubled, halved)] == hits


def test_a_copied_cache_is_kept_but_not_one_with_a_damaged_ledger(start, tmp_path):
    start()[0](3)
    start()
    for entry in tmp_path.rglob("*.nb?"):
        os.utime(entry, (0, 0))
    for hits in (1, 0):
        doubled, _ = start()
        assert (doubled(3), doubled.stats.cache_hits.total()) == (6, hits)
        next(tmp_path.rglob(ledger.LEDGER)).write_text('{"half')


def test_a_damaged_c_module_goes_with_the_file_that_vouches_for_it(tmp_path):
    for name in ("module.so", "__init__.py"):
        (tmp_path / name).write_text("whole")
    ledger.mend(tmp_path)
    (tmp_path / "module.so").write_text("who")
    ledger.mend(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [ledger.LEDGER]


def test_a_full_cache_costs_only_time(start, tmp_path, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(guards, "tempfile", type("Full", (), {"TemporaryFile": full}))
    with pytest.warns(UserWarning, match="cache of compiled code .* .No space left"):
        doubled, _ = start()
    assert doubled(3) == 6
    assert not list(tmp_path.rglob("*.nb?"))


def compile_in_step(function, argument):
    replace = os.replace

    def slowly(source, target):
        """Be a slow disk, on which both processes reach the index together unless one waits."""
        if str(target).endswith(".nbi"):
            time.sleep(0.5)
        replace(source, target)

    os.replace = slowly
    function(argument)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_that_save_at_once_keep_each_signature_with_its_own_code(start):
    doubled, halved = start()
    halved(1)  # Numba is then ready, so both children compile at the same pace.
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=compile_in_step, args=(doubled, x)) for x in (3, 0.25)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()
    doubled, _ = start()
    doubled.compile((numba.int64,))
    doubled.compile((numba.float64,))
    assert (doubled(3), doubled(0.25), doubled.stats.cache_hits.total()) == (6, 0.5, 2)


def test_an_unguarded_cache_is_named_as_the_cause_and_other_errors_are_left(start, tmp_path):
    start()[0](3)
    doubled, _ = start()
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    with pytest.raises(PysbmError, match="cache of compiled code.*delete it"), explained():
        doubled(3)
    with pytest.raises(ZeroDivisionError), explained():
        _ = 1 / 0


@pytest.mark.parametrize(
    "call", [["-m", "pysbm", "check", "warming"], ["-c", "import pysbm; pysbm.fit"]]
)
def test_a_compiledir_that_cannot_be_made_is_called_a_cache(tmp_path, call):
    (tmp_path / "file").touch()
    flags = {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path.as_posix()}/file/below"}
    done = subprocess.run(
        [sys.executable, *call], env=os.environ | flags, capture_output=True, text=True
    )
    last = done.stderr.splitlines()[-1]
    assert done.returncode == 1
    assert "A cache of compiled code cannot be used" in last
    assert "file/below" in last.replace("\\", "/")
