import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm.calibration import efflux_parts, recipe_of
from tests.calibration.helpers import K, at_typical, decay, table, unfitted

TIMES = np.array([1.0, 5.0])
DECAY = np.exp(-0.1 * TIMES)
EFFLUX = {"output": "respiration", "efflux": "total"}
MIXED = {"output": "C", "efflux": "total", "root_signature": "air"}


def calibrated(streams, **settings):
    rows = pd.concat([table(TIMES, 2.0, name) for name in streams])
    return decay()(
        pysbm.Data(rows, {"air": 80, "u": 1e-12}, streams=streams), initial={"C": 10}, **settings
    )


def test_roots_mix_into_a_signature_by_their_share_of_the_measured_efflux():
    model = calibrated({"a_mix": MIXED, "efflux": EFFLUX})
    root = at_typical(model, "root_respiration")
    assert root == pytest.approx(1.0)
    mixed = (DECAY * 10 * DECAY + root * 80) / (DECAY + root)
    np.testing.assert_allclose(at_typical(model, "expected"), [*(DECAY + root), *mixed])


def test_with_no_efflux_measured_the_share_is_a_parameter():
    assert recipe_of(calibrated({"mix": MIXED})).plan.parameters.sampled == ["root_share", "sigma"]
    model = calibrated({"mix": MIXED}, fixed={"root_share": 0.3})
    np.testing.assert_allclose(at_typical(model, "expected"), 0.7 * 10 * DECAY + 0.3 * 80)


def test_a_total_efflux_splits_into_decay_and_roots():
    fit = unfitted(calibrated({"efflux": EFFLUX, "C": {}}), draws=10)
    parts = efflux_parts(fit)
    np.testing.assert_allclose(parts["decay"], DECAY)
    np.testing.assert_allclose(parts["roots"], fit["posterior"]["root_respiration"].mean())
    np.testing.assert_allclose(
        parts["decay"] + parts["roots"], pysbm.fitted(fit)["mean"][parts.index]
    )


def test_totals_are_predicted_over_the_intervals_of_each_run():
    rows = pd.concat([table(TIMES, 0.5, "respiration", site=site) for site in "ab"])
    fit = unfitted(decay()(pysbm.Data(rows), initial={"C": 10}, priors={"k": K}), draws=3)
    times = pd.DataFrame({"site": ["a", "b"], "time": [0, 2], "end": [3, 4]})
    totals = pysbm.predict(fit, times, totals=True)["respiration"].values[0].squeeze()
    k = fit["posterior"]["k"].values.T
    wanted = 10 * (np.exp(-k * [0, 2]) - np.exp(-k * [3, 4]))
    np.testing.assert_allclose(totals[:, [0, 1], [0, 1]], wanted)


def test_roots_follow_the_temperature_that_a_model_reads_under_another_name():
    model = pysbm.SoilModel("warm", time_unit="day")
    carbon = model.pool("C", initial=10.0)
    model.flux(
        carbon, None, 0.005 * model.driver("Tmp", unit="degC", shared="temperature") * carbon
    )
    data = pysbm.Data(
        table(TIMES, 2.0, "efflux"),
        {"temperature": 293.15},
        units={"temperature": "K"},
        streams={"efflux": EFFLUX},
    )
    built = model(data, fixed={"root_respiration": 0.5, "root_q10": 3})
    np.testing.assert_allclose(at_typical(built, "expected"), DECAY + 1.5)


@pytest.mark.parametrize("efflux", ["heterotrophic", "total"])
def test_the_mean_radiocarbon_of_an_efflux_is_weighted_by_the_flux(efflux):
    model = pysbm.SoilModel("two", time_unit="day")
    rates, deltas = np.array([0.5, 0.01]), np.array([100.0, -300.0])
    for name, rate in zip("ab", rates, strict=True):
        pool = model.pool(name, initial=10)
        model.flux(pool, None, rate * pool)
    stream = {"output": "D14C_respired", "efflux": efflux}
    drivers = {"D14C_input": 0.0, "D14C_atmosphere": 50.0}
    data = pysbm.Data(table([0.0], variable="d", end=30.0), drivers, streams={"d": stream})
    roots = {"root_respiration": 0.2} if efflux == "total" else {}
    fixed = {"D14C0_a": deltas[0], "D14C0_b": deltas[1]} | roots
    respired, of_roots = 10 * (1 - np.exp(-30 * rates)), 30 * sum(roots.values())
    wanted = (respired @ deltas + 50 * of_roots) / (respired.sum() + of_roots)
    found = at_typical(model.with_radiocarbon(given_start=True)(data, fixed=fixed), "expected")
    assert found == pytest.approx(wanted, abs=0.05)
