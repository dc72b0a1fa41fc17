"""Refusing runs without inputs that no parameters can fit: empty, or respiring too much."""

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import sympy

from pysbm.calibration.efflux import RESPIRATION
from pysbm.calibration.measurements import REPLICATE, RUN, Measurement
from pysbm.calibration.simulation import Measured
from pysbm.calibration.simulator import Simulator
from pysbm.calibration.starts import TOTAL
from pysbm.errors import DataError, Problems
from pysbm.solvers.runs import initial_name
from pysbm.system.expressions import names_in, symbol
from pysbm.tables import Data
from pysbm.tables.forcing import Forcing
from pysbm.tables.problems import Key, listed
from pysbm.tables.units import integrated

if TYPE_CHECKING:
    from pysbm.calibration.plan import Plan


def check_carbon(plan: "Plan", measured: Measured) -> None:
    """Refuse runs that start empty for want of inputs, or respire more than they hold."""
    problems, fixed = Problems(), _fixed_by_run(plan)
    at_rest = plan.start.start.method in ("steady", "periodic")
    spinups = plan.forcings.spinups if at_rest and RESPIRATION in plan.simulator.outputs else {}
    if empty := sorted(_closed_runs(plan.simulator, spinups, fixed)):
        sites = listed(dict.fromkeys(site for site, _ in empty))
        advice = "Give the inputs, or starting pools such as initial = {'total': 'carbon'}."
        if plan.start.start.stock:
            inputs = listed(names_in(plan.simulator.inputs)) or "a flux from outside"
            advice = (
                "If none does during the run either, as in a bare fallow, say what entered before "
                "it in spin-up drivers, such as spinup = { plant_carbon = 1 }. Otherwise say where "
                f"it enters, which depends on {inputs}. Any positive input will do: the stock sets "
                "its size."
            )
        problems.add(
            f"No carbon enters{f' at {sites}' * bool(empty[0][0])}, so a steady start would be "
            f"empty. {advice}"
        )
    for measurement, rows in measured:
        with problems.noted(measurement.name):
            _check_jars(measurement, rows, plan.simulator, plan.data, plan.forcings.runs, fixed)
    problems.raise_all()


def _fixed_by_run(plan: "Plan") -> dict[Key, dict[str, float]]:
    """Return the values that are not sampled, with the starting carbon as the total."""
    pools = [initial_name(pool) for pool, state in plan.simulator.pools.items() if state.is_mass]
    parts = [p for p in (*pools, TOTAL) if p in plan.declared] if TOTAL in plan.declared else pools
    fixed = {}
    for period, *key in plan.simulation.periods[RUN].drop_duplicates().itertuples():
        own = plan.parameters.prior.constants | {n: v[period] for n, v in plan.local.items()}
        known = plan.start.start.method == "given" and set(parts) <= own.keys()
        fixed[key[0], key[1]] = own | {TOTAL: sum(own[p] for p in parts) if known else np.inf}
    return fixed


def _check_jars(
    measurement: Measurement,
    rows: pd.DataFrame,
    simulator: Simulator,
    data: Data,
    forcings: Mapping[tuple[str, str], Forcing],
    fixed: Mapping[tuple[str, str], Mapping[str, float]],
) -> None:
    """Compare what each run without inputs has respired with what it started with.

    ``fixed`` holds, by site and series, every value that is not sampled. Its ``initial_total`` is
    the carbon at the start, or infinite if that is not known.
    """
    if measurement.expression != symbol(RESPIRATION) or measurement.control is not None:
        return
    unit = measurement.unit and integrated(measurement.unit, simulator.time_unit)
    excesses: dict[str, str] = {}
    closed = _closed_runs(simulator, forcings, fixed)
    for key, (respired, margin) in _respired(measurement, rows).iterrows():
        if key not in closed:
            continue
        held = min(fixed[key][TOTAL], data.carbon_stock(key[0], unit) or np.inf)
        if respired - margin > held * (1 + 1e-9):
            name = repr(key[0]) if key[0] else "the jar"
            excesses.setdefault(key[0], f"{name} ({respired:.4g} of {held:.4g})")
    if excesses:
        raise DataError(
            f"More carbon is respired than the soil holds{f', in {unit}' * bool(unit)}: "
            f"{', '.join(excesses.values())}. Check the unit: is it CO2 or C, and per gram of "
            "soil or of soil carbon?"
        )


def _respired(measurement: Measurement, rows: pd.DataFrame) -> pd.DataFrame:
    """Return for each run the least carbon that its rows imply, and how much may be noise."""
    rows = rows.sort_values("at", kind="stable")
    amount, sd = rows["value"] / rows["scale"], rows["sd"].fillna(0) / rows["scale"]
    by = [rows[column] for column in REPLICATE]
    if measurement.kind == "instant":
        # Between two readings the rate is taken as the lower of them.
        duration = rows["at"].groupby(by).diff().fillna(0)
        amount, sd = np.fmin(amount, amount.groupby(by).shift()) * duration, sd * duration
    elif measurement.kind == "mean":
        duration = rows["at"] - rows["begin"]
        amount, sd = amount * duration, sd * duration
    # Respiration cannot be negative, so negative amounts measure the noise.
    noise = np.hypot(sd, amount.clip(upper=0))
    each = pd.DataFrame(
        {"respired": amount.groupby(by).sum(), "margin": 3 * noise.groupby(by).max()}
    )
    return each.groupby(RUN).mean()


def _closed_runs(
    simulator: Simulator, forcings: Mapping[Key, Forcing], fixed: Mapping[Key, Mapping[str, float]]
) -> set[Key]:
    """Return the runs that no carbon can enter, whatever the sampled parameters are."""
    inputs, closed = simulator.inputs, set()
    names = names_in(inputs)

    @cache
    def vanishes(nothing: tuple[str, ...]) -> bool:
        return inputs.xreplace({symbol(name): sympy.Integer(0) for name in nothing}) == 0

    for key, forcing in forcings.items():
        nothing = tuple(
            name
            for name in names
            if not np.any(forcing.drivers.get(name, fixed[key].get(name, 1)))
            or name in forcing.events
        )
        if vanishes(nothing) and not any(amounts.any() for _, amounts in forcing.events.values()):
            closed.add(key)
    return closed
