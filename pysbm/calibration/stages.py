"""The first two steps of fitting a model whose errors follow an ARMA process.

Sampled with everything else, ARMA coefficients can take over what the model fails to explain, and
then what it could. So the model is first fitted with independent errors, the coefficients are
fitted to its residuals, and they are then held fixed (doi:10.5194/gmd-11-1199-2018).
"""

from dataclasses import replace

import numpy as np
import pymc as pm

from pysbm.calibration import modes
from pysbm.calibration.density import Density
from pysbm.calibration.dependence import Arma
from pysbm.calibration.recipe import Recipe, recipe_of, required_recipe
from pysbm.calibration.residuals import fit_coefficients
from pysbm.calibration.runs import Runner
from pysbm.calibration.settings import Job
from pysbm.calibration.warm_up import warmed_up
from pysbm.tables.forcing import Floats

_STARTS = 4


def settled(model: pm.Model, seed: int = 0) -> pm.Model:
    """Return the model that `fit` samples: with any ARMA coefficients estimated, and fixed."""
    if (first := first_stage(model)) is model:
        return model
    return second_stage(Density(first), Job({}, chains=1, seed=seed, cores=1))


def first_stage(model: pm.Model) -> pm.Model:
    """Return the model with independent errors, or itself if it is not fitted in stages."""
    recipe = recipe_of(model)
    if recipe is None or not (names := recipe.in_stages):
        return model
    fixed = {**recipe.fixed, **dict.fromkeys(names, 0.0)}
    return recipe.replace(fixed=fixed, estimated=names).build()


def second_stage(first: Density, job: Job) -> pm.Model:
    """Return the model with the coefficients that suit the first stage's residuals."""
    return fit_coefficients(required_recipe(first.model), _centre(first, job)).build()


def _centre(density: Density, job: Job) -> Floats:
    """Return the expected values at about the posterior mean."""
    if not density.differentiable:
        walkers, _ = warmed_up(density, replace(job, given={}, chains=1, start=None))
        return walkers.state.expected.mean(axis=0)
    given = {"starts": _STARTS} if job.start is None else {}
    best = modes.for_job(density, replace(job, given=given))[0]
    runs = Runner(density)(np.array([best.normal.centre, best.point]))
    return runs.expected[runs.failed.argmin()]


def described(recipe: Recipe) -> str:
    values = [
        f"{errors.name_of(name)} = {value:.3g}"
        for errors in recipe.plan.errors.values()
        if isinstance(arma := errors.chains, Arma) and {*errors.coefficients} & {*recipe.in_stages}
        for name, value in zip(
            arma.names,
            arma.coefficients({n: recipe.fixed[errors.name_of(n)] for n in arma.parameters}),
            strict=True,
        )
    ]
    return (
        "The ARMA coefficients were fitted to the residuals of a first fit with independent errors,"
        f" and then held fixed: {', '.join(values)}."
    )
