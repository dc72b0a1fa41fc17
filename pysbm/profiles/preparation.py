"""Filtering a collection of profiles and bringing it to common depths."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from pysbm.errors import DataError, unknown_name
from pysbm.profiles.carbon import KG_PER_CM
from pysbm.profiles.equal_area import spline
from pysbm.profiles.layers import Layers, boundaries, labels_by_profile, layer_means
from pysbm.profiles.reading import INDEX, converted, read, require
from pysbm.tables.cells import is_text, parse_labels
from pysbm.tables.options import Options
from pysbm.tables.problems import counted
from pysbm.tables.table import Several
from pysbm.tables.units import convert

_KM_PER_DEGREE = 120.0  # So that a cell of 1 km is the 30 arc seconds of global grids.


def _off(given: Any) -> Any:
    if given is True:
        raise ValueError("Give a value, or false to turn the step off.")
    return None if given is False else given


type _Optional[T] = Annotated[T | None, BeforeValidator(_off)]
type _Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Preparation(Options):
    """The steps of ``prepare``, in order. ``False`` or ``None`` turns one off.

    Attributes
    ----------
    exclude
        Per column, the labels of the profiles to drop, such as unvegetated land.
    max_soc
        Drops profiles with a layer of this much carbon or more, in g/kg: organic soils.
    min_layers
        Drops profiles with fewer measurements of carbon.
    depths, lam
        The common depths in cm, and the smoothing of the spline that brings carbon to them.
        Other properties, and without ``lam`` carbon too, become means weighted by thickness.
    negative
        As for ``spline``. ``"clip"``, the benchmark's choice, adds carbon below a rich topsoil.
    min_covered
        The share of an interval that a profile must reach into to have a value there.
    cell_km
        Averages the profiles in each cell of this size, under the name of the first. It needs
        ``longitude`` and ``latitude``, or ``x`` and ``y`` in metres.
    fill_bulk_density
        A density in g/cm³, or the column that has one, for intervals with none.
    max_slope
        Drops profiles whose log cumulative stock rises faster than this with log depth. Above 1,
        carbon increases downward.
    temperature, min_temperature
        A column, and the value in °C below which a profile is dropped: frozen soils.
    predictors
        Drops profiles that lack one of these columns in an interval that has carbon.
    """

    exclude: dict[str, Several[str]] = {}
    max_soc: _Optional[_Positive] = 120.0
    min_layers: _Optional[Annotated[int, Field(ge=1)]] = 2
    depths: list[float] = [0, 30, 60, 90, 120, 150]
    lam: _Optional[Annotated[float, Field(ge=0)]] = 0.1
    negative: Literal["rescale", "clip"] = "rescale"
    min_covered: Annotated[float, Field(ge=0, le=1)] = 0.0
    cell_km: _Optional[_Positive] = 1.0
    fill_bulk_density: _Optional[Annotated[float, Field(gt=0, le=3)] | str] = None
    max_slope: _Optional[_Positive] = 1.0
    temperature: _Optional[str] = None
    min_temperature: float = 0.0
    predictors: list[str] = []

    def model_post_init(self, context: Any) -> None:
        if self.min_temperature != 0 and self.temperature is None:
            raise ValueError("min_temperature has no effect without temperature.")
        if self.negative != "rescale" and self.lam is None:
            raise ValueError("negative has no effect without the spline.")


@dataclass(frozen=True)
class Prepared:
    """A collection at common depths, and what became of the other profiles.

    Attributes
    ----------
    table
        A row per profile and interval that has ``soc``, with every other column. ``covered`` is
        the share of the interval that was sampled, ``averaged`` the number of profiles in the
        row, and ``bulk_density_filled`` marks densities that were not measured.
    steps
        ``step, removed, left, note``: the profiles that each step took and left.
    removed
        ``profile, step`` for each profile that is gone.
    """

    table: pd.DataFrame
    steps: pd.DataFrame
    removed: pd.DataFrame


def prepare(table: Any, steps: Preparation | Mapping[str, Any] | None = None) -> Prepared:
    """Filter profiles and bring them to common depths, with the steps of the MES-C benchmark.

    Parameters
    ----------
    table
        With ``soc``, in any form that ``read`` takes.
    steps
        The settings of a ``Preparation``.
    """
    steps = Preparation.parse(steps or {}, "prepare")
    table = read(table)
    require(table, ["soc", *filter(None, [steps.temperature])])
    if unknown := [name for name in [*steps.exclude, *steps.predictors] if name not in table]:
        raise DataError(*(unknown_name("column", name, table) for name in unknown))
    log = _Log(table)
    for name, labels in steps.exclude.items():
        present = parse_labels(table[name])
        if unknown := [label for label in labels if not (present == label).any()]:
            raise DataError(*(unknown_name(name, label, present.unique()) for label in unknown))
        log.drop(f"{name} is {' or '.join(labels)}", parse_labels(log.table[name]).isin(labels))
    if steps.max_soc:
        log.drop(f"soc of {steps.max_soc:g} g/kg or more", log.table["soc"] >= steps.max_soc)
    if steps.min_layers:
        measured = log.table.groupby("profile")["soc"].transform("count")
        log.drop(f"fewer than {steps.min_layers} layers with soc", measured < steps.min_layers)
    common, note = _at_common_depths(log.table, steps)
    log.record("no soc at the common depths", common, note)
    if steps.cell_km:
        log.record(f"averaged within {steps.cell_km:g} km", _by_cell(log.table, steps.cell_km))
    if steps.fill_bulk_density is not None:
        filled = _with_density(log.table, steps.fill_bulk_density, table.attrs["units"])
        log.record("bulk density filled", *filled)
    if steps.max_slope:
        # A uniform profile has a slope of 1, give or take rounding.
        log.drop("carbon rises with depth", _stock_slopes(log.table) > steps.max_slope + 1e-9)
    if steps.temperature:
        unit = table.attrs["units"].get(steps.temperature)
        cold = convert(log.table[steps.temperature], unit, "degC") < steps.min_temperature
        log.drop(f"{steps.temperature} below {steps.min_temperature:g}", cold)
    if steps.predictors:
        missing = log.table[steps.predictors].isna()
        counts = missing.groupby(log.table["profile"]).any().sum()
        note = "; ".join(f"{name}: {count:,}" for name, count in counts.items() if count)
        log.drop("a predictor is missing", missing.any(axis=1), note)
    result = log.table.reset_index(drop=True)
    result.attrs = table.attrs
    return Prepared(result, pd.DataFrame(log.steps), pd.concat(log.removed, ignore_index=True))


class _Log:
    """The table so far, and what each step has removed."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.steps: list[dict[str, Any]] = []
        self.removed: list[pd.DataFrame] = []
        self.record("read", table)

    def drop(self, step: str, marked: pd.Series, note: str = "") -> None:
        """Drop every profile that has a marked row."""
        profile = self.table["profile"]
        self.record(step, self.table[~profile.isin(profile[marked])], note)

    def record(self, step: str, table: pd.DataFrame, note: str = "") -> None:
        if table.empty:
            raise DataError(f"No profile is left after the step {step!r}. {note}".strip())
        before, left = self.table["profile"].drop_duplicates(), table["profile"].unique()
        gone = before[~before.isin(left)]
        self.steps.append({"step": step, "removed": len(gone), "left": len(left), "note": note})
        self.removed.append(pd.DataFrame({"profile": gone, "step": step}))
        self.table = table


