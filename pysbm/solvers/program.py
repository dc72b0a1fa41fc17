"""A request, compiled: its kernels in machine code, and the record that the time loop reads."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from pysbm.errors import SolverError
from pysbm.solvers import equilibrium, layout, time_loop
from pysbm.solvers.assembly import assemble, choose_method, library_module
from pysbm.solvers.compiler import native
from pysbm.solvers.compiler.emit import emit
from pysbm.solvers.compiler.graph import Node
from pysbm.solvers.compiler.kernels import Kernels, offset
from pysbm.solvers.layout import OBSERVE, PARAMETERS, RATES, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.request import INPUT_SCALE_NAME, Request
from pysbm.solvers.runs import initial_name
from pysbm.solvers.steppers import library

# Compiled graphs find their program here by its key, so they hold no address and can be cached.
REGISTRY_SYMBOL = "pysbm_programs"
REGISTRY = np.zeros((1 << 16, 2), dtype=np.int64)
llvm.add_symbol(REGISTRY_SYMBOL, REGISTRY.ctypes.data)
_PROGRAMS: dict[Request, "Program"] = {}
_COMPILING = threading.RLock()

_ENTRY = ctypes.CFUNCTYPE(
    ctypes.c_int64, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2, *[ctypes.c_void_p] * 4
)


class Program:
    """Machine code for one request. It lives as long as the process."""

    def __init__(self, request: Request) -> None:
        self.request, equations = request, Equations(request)
        sets = assemble(equations)
        kernels = sets[0]
        self.record = np.zeros((), dtype=layout.PROGRAM)
        self.address = self.record.ctypes.data
        self._load(sets, equations)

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
            **{name: layout.compiled(f, layout.ENTRY).address for name, f in entries.items()},
            "log": self.log.ctypes.data,
            "lanes": request.lanes,
            "max_steps": request.solver.max_steps,
            "status_place": offset(equations.status),
            "output_place": offset(outputs[0]),
            "output_count": _size(outputs),
            "output_run": request.stretch or 1,
            "roles": self._roles.ctypes.data,
            "keeps_going": request.keeps_going or request.weather == "reporting",
            "has_fixed_step": request.system.step is not None,
            "takes_many_steps": request.takes_many_steps,
            "is_cycle": request.advances,
            "is_linear": bool(request.unknowns) and equations.is_linear,
        }.items():
            self.record[name] = value
        for kind, places in {PARAMETERS: values, STEP: [*equations.courses.values()]}.items():
            self.record["input_places"][kind] = offset(places[0]) if places else 0
            self.record["input_counts"][kind] = _size(places)
        if RATES in kernels:
            self._stepper = library_module(choose_method(request)).LibraryStepper(
                self.record, library.Places(equations, kernels)
            )

    def _load(self, sets: Sequence[Kernels], equations: Equations) -> None:
        """Only the last set of kernels writes a tape."""
        routines, record, last = {}, self.record, len(sets) - 1
        for number, kernels in enumerate(sets):
            for kind, kernel in kernels.items():
                routines[f"forward{number}_{kind}"], reverse, frame_size = kernel.routines()
                record["largest_frame"] = max(
                    record["largest_frame"],
                    frame_size * (layout.MOST_STEPS if kernel.row_size else 1),
                )
                record["frame_sizes"][kind] = frame_size
                # Library steppers build their Jacobians from the reverse of the rates.
                if (self.request.is_differentiated and number == last) or kind == RATES:
                    routines[f"reverse{kind}"] = reverse
        work_size = equations.memory.size
        text, scratch_size = emit(routines, self.request.lanes, work_size)
        addresses = native.load(text, routines)
        for kind in sets[0]:
            record["kernels"][kind] = addresses[f"forward0_{kind}"]
            record["taping_kernels"][kind] = addresses[f"forward{last}_{kind}"]
            record["reverse_kernels"][kind] = addresses.get(f"reverse{kind}", 0)
        record["work_size"], record["memory_size"] = work_size, 2 * work_size + scratch_size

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
