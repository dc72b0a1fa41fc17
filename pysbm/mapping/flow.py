"""Where water goes. A cell's catchment may be anywhere, so this alone needs the whole raster."""

from dataclasses import dataclass
from math import hypot
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_erosion

from pysbm.caches import guards
from pysbm.errors import needs_extra
from pysbm.mapping.landform import neighbour

MAX_ROUTED_CELLS = 500_000_000
# The D8 codes of pyflwdir, by the rows down and the columns right of the next cell.
_CODES = {
    (0, 1): 1,
    (1, 1): 2,
    (1, 0): 4,
    (1, -1): 8,
    (0, -1): 16,
    (-1, -1): 32,
    (-1, 0): 64,
    (-1, 1): 128,
}


@dataclass(frozen=True)
class Flow:
    """Each cell's upslope area in m², itself included, and its height above the channel in m."""

    area: NDArray[np.float32]
    height: NDArray[np.float32]

    @classmethod
    def over(cls, z: NDArray[np.float32], size: float, channel_area: float, fill: bool) -> Self:
        """Route by steepest descent. Where there is none, go the way that the hollow spills."""
        with needs_extra("mapping"):
            import pyflwdir
        guards.folder_for(pyflwdir.dem.fill_depressions.py_func)

        # Whole numbers, which filling adds without rounding: a last digit could close a loop.
        low = np.nanmin(z)
        step = np.float32(2 ** (np.ceil(np.log2(max(float(np.nanmax(z) - low), 1e-3))) - 23))
        levels, missing = np.rint((z - low) / step), np.isnan(z)
        if fill:
            levels, directions = pyflwdir.dem.fill_depressions(levels, nodata=np.nan)
        else:
            directions = np.where(missing, np.uint8(247), np.uint8(0))
        _descend(levels, directions)
        if not fill:
            directions[~missing & ~binary_erosion(~missing, np.ones((3, 3)))] = 0
        network = pyflwdir.from_array(directions, ftype="d8", check_ftype=False)
        area = network.upstream_area("cell").astype(np.float32) * np.float32(size**2)
        height = network.hand(area >= channel_area, levels).astype(np.float32) * step
        area[missing] = height[missing] = np.nan
        return cls(area, height)


def _descend(levels: NDArray[np.float32], directions: NDArray[np.uint8]) -> None:
    padded, steepest = np.pad(levels, 1, constant_values=np.nan), np.zeros_like(levels)
    for (down, right), code in _CODES.items():
        fall = (levels - neighbour(padded, down, right)) / hypot(down, right)
        np.copyto(directions, code, where=fall > steepest, casting="unsafe")
        np.fmax(steepest, fall, out=steepest)
