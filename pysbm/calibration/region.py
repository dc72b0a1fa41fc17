"""The possible region: bounds that depend on other parameters, put in sampling order.

Parameters are sampled one after another, each between limits set by those before it. A bound
is therefore carried by the last sampled parameter that it names, and solved for that one if it
was declared on another. Its limits must also leave room between them, which bounds the earlier
parameters in turn (Fourier-Motzkin elimination).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import product
from typing import Any, Self

import numpy as np
import sympy

from pysbm.system.expressions import evaluate, names_in, symbol
from pysbm.tables.forcing import Floats

# Elimination can multiply the conditions. Past this many, those left over stay as walls.
MAX_CONDITIONS = 200


@dataclass(frozen=True)
class Link:
    """The map between the real line and an interval, which is open where an end is None."""

    lower: Any
    upper: Any
    xp: Any = np

    def to_value(self, line: Any) -> tuple[Any, Any]:
        """Return the value, and the log of the map's slope."""
        if self.lower is None:
            return (line, 0.0) if self.upper is None else (self.upper - self.xp.exp(-line), -line)
        if self.upper is None:
            return self.lower + self.xp.exp(line), line
        odds_against = self.xp.exp(-line)
        share = 1.0 / (1.0 + odds_against)
        distance = (self.upper - self.lower) * share
        return self.lower + distance, self.xp.log(distance * share) - line

    def to_line(self, value: Any) -> Any:
        if self.lower is None:
            return value if self.upper is None else -self.xp.log(self.upper - value)
        if self.upper is None:
            return self.xp.log(value - self.lower)
        return self.xp.log((value - self.lower) / (self.upper - value))


@dataclass
class Limits:
    """All that bounds one parameter: numbers, and expressions of earlier parameters."""

    lower: list[sympy.Expr] = field(default_factory=list)
    upper: list[sympy.Expr] = field(default_factory=list)

    @classmethod
    def between(cls, lower: float, upper: float) -> Self:
        return cls(*([sympy.Float(end)] if math.isfinite(end) else [] for end in (lower, upper)))

    @property
    def names(self) -> set[str]:
        return {name for limit in (*self.lower, *self.upper) for name in names_in(limit)}

    def link(self, values: Mapping[str, Any], xp: Any) -> Link:
        lower, upper = (
            reduce(tightest, [evaluate(limit, values, xp) for limit in limits]) if limits else None
            for limits, tightest in ((self.lower, xp.maximum), (self.upper, xp.minimum))
        )
        return Link(lower, upper, xp)


@dataclass(frozen=True)
class Order:
    """The condition ``small < large``."""

    small: sympy.Expr
    large: sympy.Expr

    @property
    def names(self) -> set[str]:
        return {*names_in(self.small), *names_in(self.large)}

    def margin(self, values: Mapping[str, Any], xp: Any = np) -> Any:
        with np.errstate(all="ignore"):
            return evaluate(self.large, values, xp) - evaluate(self.small, values, xp)

    def __str__(self) -> str:
        return f"{self.small} < {self.large}"


def arrange(
    constant: Mapping[str, Limits], conditions: Iterable[Order], probes: Mapping[str, Any]
) -> tuple[dict[str, Limits], list[Order]]:
    """Turn conditions into limits on the sampled parameters.

    Parameters
    ----------
    constant
        The constant limits of each sampled parameter, in sampling order.
    probes
        Values of all parameters, spread widely within those limits. They show which way a solved
        condition points, and which implied conditions always hold.

    Returns
    -------
    limits, walls
        Walls are the conditions that could not be solved. The density is zero behind them.
    """
    pending = list(dict.fromkeys(conditions))
    limits, walls = {}, []
    for name in reversed(list(constant)):
        own = Limits(list(constant[name].lower), list(constant[name].upper))
        for condition in [c for c in pending if name in c.names]:
            solved = _solve(condition, symbol(name), probes)
            if solved is None:
                walls.append(condition)
                continue
            side, limit = (own.lower, solved.small)
            if solved.small == symbol(name):
                side, limit = (own.upper, solved.large)
            if limit not in side:
                side.append(limit)
        pending = [c for c in pending if name not in c.names]
        for implied in (Order(*pair) for pair in product(own.lower, own.upper)):
            can_fail = np.any(implied.margin(probes) < 0)
            if can_fail and implied not in pending and len(pending) < MAX_CONDITIONS:
                pending.append(implied)
        limits[name] = own
    return {name: limits[name] for name in constant}, walls


def _solve(condition: Order, unknown: sympy.Symbol, probes: Mapping[str, Any]) -> Order | None:
    """Return the same condition with ``unknown`` alone on one side, if there is one."""
    sides = (condition.small, condition.large)
    if unknown in sides and not all(side.has(unknown) for side in sides):
        return condition
    numerator, _ = sympy.together(condition.large - condition.small).as_numer_denom()
    polynomial = numerator.as_poly(unknown)
    if polynomial is None or polynomial.degree() != 1:
        return None
    root = -numerator.subs(unknown, 0) / numerator.diff(unknown)
    holds = condition.margin(probes) > 0
    for solved in (Order(root, unknown), Order(unknown, root)):
        if np.all((solved.margin(probes) > 0) == holds):
            return solved
    return None


def at_tightest_sites(
    conditions: Sequence[Order], per_site: Mapping[str, Floats], probes: Mapping[str, Any]
) -> list[Order]:
    """Replace parameters that are fixed per site by their values at the sites that can bind.

    Sites lie along the last axis of ``probes``.
    """
    result = []
    for condition in conditions:
        named = sorted(condition.names & per_site.keys())
        if not named:
            result.append(condition)
            continue
        for site in np.unique(np.argmin(condition.margin(probes), axis=-1)):
            numbers = {symbol(name): sympy.Float(per_site[name][site]) for name in named}
            result.append(Order(condition.small.subs(numbers), condition.large.subs(numbers)))
    return result
