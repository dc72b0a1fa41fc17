"""The history of radiocarbon in the air, from the files in which it is published."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import math
import os
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import Field

from pysbm.errors import DataError, Problems, unknown_name
from pysbm.tables import cells
from pysbm.tables.clock import Clock, to_axis, to_months
from pysbm.tables.decimals import with_decimal_points
from pysbm.tables.files import read_grid
from pysbm.tables.forcing import Floats
from pysbm.tables.options import Options
from pysbm.tables.problems import listed, plain
from pysbm.tables.stack import Stack, at_rows
from pysbm.tables.table import Several, Table

INPUT, AIR, YEAR = "D14C_input", "D14C_atmosphere", "calendar year"
MEAN_LIFE, LIBBY_LIFE = 8267.0, 8033.0
BOMB_YEAR = 1956

_YEARS = re.compile(r"(cal)?(years?|yr|date|time|ad|ce)(ad|ce)?|(years?|age)?cal(age|yr)?bp")
_ERRORS = re.compile(r"sd|sigma|error|uncert|std")
# Best first. A column that is named otherwise, as for a zone, holds Δ14C.
_MEASURES = {
    "delta": re.compile(r"(delta|δ|d)14c"),
    "fraction": re.compile(r"f14c|^fm$|fractionmodern"),
    "age": re.compile(r"(14c|c14)age"),
}


class AtmosphereSpec(Options):
    """Where the atmospheric curve is.

    Attributes
    ----------
    path
        A file, or several. Where their years overlap, the later file holds.
    column
        The column to use where there is a choice, such as a zone.
    lag
        The years that carbon spends in plants before it enters the soil.
    year, D14C
        In place of a file: calendar years with their fractions, and Δ14C in ‰.
    header, sheet, separator, decimal, encoding, missing
        As for a ``Table``; ``header`` gives the names for a file that has none.
    """

    path: Several[Path] = []
    column: Several[str] = []
    lag: Annotated[float, Field(ge=0, le=1000)] = 0.0
    year: list[float] = []
    D14C: list[float] = []
    header: list[str] | None = None
    sheet: int | str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: Several[str] = []

    def model_post_init(self, context: Any) -> None:
        if bool(self.path) == bool(self.year) or len(self.year) != len(self.D14C):
            raise ValueError("Give a path, or else year and D14C of equal length.")

    def relative_to(self, folder: Path) -> Self:
        return self.model_copy(update={"path": [folder / path.expanduser() for path in self.path]})


def as_spec(given: Any) -> Any:
    """Spell out the short form: one path, or several."""
    return {"path": given} if isinstance(given, str | os.PathLike | list | tuple) else given


@dataclass(frozen=True, eq=False)
class Atmosphere:
    """Δ14C in ‰ at increasing calendar years. It is linear between them, and level beyond."""

    year: Floats
    delta: Floats
    lag: float = 0.0

    @classmethod
    def load(cls, given: Any) -> Self:
        """Read a path, a DataFrame, or the settings of an ``AtmosphereSpec``."""
        if isinstance(given, pd.DataFrame):
            return cls(*_curve(given.rename(columns=str), []))
        if isinstance(given, Mapping):
            given = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in given.items()}
        spec = AtmosphereSpec.parse(as_spec(given), "atmosphere")
        if not spec.path:
            return cls(*_curve(pd.DataFrame({"year": spec.year, "D14C": spec.D14C}), []), spec.lag)
        problems, year, delta = Problems(DataError), np.empty(0), np.empty(0)
        names: list[str] = []
        for path in spec.path:
            with problems.noted(path.name):
                frame = _read(path, spec)
                names += list(frame)
                new = _curve(frame, spec.column, spec.decimal)
                kept = (year < new[0][0]) | (year > new[0][-1])
                year, delta = np.append(year[kept], new[0]), np.append(delta[kept], new[1])
        for column in spec.column if names else ():
            if plain(column) not in map(plain, names):
                problems.add(f"atmosphere: {unknown_name('column', column, names)}")
        problems.raise_all()
        return cls(np.sort(year), delta[np.argsort(year)], spec.lag)

    def to_dict(self) -> dict[str, Any]:
        return {"year": self.year.tolist(), "D14C": self.delta.tolist(), "lag": self.lag}

    def check_covers(self, times: pd.Series, clock: Clock) -> None:
        """Refuse radiocarbon measurements that the curve cannot account for."""
        years = calendar_years(to_axis(times), clock)
        if years.max() > self.year[-1] + 1 or self.year[0] > min(years.min(), BOMB_YEAR):
            raise DataError(
                f"The atmosphere covers {self.year[0]:g} to {self.year[-1]:g}, but radiocarbon was "
                f"measured from {years.min():g} to {years.max():g}. Give a curve that runs from "
                f"before {BOMB_YEAR} to the last measurement, and times as dates or calendar years."
            )

    def added_to(self, stack: Stack, clock: Clock, until: float) -> Stack:
        """Return forcings with the curve and its lagged copy. ``until`` is in model time."""
        span = np.array([stack.times[0], max(stack.times[0], until)])
        first, last = calendar_years(clock.model_to_axis(span), clock)
        if not clock.dated and last < min(self.year[0], 1000) and first >= 0 and last > first:
            raise DataError(
                "Radiocarbon needs times that are dates or calendar years, as with "
                'time_unit = "year" and start = 1900.'
            )
        if last > self.year[-1] + 1:
            warnings.warn(
                f"The atmosphere ends in {self.year[-1]:g}; its last value holds after that.",
                stacklevel=2,
            )
        knots = np.union1d(self.year, self.year + self.lag)
        months = 12 * (knots[knots > first] - 1970 * clock.dated)
        stack = stack.cut_at(clock.axis_to_model(clock.months_to_axis(months)))
        end = stack.end if math.isfinite(stack.end) else stack.times[-1] + 1
        edges = np.append(stack.times, end)
        years = calendar_years(clock.model_to_axis(edges), clock)[None]
        drivers, slopes = {**stack.drivers, YEAR: years[:, :-1]}, dict(stack.slopes)
        for name, lag in self._lags:
            values = np.interp(years - lag, self.year, self.delta)
            drivers[name], slopes[name] = values[:, :-1], np.diff(values) / np.diff(edges)
        return replace(stack, drivers=drivers, slopes=slopes)

    def held_in(self, spinups: Stack, years: Floats) -> Stack:
        """Return spin-ups under the air of the year in which each run starts."""
        values = {name: np.interp(years - lag, self.year, self.delta) for name, lag in self._lags}
        rows = np.arange(len(spinups.times))
        held = {name: at_rows(v[:, None], rows) for name, v in {**values, YEAR: years}.items()}
        return replace(spinups, drivers={**spinups.drivers, **held})

    @property
    def _lags(self) -> tuple[tuple[str, float], ...]:
        return (INPUT, self.lag), (AIR, 0.0)


def calendar_years(axis: Floats, clock: Clock) -> Floats:
    return to_months(axis) / 12 + 1970 if clock.dated else clock.axis_to_months(axis) / 12


def _read(path: Path, spec: AtmosphereSpec) -> pd.DataFrame:
    """Return the rows that begin with a number, under the last header that names the years."""
    options = spec.model_dump(include={"sheet", "separator", "decimal", "encoding"})
    grid = read_grid(
        path, Table.parse({"path": path, **options}, "options"), "atmosphere", _is_year
    )
    grid = grid.loc[:, (grid != "").any()]
    is_row = grid.iloc[:, :1].apply(lambda c: c.str.match(r"[-+−]?\d[\d.,]*$")).any(axis=1)
    if not is_row.any():
        raise DataError("no row begins with a year.")
    titles, body = grid.loc[: is_row.idxmax() - 1], grid.loc[is_row.idxmax() :]
    headers = [row for row in titles.to_numpy().tolist() if any(map(_is_year, row))]
    if not (spec.header or headers):
        raise DataError('no column is called year or cal BP. Give header, as in ["year", "F14C"].')
    names = [name.lstrip("#! ") for name in spec.header or headers[-1]][: grid.shape[1]]
    body = body[(body != "").any(axis=1) & ~body.iloc[:, 0].str.startswith(("#", "!"))]
    return body.iloc[:, : len(names)].mask(body.isin(spec.missing), "").set_axis(names, axis=1)


def _is_year(name: str) -> bool:
    return bool(_YEARS.fullmatch(plain(name)))


def _curve(
    frame: pd.DataFrame, wanted: Collection[str], decimal: str | None = None
) -> tuple[Floats, Floats]:
    times = [name for name in frame if _is_year(name)]
    others = [n for n in frame if n and n not in times and not _ERRORS.search(plain(n))]
    by_measure = [[n for n in others if form.search(plain(n))] for form in _MEASURES.values()]
    chosen = [name for name in frame if plain(name) in map(plain, wanted)]
    choices = chosen or next(filter(None, by_measure), others)
    if not times or len(choices) != 1:
        raise DataError(
            f"it needs a year and one column of Δ14C or F14C, but has {listed(frame)}. "
            "Say which to use with column."
        )
    [name] = choices
    frame = frame.loc[:, ~frame.columns.duplicated()][[times[0], name]]
    frame = with_decimal_points(frame, frame.columns, decimal)
    year, values = (cells.parse_measurements(frame[column]) for column in frame)
    cells.refuse(frame[times[0]], year.isna() & values.notna(), "is given where a year is needed.")
    year = 1950 - year if plain(times[0]).endswith("bp") else year
    measure = next((m for m, form in _MEASURES.items() if form.search(plain(name))), None)
    if measure is None and values.dropna().between(0.7, 2.3).all():
        raise DataError(f"{name!r} looks like F14C. Name it so with header, or give Δ14C in ‰.")
    if measure in ("fraction", "age"):
        fraction = values if measure == "fraction" else np.exp(-values / LIBBY_LIFE)
        values = 1000 * (fraction * np.exp((1950 - year) / MEAN_LIFE) - 1)
    cells.refuse(frame[name], (values < -500) | (values > 1500), "is no value of the atmosphere.")
    curve = values.groupby(year).agg(["min", "max"]).dropna()
    if len(curve) < 2 or (curve["min"] != curve["max"]).any():
        raise DataError("a curve needs two years or more, with one value for each.")
    return curve.index.to_numpy(float), curve["min"].to_numpy(float)
