"""Expression graphs. The module also serves as a NumPy-like namespace for building them.

Equal expressions are one node, so nothing is computed twice. A node is one number, or one number
per layer. Conditions are numbers too: 1 or 0.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

type Value = Node | float


class Pace(IntEnum):
    """How often a value changes, which decides where it is computed."""

    CONSTANT = 0
    PARAMETERS = 1
    DRIVERS = 2
    STATE = 3


class Node:
    """``op`` applied to ``args``. It is ``active`` if gradients pass through it."""

    __slots__ = ("__weakref__", "active", "args", "data", "depth", "layers", "op", "pace")

    def __init__(
        self, op: str, args: tuple["Node", ...], data: Any, layers: int, pace: Pace, active: bool
    ) -> None:
        self.op, self.args, self.data = op, args, data
        self.layers, self.pace, self.active = layers, pace, active
        self.depth: int = max((arg.depth + 1 for arg in args if arg.pace == Pace.STATE), default=0)

    def __add__(self, other: Value) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Value) -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: Value) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: Value) -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: Value) -> "Node":
        return self * apply("reciprocal", other)

    def __rtruediv__(self, other: Value) -> "Node":
        return apply("reciprocal", self) * other

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __lt__(self, other: Value) -> "Node":
        return apply("less", self, other)

    def __le__(self, other: Value) -> "Node":
        return apply("at_most", self, other)

    def __gt__(self, other: Value) -> "Node":
        return apply("less", other, self)

    def __ge__(self, other: Value) -> "Node":
        return apply("at_most", other, self)

    def __or__(self, other: Value) -> "Node":
        return self if other is self else where(self, 1.0, other)

    def __and__(self, other: Value) -> "Node":
        return self if other is self else where(self, other, 0.0)

    def __invert__(self) -> "Node":
        return where(self, 0.0, 1.0)

    __radd__, __rmul__, __ror__, __rand__ = __add__, __mul__, __or__, __and__


_NODES: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def _intern(
    op: str, args: tuple[Node, ...], data: Any, layers: int, pace: Pace, active: bool
) -> Node:
    key = (op, args, data, layers, pace, active)
    node = _NODES.get(key)
    if node is None:
        node = _NODES[key] = Node(*key)
    return node


def as_node(value: Value) -> Node:
    if isinstance(value, Node):
        return value
    return _intern("constant", (), float(value), 0, Pace.CONSTANT, False)


ZERO, ONE, MINUS_ONE = as_node(0.0), as_node(1.0), as_node(-1.0)

# What each elementwise operation does to constants.
FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "less": operator.lt,
    "at_most": operator.le,
    "reciprocal": np.reciprocal,
    "power": np.power,
    "softplus": partial(np.logaddexp, 0.0),
    **{
        name: getattr(np, name)
        for name in "sqrt exp log expm1 log1p sin cos arctan tanh abs floor".split()  # noqa: SIM905
    },
}
_FLAT = {"less", "at_most", "floor"}


def apply(op: str, *values: Value) -> Node:
    """An elementwise operation, simplified where that is exact."""
    args = tuple(map(as_node, values))
    if op in FOLDS and all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return as_node(FOLDS[op](*(arg.data for arg in args)))
    if (simpler := _simplify(op, args[0], args[-1])) is not None:
        return simpler
    active = op not in _FLAT and any(arg.active for arg in args)
    layers, pace = max(arg.layers for arg in args), max(arg.pace for arg in args)
    return _intern(op, args, None, layers, pace, active)


def _simplify(op: str, left: Node, right: Node) -> Node | None:
    if op == "neg" and left.op == "neg":
        return left.args[0]
    if op in ("add", "sub") and right is ZERO:
        return left
    if op in ("add", "sub") and right.op == "neg":
        return apply("sub" if op == "add" else "add", left, right.args[0])
    if op in ("add", "sub") and left is ZERO:
        return right if op == "add" else -right
    if op == "add" and left.op == "neg":
        return right - left.args[0]
    if op == "mul":
        for factor, other in ((left, right), (right, left)):
            if factor is ZERO or other is ONE:
                return factor
            if factor is MINUS_ONE:
                return -other
            if factor.op == "neg":
                return -(factor.args[0] * other)
    return None


def _unary(op: str) -> Callable[[Value], Node]:
    return lambda value: apply(op, value)


sqrt, exp, log, expm1, log1p = map(_unary, ("sqrt", "exp", "log", "expm1", "log1p"))
softplus = _unary("softplus")
sin, cos, arctan, tanh, abs, floor = map(_unary, ("sin", "cos", "arctan", "tanh", "abs", "floor"))


def power(base: Value, exponent: Value) -> Node:
    base, exponent = as_node(base), as_node(exponent)
    if exponent.op != "constant" or (2 * exponent.data) % 1 or math.fabs(exponent.data) > 64:
        return apply("power", base, exponent)
    if exponent.data < 0:
        return power(1 / base, -exponent.data)
    if exponent.data % 1:
        # A half-integer power keeps a finite slope at zero only in its general form.
        return sqrt(base) if exponent.data == 0.5 else apply("power", base, exponent)
    if exponent is ZERO:
        return ONE
    root = power(base, exponent.data // 2)
    return root * root * (base if exponent.data % 2 else ONE)


def where(condition: Value, chosen: Value, otherwise: Value) -> Node:
    condition, chosen, otherwise = map(as_node, (condition, chosen, otherwise))
    if condition.op == "constant" or chosen is otherwise:
        return chosen if condition is not ZERO else otherwise
    return apply("where", condition, chosen, otherwise)


def maximum(left: Value, right: Value) -> Node:
    """The larger value; like NumPy's, it never hides a NaN."""
    left, right = sorted(map(as_node, (left, right)), key=lambda node: node.op != "constant")
    return where((left > right) | is_nan(left), left, right)


