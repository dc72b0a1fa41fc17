"""From whatever a user passes as a table to tidy sheets in agreed units."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from pysbm.errors import DataError, Problems
from pysbm.tables import tidy
from pysbm.tables.checks import by_known_names
from pysbm.tables.reading import read_frame, read_table
from pysbm.tables.records import setting_for
from pysbm.tables.sheet import Sheet
from pysbm.tables.spelling import time_unit_name
from pysbm.tables.table import Table, as_frame, as_table, is_columns
from pysbm.tables.units import convert, per_time

_ADDED_UP = ("rain", "evaporation", "plant_carbon", "manure")


def load_sheets(given: Any, role: str, problems: Problems) -> list[Sheet]:
    """Read and check one table or a list of them."""
    sheets = []
    for source in [] if given is None else given if isinstance(given, list | tuple) else [given]:
        with problems.noted():
            sheets += _read(source, role)
    return sheets


def _read(source: Any, role: str) -> list[Sheet]:
    if isinstance(source, Sheet):
        return [source]
    if isinstance(source, pd.DataFrame):
        return read_frame(source, role)
    if isinstance(source, Mapping) and is_columns(source):
        return read_frame(as_frame(source), role)
    if isinstance(source, Mapping) and not source:
        return []
    if isinstance(source, Table | Mapping | str | os.PathLike):
        return read_table(Table.parse(as_table(source), role), role)
    raise DataError(
        f"{role} must be a DataFrame, a path, a Table or a mapping of constants, "
        f"not {type(source).__name__}."
    )


def names_in(sheet: Sheet, role: str) -> list[str]:
    """Return the variables, events, drivers or properties that a tidy sheet gives."""
    if role == "observations":
        return sheet.frame["variable"].unique().tolist()
    if role.endswith("events"):
        return sheet.frame["event"].unique().tolist()
    return [name for name in sheet.frame if name not in tidy.DRIVER_INDEX]


def in_agreed_units(sheet: Sheet, role: str, units: dict[str, str]) -> Sheet:
    """Convert a sheet to ``units``, and add to those any that it is the first to declare."""
    frame = sheet.frame
    sheet = replace(
        sheet, units=by_known_names("units", sheet.units, [*names_in(sheet, role), "time"])
    )
    if "time" in sheet.units:
        own = time_unit_name(sheet.units["time"])
        if own != units.setdefault("time", own):
            numeric = [n for n in ("time", "end") if n in frame and frame[n].dtype.kind == "f"]
            frame = frame.assign(**{n: convert(frame[n], own, units["time"]) for n in numeric})
    if role == "observations":
        return replace(
            sheet, frame=frame, units={k: u for k, u in sheet.units.items() if k != "time"}
        )
    if role.endswith("events"):
        amounts = frame["amount"].to_numpy(copy=True)
        for (name, unit), rows in frame.groupby(["event", "unit"]).indices.items():
            if unit := unit or sheet.units.get(name):
                amounts[rows] = convert(amounts[rows], unit, units.setdefault(name, unit))
        frame = frame.assign(amount=amounts, unit="")
    elif sheet.units:
        for name in names_in(sheet, role):
            unit = setting_for(name, sheet.units)
            if unit and frame[name].dtype.kind == "f":
                agreed = setting_for(name, units) or units.setdefault(name, unit)
                frame = frame.assign(**{name: convert(frame[name], unit, agreed)})
    for name in sheet.averaged:
        unit = setting_for(name, units)
        if name.lower() in _ADDED_UP and unit and not per_time(unit):
            raise DataError(
                f"daily: {name} in {unit} is the total of each row, so the mean of a day's rows "
                f'is not the day\'s. Give a rule for each column, with {name} = "sum".'
            )
    return replace(sheet, frame=frame, units={})
