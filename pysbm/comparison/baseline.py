"""Predictions with no process in them, which a soil model should beat."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm import skill
from pysbm.comparison.folds import Layout
from pysbm.comparison.pointwise import observation_table, predictions
from pysbm.tables.forcing import Floats

STREAM = ["variable", "unit"]
_FEWEST_MONTHS, _ROWS_PER_TERM = 6, 4


def months_of(layout: Layout) -> Floats:
    """Return the ``months`` of a record that has seasons, and otherwise NaN."""
    months = layout.months
    # Days since a jar was closed have no season, unless they run on for years.
    fewest = _FEWEST_MONTHS if layout.plan and layout.plan.clock.dated else 24
    return np.where(np.fmax.reduce(months) - np.fmin.reduce(months) >= fewest, months, np.nan)


def baseline(layout: Layout, train: pd.Index, test: pd.Index | None = None) -> pd.DataFrame:
    """Predict each stream by its mean or its seasonal cycle, overall or at each site.

    The form is whichever best predicts the ``train`` rows left out one at a time. Without
    ``test`` rows, those predictions are returned. The columns are ``baseline`` and its ``form``.
    """
    rows = layout.rows.assign(month=months_of(layout), depth=layout.depth, length=1.0)
    keys = [name for name in ("site", "series") if name in rows]
    rows["run"] = rows.groupby(keys, dropna=False).ngroup() if keys else 0
    for name, measurement in layout.plan.measurements.items() if layout.plan else ():
        if measurement.kind in ("total", "cumulative") and measurement.contrast != "ratio":
            rows["length"] = rows["length"].mask(
                rows["variable"] == name, layout.end - layout.begin
            )
    wanted = rows.loc[train if test is None else test]
    result = pd.DataFrame({"baseline": np.nan, "form": ""}, wanted.index)
    for key, known in rows.loc[train].dropna(subset="value").groupby(STREAM):
        new = wanted[(wanted[STREAM] == list(key)).all(axis=1)]
        if len(known) > 1 and len(new):
            form, left_out, predicted = _best(known, new)
            result.loc[new.index, "baseline"] = left_out if test is None else predicted
            result.loc[new.index, "form"] = form
    return result


def skill_of(rows: pd.DataFrame) -> dict:
    """Score the ``mean`` and interval of one stream's rows, and the ``baseline`` beside them."""
    value, mean = rows["value"], rows["mean"]
    shared = value.where(rows["baseline"].notna())
    ours, theirs = skill.rmse(shared, mean), skill.rmse(shared, rows["baseline"])
    return {
        "observations": len(rows),
        "bias": skill.bias(value, mean),
        "rmse": skill.rmse(value, mean),
        "r2": skill.r2(value, mean),
        "coverage": skill.coverage(value, rows["lower"], rows["upper"]),
        "baseline": rows["form"].mode().iloc[0],
        "baseline_rmse": theirs,
        "beats_baseline": bool(ours < theirs) if np.isfinite(ours - theirs) else None,
    }


def fitted_skill(fit: xr.DataTree) -> pd.DataFrame:
    """Score each stream where it was fitted, beside a baseline that did not see each row."""
    layout, rows = Layout.of(fit), observation_table(fit)
    table = predictions(fit, np.ones(len(rows), dtype=bool)).loc[layout.rows.index]
    table = layout.rows[[*STREAM, "value"]].join([table, baseline(layout, layout.rows.index)])
    groups = table.groupby(STREAM)
    return pd.DataFrame([skill_of(own) for _, own in groups], groups.size().index).reset_index()


def _best(known: pd.DataFrame, new: pd.DataFrame) -> tuple[Any, Floats, Floats]:
    seasonal = (
        known["month"].notna().all() and (known["month"] % 12 // 1).nunique() >= _FEWEST_MONTHS
    )
    depths = known["depth"].nunique() if pd.concat([known, new])["depth"].notna().all() else 1
    degree = min(depths - 1, 2, len(known) // _ROWS_PER_TERM)
    candidates: list[Any] = []
    for harmonics in range(3 if seasonal else 1):
        if harmonics and len(known) < _ROWS_PER_TERM * (2 * harmonics + 1):
            break
        form = "the seasonal cycle" if harmonics else "the mean"
        form += " by depth" * (degree > 0)
        pooled = _regressed(known.assign(run=0), new.assign(run=0), harmonics, degree)
        candidates.append((form, *pooled))
        if known["run"].nunique() > 1:
            own = _regressed(known, new, harmonics, degree)
            filled = (np.where(np.isfinite(a), a, b) for a, b in zip(own, pooled, strict=True))
            forms = np.where(np.isfinite(own[1]), f"{form} of each site or series", form)
            candidates.append((forms, *filled))
    return min(candidates, key=lambda one: ((one[1] - known["value"]) ** 2).sum(skipna=False))


def _regressed(
    known: pd.DataFrame, new: pd.DataFrame, harmonics: int, degree: int
) -> tuple[Floats, Floats]:
    """Return predictions of known rows, each left out, and of new ones; NaN in a new run."""

    def columns(rows: pd.DataFrame) -> pd.DataFrame:
        angles = np.outer(rows["month"], np.arange(1, harmonics + 1) * np.pi / 6)
        profile = np.log1p(rows[["depth"]].abs().to_numpy()) ** np.arange(1, degree + 1)
        rates = (rows["value"] / rows["length"]).to_numpy()
        return pd.DataFrame(
            np.column_stack([rates, np.sin(angles), np.cos(angles), profile]), rows["run"]
        )

    table, other = columns(known), columns(new)
    means, sizes = table.groupby(level=0).mean(), table.groupby(level=0)[0].transform("size")
    centred = table.to_numpy() - means.loc[table.index].to_numpy()
    y, x = centred[:, 0], centred[:, 1:]
    inverse = np.linalg.pinv(x)
    slopes, leverage = inverse @ y, 1 / sizes.to_numpy() + (x * inverse.T).sum(axis=1)
    left_out = table[0].to_numpy() - (y - x @ slopes) / np.where(
        leverage < 1 - 1e-9, 1 - leverage, np.nan
    )
    centres = means.reindex(other.index).to_numpy()
    predicted = centres[:, 0] + (other.to_numpy()[:, 1:] - centres[:, 1:]) @ slopes
    return left_out * known["length"].to_numpy(), predicted * new["length"].to_numpy()
