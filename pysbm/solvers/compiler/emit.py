"""Expression graphs as LLVM text.

Every routine is ``i64 (ptr work, ptr frame, ptr row, ptr program, i64 count)``. Each number in
memory is ``lanes`` doubles side by side, one for each of the runs that are solved together. Layered
nodes become loops, so the size of the code does not depend on the number of layers. Where there is
only one run, neighbouring layers share each instruction instead.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import Node
from pysbm.solvers.compiler.native import widest_lanes
from pysbm.solvers.compiler.order import in_order
from pysbm.solvers.compiler.values import Values

type _Body = Callable[[list[str]], list[str]]

_READ_AHEAD = {"frame": 64, "row": 128}
_LEAST_FRAME_AHEAD = 100


@dataclass
class Routine:
    """Values to store, all computed before any is stored, and the bits of the returned flags.

    A bit is set if its condition holds in any lane. ``direction`` is that of time. With
    ``strides``, it takes ``count`` steps in one call, and those buffers move on so far with each.
    """

    stores: list[tuple[Node, Node]]
    flags: dict[int, Node] = field(default_factory=dict)
    direction: int = 1
    strides: Mapping[str, int] = field(default_factory=dict)


def emit(routines: Mapping[str, Routine], lanes: int, work_size: int) -> tuple[str, int]:
    """Return the module, and how many numbers of scratch space it needs after the shadow."""
    writers = [_Writer(name, routine, lanes, work_size) for name, routine in routines.items()]
    declarations = sorted({line for writer in writers for line in writer.declarations})
    text = "\n".join([*declarations, *(line for writer in writers for line in writer.lines)])
    return text, max(writer.scratch_size for writer in writers)


class _Writer(Values):
    """Writes one routine as a series of passes: scalars, then sweeps, then one loop over layers."""

    def __init__(self, name: str, routine: Routine, lanes: int, work_size: int) -> None:
        super().__init__(name, lanes, work_size)
        stores = [(place, graph.spread(value, place.layers)) for place, value in routine.stores]
        nodes = graph.walk([*(value for _, value in stores), *routine.flags.values()])
        self.places = [*(n for n in nodes if n.op == "load"), *(place for place, _ in stores)]
        if routine.strides:
            flags = self._write_steps(routine, nodes)
        else:
            ends = [p.data[1] + (p.layers or 1) for p in self.places if p.data[0] == "frame"]
            past_markers = max(ends, default=0) + 2
            self.frame_ahead = routine.direction * max(past_markers, _LEAST_FRAME_AHEAD)
            if any(node.layers for node in nodes):
                self._write_passes(nodes, [store for store in stores if store[0].layers])
            else:
                self._prefetch(routine, "row")
            self._write_numbers(nodes, [store for store in stores if not store[0].layers])
            flags = self._flags(routine.flags)
        self.lines += [f"ret i64 {flags}", "}"]
        for node, label in self.tables.items():
            entries = ", ".join(f"{self.real} {self._constant(value)}" for value in node.data)
            self.lines.append(
                f"{label} = private constant [{node.layers} x {self.real}] [{entries}]"
            )

    def _prefetch(self, routine: Routine, *buffers: str) -> None:
        """With many sites, the tape and the rows stream from memory: ask for later steps' now."""
        for buffer in buffers if self.lanes > 1 else ():
            used = [place.data[1] for place in self.places if place.data[0] == buffer]
            size = routine.strides.get(buffer, max(used, default=-2) + 2) if used else 0
            for offset in range(0, size, max(1, 8 // self.lanes)):
                ahead = offset + routine.direction * _READ_AHEAD[buffer]
                self._fetch(self._pointer(buffer, ahead, layered=False))

    def _write_steps(self, routine: Routine, nodes: Sequence[Node]) -> str:
        """Between steps, the memory stays in registers: a store costs as much as two products."""
        moving = [store for store in routine.stores if store[0].data[0] in routine.strides]
        held = dict(store for store in routine.stores if store not in moving)
        flags = []

        def body(entering: list[str]) -> list[str]:
            for buffer, stride in routine.strides.items():
                offset = self._do(f"mul i64 {self.layer}, {stride}")
                self.buffers[buffer] = self._pointer(buffer, offset, layered=False)
            self._prefetch(routine, "frame", "row")
            now = {place.data: value for place, value in zip(held, entering, strict=True)}
            self.values.update({n: now[n.data] for n in nodes if n.op == "load" and n.data in now})
            self._write_numbers(nodes, moving)
            flags.append(self._flags(routine.flags))
            return [self._value(value) for value in held.values()]

        starts = [self._load(self._address(place)) for place in held]
        span = ("0", "%count") if routine.direction > 0 else (self._do("add i64 %count, -1"), "-1")
        lasts = self._loop(*span, routine.direction, starts, body)
        for place, value in zip(held, lasts, strict=True):
            self._store(value, self._address(place))
        return flags[0]

    def _write_numbers(self, nodes: Sequence[Node], stores: Sequence[tuple[Node, Node]]) -> None:
        """Store each value as soon as it is known, which frees its register."""
        loads = [node for node in nodes if node.op == "load" and not node.layers]
        self._take_turns([node for node in nodes if node.op == "exp" and not node.layers])
        places: dict[Node, list[Node]] = {}
        for place, value in stores:
            places.setdefault(value, []).append(place)
        for node in in_order([*places], self._needs_nothing_first):
            self._value(node)
            for place in places.get(node, ()):
                for overwritten in (load for load in loads if load.data == place.data):
                    self._value(overwritten)
                self._store(self.values[node], self._address(place))

    def _write_passes(self, nodes: Sequence[Node], stores: Sequence[tuple[Node, Node]]) -> None:
        passes: dict[Node, int] = {}
        for node in nodes:
            waits = node.op in ("shift", "total", "sweep")
            passes[node] = max((passes[arg] + waits for arg in node.args), default=0)
        last = max(passes.values(), default=0)
        # What a later pass reads is kept in an array; loads are simply read again.
        kept = {value for _, value in stores if passes[value] < last and value.args}
        for node in nodes:
            for arg in node.args:
                later = passes[arg] < passes[node] and node.op != "total"
                is_cheap = not arg.args or arg.op == "spread"
                if arg.layers and later and (node.op == "shift" or not is_cheap):
                    kept.add(arg)
        for number in range(last + 1):
            now = [node for node in nodes if passes[node] == number]
            for node in now:
                if not node.layers:
                    self._value(node)
            for node in now:
                if node.op == "sweep":
                    self._write_sweep(
                        node, [n for n in now if n.op == "pick" and n.args[0] is node]
                    )
            layered = [node for node in now if node.layers and node.op not in ("sweep", "pick")]
            totals = [node for node in nodes if node.op == "total" and passes[node] == number + 1]
            self._write_loop(layered, kept, totals, stores if number == last else ())

    def _write_loop(
        self,
        nodes: Sequence[Node],
        kept: set[Node],
        totals: Sequence[Node],
        stores: Sequence[tuple[Node, Node]],
    ) -> None:
        def body(sums: list[str]) -> list[str]:
            if stride > 1:
                self._spread_over(layers)
            for node in nodes:
                if node in kept:
                    self._store(self._value(node), self._element(node))
                elif node.args:
                    self._value(node)
            terms = [self._value(node.args[0]) for node in totals]
            if self.inside:
                terms = [self._select(self.inside, term, self._constant(0.0)) for term in terms]
            for value, (place, _) in zip([self._value(v) for _, v in stores], stores, strict=True):
                self._store(value, self._address(place))
            return [
                self._do(f"fadd {self.real} {a}, {b}") for a, b in zip(sums, terms, strict=True)
            ]

        involved = [*nodes, *(node.args[0] for node in totals), *(place for place, _ in stores)]
        if not any(node.args or node in kept for node in nodes) and not totals and not stores:
            return
        layers = involved[0].layers
        stride = widest_lanes() if self.lanes == 1 and layers > 2 else 1
        self._set_width(stride * self.lanes)
        sums = self._over_layers(layers, stride, len(totals), body)
        if stride > 1:
            start = "double -0.0"
            sums = [
                self._call(
                    f"vector.reduce.fadd.{self.suffix}",
                    "double",
                    start,
                    f"{self.real} {sum_}",
                    flags="reassoc ",
                )
                for sum_ in sums
            ]
        self._set_width(self.lanes)
        self.inside = ""
        self.values.update(zip(totals, sums, strict=True))

    def _spread_over(self, layers: int) -> None:
        self.scalars, self.values = self.values, {}
        if layers % self.width:
            offsets = ", ".join(f"i64 {i - layers}" for i in range(self.width))
            beyond = self._do(f"add {self.whole} {self._broadcast('i64', self.layer)}, <{offsets}>")
            self.inside = self._do(f"icmp slt {self.whole} {beyond}, zeroinitializer")

    def _write_sweep(self, node: Node, picks: Iterable[Node]) -> None:
        recurrence = node.data

        def body(carried: list[str]) -> list[str]:
            inputs = [self._value(arg) for arg in node.args]
            self.values.update(zip(recurrence.inputs, inputs, strict=True))
            self.values.update(zip(recurrence.carried, carried, strict=True))
            for step in graph.walk(recurrence.results):
                self._value(step)
            for pick in picks:
                self._store(self.values[recurrence.results[pick.data]], self._element(pick))
            return [self.values[result] for result in recurrence.results[: len(carried)]]

        self._over_layers(node.layers, recurrence.direction, len(recurrence.carried), body)

    def _over_layers(self, layers: int, stride: int, carried: int, body: _Body) -> list[str]:
        first, end = (0, layers + -layers % stride) if stride > 0 else (layers - 1, -1)
        return self._loop(first, end, stride, [self._constant(0.0)] * carried, body)

    def _loop(
        self, first: int | str, end: int | str, stride: int, starts: Sequence[str], body: _Body
    ) -> list[str]:
        outside, before = self.values, self.block
        self.values = dict(outside)
        label, self.layer, *entering = (self._fresh() for _ in range(len(starts) + 2))
        self.lines.append(f"br label {label}")
        self._open(label)
        header = len(self.lines)
        leaving = body(entering)
        following = self._do(f"add i64 {self.layer}, {stride}")
        done = self._do(f"icmp eq i64 {following}, {end}")
        self.lines[header:header] = [
            f"{self.layer} = phi i64 [{first}, %{before}], [{following}, %{self.block}]",
            *(
                f"{name} = phi {self.real} [{start}, %{before}], [{value}, %{self.block}]"
                for name, start, value in zip(entering, starts, leaving, strict=True)
            ),
        ]
        after = self._fresh()
        self.lines.append(f"br i1 {done}, label {after}, label {label}")
        self._open(after)
        self.values = outside
        return leaving

    def _flags(self, flags: Mapping[int, Node]) -> str:
        result = "0"
        for bit, condition in flags.items():
            lanes = self._do(
                f"bitcast {self.mask} {self._mask(self._value(condition))} to i{self.lanes}"
            )
            anywhere = self._do(f"icmp ne i{self.lanes} {lanes}, 0")
            result = self._do(
                f"or i64 {result}, {self._do(f'select i1 {anywhere}, i64 {bit}, i64 0')}"
            )
        return result
