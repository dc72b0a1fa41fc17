"""Leave-one-out scores for the observations where plain importance sampling fails."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor
import xarray as xr
from arviz_stats import loo, loo_moment_match
from arviz_stats.base import array_stats

from pysbm.calibration import recipe_of
from pysbm.calibration.density import Density, Frame
from pysbm.calibration.nuts import Settings, run_nuts
from pysbm.calibration.results import pointwise_log_likelihood
from pysbm.comparison.bridge import bridge
from pysbm.comparison.calibrated import at_points, points_of, pointwise_terms, require_same_terms
from pysbm.comparison.pointwise import is_outside, log_likelihood, scored_names
from pysbm.parallel import available_cores
from pysbm.tables.forcing import Floats

if TYPE_CHECKING:
    from pysbm.comparison.loo import Score

# Matching picks the moves that lower k, so its k flatters. Against exact scores, stopping at the
# usual 0.7 left errors of up to 2, and stopping here under 0.5.
_MATCHED_K = 0.5
_MAX_REFIT_RHAT = 1.05
# Every step of a repair solves the model once for each draw, so longer fits are thinned.
_ENOUGH_DRAWS = 2000
_MOST_MATCHES, _MOST_REFITS = 100, 20
# By default each kind of repair stops once it has solved the model as often as the sampler did, or
# for this many unknowns and observations in all if that is more. Counted, not timed, so that the
# same fit always gives the same score.
_AFFORDABLE_VALUES = 100_000_000
# A refit starts inside the posterior and has one number to find, so it can be short.
_SHORT: dict[str, Any] = {"chains": 2, "tune": 300, "draws": 500, "thin": 1}


class Repairer:
    """Mends the worst rows of a fit's `Score`, in place."""

    def __init__(self, fit: xr.DataTree, model: pm.Model, seed: int) -> None:
        self._model, self._seed = model, seed
        self._settings = replace(Settings(**json.loads(fit.attrs.get("settings", "{}"))), **_SHORT)
        self._recipe, self._outside = recipe_of(model), is_outside(fit)
        self._log_likelihood = log_likelihood(fit)
        points = points_of(fit, model)
        chains, draws, unknowns = points.shape
        self._thin = max(1, min(chains * draws // _ENOUGH_DRAWS, draws))
        self._points = points[:, :: self._thin]
        self._log_likelihood = self._log_likelihood[:, :: self._thin]

        stats = fit["sample_stats"].dataset if "sample_stats" in fit.children else xr.Dataset()
        size = unknowns + self._log_likelihood.shape[-1]
        self._allowance = max(np.sum(stats.get("n_steps", 0)).item(), _AFFORDABLE_VALUES // size)
        # Metropolis is chosen where solves are slow, so such a model is never small.
        if self._settings.method == "metropolis":
            self._allowance = stats.attrs.get("simulations", 0)
        self._solves, self._last_solve = 0, np.inf

        self._left_out = pytensor.shared(np.array(0), name="left_out")
        if self._recipe is None:
            pointwise = pointwise_terms(model, scored_names(fit))
        else:
            (pointwise,) = model.replace_rvs_by_values([pointwise_log_likelihood(model)])
        self._term = pointwise[self._left_out]
        self._function = at_points(model, [model.logp(), self._term])
        _, term = self._evaluate(self._points[:1, :4], 0)
        require_same_terms(term, self._log_likelihood[:1, :4, 0])

    def match_moments(self, score: "Score", efficiency: float, limit: int | None) -> None:
        """Move the draws towards each leave-one-out posterior, and weight them again."""
        # The weighted means of so many unknowns are mostly noise, and no match succeeds.
        hopeless = limit is None and self._points.shape[-1] > _ENOUGH_DRAWS / 4
        if self._model.discrete_value_vars or hopeless:
            return
        for row in self._worst(score, limit, _MOST_MATCHES):
            k = score.pointwise["pareto_k"].iloc[row]
            elpd, k = self._matched(row, k, min(efficiency * self._thin, 1.0))
            if k <= min(score.good_k, _MATCHED_K) and np.isfinite(elpd):
                _record(score, row, elpd, k, "moment matching")

    def refit(self, score: "Score", limit: int | None, workers: int | None) -> None:
        """Sample each leave-one-out posterior, with the code that is compiled already."""
        unaffordable = limit is None and self._settings.method == "metropolis"
        if self._model.discrete_value_vars or self._outside or unaffordable:
            return
        frame = _frame_of(self._points)
        cores = min(workers or available_cores(), self._settings.chains)
        for row in self._worst(score, limit, _MOST_REFITS):
            settings = replace(self._settings, seed=self._seed + int(row))
            density = self._density_without(row, str(score.pointwise.index[row]))
            run = run_nuts(density, settings, frame, cores=cores)
            self._solves += round(
                run.stats["n_steps"].sum().item() * (1 + settings.tune / settings.draws)
            )
            points = run.points
            logp, term = self._evaluate(points, row)
            if not array_stats.rhat(term) > _MAX_REFIT_RHAT:
                _record(score, row, self._bridged(row, points, logp, term), 0.0, "refit")

    def _worst(self, score: "Score", limit: int | None, default: int) -> Iterator[int]:
        """Yield unreliable rows, worst first: ``limit`` of them, or as many as are affordable."""
        k = score.pointwise["pareto_k"].to_numpy()
        self._last_solve = self._solves + self._allowance if limit is None else np.inf
        count = min(default if limit is None else limit, score.unreliable)
        for row in np.argsort(-k, kind="stable")[:count].tolist():
            if self._solves >= self._last_solve:
                return
            yield row

    def _bridged(self, row: int, points: Floats, logp: Floats, term: Floats) -> float:
        """Return an observation's elpd, given draws from the posterior without it.

        Its density is the ratio of the two posteriors' normalising constants. A plain mean of its
        likelihood over the refit is far too low for an outlier, as the two barely overlap. So
        bridge between them, as they are or moved onto each other, whichever overlaps more.
        """
        ours, theirs = _frame_of(self._points), _frame_of(points)
        stretch = ours.scale / theirs.scale
        moved_here, _ = self._evaluate(ours.centre + (points - theirs.centre) * stretch, row)
        there = self._evaluate(theirs.centre + (self._points - ours.centre) / stretch, row)
        with np.errstate(invalid="ignore"):
            unseen = moved_here - (logp - term)
            seen = self._logp - np.fmax(there[0] - there[1], -np.inf)
        jacobian = np.log(stretch).sum()
        plain = bridge(term, self._log_likelihood[..., row])
        return max(plain, bridge(unseen + jacobian, seen + jacobian), key=lambda x: x.ess).value

    def _density_without(self, row: int, label: str) -> Density:
        self._left_out.set_value(np.array(row))
        if self._recipe is None:
            return self._density_without_term
        model = self._recipe.replace(held_out=[*self._recipe.held_out, label]).build()
        # The bridge needs one prior on both sides, as importance sampling has.
        model["fixed"].set_value(self._model["fixed"].get_value())
        return Density(model)

    @cached_property
    def _logp(self) -> Floats:
        return self._evaluate(self._points, 0)[0]

    @cached_property
    def _density_without_term(self) -> Density:
        return Density(self._model, self._model.logp() - self._term)

    def _evaluate(self, points: Floats, row: int) -> list[Floats]:
        """Return the log density and one observation's log-likelihood, by chain and draw."""
        self._left_out.set_value(np.array(row))
        self._solves += points.shape[0] * points.shape[1]
        return self._function(points)

    def _matched(self, row: int, k: float, efficiency: float) -> tuple[float, float]:
        # ArviZ asks for the two halves of an evaluation one at a time.
        seen = {self._points.tobytes(): [self._logp, self._log_likelihood[..., row]]}

        def half(which: int, points: xr.DataArray) -> xr.DataArray:
            array = points.transpose("chain", "draw", ...).to_numpy()
            if (key := array.tobytes()) not in seen:
                if self._solves >= self._last_solve:
                    raise ValueError("This match has cost too much.")
                seen[key] = self._evaluate(array, row)
            return template.copy(data=seen[key][which])

        chains, draws, _ = self._points.shape
        coords = {"chain": np.arange(chains), "draw": np.arange(draws)}
        template = xr.DataArray(self._log_likelihood[..., row], coords)
        group = template.expand_dims(i=1, axis=-1).to_dataset(name="y")
        alone = xr.DataTree.from_dict({"log_likelihood": group})
        # ArviZ warns of each failure, which the refits then deal with.
        with warnings.catch_warnings(action="ignore"):
            try:
                original = loo(alone, pointwise=True, reff=efficiency)
                original.pareto_k[:] = k  # Thinning may have hidden the tail that all draws show.
                matched = loo_moment_match(
                    alone,
                    original,
                    log_prob_upars_fn=lambda points: half(0, points),
                    log_lik_i_upars_fn=lambda points, _: half(1, points),
                    upars=xr.DataArray(self._points, coords, ("chain", "draw", "element")),
                    reff=efficiency,
                    max_iters=10,
                    k_threshold=_MATCHED_K,
                    pointwise=True,
                )
            except ValueError:
                return np.nan, np.inf
        return matched.elpd_i.item(), matched.pareto_k.item()


def _frame_of(points: Floats) -> Frame:
    return Frame(points.mean(axis=(0, 1)), points.std(axis=(0, 1)))


def _record(score: "Score", row: int, elpd: float, k: float, how: str) -> None:
    score.pointwise.loc[score.pointwise.index[row], ["elpd", "pareto_k", "repair"]] = elpd, k, how
