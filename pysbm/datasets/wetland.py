"""A FLUXNET-CH4 file as the drivers and observations of a wetland model."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from pysbm.errors import DataError, Problems, unknown_name
from pysbm.tables import Data, Table, read_fluxnet
from pysbm.tables.forcing import Floats
from pysbm.tables.options import Options
from pysbm.tables.reading import read_frame, read_table
from pysbm.tables.seasons import DAYS, day_index, fill_by_season
from pysbm.tables.sheet import Sheet
from pysbm.tables.table import Several, as_table

NPP_SHARE_OF_GPP = 0.5
MAX_YEARS = 200
# The lowest and highest leaf area of sedges, as recalled from the papers on HIMMELI.
_LEAF_AREA_RANGES = {"FI-Lom": (0.1, 1.3)}
_USUAL_LEAF_AREA_RANGE = (0.05, 0.4)
# Rain settles the sign with a rank correlation this large, and this many standard errors from 0.
_CLEAR_CORRELATION, _CLEAR_ERRORS = 0.15, 4
_MEANINGS = {"height": "a height above the surface", "depth": "a depth below the surface"}
_UNITS = {
    "water_table_depth": "m",
    "npp": "umol C m-2 s-1",
    "leaf_area": "m2 m-2",
    "CH4_flux": "nmol CH4 m-2 s-1",
    "CO2_flux": "umol CO2 m-2 s-1",
}
# The constant part of each error, in the units above. That of CO2 would otherwise shrink to zero.
_SIGMAS = {
    "CH4_flux": {"family": "LogNormal", "mu": 0, "sigma": 1},
    "CO2_flux": {"family": "LogNormal", "mu": 0, "sigma": 1, "lower": 0.1},
}

type _Area = Annotated[float, Field(ge=0, le=20)]


def _as_leaf_area(given: Any) -> Any:
    if isinstance(given, pd.Series):
        given = given.rename("leaf_area").rename_axis("time").reset_index()
    if isinstance(given, pd.DataFrame):
        given = {"rows": given.to_dict("records")}
    if isinstance(given, int | float):
        given = {"constants": {"leaf_area": given}}
    return as_table(given)


class FluxnetWetland(Options):
    """The arguments of ``fluxnet_wetland`` as plain data."""

    path: Path
    latitude: Annotated[float, Field(ge=-90, le=90)]
    water_table: Literal["height", "depth"] | None = None
    temperature: Annotated[Several[str], Field(min_length=1)] = ["TS_1"]
    gpp: str = "GPP_DT"
    leaf_area: Annotated[Table | None, BeforeValidator(_as_leaf_area)] = None
    leaf_area_range: tuple[_Area, _Area] | None = None
    co2: bool = False
    site: str | None = None

    def model_post_init(self, context: Any) -> None:
        if self.leaf_area_range and self.leaf_area:
            raise ValueError("Give leaf_area or leaf_area_range, not both.")
        if self.leaf_area_range and self.leaf_area_range[0] > self.leaf_area_range[1]:
            raise ValueError("leaf_area_range must be [lowest, highest].")

    def files(self, base_dir: str | Path = ".") -> list[Path]:
        """Return every file that ``load`` reads."""
        others = self.leaf_area.relative_to(Path(base_dir)).files() if self.leaf_area else []
        return [Path(base_dir) / self.path.expanduser(), *others]

    def load(self, base_dir: str | Path = ".") -> Data:
        """Read the file, with paths relative to ``base_dir``."""
        path, problems = self.files(base_dir)[0], Problems(DataError)
        named = re.search(r"(?<![A-Za-z])[A-Z]{2}-[A-Za-z0-9]{3}(?![A-Za-z0-9])", path.name)
        site = self.site or (named[0] if named else "")
        table = read_fluxnet(path)
        with problems.noted(path.name):
            record = _Record(table)
        problems.raise_all()

        numbered = len(self.temperature) > 1
        probes = {f"temperature{f'_{n}' * numbered}": c for n, c in enumerate(self.temperature, 1)}
        drivers, observed = {}, {}
        with problems.noted(path.name):
            drivers["water_table_depth"] = record.water_table_depth(self.water_table)
        for name, column in probes.items():
            with problems.noted(path.name):
                drivers[name] = record.filled(column, name)
        with problems.noted(path.name):
            drivers["npp"] = NPP_SHARE_OF_GPP * record.filled(self.gpp, "npp").clip(0)
            if self.co2:
                measured = record.measured("NEE").notna()
                observed["CO2_flux"] = (record.best("NEE") + drivers["npp"])[measured]
        with problems.noted(path.name):
            observed["CH4_flux"] = record.measured("FCH4")
        with problems.noted("leaf_area"):
            drivers["leaf_area"] = self._leaf_area(record, site, Path(base_dir))
        problems.raise_all()

        rows = pd.concat(observed, names=["variable", "time"]).dropna().reset_index(name="value")
        rows["end"] = rows["time"] + pd.Timedelta(days=1)
        for variable, count in rows["variable"].value_counts().items():
            record.notes.append(f"{variable} was measured on {record.share(count)}.")
        labels = {"site": site} if site else {}
        [sheet] = read_frame(pd.DataFrame(drivers, record.days).assign(**labels), "drivers")
        units = {name: _UNITS.get(name, "degC") for name in (*drivers, *observed)}
        return Data(
            rows.assign(**labels),
            replace(sheet, source=path.name).with_frame(sheet.frame, *record.notes),
            units=units,
            streams={n: {"errors": {"priors": {"sigma": _SIGMAS[n]}}} for n in observed},
        )

    def _leaf_area(self, record: "_Record", site: str, base_dir: Path) -> Floats:
        if self.leaf_area is not None:
            return _daily_leaf_area(
                read_table(self.leaf_area.relative_to(base_dir), "drivers"), record
            )
        low, high = self.leaf_area_range or _LEAF_AREA_RANGES.get(site, _USUAL_LEAF_AREA_RANGE)
        is_south = self.latitude < 0
        day = (day_index(record.days) + is_south * (DAYS // 2)) % DAYS + 1
        record.notes.append(
            f"leaf_area is not measured: it follows a curve for boreal sedges, from {low:g} to "
            f"{high:g} in late {'January' if is_south else 'July'}."
        )
        return np.maximum(low, high * np.exp(-0.5 * (np.log(day / 209) / 0.2) ** 2))


class _Record:
    """A file's columns for every calendar day, with notes on what is made of them."""

    def __init__(self, table: pd.DataFrame) -> None:
        table = table.drop_duplicates()
        if (twice := table["time"].duplicated()).any():
            raise DataError(f"two rows differ for {table['time'][twice].iloc[0]}. Keep one.")
        if (table["end"] - table["time"]).max() > pd.Timedelta(days=1):
            raise DataError("its rows are longer than a day. Use the daily or half-hourly file.")
        first, last = table["time"].min(), table["time"].max()
        if last.year - first.year >= MAX_YEARS:
            raise DataError(
                f"it spans {first.year} to {last.year}; the limit is {MAX_YEARS} years."
            )
        self.table = table.drop(columns="end").set_index("time").resample("D").mean()
        self.days = self.table.index
        self.notes: list[str] = []

    def share(self, days: int) -> str:
        return f"{days:,} of {len(self.days):,} days ({days / len(self.days):.0%})"

    def measured(self, column: str) -> pd.Series:
        if column not in self.table:
            raise DataError(unknown_name("column", column, self.table.columns))
        if self.table[column].isna().all():
            raise DataError(f"{column} holds no measured value.")
        return self.table[column]

    def best(self, column: str) -> pd.Series:
        """Return a column with the gaps that its provider has filled; all NaN if there is none."""
        both = self.table.reindex(columns=[f"{column}_F", column])
        return both.iloc[:, 0].fillna(both[column])

    def filled(self, column: str, name: str) -> Floats:
        values = self.best(column)
        values = values if values.notna().any() else self.measured(column)
        measured = self.table[column].count() if column in self.table else 0
        counts = {"by season": values.isna().sum(), "by the provider": values.count() - measured}
        filled = " and ".join(f"{self.share(n)} filled {how}" for how, n in counts.items() if n)
        self.notes.append(f"{name} comes from {column}, with {filled or 'no gaps'}.")
        return fill_by_season(self.days, values.to_numpy())

    def water_table_depth(self, stated: str | None) -> Floats:
        """Return the depth below the surface. Rain raises the water, which shows the sign."""
        values = self.filled("WTD", "water_table_depth")
        pairs = pd.DataFrame({"change": self.best("WTD").diff(), "rain": self.best("P")}).dropna()
        correlation = pairs.corr("spearman").iloc[0, 1]
        evidence = (
            "the file has no days on which both it and rain (P) vary"
            if math.isnan(correlation)
            else f"its daily change correlates with rain at {correlation:+.2f} (n = {len(pairs):,})"
        )
        if abs(correlation) >= max(_CLEAR_CORRELATION, _CLEAR_ERRORS / math.sqrt(len(pairs) or 1)):
            meaning = "height" if correlation > 0 else "depth"
            if stated not in (None, meaning):
                raise DataError(
                    f"water_table is {stated!r}, but WTD is {_MEANINGS[meaning]}: {evidence}. "
                    f"Give water_table = {meaning!r}, or leave it out."
                )
            self.notes.append(f"WTD is read as {_MEANINGS[meaning]}: {evidence}.")
        elif stated is None:
            raise DataError(
                f"the sign of WTD cannot be told: {evidence}. Sites differ in it, so give "
                "water_table = 'height' if WTD is positive above the surface, or else 'depth'."
            )
        else:
            meaning = stated
            self.notes.append(
                f"WTD is read as {_MEANINGS[meaning]}, as given. That is unconfirmed: {evidence}."
            )
            warnings.warn(self.notes[-1], stacklevel=4)
        return values if meaning == "depth" else -values


