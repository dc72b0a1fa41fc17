"""Running a command in a folder of its own, so that neither outlives the run."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from pysbm.outside import warden
from pysbm.outside.programs import RunFailed

_SHOWN_BYTES = 400


@cache
def start_warden() -> subprocess.Popen[bytes]:
    """Workers that are forked after this call share the one warden."""
    return subprocess.Popen(
        [sys.executable, "-I", "-S", warden.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    )


def _tell_warden(folder: Path, owner: int, command: int = 0) -> None:
    pipe = start_warden().stdin
    assert pipe is not None
    pipe.write(json.dumps([str(folder), owner, command]).encode() + b"\n")


@contextmanager
def working_folder() -> Iterator[Path]:
    temporary = tempfile.TemporaryDirectory(prefix="pysbm-run-", ignore_cleanup_errors=True)
    folder = Path(temporary.name)
    try:
        _tell_warden(folder, os.getpid())
        yield folder
    finally:
        temporary.cleanup()
        _tell_warden(folder, 0)


def execute(arguments: Sequence[str], folder: Path, time_limit: float) -> None:
    """Run to the end or to the limit, with no shell. Whatever it started is then killed."""
    with tempfile.TemporaryFile() as printed:
        try:
            process = subprocess.Popen(
                arguments,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=printed,
                stderr=printed,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise RunFailed("could not be started", str(error)) from None
        try:
            _tell_warden(folder, os.getpid(), process.pid)
            status = process.wait(time_limit)
        except subprocess.TimeoutExpired:
            raise RunFailed.overdue(time_limit) from None
        finally:
            warden.end_with_children(process.pid)
            process.wait()
            _tell_warden(folder, os.getpid())
        if status:
            printed.seek(max(0, printed.seek(0, os.SEEK_END) - _SHOWN_BYTES))
            last_words = " ".join(printed.read().decode(errors="replace").split())
            cause = f"ended with status {status}"
            if status < 0:
                cause = f"was ended by a signal ({signal.strsignal(-status)})"
            raise RunFailed(cause, last_words)
