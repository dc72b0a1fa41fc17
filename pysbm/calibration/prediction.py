"""Predictions and scenario effects from a fit, with their sources of uncertainty kept apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.calibration.draws import flat_draws
from pysbm.calibration.recipe import required_recipe
from pysbm.calibration.results import checked_count, tail_probabilities
from pysbm.calibration.scenarios import TABLES, Scenario
from pysbm.diagnostics import require_fit
from pysbm.errors import FitError, check_keys
from pysbm.tables import Data
from pysbm.tables.forcing import Floats

DEFAULT_DRAWS = 1000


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
    draws: int | None = None,
    random_seed: Any = None,
) -> xr.Dataset:
    """Simulate from the posterior: at other times, under other drivers, or at other sites.

    A site of the fit starts as it did there, whatever happens next. Sites and years that the fit
    has not seen are drawn from its hierarchy.

    Parameters
    ----------
    times
        Numbers or dates, as in the tables. By default, those of the observations.
    outputs
        Observed variables, in the unit of their observations; the model's outputs; or
        expressions such as ``"1 - S / S0"``. By default, the observed variables.
    drivers, events, sites
        Tables in place of the fitted ones, in the same units. Dated drivers that begin later
        carry on from the fitted ones.
    data
        All tables anew, with units of their own.
    select
        Which runs to simulate, such as ``{"site": ["north"], "series": "warmed"}``.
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
    scenario = Scenario(required_recipe(fit).plan, tables, times, outputs, select)
    rng = np.random.default_rng(random_seed)
    return scenario.predict(_posterior(fit, draws), int(rng.integers(2**63)), rng)


def scenario_effect(
    fit: xr.DataTree,
    scenario: Mapping[str, Any] | Data,
    baseline: Mapping[str, Any] | Data | None = None,
    times: Any = None,
    outputs: Sequence[str] | str | None = None,
    *,
    select: Mapping[str, Any] | None = None,
    draws: int | None = None,
    random_seed: Any = None,
) -> xr.Dataset:
    """Return a scenario less a baseline, from the same draws, effects and starting pools.

    Parameters
    ----------
    scenario, baseline
        Each a ``Data``, or the tables that differ from the fit's: ``{"drivers": warmer}``.
        The baseline defaults to the fitted tables. The other arguments are those of ``predict``.

    Returns
    -------
    xarray.Dataset
        As from ``predict``. Its residual uncertainty is that of two separate measurements.
    """
    plan, posterior = required_recipe(fit).plan, _posterior(fit, draws)
    before = Scenario(plan, _tables(baseline), times, outputs, select)
    after = Scenario(plan, _tables(scenario), times, outputs, select, started_as=before)
    rng = np.random.default_rng(random_seed)
    seed = int(rng.integers(2**63))
    changed, unchanged = (side.predict(posterior, seed, rng) for side in (after, before))
    for dim in ("site", "series", "time"):
        if not changed.indexes[dim].equals(unchanged.indexes[dim]):
            raise FitError(f"The scenario and the baseline must have the same {dim} labels.")
    failed = max(side.attrs["failed_draws"] for side in (changed, unchanged))
    with xr.set_options(keep_attrs=True):
        return (changed - unchanged).assign_attrs(failed_draws=failed)


def summarise(prediction: xr.Dataset, probability: float = 0.9) -> pd.DataFrame:
    """Return a prediction's means, medians and equal-tailed intervals as a long table.

    Its columns are ``site, series, variable, time, uncertainty, mean, median, lower, upper``.
    """
    low, high = tail_probabilities(probability)
    dims = ["site", "series", "time", "uncertainty"]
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
        mean = np.nanmean(values, axis=0)
        tables.append(table.assign(mean=mean, median=median, lower=lower, upper=upper))
    return pd.concat(tables, ignore_index=True)


def _tables(given: Mapping[str, Any] | Data | None) -> Mapping[str, Any]:
    tables = {"data": given} if isinstance(given, Data) else {} if given is None else given
    check_keys("table", tables, TABLES)
    return tables


def _posterior(fit: xr.DataTree, draws: int | None) -> dict[str, Floats]:
    require_fit(fit)
    posterior, parameters = fit["posterior"].to_dataset(), required_recipe(fit).plan.parameters
    total = posterior.sizes["chain"] * posterior.sizes["draw"]
    count = min(DEFAULT_DRAWS, total) if draws is None else checked_count(draws)
    # More draws than the fit has are new draws of the unseen effects and errors.
    chosen = np.arange(count) * total // count
    names = {name: parameters.reported_name(name) for name in parameters.sampled}
    terms = (term for effects in parameters.effects.values() for term in effects.terms)
    names |= {term.name("effect"): term.name("effect") for term in terms}
    return {name: flat_draws(posterior, stored)[chosen] for name, stored in names.items()}
