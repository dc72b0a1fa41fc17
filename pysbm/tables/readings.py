"""The values of records and events at a run's times, in a model's units and within its range."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pysbm.errors import DataError
from pysbm.tables.clock import MONTH, Clock, to_months
from pysbm.tables.cohorts import DEFAULT
from pysbm.tables.forcing import Floats, Need
from pysbm.tables.problems import Key, place
from pysbm.tables.records import Record, setting_for
from pysbm.tables.sites import Sites
from pysbm.tables.spelling import SECONDS
from pysbm.tables.stack import Pulses, at_rows
from pysbm.tables.units import integrated, per_time, same_kind
from pysbm.tables.vocabulary import VOCABULARY


@dataclass(frozen=True)
class Reader:
    """Takes and gives values with a row for each of some ``keys``, or one row for all."""

    sites: Sites
    units: Mapping[str, str]
    interpolation: Mapping[str, str] | str | None
    clock: Clock

    def edges(self, record: Record, start: float, end: float) -> Floats:
        """Return the start of each row of a record, and the end of the last."""
        if record.grid is not None:
            return record.grid.edges
        if not record.is_climatology:
            return np.array([start, math.inf])
        return self.clock.months_to_axis(self._months(start, end))

    def sample(
        self, column: str, need: Need, record: Record, keys: Sequence[Key], axis: Floats, end: float
    ) -> tuple[Floats, Floats | None]:
        """Return the value, and any slope, at each time on the tables' axis."""
        edges, values = self.edges(record, axis[0], end), record.values
        if record.is_climatology:
            values = values[:, self._months(axis[0], end)[:-1].astype(int) % 12]
        unit = need.unit if record.source == DEFAULT else setting_for(column, self.units)
        if record.varies and (need.seasonal or (need.shared and not unit)):
            self._check_spacing(column, need, edges)
        is_amount = _is_amount(unit, need.unit, self.clock.time_unit)
        linear = setting_for(column, self.interpolation) == "linear" and record.varies
        if is_amount:
            if edges[-1] == math.inf:
                raise DataError(
                    f"a constant in {unit!r} is an amount with no period. Give a rate, "
                    f"such as {need.unit!r}."
                )
            if linear and isinstance(self.interpolation, Mapping):
                raise DataError(f"interpolating amounts in {unit!r} would change their total.")
            total = integrated(need.unit or "", self.clock.time_unit)
            values = self._converted(values, unit, total, keys)
            values = _unless_neutral(np.divide, values, np.diff(self.clock.axis_to_model(edges)), 1)
        else:
            values = self._converted(values, unit, need.unit, keys)
            stretch = self._stretch(record, edges, unit, need.unit)
            values = _unless_neutral(np.multiply, values, stretch, 1)
        rows, slope = np.searchsorted(edges[1:-1], axis, "right"), None
        sampled = at_rows(values, rows)
        if linear and not is_amount:
            knots = self.clock.axis_to_model(edges[:-1])
            rises = np.pad(np.diff(values) / np.diff(knots), ((0, 0), (0, 1)))
            slope = at_rows(np.nan_to_num(rises), rows)
            sampled = sampled + slope * (self.clock.axis_to_model(axis) - knots[rows])
        self._check_range(column, need, keys, sampled, axis if record.varies else None)
        return sampled, slope

    def constants(self, column: str, need: Need, keys: Sequence[Key], values: Floats) -> Floats:
        values = self._converted(values, setting_for(column, self.units), need.unit, keys)
        self._check_range(column, need, keys, values)
        return values

    def amounts(self, name: str, need: Need, keys: Sequence[Key], pulses: Pulses) -> Floats:
        """Return the amounts of events whose times are on the tables' axis."""
        runs, which = np.unique(pulses.runs, return_inverse=True)
        sites = [keys[run][0] for run in runs.tolist()]
        factors = self.sites.conversions(self.units.get(name), need.unit, sites)
        scale, offset = (each[which % len(each), 0] for each in factors)
        amounts, faults = pulses.amounts * scale + offset, {}
        for row, _ in need.refused(amounts[:, None]):
            if (key := keys[pulses.runs[row]]) not in faults:
                faults[key] = self._out_of_range(name, need, key, amounts[row], pulses.times[row])
        if faults:
            raise DataError(*faults.values())
        return amounts

    def _converted(
        self, values: Floats, unit: str | None, wanted: str | None, keys: Sequence[Key]
    ) -> Floats:
        scale, offset = self.sites.conversions(unit, wanted, (site for site, _ in keys))
        return _unless_neutral(np.add, _unless_neutral(np.multiply, values, scale, 1), offset, 0)

    def _months(self, start: float, end: float) -> Floats:
        first, last = self.clock.axis_to_months(np.array([start, end]))
        return np.arange(math.floor(first) - 1.0, math.ceil(last) + 2.0)

    def _check_spacing(self, column: str, need: Need, edges: Floats) -> None:
        """Refuse rows that cannot show the seasons, or whose totals could pass for a rate."""
        months = np.median(np.diff(self.clock.axis_to_months(edges)))
        if need.seasonal and months > 1.5:
            raise DataError(
                f"the model needs the course of the year, but the rows of {column} are "
                f"{months:.3g} months apart. Give monthly values, or the model's own drivers."
            )
        period = per_time(need.unit)
        periods = months * MONTH / SECONDS[period] if period and not need.seasonal else 1
        if periods < 0.5 or (periods > 2 and column in VOCABULARY):
            raise DataError(
                f"the model takes {need.unit}, but the rows of {column} have no unit and are not a "
                f"{period} apart. Give one under units: a total per row, or a rate."
            )

    def _stretch(
        self, record: Record, edges: Floats, unit: str | None, wanted: str | None
    ) -> Floats | float:
        """Return the factor that keeps a rate's total in months of unequal length."""
        if not self.clock.dated or edges[-1] == math.inf:
            return 1.0
        monthly = record.grid is None or record.grid.monthly
        given, taken = per_time(unit or wanted), per_time(wanted)
        if (
            self.clock.counts_months
            and taken in ("month", "year")
            and given not in ("month", "year")
        ):
            return np.diff(edges) / MONTH / np.diff(self.clock.axis_to_months(edges))
        if not self.clock.counts_months and monthly and given == "month":
            return np.diff(to_months(edges)).round() * MONTH / np.diff(edges)
        return 1.0

    def _check_range(
        self, name: str, need: Need, keys: Sequence[Key], values: Floats, axis: Floats | None = None
    ) -> None:
        """A gap is no fault here: it has its own message."""
        faults = [
            self._out_of_range(name, need, key, values[row, at], None if axis is None else axis[at])
            for row, at in need.refused(values, gaps=False)
            for key in (keys if len(values) == 1 else [keys[row]])
        ]
        if faults:
            raise DataError(*faults)

    def _out_of_range(
        self, name: str, need: Need, key: Key, value: float, time: float | None
    ) -> str:
        is_low = need.minimum is not None and value < need.minimum
        declared = setting_for(name, self.units)
        reading = (
            f"It was converted from {declared!r}."
            if declared
            else "No unit is declared for it; if it has another, give that under units."
        )
        return (
            f"the value{place(key)}"
            + ("" if time is None else f" at {self.clock.show(time)}")
            + f" is {value:g}{f' {need.unit}' * bool(need.unit)}, but the model takes "
            + (f"at least {need.minimum:g}." if is_low else f"at most {need.maximum:g}.")
            + f" {reading}" * bool(need.unit)
        )


@cache
def _is_amount(unit: str | None, wanted: str | None, time_unit: str) -> bool:
    """Tell whether rows hold totals, such as monthly rain, where the model takes a rate."""
    if not unit or not wanted or unit == wanted or per_time(unit) or not per_time(wanted):
        return False
    return same_kind(unit, integrated(wanted, time_unit))


def _unless_neutral(
    operation: Callable[[Floats, Any], Floats], values: Floats, operand: Any, neutral: float
) -> Floats:
    """Spare a large table the copy where nothing would change."""
    return values if np.equal(operand, neutral).all() else operation(values, operand)
