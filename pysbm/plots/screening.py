"""Which parameters move an output."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pysbm.errors import FitError, unknown_name
from pysbm.plots.style import GREY, LONGEST_TICK, TEXT_SIZE, axes, colour, finish, literal

_MOST_PARAMETERS = 12
# By a table's first index: the axis label, and the name of each column that is drawn.
_DRAWN = {
    "mu_star": ("elementary effect", {"mu_star": "mean size", "sigma": "sd"}),
    "total": ("share of the variance", {"total": "total", "first": "alone"}),
    "correlation": ("partial correlation", {"prior": "prior", "posterior": "posterior"}),
}


def sensitivity(table: pd.DataFrame, output: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the twelve parameters that matter most to one output, with any 95 % intervals.

    Parameters
    ----------
    table
        What ``morris``, ``sobol`` or ``partial_correlations`` returns.
    output
        By default the first.
    """
    index = next((name for name in _DRAWN if name in table), None)
    if index is None:
        raise FitError("This is not a table from morris, sobol or partial_correlations.")
    output = table["output"].iloc[0] if output is None else output
    rows = table[table["output"] == output]
    if rows.empty:
        raise FitError(unknown_name("output", output, table["output"].unique()))
    if index == "correlation":
        rows = rows.pivot(index="parameter", columns="sample", values=index).reset_index()
    label, names = _DRAWN[index]
    columns = [column for column in names if column in rows]
    sizes = rows[columns if index == "correlation" else [index]].abs().max(axis=1).fillna(0)
    rows = rows.loc[sizes.nlargest(_MOST_PARAMETERS).index]

    ax, y, height = axes(ax), np.arange(len(rows)), 0.8 / len(columns)
    for number, column in enumerate(columns):
        ax.barh(
            y - 0.4 + height * (number + 0.5),
            rows[column],
            height,
            xerr=rows.get(f"{column}_conf"),
            color=colour(number),
            label=names[column],
            error_kw={"ecolor": GREY, "lw": 0.8},
        )
    ax.axvline(0, color=GREY, lw=0.8)
    if index == "correlation":
        ax.set_xlim(-1, 1)
        for strong in (-0.5, 0.5):
            ax.axvline(strong, color=GREY, lw=0.8, ls=":")
    ax.set_yticks(y, [literal(name, LONGEST_TICK) for name in rows["parameter"]])
    ax.set_ylim(len(rows) * 1.1, -0.6)
    ax.legend(loc="lower right", ncols=2, frameon=False, fontsize=TEXT_SIZE, borderaxespad=0)
    return finish(ax, label, title=output)
