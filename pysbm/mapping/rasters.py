"""The grid of a map, and reading any raster on it window by window."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, PositiveInt

from pysbm.errors import DataError, needs_extra, unknown_name
from pysbm.tables.cells import SUSPECT_CODES
from pysbm.tables.forcing import Floats
from pysbm.tables.options import Options
from pysbm.tables.problems import listed

with needs_extra("mapping"):
    import pyproj
    import rasterio
    import rasterio.shutil
    from rasterio.transform import from_origin, xy
    from rasterio.vrt import WarpedVRT
    from rasterio.warp import Resampling, calculate_default_transform, transform_bounds
    from rasterio.windows import Window

MAX_CELLS = 10**10
_AREA_ERROR = 0.01
_WIDEST_STRIP = 2048


class Raster(Options):
    """One band of a raster file, in any format that GDAL reads.

    Attributes
    ----------
    band
        Its number from 1, or its description. A file with several needs it.
    categorical
        Whether the values are classes, such as land uses, which are never interpolated.
    nodata, crs
        For a file that does not state its code for no value, or its coordinate system.
    unit
        For elevation, and for the drivers of a process model.
    """

    path: Path
    band: PositiveInt | str | None = None
    categorical: bool = False
    nodata: float | None = None
    crs: str | None = None
    unit: str | None = None

    @classmethod
    def of(cls, given: Any, where: str) -> Self:
        return cls.parse(_as_raster(given), where)

    def relative_to(self, folder: Path) -> Self:
        return self.model_copy(update={"path": folder / self.path.expanduser()})

    @contextmanager
    def opened(self) -> Iterator[Any]:
        if not self.path.exists():
            raise DataError(f"There is no raster file {self.path}.")
        try:
            with warnings.catch_warnings(
                action="ignore", category=rasterio.errors.NotGeoreferencedWarning
            ):
                file = rasterio.open(self.path)
            with file:
                yield file
        except rasterio.errors.RasterioError as error:
            raise DataError(f"{self.path.name} cannot be read as a raster: {error}") from None

    def crs_of(self, file: Any) -> pyproj.CRS:
        if file.transform.is_identity:
            raise DataError(f"{self.path.name} does not say where its cells are on the ground.")
        if not (self.crs or file.crs):
            raise DataError(
                f"{self.path.name} has no coordinate system. Give it, as in "
                f'{{ path = "{self.path.name}", crs = "EPSG:32633" }}.'
            )
        return coordinate_system(self.crs or file.crs.to_wkt())

    def band_of(self, file: Any) -> int:
        names = [name or str(number) for number, name in enumerate(file.descriptions, 1)]
        if self.band is None and file.count != 1:
            raise DataError(f"{self.path.name} has the bands {listed(names)}. Choose with band.")
        if self.band in names:
            return names.index(self.band) + 1
        if isinstance(self.band, str) or (self.band or 1) > file.count:
            raise DataError(f"{self.path.name}: {unknown_name('band', str(self.band), names)}")
        return self.band or 1


def _as_raster(given: Any) -> Any:
    return {"path": given} if isinstance(given, str | os.PathLike) else given


type RasterLike = Annotated[Raster, BeforeValidator(_as_raster)]


@dataclass(frozen=True)
class Grid:
    """Square cells in metres, with row 0 in the north."""

    crs: pyproj.CRS
    west: float
    north: float
    size: float
    shape: tuple[int, int]

    @classmethod
    def of(cls, raster: Raster, cell_m: float | None = None) -> Self:
        """Return a raster's own grid if its areas are true, and else one over it that has them."""
        if cell_m is not None and not 0 < cell_m < np.inf:
            raise DataError(f"cell_m must be a positive number of metres, not {cell_m!r}.")
        with raster.opened() as file:
            own, at, (rows, columns) = raster.crs_of(file), file.transform, file.shape
        x, y = np.array(xy(at, [0, 0, rows, rows], [0, columns, 0, columns], offset="ul"))
        bounds = (x.min(), y.min(), x.max(), y.max())
        crs = _with_true_areas(own, bounds, raster.path.name)
        square = at.b == at.d == 0 and at.a > 0 and abs(at.e / at.a + 1) < 1e-6
        size = at.a
        if crs is not own or not square or cell_m not in (None, size):
            at, columns, rows = calculate_default_transform(
                own, crs, columns, rows, *bounds, resolution=cell_m
            )
            # Within one coordinate system, GDAL keeps oblong cells.
            size = min(at.a, -at.e)
            columns, rows = (ceil(round(n / size, 6)) for n in (columns * at.a, rows * -at.e))
        if rows * columns > MAX_CELLS:
            raise DataError(
                f"{raster.path.name} makes {rows * columns:,} cells; the limit is {MAX_CELLS:,}."
            )
        return cls(crs, at.c, at.f, size, (rows, columns))

    def __str__(self) -> str:
        rows, columns = self.shape
        return f"{rows:,} by {columns:,} cells of {self.size:.4g} m in {self.crs.name}"

    @property
    def transform(self) -> Any:
        return from_origin(self.west, self.north, self.size, self.size)

    @property
    def whole(self) -> Window:
        return Window(0, 0, self.shape[1], self.shape[0])

    def centres(self, rows: Any, columns: Any) -> tuple[Floats, Floats]:
        return self.west + (columns + 0.5) * self.size, self.north - (rows + 0.5) * self.size

    def windows(self, side: int) -> list[Window]:
        rows, columns = self.shape
        return [
            Window(column, row, min(side, columns - column), min(side, rows - row))
            for row in range(0, rows, side)
            for column in range(0, columns, side)
        ]

    def cut(self, window: Window, read: Any) -> NDArray:
        """Return ``read(window)``, with NaN where the window reaches beyond the grid."""
        inside = window.intersection(self.whole)
        above, left = inside.row_off - window.row_off, inside.col_off - window.col_off
        below, right = window.height - inside.height - above, window.width - inside.width - left
        return np.pad(read(inside), [(above, below), (left, right)], constant_values=np.nan)


