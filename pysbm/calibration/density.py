"""A model's log density and gradient as one C function, compiled once and kept on disk.

PyTensor caches machine code, but differentiates, rewrites and links a graph anew every time,
which takes seconds. Keying the finished function by the graph as first written skips all that.
"""

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, c_double, c_void_p
from dataclasses import dataclass
from hashlib import sha256
from math import prod
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor
from numba import types
from numpy.typing import NDArray
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile import SharedVariable
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable, graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.link.numba.cache import compile_numba_function_src

import pysbm
from pysbm.calibration.graph_digest import graph_digest
from pysbm.errors import FitError
from pysbm.tables.forcing import Floats

# (point, gradient, address of each data array, their shapes) -> log density
_SIGNATURE = types.float64(
    types.CPointer(types.float64),
    types.CPointer(types.float64),
    types.CPointer(types.voidptr),
    types.CPointer(types.intp),
)
_USE_ANOTHER_SAMPLER = "Use pm.sample or pm.sample_smc, then pysbm.calibration.adopt(tree, model)."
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
    """

    def __init__(self, model: pm.Model, logp: Variable | None = None) -> None:
        if not model.free_RVs:
            raise FitError("The model has nothing to estimate: give some parameter a prior.")
        if discrete := [model.values_to_rvs[value].name for value in model.discrete_value_vars]:
            raise FitError(
                f"NUTS cannot sample {discrete[0]}: it is discrete. {_USE_ANOTHER_SAMPLER}"
            )
        self.model = model
        with _quick_compilation():
            self.logp = model.logp() if logp is None else logp
            start = model.initial_point(random_seed=0)
            self.shapes = [start[value.name].shape for value in model.value_vars]
            centre = np.concatenate([start[value.name].ravel() for value in model.value_vars])
            self.frame = Frame(centre.astype(float), np.ones(centre.size))
            self._shared = [x for x in graph_inputs([self.logp]) if isinstance(x, SharedVariable)]
            self._function = self._compile()

    @property
    def size(self) -> int:
        return self.frame.centre.size

    @contextmanager
    def bound(self, frame: Frame) -> Iterator[tuple[int, int, int]]:
        """Yield the addresses of the C function and of its last two arguments."""
        data = [np.require(x.get_value(borrow=True), requirements="C") for x in self._shared]
        arrays = [np.array(frame.centre, float), np.array(frame.scale, float), *data]
        addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
        lengths = np.array([length for array in data for length in array.shape], np.intp)
        yield self._function.address, addresses.ctypes.data, lengths.ctypes.data

    def __call__(self, point: Floats) -> tuple[float, Floats]:
        """Return the log density and its gradient at one point."""
        gradient = np.empty(self.size)
        origin = np.zeros(self.size)
        with self.bound(Frame(point, np.ones(self.size))) as (address, data, lengths):
            function = CFUNCTYPE(c_double, *[c_void_p] * 4)(address)
            return function(origin.ctypes.data, gradient.ctypes.data, data, lengths), gradient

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


def split(points: Floats, shapes: Sequence[tuple[int, ...]]) -> list[NDArray]:
    """Cut rows of flattened variables into one array of draws for each variable."""
    parts = np.split(points, np.cumsum([prod(shape) for shape in shapes])[:-1], axis=1)
    return [part.reshape(len(points), *shape) for part, shape in zip(parts, shapes, strict=True)]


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
