"""Making a map tile by tile, on all cores, so that no more than a few tiles are ever in memory."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from pysbm.atomic import atomic_write
from pysbm.errors import DataError, unknown_name
from pysbm.mapping import outputs
from pysbm.mapping.outputs import Variable
from pysbm.mapping.rasters import Grid, Window
from pysbm.mapping.writers import Writer, geotiff, netcdf
from pysbm.parallel import run_all
from pysbm.tables.forcing import Floats

FORMATS = ("geotiff", "netcdf")
NETCDF = "maps.nc"
_PREVIEW_SIDE = 500

#: A folder, or a function from the name of a file to a context that yields where to write it.
type Destination = str | os.PathLike[str] | Callable[[str], AbstractContextManager[Path]]
#: Sums over cells, which add up from tile to tile.
type Sums = dict[str, Any]
type Compute = Callable[[Window], tuple[dict[str, NDArray[np.float32]], Sums]]


@dataclass(frozen=True)
class Maps:
    """A finished map.

    Attributes
    ----------
    dataset
        Over ``depth, y, x``. ``None`` if it was written to files.
    preview
        Every n-th cell of it, at most 500 a side, for pictures.
    totals
        For the whole area, by layer and in all: the ``mean`` of the cells and the ``total`` in
        tonnes, each with its interval.
    """

    dataset: xr.Dataset | None
    preview: xr.Dataset
    totals: pd.DataFrame = field(default_factory=pd.DataFrame)
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Tiling:
    """Where a map goes, and in what pieces it is made."""

    out: Destination | None
    formats: Sequence[str] | None
    side: int
    workers: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.side, Integral) or self.side < 8:
            raise DataError(f"tile must be a whole number of at least 8 cells, not {self.side!r}.")
        if self.formats is not None and (self.out is None or not self.formats):
            raise DataError("formats must name at least one, and needs a folder under out.")
        if unknown := [name for name in self.formats or () if name not in FORMATS]:
            raise DataError(unknown_name("format", unknown[0], FORMATS))

    def render(
        self, compute: Compute, grid: Grid, depths: Floats | None, variables: Mapping[str, Variable]
    ) -> tuple[Maps, Sums]:
        if self.out is None:
            bands = sum(_layers(depths) if v.layered else 1 for v in variables.values())
            outputs.refuse_too_large(bands, grid, "Write the map to a folder with out.")
        step = -(-max(grid.shape) // _PREVIEW_SIDE)
        kept = [_Every(n, grid, depths, variables) for n in [step, *[1] * (self.out is None)]]
        parts = {}
        with ExitStack() as stack:
            writers: list[Writer] = [*kept, *self._files(stack, grid, depths, variables)]
            tiles = run_all(partial(_tile, compute), grid.windows(self.side), self.workers)
            for window, values, sums in tiles:
                for write in writers:
                    write(window, values)
                parts[window.row_off, window.col_off] = sums
            # In the order of the grid, not of finishing, so that rounding is always the same.
            total = added([parts[corner] for corner in sorted(parts)])
            if not total["cells"]:
                raise DataError("No cell of the area has a value in every raster and a result.")
        return Maps(kept[1].dataset() if self.out is None else None, kept[0].dataset()), total

    def _files(
        self, stack: ExitStack, grid: Grid, depths: Floats | None, variables: Mapping[str, Variable]
    ) -> list[Writer]:
        if (out := self.out) is None:
            return []
        writing = out if callable(out) else lambda name: atomic_write(Path(out, name))
        # Entered first and so left last: no file gets its name until all are whole.
        paths = {f: stack.enter_context(writing(f)) for f in file_names([*variables], self.formats)}
        writers = []
        for file, path in paths.items():
            if file == NETCDF:
                opened = netcdf(path, grid, depths, variables)
            else:
                name = file.removesuffix(".tif")
                opened = geotiff(path, grid, depths, name, variables[name])
            writers.append(stack.enter_context(opened))
        return writers


def file_names(variables: Sequence[str], formats: Sequence[str] | None) -> list[str]:
    names = {"geotiff": [f"{name}.tif" for name in variables], "netcdf": [NETCDF]}
    return [name for kind in FORMATS if kind in (formats or FORMATS) for name in names[kind]]


def blank(
    shape: tuple[int, int], depths: Floats | None, variables: Mapping[str, Variable]
) -> dict[str, NDArray[np.float32]]:
    return {
        name: np.full((_layers(depths),) * variable.layered + shape, np.nan, np.float32)
        for name, variable in variables.items()
    }


def added(parts: Sequence[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        total |= {name: total.get(name, 0) + value for name, value in part.items()}
    return total


def totals_table(depths: Floats, sums: Floats, cells: int, grid: Grid) -> pd.DataFrame:
    """Tabulate sums of kg/m² over cells: value and two ends, by layer and then for them all."""
    table = pd.DataFrame(
        {"top_cm": [*depths[:-1], depths[0]], "bottom_cm": [*depths[1:], depths[-1]]}
    )
    for name, factor in {"mean": 1 / cells, "total": grid.size**2 / 1000}.items():
        table[[name, f"{name}_lower", f"{name}_upper"]] = sums.T * factor
    return table.assign(area_ha=cells * grid.size**2 / 1e4).drop_duplicates(["top_cm", "bottom_cm"])


def _layers(depths: Floats | None) -> int:
    return 1 if depths is None else len(depths) - 1


def _tile(compute: Compute, window: Window) -> tuple[Window, dict[str, NDArray], Sums]:
    with threadpool_limits(1):
        return window, *compute(window)


class _Every:
    """Keeps every ``step``-th row and column in memory."""

    def __init__(
        self, step: int, grid: Grid, depths: Floats | None, variables: Mapping[str, Variable]
    ) -> None:
        shift, (rows, columns) = (step - 1) / 2 * grid.size, grid.shape
        shape = (-(-rows // step), -(-columns // step))
        coarse = Grid(grid.crs, grid.west - shift, grid.north + shift, step * grid.size, shape)
        self._layout = (coarse, depths, variables)
        self._step, self._values = step, blank(shape, depths, variables)

    def __call__(self, window: Window, values: Mapping[str, NDArray]) -> None:
        step, row, column = self._step, window.row_off, window.col_off
        for name, target in self._values.items():
            part = values[name][..., -row % step :: step, -column % step :: step]
            corner = target[..., -(-row // step) :, -(-column // step) :]
            corner[..., : part.shape[-2], : part.shape[-1]] = part

    def dataset(self) -> xr.Dataset:
        return outputs.labelled(*self._layout, self._values)
