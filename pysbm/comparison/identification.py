"""What the data have and have not pinned down. Nothing here runs the model."""

import json
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse.csgraph import connected_components

from pysbm import calibration
from pysbm.comparison.loo import scorable
from pysbm.comparison.pointwise import log_densities
from pysbm.comparison.power_scaling import sensitivities
from pysbm.comparison.trade_offs import trade_offs
from pysbm.diagnostics import diagnose, parameter_draws, require_fit
from pysbm.tables.forcing import Floats

if TYPE_CHECKING:
    import pymc as pm

BY_DATA, BY_BOTH, BY_PRIOR, IN_CONFLICT = (
    "data",
    "data and prior",
    "prior",
    "data, against the prior",
)
_LITTLE, _MUCH = 0.2, 0.8
_SENSITIVE = 0.05  # As in doi:10.1007/s11222-023-10366-5.
# Even a wide log-normal prior passes that, since a power also shifts its median.
_VERY_SENSITIVE = 0.15
_FAR_TAIL = 0.01
_APART = 4  # Standard deviations within a chain.
_MOST_NAMED = 8


@dataclass(frozen=True, eq=False, repr=False)
class Identifiability:
    """What a fit has learnt. ``str()`` gives it in plain words.

    Attributes
    ----------
    parameters
        A row for each, with:

        - ``shrinkage``: 1 - (posterior width / prior width)², of central 80 % intervals, on a log
          ``scale`` where the prior is more symmetric there. 0 means that nothing was learnt.
        - ``variance_reduction``: 1 - posterior variance / prior variance, on the natural scale.
        - ``prior_quantile``: where the posterior median lies in the prior.
        - ``prior_sensitivity``, ``likelihood_sensitivity``: how far the posterior moves when
          either is raised to a power. From 0.05 it matters.
        - ``set_by``: these in a few words.
    combinations
        Sets of ``parameters`` that the data cannot separate: the ``combination`` that they do fix,
        its ``shrinkage``, that of the least known member ``alone``, and the ``dependence`` (R²).
    modes
        A row for each group of ``chains`` that keeps apart from the others, if any do: its mean
        ``log_density``, and the medians of the parameters that differ most.
    """

    parameters: pd.DataFrame
    combinations: pd.DataFrame
    modes: pd.DataFrame
    converged: bool

    @property
    def remarks(self) -> list[str]:
        found, table = [], self.parameters.set_index("parameter")
        if len(self.modes):
            groups = "; ".join(self.modes["chains"])
            found.append(
                f"The chains sit in {len(self.modes)} different modes ({groups}), which differ most"
                f" in {self.modes.columns[2]}. Their shares of the draws are mere chance."
            )
        if not self.converged:
            return [*found, "The fit has not converged, so it cannot show what the data say."]
        for kind, words in {
            BY_DATA: "The data pin down {}.",
            BY_PRIOR: "The data say little about {}: what you see is the prior.",
            IN_CONFLICT: "The data push {} to the far edge of the prior: check that prior, the"
            " units, and what the model lacks.",
        }.items():
            if len(names := table.index[table["set_by"] == kind]):
                found.append(words.format(_named(names)))
        leaning = (table["set_by"] == BY_BOTH) & (table["prior_sensitivity"] >= _SENSITIVE)
        if leaning.any():
            found.append(f"Another prior would move {_named(table.index[leaning])}.")
        for _, row in self.combinations.head(_MOST_NAMED).iterrows():
            found.append(
                f"The data cannot separate {row['parameters']}. They fix {row['combination']}."
            )
        return found

    def __repr__(self) -> str:
        return "\n".join(self.remarks)


