"""Projections and the effects of scenarios: each model's, and all models' together."""

from typing import Any

import pandas as pd

from pysbm import plots
from pysbm.calibration.plan import Plan
from pysbm.plots.series import distinct_uncertainties
from pysbm.plots.style import GREY, entitle
from pysbm.report.parts import Block, Grid, interval, moments, panels_of, picture, spread_over
from pysbm.tables.problems import counted

_MOST_RUNS, _MOST_SUBJECTS = 6, 24
_UNCERTAINTY = {
    "parameters": "90 %: parameters",
    "sites": "+ sites, years",
    "residual": "+ measurement",
}


def time_unit(plan: Plan) -> str:
    return plan.data.time_unit or plan.simulator.time_unit


def drawn(table: pd.DataFrame, plan: Plan) -> Block:
    """Draw one model's predictions through time."""
    table = _with_depths(table)
    groups = _through_time(table).groupby(_subjects(table), sort=False)
    pictures, most = [], max(_MOST_RUNS // max(groups.ngroups, 1), 1)
    is_sample = groups.ngroups > _MOST_SUBJECTS
    for (name, *_), rows in list(groups)[:_MOST_SUBJECTS]:
        panels = [own for _, own in panels_of(rows)]
        is_sample |= len(panels) > most
        pictures += [
            picture(f"Prediction of {name}", _panel, own, time_unit(plan), _observed(own, plan))
            for own in spread_over(panels, most)
        ]
    remarks = ["A sample of the runs is drawn. The CSV file holds them all."] * is_sample
    if failed := table["failed_draws"].max():
        remarks.append(f"Up to {counted(failed, 'draw')} could not be solved, and are left out.")
    return Block(pictures, remarks)


def together(table: pd.DataFrame, unit: str) -> Block:
    """Tabulate where each run ends, and draw the models on one scale. ``unit`` is that of time."""
    table = _with_depths(table).reset_index(drop=True)
    runs = [*_subjects(table), "unit", "site", "series"]
    shared = _through_time(table)
    places = [
        rows
        for rows in shared.groupby(runs, sort=False).indices.values()
        if "model" in shared and shared["model"].iloc[rows].nunique() > 1
    ]
    pictures = [
        picture("All models' predictions", _panel, shared.iloc[rows], unit, None)
        for rows in spread_over(places, _MOST_RUNS)
    ]
    return Block(pictures, grid=_ends(table, runs, unit), heading="All models" * bool(pictures))


def _ends(table: pd.DataFrame, runs: list[str], unit: str) -> Grid:
    keys = runs + ["model"] * ("model" in table and table["model"].nunique() > 1)
    last = table[table["time"] == table.groupby(keys)["time"].transform("max")]
    ends = last[last["uncertainty"] == "parameters"][[*keys, "time", "median"]]
    ends = ends.iloc[ends.groupby(runs, sort=False).ngroup().argsort(kind="stable")]
    subjects = last.groupby([key for key in keys if key not in ("site", "series")])
    distinct = {kind for _, rows in subjects for kind in distinct_uncertainties(rows)}
    for kind in filter(distinct.__contains__, _UNCERTAINTY):
        own = ends[keys].merge(last[last["uncertainty"] == kind], how="left")
        ends[_UNCERTAINTY[kind]] = interval(own["lower"], own["upper"])
    if "converged" in last:
        ends["converged"] = last["converged"].map({False: "no"})
    when = "date" if table["time"].dtype.kind == "M" else f"{unit}s"
    is_steady = (table["time"] == 0).all()
    ends = ends.assign(time="" if is_steady else moments(ends["time"])).rename(
        columns={"time": when}
    )
    return Grid.of(ends.rename(columns=str.capitalize), len(keys))


def _through_time(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that make curves. One time, as of a steady state, makes none."""
    return table if table["time"].nunique() > 1 else table.iloc[:0]


def _subjects(table: pd.DataFrame) -> list[str]:
    return ["scenario", "variable"] if "scenario" in table else ["variable"]


def _with_depths(table: pd.DataFrame) -> pd.DataFrame:
    if "depth" not in table:
        return table
    return table.assign(variable=(table["variable"] + " " + table["depth"].fillna("")).str.strip())


def _observed(rows: pd.DataFrame, plan: Plan) -> pd.DataFrame | None:
    measurement = plan.measurements.get(rows["variable"].iloc[0])
    # A total over the projection's intervals is not one over the observations'.
    if "scenario" in rows or (measurement is not None and measurement.kind == "total"):
        return None
    observed = plan.data.observations
    return observed[observed["unit"].isin(["", rows["unit"].iloc[0]])]


def _panel(rows: pd.DataFrame, unit: str, observed: pd.DataFrame | None, ax: Any) -> None:
    if is_effect := "scenario" in rows:
        ax.axhline(0, color=GREY, lw=0.8, ls=":")
    if is_effect or ("model" in rows and rows["model"].nunique() > 1):
        # The error of a measurement would hide the difference that is to be seen.
        rows = rows[rows["uncertainty"] != "residual"]
    plots.prediction(rows, time_unit=unit, observed=observed, ax=ax)
    if is_effect:
        place = ax.get_title("left").replace("\\$", "$")
        entitle(ax, f"{rows['scenario'].iloc[0]} minus baseline" + f": {place}" * bool(place))
