"""Predictions and scenario effects from a fit, with their sources of uncertainty kept apart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.calibration.posterior_runs import DEFAULT_DRAWS, PosteriorRuns, posterior_draws
from pysbm.calibration.recipe import required_recipe
from pysbm.calibration.results import tail_probabilities
from pysbm.calibration.scenarios import TABLES, Scenario
from pysbm.errors import FitError, check_keys, unknown_name
from pysbm.tables import Data

__all__ = ["DEFAULT_DRAWS", "efflux_parts", "predict", "scenario_effect", "summarise"]
_ON_FAILURE = ("draw", "keep")


def predict(
    fit: xr.DataTree,
    times: Any = None,
    outputs: Sequence[str] | str | None = None,
    *,
    drivers: Any = None,
    events: Any = None,
    sites: Any = None,
    data: Data | None = None,
    select: Mapping[str, Any] | None = None,
    depths: Sequence[float] | None = None,
    totals: bool = False,
    failures: str = "draw",
    draws: int | None = None,
    random_seed: Any = None,
) -> xr.Dataset:
    """Simulate from the posterior: at other times, under other drivers, or at other sites.

    A site of the fit starts as it did there, whatever happens next. Sites and years that the fit
    has not seen are drawn from its hierarchy.

    Parameters
    ----------
    times
        Numbers or dates, as in the tables. By default, those of the observations; where those
        have none, the steady state under the new tables. A DataFrame of ``time`` and ``end``,
        with ``site`` and ``series`` as needed, gives each run its own.
    outputs
        Observed variables, in the unit of their observations; the model's outputs; or
        expressions such as ``"1 - S / S0"``. By default, the observed variables.
    drivers, events, sites
        Tables in place of the fitted ones, in the same units. Drivers that begin later carry on
        from the fitted ones, and those that are left out stay as fitted.
    data
        All tables anew, with units of their own.
    select
        Which runs to simulate, such as ``{"site": ["north"], "series": "warmed"}``.
    depths
        For layered outputs, the edges of depth intervals in cm. By default those observed, or
        else the model's layers. The result then has a ``depth`` axis.
    totals
        Give each output as its total between the times, in the model's unit, labelled by the end.
    failures
        By default a draw that fails anywhere is NaN everywhere. For steady states, ``"keep"``
        makes only the runs that failed NaN.
    draws
        How many posterior draws to use, evenly spaced. By default 1,000, or all if fewer.

    Returns
    -------
    xarray.Dataset
        A variable for each output, over ``uncertainty, draw, site, series, time``, and NaN where
        it does not apply. ``uncertainty="parameters"`` takes unseen sites and years as typical,
        ``"sites"`` adds their variation, and ``"residual"`` adds the error of a measurement.
        ``attrs["failed_draws"]`` counts the draws that could not be solved, which are NaN too.
    """
    tables = {"drivers": drivers, "events": events, "sites": sites, "data": data}
    recipe = required_recipe(fit)
    scenario = Scenario(recipe.plan, tables, times, outputs, select, depths=depths, totals=totals)
    if failures not in _ON_FAILURE:
        raise FitError(unknown_name("choice of failures", failures, _ON_FAILURE))
    if failures == "keep":
        scenario.keep_failures()
    rng = np.random.default_rng(random_seed)
    return scenario.predict(posterior_draws(fit, draws), int(rng.integers(2**63)), rng, recipe.kept)


def scenario_effect(
    fit: xr.DataTree,
    scenario: Mapping[str, Any] | Data,
    baseline: Mapping[str, Any] | Data | None = None,
    times: Any = None,
    outputs: Sequence[str] | str | None = None,
    *,
    select: Mapping[str, Any] | None = None,
    depths: Sequence[float] | None = None,
    totals: bool = False,
    draws: int | None = None,
    random_seed: Any = None,
) -> xr.Dataset:
    """Return a scenario less a baseline, from the same draws, effects and starting pools.

    Parameters
    ----------
    scenario, baseline
        Each a ``Data``, or the tables that differ from the fit's: ``{"drivers": warmer}``.
        The baseline defaults to the fitted tables, and lends the scenario any drivers that it
        leaves out. The other arguments are those of ``predict``.

    Returns
    -------
    xarray.Dataset
        As from ``predict``. Its residual uncertainty is that of two separate measurements.
    """
    recipe, posterior = required_recipe(fit), posterior_draws(fit, draws)
    asked = {"times": times, "outputs": outputs, "select": select, "depths": depths}
    before = Scenario(recipe.plan, _tables(baseline), **asked, totals=totals)
    after = Scenario(recipe.plan, _tables(scenario), **asked, totals=totals, started_as=before)
    rng = np.random.default_rng(random_seed)
    seed = int(rng.integers(2**63))
    changed, unchanged = (
        side.predict(posterior, seed, rng, recipe.kept) for side in (after, before)
    )
    for dim in changed.indexes:
        if not changed.indexes[dim].equals(unchanged.indexes[dim]):
            raise FitError(f"The scenario and the baseline must have the same {dim} labels.")
    with xr.set_options(keep_attrs=True):
        effect = changed - unchanged
    first = next(iter(effect.data_vars.values()))
    return effect.assign_attrs(failed_draws=int((first.count({*first.dims} - {"draw"}) == 0).sum()))


def summarise(prediction: xr.Dataset, probability: float = 0.9) -> pd.DataFrame:
    """Return a prediction's means, medians and equal-tailed intervals as a long table.

    Its columns are ``site, series, variable, unit, time, uncertainty, mean, median, lower`` and
    ``upper``, with ``depth`` if the prediction has that axis.
    """
    low, high = tail_probabilities(probability)
    dims = ["site", "series", "time", *{"depth"} & {*prediction.dims}, "uncertainty"]
    tables = []
    for variable, array in prediction.data_vars.items():
        array = array.expand_dims([dim for dim in dims if dim not in array.dims])
        values = array.transpose("draw", *dims).to_numpy().reshape(array.sizes["draw"], -1)
        missing = np.isnan(values)
        applies = ~missing.all(axis=0)
        values = values[:, applies]
        quantile = np.nanquantile if missing[:, applies].any() else np.quantile
        lower, median, upper = quantile(values, [low, 0.5, high], axis=0)
        labels = pd.MultiIndex.from_product([array.indexes[dim] for dim in dims], names=dims)
        table = labels[applies].to_frame(index=False)
        table.insert(2, "variable", variable)
        table.insert(3, "unit", array.attrs.get("unit", ""))
        mean = np.nanmean(values, axis=0)
        tables.append(table.assign(mean=mean, median=median, lower=lower, upper=upper))
    return pd.concat(tables, ignore_index=True)


def efflux_parts(
    fit: xr.DataTree, probability: float = 0.9, draws: int | None = None
) -> pd.DataFrame:
    """Split each observation of a total efflux into what decay and what roots respire.

    Returns
    -------
    pandas.DataFrame
        The observations' columns, and in their units the posterior means ``decay`` and ``roots``,
        each with ``_lower`` and ``_upper``; and the same for ``root_share``, the share of roots.
        Empty if no stream is a total efflux.
    """
    recipe, tails = required_recipe(fit), tail_probabilities(probability)
    plan, measured = recipe.plan, []
    for whole, rows in plan.simulation.measured:
        if whole.without_roots is not None:
            decay = replace(whole, name=f"decay in {whole.name}", expression=whole.without_roots)
            measured += [(whole, rows), (decay, rows)]
    if not measured:
        return recipe.observations[:0]
    simulation = plan.simulation.with_only(measured)
    runs = PosteriorRuns(plan, simulation, plan.local, posterior_draws(fit, draws))
    results = runs.run(runs.effects(0)[0])
    total, decayed = np.hstack(results[::2]), np.hstack(results[1::2])
    table = recipe.observations.loc[np.concatenate([rows.index for _, rows in measured[::2]])]
    parts = {"decay": decayed, "roots": total - decayed, "root_share": 1 - decayed / total}
    for name, values in parts.items():
        table[name] = values.mean(axis=0)
        table[f"{name}_lower"], table[f"{name}_upper"] = np.quantile(values, tails, axis=0)
    return table


def _tables(given: Mapping[str, Any] | Data | None) -> Mapping[str, Any]:
    tables = {"data": given} if isinstance(given, Data) else {} if given is None else given
    check_keys("table", tables, TABLES)
    return tables
