"""A fit's observations as one labelled vector, so that fits are paired by identity."""

import json
from collections.abc import Mapping
from hashlib import sha256
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from pysbm import calibration
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats

if TYPE_CHECKING:
    import pymc as pm

type Mask = NDArray[np.bool_]

PROBABILITY = 0.9
_SAMPLE_DIMS = ("chain", "draw")


def scored_names(fit: xr.DataTree) -> list[str]:
    """Return the names of the observed variables, in the order in which they are flattened."""
    if "log_likelihood" not in fit.children or not fit["log_likelihood"].data_vars:
        raise FitError(
            "The fit has no log-likelihood. Pass its model too, or make a full fit of it with"
            " pysbm.calibration.adopt(tree, model)."
        )
    return sorted(map(str, fit["log_likelihood"].data_vars))


def identities(fit: xr.DataTree) -> pd.Index:
    """Name each observation by its coordinates, and by its variable if there are several."""
    names = scored_names(fit)
    labels = []
    for name in names:
        variable = fit["log_likelihood"].dataset[name]
        axes = [variable[dim].to_numpy().astype(str) for dim in _own_dims(variable)]
        prefix = [name] if len(names) > 1 else []
        labels += [" ".join([*prefix, *label]) for label in product(*axes)]
    index = pd.Index(labels, dtype=str)
    if not index.is_unique:  # Rows that repeat a label are replicates, told apart by their order.
        repeat = index.to_series().groupby(level=0).cumcount().to_numpy()
        index = pd.Index([f"{x} #{n + 1}" if n else x for x, n in zip(labels, repeat, strict=True)])
    return index.rename("observation")


def flattened(fit: xr.DataTree, group: str) -> Floats | None:
    """Return a group's values with one last axis that matches `identities`, if it has them all."""
    parts = []
    for name in scored_names(fit):
        if group not in fit.children or name not in fit[group].data_vars:
            return None
        variable, scored = fit[group].dataset[name], fit["log_likelihood"].dataset[name]
        dims = _own_dims(scored)
        leading = [dim for dim in _SAMPLE_DIMS if dim in variable.dims]
        if not dims and not leading and variable.size == 1:  # ArviZ stores a scalar as a vector.
            variable = variable.squeeze()
        if set(_own_dims(variable)) != set(dims):  # A multivariate density scores whole vectors.
            return None
        reordered = {dim: scored[dim] for dim in dims if not variable[dim].equals(scored[dim])}
        values = variable.sel(reordered).transpose(*leading, *dims).to_numpy()
        parts.append(np.asarray(values, float).reshape(*values.shape[: len(leading)], -1))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def log_likelihood(fit: xr.DataTree) -> Floats:
    """Return the log-likelihood by chain, draw and observation."""
    values = flattened(fit, "log_likelihood")
    assert values is not None
    if not (finite := np.isfinite(values).all(axis=(0, 1))).all():
        raise FitError(
            f"The log-likelihood of observation {identities(fit)[~finite][0]!r} is not finite in"
            " every draw. Drop missing values before building the likelihood."
        )
    return values


def expected_draws(fit: xr.DataTree) -> Floats | None:
    """Return the expected values by chain, draw and observation, if the fit has them."""
    curve = fit["posterior"].get("expected")
    if curve is not None and scored_names(fit) == ["y"] and "observation" in curve.dims:
        return curve.transpose("chain", "draw", "observation").to_numpy()
    return flattened(fit, "expected")


def log_densities(fit: xr.DataTree) -> Floats | None:
    """Return the log posterior density by chain and draw, if the sampler recorded it."""
    stats = fit["sample_stats"].dataset if "sample_stats" in fit.children else {}
    return next((stats[name].to_numpy() for name in ("logp", "lp") if name in stats), None)


def fitted_rows(fit: xr.DataTree) -> Mask:
    """Tell which observations the fit was given. A fold's refit scores the others too."""
    if recipe := calibration.recipe_of(fit):
        return ~identities(fit).isin(recipe.held_out)
    return np.ones(len(identities(fit)), dtype=bool)


