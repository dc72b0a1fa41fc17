"""Refitting without a fold, and the joint density that the refit gives to the fold."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm import calibration
from pysbm.calibration.settings import options_of
from pysbm.comparison.bridge import (
    WANTED_ERROR,
    Estimate,
    Normal,
    bridge,
    in_turn,
    log_constant,
    log_mean,
    thinned,
)
from pysbm.comparison.calibrated import Calibrated, Given, at_points, can_bridge, points_of
from pysbm.comparison.pointwise import Mask, predictions
from pysbm.diagnostics import Diagnosis, FitWarning, diagnose
from pysbm.tables.forcing import Floats

# A refit starts inside the posterior and has few numbers to find, so it can be short.
_SHORT = {"draws": 500, "tune": 300}
_MAX_RHAT, _MIN_ESS, _MAX_DIVERGENT_SHARE = 1.05, 100, 0.01
_ENOUGH_DRAWS = 2000


@dataclass(frozen=True, eq=False)
class Posterior:
    """Unconstrained draws ``given`` some observations, and what they predict of the others."""

    given: Given
    points: Floats
    converged: bool
    exact: bool
    predictions: pd.DataFrame | None = None
    fit: xr.DataTree | None = None

    @classmethod
    def of(cls, calibrated: Calibrated) -> "Posterior":
        diagnosis, given = diagnose(calibrated.fit), Given.of(calibrated.fit, calibrated.kept)
        return cls(given, calibrated.points, _serves(diagnosis), can_bridge(diagnosis))


def refit(calibrated: Calibrated, kept: Mask, options: dict[str, Any], keep: bool) -> Posterior:
    """Sample as the fit was sampled: briefly, and at length only if that does not serve."""
    model = calibrated.fitted_to(kept)
    own = options_of(calibrated.fit)
    if options.get("method", own["method"]) != own["method"]:
        own = {"method": options["method"]}
    own |= {"start": calibrated.fit, "progressbar": False}
    attempts = [own | options]
    if own["method"] == "nuts" and not options.keys() & _SHORT.keys():
        short = {name: min(own.get(name) or most, most) for name, most in _SHORT.items()}
        careful = {name: value for name, value in own.items() if name != "target_accept"}
        attempts = [own | short | {"attempts": 1} | options]
        if _serves(diagnose(calibrated.fit)):  # Otherwise the same care would fail again.
            attempts.append(careful | options)
    for settings in attempts:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            fit = calibration.fit(model, **settings)
        if _serves(diagnosis := diagnose(fit)):
            break
    return Posterior(
        Given.of(fit, kept),
        points_of(fit, model),
        _serves(diagnosis),
        can_bridge(diagnosis),
        predictions(fit, ~kept),
        fit if keep else None,
    )


def _serves(diagnosis: Diagnosis) -> bool:
    return diagnosis.converged or (
        diagnosis.max_rhat <= _MAX_RHAT
        and diagnosis.min_ess >= _MIN_ESS
        and diagnosis.divergences <= _MAX_DIVERGENT_SHARE * diagnosis.chains * diagnosis.draws
    )


def joint_score(
    calibrated: Calibrated, unseen: Posterior, seen: Posterior, order: np.ndarray, seed: Any
) -> tuple[Floats, dict[str, float]]:
    """Return the log density of each held-out observation, given those before it in ``order``.

    Their sum is the joint density. A plain mean of the likelihood over the refit misses it by far
    when the fold pins down effects of its own, as few draws of those are near. So the draws of
    the posterior that has ``seen`` the fold are weighted too, which needs the ratio of the two
    posteriors' constants. That one only proposes: the priors and errors are those of the refit.
    """
    rng, runs = np.random.default_rng(seed), []
    *densities, added = calibrated.fold_densities(unseen.given, seen.given)
    function = at_points(calibrated.model, [*densities, added[order]])

    def run(points: Floats) -> list[Floats]:
        results = function(points)
        runs.append(np.isinf(results[0]).ravel())
        return results

    def constant(side: int) -> Estimate:
        return log_constant(
            lambda points: run(points)[side], sides[side].points, rng, wanted=wanted
        )

    sides, wanted = (unseen, seen), calibrated.wanted_error
    count = round(_ENOUGH_DRAWS * WANTED_ERROR / wanted)
    samples = [thinned(side.points, count) for side in sides]
    exact = unseen.exact and seen.exact
    if not exact:  # Draws of unknown density cannot be weighted, unlike those of normals like them.
        normals = [Normal.like(side.points) for side in sides]
        samples = [normal.draw(rng, count)[None] for normal in normals]
    target, other, terms = map(list, zip(*map(run, samples), strict=True))
    if exact:
        first, second = target, other
        with np.errstate(invalid="ignore"):
            ratio = bridge(*(np.nan_to_num(b - a) for a, b in zip(first, second, strict=True)))
        if ratio.se > 2 * wanted:  # Posteriors far apart each still overlap a normal.
            low, high = constant(0), constant(1)
            apart = Estimate(
                high.value - low.value, np.hypot(low.se, high.se), min(low.ess, high.ess)
            )
            ratio = min(ratio, apart, key=lambda estimate: estimate.se)
    else:
        first, second = ([normal.log_density(points) for points in samples] for normal in normals)
        ratio = Estimate(0.0, 0.0, np.inf)

    counts = np.log([values.size for values in target])
    mixture = np.logaddexp(counts[0] + _flat(first), counts[1] + _flat(second) - ratio.value)
    with np.errstate(invalid="ignore"):
        weights = np.fmax(_flat(target) - mixture, -np.inf)
    all_terms = np.concatenate([values.reshape(-1, len(order)) for values in terms])
    scores, (before, after) = in_turn(weights, all_terms)
    # The ratio holds the error of each posterior's own draws. Uneven weights add to it.
    unevenness = sum(
        max(1 / max(w.ess, 1) - 1 / x.size, 0) for w, x in zip((before, after), target, strict=True)
    )
    se = np.sqrt(ratio.se**2 + unevenness) if exact else np.hypot(before.se, after.se)
    plain = log_mean(terms[0].sum(axis=-1)) if exact else after._replace(value=scores.sum())
    return scores, {
        "mcse": float(se),
        "ess": min(ratio.ess, before.ess, after.ess),
        "plain_elpd": plain.value,
        "plain_mcse": plain.se,
        "plain_ess": plain.ess,
        "runs": sum(map(len, runs)),
        "failed": int(sum(map(np.sum, runs))),
    }


def _flat(parts: Any) -> Floats:
    return np.concatenate(parts, axis=None)
