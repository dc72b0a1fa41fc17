"""GeoTIFF and NetCDF files, written window by window. A write that fails is always an error."""

import errno
import io
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
from numpy.typing import NDArray

from pysbm.errors import needs_extra
from pysbm.mapping.outputs import Variable, labelled
from pysbm.mapping.rasters import Grid, Window, small_cache
from pysbm.tables.forcing import Floats

with needs_extra("mapping"):
    import rasterio

_BLOCK = 256
_INCOMPLETE = "A raster came out incomplete, so the disk is probably full"

#: Takes a window, and the values in it by name.
type Writer = Callable[[Window, Mapping[str, NDArray]], None]


@contextmanager
def geotiff(
    path: Path, grid: Grid, depths: Floats | None, name: str, variable: Variable
) -> Iterator[Writer]:
    """Write one variable, with a band for each layer."""
    spans = [] if depths is None else pairwise(depths if variable.layered else depths[[0, -1]])
    tags = [{"top_cm": f"{top:g}", "bottom_cm": f"{bottom:g}"} for top, bottom in spans] or [{}]
    layout = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "interleave": "band"}
    packing = {"compress": "deflate", "zlevel": 1, "predictor": 3, "bigtiff": "if_safer"}
    size = {"height": grid.shape[0], "width": grid.shape[1], "count": len(tags), "dtype": "float32"}
    place = {"crs": grid.crs, "transform": grid.transform, "nodata": np.nan}
    written: list[int] = []

    def write(window: Window, values: Mapping[str, NDArray]) -> None:
        bands = values[name].reshape(-1, window.height, window.width)
        file.write(bands, window=window)
        written.append(_checksum(bands))

    path.touch()  # Any other fault than a lack of room shows here, with its cause.
    try:
        with small_cache():
            with rasterio.open(path, "w", "GTiff", **size | place | layout | packing) as file:
                file.update_tags(**variable.attrs)
                for band, span in enumerate(tags, start=1):
                    file.update_tags(band, **span)
                    file.set_band_unit(band, variable.unit)
                    depth = " {top_cm}-{bottom_cm} cm".format(**span) if span else ""
                    file.set_band_description(band, name + depth)
                yield write
            # GDAL raises nothing for the blocks that it fails to flush on closing.
            with rasterio.open(path) as file:
                stored = sum(_checksum(file.read(window=part)) for part in grid.windows(_BLOCK))
    except rasterio.errors.RasterioIOError as error:
        raise OSError(errno.ENOSPC, _INCOMPLETE) from error
    if stored != sum(written):
        raise OSError(errno.ENOSPC, _INCOMPLETE)


def _checksum(values: NDArray) -> int:
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return int(bits.sum(dtype=np.uint64, where=~np.isnan(values)))


@contextmanager
def netcdf(
    path: Path, grid: Grid, depths: Floats | None, variables: Mapping[str, Variable]
) -> Iterator[Writer]:
    """Write all variables to one file."""
    axes = labelled(grid, depths, {}, {}).reset_coords()
    encoding: Any = {name: {"_FillValue": None} for name in axes.variables}
    path.write_bytes(axes.to_netcdf(engine="h5netcdf", encoding=encoding))
    packing = {"compression": "gzip", "compression_opts": 1, "shuffle": True}
    stored: dict[str, Any] = {}

    def write(window: Window, values: Mapping[str, NDArray]) -> None:
        with disk.watched():
            for name, target in stored.items():
                target[(slice(None),) * variables[name].layered + window.toslices()] = values[name]

    with _Disk(path, "r+") as disk:
        file = None
        try:
            with disk.watched():
                file = h5netcdf.File(disk, "r+", rdcc_nbytes=2**20)
                for name, variable in variables.items():
                    chunks = (1,) * variable.layered + tuple(min(_BLOCK, n) for n in grid.shape)
                    options = {"fillvalue": np.float32("nan"), "chunks": chunks, **packing}
                    stored[name] = file.create_variable(name, variable.dims, "f4", **options)
                    reference = dict.fromkeys(("grid_mapping", "coordinates"), "spatial_ref")
                    stored[name].attrs.update(variable.attrs | reference)
            yield write
        finally:
            with disk.watched():
                if file is not None:
                    file.close()


class _Disk(io.FileIO):
    """A file that keeps its faults from HDF5, which ignores some and crashes on others."""

    _fault: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._fault = error.with_traceback(None)
        return len(data)

    def truncate(self, size: Any = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._fault = error.with_traceback(None)
        return size

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Raise a fault of the block when it ends. Ctrl-C, which HDF5 would swallow, waits too."""
        pressed, is_main = [], threading.current_thread() is threading.main_thread()
        usual = signal.signal(signal.SIGINT, lambda *_: pressed.append(True)) if is_main else None
        try:
            yield
        finally:
            if is_main:
                signal.signal(signal.SIGINT, usual)
            if pressed:
                signal.raise_signal(signal.SIGINT)
            if self._fault:
                raise self._fault
