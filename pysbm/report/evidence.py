"""The report's section on the probabilities of models."""

from dataclasses import replace

import pandas as pd

from pysbm.calibration.plan import Plan
from pysbm.plots.scores import probabilities, rows_height
from pysbm.report import predictions
from pysbm.report.comparison import plus_minus
from pysbm.report.parts import Block, Grid, Section, decimals, picture

BEFORE, AFTER = "before calibration", "after calibration"
_GUIDE = (
    "The evidence is how well a model, with its priors, foresaw the data. It rewards fit and"
    " penalises needless freedom, so it changes with the width of the priors. The probabilities"
    " assume that one of these models is right: the least bad of several poor models still wins."
    " ± is the error of the computation alone."
)
_HEADINGS = {
    BEFORE: "All the data, from the priors",
    AFTER: "The second data set, after calibration on the rest",
}
# Odds of 3 and of 20 to 1, as in Kass and Raftery 1995.
_SOME, _STRONG = 3, 20


def section(table: pd.DataFrame, averaged: list[Block]) -> Section:
    """Show ``evidence.csv``, and any predictions that average over the models."""
    blocks = []
    for stage, rows in table.groupby("stage", sort=False):
        main = rows[rows["method"] == "bridge"].set_index("model")
        shown = {
            "Model": rows["model"],
            "Estimator": rows["method"],
            "Probability": decimals(rows["probability"], 3),
            "Log evidence": plus_minus(rows["log_evidence"], rows["se"], 2),
            "Effective draws": rows["ess"],
            "Reliable": rows["reliable"],
        }
        bars = picture("Probabilities", probabilities, main, height=rows_height(len(main)))
        grid = Grid.of(pd.DataFrame(shown), 2)
        blocks.append(Block([bars] * (len(main) > 1), _remarks(main), grid, _HEADINGS[stage]))
    return Section("Evidence", "Which model is more probable?", [*blocks, *averaged], _GUIDE)


def averaged(table: pd.DataFrame, plan: Plan) -> Block:
    heading = "The projection, averaged over the models by their probabilities"
    ends = predictions.together(table, predictions.time_unit(plan)).grid
    return replace(predictions.drawn(table, plan), grid=ends, heading=heading)


def _remarks(table: pd.DataFrame) -> list[str]:
    if len(table) == 1:
        return ["The evidence of one model means nothing until it is set beside another's."]
    if not table["reliable"].all():
        unsound = ", ".join(table.index[~table["reliable"]])
        return [f"The evidence of {unsound} is unreliable, so these probabilities may be wrong."]
    (first, high), (second, low) = table["probability"].nlargest(2).items()
    if high < _SOME * low:
        words = f"There is little to choose between {first} and {second}."
    elif high < _STRONG * low:
        words = f"{first} is more probable than {second}, by {high / low:.1f} to 1: not decisively."
    else:
        words = f"{first} is by far the most probable: by over {_STRONG} to 1 against any other."
    failures = [
        f"{name} could not be solved in {row['failed']:,} of {row['runs']:,} runs, which count as"
        " a likelihood of zero."
        for name, row in table[table["failed"] > 0].iterrows()
    ]
    return [words, *failures]
