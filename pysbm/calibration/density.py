"""A model's log density and gradient as one C function, compiled once and kept on disk.

PyTensor caches machine code, but differentiates, rewrites and links a graph anew every time,
which takes seconds. Keying the finished function by the graph as first written skips all that.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, c_double, c_void_p
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from math import prod
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from numba import types
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable, graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.link.numba.cache import compile_numba_function_src

import pysbm
from pysbm.calibration.draws import compile_draws
from pysbm.calibration.graph_digest import graph_digest
from pysbm.calibration.points import flattened, split, unconstrained
from pysbm.calibration.recipe import recipe_of
from pysbm.errors import FitError
from pysbm.outside import is_outside
from pysbm.tables.forcing import Floats

# (point, gradient, address of each data array, their shapes) -> log density
_SIGNATURE = types.float64(
    types.CPointer(types.float64),
    types.CPointer(types.float64),
    types.CPointer(types.voidptr),
    types.CPointer(types.intp),
)
_C_FUNCTION = CFUNCTYPE(c_double, *[c_void_p] * 4)
_USE_ANOTHER_SAMPLER = "Use pm.sample or pm.sample_smc, then pysbm.calibration.adopt(tree, model)."
_ROWS_AT_ONCE = 32
_COSTLY_STATE_STEPS = 30_000
_compiled: dict[str, Any] = {}


@dataclass(frozen=True)
class Frame:
    """The sampler's coordinates: its point ``x`` stands for ``centre + scale * x``.

    Each chain starts within one ``scale`` of the centre or of one of the ``other_starts``.
    """

    centre: Floats
    scale: Floats
    other_starts: tuple[Floats, ...] = ()


class Density:
    """The log density of a model over its flattened, unconstrained variables.

    Shared variables, such as ``pm.Data``, are read at each use and never compiled in.

    Parameters
    ----------
    logp
        A graph of the model's value variables to use in place of ``model.logp()``.

    Attributes
    ----------
    differentiable
        False for an outside simulator. Nothing is compiled then, and there is no gradient.
    evaluations
        How many times the model has been solved from Python through this object.
    """

    def __init__(self, model: pm.Model, logp: Variable | None = None) -> None:
        if not model.free_RVs:
            raise FitError("The model has nothing to estimate: give some parameter a prior.")
        if discrete := [model.values_to_rvs[value].name for value in model.discrete_value_vars]:
            raise FitError(
                f"NUTS cannot sample {discrete[0]}: it is discrete. {_USE_ANOTHER_SAMPLER}"
            )
        self.model, self.evaluations = model, 0
        with _quick_compilation():
            self.logp = model.logp() if logp is None else logp
            self.differentiable = not is_outside([self.logp])
            start = model.initial_point(random_seed=0)
            self.shapes = [start[value.name].shape for value in model.value_vars]
            centre = np.concatenate([start[value.name].ravel() for value in model.value_vars])
            self.frame = Frame(centre.astype(float), np.ones(centre.size))
            self._shared = [x for x in graph_inputs([self.logp]) if isinstance(x, SharedVariable)]
            self._function = self._compile() if self.differentiable else None

    @property
    def size(self) -> int:
        return self.frame.centre.size

    @property
    def is_costly(self) -> bool:
        """Whether a solve takes milliseconds. Counted, not timed, so that a seed repeats."""
        recipe = recipe_of(self.model)
        system = recipe and getattr(recipe.simulator, "system", None)
        if not recipe or not system:
            return False
        states = len(system.thickness) * sum(pool.layered for pool in system.pools.values())
        start, forcings = recipe.plan.start.start, recipe.plan.forcings
        steps = sum(len(forcing.times) for forcing in forcings.runs.values())
        for forcing in forcings.spinups.values() if start.method == "spinup" else ():
            steps += start.cycles * sum(forcing.times < forcing.times[0] + (start.span or np.inf))
        return bool(states * steps >= _COSTLY_STATE_STEPS)

    @contextmanager
    def bound(self, frame: Frame) -> Iterator[tuple[int, int, int]]:
        """Yield the addresses of the C function and of its last two arguments."""
        if self._function is None:
            raise FitError(
                "This needs a gradient, which an outside simulator does not give."
                " Fit it with method='metropolis'."
            )
        data = [np.require(x.get_value(borrow=True), requirements="C") for x in self._shared]
        arrays = [np.array(frame.centre, float), np.array(frame.scale, float), *data]
        addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
        lengths = np.array([length for array in data for length in array.shape], np.intp)
        yield self._function.address, addresses.ctypes.data, lengths.ctypes.data

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        """Return the log density and its gradient at one point."""
        with self.function() as function:
            return function(point)

    @contextmanager
    def function(self) -> Iterator[Callable[[Floats], tuple[float, Floats]]]:
        """Yield the same as a call, at less cost for each point. Threads may share it."""
        unit = Frame(np.zeros(self.size), np.ones(self.size))
        with self.bound(unit) as (address, data, lengths):
            compiled = _C_FUNCTION(address)

            def function(point: Floats) -> tuple[float, Floats]:
                point, gradient = np.ascontiguousarray(point, float), np.empty(self.size)
                if point.shape != gradient.shape:
                    raise FitError(f"A point has {self.size} elements, unlike shape {point.shape}.")
                logp = compiled(point.ctypes.data, gradient.ctypes.data, data, lengths)
                self.evaluations += 1
                if np.isfinite(logp) and np.isfinite(gradient).all():
                    return logp, gradient
                return -np.inf, np.zeros(self.size)

            yield function

    def with_gradients(self, points: Floats, workers: int = 1) -> tuple[Floats, Floats]:
        """Return the log density and its gradient at each row: -inf and zero where they fail."""
        logp, gradients = np.empty(len(points)), np.empty(points.shape)
        # The C function releases the interpreter, so threads serve, and need no copy of the model.
        with self.function() as function, ThreadPoolExecutor(workers) as threads:

            def fill(rows: np.ndarray) -> None:
                for row in rows:
                    logp[row], gradients[row] = function(points[row])

            parts = np.array_split(np.arange(len(points)), len(points) // _ROWS_AT_ONCE + 1)
            list((threads.map if workers > 1 else map)(fill, parts))
        return logp, gradients

    def log_density(self, points: Floats, workers: int = 1) -> Floats:
        """Return the log density at points along the last axis, or -inf where a solve fails.

        An outside simulator spreads its runs over its own workers.
        """
        rows = np.asarray(points, float).reshape(-1, self.size)
        if self.differentiable:
            return self.with_gradients(rows, workers)[0].reshape(np.shape(points)[:-1])
        self.evaluations += len(rows)
        [logp] = self._uncompiled(*split(rows, self.shapes))
        return np.where(np.isfinite(logp), logp, -np.inf).reshape(np.shape(points)[:-1])

    def terms(self, points: Floats) -> Floats:
        """Return, for each row, the terms that add up to the log-likelihood."""
        self.evaluations += len(points)
        return self._terms(*split(points, self.shapes))[0]

    def points_of(self, fit: xr.DataTree) -> Floats:
        """Return a fit's draws as points, by chain and draw."""
        draws = unconstrained(fit, self.model)
        if [values.shape[1:] for values in draws] != self.shapes:
            raise FitError(
                "The fit's free variables differ in size from the model's. Give a fit of a model"
                " with the same parameters and groups."
            )
        return flattened(draws).reshape(fit["posterior"].sizes["chain"], -1, self.size)

    @cached_property
    def _uncompiled(self) -> Callable[..., list[np.ndarray]]:
        return compile_draws([self.logp], self.model.value_vars)

    @cached_property
    def _terms(self) -> Callable[..., list[np.ndarray]]:
        terms = self.model.logp(self.model.observed_RVs, sum=False)
        return compile_draws([pt.concatenate([t.ravel() for t in terms])], self.model.value_vars)

    def _compile(self) -> Any:
        source = _source(self.shapes, self.model.value_vars, self._shared)
        digest = graph_digest([*self.model.value_vars, *self._shared], [self.logp])
        if digest is None:
            return _c_function(source, None, graph=self._compile_graph())
        versions = [library.__version__ for library in (pysbm, pm, pytensor, numba, np)]
        key = sha256(repr((source, digest, self.model.check_bounds, versions)).encode()).hexdigest()
        if key not in _compiled:
            # Numba looks for `graph` only if it finds nothing under this key on disk.
            with suppress(numba.TypingError):
                _compiled[key] = _c_function(source, key)
        if key not in _compiled:
            _compiled[key] = _c_function(source, key, graph=self._compile_graph())
        return _compiled[key]

    def _compile_graph(self) -> Any:
        values = self.model.value_vars
        data = [shared.type() for shared in self._shared]
        logp = rewrite_pregrad(self.logp)
        try:
            gradients = pytensor.grad(logp, values, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError) as error:
            raise FitError(
                f"The model has no gradient ({error}). {_USE_ANOTHER_SAMPLER}"
            ) from error
        outputs = graph_replace(
            [logp, *gradients], dict(zip(self._shared, data, strict=True)), strict=False
        )
        with self.model:  # pm.compile takes check_bounds from the model in context.
            function = pm.compile([*values, *data], outputs, mode="NUMBA", on_unused_input="ignore")
        return function.vm.jit_fn


