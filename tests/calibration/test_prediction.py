import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pysbm
from pysbm.calibration import Recipe, recipe_of, summarise
from pysbm.errors import PysbmError
from tests.calibration.helpers import K, decay, table, unfitted


@pytest.fixture(scope="module")
def resting():
    """A soil at rest under an input of 2."""
    data = pysbm.Data(table([5.0, 10.0], 20.0), {"u": 2.0})
    return unfitted(decay()(data, priors={"k": K}, fixed={"sigma": 0.5}), draws=1000)


@pytest.fixture(scope="module")
def sites():
    rows = pd.concat([table([1.0, 2.0], site=site) for site in "abc"])
    data = pysbm.Data(rows, sites=pd.DataFrame({"site": list("abc"), "carbon": [10.0, 20.0, 30.0]}))
    fixed = {"k_sd_site": 0.3, "k_sd_year": 0.2, "sigma": 0.1}
    settings = {"priors": {"k": K}, "vary": {"k": ("site", "year")}, "initial": {"C": "carbon"}}
    return unfitted(decay(time_unit="year")(data, fixed=fixed, **settings), draws=1000)


def draws_of(fit, name):
    return fit["posterior"][name].values[0]


def level(prediction, name, uncertainty="parameters"):
    return prediction[name].sel(uncertainty=uncertainty).squeeze().values


def test_by_default_the_prediction_is_the_fitted_expectation(sites):
    predicted = level(pysbm.predict(sites), "C")
    np.testing.assert_allclose(predicted.reshape(1000, -1), draws_of(sites, "expected"))


def test_fitted_bands_hold_the_stated_share_of_new_measurements(resting):
    rows, replicated = pysbm.fitted(resting, 0.8), resting["posterior_predictive"]["y"].values[0]
    inside = (replicated > rows["lower"].to_numpy()) & (replicated < rows["upper"].to_numpy())
    assert inside.mean() == pytest.approx(0.8, abs=0.01)
    np.testing.assert_allclose(rows["mean"], np.mean(2 / draws_of(resting, "k")))


def test_new_drivers_act_on_the_fitted_start(resting):
    k = draws_of(resting, "k")
    prediction = pysbm.predict(resting, [30.0], ["C", "k * C"], drivers={"u": 3.0}, random_seed=1)
    np.testing.assert_allclose(level(prediction, "C"), (3 - np.exp(-30 * k)) / k)
    np.testing.assert_allclose(level(prediction, "k * C"), 3 - np.exp(-30 * k))
    assert np.std(level(prediction, "C", "residual") - level(prediction, "C")) == pytest.approx(
        0.5, rel=0.1
    )
    assert np.isnan(level(prediction, "k * C", "residual")).all()


def test_a_driver_left_out_of_a_scenario_does_not_drop_to_its_default(resting):
    with pytest.raises(PysbmError, match="needs the driver 'u'"):
        pysbm.predict(resting, [30.0], drivers={"temperature": 20.0})


def test_constant_drivers_hold_from_each_sites_own_start():
    rows = table(["2020-01-01", "2020-01-11"], site=["a", "b"])
    fit = unfitted(decay()(pysbm.Data(rows), priors={"k": K}, initial={"C": 10}), draws=5)
    predicted = level(pysbm.predict(fit, ["2020-01-21"], drivers={"u": 0.0}), "C")
    np.testing.assert_allclose(predicted, 10 * np.exp(-draws_of(fit, "k")[:, None] * [20, 10]))


def test_a_scenario_effect_uses_the_same_draws_on_both_sides(resting):
    k = draws_of(resting, "k")
    effect = pysbm.scenario_effect(resting, {"drivers": {"u": 3.0}}, times=[30.0], random_seed=1)
    np.testing.assert_allclose(level(effect, "C"), (1 - np.exp(-30 * k)) / k)
    noise = level(effect, "C", "residual") - level(effect, "C")
    assert noise.std() == pytest.approx(0.5 * np.sqrt(2), rel=0.1)


def test_an_unseen_site_is_drawn_from_the_hierarchy_and_keeps_the_known_years(sites):
    new = pd.DataFrame({"site": ["a", "new"], "carbon": [10.0, 50.0]})
    prediction = pysbm.predict(sites, [1.0], sites=new, random_seed=1)
    np.testing.assert_allclose(
        level(prediction.sel(site="a"), "C", "sites"), draws_of(sites, "expected")[:, 0]
    )
    typical, varied = (
        np.log(-np.log(level(prediction.sel(site="new"), "C", name) / 50))
        for name in ("parameters", "sites")
    )
    first_year = np.log(draws_of(sites, "k_population")) + draws_of(sites, "k_effect_year")[:, 0]
    np.testing.assert_allclose(typical, first_year)
    assert np.std(varied - typical) == pytest.approx(0.3, rel=0.1)


