"""Pulses, at given times or on the same day each year."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pysbm.tables.clock import DAY, MONTH, Clock, to_axis
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import Key
from pysbm.tables.records import sort_rows
from pysbm.tables.sheet import Sheet
from pysbm.tables.stack import Positions, Pulses

# By event and key, from each table: its columns of time and amount, or of month, day and amount.
type _Parts = dict[str, dict[Key, list[Floats]]]


class Events:
    """Events by name and key. Those of a whole site or series add to those of a single run."""

    def __init__(self, sheets: Sequence[Sheet]) -> None:
        self._timed: _Parts = {}
        self._yearly: _Parts = {}
        for sheet in sheets:
            timed = "time" in sheet.frame
            columns = ["time", "amount"] if timed else ["month", "day", "amount"]
            for name, table in sheet.frame.groupby("event"):
                parts = (self._timed if timed else self._yearly).setdefault(name, defaultdict(list))
                values = np.array([to_axis(table[column]) for column in columns])
                keys, order, bounds = sort_rows(table, values[0])
                for key, (first, last) in zip(keys, pairwise(bounds), strict=True):
                    parts[key].append(values[:, order[first:last]])
        self.names = sorted({*self._timed, *self._yearly})
        self.keys = {
            key for parts in (*self._timed.values(), *self._yearly.values()) for key in parts
        }

    def recur(self, keys: Sequence[Key]) -> NDArray[np.bool_]:
        runs, _ = _gathered(self._yearly, self.names, keys, 3)
        return np.bincount(runs, minlength=len(keys)) > 0

    def span(self, keys: Sequence[Key], name: str | None = None) -> tuple[Floats, Floats]:
        """Return each run's first and last time of the events that do not recur."""
        runs, (times, _) = _gathered(self._timed, [name] if name else self.names, keys, 2)
        first, last = np.full(len(keys), math.inf), np.full(len(keys), -math.inf)
        np.minimum.at(first, runs, times)
        np.maximum.at(last, runs, times)
        return first, last

    def between(
        self, name: str, keys: Sequence[Key], start: float, end: float, clock: Clock
    ) -> Pulses:
        """Return each run's distinct times on the tables' axis, and the total amount at each."""
        runs, (times, amounts) = _gathered(self._timed, [name], keys, 2)
        owners, (month, day, amount) = _gathered(self._yearly, [name], keys, 3)
        if len(owners):
            first, last = clock.axis_to_months(np.array([start, end])) // 12
            months = 12 * np.arange(first, last + 1)[:, None] + month - 1
            day_length = DAY if clock.dated else clock.months_to_axis(DAY / MONTH)
            yearly = clock.months_to_axis(months) + (day - 1) * day_length
            _, rule = np.nonzero(due := yearly < end)
            runs, times = np.append(runs, owners[rule]), np.append(times, yearly[due])
            amounts = np.append(amounts, amount[rule])
        order = np.lexsort((times, runs))
        order = order[(times[order] >= start) & (times[order] <= end)]
        runs, times = runs[order], times[order]
        firsts = np.flatnonzero(np.diff(runs, prepend=-1) | (np.diff(times, prepend=0) != 0))
        return Pulses(runs[firsts], times[firsts], np.add.reduceat(amounts[order], firsts))


def _gathered(
    table: _Parts, names: Iterable[str], keys: Sequence[Key], columns: int
) -> tuple[Positions, Floats]:
    """Return the run of each row that reaches one, and the columns of those rows."""
    found = [
        (run, part)
        for parts in filter(None, map(table.get, names))
        for run, key in enumerate(keys)
        for owner in reaching(key)
        for part in parts.get(owner, ())
    ]
    runs = np.array([run for run, _ in found], dtype=np.intp)
    rows = np.concatenate([np.empty((columns, 0)), *(part for _, part in found)], axis=1)
    return runs.repeat([part.shape[1] for _, part in found]), rows


def reaching(key: Key) -> list[Key]:
    """Return the keys whose rows apply to a run."""
    site, series = key
    return list(dict.fromkeys([key, (site, ""), ("", series), ("", "")]))
