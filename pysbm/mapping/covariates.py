"""What is known of every cell: terrain at several scales, and other rasters."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pysbm.errors import DataError, Problems, unknown_name
from pysbm.mapping import landform
from pysbm.mapping.boundary import Boundary
from pysbm.mapping.flow import MAX_ROUTED_CELLS, Flow
from pysbm.mapping.outputs import Variable, labelled, refuse_too_large
from pysbm.mapping.rasters import Band, Grid, Raster, Window
from pysbm.tables.forcing import Floats
from pysbm.tables.units import conversion

_ROUTED = {"catchment_area": "m2", "wetness": "1", "ls_factor": "1", "height_above_channel": "m"}
#: Every terrain attribute, with its unit.
ATTRIBUTES = {
    "elevation": "m",
    "slope": "degree",
    "aspect": "degree",
    "eastness": "1",
    "northness": "1",
    **{f"{kind}_curvature": "m-1" for kind in landform.CURVATURES},
    **_ROUTED,
}
DEFAULT_ATTRIBUTES = (
    *("elevation", "slope", "eastness", "northness", "profile_curvature", "tangential_curvature"),
    *("wetness", "ls_factor", "height_above_channel"),
)
MAX_RADIUS = 100
MAX_CLASSES = 100
_SCAN = 1024
_POINTS = 600


class Terrain:
    """The attributes of an elevation model, by window. ``terrain`` describes the arguments."""

    def __init__(
        self,
        dem: Any,
        attributes: Sequence[str],
        radii: Sequence[int],
        *,
        method: str = "zevenbergen_thorne",
        cell_m: float | None = None,
        channel_area_m2: float = 10_000.0,
        fill: bool = True,
    ) -> None:
        self.attributes = list(dict.fromkeys(np.atleast_1d(attributes).tolist()))
        self.radii, self._method = list(dict.fromkeys(np.atleast_1d(radii).tolist())), method
        self._check(channel_area_m2)
        dem = Raster.of(dem, "dem")
        self.grid = Grid.of(dem, cell_m)
        self.dem = Band(dem, self.grid)
        with dem.opened() as file:
            self.own_crs = dem.crs_of(file)
            unit = dem.unit or file.units[dem.band_of(file) - 1]
        in_feet = self.own_crs.is_projected and "foot" in self.own_crs.axis_info[0].unit_name
        if in_feet and not unit:
            raise DataError(
                f"{dem.path.name} has coordinates in feet, so its heights may be too. Give its "
                'unit, "ft" or "m".'
            )
        self._metres = conversion("ft" if "foot" in (unit or "") else unit, "m")[0]
        self._flow = None
        if _ROUTED.keys() & set(self.attributes):
            self._flow = Flow.over(self._whole(), self.grid.size, channel_area_m2, fill)

    @property
    def units(self) -> dict[str, str]:
        """The unit of each result, in the order of ``at``."""
        return {
            f"{name}_r{radius}" if radius else name: ATTRIBUTES[name]
            for name in self.attributes
            for radius in self.radii
            if not (name == "aspect" and radius)
        }

    def at(self, window: Window) -> Iterator[Floats]:
        margin = max(self.radii)
        z = self.dem.read(_grown(window, margin + 1)) * self._metres
        formulas = landform.local_attributes(z, self.grid.size, self._method)
        if self._flow:
            formulas |= self._routed(self._flow, _grown(window, margin), formulas["slope"]())
        valid = ~np.isnan(z[1:-1, 1:-1])
        inner = (slice(margin, margin + window.height), slice(margin, margin + window.width))
        counts = landform.circle_sums(valid.astype(float), self.radii)
        counts = [np.where(valid[inner], count, np.nan) for count in counts]
        for name in self.attributes:
            if name != "aspect":
                sums = landform.circle_sums(np.where(valid, formulas[name](), 0.0), self.radii)
                yield from map(np.divide, sums, counts)
            elif 0 in self.radii:
                yield formulas[name]()[inner]

    def _routed(self, flow: Flow, window: Window, slope: Floats) -> dict[str, Callable[[], Floats]]:
        def cut(values: NDArray) -> Floats:
            return self.grid.cut(window, lambda inside: values[inside.toslices()].astype(float))

        area, angle = cut(flow.area), np.radians(slope)
        specific = area / self.grid.size
        return {
            "catchment_area": lambda: area,
            "wetness": lambda: np.log(specific / np.maximum(np.tan(angle), 0.001)),
            "ls_factor": lambda: 1.4 * (specific / 22.13) ** 0.4 * (np.sin(angle) / 0.0896) ** 1.3,
            "height_above_channel": lambda: cut(flow.height),
        }

    def _whole(self) -> NDArray[np.float32]:
        if (cells := np.prod(self.grid.shape)) > MAX_ROUTED_CELLS:
            raise DataError(
                f"Flow is routed over at most {MAX_ROUTED_CELLS:,} cells, not {cells:,}. Give a "
                f"larger cell_m, or attributes without {', '.join(_ROUTED)}."
            )
        z = np.empty(self.grid.shape, np.float32)
        for window in self.grid.windows(_SCAN):
            z[window.toslices()] = self.dem.read(window) * self._metres
        if np.isnan(z).all():
            raise DataError(f"{self.dem.raster.path.name} has no cell with a value.")
        return z

    def _check(self, channel_area: float) -> None:
        problems = Problems(DataError)
        for name in (name for name in self.attributes if name not in ATTRIBUTES):
            problems.add(unknown_name("terrain attribute", name, ATTRIBUTES))
        if self._method not in landform.METHODS:
            problems.add(unknown_name("method", self._method, landform.METHODS))
        whole = all(isinstance(r, Integral) and 0 <= int(r) <= MAX_RADIUS for r in self.radii)
        if not (self.radii and whole):
            problems.add(f"radii must be whole cells from 0 to {MAX_RADIUS}, not {self.radii}.")
        if not channel_area > 0:
            problems.add(f"channel_area_m2 must be positive, not {channel_area!r}.")
        problems.raise_all()


def terrain(
    dem: Any,
    attributes: Sequence[str] = tuple(ATTRIBUTES),
    radii: Sequence[int] = (0,),
    **options: Any,
) -> xr.Dataset:
    """Return terrain attributes over ``y, x``, with their units and coordinate system.

    Parameters
    ----------
    dem : path, or the settings of a ``Raster``
        One in degrees, in feet, or with untrue areas is first projected to metres.
    attributes
        By default all of ``ATTRIBUTES``. Angles are in degrees, and curvatures in 1/m with convex
        positive. Aspect is NaN on flat ground.
    radii
        In cells. Each above 0 adds a mean over that circle, named as in ``slope_r4``.
    **options
        ``method`` is ``"zevenbergen_thorne"``, ``"evans"`` or ``"horn"``. ``cell_m`` resamples
        the grid. A channel drains ``channel_area_m2`` or more, by default a hectare.
        ``fill=False`` ends flow in hollows and in the outermost cells, as SAGA does.
    """
    source = Terrain(dem, attributes, radii, **options)
    variables = {name: Variable(name, unit, False) for name, unit in source.units.items()}
    refuse_too_large(2 * len(variables), source.grid, "Ask for fewer attributes.")
    values = {name: np.empty(source.grid.shape) for name in variables}
    for window in source.grid.windows(256):
        for name, part in zip(variables, source.at(window), strict=True):
            values[name][window.toslices()] = part
    return labelled(source.grid, None, variables, values)


class Covariates:
    """The predictors of a map, on the grid of its elevation model.

    Parameters
    ----------
    dem, attributes, radii, **options
        As for ``terrain``.
    rasters
        More predictors by name, each a path or the settings of a ``Raster``, on any grid.
    boundary
        A GeoJSON file of the area to map. By default it is wherever every raster has a value.

    Attributes
    ----------
    names
        Of the predictors. A categorical raster gives one for each class.
    notes
        What was done to reconcile the rasters.
    points
        ``x, y`` of some cells drawn at random from the area.
    """

    def __init__(
        self,
        dem: Any,
        rasters: Mapping[str, Any] | None = None,
        *,
        attributes: Sequence[str] = DEFAULT_ATTRIBUTES,
        radii: Sequence[int] = (1, 2, 4, 6, 8),
        boundary: str | Path | None = None,
        **options: Any,
    ) -> None:
        if "aspect" in attributes:
            raise DataError("Aspect jumps from 360 to 0. Predict from eastness and northness.")
        self.terrain = Terrain(dem, attributes, radii, **options)
        self.grid, self.names = self.terrain.grid, list(self.terrain.units)
        self._boundary = Boundary(boundary, self.grid)
        self._bands: list[tuple[Band, Floats | None]] = []
        problems = Problems(DataError)
        for name, given in (rasters or {}).items():
            with problems.noted(f"rasters.{name}"):
                self._add(name, Band(Raster.of(given, "raster"), self.grid))
        problems.raise_all()
        if not self.names:
            raise DataError("A map needs at least one terrain attribute or raster.")
        bands = [self.terrain.dem, *(band for band, _ in self._bands)]
        self.notes = list(dict.fromkeys(note for band in bands for note in band.notes))
        self.points = self._some_cells(bands)

    def at(self, window: Window) -> NDArray[np.float32]:
        """Return an array of predictors by rows by columns, with NaN where one is unknown."""
        values = np.empty((len(self.names), window.height, window.width), np.float32)
        for target, source in zip(values, self._each(window), strict=True):
            target[:] = source
        return values

    def within(self, window: Window) -> NDArray[np.bool_]:
        """Tell which cells belong to the area."""
        return ~np.isnan(self.terrain.dem.read(window)) & self._boundary.holds(window)

    def _some_cells(self, bands: Sequence[Band]) -> Floats:
        rng, kept = np.random.default_rng(0), np.empty((0, 3))
        for window in self.grid.windows(_SCAN):
            lacking = np.any([np.isnan(band.read(window)) for band in bands], axis=0)
            rows, columns = np.nonzero(self._boundary.holds(window) & ~lacking)
            place = self.grid.centres(rows + window.row_off, columns + window.col_off)
            # Each cell draws a lot, and the lowest so far stay.
            kept = np.vstack([kept, np.column_stack([*place, rng.random(len(rows))])])
            if len(kept) > _POINTS:
                kept = kept[np.argpartition(kept[:, 2], _POINTS)[:_POINTS]]
        if not len(kept):
            raise DataError("No cell of the area has a value in every raster.")
        return kept[:, :2]

    def _each(self, window: Window) -> Iterator[Floats]:
        yield from self.terrain.at(window)
        for band, classes in self._bands:
            values = band.read(window)
            if classes is None:
                yield values
            else:
                yield from (np.where(np.isnan(values), np.nan, values == c) for c in classes)

    def _add(self, name: str, band: Band) -> None:
        if name in self.names:
            raise DataError("that is the name of a terrain attribute. Choose another.")
        if band.raster.unit:
            raise DataError("a unit has no effect on a predictor.")
        classes = np.empty(0)
        for window in self.grid.windows(_SCAN):
            values = band.read(window)
            classes = np.union1d(classes, values[~np.isnan(values)])
            if len(classes) > MAX_CLASSES * band.raster.categorical:
                break
        if not len(classes):
            raise DataError(f"{band.raster.path.name} has no value on the elevation model's grid.")
        if not band.raster.categorical:
            self.names.append(name)
        elif len(classes) > MAX_CLASSES:
            raise DataError(f"a categorical raster has at most {MAX_CLASSES} classes.")
        else:
            self.names += [f"{name}={value:g}" for value in classes]
        self._bands.append((band, classes if band.raster.categorical else None))


def _grown(window: Window, margin: int) -> Window:
    column, row, width, height = window.flatten()
    return Window(column - margin, row - margin, width + 2 * margin, height + 2 * margin)
