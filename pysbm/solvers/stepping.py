"""Solving runs of any system at any times, whether or not it moves in fixed steps."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import sympy

from pysbm.solvers import regrid
from pysbm.solvers.problem import FEW_RUNS, Problem, is_tensor
from pysbm.solvers.request import TAKEN, WANTED, is_rate
from pysbm.solvers.runs import Run, Varying
from pysbm.solvers.settings import Solver
from pysbm.solvers.timelines import Integers, by_content
from pysbm.system import System
from pysbm.system.expressions import symbol
from pysbm.tables.forcing import Floats, Forcing

_STRETCH, _LEAST_STEPS = 64, 128


class Courses(NamedTuple):
    """Pools at every step of every run, known from another solve, and the edges between runs."""

    pools: Mapping[str, Any]
    firsts: Integers


def solve(
    system: System,
    solver: Solver,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    instants: Sequence[sympy.Expr],
    totals: Sequence[sympy.Expr] = (),
    unknowns: Sequence[str] = (),
    courses: Courses | None = None,
    **options: Any,
) -> list[Any]:
    """The instants, then the totals. ``options`` are those of ``Request``.

    Within a step of fixed length, rates are the step's own and totals grow evenly. Pools are those
    at its start in a model of fixed steps, and otherwise change evenly too.
    """
    step = solver.grid(system, options.get("at_rest", False))
    if step is None:
        return Problem(system, solver, runs, values, instants, totals, unknowns, **options).solve()

    is_implicit = system.step is None
    lasts = [run.times[-1] if len(run.times) else run.forcing.times[0] for run in runs]
    counts = [(last - run.forcing.times[0]) / step for run, last in zip(runs, lasts, strict=True)]
    is_plain = not (is_implicit or system.thickness or unknowns or options)
    in_stretches = is_plain and max(counts) >= _LEAST_STEPS
    if in_stretches and len(runs) > FEW_RUNS:
        # Outside a stretch, each reading of a rate works out its step a second time.
        is_dense = 2 * sum(len(run.times) for run in runs) > sum(counts)
        reads_rates = any(is_rate(system, instant) for instant in instants)
        in_stretches = is_dense and reads_rates and any(map(is_tensor, values.values()))
    lagging = [is_implicit and is_rate(system, instant) for instant in instants]

    @by_content
    def around(times: Floats, start: Floats) -> tuple[Floats, Integers, Integers, Floats]:
        """The steps to report, and for each time the ones before and after, and how far between."""
        steps = regrid.steps_before(times, start[0], step)
        share = (times - start) / step - steps
        share[share <= regrid.ROUNDING] = 0
        following = steps + (any(lagging) or (share > 0) * (is_implicit or bool(totals)))
        wanted, points = np.unique(np.r_[steps, following], return_inverse=True)
        return start + step * wanted, points[: len(steps)], points[len(steps) :], share

    forcings = regrid.stepped(system, [run.forcing for run in runs], step, lasts)
    on_grid, befores, afters, shares, first_point = [], [], [], [], 0
    for run, forcing in zip(runs, forcings, strict=True):
        start, changes = run.forcing.times[0], run.changes
        wanted, before, after, share = around(run.times, run.forcing.times[:1])
        if len(changes):
            changes = start + step * regrid.steps_before(changes, start, step)
        on_grid.append(replace(run, forcing=forcing, times=wanted, changes=changes))
        befores.append(first_point + before)
        afters.append(first_point + after)
        shares.append(share)
        first_point += len(wanted)
    before, after, share = np.concatenate(befores), np.concatenate(afters), np.concatenate(shares)
    if in_stretches:
        solved = _solve_in_stretches(system, solver, on_grid, values, instants, totals, courses)
    else:
        problem = Problem(system, solver, on_grid, values, instants, totals, unknowns, **options)
        solved = problem.solve()
    if len(before) == first_point and np.array_equal(before, after):
        return solved

    def between_steps(result: Any) -> Any:
        return result[before] + ((result[after] - result[before]).T * share).T

    return [
        *(
            result[after] if lags else between_steps(result) if is_implicit else result[before]
            for result, lags in zip(solved, lagging, strict=False)
        ),
        *map(between_steps, solved[len(instants) :]),
    ]


def _solve_in_stretches(
    system: System,
    solver: Solver,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    instants: Sequence[sympy.Expr],
    totals: Sequence[sympy.Expr],
    courses: Courses | None,
) -> list[Any]:
    """Solve runs whose rows are steps, several steps to a row. Totals are summed afterwards."""
    step, cut, places, points, firsts = system.step or 0.0, [], [], [], []
    length, course_rows = _STRETCH if len(runs) <= FEW_RUNS else 1, []
    step_count = slot_count = 0
    for number, run in enumerate(runs):
        start = run.forcing.times[0]
        wanted = np.rint((run.times - start) / step).astype(int)
        count = wanted.max(initial=0) + 1
        changes = np.rint((run.changes - start) / step).astype(int)
        edges = np.unique(np.r_[0, changes[changes < count], count])
        begins = np.concatenate([np.arange(a, b, length) for a, b in pairwise(edges)])
        ends = np.r_[begins[1:], count]
        steps = begins[:, None] + np.arange(length)
        taken = steps < ends[:, None]
        held = np.minimum(steps, ends[:, None] - 1)
        if courses and count > courses.firsts[number + 1] - courses.firsts[number]:
            courses = None  # A total within the record's last step reads one step past them.
        course_rows.append(held + (courses.firsts[number] if courses else 0))
        rows = np.minimum(held, len(run.forcing.times) - 1)
        drivers = {name: column[rows] for name, column in run.forcing.drivers.items()}
        drivers[TAKEN], drivers[WANTED] = taken, taken & np.isin(steps, wanted)
        forcing = Forcing(start + step * begins, start + step * count, drivers)
        cut.append(replace(run, forcing=forcing, times=start + step * ends))
        places.append(slot_count + np.flatnonzero(taken))
        points.append(step_count + wanted)
        firsts.append(np.full(len(wanted), step_count))
        step_count, slot_count = step_count + count, slot_count + taken.size
    place, point, first = map(np.concatenate, (places, points, firsts))
    asked = [sympy.Piecewise((instant, symbol(WANTED) > 0), (0, True)) for instant in instants]
    pools = courses.pools if courses else {}
    given = {name: Varying(course, np.concatenate(course_rows)) for name, course in pools.items()}
    problem = Problem(system, solver, cut, values, [*asked, *totals], stretch=length, courses=given)
    solved = problem.solve()

    def total(rates: Any) -> Any:
        taken = _picked(rates, place)
        before = taken.cumsum() - taken
        return (before[point] - before[first]) * step

    return [
        *(_picked(r, place[point]) for r in solved[: len(instants)]),
        *map(total, solved[len(instants) :]),
    ]


def _picked(vector: Any, places: Integers) -> Any:
    """A slice, where that serves, spares a gather and a scatter in every gradient."""
    if len(places) and (np.diff(places) == 1).all():
        return vector[places[0] : places[-1] + 1]
    return vector[places]
