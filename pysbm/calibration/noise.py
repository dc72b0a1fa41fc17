"""The shapes that errors can take, and their dependence in time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import sympy
from numpy.typing import NDArray

from pysbm.system.quantities import Parameter, Prior
from pysbm.tables.forcing import Floats

type Values = Mapping[str, Any]
POSITIVE = (sympy.Integer(0),)


class Normal:
    """Errors of unit scale. Other families override what differs."""

    parameters: ClassVar[dict[str, Parameter]] = {}
    gaussian = True
    on_logs = False

    def log_density(self, z: Any, values: Values) -> Any:
        return -0.5 * z * z - 0.5 * math.log(2 * math.pi)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], values: Values) -> Floats:
        return rng.standard_normal(shape)

    def variance(self, expected: Floats, scale: Floats, values: Values) -> Floats:
        return scale**2


class LogNormal(Normal):
    """Normal errors in the logarithm. The model gives the median."""

    on_logs = True

    def variance(self, expected: Floats, scale: Floats, values: Values) -> Floats:
        return expected**2 * np.exp(scale**2) * np.expm1(scale**2)


class StudentT(Normal):
    parameters: ClassVar[dict[str, Parameter]] = {
        "nu": Parameter(prior=Prior("Gamma", alpha=2, beta=0.1), lower=(sympy.Integer(2),))
    }
    gaussian = False

    def log_density(self, z: Any, values: Values) -> Any:
        nu = values["nu"]
        constant = pt.gammaln((nu + 1) / 2) - pt.gammaln(nu / 2) - 0.5 * pt.log(math.pi * nu)
        return constant - (nu + 1) / 2 * pt.log1p(z * z / nu)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], values: Values) -> Floats:
        return rng.standard_t(values["nu"], shape)

    def variance(self, expected: Floats, scale: Floats, values: Values) -> Floats:
        return scale**2 * values["nu"] / (values["nu"] - 2)


class Laplace(Normal):
    """Scaled so that the scale is the standard deviation."""

    gaussian = False

    def log_density(self, z: Any, values: Values) -> Any:
        return -math.sqrt(2) * pt.abs(z) - 0.5 * math.log(2)

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], values: Values) -> Floats:
        return rng.laplace(0, math.sqrt(0.5), shape)


FAMILIES = {"normal": Normal, "lognormal": LogNormal, "student_t": StudentT, "laplace": Laplace}

# The gap to a neighbour that does not exist. Infinity would make the gradient NaN.
_UNLINKED = 1e30


@dataclass(frozen=True, eq=False)
class Chains:
    """Rows in sequences, one for each replicate, along which errors are correlated as AR(1).

    ``times`` are in units of the usual spacing, over which the correlation is ``rho``.
    """

    labels: NDArray[np.int64]
    times: Floats

    def neighbours(self, kept: NDArray[np.bool_], side: int = -1) -> tuple[NDArray, Floats]:
        """Return each row's nearest kept row before it (or after, for ``side=1``), and the gap."""
        order = np.lexsort((self.times, self.labels))[::-side]
        places = np.where(kept[order], np.arange(len(order)), -1)
        last_kept = np.concatenate([[-1], np.maximum.accumulate(places)[:-1]])
        nearest, found = np.empty_like(order), np.empty(len(order), dtype=bool)
        nearest[order], found[order] = order[last_kept], last_kept >= 0
        gaps = np.abs(self.times - self.times[nearest])
        linked = found & (self.labels[nearest] == self.labels) & (gaps > 0)
        return np.where(linked, nearest, np.arange(len(order))), np.where(linked, gaps, _UNLINKED)

    def gaps(self) -> Floats:
        _, gaps = self.neighbours(np.ones(len(self.times), dtype=bool))
        return gaps[gaps < _UNLINKED]

    def correlate(self, innovations: Floats, rho: Any) -> Floats:
        """Turn independent errors, with rows along the last axis, into correlated ones."""
        previous, gaps = self.neighbours(np.ones(len(self.times), dtype=bool))
        errors = np.moveaxis(innovations, -1, 0).copy()
        place = pd.Series(self.times).groupby(self.labels).rank(method="first")
        for _, rows in sorted(place.groupby(place).indices.items()):
            kept = np.moveaxis(np.broadcast_to(rho, (*errors.shape[1:], 1)) ** gaps[rows], -1, 0)
            errors[rows] = kept * errors[previous[rows]] + np.sqrt(1 - kept**2) * errors[rows]
        return np.moveaxis(errors, 0, -1)

    def links(self, kept: NDArray[np.bool_]) -> list[np.ndarray]:
        """Return the arrays for ``given_the_past``. Most series have few distinct gaps."""
        previous, gaps = self.neighbours(kept)
        distinct, which = np.unique(gaps, return_inverse=True)
        return [previous, which, distinct]

    def given_both_sides(self, z: Any, rho: Any, kept: NDArray[np.bool_]) -> tuple[Any, Any]:
        """Return each Gaussian error standardised given all other kept ones, and log of its sd."""
        precision, pull = 1.0, 0.0
        for side in (-1, 1):
            nearest, gaps = self.neighbours(kept, side)
            correlation = pt.exp(pt.log(rho) * gaps)
            weight = correlation / (1 - correlation**2)
            precision, pull = precision + correlation * weight, pull + weight * z[nearest]
        return (z - pull / precision) * pt.sqrt(precision), -0.5 * pt.log(precision)


def given_the_past(z: Any, rho: Any, previous: Any, which: Any, gaps: Any) -> tuple[Any, Any]:
    """Return each error standardised given the one before it, and the log of its scale."""
    correlation = pt.exp(pt.log(rho) * gaps)
    log_scale = 0.5 * pt.log1p(-correlation * correlation)
    innovation = (z - correlation[which] * z[previous]) * pt.exp(-log_scale)[which]
    return innovation, log_scale[which]
