"""Drivers and events of one simulation, as numbers in a model's own units."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Need:
    """A driver or event that a model asks of the tables.

    Without a ``default`` a driver is required. With ``layers`` it has one value per layer.
    ``minimum`` and ``maximum`` are the values that the model can use, in ``unit``.
    """

    unit: str | None = None
    default: float | None = None
    layers: int | None = None
    minimum: float | None = None
    maximum: float | None = None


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
        Per name, one value per row, or an array of rows by layers.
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
