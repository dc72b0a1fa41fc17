"""A request, compiled: its kernels in machine code, and the record that the time loop reads."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np

from pysbm.errors import ModelError, SolverError
from pysbm.solvers import equilibrium, layout, time_loop
from pysbm.solvers.compiler import native
from pysbm.solvers.compiler.emit import emit
from pysbm.solvers.compiler.graph import Node, Pace
from pysbm.solvers.compiler.kernels import Kernel, hoist, offset
from pysbm.solvers.layout import ENTER, JUMP, OBSERVE, PARAMETERS, RATES, START
from pysbm.solvers.lowering import Equations
from pysbm.solvers.request import INPUT_SCALE_NAME, Request, initial_name
from pysbm.solvers.settings import LIBRARY_METHODS
from pysbm.solvers.steppers import exponential, fixed_step, library, rosenbrock, switching
from pysbm.solvers.steppers.base import Stepper

# Above this many pools and totals, powers of a matrix cost more than Rosenbrock steps.
_MOST_EXPONENTIAL_STATES = 12
_STEPPERS: dict[str, Callable[[Equations], Stepper]] = {
    "exponential": exponential.stepper,
    "rosenbrock": rosenbrock.stepper,
    "switching": switching.stepper,
    "map": fixed_step.stepper,
    **dict.fromkeys(LIBRARY_METHODS, library.stepper),
}

# Compiled graphs find their program here by its key, so they hold no address and can be cached.
REGISTRY_SYMBOL = "pysbm_programs"
REGISTRY = np.zeros((1 << 16, 2), dtype=np.int64)
llvm.add_symbol(REGISTRY_SYMBOL, REGISTRY.ctypes.data)
_PROGRAMS: dict[Request, "Program"] = {}
_COMPILING = threading.RLock()

_ENTRY = ctypes.CFUNCTYPE(
    ctypes.c_int64, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 4
)


def choose_method(equations: Equations) -> str:
    """The method asked for, if the system allows it; for "auto", the best for its structure."""
    system, method = equations.system, equations.request.solver.method
    if system.step is not None:
        if method not in ("auto", "map"):
            raise ModelError(
                f'{system.name} is a fixed step, so its solver is "map", not "{method}".'
            )
        return "map"
    if method == "map":
        raise ModelError(f'The solver "map" needs a fixed step, and {system.name} has none.')
    if method not in ("auto", "exponential"):
        return method
    is_layered = any(place.layers for place in equations.state)
    is_exact = not is_layered and equations.is_linear
    if method == "exponential" and not is_exact:
        raise ModelError(
            'The solver "exponential" needs fluxes and totals that are linear in the pools, '
            f'stepwise drivers, no layers and no explicit time. Use "rosenbrock" for {system.name}.'
        )
    is_small = len(equations.state) <= _MOST_EXPONENTIAL_STATES
    if is_exact and (is_small or method != "auto"):
        return "exponential"
    return "rosenbrock" if is_layered else "switching"


@cache
def _entry_point(function: Callable[..., int]) -> Any:
    return numba.cfunc(layout.ENTRY, **layout.COMPILED)(function)


class Plan:
    """A request's kernels as graphs, and where their numbers lie. Nothing is compiled yet."""

    def __init__(self, request: Request) -> None:
        self.request, self.equations = request, Equations(request)
        self.method = choose_method(self.equations)
        if self.method in LIBRARY_METHODS:
            self.library().require()

    def library(self) -> Any:
        return import_module(f"pysbm.solvers.steppers.{self.method}")

    def kernels(self) -> dict[int, Kernel]:
        equations, memory = self.equations, self.equations.memory
        kernels = {START: equations.start_kernel(), OBSERVE: equations.observe_kernel()}
        if self.request.events:
            kernels[JUMP] = equations.jump_kernel()
        if self.request.advances:
            stepper = _STEPPERS[self.method](equations)
            kernels |= stepper.kernels
            if stepper.hoists_drivers:
                kernels[ENTER], rest = hoist(stepper.kernels.values(), Pace.DRIVERS, memory)
                kernels |= zip(stepper.kernels, rest, strict=True)
        lifted, rest = hoist(kernels.values(), Pace.PARAMETERS, memory)
        return {PARAMETERS: lifted, **dict(zip(kernels, rest, strict=True))}