def _at_common_depths(table: pd.DataFrame, steps: Preparation) -> tuple[pd.DataFrame, str]:
    depths = boundaries(steps.depths)
    common, note = layer_means(table, depths), ""
    if steps.lam is None:
        common["covered"] = (Layers.of(table, "soc").integrals(depths)[1] / np.diff(depths)).ravel()
    else:
        smooth = spline(table, depths, steps.lam, column="soc", negative=steps.negative)
        common[["soc", "covered"]] = smooth[["soc", "covered"]]
        if clipped := smooth.loc[smooth["clipped"], "profile"].nunique():
            note = f"The spline is cut at zero in {counted(clipped, 'profile')}."
    common = common[common["soc"].notna() & (common["covered"] >= steps.min_covered - 1e-9)]
    return common.join(labels_by_profile(table), on="profile"), note


def _by_cell(table: pd.DataFrame, km: float) -> pd.DataFrame:
    if {"longitude", "latitude"} <= set(table):
        position = table[["longitude", "latitude"]] * _KM_PER_DEGREE
    elif {"x", "y"} <= set(table):
        position = table[["x", "y"]] / 1000
    else:
        raise DataError(
            "Averaging within cells needs the columns longitude and latitude, or x and y. "
            "Add them, or give cell_km = false."
        )
    cell = np.floor(position.groupby(table["profile"]).transform("first").round(9) / km)
    first = table["profile"].groupby([cell[name] for name in cell]).transform("first")
    names = first.where(cell.notna().all(axis=1), table["profile"]).astype(table["profile"].dtype)
    groups = table.assign(profile=names, averaged=1).groupby(list(INDEX), sort=False)
    rules = {n: "first" if is_text(table[n]) else "mean" for n in table if n not in INDEX}
    merged = groups.agg(rules | {"averaged": "sum"}).reset_index()
    return merged.iloc[np.lexsort((merged["top_cm"], pd.factorize(merged["profile"])[0]))]


def _with_density(
    table: pd.DataFrame, source: float | str, units: Mapping[str, str]
) -> tuple[pd.DataFrame, str]:
    filling: Any = source
    if isinstance(source, str):
        require(table, [source])
        filling = table[source].rename("bulk_density")
        filling = converted(filling, units[source]) if source in units else filling
    measured = table.get("bulk_density", pd.Series(np.nan, index=table.index))
    density = measured.fillna(filling)
    filled = measured.isna() & density.notna()
    table = table.assign(bulk_density=density, bulk_density_filled=filled)
    read(table[[*INDEX, "bulk_density"]])
    return table, f"{counted(int(filled.sum()), 'interval')} took it from {source}."


def _stock_slopes(table: pd.DataFrame) -> pd.Series:
    """Regress log cumulative stock on log depth, for each row's profile.

    A constant density does not change the slope, so it stands in where a profile has none.
    """
    profile = table["profile"]
    density = table.get("bulk_density", pd.Series(np.nan, index=table.index))
    density = density.fillna(density.groupby(profile).transform("mean")).fillna(1.0)
    thickness = table["bottom_cm"] - table["top_cm"]
    stock = table["soc"] / 1000 * density * KG_PER_CM * thickness
    sums = pd.DataFrame({"depth": thickness, "stock": stock}).groupby(profile).cumsum()
    logs = np.log(sums[sums["stock"] > 0]).reindex(table.index)
    x, y = (logs[n] - logs[n].groupby(profile).transform("mean") for n in ("depth", "stock"))
    return (x * y).groupby(profile).transform("sum") / (x * x).groupby(profile).transform("sum")
