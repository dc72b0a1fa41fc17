"""Maps as labelled arrays, with coordinate system, units and depth bounds."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pysbm.errors import DataError, needs_extra
from pysbm.mapping.rasters import Grid
from pysbm.tables.forcing import Floats

with needs_extra("mapping"):
    import rioxarray  # noqa: F401  (adds the accessor `rio`)

MAX_VALUES_IN_MEMORY = 10**9


@dataclass(frozen=True)
class Variable:
    """One mapped quantity: for each layer, or else for the whole depth."""

    description: str
    unit: str
    layered: bool = True

    @property
    def dims(self) -> tuple[str, ...]:
        return ("depth", "y", "x") if self.layered else ("y", "x")

    @property
    def attrs(self) -> dict[str, str]:
        return {"long_name": self.description} | ({"units": self.unit} if self.unit else {})

    def with_interval(self, name: str, probability: float) -> dict[str, "Variable"]:
        words = f"end of the {100 * probability:g} % interval of {self.description}"
        ends = {f"{name}_{end}": f"{end} {words}" for end in ("lower", "upper")}
        return {name: self} | {n: Variable(d, self.unit, self.layered) for n, d in ends.items()}


def labelled(
    grid: Grid,
    depths: Floats | None,
    variables: Mapping[str, Variable],
    values: Mapping[str, NDArray],
) -> xr.Dataset:
    """Return arrays as a Dataset that follows the CF conventions."""
    x, y = grid.centres(*map(np.arange, grid.shape))
    coords: dict[str, Any] = {"y": y, "x": x}
    if depths is not None:
        attrs = {"standard_name": "depth", "units": "cm", "positive": "down", "axis": "Z"}
        coords["depth"] = ("depth", (depths[:-1] + depths[1:]) / 2, attrs)
        coords["depth_bounds"] = (("depth", "bound"), np.array(list(pairwise(depths))))
        attrs["bounds"] = "depth_bounds"
        coords["top_cm"], coords["bottom_cm"] = ("depth", depths[:-1]), ("depth", depths[1:])
    arrays = {name: (v.dims, values[name], v.attrs) for name, v in variables.items()}
    dataset = xr.Dataset(arrays, coords, {"Conventions": "CF-1.8"})
    dataset.rio.write_crs(grid.crs, inplace=True).rio.write_transform(grid.transform, inplace=True)
    dataset.rio.write_coordinate_system(inplace=True)
    return dataset


def refuse_too_large(bands: int, grid: Grid, advice: str) -> None:
    if (values := bands * grid.shape[0] * grid.shape[1]) > MAX_VALUES_IN_MEMORY:
        raise DataError(f"That is {4 * values / 1e9:.1f} GB to hold in memory. {advice}")