def identifiability(fit: xr.DataTree, model: "pm.Model | None" = None) -> Identifiability:
    """Say which parameters the data pin down, which they cannot separate, and what the prior does.

    Parameters
    ----------
    model
        The model that was sampled. Without it, a fit with no recipe gets its prior sensitivity
        only from a ``log_prior`` group, and its shrinkage only from a ``prior`` group.

    Examples
    --------
    >>> print(identifiability(fit))  # doctest: +SKIP
    """
    require_fit(fit)
    fit = scorable(fit, model)
    draws = _own(fit, parameter_draws(fit))
    priors = parameter_draws(fit, "prior") if "prior" in fit.children else {}
    rows, scaled = [], {}
    for name, values in draws.items():
        prior = priors.get(name, np.full(2, np.nan)).ravel()
        on_logs = _suits_logs(values.ravel(), prior)
        after, before = scaled[name] = (
            (np.log(values), np.log(prior)) if on_logs else (values, prior)
        )
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            shrinkage = 1 - (_width(after) / _width(before)) ** 2
            reduction = 1 - values.var() / prior.var()
        place = np.mean(prior < np.median(values)) if name in priors else np.nan
        rows.append((name, "log" if on_logs else "linear", shrinkage, reduction, place))
    columns = ["parameter", "scale", "shrinkage", "variance_reduction", "prior_quantile"]
    table = pd.DataFrame(rows, columns=columns).assign(**sensitivities(fit, model, draws))
    wary = _wary_priors(fit)
    table["set_by"] = [
        _set_by(row, prior, row["parameter"] in wary)
        for (_, row), (_, prior) in zip(table.iterrows(), scaled.values(), strict=True)
    ]
    return Identifiability(
        table, trade_offs(table, scaled), _modes(fit, draws, scaled), diagnose(fit).converged
    )


def _own(fit: xr.DataTree, draws: dict[str, Floats]) -> dict[str, Floats]:
    """Keep what is sampled. What derives from it would seem to trade off against it."""
    if recipe := calibration.recipe_of(fit):
        parameters = recipe.plan.parameters
        return {name: draws[name] for name in map(parameters.reported_name, parameters.sampled)}
    sampled = json.loads(fit["posterior"].attrs.get("sampled", "[]"))
    return {n: x for n, x in draws.items() if not sampled or n.partition("[")[0] in sampled}


def _wary_priors(fit: xr.DataTree) -> set[str]:
    """Return the autocorrelations whose default prior is meant to lean against the data."""
    if (recipe := calibration.recipe_of(fit)) is None:
        return set()
    streams = [errors for errors in recipe.plan.errors.values() if errors.correlated]
    stated = {*recipe.priors, *(name for errors in streams for name in errors.stated)}
    return {errors.name_of("rho") for errors in streams} - stated


def _width(values: Floats) -> float:
    return np.ptp(np.quantile(values, [0.1, 0.9]))


def _suits_logs(values: Floats, prior: Floats) -> bool:
    if not ((values > 0).all() and (prior > 0).all()):
        return False
    quantiles = np.quantile(prior, [0.1, 0.5, 0.9])
    # Half distributions are lopsided on either scale, and belong to scales and rates.
    return bool(np.diff(quantiles, 2).item() > 0.15 * np.ptp(quantiles))


def _set_by(row: pd.Series, prior: Floats, wary: bool) -> str:
    if np.isnan(row["shrinkage"]):
        return ""
    # A prior that peaks at zero, as those of errors do, finds no small value surprising.
    peaks_at_zero = (
        row["scale"] == "log" and np.diff(np.quantile(prior, [0.02, 0.5, 0.98]), 2) < -0.8
    )
    lowest = 0 if peaks_at_zero else _FAR_TAIL
    if not (wary or lowest <= row["prior_quantile"] <= 1 - _FAR_TAIL):
        return IN_CONFLICT
    if row["shrinkage"] < _LITTLE and abs(row["prior_quantile"] - 0.5) < 0.2:
        return BY_PRIOR
    firm = row["shrinkage"] >= _MUCH and not row["prior_sensitivity"] >= _VERY_SENSITIVE
    return BY_DATA if firm else BY_BOTH


def _modes(fit: xr.DataTree, draws: dict[str, Floats], scaled: dict) -> pd.DataFrame:
    values = np.array([after for after, _ in scaled.values()])
    centres, variances = values.mean(axis=2), values.var(axis=2)
    gaps = np.abs(centres[:, :, None] - centres[:, None])
    gaps = gaps / np.sqrt((variances[:, :, None] + variances[:, None]) / 2 + 1e-300)
    count, mode = connected_components(gaps.max(axis=0) < _APART)
    if count == 1:
        return pd.DataFrame(columns=["chains", "log_density"])
    distances = pd.Series(gaps.max(axis=(1, 2)), list(draws))
    names = distances[distances >= _APART].nlargest(_MOST_NAMED).index
    heights = log_densities(fit)
    return pd.DataFrame(
        {
            "chains": ", ".join(map(str, np.flatnonzero(own))),
            "log_density": np.nan if heights is None else heights[own].mean(),
            **{name: np.median(draws[name][own]) for name in names},
        }
        for own in mode == np.arange(count)[:, None]
    )


def _named(names: pd.Index) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {rest} more" * (rest > 0)
