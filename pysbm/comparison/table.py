"""`compare`: one row of scores and diagnostics for each model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.comparison.loo import CONDITIONAL, SEQUENTIAL, Score, scorable, score
from pysbm.comparison.metrics import explained_variance, information_criteria
from pysbm.comparison.pointwise import log_likelihood, require_same_data, scored_names
from pysbm.diagnostics import diagnose, require_fit
from pysbm.errors import FitError, unknown_name

if TYPE_CHECKING:
    import pymc as pm

_FIRST_COLUMNS = ["rank", "elpd", "se", "weight", "elpd_diff", "dse"]


def compare(
    fits: Mapping[str, xr.DataTree],
    models: "Mapping[str, pm.Model] | None" = None,
    *,
    max_matches: int | None = None,
    max_refits: int | None = None,
) -> pd.DataFrame:
    """Rank fits to the same data by how well they predict observations left out.

    Observations are paired by identity, unreliable scores are repaired (see `score`), and nothing
    is rounded. `verdict` puts the table in words.

    Parameters
    ----------
    fits
        One fit or more, by name.
    models
        By the same names, the models of any fits that carry no recipe: hand-built ones, and
        trees straight from a PyMC sampler.
    max_matches, max_refits
        As for `score`.

    Returns
    -------
    DataFrame
        Indexed by ``model``, best first.

        - ``elpd``, ``se``, ``p_loo``: the leave-one-out log score (higher is better), its standard
          error and the effective number of parameters. ``method`` says what was predicted.
        - ``elpd_diff``, ``dse``: the difference from the best model, and its standard error.
        - ``weight``: the stacking weight, which is not the probability of the model.
        - ``looic``, ``waic`` (deviance scale: lower is better), ``p_waic``, ``lpml``.
        - ``r2``, ``bayesian_r2``: NaN for a fit without expected values.
        - ``divergences``, ``solver_failures``, ``max_rhat``, ``min_ess``, ``converged``.
        - ``max_pareto_k`` after repair, and the numbers of ``observations``, of those
          ``repaired`` and of those still ``unreliable``.
    """
    if not isinstance(fits, Mapping) or not fits:
        raise FitError('compare needs fits by name, as in compare({"con": fit_1, "awb": fit_2}).')
    models = models or {}
    for name in models.keys() - fits.keys():
        raise FitError(unknown_name("fit", name, fits))
    ready = {}
    for name, fit in fits.items():
        require_fit(fit, repr(name))
        try:
            ready[name] = scorable(fit, models.get(name))
            scored_names(ready[name])
        except FitError as error:
            raise FitError(f"{name!r}: {error}") from error
    require_same_data(ready)
    scores = {
        name: score(fit, models.get(name), max_matches=max_matches, max_refits=max_refits)
        for name, fit in ready.items()
    }
    rows = pd.DataFrame([_row(ready[name], scores[name]) for name in fits], index=list(fits))
    table = _ranking(scores).join(rows).rename_axis("model")
    return table[[*_FIRST_COLUMNS, *table.columns.drop(_FIRST_COLUMNS)]]


def _ranking(scores: Mapping[str, Score]) -> pd.DataFrame:
    """Return rank, weight and differences from ``arviz.compare``, for any pointwise scores."""
    from arviz_stats import compare as arviz_compare
    from arviz_stats.utils import ELPDDataLOO

    columns = ["rank", "weight", "elpd_diff", "dse"]
    if {CONDITIONAL, SEQUENTIAL} <= {result.method for result in scores.values()}:
        return pd.DataFrame(np.nan, list(scores), columns)  # These answer different questions.
    # ArviZ pairs by position, and exponentiates: align by label, and keep clear of underflow.
    elpd = pd.DataFrame({name: result.pointwise["elpd"] for name, result in scores.items()})
    elpd = elpd.sub(elpd.max(axis=1), axis=0)
    unused = {"se": 0.0, "p": 0.0, "n_samples": 0, "warning": False, "good_k": None}
    results = {
        name: ELPDDataLOO(
            elpd=column.sum(),
            elpd_i=xr.DataArray(column.to_numpy()),
            n_data_points=len(column),
            scale="log",
            **unused,
        )
        for name, column in elpd.items()
    }
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return arviz_compare(results, method="stacking", round_to="none")[columns]


def _row(fit: xr.DataTree, result: Score) -> dict:
    diagnosis = diagnose(fit)
    return {
        "elpd": result.elpd,
        "se": result.se,
        "looic": -2 * result.elpd,
        "p_loo": result.p_loo,
        **information_criteria(log_likelihood(fit)),
        **explained_variance(fit),
        "divergences": diagnosis.divergences,
        "solver_failures": diagnosis.solver_failures,
        "max_rhat": diagnosis.max_rhat,
        "min_ess": diagnosis.min_ess,
        "converged": diagnosis.converged,
        "max_pareto_k": result.pointwise["pareto_k"].max(),
        "repaired": result.repaired,
        "unreliable": result.unreliable,
        "observations": len(result.pointwise),
        "method": result.method,
    }
