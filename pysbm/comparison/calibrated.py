"""A fit with its model: densities at any point, and the same model on fewer observations."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.moments.means import mean
from pytensor.graph import graph_replace

from pysbm import calibration
from pysbm.calibration import residuals
from pysbm.calibration.draws import compile_draws
from pysbm.calibration.factory import EXPECTED
from pysbm.calibration.plan import Plan
from pysbm.calibration.points import flattened, split, unconstrained
from pysbm.calibration.recipe import Recipe, required_recipe
from pysbm.comparison.bridge import ERROR_OF_OUTSIDE, WANTED_ERROR
from pysbm.comparison.loo import scorable
from pysbm.comparison.pointwise import (
    Mask,
    fitted_rows,
    is_outside,
    log_likelihood,
    observation_table,
    scored_names,
)
from pysbm.diagnostics import Diagnosis, require_fit
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats


def at_points(model: pm.Model, graphs: Sequence[Any]) -> Callable[[Floats], list[Floats]]:
    """Return a function that evaluates log densities at flattened, unconstrained points.

    The points may have any leading axes. Where the model cannot be solved, a density is zero.
    """
    function = compile_draws(graphs, model.value_vars)
    shapes = [value.type.shape for value in model.value_vars]
    if any(None in shape for shape in shapes):
        with pytensor.config.change_flags(mode="FAST_COMPILE"):
            start = model.initial_point(random_seed=0)
        shapes = [start[value.name].shape for value in model.value_vars]

    def evaluate(points: Floats) -> list[Floats]:
        parts = split(points.reshape(-1, points.shape[-1]), shapes)
        results = function(
            *(p.astype(v.dtype) for p, v in zip(parts, model.value_vars, strict=True))
        )
        return [
            np.where(x < np.inf, x, -np.inf).reshape(*points.shape[:-1], *x.shape[1:])
            for x in results
        ]

    return evaluate


def points_of(fit: xr.DataTree, model: pm.Model) -> Floats:
    """Return the unconstrained draws by chain, draw and element."""
    sizes = fit["posterior"].sizes
    return flattened(unconstrained(fit, model)).reshape(sizes["chain"], sizes["draw"], -1)


def pointwise_terms(model: pm.Model, names: Sequence[str]) -> Any:
    """Return the graph of the log density of each observation, in the order of `identities`."""
    terms = model.logp([model[name] for name in names], sum=False)
    return pt.concatenate([term.ravel() for term in terms])


class Given(NamedTuple):
    """The observations that a fit has ``kept``, and the ``constants`` of its model.

    Some of those come from the observations: ARMA coefficients, and the widths of default priors.
    """

    kept: Mask
    constants: Mapping[str, float]

    @classmethod
    def of(cls, fit: xr.DataTree, kept: Mask) -> "Given":
        recipe = calibration.recipe_of(fit)
        return cls(kept, recipe.plan.parameters.prior.constants if recipe else {})


@dataclass(frozen=True, eq=False)
class Calibrated:
    """A fit and the model that was sampled."""

    fit: xr.DataTree
    recipe: Recipe | None
    given_model: pm.Model | None = None

    @classmethod
    def of(cls, subject: Any, model: pm.Model | None = None, **sampling: Any) -> Self:
        """Take a fit as it is, or make one of a model with these options."""
        if isinstance(subject, pm.Model):
            if model is not None:
                raise FitError("Give a model, or a fit and its model, but not two models.")
            subject, model = calibration.fit(subject, **{"progressbar": False, **sampling}), subject
        require_fit(subject)
        fit = scorable(subject, model)
        if recipe := calibration.recipe_of(fit):
            if model is not None and not calibration.recipe_of(model):
                raise FitError("The fit carries its own model, which is not the one given.")
            return cls(fit, recipe)
        if model is None:
            raise FitError(
                "This fit carries no recipe, so pass the PyMC model that was sampled as well."
            )
        calibrated = cls(fit, None, model)
        calibrated._require_same_model()
        return calibrated

    @cached_property
    def model(self) -> pm.Model:
        return self.recipe.build() if self.recipe else self.given_model

    @cached_property
    def points(self) -> Floats:
        return points_of(self.fit, self.model)

    @cached_property
    def rows(self) -> pd.DataFrame:
        return observation_table(self.fit)

    @property
    def wanted_error(self) -> float:
        """The Monte Carlo error of a log density that is worth further model runs."""
        return ERROR_OF_OUTSIDE if is_outside(self.fit) else WANTED_ERROR

    @property
    def kept(self) -> Mask:
        return fitted_rows(self.fit)

    def fitted_to(self, kept: Mask) -> pm.Model:
        """Return the model of some observations. All such models share their compiled code."""
        if self.recipe:
            return self.recipe.replace(held_out=self.rows.index[~kept]).build()
        with warnings.catch_warnings(action="ignore"), self.model.copy() as model:
            observed = [model[name] for name in scored_names(self.fit)]
            terms = [pm.logp(rv, model.rvs_to_values[rv]).ravel() for rv in observed]
            held_out = pm.Data("held out", ~kept, shape=len(kept))
            pm.Potential("held-out terms", -pt.where(held_out, pt.concatenate(terms), 0.0).sum())
        return model

    def fold_densities(self, unseen: Given, seen: Given) -> list[Any]:
        """Return three graphs that share one solve.

        They are the log densities of two posteriors, and what each observation that only the
        second has ``seen`` adds to the first, given the earlier ones.
        """
        model, kept = self.model, unseen.kept
        if self.recipe is None:
            rest = model.logp([*model.free_RVs, *model.potentials])
            terms = pointwise_terms(model, scored_names(self.fit))
            return [rest + terms[kept].sum(), rest + terms[seen.kept].sum(), terms]

        before, after, added = (
            self._terms(*pair) for pair in ((unseen, kept), (seen, seen.kept), (unseen, seen.kept))
        )
        # A held-out row also informs the kept ones after it. Counting that gives the density given
        # both sides, under every error model alike.
        previous = _last_before(self.recipe.plan, seen.kept & ~kept)
        if (later := np.flatnonzero(kept & ~kept[previous])).size:
            added = added[previous[later]].inc((added - before)[later])
        densities = (
            self._log_prior(given) + terms[given.kept].sum()
            for given, terms in ((unseen, before), (seen, after))
        )
        return [*densities, added]

    def _log_prior(self, given: Given) -> Any:
        constants = pt.as_tensor(np.array([*given.constants.values()]))
        return graph_replace(self.model.varlogp, {self.model["fixed"]: constants})

    def _terms(self, given: Given, seen: Mask) -> Any:
        model = self.model
        recipe = required_recipe(model).replace(held_out=self.rows.index[~given.kept])
        values = model.calibration.population | {n: np.array(x) for n, x in given.constants.items()}
        terms = residuals.terms(recipe, model[EXPECTED], values, seen)
        return model.replace_rvs_by_values([terms])[0]

    def expected(self) -> Any:
        """Return the graph of each observation's expected value."""
        model = self.model
        if self.recipe:
            return model.replace_rvs_by_values([model[EXPECTED]])[0]
        means = [mean(model[name]).ravel() for name in scored_names(self.fit)]
        return model.replace_rvs_by_values([pt.concatenate(means)])[0]

    def _require_same_model(self) -> None:
        if not self.model.observed_RVs:
            return
        terms = pointwise_terms(self.model, scored_names(self.fit))
        (found,) = at_points(self.model, [terms])(self.points[:1, :4])
        require_same_terms(found, log_likelihood(self.fit)[:1, :4])


def _last_before(plan: Plan, among: Mask) -> np.ndarray:
    """Return the last of some rows before each in its chain of errors, or else the row itself."""
    previous = np.arange(len(among))
    for errors, rows in zip(plan.errors.values(), plan.slices.values(), strict=True):
        if errors.chains:
            previous[rows] = rows.start + errors.chains.neighbours(among[rows])[0]
    return previous


def can_bridge(diagnosis: Diagnosis) -> bool:
    """Tell whether draws are a chain. Resampled ones repeat, which would bias a bridge."""
    return diagnosis.exact and diagnosis.method not in ("laplace", "resampled")


def require_same_terms(found: Floats, stored: Floats) -> None:
    if found.shape != stored.shape or not np.allclose(found, stored, rtol=1e-3, atol=1e-3):
        raise FitError(
            "The model does not give the log-likelihood that the fit holds. Pass the model"
            " that was sampled, with the data that it had then."
        )
