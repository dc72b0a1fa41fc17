"""A calibrated process model, run in every cell of rasters of its drivers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pysbm import calibration
from pysbm.calibration.recipe import required_recipe
from pysbm.errors import DataError, FitError, Problems, UnitError, unknown_name
from pysbm.mapping.boundary import Boundary
from pysbm.mapping.methods import checked_seed
from pysbm.mapping.outputs import Variable
from pysbm.mapping.rasters import Band, Grid, Raster, Window
from pysbm.mapping.stock_maps import checked_probability
from pysbm.mapping.survey import map_depths
from pysbm.mapping.tiles import Destination, Maps, Sums, Tiling, added, blank, totals_table
from pysbm.tables import Data
from pysbm.tables.cells import cell_text
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import counted
from pysbm.tables.records import base_name, setting_for
from pysbm.tables.table import by_layer
from pysbm.tables.units import conversion, convert

NAME = "prediction"
_BATCH = 4096


def predict_process(
    fit: xr.DataTree,
    drivers: Mapping[str, Any],
    output: str | None = None,
    *,
    out: Destination | None = None,
    formats: Any = None,
    tile: int = 128,
    workers: int | None = None,
    **options: Any,
) -> Maps:
    """Map an output of a fitted model, with the uncertainty of its parameters and of new sites.

    Parameters
    ----------
    drivers
        By driver or property of a site: a path or the settings of a ``Raster``, a number, or a
        list of numbers by layer. The first raster sets the grid. Values are in the units of the
        fit's tables, unless a raster has its own ``unit``. A categorical raster gives groups.
    output
        As for ``pysbm.predict``. By default, the variable that was observed.
    out, formats, tile, workers
        As for ``predict``.
    **options
        ``time`` is when, if not at the steady state. ``weather`` is a table of drivers that all
        cells share, and ``events`` one of events. ``series`` chooses among the fit's. ``depths``
        are the layers of a layered output, ``boundary`` is a GeoJSON file of the area, and
        ``cell_m`` resamples the grid. By default ``draws`` is 200, ``probability`` 0.9 and
        ``random_seed`` 1.

    Returns
    -------
    Maps
        With the posterior mean ``prediction``, its ``_lower`` and ``_upper``, and the share of
        ``failed_draws``. ``totals`` has tonnes if the output is a mass per area.
    """
    return ProcessMap(fit, drivers, output, **options).make(Tiling(out, formats, tile, workers))


@dataclass(frozen=True)
class _Source:
    band: Band
    unit: str | None

    def read(self, window: Window) -> Floats:
        return convert(self.band.read(window).ravel(), self.band.raster.unit, self.unit)


class ProcessMap:
    """The checked arguments of ``predict_process``, tried on one cell. Called, it maps a tile."""

    def __init__(
        self,
        fit: xr.DataTree,
        drivers: Mapping[str, Any],
        output: str | None = None,
        *,
        time: Any = None,
        weather: Any = None,
        events: Any = None,
        series: str | None = None,
        depths: ArrayLike | None = None,
        boundary: str | Path | None = None,
        cell_m: float | None = None,
        draws: int = 200,
        probability: float = 0.9,
        random_seed: int = 1,
    ) -> None:
        plan = required_recipe(fit).plan
        if output is None and len(plan.errors) > 1:
            raise DataError(f"Name the output to map, such as {next(iter(plan.errors))!r}.")
        if time is None and plan.data.observations["time"].notna().any():
            raise DataError("The fit is to observations through time. Give the time to map.")
        self.output, self._fit = output or next(iter(plan.errors)), fit
        self._probability = checked_probability(probability)
        self._read(drivers, plan, cell_m)
        self._boundary = Boundary(boundary, self.grid)
        if both := set(drivers) & set(
            Data(None, weather).driver_names if weather is not None else ()
        ):
            raise DataError(f"{', '.join(sorted(both))} is under both drivers and weather.")
        self._has_site_effects = "site" in plan.parameters.columns_of(plan.simulator.parameters)
        self._arguments = {
            "times": None if time is None else [time],
            "outputs": self.output,
            **({"failures": "keep"} if time is None else {}),
            "drivers": {} if weather is None else weather,
            "events": events,
            "select": None if series is None else {"series": series},
            "depths": None if depths is None else map_depths(depths),
            "draws": draws,
            "random_seed": checked_seed(random_seed),
        }
        self._describe(self._trial())

    def make(self, tiling: Tiling) -> Maps:
        maps, sums = tiling.render(self, self.grid, self.depths, self.variables)
        draws = np.vstack([sums["draws"], sums["draws"].sum(axis=0)])
        depths = np.full(2, np.nan) if self.depths is None else self.depths
        totals = totals_table(depths, self._summary(draws.T), sums["cells"], self.grid)
        tonnes = ["total", "total_lower", "total_upper"]
        try:
            totals[tonnes] *= conversion(self._unit or "1", "kg/m2")[0]
        except UnitError:  # Concentrations and rates do not add up over layers or cells.
            totals = totals.drop(columns=tonnes)[: len(depths) - 1]
        notes = [note for source in self._sources.values() for note in source.band.notes]
        if sums["unsolved"]:
            cells = counted(sums["unsolved"], "cell")
            notes.append(f"{cells} cannot be solved at half the draws or more, and are left out.")
        return replace(maps, totals=totals.dropna(axis=1, how="all"), notes=notes)

    def __call__(self, window: Window) -> tuple[dict[str, NDArray[np.float32]], Sums]:
        values = blank((window.height, window.width), self.depths, self.variables)
        flat = {
            name: array.reshape(-1, window.height * window.width) for name, array in values.items()
        }
        cells = self._cells(window)
        parts: list[Sums] = [{"cells": 0, "unsolved": 0}]
        for first in range(0, len(cells), _BATCH):
            batch = cells[first : first + _BATCH]
            # Cells with the same drivers are run once, unless each has an effect of its own.
            twin = np.arange(len(batch))
            if not self._has_site_effects:
                twin = batch.groupby(list(self._sources), sort=False).ngroup().to_numpy()
            found = self._solved(batch.iloc[np.unique(twin, return_index=True)[1]])
            failed = np.isnan(found).any(axis=1)
            flat["failed_draws"][:, batch.index] = failed.mean(axis=0)[twin]
            solved = (failed.mean(axis=0) < 0.5)[twin]
            found = found[..., twin[solved]]
            summary = self._summary(found)
            for suffix, part in zip(("", "_lower", "_upper"), summary, strict=True):
                flat[NAME + suffix][:, batch.index[solved]] = part
            sums = np.where(np.isnan(found), summary[0], found).sum(axis=-1).T
            parts.append({"cells": solved.sum(), "unsolved": (~solved).sum(), "draws": sums})
        return values, added(parts)

    def _read(self, drivers: Mapping[str, Any], plan: Any, cell_m: float | None) -> None:
        needs, data, problems = plan.simulator.drivers, plan.data, Problems(DataError)
        known = list(dict.fromkeys([*needs, *data.sites, *data.driver_names]))
        rasters, constants = {}, {}
        for name, given in drivers.items():
            with problems.noted():
                if name not in known and base_name(name) not in known:
                    raise DataError(unknown_name("driver", name, known))
                if np.asarray(given).dtype.kind in "fiu":
                    constants[name] = given
                else:
                    rasters[name] = Raster.of(given, f"drivers.{name}")
        problems.raise_all()
        if not rasters:
            raise DataError("At least one of the drivers must be a raster.")
        self.grid, self._constants = (
            Grid.of(next(iter(rasters.values())), cell_m),
            by_layer(constants),
        )
        units = {name: need.unit for name, need in needs.items()} | data.units
        self._sources = {
            name: _Source(Band(raster, self.grid), setting_for(name, units))
            for name, raster in rasters.items()
        }

    def _cells(self, window: Window) -> pd.DataFrame:
        """Return the drivers of the cells that have them all, by their place in the window."""
        cells = pd.DataFrame({name: s.read(window) for name, s in self._sources.items()})
        cells = cells[self._boundary.holds(window).ravel()].dropna()
        for name, source in self._sources.items():
            if source.band.raster.categorical:
                cells[name] = cells[name].map(cell_text).astype("str")
        rows, columns = np.divmod(cells.index.to_numpy(), window.width)
        places = zip(rows + window.row_off, columns + window.col_off, strict=True)
        return cells.assign(site=[f"row {row} column {column}" for row, column in places])

    def _solved(self, cells: pd.DataFrame) -> Floats:
        """Return what ``_run`` does, with each failure confined to its own cell."""
        try:
            found = self._run(cells).to_numpy()
        except FitError:  # No draw was solved.
            if not self._arguments["times"]:
                raise
            found = np.full((*self._shape, len(cells)), np.nan)
        # Through time, a draw that fails in one cell fails in all that are run with it.
        if self._arguments["times"] and len(cells) > 1 and np.isnan(found).any():
            halves = cells[: len(cells) // 2], cells[len(cells) // 2 :]
            return np.concatenate([self._solved(half) for half in halves], axis=-1)
        return found

    def _run(self, cells: pd.DataFrame) -> xr.DataArray:
        """Return the output by draw, layer and cell."""
        sites = cells.assign(**self._constants)
        found = calibration.predict(self._fit, sites=sites, **self._arguments)
        found = found[self.output].sel(uncertainty="sites", site=cells["site"].to_numpy())
        for dim in ("series", "time"):
            if found.sizes[dim] > 1:
                raise DataError(f"The fit has several values of {dim}. Choose one with {dim}.")
        found = found if "depth" in found.dims else found.expand_dims("depth")
        return found.squeeze(["series", "time"]).transpose("draw", "depth", "site")

    def _trial(self) -> xr.DataArray:
        for window in self.grid.windows(128):
            if len(cells := self._cells(window)):
                return self._run(cells[:1])
        raise DataError("No cell of the area has a value in every raster of drivers.")

    def _describe(self, trial: xr.DataArray) -> None:
        self._unit, self._shape, self.depths = trial.attrs.get("unit", ""), trial.shape[:2], None
        if "top_cm" in trial.coords:
            self.depths = np.append(trial["top_cm"], trial["bottom_cm"][-1])
            if not np.array_equal(self.depths[1:], trial["bottom_cm"]):
                raise DataError("The observed intervals overlap or have gaps. Give depths.")
        variable = Variable(self.output, self._unit, layered=self.depths is not None)
        self.variables = variable.with_interval(NAME, self._probability)
        self.variables["failed_draws"] = Variable("share of draws not solved", "1", layered=False)

    def _summary(self, draws: Floats) -> Floats:
        """Return the mean and the interval along the first axis, of the draws that were solved."""
        tail, ordered = (1 - self._probability) / 2, np.sort(draws, axis=0)
        last = (~np.isnan(draws)).sum(axis=0) - 1
        places = np.rint(np.multiply.outer([tail, 1 - tail], last)).astype(int)
        ends = np.take_along_axis(ordered, places, axis=0)
        return np.array([np.nansum(draws, axis=0) / (last + 1), *ends])
