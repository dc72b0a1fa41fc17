"""Means over a whole run, which a model may read from its first step on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from pysbm.errors import ModelError
from pysbm.solvers import regrid
from pysbm.solvers.problem import FEW_RUNS
from pysbm.solvers.runs import Run, Start
from pysbm.solvers.settings import Solver
from pysbm.solvers.starts import per_period, solve_from
from pysbm.solvers.stepping import Courses
from pysbm.system import System
from pysbm.system.expressions import names_in, symbol
from pysbm.tables.spelling import SECONDS, time_unit_name


def with_means(
    system: System, solver: Solver, runs: Sequence[Run], values: dict[str, Any], start: Start
) -> tuple[dict[str, Any], Courses | None]:
    """Add each mean to the values. The courses spare following the last one's pools again."""
    courses = None
    for name in system.means:
        found, courses = _mean(system, solver, runs, values, start, name)
        values = values | per_period({name: found}, runs)
    return values, courses


def _mean(
    system: System,
    solver: Solver,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    start: Start,
    name: str,
) -> tuple[Any, Courses | None]:
    expression = system.means[name].expression
    followed, start = _pools_behind(system, name, start)
    solve = partial(solve_from, _moving_only(system, followed), solver, values=values, start=start)
    # Constants have no record to average over, so a year of them stands in for one.
    year = max(SECONDS["year"] / SECONDS[time_unit_name(system.time_unit)], system.step or 0)
    forcings = [run.forcing for run in runs]
    begins = np.array([f.times[0] for f in forcings])
    ends = np.array([f.end if f.end < math.inf else f.times[-1] + year for f in forcings])
    step = None if start.stock or system.thickness else system.step
    # Under constants a run may go on beyond that year, and so beyond the pools' courses.
    is_covered = all(f.end < math.inf for f in forcings)
    if not (step and followed and is_covered and len(runs) <= FEW_RUNS):
        whole = [run.under(run.forcing, end) for run, end in zip(runs, ends[:, None], strict=True)]
        [total], _ = solve(whole, instants=(), totals=[expression])
        return total / (ends - begins), None

    steps = [regrid.step_edges(a, step, b)[:-1] for a, b in zip(begins, ends, strict=True)]
    whole = [run.under(run.forcing, times) for run, times in zip(runs, steps, strict=True)]
    [rates, *pools], _ = solve(whole, instants=[expression, *map(symbol, followed)], totals=())
    lengths = block_diag(*(np.diff(t, append=end) for t, end in zip(steps, ends, strict=True)))
    courses = Courses(dict(zip(followed, pools, strict=True)), np.cumsum([0, *map(len, steps)]))
    return (rates * lengths).sum(axis=1) / (ends - begins), courses


def _pools_behind(system: System, name: str, start: Start) -> tuple[list[str], Start]:
    """The pools that a mean reads, and the start without its stock if that does not scale them."""
    causes = system.reads(names_in(system.means[name].expression), through_time=True)
    scaled = (process.pools for process in system.processes if process.is_scaled)
    if start.stock and not all(map(causes.isdisjoint, scaled)):
        causes |= system.reads([start.stock], through_time=True)
    else:
        start = replace(start, stock=None)
    means = list(system.means)
    if waiting := causes.intersection(means[means.index(name) :]):
        raise ModelError(f"The run mean {name} depends, through the pools, on {min(waiting)}.")
    return [pool for pool in system.pools if pool in causes], start


def _moving_only(system: System, pools: Sequence[str]) -> System:
    """The other pools, and the requirements, wait for the solve in which the means are known."""
    processes = [
        replace(
            process,
            pools={name: gain * int(name in pools) for name, gain in process.pools.items()},
            downward=process.downward and process.pools.keys() <= {*pools},
            known=not process.is_scaled,
        )
        for process in system.processes
    ]
    assignments = [(name, new) for name, new in system.assignments if name in pools]
    return replace(system, processes=processes, assignments=assignments, requirements=[])
