"""How far the steady states of some profiles lie from their measured carbon."""

from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile import get_mode

from pysbm.benchmarking.collection import Rows
from pysbm.benchmarking.process import Process, Scale, has_failed
from pysbm.solvers import Varying
from pysbm.solvers.runs import initial_name
from pysbm.tables.forcing import Floats

# The residual of a profile with no steady state: beyond that of any soil, on either scale.
_PENALTY = {"log": 10.0, "linear": 1000.0}


class Misfit:
    """Residuals as a function of a point in the unit cube of ``process.ranges``.

    Each solve starts from the last, so this serves one search. ``solves`` counts them by profile.
    """

    def __init__(self, process: Process, rows: Rows, scale: Scale = "log") -> None:
        self.process, self.rows, self.scale = process, rows, scale
        self.size = len(process.ranges.names)
        self._observed = process.collection.soc[rows, : process.intervals]
        self._solves = 0
        self._samples: list[Self] = []
        self._pools = np.empty(0)

    @property
    def solves(self) -> int:
        return self._solves + sum(sample.solves for sample in self._samples)

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        """Return the same for at most ``count`` of the profiles."""
        if len(self.rows) <= count:
            return self
        rows = rng.choice(self.rows, count, replace=False)
        self._samples.append(type(self)(self.process, rows, self.scale))
        return self._samples[-1]

    def cost(self, point: Floats) -> float:
        return float(np.square(self.residuals(point)).sum())

    def residuals(self, point: Floats) -> Floats:
        soc, codes, pools = self._solved("_forward", point)
        failed = self._failed(point, soc, codes)
        self._pools = np.where(failed[:, None], self._pools, pools)
        self._solves += len(self.rows)
        return self.residuals_of(np.where(failed[:, None], np.nan, soc))

    def residuals_of(self, soc: Floats) -> Floats:
        gaps = np.log(soc / self._observed) if self.scale == "log" else soc - self._observed
        return np.nan_to_num(gaps[np.isfinite(self._observed)], nan=_PENALTY[self.scale])

    def jacobian(self, point: Floats) -> Floats:
        soc, codes, *by_interval = self._solved("_backward", point)
        slopes = np.stack(by_interval).reshape(len(by_interval), self.size, -1).transpose(2, 0, 1)
        with np.errstate(all="ignore"):
            slopes = slopes / soc[..., None] if self.scale == "log" else slopes
        slopes[self._failed(point, soc, codes)] = 0.0
        return slopes[np.isfinite(self._observed)] * self.process.ranges.slopes(point)

    def _failed(self, point: Floats, soc: Floats, codes: Floats) -> Any:
        ranges = self.process.ranges
        return has_failed(soc, codes) | ~ranges.allows(ranges.values(point), self.rows)

    def _solved(self, function: str, point: Floats) -> list[Floats]:
        values = self.process.ranges.values(point)
        if not self._pools.size:
            named = dict(zip(self.process.ranges.names, values, strict=True))
            soc, pools, codes = self.process.at_rest(self.rows, named)
            self._shapes = {name: pool.shape for name, pool in pools.items()}
            self._pools = np.where(has_failed(soc, codes)[:, None], 1.0, _joined(pools, np))
        with np.errstate(all="ignore"):
            return getattr(self, function)(values.repeat(len(self.rows)), self._pools.ravel())

    @cached_property
    def _graph(self) -> tuple[list[Any], Any, Any, Any]:
        """Every profile has its own copy of the parameters, and so its own gradient."""
        count, runs = len(self.rows), np.arange(len(self.rows))
        widths = [int(np.prod(shape[1:])) for shape in self._shapes.values()]
        values = pt.vector("values", shape=(self.size * count,))
        guess = pt.vector("guess", shape=(sum(widths) * count,))
        free = {
            n: Varying(values, i * count + runs) for i, n in enumerate(self.process.ranges.names)
        }
        places = np.split(np.arange(sum(widths) * count).reshape(count, -1), np.cumsum(widths), 1)
        for (name, shape), place in zip(self._shapes.items(), places, strict=False):
            free[initial_name(name)] = Varying(guess, place.reshape(shape))
        soc, pools, codes = self.process.at_rest(self.rows, free)
        return [values, guess], soc, codes, _joined(pools, pt)

    @cached_property
    def _forward(self) -> Any:
        inputs, *outputs = self._graph
        return _interpreted(inputs, outputs)

    @cached_property
    def _backward(self) -> Any:
        """Profiles are independent, so one reverse pass serves an interval of them all."""
        inputs, soc, codes, _ = self._graph
        slopes = [pt.grad(soc[:, i].sum(), inputs[0]) for i in range(self.process.intervals)]
        return _interpreted(inputs, [soc, codes, *slopes])


def _joined(pools: dict[str, Any], xp: Any) -> Any:
    return xp.concatenate([p if p.ndim == 2 else p[:, None] for p in pools.values()], axis=1)


def _interpreted(inputs: list[Any], outputs: list[Any]) -> Any:
    """The time goes into the solver, which is compiled already."""
    # Without the second rewrite, arrays of zeros are filled one element at a time.
    mode = get_mode("FAST_COMPILE").including("_share_the_taped_solve", "local_second_to_alloc")
    return pytensor.function(inputs, outputs, mode=mode, trust_input=True, on_unused_input="ignore")
