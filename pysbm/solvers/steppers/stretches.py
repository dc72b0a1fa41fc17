"""Many fixed steps at once, for runs too few to fill the vector lanes.

The steps of a stretch stand in for the layers of a column. Pools are taken in the order in which
they feed each other, and only what a pool does to itself goes step by step: all else, including the
whole gradient but for one linear recurrence, is done for several steps in each instruction.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import slopes
from pysbm.solvers.compiler.elementary import EXPANSIONS, tail
from pysbm.solvers.compiler.graph import ZERO, Node, Pace, Recurrence, where
from pysbm.solvers.compiler.kernels import Kernel
from pysbm.solvers.layout import STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.request import TAKEN
from pysbm.solvers.steppers.base import Stepper
from pysbm.solvers.steppers.linear import Vector


def stepper(equations: Equations) -> Stepper:
    updates = _one_step(equations) if equations.request.stretch == 1 else _many_steps(equations)
    values = graph.walk(graph.unsteered([*updates.values()]))
    costly = [node for node in values if node.op in EXPANSIONS and node.layers and node.active]
    costly += [tail(node.args[0]) for node in costly if node.op == "softplus"]  # for its slope
    return Stepper({STEP: Kernel(updates=updates, remember=costly, when=equations.is_stepping)})


def _one_step(equations: Equations) -> dict[Node, Node]:
    """Runs that fill the lanes take stretches of one step, whose results come with it."""
    pools = [graph.spread(place, 1) for place in equations.pools]
    news = (graph.total(new, 1) for new in equations.stepped(pools))
    results = equations.read(equations.latest, pools, equations.begin)
    return {
        **dict(zip(equations.pools, news, strict=True)),
        **dict(zip(equations.latest.values(), results, strict=True)),
    }


def _many_steps(equations: Equations) -> dict[Node, Node]:
    steps, places = equations.request.stretch, equations.pools
    holes = [
        equations.courses.get(name) or graph.load("hole", i, steps, Pace.STATE, place.active)
        for i, (name, place) in enumerate(zip(equations.system.pools, places, strict=True))
    ]
    time = equations.begin + graph.table(range(steps)) * equations.step
    taken = equations.driver(TAKEN)
    moved = dict(zip(holes, equations.stepped(holes, time), strict=True))
    for given in equations.courses.values():
        del moved[given]
    results = equations.read(equations.latest, holes, time)

    place_of, updates = dict(zip(holes, places, strict=True)), {}
    courses: dict[Node, Node] = {}
    for group in _in_feeding_order(moved, results):
        news = graph.substitute([where(taken, moved[hole], hole) for hole in group], courses)
        starts = [graph.only_at(0, place_of[hole], steps) for hole in group]
        for hole, start, after in zip(group, starts, _follow(group, news, starts), strict=True):
            courses[hole] = graph.shift(after, -1, steps) + start
            updates[place_of[hole]] = graph.entry(after, steps - 1)
    for place, result in zip(
        equations.latest.values(), graph.substitute(results, courses), strict=True
    ):
        updates[place] = where(taken, result, ZERO)
    return updates


def _in_feeding_order(moved: Mapping[Node, Node], results: Vector) -> Iterator[Vector]:
    """The pools that the results depend on. A group needs only itself and the groups before it."""

    def behind(roots: Vector) -> set[Node]:
        return moved.keys() & set(graph.walk(roots))

    causes = {pool: behind([new]) | {pool} for pool, new in moved.items()}
    for middle in causes:
        for found in causes.values():
            if middle in found:
                found |= causes[middle]
    waiting = set().union(*(causes[pool] for pool in behind(results)))
    while waiting:
        ready = [
            pool
            for pool in moved
            if pool in waiting and all(pool in causes[other] for other in causes[pool] & waiting)
        ]
        # Those that only follow the weather stay apart, where ``solvers.weather`` can find them.
        group = [pool for pool in ready if not pool.active] or ready
        waiting -= set(group)
        # Steps that wait for each other leave time for the pools that they feed in a plain way.
        while followers := [
            pool
            for pool in moved
            if pool in waiting
            and pool.active == group[0].active
            and causes[pool] & waiting == {pool}
            and _is_plain(moved[pool], [*group, pool])
        ]:
            group += followers
            waiting -= set(followers)
        yield group


def _is_plain(new: Node, pools: Vector) -> bool:
    """Whether the pools reach a value through sums and products alone."""
    reached = set(pools)
    for node in graph.walk([new]):
        if not reached.isdisjoint(node.args):
            if node.op not in ("add", "sub", "mul", "neg"):
                return False
            reached.add(node)
    return True


def _follow(pools: Vector, news: Vector, starts: Vector) -> Vector:
    """The pools after each step, from their ``news`` values as one step leaves them."""
    afters = _recur(pools, news, starts)
    if not any(after.active for after in afters):
        return afters
    # Linearised about its own course, the recurrence has the same gradient and no costly terms.
    steps, afters = pools[0].layers, [graph.frozen(after) for after in afters]
    befores = {
        pool: graph.shift(after, -1, steps) + graph.detached(start)
        for pool, after, start in zip(pools, afters, starts, strict=True)
    }
    linear = []
    for new, found in zip(graph.substitute(news, befores), slopes(news, pools), strict=True):
        weights = map(graph.detached, graph.substitute(list(found.values()), befores))
        linear.append(sum((w * pool for (pool, _), w in zip(found, weights, strict=True)), new))
    return [*map(graph.steered, afters, _recur(pools, linear, starts))]


def _recur(pools: Vector, news: Vector, starts: Sequence[Node]) -> Vector:
    carried, news = [graph.placeholder() for _ in pools], _latest_factor_last(pools, news)
    serial, inputs = set(pools), dict.fromkeys(starts)
    for node in graph.walk(news):
        if not serial.isdisjoint(node.args):
            serial.add(node)
            inputs |= {arg: None for arg in node.args if arg not in serial}
    given = {
        node: graph.placeholder(node.active)
        for node in (*inputs, *news)
        if node not in serial and node.op != "constant"
    }
    entering = {p: c + given[start] for p, c, start in zip(pools, carried, starts, strict=True)}
    results = graph.substitute(news, given | entering)
    recurrence = Recurrence(list(given.values()), carried, results, 1)
    return graph.sweep(recurrence, list(given), pools[0].layers)


def _latest_factor_last(pools: Vector, news: Vector) -> Vector:
    """Regroup products, so that a step waits for one multiplication where it waited for several."""
    waits, rebuilt = dict.fromkeys(pools, 1), {pool: pool for pool in pools}

    def factors(node: Node) -> Vector:
        is_square = node.op == "mul" and node.args[0] is node.args[1]
        if node in waits and node.op in ("mul", "neg") and not is_square:
            signs = [graph.MINUS_ONE] * (node.op == "neg")
            return [*signs, *(factor for arg in node.args for factor in factors(arg))]
        return [node]

    for node in graph.walk(news):
        if not any(arg in waits for arg in node.args):
            continue
        waits[node] = 1 + max(waits.get(arg, 0) for arg in node.args)
        if node.op == "mul" and len(factors(node)) > 1:
            ordered = sorted(factors(node), key=lambda factor: waits.get(factor, 0))
            rebuilt[node] = math.prod((rebuilt.get(f, f) for f in ordered), start=graph.ONE)
        else:
            [rebuilt[node]] = graph.substitute([node], {a: rebuilt.get(a, a) for a in node.args})
    return [rebuilt.get(new, new) for new in news]
