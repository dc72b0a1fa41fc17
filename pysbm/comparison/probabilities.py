"""Probabilities of models from their evidence, and predictions that average over them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pysbm import calibration
from pysbm.calibration.prediction import DEFAULT_DRAWS
from pysbm.calibration.priors import is_number
from pysbm.calibration.results import checked_count
from pysbm.comparison.model_evidence import Evidence, evidence
from pysbm.comparison.pointwise import require_same_values
from pysbm.errors import FitError, UnitError, unknown_name
from pysbm.tables.units import conversion

DETAILS = ["log_evidence", "se", "method", "ess", "runs", "failed", "reliable"]


def model_probabilities(
    subjects: Mapping[str, Any], prior: Mapping[str, float] | None = None, **options: Any
) -> pd.DataFrame:
    """Return how probable each model is, if one of them made the data.

    Parameters
    ----------
    subjects
        By name, an `Evidence`, a fit or a model, all of the same observations.
    prior
        The relative weight of each model beforehand; by default equal.
    **options
        Passed to `evidence`. With ``second=``, these are probabilities after calibration.

    Returns
    -------
    DataFrame
        Indexed by ``model``, most probable first: ``probability`` and its Monte Carlo error
        ``probability_se``, ``prior``, and the fields of each `Evidence`.
    """
    if not isinstance(subjects, Mapping) or not subjects:
        raise FitError('Give the models by name, as in {"con": fit_1, "awb": fit_2}.')
    before = shares(prior, subjects, "prior")
    if options and all(isinstance(subject, Evidence) for subject in subjects.values()):
        raise FitError(f"The evidence is given, so {', '.join(options)} would have no effect.")
    found = {
        name: subject if isinstance(subject, Evidence) else evidence(subject, **options)
        for name, subject in subjects.items()
    }
    observed = {name: result.observed for name, result in found.items()}
    if any(isinstance(values.index, pd.RangeIndex) for values in observed.values()):
        observed = {name: pd.Series(np.sort(values)) for name, values in observed.items()}
    require_same_values(observed)
    rows = [[getattr(result, name) for name in DETAILS] for result in found.values()]
    return with_probabilities(pd.DataFrame(rows, before.index, DETAILS), before)


def with_probabilities(table: pd.DataFrame, before: pd.Series) -> pd.DataFrame:
    with np.errstate(divide="ignore"):
        support = (table["log_evidence"] + np.log(before)).to_numpy()
    if not np.isfinite(support).any():
        raise FitError("The data are impossible under every model, as when no solve succeeds.")
    p = softmax(support)
    slopes = np.diag(p) - np.outer(p, p)
    errors = np.sqrt(slopes**2 @ np.where(p > 0, table["se"], 0.0) ** 2)
    found = pd.DataFrame({"probability": p, "probability_se": errors, "prior": before})
    return found.join(table).iloc[np.argsort(-support, kind="stable")].rename_axis("model")


def average(
    fits: Mapping[str, xr.DataTree],
    weights: Mapping[str, float] | pd.Series | None = None,
    *,
    draws: int | None = None,
    random_seed: Any = None,
    **options: Any,
) -> xr.Dataset:
    """Predict with several models, pooling their draws in proportion to their weights.

    Parameters
    ----------
    weights
        By default the probabilities from `model_probabilities`. The ``weight`` column of
        `compare` suits better where no model is close to the truth.
    **options
        Those of `pysbm.predict`, such as ``times``, ``outputs`` and ``drivers``.

    Returns
    -------
    xarray.Dataset
        As from `pysbm.predict`, with the ``model`` of each draw, in the first model's units.
    """
    if weights is None:
        weights = model_probabilities(fits)["probability"]
    draws = DEFAULT_DRAWS if draws is None else checked_count(draws)
    edges = np.round(shares(weights, fits, "weights").cumsum() * draws)
    counts, rng = edges.diff().fillna(edges).astype(int), np.random.default_rng(random_seed)
    parts = {
        name: calibration.predict(fits[name], draws=count, random_seed=rng, **options)
        for name, count in counts[counts > 0].items()
    }
    (first, pattern), *_ = parts.items()
    for name, part in parts.items():
        for variable, values in part.items():
            ours, theirs = (x.attrs.get("unit") for x in (pattern[variable], values))
            if ours != theirs:
                if not (ours and theirs):
                    raise UnitError(
                        f"Only one of {first!r} and {name!r} has a unit for {variable}."
                    )
                scale, offset = conversion(theirs, ours)
                part[variable] = values * scale + offset
        for dim in sorted({*part.indexes, *pattern.indexes} - {"draw"}, key=str):
            if not _same_labels(part.indexes.get(dim), pattern.indexes.get(dim)):
                raise FitError(
                    f"{first!r} and {name!r} predict different {dim} labels. Ask both for the same."
                )
    pooled = xr.concat(parts.values(), "draw", join="override")
    pooled = pooled.assign_coords(
        draw=np.arange(draws), model=("draw", counts.index.repeat(counts))
    )
    return pooled.assign_attrs(failed_draws=sum(p.attrs["failed_draws"] for p in parts.values()))


def _same_labels(ours: pd.Index | None, theirs: pd.Index | None) -> bool:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    # Times that have been through two models' units differ by rounding.
    return np.allclose(ours, theirs) if ours.dtype.kind == "f" else ours.equals(theirs)


def shares(weights: Any, names: Mapping[str, Any], what: str) -> pd.Series:
    """Return the weights of models, equal by default, scaled to add up to 1."""
    weights = dict.fromkeys(names, 1) if weights is None else weights
    if not isinstance(weights, Mapping | pd.Series):
        raise FitError(f"{what} gives a number for each model by name, unlike {weights!r}.")
    weights = dict(weights)
    for name in weights.keys() - names.keys():
        raise FitError(f"{what}: {unknown_name('model', name, names)}")
    given = [weights.get(name) for name in names]
    if not all(is_number(x) and 0 <= x < np.inf for x in given) or not any(given):
        raise FitError(f"{what} needs a number of 0 or more for each of {', '.join(names)}.")
    return pd.Series(given, list(names), dtype=float) / sum(given)
