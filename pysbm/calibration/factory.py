"""Building the PyMC model of a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import NDArray

from pysbm.calibration.centring import NormalEffects
from pysbm.calibration.error_models import ErrorModel
from pysbm.calibration.hierarchy import groups_of
from pysbm.calibration.measurements import REPLICATE, RUN
from pysbm.calibration.noise import Values
from pysbm.calibration.plan import Plan
from pysbm.calibration.random_variables import random_vector
from pysbm.errors import ModelError
from pysbm.solvers.runs import Varying
from pysbm.system.expressions import evaluate, names_in
from pysbm.tables.forcing import Floats

UNCONSTRAINED, EXPECTED, OBSERVED, OBSERVATION = "unconstrained", "expected", "y", "observation"


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The law of all observations.

    Its inputs are the mask of kept rows, then for each stream the expected values, and
    what its error model calls its ``own``, which ``names`` lists.
    """

    errors: Mapping[str, ErrorModel]
    slices: Mapping[str, slice]
    names: Mapping[str, Sequence[str]]

    def _streams(self, inputs: Sequence[Any]) -> list[tuple[ErrorModel, Any, dict[str, Any]]]:
        given = iter(inputs[1:])
        return [
            (model, next(given), {name: next(given) for name in self.names[variable]})
            for variable, model in self.errors.items()
        ]

    def log_density(self, value: Any, inputs: Sequence[Any]) -> Any:
        terms, streams = [], self._streams(inputs)
        for rows, (model, mean, own) in zip(self.slices.values(), streams, strict=True):
            seen, kept = (whole[rows] if streams[1:] else whole for whole in (value, inputs[0]))
            # What cannot be scored at a held-out row must not reach the gradient.
            terms.append(model.log_density(seen, pt.where(kept, mean, seen), own))
        return pt.where(inputs[0], joined(terms), 0.0)

    def draw(self, rng: np.random.Generator, inputs: Sequence[Any]) -> Floats:
        streams = self._streams(inputs)
        return np.concatenate([model.draw(rng, mean, own) for model, mean, own in streams])


def joined(vectors: Sequence[Any]) -> Any:
    return pt.concatenate(vectors) if len(vectors) > 1 else vectors[0]


def assemble(plan: Plan, kept: NDArray[np.bool_]) -> tuple[pm.Model, dict[str, Any]]:
    """Return the model, and the population value of each parameter in it."""
    with pm.Model(coords={OBSERVATION: plan.rows.index}, check_bounds=False, model=None) as model:
        model.normal_effects = []
        vector, population = _add_prior(plan)
        values = _add_hierarchy(plan, population)
        # The solver picks from the one vector, which spares the graph a node for each scalar.
        packed = {
            name: Varying(vector, np.full(len(plan.simulation.periods), place))
            for name, place in plan.parameters.prior.places.items()
            if name not in plan.parameters.effects
        }
        results = plan.solve(plan.simulation, values | packed | plan.start_pools(values, pt))
        for name in sorted(results.start.keys() & {"initial_input", "input_scale"}):
            per_period = results.start[name][plan.simulation.periods["run"].to_numpy()]
            _report(name, per_period, {"site", "series"}, plan)

        inputs = [pm.Data("scored", kept, shape=len(kept))]
        expected, names = [], {}
        for variable, mean in zip(plan.errors, plan.simulation.expected(results, pt), strict=True):
            errors = plan.errors[variable]
            own = errors.picked(population)
            mean = errors.as_measured(
                pt.specify_shape(pt.as_tensor(mean), len(errors.observed)), own
            )
            if errors.replicate_effects:
                mean = errors.with_effects(mean, _replicate_effects(plan, variable, own), pt)
            for name, array in errors.arrays(kept[plan.slices[variable]]).items():
                own[name] = pm.Data(_unused(f"{name} of {variable}"), array)
            expected.append(mean)
            inputs += [mean, *own.values()]
            names[variable] = list(own)
        pm.Deterministic(_unused(EXPECTED), joined(expected), dims=OBSERVATION)
        law = Likelihood(plan.errors, plan.slices, names)
        values_seen = plan.rows["value"].to_numpy(float)
        model.register_rv(
            random_vector(law, len(kept), *inputs, elementwise=True),
            _unused(OBSERVED),
            observed=pm.Data("observed values", values_seen, shape=len(kept)),
            dims=(OBSERVATION,),
        )
    return model, population