def _daily_leaf_area(sheets: Sequence[Sheet], record: _Record) -> Floats:
    """Return a constant, or measurements on any dates, for each day of the record."""
    frame = pd.concat([sheet.frame for sheet in sheets])
    if "leaf_area" not in frame or frame["leaf_area"].isna().all():
        raise DataError(
            "the table needs numbers under 'leaf_area'. Name them, as in "
            "columns = { leaf_area = 'LAI' }."
        )
    frame = frame.dropna(subset="leaf_area")
    if frame["site"].nunique() > 1:
        raise DataError("the table has several sites. Choose one with keep.")
    if (frame["leaf_area"] < 0).any():
        raise DataError(f"it cannot be negative, but reaches {frame['leaf_area'].min():g}.")
    if len(frame) == 1 and "time" not in frame:
        return np.full(len(record.days), frame["leaf_area"].iloc[0])
    if "time" not in frame or frame["time"].dtype.kind != "M":
        raise DataError("give one number, or a table with dates.")
    given = frame.groupby(frame["time"].dt.normalize())["leaf_area"].mean()
    inside = given.index.isin(record.days).sum()
    if not inside:
        raise DataError(f"no date lies within {record.days[0]:%F} to {record.days[-1]:%F}.")
    record.notes.append(f"leaf_area is given on {record.share(inside)}, and filled by season.")
    series = given.reindex(given.index.union(record.days))
    return fill_by_season(series.index, series.to_numpy())[series.index.isin(record.days)].clip(0)


