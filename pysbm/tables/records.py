"""The record of each driver at each site and series, with its gaps marked or filled."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from pysbm.errors import DataError, Problems
from pysbm.tables.clock import show_time, to_axis
from pysbm.tables.forcing import Floats
from pysbm.tables.gaps import Fill, Grid, fill_gaps, lay_out
from pysbm.tables.problems import Key, counted, listed, place
from pysbm.tables.sheet import Sheet
from pysbm.tables.stack import Positions, alike
from pysbm.tables.tidy import DRIVER_INDEX


@dataclass(frozen=True, eq=False)
class Record:
    """One driver in the places that share its times: constants, twelve months, or a ``grid``.

    ``values`` has a row for each place. NaN is a gap, which any rule to ``fill`` has left.
    """

    values: Floats
    source: str
    grid: Grid | None = None
    fill: Fill | None = None

    @property
    def varies(self) -> bool:
        return self.values.shape[1] > 1

    @property
    def is_climatology(self) -> bool:
        return self.grid is None and self.values.shape[1] == 12


# A record, and the row of it that belongs to one place.
type Entry = tuple[Record, int]
type Records = dict[str, dict[Key, Entry]]


def distinct(entries: Mapping[Key, Entry]) -> list[Record]:
    return [*dict.fromkeys(record for record, _ in entries.values())]


def base_name(name: str) -> str:
    """Return ``moisture`` for the layer ``moisture_3``."""
    stem, _, layer = name.rpartition("_")
    return stem if stem and layer.isdigit() else name


def setting_for(name: str, settings: Any) -> Any:
    """Look up a driver in settings that are given per driver, or once for all."""
    if isinstance(settings, Mapping):
        return settings.get(name, settings.get(base_name(name)))
    return settings


def index_drivers(
    sheets: Sequence[Sheet], fill: Mapping[str, Fill] | Fill | None
) -> tuple[Records, list[str]]:
    """Return the records by driver and key, and notes on what was filled."""
    records: Records = {}
    filled: Counter[str] = Counter()
    problems = Problems(DataError)
    for names, axis, parts in _blocks(sheets):
        table = pd.concat([sheet.frame for sheet in parts]) if len(parts) > 1 else parts[0].frame
        source = " and ".join(dict.fromkeys(sheet.source for sheet in parts))
        block = _Block(table, names, axis, source, problems)
        records |= {name: {} for name in names if name not in records}
        for keys, times, columns in block.by_times():
            with problems.noted(cause=source):
                grid = block.grid(keys, times, complete=fill is not None)
                for name, values in columns.items():
                    rows = np.flatnonzero(~np.isnan(values).all(axis=1)).tolist()
                    rule = setting_for(name, fill)
                    if grid is not None:
                        values, count = _filled(grid, values, rows, rule)
                        filled[name] += count
                    record = Record(values, source, grid, rule)
                    _enter(name, records[name], {keys[row]: (record, row) for row in rows})
    problems.raise_all()
    notes = [
        f"Filled {counted(count, 'missing value')} of {name} among the drivers, "
        f"by the rule {setting_for(name, fill)!r}."
        for name, count in filled.items()
        if count
    ]
    return records, notes


def _filled(grid: Grid, values: Floats, rows: list[int], rule: Fill | None) -> tuple[Floats, int]:
    """Return the values on the grid, and how many gaps in these rows the rule has filled."""
    values = grid.spread(values)
    if rule is None or not (gaps := np.isnan(values).sum(axis=1)).any():
        return values, 0
    values = values.copy()
    for row in (row for row in rows if gaps[row]):
        values[row] = fill_gaps(grid, values[row], rule)
    return values, gaps.sum() - np.isnan(values).sum()


def _enter(name: str, known: dict[Key, Entry], new: Mapping[Key, Entry]) -> None:
    twice = [
        f"{name}{place(key)} is given twice: in {known[key][0].source} and in {record.source}. "
        "Keep one."
        for key, (record, _) in new.items()
        if key in known
    ]
    if twice:
        raise DataError(*twice)
    known.update(new)


def sort_rows(table: pd.DataFrame, times: Floats) -> tuple[list[Key], Positions, Positions]:
    """Return each site and series, the order of rows by these and by time, and where each begins.

    The last bound is the number of rows.
    """
    site_codes, sites = pd.factorize(table["site"])
    series_codes, series = pd.factorize(table["series"])
    sites, series = sites.tolist(), series.tolist()
    codes, pairs = pd.factorize(site_codes * len(series) + series_codes)
    is_sorted = ((np.diff(codes) > 0) | ((np.diff(codes) == 0) & (np.diff(times) >= 0))).all()
    order = np.arange(len(codes)) if is_sorted else np.lexsort((times, codes))
    keys = [(sites[pair // len(series)], series[pair % len(series)]) for pair in pairs.tolist()]
    return keys, order, np.append(0, np.bincount(codes).cumsum())


def _blocks(sheets: Sequence[Sheet]) -> Iterator[tuple[list[str], str | None, list[Sheet]]]:
    """Group the drivers that come from the same sheets, and so share their rows."""
    homes: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for number, sheet in enumerate(sheets):
        axis = next((name for name in ("time", "month") if name in sheet.frame), None)
        for name in sheet.frame:
            if name not in DRIVER_INDEX:
                homes[name, axis].append(number)
    blocks = defaultdict(list)
    for (name, axis), numbers in homes.items():
        blocks[axis, tuple(numbers)].append(name)
    for (axis, members), names in blocks.items():
        yield names, axis, [sheets[number] for number in members]


@dataclass(frozen=True, eq=False)
class _Block:
    """The drivers that share the rows of a table, along its ``axis``: time, month or none."""

    table: pd.DataFrame
    names: list[str]
    axis: str | None
    source: str
    problems: Problems

    @property
    def dated(self) -> bool:
        return self.axis == "time" and self.table["time"].dtype.kind == "M"

    def by_times(self) -> Iterator[tuple[list[Key], Floats, dict[str, Floats]]]:
        """Yield the places that have the same times, those times, and each driver's values."""
        times = to_axis(self.table[self.axis]) if self.axis else np.zeros(len(self.table))
        columns = {name: self.table[name].to_numpy() for name in self.names}
        keys, order, bounds = sort_rows(self.table, times)
        times = times[order]
        for members in alike(times[a:b].tobytes() for a, b in pairwise(bounds.tolist())):
            own, places = (
                times[bounds[members[0]] : bounds[members[0] + 1]],
                [keys[n] for n in members],
            )
            rows = order[bounds[members, None] + np.arange(len(own))]
            is_slice = (np.diff(rows.ravel()) == 1).all()
            picked = slice(rows[0, 0], rows[-1, -1] + 1) if is_slice else rows
            values = {name: column[picked].reshape(rows.shape) for name, column in columns.items()}
            if (np.diff(own) == 0).any():
                own, values = self._merged(places, rows, own, values)
            yield places, own, values

    def grid(self, keys: list[Key], times: Floats, *, complete: bool) -> Grid | None:
        if self.axis == "month" and len(times) != 12:
            lacking = listed(sorted(set(range(1, 13)) - set(map(int, times))), 12)
            raise DataError(
                *(
                    f"{self.source}: a climatology needs all 12 months, but{place(key)} it lacks "
                    f"{lacking}."
                    for key in keys
                )
            )
        return lay_out(times, self.dated, complete=complete) if self.axis == "time" else None

    def _merged(
        self, keys: list[Key], rows: Positions, times: Floats, values: dict[str, Floats]
    ) -> tuple[Floats, dict[str, Floats]]:
        """Keep one of each set of rows with the same time. They must agree."""
        once, firsts, group = np.unique(times, return_index=True, return_inverse=True)
        merged = {name: np.fmax.reduceat(each, firsts, axis=1) for name, each in values.items()}
        conflicts: dict[int, tuple[str, int]] = {}
        for name, each in values.items():
            lower = each < merged[name][:, group]
            for number in np.flatnonzero(lower.any(axis=1)).tolist():
                conflicts.setdefault(number, (name, lower[number].argmax()))
        for number, (name, low) in sorted(conflicts.items()):
            column, cited = values[name][number], self.table.index[rows[number]]
            a, b = sorted((low, ((group == group[low]) & (column > column[low])).argmax()))
            when = f" at {self.axis} {show_time(times[a], self.dated)}" * bool(self.axis)
            advice = "Keep one" if self.axis else "Add a 'time' column"
            self.problems.add(
                f"{self.source}: rows {cited[a]} and {cited[b]}: conflicting values of "
                f"{name}{place(keys[number])}{when}, {column[a]:g} and {column[b]:g}. "
                f"{advice}, or tell the rows apart by site or series.",
                cause=self.source,
            )
        return once, merged