def observation_table(fit: xr.DataTree) -> pd.DataFrame:
    """Return a row for each observation, with its ``variable``, ``unit`` and ``value``.

    Without a recipe, the other columns are the coordinates and ``pm.Data`` along its dimensions.
    """
    if recipe := calibration.recipe_of(fit):
        return recipe.observations.loc[identities(fit)]
    constants = fit["constant_data"].dataset if "constant_data" in fit.children else xr.Dataset()
    tables = []
    for name in scored_names(fit):
        one = fit["log_likelihood"].dataset[name].isel(chain=0, draw=0, drop=True)
        along = {n: c for n, c in constants.items() if c.dims and set(c.dims) <= set(one.dims)}
        one = one.assign_coords(along)
        columns = {
            n: one[n].broadcast_like(one).to_numpy().ravel() for n in (*one.dims, *one.coords)
        }
        table = pd.DataFrame(columns, range(one.size))
        tables.append(table.assign(variable=name, unit=""))
    values = flattened(fit, "observed_data")
    table = pd.concat(tables).assign(value=np.nan if values is None else values)
    return table.drop(columns="observation", errors="ignore").set_axis(identities(fit))


def predictions(fit: xr.DataTree, wanted: Mask) -> pd.DataFrame:
    """Return the `summary` of what a fit makes of some of its observations."""
    drawn = (expected_draws(fit), flattened(fit, "posterior_predictive"))
    expected, replicated = (x if x is None else x[..., wanted] for x in drawn)
    return summary(expected, replicated, int(wanted.sum())).set_axis(identities(fit)[wanted])


def summary(expected: Floats | None, replicated: Floats | None, count: int) -> pd.DataFrame:
    """Return the centre of the expected values and the interval of new measurements."""
    table = pd.DataFrame(np.nan, range(count), ["mean", "median", "lower", "upper"])
    expected = replicated if expected is None else expected
    if expected is None:
        return table
    expected = expected.reshape(-1, count)
    if (solved := np.isfinite(expected).all(axis=1)).any():
        table["mean"], table["median"] = expected[solved].mean(0), np.median(expected[solved], 0)
        if replicated is not None:
            tails = [(1 - PROBABILITY) / 2, (1 + PROBABILITY) / 2]
            bounds = np.quantile(replicated.reshape(-1, count)[solved], tails, axis=0)
            table["lower"], table["upper"] = bounds
    return table


def observed_values(model: "pm.Model") -> pd.Series:
    """Return the values that a model is fitted to: by identity, or else in order of size."""
    from pymc.backends.arviz import find_observations

    if recipe := calibration.recipe_of(model):
        return recipe.observations["value"][recipe.kept]
    values = [np.ravel(x) for x in find_observations(model).values()]
    return pd.Series(np.sort(np.concatenate([[], *values])))


def is_outside(fit: xr.DataTree) -> bool:
    """Tell whether the model is an outside simulator, whose every run may take minutes."""
    recipe = calibration.recipe_of(fit)
    return recipe is not None and not getattr(recipe.simulator, "differentiable", True)


def seed_of(fit: xr.DataTree) -> int:
    """Return a seed that depends on the draws alone, so that a fit always gives one result."""
    posterior = fit["posterior"].to_dataset()
    names = json.loads(posterior.attrs.get("sampled", "[]")) or list(posterior)
    draws = b"".join(posterior[name].to_numpy().tobytes() for name in names)
    return int.from_bytes(sha256(draws).digest()[:4])


def require_same_data(fits: Mapping[str, xr.DataTree]) -> None:
    """Raise `FitError` unless all fits score the same observations, with the same values."""
    require_same_values(
        {
            name: pd.Series(flattened(fit, "observed_data"), identities(fit), dtype=float)
            for name, fit in fits.items()
        }
    )


def require_same_values(observed: Mapping[str, pd.Series]) -> None:
    (first, ours), *others = observed.items()
    for other, theirs in others:
        refusal = f"{first!r} and {other!r} were fitted to different data, so cannot be compared:"
        if len(unshared := ours.index.symmetric_difference(theirs.index)):
            owner = first if unshared[0] in ours.index else other
            raise FitError(
                f"{refusal} they score {len(ours):,} and {len(theirs):,} observations, and only"
                f" {owner!r} has {unshared[0]!r}. Fit both to the same, equally labelled rows."
            )
        theirs = theirs[ours.index]
        differ = (ours - theirs).abs() > 1e-12 * ours.abs()
        if differ.any():
            label = differ.idxmax()
            raise FitError(
                f"{refusal} observation {label!r} is {ours[label]} in one and {theirs[label]} in"
                " the other. Fit both to the same values, in the same units."
            )


def _own_dims(variable: xr.DataArray) -> list:
    return [dim for dim in variable.dims if dim not in _SAMPLE_DIMS]
