"""Steppers written in Python, which the time loop reaches through callbacks. They hold the GIL."""

import _thread
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from pysbm.solvers.layout import FAILED, KEEP, LIBRARY_GAVE_UP, NEEDS_NEXT, RATES, STEP
from pysbm.solvers.settings import SMALL_POOL
from pysbm.solvers.steppers.library import Places
from pysbm.tables.forcing import Floats

_DOUBLES = ctypes.POINTER(ctypes.c_double)
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, _DOUBLES, _DOUBLES, _DOUBLES, ctypes.c_void_p)
_RAW_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)


class AbstractPythonStepper(ABC):
    """Takes over a program's STEP kernel. Any exception is a failed solve."""

    def __init__(self, record: Any, places: Places) -> None:
        self.places, self.rtol = places, places.limits.rtol
        self._work_size, self._memory_size = int(record["work_size"]), int(record["memory_size"])
        self._rates = _RAW_KERNEL(int(record["kernels"][RATES]))
        self._pull_back = _RAW_KERNEL(int(record["reverse_kernels"][RATES]))
        self._callbacks = [self._as_kernel(step) for step in (self._forward, self._reverse)]
        for table, callback in zip(("kernels", "reverse_kernels"), self._callbacks, strict=True):
            record[table][STEP] = ctypes.cast(callback, ctypes.c_void_p).value

    @abstractmethod
    def advance(self, work: Floats, begin: float, end: float, state: Floats) -> Floats:
        """The state at ``end``."""

    @abstractmethod
    def retreat(
        self, work: Floats, begin: float, end: float, state: Floats, cotangent: Floats
    ) -> tuple[Floats, Floats]:
        """The gradients in the state at ``begin`` and in the differentiated coefficients."""

    def rates(self, work: Floats, time: float, state: Floats) -> Floats:
        places = self.places
        work[places.time], work[places.trial : places.rates] = time, state
        self._rates(work.ctypes.data, None, None, None)
        return work[places.rates : places.rates + places.size].copy()

    def jacobians(self, work: Floats, time: float, state: Floats) -> Floats:
        """The slopes of the rates in the state, then in the differentiated coefficients."""
        places, own = self.places, work.copy()
        own[places.time], own[places.trial : places.rates] = time, state
        shadow, rows = own[self._work_size : 2 * self._work_size], []
        columns = [*range(places.trial, places.rates), *places.differentiated]
        for row in range(places.size):
            shadow[:] = 0.0
            shadow[places.rates + row] = 1.0
            self._pull_back(own.ctypes.data, None, None, None)
            rows.append(shadow[columns])
        return np.array(rows)

    def atol(self, work: Floats, begin: float, end: float, state: Floats) -> float:
        size = np.abs(state).max() or np.abs(self.rates(work, begin, state)).max() * (end - begin)
        return self.places.limits.atol or self.rtol * SMALL_POOL * (size or 1.0)

    def _forward(self, work: Floats, frame: Floats, begin: float, end: float) -> Floats:
        state = work[self.places.state :][: self.places.size]
        frame[:] = state
        state[:] = self.advance(work, begin, end, frame.copy())
        return state

    def _reverse(self, work: Floats, frame: Floats, begin: float, end: float) -> Floats:
        places, shadow = self.places, work[self._work_size :]
        work[places.state :][: places.size] = frame
        cotangent = shadow[places.state :][: places.size]
        if cotangent.any():
            cotangent[:], gained = self.retreat(work, begin, end, frame.copy(), cotangent.copy())
            shadow[places.differentiated] += gained
        return cotangent

    def _as_kernel(self, step: Callable[[Floats, Floats, float, float], Floats]) -> Any:
        def kernel(work: Any, frame: Any, row: Any, program: Any) -> int:
            memory = np.ctypeslib.as_array(work, (self._memory_size,))
            saved = np.ctypeslib.as_array(frame, (self.places.size,))
            try:
                with np.errstate(all="ignore"):
                    if np.isfinite(step(memory, saved, row[0], row[self.places.row_size])).all():
                        return KEEP | NEEDS_NEXT
            except KeyboardInterrupt:
                _thread.interrupt_main()  # it cannot pass through compiled code
            except Exception:  # ctypes would swallow it, and the solve would go on unawares
                pass
            memory[self.places.status] = LIBRARY_GAVE_UP
            return FAILED

        return _KERNEL(kernel)
