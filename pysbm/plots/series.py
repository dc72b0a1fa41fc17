"""Observations and predictions through time."""

from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from pysbm import calibration
from pysbm.calibration.recipe import required_recipe
from pysbm.errors import FitError, unknown_name
from pysbm.plots.style import (
    GREY,
    INK,
    axes,
    colour,
    finish,
    legend,
    logarithmic,
    series_colours,
    typeset,
    with_unit,
)
from pysbm.tables.spelling import SECONDS, time_unit_name

# Beyond this many points, a bitmap is smaller and quicker than shapes.
_CROWDED = 400
_MOST_PALE_BANDS = 8
_SHADES = {"residual": 0.1, "sites": 0.15, "parameters": 0.28}


def fitted(
    fit: xr.DataTree | pd.DataFrame,
    variable: str | None = None,
    *,
    site: str | None = None,
    series: str | None = None,
    time_unit: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one variable's observations at one site with the fitted curve, a colour per series.

    The dark band is the 90 % interval of the curve, and the pale one that of a new measurement.
    With over eight curves, the pale bands are left out.

    Parameters
    ----------
    fit
        A fit, prior predictive draws, or rows of the table from ``pysbm.fitted``.
    variable, site, series
        What to draw. The first two are needed only where there is a choice.
    time_unit
        The unit of numeric times, for the axis. A fit knows its own.
    """
    if isinstance(fit, xr.DataTree):
        recipe = required_recipe(fit)
        fit, time_unit = (
            calibration.fitted(fit),
            time_unit or recipe.data.time_unit or recipe.simulator.time_unit,
        )
    rows = chosen_rows(fit, series, variable=variable, site=site)
    middle = rows["time"] + (rows["end"].fillna(rows["time"]) - rows["time"]) / 2
    ax = axes(ax)
    x, _, label = _time_axis(ax, middle, time_unit)
    rows = rows.assign(x=x)
    entries: dict[str, Artist] = {}
    paints = series_colours(rows["series"])
    rows["series"] = pd.Categorical(rows["series"], list(paints))
    lines = rows.groupby(["series", "top_cm", "bottom_cm"], dropna=False)
    for position, ((name, top, bottom), own) in enumerate(lines):
        paint = paints[name] if lines.ngroups == len(paints) else colour(position)
        bands = ["median", "lower", "upper", "expected_lower", "expected_upper"]
        curve = _broken_at_gaps(own.groupby("x")[bands].mean())
        if lines.ngroups <= _MOST_PALE_BANDS:
            _band(ax, curve.index, curve["lower"], curve["upper"], paint, 0.13)
        _band(ax, curve.index, curve["expected_lower"], curve["expected_upper"], paint, 0.28)
        entries[f"{name} {_span(top, bottom)}".strip()] = _line(
            ax, curve.index, curve["median"], paint
        )
        _points(ax, own["x"], own, paint if lines.ngroups > 1 else INK)
    _limit_to_what_matters(ax, rows)
    differing = {"series": len(paints) > 1, "depth": lines.ngroups > len(paints)}
    legend(ax, entries, " and ".join(filter(differing.get, differing)))
    return finish(ax, label, quantity_of(rows), place_of(rows))


def _span(top: float, bottom: float) -> str:
    return "" if np.isnan(top) else f"{top:g}-{bottom:g} cm"


def _limit_to_what_matters(ax: Axes, rows: pd.DataFrame) -> None:
    """Let the observations set the scale if most of the bands fit in, so that models share one.

    The band of heavy-tailed errors may run off the plot, or it would flatten the data.
    """
    least, most = rows["value"].min(), rows["value"].max()
    room = 0.35 * (most - least)
    values = rows[["value", "expected_lower", "expected_upper"]]
    low, high = values.min(axis=None), values.max(axis=None)
    bottom, top = ax.get_ylim()
    floor = max(least - room, -room / 6) if least >= 0 else least - room
    within = (rows["lower"] > floor) & (rows["upper"] < most + room)
    if floor < low and high < most + room and within.mean() >= 0.75:
        ax.set_ylim(floor, most + room)
    elif top - bottom > 4 * (high - low) > 0:
        ax.set_ylim(max(bottom, low - (high - low) / 2), min(top, high + (high - low) / 2))


def observed_predicted(
    fit: xr.DataTree | pd.DataFrame,
    variable: str | None = None,
    *,
    log: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw every observation of one variable against its fitted value, over all sites.

    Points outside their 90 % predictive interval are orange. ``log`` suits log-normal errors:
    it makes the axes logarithmic, if the values are positive and span more than a factor of ten.
    """
    table = calibration.fitted(fit) if isinstance(fit, xr.DataTree) else fit
    rows = chosen_rows(table, None, variable=variable)
    inside = rows["value"].between(rows["lower"], rows["upper"])
    ax = axes(ax)
    for part, paint in ((rows[inside], colour(0)), (rows[~inside], colour(1))):
        _points(ax, part["median"], part.assign(sd=np.nan), paint, len(rows))
    both = rows[["value", "median"]].to_numpy()
    ax.plot(*2 * [[both.min(), both.max()]], color=GREY, lw=0.8)
    if log and 0 < 10 * both.min() < both.max():
        logarithmic(ax, np.log10(both.max() / both.min()))
    return finish(ax, "fitted", "observed", quantity_of(rows))


def prediction(
    predicted: xr.Dataset | pd.DataFrame,
    variable: str | None = None,
    *,
    site: str | None = None,
    series: str | None = None,
    time_unit: str | None = None,
    observed: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one predicted variable at one site: the median and 90 % bands.

    Each series has a colour, as has each depth, scenario or model where the table has several.
    From dark to pale, the bands hold the uncertainty of the parameters, then also the variation
    between unseen sites and years, then also the error of a measurement.

    Parameters
    ----------
    predicted
        From ``pysbm.predict`` or ``pysbm.scenario_effect``, or its summary as a table.
    observed
        Observations, of which those that match are drawn as points.
    """
    table = calibration.summarise(predicted) if isinstance(predicted, xr.Dataset) else predicted
    table = table.reset_index(drop=True)
    apart = [name for name in ("model", "scenario") if name in table]
    rows = chosen_rows(table.drop(columns=apart), series, variable=variable, site=site)
    rows = table.loc[rows.index]
    kinds = [n for n in (*apart, "series", "depth") if n in rows and rows[n].nunique() > 1]
    labels = reduce(lambda a, b: a + ", " + b, (rows[name] for name in kinds or ["series"]))
    ax = axes(ax)
    x, per_unit, label = _time_axis(ax, rows["time"], time_unit)
    entries: dict[str, Artist] = {}
    lines = rows.assign(x=x).groupby(labels)
    for name, paint in series_colours(labels).items():
        own = lines.get_group(name)
        levels = distinct_uncertainties(own)
        for level in reversed(levels):
            chosen = own[own["uncertainty"] == level].set_index("x")
            band = _broken_at_gaps(chosen[["median", "lower", "upper"]])
            _band(ax, band.index, band["lower"], band["upper"], paint, _SHADES[level])
        entries[name] = _line(ax, band.index, band["median"], paint)
        if observed is not None:
            seen = observed.merge(own[["site", "series", "variable"]].head(1))
            if "depth" in own and own["depth"].notna().all():
                spans = map(_span, seen["top_cm"], seen["bottom_cm"])
                seen = seen.loc[[span == own["depth"].iloc[0] for span in spans]]
            when = seen["end"].fillna(seen["time"])
            paint = paint if lines.ngroups > 1 else INK
            _points(ax, when / per_unit if per_unit else when, seen.assign(sd=np.nan), paint)
    legend(ax, entries, " and ".join(kinds))
    return finish(ax, label, quantity_of(rows), place_of(rows))


def distinct_uncertainties(rows: pd.DataFrame) -> list[str]:
    """Return the kinds of uncertainty in a summary, narrowest first, less any that add nothing."""
    kinds, last = [], np.empty(0)
    for kind in reversed(_SHADES):
        limits = rows.loc[rows["uncertainty"] == kind, ["lower", "upper"]].to_numpy()
        if limits.size and not np.array_equal(limits, last):
            kinds.append(kind)
            last = limits
    return kinds


def chosen_rows(rows: pd.DataFrame, series: str | None, /, **single: str | None) -> pd.DataFrame:
    """Select rows. Each column named in ``single`` must be left with one value."""
    if "model" in rows and rows["model"].nunique() > 1:
        raise FitError("These rows are of several models. Draw those of one.")
    for column, wanted in {**single, "series": single.get("series", series)}.items():
        known = rows[column].unique().tolist()
        if wanted is not None:
            if str(wanted) not in known:
                raise FitError(unknown_name(column, wanted, known))
            rows = rows[rows[column] == str(wanted)]
        elif column in single and len(known) > 1:
            raise FitError(f"Choose one {column} to draw, such as {column}={known[0]!r}.")
    return rows


def _time_axis(ax: Axes, times: pd.Series, unit: str | None) -> tuple[pd.Series, float, str]:
    """Return times in a readable unit, how many given units make one (0 for dates), and a label."""
    if times.dtype.kind == "M":
        locator = AutoDateLocator(minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        return times, 0, ""
    if unit is None:
        return times, 1, "time"
    given = shown = time_unit_name(unit)
    span = (times.max() - times.min()) * SECONDS[given]
    for longer in ("day", "year"):
        if SECONDS[given] < SECONDS[longer] <= span / 5:
            shown = longer
    per_unit = SECONDS[shown] / SECONDS[given]
    return times / per_unit, per_unit, f"time ({shown}s)"


def _broken_at_gaps(curve: pd.DataFrame) -> pd.DataFrame:
    """Keep a dense record's curve from bridging a season in which nothing was fitted."""
    if len(curve) < 60:
        return curve
    steps = curve.index[1:] - curve.index[:-1]
    wide = steps > max(20 * steps.to_series().median(), (curve.index[-1] - curve.index[0]) / 40)
    return curve.reindex(curve.index.union(curve.index[:-1][wide] + steps[wide] / 2))


def _band(ax: Axes, x: Any, lower: Any, upper: Any, paint: str, alpha: float) -> None:
    if len(x) == 1:
        ax.vlines(x, lower, upper, color=paint, alpha=alpha, lw=10)
    else:
        ax.fill_between(x, lower, upper, fc=paint, alpha=alpha, lw=0, rasterized=len(x) > _CROWDED)


def _line(ax: Axes, x: Any, y: Any, paint: str) -> Artist:
    crowded = len(x) > _CROWDED
    style = "-" if len(x) > 1 else "_"
    # A curve lies under a few points, but would be lost under many.
    width, height = (0.8, 2.5) if crowded else (1.6, 2)
    return ax.plot(x, y, style, color=paint, lw=width, zorder=height, rasterized=crowded)[0]


def _points(ax: Axes, x: Any, rows: pd.DataFrame, paint: str, among: int = 0) -> None:
    count, value, sd = among or len(rows), rows["value"], rows["sd"]
    if count <= 60 and sd.notna().any():
        ax.vlines(x, value - sd, value + sd, color=paint, lw=0.7, alpha=0.6)
    size, alpha = (4, 1.0) if count <= 60 else (2.8, 0.7) if count <= 1500 else (1.8, 0.3)
    ax.plot(x, value, "o", ms=size, mew=0, color=paint, alpha=alpha, rasterized=count > _CROWDED)


def quantity_of(rows: pd.DataFrame) -> str:
    units = [*filter(None, map(typeset, rows["unit"].unique()))] if "unit" in rows else []
    if len(units) > 1:
        raise FitError(f"These rows are in several units, {units}. Draw those of one unit.")
    return with_unit(rows["variable"].iloc[0], "".join(units))


def place_of(rows: pd.DataFrame) -> str:
    labels = [rows[column].iloc[0] for column in ("site", "series") if rows[column].nunique() == 1]
    return ", ".join(filter(None, labels))