class Band:
    """A raster as values on a grid, with NaN for none.

    One on another grid is warped once, to a temporary file: GDAL's approximations depend on the
    window, so warping tile by tile would make values depend on the tiles.
    """

    def __init__(self, raster: Raster, grid: Grid) -> None:
        self.raster, self.grid, self._source = raster, grid, raster.relative_to(Path.cwd())
        with raster.opened() as file:
            self._band = raster.band_of(file)
            self._scale, self._offset = file.scales[self._band - 1], file.offsets[self._band - 1]
            crs = raster.crs_of(file)
            same = (crs, file.shape) == (grid.crs, grid.shape)
            same = same and file.transform.almost_equals(grid.transform, 1e-6 * grid.size)
            note = f"{raster.path.name} ({crs.name}) is resampled to {grid}."
            self.notes = [] if same else [note]
            # Each tile would decode the full width of a file that is stored by rows.
            if not same or file.block_shapes[self._band - 1][1] > _WIDEST_STRIP:
                with small_cache():
                    self._warp(file, crs, raster.categorical or same)

    def read(self, window: Window) -> Floats:
        with self._source.opened() as file:
            return self.grid.cut(window, lambda inside: self._values(file, inside))

    def _values(self, file: Any, window: Window) -> Floats:
        stored = file.read(self._band, window=window, masked=True)
        if self.raster.nodata is not None:
            stored = np.ma.masked_where(stored.data == self.raster.nodata, stored)
        values = np.ma.masked_invalid(stored.astype(float)).filled(np.nan)
        codes = (values <= -999) | (values > 1e30)
        if codes.any():
            self._refuse_codes(values[codes])
        return values * self._scale + self._offset

    def _refuse_codes(self, values: Floats) -> None:
        codes = values[np.isin(values, (*SUSPECT_CODES, -32767, -32768)) | (abs(values) > 1e30)]
        # Among other values as low, it is one of them.
        if len(codes) > len(values) / 2:
            raise DataError(
                f"{self.raster.path.name} holds {codes[0]:g}, which looks like a code for no "
                f"value. Declare it with nodata = {float(codes[0])!r}."
            )

    def _warp(self, file: Any, crs: pyproj.CRS, nearest: bool) -> None:
        # Interpolation would hide an undeclared code.
        for _, window in file.block_windows(self._band):
            self._values(file, window)
        folder = tempfile.mkdtemp(prefix="pysbm-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        own = self.raster.nodata
        settings: Mapping[str, Any] = {
            "src_crs": crs,
            "src_nodata": file.nodatavals[self._band - 1] if own is None else own,
            "crs": self.grid.crs,
            "transform": self.grid.transform,
            "height": self.grid.shape[0],
            "width": self.grid.shape[1],
            "nodata": np.nan,
            "dtype": "float32",
            "resampling": Resampling.nearest if nearest else Resampling.bilinear,
            "tolerance": 0.01,
        }
        self._source = Raster(path=Path(folder, "warped.tif"))
        layout = {"tiled": True, "interleave": "band", "bigtiff": "yes"}
        with WarpedVRT(file, **settings, UNIFIED_SRC_NODATA="NO") as warped:
            try:
                rasterio.shutil.copy(warped, self._source.path, "GTiff", **layout)
                # GDAL raises nothing for the blocks that it fails to flush on closing.
                with rasterio.open(self._source.path) as copy:
                    copy.checksum(self._band)
            except Exception as error:  # Its own errors have no public base class.
                raise DataError(
                    f"{self.raster.path.name} cannot be resampled into {Path(folder).parent}: "
                    f"{error}. If that disk is full, make room or set TMPDIR to another folder."
                ) from None


def coordinate_system(given: Any) -> pyproj.CRS:
    """Return the horizontal part of a coordinate system."""
    try:
        return pyproj.CRS.from_user_input(given).to_2d()
    except pyproj.exceptions.CRSError:
        raise DataError(f'{given!r} is not a coordinate system, such as "EPSG:32633".') from None


def small_cache() -> Any:
    """Keep GDAL from holding a twentieth of the machine's memory in finished blocks."""
    return rasterio.Env(GDAL_CACHEMAX=64 * 2**20)


def _with_true_areas(crs: pyproj.CRS, bounds: tuple[float, ...], name: str) -> pyproj.CRS:
    """Return ``crs`` itself, or else a UTM zone, or for a wide area an equal-area projection."""
    if not (crs.is_projected or crs.is_geographic):
        raise DataError(f"{name} is in {crs.name!r}, which is not tied to the Earth. Give crs.")
    west, south, east, north = transform_bounds(crs, "EPSG:4326", *bounds)
    if not -91 < south < north < 91:
        raise DataError(f"The coordinates of {name} lie off the Earth in {crs.name!r}. Give crs.")
    span = (east - west) % 360 or 360
    longitude, latitude = (west + span / 2 + 180) % 360 - 180, (south + north) / 2
    if crs.is_projected and crs.axis_info[0].unit_conversion_factor == 1:
        scale = pyproj.Proj(crs).get_factors([west, longitude, east], [south, latitude, north])
        if np.abs(np.subtract(scale.areal_scale, 1)).max() < _AREA_ERROR:
            return crs
    if span < 4 and abs(latitude) < 80:
        return pyproj.CRS.from_epsg((32601 if latitude >= 0 else 32701) + int(longitude + 180) // 6)
    return pyproj.CRS(proj="laea", lon_0=longitude, lat_0=latitude, datum="WGS84")
