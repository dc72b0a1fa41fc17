"""Evaluating a graph at many draws at once, without compiling it through Numba."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.compile.mode import Mode
from pytensor.graph.replace import vectorize_graph

# Draws are taken in chunks of about this many results, which bounds the memory in use.
_CHUNK_VALUES = 2_000_000
_FIRST_CHUNK = 16
# Merging spares repeated solves. Other rewrites cost more time than they save here.
_MODE = Mode(linker="vm", optimizer="merge")


def compile_draws(outputs: Sequence[Any], inputs: Sequence[Any]) -> Callable[..., list[np.ndarray]]:
    """Return a function from draws of ``inputs`` to draws of ``outputs``.

    Its arguments and results are arrays with one leading axis, of draws.
    """
    batched = [pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in inputs]
    results = vectorize_graph(list(outputs), dict(zip(inputs, batched, strict=True)))
    with pytensor.config.change_flags(cxx=""):
        function = pytensor.function(batched, results, mode=_MODE, on_unused_input="ignore")

    def evaluate(*arrays: np.ndarray) -> list[np.ndarray]:
        count, done, step = len(arrays[0]), 0, _FIRST_CHUNK
        stores: list[np.ndarray] = []
        while done < count:
            with np.errstate(all="ignore"):
                parts = function(*(array[done : done + step] for array in arrays))
            stores = stores or [
                np.empty((count, *part.shape[part.ndim - output.ndim :]), part.dtype)
                for part, output in zip(parts, outputs, strict=True)
            ]
            for store, part in zip(stores, parts, strict=True):
                store[done : done + step] = part
            done += step
            width = sum(math.prod(store.shape[1:]) for store in stores)
            step = max(1, _CHUNK_VALUES // max(width, 500))
        return stores

    return evaluate


def evaluate_draws(outputs: Sequence[Any], draws: Mapping[Any, np.ndarray]) -> list[np.ndarray]:
    """Evaluate PyTensor variables, given the draws of the variables that they depend on.

    Parameters
    ----------
    draws
        For each variable, an array with one leading axis, of draws.
    """
    return compile_draws(outputs, list(draws))(*draws.values())


def flat_draws(group: xr.Dataset, name: str) -> np.ndarray:
    """Return a variable with its chains laid end to end."""
    values = group[name].transpose("chain", "draw", ...).to_numpy()
    return values.reshape(-1, *values.shape[2:])
