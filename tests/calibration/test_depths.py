import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm.calibration import recipe_of, summarise
from pysbm.calibration.depths import depth_weights
from pysbm.errors import PysbmError
from tests.calibration.helpers import K, at_typical, decay, table, unfitted


def column():
    model = pysbm.SoilModel("column", time_unit="year")
    layer, thickness, _ = model.layers([0.1, 0.2, 0.3], unit="m")
    carbon, k = model.pool("C", unit="kg C/m3", layered=True), model.parameter("k", 0.1, lower=0)
    model.flux(None, carbon, model.driver("u", 1.0) / layer)
    model.flux(carbon, None, k * carbon)
    model.output("stock", carbon * thickness, unit="kg C/m2")
    return model


def horizons(top, bottom, variable="C", **columns):
    return pd.DataFrame(
        {"variable": variable, "value": 1.0, "top_cm": top, "bottom_cm": bottom, **columns}
    )


def expected(model):
    return at_typical(model, "expected")


def test_weights_agree_with_slicing_the_column_finely():
    rng = np.random.default_rng(0)
    thickness = rng.integers(1, 20, 8)
    ends = np.sort([rng.choice(thickness.sum() + 1, 2, replace=False) for _ in range(200)])
    layer = np.repeat(np.eye(8), thickness, axis=0)
    wanted = [layer[top:bottom].mean(axis=0) for top, bottom in ends]
    np.testing.assert_allclose(depth_weights(thickness, *ends.T), wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("variable", "unit", "wanted"),
    [
        ("C", "kg C/m3", [10, 20 / 3, 35 / 9]),
        ("C", "g C/m2", [1000, 1000, 1750]),
        ("stock", "t C/ha", [10, 10, 17.5]),
    ],
)
def test_an_interval_is_a_mean_or_a_stock_as_its_unit_says(variable, unit, wanted):
    rows = horizons([0, 5, 15], [10, 20, 60], variable, unit=unit)
    np.testing.assert_allclose(expected(column()(pysbm.Data(rows))), wanted)


def test_rows_with_no_time_are_of_the_state_at_rest_under_the_mean_drivers():
    drivers = {"time": pd.date_range("2020-01-01", periods=4), "u": [0, 4, 2, 2]}
    rows = pd.DataFrame({"variable": ["C", "u_seen"], "value": 1.0})
    data = pysbm.Data(rows, drivers, streams={"u_seen": {"output": "u"}})
    np.testing.assert_allclose(expected(decay()(pysbm.Data.from_dict(data.to_dict()))), [20, 2])


def test_rows_with_no_time_lie_at_the_start_of_those_with_dates():
    drivers = {"time": pd.date_range("2020-01-01", periods=4), "u": [0, 4, 2, 2]}
    rows = [pd.DataFrame({"variable": ["C"], "value": 1.0}), table(["2020-01-02"])]
    np.testing.assert_allclose(
        expected(decay()(pysbm.Data(rows, drivers))), [20 * np.exp(-0.1), 20]
    )


def test_clusters_share_parameters_and_new_sites_come_to_their_own_rest():
    sites = pd.DataFrame({"site": list("abc"), "cluster": [1, 2, 1], "u": [1.0, 2.0, 3.0]})
    rows = pd.concat([horizons([0, 10], [10, 30], site=site) for site in "abc"])
    model = column()(pysbm.Data(rows, sites=sites), priors={"k": K}, vary={"k": "cluster"})
    fit = unfitted(model, draws=3)
    k = fit["posterior"]["k"].values[0]
    assert list(map(str, fit["posterior"]["cluster"].values)) == ["1", "2"]
    wanted = (sites["u"].to_numpy() / k[:, [0, 1, 0]])[..., None] * [1, 0.5]
    np.testing.assert_allclose(fit["posterior"]["expected"][0], wanted.reshape(3, -1))

    new = pd.DataFrame({"site": ["a", "d"], "cluster": [1, 2], "u": [5.0, 7.0]})
    prediction = pysbm.predict(fit, sites=new, depths=[0, 30, 60])
    values = prediction["C"].sel(uncertainty="parameters").squeeze()
    np.testing.assert_allclose(values, (np.array([5, 7]) / k)[..., None] * [2 / 3, 1 / 3])
    assert list(prediction["bottom_cm"]) == [30, 60]
    assert set(summarise(prediction)["depth"]) == {"0-30 cm", "30-60 cm"}
    assert pysbm.predict(fit, outputs="stock").sizes["depth"] == 3


def test_a_site_with_no_steady_state_can_leave_the_others_standing():
    soil = column()
    soil.require(soil.driver("depth_of_soil", 1.0) > 0, "It is bare rock.", at_rest=True)
    fit = unfitted(soil(pysbm.Data(horizons([0], [10], site="a")), priors={"k": K}), draws=3)
    new = pd.DataFrame({"site": ["b", "c"], "depth_of_soil": [0.0, 1.0]})
    values = pysbm.predict(fit, sites=new, failures="keep")["C"][0].squeeze()
    assert values.sel(site="b").isnull().all()
    np.testing.assert_allclose(values.sel(site="c"), 1 / fit["posterior"]["k"][0])


def test_each_depth_of_a_time_series_has_errors_of_its_own():
    rows = pd.concat([horizons([0, 10], [10, 30], time=time) for time in (1, 2, 3)])
    errors = recipe_of(column()(pysbm.Data(rows), errors={"autocorrelation": True})).plan.errors
    assert list(errors["C"].arrays()["previous"]) == [0, 1, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (horizons([0, 50], [10, 70]), {}, "from 0 to 60 cm"),
        (horizons([0], [10]), {"initial": {"C": 1}}, "have no time"),
        (horizons([0], [10], stand_age=30), {}, "no column 'time'"),
        (horizons([0, 0], [10, 10], elapsed=[1, 2]), {}, "no column 'time'"),
        (pd.DataFrame({"variable": ["C"], "value": 1.0}), {}, "Give top_cm and bottom_cm"),
    ],
)
def test_rows_that_the_column_cannot_give_are_refused(rows, settings, message):
    with pytest.raises(PysbmError, match=message):
        column()(pysbm.Data(rows), **settings)


@pytest.mark.parametrize("output", ["D14C_C", "D14C_profile"])
def test_the_radiocarbon_of_an_interval_is_weighted_by_the_carbon_of_its_layers(output):
    model = pysbm.SoilModel("column", time_unit="year")
    model.layers([0.1, 0.1], unit="m")
    carbon = model.pool("C", layered=True)
    model.flux(None, carbon, 1.0)
    model.flux(carbon, None, model.driver("k", layered=True) * carbon)
    rows = table(0.0, variable=output, top_cm=[0, 10, 0], bottom_cm=[10, 20, 20])
    data = pysbm.Data(rows, {"k_1": 0.01, "k_2": 0.001, "D14C_input": 0, "D14C_atmosphere": 0})
    calibrated = model.with_radiocarbon()(data)
    depths = recipe_of(calibrated).observations[["top_cm", "bottom_cm"]].apply(tuple, axis=1)
    found = dict(zip(depths, at_typical(calibrated, "expected"), strict=True))
    assert found[10, 20] < found[0, 10] - 50
    assert found[0, 20] == pytest.approx((found[0, 10] + 10 * found[10, 20]) / 11)
