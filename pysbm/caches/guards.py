"""Numba's and PyTensor's caches, mended before use and written by one process at a time."""

import atexit
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import event

from pysbm.caches.ledger import mend

_ROOM_BYTES = 2_000_000
_TURN_SECONDS = 30


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit``, with a cache on disk where one can be kept."""
    return lambda function: numba.njit(cache=bool(folder_for(function)), **options)(function)


def cfunc(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """``numba.cfunc``, with a cache on disk where one can be kept."""
    folder = folder_for(function)
    compiled = numba.cfunc(signature, cache=bool(folder), **options)(function)
    if folder and not compiled.cache_hits:
        _record(folder)  # A worker is killed when done, and cannot leave this to its exit.
    return compiled


def folder_for(function: Callable[..., Any]) -> Path | None:
    """Return where Numba keeps the code of this function and its neighbours, ready for use."""
    try:
        folder = Path(numba.njit(cache=True)(function).stats.cache_path)
    except RuntimeError:  # It found no place that it can write to.
        return None
    return folder if _guarded(folder) else None


@cache
def guard_pytensor() -> None:
    """Call this before PyTensor compiles anything."""
    from pytensor import config

    if not _guarded(config.base_compiledir / "numba", config.compiledir / "lazylinker_ext"):
        config.numba__cache, config.cxx = False, ""


@cache
def _guarded(*folders: Path) -> bool:
    """Mend the folders of one cache, and tell whether it can take new entries."""
    try:
        for folder in folders:
            folder.mkdir(exist_ok=True)
            mend(folder)
        with tempfile.TemporaryFile(dir=folders[0]) as probe:  # Free space says nothing of quotas.
            probe.write(bytes(_ROOM_BYTES))
    except OSError as error:
        warnings.warn(
            f"The cache of compiled code in {folders[0]} cannot be written ({error.strerror}), so"
            " every run compiles anew.",
            stacklevel=1,
        )
        return False
    atexit.register(_record, *folders)
    _TURNS.folders.add(folders[0])
    return True


def _record(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            mend(folder, accept_changes=True)


class _Turns(event.Listener):
    """Holds a folder's lock from the end of a compilation until its result has been saved.

    Numba numbers a function's signatures as it saves them. Two processes that save at once take
    the same number, and leave one signature with the code of the other for good.
    """

    def __init__(self) -> None:
        self.folders: set[Path] = set()
        self._held = ExitStack()

    def on_start(self, happened: event.Event) -> None:
        pass

    def on_end(self, happened: event.Event) -> None:
        self._held.close()
        if happened.kind == "numba:compile":
            stats = getattr(happened.data["dispatcher"], "stats", None)
            if stats and stats.cache_path and Path(stats.cache_path) in self.folders:
                lock = FileLock(Path(stats.cache_path, "pysbm.lock"), thread_local=False)
                with suppress(OSError, NotImplementedError):  # Some file systems have no locks.
                    self._held.enter_context(lock.acquire(_TURN_SECONDS, poll_interval=0.005))


_TURNS = _Turns()
event.register("numba:compile", _TURNS)
event.register("numba:compiler_lock", _TURNS)