def fluxnet_wetland(
    path: str | os.PathLike[str],
    latitude: float,
    *,
    water_table: Literal["height", "depth"] | None = None,
    temperature: str | Sequence[str] = "TS_1",
    gpp: str = "GPP_DT",
    leaf_area: Any = None,
    leaf_area_range: tuple[float, float] | None = None,
    co2: bool = False,
    site: str | None = None,
) -> Data:
    """Read an unedited FLUXNET-CH4 file, daily or half-hourly, for ``pysbm.models.himmeli``.

    Gaps in the drivers are filled with the usual value for the season, plus the departure from it
    on either side. The flux is only ever what was measured.

    Parameters
    ----------
    latitude
        In degrees north. South of the equator, leaves come half a year later.
    water_table
        Whether ``WTD`` is a ``"height"`` above the surface or a ``"depth"`` below it. By default
        its response to rain decides. A value that the rain contradicts is refused.
    temperature
        The column of soil temperature, or several from the top down. Give their depths to the
        model, as in ``himmeli.variant(probe_depths=[0.05, 0.2])``.
    gpp
        The column of gross primary production, half of which is taken as ``npp``.
    leaf_area
        Of plants that conduct gas: a number, a Series with dates, or a table with ``time`` and
        ``leaf_area``. By default, a seasonal curve.
    leaf_area_range
        The lowest and highest value of that curve: (0.1, 1.3) at FI-Lom, and else (0.05, 0.4).
    co2
        Adds the stream ``CO2_flux``: net exchange plus ``npp``, on days when it was measured.
    site
        By default, the site's code in the file name.

    Returns
    -------
    Data
        Daily means of ``CH4_flux``, and the drivers ``water_table_depth``, ``temperature``,
        ``npp`` and ``leaf_area``. Its ``notes`` give the sign and the share of each that is filled.
    """
    return FluxnetWetland.parse(locals(), "fluxnet_wetland").load()