def minimum(left: Value, right: Value) -> Node:
    return -maximum(-as_node(left), -as_node(right))


def is_nan(value: Node) -> Node:
    return ~(value <= value)


def multiply_all(values: Iterable[Value], lifted: Pace = Pace.DRIVERS) -> Node:
    """The product, with the factors that can be ``lifted`` out of loops gathered into one."""
    nodes = sorted(map(as_node, values), key=lambda node: node.pace)
    slow = math.prod((node for node in nodes if node.pace <= lifted), start=ONE)
    return slow * math.prod((node for node in nodes if node.pace > lifted), start=ONE)


def add_up(values: Iterable[Value], lifted: Pace = Pace.DRIVERS) -> Node:
    """The sum, with like terms gathered so that few products are left inside loops."""
    weights: dict[Node, Node] = {}
    for value in sorted(map(as_node, values), key=lambda node: node.pace):
        weight, factor = split(value, lifted)
        weights[factor] = weights.get(factor, ZERO) + weight
    sums: dict[Node, Node] = {}
    for factor, weight in sorted(weights.items(), key=lambda term: term[0].depth):
        sums[weight] = sums.get(weight, ZERO) + factor
    terms = (weight * factor for weight, factor in sums.items())
    return sum(sorted(terms, key=lambda term: term.depth), ZERO)


def split(term: Node, lifted: Pace) -> tuple[Node, Node]:
    """A term as a weight that can be lifted, and what it multiplies."""
    if term.op == "neg":
        weight, factor = split(term.args[0], lifted)
        return -weight, factor
    if term.op == "mul":
        slow, fast = sorted(term.args, key=lambda node: node.pace)
        if slow.pace <= lifted < fast.pace:
            weight, factor = split(fast, lifted)
            return slow * weight, factor
    return ONE, term


def load(buffer: str, offset: int, layers: int, pace: Pace, active: bool) -> Node:
    """A place in memory."""
    return _intern("load", (), (buffer, offset), layers, pace, active)


def frozen(value: Node) -> Node:
    """A solver's own choice, such as a step size: kept for the gradient, not differentiated."""
    return _intern("frozen", (value,), None, value.layers, Pace.STATE, False)


def detached(value: Node) -> Node:
    """The same value, through which no gradient passes."""
    return (
        _intern("detached", (value,), None, value.layers, value.pace, False)
        if value.active
        else value
    )


def steered(value: Node, like: Node) -> Node:
    """``value``, with the gradient of another expression, which is never computed."""
    return _intern("steered", (detached(value), like), None, value.layers, Pace.STATE, like.active)


