"""A simulated catchment whose carbon is known everywhere, for trying out methods and surveys."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import ndimage

from pysbm.mapping.depth import WEIGHTS, nodes
from pysbm.mapping.outputs import Variable
from pysbm.mapping.rasters import Grid, coordinate_system
from pysbm.mapping.writers import geotiff
from pysbm.profiles.carbon import KG_PER_CM
from pysbm.tables.forcing import Floats

_CELL = 10.0


@dataclass(frozen=True)
class Catchment:
    """Simulated ground. Carbon follows height, slope and hollows, and has patterns of its own.

    Its profiles fall exponentially to a floor, which none of the depth functions does.
    """

    dem: Path
    grid: Grid
    topsoil: Floats
    e_folding: Floats
    compaction: Floats

    def cores(self, count: int, random_seed: int = 0, clusters: int | None = None) -> pd.DataFrame:
        """Sample cells at random, or near so many random points, with 5 % errors of measurement."""
        rng, shape = np.random.default_rng(random_seed), np.array(self.grid.shape)
        cells = rng.integers(shape, size=(count, 2))
        if clusters:
            cells = (cells[np.arange(count) % clusters] + rng.integers(-4, 5, (count, 2))) % shape
        bounds = np.tile([0.0, 10, 20, 30, 50, 75, 100], (count, 1))
        bounds[:, 4:6] += rng.integers(-8, 9, (count, 2))
        top, bottom = bounds[:, :-1], bounds[:, 1:]
        soc, density = self._at((*cells.T, None, None), nodes(top, bottom))
        x, y = self.grid.centres(*cells.T)
        columns = {"profile": np.arange(count), "x": x, "y": y}
        columns = {name: values.repeat(top.shape[1]) for name, values in columns.items()}
        columns |= {"top_cm": top.ravel(), "bottom_cm": bottom.ravel()}
        means = {
            "soc": soc * density @ WEIGHTS / (density @ WEIGHTS),
            "bulk_density": density @ WEIGHTS,
        }
        measured = {n: v.ravel() * rng.normal(1, 0.05, v.size) for n, v in means.items()}
        return pd.DataFrame(columns | measured)

    def totals(self, depths: ArrayLike) -> Floats:
        """Return the tonnes of carbon in each layer."""
        kilograms = [
            weight
            * (bottom - top)
            * KG_PER_CM
            * np.multiply(*self._at(..., z)).sum(dtype=float)
            / 1000
            for top, bottom in pairwise(np.asarray(depths, float))
            for z, weight in zip(nodes(np.array(top), np.array(bottom)), WEIGHTS, strict=True)
        ]
        return np.reshape(kilograms, (-1, len(WEIGHTS))).sum(axis=1) * _CELL**2 / 1000

    def _at(self, cells: object, z: Floats) -> tuple[Floats, Floats]:
        topsoil, e_folding, compaction = (
            field[cells]  # type: ignore[call-overload]
            for field in (self.topsoil, self.e_folding, self.compaction)
        )
        soc = 2 + topsoil * np.exp(-z / e_folding)
        return soc, compaction * (1.0 + 0.55 * np.exp(-soc / 20))


def simulate_catchment(folder: str | Path, side: int = 100, random_seed: int = 0) -> Catchment:
    """Simulate a square of ``side`` cells of 10 m, and write its ``dem.tif`` to a folder."""
    rng = np.random.default_rng(random_seed)

    def field(cells: float) -> Floats:
        noise = rng.standard_normal((side, side), dtype=np.float32)
        smooth = ndimage.gaussian_filter(noise, cells, mode="wrap")
        return (smooth - smooth.mean()) / smooth.std()

    hills, hummocks = field(12), field(3)
    z = 400 + 20 * hills + 2 * hummocks
    slope = np.hypot(*np.gradient(z, _CELL))
    patches = 0.15 * field(8) + 0.12 * field(0.3)
    topsoil = 25 * np.exp(-0.15 * hills - 0.12 * hummocks - 1.5 * (slope - slope.mean()) + patches)
    e_folding = 28 * np.exp(-0.12 * hummocks + 0.1 * field(8) + 0.1 * field(0.3))
    grid = Grid(coordinate_system("EPSG:32633"), 500_000.0, 5_500_000.0, _CELL, (side, side))
    dem = Path(folder, "dem.tif")
    dem.parent.mkdir(parents=True, exist_ok=True)
    variable = Variable("simulated elevation", "m", layered=False)
    with geotiff(dem, grid, None, "elevation", variable) as write:
        write(grid.whole, {"elevation": z})
    return Catchment(dem, grid, topsoil, e_folding, 1 + 0.04 * field(4))
