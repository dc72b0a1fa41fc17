"""What follows from draws of a model: fitted values, pointwise scores and predictive checks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pysbm.calibration.draws import evaluate_draws, flat_draws
from pysbm.calibration.factory import EXPECTED, OBSERVATION, OBSERVED, UNCONSTRAINED, joined
from pysbm.calibration.hand_built import fitted_by_hand
from pysbm.calibration.plan import Plan
from pysbm.calibration.random_variables import law_of
from pysbm.calibration.recipe import Recipe, give_recipe, recipe_of, required_recipe
from pysbm.errors import FitError, unknown_name
from pysbm.tables.forcing import Floats

PRIOR_DRAWS = 2000
_RUNS_MODEL = ("pysbm.solvers", "pysbm.outside")


def pointwise_log_likelihood(model: pm.Model) -> Any:
    """Return the graph of each observation's log density, given all the others that are fitted.

    Held-out observations have theirs too. Where errors are correlated but not Gaussian, each
    is given only those before it.
    """
    recipe = required_recipe(model)
    plan, kept, population = recipe.plan, recipe.kept, model.calibration.population
    return joined(
        [
            errors.pointwise(model[EXPECTED][rows], errors.own(population, kept[rows]), kept[rows])
            for errors, rows in zip(plan.errors.values(), plan.slices.values(), strict=True)
        ]
    )


def complete(
    tree: xr.DataTree,
    model: pm.Model,
    random_seed: Any = None,
    solved: Mapping[str, Floats] | None = None,
) -> xr.DataTree:
    """Add to draws of a model's free variables all that follows from them.

    That is every Deterministic, and the groups ``log_likelihood``, ``posterior_predictive``,
    ``observed_data``, ``constant_data`` and ``prior``. ``solved`` holds flat draws of
    Deterministics that are known already, such as ``expected``, which spares solving again.
    """
    recipe, rng = required_recipe(model), np.random.default_rng(random_seed)
    plan, posterior = recipe.plan, tree["posterior"].to_dataset()
    shape = (posterior.sizes["chain"], posterior.sizes["draw"])
    free = {rv: flat_draws(posterior, rv.name) for rv in model.free_RVs}
    known = {model[name]: values for name, values in (solved or {}).items()}
    *results, pointwise = evaluate_draws(
        [*model.deterministics, pointwise_log_likelihood(model)], free | known
    )
    draws = dict(zip((v.name for v in model.deterministics), results, strict=True))
    coords = {name: posterior[name].to_numpy() for name in ("chain", "draw")}

    def group(variables: Mapping[str, Floats]) -> xr.Dataset:
        return _labelled(model, variables, shape).assign_coords(coords)

    sequential = any(errors.sequential for errors in plan.errors.values())
    sampled = {rv.name: values for rv, values in free.items()}
    tree["posterior"] = group(draws | sampled).assign_attrs(posterior.attrs)
    tree["log_likelihood"] = group({OBSERVED: pointwise}).assign_attrs(
        correlated=int(recipe.correlated), pointwise="sequential" if sequential else "leave-one-out"
    )
    measured = replicated(recipe, draws[EXPECTED], with_constants(plan, draws), rng)
    tree["posterior_predictive"] = group({OBSERVED: measured})
    tree["observed_data"] = _observed(plan)
    # Without these, PyMC takes the model's data to have changed since the fit.
    constants = {data.name: data.get_value() for data in model.data_vars}
    tree["constant_data"] = xr.Dataset(
        {name: ([f"{name}_dim_0"] * np.ndim(value), value) for name, value in constants.items()}
    )
    prior = prior_draws(model, without_solving(model), PRIOR_DRAWS, rng)
    tree["prior"] = _labelled(model, prior, (1, PRIOR_DRAWS))
    return tree


def prior_predictive(
    model: pm.Model | xr.DataTree, draws: int = 1000, random_seed: Any = None
) -> xr.DataTree:
    """Draw parameters from the prior of a model or fit, and observations from those.

    Returns
    -------
    xarray.DataTree
        With groups ``prior``, ``prior_predictive`` and ``observed_data``; ``fitted`` sets it
        beside the observations. ``attrs["failed_draws"]`` counts the draws that could not be
        solved, whose predictions are NaN.
    """
    recipe, rng = required_recipe(model), np.random.default_rng(random_seed)
    model = model if isinstance(model, pm.Model) else recipe.build()
    prior = prior_draws(model, model.deterministics, checked_count(draws), rng)
    failed = ~np.isfinite(prior[EXPECTED]).all(axis=1)
    prior[EXPECTED][failed] = np.nan
    measured = replicated(recipe, prior[EXPECTED], with_constants(recipe.plan, prior), rng)
    tree = xr.DataTree.from_dict(
        {
            "prior": _labelled(model, prior, (1, draws)),
            "prior_predictive": _labelled(model, {OBSERVED: measured}, (1, draws)),
            "observed_data": _observed(recipe.plan),
        }
    )
    give_recipe(tree, recipe)
    tree.attrs["failed_draws"] = int(failed.sum())
    return tree


def fitted(fit: xr.DataTree, probability: float = 0.9) -> pd.DataFrame:
    """Return the scored observations beside the model's account of them.

    Parameters
    ----------
    fit
        From ``fit``, or from ``prior_predictive``.

    Returns
    -------
    pandas.DataFrame
        The observations' columns, and in their units: ``mean`` and ``median`` of the expected
        value; ``lower`` and ``upper``, which hold a new measurement with this probability; and
        ``expected_lower`` and ``expected_upper``, which leave out the error of measuring it.
    """
    recipe, tails = recipe_of(fit), tail_probabilities(probability)
    if recipe is None:
        return fitted_by_hand(fit, tails)
    rows = recipe.observations
    group = "posterior" if "posterior" in fit.children else "prior"
    expected = flat_draws(fit[group].to_dataset().sel({OBSERVATION: rows.index}), EXPECTED)
    predicted = fit[f"{group}_predictive"].to_dataset().sel({OBSERVATION: rows.index})
    solved = np.isfinite(expected).all(axis=1)
    if not solved.any():
        raise FitError("The model could not be solved at any draw.")
    expected = expected if solved.all() else expected[solved]
    low, median, high = np.quantile(expected, [tails[0], 0.5, tails[1]], axis=0)
    lower, upper = np.quantile(flat_draws(predicted, OBSERVED)[solved], tails, axis=0)
    return rows.assign(
        mean=expected.mean(axis=0),
        lower=lower,
        upper=upper,
        median=median,
        expected_lower=low,
        expected_upper=high,
    )


def residual_variance(fit: xr.DataTree, variable: str | None = None) -> xr.DataArray:
    """Return, by chain and draw, the error variance averaged over one stream's observations."""
    recipe, posterior = required_recipe(fit), fit["posterior"].to_dataset()
    plan = recipe.plan
    variable = next(iter(plan.errors)) if variable is None and len(plan.errors) == 1 else variable
    if variable not in plan.errors:
        raise FitError(unknown_name("variable", str(variable), plan.errors))
    errors, identities = plan.errors[variable], plan.rows.index[plan.slices[variable]]
    expected = flat_draws(posterior.sel({OBSERVATION: identities}), EXPECTED)
    names = [name for name in errors.parameters if name in posterior]
    values = with_constants(plan, {name: flat_draws(posterior, name) for name in names})
    variance = errors.variance(expected, errors.own(values, recipe.kept[plan.slices[variable]]))
    by_draw = np.broadcast_to(variance, expected.shape).mean(axis=1)
    coords = {name: posterior[name] for name in ("chain", "draw")}
    return xr.DataArray(by_draw.reshape(posterior.sizes["chain"], -1), coords, tuple(coords))


