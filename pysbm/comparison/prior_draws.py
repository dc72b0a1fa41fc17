"""Draws from the prior of any PyMC model, and the share of it that constraints leave."""

import warnings
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pysbm import calibration
from pysbm.calibration.groups import quiet_pymc
from pysbm.calibration.points import flattened
from pysbm.calibration.results import prior_draws
from pysbm.comparison.bridge import Estimate, log_mean
from pysbm.comparison.calibrated import at_points, points_of
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats

_TRIAL_DRAWS, _SHARE_DRAWS = 1000, 20_000


def require_proper(model: pm.Model) -> None:
    for rv in model.free_RVs:
        if isinstance(rv.owner.op, pm.Flat | pm.HalfFlat):
            raise FitError(
                f"{rv.name} has a flat prior, under which a model has no evidence. Give it a prior"
                " that says which values are plausible."
            )


def possible_points(model: pm.Model, count: int, rng: np.random.Generator) -> Floats:
    """Return those of ``count`` draws from the prior that the constraints allow."""
    points = _prior_points(model, count, rng)
    if not (inside := _allowed(model, points)).any():
        raise FitError(f"None of {count:,} draws from the prior meets the model's constraints.")
    return points[inside]


def _prior_points(model: pm.Model, count: int, rng: np.random.Generator) -> Floats:
    if calibration.recipe_of(model):
        drawn = prior_draws(model, model.free_RVs[:1], count, rng)
        return flattened([drawn[rv.name] for rv in model.free_RVs])
    # PyMC warns of potentials.
    with quiet_pymc(), warnings.catch_warnings(action="ignore", category=UserWarning):
        prior = pm.sample_prior_predictive(
            count,
            model=model,
            var_names=[rv.name for rv in model.free_RVs],
            random_seed=rng,
            compile_kwargs={"mode": "FAST_COMPILE"},
        )
    return points_of(xr.DataTree.from_dict({"posterior": prior["prior"].to_dataset()}), model)[0]


def _allowed(model: pm.Model, points: Floats) -> Any:
    """Tell which draws from the stated priors the model's transforms and constraints allow.

    A constraint is a potential that is either 0 or minus infinity. Others count as likelihood.
    """
    inside = np.isfinite(points).all(axis=1)
    for potential in model.potentials:
        (values,) = at_points(model, [model.logp([potential])])(points[inside][:100])
        if np.isin(values, (0, -np.inf)).all():
            inside &= at_points(model, [model.logp([potential])])(points)[0] > -np.inf
    return inside


def allowed_share(model: pm.Model, rng: np.random.Generator) -> Estimate:
    """Return the log of the prior's own integral, which PyMC does not correct for constraints."""

    def inside(count: int) -> Any:
        return _allowed(model, _prior_points(model, count, rng))

    if calibration.recipe_of(model) or inside(_TRIAL_DRAWS).all():
        return Estimate(0.0, 0.0, np.inf)
    return log_mean(np.where(inside(_SHARE_DRAWS), 0.0, -np.inf))
