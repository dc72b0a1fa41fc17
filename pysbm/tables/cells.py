"""Reading numbers, times and labels out of cells.

Each function takes a column whose index holds row numbers, and names those rows in its errors.
"""

import calendar
import re
from collections.abc import Callable
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from pysbm.errors import SHOWN_PER_CAUSE, DataError

MISSING = ("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "#N/A", "NULL", "null")
#: Codes that loggers use for a missing value. They are refused unless declared.
SUSPECT_CODES = (-999.0, -9999.0, -99999.0, -999.9, -9999.9, -6999.0)

NUMBER = r"[-+−]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+−]?[0-9]+)?"
_MONTHS = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
    if name
} | {"sept": 9}
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *(form.replace("b", b) for b in "bB" for form in ("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %Y")),
)


def refuse(column: pd.Series, bad: Any, cause: str) -> None:
    """Raise for the cells marked ``bad``, if any: "row 3, value: 'x' <cause>"."""
    if not np.any(bad):
        return
    cells = column[np.asarray(bad)]
    name = "" if column.name is None else f", column {column.name!r}"
    shown = cells.iloc[:SHOWN_PER_CAUSE]
    messages = [f"row {row}{name}: {_quoted(cell)} {cause}" for row, cell in shown.items()]
    if len(cells) > len(shown):
        messages[-1] += f" So it is in {len(cells) - len(shown):,} more rows."
    raise DataError(*messages)


def is_text(column: pd.Series) -> bool:
    return column.dtype.kind not in "fiubMm"


def as_text(column: pd.Series) -> pd.Series:
    """Return stripped text, with whole numbers as ``3`` and empty cells as the empty string."""
    if isinstance(column.dtype, pd.StringDtype):
        return column.fillna("").str.strip().astype("str")
    return _each_distinct(column, lambda cells: pd.Series([*map(cell_text, cells)], dtype="str"))


def parse_labels(column: pd.Series) -> pd.Series:
    """As ``as_text``, with each accented letter in one form: macOS stores them in two parts."""
    return _each_distinct(column, lambda cells: as_text(cells).str.normalize("NFC"))


def parse_numbers(column: pd.Series) -> pd.Series:
    """Return floats, with NaN for missing cells."""
    if column.dtype.kind in "fiub":
        numbers = column.astype(float)
    else:
        text = as_text(column).str.replace("−", "-")
        text = text.mask(text.isin(MISSING))
        refuse(
            column,
            text.notna() & ~text.str.fullmatch(NUMBER),
            "is not a number. Correct it, or list it under missing.",
        )
        numbers = text.astype(float)
    refuse(column, np.isinf(numbers.to_numpy()), "is not finite.")
    return numbers


def parse_measurements(column: pd.Series) -> pd.Series:
    """As ``parse_numbers``, refusing a code like -9999 that would pass as a value."""
    numbers = parse_numbers(column)
    values = numbers.to_numpy()
    if (values <= -999).any():
        suspect = np.isin(values, SUSPECT_CODES)
        # Among other values as low, it is one of them.
        if not (values[~suspect] < -900).any():
            refuse(column, suspect, "looks like a code for no value. List it under missing.")
    return numbers


def has_numbers(column: pd.Series, decimal: str = ".") -> bool:
    if not is_text(column):
        return column.dtype.kind in "fiub"
    text = as_text(column).str.replace(decimal, ".")
    return bool(text.str.fullmatch(NUMBER).any() or text.isin(MISSING).all())


def parse_months(column: pd.Series) -> pd.Series:
    """Return 1 to 12, from numbers or English names."""
    numbers = {str(n): n for n in range(1, 13)} | {f"{n:02}": n for n in range(1, 10)}
    months = as_text(column).str.lower().map(_MONTHS | numbers)
    refuse(column, months.isna(), "is not a month. Use 1 to 12, or call the column 'time'.")
    return months.astype(int)


