"""Pictures of the draws. Parameters are rows on one axes, which is far quicker than one each."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from pysbm import calibration
from pysbm.errors import FitError, unknown_name
from pysbm.plots.style import (
    GREY,
    LONGEST_NAME,
    PALE,
    axes,
    colour,
    finish,
    literal,
    typeset,
    with_unit,
    write,
)

ROW_HEIGHT = 0.56
_RANK_BINS = 12
_MOST_LABELS = 16


def prior_posterior(
    fit: xr.DataTree, names: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw each parameter's posterior (blue) over its prior (grey), both to the same height.

    Parameters
    ----------
    fit
        A fit. Without a ``prior`` group, only the posterior is drawn.
    names
        Scalar parameters; by default all.
    """
    names = _scalars(fit, names)
    ax = _rows(ax, names)
    shapes, colours, priors, units = [], [], [], _units(fit)
    for row, name in enumerate(names):
        if unit := typeset(units.get(name)):
            write(ax, -0.03, row - 0.1, unit, color=GREY, size=8, ha="right")
        posterior = fit["posterior"][name].to_numpy().ravel()
        low, high = np.quantile(posterior, [0.001, 0.999])
        high += (high == low) * (1 + abs(low)) * 1e-6
        layers = [(posterior, (colour(0), 0.55))]
        if "prior" in fit and name in fit["prior"]:
            prior = fit["prior"][name].to_numpy().ravel()
            # A vague prior is cut off, or the posterior would be a hairline.
            reach = 2 * (high - low)
            lowest, highest = np.quantile(prior, [0.002, 0.998])
            low, high = np.clip(lowest, low - reach, low), np.clip(highest, high, high + reach)
            layers.insert(0, (prior, (PALE, 0.6)))
        for draws, paint in layers:
            heights = _density(draws, low, high)
            outline = np.column_stack([np.linspace(0, 1, len(heights)), row - 0.62 * heights])
            shapes.append(np.vstack([[0, row], outline, [1, row]]))
            colours.append(paint)
        priors += [shapes[-2][1:-1]] if len(layers) > 1 else []
        for tick in MaxNLocator(5, steps=[1, 2, 2.5, 5], min_n_ticks=3).tick_values(low, high):
            if -0.02 < (x := (tick - low) / (high - low)) < 1.02:
                write(ax, x, row + 0.16, f"{tick:z.6g}", color=GREY, size=8)
    ax.add_collection(LineCollection(priors, colors=GREY, linewidths=0.8, zorder=3), autolim=False)
    ax.add_collection(PolyCollection(shapes, facecolors=colours, linewidths=0), autolim=False)
    return ax


def ranks(fit: xr.DataTree, names: Sequence[str] | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw, for each chain, a histogram of where its draws rank among those of all chains.

    Chains that explored the same posterior give flat lines that lie together.
    """
    names = _scalars(fit, names)
    ax = _rows(ax, names)
    x = np.repeat(np.linspace(0, 1, _RANK_BINS + 1), 2)[1:-1]
    lines, colours = [], []
    for row, name in enumerate(names):
        draws = fit["posterior"][name].transpose("chain", "draw").to_numpy()
        bins = draws.argsort(axis=None).argsort().reshape(draws.shape) * _RANK_BINS // draws.size
        for chain, own in enumerate(bins):
            share = np.bincount(own, minlength=_RANK_BINS) * _RANK_BINS / len(own)
            y = row + 0.2 - 0.45 * np.minimum(share, 2)
            lines.append(np.column_stack([x, np.repeat(y, 2)]))
            colours.append(colour(chain))
    ax.add_collection(LineCollection(lines, colors=colours, linewidths=0.9), autolim=False)
    return ax


def varying(fit: xr.DataTree, name: str, *, ax: Axes | None = None) -> Axes:
    """Draw the medians and 90 % intervals of a parameter that varies by site, year or group."""
    _require(fit, [name])
    draws = fit["posterior"][name].transpose("chain", "draw", ...)
    dimensions = [str(dimension) for dimension in draws.dims[2:]]
    flat = draws.to_numpy().reshape(draws.sizes["chain"] * draws.sizes["draw"], -1)
    lower, median, upper = np.quantile(flat, [0.05, 0.5, 0.95], axis=0)
    labelled = len(dimensions) == 1 and len(median) <= _MOST_LABELS
    order = np.arange(len(median)) if labelled or dimensions == ["year"] else np.argsort(median)
    x = np.arange(len(order))
    ax, quantity = axes(ax), with_unit(name, _units(fit).get(name))
    many = len(x) > 200
    ax.vlines(x, lower[order], upper[order], color=colour(0), alpha=0.4, rasterized=many)
    ax.plot(x, median[order], "o", ms=1 if many else 4, color=colour(0), rasterized=many)
    if labelled or dimensions == ["year"]:
        step = -(-len(x) // _MOST_LABELS)
        labels = [literal(label, 10) for label in draws[dimensions[0]].to_numpy()]
        ax.set_xticks(x[::step], labels[::step], rotation=35, ha="right", rotation_mode="anchor")
        return finish(ax, y=quantity, title=f"{name} by {dimensions[0]}")
    return finish(ax, f"{' and '.join(dimensions)}, in order of the median", quantity, name)


def _units(fit: xr.DataTree) -> dict[str, str | None]:
    """Return the units that the fit's model declares, by the names in its posterior."""
    if "recipe" not in fit.attrs:
        return {}
    plan = calibration.recipe_of(fit).plan
    return {
        shown: parameter.unit
        for name, parameter in plan.declared.items()
        for shown in (name, plan.parameters.reported_name(name))
    }


def _require(fit: xr.DataTree, names: Sequence[str]) -> None:
    known = [str(name) for name in fit["posterior"].data_vars]
    if unknown := [unknown_name("parameter", name, known) for name in names if name not in known]:
        raise FitError(*unknown)


def _scalars(fit: xr.DataTree, names: Sequence[str] | None) -> list[str]:
    posterior = fit["posterior"]
    if names is None:
        return [str(name) for name, draws in posterior.data_vars.items() if draws.ndim == 2]
    _require(fit, names)
    if vectors := [name for name in names if posterior[name].ndim > 2]:
        raise FitError(f"{vectors[0]!r} has several values. Draw it with pysbm.plots.varying.")
    return list(names)


def _rows(ax: Axes | None, names: Sequence[str]) -> Axes:
    """Prepare named rows, each with its baseline at its number and room from x = 0 to 1."""
    ax = axes(ax, ROW_HEIGHT * max(len(names), 1))
    margin = 0.06 + 0.025 * min(max(map(len, names), default=0), LONGEST_NAME)
    ax.set_axis_off()
    ax.set(xlim=(-margin, 1.07), ylim=(max(len(names), 1) - 0.7, -0.7))
    for row, name in enumerate(names):
        write(ax, -0.03, row - 0.38, name, ha="right")
    return ax


def _density(draws: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    """Return a smoothed histogram that peaks at 1, reflected at its ends as bounds require."""
    counts, edges = np.histogram(draws, bins=120, range=(low, high))
    inside = draws[(draws >= low) & (draws <= high)]
    if not inside.size:
        return np.zeros(len(counts))
    width = max(1.06 * inside.std() * inside.size**-0.2 / (edges[1] - edges[0]), 0.5)
    offsets = np.arange(-60, 61)
    kernel = np.exp(-0.5 * (offsets / width) ** 2)
    smooth = np.convolve(np.pad(counts, 60, mode="symmetric"), kernel, mode="valid")
    return smooth / smooth.max()