def _add_prior(plan: Plan) -> tuple[Any, dict[str, Any]]:
    """Return the population values as one vector, and by name."""
    prior, model = plan.parameters.prior, pm.modelcontext(None)
    constants = pm.Data("fixed", np.array([*prior.constants.values()]), shape=len(prior.constants))
    point = np.empty(0)
    if prior.names:
        model.add_coord("parameter", prior.names)
        variable = random_vector(prior, len(prior.names), constants, elementwise=False)
        point = model.register_rv(variable, UNCONSTRAINED, dims=("parameter",))
    vector = prior.constrain(point, constants)
    population = {name: vector[place] for name, place in prior.places.items()}
    # Taken from the data itself, fixed ARMA coefficients stay out of the gradient.
    for name in (name for errors in plan.errors.values() for name in errors.coefficients):
        if name in prior.constants:
            population[name] = constants[list(prior.constants).index(name)]
    for name in plan.parameters.sampled:
        reported = _unused(plan.parameters.reported_name(name))
        population[name] = pm.Deterministic(reported, population[name])
    return vector, population


def _add_hierarchy(plan: Plan, population: Values) -> dict[str, Any]:
    """Add the effects and all that derives from the parameters. Return every value."""
    parameters, summed = plan.parameters, {}
    for name, effects in parameters.effects.items():
        summed[name], by_term = effects.add_to_model(plan.simulation.periods, population)
        for term, effect in by_term.items():
            pm.Deterministic(_unused(term.name("effect")), effect, dims=_dim(term.dim, term.levels))
    values = parameters.by_period(population, plan.local, summed, pt)
    for name in parameters.effects:
        _report(name, values[name], parameters.columns[name], plan)
    for name, expression in {**plan.simulator.derived, **plan.start.formulas}.items():
        columns = parameters.columns_of(names_in(expression))
        _report(name, evaluate(expression, values, pt), columns, plan)
    return values


def _report(name: str, value: Any, columns: set[str], plan: Plan) -> None:
    """Add a value by period as a Deterministic, with an axis for each column that decides it."""
    periods, value = plan.simulation.periods, pt.as_tensor(value)
    if "site" in columns:
        columns = columns & {"site", "series", "year"}
    ordered = [c for c in periods if c in columns and periods[c].nunique() > 1]
    if not ordered:
        pm.Deterministic(_unused(name), value[0] if value.ndim else value)
        return
    index, labels = groups_of(periods, ordered)
    value = value[np.unique(index, return_index=True)[1]]
    axes = {column: groups_of(periods, [column])[1] for column in ordered}
    shape = [len(levels) for levels in axes.values()]
    if np.prod(shape) != len(labels):
        axes, shape = {"_".join(ordered): labels}, [len(labels)]
    dims = [_dim(*axis) for axis in axes.items()]
    pm.Deterministic(_unused(name), value.reshape(shape), dims=dims)


def _replicate_effects(plan: Plan, variable: str, own: Values) -> Any:
    errors = plan.errors[variable]
    name, count = errors.name_of("replicate_effect"), len(errors.replicates)
    sd, each = own["sigma_replicate"], len(errors.observed) / count
    # Ten correlated errors tell about as much of a lasting effect as one.
    blur = min(each, 10) ** 0.5 if errors.correlated else 1.0
    effects = NormalEffects.add(name, sd, count, errors.usual_effect, each, blur=blur).values
    for rows in plan.used.values():
        setters = rows.loc[rows["variable"] == plan.measurements[variable].source, REPLICATE]
        if (has_set := errors.replicates.isin(pd.MultiIndex.from_frame(setters))).any():
            # A start that is the mean of these replicates holds the mean of their effects.
            by = ["site"] if plan.start.shared else RUN
            start, _ = groups_of(errors.replicates.to_frame(index=False), by)
            shares = has_set / np.bincount(start, has_set).clip(1)[start]
            effects -= pt.zeros(start.max() + 1)[start].inc(shares * effects)[start]
    labels = pd.Index([":".join(filter(None, replicate)) for replicate in errors.replicates])
    dim = _dim(errors.name_of("replicate"), labels)
    return pm.Deterministic(_unused(name), effects, dims=dim)[errors.replicate]


def _dim(name: str, labels: pd.Index) -> str:
    model = pm.modelcontext(None)
    if name in model.coords and list(model.coords[name]) != list(labels):
        return _dim(f"{name}_", labels)
    if name not in model.coords:
        model.add_coord(_unused(name), list(labels))
    return name


def _unused(name: str) -> str:
    model = pm.modelcontext(None)
    if name in model.named_vars or name in model.coords or name in ("chain", "draw"):
        raise ModelError(f"The fit needs the name {name!r} twice. Rename the parameter or column.")
    if "/" in name:
        raise ModelError(f"{name!r} cannot be stored in a fit. Rename it without the slash.")
    return name
