"""From a sampler's draws to the groups of a fit, and back, for any PyMC model."""

import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.distributions.moments.means import mean
from pymc.exceptions import UndefinedMomentException

from pysbm.calibration.density import Density
from pysbm.calibration.draws import evaluate_draws
from pysbm.calibration.factory import EXPECTED
from pysbm.calibration.points import free_draws, split, unconstrained
from pysbm.calibration.recipe import give_recipe, recipe_of
from pysbm.calibration.results import complete
from pysbm.calibration.settings import Settings
from pysbm.calibration.storage import library_versions
from pysbm.diagnostics import parameter_draws
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats

_PRIOR_DRAWS = 1000
_UNCOMPILED = {"mode": "FAST_COMPILE"}


@dataclass(frozen=True)
class Chains:
    """Unconstrained draws, by chain, draw and element, with the sampler's statistics."""

    points: Floats
    stats: xr.Dataset

    @classmethod
    def of(cls, points: Floats, columns: Mapping[str, np.ndarray], **attrs: Any) -> Self:
        coords = {"chain": np.arange(points.shape[0]), "draw": np.arange(points.shape[1])}
        variables = {name: (("chain", "draw"), values) for name, values in columns.items()}
        return cls(points, xr.Dataset(variables, coords, attrs))


def as_fit(
    run: Chains,
    density: Density,
    settings: Settings,
    posterior: xr.Dataset | None = None,
    solved: Mapping[str, Floats] | None = None,
) -> xr.DataTree:
    """Make a full fit of a run. Give ``posterior`` if its points are not the model's own."""
    if posterior is None:
        posterior = constrained(run.points, density.shapes, density.model)
    stats = run.stats.assign_attrs(method=settings.method)
    tree = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": stats})
    fit = adopt(tree, density.model, random_seed=settings.seed, solved=solved)
    fit.attrs.update(random_seed=settings.seed, settings=json.dumps(asdict(settings)))
    return fit


def lengthened(fit: xr.DataTree, more: xr.DataTree, settings: Settings) -> xr.DataTree:
    """Put the draws of another run on the same model after those of a fit."""
    failures = sum(run["sample_stats"].attrs["solver_failures"] for run in (fit, more))
    details = max((run["sample_stats"].attrs["failure_details"] for run in (fit, more)), key=len)
    for name, group in dict(fit.children).items():
        if "draw" in group.dims and name != "prior":
            both = xr.concat([group.to_dataset(), more[name].to_dataset()], "draw")
            fit[name] = both.assign_coords(draw=np.arange(both.sizes["draw"]))
    fit["sample_stats"].attrs.update(solver_failures=failures, failure_details=details)
    fit.attrs["settings"] = json.dumps(asdict(settings))
    return fit


def adopt(
    tree: xr.DataTree,
    model: pm.Model,
    *,
    random_seed: int = 0,
    solved: Mapping[str, Floats] | None = None,
) -> xr.DataTree:
    """Make a full fit of the draws from ``pm.sample``, ``pm.sample_smc`` or another sampler.

    The result has what `fit` gives: log-likelihood, predictive and prior draws and, for a pysbm
    model, the recipe by which it predicts and refits. ``tree`` is left as it is. ``solved``
    holds flat draws of Deterministics, such as ``expected``, that need not be solved for again.
    """
    groups = {"posterior": free_draws(tree, model)}
    if "sample_stats" in tree.children:
        groups["sample_stats"] = tree["sample_stats"].to_dataset()
    _require_same_observations(tree, model)
    fit = xr.DataTree.from_dict(groups)
    if (recipe := recipe_of(model)) is None:
        fit = _complete_by_hand(fit, model, random_seed)
    else:
        fit = complete(fit, model, random_seed, solved)
        # Refits must have the unknowns of this fit, so what it sampled is never fixed first.
        staged = [name for name in recipe.in_stages if name in recipe.fixed]
        give_recipe(fit, recipe if staged == recipe.in_stages else recipe.replace(estimated=staged))
    fit.attrs["versions"] = library_versions()
    fit["posterior"].attrs["sampled"] = json.dumps([rv.name for rv in model.free_RVs])
    return fit


def constrained(points: Floats, shapes: list[tuple[int, ...]], model: pm.Model) -> xr.Dataset:
    """Turn unconstrained points, by chain and draw, into draws of the free variables."""
    parts = split(points.reshape(-1, points.shape[-1]), shapes)
    if any(model.rvs_to_transforms.values()):
        variables = model.replace_rvs_by_values(model.free_RVs)
        parts = evaluate_draws(variables, dict(zip(model.value_vars, parts, strict=True)))
    names = [rv.name for rv in model.free_RVs]
    return by_draw(dict(zip(names, parts, strict=True)), model, *points.shape[:2])


