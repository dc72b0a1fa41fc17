"""Small models, and ways to get numbers out of a PyMC model without compiling it."""

import numpy as np
import pandas as pd
import xarray as xr

import pysbm
from pysbm.calibration import complete, recipe_of
from pysbm.calibration.draws import evaluate_draws
from pysbm.calibration.recipe import give_recipe

K = {"family": "LogNormal", "mu": -2, "sigma": 0.5}


def decay(unit=None, time_unit="day"):
    model = pysbm.SoilModel("decay", time_unit=time_unit)
    carbon, k = model.pool("C", unit=unit), model.parameter("k", 0.1, lower=0)
    model.flux(None, carbon, model.driver("u", default=0.0))
    model.flux(carbon, None, k * carbon)
    return model


def series(time_unit="year"):
    model = pysbm.SoilModel("series", time_unit=time_unit)
    fast, slow = model.pool("fast"), model.pool("slow")
    k1 = model.parameter("k1", 0.5, lower=0)
    k2 = model.parameter("k2", 0.02, lower=0, upper=k1)
    model.flux(None, fast, model.driver("u", default=0.0))
    model.flux(fast, slow, 0.2 * k1 * fast)
    model.flux(fast, None, 0.8 * k1 * fast)
    model.flux(slow, None, k2 * slow)
    model.output("soc", fast + slow)
    return model


def table(time, value=1.0, variable="C", **columns):
    return pd.DataFrame({"time": time, "variable": variable, "value": value, **columns})


def at_typical(model, variable):
    """Evaluate a graph, or a variable by name, where every free variable is zero."""
    variable = model[variable] if isinstance(variable, str) else variable
    if not model.free_RVs:
        return variable.eval(mode="FAST_COMPILE")
    zeros = {rv: np.zeros((1, *rv.type.shape)) for rv in model.free_RVs}
    return evaluate_draws([variable], zeros)[0][0]


def likelihood_terms(model):
    [terms] = model.logp(model["y"], sum=False)
    zeros = {value: np.zeros(value.type.shape) for value in model.value_vars}
    return terms.eval(zeros, mode="FAST_COMPILE", on_unused_input="ignore")


def unfitted(model, draws=200):
    """A fit whose posterior is the prior, for tests of what happens after sampling."""
    prior = pysbm.prior_predictive(model, draws, random_seed=1)["prior"].to_dataset()
    free = prior[[rv.name for rv in model.free_RVs]]
    fit = complete(xr.DataTree.from_dict({"posterior": free}), model, 1)
    give_recipe(fit, recipe_of(model))
    return fit
