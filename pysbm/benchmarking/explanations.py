"""What a forest has learnt: of measured carbon, or of the carbon that a process model gives."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from pysbm import skill
from pysbm.benchmarking.forests import grown
from pysbm.errors import needs_extra
from pysbm.tables.forcing import Floats

_CURVE_POINTS, _SURFACE_POINTS, _SHUFFLES = 20, 12, 3
# Grids leave out the extremes, where a forest has too few profiles to say anything.
_RANGE = (0.01, 0.99)
_SURFACE = {"first": str, "second": str, "first_value": float, "second_value": float}
_SURFACE |= {"profiles": int, "soc": float}
NO_SURFACE = pd.DataFrame(columns=list(_SURFACE)).astype(_SURFACE)


def importance(
    inputs: pd.DataFrame, soc: Floats, tested: NDArray[np.bool_], trees: int, seed: int
) -> pd.DataFrame:
    """Return the rise in the squared error of held-out profiles when a predictor is shuffled.

    ``share`` is its part of all rises, and ``forest_r2`` says how well the forest predicts.
    """
    with needs_extra("ml"):
        from sklearn.inspection import permutation_importance

    rises, fidelity, matrix = [], [], inputs.to_numpy()
    for test in (test for test in tested if 0 < test.sum() < len(test)):
        forest = grown(matrix[~test], soc[~test], trees, seed)
        options = {"n_repeats": _SHUFFLES, "random_state": seed % 2**32}
        shuffled = permutation_importance(
            forest, matrix[test], soc[test], scoring="neg_mean_squared_error", **options
        )
        rises.append(shuffled.importances_mean)
        fidelity.append(skill.r2(soc[test], forest.predict(matrix[test])))
    rise = pd.DataFrame(rises, columns=inputs.columns, dtype=float)
    table = rise.agg(["mean", "std"]).T.set_axis(["importance", "sd"], axis=1)
    gains = table["importance"].clip(lower=0)
    table = table.assign(share=gains / gains.sum(), forest_r2=pd.Series(fidelity).mean())
    return table.sort_values("importance", ascending=False).reset_index(names="predictor")


def shapley(forest: Any, shown: pd.DataFrame) -> pd.DataFrame:
    """Return SHAP values. A profile's add up to its prediction less the ``baseline``."""
    with needs_extra("ml"), warnings.catch_warnings():
        # In a notebook its progress bars, which are not used here, ask for ipywidgets.
        warnings.filterwarnings("ignore", "IProgress not found")
        import shap

    explainer = shap.TreeExplainer(forest)
    values = explainer.shap_values(shown.to_numpy())
    table = shown.melt(var_name="predictor", ignore_index=False).reset_index(names="profile")
    return table.assign(shap=values.T.ravel(), baseline=np.ravel(explainer.expected_value)[0])


def shapley_summary(table: pd.DataFrame) -> pd.DataFrame:
    """Return the mean size of each predictor's SHAP values, and how linear they are in it."""
    rows = []
    for name, own in table.groupby("predictor", sort=False):
        row = {"predictor": name, "mean_abs_shap": own["shap"].abs().mean()}
        if own["value"].nunique() > 1:
            line = stats.linregress(own["value"], own["shap"])
            row |= {"slope": line.slope, "r2": line.rvalue**2, "p": line.pvalue}
        rows.append(row)
    return pd.DataFrame(rows, columns=["predictor", "mean_abs_shap", "slope", "r2", "p"])


def curves(forest: Any, shown: pd.DataFrame, grids: pd.DataFrame) -> pd.DataFrame:
    """Return ICE curves: each profile's carbon as one predictor runs over its grid."""
    tables = []
    for name in shown:
        soc = _varied(forest, shown, grids[[name]])
        cells = {"profile": np.tile(shown.index, len(soc)), "value": grids[name].repeat(len(shown))}
        tables.append(pd.DataFrame({"predictor": name, **cells, "soc": soc.ravel()}))
    return pd.concat(tables, ignore_index=True)


def curve_grids(everyone: pd.DataFrame) -> pd.DataFrame:
    low, high = everyone.quantile(_RANGE).to_numpy()
    return pd.DataFrame(np.linspace(low, high, _CURVE_POINTS), columns=everyone.columns)


def surface(
    forest: Any, shown: pd.DataFrame, everyone: pd.DataFrame, pair: Sequence[str]
) -> pd.DataFrame:
    """Return the partial dependence on two predictors; NaN in cells that hold no profile."""
    values = everyone[list(pair)]
    counts, *edges = np.histogram2d(
        values[pair[0]],
        values[pair[1]],
        bins=_SURFACE_POINTS,
        range=values.quantile(_RANGE).to_numpy().T,
    )
    middles = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    cells = pd.MultiIndex.from_product(middles, names=pair).to_frame(index=False)
    soc, held = np.full(len(cells), np.nan), counts.ravel() > 0
    soc[held] = _varied(forest, shown, cells[held]).mean(axis=1)
    columns = (*pair, *cells.to_numpy().T, counts.ravel().astype(int), soc)
    return pd.DataFrame(dict(zip(_SURFACE, columns, strict=True)))


def _varied(forest: Any, shown: pd.DataFrame, settings: pd.DataFrame) -> Floats:
    """Predict every profile under each row of ``settings``."""
    matrix = np.tile(shown.to_numpy(), (len(settings), 1, 1))
    matrix[..., shown.columns.get_indexer(settings.columns)] = settings.to_numpy()[:, None]
    rows = matrix.reshape(-1, shown.shape[1])
    return (forest.predict(rows) if len(rows) else np.empty(0)).reshape(len(settings), len(shown))
