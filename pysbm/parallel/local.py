"""Work spread over processes on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import cloudpickle

from pysbm.errors import PysbmError
from pysbm.parallel.faults import portable


def run_in_processes(function: Callable, items: Sequence, count: int) -> Iterator:
    # A fork copies the locks of other threads, but not the threads that would release them.
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    work = (function, items) if can_fork else cloudpickle.dumps((function, items))
    waiting = iter(range(len(items)))
    processes = {}
    try:
        for _ in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, work), daemon=True)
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


def _serve(connection: Any, work: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    function, items = cloudpickle.loads(work) if isinstance(work, bytes) else work
    while True:
        index = connection.recv()
        try:
            result = function(items[index])
            sys.stdout.flush()  # Workers are killed when done, which would lose buffered text.
            connection.send_bytes(cloudpickle.dumps((result, None)))
        except Exception as error:
            connection.send((None, portable(error)))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
