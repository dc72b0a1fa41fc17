"""The section on which parameters move each model's outputs."""

from collections.abc import Iterator, Mapping

import pandas as pd

from pysbm.plots.screening import sensitivity
from pysbm.report.parts import Block, Section, margin_for, picture, spread_over
from pysbm.tables.problems import counted, listed

_MOST_OUTPUTS = 4
_SLIGHT = 0.05
_POORLY_LINEAR = 0.7
_METHODS = {"morris": "Morris", "sobol": "Sobol", "partial_correlations": "Partial correlations"}


def section(tables: Mapping[str, pd.DataFrame], statistic: str) -> Section:
    """Word and draw the tables of each method, which hold the rows of all models."""
    blocks: dict[str, Block] = {}
    for method, table in tables.items():
        for label, rows in table.groupby("model", sort=False):
            block = blocks.setdefault(label, Block(heading=label))
            block.remarks.extend(f"{_METHODS[method]}: {text}" for text in _remarks(method, rows))
            margin = margin_for(rows["parameter"])
            block.pictures.extend(
                picture(f"{_METHODS[method]} of {output}", sensitivity, rows, output, margin=margin)
                for output in _shown(rows)
            )
    guide = (
        f"How each parameter moves the {statistic} of an output over time. Morris effects and Sobol"
        " shares range over the prior, so a wide prior makes a parameter matter more. A partial"
        " correlation beyond ±0.5 counts as strong."
    )
    return Section("sensitivity", "Which parameters matter?", list(blocks.values()), guide)


def _shown(rows: pd.DataFrame) -> list[str]:
    return spread_over(list(rows["output"].unique()), _MOST_OUTPUTS)


def _remarks(method: str, rows: pd.DataFrame) -> Iterator[str]:
    if method == "partial_correlations":
        for sample, own in rows.groupby("sample", sort=False):
            strong = own.loc[own["strong"], "parameter"].unique()
            yield f"over the {sample}, strong for {listed(strong) or 'no parameter'}."
            if len(curved := own.loc[own["r2"] < _POORLY_LINEAR, "output"].unique()):
                yield f"over the {sample}, the response of {listed(curved)} is far from linear."
    else:
        size = rows["mu_star" if method == "morris" else "total"]
        share = (size / size.groupby(rows["output"]).transform("max")).fillna(0)
        largest = share.groupby(rows["parameter"]).max().sort_values(ascending=False)
        leading = largest.index[largest >= _SLIGHT]
        remark = f"the largest effects are those of {listed(leading) or 'no parameter'}."
        if slight := len(largest) - len(leading):
            remark += f" Under 5 % of the largest on every output: {counted(slight, 'parameter')}."
        yield remark
    counts = rows.drop_duplicates("sample") if "sample" in rows else rows[:1]
    if failed := counts["failed"].sum():
        yield f"{failed:,} of {counts['runs'].sum():,} draws gave no result, and are left out."
    if (outputs := rows["output"].nunique()) > _MOST_OUTPUTS:
        yield f"{_MOST_OUTPUTS} of {outputs} outputs are drawn. The CSV file holds them all."
