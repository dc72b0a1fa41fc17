"""A comparison table in plain words."""

import pandas as pd

from pysbm.comparison.loo import CONDITIONAL

# Below these the standard error of a difference is itself unreliable (arXiv:2008.10296).
_SMALL_DIFFERENCE = 4
_FEW_OBSERVATIONS = 100


def verdict(table: pd.DataFrame) -> str:
    """Say which model predicts better and how sure that is, from the table of `compare`.

    A model is called better only if it leads by 4 or more and by more than two standard errors,
    both fits are sound, and neither is scored by leaving out single, autocorrelated observations.
    That a fit has not converged is said first.
    """
    if table["elpd_diff"].isna().any():
        return (
            "These models cannot be ranked: some are scored one step ahead, and others with the"
            " neighbours on both sides known. Give them the same kind of errors."
        )
    table = table.sort_values("elpd", ascending=False, kind="stable")
    best, *others = (row for _, row in table.iterrows())
    sentences = [
        f"The fit of {name} has not converged, so its score may be wrong."
        for name in table.index[~table["converged"]]
    ]
    sentences += [_against(best, other) for other in others] or [
        f"{best.name} is the only model, so there is nothing to rank."
        f" Its score (elpd) is {best['elpd']:.1f} ± {best['se']:.1f}."
    ]
    if (table["method"] == CONDITIONAL).any():
        sentences.append(
            "The errors are autocorrelated, so an observation left out is largely predicted by its"
            " neighbours, whatever the model. Judge predictions on sites or years kept out of"
            " the fit."
        )
    elif others and best["observations"] < _FEW_OBSERVATIONS:
        sentences.append(
            f"With only {best['observations']} observations, the standard errors may be too small."
        )
    for name, row in table.iterrows():
        if row["unreliable"]:
            sentences.append(
                f"The score of {name} is unreliable at {row['unreliable']} of its"
                f" {row['observations']} observations, which were left unrepaired."
            )
    return " ".join(sentences)


def _against(best: pd.Series, other: pd.Series) -> str:
    lead, error = abs(other["elpd_diff"]), other["dse"]
    margin = f"{lead:.1f} ± {error:.1f} in elpd"
    if any(not x["converged"] for x in (best, other)):
        return f"{best.name} and {other.name} cannot be ranked yet."
    if lead < _SMALL_DIFFERENCE or lead <= 2 * error:
        return (
            f"The data do not tell {best.name} and {other.name} apart: {best.name} leads by"
            f" {margin}, too little to rely on."
        )
    if any(x["unreliable"] or x["method"] == CONDITIONAL for x in (best, other)):
        return (
            f"{best.name} leads {other.name} by {margin}, but that does not settle which is better."
        )
    return f"{best.name} predicts better than {other.name}, by {margin}."
