"""A time limit on Python code that runs in this process."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class Overdue(BaseException):
    """Not an ``Exception``, which the code that is being stopped might catch."""


def deadline(seconds: float) -> AbstractContextManager[None]:
    """Raise `Overdue` in the block once it has run this long."""
    # Only a signal also ends a wait. Windows has no alarm, and Dask runs tasks in other threads.
    if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread():
        return _by_signal(seconds)
    return _by_timer(seconds)


@contextmanager
def _by_signal(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise Overdue

    handler = signal.signal(signal.SIGALRM, ring)
    pending, interval = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if pending:  # The caller's own alarm carries on.
            signal.setitimer(signal.ITIMER_REAL, max(pending - (seconds - left), 1e-6), interval)


@contextmanager
def _by_timer(seconds: float) -> Iterator[None]:
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Overdue)
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