def test_a_later_year_is_drawn_once_for_all_sites(sites):
    carbon = pysbm.predict(sites, [2.0, 3.0], random_seed=1)["C"].squeeze("series")
    log_k = np.log(np.log(carbon.sel(time=2.0) / carbon.sel(time=3.0)))
    effect = (log_k.sel(uncertainty="sites") - log_k.sel(uncertainty="parameters")).values
    np.testing.assert_allclose(effect[:, 0], effect[:, 2], atol=1e-6)
    assert effect.std() == pytest.approx(0.2, rel=0.1)


def test_scenario_and_baseline_share_the_effects_of_unseen_sites(sites):
    baseline = {"sites": pd.DataFrame({"site": ["new"], "carbon": [50.0]})}
    effect = pysbm.scenario_effect(sites, baseline, baseline, [3.0], draws=20)
    assert (level(effect, "C", "sites") == 0).all()


def test_drivers_for_later_dates_carry_on_from_the_fitted_ones():
    days = pd.date_range("2020-01-01", periods=20)
    data = pysbm.Data(table(days[[3, 8]]), pd.DataFrame({"time": days[:10], "u": 0.0}))
    fit = unfitted(decay()(data, priors={"k": K}, initial={"C": 10}), draws=5)
    k = draws_of(fit, "k")
    later = pysbm.predict(fit, ["2020-01-16"], drivers=pd.DataFrame({"time": days[10:], "u": 1.0}))
    np.testing.assert_allclose(level(later, "C"), 10 * np.exp(-15 * k) + (1 - np.exp(-5 * k)) / k)
    assert later["time"].values == days[15]
    with pytest.raises(PysbmError, match="without a gap"):
        pysbm.predict(fit, ["2020-01-16"], drivers=pd.DataFrame({"time": days[12:], "u": 1.0}))
    with pytest.raises(PysbmError, match="2020-01-16"):
        pysbm.predict(fit, ["2020-01-16"])


def test_a_cumulative_stream_is_predicted_as_running_totals_in_its_own_unit():
    rows = table([1.0, 2.0], [1.0, 2.0], "respiration", unit="mg CO2/g")
    fit = unfitted(decay("mg C/g")(pysbm.Data(rows), priors={"k": K}, initial={"C": 10}), draws=5)
    prediction = pysbm.predict(fit, [5.0, 9.0])
    wanted = 10 * (1 - np.exp(-draws_of(fit, "k")[:, None] * [5, 9])) * 44.009 / 12.011
    np.testing.assert_allclose(level(prediction, "respiration"), wanted)
    assert prediction["respiration"].attrs["unit"] == "mg CO2/g"
    others = pysbm.predict(fit, [5.0], ["C", "1 - C / initial_C", "k * C"])
    assert [output.attrs.get("unit") for output in others.values()] == ["mg C/g", None, None]


def test_a_summary_has_a_row_for_each_source_of_uncertainty_that_applies(sites):
    prediction = pysbm.predict(sites, [3.0], ["C", "respiration"], select={"site": "b"})
    rows = summarise(prediction, 0.5).set_index(["variable", "uncertainty"])
    assert len(rows) == 5
    assert set(rows["site"]) == {"b"}
    assert rows.loc[("C", "sites"), "lower"] == np.quantile(level(prediction, "C", "sites"), 0.25)


def test_a_seed_fixes_the_prediction(sites):
    xr.testing.assert_identical(*(pysbm.predict(sites, [4.0], random_seed=3) for _ in range(2)))


def test_a_recipe_survives_as_text(sites):
    text = sites.attrs["recipe"]
    assert Recipe.from_json(text).to_json() == text
    again = unfitted(recipe_of(sites).build(), draws=1000)
    np.testing.assert_array_equal(draws_of(again, "expected"), draws_of(sites, "expected"))


def test_prior_draws_that_cannot_be_solved_are_counted():
    model = pysbm.SoilModel("root", time_unit="day")
    carbon = model.pool("C", initial=10.0)
    k = model.parameter("k", prior={"family": "Uniform", "lower": 1, "upper": 2})
    model.flux(carbon, None, (1.5 - k) ** 0.5 * carbon)
    check = pysbm.prior_predictive(model(pysbm.Data(table([1.0]))), 200, random_seed=1)
    assert check.attrs["failed_draws"] == (check["prior"]["k"] > 1.5).sum()
    assert 10 * np.exp(-(0.5**0.5)) < pysbm.fitted(check)["mean"].item() < 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": "respiraton"}, "Did you mean 'respiration'"),
        ({"select": {"site": "z"}}, "Unknown site 'z'"),
        ({"times": [-1.0]}, "starts at time 0"),
        ({"draws": 0}, "positive whole number"),
        (
            {"times": [1.0], "sites": pd.DataFrame({"site": ["new"]})},
            "no number for carbon at 'new'",
        ),
        ({"times": np.linspace(0, 1, 200_000)}, "the limit is"),
    ],
)
def test_a_prediction_that_cannot_be_made_is_refused(sites, arguments, message):
    with pytest.raises(PysbmError, match=message):
        pysbm.predict(sites, **arguments)


