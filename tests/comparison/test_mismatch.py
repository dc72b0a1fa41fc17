"""The parts of the error, what residuals follow, and the baseline, on simulated data."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pysbm
from pysbm.calibration import recipe_of
from pysbm.comparison import compare, mismatch, verdict
from pysbm.comparison.baseline import baseline
from pysbm.comparison.folds import Layout
from pysbm.comparison.patterns import conditions, patterns
from tests.comparison import three_sites

DAYS = np.arange(730)
DATES = pd.Timestamp("2019-01-01") + pd.to_timedelta(DAYS, "D")
SEASON = np.sin(2 * np.pi * DAYS / 365.25)
MOISTURE = np.random.default_rng(0).uniform(0.1, 0.5, len(DAYS))


def layout_of(rows, **tables):
    model = pysbm.SoilModel("pool", time_unit="day")
    carbon = model.pool("C")
    model.flux(carbon, None, model.parameter("k", 0.1) * carbon)
    return Layout.of_recipe(recipe_of(model(pysbm.Data(rows, **tables), initial={"C": 50})))


def scaled_curve(curve, observed):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("scale", 2, 1) * np.array(curve, float), 1, observed=observed)
    draws = 1 + np.random.default_rng(0).normal(0, 1e-9, (2, 50))
    posterior = xr.Dataset({"scale": (("chain", "draw"), draws)})
    return xr.DataTree.from_dict({"posterior": posterior}), model


def test_the_squared_deviation_splits_into_bias_variance_and_phase():
    found = mismatch(*scaled_curve([1, 2, 3, 4], [2.0, 2, 5, 3]))
    prior, posterior = (row for _, row in found.scores.iterrows())
    parts = posterior[["msd", "bias", "variance", "phase"]].astype(float)
    np.testing.assert_allclose(parts, [1.5, 0.25, 0.011387, 1.238613], atol=1e-6)
    assert posterior["nrmse_median"] == pytest.approx(1.5**0.5 / 3)
    assert posterior["r_median"] == pytest.approx(np.corrcoef([1, 2, 3, 4], [2, 2, 5, 3])[0, 1])
    means = prior[["mean_q05", "mean_median", "mean_q95"]].astype(float)
    np.testing.assert_allclose(means, 2.5 * (2 + np.array([-1.645, 0, 1.645])), atol=0.5)
    assert prior["bias"] == pytest.approx(2.0**2, rel=0.25)
    assert "83 % is highs and lows in the wrong places" in str(found)


def test_two_observations_have_no_correlation():
    assert mismatch(*scaled_curve([1, 2], [2.0, 5]), prior_draws=0).scores["r_median"].isna().all()


def test_a_soil_model_is_scored_by_stream_before_and_after_calibration():
    fit = three_sites.fit()
    found = mismatch(fit, prior_draws=200)
    scores, fitted = found.scores.set_index(["variable", "stage"]), pysbm.fitted(fit)
    assert scores.loc[("C", "posterior"), "nrmse_q95"] < scores.loc[("C", "prior"), "nrmse_q05"]
    np.testing.assert_allclose(found.residuals["residual"], fitted["mean"] - fitted["value"])
    assert found.skill["beats_baseline"].all()


def test_it_is_said_when_no_model_beats_the_baseline():
    observed = np.random.default_rng(0).normal(3, 0.5, 20)
    curves = {"rising": np.linspace(1, 5, 20), "falling": np.linspace(5, 1, 20)}
    fits = {name: pysbm.calibration.adopt(*scaled_curve(c, observed)) for name, c in curves.items()}
    assert "No model predicts y better than a baseline" in verdict(compare(fits))
    assert str(mismatch(fits["rising"])).startswith("The model does not predict y better")
    fits["right"] = pysbm.calibration.adopt(*scaled_curve(observed, observed))
    assert "baseline" not in verdict(compare(fits))


def test_residuals_betray_a_driver_that_the_model_ignores_and_nothing_else():
    rows = pd.DataFrame({"time": DATES, "variable": "C", "value": 1.0})
    drivers = pd.DataFrame({"time": DATES, "moisture": MOISTURE, "wind": np.cos(DAYS)})
    layout = layout_of(rows, drivers=drivers)
    around, noise = conditions(layout), np.random.default_rng(1).normal(size=len(DAYS))
    np.testing.assert_allclose(around["moisture"], MOISTURE)
    for signal, name in ((-10 * MOISTURE, "moisture"), (SEASON, "season")):
        found = patterns(layout.rows.assign(residual=signal + noise), around)
        assert found.nlargest(1, "explains").query("notable")["against"].item() == name
        assert not found.query("against == 'wind'")["notable"].item()


def test_a_driver_that_is_the_observations_themselves_is_no_condition():
    rows = pd.DataFrame({"time": DATES, "variable": "C", "value": MOISTURE})
    drivers = pd.DataFrame({"time": DATES, "copy": 3 * MOISTURE, "wind": np.cos(DAYS)})
    around = conditions(layout_of(rows, drivers=drivers))
    assert list(around) == ["wind", "season", "time"]
    assert around["time"].iloc[[0, 365]].tolist() == [2019, 2020]


def test_residuals_that_merely_drift_are_seldom_blamed_on_anything():
    layout = layout_of(pd.DataFrame({"time": DATES, "variable": "C", "value": 1.0}))
    around, alarms = conditions(layout), []
    for rng in map(np.random.default_rng, range(40)):
        drift = pd.Series(rng.normal(size=len(DAYS) + 200)).ewm(alpha=0.05).mean()[200:]
        found = patterns(layout.rows.assign(residual=drift.to_numpy()), around)
        alarms.append(found["notable"].any())
    assert np.mean(alarms) <= 0.15


def test_a_trend_in_yearly_values_is_not_put_down_to_the_season():
    rows = pd.DataFrame({"time": 365 * np.arange(0.5, 20), "variable": "C", "value": 1.0})
    layout = layout_of(rows)
    found = patterns(layout.rows.assign(residual=np.arange(20.0)), conditions(layout))
    assert found["against"].tolist() == ["time"]


def test_a_driver_is_averaged_over_the_interval_of_an_observation():
    rows = pd.DataFrame({"time": DATES[[0, 10]], "end": DATES[[10, 15]], "value": 1.0})
    drivers = pd.DataFrame({"time": DATES, "moisture": MOISTURE})
    around = conditions(layout_of(rows.assign(variable="C"), drivers=drivers))
    np.testing.assert_allclose(around["moisture"], [MOISTURE[:10].mean(), MOISTURE[10:15].mean()])


def test_the_baseline_learns_seasons_and_sites_from_the_training_rows_alone():
    rows = pd.concat(
        pd.DataFrame({"site": site, "time": DATES, "variable": "C", "value": level + SEASON})[::7]
        for site, level in (("a", 2), ("b", 4), ("c", 9))
    )
    layout = layout_of(rows)
    rows = layout.rows
    train = rows.index[(rows["site"] != "c") & (rows["time"].dt.year == 2019)]
    found = baseline(layout, train, rows.index.difference(train)).join(rows)
    forms = found.groupby("site")["form"].first()
    assert list(forms[1:]) == ["the seasonal cycle of each site or series", "the seasonal cycle"]
    misses = np.where(found["site"] == "c", 3 - 9, 0)
    np.testing.assert_allclose(found["baseline"] - found["value"], misses, atol=0.05)


def test_the_baseline_of_fitted_rows_leaves_each_out():
    values = np.array([1.0, 2, 6])
    layout = layout_of(pd.DataFrame({"time": [1, 2, 3], "variable": "C", "value": values}))
    np.testing.assert_allclose(baseline(layout, layout.rows.index)["baseline"], [4, 3.5, 1.5])


def test_the_baseline_of_profiles_knows_depth():
    tops = np.tile([0.0, 10, 30, 60], 3)
    rows = pd.DataFrame({"variable": "soc", "unit": "", "top_cm": tops, "bottom_cm": tops + 10})
    rows = rows.assign(site=np.repeat(list("abc"), 4), value=40 - 8 * np.log1p(tops + 5))
    layout = Layout(rows, *np.full((2, 12), np.nan))
    found = baseline(layout, rows.index[:8], rows.index[8:])
    np.testing.assert_allclose(found["baseline"], rows["value"][8:])
    assert set(found["form"]) == {"the mean by depth"}
    assert conditions(layout)["depth_cm"].tolist() == list(tops + 5)
