"""Predicting a year that was left out, when some parameters differ from year to year."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm import calibration, skill
from pysbm.calibration.covariates import yearly_means
from pysbm.calibration.held_out import score_held_out
from pysbm.calibration.measurements import RUN
from pysbm.calibration.plan import Plan
from pysbm.calibration.recipe import Recipe, required_recipe
from pysbm.calibration.settings import options_of
from pysbm.comparison.bridge import log_mean
from pysbm.comparison.budgets import years_of_rows
from pysbm.comparison.cross_validation import refit_folds
from pysbm.comparison.folds import Layout, make_folds
from pysbm.comparison.pointwise import seed_of
from pysbm.diagnostics import require_fit
from pysbm.errors import FitError, check_keys
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed

SCHEMES = MEAN, REGRESSION, HIERARCHY, POOLED = "mean", "regression", "hierarchy", "pooled"
FEWEST_FOR_REGRESSION = 4
_BANDS = {"coverage_70": (0.15, 0.85), "coverage_95": (0.025, 0.975)}

type Covariates = Mapping[str, Mapping[str, Any] | str]


def leave_one_year_out(
    fit: xr.DataTree,
    covariates: Covariates | None = None,
    *,
    schemes: Sequence[str] | str | None = None,
    only: Any = None,
    workers: int | None = None,
    random_seed: int | None = None,
    **sampling: Any,
) -> pd.DataFrame:
    """Refit without each calendar year's observations, and predict them from its drivers.

    The parameters that vary by year take their value in that year by each of these schemes:

    - ``"mean"``: the mean of the other years' values.
    - ``"regression"``: a straight line through those values against a covariate, within bounds.
    - ``"hierarchy"``: a draw from the fitted spread of years. It alone carries that uncertainty.
    - ``"pooled"``: the one value of a second model, in which nothing varies by year.

    Parameters
    ----------
    covariates
        Per yearly parameter, a driver or its mean over part of the year, as in
        ``{"zeta": {"driver": "npp", "days": [1, 130]}}``. Parameters without one take the mean.
    schemes
        By default all that apply. The pooled one doubles the number of refits.
    only
        The years to leave out; by default each in turn.
    workers, random_seed, **sampling
        As for `cross_validate`.

    Returns
    -------
    pandas.DataFrame
        A row for each ``scheme, site, series, variable, year``, over the ``observations`` in it:

        - their mean as ``observed`` and as ``predicted``, with a 90 % predictive interval from
          ``lower`` to ``upper``, and the ``annual_error``: predicted over observed, less 1.
        - ``rmse``, and ``coverage_70`` and ``coverage_95`` of the predictive bands.
        - ``elpd``: the sum of their log predictive densities, each averaged over the refit's
          draws; and ``ess``, the median number of draws that such an average rests on.
        - whether the refit ``converged``.
    """
    require_fit(fit)
    recipe = required_recipe(fit)
    rules = Rules.read(recipe, covariates, schemes, only)
    seed = seed_of(fit) if random_seed is None else random_seed
    folds = partial(refit_folds, by="year", only=only, workers=workers, random_seed=seed)
    own = [name for name in rules.schemes if name != POOLED or not rules.yearly]
    refits = dict.fromkeys(own, folds(fit, **sampling)) if own else {}
    if POOLED in rules.schemes and rules.yearly:
        options = {} if "method" in sampling else options_of(fit)
        options |= {"random_seed": seed, "cores": workers, "progressbar": False} | sampling
        refits[POOLED] = folds(calibration.fit(pooled(recipe).build(), **options), **sampling)
    tables = []
    for scheme in rules.schemes:
        for label, refit in refits[scheme].items():
            is_set = scheme in (MEAN, REGRESSION)
            adjust = partial(rules.values_for, int(label), scheme) if is_set else None
            assert refit.fit is not None
            drawn = score_held_out(refit.fit, adjust=adjust, random_seed=[seed, int(label)])
            rows = recipe.observations[recipe.kept & ~refit.given.kept]
            table = _scores(rows, drawn.sel(observation=rows.index.to_numpy()))
            table.insert(0, "scheme", scheme)
            table.insert(4, "year", int(label))
            tables.append(table.assign(converged=refit.converged))
    return pd.concat(tables, ignore_index=True)


def by_scheme(years: pd.DataFrame) -> pd.DataFrame:
    """Sum up the result of `leave_one_year_out` over years and sites, by variable and scheme.

    ``annual_error`` is the mean of its absolute values, and ``annual_coverage`` the share of the
    annual means that lie in their intervals. The other scores are over all observations.
    """

    def combined(rows: pd.DataFrame) -> pd.Series:
        weights = rows["observations"] / rows["observations"].sum()
        scores = {
            "annual_error": rows["annual_error"].abs().mean(),
            "annual_coverage": skill.coverage(rows["observed"], rows["lower"], rows["upper"]),
            "rmse": np.sqrt(weights @ rows["rmse"] ** 2),
            **{name: weights @ rows[name] for name in _BANDS},
            "elpd": rows["elpd"].sum(),
        }
        return pd.Series(scores)

    return years.groupby(["variable", "scheme"], sort=False).apply(combined).reset_index()


@dataclass(frozen=True, eq=False)
class Rules:
    """How the ``yearly`` parameters are set in a year that was left out.

    Attributes
    ----------
    observed
        Whether each period of the plan has observations. The others have only their prior.
    covariates
        Per parameter, its covariate in each period.
    """

    plan: Plan
    yearly: list[str]
    schemes: list[str]
    observed: Any
    covariates: Mapping[str, Floats]

    @classmethod
    def read(
        cls, recipe: Recipe, covariates: Covariates | None, schemes: Any, only: Any
    ) -> "Rules":
        """Check the request against the model, which needs no fit."""
        plan, covariates = recipe.plan, covariates or {}
        make_folds(Layout.of_recipe(recipe), "year", None, only, None)
        yearly = yearly_parameters(plan)
        check_keys("parameter that varies by year", covariates, yearly)
        apply = [s for s in SCHEMES if s != REGRESSION or covariates] if yearly else [POOLED]
        asked = apply if schemes is None else [schemes] if isinstance(schemes, str) else schemes
        check_keys("scheme", dict.fromkeys(asked), SCHEMES)
        if not asked:
            raise FitError("Name at least one scheme.")
        if lacking := [scheme for scheme in asked if scheme not in apply]:
            need = "covariates" if yearly else "a parameter that varies by year"
            raise FitError(f"The scheme {listed(lacking)} needs {need}.")
        if covariates and REGRESSION not in asked:
            raise FitError("covariates has no effect without the scheme 'regression'.")

        keys, periods = [*RUN, "year"], plan.simulation.periods
        rows = plan.rows[recipe.kept].join(years_of_rows(plan))
        places = pd.MultiIndex.from_frame(periods[keys])
        observed = places.isin(pd.MultiIndex.from_frame(rows[keys]))
        fewest = rows.groupby(RUN)["year"].nunique().min()
        if covariates and fewest <= FEWEST_FOR_REGRESSION:
            raise FitError(
                f"A regression needs {FEWEST_FOR_REGRESSION} years besides the one left out, and a "
                f"site has {fewest} in all. Leave out the covariates."
            )
        means = {
            name: yearly_means(plan, {"driver": how} if isinstance(how, str) else how)
            for name, how in covariates.items()
        }
        by_period = {n: m.set_index(keys)["value"][places].to_numpy() for n, m in means.items()}
        return cls(plan, yearly, list(dict.fromkeys(asked)), observed, by_period)

    def values_for(
        self, year: int, scheme: str, values: dict[str, Floats], periods: pd.DataFrame
    ) -> dict[str, Floats]:
        """Set one year from the others of its run, draw by draw, which keeps their correlations."""
        is_left_out = (periods["year"] == year).to_numpy()
        for run in periods.groupby("run").indices.values():
            known, new = run[self.observed[run] & ~is_left_out[run]], run[is_left_out[run]]
            for name in self.yearly if len(known) and len(new) else ():
                x = self.covariates.get(name) if scheme == REGRESSION else None
                weights = np.full(len(known), 1 / len(known))
                if x is not None and not np.allclose(x[known], x[known][0], rtol=1e-9, atol=0):
                    centred = x[known] - x[known].mean()
                    weights += centred * (x[new] - x[known].mean()) / (centred @ centred)
                line = values[name][:, known] @ weights
                values[name][:, new] = line.clip(*self._bounds(name))[:, None]
        return values

    def _bounds(self, name: str) -> tuple[float, float]:
        declared = self.plan.declared[name]
        lower, upper = (
            [float(x) for x in side if x.is_number] for side in (declared.lower, declared.upper)
        )
        return max(lower, default=-np.inf), min(upper, default=np.inf)


def yearly_parameters(plan: Plan) -> list[str]:
    return [name for name, how in plan.variations.items() if "year" in how.columns]


def pooled(recipe: Recipe) -> Recipe:
    """Return the same calibration with nothing that varies by year."""
    vary, dropped = dict(recipe.vary), set()
    for name in yearly_parameters(recipe.plan):
        how, given = recipe.plan.variations[name], vary.pop(name)
        given = given if isinstance(given, Mapping) else {}
        by = [":".join(term) for term in how.terms if "year" not in term]
        covariates = [covariate for covariate in how.covariates if covariate not in how.yearly]
        kept = {"by": by, "sd": by and given.get("sd"), "covariates": covariates}
        kept |= {"slope": covariates and given.get("slope"), "scale": given.get("scale")}
        if by or covariates:
            vary[name] = {key: value for key, value in kept.items() if value}
        dropped |= {f"{name}_sd_{'_'.join(term)}" for term in how.terms if "year" in term}
        dropped |= {f"{name}_slope_{covariate}" for covariate in how.yearly}
    priors, fixed = (
        {name: value for name, value in settings.items() if name not in dropped}
        for settings in (recipe.priors, recipe.fixed)
    )
    return recipe.replace(vary=vary, priors=priors, fixed=fixed)


def _scores(rows: pd.DataFrame, drawn: xr.Dataset) -> pd.DataFrame:
    expected, predicted, terms = (
        drawn[n].to_numpy() for n in ("expected", "predicted", "log_density")
    )
    solved = np.isfinite(expected).all(axis=1)
    if not solved.any():
        raise FitError("The year left out could not be simulated at any draw.")
    expected, predicted = expected[solved].mean(axis=0), predicted[solved]
    terms = np.where(solved[:, None], terms, -np.inf)
    scores = []
    for (site, series, variable), own in rows.groupby([*RUN, "variable"]).indices.items():
        values = rows["value"].to_numpy()[own]
        lower, upper = np.quantile(predicted[:, own].mean(axis=1), [0.05, 0.95])
        densities, _, draws = np.transpose([log_mean(terms[:, row]) for row in own])
        scores.append(
            {
                "site": site,
                "series": series,
                "variable": variable,
                "observations": len(own),
                "observed": values.mean(),
                "predicted": expected[own].mean(),
                "lower": lower,
                "upper": upper,
                "annual_error": expected[own].sum() / (values.sum() or np.nan) - 1,
                "rmse": skill.rmse(values, expected[own]),
                **{
                    name: skill.coverage(values, *np.quantile(predicted[:, own], tails, axis=0))
                    for name, tails in _BANDS.items()
                },
                "elpd": densities.sum(),
                "ess": np.median(draws),
            }
        )
    return pd.DataFrame(scores)
