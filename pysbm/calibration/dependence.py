"""How errors depend on one another in time: AR(1) at any times, or ARMA on a grid with gaps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import sympy
from numpy.typing import NDArray

from pysbm.calibration.arma_filter import Filter, run_filter
from pysbm.calibration.depths import DEPTH
from pysbm.calibration.measurements import REPLICATE
from pysbm.calibration.noise import POSITIVE, Normal, Sivia, Values
from pysbm.errors import ModelError
from pysbm.system.quantities import Parameter, Prior
from pysbm.tables.forcing import Floats

type Mask = NDArray[np.bool_]

# A stream with this many distinct times has autocorrelated errors unless told otherwise.
LONG_SERIES = 50
MAX_ORDER = 12
MAX_STEPS = 20_000_000
# The gap to a neighbour that does not exist. Infinity would make the gradient NaN.
_UNLINKED = 1e30
# As a share of the step, this covers months of unequal length.
_DRIFT = 0.2


@dataclass(frozen=True, eq=False)
class Chains:
    """Rows in sequences, one for each replicate, along which errors are correlated as AR(1).

    ``spacing`` is the time over which the correlation is ``rho``.
    """

    labels: NDArray[np.int64]
    times: Floats
    spacing: float = 1.0

    @property
    def parameters(self) -> dict[str, Parameter]:
        # A correlation near 1 lets the errors explain any trend, so the prior vanishes there.
        prior = Prior("Beta", alpha=1, beta=3)
        return {"rho": Parameter(prior=prior, lower=POSITIVE, upper=(sympy.Integer(1),))}

    def neighbours(self, kept: Mask, side: int = -1) -> tuple[NDArray, Floats]:
        """Return each row's nearest kept row before it (or after, for ``side=1``), and the gap."""
        order = np.lexsort((self.times, self.labels))[::-side]
        places = np.where(kept[order], np.arange(len(order)), -1)
        last_kept = np.concatenate([[-1], np.maximum.accumulate(places)[:-1]])
        nearest, found = np.empty_like(order), np.empty(len(order), dtype=bool)
        nearest[order], found[order] = order[last_kept], last_kept >= 0
        gaps = np.abs(self.times - self.times[nearest]) / self.spacing
        linked = found & (self.labels[nearest] == self.labels) & (gaps > 0)
        return np.where(linked, nearest, np.arange(len(order))), np.where(linked, gaps, _UNLINKED)

    def gaps(self) -> Floats:
        _, gaps = self.neighbours(np.ones(len(self.times), dtype=bool))
        return gaps[gaps < _UNLINKED]

    def links(self, kept: Mask) -> dict[str, np.ndarray]:
        """Return the arrays for ``given_the_past``. Most series have few distinct gaps."""
        previous, gaps = self.neighbours(kept)
        distinct, which = np.unique(gaps, return_inverse=True)
        return {"previous": previous, "gap": which, "gaps": distinct}

    def given_the_past(self, z: Any, own: Values) -> tuple[Any, Any]:
        """Return each error standardised given the kept ones before it, and the log of its sd."""
        correlation, which = pt.exp(pt.log(own["rho"]) * own["gaps"]), own["gap"]
        log_scale = 0.5 * pt.log1p(-correlation * correlation)
        innovation = (z - correlation[which] * z[own["previous"]]) * pt.exp(-log_scale)[which]
        return innovation, log_scale[which]

    def given_both_sides(self, z: Any, rho: Any, kept: Mask) -> tuple[Any, Any]:
        """Return each Gaussian error standardised given all other kept ones, and log of its sd."""
        precision, pull = 1.0, 0.0
        for side in (-1, 1):
            nearest, gaps = self.neighbours(kept, side)
            correlation = pt.exp(pt.log(rho) * gaps)
            weight = correlation / (1 - correlation**2)
            precision, pull = precision + correlation * weight, pull + weight * z[nearest]
        return (z - pull / precision) * pt.sqrt(precision), -0.5 * pt.log(precision)

    def correlate(self, innovations: Floats, own: Values) -> Floats:
        """Turn independent errors, with rows along the last axis, into correlated ones."""
        previous, gaps = self.neighbours(np.ones(len(self.times), dtype=bool))
        errors = np.moveaxis(innovations, -1, 0).copy()
        rho = np.broadcast_to(own["rho"], (*errors.shape[1:], 1))
        place = pd.Series(self.times).groupby(self.labels).rank(method="first")
        for _, rows in sorted(place.groupby(place).indices.items()):
            kept = np.moveaxis(rho ** gaps[rows], -1, 0)
            errors[rows] = kept * errors[previous[rows]] + np.sqrt(1 - kept**2) * errors[rows]
        return np.moveaxis(errors, 0, -1)

    def variance(self, own: Values) -> Any:
        """Return the variance of the errors, for innovations whose variance is one."""
        return 1.0


