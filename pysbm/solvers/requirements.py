"""Checking a model's requirements against its drivers, before anything is compiled."""

from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from pysbm.errors import DataError, Problems
from pysbm.solvers.runs import Run
from pysbm.system import System
from pysbm.system.expressions import above, below, column_sum, evaluate, names_in
from pysbm.tables.forcing import Floats


def check_requirements(
    system: System, runs: Sequence[Run], values: Mapping[str, Any], *, at_rest: bool = False
) -> None:
    """Those that read pools, or parameters that are not plain numbers, are left to the solver."""
    problems, ends = Problems(DataError), np.cumsum([len(run.forcing.times) for run in runs])

    @cache
    def joined(name: str) -> Floats:
        return np.concatenate([run.forcing.drivers[name] for run in runs]).reshape(ends[-1], -1)

    for required in (each for each in system.requirements if each.at_rest == at_rest):
        condition = system.expand(required.condition)
        names = names_in(condition)
        given = {n: values[n] for n in names if isinstance(values.get(n), Real | np.ndarray)}
        drivers = [name for name in names if name not in given]
        if condition.has(above, below, column_sum) or set(drivers) - set(runs[0].forcing.drivers):
            continue
        given |= {name: joined(name) for name in drivers}
        with np.errstate(all="ignore"):
            holds = evaluate(condition, given, np)
        if np.all(holds):
            continue
        holds = np.ones((ends[-1], 1), dtype=bool) & holds
        rows = np.flatnonzero(~holds.all(axis=1))
        numbers, firsts = np.unique(np.searchsorted(ends, rows, "right"), return_index=True)
        for number, row in zip(numbers, rows[firsts], strict=True):
            run, layer = runs[number], np.argmin(holds[row])
            found = (
                f"{n} = {np.broadcast_to(v, holds.shape)[row, layer]:g}" for n, v in given.items()
            )
            place = run.name + f", layer {layer + 1}" * (holds.shape[1] > 1)
            if len(run.forcing.times) > 1:
                place += f", from {_moment(system, run, run.forcing.times[row - ends[number]])}"
            problems.add(
                f"{system.name} cannot run: {required.message} ({place}: {', '.join(found)}).",
                cause=repr(required.message),
            )
    problems.raise_all()


def _moment(system: System, run: Run, time: float) -> str:
    if run.clock is not None and run.clock.dated:
        return str(np.datetime_as_string(np.asarray(run.clock.from_model([time]))[0], unit="auto"))
    return f"{system.time_unit} {time:g}"
