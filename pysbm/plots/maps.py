"""Pictures of maps and of their cross-validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from pysbm.plots import style

_MOST_POINTS = 2000


def raster(
    values: xr.DataArray,
    title: str = "",
    *,
    sites: pd.DataFrame | None = None,
    limits: tuple[float, float] | None = None,
    colours: str = "YlOrBr",
    ax: Axes | None = None,
) -> Axes:
    """Draw one layer of a map, north up, with a scale and perhaps the ``x, y`` of sites."""
    ax = style.axes(ax)
    west, south, east, north = values.rio.bounds()
    known = values.to_numpy()[values.notnull().to_numpy()]
    low, high = limits or (np.quantile(known, [0.005, 0.995]) if known.size else (0, 1))
    ax.set_axis_off()
    frame = ax.inset_axes((0.02, 0.1, 0.82, 0.8), anchor="NW")
    extent = (west, east, south, north)
    image = frame.imshow(
        values, cmap=colours, vmin=low, vmax=high, extent=extent, interpolation="none"
    )
    if sites is not None:
        frame.scatter(sites["x"], sites["y"], s=3, color=style.INK, linewidths=0)
    length = float(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(0, east - west)[1])
    below = frame.get_xaxis_transform()
    frame.plot([west, west + length], [-0.04] * 2, color=style.INK, transform=below, clip_on=False)
    distance = f"{length / 1000:g} km" if length >= 1000 else f"{length:g} m"
    style.write(
        frame, west + length + (east - west) / 60, -0.04, distance, ha="left", transform=below
    )
    frame.set(xlim=extent[:2], ylim=extent[2:])
    frame.set_axis_off()
    style.entitle(frame, style.with_unit(title, values.attrs.get("units")))
    bar = ax.figure.colorbar(image, cax=ax.inset_axes((0.86, 0.3, 0.025, 0.6)))
    bar.outline.set_visible(False)
    bar.ax.yaxis.set_major_locator(MaxNLocator(5, integer=bool((known % 1 == 0).all())))
    bar.ax.tick_params(color=style.GREY, labelcolor=style.INK, labelsize=style.TEXT_SIZE, length=3)
    return ax


def held_out(predictions: pd.DataFrame, title: str, unit: str, ax: Axes | None = None) -> Axes:
    """Draw measurements against their held-out predictions, by layer."""
    ax = style.axes(ax)
    shown = predictions.iloc[:: -(-len(predictions) // _MOST_POINTS)]
    layers = shown.groupby(["top_cm", "bottom_cm"])
    shades = style.series_colours(map(str, range(layers.ngroups))).values()
    entries = {
        f"{top:g}-{bottom:g} cm": ax.scatter(
            part["predicted"], part["observed"], s=7, color=shade, alpha=0.7, linewidths=0
        )
        for ((top, bottom), part), shade in zip(layers, shades, strict=True)
    }
    middle = shown["predicted"].mean()
    ax.axline((middle, middle), slope=1, color=style.GREY, linewidth=0.8)
    style.legend(ax, entries)
    x, y = (style.with_unit(name, unit) for name in ("Predicted", "Measured"))
    return style.finish(ax, x, y, title)


def by_method(
    scores: pd.DataFrame,
    column: str,
    label: str,
    band: Sequence[float] = (0, 0),
    ax: Axes | None = None,
) -> Axes:
    """Draw one score of each method, with a mark for each scheme of folds."""
    ax = style.axes(ax)
    methods = list(dict.fromkeys(scores["method"]))
    ax.axvspan(*band, facecolor=style.PALE, edgecolor=style.GREY, linewidth=0.5)
    entries: dict[str, Line2D] = {}
    for position, (scheme, part) in enumerate(scores.groupby("scheme", sort=False)):
        rows = part["method"].map(methods.index)
        mark: dict[str, Any] = {"color": style.colour(position), "marker": "os"[position]}
        (entries[f"{scheme.removesuffix('s')} folds"],) = ax.plot(
            part[column], rows, ls="", ms=4, **mark
        )
    ax.set_ylim(len(methods) - 0.5, -1.7)
    ax.legend(
        list(entries.values()),
        list(entries),
        ncols=2,
        loc="upper right",
        frameon=False,
        fontsize=style.TEXT_SIZE,
        borderaxespad=0,
        handletextpad=0,
        columnspacing=0.3,
    )
    style.finish(ax, label)
    ax.set_yticks(range(len(methods)), [style.literal(name, 34) for name in methods])
    ax.grid(axis="y", color=style.PALE, linewidth=0.5)
    box = ax.get_position()
    ax.set_position((box.x0 + 0.3 * box.width, box.y0, 0.7 * box.width, box.height))
    return ax
