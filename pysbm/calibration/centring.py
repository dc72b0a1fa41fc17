"""The coordinates in which a sampler sees normal effects.

Effects that the data pin down mix well as they are (centred). Those that the data hardly touch
mix well only in units of their sd (non-centred). Which holds depends on how the sd compares with
the *resolution*: the error with which the data alone would give one effect. Dividing by
``sd / hypot(sd, resolution)`` passes smoothly from one to the other as the sd moves.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pysbm.calibration.draws import evaluate_draws, flat_draws
from pysbm.tables.forcing import Floats

_CANDIDATES = np.logspace(-3, 2, 21)


@dataclass(frozen=True, eq=False)
class NormalEffects:
    """Independent effects with one sd, and the free variable ``raw`` behind them.

    Attributes
    ----------
    coarser
        Other effects that add to these. Centred coordinates hold the sum, which the data fix.
    usual
        The size of a plausible effect.
    blur
        How many times coarser than the model's own the resolution is likely to be.
    """

    values: Any
    raw: Any
    sd: Any
    coarser: Any
    resolution: Any
    usual: float
    blur: float

    @classmethod
    def add(
        cls,
        name: str,
        sd: Any,
        count: int,
        usual: float,
        observations: float,
        coarser: Any = 0.0,
        blur: float = 1.0,
    ) -> Self:
        """Add effects to the model in context, given the ``observations`` of each."""
        resolution = pm.Data(f"resolution of {name}", usual / math.sqrt(observations))
        unit, centring = _coordinates(sd, resolution, usual, pt)
        raw = pm.Normal(f"{name}_raw", centring * coarser / unit, sd / unit, shape=count)
        effects = cls(raw * unit - centring * coarser, raw, sd, coarser, resolution, usual, blur)
        pm.modelcontext(None).normal_effects.append(effects)
        return effects

    def draws(self, free: dict[Any, Floats]) -> tuple[Floats, Floats, Floats]:
        """Return draws of the effects, their sd and the coarser effects."""
        graphs = [self.values, self.sd[None], pt.atleast_1d(self.coarser)]
        values, sd, coarser = evaluate_draws(graphs, free)
        return values, sd, coarser

    def to_raw(self, draws: tuple[Floats, ...], resolution: float) -> tuple[Floats, Floats]:
        values, sd, coarser = draws
        unit, centring = _coordinates(sd, resolution, self.usual, np)
        return (values + centring * coarser) / unit, unit

    def best_resolution(self, draws: tuple[Floats, ...], chains: int) -> float:
        """Return the one under which each chain is closest to independent normals.

        Chains in different modes, if pooled, would look like effects that are poorly resolved.
        """

        def divergence(resolution: float) -> float:
            raw, unit = self.to_raw(draws, resolution)
            return (
                np.log(raw.reshape(chains, -1, raw.shape[1]).std(axis=1)).mean()
                + np.log(unit).mean()
            )

        with np.errstate(divide="ignore"):
            return min(self.usual * _CANDIDATES, key=divergence)


def _coordinates(sd: Any, resolution: Any, usual: float, xp: Any) -> tuple[Any, Any]:
    """Return the effect of one raw unit, and the degree of centring from 0 to 1."""
    centring = sd**2 / (sd**2 + resolution**2)
    return xp.sqrt(centring * (usual**2 + resolution**2)), centring


@contextmanager
def recentred(
    model: pm.Model, earlier: xr.DataTree | None
) -> Iterator[Callable[[xr.Dataset], xr.Dataset]]:
    """Give a model, for a while, the coordinates that suit an earlier fit, or are likely to.

    Nothing needs compiling again. Yields a function, to call within the block, that takes draws of
    the free variables back to the model's own coordinates.
    """
    groups: list[NormalEffects] = [
        effects
        for effects in getattr(model, "normal_effects", [])
        if earlier is not None or effects.blur != 1
    ]
    own = {effects: effects.resolution.get_value() for effects in groups}

    def read(posterior: xr.Dataset) -> dict[NormalEffects, tuple[Floats, ...]]:
        free = {rv: flat_draws(posterior, rv.name) for rv in model.free_RVs if groups}
        return {effects: effects.draws(free) for effects in groups}

    def restore(posterior: xr.Dataset) -> xr.Dataset:
        posterior = posterior.transpose("chain", "draw", ...)
        for effects, draws in read(posterior).items():
            old, (raw, _) = posterior[effects.raw.name], effects.to_raw(draws, own[effects])
            posterior[old.name] = old.copy(data=raw.reshape(old.shape))
        return posterior

    try:
        for effects in groups:
            effects.resolution.set_value(effects.blur * own[effects])
        if earlier is not None:
            posterior = earlier["posterior"].to_dataset()
            for effects, draws in read(posterior).items():
                best = effects.best_resolution(draws, posterior.sizes["chain"])
                effects.resolution.set_value(best)
        yield restore
    finally:
        for effects, resolution in own.items():
            effects.resolution.set_value(resolution)
