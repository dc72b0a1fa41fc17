"""Annual budgets and years left out, on a model whose answers are known in closed form."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pysbm
from pysbm.calibration.recipe import recipe_of
from pysbm.comparison import annual_budgets, by_scheme, leave_one_year_out
from pysbm.comparison.years import Rules, pooled
from pysbm.errors import FitError, ModelError, UnitError
from tests.comparison.unsampled import drawn
from tests.wetland.emitter import DAYS, GRAMS, RATE, STRENGTH, WARMTH, emitter, simulated_tables

pytestmark = pytest.mark.filterwarnings("ignore::pysbm.diagnostics.FitWarning")


def model(**settings):
    settings = {"vary": {"strength": "year"}, "errors": {"autocorrelation": False}} | settings
    return emitter(pysbm.Data(*simulated_tables(), units={"emission": RATE}), **settings)


@pytest.fixture(scope="module")
def fit():
    return pysbm.fit(model(), 100, method="laplace", random_seed=1, cores=1, progressbar=False)


@pytest.fixture(scope="module")
def left_out(fit):
    return leave_one_year_out(fit, {"strength": "warmth"}, only=[2001, 2004], workers=1)


def test_budgets_add_up_every_day_of_each_year(fit):
    whole = annual_budgets(fit).query("part == ''")
    assert_allclose(whole["mean"], GRAMS, rtol=0.005)
    assert whole["year"].tolist() == WARMTH.index.tolist()
    assert whole["days"].tolist() == DAYS.tolist()
    assert whole["complete"].tolist() == [False, True, True, True, True]
    assert set(whole["unit"]) == {"g C m^-2"}
    assert whole["observations"].sum() == len(simulated_tables()[0])
    assert whole["misfit"].abs().max() < 0.002


def test_budget_intervals_are_those_of_the_draws(fit):
    whole = annual_budgets(fit, {"emission": []}, unit="mol m-2", probability=0.5)
    limits = fit["posterior"]["strength"].quantile([0.25, 0.75], ["chain", "draw"]).T
    assert_allclose(whole[["lower", "upper"]], limits * DAYS[:, None] * 0.0864, rtol=1e-6)


def test_a_flux_defined_as_a_sum_is_split_into_its_terms(fit):
    table = annual_budgets(fit).set_index("part")
    assert_allclose(table.loc["stems", ["share", "share_lower", "share_upper"]], 0.75)
    assert_allclose(table.loc["bubbles", "mean"], 0.25 * table.loc["", "mean"])


def test_a_flux_scored_by_its_summaries_has_the_misfit_of_its_monthly_means():
    drivers = simulated_tables()[1]
    rows = drivers[["time"]].assign(variable="emission", value=2.0)
    streams = {"emission": {"summaries": ["annual_q50", "monthly_mean"]}}
    data = pysbm.Data(rows, drivers, streams=streams, units={"emission": RATE})
    fit = drawn(recipe_of(emitter(data, errors={"autocorrelation": False})))
    whole = annual_budgets(fit).query("part == ''")
    assert whole["observations"].tolist() == [9, 12, 12, 12, 12]
    assert_allclose(whole["misfit"], fit["posterior"]["strength"].mean().item() / 2 - 1)


def test_an_unobserved_flux_with_no_unit_has_a_budget_too(fit):
    left = np.exp(-0.001 * np.append(0, DAYS.cumsum()))
    assert_allclose(annual_budgets(fit, "loss", draws=5)["mean"], -np.diff(left), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"outputs": "C"}, FitError, "not a flux"),
        ({"outputs": "emision"}, ModelError, "emission"),
        ({"outputs": []}, FitError, "Name the outputs"),
        ({"unit": "g N m-2"}, UnitError, "cannot be converted"),
        ({"outputs": "loss", "unit": "g C m-2"}, UnitError, "no known unit"),
    ],
)
def test_budgets_of_what_has_no_such_total_are_refused(fit, options, error, message):
    with pytest.raises(error, match=message):
        annual_budgets(fit, **options)


def test_each_scheme_predicts_what_its_rule_gives(left_out):
    table = left_out.set_index(["year", "scheme"]).loc[2004]
    others = STRENGTH.drop(2004)
    visits = simulated_tables()[0].query("time.dt.year != 2004")["value"]
    predicted = table["predicted"]
    assert predicted["mean"] == pytest.approx(others.mean(), abs=0.01)
    assert predicted["regression"] == pytest.approx(STRENGTH[2004], abs=0.03)
    assert predicted["pooled"] == pytest.approx(visits.mean(), abs=0.03)
    assert predicted["hierarchy"] == pytest.approx(others.mean(), abs=0.3)
    assert_allclose(table["annual_error"], predicted / STRENGTH[2004] - 1, atol=0.003)


def test_only_the_hierarchy_carries_the_spread_between_years(left_out):
    table = left_out.set_index(["year", "scheme"]).loc[2001]
    widths = table["upper"] - table["lower"]
    assert widths["hierarchy"] > 2 * STRENGTH.drop(2001).std() > 20 * widths["mean"]
    assert table.loc["mean", "coverage_95"] == 0
    scores = by_scheme(left_out).set_index("scheme")
    assert scores["rmse"].idxmin() == scores["elpd"].idxmax() == "regression"
    assert scores.loc["regression", "coverage_95"] > 0.85


def test_a_regression_stays_within_the_parameters_bounds():
    recipe = recipe_of(model())
    rules = Rules.read(recipe, {"strength": "warmth"}, None, None)
    draws = np.array([[1.4, 4.2, 2.8, 0, 5.6], [3.5, 1.5, 2.5, 9, 0.5], [1, 2, 1.5, 0, 2.5]])
    found = rules.values_for(
        2004, "regression", {"strength": draws}, recipe.plan.simulation.periods
    )
    assert_allclose(found["strength"][:, 3], [6, 0, 3])


def test_the_pooled_model_drops_all_that_belongs_to_years():
    vary = {"strength": {"by": "year", "covariates": ["warmth"]}}
    recipe = pooled(recipe_of(model(vary=vary, fixed={"strength_sd_year": 0.1})))
    assert recipe.plan.parameters.sampled == ["strength", "sigma"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schemes": "regression"}, "needs covariates"),
        ({"schemes": "median"}, "median"),
        ({"covariates": {"sigma": "warmth"}}, "varies by year"),
        ({"covariates": {"strength": "warmth"}, "schemes": "mean"}, "no effect"),
        ({"only": 1999}, "1999"),
    ],
)
def test_schemes_that_cannot_apply_are_refused_before_any_refit(fit, options, message):
    with pytest.raises((FitError, ModelError), match=message):
        leave_one_year_out(fit, **options)


def test_a_regression_needs_four_other_years():
    observations, drivers = simulated_tables()
    data = pysbm.Data(observations.query("time.dt.year != 2003"), drivers)
    recipe = recipe_of(emitter(data, vary={"strength": "year"}))
    with pytest.raises(FitError, match="needs 4 years"):
        Rules.read(recipe, {"strength": "warmth"}, None, None)


def test_sites_with_numeric_times_each_have_their_own_years():
    decay = pysbm.SoilModel("decay", time_unit="month")
    carbon, rate = decay.pool("C", unit="t C/ha", initial=40), decay.parameter("k", lower=0)
    decay.flux(carbon, None, rate * carbon)
    rows = pd.DataFrame({"site": list("aabb"), "time": [0.3, 0.9, 0.7, 2.1], "variable": "C"})
    data = pysbm.Data(rows.assign(value=30.0, sd=1.0), time_unit="year")
    prior = pysbm.prior_predictive(
        decay(data, priors={"k": pysbm.Prior("Exponential", lam=50)}), 3, 1
    )
    prior["posterior"], prior["posterior_predictive"] = prior["prior"], prior["prior_predictive"]
    table = annual_budgets(prior, "respiration")
    assert table[["site", "year"]].to_numpy().tolist() == [["a", 1], ["b", 1], ["b", 2], ["b", 3]]
    kept = np.exp(-12 * prior["prior"]["k"].to_numpy().T)
    lost = 40 * kept ** (table["year"].to_numpy() - 1) * (1 - kept)
    assert_allclose(table["mean"], lost.mean(axis=0))
    assert_allclose(table["days"], 365.25)
    assert set(table["unit"]) == {"t C ha^-1"}
