"""The LLVM instructions for the value of each node, and where values lie in memory."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from itertools import batched, zip_longest

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.elementary import EXPANSIONS, expanded, written_out
from pysbm.solvers.compiler.graph import Node
from pysbm.solvers.compiler.instructions import Instructions
from pysbm.solvers.compiler.native import widest_lanes
from pysbm.solvers.compiler.order import in_order

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul"}
_COMPARISONS = {"less": "olt", "at_most": "ole"}
_INTRINSICS = {"abs": "fabs", **{n: n for n in ("sqrt", "floor", "sin", "cos")}}
_AVX512_LANES, _CHAINS = 8, 5


class Values(Instructions):
    """``layer`` counts the passes of the present loop.

    Each use of the frame prefetches the number that lies ``frame_ahead`` of it.
    """

    def __init__(self, name: str, lanes: int, work_size: int) -> None:
        super().__init__(name, lanes)
        self.name, self.lanes, self.work_size = name, lanes, work_size
        self.number, self.layer, self.scratch_size, self.frame_ahead = self.real, "0", 0, 0
        self.values: MutableMapping[Node, str] = {}
        self.scalars: Mapping[Node, str] = {}  # outside a loop that takes several layers at once
        self.arrays: dict[object, int] = {}
        self.buffers = {buffer: f"%{buffer}" for buffer in ("work", "frame", "row")}
        self.tables: dict[Node, str] = {}

    def _value(self, node: Node) -> str:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def _needs_nothing_first(self, node: Node) -> bool:
        """A shortcut works out its own arguments, if it has to."""
        return node in self.values or node.op == "shortcut"

    def _compute(self, node: Node) -> str:
        op, real = node.op, self.real
        if op == "constant":
            return self._constant(node.data)
        if self.width > self.lanes and node in self.scalars:
            return self._broadcast("double", self.scalars[node])
        if op == "load":
            return self._load(self._address(node))
        if op == "table":
            label = self.tables.setdefault(node, f"@{self.name}.{len(self.tables)}")
            return self._load(
                self._do(f"getelementptr {self.number}, ptr {label}, i64 {self.layer}")
            )
        if node in self.arrays:
            return self._load(self._element(node))
        if op == "shift":
            return self._load(self._element(node.args[0], node.data))
        if op in EXPANSIONS:
            return self._value(self._expanded(node))
        if op == "shortcut":
            return self._branch(*node.args)
        if op == "polynomial":
            return self._value(written_out(node.args[0], node.data, is_alone=self.width == 1))
        args = [self._value(arg) for arg in node.args]
        if op in _ARITHMETIC:
            return self._do(f"{_ARITHMETIC[op]} contract {real} {args[0]}, {args[1]}")
        if op in _COMPARISONS:
            test = self._do(f"fcmp {_COMPARISONS[op]} {real} {args[0]}, {args[1]}")
            value = self._select(test, self._constant(1.0), self._constant(0.0))
            self.masks[value] = test
            return value
        if op in _INTRINSICS:
            return self._call(f"{_INTRINSICS[op]}.{self.suffix}", real, f"{real} {args[0]}")
        if op == "where":
            return self._select(self._mask(args[0]), args[1], args[2])
        if op == "neg":
            return self._do(f"fneg {real} {args[0]}")
        if op == "reciprocal":
            return self._do(f"fdiv {real} {self._constant(1.0)}, {args[0]}")
        if op in ("frozen", "spread"):
            return args[0]
        if op in ("past_sixteenth", "two_to_sixteenths", "doubled"):
            return self._with_avx512(op, *args)
        bits = self._on_bits(op, self._do(f"bitcast {real} {args[0]} to {self.whole}"))
        return self._do(f"bitcast {self.whole} {bits} to {real}")

    def _branch(self, condition: Node, *choices: Node) -> str:
        """Compute only the choice that is taken. The processor guesses it, and need not wait."""
        test, (*labels, joined) = (
            self._mask(self._value(condition)),
            [self._fresh() for _ in range(3)],
        )
        test = self._do(
            f"icmp eq i{self.width} {self._do(f'bitcast {self.mask} {test} to i{self.width}')}, -1"
        )
        self.lines.append(f"br i1 {test}, label {labels[0]}, label {labels[1]}")
        values, masks, arrivals = self.values, self.masks, []
        for label, choice in zip(labels, choices, strict=True):
            self.values, self.masks = ChainMap({}, values), ChainMap({}, masks)
            self._open(label)
            for node in in_order([choice], self._needs_nothing_first):
                self._value(node)
            arrivals.append(f"[{self._value(choice)}, %{self.block}]")
            self.lines.append(f"br label {joined}")
        self.values, self.masks = values, masks
        self._open(joined)
        return self._do(f"phi {self.real} {', '.join(arrivals)}")

    def _take_turns(self, exponentials: Sequence[Node]) -> None:
        """Each is one long chain, and a processor looks too little ahead to overlap many."""
        for group in batched(exponentials, _CHAINS):
            chains = (graph.walk([self._expanded(n)], self.values.__contains__) for n in group)
            for turn in reversed(list(zip_longest(*map(reversed, chains)))):
                for node in filter(None, turn):
                    self._value(node)

    def _expanded(self, node: Node) -> Node:
        return expanded(node, self.width == 1, self.width == _AVX512_LANES == widest_lanes())

    def _address(self, place: Node) -> str:
        buffer, offset = place.data
        if buffer == "shadow":
            buffer, offset = "work", offset + self.work_size
        if buffer == "frame" and self.frame_ahead and self.width > 1:
            self._fetch(self._pointer(buffer, offset + self.frame_ahead, layered=place.layers > 0))
        return self._pointer(buffer, offset, layered=place.layers > 0)

    def _element(self, node: Node, distance: int = 0) -> str:
        """This layer's entry in the node's array, which has a zero beyond each end."""
        if node not in self.arrays:
            self.arrays[node] = 2 * self.work_size + self.scratch_size + 1
            self.scratch_size += node.layers + 2
        return self._pointer("work", self.arrays[node] + distance, layered=True)

    def _pointer(self, buffer: str, offset: int | str, layered: bool) -> str:
        index = self._do(f"add i64 {self.layer}, {offset}") if layered else offset
        return self._do(f"getelementptr {self.number}, ptr {self.buffers[buffer]}, i64 {index}")
