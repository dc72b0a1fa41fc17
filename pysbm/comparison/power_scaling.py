"""How far a posterior moves when its prior or likelihood is raised to a power, through ArviZ."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pysbm import calibration
from pysbm.comparison.pointwise import expected_draws, fitted_rows, log_likelihood
from pysbm.diagnostics import diagnose
from pysbm.tables.forcing import Floats

_FEWEST_DRAWS = 100


def sensitivities(fit: xr.DataTree, model: Any, draws: Mapping[str, Floats]) -> dict[str, Any]:
    """Return each parameter's ``prior_sensitivity`` and ``likelihood_sensitivity``, or NaN."""
    from arviz_stats import psense

    values = np.stack(list(draws.values()), axis=-1)
    posterior = xr.Dataset({"x": (("chain", "draw", "parameter"), values)})
    found: dict[str, Any] = {}
    for kind, terms in (("prior", _log_prior(fit, model, draws)), ("likelihood", _joint(fit))):
        name = f"{kind}_sensitivity"
        if terms is None or terms.size < _FEWEST_DRAWS or not diagnose(fit).exact:
            found[name] = np.nan
        elif np.ptp(terms) < 1e-9:  # A uniform prior stays as it is under any power.
            found[name] = 0.0
        else:
            scaled = xr.Dataset({"sum": (("chain", "draw"), terms.reshape(values.shape[:2]))})
            tree = xr.DataTree.from_dict({"posterior": posterior, f"log_{kind}": scaled})
            with warnings.catch_warnings(action="ignore"):  # Of constants, and of ArviZ's own code.
                found[name] = psense(tree, group=kind)["x"].to_numpy()
    return found


def _log_prior(fit: xr.DataTree, model: Any, draws: Mapping[str, Floats]) -> Any:
    """Sum the priors that were chosen. Those of effects belong to the model's structure."""
    if recipe := calibration.recipe_of(fit):
        parameters = recipe.plan.parameters
        prior = parameters.prior
        own = {name: draws[parameters.reported_name(name)] for name in parameters.sampled}
        return sum(prior.kernel(n, x, prior.constants, np) + 0 * x for n, x in own.items())
    if model is not None:
        from pytensor.graph.traversal import ancestors

        from pysbm.comparison.calibrated import at_points, points_of

        free = set(model.free_RVs)
        top = [rv for rv in model.free_RVs if free.isdisjoint(ancestors(rv.owner.inputs))]
        return at_points(model, [model.logp(top, jacobian=False)])(points_of(fit, model))[0]
    if "log_prior" in fit.children:
        terms = (x.transpose("chain", "draw", ...) for x in fit["log_prior"].dataset.values())
        return sum(x.sum(x.dims[2:]).to_numpy() for x in terms)
    return None


def _joint(fit: xr.DataTree) -> Floats | None:
    if "log_likelihood" not in fit.children:
        return None
    recipe = calibration.recipe_of(fit)
    if recipe is None or not recipe.correlated:
        return log_likelihood(fit)[..., fitted_rows(fit)].sum(axis=-1)
    # The stored terms may each be given both neighbours, and so not add up.
    from pysbm.calibration import residuals

    posterior, expected = fit["posterior"].dataset, expected_draws(fit)
    assert expected is not None
    names = {name for errors in recipe.plan.errors.values() for name in errors.parameters}
    values = {name: posterior[name].to_numpy().ravel() for name in names if name in posterior}
    terms = residuals.log_density(recipe, expected.reshape(-1, expected.shape[-1]), values)
    return terms[:, recipe.kept].sum(axis=1)
