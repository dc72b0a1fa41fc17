"""Forward and reverse differentiation of expression graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.elementary import tail
from pysbm.solvers.compiler.graph import ONE, ZERO, Node, Recurrence, where

type Slopes = dict[tuple[Node, int | None], Node]

# The slope of a one-argument operation, from its argument and its result. That of a root counts as
# zero at zero: pools often start there, and zero times infinity would spoil every gradient.
_SLOPES: dict[str, Callable[[Node, Node], Node]] = {
    "neg": lambda x, y: -ONE,
    "spread": lambda x, y: ONE,
    "reciprocal": lambda x, y: -(y * y),
    "sqrt": lambda x, y: where(y <= 0, ZERO, 0.5 / y),
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (x + 1),
    "softplus": lambda x, y: where(x < 0, tail(x), 1.0) / (tail(x) + 1),
    "sin": lambda x, y: graph.cos(x),
    "cos": lambda x, y: -graph.sin(x),
    "arctan": lambda x, y: 1 / (x * x + 1),
    "tanh": lambda x, y: 1 - y * y,
    "abs": lambda x, y: where(x < 0, -1.0, 1.0),
}


def _is_masked(value: Node) -> bool:
    return value.op == "where" and value.args[2] is ZERO


def _chain(node: Node, position: int, change: Node) -> Node:
    """Multiply ``change`` by the slope of an elementwise node in one of its arguments."""
    if _is_masked(change) and node.op != "where":
        # Keep the mask outermost, or a NaN in an unused branch would survive as 0 * NaN.
        return where(change.args[0], _chain(node, position, change.args[1]), ZERO)
    match node.op, position:
        case ("add", _) | ("sub", 0) | ("steered", 1):
            return change
        case "sub", 1:
            return -change
        case "mul", _:
            return change * node.args[1 - position]
        case "where", 1 | 2:
            taken = node.args[0] if position == 1 else ~node.args[0]
            if _is_masked(change):
                return where(taken & change.args[0], change.args[1], ZERO)
            return where(taken, change, ZERO)
        case "power", 0:
            base, exponent = node.args
            is_steep = (exponent < 1) & (graph.abs(base) <= 0)
            return change * where(is_steep, ZERO, exponent * graph.power(base, exponent - 1))
        case "power", 1:
            base = node.args[0]
            return change * where(base > 0, node * graph.log(base), ZERO)
        case op, _ if op in _SLOPES:
            return change * _SLOPES[op](node.args[0], node)
    return ZERO


def _add(left: Node, right: Node) -> Node:
    if not (_is_masked(left) and _is_masked(right)):
        return left + right
    if left.args[0] is right.args[0]:
        return where(left.args[0], left.args[1] + right.args[1], ZERO)
    return where(left.args[0] | right.args[0], left + right, ZERO)


def slopes(outputs: Sequence[Node], inputs: Iterable[Node]) -> list[Slopes]:
    """The non-zero derivatives of each output, keyed by input and by distance in layers.

    A distance of None only marks a dependence on the input's whole column.
    """
    return push_forward(outputs, {node: {(node, 0): ONE} for node in inputs})


def push_forward(outputs: Sequence[Node], known: Mapping[Node, Slopes]) -> list[Slopes]:
    """The slopes of the outputs, from those of some nodes behind them."""
    found = dict(known)
    for node in graph.walk(outputs, found.__contains__):
        if node in found:
            continue
        sums: Slopes = {}
        for position, arg in enumerate(node.args):
            for (source, distance), slope in found[arg].items():
                if node.op == "shift":
                    slope = graph.shift(slope, node.data, node.layers)
                    if source.layers and distance is not None:
                        distance += node.data
                elif node.op == "total":
                    slope = graph.total(slope, arg.layers)
                    distance = None if source.layers else distance
                else:
                    slope = _chain(node, position, slope)
                if slope is not ZERO:
                    sums[source, distance] = sums.get((source, distance), ZERO) + slope
        found[node] = sums
    return [found[output] for output in outputs]


def pull_back(cotangents: Iterable[tuple[Node, Node]]) -> dict[Node, Node]:
    """Carry the cotangents of some nodes back to the active loads and placeholders behind them."""
    sums: dict[Node, Node] = {}

    def receive(node: Node, change: Node, layers: int) -> None:
        if node.active and change is not ZERO:
            change = change if node.layers else graph.total(change, layers)
            sums[node] = _add(sums.get(node, ZERO), change)

    for node, cotangent in cotangents:
        receive(node, cotangent, cotangent.layers)
    picked: dict[Node, dict[int, Node]] = {}
    for node in reversed(graph.walk(list(sums), lambda node: not node.active)):
        if node in picked:
            for arg, change in _pull_back_sweep(node, picked[node]):
                receive(arg, change, node.layers)
        elif node in sums and node.args:
            change = sums.pop(node)
            if node.op == "pick":
                picked.setdefault(node.args[0], {})[node.data] = change
            elif node.op == "shift":
                receive(node.args[0], graph.shift(change, -node.data, node.layers), node.layers)
            elif node.op == "total":
                receive(node.args[0], change, 0)
            else:
                for position, arg in enumerate(node.args):
                    if arg.active:
                        receive(arg, _chain(node, position, change), node.layers)
    return sums


def _pull_back_sweep(node: Node, cotangents: dict[int, Node]) -> list[tuple[Node, Node]]:
    """The reverse of a sweep is a sweep the other way, carrying the carried values' cotangents."""
    forward: Recurrence = node.data
    received = [graph.placeholder() for _ in cotangents]
    returning = [graph.placeholder() for _ in forward.carried]
    changes = pull_back(
        [
            *zip((forward.results[number] for number in cotangents), received, strict=True),
            *zip(forward.results, returning, strict=False),
        ]
    )
    backward = Recurrence(
        inputs=[*forward.inputs, *forward.carried, *received],
        carried=returning,
        results=[changes.get(hole, ZERO) for hole in (*forward.carried, *forward.inputs)],
        direction=-forward.direction,
    )
    results = graph.sweep(forward, node.args, node.layers)[: len(returning)]
    entering = [graph.shift(result, -forward.direction, node.layers) for result in results]
    swept = graph.sweep(backward, [*node.args, *entering, *cotangents.values()], node.layers)
    return list(zip(node.args, swept[len(returning) :], strict=True))


def is_affine(outputs: Sequence[Node], inputs: Iterable[Node]) -> bool:
    """Whether the outputs are linear in the inputs, with terms that hold still between drivers."""
    known = set(inputs)

    def moves(node: Node) -> bool:
        return node.pace == graph.Pace.STATE

    for node in graph.walk(outputs, lambda node: not moves(node)):
        if moves(node) and node not in known:
            linear = node.op in ("add", "sub", "neg", "spread", "shift", "total") or (
                (node.op == "mul" and not all(map(moves, node.args)))
                or (node.op == "where" and not moves(node.args[0]))
            )
            if not linear:
                return False
    return True
