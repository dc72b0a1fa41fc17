"""Daily and half-hourly files of FLUXNET2015, FLUXNET-CH4 and AmeriFlux."""

import os
import re

import pandas as pd

from pysbm.errors import DataError, Problems
from pysbm.tables import cells
from pysbm.tables.decimals import with_decimal_points
from pysbm.tables.files import read_grid
from pysbm.tables.layout import find_table
from pysbm.tables.problems import listed
from pysbm.tables.table import Table

_MISSING = -9999.0
_STAMPS = ("TIMESTAMP", "TIMESTAMP_START", "TIMESTAMP_END")
_STAMP_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M"}
# Gap-filled versions of a variable, from the least preferred to the most.
_FILLINGS = ("_PI_F", "_F_MDS", "_F", "_CUT_REF", "_VUT_REF", "_F_ANNOPTLM")
_FILLED = re.compile(rf"(.+?)({'|'.join(_FILLINGS)})((?:_\d+)*)")
_CARBON_FLUXES = ("NEE", "GPP", "RECO", "FC")
_UNITS = {
    "FCH4": "nmol CH4 m-2 s-1",
    **dict.fromkeys(_CARBON_FLUXES, "umol CO2 m-2 s-1"),
    **dict.fromkeys(("TA", "TS"), "degC"),
    **dict.fromkeys(("H", "LE", "G", "SW", "LW", "NETRAD"), "W m-2"),
    **dict.fromkeys(("RH", "SWC"), "%"),
    **dict.fromkeys(("WS", "USTAR"), "m s-1"),
    "P": "mm",
    "PA": "kPa",
    "VPD": "hPa",
    "WTD": "m",
}


def read_fluxnet(
    path: str | os.PathLike[str],
    *,
    gap_filled: bool = False,
    max_quality_flag: int | None = None,
    min_good_fraction: float | None = None,
) -> pd.DataFrame:
    """Read a FLUXNET file.

    Parameters
    ----------
    gap_filled
        What a plain name such as ``FCH4``, ``TA`` or ``TS_1`` holds: only what was measured, or
        the provider's gap-filled series.
    max_quality_flag
        Leave out gap-filled values whose ``_QC`` flag is higher.
    min_good_fraction
        For daily FLUXNET2015 files, whose ``_QC`` is the share of good half-hours: leave out days
        with less. The default is 1 for measured values and 0 for gap-filled ones.

    Returns
    -------
    DataFrame
        ``time`` and ``end`` of each interval, the plain names, and all the file's own columns,
        with NaN for -9999. ``attrs["units"]`` has the units that the format prescribes.
    """
    table = Table(
        path=[path],
        format="fluxnet",
        max_quality_flag=max_quality_flag,
        min_good_fraction=min_good_fraction,
    )
    problems = Problems(DataError)
    with problems.noted(table.path[0].name):
        grid = read_grid(table.path[0], table, "", is_stamp)
        frame = interpret(grid, table, gap_filled_by_default=gap_filled).reset_index(drop=True)
        frame.attrs["units"] = units_of(frame)
        return frame
    raise problems.error()


