"""Starting pools that are computed: steady, periodic or spun up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy

from pysbm.errors import ModelError, unknown_name
from pysbm.solvers import regrid
from pysbm.solvers.assembly import can_settle
from pysbm.solvers.problem import Problem, is_tensor
from pysbm.solvers.request import INPUT_SCALE_NAME, STOCK_NAME, change_symbol
from pysbm.solvers.requirements import check_requirements
from pysbm.solvers.runs import Run, Start, Varying, initial_name
from pysbm.solvers.settings import Solver
from pysbm.solvers.stepping import Courses, solve
from pysbm.system import System
from pysbm.system.expressions import symbol
from pysbm.tables.forcing import Forcing


def solve_from(
    system: System,
    solver: Solver,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    start: Start,
    instants: Sequence[sympy.Expr],
    totals: Sequence[sympy.Expr],
    courses: Courses | None = None,
) -> tuple[list[Any], dict[str, Any]]:
    """The instants and then the totals, and whatever was computed to start the runs."""
    if start.method == "steady" and not start.stock and not totals and all(map(_rests, runs)):
        pools = system.pools
        wanted = [*instants, *map(symbol, pools)]
        found = steady_results(system, solver, runs, values, wanted)
        names = map(initial_name, pools)
        return found[: len(instants)], dict(zip(names, found[len(instants) :], strict=True))
    started = {}
    if start.method != "given":
        started = _computed_start(system, solver, runs, values, start)
        carried = [*map(initial_name, system.pools), *[INPUT_SCALE_NAME] * start.scale_run]
        values = {
            **values,
            **per_period({n: started[n] for n in carried if n in started}, runs),
        }
    if not instants and not totals:
        return [], started
    solved = solve(system, solver, runs, values, instants, totals, courses=courses)
    return solved, started


def _computed_start(
    system: System, solver: Solver, runs: Sequence[Run], values: Mapping[str, Any], start: Start
) -> dict[str, Any]:
    """``initial_<pool>`` for each run, and with a stock ``input_scale`` and ``initial_input``."""
    names, pools = [*map(initial_name, system.pools)], [*map(symbol, system.pools)]
    if start.method == "steady" and start.stock is None:
        return dict(zip(names, steady_results(system, solver, runs, values, pools), strict=True))
    before = _before(system, runs, start)
    values = _first_values(system, runs, values, 0.0 if start.method == "spinup" else 1.0)
    if start.method == "spinup":
        return dict(zip(names, solve(system, solver, before, values, pools), strict=True))
    is_checked = any(required.at_rest for required in system.requirements)
    means = regrid.at_rest(system, [run.forcing for run in before] * is_checked)
    resting = [run.under(mean, mean.times) for run, mean in zip(before, means, strict=False)]
    check_requirements(system, resting, values, at_rest=True)
    solver = _smooth(solver, start)
    found = _search(system, solver, before, values, start.stock)
    values |= per_period(found, before)
    if start.stock is not None:
        found["initial_input"] = _mean_input(system, solver, before, values)
    if is_checked:
        checked = solve(system, solver, resting, values, pools, at_rest=True)
        found |= zip(names, checked, strict=True)
    return found


def steady_results(
    system: System,
    solver: Solver,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    instants: Sequence[sympy.Expr],
    keeps_going: bool = False,
) -> list[Any]:
    """The instants at each run's steady state, under the time mean of its spin-up forcing."""
    start = Start("steady")
    before = _before(system, runs, start)
    solver, values = _smooth(solver, start), _first_values(system, runs, values, 1.0)
    if not keeps_going:
        check_requirements(system, before, values, at_rest=True)
    options: dict[str, Any] = {"at_rest": True, "keeps_going": keeps_going}
    if len(system.thickness) > 1 and system.step is None and not system.seasonal:
        settling = [_one_cycle(run) for run in before]
        problem = Problem(system, solver, settling, values, instants, **options)
        if can_settle(problem.request):
            return problem.solve()
    found = _search(system, solver, before, values, keeps_going=keeps_going)
    if list(instants) == [*map(symbol, system.pools)] and not system.requirements:
        return list(found.values())
    values |= per_period(found, before)
    return solve(system, solver, _at_start(before), values, instants, **options)


def _first_values(
    system: System, runs: Sequence[Run], values: Mapping[str, Any], guess: float
) -> dict[str, Any]:
    """The values of each run's first period, and a start for the pools that have none."""
    firsts = np.cumsum([0, *(run.periods for run in runs)])[:-1]
    first = {
        name: Varying(value.values, value.index[firsts]) if isinstance(value, Varying) else value
        for name, value in values.items()
    }
    for name, pool in system.pools.items():
        if pool.initial is None:
            first.setdefault(initial_name(name), guess)
    return first


