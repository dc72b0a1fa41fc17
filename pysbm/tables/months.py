"""Forcings cut at the turn of each month, and their means over months and years."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pysbm.errors import DataError
from pysbm.tables.clock import Clock
from pysbm.tables.forcing import Floats
from pysbm.tables.stack import Positions, Pulses, Stack, at_rows, means

_ROUNDING = 1e-6  # of a month
_SHORTEST_YEAR = 11.8  # months: 52 weeks and 360 days both pass


class Months:
    """The functions of a derivation: NumPy's, and those that know the calendar.

    Each of the ``pulses`` is added to the driver of its key, spread over its month.
    """

    def __init__(self, stack: Stack, clock: Clock, pulses: Mapping[str, Pulses]) -> None:
        self._given, self._clock, self._pulses = stack, clock, pulses
        self._is_constant = stack.end == math.inf and not any(len(p.runs) for p in pulses.values())

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @cached_property
    def stack(self) -> Stack:
        if self._is_constant:
            return self._given
        stack = self._given.cut_at(self._edges[1:-1])
        drivers, lengths = dict(stack.drivers), np.diff(self._edges)
        for key, pulses in self._pulses.items():
            totals = pulses.totals(self._edges - _ROUNDING * lengths.max(), len(stack.numbers))
            drivers[key] = drivers[key] + at_rows(totals / lengths, self._month_of(stack.times))
        return replace(stack, drivers=drivers)

    def mean_of(self, key: str) -> Floats:
        """Return the mean of a driver over each row."""
        return (
            self.stack.mean_of(key, self._lengths) if self.stack.slopes else self.stack.drivers[key]
        )

    def monthly(self, values: Floats) -> Floats:
        return values if self._is_constant else self._levelled(values, self._month)

    def yearly(self, values: Floats) -> Floats:
        return values if self._is_constant else self._levelled(values, self._year)

    def annual_mean(self, values: Floats) -> Floats:
        if self._is_constant:
            return values
        lengths = np.diff(self._whole_edges)[self._windows]
        totals = np.einsum("rym,ym->ry", self._by_month(values), lengths)
        return at_rows(totals / lengths.sum(axis=1), self._year)

    def annual_range(self, values: Floats) -> Floats:
        if self._is_constant:
            return 0 * values
        return at_rows(np.ptp(self._by_month(values), axis=2), self._year)

    def in_month(self, values: Floats, month: float) -> Floats:
        if self._is_constant:
            return values
        wanted = self._windows[(self._windows + self._span[0]) % 12 == month - 1]
        return at_rows(self._means(values, self._month), wanted[self._year])

    @cached_property
    def _span(self) -> tuple[int, int, float]:
        """The first month and the one after the last, counted from a January; and the length."""
        stack, clock = self._given, self._clock
        last = stack.end
        if last == math.inf:
            last = max(each.times.max(initial=stack.times[0]) for each in self._pulses.values())
        low, high = clock.axis_to_months(clock.model_to_axis(np.array([stack.times[0], last])))
        if stack.end == math.inf:
            high = 12 * (high // 12 + 2)  # a year with no events, which then holds for ever
        return math.floor(low + _ROUNDING), math.ceil(high - _ROUNDING), high - low

    @cached_property
    def _whole_edges(self) -> Floats:
        first, last, _ = self._span
        return self._clock.axis_to_model(self._clock.months_to_axis(np.arange(first, last + 1.0)))

    @cached_property
    def _edges(self) -> Floats:
        """Those of the months, but for the first and the last, which the drivers may cut short."""
        edges, stack = self._whole_edges, self._given
        return np.concatenate([stack.times[:1], edges[1:-1], [min(edges[-1], stack.end)]])

    def _month_of(self, times: Floats) -> Positions:
        return np.searchsorted(self._edges[1:-1], times, "right")

    @cached_property
    def _month(self) -> Positions:
        return self._month_of(self.stack.times)

    @cached_property
    def _year(self) -> Positions:
        return (self._month + self._span[0] % 12) // 12

    @cached_property
    def _lengths(self) -> Floats:
        times = self.stack.times
        return np.diff(times, append=max(self._edges[-1], times[-1]))

    @cached_property
    def _windows(self) -> Positions:
        """The twelve months that stand for each year. One that is cut short borrows the nearest."""
        first, last, length = self._span
        if length < _SHORTEST_YEAR:
            raise DataError(
                f"That takes a whole year, but the drivers cover {length:.3g} months. Extend them, "
                "or give this driver itself."
            )
        januaries = 12 * np.arange(self._year[-1] + 1) - first % 12
        return januaries.clip(0, last - first - 12)[:, None] + np.arange(12)

    def _by_month(self, values: Floats) -> Floats:
        return self._means(values, self._month)[:, self._windows]

    def _levelled(self, values: Floats, groups: Positions) -> Floats:
        is_level = groups[-1] == len(groups) - 1
        return values if is_level else at_rows(self._means(values, groups), groups)

    def _means(self, values: Floats, groups: Positions) -> Floats:
        return means(values, self._lengths, np.searchsorted(groups, np.arange(groups[-1] + 1)))
