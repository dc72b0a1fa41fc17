"""A posterior in which a polynomial, fitted to the runs so far, stands in for the simulator."""

from collections.abc import Callable
from itertools import combinations_with_replacement, pairwise
from math import comb, prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pysbm.calibration.density import Density
from pysbm.calibration.draws import compile_draws
from pysbm.calibration.error_models import SYSTEMATIC
from pysbm.calibration.factory import EXPECTED, OBSERVED
from pysbm.calibration.hierarchy import groups_of
from pysbm.calibration.plan import Plan
from pysbm.calibration.points import flattened, split
from pysbm.calibration.random_variables import law_of
from pysbm.calibration.recipe import required_recipe
from pysbm.tables.forcing import Floats

# Quadratics are worth many terms, and cubics and quartics only a few.
_MOST_TERMS = {1: np.inf, 2: 900, 3: 220, 4: 130}
_RUNS_PER_TERM, _RIDGE = 2.0, 1e-9


def likelihood_given(model: pm.Model, expected: Any) -> Any:
    """Return the log-likelihood in the model's value variables, but for these expected values."""
    made = law_of(model[OBSERVED])
    assert made is not None
    law, inputs = made
    upstream, streams = (
        set(ancestors([model[EXPECTED]])),
        iter(required_recipe(model).plan.slices.values()),
    )
    inputs = [expected[next(streams)] if x.ndim and x in upstream else x for x in inputs]
    terms = law.log_density(model.rvs_to_values[model[OBSERVED]], inputs)
    return model.replace_rvs_by_values([terms.sum()])[0]


class Emulator:
    """The exact prior and error model, around polynomials for the expected values.

    The polynomials are in the logarithms of the parameters, where the products that data fix are
    straight lines. Each gives an expected value, or its logarithm if that fits better. Where the
    parameters vary by groups of sites, it reads only its own group's, and so affords more terms.
    """

    def __init__(self, density: Density) -> None:
        model, self._shapes = density.model, density.shapes
        inputs, self._rows = _inputs(density)
        self._inputs, size = compile_draws([inputs], model.value_vars), inputs.type.shape[1]
        degree = max(n for n, most in _MOST_TERMS.items() if comb(size + n, n) <= most)
        # Each term is a product of inputs, of which the first is 1. Lower degrees come first.
        self._factors = np.array([*combinations_with_replacement(range(size + 1), degree)])
        self._sizes = [comb(size + n, n) for n in range(1, degree + 1)]
        outputs = len(required_recipe(model).kept)
        shapes = [
            inputs.type.shape,
            inputs.type.shape,
            (outputs, len(self._factors)),
            (outputs,),
            (),
        ]
        self._fitted = [pytensor.shared(np.ones(shape), shape=shape) for shape in shapes]
        centre, spread, weights, on_logs, power = self._fitted
        scaled = pt.concatenate([np.ones((len(self._rows), 1)), (inputs - centre) / spread], axis=1)
        terms: Any = prod(scaled[:, column] for column in self._factors.T)
        # The weights are stored group after group.
        ends = pairwise(np.cumsum([0, *map(len, self._rows)]).tolist())
        values = pt.concatenate([weights[a:b] @ terms[n] for n, (a, b) in enumerate(ends)])
        values = values[np.argsort(np.concatenate(self._rows))]
        expected = on_logs * pt.exp(on_logs * values) + (1 - on_logs) * values
        logp = model.varlogp + power * likelihood_given(model, expected)
        # Compiling pays where the simulator is fast enough for the emulator's time to matter.
        self.with_gradients = (
            Density(model, logp).with_gradients
            if density.is_costly
            else self._uncompiled(logp, model)
        )

    @property
    def runs_wanted(self) -> int:
        """How many runs a fit of all the terms needs."""
        return int(_RUNS_PER_TERM * len(self._factors))

    def fit(self, points: Floats, expected: Floats, weights: Floats, power: float) -> None:
        """Fit by weighted least squares, to the highest degree that so many runs support."""
        [inputs] = self._inputs(*split(points, self._shapes))
        centre = np.average(inputs, axis=0, weights=weights)
        spread = np.sqrt(np.average((inputs - centre) ** 2, axis=0, weights=weights)) + 1e-12
        fits = [
            self._polynomials(own, expected[:, rows], weights)
            for own, rows in zip(
                ((inputs - centre) / spread).swapaxes(0, 1), self._rows, strict=True
            )
        ]
        coefficients, on_logs = map(np.concatenate, zip(*fits, strict=True))
        on_logs = on_logs[np.argsort(np.concatenate(self._rows))]
        for shared, value in zip(
            self._fitted, (centre, spread, coefficients, on_logs, power), strict=True
        ):
            shared.set_value(np.asarray(value, float))

    def _polynomials(self, scaled: Floats, expected: Floats, weights: Floats) -> tuple[Floats, Any]:
        """Return the coefficients for each expected value, and whether they give its logarithm."""
        used = max(
            n for n in self._sizes if n == self._sizes[0] or n * _RUNS_PER_TERM <= weights.sum()
        )
        scaled = np.column_stack([np.ones(len(scaled)), scaled])
        terms = scaled[:, self._factors[:used]].prod(axis=2)
        weighted = terms.T * weights
        solver = np.linalg.solve(weighted @ terms + _RIDGE * len(scaled) * np.eye(used), weighted)
        positive = (expected > 0).all(axis=0)
        plain, logged = solver @ expected, solver @ np.log(np.where(positive, expected, 1.0))
        with np.errstate(over="ignore"):
            fits = terms @ plain, np.exp(terms @ logged)
        misfits = [weights @ np.abs(values - expected) for values in fits]
        on_logs = positive & (misfits[1] < misfits[0])
        coefficients = np.zeros((expected.shape[1], len(self._factors)))
        coefficients[:, :used] = np.where(on_logs, logged, plain).T
        return coefficients, on_logs

    def _uncompiled(self, logp: Any, model: pm.Model) -> Callable[[Floats], tuple[Floats, Floats]]:
        gradients = pytensor.grad(logp, model.value_vars, disconnected_inputs="ignore")
        function = compile_draws([logp, *gradients], model.value_vars)

        def with_gradients(points: Floats) -> tuple[Floats, Floats]:
            values, *parts = function(*split(points, self._shapes))
            slopes = flattened(parts)
            is_finite = np.isfinite(values) & np.isfinite(slopes).all(axis=1)
            return np.where(is_finite, values, -np.inf), np.where(is_finite[:, None], slopes, 0)

        return with_gradients


