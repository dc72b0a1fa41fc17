"""A table on its way from a file to ``Data``."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import pandas as pd

MAX_ROWS = 50_000_000
MAX_COLUMNS = 20_000


@dataclass(frozen=True, eq=False)
class Sheet:
    """Rows, with where they came from and what was done to them.

    Attributes
    ----------
    frame
        Until it is tidy, its index holds the row numbers that messages cite.
    source
        How messages name it.
    unreadable
        Columns that hold no numbers, with what to say if a model asks for one.
    averaged
        Drivers of which several rows were made into a day's mean.
    """

    frame: pd.DataFrame
    source: str
    units: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    unreadable: Mapping[str, str] = field(default_factory=dict)
    averaged: tuple[str, ...] = ()

    def with_frame(self, frame: pd.DataFrame, *notes: str) -> Self:
        return replace(
            self, frame=frame, notes=(*self.notes, *(f"{self.source}: {note}" for note in notes))
        )
