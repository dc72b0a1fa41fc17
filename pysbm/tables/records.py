"""The record of each driver at each site and series, with its gaps marked or filled."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pysbm.errors import DataError, Problems
from pysbm.tables.clock import show_time, to_axis
from pysbm.tables.forcing import Floats
from pysbm.tables.gaps import Fill, Grid, fill_gaps, lay_out
from pysbm.tables.problems import Key, counted, listed, place
from pysbm.tables.sheet import Sheet
from pysbm.tables.tidy import DRIVER_INDEX


@dataclass(frozen=True, eq=False)
class Record:
    """One driver in one place: a constant, twelve months, or rows on a ``grid``. NaN is a gap."""

    values: Floats
    source: str
    grid: Grid | None = None

    @property
    def varies(self) -> bool:
        return len(self.values) > 1

    @property
    def is_climatology(self) -> bool:
        return self.grid is None and len(self.values) == 12


type Records = dict[str, dict[Key, Record]]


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
        dated = axis == "time" and table["time"].dtype.kind == "M"
        times = to_axis(table[axis]) if axis else np.zeros(len(table))
        columns = {name: table[name].to_numpy() for name in names}
        records |= {name: {} for name in names if name not in records}
        grid, previous = None, np.empty(0)
        for key, rows in group_rows(table, times):
            with problems.noted(cause=source):
                own, values = times[rows], {name: column[rows] for name, column in columns.items()}
                if (np.diff(own) == 0).any():
                    where = _Place(source, key, axis, dated, table.index[rows])
                    own, values = _merge_repeats(own, values, where)
                if axis == "month" and len(own) != 12:
                    raise DataError(
                        f"{source}: a climatology needs all 12 months, but{place(key)} it lacks "
                        f"{listed(sorted(set(range(1, 13)) - set(map(int, own))), 12)}."
                    )
                if axis == "time" and not np.array_equal(own, previous):
                    grid, previous = lay_out(own, dated, complete=fill is not None), own
                for name, column in values.items():
                    if np.isnan(column).all():
                        continue
                    if key in records[name]:
                        raise DataError(
                            f"{name}{place(key)} is given twice: in {records[name][key].source} "
                            f"and in {source}. Keep one."
                        )
                    if grid is not None:
                        column = grid.spread(column)
                        if (rule := setting_for(name, fill)) is not None:
                            gaps = np.isnan(column).sum()
                            column = fill_gaps(grid, column, rule)
                            filled[name] += gaps - np.isnan(column).sum()
                    records[name][key] = Record(column, source, grid)
    problems.raise_all()
    notes = [
        f"Filled {counted(count, 'missing value')} of {name} "
        f"by the rule {setting_for(name, fill)!r}."
        for name, count in filled.items()
        if count
    ]
    return records, notes


def group_rows(table: pd.DataFrame, times: Floats) -> Iterator[tuple[Key, NDArray[np.intp]]]:
    """Yield each site and series with the positions of its rows, in order of time."""
    site_codes, sites = pd.factorize(table["site"])
    series_codes, series = pd.factorize(table["series"])
    sites, series = sites.tolist(), series.tolist()
    codes = site_codes * len(series) + series_codes
    order = np.argsort(codes, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        if len(rows):
            key = sites[site_codes[rows[0]]], series[series_codes[rows[0]]]
            yield key, rows[np.argsort(times[rows], kind="stable")]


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


@dataclass(frozen=True)
class _Place:
    source: str
    key: Key
    axis: str | None
    dated: bool
    rows: pd.Index


def _merge_repeats(
    times: Floats, values: dict[str, Floats], where: _Place
) -> tuple[Floats, dict[str, Floats]]:
    """Keep one of each set of rows with the same time, if they agree."""
    distinct, firsts, group = np.unique(times, return_index=True, return_inverse=True)
    merged = {}
    for name, column in values.items():
        merged[name] = np.fmax.reduceat(column, firsts)
        if (lower := column < merged[name][group]).any():
            low = lower.argmax()
            high = ((group == group[low]) & (column > column[low])).argmax()
            a, b = sorted((low, high))
            when = f" at {where.axis} {show_time(times[a], where.dated)}" * bool(where.axis)
            advice = "Keep one" if where.axis else "Add a 'time' column"
            raise DataError(
                f"{where.source}: rows {where.rows[a]} and {where.rows[b]}: conflicting values of "
                f"{name}{place(where.key)}{when}, {column[a]:g} and {column[b]:g}. "
                f"{advice}, or tell the rows apart by site or series."
            )
    return distinct, merged
