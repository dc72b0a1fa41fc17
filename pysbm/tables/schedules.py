"""Writing out a schedule: rows that recur over a range, with exceptions."""

import re

import numpy as np
import pandas as pd

from pysbm.errors import DataError
from pysbm.tables.cells import parse_times
from pysbm.tables.clock import MONTH, show_time, to_axis
from pysbm.tables.problems import listed
from pysbm.tables.sheet import MAX_ROWS, Sheet
from pysbm.tables.spelling import SECONDS, time_unit_name
from pysbm.tables.table import Repeat
from pysbm.tables.tidy import DRIVER_INDEX, KINDS


def repeated(sheet: Sheet, repeat: Repeat, role: str) -> Sheet:
    """Return a tidy sheet with every repetition as a row of its own."""
    frame, kind = sheet.frame, KINDS[role].name
    if kind not in ("drivers", "events") or not {"time", "month"} & set(frame):
        raise DataError("repeat: it applies to drivers and events with a month or a time.")
    if kind == "events" and repeat.otherwise is not None:
        raise DataError("repeat: otherwise applies to drivers only.")
    if kind == "drivers" and repeat.skip and repeat.otherwise is None:
        raise DataError("repeat: give otherwise, the drivers' value during the exceptions.")
    write_out = _periodic if "time" in frame else _yearly
    rows, skipped = write_out(frame, repeat, kind)
    if kind == "events":
        return sheet.with_frame(rows[~skipped])
    names = [name for name in rows if name not in DRIVER_INDEX]
    if skipped.any():
        rows.loc[skipped, names] = repeat.otherwise
    return sheet.with_frame(rows)


def _yearly(frame: pd.DataFrame, repeat: Repeat, kind: str) -> tuple[pd.DataFrame, np.ndarray]:
    first, last = repeat.first, repeat.to
    if repeat.every is not None or not (
        isinstance(first, int) and isinstance(last, int) and 1000 <= first <= last <= 9999
    ):
        raise DataError(
            "repeat: rows with a month take calendar years as from and to, and no every."
        )
    if outside := [year for year in repeat.skip if year not in range(first, last + 1)]:
        raise DataError(f"repeat: except has {listed(outside)}, not in {first} to {last}.")
    if kind == "drivers":
        frame = _all_months(frame, repeat.otherwise)
    rows, cycle = _tile(frame, last - first + 1)
    months = 12 * (first + cycle - 1970) + rows.pop("month").to_numpy() - 1
    days = rows.pop("day").to_numpy() - 1 if "day" in rows else np.zeros(len(rows))
    rows["time"] = months.astype("datetime64[M]").astype("datetime64[us]") + days.astype("m8[D]")
    return rows, np.isin(first + cycle, np.array(repeat.skip))


def _all_months(frame: pd.DataFrame, otherwise: float | None) -> pd.DataFrame:
    index = ["site", "series", "month"]
    year = frame[index[:2]].drop_duplicates().merge(pd.DataFrame({"month": range(1, 13)}), "cross")
    absent = year[~pd.MultiIndex.from_frame(year).isin(pd.MultiIndex.from_frame(frame[index]))]
    if absent.empty:
        return frame
    if otherwise is None:
        raise DataError("repeat: give all 12 months, or otherwise for those that are left out.")
    return pd.concat([frame, absent.assign(**dict.fromkeys(frame.columns.drop(index), otherwise))])


def _periodic(frame: pd.DataFrame, repeat: Repeat, kind: str) -> tuple[pd.DataFrame, np.ndarray]:
    dated = frame["time"].dtype.kind == "M"
    if repeat.every is None or repeat.first is not None:
        raise DataError("repeat: rows with a time take every and to; they start at their own time.")
    limits = parse_times(pd.Series([repeat.to, *repeat.skip], name="repeat"))
    if limits.dtype != frame["time"].dtype:
        raise DataError("repeat: to and except must be dates if the times are, and else numbers.")
    (last, *skip), first = to_axis(limits), to_axis(frame["time"]).min()
    period, months = _period(repeat.every, dated)
    if last < first or to_axis(frame["time"]).max() - first >= period:
        raise DataError("repeat: the rows must lie within one period, and start before to.")
    rows, cycle = _tile(frame, int((last - first) // period) + 3)
    if months:
        shifted = (frame["time"] + pd.DateOffset(months=months * n) for n in range(cycle[-1] + 1))
        rows["time"] = pd.concat(shifted).to_numpy()
    else:
        shift = cycle * period
        rows["time"] += np.round(shift * 1e6).astype("m8[us]") if dated else shift
    times = to_axis(rows["time"])
    starts = times.reshape(-1, len(frame)).min(axis=1)
    slack = 1e-9 * period
    if unmatched := [show_time(t, dated) for t in skip if np.abs(starts - t).min() > slack]:
        raise DataError(f"repeat: no repetition starts at {listed(unmatched)}, given in except.")
    skipped = np.isin(cycle, [np.abs(starts - t).argmin() for t in skip])
    kept = times <= last + slack
    if kind == "drivers":
        # An empty row says how long the last one holds, and that the schedule is over.
        closing = times == times[~kept].min()
        rows.loc[closing, [name for name in rows if name not in DRIVER_INDEX]] = np.nan
        kept |= closing
    return rows[kept].copy(), skipped[kept]


def _period(every: float | str, dated: bool) -> tuple[float, int]:
    """Return the period on the axis, and in calendar months if it is a whole number of them."""
    parts = (
        re.fullmatch(r"\s*(\d+\.?\d*)?\s*([A-Za-z]+)\s*", every) if isinstance(every, str) else None
    )
    if dated and parts and (count := float(parts[1] or 1)) > 0:
        period = count * SECONDS[time_unit_name(parts[2])]
        return period, int(period // MONTH) if period % MONTH == 0 else 0
    if not dated and not isinstance(every, str) and every > 0:
        return every, 0
    example = "text like '14 day'" if dated else "a positive number, in the unit of the times"
    raise DataError(f"repeat: every must be {example}, not {every!r}.")


def _tile(frame: pd.DataFrame, count: int) -> tuple[pd.DataFrame, np.ndarray]:
    if count * len(frame) > MAX_ROWS:
        raise DataError(f"repeat: the schedule is over the limit of {MAX_ROWS:,} rows.")
    cycle, row = np.divmod(np.arange(count * len(frame)), len(frame))
    return frame.iloc[row].copy(), cycle
