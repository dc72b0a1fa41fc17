"""The joint prior of all scalar parameters, as one density on unconstrained coordinates."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import sympy
from scipy.stats import qmc

from pysbm.calibration.fused import Fused
from pysbm.calibration.priors import Marginal
from pysbm.calibration.region import Limits, Order, arrange, at_tightest_sites
from pysbm.errors import ModelError
from pysbm.system.expressions import evaluate
from pysbm.tables.forcing import Floats

SMALLEST_SHARE = 1e-3
_BATCH = 2**14
_ENOUGH = 2**13
_PROBES = 512
_ONE_SD = np.array([0.158655, 0.5, 0.841345])


class JointPrior:
    """Independent priors, restricted to the possible region and normalised there.

    Each coordinate is centred and scaled, then mapped between the limits of its parameter, so
    that every point is a possible soil and zero is a typical one.

    Parameters
    ----------
    marginals
        In sampling order.
    fixed, per_site
        The other parameters: one number each, or one for each site.
    shifts
        Subtracted from a coordinate before it is mapped; expressions of earlier parameters.
    stretchable
        Positive parameters whose priors `stretched` may widen, with no change to the graph.

    Attributes
    ----------
    constants
        Every number that depends on ``fixed``, which the graph therefore takes as data.
    constrain
        The Op from a point and the constants to one vector: the sampled and fixed parameters, at
        their ``places``, and last the log density of the point.
    site_limits
        Limits that still name the parameters fixed per site.
    """

    def __init__(
        self,
        marginals: Mapping[str, Marginal],
        conditions: Sequence[Order],
        fixed: Mapping[str, float],
        per_site: Mapping[str, Floats],
        shifts: Mapping[str, sympy.Expr],
        stretchable: Collection[str] = (),
    ) -> None:
        self.marginals, self.shifts = dict(marginals), dict(shifts)
        self.constants = dict(fixed) | {f"stretch of {name}": 1.0 for name in stretchable}
        box = {name: Limits.between(m.lower, m.upper) for name, m in marginals.items()}
        self._scales = {
            name: _centre_and_spread(box[name], box[name].link({}, np).to_line(m.quantile(_ONE_SD)))
            for name, m in marginals.items()
        }
        probes = {**fixed, **per_site, **self._probes(box)}
        self.conditions = at_tightest_sites(conditions, per_site, probes)
        self.limits, self.walls = arrange(box, self.conditions, probes)
        self.site_limits = arrange(box, conditions, probes)[0] if per_site else self.limits
        self.share, inside = self._explore()
        log_constant = sum(m.log_constant for m in marginals.values()) - math.log(self.share)
        for name, limits in self.limits.items():
            if limits != box[name]:
                line = limits.link(inside, np).to_line(inside[name])
                centre, spread = _centre_and_spread(limits, np.quantile(line, _ONE_SD))
                self.constants |= {f"centre of {name}": centre, f"spread of {name}": spread}
                del self._scales[name]
            log_constant += math.log(self._scale(name, self.constants)[1])
        self.constants["log constant"] = log_constant
        self.places = {name: place for place, name in enumerate([*marginals, *fixed])}
        self.constrain = Fused.trace(self._constrain, len(marginals), len(self.constants))

    @property
    def names(self) -> list[str]:
        return list(self.marginals)

    def stretched(self, stretches: Mapping[str, float]) -> Self:
        """Return this prior with some marginals so many times as wide, in the same coordinates."""
        prior = copy.copy(self)
        prior.constants = self.constants | {f"stretch of {n}": x for n, x in stretches.items()}
        return prior

    def kernel(self, name: str, value: Any, constants: Mapping[str, Any], xp: Any) -> Any:
        """Return the log density of one marginal, less its ``log_constant``."""
        if (stretch := constants.get(f"stretch of {name}")) is None:
            return self.marginals[name].kernel(value, xp)
        return self.marginals[name].kernel(value / stretch, xp) - xp.log(stretch)

    def quantile(self, name: str, probability: Floats) -> Floats:
        stretch = self.constants.get(f"stretch of {name}", 1.0)
        return stretch * self.marginals[name].quantile(probability)

    def _scale(self, name: str, constants: Mapping[str, Any]) -> tuple[Any, Any]:
        if name in self._scales:
            return self._scales[name]
        return constants[f"centre of {name}"], constants[f"spread of {name}"]

    def _probes(self, box: Mapping[str, Limits]) -> dict[str, Floats]:
        rng = np.random.default_rng(0)
        probes = {}
        for name, (centre, spread) in self._scales.items():
            line = centre + spread * rng.uniform(-8, 8, (_PROBES, 1))
            probes[name] = box[name].link({}, np).to_value(line)[0]
        return probes

    def _explore(self) -> tuple[float, dict[str, Any]]:
        """Return the share of the unrestricted prior that is possible, and points within it."""
        coupled = [n for n in self.marginals if any(n in c.names for c in self.conditions)]
        if not coupled:
            return 1.0, {}
        sobol = qmc.Sobol(len(coupled), rng=0)
        batches: list[dict[str, Floats]] = []
        found = 0
        while found < _ENOUGH and len(batches) < 64:
            batches.append(self._possible(dict(zip(coupled, sobol.random(_BATCH).T, strict=True))))
            found += len(batches[-1][coupled[0]])
            if found < SMALLEST_SHARE * sobol.num_generated:
                raise ModelError(
                    f"Less than {SMALLEST_SHARE:.1%} of the prior of {', '.join(coupled)} is "
                    f"possible, given {'; '.join(map(str, self.conditions))}. "
                    "Change these priors, or the fixed values."
                )
        return found / sobol.num_generated, {**self.constants, **_joined(batches)}

    def _possible(self, probabilities: Mapping[str, Floats]) -> dict[str, Floats]:
        values = {name: self.quantile(name, p) for name, p in probabilities.items()}
        keep = np.ones(len(next(iter(values.values()))), dtype=bool)
        for condition in self.conditions:
            keep &= condition.margin({**self.constants, **values}) > 0
        return {name: value[keep] for name, value in values.items()}

    def _constrain(self, point: Sequence[Any], known: Sequence[Any], xp: Any) -> list[Any]:
        constants = dict(zip(self.constants, known, strict=True))
        values, log_density = dict(constants), constants["log constant"]
        for coordinate, name in zip(point, self.marginals, strict=True):
            centre, spread = self._scale(name, constants)
            line = centre + spread * coordinate
            if name in self.shifts:
                line = line - evaluate(self.shifts[name], values, xp)
            values[name], log_slope = self.limits[name].link(values, xp).to_value(line)
            log_density = log_density + (self.kernel(name, values[name], constants, xp) + log_slope)
        for wall in self.walls:
            log_density = xp.where(wall.margin(values, xp) > 0, log_density, -math.inf)
        log_density = xp.where(log_density < math.inf, log_density, -math.inf)
        return [*(values[name] for name in self.places), log_density]

    def log_density(self, point: Any, inputs: Sequence[Any]) -> Any:
        return self.constrain(point, *inputs)[-1]

    def draw(self, rng: np.random.Generator, inputs: Sequence[Floats]) -> Floats:
        return self.draw_many(rng, 1)[0]

    def draw_many(self, rng: np.random.Generator, count: int) -> Floats:
        """Return independent unconstrained points, one per row, by rejection."""
        batches: list[dict[str, Floats]] = []
        while sum(len(batch[self.names[0]]) for batch in batches) < count:
            size = min(math.ceil(1.2 * count / self.share) + 3, 4 * _BATCH)
            batches.append(self._possible({name: rng.random(size) for name in self.marginals}))
        return self.points_of({name: draws[:count] for name, draws in _joined(batches).items()})

    def points_of(self, values: Mapping[str, Floats]) -> Floats:
        """Return the unconstrained points of draws of the sampled parameters, one per row."""
        known: dict[str, Any] = {**self.constants, **values}
        columns = []
        for name, limits in self.limits.items():
            centre, spread = self._scale(name, self.constants)
            shift = evaluate(self.shifts[name], known, np) if name in self.shifts else 0.0
            columns.append((limits.link(known, np).to_line(known[name]) + shift - centre) / spread)
        return np.stack(columns, axis=-1)


def _centre_and_spread(limits: Limits, quantiles: Floats) -> tuple[float, float]:
    low, centre, high = quantiles
    # Samplers start within one unit of zero, which must not span orders of magnitude.
    widest = 1.0 if limits.lower or limits.upper else math.inf
    return float(centre), float(min((high - low) / 2, widest))


def _joined(batches: Sequence[Mapping[str, Floats]]) -> dict[str, Floats]:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
