"""Scalar arithmetic as one PyTensor node, with its gradient as another.

Written in PyTensor, a prior with dependent bounds is hundreds of nodes. Each takes time to
compile, and each allocates an array at every gradient, which together outlast the solver.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import pull_back

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "-{}",
    "less": "1.0 if {} < {} else 0.0",
    "at_most": "1.0 if {} <= {} else 0.0",
    "where": "{1} if {0} else {2}",
}


class Fused(Op):
    """A vector computed from a ``point`` and ``constants``, differentiable in the point."""

    __props__ = ("source", "size")

    def __init__(self, source: str, size: int, reverse: "Fused | None" = None) -> None:
        self.source, self.size, self.reverse = source, size, reverse

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Any]], size: int, constants: int) -> Self:
        """Record ``function(point, constants, xp)``, which works with a NumPy-like ``xp``."""
        point = _elements("point", size, active=True)
        results = function(point, _elements("constants", constants), graph)
        results = [graph.as_node(result) for result in results]
        changes = pull_back(zip(results, _elements("change", len(results)), strict=True))
        gradient = [changes.get(element, graph.ZERO) for element in point]
        reverse = cls(_source("point, constants, change", gradient), size)
        return cls(_source("point, constants", results), len(results), reverse)

    def __str__(self) -> str:
        return f"Fused{{size={self.size}}}"

    def make_node(self, *inputs: Any) -> Apply:
        result = pt.vector(dtype="float64", shape=(self.size,))
        return Apply(self, [pt.as_tensor(vector) for vector in inputs], [result])

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple[int]]:
        return [(self.size,)]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        with np.errstate(all="ignore"):
            outputs[0][0] = _function(self.source)(*inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position != 1] for position in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if self.reverse is None:
            raise NotImplementedError("The prior has first derivatives only.")
        return [self.reverse(*inputs, cotangents[0]), disconnected_type()]


@register_funcify_and_cache_key(Fused)
def _numba_implementation(op: Fused, **_: Any) -> tuple[Any, str]:
    return numba_njit(_function(op.source)), hashlib.sha256(op.source.encode()).hexdigest()


@cache
def _function(source: str) -> Callable[..., np.ndarray]:
    return compile_numba_function_src(source, "fused", {"np": np, "inf": np.inf, "nan": np.nan})


def _elements(vector: str, size: int, active: bool = False) -> list[graph.Node]:
    return [graph.load(vector, i, 0, graph.Pace.PARAMETERS, active) for i in range(size)]


def _source(arguments: str, results: Sequence[graph.Node]) -> str:
    """Write the function. Its text holds numbers and operations only, no name from a model."""
    names: dict[graph.Node, str] = {}
    lines = [f"def fused({arguments}):"]
    for node in graph.walk(results):
        operands = [names[operand] for operand in node.args]
        if node.op == "constant":
            value = repr(node.data)
        elif node.op == "load":
            value = "{}[{}]".format(*node.data)
        elif node.op in _TEMPLATES:
            value = _TEMPLATES[node.op].format(*operands)
        else:
            value = f"np.{node.op}({', '.join(operands)})"
        names[node] = f"v{len(names)}"
        lines.append(f"{names[node]} = {value}")
    lines.append(f"result = np.empty({len(results)})")
    lines += [f"result[{i}] = {names[node]}" for i, node in enumerate(results)]
    return "\n    ".join([*lines, "return result\n"])
