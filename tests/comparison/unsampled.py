"""Small models of simulated data, and fits of them that need no sampler."""

from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

import pysbm
from pysbm.calibration import adopt, recipe_of

PRIOR = pysbm.Prior("LogNormal", mu=-4, sigma=0.1)


def two_layers(errors, **fixed):
    """Return the recipe of two depths measured together, whose rows therefore alternate."""
    soil = pysbm.SoilModel("layers", time_unit="day")
    soil.layers([0.1, 0.1], unit="m")
    carbon = soil.pool("C", initial=50, layered=True, unit="kg/m^3")
    soil.flux(carbon, None, soil.parameter("k", prior=PRIOR) * carbon)
    rows = pd.DataFrame(product(range(1, 13), (0, 10)), columns=["time", "top_cm"])
    values = 50 * np.exp(-0.02 * rows["time"]) + np.random.default_rng(0).normal(size=len(rows))
    rows = rows.assign(bottom_cm=rows["top_cm"] + 10, variable="C", value=values)
    return recipe_of(soil(pysbm.Data(rows), errors=errors, fixed=fixed))


def drawn(recipe, count=3):
    """Return a fit whose draws are those of the prior, which needs no sampler."""
    points = recipe.plan.parameters.prior.draw_many(np.random.default_rng(0), count)
    posterior = xr.Dataset({"unconstrained": (("chain", "draw", "parameter"), points[None])})
    return adopt(xr.DataTree.from_dict({"posterior": posterior}), recipe.build())
