"""The report's section on what each model makes of observations kept from it."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from pysbm import plots
from pysbm.comparison.baseline import STREAM
from pysbm.comparison.held_out import CrossValidation
from pysbm.plots.series import quantity_of
from pysbm.plots.style import entitle
from pysbm.report.parts import Block, Grid, Section, decimals, picture, spread_over

_GUIDE = (
    "Each model was fitted again without each fold, and then predicted it. Bias is prediction minus"
    " observation. Orange points lie outside their 90 % interval, as about one in ten should. The"
    " baseline has no process in it: it is the mean or seasonal cycle of the same training data."
)
_MOST_PICTURES = 12


def section(results: Mapping[str, CrossValidation], skill: pd.DataFrame) -> Section:
    panels = [
        (label, rows)
        for label, result in results.items()
        for _, rows in result.pointwise.dropna(subset="mean").groupby(STREAM)
    ]
    pictures = [
        picture(f"Held-out observations against the predictions of {label}", _panel, label, rows)
        for label, rows in spread_over(panels, _MOST_PICTURES)
    ]
    first = next(iter(results.values()))
    scores = {
        "Fold": first.folds.index.str.slice(0, 60),
        "Observations": first.folds["observations"],
    }
    for label, result in results.items():
        marks = result.reliable.map({True: "", False: " (unreliable)"})
        scores[f"elpd of {label}"] = decimals(result.folds["elpd"], 1) + marks
    blocks = [
        Block(pictures, [f"The test: {first.method}."], skill_grid(skill)),
        Block(grid=Grid.of(pd.DataFrame(scores)), heading="Joint score of each fold"),
    ]
    return Section("Held out", "How well is unseen data predicted?", blocks, _GUIDE)


def skill_grid(skill: pd.DataFrame) -> Grid:
    skill = skill.sort_values(STREAM, kind="stable")
    shown = {
        "Variable": skill["variable"],
        "Unit": skill["unit"],
        "Model": skill["model"],
        "Scored": skill.get("scored"),
        "Bias": skill["bias"],
        "RMSE": skill["rmse"],
        "Baseline RMSE": skill["baseline_rmse"],
        "Beats the baseline": skill["beats_baseline"],
        "Inside 90 %": (decimals(100 * skill["coverage"], 0) + " %").where(
            skill["coverage"].notna()
        ),
    }
    return Grid.of(pd.DataFrame(shown), 4, most=100)


def _panel(label: str, rows: pd.DataFrame, ax: Any) -> None:
    plots.observed_predicted(rows, ax=ax)
    ax.xaxis.label.set_text("predicted without its fold")
    entitle(ax, f"{label}: {quantity_of(rows)}")
