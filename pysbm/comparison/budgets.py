"""Annual totals of any flux, with their intervals and their split into parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm import calibration
from pysbm.calibration.measurements import RUN, Measurement
from pysbm.calibration.plan import Plan
from pysbm.calibration.recipe import required_recipe
from pysbm.calibration.results import tail_probabilities
from pysbm.comparison.folds import Layout
from pysbm.comparison.pointwise import seed_of
from pysbm.errors import FitError, UnitError
from pysbm.system.expressions import symbol
from pysbm.tables.clock import DAY, to_axis
from pysbm.tables.spelling import SECONDS, time_unit_name
from pysbm.tables.units import conversion, convert, integrated, per_time

type Outputs = Mapping[str, Sequence[str]] | Sequence[str] | str | None

_USUAL_UNITS = ("g C m^-2", "g N m^-2")


def annual_budgets(
    fit: xr.DataTree,
    outputs: Outputs = None,
    *,
    unit: str | None = None,
    probability: float = 0.9,
    draws: int | None = None,
    random_seed: Any = None,
) -> pd.DataFrame:
    """Add up fluxes over each calendar year of a fit, on days with and without a measurement.

    The intervals are those of the model's flux. They leave out its misfit, which is given beside
    them.

    Parameters
    ----------
    outputs
        Fluxes, or a mapping from each to its parts: ``{"N2O": ["nitrified", "denitrified"]}``.
        By default those observed. An output that the model defines as a sum has its terms as parts.
    unit
        That of the totals. By default the model's own, or where its rates are not per unit of its
        time, ``"g C m-2"`` or ``"g N m-2"``.
    draws
        How many posterior draws to use. By default 1,000, or all if fewer.

    Returns
    -------
    pandas.DataFrame
        A row for each ``site, series, year, variable`` and ``part``, which is ``""`` for the whole:

        - ``mean``, ``median``, ``lower``, ``upper`` and ``unit`` of the total.
        - ``share``, ``share_lower``, ``share_upper``: a part over its whole, draw by draw.
        - ``days`` that the drivers cover, and whether that is the ``complete`` year.
        - ``observations``, and the ``misfit`` on them: modelled over observed, less 1.
    """
    plan, tails = required_recipe(fit).plan, tail_probabilities(probability)
    budgeted, years = read_outputs(plan, outputs, unit), _years(plan)
    seed = seed_of(fit) if random_seed is None else random_seed
    names = list(dict.fromkeys(name for units in budgeted.values() for name in units))
    predicted = calibration.predict(
        fit, years[[*RUN, "time", "end"]], names, totals=True, draws=draws, random_seed=seed
    )
    totals = predicted.sel(uncertainty="sites").isel(
        {name: ("row", predicted.indexes[name].get_indexer(years[name])) for name in RUN}
        | {"time": ("row", predicted.indexes["time"].get_indexer(years["end"], "nearest"))}
    )
    tables = []
    for variable, units in budgeted.items():
        drawn = {name: _by_draw(totals[name]) * scale for name, (scale, _) in units.items()}
        for name, values in drawn.items():
            part = "" if name == variable else name
            shares = values / drawn[variable] if part else values * np.nan
            table = years[[*RUN, "year"]].assign(variable=variable, part=part, mean=values.mean())
            table[["median", "lower", "upper"]] = values.quantile([0.5, *tails]).T
            table["unit"] = units[name][1]
            table[["share", "share_lower", "share_upper"]] = shares.quantile([0.5, *tails]).T
            tables.append(table.join(years[["days", "complete"]]))
    table = pd.concat(tables).merge(_misfits(fit), "left")
    table["observations"] = table["observations"].fillna(0).astype(int)
    table.attrs["failed_draws"] = predicted.attrs["failed_draws"]
    return table


def read_outputs(
    plan: Plan, outputs: Outputs, unit: str | None
) -> dict[str, dict[str, tuple[float, str]]]:
    """Return each whole and then its parts, with the scale and unit of their totals."""
    if outputs is None:
        sources = [m.source for m in plan.measurements.values() if m.control is None]
        outputs = [name for name in sources if _is_flux(plan, _measurement(plan, name))]
    if not isinstance(outputs, Mapping):
        names = [outputs] if isinstance(outputs, str) else outputs
        outputs = {name: _terms(plan, _measurement(plan, name)) for name in names}
    if not outputs:
        raise FitError("No flux is observed or asked for. Name the outputs to add up.")
    budgeted = {}
    for whole, parts in outputs.items():
        own = budgeted[whole] = {whole: _annual_unit(plan, whole, unit)}
        for part in [parts] if isinstance(parts, str) else parts:
            own[part] = _annual_unit(plan, part, own[whole][1] or None)
    return budgeted


def _by_draw(totals: xr.DataArray) -> pd.DataFrame:
    if totals.ndim > 2:
        raise FitError(f"{totals.name} has a value in each layer. Ask for its column_sum(...).")
    return pd.DataFrame(totals.transpose("draw", "row").to_numpy())


def _measurement(plan: Plan, name: str) -> Measurement:
    return plan.measurements.get(name) or Measurement.of_output(name, plan.simulator, plan.declared)


def _is_flux(plan: Plan, measurement: Measurement) -> bool:
    if measurement.unit:
        return bool(per_time(measurement.unit))
    return not measurement.expression.has(*map(symbol, plan.simulator.pools))


def _terms(plan: Plan, measurement: Measurement) -> list[str]:
    """Return the outputs that add up to this one, if the model defines it so."""
    expression, system = measurement.expression, getattr(plan.simulator, "system", None)
    if system and str(expression) in system.outputs:
        expression = system.outputs[str(expression)].expression
    terms = [str(term) for term in expression.args] if expression.is_Add else []
    return terms if set(terms) <= plan.simulator.outputs.keys() else []


def _annual_unit(plan: Plan, name: str, wanted: str | None) -> tuple[float, str]:
    measurement, time_unit = _measurement(plan, name), time_unit_name(plan.simulator.time_unit)
    rate = measurement.unit
    if measurement.control is not None:
        raise FitError(f"{name} is relative to a control, so it has no total. Name an output.")
    if (rate or measurement.expression.is_Symbol) and not _is_flux(plan, measurement):
        raise FitError(f"{name} is not a flux, so it has no annual total.")
    if not rate or not all(
        term.is_Symbol for term in measurement.expression.as_coefficients_dict()
    ):
        if wanted:
            raise UnitError(f"{name} has no known unit, so it cannot be given in {wanted!r}.")
        return 1.0, ""
    per = per_time(rate) or time_unit
    amount = integrated(rate, per)
    usual = [unit for unit in _USUAL_UNITS if per != time_unit and _converts(amount, unit)]
    wanted = wanted or next(iter(usual), amount)
    return conversion(amount, wanted)[0] * SECONDS[time_unit] / SECONDS[per], wanted


def _converts(given: str, wanted: str) -> bool:
    try:
        conversion(given, wanted)
    except UnitError:
        return False
    return True


def _years(plan: Plan) -> pd.DataFrame:
    """Return each run's years up to its last observation, as far as its drivers cover them."""
    clock, tables = plan.clock, []
    if plan.rows["time"].isna().all():
        raise FitError("These observations have no times, so the fit has no years to add up.")
    for (site, series), (forcing, last) in plan.simulation.extents.items():
        years, starts = clock.years(forcing.times[0], last)
        first = np.floor(clock.axis_to_months(clock.model_to_axis(starts[0])) / 12 + 1e-9)
        new_years = clock.months_to_axis(12 * (first + np.arange(len(years) + 1)))
        whole = clock.axis_to_model(new_years)
        edges = whole.clip(forcing.times[0], forcing.end)
        moments = clock.from_model(edges)
        columns = {"site": site, "series": series, "year": years}
        columns |= {"time": moments[:-1], "end": moments[1:]}
        columns["days"] = (
            np.diff(to_axis(moments)) / DAY
            if clock.dated
            else convert(np.diff(edges), clock.time_unit, "day")
        )
        columns["complete"] = np.isclose(np.diff(edges), np.diff(whole))
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def years_of_rows(plan: Plan) -> pd.Series:
    """Return the year of each observation that has a time, as folds count it."""
    rows = plan.rows[plan.rows["time"].notna()]
    layout = Layout(rows, rows["begin"].to_numpy(float), rows["at"].to_numpy(float), plan)
    return layout.column("year").astype(int).rename("year")


def _misfits(fit: xr.DataTree) -> pd.DataFrame:
    plan = required_recipe(fit).plan
    rows = calibration.fitted(fit).join(years_of_rows(plan), how="inner")
    # A flux that is scored by its summaries is represented by its finest means.
    sources = {m.source: m.source for m in plan.measurements.values()}
    for statistic in ("annual_mean", "monthly_mean"):
        sources |= {s: f"{s}_{statistic}" for s in sources if f"{s}_{statistic}" in plan.errors}
    rows = rows.assign(variable=rows["variable"].map({v: s for s, v in sources.items()}), part="")
    groups = rows.groupby([*RUN, "year", "variable", "part"])
    misfit = groups["mean"].sum() / groups["value"].sum() - 1
    return pd.DataFrame({"observations": groups.size(), "misfit": misfit}).reset_index()