def interpret(grid: pd.DataFrame, table: Table, *, gap_filled_by_default: bool) -> pd.DataFrame:
    """Turn the cells of a FLUXNET file into the table that ``read_fluxnet`` describes."""
    text = find_table(grid, table, is_stamp).rename(columns=_header)
    names = [name for name in text if name not in _STAMPS and cells.has_numbers(text[name], ",")]
    text = with_decimal_points(text, names, table.decimal)
    problems = Problems(DataError)
    columns: dict[str, pd.Series] = {}
    with problems.noted():
        columns |= _interval(text)
    for name in names:
        with problems.noted():
            values = cells.parse_numbers(text[name].mask(text[name].isin(table.missing)))
            columns[name] = values.mask(values == _MISSING)
    problems.raise_all()
    gap_filled = gap_filled_by_default if table.gap_filled is None else table.gap_filled
    daily = _is_daily(columns["time"], columns["end"])
    matches = [match for name in names if (match := _FILLED.fullmatch(name))]
    matches.sort(key=lambda match: _FILLINGS.index(match[2]))
    idle = {o for o in ("max_quality_flag", "min_good_fraction") if getattr(table, o) is not None}
    for plain, match in {match[1] + match[3]: match for match in matches}.items():
        filled, flag = columns[match[0]], columns.get(f"{match[0]}_QC")
        if flag is not None:
            is_share = daily and match[2] != "_F_ANNOPTLM"
            if is_share or gap_filled:
                idle.discard("min_good_fraction" if is_share else "max_quality_flag")
            filled = filled.where(_is_good(flag, table, gap_filled, is_share))
        if gap_filled:
            columns[plain] = filled.fillna(columns[plain]) if plain in columns else filled
        elif plain not in columns and flag is not None:
            columns[plain] = filled
    if idle:
        raise DataError(
            f"{min(idle)} has no effect here. max_quality_flag is for gap-filled values with "
            "flags; min_good_fraction is for daily FLUXNET2015 files."
        )
    return pd.DataFrame(columns)


def units_of(frame: pd.DataFrame) -> dict[str, str]:
    units = dict(_UNITS)
    # FLUXNET2015 gives a day's carbon as a total; FLUXNET-CH4 keeps the half-hourly unit.
    times = frame["time"].drop_duplicates().sort_values()
    daily = _is_daily(frame["time"], frame.get("end", times.shift(-1)))
    if daily and frame.columns.str.contains("_[VC]UT_").any():
        units |= dict.fromkeys(_CARBON_FLUXES, "g C m-2 d-1")
    return {
        name: units[stem]
        for name in frame
        if (stem := name.partition("_")[0]) in units and not name.endswith(("_QC", "_N"))
    }


def is_stamp(cell: str) -> bool:
    return _header(cell) in _STAMPS


def _header(cell: str) -> str:
    return "_".join(cell.upper().split())


def _is_daily(start: pd.Series, end: pd.Series) -> bool:
    return bool((end - start).min() >= pd.Timedelta(days=1))


def _interval(text: pd.DataFrame) -> dict[str, pd.Series]:
    if "TIMESTAMP_START" in text and "TIMESTAMP_END" in text:
        return {"time": _stamps(text["TIMESTAMP_START"]), "end": _stamps(text["TIMESTAMP_END"])}
    if "TIMESTAMP" not in text:
        raise DataError(
            "a FLUXNET file has TIMESTAMP, or TIMESTAMP_START and TIMESTAMP_END; "
            f"this one has {listed(text)}."
        )
    days = _stamps(text["TIMESTAMP"])
    cells.refuse(text["TIMESTAMP"], days != days.dt.normalize(), "is not a whole day.")
    return {"time": days, "end": days + pd.Timedelta(days=1)}


def _stamps(column: pd.Series) -> pd.Series:
    """Read YYYYMMDD[HHMM], or the dates that a spreadsheet has made of them."""
    digits = column.str.replace(r"[.,]0*$", "", regex=True)
    form = _STAMP_FORMATS.get(len(digits.iloc[0])) if digits.iloc[0].isdigit() else None
    dates = cells.parse_times(digits if form else column, form)
    cause = "is not a daily or half-hourly stamp, YYYYMMDD or YYYYMMDDHHMM."
    cells.refuse(column, dates.isna() | (dates.dtype.kind != "M"), cause)
    if form:
        cells.refuse(column, digits.str.len() != len(digits.iloc[0]), cause)
    return dates


def _is_good(flag: pd.Series, table: Table, gap_filled: bool, is_share: bool) -> pd.Series:
    if is_share:
        least = (
            float(not gap_filled) if table.min_good_fraction is None else table.min_good_fraction
        )
        return flag.fillna(0.0) >= least
    if not gap_filled:
        return flag == 0
    return flag.fillna(9.0) <= (9 if table.max_quality_flag is None else table.max_quality_flag)