def _inputs(density: Density) -> tuple[Any, list[np.ndarray]]:
    """Return a row of inputs for each group of observations, and the observations of each."""
    model = density.model
    plan = required_recipe(model).plan
    parts = [
        pt.log(model[name]) if marginal.lower >= 0 else model[name]
        for name, marginal in plan.parameters.prior.marginals.items()
        if name in plan.model_parameters or name.startswith(SYSTEMATIC)
    ]
    parts += [
        model[errors.name_of("replicate_effect")]
        for errors in plan.errors.values()
        if errors.replicate_effects
    ]
    rows = _groups(plan)
    if parts and 1 < len(rows) <= density.size:
        columns = [pt.broadcast_to(x, (len(rows),)) for x in parts]
        [matrix] = model.replace_rvs_by_values([pt.stack(columns, axis=1)])
        return pt.specify_shape(matrix, (len(rows), len(parts))), rows
    rows = [np.arange(len(plan.rows))]
    if parts:
        [vector] = model.replace_rvs_by_values([pt.concatenate([x.ravel() for x in parts])])
        middle = split(density.frame.centre[None], density.shapes)
        size = compile_draws([vector], model.value_vars)(*middle)[0].size
        if size <= density.size:
            return pt.specify_shape(vector, size)[None], rows
    # Crossed effects and slopes give more values than there are unknowns.
    vector = pt.concatenate([value.ravel() for value in model.value_vars])
    return pt.specify_shape(vector, density.size)[None], rows


def _groups(plan: Plan) -> list[np.ndarray]:
    """Divide the observations by the one grouping of sites that parameters vary by, if any."""
    parameters, periods = plan.parameters, plan.simulation.periods
    columns = [*parameters.columns_of(parameters.effects)]
    has_replicates = any(errors.replicate_effects for errors in plan.errors.values())
    if len(columns) != 1 or columns[0] in ("year", "series") or has_replicates:
        return []
    index, labels = groups_of(periods, columns)
    group = plan.rows["site"].map(dict(zip(periods["site"], index, strict=True))).to_numpy()
    return [np.flatnonzero(group == number) for number in range(len(labels))]
