"""A fitted method over every cell of its grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pysbm.errors import DataError
from pysbm.mapping.covariates import Covariates
from pysbm.mapping.fitted import QUANTITIES, Fitted, Predictor
from pysbm.mapping.outputs import Variable
from pysbm.mapping.rasters import Window
from pysbm.mapping.survey import map_depths
from pysbm.mapping.tiles import Destination, Maps, Sums, Tiling, added, blank, totals_table
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import counted

OUTSIDE = "outside_range"
_OUTSIDE = Variable("covariates outside their range at the cores", "1", layered=False)
# Cells are predicted in batches that fit the processor's cache.
_BATCH = 2048


def predict(
    model: Fitted,
    depths: ArrayLike | None = None,
    *,
    probability: float = 0.9,
    extrapolate: bool = False,
    out: Destination | None = None,
    formats: Sequence[str] | None = None,
    tile: int = 256,
    workers: int | None = None,
) -> Maps:
    """Map carbon, bulk density and stocks, and add the stocks up over the area.

    Parameters
    ----------
    model
        From ``fit``.
    depths
        The boundaries of the layers in cm; by default the survey's. The 3D and Bayesian
        workflows take any.
    probability
        Of the intervals. A cell's is for a new core there.
    extrapolate
        Whether to map depths that were not sampled.
    out, formats
        A folder to write to in place of holding the map in memory: a ``"geotiff"`` for each
        variable and one ``"netcdf"`` file, by default both.
    tile, workers
        The side of the pieces in cells, and the most cores. Neither changes the values.

    Returns
    -------
    Maps
        With ``stock`` and ``column_stock`` in kg/m², ``soc`` in g/kg and ``bulk_density`` in
        g/cm³, each with ``_lower`` and ``_upper``. ``outside_range`` counts the covariates that
        leave the range which they have at the cores.
    """
    survey, tiling = model.survey, Tiling(out, formats, tile, workers)
    bounds = survey.depths if depths is None else map_depths(depths)
    survey.check_depths(bounds, extrapolate)
    predictor = model.predictor(bounds, checked_probability(probability), extrapolate)
    mapped = predictor(survey.features[:, :1], survey.x[:1], survey.y[:1])[0]
    variables = variables_of([name for name in QUANTITIES if name in mapped], probability)
    limits = (survey.features.min(axis=1)[:, None], survey.features.max(axis=1)[:, None])
    grid = survey.covariates.grid
    compute = _Tile(survey.covariates, predictor, bounds, variables, *limits)
    maps, sums = tiling.render(compute, grid, bounds, variables)
    totals = totals_table(bounds, predictor.totals(sums), sums["cells"], grid)
    totals[OUTSIDE] = sums[OUTSIDE] / sums["cells"]
    notes = {
        "incomplete": "{} of the area are neither mapped nor in the totals: a raster has no value.",
        "negative": "{} had a negative value in some layer, which is cut at zero.",
    }
    said = [note.format(counted(sums[n], "cell")) for n, note in notes.items() if sums.get(n)]
    return replace(maps, totals=totals, notes=said)


def variables_of(quantities: Sequence[str], probability: float) -> dict[str, Variable]:
    each = (QUANTITIES[name].with_interval(name, probability) for name in quantities)
    return {name: v for some in each for name, v in some.items()} | {OUTSIDE: _OUTSIDE}


def checked_probability(probability: float) -> float:
    if not isinstance(probability, float) or not 0 < probability < 1:
        raise DataError(f"probability must lie between 0 and 1, as 0.9 does, not {probability!r}.")
    return probability


@dataclass(frozen=True)
class _Tile:
    covariates: Covariates
    predictor: Predictor
    depths: Floats
    variables: dict[str, Variable]
    low: NDArray
    high: NDArray

    def __call__(self, window: Window) -> tuple[dict[str, NDArray[np.float32]], Sums]:
        within = self.covariates.within(window).ravel()
        values = blank((window.height, window.width), self.depths, self.variables)
        if not within.any():
            return values, {"cells": 0}
        flat = {name: array.reshape(*array.shape[:-2], -1) for name, array in values.items()}
        features = self.covariates.at(window).reshape(-1, len(within))
        cells = np.flatnonzero(within & ~np.isnan(features).any(axis=0))
        parts: list[Sums] = [{"cells": len(cells), "incomplete": int(within.sum()) - len(cells)}]
        for first in range(0, len(cells), _BATCH):
            batch = cells[first : first + _BATCH]
            rows, columns = np.divmod(batch, window.width)
            place = self.covariates.grid.centres(rows + window.row_off, columns + window.col_off)
            own = features.take(batch, axis=1)
            found, sums = self.predictor(own, *place)
            for name, three in found.items():
                for suffix, part in zip(("", "_lower", "_upper"), three, strict=True):
                    flat[name + suffix][..., batch] = part
            flat[OUTSIDE][batch] = outside = ((own < self.low) | (own > self.high)).sum(axis=0)
            parts.append(sums | {OUTSIDE: np.count_nonzero(outside)})
        return values, added(parts)
