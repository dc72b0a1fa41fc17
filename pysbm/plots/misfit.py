"""Pictures of how a model misses its observations."""

import calendar
import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pysbm.comparison.misfit import PARTS, Mismatch
from pysbm.comparison.patterns import SEASON, bins_of
from pysbm.errors import FitError, unknown_name
from pysbm.plots.scores import named_rows, rows_height
from pysbm.plots.style import GREY, INK, TEXT_SIZE, axes, colour, finish, with_unit

_MOST_AS_VECTORS = 500


def error_parts(scores: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw each model's mean squared deviation in one stream, as bias, variance and phase.

    Parameters
    ----------
    scores
        Rows of ``Mismatch.scores``, with the name of each in a column ``model``.
    """
    ax, left = axes(ax, rows_height(len(scores) + 1)), np.zeros(len(scores))
    for position, part in enumerate(PARTS):
        ax.barh(range(len(scores)), scores[part], 0.35, left, color=colour(position), label=part)
        left = left + scores[part].to_numpy()
    ax.set_xlim(left=0)
    named_rows(ax, scores["model"], spare=1)
    ax.legend(loc="upper right", ncols=3, frameon=False, fontsize=TEXT_SIZE, borderaxespad=0)
    title = with_unit(*scores[["variable", "unit"]].iloc[0])
    return finish(ax, "mean squared deviation", title=title)


def residuals(found: Mismatch, variable: str, against: str, *, ax: Axes | None = None) -> Axes:
    """Draw one stream's residuals against a driver, a site property, the season or time.

    The line joins their means in equally filled bins.
    """
    rows = found.residuals[found.residuals["variable"] == variable]
    if rows.empty:
        raise FitError(unknown_name("variable", variable, found.residuals["variable"].unique()))
    if against not in found.conditions:
        raise FitError(unknown_name("condition", against, found.conditions))
    rows = rows[rows["unit"] == rows["unit"].mode().iloc[0]]
    table = pd.DataFrame({"x": found.conditions[against], "y": rows["residual"]}).dropna()
    ax, many = axes(ax), len(table) > _MOST_AS_VECTORS
    ax.axhline(0, color=GREY, lw=0.8, ls=":")
    dots: dict = {"ms": 2 if many else 4, "alpha": 0.4, "mew": 0, "rasterized": many}
    ax.plot(table["x"], table["y"], "o", color=colour(0), **dots)
    means = table.groupby(bins_of(table["x"])).mean()
    ax.plot(means["x"], means["y"], "o-", color=INK, mfc="white", ms=5)
    ax.ticklabel_format(axis="x", useOffset=False)  # Dates are decimal years.
    if against == SEASON:
        first, last = int(table["x"].min()), min(math.ceil(table["x"].max()), 12)
        months = range(first, last + 1, 2 if last - first > 6 else 1)
        ax.set_xticks(months, [calendar.month_abbr[month] for month in months])
    label = with_unit("model − observed", rows["unit"].iloc[0])
    return finish(ax, against, label, variable)
