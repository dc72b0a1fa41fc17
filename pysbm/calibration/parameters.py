"""Which parameters are sampled, fixed or varying, and their value in each period of each run."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import sympy

from pysbm.calibration.hierarchy import Effects, Variation
from pysbm.calibration.joint_prior import JointPrior
from pysbm.calibration.noise import Values
from pysbm.calibration.priors import Marginal, to_prior
from pysbm.calibration.region import Order
from pysbm.calibration.truncated_effects import TruncatedEffects
from pysbm.errors import ModelError, Problems
from pysbm.system.expressions import names_in, symbol
from pysbm.system.quantities import Parameter
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed

# The usual difference between groups on a log or logit scale: a factor of about 1.6.
_USUAL_EFFECT = 0.5


class Parameters:
    """All parameters of a calibration.

    Parameters
    ----------
    local
        Values that the tables fix, for each period.
    observations
        How many are scored.
    stretchable
        The parameters whose priors the observed values scale.

    Attributes
    ----------
    sampled
        Those to report, which leaves out the sampler's auxiliary coordinates.
    columns
        For each parameter that differs between periods, the columns that decide its value.
    """

    def __init__(
        self,
        declared: Mapping[str, Parameter],
        priors: Mapping[str, Any],
        fixed: Mapping[str, float],
        local: Mapping[str, Floats],
        variations: Mapping[str, Variation],
        periods: pd.DataFrame,
        observations: int,
        stretchable: Collection[str] = (),
    ) -> None:
        problems = Problems()
        marginals, constants = _sort_out(declared, priors, fixed, local, problems)
        self.effects: dict[str, Effects] = {}
        for name, how in variations.items():
            with problems.noted(f"vary[{name!r}]"):
                if name in constants or name in local:
                    raise ModelError("To vary, a parameter needs a prior and must not be fixed.")
                if name in marginals and how.natural:
                    self.effects[name] = TruncatedEffects(name, how, periods, marginals[name])
                elif name in marginals:
                    size = _usual_effect(marginals[name], declared[name])
                    share = observations / len(variations)
                    self.effects[name] = Effects(name, how, periods, share, size)
        above = {n: p for effects in self.effects.values() for n, p in effects.parameters.items()}
        hidden = {n: p for effects in self.effects.values() for n, p in effects.auxiliary.items()}
        if clash := declared.keys() & {*above, *hidden}:
            problems.add(f"The hierarchy needs the name {listed(sorted(clash))}, which is taken.")
        hyperpriors, more_constants = _sort_out(above | hidden, priors, fixed, {}, problems)
        constants |= more_constants
        conditions = _conditions({**declared, **above}, constants, local, periods, problems)
        problems.raise_all()

        # What varies comes last, so that it carries the bounds it shares with what does not.
        order = sorted(
            _bounds_first(declared, marginals),
            key=lambda name: len(variations[name].columns) if name in variations else 0,
        )
        self.sampled = [*marginals, *(name for name in hyperpriors if name not in hidden)]
        first = ~periods.duplicated(["site", "series"]).to_numpy()
        self.prior = JointPrior(
            hyperpriors | {name: marginals[name] for name in order},
            conditions,
            constants,
            {name: values[first] for name, values in local.items()},
            {name: effects.shift for name, effects in self.effects.items() if effects.terms},
            stretchable,
        )
        for wall in self.prior.walls:
            if varying := sorted(wall.names & self.effects.keys()):
                raise ModelError(
                    f"{listed(varying)} cannot vary, as {wall} cannot be solved for it."
                )
        self.columns = {name: _deciders(values, periods) for name, values in local.items()}
        for name in (name for name in order if name in variations):
            bounds = self.prior.site_limits[name].names
            if bounds and variations[name].natural:
                raise ModelError(
                    f"{name} cannot vary on the natural scale: {listed(sorted(bounds))} bound it."
                )
            self.columns[name] = variations[name].columns | self.columns_of(bounds)

    def columns_of(self, names: Collection[str]) -> set[str]:
        return {column for name in names for column in self.columns.get(name, ())}

    def by_period(self, population: Values, local: Values, effects: Values, xp: Any) -> dict:
        """Return all values, with a last axis of periods for those that differ between periods.

        ``effects`` holds the summed effects on each varying parameter.
        """
        values = {**population, **local}
        for name in (name for name in self.prior.names if name in self.effects):
            links = (
                self.prior.limits[name].link(population, xp),
                self.prior.site_limits[name].link(values, xp),
            )
            values[name] = self.effects[name].value(population[name], effects[name], links)
        return values

    def reported_name(self, name: str) -> str:
        return f"{name}_population" if name in self.effects else name


def _sort_out(
    declared: Mapping[str, Parameter],
    priors: Mapping[str, Any],
    fixed: Mapping[str, float],
    local: Collection[str],
    problems: Problems,
) -> tuple[dict[str, Marginal], dict[str, float]]:
    marginals, constants = {}, {}
    for name, parameter in declared.items():
        prior = priors.get(name, parameter.prior)
        if name in local:
            if name in priors or name in fixed:
                problems.add(f"{name} comes from the tables, so it takes no prior or fixed value.")
        elif name in fixed:
            constants[name] = float(fixed[name])
        elif prior is not None:
            with problems.noted(f"The prior of {name}"):
                marginals[name] = Marginal(to_prior(prior), *_constant_bounds(parameter))
        elif parameter.default is not None:
            constants[name] = float(parameter.default)
        else:
            problems.add(f"{name} has no value. Give it a prior, or fix it.")
    return marginals, constants


def _constant_bounds(parameter: Parameter) -> tuple[float, float]:
    lower, upper = (
        [float(bound) for bound in bounds if not bound.free_symbols]
        for bounds in (parameter.lower, parameter.upper)
    )
    return max(lower, default=-math.inf), min(upper, default=math.inf)


def _conditions(
    declared: Mapping[str, Parameter],
    constants: Mapping[str, float],
    local: Mapping[str, Floats],
    periods: pd.DataFrame,
    problems: Problems,
) -> list[Order]:
    """Check the bounds among fixed values, and return those that tie a sampled one to others."""
    known = {**constants, **local}
    conditions = []
    for name, parameter in declared.items():
        own = [Order(bound, symbol(name)) for bound in parameter.lower]
        own += [Order(symbol(name), bound) for bound in parameter.upper]
        for condition in own:
            if not condition.names <= known.keys():
                conditions += [condition] if len(condition.names) > 1 else []
            elif (outside := ~(np.asarray(condition.margin(known)) >= 0)).any():
                where = f" at {listed(periods['site'][outside].unique())}" if outside.ndim else ""
                value = f" = {constants[name]:g}" if name in constants else ""
                problems.add(f"{name}{value} is out of bounds{where}: it needs {condition}.")
    return conditions


def _bounds_first(declared: Mapping[str, Parameter], sampled: Collection[str]) -> list[str]:
    """Order parameters after those in their bounds, as far as cycles allow."""
    order: list[str] = []
    seen = set()

    def visit(name: str) -> None:
        if name in sampled and name not in seen:
            seen.add(name)
            for other in names_in(sympy.Tuple(*declared[name].lower, *declared[name].upper)):
                visit(other)
            order.append(name)

    for name in sampled:
        visit(name)
    return order


def _usual_effect(marginal: Marginal, parameter: Parameter) -> float:
    if parameter.lower or parameter.upper or np.isfinite([marginal.lower, marginal.upper]).any():
        return _USUAL_EFFECT
    return marginal.spread


def _deciders(values: Floats, periods: pd.DataFrame) -> set[str]:
    differs_within_site = (pd.Series(values).groupby(periods["site"]).nunique() > 1).any()
    return {"site", "series"} if differs_within_site else {"site"}
