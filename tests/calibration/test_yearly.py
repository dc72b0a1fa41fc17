import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import graph_inputs
from scipy import integrate, stats

import pysbm
from pysbm.calibration import build_model, recipe_of
from pysbm.calibration.covariates import yearly_means
from pysbm.calibration.graph_digest import graph_digest
from pysbm.calibration.held_out import score_held_out
from pysbm.calibration.stages import first_stage
from pysbm.calibration.truncated_effects import TruncatedNormal
from pysbm.errors import PysbmError
from tests.calibration.helpers import K, decay, table, unfitted

DAYS = pd.date_range("2015-01-01", "2019-12-31")
WARMTH = np.array([1.0, 4.0, 2.0, 5.0, 9.0])
DRIVERS = pd.DataFrame({"time": DAYS, "warmth": WARMTH[DAYS.year - 2015] + DAYS.day_of_year / 10})
ROWS = table(pd.to_datetime([f"{year}-07-01" for year in range(2015, 2019)]))
SPRING = {"name": "spring", "driver": "warmth", "days": [1, 70]}
SHARE = {"family": "Normal", "mu": 0.3, "sigma": 0.2, "lower": 0.01, "upper": 0.99}
NATURAL = {"by": "year", "scale": "natural"}


def calibrated(how, prior=K, drivers=DRIVERS, **fixed):
    data = pysbm.Data(ROWS, drivers, streams={"C": {"output": "k + 0 * C"}})
    return decay()(data, initial={"C": 1}, priors={"k": prior}, vary={"k": how}, fixed=fixed)


def test_a_covariate_is_the_mean_of_a_driver_over_its_days():
    plan = recipe_of(calibrated({"covariates": [SPRING]})).plan
    np.testing.assert_allclose(yearly_means(plan, SPRING)["value"], WARMTH[:4] + 3.55)
    whole = yearly_means(plan, {"driver": "warmth"})["value"]
    np.testing.assert_allclose(whole, WARMTH[:4] + np.array([18.3, 18.35, 18.3, 18.3]))


def test_a_new_year_follows_the_regression_on_its_own_weather():
    fit = unfitted(calibrated({"by": "year", "covariates": [SPRING]}), draws=20)
    posterior, x = fit["posterior"].isel(chain=0), (WARMTH - 3) / WARMTH[:4].std()
    line = posterior["k_population"].values[:, None] * np.exp(
        np.outer(posterior["k_slope_spring"], x)
    )
    np.testing.assert_allclose(posterior["k"], line[:, :4] * np.exp(posterior["k_effect_year"]))
    new = pysbm.predict(fit, ["2019-07-01"])["C"].sel(uncertainty="parameters").squeeze()
    np.testing.assert_allclose(new, line[:, 4])


def test_on_the_natural_scale_years_are_truncated_normal_in_fits_and_predictions():
    fit = unfitted(calibrated(NATURAL, SHARE, k_sd_year=0.3), draws=1000)
    mean = fit["posterior"]["k_population"].values.T
    law = stats.truncnorm((0.01 - mean) / 0.3, (0.99 - mean) / 0.3, mean, 0.3)
    new = pysbm.predict(fit, ["2019-07-01"], random_seed=1)["C"].values.squeeze()
    np.testing.assert_allclose(new[0], mean[:, 0])
    for values in (fit["posterior"]["k"].values[0], new[1][:, None]):
        assert stats.kstest(law.cdf(values).ravel(), "uniform").pvalue > 0.001


@pytest.mark.parametrize("lower", [0.01, -np.inf])
@pytest.mark.parametrize("upper", [0.99, np.inf])
def test_the_density_of_a_year_includes_the_constant_of_its_truncation(lower, upper):
    law, raw = TruncatedNormal(lower, upper, 0.0, 0.5), pt.as_tensor(np.linspace(-30, 30, 12001))
    mean, sd = pt.as_tensor(np.array([0.1])), pt.vector(shape=(1,))
    terms = law.log_density(raw, [mean, sd])
    results = [law.value(raw)[0], terms, pytensor.grad(terms.sum(), sd)]
    value, terms, gradient = pytensor.function([sd], results, mode="FAST_COMPILE")([0.3])
    wanted = stats.truncnorm((lower - 0.1) / 0.3, (upper - 0.1) / 0.3, 0.1, 0.3).cdf(value[1:])
    areas = integrate.cumulative_trapezoid(np.exp(terms), raw.data)
    np.testing.assert_allclose(areas, wanted, atol=1e-4)
    assert np.isfinite(gradient).all()


def test_a_held_out_year_can_be_given_a_value():
    recipe = recipe_of(calibrated(NATURAL, SHARE, sigma=0.5))
    fit = unfitted(recipe.replace(held_out=recipe.observations.index[[2]]).build(), draws=5)

    def adjust(values, periods):
        return {"k": np.where(periods["year"] == 2017, 0.7, values["k"])}

    scores = score_held_out(fit, adjust=adjust)
    np.testing.assert_allclose(scores["log_density"], stats.norm(0.7, 0.5).logpdf(1.0))


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"covariates": [SPRING | {"days": [-30, 60]}]}, "do not cover the days of 2015"),
        ({"covariates": [SPRING | {"driver": "warmt"}]}, "Unknown driver 'warmt'"),
        ({"covariates": [SPRING | {"depth_cm": 35}]}, "no layers"),
        ({"covariates": [SPRING | {"name": "year"}]}, "is taken"),
        ({"covariates": ["u"]}, "same in every year"),
        ({"covariates": [SPRING], "scale": "natural"}, "one grouping"),
    ],
)
def test_a_covariate_that_cannot_serve_is_refused(how, message):
    with pytest.raises(PysbmError, match=message):
        calibrated(how)


def test_the_defaults_of_a_model_yield_to_the_call_and_to_the_data():
    errors = {"C": {"family": "laplace", "arma": [1, 0], "arma_fit": "joint"}, "other": "normal"}
    defaults = {"vary": {"k": "year"}, "initial": {"C": 3}, "errors": errors}

    def recipe(rows=ROWS, **settings):
        settings = {"priors": {"k": K}, "defaults": defaults} | settings
        return recipe_of(build_model(decay().simulator(), pysbm.Data(rows), **settings))

    assert (recipe().vary, recipe().initial) == ({"k": "year"}, {"C": 3})
    assert list(recipe().plan.errors["C"].parameters) == ["sigma", "partial_ar_1"]
    assert not recipe(errors={"autocorrelation": False}).correlated
    assert not recipe(vary={}).vary
    assert not recipe(priors={}, fixed={"k": 0.1}).vary
    assert not recipe(table(DAYS[:365])).vary


def test_folds_and_coefficients_leave_the_graph_as_it_is():
    streams = {"C": {"summaries": ["monthly_q90"]}}
    data = pysbm.Data(table(DAYS[:800], np.arange(800) % 7), streams=streams)
    errors = {"family": "laplace", "arma": [1, 0], "seasonal": True, "systematic": True}
    settings = {"priors": {"k": SHARE}, "vary": {"k": NATURAL}, "errors": errors}
    whole = recipe_of(decay()(data, initial={"C": 1}, **settings))
    fold = whole.replace(held_out=whole.observations.index[:12], fixed={"partial_ar_1": 0.6})

    def digest(model):
        logp = model.logp()
        data = [v for v in graph_inputs([logp]) if isinstance(v, SharedVariable)]
        return graph_digest([*model.value_vars, *data], [logp])

    assert digest(first_stage(whole.build())) == digest(fold.build()) is not None
