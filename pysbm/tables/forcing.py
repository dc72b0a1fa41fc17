"""Drivers and events of one simulation, as numbers in a model's own units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]


class Derivation(Protocol):
    """How a driver follows from shared names. As text, it is its formula."""

    @property
    def sources(self) -> Mapping[str, "Need"]: ...

    @property
    def is_alias(self) -> bool:
        """Whether the driver is its one source, under another name."""

    @property
    def is_seasonal(self) -> bool:
        """Whether it tells the months of a year apart."""

    def evaluate(self, values: Mapping[str, Floats], functions: Any) -> Floats: ...


@dataclass(frozen=True)
class Need:
    """A driver or event that a model asks of the tables.

    Without a ``default`` a driver is required. With ``layers`` it has one value per layer.
    ``minimum`` and ``maximum`` are the values that the model can use, in ``unit``.
    ``column`` is the thickness of each layer, with its unit. A ``seasonal`` driver needs rows
    that are at most a month apart.
    """

    unit: str | None = None
    default: float | None = None
    layers: int | None = None
    minimum: float | None = None
    maximum: float | None = None
    column: tuple[tuple[float, ...], str] | None = field(default=None, kw_only=True)
    seasonal: bool = field(default=False, kw_only=True)

    @property
    def shared(self) -> Sequence[Derivation]:
        """The ways to derive it, where the tables lack it; the best first."""
        return ()

    def refused(self, values: Floats, *, gaps: bool = True) -> Iterator[tuple[int, int]]:
        """Yield each row with a value out of range, or with ``gaps`` a NaN, and where that is."""
        low = -np.inf if self.minimum is None else self.minimum
        high = np.inf if self.maximum is None else self.maximum
        values = values[:, :1] if values.strides[1] == 0 else values
        if values.size and not low <= values.min() <= values.max() <= high:
            outside = (values < low) | (values > high) | (gaps & np.isnan(values))
            for row in np.flatnonzero(outside.any(axis=1)).tolist():
                yield row, outside[row].argmax()


@dataclass(frozen=True, eq=False)
class Forcing:
    """What drives one simulation from ``times[0]`` to ``end``.

    Attributes
    ----------
    times
        Increasing start time of each row. The simulation starts at the first.
    end
        The time until which the last row holds; infinite for constants.
    drivers
        Per name, one value per row, or an array of rows by layers. Runs share these arrays, so
        they are never written to.
    slopes
        For linearly interpolated drivers only: the change per unit time within each row.
    events
        Per name, the times and the amounts.
    """

    times: Floats
    end: float
    drivers: Mapping[str, Floats] = field(default_factory=dict)
    slopes: Mapping[str, Floats] = field(default_factory=dict)
    events: Mapping[str, tuple[Floats, Floats]] = field(default_factory=dict)
