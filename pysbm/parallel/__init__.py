"""The one seam to local cores, or to a Dask cluster."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral

from pysbm.errors import PysbmError
from pysbm.parallel import cluster, local
from pysbm.parallel.cluster import on_cluster
from pysbm.parallel.faults import portable

__all__ = ["available_cores", "available_workers", "is_local", "on_cluster", "portable", "run_all"]


def available_cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_workers() -> int:
    """Return how many calls ``run_all`` can make at once, for work that is dealt in batches."""
    client = cluster.CLIENT.get()
    return available_cores() if client is None else max(len(client.nthreads()), 1)


def is_local() -> bool:
    """Tell whether ``run_all`` works on this machine, and so with this machine's files."""
    return cluster.CLIENT.get() is None


def run_all[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """Call ``function`` on each item in worker processes, and yield results as they finish.

    Workers are forked on Linux, so they start with everything imported and compiled so far.
    Elsewhere, or while other threads are running, they are spawned: a script must then call
    this under ``if __name__ == "__main__":``.

    Within ``on_cluster``, the calls go to that cluster instead.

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
    client, count = cluster.CLIENT.get(), min(workers or available_cores(), len(items))
    if client is not None and workers != 1 and len(items) > 1:
        return cluster.run_on(client, function, items, workers or len(items))
    if count <= 1 or multiprocessing.current_process().daemon or cluster.IN_WORKER.get():
        return (function(item) for item in items)
    return local.run_in_processes(function, items, count)
