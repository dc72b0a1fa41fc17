"""Exponentials and logarithms from plain arithmetic, good to a few units in the last place.

The C library's versions take one number at a time, which would undo the vector lanes.
"""

import math
from collections.abc import Callable, Sequence

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import Node, Value, apply, where

# log(2) in two parts; the first is short, so that its whole multiples are exact.
_LOG2_HIGH = 0.693145751953125
_LOG2_LOW = 1.42860682030941723212e-6


def _polynomial(x: Node, coefficients: Sequence[Value]) -> Node:
    """Estrin's scheme, whose short chains of dependence suit a pipelined processor."""
    if len(coefficients) == 1:
        return graph.as_node(coefficients[0])
    pairs = zip(coefficients[::2], [*coefficients[1::2], 0.0], strict=False)
    return _polynomial(x * x, [x * odd + even for even, odd in pairs])


def _expm1_near_zero(x: Node) -> Node:
    return x * x * _polynomial(x, [1 / math.factorial(k) for k in range(2, 14)]) + x


def _exp(x: Node) -> Node:
    x = where(x < -746.0, -746.0, where(x > 710.0, 710.0, x))
    doublings = graph.floor(x * (1 / math.log(2)) + 0.5)
    rest = x - doublings * _LOG2_HIGH - doublings * _LOG2_LOW
    # Two factors, so that overflow and underflow come out right.
    half = graph.floor(doublings * 0.5)
    return (_expm1_near_zero(rest) + 1) * apply("two_to", half) * apply("two_to", doublings - half)


def _log(x: Node) -> Node:
    tiny = x < 1e-300
    normal = x * where(tiny, 2.0**100, 1.0)
    doublings = apply("exponent", normal * math.sqrt(0.5)) + 1
    mantissa = normal * 0.25 * apply("two_to", 2 - doublings)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / k for k in range(1, 23, 2)])
    result = (doublings - where(tiny, 100.0, 0.0)) * math.log(2) + series
    return where(x > 0, where(x < math.inf, result, x), where(x >= 0, -math.inf, math.nan))


def _expm1(x: Node) -> Node:
    return where(graph.abs(x) < 0.34, _expm1_near_zero(x), graph.exp(x) - 1)


def _log1p(x: Node) -> Node:
    rounded = x + 1
    # Corrects for what the sum rounded away.
    return graph.log(rounded) + where(graph.abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0.0)


def _tanh(x: Node) -> Node:
    shrunk = graph.expm1(graph.abs(x) * -2.0)
    return where(x < 0, shrunk, -shrunk) / (shrunk + 2)


def _power(base: Node, exponent: Node) -> Node:
    return where(graph.abs(exponent) <= 0, 1.0, graph.exp(exponent * graph.log(base)))


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "exp": _exp,
    "log": _log,
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "power": _power,
}
