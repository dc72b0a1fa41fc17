"""Measures of fit besides leave-one-out, as Xie et al. 2020 (Biogeosciences 17, 4043) use them."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from pysbm import calibration
from pysbm.comparison.pointwise import flattened, identities, scored_names
from pysbm.tables.forcing import Floats


def information_criteria(log_likelihood: Floats) -> dict[str, float]:
    """Return ``waic`` on the deviance scale, its penalty ``p_waic``, and ``lpml``."""
    values = log_likelihood.reshape(-1, log_likelihood.shape[-1])
    p_waic = values.var(axis=0, ddof=1).sum()
    return {
        "waic": -2 * (logsumexp(values, axis=0, b=1 / len(values)).sum() - p_waic),
        "p_waic": p_waic,
        "lpml": -logsumexp(-values, axis=0, b=1 / len(values)).sum(),
    }


def explained_variance(fit: xr.DataTree) -> dict[str, float]:
    """Return ``r2`` of the posterior-median curve, and the posterior mean of ``bayesian_r2``.

    Variables differ in unit, so each is taken alone, and weighted by its number of observations.
    """
    observed, expected = flattened(fit, "observed_data"), _expected(fit)
    rows, weights = [], []
    if observed is not None and expected is not None:
        expected = expected.reshape(-1, observed.size)
        variables = _variables(fit)
        for variable in pd.unique(variables):
            y, curves = observed[variables == variable], expected[:, variables == variable]
            if np.ptp(y) == 0:
                continue
            if "recipe" in fit.attrs:
                noise = np.ravel(calibration.residual_variance(fit, variable))
            else:
                noise = (y - curves).var(axis=1, ddof=1)
            signal = curves.var(axis=1, ddof=1)
            r2 = 1 - np.mean((y - np.median(curves, axis=0)) ** 2) / y.var()
            rows.append((r2, np.mean(signal / (signal + noise))))
            weights.append(y.size)
    r2, bayesian_r2 = np.average(rows, axis=0, weights=weights) if rows else (np.nan, np.nan)
    return {"r2": r2, "bayesian_r2": bayesian_r2}


def _expected(fit: xr.DataTree) -> Floats | None:
    curve = fit["posterior"].get("expected")
    if curve is not None and scored_names(fit) == ["y"] and "observation" in curve.dims:
        return curve.transpose("chain", "draw", "observation").to_numpy()
    return flattened(fit, "expected")


def _variables(fit: xr.DataTree) -> np.ndarray:
    """Return what each observation measures."""
    if "recipe" in fit.attrs and (recipe := calibration.recipe_of(fit)):
        return recipe.observations.loc[identities(fit), "variable"].to_numpy()
    names = scored_names(fit)
    return np.repeat(names, [fit["log_likelihood"][n].isel(chain=0, draw=0).size for n in names])
