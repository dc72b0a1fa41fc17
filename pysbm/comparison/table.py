"""`compare`: one row of scores and diagnostics for each model."""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.comparison.baseline import fitted_skill
from pysbm.comparison.folds import BLOCK
from pysbm.comparison.held_out import CrossValidation, standard_error
from pysbm.comparison.loo import (
    CONDITIONAL,
    INDEPENDENT,
    SEQUENTIAL,
    Score,
    method_of,
    scorable,
    score,
    unrepaired,
)
from pysbm.comparison.metrics import explained_variance, information_criteria
from pysbm.comparison.pointwise import (
    log_likelihood,
    observation_table,
    require_same_data,
    scored_names,
    seed_of,
)
from pysbm.diagnostics import diagnose, require_fit
from pysbm.errors import FitError, unknown_name

if TYPE_CHECKING:
    import pymc as pm

OBSERVATION = "observation"
STREAM_SEPARATOR = "; "
_FIRST_COLUMNS = ["rank", "elpd", "se", "weight", "elpd_diff", "dse"]
_RANKING = ["rank", "weight", "elpd_diff", "dse"]


def compare(
    fits: Mapping[str, xr.DataTree | CrossValidation],
    models: "Mapping[str, pm.Model] | None" = None,
    *,
    by: Any = None,
    max_matches: int | None = None,
    max_refits: int | None = None,
    workers: int | None = None,
) -> pd.DataFrame:
    """Rank fits to the same data by how well they predict observations left out.

    Observations are paired by identity, unreliable scores are repaired (see `score`), and nothing
    is rounded. `verdict` puts the table in words.

    Parameters
    ----------
    fits
        One fit or more, by name; or what `cross_validate` gave for each, with the same folds.
    models
        By the same names, the models of any fits that carry no recipe: hand-built ones, and
        trees straight from a PyMC sampler.
    by
        What to leave out: ``"observation"``, or anything that `cross_validate` takes. By default
        an observation, unless errors are autocorrelated, when its neighbours would give it away.
        Each of several models is then refitted without each of five blocks of time.
    max_matches, max_refits
        As for `score`, when observations are left out singly.
    workers
        The most cores for refits.

    Returns
    -------
    DataFrame
        Indexed by ``model``, best first.

        - ``elpd``, ``se``: the log score of what was left out (higher is better) and its standard
          error. ``method`` says what that was, and ``folds`` in how many parts.
        - ``elpd_diff``, ``dse``: the difference from the best model, and its standard error.
        - ``weight``: the stacking weight, which is not the probability of the model.
        - ``elpd_<variable>``: each stream's part of ``elpd``, if there are several.
        - ``below_baseline``: the streams that a baseline with no process predicts as well.
        - ``looic``, ``waic`` (deviance scale: lower is better), ``p_loo``, ``p_waic``, ``lpml``:
          always of single observations.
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
    held = {name: given for name, given in fits.items() if isinstance(given, CrossValidation)}
    if held and (len(held) < len(fits) or by is not None):
        raise FitError("Give fits and what to leave out, or a cross-validation of every model.")
    ready = {}
    for name, given in fits.items():
        fit = given.fit if isinstance(given, CrossValidation) else given
        require_fit(fit, repr(name))
        try:
            ready[name] = scorable(fit, models.get(name))
            scored_names(ready[name])
        except FitError as error:
            raise FitError(f"{name!r}: {error}") from error
    require_same_data(ready)

    singly = isinstance(by, str) and by == OBSERVATION
    correlated = len(ready) > 1 and any(method_of(fit) != INDEPENDENT for fit in ready.values())
    can_refit = all("recipe" in fit.attrs or name in models for name, fit in ready.items())
    if held or (not singly and (by is not None or (correlated and can_refit))):
        if max_matches is not None or max_refits is not None:
            raise FitError("max_matches and max_refits apply only with by='observation' here.")
        held = held or {n: _refitted(fit, by, models.get(n), workers) for n, fit in ready.items()}
        ranking = _ranking_by_fold(held)
        rows = {name: _row_by_fold(result) for name, result in held.items()}
    else:
        limits = {"max_matches": max_matches, "max_refits": max_refits, "workers": workers}
        scores = {name: score(fit, models.get(name), **limits) for name, fit in ready.items()}
        ranking = _ranking(pd.DataFrame({n: s.pointwise["elpd"] for n, s in scores.items()}))
        # The two kinds of score under autocorrelation answer different questions.
        unlike = {CONDITIONAL, SEQUENTIAL} <= {result.method for result in scores.values()}
        if unlike or (correlated and not singly):
            ranking = pd.DataFrame(np.nan, list(scores), _RANKING)
        rows = {name: _row_by_observation(ready[name], scores[name]) for name in scores}
    table = ranking.join(pd.DataFrame(list(rows.values()), list(rows))).rename_axis("model")
    return table[[*_FIRST_COLUMNS, *table.columns.drop(_FIRST_COLUMNS)]]


def _refitted(fit: xr.DataTree, by: Any, model: Any, workers: int | None) -> CrossValidation:
    """Cross-validate. The default blocks are kept in the fit, and saved with it."""
    from pysbm.comparison.cross_validation import cross_validate

    if by is not None:
        return cross_validate(fit, by, model=model, workers=workers)
    if "blocks" not in fit.children or fit["blocks"].attrs["seed"] != seed_of(fit):
        fit["blocks"] = cross_validate(fit, BLOCK, model=model, workers=workers).to_tree()
        fit["blocks"].attrs["seed"] = seed_of(fit)
    return CrossValidation.from_tree(fit.children["blocks"], fit)


def _ranking(elpd: pd.DataFrame) -> pd.DataFrame:
    """Return rank, weight and differences from ``arviz.compare``, given a column per model."""
    from arviz_stats import compare as arviz_compare
    from arviz_stats.utils import ELPDDataLOO

    elpd = elpd.sub(elpd.max(axis=1), axis=0)  # ArviZ exponentiates: keep clear of underflow.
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
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return arviz_compare(results, method="stacking", round_to="none")[_RANKING]


def _ranking_by_fold(results: Mapping[str, CrossValidation]) -> pd.DataFrame:
    (first, ours), *others = results.items()
    for other, theirs in others:
        pairs = (set(result.pointwise["fold"].items()) for result in (ours, theirs))
        if ours.method != theirs.method or set.symmetric_difference(*pairs):
            raise FitError(
                f"{first!r} and {other!r} were cross-validated on different folds, so cannot be"
                " compared. Give both the same settings."
            )
    elpd = pd.DataFrame({name: result.folds["elpd"] for name, result in results.items()})
    ranking = _ranking(elpd.clip(lower=-1e100))
    gaps, sizes = elpd.sub(elpd[ranking.index[0]], axis=0), ours.folds["observations"]
    ranking["elpd_diff"] = gaps.sum()
    ranking["dse"] = pd.Series({name: standard_error(gap, sizes) for name, gap in gaps.items()})
    return ranking


def _row_by_observation(fit: xr.DataTree, result: Score) -> dict:
    pointwise = observation_table(fit)[["variable"]].join(result.pointwise)
    counts = {"unreliable": result.unreliable, "folds": len(pointwise)}
    return _row(fit, result, result, pointwise, fitted_skill(fit)) | counts


def _row_by_fold(result: CrossValidation) -> dict:
    unreliable = int(result.folds["observations"][~result.reliable].sum())
    row = _row(result.fit, result, unrepaired(result.fit), result.pointwise, result.skill())
    return row | {"unreliable": unreliable, "folds": len(result.folds)}


def _row(
    fit: xr.DataTree,
    result: Score | CrossValidation,
    single: Score,
    pointwise: pd.DataFrame,
    skill: pd.DataFrame,
) -> dict:
    diagnosis, streams = diagnose(fit), pointwise.groupby("variable")["elpd"].sum()
    streams = streams.rename({"diff": "diff_"}).add_prefix("elpd_")
    beaten = skill["variable"][skill["beats_baseline"].eq(False)].unique()
    return {
        "elpd": result.elpd,
        "se": result.se,
        "looic": -2 * single.elpd,
        "p_loo": single.p_loo,
        **information_criteria(log_likelihood(fit)),
        **explained_variance(fit),
        "divergences": diagnosis.divergences,
        "solver_failures": diagnosis.solver_failures,
        "max_rhat": diagnosis.max_rhat,
        "min_ess": diagnosis.min_ess,
        "converged": diagnosis.converged,
        "max_pareto_k": single.pointwise["pareto_k"].max(),
        "repaired": single.repaired,
        "observations": len(pointwise),
        "method": result.method,
        **(streams if len(streams) > 1 else {}),
        "below_baseline": STREAM_SEPARATOR.join(beaten),
    }