def named_values(points: Floats, shapes: list[tuple[int, ...]], model: pm.Model) -> pd.DataFrame:
    """Return the parameters at each of a few points, named as in `parameter_table`."""
    values = dict(zip(model.value_vars, split(points, shapes), strict=True))
    variables = [*model.free_RVs, *(v for v in model.deterministics if v.name != EXPECTED)]
    arrays = evaluate_draws(model.replace_rvs_by_values(variables), values)
    named = {variable.name: array for variable, array in zip(variables, arrays, strict=True)}
    tree = xr.DataTree.from_dict({"posterior": by_draw(named, model, 1, len(points))})
    return pd.DataFrame({name: draws[0] for name, draws in parameter_draws(tree).items()})


def _require_same_observations(tree: xr.DataTree, model: pm.Model) -> None:
    if "observed_data" not in tree.children:
        return
    for name, values in find_observations(model).items():
        sampled = tree["observed_data"].get(name)
        if sampled is None or not np.array_equal(np.ravel(sampled), np.ravel(values)):
            raise FitError(
                f"The model's observations of {name!r} are not those that the draws were fitted"
                " to. Pass the model that was sampled, with the data that it had then."
            )


def _complete_by_hand(fit: xr.DataTree, model: pm.Model, random_seed: int) -> xr.DataTree:
    """Add what a model without a recipe allows. ``expected`` holds each observation's mean."""
    posterior = fit["posterior"].to_dataset()
    observed = {rv.name: rv for rv in model.observed_RVs}
    means = {}
    for name, rv in observed.items():
        with suppress(NotImplementedError, UndefinedMomentException):
            means[name] = mean(rv)
    values = dict(zip(model.value_vars, unconstrained(fit, model), strict=True))

    def group(names: Any, graphs: list) -> xr.Dataset:
        arrays = evaluate_draws(graphs, values) if graphs else []
        sizes = posterior.sizes["chain"], posterior.sizes["draw"]
        dataset = by_draw(dict(zip(names, arrays, strict=True)), model, *sizes)
        return dataset.assign_coords(chain=posterior["chain"], draw=posterior["draw"])

    names = [variable.name for variable in model.deterministics]
    fit["posterior"] = posterior.merge(
        group(names, model.replace_rvs_by_values(model.deterministics))
    )
    if observed:
        fit["log_likelihood"] = group(observed, model.logp(model.observed_RVs, sum=False))
        fit["expected"] = group(means, model.replace_rvs_by_values(list(means.values())))
        fit["observed_data"] = _labelled(find_observations(model), model, ())
    if constants := find_constants(model):
        fit["constant_data"] = _labelled(constants, model, ())
    with quiet_pymc():
        _add_random_draws(fit, model, random_seed)
    return fit


@contextmanager
def quiet_pymc() -> Iterator[None]:
    """Keep PyMC from announcing the variables that it draws."""
    logger = logging.getLogger("pymc")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _add_random_draws(fit: xr.DataTree, model: pm.Model, random_seed: int) -> None:
    options = {"model": model, "random_seed": random_seed, "compile_kwargs": _UNCOMPILED}
    # Flat priors and bare densities cannot be drawn from.
    if model.observed_RVs:
        with suppress(NotImplementedError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The effect of Potentials")
            predictive = pm.sample_posterior_predictive(fit, progressbar=False, **options)
            fit["posterior_predictive"] = predictive["posterior_predictive"].to_dataset()
    if not model.potentials:  # A potential may be part of the prior, and forward draws ignore it.
        with suppress(NotImplementedError):
            names = [rv.name for rv in model.free_RVs]
            prior = pm.sample_prior_predictive(_PRIOR_DRAWS, var_names=names, **options)
            fit["prior"] = prior["prior"].to_dataset()


def by_draw(arrays: Mapping[str, Floats], model: pm.Model, chains: int, draws: int) -> xr.Dataset:
    shaped = {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in arrays.items()}
    dataset = _labelled(shaped, model, ("chain", "draw"))
    return dataset.assign_coords(chain=np.arange(chains), draw=np.arange(draws))


def _labelled(
    arrays: Mapping[str, Floats], model: pm.Model, leading: tuple[str, ...]
) -> xr.Dataset:
    coords, dims = coords_and_dims_for_inferencedata(model)
    return dict_to_dataset(
        arrays,
        coords=coords,
        dims=dims,
        sample_dims=leading,
        skip_event_dims=True,
        check_conventions=False,
    ).drop_attrs()
