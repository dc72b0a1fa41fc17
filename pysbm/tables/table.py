"""How to read one table."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import os
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt

from pysbm.errors import DataError
from pysbm.tables.options import Options
from pysbm.tables.problems import listed


def _as_list(given: Any) -> Any:
    return list(given) if isinstance(given, list | tuple) else [given]


type Several[T] = Annotated[list[T], BeforeValidator(_as_list)]

_SOURCES = ("path", "rows", "constants", "climatology")
_ROW_LABELS = ("time", "date", "year", "month", "site", "series", "variable", "event", "value")
_FILE_OPTIONS = ("format", "sheet", "cells", "header", "separator", "decimal", "encoding")


class Repeat(Options):
    """A schedule: the rows of a table, again and again.

    Rows with a ``month`` (and perhaps a ``day``) recur in each year ``from`` ... ``to``. Rows with
    a ``time`` recur ``every`` so often (a number, or text like ``"14 day"``) up to the time ``to``.

    Attributes
    ----------
    skip
        Written ``except``: the years, or the times, to leave out.
    otherwise
        For drivers: the value in the years that are left out.
    """

    first: int | None = Field(None, alias="from")
    to: int | float | date
    every: float | str | None = None
    skip: Several[int | float | date] = Field([], alias="except")
    otherwise: float | None = None


class Table(Options):
    """Where a table is and how to read it, so that no file has to be rewritten.

    The options apply in the order below.

    Attributes
    ----------
    path
        A CSV file (perhaps compressed) or a workbook; or several with one layout, as a list or
        with ``*``.
    rows, climatology
        In place of a file: a list of rows; or twelve monthly values per driver.
    format, gap_filled, max_quality_flag, min_good_fraction
        ``"fluxnet"`` reads a FLUXNET file; see ``read_fluxnet``.
    sheet, cells
        A sheet's name or number, and a range such as ``"B5:E13"``. Ranges work on CSV too.
    header
        The number of the row with the column names, or the names themselves. By default it is
        the first full row.
    separator, decimal, encoding
        By default the separator and decimal mark are recognised, and text is UTF-8.
    missing
        Codes for no value, beyond an empty cell and ``NA``.
    pattern, into
        For wide tables: a regular expression for the headers of the value columns. Each named
        group becomes a column. The cells go to the column ``into``, or the one that a group
        called ``column`` names.
    columns
        ``{name: header}``. A list of headers is joined with spaces. ``"column B"`` is a column
        with no header, and ``"file"`` the name of the file.
    constants
        Columns with the same value in every row. Alone, they make a table of one row.
    extract
        Per column, a regular expression whose one group is the part to keep.
    recode
        Per column, ``{old: new}``.
    keep, drop
        Per column, the values of the rows to keep or drop, or a range ``{min, max}``.
    date_format
        A ``strptime`` format for ``time`` and ``end``, or ``"spreadsheet"`` for day numbers.
    valid
        Per column, ``[lowest, highest]``. Values outside count as missing.
    scale, offset
        Per column, a factor, such as -1 for a sign convention; and then a number to add.
    select
        The columns to use. By default, all.
    daily, min_per_day
        ``"mean"``, ``"sum"``, ``"min"`` or ``"max"`` over each day; for all columns, or per
        column. A day with fewer values than ``min_per_day`` is missing.
    repeat
        A ``Repeat``.
    units
        Per variable, driver, event or property, and for ``time``.
    """

    path: Several[Path] = []
    rows: list[dict[str, Any]] = []
    climatology: dict[str, Annotated[list[float], Field(min_length=12, max_length=12)]] = {}
    format: Literal["fluxnet"] | None = None
    gap_filled: bool | None = None
    max_quality_flag: int | None = None
    min_good_fraction: Annotated[float, Field(ge=0, le=1)] | None = None
    sheet: PositiveInt | str | None = None
    cells: str | None = None
    header: PositiveInt | list[str] | None = None
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    missing: Several[str] = []
    pattern: str | None = None
    into: str | None = None
    columns: dict[str, Annotated[Several[str], Field(min_length=1)]] = {}
    constants: dict[str, Any] = {}
    extract: dict[str, str] = {}
    recode: dict[str, dict[str, str]] = {}
    keep: dict[str, Any] = {}
    drop: dict[str, Any] = {}
    date_format: str | None = None
    valid: dict[str, tuple[float, float]] = {}
    scale: dict[str, FiniteFloat] = {}
    offset: dict[str, FiniteFloat] = {}
    select: list[str] = []
    daily: (
        Literal["mean", "sum", "min", "max"]
        | dict[str, Literal["mean", "sum", "min", "max"]]
        | None
    ) = None
    min_per_day: PositiveInt | None = None
    repeat: Repeat | None = None
    units: dict[str, str] = {}

    def model_post_init(self, context: Any) -> None:
        sources = [name for name in _SOURCES[:2] + _SOURCES[3:] if getattr(self, name)]
        if len(sources) > 1 or not (sources or self.constants):
            raise ValueError("Give one of path, rows and climatology, or only constants.")
        needs = dict.fromkeys(_FILE_OPTIONS, "path") | {
            "gap_filled": "format",
            "max_quality_flag": "format",
            "min_good_fraction": "format",
            "into": "pattern",
            "min_per_day": "daily",
        }
        for option, other in needs.items():
            if getattr(self, option) is not None and not getattr(self, other):
                raise ValueError(f"{option} has no effect without {other}.")
        for name, value in [cell for row in (self.constants, *self.rows) for cell in row.items()]:
            if isinstance(value, Mapping) or np.ndim(value) > 1:
                raise ValueError(
                    f"{name} must be one value or a list by layer. To give options beside "
                    "constants, put the constants under the key 'constants'."
                )
        for name, (low, high) in self.valid.items():
            if not low <= high:
                raise ValueError(f"valid.{name} must be [lowest, highest].")
        if self.pattern is not None:
            _compiled(self.pattern)
        for name, pattern in self.extract.items():
            if _compiled(pattern).groups != 1:
                raise ValueError(f"extract.{name} must have one group in brackets.")

    def files(self) -> list[Path]:
        """Return the paths, with ``*`` expanded. A pattern that matches nothing stays as it is."""
        found = []
        for path in self.path:
            wild = "*" in path.name and not path.exists()
            found += (sorted(path.parent.glob(path.name)) if wild else []) or [path]
        return found

    def relative_to(self, folder: Path) -> "Table":
        return self.model_copy(update={"path": [folder / path.expanduser() for path in self.path]})


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}.") from None


def as_table(given: Any) -> Any:
    """Spell out the short forms: a path, a mapping of columns, or a mapping of constants."""
    if isinstance(given, str | os.PathLike):
        return {"path": given}
    if not isinstance(given, Mapping) or any(key in given for key in _SOURCES):
        return given
    if is_columns(given):
        return {"rows": as_frame(given).to_dict("records")}
    return {"constants": dict(given)}


def by_layer(row: Mapping[str, Any]) -> dict[str, Any]:
    """Spread each list over ``name_1``, ``name_2`` and so on."""
    spread: dict[str, Any] = {}
    for name, value in row.items():
        if np.ndim(value):
            spread |= {f"{name}_{layer}": cell for layer, cell in enumerate(value, start=1)}
        else:
            spread[name] = value
    return spread


def is_columns(given: Mapping[str, Any]) -> bool:
    """Tell columns from constants, whose lists are values by layer."""
    return any(np.ndim(v) for name, v in given.items() if str(name).lower() in _ROW_LABELS)


def as_frame(columns: Mapping[str, Any]) -> pd.DataFrame:
    """Make a table of columns. An array of rows by layers gives one column per layer."""
    try:
        flat: dict[str, Any] = {}
        for name, values in columns.items():
            flat |= (
                by_layer({name: np.transpose(values)}) if np.ndim(values) == 2 else {name: values}
            )
        return pd.DataFrame(flat)
    except ValueError as error:
        raise DataError(f"The columns {listed(columns)} do not make a table: {error}.") from None
