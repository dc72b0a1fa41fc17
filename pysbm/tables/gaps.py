"""Finding the gaps in a series of rows, and filling them by a stated rule."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pysbm.errors import DataError
from pysbm.tables.clock import DAY, from_months, month_offset, to_dates, to_months
from pysbm.tables.forcing import Floats
from pysbm.tables.sheet import MAX_ROWS

type Fill = Literal["linear", "hold", "climatology"] | float

FILL_RULES = ("linear", "hold", "climatology")
# As a share of the step, this covers months counted in days, and loggers that drift.
_DRIFT = 0.12
_FEWEST_VISITS = 8


@dataclass(frozen=True, eq=False)
class Grid:
    """The rows of a series, with rows added where a regular one lacks them.

    Attributes
    ----------
    edges
        The start of each row, and then the end of the last.
    given
        The positions of the rows that were in the table.
    monthly
        Whether rows are whole calendar months apart.
    """

    edges: Floats
    given: NDArray[np.intp]
    dated: bool
    monthly: bool = False

    def spread(self, values: Floats) -> Floats:
        """Place each row of values on the grid, with NaN at the added times."""
        if len(self.given) == len(self.edges) - 1:
            return values
        spread = np.full((len(values), len(self.edges) - 1), np.nan)
        spread[:, self.given] = values
        return spread


def lay_out(times: Floats, dated: bool, *, complete: bool) -> Grid:
    """Lay out increasing times. A gap gets all its absent rows if ``complete``, or else one."""
    if len(times) == 1:
        return Grid(np.append(times, np.inf), np.arange(1), dated)
    position, offset, monthly = times, 0.0, False
    if dated and np.diff(times).min() >= 28 * DAY:
        offset = month_offset(times[0])
        months = to_months(times - offset)
        if monthly := bool((months % 1 == 0).all()):
            position = months
    intervals = np.diff(position)
    step, longest = _spacing(intervals, (2 if monthly else 60 * DAY) if dated else np.inf)
    rows = np.ones(len(intervals), dtype=np.intp)
    if (intervals > longest).any():
        rows = np.where(intervals > longest, np.round(intervals / step), 1.0)
        if complete and rows.sum() > MAX_ROWS:
            raise DataError(f"Filling the gaps would take over {MAX_ROWS:,} rows. Check the times.")
        intervals = intervals / rows
        rows = (rows if complete else np.minimum(rows, 2)).astype(np.intp)
    given = np.append(0, np.cumsum(rows))
    within = np.arange(given[-1]) - np.repeat(given[:-1], rows)
    edges = np.repeat(position[:-1], rows) + within * np.repeat(intervals, rows)
    edges = np.append(edges, [position[-1], position[-1] + intervals[-1]])
    return Grid(from_months(edges) + offset if monthly else edges, given, dated, monthly)


def _spacing(intervals: Floats, season: float) -> tuple[float, float]:
    """Return the usual interval, and the longest that is no gap."""
    if (step := regular_step(intervals)) is not None:
        return step, 1.5 * step
    # Visits to a site keep no fixed step, but a season without one is a gap all the same.
    step = float(np.quantile(intervals, 0.75))
    return step, max(4 * step, season) if len(intervals) >= _FEWEST_VISITS else np.inf


def regular_step(intervals: Floats) -> float | None:
    """Return the usual interval of a regular series; None if rows mark changes at any time."""
    short, median = np.quantile(intervals, [0.1, 0.5], method="lower").tolist()
    usual, in_a_row = _equal_to(median, intervals)
    if in_a_row and usual > len(intervals) / 2:
        return median
    # With most rows absent, the rest still lie whole steps apart, and the step keeps coming back.
    steps = intervals / short
    single, successive = _equal_to(short, intervals)
    whole = np.abs(steps - steps.round()) <= _DRIFT
    if successive and single - successive >= 3 and whole.mean() >= 0.9:
        return short
    return median if in_a_row >= 10 else None


def _equal_to(step: float, intervals: Floats) -> tuple[int, int]:
    """Count the intervals of one step, and those of them that follow another."""
    equal = np.abs(intervals - step) <= _DRIFT * step
    return int(equal.sum()), int((equal[1:] & equal[:-1]).sum())


def fill_gaps(grid: Grid, values: Floats, rule: Fill) -> Floats:
    """Fill what the rule can. No rule leaves the range of the values given, except a number."""
    missing = np.isnan(values)
    times = grid.edges[:-1]
    if rule == "linear":
        guess = np.interp(times, times[~missing], values[~missing], left=np.nan, right=np.nan)
    elif rule == "hold":
        guess = pd.Series(values).ffill().to_numpy()
    elif rule == "climatology":
        if not grid.dated:
            raise DataError("The filling rule 'climatology' needs dates, not numeric times.")
        dates = pd.DatetimeIndex(to_dates(times))
        day = np.where((dates.month == 2) & (dates.day == 29), 28, dates.day)
        season = [dates.month, day * (not grid.monthly), dates.hour]
        guess = pd.Series(values).groupby(season).transform("mean").to_numpy()
    else:
        guess = np.full(len(values), rule)
    return np.where(missing, guess, values)