@dataclass(frozen=True, eq=False)
class Arma(Chains):
    """ARMA(p, q) errors on a grid of ``spacing``, of which any points may be missing.

    Its parameters are partial autocorrelations: any values of these between -1 and 1 give a
    stationary, invertible process. Coefficients that are ``given`` take their place.
    """

    p: int = 1
    q: int = 0
    given: bool = False

    @classmethod
    def on_grid(cls, chains: Chains, orders: Any) -> "Arma":
        """Find the grid on which the rows lie."""
        is_pair = isinstance(orders, list | tuple) and len(orders) == 2
        if not (is_pair and all(type(n) is int and 0 <= n <= MAX_ORDER for n in orders)):
            raise ModelError(
                f"arma gives the orders p and q, up to {MAX_ORDER}, as in [2, 1]; not {orders!r}."
            )
        if not any(orders):
            raise ModelError("For independent errors, set autocorrelation to false.")
        gaps = chains.gaps()
        spacing = float(gaps[gaps < (1 + _DRIFT) * gaps.min()].mean())
        steps = gaps / spacing
        if (np.abs(steps - steps.round()) > _DRIFT).any() or steps.sum() > MAX_STEPS:
            raise ModelError(
                f"ARMA errors need times on a regular grid of at most {MAX_STEPS:,} points, which "
                "may have gaps. For irregular times, set autocorrelation to true."
            )
        return cls(chains.labels, chains.times, spacing, orders[0], orders[1])

    @property
    def names(self) -> list[str]:
        orders = {"ar": self.p, "ma": self.q}
        return [f"{part}_{lag + 1}" for part, order in orders.items() for lag in range(order)]

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict.fromkeys(self.names, Parameter()) if self.given else self.partials

    @property
    def partials(self) -> dict[str, Parameter]:
        partial = Parameter(
            prior=Prior("Uniform", lower=-1, upper=1),
            lower=(sympy.Integer(-1),),
            upper=(sympy.Integer(1),),
        )
        return {f"partial_{name}": partial for name in self.names}

    def coefficients(self, own: Values) -> list[Any]:
        values = [own[name] for name in self.parameters]
        if self.given:
            return values
        moving_average = _durbin_levinson([-partial for partial in values[self.p :]])
        return [*_durbin_levinson(values[: self.p]), *(-value for value in moving_average)]

    def links(self, kept: Mask) -> dict[str, np.ndarray]:
        return {"kept": kept}

    def given_the_past(self, z: Any, own: Values) -> tuple[Any, Any]:
        coefficients = pt.stack(self.coefficients(own)).astype("float64")
        innovations, sds = Filter()(z, coefficients, np.int64(self.p), *self._path(), own["kept"])
        return innovations, pt.log(sds)

    def correlate(self, innovations: Floats, own: Values) -> Floats:
        series = innovations.reshape(-1, len(self.times))
        coefficients = np.broadcast_to(self._by_draw(own), (len(series), self.p + self.q))
        rest = (self.p, *self._path(), np.ones(len(self.times), dtype=bool), True)
        errors = [
            run_filter(one, values.copy(), *rest)[0]
            for one, values in zip(series, coefficients, strict=True)
        ]
        return np.reshape(errors, innovations.shape)

    def variance(self, own: Values) -> Floats:
        first = np.zeros(1, dtype=np.int64)
        rest = (self.p, first, first, np.ones(1, dtype=bool), False)
        return np.array([run_filter(np.zeros(1), c, *rest)[1] ** 2 for c in self._by_draw(own)])

    def _by_draw(self, own: Values) -> Floats:
        return np.column_stack(np.broadcast_arrays(*self.coefficients(own))).astype(float)

    def _path(self) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """Return the order of the rows, and the steps to each from the one before."""
        _, gaps = self.neighbours(np.ones(len(self.times), dtype=bool))
        steps = np.where(gaps < _UNLINKED, gaps.round().clip(1), 0).astype(np.int64)
        return np.lexsort((self.times, self.labels)), steps


def chains_of(rows: pd.DataFrame, settings: Values, family: Normal) -> Chains | None:
    """Return the dependence that a stream's settings ask for, or that its length implies."""
    chains = Chains(*sequences(rows, REPLICATE))
    gaps, is_long = chains.gaps(), len(np.unique(chains.times)) >= LONG_SERIES
    # Sivia's errors have no variance, and so no correlation.
    usual = is_long and len(gaps) > 0 and not isinstance(family, Sivia)
    if not (settings.get("arma") or settings.get("autocorrelation", usual)):
        return None
    if not len(gaps):
        raise ModelError("Autocorrelation needs a replicate with more than one time.")
    if settings.get("arma"):
        return Arma.on_grid(chains, settings["arma"])
    return replace(chains, spacing=float(np.median(gaps)))


def sequences(rows: pd.DataFrame, by: list[str]) -> tuple[NDArray[np.int64], Floats]:
    """Return the sequence to which each row belongs, and its time. Each depth has its own."""
    by = [*by, *(column for column in DEPTH if column in rows)]
    return rows.groupby(by, sort=False, dropna=False).ngroup().to_numpy(), midpoints(rows)


def midpoints(rows: pd.DataFrame) -> Floats:
    return (rows["begin"].to_numpy(float) + rows["at"].to_numpy(float)) / 2


def _durbin_levinson(partials: Sequence[Any]) -> list[Any]:
    coefficients: list[Any] = []
    for partial in partials:
        pairs = zip(coefficients, reversed(coefficients), strict=True)
        coefficients = [*(own - partial * mirrored for own, mirrored in pairs), partial]
    return coefficients
