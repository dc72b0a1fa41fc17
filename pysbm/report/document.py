"""The page: what compares the models, and each model's account, put into the template."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import pandas as pd

from pysbm import plots
from pysbm.comparison.loo import INDEPENDENT
from pysbm.plots.scores import swept_columns
from pysbm.report.accounts import Account
from pysbm.report.comparison import answer, guide, scores
from pysbm.report.pages import rendered
from pysbm.report.parts import Block, Grid, Section, decimals, interval, moments, picture
from pysbm.report.predictions import together

_AT_MEAN = "_at_posterior_mean"
_MOST_SWEEP_PICTURES = 12


def page(
    title: str,
    description: str,
    accounts: Sequence[Account],
    tables: Mapping[str, pd.DataFrame],
    notes: Sequence[str] = (),
    sections: Sequence[Section] = (),
) -> str:
    """Return the report as HTML that needs no other file and no network, and runs no script.

    Parameters
    ----------
    tables
        Those of the results folder, by name. Sections without a table are left out.
    notes
        What was assumed, dropped or filled in the data.
    sections
        Those of the study's analyses.
    """
    makers: dict[str, Callable[[pd.DataFrame], Block]] = {
        "comparison": answer,
        **dict.fromkeys(("projection", "scenarios"), partial(together, unit=accounts[0].time_unit)),
        "quantities": _quantities,
        "sweep": _sweep,
    }
    return rendered(
        "report.html",
        title=title,
        description=description,
        accounts=accounts,
        notes=notes,
        sections=sections,
        guide=guide(tables["comparison"]) if "comparison" in tables else [],
        tables=list(tables),
        shared={name: make(tables[name]) for name, make in makers.items() if name in tables},
    )


def _quantities(table: pd.DataFrame) -> Block:
    shown = {
        "Quantity": table["quantity"],
        "Model": table["model"],
        "Definition": table["output"],
        "Unit": table["unit"],
        "Time, as in the tables": moments(table["time"]),
        "At the mean parameters": table["at_posterior_mean"],
        "Median": table["median"],
        "90 % interval": interval(table["lower"], table["upper"]),
        "Converged": table["converged"].map({False: "no"}),
    }
    failed = table["failed_draws"].max()
    remarks = [f"Up to {failed:,} draws could not be solved, and are left out."] if failed else []
    return Block([], remarks, Grid.of(pd.DataFrame(shown), 4))


def _sweep(table: pd.DataFrame) -> Block:
    swept = swept_columns(table)
    quantities = {name.removesuffix(_AT_MEAN): name for name in table if name.endswith(_AT_MEAN)}
    labels = {"looic": "LOO (lower is better)"} | {name: q for q, name in quantities.items()}
    pairs = [(x, y) for y in labels for x in swept if table[x].nunique() > 1]
    pictures = [
        picture(f"{labels[y]} against {x}", plots.sweep, table, x, y, label=labels[y])
        for x, y in pairs[:_MOST_SWEEP_PICTURES]
    ]
    shown = pd.concat(
        [
            table["model"].rename("Model"),
            table[swept].map(lambda value: f"{value:.10g}", na_action="ignore"),
            pd.DataFrame(scores(table)),
            table["divergences"].rename("Divergences"),
            decimals(table["max_rhat"], 3).rename("R-hat"),
            pd.DataFrame({label: table[name] for label, name in quantities.items()}),
        ],
        axis=1,
    )
    remark = f"All {len(table):,} fits converged."
    if unsound := int((~table["converged"]).sum()):
        remark = f"Of {len(table):,} fits, {unsound:,} did not converge: do not rely on those."
    if (table["method"] != INDEPENDENT).any():
        remark += " The errors are autocorrelated, so these scores do not rank the settings."
    return Block(pictures, [remark], Grid.of(shown, most=100))
