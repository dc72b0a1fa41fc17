"""What follows from the drivers alone in a fixed step, such as a moisture deficit and its factor.

A sampler would work it out again in every gradient. Instead one solve reports these terms for each
step, and they take the place of the drivers in the rows of the other.
"""

from dataclasses import replace

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import Node, Pace
from pysbm.solvers.compiler.kernels import Kernel, Kernels
from pysbm.solvers.layout import OBSERVE, STEP
from pysbm.solvers.lowering import Equations


def terms_of(equations: Equations, kernels: Kernels) -> list[Node]:
    """The changing values that no gradient reaches, and that the rest of the kernels read."""
    roots = [value for kernel in _without_weather(kernels).values() for value in kernel.values]
    others = {*equations.state, equations.begin, equations.end, equations.status}
    tied, read = others - _states(kernels), list(roots)
    for node in graph.walk(roots):
        if node.active or not tied.isdisjoint(node.args):
            tied.add(node)
            read += node.args
    terms = (_unscaled(node) for node in read if node not in tied and node.pace > Pace.PARAMETERS)
    return list(dict.fromkeys(terms))


def reporting(equations: Equations, kernels: Kernels) -> dict[int, Kernel]:
    layers = equations.request.stretch
    results = {equations.memory.place(layers): term for term in terms_of(equations, kernels)}
    plain = {
        kind: replace(k, updates={p: v for p, v in k.updates.items() if not p.active}, remember=())
        for kind, k in kernels.items()
    }
    return {**plain, OBSERVE: Kernel(results=results)}


def reading(equations: Equations, kernels: Kernels) -> dict[int, Kernel]:
    layers = equations.request.stretch
    columns = {}
    for number, term in enumerate(terms_of(equations, kernels)):
        column = graph.load("row", 1 + number * (layers or 1), layers, Pace.DRIVERS, False)
        columns[term] = column if term.layers == layers else graph.entry(column, 0)
    return {
        kind: kernel.with_values(graph.substitute(kernel.values, columns))
        for kind, kernel in _without_weather(kernels).items()
    }


def _states(kernels: Kernels) -> set[Node]:
    return {place for place in kernels[STEP].updates if not place.active}


def _without_weather(kernels: Kernels) -> dict[int, Kernel]:
    states = _states(kernels)
    return {
        kind: replace(
            kernel,
            updates={p: value for p, value in kernel.updates.items() if p not in states},
            remember=[node for node in kernel.remember if node.active],
        )
        for kind, kernel in kernels.items()
    }


def _unscaled(term: Node) -> Node:
    """Multiples of one term need only one column, and a product is quicker than a load."""
    changing = [arg for arg in term.args if arg.pace > Pace.PARAMETERS]
    return _unscaled(changing[0]) if term.op in ("mul", "neg") and len(changing) == 1 else term
