"""The report's section on the age and transit time of carbon."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.plots.ages import age_curves
from pysbm.report.parts import Block, Grid, Section, percent, picture, spread_over, with_interval
from pysbm.tables.problems import counted

_MOST_PICTURES = 4
_SHOWN = {
    "transit_mean": "Mean transit time",
    "transit_q50": "Median transit time",
    "age_mean": "Mean age",
    "age_q50": "Median age",
}


def section(
    found: Mapping[str, xr.Dataset], table: pd.DataFrame, probability: float, under: str
) -> Section:
    """``found`` holds each model's result of ``ages``, and ``table`` all their summaries."""
    drivers = {"start": "that set its start", "run": "of its run"}[under]
    guide = (
        f"For the soil at rest under the drivers {drivers}, without inert pools. Transit time is "
        "the age of carbon as it leaves. Most leaves young while the rest lingers, so the soil's "
        f"carbon is older. In years: the posterior median and a {percent(probability)} interval."
    )
    rows = table[table["quantity"].isin(_SHOWN)]
    rows = rows.assign(text=with_interval(rows["median"], rows["lower"], rows["upper"]))
    wide = rows.pivot_table("text", ["model", "site", "series"], "quantity", "first", sort=False)
    wide = wide.rename(columns=_SHOWN).rename_axis(index=str.capitalize).reset_index()
    blocks = [Block(grid=Grid.of(wide, labels=3))]
    for label, each in found.items():
        missing = each["age_mean"].isnull()
        # Series that share a start have the same ages.
        distinct = np.unique(each["age_mean"].sum("draw"), return_index=True)[1]
        runs = [run for run in sorted(distinct) if not missing[:, run].all()]
        pictures = [
            picture(f"Ages of carbon in {label}", age_curves, each, run, probability=probability)
            for run in spread_over(runs, _MOST_PICTURES)
        ]
        failed = int(missing.any("run").sum())
        remarks = [f"{counted(failed, 'draw')} had no steady state in some run."] * bool(failed)
        blocks.append(Block(pictures, remarks, heading=label))
    return Section("ages", "Age and transit time", blocks, guide)
