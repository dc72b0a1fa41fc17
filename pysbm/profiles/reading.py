"""Reading tables of profiles into standard columns and units."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pandas as pd
from pydantic import BeforeValidator

from pysbm.errors import DataError, Problems, unknown_name
from pysbm.profiles import faults
from pysbm.tables import cells
from pysbm.tables.options import Options
from pysbm.tables.problems import counted, listed, resembles
from pysbm.tables.reading import read_frame, read_table
from pysbm.tables.sheet import Sheet
from pysbm.tables.table import Table, as_table
from pysbm.tables.units import convert

INDEX = ("profile", "top_cm", "bottom_cm")
#: The unit of each standard column, once read.
UNITS = {
    "top_cm": "cm",
    "bottom_cm": "cm",
    "soc": "g C/kg soil",
    "bulk_density": "g soil/cm3",
    "stones": "m3/m3",
}
_NUMBERS = (*UNITS, "value", "longitude", "latitude", "x", "y")
# Left unused, these would overstate every stock.
_STONES = ("stone", "coarse_fragments", "rock_fragments", "gravel")

type _Source = Annotated[Table, BeforeValidator(as_table)]


class ProfileSpec(Options):
    """The arguments of ``read`` as plain data: the keys of a study file."""

    profiles: _Source
    sites: _Source | None = None
    units: dict[str, str] = {}
    invalid: Literal["refuse", "drop"] = "refuse"

    def load(self, base_dir: str | Path = ".") -> pd.DataFrame:
        """Read the tables, with paths relative to ``base_dir``."""
        tables = [t.relative_to(Path(base_dir)) for t in (self.profiles, self.sites) if t]
        return read(*tables, units=self.units, invalid=self.invalid)


def read(
    table: Any,
    sites: Any = None,
    *,
    units: Mapping[str, str] | None = None,
    invalid: Literal["refuse", "drop"] = "refuse",
) -> pd.DataFrame:
    """Read and check a table with a row per layer.

    Parameters
    ----------
    table : DataFrame, path, ``Table``, or the settings of one
        ``profile, top_cm, bottom_cm``, and as needed ``value``, ``soc``, ``bulk_density``,
        ``stones`` (by volume), coordinates and any other columns.
    sites
        A table with a row per ``profile``, whose columns are added to each of its layers.
    units
        By column. A file must give that of ``soc``, since percent and g/kg look alike.
    invalid
        What to do with a profile that has overlapping layers, or impossible depths or values.

    Returns
    -------
    DataFrame
        With the standard columns in ``UNITS``. ``attrs["notes"]`` says what was left out, and
        ``attrs["units"]`` holds the units given for other columns.
    """
    if invalid not in ("refuse", "drop"):
        raise DataError(unknown_name("choice for invalid", invalid, ["refuse", "drop"]))
    sheet = _sheet(table, INDEX)
    frame, notes, declared = sheet.frame, list(sheet.notes), dict(sheet.units)
    if sites is not None:
        extra = _sheet(sites, INDEX[:1])
        frame, absent = _joined(frame, extra)
        notes += [*extra.notes, *absent]
        declared |= extra.units
    declared |= units or {}
    if unknown := [unknown_name("column", name, frame) for name in declared if name not in frame]:
        raise DataError(*(f"units: {message}" for message in unknown))
    if "soc" in frame and "soc" not in declared and _is_file(table):
        raise DataError(f'{sheet.source}: give the unit of soc, such as units = {{ soc = "%" }}.')
    frame = frame.assign(
        **{n: converted(frame[n], unit) for n, unit in declared.items() if n in UNITS}
    )
    measured = [name for name in ("value", "soc", "bulk_density") if name in frame]
    found = [*faults.impossible(frame), *(faults.overlaps(frame, name) for name in measured)]
    earlier = table.attrs if isinstance(table, pd.DataFrame) else {}
    # Of a table that has been read, the poorest profile alone is no slip of units.
    slips = (
        [] if "notes" in earlier and not units else faults.fractions_for_percent(frame, declared)
    )
    faults.refuse([*found * (invalid == "refuse"), *slips])
    for fault in found:
        if (lost := frame["profile"].isin(fault.layers["profile"])).any():
            notes.append(f"Left out {named(frame['profile'][lost])} for {fault.summary}.")
            frame = frame[~lost]
    if frame.empty:
        faults.refuse(found)
    frame = frame.reset_index(drop=True)
    frame.attrs = {
        "notes": [*earlier.get("notes", []), *notes],
        "units": earlier.get("units", {}) | {n: u for n, u in declared.items() if n not in UNITS},
    }
    return frame


def require(table: pd.DataFrame, names: Iterable[str]) -> None:
    """Refuse a table that lacks numbers under one of these names."""
    for name in names:
        if name not in table:
            raise DataError(unknown_name("column", name, table))
        if cells.is_text(table[name]):
            example = table[name].dropna().head(1)
            raise DataError(f"The column {name!r} must hold numbers, not {listed(example)}.")


def refuse_stones_by_another_name(table: pd.DataFrame) -> None:
    alike = [name for name in table if any(resembles(name, other) for other in _STONES)]
    if alike and "stones" not in table:
        raise DataError(
            f"The column {alike[0]!r} looks like 'stones'. Rename it, or leave it out with select."
        )


def named(profiles: Iterable[Any]) -> str:
    """Word some profiles: "2 profiles ('a', 'b')"."""
    names = [*dict.fromkeys(map(str, profiles))]
    return f"{counted(len(names), 'profile')} ({listed(names)})"


def _is_file(source: Any) -> bool:
    return not isinstance(source, pd.DataFrame) and bool(_as_options(source).path)


def _as_options(source: Any) -> Table:
    if not isinstance(source, Table | Mapping | str | os.PathLike):
        raise DataError(
            f"Profiles must be a DataFrame, a path or a Table, not {type(source).__name__}."
        )
    table = Table.parse(as_table(source), "profiles")
    for option in ("daily", "repeat", "date_format", "format", "climatology"):
        if getattr(table, option):
            raise DataError(f"profiles: {option} does not apply to a table of profiles.")
    return table


def _sheet(source: Any, required: tuple[str, ...]) -> Sheet:
    if isinstance(source, pd.DataFrame):
        sheets = read_frame(source, "profiles")
    else:
        sheets = read_table(_as_options(source), "profiles")
    if not sheets:
        raise DataError("The table of profiles is empty.")
    sheet, problems = sheets[0], Problems(DataError)
    frame = pd.concat([part.frame for part in sheets])
    if absent := [name for name in required if name not in frame]:
        raise DataError(
            f"{sheet.source}: there is no column {' or '.join(map(repr, absent))}; there are "
            f"{listed(frame, 20)}. Say which to use with columns."
        )
    columns = {}
    for name, column in frame.items():
        with problems.noted(sheet.source):
            columns[name] = _parsed(column).array
    problems.raise_all()
    return sheet.with_frame(pd.DataFrame(columns, index=frame.index))


def _parsed(column: pd.Series) -> pd.Series:
    if column.name == "profile":
        labels = cells.parse_labels(column).str.replace("\N{NO-BREAK SPACE}", " ")
        cells.refuse(column, labels == "", "is given where the name of a profile is needed.")
        return labels if cells.is_text(column) else column
    if column.name in _NUMBERS:
        return cells.parse_measurements(column)
    if not cells.is_text(column):
        return cells.parse_measurements(column) if column.dtype.kind in "fiub" else column
    labels = cells.parse_labels(column)
    labels = labels.mask(labels.isin(cells.MISSING))
    is_numbers = pd.Series(labels.dropna().unique(), dtype="str").str.fullmatch(cells.NUMBER).all()
    return cells.parse_measurements(column) if is_numbers else labels


def _joined(frame: pd.DataFrame, sites: Sheet) -> tuple[pd.DataFrame, list[str]]:
    properties = sites.frame.assign(profile=cells.parse_labels(sites.frame["profile"]))
    properties = properties.drop_duplicates().set_index("profile")
    if properties.index.has_duplicates:
        twice = properties.index[properties.index.duplicated()]
        raise DataError(f"{sites.source}: conflicting rows for {named(twice)}. Each has one row.")
    if both := [name for name in properties if name in frame]:
        raise DataError(
            f"{sites.source}: the layers have {listed(both)} as well. Leave one out with select."
        )
    labels = cells.parse_labels(frame["profile"])
    absent = labels[~labels.isin(properties.index)]
    if len(absent) == len(labels):
        raise DataError(
            f"{sites.source}: none of its profiles ({listed(properties.index, 3)}) is among the "
            f"layers' ({listed(labels.unique(), 3)})."
        )
    added = {name: column.array for name, column in properties.reindex(labels).items()}
    return frame.assign(**added), [f"{sites.source}: no row for {named(absent)}."] * any(absent)


def converted(column: pd.Series, unit: str) -> pd.Series:
    """Return a standard column in its standard unit."""
    problems = Problems(DataError)
    with problems.noted(f"units.{column.name}"):
        is_bare_mass = column.name == "bulk_density" and "soil" not in unit
        return convert(column, unit, "g/cm3" if is_bare_mass else UNITS[column.name])
    raise problems.error()
