"""The one seam to local cores."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from numbers import Integral
from typing import Any

from pysbm.errors import PysbmError


def available_cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_all[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """Call ``function`` on each item in worker processes, and yield results as they finish.

    Workers are forked on Linux, so they start with everything imported and compiled so far.
    Elsewhere, or while other threads are running, they are spawned: the function and items must
    then be picklable, and a script must call this under ``if __name__ == "__main__":``.

    The first error is raised here. It, Ctrl-C, leaving the loop early and the death of this
    process each stop all workers.

    Parameters
    ----------
    workers
        The most processes to use; by default one per core. With one worker or one item, or
        inside a worker, the calls are made in this process.
    """
    if workers is not None and (not isinstance(workers, Integral) or workers < 1):
        raise PysbmError(f"workers must be a whole number of at least 1, not {workers!r}.")
    items = list(items)
    count = min(workers or available_cores(), len(items))
    if count <= 1 or multiprocessing.current_process().daemon:
        return (function(item) for item in items)
    return _run_in_processes(function, items, count)


def _run_in_processes(function: Callable, items: Sequence, count: int) -> Iterator:
    # A fork copies the locks of other threads, but not the threads that would release them.
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    waiting = iter(range(len(items)))
    processes = {}
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, function, items), daemon=True)
            process.start()
            processes[ours] = process
            theirs.close()
            ours.send(next(waiting))
        busy = list(processes)
        while busy:
            finished: list[Any] = wait(busy)
            for connection in finished:
                result = _receive(connection, processes[connection])
                if (index := next(waiting, None)) is None:
                    busy.remove(connection)
                else:
                    connection.send(index)
                yield result
    finally:
        for process in processes.values():
            process.kill()
        for connection, process in processes.items():
            process.join()
            connection.close()


def _receive(connection: Any, process: Any) -> Any:
    try:
        result, error = connection.recv()
    except (EOFError, ConnectionError):
        process.join()
        raise PysbmError(
            f"A worker process ended without a result (exit code {process.exitcode}). It may have"
            " run out of memory: use fewer workers. In a script, start the work under"
            " `if __name__ == '__main__':`."
        ) from None
    if error is not None:
        raise error
    return result


def _serve(connection: Any, function: Callable, items: Sequence) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        index = connection.recv()
        try:
            result = function(items[index])
            sys.stdout.flush()  # Workers are killed when done, which would lose buffered text.
            connection.send((result, None))
        except Exception as error:
            connection.send((None, _portable(error)))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _portable(error: Exception) -> Exception:
    """Return the error with its traceback as a note, in a form that reaches the parent."""
    trace = "".join(traceback.format_exception(error))
    try:
        error = ForkingPickler.loads(ForkingPickler.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a worker process:\n{trace}")
    return error
