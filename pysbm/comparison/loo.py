"""Leave-one-out scores by Pareto-smoothed importance sampling (doi:10.1007/s11222-016-9696-4)."""

import warnings
from dataclasses import dataclass
from hashlib import sha256
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import logsumexp

from pysbm import calibration
from pysbm.comparison.pointwise import fitted_rows, identities, is_outside, log_likelihood
from pysbm.diagnostics import FitWarning, diagnose, require_fit
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats

if TYPE_CHECKING:
    import pymc as pm

INDEPENDENT = "leave-one-out"
CONDITIONAL = "leave-one-out, given correlated neighbours"
SEQUENTIAL = "one step ahead"
_FEWEST_DRAWS = 25  # The tail that is smoothed is a fifth of these, and needs five.


@dataclass(frozen=True, eq=False)
class Score:
    """How well a fit predicts observations that it has not seen.

    Attributes
    ----------
    pointwise
        Indexed by observation: ``elpd``; ``lpd``, the same density with the observation seen;
        ``pareto_k`` after any repair, which is 0 for a refit; ``original_k``; and ``repair``,
        one of ``""``, ``"moment matching"`` and ``"refit"``.
    method
        What is predicted from what.
    good_k
        The largest Pareto k at which importance sampling is reliable with this many draws.
    """

    pointwise: pd.DataFrame
    method: str
    good_k: float

    @property
    def elpd(self) -> float:
        """The expected log predictive density; higher is better."""
        return float(self.pointwise["elpd"].sum())

    @property
    def se(self) -> float:
        values = self.pointwise["elpd"]
        return float(np.sqrt(len(values) * values.var(ddof=1)))

    @property
    def p_loo(self) -> float:
        """The effective number of parameters."""
        return float(self.pointwise["lpd"].sum()) - self.elpd

    @property
    def repaired(self) -> int:
        return int((self.pointwise["repair"] != "").sum())

    @property
    def unreliable(self) -> int:
        """The number of observations whose Pareto k is still too high."""
        return int((self.pointwise["pareto_k"] > self.good_k).sum())


def score(
    fit: xr.DataTree,
    model: "pm.Model | None" = None,
    *,
    max_matches: int | None = None,
    max_refits: int | None = None,
    workers: int | None = None,
) -> Score:
    """Score each observation as if it had been left out, repairing the unreliable scores.

    Where Pareto k is high, the draws are moved to match the moments of the posterior without the
    observation (doi:10.1007/s11222-020-09982-2); where that fails, the model is refitted. The
    result depends on the fit alone. It is kept in the fit's group ``loo``, and saved with it.

    Parameters
    ----------
    model
        The model that was sampled. Repairs need it for a fit that carries no recipe.
    max_matches, max_refits
        The most observations to repair in each way, worst first. By default whatever the kept
        score was made with, or else 100 and 20, and fewer where repairs would outlast the fit.
    workers
        The most cores for a refit; by default all. The result does not depend on it.
    """
    require_fit(fit)
    given = {"max_matches": max_matches, "max_refits": max_refits}
    for name, limit in given.items():
        if limit is not None and (not isinstance(limit, Integral) or limit < 0):
            raise FitError(f"{name} must be a whole number, 0 or more, not {limit!r}.")
    fit = scorable(fit, model)
    values = log_likelihood(fit)
    labels = identities(fit)
    method = method_of(fit)
    good_k = _good_k(values)
    can_repair = (model is not None or "recipe" in fit.attrs) and method != SEQUENTIAL
    can_repair = can_repair and diagnose(fit).exact
    digest = sha256(np.ascontiguousarray(values).data)
    seed = int.from_bytes(digest.digest()[:4])
    digest.update(repr(labels.tolist()).encode())

    kept = fit["loo"].attrs if "loo" in fit.children else {}
    limits = {name: limit for name, limit in given.items() if limit is not None}
    limits = {name: kept[name] for name in given if name in kept} | limits
    can_repair = can_repair and (not is_outside(fit) or limits.get("max_matches", 0) > 0)
    made_with = {"digest": digest.hexdigest(), **limits}
    if made_with.items() <= kept.items() and kept["had_model"] >= can_repair:
        result = Score(fit["loo"].to_dataset().to_dataframe().set_axis(labels), method, good_k)
    else:
        result = unrepaired(fit)
        if result.unreliable and can_repair:
            from pysbm.comparison.repair import Repairer

            repairer = Repairer(fit, model or calibration.recipe_of(fit).build(), seed)
            repairer.match_moments(result, _relative_efficiency(fit), limits.get("max_matches"))
            repairer.refit(result, limits.get("max_refits"), workers)
        attrs = {**made_with, "had_model": int(can_repair)}
        fit["loo"] = xr.Dataset.from_dataframe(result.pointwise.copy()).assign_attrs(attrs)
    if result.unreliable:
        warnings.warn(_unreliable_message(result, can_repair, fit), FitWarning, stacklevel=2)
    return result


