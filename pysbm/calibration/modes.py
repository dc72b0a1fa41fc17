"""Where chains start, so that none is lost in a mode of no weight.

Pool models have such modes: a fast pool that is gone before the first reading fits badly, yet no
small change fits better. If every chain settles there, R-hat sees nothing wrong.
"""

from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from pysbm.calibration.density import Density, Frame
from pysbm.tables.forcing import Floats

if TYPE_CHECKING:
    from pysbm.calibration.nuts import Chains

# A mode this far below the best, in logarithms, is no part of the posterior.
_NEGLIGIBLE = 20.0
_CLIMBS = 16
_CLIMB_OPTIONS = {"maxiter": 150, "ftol": 1e-6}
_JITTER = 0.2
_WALL = 1e100


def after_search(density: Density, seed: int) -> Frame:
    """Climb from scattered points. If some peaks are negligible, start chains on the others.

    Otherwise the chains start dispersed as usual. This needs coordinates of about unit scale and
    without funnels, as pysbm's own models have.
    """

    def cost(point: Floats) -> tuple[float, Floats]:
        logp, gradient = density(point)
        is_finite = np.isfinite(logp) and np.isfinite(gradient).all()
        return (-logp, -gradient) if is_finite else (_WALL, np.zeros(density.size))

    scatter = np.random.default_rng(seed).uniform(-2, 2, (_CLIMBS, density.size))
    with threadpool_limits(1):  # Threads slow such small products, and change their rounding.
        peaks = [
            minimize(cost, start, jac=True, method="L-BFGS-B", options=_CLIMB_OPTIONS)
            for start in density.frame.centre + scatter
        ]
    peaks = sorted((peak for peak in peaks if peak.fun < _WALL), key=lambda peak: peak.fun)
    good = [peak.x for peak in peaks if peak.fun < peaks[0].fun + _NEGLIGIBLE]
    if len(good) == len(peaks):
        return density.frame
    return Frame(good[0], np.full(density.size, _JITTER), tuple(good[1:]))


def after_run(run: "Chains") -> Frame | None:
    """Start all chains beside the best one, if every other is with it or in a negligible mode."""
    spread = run.points.std(axis=1)
    with np.errstate(divide="ignore"):
        log_mass = run.stats["logp"].to_numpy().mean(axis=1) + np.log(spread).sum(axis=1)
    best = log_mass.argmax()
    centres = run.points.mean(axis=1)
    stuck = log_mass < log_mass[best] - _NEGLIGIBLE
    with_best = (np.abs(centres - centres[best]) < 2 * spread[best]).all(axis=1)
    return Frame(centres[best], spread[best]) if stuck.any() and all(stuck | with_best) else None