class Program:
    """Machine code for one request. It lives as long as the process."""

    def __init__(self, request: Request) -> None:
        plan = Plan(request)
        self.request, equations, kernels = request, plan.equations, plan.kernels()
        self.record = np.zeros((), dtype=layout.PROGRAM)
        self.address = self.record.ctypes.data
        self._load(kernels, equations, needs_reverse=request.is_differentiated)

        values, outputs = list(equations.values.values()), list(kernels[OBSERVE].results)
        self.log = np.zeros((layout.LOG_LENGTH, layout.LOG_HEADER + _size(values)))
        self._roles = np.array(_roles(request), dtype=np.int64)
        entries: dict[str, Callable[..., int]] = {"forward": time_loop.forward}
        if request.is_differentiated:
            entries["backward"] = time_loop.backward
        if request.unknowns:
            entries |= {
                "equilibrium": equilibrium.forward,
                "equilibrium_backward": equilibrium.backward,
            }
        for name, value in {
            **{name: _entry_point(function).address for name, function in entries.items()},
            "log": self.log.ctypes.data,
            "lanes": request.lanes,
            "max_steps": request.solver.max_steps,
            "status_place": offset(equations.status),
            "parameter_place": offset(values[0]) if values else 0,
            "parameter_count": _size(values),
            "output_place": offset(outputs[0]),
            "output_count": _size(outputs),
            "roles": self._roles.ctypes.data,
            "is_linear": bool(request.unknowns) and equations.is_linear,
        }.items():
            self.record[name] = value
        if RATES in kernels:
            self._stepper = plan.library().LibraryStepper(
                self.record, library.Places(equations, kernels)
            )

    def _load(self, kernels: dict[int, Kernel], equations: Equations, needs_reverse: bool) -> None:
        routines, record = {}, self.record
        for kind, kernel in kernels.items():
            forward, reverse, record["frame_sizes"][kind] = kernel.routines()
            routines[f"forward{kind}"] = forward
            # Library steppers build their Jacobians from the reverse of the rates.
            if needs_reverse or kind == RATES:
                routines[f"reverse{kind}"] = reverse
        work_size = equations.memory.size
        text, scratch_size = emit(routines, self.request.lanes, work_size)
        addresses = native.load(text, routines)
        for kind in kernels:
            record["kernels"][kind] = addresses[f"forward{kind}"]
            record["reverse_kernels"][kind] = addresses.get(f"reverse{kind}", 0)
        record["work_size"], record["memory_size"] = work_size, 2 * work_size + scratch_size
        record["largest_frame"] = record["frame_sizes"].max()

    @cache  # noqa: B019 - programs are never freed
    def entry(self, name: str) -> Callable[..., int]:
        return _ENTRY(int(self.record[name]))


def program_for(request: Request) -> Program:
    with _COMPILING:
        if request not in _PROGRAMS:
            if len(_PROGRAMS) > len(REGISTRY) // 2:
                raise SolverError("Too many different models for one process: start a new one.")
            program = _PROGRAMS[request] = Program(request)
            slot = request.key % len(REGISTRY)
            while REGISTRY[slot, 0]:
                slot = (slot + 1) % len(REGISTRY)
            REGISTRY[slot] = request.key, program.address
        return _PROGRAMS[request]


def _size(places: list[Node]) -> int:
    return sum(place.layers or 1 for place in places)


def _roles(request: Request) -> list[int]:
    roles = {INPUT_SCALE_NAME: layout.INPUT_SCALE}
    for name, pool in request.system.pools.items():
        roles[initial_name(name)] = layout.MASS if pool.substance else layout.ANY_SIGN
    return [
        roles[name] for name in request.unknowns for _ in range(request.values[name].layers or 1)
    ]
