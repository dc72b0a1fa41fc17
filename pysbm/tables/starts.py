"""When each run starts."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pysbm.tables.clock import Clock, from_months, to_axis, to_months
from pysbm.tables.events import Events, reaching
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import Key, place
from pysbm.tables.records import Record, Records, distinct
from pysbm.tables.sheet import Sheet


@dataclass(frozen=True)
class Starts:
    """Runs start at the ``stated`` time; else at 0, or with dates when their own rows do."""

    stated: float | None
    dated: bool
    sheets: Sequence[Sheet]
    records: Records
    events: Events
    first_observed: Mapping[Key, float]
    keys: Sequence[Key]

    @cached_property
    def origin(self) -> float:
        """The start of the earliest run."""
        if self.stated is not None or not self.dated:
            return self.stated or 0.0
        return float(self._aligned(earliest(self.sheets)))

    def of(self, keys: Sequence[Key], needed: Iterable[Record] = ()) -> Floats:
        """Return the first row of the ``needed`` drivers, or else each site's first time."""
        if self.stated is not None or not self.dated:
            return np.full(len(keys), self.origin)
        if rows := [record.grid.edges[0] for record in needed if record.grid]:
            return np.full(len(keys), min(rows))
        firsts = np.array([self._first_time(key) for key in keys])
        return self._aligned(np.where(firsts < math.inf, firsts, self.origin))

    def problems(self, keys: Sequence[Key], starts: Floats, clock: Clock) -> Iterator[str]:
        """Word each row from before its start. A stated start leaves out events on purpose."""
        firsts = {"observation": self._observed(keys)}
        if self.stated is None:
            firsts["event"] = self.events.span(keys)[0]
        for what, first in firsts.items():
            for run in np.flatnonzero(first < starts).tolist():
                yield (
                    f"There is an {what}{place(keys[run])} at {clock.show(first[run])}, before the "
                    f"run starts at {clock.show(starts[run])}. Drop it, or start the run and its "
                    "drivers earlier."
                )

    def _observed(self, keys: Sequence[Key]) -> Floats:
        return np.array([self.first_observed.get(key, math.inf) for key in keys])

    def _first_time(self, key: Key) -> float:
        rows = (self._first_rows.get(owner, math.inf) for owner in reaching(key))
        return min(self._at_site.get(key[0], math.inf), *rows)

    @cached_property
    def _first_rows(self) -> dict[Key, float]:
        first: dict[Key, float] = {}
        for entries in self.records.values():
            for key, (record, _) in entries.items():
                if record.grid:
                    first[key] = min(first.get(key, math.inf), record.grid.edges[0])
        return first

    @cached_property
    def _at_site(self) -> dict[str, float]:
        own = np.minimum(self._observed(self.keys), self.events.span(self.keys)[0])
        first: dict[str, float] = {}
        for (site, _), time in zip(self.keys, own.tolist(), strict=True):
            first[site] = min(first.get(site, math.inf), time)
        return first

    @cached_property
    def _only_climatologies_vary(self) -> bool:
        varying = [r for entries in self.records.values() for r in distinct(entries) if r.varies]
        return bool(varying) and all(record.is_climatology for record in varying)

    def _aligned(self, times: Any) -> Any:
        """Move back to the first of the month, so that monthly steps meet a climatology's."""
        return from_months(np.floor(to_months(times))) if self._only_climatologies_vary else times


def earliest(sheets: Iterable[Sheet]) -> float:
    times = (to_axis(sheet.frame["time"].dropna()) for sheet in sheets if "time" in sheet.frame)
    return min(float(column.min(initial=math.inf)) for column in times)
