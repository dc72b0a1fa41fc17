"""What a model was given, read from its recipe, so that it is what the model really saw."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pysbm.calibration.dependence import Arma
from pysbm.calibration.plan import Plan
from pysbm.calibration.recipe import Recipe
from pysbm.calibration.starts import TOTAL
from pysbm.calibration.summaries import Summary
from pysbm.outside import OutsideSimulator
from pysbm.plots.style import typeset
from pysbm.report.parts import Grid, readable
from pysbm.tables.problems import counted

_STARTS = {
    "given": "From a given state",
    "steady": "At rest under the mean of the {} drivers",
    "periodic": "In the cycle reached by repeating the {} drivers ({})",
    "spinup": "After a spin-up under the {} drivers",
}
_KINDS = {
    "instant": "at an instant",
    "mean": "as a mean over each interval",
    "total": "as a total over each interval",
    "cumulative": "as the increments of a cumulative series",
}


@dataclass(frozen=True)
class Given:
    facts: list[tuple[str, str]]
    drivers: Grid
    fixed: Grid


def given(recipe: Recipe) -> Given:
    plan = recipe.plan
    constants = {
        name: value
        for name, value in plan.parameters.prior.constants.items()
        if name in plan.declared or name in recipe.fixed
    }
    declared = [plan.declared.get(name) for name in constants]
    fixed = pd.DataFrame(
        {
            "Name": list(constants),
            "Value": [f"{value:.10g}" for value in constants.values()],
            "Unit": [each and each.unit for each in declared],
            "Set by": [_setter(name, recipe) for name in constants],
            "Meaning": [each and each.description for each in declared],
        }
    )
    drivers = pd.DataFrame(_drivers(plan), columns=["Driver", "Values", "Unit", "From the tables"])
    return Given(list(facts(recipe)), Grid.of(drivers, 4), Grid.of(fixed, 5, most=200))


def _setter(name: str, recipe: Recipe) -> str:
    if name in (recipe.estimated or ()):
        return "a first fit"
    return "model" if name in recipe.simulator.parameters and name not in recipe.fixed else "study"


def facts(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Say how the model runs, starts and meets the observations, defaults included."""
    plan, simulator = recipe.plan, recipe.simulator
    sites = counted(plan.rows["site"].nunique(), "site")
    yield "Runs", f"{counted(len(plan.forcings.runs), 'simulation')} at {sites}."
    pace = "continuous" if simulator.step is None else f"steps of {simulator.step:g}"
    tables = "dates" if plan.clock.dated else f"{plan.data.time_unit or simulator.time_unit}s"
    yield "Time", f"In {simulator.time_unit}s, {pace}. The tables give {tables}."
    yield "Start", _start(plan) if simulator.pools else "The simulator's own."
    for variable, rows in plan.slices.items():
        yield (
            variable,
            f"{_measured(plan, variable, rows.stop - rows.start)} {_errors(plan, variable)}",
        )
    for name, how in plan.variations.items():
        causes = [*(":".join(term) for term in how.terms), *how.covariates]
        scale = ", by a normal distribution in its own unit" * how.natural
        yield name, f"Varies with {' and '.join(causes)}{scale}."
    if plan.local:
        yield "From the tables", f"{'; '.join(_source(plan, name) for name in plan.local)}."
    if isinstance(simulator, OutsideSimulator):
        yield "Simulator", f"Outside pysbm: {simulator.described['runs']}"
    elif simulator.step is None:
        solver = simulator.to_dict()["solver"]
        settings = (f"{key} {value}" for key, value in solver.items() if value is not None)
        yield "Solver", f"{', '.join(settings).removeprefix('method ')}."


def _source(plan: Plan, name: str) -> str:
    source = plan.start.sources.get(name, name)
    if source in plan.sites:
        return f"{name} is the column {source} of the sites table"
    return f"{name} is the {plan.used[name]['variable'].iloc[0]} observed at the start"


