"""Solving runs of any system at any times, whether or not it moves in fixed steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy

from pysbm.solvers import regrid
from pysbm.solvers.problem import Problem
from pysbm.solvers.runs import Run
from pysbm.solvers.settings import Solver
from pysbm.system import System


def solve(
    system: System,
    solver: Solver,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    instants: Sequence[sympy.Expr],
    totals: Sequence[sympy.Expr] = (),
    unknowns: Sequence[str] = (),
) -> list[Any]:
    """The instants, then the totals.

    Within a fixed step, pools are those at its start and rates are its own, so totals grow evenly.
    """
    if (step := system.step) is None:
        return Problem(system, solver, runs, values, instants, totals, unknowns).solve()

    on_grid, points, overshoots, first_point = [], [], [], 0
    for run in runs:
        start = run.forcing.times[0]
        snapped = start + step * regrid.steps_before(run.times, start, step)
        times, point = np.unique(snapped, return_inverse=True)
        forcing = regrid.in_steps(system, run.forcing, step, run.times.max(initial=start))
        changes = start + step * regrid.steps_before(run.changes, start, step)
        on_grid.append(replace(run, forcing=forcing, times=times, changes=changes))
        points.append(first_point + point)
        overshoots.append(run.times - snapped)
        first_point += len(times)
    point, overshoot = np.concatenate(points), np.concatenate(overshoots)
    if (overshoot <= regrid.ROUNDING * step).all() and len(point) == first_point:
        return Problem(system, solver, on_grid, values, instants, totals, unknowns).solve()

    solved = Problem(
        system, solver, on_grid, values, [*instants, *totals], totals, unknowns
    ).solve()
    results = [result[point] for result in solved]
    rates, sums = results[len(instants) :][: len(totals)], results[len(instants) + len(totals) :]
    grown = [total + (rate.T * overshoot).T for total, rate in zip(sums, rates, strict=True)]
    return results[: len(instants)] + grown
