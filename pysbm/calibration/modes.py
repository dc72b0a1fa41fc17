"""Finding the modes of a density, so that no chain is lost in one of no weight.

Pool models have such modes: a fast pool that is gone before the first reading fits badly, yet no
small change fits better. If every chain settles there, R-hat sees nothing wrong.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from pysbm.calibration.curvature import Normal, gauss_newton, probed, refinements
from pysbm.calibration.density import Density, Frame
from pysbm.calibration.groups import Chains, named_values
from pysbm.calibration.settings import Job
from pysbm.errors import FitError
from pysbm.solvers import watch_failures
from pysbm.solvers.failures import Failures
from pysbm.tables.forcing import Floats

# A mode this far below the best, in logarithms, is no part of the posterior.
_NEGLIGIBLE = 20.0
_QUICK_CLIMBS = 16
_QUICK_OPTIONS = {"maxiter": 150, "ftol": 1e-6}
_STARTS, _COSTLY_STARTS = 8, 6
_ROUND_OPTIONS = {"maxiter": 30, "maxfun": 40, "maxcor": 30, "ftol": 0, "gtol": 1e-3}
_ROUNDS, _LEAST_GAIN = 20, 0.05
_LEAST_SHARE, _VALLEY = 1e-3, 1.5
_PAIRS = 256
_JITTER = 0.2
_WALL = 1e100


@dataclass(frozen=True, eq=False)
class Mode:
    """A hill of a density, on which ``climbs`` searches ended.

    Attributes
    ----------
    point, log_density
        The highest point that was found on it.
    normal, log_mass
        An approximation to the whole hill, and the logarithm of the mass that this covers.
    """

    point: Floats
    log_density: float
    normal: Normal
    log_mass: float = -np.inf
    climbs: int = 1

    def holds(self, point: Floats) -> bool:
        reach = max(2.5, 0.9 * np.sqrt(point.size))
        return bool(np.linalg.norm(self.normal.standardised(point)) < reach)

    def is_at(self, other: "Mode") -> bool:
        """Tell whether two searches ended on one peak, however their normals differ."""
        one, two = self.normal.standardised(np.array([self.point, other.point]))
        return bool(np.linalg.norm(one - two) < 0.5)


def find_modes(
    density: Density, starts: int | Floats = _STARTS, seed: int = 0, workers: int = 1
) -> list[Mode]:
    """Climb a density from several points, and return its distinct hills, heaviest first.

    A climb is L-BFGS, in coordinates that the Gauss-Newton matrix whitens every few dozen steps.
    A normal is then fitted around its peak, and slides off it if that was only a ripple.

    Parameters
    ----------
    starts
        Points, one to a row, or how many to scatter. The first of those is the priors' middle.
    """
    modes: list[Mode] = []
    rng = np.random.default_rng(seed)
    # Threads slow such small products, and change their rounding.
    with threadpool_limits(1):
        with watch_failures([density.logp]) as failures:
            points = _scattered(density, starts, seed) if isinstance(starts, int) else starts
            points = points[np.isfinite(density.log_density(points))]
        if not len(points):
            raise cannot_start(failure_details(failures))
        peaks = [climb(density, point, least_gain=density.size) for point in points]
        for peak in sorted(peaks, key=lambda peak: -peak.log_density):
            hill = _explored(density, peak, modes, rng, workers)
            same = next((m for m in modes if m.holds(hill.normal.centre) or m.is_at(hill)), None)
            same = same or next((m for m in modes if _are_joined(density, m, hill, rng)), None)
            if same is not None:
                modes.remove(same)
                hill = replace(max(same, hill, key=lambda m: m.log_mass), climbs=same.climbs + 1)
            modes.append(hill)
    return sorted(modes, key=lambda mode: (-mode.log_mass, -mode.log_density))


def climb(density: Density, point: Floats, least_gain: float = _LEAST_GAIN) -> Mode:
    """Return the nearest peak. The climb ends with a round that gains less than ``least_gain``."""

    def cost(z: Floats, normal: Normal) -> tuple[float, Floats]:
        logp, gradient = evaluate(normal.at(z))
        return min(-logp, _WALL), -gradient @ normal.factor

    with density.function() as evaluate:
        height = evaluate(point)[0]
        for _ in range(_ROUNDS):
            normal = Normal(point, gauss_newton(density, point))
            peak = minimize(cost, 0 * point, normal, "L-BFGS-B", jac=True, options=_ROUND_OPTIONS)
            gain, point, height = -peak.fun - height, normal.at(peak.x), -float(peak.fun)
            if gain < least_gain or peak.status == 0:
                break
    return Mode(point, height, Normal(point, normal.factor))


def _explored(
    density: Density, peak: Mode, known: Sequence[Mode], rng: np.random.Generator, workers: int
) -> Mode:
    """Fit a normal around a peak, until it reaches a known mode or is plainly negligible."""
    best, hill = max((mode.log_mass for mode in known), default=-np.inf), peak
    is_low = any(peak.log_density < mode.log_density - _NEGLIGIBLE / 2 for mode in known)
    steps = refinements(density, peak.normal, rng, workers)
    for number in count():
        if any(mode.holds(hill.normal.centre) for mode in known):
            return replace(hill, log_mass=-np.inf)
        if (step := next(steps, None)) is None:
            break
        gain, hill = step[1] - hill.log_mass, replace(hill, normal=step[0], log_mass=step[1])
        if number >= 3 and is_low and hill.log_mass + 10 * max(gain, 0) < best - _NEGLIGIBLE:
            break
    starts = np.array([peak.point, hill.normal.centre])
    is_left = not hill.holds(peak.point) and np.isfinite(density.log_density(starts[1]))
    top = climb(density, starts[int(is_left)])
    return replace(hill, point=top.point, log_density=top.log_density)


def _are_joined(density: Density, one: Mode, other: Mode, rng: np.random.Generator) -> bool:
    """Tell whether two hills of some weight have no valley halfway between them."""
    if not abs(one.log_mass - other.log_mass) < _NEGLIGIBLE:
        return False
    lighter = min(one, other, key=lambda mode: mode.log_mass)
    halfway = Normal((one.normal.centre + other.normal.centre) / 2, lighter.normal.factor)
    return probed(density, halfway, rng)[0] > lighter.log_mass - _VALLEY


def for_job(density: Density, job: Job) -> list[Mode]:
    """Search from scattered points, or from the best of a few draws of an earlier fit."""
    usual = _COSTLY_STARTS if density.is_costly else _STARTS
    number = job.given.get("starts", usual if job.start is None else 0)
    starts = _scattered(density, number, job.seed)
    if job.start is not None:
        draws = job.start.reshape(-1, density.size)
        draws = draws[:: len(draws) // _QUICK_CLIMBS + 1]
        starts = np.vstack([draws[density.log_density(draws).argmax()], starts])
    return find_modes(density, starts if len(starts) else number, job.seed, job.cores)


def failure_details(failures: Failures) -> str:
    return f"The commonest cause: {failures.cause()}." if failures.count else ""


def cannot_start(details: str) -> FitError:
    return FitError(
        "The fit could not start: the log density or its gradient is not finite anywhere near"
        f" the middle of the priors. {details or 'model.debug() shows which term is at fault.'}"
    )


def shares(modes: Sequence[Mode]) -> Floats:
    """Return each mode's share of the posterior, by their normal approximations."""
    return softmax([max(mode.log_mass, -_WALL) for mode in modes])