def _start(plan: Plan) -> str:
    start = plan.start.start
    method, unit, cycle = start.method, plan.simulator.time_unit, ""
    if method == "periodic" or (method == "steady" and vars(plan.simulator)["system"].seasonal):
        passes = (plan.forcings.spinups or plan.forcings.runs).values()
        length = max(forcing.end - forcing.times[0] for forcing in passes)
        # Constants have no cycle.
        method = "periodic" if math.isfinite(length) else "steady"
        cycle = f"{length:,.4g} {unit}{'' if length == 1 else 's'}"
    words = _STARTS[method].format("spin-up" if plan.data.has_spinup else "run's own", cycle)
    if TOTAL in plan.start.parameters:
        words += f", the pools sharing {TOTAL}"
    if start.span:
        words += f" of the first {start.span:,.6g} {unit}s"
    if start.duration:
        words += f", for {start.duration:,.6g} {unit}s"
    elif start.method == "spinup":
        words += f", repeated {counted(start.cycles, 'time')}"
    words += f", of the series {plan.reference}" * bool(plan.reference)
    if start.stock:
        words += f", with inputs scaled to the measured {start.stock}"
        words += " before the run only" if plan.data.has_spinup else ", in the run too"
    if used := len({identity for rows in plan.used.values() for identity in rows.index}):
        words += f". Not scored, as they set the start: {counted(used, 'observation')}"
    return f"{words}."


def _measured(plan: Plan, variable: str, count: int) -> str:
    measurement = plan.measurements[variable]
    words = f"{counted(count, 'observation')} of {measurement.expression}"
    words += f" ({typeset(measurement.unit) or 'no unit'} in the model)" * bool(measurement.unit)
    if isinstance(measurement, Summary):
        words += f" as its {measurement.statistic.replace('_', ' ')}, over the days observed"
    elif plan.rows["time"].iloc[plan.slices[variable]].isna().all():
        words += " in the starting state"
    else:
        words += f" {_KINDS.get(measurement.kind, f'as the {measurement.kind} of each interval')}"
    if measurement.column is not None:
        words += f", and as the {measurement.column.how} over each depth interval"
    if measurement.control is not None:
        relation = "divided by" if measurement.contrast == "ratio" else "less"
        words += f", {relation} that of the series {measurement.control}"
    output = vars(plan.simulator)["system"].outputs.get(str(measurement.expression))
    if output and output.description:
        words += f". That is: {output.description.removesuffix('.')}"
    return f"{words}."


def _errors(plan: Plan, variable: str) -> str:
    errors = plan.errors[variable]
    sizes = {
        "the sd column": errors.known.any() and not errors.relative,
        f"an sd of {errors.relative:g} times each value"
        + f" (at least {errors.floor:g})" * bool(errors.floor): errors.relative,
        "an unknown sd": errors.unknown.any(),
        "an sd that follows the season": errors.seasonal,
        "an sd in proportion to the value": errors.proportional,
        f"an {errors.replicate_effects} for each replicate".replace("an f", "a f"): (
            errors.replicate_effects
        ),
    }
    size = " and ".join(words for words, applies in sizes.items() if applies)
    order = "autocorrelated" if errors.correlated else "independent"
    if isinstance(errors.chains, Arma):
        order = f"ARMA({errors.chains.p}, {errors.chains.q})"
    family = type(errors.family).__name__.removeprefix("Rounded")
    words = f"Errors are {order} and {family}, with {size}."
    return words + f" A systematic factor scales the {errors.systematic}." * bool(errors.systematic)


def _drivers(plan: Plan) -> Iterator[tuple[str, str, str | None, str]]:
    runs, units = list(plan.forcings.runs.values()), plan.data.units
    origins = plan.data.origins(plan.simulator.drivers)
    for name, need in plan.simulator.drivers.items():
        values = [run.drivers[name].ravel() for run in runs if name in run.drivers]
        if values:
            low, high = (f"{f(np.concatenate(values)):.6g}" for f in (np.min, np.max))
            yield name, low if low == high else f"{low} to {high}", need.unit, origins[name]
    for name, need in plan.simulator.events.items():
        amounts = np.concatenate(
            [run.events[name][1] for run in runs if name in run.events] or [np.empty(0)]
        )
        total = f"{counted(len(amounts), 'event')}, {readable(amounts.sum())} in all"
        yield name, total, need.unit, f"events, in {units.get(name, 'no unit')}"