def shortcut(applies: Node, quick: Value, general: Value) -> Node:
    """``general``, skipped for the equal ``quick`` if that ``applies`` in every lane."""
    return apply("shortcut", applies, quick, general)


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    return _intern("polynomial", (x,), tuple(coefficients), x.layers, x.pace, x.active)


def table(values: Sequence[float]) -> Node:
    """One constant per layer."""
    return _intern("table", (), tuple(map(float, values)), len(values), Pace.PARAMETERS, False)


def spread(value: Value, layers: int) -> Node:
    """The value in every layer."""
    node = as_node(value)
    if node.layers or not layers:
        return node
    return _intern("spread", (node,), None, layers, node.pace, node.active)


def shift(value: Value, distance: int, layers: int) -> Node:
    """The value in the layer below (``distance`` 1) or above (-1); zero outside the column."""
    node = spread(value, layers)
    if value is ZERO:
        return ZERO
    return _intern("shift", (node,), distance, layers, node.pace, node.active)


def total(value: Value, layers: int) -> Node:
    """The sum over the layers, if there are any."""
    node = as_node(value)
    if not node.layers:
        return node * float(layers or 1)
    return _intern("total", (node,), None, 0, node.pace, node.active)


def only_at(index: int, value: Node, layers: int) -> Node:
    """The value in one layer, and zero in the others."""
    return where(table([layer == index for layer in range(layers)]), value, ZERO)


def entry(value: Node, index: int) -> Node:
    return total(only_at(index, value, value.layers), value.layers)


def anywhere(condition: Node) -> Node:
    """Whether a condition holds in any layer."""
    return total(condition, condition.layers) > 0 if condition.layers else condition


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Work done layer by layer. Its first results are the next layer's ``carried`` values."""

    inputs: list[Node]
    carried: list[Node]
    results: list[Node]
    direction: int


def placeholder(active: bool = True) -> Node:
    return Node("placeholder", (), None, 0, Pace.STATE, active)


def sweep(recurrence: Recurrence, inputs: Sequence[Node], layers: int) -> list[Node]:
    """Run a recurrence down (direction 1) or up (-1) the column, starting from zeros."""
    read = set(walk(recurrence.results))
    if not read.issuperset(recurrence.inputs):
        inputs = [v for v, hole in zip(inputs, recurrence.inputs, strict=True) if hole in read]
        recurrence = replace(recurrence, inputs=[h for h in recurrence.inputs if h in read])
    args = tuple(spread(value, layers) for value in inputs)
    whole = _intern("sweep", args, recurrence, layers, Pace.STATE, any(a.active for a in args))
    return [
        _intern("pick", (whole,), number, layers, Pace.STATE, whole.active)
        for number in range(len(recurrence.results))
    ]


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """All nodes behind ``roots``, arguments first, without looking behind those that ``stop``."""
    order: dict[Node, None] = {}
    waiting = [(root, False) for root in reversed(list(roots))]
    while waiting:
        node, ready = waiting.pop()
        if ready:
            order[node] = None
        elif node not in order:
            waiting.append((node, True))
            if not stop(node):
                waiting += [(arg, False) for arg in reversed(node.args) if arg not in order]
    return list(order)


def unsteered(roots: Sequence[Node]) -> list[Node]:
    """The same values, without what only served their gradients."""
    return substitute(roots, {}, skipped=("steered", "detached"))


def substitute(
    roots: Sequence[Node], replacements: Mapping[Node, Node], skipped: Sequence[str] = ()
) -> list[Node]:
    """Rebuild the roots. An operation that is ``skipped`` gives way to its first argument."""
    rebuilt: dict[Node, Node] = {}
    for node in walk(roots, replacements.__contains__):
        if node in replacements:
            rebuilt[node] = replacements[node]
            continue
        args = tuple(rebuilt[arg] for arg in node.args)
        if node.op in skipped:
            rebuilt[node] = args[0]
        elif args == node.args:
            rebuilt[node] = node
        elif node.op in FOLDS or node.op == "where":
            rebuilt[node] = apply(node.op, *args)
        else:
            active = node.op not in ("frozen", "detached") and any(arg.active for arg in args)
            pace = args[0].pace if node.op in ("spread", "shift", "total") else node.pace
            rebuilt[node] = _intern(node.op, args, node.data, node.layers, pace, active)
    return [rebuilt[root] for root in roots]