def _smooth(solver: Solver, start: Start) -> Solver:
    """A search needs smooth results, which the libraries' solvers do not give."""
    if solver.method == "backward_euler" and start.method == "periodic":
        return solver
    return replace(solver, method="auto", step=None)


def _at_start(runs: Sequence[Run]) -> list[Run]:
    return [run.under(run.forcing, run.forcing.times[:1]) for run in runs]


def _search(
    system: System,
    solver: Solver,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    stock: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The pools that the runs leave unchanged, from a dense Jacobian."""
    names, pools = [*map(initial_name, system.pools)], [*map(symbol, system.pools)]
    first = solve(system, solver, _at_start(runs), values, pools, **options)
    guesses = dict(zip(names, first, strict=True))
    if system.step is None and all(run.times[0] == run.forcing.times[0] for run in runs):
        residuals = [change_symbol(pool) for pool in system.pools]
        solver = replace(solver, method="auto", step=None)
    else:
        runs = [_one_cycle(run) for run in runs]
        residuals = [pool - symbol(name) for pool, name in zip(pools, names, strict=True)]
    if stock is not None:
        if stock not in system.observable:
            raise ModelError(unknown_name("stock", stock, system.observable))
        guesses[INPUT_SCALE_NAME] = np.ones(len(runs))
        residuals.append(symbol(STOCK_NAME) - symbol(stock))
    values = {**values, **per_period(guesses, runs)}
    solved = solve(system, solver, runs, values, residuals, unknowns=list(guesses), **options)
    return dict(zip(guesses, solved, strict=True))


def per_period(per_run: Mapping[str, Any], runs: Sequence[Run]) -> dict[str, Varying]:
    """Give every period of a run that run's value, or its values by layer."""
    run_of = np.repeat(np.arange(len(runs)), [run.periods for run in runs])
    return {name: _by_run(value, run_of, len(runs)) for name, value in per_run.items()}


def _by_run(value: Any, run_of: Any, runs: int) -> Varying:
    if value.ndim == 1:
        return Varying(value, run_of)
    layers = value.type.shape[1] if is_tensor(value) else value.shape[1]
    return Varying(value.T.ravel(), run_of[:, None] + runs * np.arange(layers))


def _before(system: System, runs: Sequence[Run], start: Start) -> list[Run]:
    """The runs that set the starts of others, each with the one time at which it is read."""
    names = [f"the start of {run.name}" for run in runs]
    forcings = regrid.before_start(system, [run.spinup or run.forcing for run in runs])
    if start.method == "spinup":
        forcings = [_spinup_forcing(f, start, n) for f, n in zip(forcings, names, strict=True)]
    is_steady = start.method == "steady" and not system.seasonal
    still = [forcing for forcing in forcings if is_steady or forcing.end == math.inf]
    means = dict(zip(still, regrid.at_rest(system, still), strict=True))
    return [
        Run(name, means[f], f.times[:1] + (system.step or 0))
        if f in means
        else Run(name, f, np.array([f.end]))
        for name, f in zip(names, forcings, strict=True)
    ]


def _spinup_forcing(forcing: Forcing, start: Start, name: str) -> Forcing:
    first = forcing.times[0]
    if math.isfinite(forcing.end):
        forcing = regrid.until(forcing, first + (start.span or math.inf))
    elif span := start.duration or start.span:
        forcing = regrid.until(forcing, first + span)
    else:
        raise ModelError(
            f"A spin-up repeats a record of drivers, but {name} has constants. Give its length, as"
            ' in initial={"spinup": "500 years"}.'
        )
    covering = start.duration and math.ceil(
        start.duration / (forcing.end - first) - regrid.ROUNDING
    )
    return regrid.repeated(forcing, int(covering or start.cycles))


def _one_cycle(run: Run) -> Run:
    """Under constant drivers, a state that any span leaves unchanged is steady."""
    return run if run.times[0] > run.forcing.times[0] else run.under(run.forcing, run.times + 1)


def _mean_input(
    system: System, solver: Solver, runs: Sequence[Run], values: Mapping[str, Any]
) -> Any:
    cycles = [_one_cycle(run) for run in runs]
    lengths = np.array([run.times[0] - run.forcing.times[0] for run in cycles])
    return solve(system, solver, cycles, values, (), [system.carbon_input])[0] / lengths


def _rests(run: Run) -> bool:
    """Whether all that is wanted of a run is its start, under the constants that set it."""
    forcing = run.forcing
    is_constant = len(forcing.times) == 1 and not forcing.slopes and not forcing.events
    is_start = len(run.times) == 1 and run.times[0] == forcing.times[0]
    return is_constant and is_start and run.spinup is None and run.periods == 1
