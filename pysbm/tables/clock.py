"""Between the times in tables and a model's time.

Inside this package a time is a float on the *axis* of its table: the number as given, or for a
date the seconds since 1970, which are exact.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pysbm.errors import DataError
from pysbm.tables.cells import parse_times
from pysbm.tables.forcing import Floats
from pysbm.tables.spelling import SECONDS, time_unit_name

DAY, MONTH, YEAR = SECONDS["day"], SECONDS["month"], SECONDS["year"]


def to_axis(times: Any) -> Floats:
    """Return numbers unchanged, and dates as seconds since 1970."""
    times = np.asarray(times)
    if times.dtype.kind == "M":
        return (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return times.astype(float, copy=False)


def to_dates(seconds: Any) -> NDArray[np.datetime64]:
    """Invert ``to_axis``, to the nearest millisecond."""
    return np.round(np.asarray(seconds) * 1e3).astype("datetime64[ms]").astype("datetime64[us]")


def to_months(seconds: Any) -> Floats:
    """Return calendar months since 1970, with the fraction of the month that has passed."""
    months = to_dates(seconds).astype("datetime64[M]")
    first, following = _first_second(months), _first_second(months + np.timedelta64(1, "M"))
    return months.astype(float) + (seconds - first) / (following - first)


def from_months(months: Any) -> Floats:
    """Invert ``to_months``."""
    whole = np.floor(months)
    first, following = _first_second(whole), _first_second(whole + 1)
    return first + (months - whole) * (following - first)


def _first_second(months: Any) -> Floats:
    return np.asarray(months).astype("datetime64[M]").astype("datetime64[s]").astype(float)


def month_offset(seconds: float) -> float:
    """Return the time from the first of a month; for its last days, from the first of the next."""
    month = np.floor(to_months(seconds))
    offset = seconds - float(from_months(month))
    return offset if offset < 28 * DAY else seconds - float(from_months(month + 1))


def show_time(time: float, dated: bool) -> str:
    """Word a time on the axis, in full but with no trailing zeros."""
    if not dated:
        return repr(float(time)).removesuffix(".0")
    return str(np.datetime_as_string(to_dates(time), unit="auto"))


@dataclass(frozen=True)
class Clock:
    """Converts the times of one ``Data`` to and from a model's time.

    Attributes
    ----------
    time_unit
        The model's unit of time.
    table_unit
        The unit of numeric times in the tables; None if it is the model's.
    start
        The first time on the tables' axis. With dates, it is model time 0.
    calendar
        Count calendar months, whatever their length, as twelfths of a year.
    """

    time_unit: str
    table_unit: str | None = None
    dated: bool = False
    start: float = 0.0
    calendar: bool = False

    @property
    def counts_months(self) -> bool:
        return self.dated and self.calendar and self._seconds >= MONTH

    @cached_property
    def _first_month(self) -> tuple[float, Floats]:
        """How far into a month the start is, and which month that is."""
        offset = month_offset(self.start)
        return offset, to_months(self.start - offset)

    @cached_property
    def _seconds(self) -> float:
        return SECONDS[time_unit_name(self.time_unit)]

    @property
    def _table_seconds(self) -> float:
        return SECONDS[time_unit_name(self.table_unit or self.time_unit)]

    def to_model(self, times: Any) -> Floats:
        """Convert numbers or dates. Beside dated tables, numbers are model times already."""
        values = np.asarray(times)
        if values.dtype.kind not in "fiuM":
            values = parse_times(pd.Series(values.ravel())).to_numpy().reshape(values.shape)
        if values.dtype.kind != "M":
            return to_axis(values) if self.dated else self.axis_to_model(to_axis(values))
        if not self.dated:
            raise DataError(
                "Dates were asked for, but the tables have none. Use numeric times, or give "
                "the tables dates or a start date."
            )
        return self.axis_to_model(to_axis(values))

    def from_model(self, times: Any) -> NDArray[Any]:
        """Convert model times to dates, or to numbers in the tables' unit."""
        axis = self.model_to_axis(np.asarray(times, dtype=float))
        return to_dates(axis) if self.dated else axis

    def axis_to_model(self, axis: Any) -> Floats:
        if self.counts_months:
            offset, first = self._first_month
            return (to_months(axis - offset) - first) / (self._seconds / MONTH)
        if self.dated:
            return (axis - self.start) / self._seconds
        if self.table_unit in (None, self.time_unit):
            return axis
        return _rescale(axis, self._table_seconds, self._seconds)

    def model_to_axis(self, times: Any) -> Floats:
        if self.counts_months:
            offset, first = self._first_month
            months = times * (self._seconds / MONTH) + first
            finite = np.isfinite(months)
            return np.where(finite, from_months(np.where(finite, months, 0.0)) + offset, months)
        if self.dated:
            return times * self._seconds + self.start
        if self.table_unit in (None, self.time_unit):
            return times
        return _rescale(times, self._seconds, self._table_seconds)

    def axis_to_months(self, axis: Any) -> Floats:
        """Count months from a January. With numeric times, time 0 is the first of January."""
        return to_months(axis) if self.dated else _rescale(axis, self._table_seconds, MONTH)

    def months_to_axis(self, months: Any) -> Floats:
        return from_months(months) if self.dated else _rescale(months, MONTH, self._table_seconds)

    def years(self, t0: float, t1: float) -> tuple[NDArray[np.int64], Floats]:
        """Return the label and start of each year from ``t0`` to ``t1``; the first is ``t0``.

        Labels are calendar years for dates, and otherwise count from 1.
        """
        low, high = self.axis_to_months(self.model_to_axis(np.array([t0, t1], dtype=float))) / 12
        first = math.floor(low + 1e-9)
        years = np.arange(first, max(math.ceil(high - 1e-9), first + 1))
        starts = np.maximum(self.axis_to_model(self.months_to_axis(12.0 * years)), t0)
        if self.dated:
            return years + 1970, starts
        numbered_as_calendar = self._table_seconds == YEAR and self.start >= 1000
        return years + (0 if numbered_as_calendar else 1), starts

    def show(self, axis: float) -> str:
        """Word a time on the tables' axis for a message."""
        return show_time(axis, True) if self.dated else f"time {axis:.10g}"


def _rescale(times: Any, old: float, new: float) -> Floats:
    # Dividing by a whole ratio keeps 24 hours exactly 1 day.
    return times * (old / new) if old >= new else times / (new / old)
