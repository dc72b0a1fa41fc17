"""Importance resampling of a fit to another error model or prior, without running the model."""

import json
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pymc as pm
import xarray as xr

from pysbm.calibration import residuals, sampling
from pysbm.calibration.draws import evaluate_draws, flat_draws
from pysbm.calibration.error_models import SYSTEMATIC, ErrorModel
from pysbm.calibration.error_settings import merged, split
from pysbm.calibration.factory import EXPECTED, UNCONSTRAINED
from pysbm.calibration.groups import adopt, by_draw
from pysbm.calibration.importance import FEWEST_EFFECTIVE, Weights, resampled
from pysbm.calibration.random_variables import law_of
from pysbm.calibration.recipe import Recipe, required_recipe
from pysbm.calibration.results import without_solving
from pysbm.calibration.settings import checked_seed, options_of
from pysbm.diagnostics import MAX_PARETO_K, diagnose, require_fit
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats


class ResamplingError(FitError):
    """The draws of a fit cannot stand for the new posterior."""


def resample(
    fit: xr.DataTree,
    *,
    errors: Mapping[str, Any] | str | None = None,
    priors: Mapping[str, Any] | None = None,
    fixed: Mapping[str, float] | None = None,
    refit: bool = False,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Return the fit that another error model or prior would have given, by weighting the draws.

    This serves small changes. It is refused if the Pareto k of the weights exceeds 0.7, or if
    they leave the draws worth fewer than 100.

    Parameters
    ----------
    errors, priors, fixed
        Laid over the settings of the fit. Only the error model's parameters can be fixed anew.
    refit
        Whether to sample the new posterior directly where resampling is refused.

    Examples
    --------
    >>> resample(fit, errors={"family": "student_t"})  # doctest: +SKIP
    """
    require_fit(fit)
    seed = checked_seed(random_seed)
    recipe = changed(required_recipe(fit), errors, priors, fixed)
    try:
        result = _resampled(fit, recipe, seed)
    except ResamplingError as error:
        if not refit:
            advice = "Fit the new model directly, or give refit=True."
            raise ResamplingError(f"{error} {advice}") from None
        options = {n: x for n, x in options_of(fit).items() if n not in ("draws", "attempts")}
        result = sampling.fit(recipe.build(), random_seed=seed, progressbar=progressbar, **options)
        sampling.add_note(result, f"This was sampled directly. {error}")
        return result
    sampling.announce(result, progressbar)
    return result


def changed(recipe: Recipe, errors: Any, priors: Mapping | None, fixed: Mapping | None) -> Recipe:
    """Lay settings over a recipe. ARMA coefficients are fitted again if their order is given."""
    if not (errors or priors or fixed):
        raise FitError("Say what is to change: errors, priors or fixed.")
    new = Recipe(recipe.simulator, recipe.data, priors or {}, fixed or {}, errors=errors or {})
    common, given = split(new.errors)
    old_common, old_own = split(recipe.errors)
    own = {n: merged(merged(old_own.get(n, {}), common), given.get(n, {})) for n in old_own | given}
    reordered: set[str] = set()
    for name, model in recipe.plan.errors.items():
        asked = {
            **common,
            **given.get(recipe.plan.measurements[name].source, {}),
            **given.get(name, {}),
        }
        is_given = model.name_of("ar_1") in new.fixed or model.name_of("ma_1") in new.fixed
        if is_given or asked.keys() & {"arma", "arma_fit", "autocorrelation"}:
            reordered |= set(model.coefficients)
    stale = {*new.priors, *new.fixed, *reordered}
    result = recipe.replace(
        estimated=None,
        errors=merged(old_common, common) | own,
        priors={n: x for n, x in recipe.priors.items() if n not in stale} | dict(new.priors),
        fixed={n: x for n, x in recipe.fixed.items() if n not in stale} | dict(new.fixed),
    )
    # The ARMA parameters that no setting touches stay as they were: estimated first, or sampled.
    staged = [name for name in recipe.in_stages if name not in stale]
    sampled = set(recipe.plan.parameters.sampled) - reordered
    staged += [name for name in result.in_stages if name not in sampled]
    return result.replace(estimated=staged) if staged or result.in_stages else result


def _resampled(fit: xr.DataTree, new: Recipe, seed: int) -> xr.DataTree:
    old, source, rng = required_recipe(fit), diagnose(fit), np.random.default_rng(seed)
    if not source.exact:
        raise ResamplingError("The fit is a Laplace approximation that could not be corrected.")
    _require_same_runs(old, new)
    posterior = fit["posterior"].to_dataset()
    expected = flat_draws(posterior, EXPECTED)
    if set(new.in_stages) - new.fixed.keys():
        new = residuals.fit_coefficients(new, expected.mean(axis=0))
    before, after = old.build(), new.build()
    free = {rv: flat_draws(posterior, rv.name) for rv in before.free_RVs}
    values = _parameters(before, free)
    for name in (prior := new.plan.parameters.prior).names:
        if name not in values:  # A new error parameter: its prior is its proposal.
            values[name] = prior.quantile(name, rng.random(len(expected)))
    shared = old.plan.parameters.prior.names
    ratios = _log_posterior(new, expected, values, shared)
    ratios -= _log_posterior(old, expected, values, shared)

    efficiency = min(np.nan_to_num(source.min_ess) / len(expected), 1.0)
    weights = Weights.of(ratios, max(efficiency, 0.01))
    # Correlation between the draws and unequal weights both cost worth.
    ess = weights.ess * efficiency
    if weights.pareto_k > MAX_PARETO_K or ess < FEWEST_EFFECTIVE:
        raise ResamplingError(
            f"The draws cannot be weighted to the new posterior: Pareto k is {weights.pareto_k:.2f}"
            f" (at most {MAX_PARETO_K} will do), and they are worth {ess:,.0f} independent ones"
            f" (at least {FEWEST_EFFECTIVE})."
        )
    rows = resampled(weights.values, len(expected), rng)
    moved = _free_draws(before, after, {rv: x[rows] for rv, x in free.items()}, values, rows)
    cheap = {variable.name for variable in without_solving(after)}
    names = [variable.name for variable in after.deterministics if variable.name not in cheap]
    attrs = {"method": "resampled", "pareto_k": weights.pareto_k, "importance_ess": ess}
    stats = xr.Dataset(attrs=attrs | {"inherited": json.dumps(source.problems)})
    draws = by_draw(moved, after, source.chains, source.draws)
    tree = xr.DataTree.from_dict({"posterior": draws, "sample_stats": stats})
    solved = {name: flat_draws(posterior, name)[rows] for name in names}
    result = adopt(tree, after, random_seed=seed, solved=solved)
    result.attrs.update(random_seed=seed, settings=fit.attrs.get("settings", "{}"))
    return result


def _require_same_runs(old: Recipe, new: Recipe) -> None:
    """Refuse a change that alters the expected values, or reaches where the draws cannot."""
    ours, theirs = old.plan.parameters.prior, new.plan.parameters.prior
    for name, errors in old.plan.errors.items():
        if _alterations(errors) != _alterations(new.plan.errors[name]):
            raise ResamplingError(f"The change alters the expected values of {name}.")
    free_to_change = {
        name
        for errors in (*old.plan.errors.values(), *new.plan.errors.values())
        for name in errors.parameters
        if not name.startswith((SYSTEMATIC, "sigma_replicate"))
    }
    for name in sorted({*ours.places, *theirs.places}):
        if name not in ours.marginals:
            is_same = ours.constants.get(name, np.nan) == theirs.constants.get(name)
            if not is_same and name not in free_to_change:
                raise ResamplingError(f"Changing {name} needs new runs of the model.")
        elif name not in theirs.marginals:
            raise ResamplingError(f"The fit estimates {name}, and the new model does not.")
        else:
            was, now = ours.marginals[name], theirs.marginals[name]
            is_wider = now.lower < was.lower or now.upper > was.upper
            if is_wider or (name in old.vary and (now.lower, now.upper) != (was.lower, was.upper)):
                raise ResamplingError(
                    f"The range of {name} changes from the {was.lower:g} to {was.upper:g} that the"
                    " draws were made in."
                )


def _alterations(errors: ErrorModel) -> tuple[Any, Any]:
    return errors.systematic or False, errors.replicate_effects


def _parameters(model: pm.Model, free: Mapping[Any, Floats]) -> dict[str, Floats]:
    """Return the draws of everything that has a prior of its own, hidden coordinates too."""
    names, population = (
        required_recipe(model).plan.parameters.prior.names,
        model.calibration.population,
    )
    return dict(zip(names, evaluate_draws([population[n] for n in names], free), strict=True))


def _log_posterior(
    recipe: Recipe, expected: Floats, values: Mapping[str, Floats], names: list[str]
) -> Floats:
    """Return the likelihood and the priors of ``names``, but for what no change can alter."""
    prior = recipe.plan.parameters.prior
    own = {name: values[name] for name in prior.names}
    total = residuals.log_density(recipe, expected, own)[:, recipe.kept].sum(axis=1)
    for name in names:
        marginal, value = prior.marginals[name], values[name]
        with np.errstate(all="ignore"):
            inside = (marginal.lower < value) & (value < marginal.upper)
            total += np.where(inside, prior.kernel(name, value, prior.constants, np), -np.inf)
    return total


def _free_draws(
    before: pm.Model,
    after: pm.Model,
    free: Mapping[Any, Floats],
    values: Mapping[str, Floats],
    rows: np.ndarray,
) -> dict[str, Floats]:
    """Express the same draws in the new model's coordinates, which follow its priors."""
    prior = required_recipe(after).plan.parameters.prior
    moved = {UNCONSTRAINED: prior.points_of({name: values[name][rows] for name in prior.names})}
    for old, new in zip(before.normal_effects, after.normal_effects, strict=True):
        moved[new.raw.name], _ = new.to_raw(old.draws(free), new.resolution.get_value())
    for rv in after.free_RVs:
        if rv.name not in moved:  # Effects on the natural scale.
            was, now = (cast(tuple, law_of(model[rv.name]))[0] for model in (before, after))
            line = was.centre + was.spread * free[before[rv.name]]
            moved[rv.name] = (line - now.centre) / now.spread
    return moved
