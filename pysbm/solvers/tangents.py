"""Gradients carried forward with the pools, for fixed steps that are linear in them.

The tape then holds only the slopes of the results. With few parameters, that is less work than
solving a second time every block of a study too large for a whole tape.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import Slopes, push_forward, slopes
from pysbm.solvers.compiler.elementary import EXPANSIONS
from pysbm.solvers.compiler.graph import ONE, ZERO, Node, Pace
from pysbm.solvers.compiler.kernels import Kernel, Kernels
from pysbm.solvers.layout import STEP
from pysbm.solvers.lowering import Equations

# In plain operations.
_EXPANSION_COST, _STORE_COST = 14, 2


def are_quicker(equations: Equations, kernels: Kernels) -> bool:
    """Other steps are left alone, as an infinite slope in a pool would spoil a zero tangent."""
    pools = {place for place in equations.state if place.active}
    step = kernels[STEP]
    local = (slope for found in slopes(step.values, pools) for slope in found.values())
    if not pools.isdisjoint(graph.walk(local)):
        return False
    forward, reverse, _ = step.routines()
    carrying = carried(equations, kernels)[STEP].control.items()
    return _cost(carrying) < 2 * _cost(forward.stores) + _cost(reverse.stores)


def carried(equations: Equations, kernels: Kernels) -> dict[int, Kernel]:
    """The same kernels, which leave nothing to undo but the reading of results."""
    updates = [update for kernel in kernels.values() for update in kernel.updates.items()]
    tangents: dict[Node, Slopes] = {place: {} for place, _ in updates}
    tangents |= {place: {(place, 0): ONE} for place in equations.values.values() if place.active}
    size = 0
    while size != (size := equations.memory.size):
        found = push_forward([value for _, value in updates], tangents)
        for (place, _), reached in zip(updates, found, strict=True):
            new = [key for key in reached if key not in tangents[place]]
            tangents[place] |= {key: equations.memory.place() for key in new}
    return {kind: _carrying(kernel, tangents) for kind, kernel in kernels.items()}


def _carrying(kernel: Kernel, tangents: Mapping[Node, Slopes]) -> Kernel:
    updates = dict(kernel.updates)
    found = dict(zip(updates, push_forward([*updates.values()], tangents), strict=True))
    # One parameter after another, so that few values are alive at once.
    for key in dict.fromkeys(key for place in found for key in tangents[place]):
        updates |= {tangents[p][key]: found[p].get(key, ZERO) for p in found if key in tangents[p]}
    results = {}
    for place, value in kernel.results.items():
        [by_parameter] = push_forward([value], tangents)
        terms = (graph.frozen(slope) * source for (source, _), slope in by_parameter.items())
        results[place] = graph.steered(value, sum(terms, ZERO))
    return replace(kernel, updates=updates, results=results).untaped()


def _cost(stores: Iterable[tuple[Node, Node]]) -> int:
    values = [value for _, value in stores]
    work = [node for node in graph.walk(values) if node.args and node.pace > Pace.PARAMETERS]
    expanded = sum(node.op in EXPANSIONS for node in work)
    return len(work) + _EXPANSION_COST * expanded + _STORE_COST * len(values)
