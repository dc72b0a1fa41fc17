"""Pulses, at given times or on the same day each year."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pysbm.tables.clock import DAY, MONTH, Clock, to_axis
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import Key
from pysbm.tables.records import group_rows
from pysbm.tables.sheet import Sheet


class Events:
    """Events by name and key. Those of a whole site or series add to those of a single run."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self._timed: dict[tuple[str, Key], list[Floats]] = defaultdict(list)
        self._yearly: dict[tuple[str, Key], list[Floats]] = defaultdict(list)
        for sheet in sheets:
            timed = "time" in sheet.frame
            columns = ["time", "amount"] if timed else ["month", "day", "amount"]
            for name, table in sheet.frame.groupby("event"):
                values = np.array([to_axis(table[column]) for column in columns])
                for key, rows in group_rows(table, values[0]):
                    (self._timed if timed else self._yearly)[name, key].append(values[:, rows])
        self.names = sorted({name for name, _ in [*self._timed, *self._yearly]})
        self.keys = {key for _, key in [*self._timed, *self._yearly]}

    def recur(self, key: Key) -> bool:
        return any((name, k) in self._yearly for name in self.names for k in reaching(key))

    def span(self, key: Key) -> tuple[float, float]:
        """Return the first and last time of the events that do not recur."""
        parts = [p for n in self.names for k in reaching(key) for p in self._timed.get((n, k), ())]
        return (
            min((part[0, 0] for part in parts), default=math.inf),
            max((part[0, -1] for part in parts), default=-math.inf),
        )

    def between(
        self, name: str, key: Key, start: float, end: float, clock: Clock
    ) -> tuple[Floats, Floats]:
        """Return distinct times on the tables' axis, and the total amount at each."""
        parts = [part for k in reaching(key) for part in self._timed.get((name, k), ())]
        for month, day, amount in (
            p for k in reaching(key) for p in self._yearly.get((name, k), ())
        ):
            first, last = clock.axis_to_months(np.array([start, end])) // 12
            months = 12 * np.arange(first, last + 1)[:, None] + month - 1
            day_length = DAY if clock.dated else clock.months_to_axis(DAY / MONTH)
            times = (clock.months_to_axis(months) + (day - 1) * day_length).ravel()
            parts.append(np.array([times, np.tile(amount, len(months))])[:, times < end])
        times, amounts = np.concatenate([np.empty((2, 0)), *parts], axis=1)
        within = (times >= start) & (times <= end)
        distinct, group = np.unique(times[within], return_inverse=True)
        return distinct, np.bincount(group, amounts[within], len(distinct)).astype(float)


def reaching(key: Key) -> list[Key]:
    """Return the keys whose rows apply to a run."""
    site, series = key
    return list(dict.fromkeys([key, (site, ""), ("", series), ("", "")]))
