"""The report's section on how much of a field efflux comes from roots."""

import pandas as pd

from pysbm.report.parts import Block, Grid, Section, with_interval

_GUIDE = (
    "A chamber catches what roots respire as well as what decay releases. Total efflux alone can"
    " hardly tell the two apart, so the split rests on the priors, stocks and inputs, unless other"
    " data constrain it. Each figure, and each end of its 90 % interval, is a mean over the"
    " observations."
)
_ENDS = ("", "_lower", "_upper")


def section(table: pd.DataFrame) -> Section:
    """Show ``efflux.csv``."""
    means = table.groupby(["model", "variable", "unit"], sort=False).mean(numeric_only=True)
    means = means.reset_index()
    shown = {"Model": means["model"], "Variable": means["variable"], "Unit": means["unit"]}
    for name in ("decay", "roots"):
        shown[name.capitalize()] = with_interval(*(means[name + end] for end in _ENDS))
    remarks = []
    for _, row in means.iterrows():
        share, lower, upper = (100 * row["root_share" + end] for end in _ENDS)
        span = "by assumption" if upper - lower < 1e-6 else f"{lower:.0f} to {upper:.0f} %"
        remarks.append(
            f"In {row['model']}, roots give {share:.0f} % of {row['variable']} ({span})."
        )
    block = Block(remarks=remarks, grid=Grid.of(pd.DataFrame(shown), 3))
    return Section("Roots", "How much of the efflux is decay?", [block], _GUIDE)
