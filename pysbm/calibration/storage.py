"""Fits on disk: one NetCDF file each, written atomically and holding nothing but data."""

import json
import os
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm import __version__
from pysbm.atomic import atomic_write
from pysbm.diagnostics import require_fit
from pysbm.errors import FitError

FORMAT = 1
_LIBRARIES = ("pymc", "pytensor", "nutpie", "numba", "arviz", "numpy", "scipy", "sympy")


def save(fit: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a fit to a NetCDF file, with its recipe, settings, seed and library versions.

    Trees from any PyMC sampler can be saved. To predict from one later, `adopt` it first.
    """
    require_fit(fit)
    try:
        with atomic_write(Path(path).expanduser()) as temporary:
            write_fit(fit, temporary)
    except OSError as error:
        raise FitError(f"Cannot save the fit to {path}: {error.strerror or error}.") from error


def write_fit(fit: xr.DataTree, path: Path) -> None:
    """Like `save`, for a caller that makes the write atomic itself."""
    tree = xr.DataTree.from_dict(
        {node.path: _storable(node.to_dataset(inherit=False)) for node in fit.subtree}
    )
    tree.attrs = {"versions": library_versions(), **tree.attrs, "pysbm_format": FORMAT}
    write_tree(tree, path)


def write_tree(tree: xr.DataTree, path: Path) -> None:
    # By way of memory, since HDF5 cannot close a file on a disk that has filled up.
    path.write_bytes(tree.to_netcdf(engine="h5netcdf"))


def load(path: str | os.PathLike[str], *, simulator: Any = None) -> xr.DataTree:
    """Read a fit that `save` wrote into memory. No code or command in the file is ever run.

    Parameters
    ----------
    simulator
        The ``OutsideModel`` that was fitted, or a ``SoilModel`` of your own with prepared drivers.
        A fit of either needs it again to predict or refit.
    """
    file = Path(path).expanduser().absolute()
    if not file.is_file():
        raise FitError(f"There is no file {path}.")
    try:
        with xr.open_datatree(file, engine="h5netcdf", phony_dims="sort") as tree:
            _check_format(tree.attrs, path)
            fit = tree.load()
    except FitError:
        raise
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise FitError(
            f"{path} cannot be read as a saved fit: it is incomplete, damaged or another kind of"
            f" file ({error}). Copy it again, or refit."
        ) from error
    require_fit(fit, str(path))
    if simulator is not None:
        from pysbm.calibration.recipe import attach  # Imports PyMC.

        attach(fit, simulator)
    return fit


@cache
def library_versions() -> str:
    """Return, as JSON, the versions of pysbm and of the libraries that decide its numbers."""
    return json.dumps({"pysbm": __version__} | {name: version(name) for name in _LIBRARIES})


def _check_format(attrs: Mapping, path: object) -> None:
    number = attrs.get("pysbm_format")
    if not isinstance(number, int | np.integer) or number < 1:
        raise FitError(
            f"{path} was not written by pysbm.save: it has no format number. Other NetCDF files"
            " open with xarray.open_datatree."
        )
    if number > FORMAT:
        raise FitError(
            f"{path} is a fit in format {number}, and pysbm {__version__} reads formats up to"
            f" {FORMAT}. Upgrade pysbm."
        )


def _storable(group: xr.Dataset) -> xr.Dataset:
    """Return a copy with only the types that NetCDF has."""
    stacked = [dim for dim in group.dims if isinstance(group.indexes.get(dim), pd.MultiIndex)]
    group = group.reset_index(stacked).drop_encoding()
    for name, variable in list(group.variables.items()):
        if variable.dtype == object or not isinstance(variable.dtype, np.dtype):
            group[name] = variable.dims, _uniform(variable.to_numpy())
        group[name].attrs = _storable_attrs(variable.attrs)
        if variable.dtype.kind in "fiub" and variable.ndim and variable.size:
            group[name].encoding = {"fletcher32": True}  # Damaged numbers would pass for draws.
    group.attrs = _storable_attrs(group.attrs)
    return group


def _uniform(values: np.ndarray) -> np.ndarray:
    """Turn an array of objects, as SMC and nutpie leave in their statistics, to numbers or text."""
    items = values.ravel().tolist()
    if items and all(isinstance(item, list) for item in items):  # One list of stages per chain.
        return np.array([json.dumps(item, default=_plain) for item in items]).reshape(values.shape)
    if all(item is None or isinstance(item, int | float | np.number) for item in items):
        return values.astype(float)
    return np.array(["" if item is None else str(item) for item in items]).reshape(values.shape)


def _storable_attrs(attrs: Mapping) -> dict:
    def storable(value: Any) -> Any:
        if isinstance(value, str):
            return value
        array = np.asarray(value, dtype=object if isinstance(value, list | tuple) else None)
        if isinstance(value, list | tuple) and {type(x) for x in value} in ({str}, {int}, {float}):
            return list(value)
        return value if array.dtype.kind in "iuf" else json.dumps(value, default=_plain)

    return {str(name): storable(value) for name, value in attrs.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
