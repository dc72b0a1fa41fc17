"""Exponentials and logarithms from plain arithmetic, as accurate as their rounded arguments allow.

The C library's versions take one number at a time, which would undo the vector lanes.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import Node, apply, where

# From 2**52 on, the low bits of a double are the whole number itself; 1023 is an exponent's zero.
BIAS = 2.0**52 + 1023
# (exp(x) - 1) / x for |x| < log(2) / 2, by a Chebyshev fit.
_EXP_SERIES = (
    *(1.0, 0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062),
    *(0.0013888888917213717, 0.00019841269863053618, 2.4801521295954376e-05),
    *(2.7557268459997064e-06, 2.7620088445409746e-07, 2.510038549551032e-08),
)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Even and odd terms apart: two short chains keep a pipelined processor busier than one."""
    square = x * x
    even, odd = (
        reduce(lambda value, term: value * square + term, reversed(terms), graph.ZERO)
        for terms in (coefficients[::2], coefficients[1::2])
    )
    return odd * x + even


def two_to(whole_number: Node) -> Node:
    return apply("into_exponent", whole_number + BIAS)


def _exp(x: Node) -> Node:
    x = where(x < -709.0, -709.0, x)
    x = where(x > 710.0, 710.0, x)
    biased = x * (1 / math.log(2)) + BIAS  # the sum rounds to a whole number
    rest = x - (biased - BIAS) * math.log(2)
    return _polynomial(rest, (1.0, *_EXP_SERIES)) * apply("into_exponent", biased)


def _log(x: Node) -> Node:
    tiny = x < 1e-300
    normal = x * where(tiny, 2.0**100, 1.0)
    doublings = apply("out_of_exponent", normal * math.sqrt(0.5)) - (BIAS - 1)
    mantissa = normal * 0.25 * two_to(2 - doublings)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / k for k in range(1, 23, 2)])
    result = (doublings - where(tiny, 100.0, 0.0)) * math.log(2) + series
    return where(x > 0, where(x < math.inf, result, x), where(x >= 0, -math.inf, math.nan))


def _expm1(x: Node) -> Node:
    return where(graph.abs(x) < 0.34, x * _polynomial(x, _EXP_SERIES), graph.exp(x) - 1)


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
