"""Fitted values of a model that was built by hand, and so has no recipe."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.diagnostics import require_fit
from pysbm.errors import FitError


def fitted_by_hand(fit: xr.DataTree, tails: Sequence[float]) -> pd.DataFrame:
    """Return a row for each observed value, labelled by its variable's own dimensions."""
    require_fit(fit)
    if not {"observed_data", "posterior_predictive"} <= fit.children.keys():
        raise FitError(
            "The fit has no predictive draws. After pm.sample, make a full fit with"
            " pysbm.calibration.adopt(tree, model)."
        )
    tables, means = [], fit["expected"].to_dataset() if "expected" in fit.children else xr.Dataset()
    for name, observed in fit["observed_data"].to_dataset().items():
        replicated = _by_observation(fit["posterior_predictive"].to_dataset()[name], observed)
        # Where PyMC knows no mean for the likelihood, the predictive draws give the centre.
        has_mean = name in means
        expected = _by_observation(means[name], observed) if has_mean else replicated
        lower, upper = np.quantile(replicated, tails, axis=0)
        low, high = np.quantile(expected, tails, axis=0) if has_mean else (np.nan, np.nan)
        rows = observed.to_dataframe("value")[["value"]].reset_index()
        rows.insert(0, "variable", name)
        tables.append(
            rows.assign(
                mean=expected.mean(axis=0),
                lower=lower,
                upper=upper,
                median=np.median(expected, axis=0),
                expected_lower=low,
                expected_upper=high,
            )
        )
    return pd.concat(tables, ignore_index=True)


def _by_observation(draws: xr.DataArray, observed: xr.DataArray) -> np.ndarray:
    values = draws.transpose("chain", "draw", ...).to_numpy()
    return values.reshape(-1, observed.size)
