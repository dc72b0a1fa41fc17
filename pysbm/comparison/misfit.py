"""Where a model misses its observations, after van Oijen et al. 2011."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm import skill
from pysbm.calibration.results import checked_count
from pysbm.comparison.baseline import STREAM, fitted_skill
from pysbm.comparison.bridge import thinned
from pysbm.comparison.folds import Layout
from pysbm.comparison.held_out import CrossValidation
from pysbm.comparison.loo import scorable
from pysbm.comparison.patterns import SEASON, TIME, conditions, patterns
from pysbm.comparison.pointwise import (
    expected_draws,
    identities,
    log_densities,
    log_likelihood,
    seed_of,
)
from pysbm.comparison.wording import unbeaten
from pysbm.diagnostics import require_fit
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats

if TYPE_CHECKING:
    import pymc as pm

PARTS = {
    "bias": "a mean that is off",
    "variance": "swings of the wrong size",
    "phase": "highs and lows in the wrong places, or noise",
}
_QUANTILES = {"q05": 0.05, "median": 0.5, "q95": 0.95}
_ENOUGH_DRAWS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Mismatch:
    """How a fit misses each stream. ``str()`` gives it in plain words.

    Attributes
    ----------
    scores
        For the ``stage`` prior and posterior: the 5, 50 and 95 % quantiles over draws of the
        modelled ``mean``, of ``nrmse`` (RMSE over the observed mean) and of Pearson's ``r``. Also
        the mean squared deviation ``msd`` and its parts ``bias``, ``variance`` and ``phase``, at
        the middle of the prior and at the most probable draw.
    residuals
        Each observation with its ``residual``, the posterior mean minus the value.
    conditions
        The drivers, site properties, season and time at each observation.
    patterns
        For each stream ``against`` each condition: the share of the residuals' variance that it
        ``explains``, their rank ``correlation``, and whether that is ``notable``.
    skill
        As from `CrossValidation.skill`, of the ``observations`` fitted and any held out.
    """

    scores: pd.DataFrame
    residuals: pd.DataFrame
    conditions: pd.DataFrame
    patterns: pd.DataFrame
    skill: pd.DataFrame

    @property
    def lost_to_baseline(self) -> list[str]:
        """The streams in which the baseline does as well: held out, where any were."""
        hardest = self.skill.drop_duplicates(STREAM, keep="last")
        return list(hardest["variable"][hardest["beats_baseline"].eq(False)].unique())

    @property
    def remarks(self) -> list[str]:
        """A few sentences for each stream."""
        fitted = self.scores[self.scores["stage"] == "posterior"]
        return [self._of_stream(row) for _, row in fitted.iterrows()]

    def _of_stream(self, row: pd.Series) -> str:
        def own(table: pd.DataFrame) -> pd.DataFrame:
            return table[(table[STREAM] == row[STREAM]).all(axis=1)]

        sentences = [f"{row['variable']}:"]
        if np.isfinite(row["nrmse_median"]):
            r = f" (r = {row['r_median']:.2f})" if np.isfinite(row["r_median"]) else ""
            sentences.append(f"the RMSE is {_percent(row['nrmse_median'])} of the mean{r}.")
        if row["msd"] > 0:
            part = row[list(PARTS)].astype(float).idxmax()
            sentences.append(
                f"Of the squared error, {_percent(row[part] / row['msd'])} is {PARTS[part]}."
            )
        found = own(self.patterns).query("notable").nlargest(2, "explains")
        for _, one in found.iterrows():
            subject = {SEASON: "the season", TIME: "time"}.get(one["against"], one["against"])
            trend = ""
            if one["against"] != SEASON and abs(one["correlation"]) > 0.2:
                way = "high" if one["correlation"] > 0 else "low"
                trend = (
                    f": the model runs {way} {'later' if subject == TIME else 'where it is high'}"
                )
            share = _percent(one["explains"])
            sentences.append(f"The residuals follow {subject}, which explains {share}{trend}.")
        for _, one in own(self.skill).query("scored == 'held out'").iterrows():
            sentences.append(
                f"Held out, the bias is {one['bias']:+.3g}{' ' * bool(row['unit'])}{row['unit']},"
                f" and the 90 % intervals hold {_percent(one['coverage'])}."
            )
        return " ".join(sentences)

    def __repr__(self) -> str:
        return "\n".join([*unbeaten([self.lost_to_baseline]), *self.remarks])


def mismatch(
    fit: xr.DataTree | CrossValidation,
    model: "pm.Model | None" = None,
    *,
    prior_draws: int = 1000,
    random_seed: int | None = None,
) -> Mismatch:
    """Analyse how a fit misses its observations, and whether it beats a baseline with no process.

    Parameters
    ----------
    fit
        A fit; or its cross-validation, which adds the bias and coverage of what was held out.
    model
        The model that was sampled. Without it, a fit with no recipe gets no rows for the prior.
    prior_draws
        How many times to run the model from its prior; 0 leaves the prior out.
    random_seed
        For those runs. The default depends on the fit's draws alone.

    Examples
    --------
    >>> print(mismatch(cross_validate(fit, "site")))  # doctest: +SKIP
    """
    held_out, fit = (fit, fit.fit) if isinstance(fit, CrossValidation) else (None, fit)
    require_fit(fit)
    fit = scorable(fit, model)
    expected, layout = expected_draws(fit), Layout.of(fit)
    if expected is None or layout.rows["value"].isna().any():
        raise FitError(
            "The mismatch needs an expected value for each observation. Pass the model as well,"
            " with a likelihood whose mean PyMC knows."
        )
    if prior_draws != 0:
        checked_count(prior_draws)
    places = identities(fit).get_indexer(layout.rows.index)
    stages = {}
    if prior_draws and (model is not None or "recipe" in fit.attrs):
        seed = seed_of(fit) if random_seed is None else random_seed
        stages["prior"] = _from_prior(fit, model, prior_draws, seed)
    stages["posterior"] = thinned(expected, _ENOUGH_DRAWS), expected[_best_draw(fit)]

    scores = []
    for key, rows in layout.rows.groupby(STREAM).indices.items():
        observed, own = layout.rows["value"].to_numpy()[rows], places[rows]
        for stage, (draws, best) in stages.items():
            found = _scores(observed, draws[..., own].reshape(-1, len(own)), best[own])
            scores.append({**dict(zip(STREAM, key, strict=True)), "stage": stage, **found})
    mean = expected.mean(axis=(0, 1))[places]
    residuals = layout.rows.assign(mean=mean, residual=mean - layout.rows["value"])
    around = conditions(layout)
    skills = [fitted_skill(fit).assign(scored="fitted")]
    if held_out is not None:
        skills.append(held_out.skill().drop(columns="elpd").assign(scored="held out"))
    table = pd.concat(skills, ignore_index=True)
    table.insert(2, "scored", table.pop("scored"))
    return Mismatch(pd.DataFrame(scores), residuals, around, patterns(residuals, around), table)


def _percent(share: float) -> str:
    return f"{100 * share:.0f} %"


def _scores(observed: Floats, draws: Floats, best: Floats) -> dict[str, Any]:
    solved = draws[np.isfinite(draws).all(axis=1)]
    size = abs(observed.mean()) or np.nan
    found = {"observations": len(observed), "observed_mean": observed.mean()}
    # A constant series has no correlation, and a wild draw from the prior may overflow.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        by_draw = {
            "mean": solved.mean(axis=1),
            "nrmse": skill.rmse(observed, solved) / size,
            # Two points always lie on a line.
            "r": skill.correlation(observed, solved) * (1 if len(observed) > 2 else np.nan),
        }
        for name, values in by_draw.items():
            found |= {f"{name}_{q}": np.nanquantile(values, p) for q, p in _QUANTILES.items()}
        parts = skill.error_parts(observed, best)
    return found | {"msd": sum(parts.values()), **parts, "failed_draws": len(draws) - len(solved)}


def _best_draw(fit: xr.DataTree) -> tuple:
    if (heights := log_densities(fit)) is None:
        heights = log_likelihood(fit).sum(axis=-1)
    return np.unravel_index(heights.argmax(), heights.shape)


def _from_prior(fit: xr.DataTree, model: Any, count: int, seed: int) -> tuple[Floats, Floats]:
    """Return the expected values at draws from the prior, and at its middle."""
    from pysbm.comparison.calibrated import Calibrated, at_points
    from pysbm.comparison.prior_draws import possible_points

    calibrated = Calibrated.of(fit, model)
    points = possible_points(calibrated.model, count, np.random.default_rng(seed))
    points = np.vstack([points, np.median(points, axis=0)])
    (values,) = at_points(calibrated.model, [calibrated.expected()])(points)
    values[np.isinf(values)] = np.nan
    return values[:-1], values[-1]
