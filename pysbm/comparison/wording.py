"""A comparison table in plain words."""

from collections.abc import Iterable

import pandas as pd
from scipy.special import ndtr, stdtrit

from pysbm.comparison.loo import CONDITIONAL, INDEPENDENT, SEQUENTIAL
from pysbm.comparison.table import STREAM_SEPARATOR

# Below these the standard error of a difference is itself unreliable (arXiv:2008.10296).
_SMALL_DIFFERENCE = 4
_FEW_OBSERVATIONS = 100


def verdict(table: pd.DataFrame) -> str:
    """Say which model predicts better and how sure that is, from the table of `compare`.

    A model is called better only if it leads by 4 or more and by more than two standard errors
    (more with few folds), both fits are sound, and neither is scored by leaving out single,
    autocorrelated observations. That a fit has not converged is said first.
    """
    if table["elpd_diff"].isna().any():
        return (
            "These models cannot be ranked by single observations, whose errors are autocorrelated."
            " Leave out blocks of time, sites or years: compare does, if it has the models."
        )
    table = table.sort_values("elpd", ascending=False, kind="stable")
    best, *others = (row for _, row in table.iterrows())
    sentences = [
        f"The fit of {name} has not converged, so its score may be wrong."
        for name in table.index[~table["converged"]]
    ]
    sentences += _against(best, others) or [
        f"{best.name} is the only model, so there is nothing to rank."
        f" Its score (elpd) is {_with_error(best['elpd'], best['se'])}."
    ]
    sentences += unbeaten(table["below_baseline"].fillna("").str.split(STREAM_SEPARATOR))
    if is_by_fold(table):
        count = "once" if best["folds"] == 1 else f"{best['folds']} times"
        sentences.append(f"Each model was refitted {count}, to {best['method']}.")
    elif (table["method"] == CONDITIONAL).any():
        sentences.append(
            "The errors are autocorrelated, so an observation left out is largely predicted by its"
            " neighbours, whatever the model. Judge predictions on sites or years kept out of"
            " the fit."
        )
    elif others and best["observations"] < _FEW_OBSERVATIONS:
        sentences.append(
            f"With only {best['observations']} observations, the standard errors may be too small."
        )
    cause = "whose folds need more draws" if is_by_fold(table) else "which were left unrepaired"
    for name, row in table.iterrows():
        if row["unreliable"]:
            sentences.append(
                f"The score of {name} is unreliable at {row['unreliable']} of its"
                f" {row['observations']} observations, {cause}."
            )
    return " ".join(sentences)


def is_by_fold(table: pd.DataFrame) -> bool:
    """Tell whether groups were left out, rather than single observations."""
    return not table["method"].isin([INDEPENDENT, CONDITIONAL, SEQUENTIAL]).any()


def unbeaten(lost: Iterable[Iterable[str]]) -> list[str]:
    """Say where the baseline wins, given for each model the streams in which it does no better."""
    each = [set(streams) - {""} for streams in lost]
    if not (streams := sorted(set.intersection(*each))):
        return []
    subject = "No model predicts" if len(each) > 1 else "The model does not predict"
    return [
        f"{subject} {', '.join(streams)} better than a baseline with no process in it: the mean or"
        " the seasonal cycle of the observations."
    ]


def _against(best: pd.Series, others: list[pd.Series]) -> list[str]:
    """One sentence for each kind of outcome, however many models share it."""
    alike: dict[str, list[pd.Series]] = {}
    for other in others:
        alike.setdefault(_outcome(best, other), []).append(other)
    return [
        sentence.format(
            best=best.name,
            others=_and([str(row.name) for row in rows]),
            margin=_and([_with_error(abs(row["elpd_diff"]), row["dse"]) for row in rows]),
        )
        for sentence, rows in alike.items()
    ]


def _outcome(best: pd.Series, other: pd.Series) -> str:
    lead, error = abs(other["elpd_diff"]), other["dse"]
    if not (best["converged"] and other["converged"]):
        return "{best} cannot be ranked against {others} yet."
    if best["folds"] == 1:
        return "{best} leads {others} by {margin} in elpd, but one fold cannot show how surely."
    # A standard error from a few folds is itself uncertain.
    enough = 2 if best["method"] == INDEPENDENT else stdtrit(best["folds"] - 1, ndtr(2))
    if lead < _SMALL_DIFFERENCE or lead <= enough * error:
        return (
            "The data do not tell {best} from {others}: it leads by {margin} in elpd, too little"
            " to rely on."
        )
    if any(x["unreliable"] or x["method"] in (CONDITIONAL, SEQUENTIAL) for x in (best, other)):
        return (
            "{best} leads {others} by {margin} in elpd, but that does not settle which is better."
        )
    return "{best} predicts better than {others}, by {margin} in elpd."


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _with_error(value: float, error: float) -> str:
    return f"{value:.1f}" + ("" if pd.isna(error) else f" ± {error:.1f}")
