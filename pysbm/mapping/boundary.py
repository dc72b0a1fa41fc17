"""The outline of the area to map."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pysbm.errors import DataError, needs_extra
from pysbm.mapping.rasters import Grid, Window

with needs_extra("mapping"):
    from rasterio import features, warp, windows


class Boundary:
    """The polygons of a GeoJSON file on a grid, or with no file the whole grid."""

    def __init__(self, path: str | Path | None, grid: Grid) -> None:
        self._grid, self._shapes = grid, None
        if path is None:
            return
        try:
            content = json.loads(Path(path).read_bytes())
            crs = content.get("crs", {}).get("properties", {}).get("name", "OGC:CRS84")
            shapes = [part.get("geometry", part) for part in content.get("features", [content])]
            polygons = [shape for shape in shapes if shape and shape["type"].endswith("Polygon")]
            if not polygons:
                raise ValueError("it holds no polygon")
            self._shapes = warp.transform_geom(crs, grid.crs, polygons)
        except Exception as error:  # GDAL's own errors have no public base class.
            raise DataError(f"The boundary {path} cannot be read as GeoJSON: {error}.") from None

    def holds(self, window: Window) -> NDArray[np.bool_]:
        """Tell which cells have their centre inside."""
        shape = (window.height, window.width)
        if self._shapes is None:
            return np.ones(shape, dtype=bool)
        transform = windows.transform(window, self._grid.transform)
        return features.geometry_mask(self._shapes, shape, transform, invert=True)
