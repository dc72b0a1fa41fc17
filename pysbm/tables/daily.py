"""From many readings a day to one."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pysbm.errors import DataError
from pysbm.tables import cells
from pysbm.tables.clock import DAY, to_axis
from pysbm.tables.depths import DEPTH_INDEX
from pysbm.tables.gaps import regular_step
from pysbm.tables.problems import counted
from pysbm.tables.records import setting_for
from pysbm.tables.sheet import Sheet
from pysbm.tables.table import Table
from pysbm.tables.tidy import DRIVER_INDEX, KINDS, LABELS


def by_day(sheet: Sheet, table: Table, role: str) -> Sheet:
    """Aggregate a tidy sheet. An observation becomes one over the interval of its day."""
    frame, kind = sheet.frame, KINDS[role].name
    if kind not in ("observations", "drivers") or "time" not in frame:
        raise DataError("daily: it applies to observations and drivers with a time.")
    if frame["time"].dtype.kind != "M":
        raise DataError("daily: it needs dates, but the times are numbers.")
    if kind == "observations":
        days = _observations(frame, table)
    else:
        depths = [name for name in DEPTH_INDEX if name in frame]
        names = [name for name in frame if name not in (*DRIVER_INDEX, *depths)]
        _check_rules(table, names)
        groups = [frame[name] for name in ("site", "series", *depths)]
        days = pd.DataFrame(
            {
                name: _aggregate(frame[name], frame["time"], groups, _rule(table, name), table)
                for name in names
            }
        ).reset_index()
        if len(days) < len(frame):
            sheet = replace(sheet, averaged=tuple(n for n in names if _rule(table, n) == "mean"))
    return sheet.with_frame(
        days, f"made {counted(len(days), 'daily row')} from {counted(len(frame), 'row')}."
    )


def _rule(table: Table, name: str) -> str:
    return setting_for(name, table.daily) or "mean"


def _check_rules(table: Table, names: list[str]) -> None:
    if isinstance(table.daily, dict) and set(table.daily) != set(names):
        raise DataError(f"daily: give one rule for each of {', '.join(names)}, and no others.")


def _observations(frame: pd.DataFrame, table: Table) -> pd.DataFrame:
    _check_rules(table, frame["variable"].unique().tolist())
    parts = []
    for variable, rows in frame.groupby("variable"):
        rule = _rule(table, variable)
        if rule not in ("mean", "sum"):
            raise DataError(f"daily: an observation can be a day's mean or sum, not its {rule}.")
        groups = [rows[name] for name in (*LABELS, "top_cm", "bottom_cm")]
        value = _aggregate(rows["value"], rows["time"], groups, rule, table)
        # The errors of a day's readings are taken as independent.
        variance = (rows["sd"] ** 2).groupby([*groups, rows["time"].dt.floor("D")], dropna=False)
        sd = np.sqrt(variance.sum(skipna=False)) / (variance.size() if rule == "mean" else 1)
        parts.append(pd.DataFrame({"value": value, "sd": sd.to_numpy()}).reset_index())
    days = pd.concat(parts or [frame], ignore_index=True).dropna(subset="value")
    return days.assign(end=days["time"] + pd.Timedelta(days=1))


def _aggregate(
    values: pd.Series, times: pd.Series, groups: list[pd.Series], rule: str, table: Table
) -> pd.Series:
    """Return one value a day; NaN for a day with too few readings."""
    days = [*groups, times.dt.floor("D")]
    readings = values.groupby(days, dropna=False)
    enough = readings.count() >= (table.min_per_day or 1)
    if rule == "sum":
        repeats = pd.DataFrame({c.name: c.array for c in [*groups, times]}).duplicated()
        cells.refuse(times, repeats, "is repeated, and would be added twice to its day's sum.")
    if rule == "sum" and table.min_per_day is None:
        # Part of a day would pass as a small total.
        full_day = times.groupby(groups, dropna=False).transform(_readings_per_day)
        needed = full_day.groupby(days, dropna=False).first().to_numpy()
        enough &= readings.count() >= np.maximum(needed, readings.size())
    return readings.agg(rule).where(enough)


def _readings_per_day(times: pd.Series) -> int:
    step = regular_step(np.diff(np.sort(to_axis(times)))) if len(times) > 1 else None
    return 1 if step is None else round(DAY / step)