def unrepaired(fit: xr.DataTree) -> Score:
    """Score by importance sampling alone, leaving the fit as it is."""
    values = log_likelihood(fit)
    pointwise = _importance_sampled(values, _relative_efficiency(fit)).set_axis(identities(fit))
    unseen = ~fitted_rows(fit)  # These need no weights.
    pointwise.loc[unseen, "elpd"] = pointwise["lpd"]
    pointwise.loc[unseen, ["pareto_k", "original_k"]] = 0.0
    return Score(pointwise, method_of(fit), _good_k(values))


def _good_k(values: Floats) -> float:
    return min(1 - 1 / np.log10(max(values.shape[0] * values.shape[1], 2)), 0.7)


def scorable(fit: xr.DataTree, model: "pm.Model | None") -> xr.DataTree:
    """Return the fit, completed from its model if it came straight from a PyMC sampler."""
    return (
        fit
        if model is None or "sampled" in fit["posterior"].attrs
        else calibration.adopt(fit, model)
    )


def method_of(fit: xr.DataTree) -> str:
    """Return what the terms of the fit's log-likelihood predict from what."""
    attrs = fit["log_likelihood"].attrs
    # Left to PyMC, a pysbm model's autocorrelated terms are those of its chain of errors.
    data = fit["constant_data"].data_vars if "constant_data" in fit.children else ()
    chained = any(str(name).startswith("previous of ") for name in data)
    if attrs.get("pointwise", "sequential" if chained else None) == "sequential":
        return SEQUENTIAL
    return CONDITIONAL if attrs.get("correlated") else INDEPENDENT


def _relative_efficiency(fit: xr.DataTree) -> float:
    """Mean effective sample size per draw, taken as ArviZ takes it."""
    from arviz_stats.base import array_stats

    posterior = fit["posterior"].to_dataset().transpose(..., "chain", "draw")
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    if chains * draws < _FEWEST_DRAWS:
        raise FitError(
            f"Scoring needs {_FEWEST_DRAWS} draws or more; the fit has {chains * draws}."
        )
    if chains == 1:
        return 1.0
    series = np.concatenate([x.to_numpy().reshape(-1, chains, draws) for x in posterior.values()])
    with np.errstate(invalid="ignore"):  # A few hundred quantities give the mean well enough.
        sizes = array_stats.ess(series[:: len(series) // 200 + 1], method="mean")
    return float(np.nanmean(sizes)) / (chains * draws)


def _importance_sampled(values: Floats, efficiency: float) -> pd.DataFrame:
    from arviz_stats.base import array_stats

    rows = []
    for column in values.reshape(-1, values.shape[-1]).T:
        try:
            weights, k = array_stats.psislw(column, r_eff=efficiency)
        except ValueError:  # The largest weights are all equal, so there is no tail to smooth.
            weights, k = -column - logsumexp(-column), 0.0
        k = np.inf if np.isnan(k) else float(k)
        rows.append((logsumexp(weights + column), logsumexp(column) - np.log(column.size), k, k))
    table = pd.DataFrame(rows, columns=["elpd", "lpd", "pareto_k", "original_k"])
    return table.assign(repair="")


def _unreliable_message(result: Score, can_repair: bool, fit: xr.DataTree) -> str:
    if can_repair:
        advice = (
            f"Another {result.repaired:,} were repaired. To repair more, which can take far longer"
            " than the fit, give max_matches and max_refits."
        )
    elif result.method == SEQUENTIAL:
        advice = "Scores under autocorrelated errors that are not normal cannot be repaired."
    elif is_outside(fit):
        advice = (
            "Repairs would run the outside simulator thousands of times each, so are made only if"
            " you give max_matches. Or leave out groups, with cross_validate."
        )
    elif not diagnose(fit).exact:
        advice = "The draws only approximate the posterior. Leave method out to sample it."
    else:
        advice = "Pass the model as well, and they will be repaired."
    return (
        f"The scores of {result.unreliable:,} of {len(result.pointwise):,} observations are"
        f" unreliable (Pareto k above {result.good_k:.2f}), the worst being"
        f" {result.pointwise['pareto_k'].idxmax()!r}. {advice}"
    )
