"""The report's section on where each model goes wrong."""

from collections.abc import Mapping

import pandas as pd

from pysbm.comparison.baseline import STREAM
from pysbm.comparison.misfit import Mismatch
from pysbm.comparison.patterns import SEASON
from pysbm.comparison.wording import unbeaten
from pysbm.plots.misfit import error_parts, residuals
from pysbm.plots.scores import rows_height
from pysbm.report.held_out import skill_grid
from pysbm.report.parts import Block, Grid, Picture, Section, picture, with_interval

_GUIDE = (
    "The squared error has three parts: bias (the mean is off), variance (the swings are too large"
    " or too small) and phase (they come at the wrong times, or are noise). NRMSE is the RMSE over"
    " the observed mean. If calibration lowers NRMSE but not r, it has rescaled the model without"
    " improving its pattern. Residuals that follow a driver point to a missing or wrong response."
    " Ranges hold 90 % of the draws."
)
_MOST_STREAMS, _MOST_RESIDUAL_PICTURES = 10, 4


def section(results: Mapping[str, Mismatch], scores: pd.DataFrame, skill: pd.DataFrame) -> Section:
    streams = scores[scores["stage"] == "posterior"].groupby(STREAM)
    pictures = [
        picture("Parts of the error", error_parts, rows, height=rows_height(len(rows) + 1))
        for _, rows in list(streams)[:_MOST_STREAMS]
    ]
    lost = unbeaten(found.lost_to_baseline for found in results.values())
    blocks = [Block(pictures, lost, skill_grid(skill))]
    for label, found in results.items():
        blocks.append(
            Block(_residuals(found), found.remarks, _before_and_after(found.scores), label)
        )
    return Section("Mismatch", "Where do the models go wrong?", blocks, _GUIDE)


def _residuals(found: Mismatch) -> list[Picture]:
    """Draw what the residuals follow most, and the season."""
    tests = found.patterns.drop_duplicates(["variable", "against"])
    tests = tests.assign(seasonal=tests["against"] == SEASON)
    tests = tests.sort_values(["notable", "explains"], ascending=False)
    strongest = tests.groupby("variable").cumcount() < 2
    shown = tests[tests["notable"] | tests["seasonal"] | strongest].head(_MOST_RESIDUAL_PICTURES)
    return [
        picture(f"Residuals of {variable} against {against}", residuals, found, variable, against)
        for variable, against in zip(shown["variable"], shown["against"], strict=True)
    ]


def _before_and_after(scores: pd.DataFrame) -> Grid:
    shown = {
        "Variable": scores["variable"],
        "Unit": scores["unit"],
        "Draws from": scores["stage"],
        "Observed mean": scores["observed_mean"],
    }
    for name, header in {"mean": "Modelled mean", "nrmse": "NRMSE", "r": "r"}.items():
        shown[header] = with_interval(*(scores[f"{name}_{q}"] for q in ("median", "q05", "q95")))
    return Grid.of(pd.DataFrame(shown), 3)
