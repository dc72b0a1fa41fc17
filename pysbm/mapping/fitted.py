"""What every fitted mapping method offers."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from numpy.typing import NDArray

from pysbm.mapping.outputs import Variable
from pysbm.mapping.survey import Survey
from pysbm.mapping.tiles import Sums
from pysbm.tables.forcing import Floats

QUANTITIES = {
    "stock": Variable("organic carbon stock", "kg m-2"),
    "column_stock": Variable("organic carbon stock of all layers", "kg m-2", layered=False),
    "soc": Variable("organic carbon in fine earth", "g kg-1"),
    "bulk_density": Variable("fine earth per volume of soil", "g cm-3"),
}


class Predictor(Protocol):
    """A fitted method, set up for some layers and one probability of intervals."""

    def __call__(
        self, features: NDArray, x: Floats, y: Floats
    ) -> tuple[Mapping[str, Floats], Sums]:
        """Return each quantity as ``(value, lower, upper)`` by layer and cell, and sums."""

    def totals(self, sums: Sums) -> Floats:
        """Return the stock summed over cells as ``(value, lower, upper)``, by layer and in all."""


class Fitted(Protocol):
    """A method that has learned from a survey."""

    survey: Survey

    @property
    def notes(self) -> Sequence[str]: ...

    def predictor(self, depths: Floats, probability: float, extrapolate: bool) -> Predictor: ...
