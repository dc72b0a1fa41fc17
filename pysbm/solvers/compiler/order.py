"""The order in which to compute values, so that few of them wait in registers at once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import Node

_FEW_USES = 2


def in_order(roots: Sequence[Node], stop: Callable[[Node], bool]) -> Iterator[Node]:
    """Each node as late as it can be, but the last few uses of a value as early as they can."""
    nodes = graph.walk(roots, stop)
    heights = dict.fromkeys(nodes, 0)
    needs = {node: () if stop(node) else node.args for node in nodes}
    uses: dict[Node, dict[Node, None]] = defaultdict(dict)
    for node in reversed(nodes):
        for arg in needs[node]:
            heights[arg] = max(heights[arg], heights[node] + 1)
            uses[arg][node] = None
    done: set[Node] = set()

    def is_ready(node: Node) -> bool:
        return all(arg in done or not needs[arg] for arg in needs[node])

    waiting = sorted(nodes, key=heights.__getitem__)
    while waiting:
        if (node := waiting.pop()) in done:
            continue
        for next_node in (*needs[node], node):
            if next_node not in done:
                done.add(next_node)
                yield next_node
        for arg in needs[node]:
            uses[arg].pop(node, None)
        for value in (*needs[node], node):
            if needs[value] and len(uses[value]) <= _FEW_USES and all(map(is_ready, uses[value])):
                waiting += uses[value]
