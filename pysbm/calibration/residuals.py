"""The error model on its own, given expected values: nothing here runs the soil model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pytensor.tensor as pt
from scipy import optimize

from pysbm.calibration.dependence import Mask
from pysbm.calibration.draws import compile_draws, evaluate_draws
from pysbm.calibration.factory import joined
from pysbm.calibration.region import Limits
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed

if TYPE_CHECKING:
    from pysbm.calibration.recipe import Recipe

# The first stage's misfit must not pass for a random walk.
_LARGEST_PARTIAL = 0.995
# The logits of the first partial and of all others: a short memory, and a long one under noise.
_STARTS = ((1.1, 0.0), (3.7, -0.85))


def terms(recipe: "Recipe", expected: Any, values: Mapping[str, Any], seen: Mask) -> Any:
    """Return the graph of each row's log density, given the earlier rows that are ``seen``."""
    parts, kept = [], recipe.kept
    for errors, rows in zip(recipe.plan.errors.values(), recipe.plan.slices.values(), strict=True):
        links = errors.chains.links(seen[rows]) if errors.chains else {}
        own = errors.own(values, kept[rows]) | links
        parts.append(errors.log_density(pt.as_tensor(errors.observed), expected[rows], own))
    return joined(parts)


def log_density(
    recipe: "Recipe", expected: Floats, values: Mapping[str, Any], kept: Mask | None = None
) -> Floats:
    """Return, by draw and row, the log density of each observation given earlier kept ones.

    Parameters
    ----------
    expected
        By draw and row, as in a fit's posterior.
    values
        The sampled error parameters, each a number or one value per draw. Any other overrides a
        fixed one.
    kept
        The rows to condition on; by default those that the recipe fits. The terms of these rows
        add up to their joint density. Seasonal scales always come from the recipe's own rows.
    """
    plan, count = recipe.plan, len(expected)
    given = {**plan.parameters.prior.constants, **values}
    names = [*dict.fromkeys(name for errors in plan.errors.values() for name in errors.parameters)]
    if lacking := [name for name in names if name not in given]:
        raise FitError(f"The error model needs values of {listed(lacking)}.")
    inputs, curve = {name: pt.dscalar() for name in names}, pt.vector(shape=expected.shape[1:])
    graph = terms(recipe, curve, inputs, recipe.kept if kept is None else kept)
    draws = {inputs[name]: np.broadcast_to(np.ravel(given[name]), count) for name in names}
    return evaluate_draws([graph], {curve: expected, **draws})[0]


def fit_coefficients(recipe: "Recipe", expected: Floats) -> "Recipe":
    """Fix the parameters ``in_stages`` where they best describe the errors about ``expected``.

    The posterior given the kept rows is maximised over them, and over the stream's error sizes.
    """
    if not np.isfinite(expected).all():
        raise FitError("ARMA coefficients cannot be fitted where the model was not solved.")
    names = recipe.in_stages
    found: dict[str, float] = {}
    free = recipe.replace(fixed={n: x for n, x in recipe.fixed.items() if n not in names})
    for variable, errors in free.plan.errors.items():
        if set(errors.coefficients) & set(names):
            found |= _best(free, variable, expected[free.plan.slices[variable]])
    return recipe.replace(fixed={**recipe.fixed, **{n: found[n] for n in names}}, estimated=names)


def _best(recipe: "Recipe", variable: str, expected: Floats) -> dict[str, float]:
    errors, prior = recipe.plan.errors[variable], recipe.plan.parameters.prior
    kept = recipe.kept[recipe.plan.slices[variable]]
    names = [name for name in errors.parameters if name in prior.marginals]
    partials = [name for name in names if name in errors.coefficients]

    def values_at(point: Any, xp: Any) -> dict[str, Any]:
        values = {}
        for place, name in enumerate(names):
            lower, upper = prior.marginals[name].lower, prior.marginals[name].upper
            if name in partials:
                lower, upper = np.clip([lower, upper], -_LARGEST_PARTIAL, _LARGEST_PARTIAL)
            limits = Limits.between(lower, upper)
            centre = limits.link({}, np).to_line(prior.quantile(name, np.array(0.5)))
            values[name], _ = limits.link({}, xp).to_value(centre + point[place])
        return values

    point = pt.vector(shape=(len(names),))
    values = values_at(point, pt)
    own = errors.own({**prior.constants, **values}, kept)
    total = errors.log_density(pt.as_tensor(errors.observed), expected, own)[kept.nonzero()].sum()
    total += sum(prior.kernel(name, values[name], prior.constants, pt) for name in names)
    evaluate = compile_draws([-total / max(kept.sum(), 1)], [point])
    step, axes = 1e-6, np.eye(len(names))
    nudges = step * np.vstack([0 * axes[0], axes, -axes])

    def cost(x: Floats) -> tuple[float, Floats]:
        costs = np.fmin(evaluate(x + nudges)[0], 1e100)
        up, down = costs[1:].reshape(2, -1)
        return costs[0], (up - down) / (2 * step)

    starts = (
        [first if name == partials[0] else rest * (name in partials) for name in names]
        for first, rest in _STARTS
    )
    results = [optimize.minimize(cost, start, jac=True, tol=1e-7) for start in starts]
    best = values_at(min(results, key=lambda result: result.fun).x, np)
    return {name: float(best[name]) for name in partials}
