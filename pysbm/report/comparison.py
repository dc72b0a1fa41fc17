"""The report's first section: which model predicts better."""

import re

import pandas as pd

from pysbm import plots
from pysbm.comparison.wording import is_by_fold, verdict
from pysbm.report.parts import Block, Grid, decimals, margin_for, picture

_MOST_STREAMS = 6


def answer(table: pd.DataFrame) -> Block:
    shown = {"Model": table.index, "elpd": plus_minus(table["elpd"], table["se"], 1)}
    gaps = []
    if _is_ranked(table):
        behind = plus_minus(-table["elpd_diff"], table["dse"], 1).where(table["dse"] > 0, "")
        shown |= {"Behind the best": behind, "Weight": decimals(table["weight"], 2)}
        height, margin = 1.1 + 0.35 * len(table), margin_for(table.index)
        gaps = [picture("Gaps in score", plots.comparison, table, height=height, margin=margin)]
    shown |= scores(table)
    if is_by_fold(table):  # These would rank by single observations after all.
        del shown["LOO"], shown["WAIC"], shown["LPML"]
    streams = table.filter(regex="^elpd_(?!diff$)")
    if len(streams.columns) <= _MOST_STREAMS:
        shown |= {n.replace("_", " of ", 1): decimals(x, 1) for n, x in streams.items()}
    sentences = re.split(r"(?<=\.) ", verdict(table), maxsplit=1)
    if len(table) == 1 and table["r2"].notna().all() and table["converged"].all():
        sentences = [_alone(table.index[0], table["r2"].iloc[0]), " ".join(sentences)]
    return Block(gaps, sentences, Grid.of(pd.DataFrame(shown)))


def guide(table: pd.DataFrame) -> list[tuple[str, str]]:
    """Return each term of the table, and the words that follow it."""
    left_out = "fold" if is_by_fold(table) else "observation"
    terms = {
        "elpd": f"scores how well a model predicts each {left_out} when that one is left out of"
        " the fit; higher is better, and ± is one standard error."
    }
    if _is_ranked(table):
        more = ", or more with few folds" * is_by_fold(table)
        terms["elpd"] += (
            f" A lead counts from 4 points and two standard errors (the thin bar){more}."
        )
        terms["Weight"] = (
            "is the model’s share in the best blend of predictions, not its probability."
        )
    if not is_by_fold(table):
        terms["LOO"] = "(−2 elpd) and WAIC are better when lower, and LPML when higher."
    return [*terms.items(), ("R²", "is of the observations that were fitted.")]


def _is_ranked(table: pd.DataFrame) -> bool:
    return len(table) > 1 and table["dse"].notna().all() and table["converged"].all()


def plus_minus(values: pd.Series, errors: pd.Series, places: int) -> pd.Series:
    return decimals(values, places) + (" ± " + decimals(errors, places)).where(errors.notna(), "")


def _alone(name: str, r2: float) -> str:
    if r2 <= 0:
        return f"{name} follows the observations no better than their mean does."
    share = "over 99.9" if r2 > 0.999 else f"{100 * r2:.1f}"
    return (
        f"{name} accounts for {share} % of the variation in the observations that it was fitted to."
    )


def scores(table: pd.DataFrame) -> dict[str, pd.Series]:
    return {
        "LOO": decimals(table["looic"], 2),
        "WAIC": decimals(table["waic"], 2),
        "LPML": decimals(table["lpml"], 2),
        "R²": decimals(table["r2"], 2),
        "Converged": table["converged"],
    }
