"""Measures of fit besides leave-one-out, as Xie et al. 2020 (Biogeosciences 17, 4043) use them."""

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from pysbm import calibration
from pysbm.comparison.baseline import STREAM
from pysbm.comparison.pointwise import expected_draws, flattened, observation_table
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

    Streams differ in unit, so each is taken alone, and weighted by its number of observations.
    """
    observed, expected = flattened(fit, "observed_data"), expected_draws(fit)
    rows, weights = [], []
    if observed is not None and expected is not None:
        expected = expected.reshape(-1, observed.size)
        for (variable, _), own in observation_table(fit).groupby(STREAM).indices.items():
            y, curves = observed[own], expected[:, own]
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
