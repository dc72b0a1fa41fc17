"""The report's sections on annual budgets and on years left out."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from pysbm.calibration.measurements import RUN
from pysbm.comparison.years import REGRESSION, SCHEMES, by_scheme
from pysbm.plots import years as plots
from pysbm.report.parts import (
    Block,
    Grid,
    Picture,
    Section,
    decimals,
    interval,
    percent,
    picture,
    spread_over,
)
from pysbm.tables.problems import counted

_MOST_PICTURES = 6


def budgets(tables: Mapping[str, pd.DataFrame], probability: float) -> Section:
    """``tables`` holds each model's result of ``annual_budgets``."""
    guide = (
        f"The model's flux summed over each calendar year, with {percent(probability)} intervals. "
        "These hold the uncertainty of the parameters alone. The misfit is by how much the model "
        "lies above or below the measurements of that year, on the days that have one."
    )
    blocks = [_budget(label, table) for label, table in tables.items()]
    return Section("Budgets", "Annual budgets", blocks, guide)


def _budget(label: str, table: pd.DataFrame) -> Block:
    keys = ["variable", *RUN, "year"]
    whole = table[table["part"] == ""].set_index(keys)
    shown = whole.index.to_frame().rename(columns=str.capitalize)
    shown = shown.drop(columns=[name for name in ("Site", "Series") if shown[name].nunique() == 1])
    labels = shown.shape[1] + 1
    shown["Year"] = shown["Year"].astype(str) + whole["complete"].map({True: "", False: "*"})
    shown["Unit"], shown["Total"] = whole["unit"], whole["mean"]
    shown["Interval"] = interval(whole["lower"], whole["upper"])
    for name, part in table[table["part"] != ""].groupby("part", sort=False):
        share, lower, upper = (
            decimals(100 * part.set_index(keys)[f"share{end}"], 0)
            for end in ("", "_lower", "_upper")
        )
        shown[f"{name} (%)"] = share + " (" + lower + " to " + upper + ")"
    shown["Observations"] = whole["observations"].where(whole["observations"] > 0).astype("Int64")
    shown["Misfit (%)"] = decimals(100 * whole["misfit"], 0)
    starred = "The drivers cover only part of each year with a *, and its total is of that part."
    remarks = [] if whole["complete"].all() else [starred]
    if failed := table.attrs.get("failed_draws"):
        remarks.append(f"{counted(failed, 'draw')} could not be solved and count for nothing.")
    pictures = _pictures("Annual totals", plots.budgets, table)
    return Block(pictures, remarks, Grid.of(shown, labels), label)


def years_left_out(tables: Mapping[str, pd.DataFrame]) -> Section:
    """``tables`` holds each model's result of ``leave_one_year_out``."""
    guide = (
        "The model is refitted without each year, and then predicts it from the drivers. Yearly "
        "parameters take the mean of the other years, a regression on a covariate, or a draw from "
        "the hierarchy; the pooled model has one value for all years. The annual error is that of "
        "the mean over the year's observations. A 70 % band should hold 70 % of them."
    )
    blocks = [_schemes(label, table) for label, table in tables.items()]
    return Section("Years", "Predicting a year left out", blocks, guide)


def _schemes(label: str, table: pd.DataFrame) -> Block:
    scores, remarks = by_scheme(table), []
    shown = {
        "Variable": scores["variable"],
        "Scheme": scores["scheme"],
        "Mean annual error (%)": decimals(100 * scores["annual_error"], 0),
        "Years in 90 % interval (%)": decimals(100 * scores["annual_coverage"], 0),
        "RMSE": scores["rmse"],
        "In 70 % band (%)": decimals(100 * scores["coverage_70"], 0),
        "In 95 % band (%)": decimals(100 * scores["coverage_95"], 0),
        "Log density": decimals(scores["elpd"], 0),
    }
    if set(SCHEMES) - set(table["scheme"]) == {REGRESSION}:
        remarks.append("The regression scheme needs covariates, and five years or more.")
    if table["ess"].median() < 15:
        remarks.append("The log densities rest on few draws, so they are rough.")
    if doubtful := len(table[~table["converged"]].drop_duplicates("year")):
        remarks.append(
            f"For {counted(doubtful, 'year')}, a refit has not converged or is an approximation "
            "that could not be corrected. Its intervals are not to be relied on."
        )
    pictures = _pictures("Error in each year left out", plots.years_left_out, table)
    return Block(pictures, remarks, Grid.of(pd.DataFrame(shown), labels=2), label)


def _pictures(what: str, draw: Callable[..., Any], table: pd.DataFrame) -> list[Picture]:
    panels = list(table.groupby(["variable", *RUN], sort=False))
    return [
        picture(f"{what}: {', '.join(filter(None, key))}", draw, rows)
        for key, rows in spread_over(panels, _MOST_PICTURES)
    ]
