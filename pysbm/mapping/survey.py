"""Soil cores, placed on the grid of a map."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pysbm import profiles
from pysbm.errors import DataError, needs_extra
from pysbm.mapping.clustering import Design
from pysbm.mapping.covariates import Covariates
from pysbm.mapping.rasters import Window, coordinate_system
from pysbm.profiles.carbon import slices
from pysbm.profiles.layers import Layers, boundaries
from pysbm.profiles.reading import named, require
from pysbm.tables.forcing import Floats

with needs_extra("mapping"):
    from pyproj import Transformer

#: The fewest locations from which anything is learned, or an interval is drawn.
FEWEST = 8
MAX_LAYERS = 500
_COVERED = 0.9
_NEIGHBOURHOOD = 64


class Survey:
    """Profiles with the covariates of their cells, and the layers in which to map them.

    Parameters
    ----------
    table
        Anything that ``pysbm.profiles.read`` takes, with ``soc``, ``bulk_density``, and
        ``longitude, latitude`` or ``x, y``. Profiles with the same ``location``, or in the same
        cell, always share a fold.
    depths
        The boundaries of the layers, in cm.
    crs
        Of the coordinates. By default degrees are WGS 84, and ``x, y`` are as the elevation
        model's.

    Attributes
    ----------
    sites
        ``profile, x, y`` on the map's grid, and the ``problem`` of each that cannot be used.
    names, x, y, features, location
        Of the profiles in use. ``features`` is covariates by profiles.
    layers
        ``soc`` in g/kg, ``bulk_density`` in g of fine earth per cm³ of soil, stones included, and
        ``stock`` in kg/m² per cm.
    """

    def __init__(
        self, table: Any, covariates: Covariates, depths: ArrayLike = (0, 30), crs: Any = None
    ) -> None:
        table = profiles.read(table)
        require(table, ["soc"])
        if "bulk_density" not in table:
            raise DataError(
                "Stocks need the column bulk_density. It may be empty for some profiles. If none "
                "has it, assume one with constants = { bulk_density = 1.3 }."
            )
        self.covariates, self.depths = covariates, map_depths(depths)
        self.notes = [*table.attrs["notes"], *covariates.notes]
        if (litter := table["top_cm"] < 0).any():
            self.notes.append(f"Left out layers above 0 cm in {named(table['profile'][litter])}.")
            table = table[~litter]
        self.sites = self._placed(table, crs)
        features = self._features()
        for problem, lost in self.sites[self.sites["problem"] != ""].groupby("problem"):
            self.notes.append(f"Left out {named(lost['profile'])}: {problem}.")
        used = (self.sites["problem"] == "").to_numpy()
        self._refuse_too_few(used)
        sites, self.features = self.sites[used], features[:, used]
        table = table[table["profile"].isin(sites["profile"])]
        self.names = pd.Index(sites["profile"])
        self.x, self.y = sites["x"].to_numpy(), sites["y"].to_numpy()
        self.location = _locations(table, sites)
        self.layers = self._layers(table)
        self.sites = self.sites.drop(columns=["row", "column"])
        self._measured: dict[tuple[float, ...], dict[str, Floats]] = {}
        self._designs: dict[bytes, Design] = {}

    def __len__(self) -> int:
        return len(self.names)

    @property
    def deepest(self) -> float:
        """The depth to which both carbon and density were sampled."""
        return min(float(self.layers[name].bottom.max()) for name in ("soc", "bulk_density"))

    def measured(self, depths: Floats) -> dict[str, Floats]:
        """Return each property by layer and profile, and NaN where the layer was not sampled.

        Where boundaries differ from the samples', the equal-area spline shares their mass out.
        """
        if (key := tuple(depths)) not in self._measured:
            found = {name: _at_depths(layers, depths) for name, layers in self.layers.items()}
            found["stock"] *= np.diff(depths)[:, None]
            self._measured[key] = found | {"column_stock": found["stock"].sum(axis=0)}
        return self._measured[key]

    def places_with(self, values: Floats, rows: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Count the locations with a value in each row of ``values``, which are of ``rows``."""
        return np.array([len(np.unique(self.location[rows][~np.isnan(v)])) for v in values])

    def design(self, rows: NDArray[np.bool_], some: NDArray[np.bool_]) -> Design:
        """Return how ``some`` of the profiles in ``rows`` lie in the area."""
        chosen = np.flatnonzero(rows)[some]
        if (key := chosen.tobytes()) not in self._designs:
            _, first, location = np.unique(self.location[chosen], True, True)
            places = np.column_stack([self.x, self.y])[chosen[first]]
            self._designs[key] = Design(places, location, self.covariates.points)
        return self._designs[key]

    def check_depths(self, depths: Floats, extrapolate: bool) -> None:
        if depths[-1] > self.deepest and not extrapolate:
            raise DataError(
                f"The deepest sample ends at {self.deepest:g} cm, and the map at {depths[-1]:g}. "
                "Ask for shallower depths, or give extrapolate = true."
            )

    def _placed(self, table: pd.DataFrame, crs: Any) -> pd.DataFrame:
        axes = ["longitude", "latitude"] if "longitude" in table else ["x", "y"]
        if crs is not None and "x" in table and coordinate_system(crs).is_projected:
            axes = ["x", "y"]
        if not set(axes) <= set(table):
            raise DataError("The profiles need the columns longitude and latitude, or x and y.")
        own = "EPSG:4326" if axes[0] == "longitude" else self.covariates.terrain.own_crs
        source, grid = coordinate_system(own if crs is None else crs), self.covariates.grid
        if axes[0] == "longitude" and not source.is_geographic:
            raise DataError(f"Longitude and latitude are in degrees, but {source.name} is not.")
        self.notes.append(f"{' and '.join(axes).capitalize()} are taken to be in {source.name}.")
        groups = table.groupby("profile", sort=False)[axes]
        project = Transformer.from_crs(source, grid.crs, always_xy=True).transform
        with np.errstate(invalid="ignore"):
            (x, y), far = (project(*g.to_numpy().T.copy()) for g in (groups.min(), groups.max()))
            moved = np.hypot(x - far[0], y - far[1]) > max(grid.size, 10.0)
        sites = pd.DataFrame({"profile": table["profile"].unique(), "x": x, "y": y})
        if moved.any():
            raise DataError(
                f"The layers of {named(sites['profile'][moved])} lie in different places. Give "
                "each core its own profile name."
            )
        row, column = np.floor([(grid.north - y) / grid.size, (x - grid.west) / grid.size])
        on_grid = (row >= 0) & (row < grid.shape[0]) & (column >= 0) & (column < grid.shape[1])
        unplaced = groups.first().isna().any(axis=1).to_numpy()
        problem = np.select([unplaced, ~on_grid], ["no coordinates", "off the grid"], "")
        return sites.assign(row=row, column=column, problem=problem)

    def _features(self) -> NDArray[np.float32]:
        """Read the covariates of each site's cell, and note the sites that lack one."""
        names, sites = self.covariates.names, self.sites
        features = np.full((len(names), len(sites)), np.nan, np.float32)
        cells = sites.loc[sites["problem"] == "", ["row", "column"]].astype(int)
        for _, near in cells.groupby([cells[axis] // _NEIGHBOURHOOD for axis in cells]):
            (top, left), (rows, columns) = near.min(), (near - near.min()).to_numpy().T
            window = Window(int(left), int(top), int(columns.max() + 1), int(rows.max() + 1))
            features[:, near.index] = self.covariates.at(window)[:, rows, columns]
        for site in cells.index[np.isnan(features[:, cells.index]).any(axis=0)]:
            name = names[np.isnan(features[:, site]).argmax()]
            name = "elevation" if name in self.covariates.terrain.units else name.split("=")[0]
            sites.loc[site, "problem"] = f"no {name} in the cell"
        return features

    def _refuse_too_few(self, used: NDArray[np.bool_]) -> None:
        if used.sum() < FEWEST:
            advice = " Check crs, and that the two coordinates are not swapped." * (not used.all())
            raise DataError(
                f"A map needs {FEWEST} profiles or more, and {used.sum()} of {len(used):,} lie on "
                f"cells with values ({self.covariates.grid}).{advice}"
            )

    def _layers(self, table: pd.DataFrame) -> dict[str, Layers]:
        layers = {name: Layers.of(table, name) for name in ("soc", "bulk_density")}
        if "stones" in table:
            density = layers["bulk_density"]
            middle = (density.top + density.bottom) / 2
            stones, bridged = Layers.of(table, "stones").at(density.profile, middle)
            earth = 1 - np.nan_to_num(stones) * ~bridged
            layers["bulk_density"] = replace(density, value=density.value * earth)
        mass, soc, notes = slices(table, "skip")
        if not len(soc):
            raise DataError("No layer on the grid has both soc and bulk_density.")
        self.notes += notes
        return layers | {"stock": replace(mass, value=mass.value * soc / 1000)}


def map_depths(depths: ArrayLike) -> Floats:
    bounds = boundaries(depths)
    if bounds[0] < 0 or len(bounds) > MAX_LAYERS + 1:
        raise DataError(f"A map has at most {MAX_LAYERS} layers, from 0 cm downward.")
    return bounds


def _locations(table: pd.DataFrame, sites: pd.DataFrame) -> NDArray[np.intp]:
    """Number the places. Profiles are at one place if they share a cell or a ``location``."""
    place = sites.groupby(["row", "column"], sort=False).ngroup()
    if "location" in table:
        label = table.groupby("profile", sort=False)["location"].first().set_axis(sites.index)
        before = None
        while not place.equals(before):
            before = place
            place = place.groupby(label).transform("min").fillna(place).astype(int)
            place = place.groupby([sites["row"], sites["column"]]).transform("min")
    return pd.factorize(place)[0]


def _at_depths(layers: Layers, depths: Floats) -> Floats:
    found = profiles.spline(layers.table(), depths, lam=0)
    values = np.full((len(layers.names), len(depths) - 1), np.nan)
    means = found["value"].where(found["covered"] >= _COVERED).to_numpy()
    values[np.unique(layers.profile)] = means.reshape(-1, len(depths) - 1)
    return values.T