@pytest.mark.parametrize("column", ["series", "site"])
def test_new_drivers_keep_a_control_that_no_event_names(column):
    model = decay()
    model.flux(None, pysbm.system.expressions.symbol("C"), model.event("manure"))
    events = pd.DataFrame({"time": [0.0], column: "manured", "event": "manure", "amount": 5.0})
    data = pysbm.Data(table(1.0, **{column: ["control", "manured"]}), {"u": 1.0}, events)
    fit = unfitted(model(data, initial={"C": 10}), draws=5)
    predicted = pysbm.predict(fit, [2.0], drivers={"u": 0.0})
    assert predicted[column].values.tolist() == ["control", "manured"]
    np.testing.assert_allclose(level(predicted, "C")[0], np.exp(-0.2) * np.array([10, 15]))


def test_a_new_site_starts_from_a_series_that_only_the_observations_name():
    rows = table(1.0, site="a", series=["control", "other"])
    model = decay()(pysbm.Data(rows, {"u": 2.0}), initial={"series": "control"})
    predicted = pysbm.predict(unfitted(model, draws=5), [3.0], sites={"site": ["new"]})
    np.testing.assert_allclose(level(predicted, "C"), 20)


@pytest.mark.parametrize("clay", ["#DIV/0!", "about 25"])
def test_a_new_sites_covariate_must_be_a_number(clay):
    data = pysbm.Data(table(1.0, site=["a", "b"]), sites={"site": ["a", "b"], "clay": [1.5, 2.5]})
    model = decay()(data, priors={"k": K}, vary={"k": {"covariates": "clay"}}, initial={"C": 1})
    with pytest.raises(PysbmError, match="no usable clay for 'new'"):
        pysbm.predict(unfitted(model, draws=5), [1.0], sites={"site": ["new"], "clay": [clay]})


def test_a_new_site_is_predicted_at_the_observed_times(sites):
    predicted = pysbm.predict(sites, sites={"site": ["new"], "carbon": [5.0]})
    explicit = pysbm.predict(sites, [1.0, 2.0], sites={"site": ["new"], "carbon": [5.0]})
    np.testing.assert_allclose(level(predicted, "C"), level(explicit, "C"))


def test_later_drivers_with_numeric_times_carry_on_from_the_fitted_ones():
    data = pysbm.Data(table([1.0, 3.0]), {"time": [0, 1, 2, 3], "u": [1.0] * 4})
    fit = unfitted(decay()(data, initial={"C": 10}), draws=5)
    predicted = pysbm.predict(fit, [2, 10], drivers={"time": [4, 10], "u": [0.0, 0.0]})
    np.testing.assert_allclose(level(predicted, "C")[0], [10, 10 * np.exp(-0.6)])
    with pytest.raises(PysbmError, match="without a gap"):
        pysbm.predict(fit, [10], drivers={"time": [6, 10], "u": [0.0, 0.0]})


def test_a_scenario_changes_only_the_drivers_that_it_names():
    model = decay()
    model.flux(None, pysbm.system.expressions.symbol("C"), model.driver("v"))
    days = pd.date_range("2020-01-01", periods=40)
    data = pysbm.Data(table(days[[3, 8]]), pd.DataFrame({"time": days, "u": 1.0, "v": 2.0}))
    fit, last = unfitted(model(data, initial={"C": 30}), draws=5), [days[30]]
    later = pd.DataFrame({"time": days[20:], "u": 2.0})
    for drivers, span in (({"u": 2.0}, 30), (later, 10)):
        found = level(pysbm.predict(fit, last, drivers=drivers), "C")
        np.testing.assert_allclose(found, 40 - 10 * np.exp(-0.1 * span))
    effect = pysbm.scenario_effect(fit, {"drivers": {"u": 2.0}}, {"drivers": {"v": 9.0}}, last)
    np.testing.assert_allclose(level(effect, "C"), 10 - 10 * np.exp(-3))
    with pytest.raises(PysbmError, match="needs the driver"):
        pysbm.predict(fit, last, drivers={"w": 2.0})


def test_a_fit_takes_the_code_of_its_prepared_drivers_to_copies_and_other_processes():
    model = decay()
    doubled = model.prepared("v", lambda times, w: 2 * w, [model.driver("w")])
    model.flux(None, pysbm.system.expressions.symbol("C"), doubled)
    fit = unfitted(model(pysbm.Data(table([1.0]), {"w": 1.0})), draws=3)
    for other in (fit.copy(), fit.isel(draw=[0]), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(level(pysbm.predict(other, [5.0]), "C"), 20)
