"""Checking each kind of table, and giving it its standard columns."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from pysbm.errors import DataError, Problems
from pysbm.tables import cells
from pysbm.tables.problems import counted, listed, plain, resembles
from pysbm.tables.sheet import Sheet
from pysbm.tables.units import SITE_PROPERTIES

type Parser = Callable[[pd.Series], pd.Series]

LABELS = ("site", "series", "replicate", "variable", "unit")
OBSERVATION_COLUMNS = (*LABELS, "time", "end", "top_cm", "bottom_cm", "value", "sd")
EVENT_COLUMNS = ("site", "series", "event", "time", "month", "day", "amount")
DRIVER_INDEX = ("site", "series", "time", "month")
_DATE_PARTS = ("date", "year", "month", "day", "day_of_year", "hour", "minute")
# Left unused, these would pool treatments or discard errors.
_SYNONYMS = {"treatment": "series", "std": "sd", "stdev": "sd", "stddev": "sd"}
_TIME_LIKE = re.compile(
    r"(?<![a-z])(t|age|(time|date|hour|day|week|month|year|yr)s?)(?![a-z])", re.I
)
_ALIASES = {"doy": "day_of_year", "datetime": "date", "timestamp": "date"}


@dataclass(frozen=True)
class Kind:
    """A kind of table: its standard columns, and whether it can have no others."""

    name: str
    names: tuple[str, ...]
    closed: bool


_DRIVERS = Kind("drivers", (*DRIVER_INDEX, *_DATE_PARTS, "variable", "value", "unit"), False)
_EVENTS = Kind("events", (*EVENT_COLUMNS, *_DATE_PARTS, "unit"), True)
#: The kind of table in each role, in the order of the arguments of ``Data``.
KINDS = {
    "observations": Kind("observations", (*OBSERVATION_COLUMNS, *_DATE_PARTS), True),
    "drivers": _DRIVERS,
    "events": _EVENTS,
    "sites": Kind("sites", ("site", *SITE_PROPERTIES), False),
    "spinup": _DRIVERS,
    "spinup_events": _EVENTS,
}
_LAYER = ("profile", "top_cm", "bottom_cm", "value", "soc", "bulk_density", "stones")
_PROFILES = Kind("profiles", (*_LAYER, "longitude", "latitude", "x", "y"), False)


def kind_of(role: str) -> Kind:
    """Return the kind of a table of ``Data``, or of those that ``pysbm.profiles`` checks."""
    return _PROFILES if role == "profiles" else KINDS[role]


def tidy(sheet: Sheet, role: str) -> list[Sheet]:
    """Check a sheet. Drivers given as ``variable`` and ``value`` become one sheet each."""
    if (kind := kind_of(role).name) == "profiles":
        return [sheet]
    check = {"observations": _observations, "drivers": _drivers, "events": _events, "sites": _sites}
    is_long = kind == "drivers" and {"variable", "value"} <= set(sheet.frame)
    return [check[kind](part) for part in (_each_driver(sheet) if is_long else [sheet])]


def standard_name(header: str, role: str) -> str:
    """Return the standard column that a header names, in any case; else the header."""
    name = "_".join(header.lower().replace("-", " ").split())
    name = _ALIASES.get(name, name)
    return name if name in kind_of(role).names else header.strip()


def with_standard_names(frame: pd.DataFrame, role: str) -> pd.DataFrame:
    names = [standard_name(str(header), role) for header in frame]
    if len(set(names)) < len(names):
        twins = [h for h, name in zip(frame, names, strict=True) if names.count(name) > 1]
        raise DataError(f"the columns {listed(twins)} have the same name.")
    return frame if names == list(frame) else frame.set_axis(names, axis=1)


def with_time(frame: pd.DataFrame, date_format: str | None = None) -> pd.DataFrame:
    """Make ``time`` from a ``date``, or from a year with a month and day or a day of the year."""
    if date_format is not None:
        frame = with_time(frame)
        if "time" not in frame:
            raise DataError(f"date_format: there is no column 'time' among {listed(frame, 20)}.")
        names = [name for name in ("time", "end") if name in frame]
        return frame.assign(**{name: cells.parse_times(frame[name], date_format) for name in names})
    if "date" in frame and "time" in frame:
        clock = cells.as_text(frame["time"])
        if not clock.str.match(r"\d?\d:\d\d").any():
            if (
                clock.str.fullmatch(r"\d{1,4}").all()
                and frame["date"].groupby(clock.array).nunique().min() > 1
            ):
                raise DataError(
                    "column 'time' looks like the time of day. Write it as 13:30, "
                    "or map time to the date with columns."
                )
            return frame
        joined = (cells.as_text(frame["date"]) + " " + clock).str.strip()
        return frame.drop(columns="date").assign(time=joined)
    if "time" in frame:
        return frame
    if "date" in frame:
        return frame.rename(columns={"date": "time"})
    if "year" not in frame:
        return frame
    parts = [name for name in _DATE_PARTS if name in frame]
    numbers = pd.DataFrame(
        {n: (cells.parse_months if n == "month" else cells.parse_numbers)(frame[n]) for n in parts}
    )
    year = numbers["year"]
    cells.refuse(
        frame["year"],
        ~year.between(1000, 9999) | (year % 1 != 0),
        "is not a calendar year. For years since the start, call the column 'time'.",
    )
    if "day" in numbers and "month" not in numbers:
        numbers = numbers.rename(columns={"day": "day_of_year"})
    elapsed = numbers.pop("day_of_year") - 1 if "day_of_year" in numbers else None
    missing = {name: 1 for name in ("month", "day") if name not in numbers}
    dates = pd.to_datetime(numbers.assign(**missing), errors="coerce")
    if elapsed is not None and "month" in missing:
        dates = dates + pd.to_timedelta(elapsed, unit="D")
    cells.refuse(frame[parts[-1]], dates.dt.year != year, "does not make a date in its year.")
    return frame.drop(columns=parts).assign(time=dates)


def _observations(sheet: Sheet) -> Sheet:
    frame = with_time(sheet.frame)
    required = ("variable", "value") if _is_timeless(frame) else ("time", "variable", "value")
    notes = _check_columns(frame, required, OBSERVATION_COLUMNS)
    parsers: dict[str, Parser] = {
        **dict.fromkeys(LABELS, cells.parse_labels),
        **dict.fromkeys(("time", "end"), cells.parse_times),
        **dict.fromkeys(("top_cm", "bottom_cm", "value", "sd"), cells.parse_measurements),
    }
    problems = Problems(DataError)
    table = _parse(frame, parsers, problems)
    if "value" in table and (missing := table["value"].isna()).any():
        notes.append(f"dropped {counted(missing.sum(), 'observation')} with no value.")
        table = table[~missing]
    _require(table, ("time", "variable", "site", "series"), problems)
    if "sd" in table:
        with problems.noted():
            cells.refuse(table["sd"], table["sd"] < 0, "is negative.")
    for low, high in (("time", "end"), ("top_cm", "bottom_cm")):
        if low in table and high in table and table[high].notna().any():
            with problems.noted():
                if table[low].dtype != table[high].dtype:
                    raise DataError("columns 'time' and 'end' must both be dates or both numbers.")
                cells.refuse(table[high], table[high] <= table[low], f"is not beyond {low}.")
    problems.raise_all()
    table = _complete(table, OBSERVATION_COLUMNS)
    if table["end"].isna().all():
        table["end"] = table["time"].where(np.zeros(len(table), dtype=bool))
    return sheet.with_frame(table, *notes)


def _is_timeless(frame: pd.DataFrame) -> bool:
    """Tell observations of a steady state from a series whose time has another name."""
    if {"time", "end", *_DATE_PARTS} & {*frame} or "variable" not in frame:
        return False
    unused = [name for name in frame if name not in OBSERVATION_COLUMNS]
    if any(_TIME_LIKE.search(name) for name in unused):
        return False
    return not unused or not frame.filter([*LABELS, "top_cm", "bottom_cm"]).duplicated().any()


def _each_driver(sheet: Sheet) -> Iterable[Sheet]:
    frame = _complete(sheet.frame, ("unit",))
    names = cells.as_text(frame["variable"])
    cells.refuse(names, names == "", "is given where a value is needed.")
    notes = sheet.notes
    for (name, unit), rows in frame.groupby([names.array, cells.as_text(frame["unit"]).array]):
        units = {
            n: u for n, u in sheet.units.items() if n in ("time", name) or n not in names.array
        }
        index = [n for n in rows if n in (*DRIVER_INDEX, *_DATE_PARTS)]
        table = rows[index].assign(**{name: rows["value"]})
        yield replace(sheet, frame=table, units=units | ({name: unit} if unit else {}), notes=notes)
        notes = ()


def _drivers(sheet: Sheet) -> Sheet:
    frame = with_time(sheet.frame)
    if "time" in frame:
        frame = frame.drop(columns=[name for name in _DATE_PARTS if name in frame])
    elif parts := [name for name in frame if name in _DATE_PARTS and name != "month"]:
        raise DataError(f"column {parts[0]!r} makes no date without a year. Call it 'time'.")
    index: dict[str, Parser] = {
        "site": cells.parse_labels,
        "series": cells.parse_labels,
        "time": cells.parse_times,
        "month": cells.parse_months,
    }
    names = [name for name in frame if name not in index]
    _refuse_misspelt(names, [name for name in ("site", "series", "time") if name not in frame])
    unreadable = {
        name: f"{sheet.source}: column {name!r} holds no numbers."
        for name in names
        if len(frame) > 1 and not cells.has_numbers(frame[name])
    }
    numeric = dict.fromkeys((n for n in names if n not in unreadable), cells.parse_measurements)
    if not numeric:
        raise DataError(f"no column holds a driver's numbers. Its columns are {listed(frame)}.")
    problems = Problems(DataError)
    table = _parse(frame, index | numeric, problems)
    _require(table, ("time", "site", "series"), problems)
    problems.raise_all()
    return replace(sheet, frame=_complete(table, ("site", "series")), unreadable=unreadable)


def _events(sheet: Sheet) -> Sheet:
    frame = with_time(sheet.frame)
    yearly = "month" in frame and "time" not in frame
    if not yearly:
        frame = frame.drop(columns=[name for name in _DATE_PARTS if name in frame])
    required = ("month" if yearly else "time", "event", "amount")
    notes = _check_columns(frame, required, (*EVENT_COLUMNS, "unit"))
    parsers: dict[str, Parser] = {
        **dict.fromkeys(("site", "series", "event", "unit"), cells.parse_labels),
        "time": cells.parse_times,
        "month": cells.parse_months,
        "day": cells.parse_numbers,
        "amount": cells.parse_measurements,
    }
    problems = Problems(DataError)
    table = _parse(frame, parsers, problems)
    _require(table, (*required, "site", "series"), problems)
    problems.raise_all()
    table = _complete(table, ("site", "series", "unit"))
    if yearly:
        table["day"] = table["day"].fillna(1.0) if "day" in table else 1.0
        days = np.array([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])[table["month"] - 1]
        cells.refuse(
            table["day"], ~table["day"].between(1, days), "is not in that month every year."
        )
    return sheet.with_frame(table, *notes)


def _sites(sheet: Sheet) -> Sheet:
    frame = sheet.frame
    if len(frame) > 1:
        _check_columns(frame, ("site",), ("site",))
    parsers: dict[str, Parser] = dict.fromkeys(frame, _property)
    problems = Problems(DataError)
    table = _parse(frame, parsers | {"site": cells.parse_labels}, problems)
    _require(table, ("site",), problems)
    problems.raise_all()
    if "site" in table:
        is_summary = table["site"].str.fullmatch("total|sum|mean|average", case=False)
        cells.refuse(table["site"], is_summary, "is not a site. Leave it out with cells or drop.")
    return sheet.with_frame(_complete(table, ("site",)))


def _property(column: pd.Series) -> pd.Series:
    """Return labels of groups, or numbers. Whole numbers among labels are labels too."""
    if column.dtype.kind not in "fiu" and column.name not in SITE_PROPERTIES:
        text = cells.parse_labels(column)
        is_number = text.str.fullmatch(cells.NUMBER)
        is_label = ~is_number & ~text.isin(cells.MISSING)
        has_fractions = (is_number & text.str.contains(".", regex=False)).any()
        if is_label.any() and not (has_fractions and is_number.sum() > is_label.sum()):
            return text.mask(text == "")
    return cells.parse_measurements(column)


def _parse(frame: pd.DataFrame, parsers: Mapping[str, Parser], problems: Problems) -> pd.DataFrame:
    columns = {}
    for name, parse in parsers.items():
        if name in frame:
            with problems.noted():
                columns[name] = parse(frame[name]).array.copy()
    return pd.DataFrame(columns, index=frame.index, copy=False)


def _require(table: pd.DataFrame, names: Iterable[str], problems: Problems) -> None:
    for name in names:
        if name in table:
            column = table[name]
            empty = column == "" if cells.is_text(column) else column.isna()
            # A column that is empty throughout is one that is not used.
            if name in ("site", "series") and empty.all():
                continue
            with problems.noted():
                cells.refuse(column, empty, "is given where a value is needed.")


def _complete(table: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    blank = partial(pd.Series, index=table.index)
    absent = [name for name in names if name not in table]
    if not absent:
        return table
    return table.assign(**{n: blank("", dtype="str") if n in LABELS else np.nan for n in absent})


def _check_columns(frame: pd.DataFrame, required: Iterable[str], known: Iterable[str]) -> list[str]:
    if absent := [name for name in required if name not in frame]:
        raise DataError(
            f"there is no column {' or '.join(map(repr, absent))}; there are {listed(frame, 20)}. "
            "Say which to use with columns, constants or pattern."
        )
    unused = [name for name in frame if name not in known]
    _refuse_misspelt(unused, [name for name in known if name not in frame])
    return [f"did not use the columns {listed(unused)}."] if unused else []


def _refuse_misspelt(unused: list[str], absent: list[str]) -> None:
    messages = [
        f"column {name!r} looks like {wanted!r}. Rename it, or leave it out with select."
        for name in unused
        for wanted in absent
        if resembles(name, wanted) or _SYNONYMS.get(plain(name)) == wanted
    ]
    if messages:
        raise DataError(*messages)
