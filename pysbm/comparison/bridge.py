"""Normalising constants from draws, by bridge sampling (Meng and Wong 1996) and by weighting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logsumexp

from pysbm.tables.forcing import Floats

# Enough for a probability to a few percent. More model runs are made only to get there.
WANTED_ERROR, ERROR_OF_OUTSIDE = 0.03, 0.1
FEWEST_EFFECTIVE = 50
_FIRST_RUNS, _MOST_RUNS, _RUNS_PER_DRAW = 1000, 8000, 4
_SHRINKAGES = (1e-9, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0)

type LogDensity = Callable[[Floats], Floats]


class Estimate(NamedTuple):
    """A logarithm, its Monte Carlo standard error, and how many draws it rests on in effect."""

    value: float
    se: float
    ess: float


def bridge(below: Floats, above: Floats) -> Estimate:
    """Return the log ratio of the normalising constants of two densities.

    Parameters
    ----------
    below, above
        The log ratio of the densities at draws from the denominator and from the numerator, by
        chain and draw.
    """
    below, above = (np.clip(ratios, -1e100, 1e100) for ratios in (below, above))
    shift = brentq(
        lambda x: expit(below - x).sum() - expit(x - above).sum(), -1e101, 1e101, maxiter=2000
    )
    sides = [expit(below - shift), expit(shift - above)]
    overlap = float(sum((side * (1 - side)).sum() for side in sides))
    value = shift - np.log(below.size / above.size)
    if overlap < 1e-12:
        return Estimate(value, np.inf, overlap)
    # The first allows for autocorrelation, but stays near 1 however far apart the draws are.
    variance = max(
        sum(side.var() / side.mean() ** 2 / _effective_size(side) for side in sides),
        1 / overlap - 1 / below.size - 1 / above.size,
    )
    return Estimate(value, float(np.sqrt(variance)), 4 * overlap)


def log_mean(log_weights: Floats) -> Estimate:
    """Return the log of the mean weight, with the effective sample size ``(Σw)² / Σw²``."""
    total = float(logsumexp(log_weights))
    if not np.isfinite(total):
        return Estimate(total, np.inf, 0.0)
    ess = 1 / float(np.exp(2 * (log_weights - total)).sum())
    se = np.sqrt(max(1 / ess - 1 / log_weights.size, 0))
    return Estimate(total - np.log(log_weights.size), float(se), ess)


def in_turn(log_weights: Floats, terms: Floats) -> tuple[Floats, list[Estimate]]:
    """Score each column of ``terms`` given those before it; also the first and last weights."""
    running = np.cumsum(np.column_stack([log_weights, terms]), axis=1)
    totals = logsumexp(running, axis=0)
    with np.errstate(invalid="ignore"):  # What follows an impossible observation adds nothing.
        scores = np.where(np.isinf(totals[:-1]), 0.0, np.diff(totals))
    return scores, [log_mean(running[:, end]) for end in (0, -1)]


def _effective_size(values: Floats) -> float:
    from arviz_stats.base import array_stats

    if values.ndim < 2 or values.shape[1] < 8 or not np.ptp(values):
        return values.size
    return float(np.fmin(array_stats.ess(values, method="mean"), values.size))


@dataclass(frozen=True, eq=False)
class Normal:
    """A normal distribution, by the ``axes`` and ``variances`` of its correlation matrix."""

    centre: Floats
    scale: Floats
    axes: Floats
    variances: Floats

    @classmethod
    def like(cls, points: Floats) -> "Normal":
        """Match draws, by chain and draw, but for correlations that later draws do not repeat."""
        cut = 3 * points.shape[1] // 4
        trial, later = cls._matching(points[:, :cut]), points[:, cut:]
        squares = (trial._whitened(later) ** 2).mean(axis=(0, 1))

        def misfit(share: float) -> float:
            variances = share + (1 - share) * trial.variances
            return (squares / variances + np.log(variances)).sum()

        share, whole = min(_SHRINKAGES, key=misfit), cls._matching(points)
        return cls(whole.centre, whole.scale, whole.axes, share + (1 - share) * whole.variances)

    @classmethod
    def _matching(cls, points: Floats) -> "Normal":
        flat = points.reshape(-1, points.shape[-1])
        centre, scale = flat.mean(axis=0), np.fmax(flat.std(axis=0), 1e-100)
        standard = (flat - centre) / scale
        variances, axes = np.linalg.eigh(standard.T @ standard / len(flat))
        return cls(centre, scale, axes, variances.clip(0))

    def _whitened(self, points: Floats) -> Floats:
        return (points - self.centre) / self.scale @ self.axes

    def draw(self, rng: np.random.Generator, count: int) -> Floats:
        noise = rng.standard_normal((count, len(self.centre))) * np.sqrt(self.variances)
        return self.centre + self.scale * (noise @ self.axes.T)

    def log_density(self, points: Floats) -> Floats:
        squares = (self._whitened(points) ** 2 / self.variances).sum(axis=-1)
        return (
            -0.5 * (squares + np.log(2 * np.pi * self.variances).sum()) - np.log(self.scale).sum()
        )


def thinned(points: Floats, most: int) -> Floats:
    """Keep about ``most`` draws, evenly spaced in each chain."""
    return points[:, :: max(1, points.shape[0] * points.shape[1] // most)]


def log_constant(
    log_density: LogDensity,
    points: Floats,
    rng: np.random.Generator,
    *,
    exact: bool = True,
    wanted: float = WANTED_ERROR,
) -> Estimate:
    """Return the log of the integral of a density, given draws from it by chain and draw.

    A normal is fitted to the first half of each chain, and bridged to the second: with the same
    draws for both, the result would be biased. Draws that are not ``exact`` only shape the normal,
    which is then weighted.
    """
    half = points.shape[1] // 2
    normal = Normal.like(points[:, :half] if exact else points)

    def ratios(at: Floats) -> Floats:
        return log_density(at) - normal.log_density(at)

    below, above, runs = np.empty(0), np.empty(0), _FIRST_RUNS
    # With few draws, most of the error is theirs, and further runs would not lessen it.
    most = min(_MOST_RUNS, _RUNS_PER_DRAW * points[..., 0].size) if exact else _MOST_RUNS
    while True:
        below = np.append(below, ratios(normal.draw(rng, runs - below.size)))
        if exact:
            own = thinned(points[:, half:], runs)
            above = above if above.shape == own.shape[:2] else ratios(own)
        estimate = bridge(below, above) if exact else log_mean(below)
        if estimate.se <= wanted or runs >= most:
            return estimate
        runs *= 2