def parse_times(column: pd.Series, date_format: str | None = None) -> pd.Series:
    """Return floats or dates. A spelling that could mean two dates is refused."""
    if column.dtype.kind == "m":
        raise DataError(f"column {column.name!r} holds durations. Give numbers and a time_unit.")
    if column.dtype.kind == "M":
        return _naive(column)
    if date_format == "spreadsheet":
        seconds = (parse_numbers(column) * 86400).round()
        return _naive(pd.Timestamp("1899-12-30") + pd.to_timedelta(seconds, unit="s"))
    if not is_text(column) and date_format is None:
        return parse_numbers(column)
    text = as_text(column)
    text = text.mask(text.isin(MISSING))
    if date_format is not None:
        dates = _each_distinct(text, lambda cells: _dates(cells, date_format))
        refuse(column, dates.isna() & text.notna(), f"does not match the format {date_format!r}.")
        return dates
    given = text.dropna()
    if 2 * given.iloc[:1000].str.fullmatch(NUMBER).sum() >= len(given.iloc[:1000]):
        return parse_numbers(column)
    # Each distinct text keeps the number of the first row that has it.
    dates = _guess_dates(given.drop_duplicates()).array
    codes, _ = pd.factorize(text)
    return pd.Series(dates.take(codes, allow_fill=True), index=text.index, name=text.name)


def _guess_dates(text: pd.Series) -> pd.Series:
    # A bare number must not pass as a year.
    dates = _dates(text.where(text.str.match(r"\d{4}[-/]|\d{8}T")), "ISO8601")
    if dates.notna().all():
        return dates
    rows, text, dates = text.index, text.reset_index(drop=True), dates.reset_index(drop=True)
    spaced = text.str.replace(r"(?:[-/,\s]|(?<!:\d\d)\.)+", " ", regex=True)
    sample = spaced[dates.isna()].iloc[:: max(1, dates.isna().sum() // 100)]
    readings = []
    for form in _DATE_FORMATS:
        reading = dates
        for clock in _CLOCK_FORMATS if spaced.str.contains(":").any() else [""]:
            if _dates(sample, form + clock).notna().any():
                reading = reading.fillna(_dates(spaced, form + clock))
        readings.append(reading)
    text = text.set_axis(rows)
    most = max(reading.count() for reading in readings)
    best, *rivals = [reading for reading in readings if reading.count() == most]
    refuse(
        text, best.isna(), "is not a date like the others. Write 2024-01-31, or give date_format."
    )
    for rival in rivals:
        if (differs := (rival != best).to_numpy()).any():
            row = differs.argmax()
            refuse(
                text,
                np.arange(len(text)) == row,
                f"could be {best.iloc[row]:%d %B %Y} or {rival.iloc[row]:%d %B %Y}. "
                'Give date_format, such as "%d/%m/%Y".',
            )
    return best


def _dates(text: pd.Series, date_format: str) -> pd.Series:
    try:
        return _naive(pd.to_datetime(text, format=date_format, errors="coerce", utc=True))
    except (ValueError, re.error) as error:
        raise DataError(f"date_format {date_format!r} cannot be used: {error}.") from None


def _naive(dates: pd.Series) -> pd.Series:
    """Express dates that have a time zone in UTC, so that all tables agree."""
    return (dates if dates.dt.tz is None else dates.dt.tz_convert(None)).astype("datetime64[us]")


def _each_distinct(column: pd.Series, read: Callable[[pd.Series], pd.Series]) -> pd.Series:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return read(pd.Series(distinct)).take(codes).set_axis(column.index).rename(column.name)


def cell_text(cell: Any) -> str:
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float | np.floating):
        return repr(float(cell)).removesuffix(".0")
    if isinstance(cell, date):
        return cell.isoformat().removesuffix("T00:00:00")
    return str(cell).strip()


def _quoted(cell: Any) -> str:
    return repr(cell_text(cell)[:60]) if cell_text(cell) else "an empty cell"