@contextmanager
def _quick_compilation() -> Iterator[None]:
    # With fast-math, code that was just compiled and code from the cache round differently.
    with pytensor.config.change_flags(numba__fastmath=False), collector_paused():
        yield


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection, which would rescan the compiler's many objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _c_function(source: str, key: str | None, **names: Any) -> Any:
    namespace = {"__name__": __name__, "np": np, "carray": numba.carray, **names}
    function = compile_numba_function_src(source, "log_density", namespace, cache_key=key)
    cache = key is not None and pytensor.config.numba__cache
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot cache compiled function")
        return numba.cfunc(_SIGNATURE, cache=cache, error_model="numpy")(function)


def _source(
    shapes: Sequence[tuple[int, ...]], values: Sequence[Variable], shared: Sequence[Variable]
) -> str:
    """Write the C entry point. It copies by loops: slice assignment is slow to compile."""
    size = sum(prod(shape) for shape in shapes)
    arguments, copies, first = [], [], 0
    for number, (shape, value) in enumerate(zip(shapes, values, strict=True), start=1):
        last = first + prod(shape)
        cast = "" if value.type.dtype == "float64" else f".astype(np.{value.type.dtype})"
        if shape:
            arguments.append(f"x[{first}:{last}].reshape({shape}){cast}")
            copies.append(f"for i, g in enumerate(out[{number}].flat): gradient[{first} + i] = g")
        else:
            arguments.append(f"np.array(x[{first}]){cast}")
            copies.append(f"gradient[{first}] = out[{number}].item()")
        first = last
    axis = 0
    for number, variable in enumerate(shared, start=2):
        if not hasattr(variable.type, "ndim"):
            raise FitError(f"The model's log density is itself random. {_USE_ANOTHER_SAMPLER}")
        shape_text = "".join(f"lengths[{axis + i}], " for i in range(variable.type.ndim))
        dtype = "bool_" if variable.type.dtype == "bool" else variable.type.dtype
        arguments.append(f"carray(data[{number}], ({shape_text}), np.{dtype})")
        axis += variable.type.ndim
    newline = "\n    "
    return f"""
def log_density(point, gradient, data, lengths):
    centre = carray(data[0], {size}, np.float64)
    scale = carray(data[1], {size}, np.float64)
    x = np.empty({size})
    for i in range({size}):
        x[i] = centre[i] + scale[i] * point[i]
        gradient[i] = 0.0
    try:
        out = graph({", ".join(arguments)})
    except Exception:
        return np.nan
    logp = out[0].item()
    if not np.isfinite(logp):
        return logp
    {newline.join(copies)}
    for i in range({size}):
        gradient[i] *= scale[i]
    return logp
"""
