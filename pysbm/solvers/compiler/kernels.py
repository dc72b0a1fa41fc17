"""Kernels: updates of a solver's memory, from which their own reverse passes are derived.

A kernel writes what it overwrites to a frame of the tape. Its reverse puts that back, and moves
the gradient, which lives in a shadow copy of the memory, from its results to what it read.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import pull_back
from pysbm.solvers.compiler.emit import Routine
from pysbm.solvers.compiler.graph import ONE, ZERO, Node, Pace, where
from pysbm.solvers.layout import AGAIN, FAILED, KEEP, NEEDS_NEXT, NEEDS_SECOND


class Memory:
    """Hands out consecutive places in one buffer."""

    def __init__(self, buffer: str) -> None:
        self.buffer, self.size = buffer, 0

    def place(self, layers: int = 0, pace: Pace = Pace.STATE, active: bool = False) -> Node:
        node = graph.load(self.buffer, self.size, layers, pace, active)
        self.size += layers or 1
        return node

    def place_for(self, node: Node) -> Node:
        return self.place(node.layers, node.pace, node.active)


def offset(place: Node) -> int:
    return place.data[1]


@dataclass(frozen=True)
class Kernel:
    """Simultaneous assignments, as places and their new values.

    Attributes
    ----------
    updates
        Undone in reverse. They are made only in lanes where ``when`` holds.
    results
        Read straight after the call, so never undone.
    control
        The solver's bookkeeping, which the reverse pass sees only through ``graph.frozen``.
    remember
        Values that are cheaper to keep on the tape than to compute again.
    guarded
        Places whose value may go unused. It then passes no gradient, even if its slope is infinite.
    again, needs_next, needs_second, failed
        Ask the time loop to repeat this kernel, to call the next one, failing that to call the one
        after it, or to give up.
    row_size
        If given, one call takes the steps of several rows.
    """

    updates: Mapping[Node, Node] = field(default_factory=dict)
    results: Mapping[Node, Node] = field(default_factory=dict)
    control: Mapping[Node, Node] = field(default_factory=dict)
    remember: Sequence[Node] = ()
    guarded: frozenset[Node] = frozenset()
    when: Node = ONE
    again: Node = ZERO
    needs_next: Node = ONE
    needs_second: Node = ONE
    failed: Node = ZERO
    row_size: int = 0

    @property
    def values(self) -> list[Node]:
        assigned = (*self.updates.values(), *self.results.values(), *self.control.values())
        flags = (self.when, self.again, self.needs_next, self.needs_second, self.failed)
        return [*assigned, *self.remember, *flags]

    def with_values(self, values: Sequence[Node]) -> Self:
        new = dict(zip(self.values, values, strict=True))

        def renewed(part: Any) -> Any:
            if isinstance(part, Mapping):
                return {place: new[value] for place, value in part.items()}
            if isinstance(part, Sequence):
                return [new[value] for value in part]
            return new[part] if isinstance(part, Node) else part

        return replace(self, **{f.name: renewed(getattr(self, f.name)) for f in fields(self)})

    def setting(self, control: Mapping[Node, Node]) -> Self:
        return replace(self, control={**self.control, **control})

    def untaped(self) -> Self:
        """The same assignments, with nothing kept to undo them."""
        made = {place: where(self.when, value, place) for place, value in self.updates.items()}
        return replace(self, updates={}, control={**made, **self.control}, remember=())

    def routines(self) -> tuple[Routine, Routine, int]:
        """The forward routine, the reverse one, and the size of a frame."""
        gradient = self._gradient_stores()
        plain = graph.unsteered([*gradient.values(), *self.values])
        kernel = self.with_values(plain[len(gradient) :])
        return kernel._routines(dict(zip(gradient, plain, strict=False)))

    @property
    def _when(self) -> Node:
        """The rows stay as they are, so what they alone decide need not be kept."""
        buffers = {node.data[0] for node in graph.walk([self.when]) if node.op == "load"}
        return self.when if buffers <= {"row"} else graph.frozen(self.when)

    def _routines(self, gradient: Mapping[Node, Node]) -> tuple[Routine, Routine, int]:
        frame, when = Memory("frame"), self._when
        saved = {place: frame.place_for(place) for place in self.updates}
        known = {
            v: place for place, v in self.updates.items() if v.args and v.layers == place.layers
        }
        worth_keeping = set(self.remember)

        def is_kept(node: Node) -> bool:
            return node not in known and (node.op == "frozen" or node in worth_keeping)

        needed = graph.walk(gradient.values(), lambda node: node in known or is_kept(node))
        saved |= {node: frame.place_for(node) for node in needed if node.args and is_kept(node)}
        recalled = graph.substitute(list(gradient.values()), known | saved)
        strides = {"frame": frame.size, "row": self.row_size} if self.row_size else {}
        reverse = Routine(
            [*zip(gradient, recalled, strict=True), *((p, saved[p]) for p in self.updates)],
            direction=-1,
            strides=strides,
        )
        forward = Routine(
            [
                *((place, node) for node, place in saved.items()),
                *((place, where(when, value, place)) for place, value in self.updates.items()),
                *self.results.items(),
                *self.control.items(),
            ],
            {
                AGAIN: self.again,
                NEEDS_NEXT: self.needs_next,
                NEEDS_SECOND: self.needs_second,
                FAILED: self.failed,
                KEEP: self.when if self.updates or self.results else ZERO,
            },
            strides=strides,
        )
        return forward, reverse, frame.size

    def _gradient_stores(self) -> dict[Node, Node]:
        assigned = {p: v for p, v in {**self.updates, **self.results}.items() if p.active}
        seeds = {place: _shadow(place) for place in assigned}
        seeds |= {p: where(seed, seed, ZERO) for p, seed in seeds.items() if p in self.guarded}
        pulled = pull_back(zip(assigned.values(), seeds.values(), strict=True))
        stores = {}
        for place in dict.fromkeys([*assigned, *pulled]):
            before = _shadow(place)
            after = (ZERO if place in assigned else before) + pulled.get(place, ZERO)
            stores[before] = where(self._when, after, before)
        return stores


type Kernels = Mapping[int, Kernel]


def _shadow(place: Node) -> Node:
    return graph.load("shadow", offset(place), place.layers, Pace.STATE, False)


def hoist(kernels: Iterable[Kernel], pace: Pace, memory: Memory) -> tuple[Kernel, list[Kernel]]:
    """Lift what changes only at ``pace`` into a kernel of its own. Returns it, and the rest."""
    kernels = list(kernels)
    values = [value for kernel in kernels for value in kernel.values]
    nodes = graph.walk(values, lambda node: node.pace <= pace)
    places = {node: memory.place_for(node) for node in nodes if node.pace == pace}
    lifted = Kernel(updates={place: node for node, place in places.items()})
    return lifted, [
        kernel.with_values(graph.substitute(kernel.values, places)) for kernel in kernels
    ]


def without_unread(kernels: Kernels) -> dict[int, Kernel]:
    """Leave out the updates on which no result depends."""
    wanted: set[Node] = set()
    while True:
        needed = {
            kind: replace(
                k, updates={p: v for p, v in k.updates.items() if p in wanted}, remember=()
            )
            for kind, k in kernels.items()
        }
        read = set(graph.walk(value for kernel in needed.values() for value in kernel.values))
        if read <= wanted:
            return {
                kind: replace(kernel, remember=[n for n in kernels[kind].remember if n in read])
                for kind, kernel in needed.items()
            }
        wanted = read
