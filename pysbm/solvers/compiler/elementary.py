"""Exponentials and logarithms from plain arithmetic, as accurate as their rounded arguments allow.

The C library's versions take one number at a time, which would undo the vector lanes.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import batched

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import Node, apply, polynomial, shortcut, where

# From 2**52 on, the low bits of a double are the whole number itself; 1023 is an exponent's zero.
BIAS = 2.0**52 + 1023
# (exp(x) - 1) / x for |x| < log(2) / 2, by a Chebyshev fit.
_EXP_SERIES = (
    *(1.0, 0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062),
    *(0.0013888888917213717, 0.00019841269863053618, 2.4801521295954376e-05),
    *(2.7557268459997064e-06, 2.7620088445409746e-07, 2.510038549551032e-08),
)
# 2 ** x for x from 0 to 1/16, exact at both ends.
_SHORT_EXP_SERIES = (
    *(1.0, 0.6931471805599398, 0.24022650696121392, 0.05550410842502943),
    *(0.009618140946655508, 0.001333068409056956, 0.00015741087557095789),
)
# 2 atanh(x) / x for |x| <= 1/3, in x squared.
_ATANH_SERIES = (
    *(2.0, 0.6666666666666615, 0.4000000000018575, 0.28571428545454114, 0.22222224080747674),
    *(0.18181740832504806, 0.1538661404230401, 0.13300374032674625, 0.12110168728069218),
    *(0.0832450651186082, 0.17044163562781398),
)
# log(1 + x) / x for x from 0 to 1.
_LOG1P_SERIES = (
    *(1.0, -0.4999999999999983, 0.3333333333328737),
    *(-0.2499999999629711, 0.19999999858320322, -0.16666663527615797),
    *(0.14285669307034818, -0.12499553064434417, 0.11107881523806983),
    *(-0.09982441644932967, 0.09017246667781899, -0.08090152620538714),
    *(0.07050431426409844, -0.057689694353690694, 0.042475920661403245),
    *(-0.02686179306687635, 0.013890587053256584, -0.005554781530931274),
    *(0.0015948744385188528, -0.00029055927185997124, 2.5114001900888034e-05),
)
# atan(x) / x for |x| <= tan(pi / 8), in x squared.
_ATAN_SERIES = (
    *(1.0, -0.3333333333332844, 0.1999999999885511, -0.14285714180976467, 0.11111106180455946),
    *(-0.09090773074808414, 0.07689953496306857, -0.06640233930429408, 0.056883492268090106),
    *(-0.04348052215716462, 0.021135373157693246),
)


def written_out(x: Node, coefficients: Sequence[float], is_alone: bool) -> Node:
    """A polynomial. A number alone waits least for Estrin's tree; vectors want fewer products."""
    if is_alone:
        terms = [*map(graph.as_node, coefficients)]
        while len(terms) > 1:
            terms, x = (
                [pair[0] + sum(pair[1:], graph.ZERO) * x for pair in batched(terms, 2)],
                x * x,
            )
        return terms[0]
    square = x * x
    even, odd = (
        reduce(lambda value, term: value * square + term, reversed(terms), graph.ZERO)
        for terms in (coefficients[::2], coefficients[1::2])
    )
    return odd * x + even


def two_to(whole_number: Node) -> Node:
    return apply("into_exponent", whole_number + BIAS)


def _exp(x: Node) -> Node:
    # At these limits the exponent's bits are those of zero and of infinity.
    lowest, highest = -1023 * math.log(2), 1024 * math.log(2)
    x = where(x < lowest, lowest, x)
    x = where(x > highest, highest, x)
    biased = x * (1 / math.log(2)) + BIAS  # the sum rounds to a whole number
    rest = x - (biased - BIAS) * math.log(2)
    return polynomial(rest, (1.0, *_EXP_SERIES)) * apply("into_exponent", biased)


def _exp_by_table(x: Node) -> Node:
    """With AVX-512, the sixteenth roots of two are at hand, and half the series suffices."""
    weight, factor = graph.split(x, graph.Pace.PARAMETERS)
    doublings = weight * (1 / math.log(2)) * factor
    rest = apply("past_sixteenth", doublings)
    series = reduce(lambda value, term: value * rest + term, _SHORT_EXP_SERIES[::-1], graph.ZERO)
    return apply("doubled", series * apply("two_to_sixteenths", doublings), doublings)


def _log(x: Node) -> Node:
    tiny = x < 1e-300
    normal = x * where(tiny, 2.0**100, 1.0)
    doublings = apply("out_of_exponent", normal * math.sqrt(0.5)) - (BIAS - 1)
    mantissa = normal * 0.25 * two_to(2 - doublings)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2 / k for k in range(1, 23, 2)])
    result = (doublings - where(tiny, 100.0, 0.0)) * math.log(2) + series
    return where(x > 0, where(x < math.inf, result, x), where(x >= 0, -math.inf, math.nan))


def _expm1(x: Node) -> Node:
    is_small, series = graph.abs(x) < 0.34, x * polynomial(x, _EXP_SERIES)
    return shortcut(is_small, series, where(is_small, series, graph.exp(x) - 1))


def _log1p(x: Node) -> Node:
    rounded = x + 1
    # Corrects for what the sum rounded away.
    return graph.log(rounded) + where(graph.abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0.0)


def _tanh(x: Node) -> Node:
    shrunk = graph.expm1(graph.abs(x) * -2.0)
    return where(x < 0, shrunk, -shrunk) / (shrunk + 2)


def tail(x: Node) -> Node:
    return graph.exp(-graph.abs(x))


def _softplus(x: Node, is_alone: bool = False) -> Node:
    """A number alone waits less for twice the series than for a division."""
    ratio = tail(x) / (tail(x) + 2)
    if is_alone:
        general = tail(x) * polynomial(tail(x), _LOG1P_SERIES) + where(x < 0, 0.0, x)
    else:
        general = ratio * polynomial(ratio * ratio, _ATANH_SERIES) + where(x < 0, 0.0, x)
    return shortcut(x > 34, x, shortcut(x < -37, shortcut(x < -710, 0.0, tail(x)), general))


def _arctan(x: Node) -> Node:
    size = graph.abs(x)
    is_small, is_large = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    rest = where(is_small, size, where(is_large, -1.0, size - 1))
    rest /= where(is_small, 1.0, where(is_large, size, size + 1))
    angle = where(is_small, 0.0, where(is_large, math.pi / 2, math.pi / 4))
    angle += rest * polynomial(rest * rest, _ATAN_SERIES)
    return shortcut(is_small, x * polynomial(x * x, _ATAN_SERIES), where(x < 0, -angle, angle))


def _power(base: Node, exponent: Node) -> Node:
    return where(graph.abs(exponent) <= 0, 1.0, graph.exp(exponent * graph.log(base)))


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "exp": _exp,
    "log": _log,
    "expm1": _expm1,
    "log1p": _log1p,
    "tanh": _tanh,
    "power": _power,
    "softplus": _softplus,
    "arctan": _arctan,
}


def expanded(node: Node, is_alone: bool, has_table: bool) -> Node:
    """In plain arithmetic, in the form that suits one number, or a vector with AVX-512."""
    if node.op == "softplus":
        return _softplus(node.args[0], is_alone)
    return (_exp_by_table if node.op == "exp" and has_table else EXPANSIONS[node.op])(*node.args)