def with_constants(plan: Plan, draws: Mapping[str, Floats]) -> dict[str, Any]:
    """Return the fixed values beside these draws, scalars in a column so that they broadcast."""
    columns = {name: v[:, None] if v.ndim == 1 else v for name, v in draws.items()}
    return {**plan.parameters.prior.constants, **columns}


def tail_probabilities(probability: float) -> tuple[float, float]:
    if not 0 < probability < 1:
        raise FitError(f"probability lies between 0 and 1, such as 0.9; got {probability!r}.")
    return (1 - probability) / 2, (1 + probability) / 2


def checked_count(draws: Any) -> int:
    if not isinstance(draws, int | np.integer) or draws < 1:
        raise FitError(f"draws is a positive whole number, not {draws!r}.")
    return int(draws)


def replicated(
    recipe: Recipe, expected: Floats, values: Mapping[str, Any], rng: np.random.Generator
) -> Floats:
    """Return new measurements of the scored rows, given ``with_constants`` of the draws."""
    measured, kept = np.empty_like(expected), recipe.kept
    for errors, rows in zip(recipe.plan.errors.values(), recipe.plan.slices.values(), strict=True):
        measured[:, rows] = errors.replicated(rng, expected[:, rows], values, kept[rows])
    return measured


def without_solving(model: pm.Model) -> list[Any]:
    """Return the Deterministics that need no run of the soil model."""

    def needs_solver(variable: Any) -> bool:
        nodes = (v.owner for v in ancestors([variable], blockers=model.free_RVs) if v.owner)
        return any(type(node.op).__module__.startswith(_RUNS_MODEL) for node in nodes)

    return [v for v in model.deterministics if v.name != EXPECTED and not needs_solver(v)]


def prior_draws(
    model: pm.Model, wanted: Sequence[Any], count: int, rng: np.random.Generator
) -> dict[str, Floats]:
    """Draw in whole arrays what ``pm.sample_prior_predictive`` draws one at a time."""
    prior = model.calibration.recipe.plan.parameters.prior
    if not prior.names:
        raise FitError("The model has no prior to draw from: all its parameters are fixed.")
    free = {model[UNCONSTRAINED]: prior.draw_many(rng, count)}
    for effects in model.free_RVs[1:]:
        if made := law_of(effects):
            free[effects] = made[0].draw(rng, evaluate_draws(made[1], free))
            continue
        mean, sd = evaluate_draws(effects.owner.op.dist_params(effects.owner), free)
        free[effects] = rng.normal(mean, sd, (count, *effects.type.shape))
    draws = dict(zip(wanted, evaluate_draws(wanted, free), strict=True)) | free
    return {variable.name: values for variable, values in draws.items()}


def _labelled(model: pm.Model, draws: Mapping[str, Floats], shape: tuple[int, int]) -> xr.Dataset:
    variables = {}
    for name, values in draws.items():
        dims = model.named_vars_to_dims.get(name) or [f"{name}_dim_0"] * (values.ndim - 1)
        variables[name] = (("chain", "draw", *dims), values.reshape(*shape, *values.shape[1:]))
    dims = {dim for dims, _ in variables.values() for dim in dims if dim in model.coords}
    coords = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    return xr.Dataset(variables, coords | {dim: _labels(model.coords[dim]) for dim in dims})


def _labels(values: Sequence[Any]) -> np.ndarray:
    return pd.Index(values).to_numpy()


def _observed(plan: Plan) -> xr.Dataset:
    values = {OBSERVED: (OBSERVATION, plan.rows["value"].to_numpy(float))}
    return xr.Dataset(values, {OBSERVATION: _labels(plan.rows.index)})
