"""The solver as PyTensor Ops. Under Numba they call compiled code directly, never Python.

Each takes a flat vector of values and a schedule. The schedule names its program, so the code
generated here is the same for every model.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from llvmlite import ir
from numba.extending import intrinsic
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op, node_rewriter
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.rewriting.basic import register_specialize

from pysbm.caches.guards import guard_pytensor
from pysbm.solvers import layout
from pysbm.solvers.layout import DOUBLES, INTEGERS, PROGRAM_TYPE, SCHEDULE_TYPE, call, pointer
from pysbm.solvers.problem import Problem, run_backward, run_forward
from pysbm.solvers.program import REGISTRY, REGISTRY_SYMBOL, program_for
from pysbm.solvers.request import Request

_REGISTRY_SIZE = len(REGISTRY)
guard_pytensor()


class SolverOp(Op):
    """``run_names`` serve messages only."""

    __props__ = ("request", "size")

    def __init__(self, request: Request, size: int, run_names: Sequence[str] = ()) -> None:
        self.request, self.size, self.run_names = request, size, run_names


class Solve(SolverOp):
    """The results. Where a gradient is wanted too, a rewrite shares the taped solve."""

    gufunc_signature = "(v),(s)->(r)"

    def make_node(self, values: Any, schedule: Any) -> Apply:
        return Apply(self, [values, schedule], [pt.vector(dtype="float64", shape=(self.size,))])

    def infer_shape(self, node: Apply, shapes: Any) -> list[tuple[int]]:
        return [(self.size,)]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = run_forward(self.request, *inputs, taped=False)[0]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        # An equilibrium's gradient needs only the equilibrium.
        tape = (
            outputs[0] if self.request.unknowns else TapedSolve(self.request, self.size)(*inputs)[1]
        )
        return [Adjoint(self.request, self.size)(*inputs, tape, cotangents[0]), disconnected_type()]


class TapedSolve(SolverOp):
    """The results, and the tape for their gradient."""

    gufunc_signature = "(v),(s)->(r),(t)"

    def make_node(self, values: Any, schedule: Any) -> Apply:
        return Apply(
            self, [values, schedule], [pt.vector(dtype="float64", shape=(self.size,)), pt.dvector()]
        )

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0], outputs[1][0] = run_forward(self.request, *inputs, taped=True)


class Adjoint(SolverOp):
    """The gradient in the values."""

    gufunc_signature = "(v),(s),(t),(r)->(v)"

    def make_node(self, values: Any, schedule: Any, tape: Any, cotangent: Any) -> Apply:
        return Apply(self, [values, schedule, tape, pt.cast(cotangent, "float64")], [values.type()])

    def infer_shape(self, node: Apply, shapes: Any) -> list[Any]:
        return [shapes[0]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        outputs[0][0] = run_backward(self.request, *inputs)


def apply(problem: Problem, values: Any) -> Any:
    """Solve inside a PyTensor graph. The schedule is shared, to keep it out of compiled code."""
    schedule = pytensor.shared(problem.schedule, name="schedule", borrow=True)
    return Solve(problem.request, problem.size, problem.run_names)(values, schedule)


@register_specialize
@node_rewriter([Solve])
def _share_the_taped_solve(graph: Any, node: Apply) -> list[Any] | None:
    for client, _ in graph.clients[node.inputs[1]]:
        if isinstance(client.op, TapedSolve) and client.inputs == node.inputs:
            return [client.outputs[0]]
    return None


@intrinsic
def _registry(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        module = builder.module
        return module.globals.get(REGISTRY_SYMBOL) or ir.GlobalVariable(
            module, ir.IntType(64), REGISTRY_SYMBOL
        )

    return INTEGERS(), generate


@numba.njit(inline="always")
def _open(schedule: Any) -> Any:
    head, registry = pointer(schedule, SCHEDULE_TYPE), _registry()
    slot = head.key % _REGISTRY_SIZE
    while registry[2 * slot] != head.key:
        slot = (slot + 1) % _REGISTRY_SIZE
    return pointer(registry[2 * slot + 1], PROGRAM_TYPE), head


def _forward(finds_equilibrium: bool, taped: bool) -> Any:
    @numba_njit
    def forward(values: Any, schedule: Any) -> Any:
        values, schedule = np.ascontiguousarray(values), np.ascontiguousarray(schedule)
        program, head = _open(schedule)
        results = np.empty(head.result_size)
        tape = np.empty(layout.tape_sizes(program, head)[0] if taped else 1)
        tape[0] = tape.size if taped else 0
        entry = program.equilibrium if finds_equilibrium else program.forward
        space = pointer(tape, DOUBLES)
        call(
            entry,
            program,
            head,
            0,
            head.blocks,
            pointer(values, DOUBLES),
            pointer(results, DOUBLES),
            space,
            space,
        )
        layout.keep_until_here(values, schedule, tape)
        if taped:
            return results, tape
        return results

    return forward


def _backward(finds_equilibrium: bool) -> Any:
    @numba_njit
    def backward(values: Any, schedule: Any, tape: Any, cotangent: Any) -> Any:
        values, schedule, cotangent = (
            np.ascontiguousarray(values),
            np.ascontiguousarray(schedule),
            np.ascontiguousarray(cotangent),
        )
        program, head = _open(schedule)
        gradient = np.zeros(values.size)
        entry = program.equilibrium_backward if finds_equilibrium else program.backward
        call(
            entry,
            program,
            head,
            0,
            head.blocks,
            pointer(values, DOUBLES),
            pointer(cotangent, DOUBLES),
            pointer(tape, DOUBLES),
            pointer(gradient, DOUBLES),
        )
        layout.keep_until_here(values, schedule, tape, cotangent)
        return gradient

    return backward


@register_funcify_and_cache_key(SolverOp)
def _numba_implementation(op: SolverOp, node: Apply, **_: Any) -> tuple[Any, str]:
    program_for(op.request)
    finds_equilibrium = bool(op.request.unknowns)
    if isinstance(op, Adjoint):
        function = _backward(finds_equilibrium)
    else:
        function = _forward(finds_equilibrium, taped=isinstance(op, TapedSolve))
    return function, f"pysbm.{type(op).__name__}.{finds_equilibrium}.{_source_digest()}"


@cache
def _source_digest() -> str:
    sources = (Path(file).read_bytes() for file in (__file__, layout.__file__))
    return hashlib.sha256(b"".join(sources)).hexdigest()