def polished(density: Density, mode: Mode, rng: np.random.Generator, workers: int) -> Mode:
    """Refit a mode's normal to many more points than a search can afford."""
    for normal, log_mass in islice(refinements(density, mode.normal, rng, workers, _PAIRS), 4):
        mode = replace(mode, normal=normal, log_mass=log_mass)
    return mode


def weighty(modes: Sequence[Mode]) -> list[Mode]:
    """Return the modes whose share of the posterior is worth sampling."""
    return [mode for mode, share in zip(modes, shares(modes), strict=True) if share >= _LEAST_SHARE]


def as_json(modes: Sequence[Mode], density: Density) -> str:
    """Return the columns of `Diagnosis.modes`."""
    found = {
        "share": shares(modes).tolist(),
        "log_density": [mode.log_density for mode in modes],
        "climbs": [mode.climbs for mode in modes],
    }
    values = named_values(np.array([mode.point for mode in modes]), density.shapes, density.model)
    return json.dumps(
        found | {name: x for name, x in values.to_dict("list").items() if name not in found}
    )


def _scattered(density: Density, number: int, seed: int) -> Floats:
    """Return up to ``number`` points at which the model can be solved."""
    scatter = np.random.default_rng(seed).uniform(-2, 2, (10, number, density.size))
    scatter[0, :1] = 0
    found = np.empty((0, density.size))
    for points in density.frame.centre + scatter:
        found = np.vstack([found, points[np.isfinite(density.log_density(points))]])
        if len(found) >= number:
            break
    return found[:number]


def after_search(density: Density, seed: int, climbs: int | None = None) -> Frame:
    """Climb from scattered points. If some peaks are negligible, start chains on the others.

    Otherwise the chains start dispersed as usual. This needs coordinates of about unit scale and
    without funnels, as pysbm's own models have.
    """

    def cost(point: Floats) -> tuple[float, Floats]:
        logp, gradient = evaluate(point)
        return min(-logp, _WALL), -gradient

    scatter = np.random.default_rng(seed).uniform(-2, 2, (climbs or _QUICK_CLIMBS, density.size))
    with threadpool_limits(1), density.function() as evaluate:
        peaks = [
            minimize(cost, start, jac=True, method="L-BFGS-B", options=_QUICK_OPTIONS)
            for start in density.frame.centre + scatter
        ]
    peaks = sorted((peak for peak in peaks if peak.fun < _WALL), key=lambda peak: peak.fun)
    good = [peak.x for peak in peaks if peak.fun < peaks[0].fun + _NEGLIGIBLE]
    if len(good) == len(peaks):
        return density.frame
    return Frame(good[0], np.full(density.size, _JITTER), tuple(good[1:]))


def after_run(run: Chains) -> Frame | None:
    """Start all chains beside the best one, if every other is with it or in a negligible mode."""
    spread = run.points.std(axis=1)
    with np.errstate(divide="ignore"):
        log_mass = run.stats["logp"].to_numpy().mean(axis=1) + np.log(spread).sum(axis=1)
    best = log_mass.argmax()
    centres = run.points.mean(axis=1)
    stuck = log_mass < log_mass[best] - _NEGLIGIBLE
    with_best = (np.abs(centres - centres[best]) < 2 * spread[best]).all(axis=1)
    return Frame(centres[best], spread[best]) if stuck.any() and all(stuck | with_best) else None
