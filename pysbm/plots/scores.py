"""Pictures that set models side by side."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pysbm.errors import FitError, unknown_name
from pysbm.plots.style import GREY, LONGEST_TICK, axes, colour, finish, legend, literal, write


def comparison(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw how far each model trails the best, with one and two standard errors of that gap.

    Parameters
    ----------
    table
        What ``pysbm.compare`` returns.
    """
    table = table.sort_values("elpd", ascending=False)
    ax = axes(ax, 0.9 + 0.35 * len(table))
    gap, error = table["elpd"] - table["elpd"].max(), table["dse"]
    y = np.arange(len(table))
    ax.axvline(0, color=GREY, lw=0.8, ls=":")
    for reach, width in ((2, 1.0), (1, 3.0)):
        ax.hlines(y, gap - reach * error, gap + reach * error, color=colour(0), lw=width)
    ax.plot(gap, y, "o", color=colour(0), mfc="white", mew=1.5)
    ax.set_yticks(y, [literal(name, LONGEST_TICK) for name in table.index])
    ax.set_ylim(len(table) - 0.4, -0.6)
    return finish(ax, "predictive score (elpd) minus the best model's")


def sweep(
    table: pd.DataFrame, x: str, y: str = "looic", *, label: str = "", ax: Axes | None = None
) -> Axes:
    """Draw column ``y`` of a study's ``sweep.csv`` against the swept value ``x``, per model.

    Where other values were swept too, each model gets a line for each combination of them
    at which ``x`` takes several values. ``label`` names the vertical axis.
    """
    if unknown := [unknown_name("column", name, table) for name in (x, y) if name not in table]:
        raise FitError(*unknown)
    others = [name for name in swept_columns(table) if name != x]
    ax = axes(ax)
    entries = {}
    for position, (model, rows) in enumerate(table.groupby("model", sort=False)):
        for _, line in rows.groupby(["model", *others], dropna=False):
            if line[x].nunique() > 1:
                line = line.sort_values(x)
                (entries[model],) = ax.plot(line[x], line[y], "o-", ms=4, color=colour(position))
    legend(ax, entries)
    return finish(ax, x, label or y)


def swept_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns of ``sweep.csv`` between the model's name and its first score."""
    return list(table.loc[:, "model":"elpd"].columns[1:-1])


def probabilities(table: pd.DataFrame, *, title: str = "", ax: Axes | None = None) -> Axes:
    """Draw the probability of each model, from ``pysbm.model_probabilities``."""
    ax = axes(ax, rows_height(len(table)))
    ax.barh(range(len(table)), table["probability"], 0.35, color=colour(0))
    named_rows(ax, table.index)
    ax.set_xlim(0, 1)
    return finish(ax, "probability of the model", title=title)


def rows_height(count: int) -> float:
    return 0.9 + 0.33 * count


def named_rows(ax: Axes, names: Iterable[str], spare: int = 0) -> None:
    """Write each name above its bar, where a long one has room."""
    names = list(names)
    for place, name in enumerate(names):
        write(
            ax, 0.01, place - 0.2, name, ha="left", va="bottom", transform=ax.get_yaxis_transform()
        )
    ax.set(ylim=(len(names) - 0.6, -0.8 - spare), yticks=[])
