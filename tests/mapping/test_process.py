import json

import numpy as np
import pandas as pd
import pytest
import sympy
import xarray as xr

import pysbm
from pysbm import mapping
from pysbm.errors import DataError
from pysbm.study import maps as map_study
from tests.calibration.helpers import K, decay, table, unfitted
from tests.mapping.support import CORNER, write_raster

RATES = np.linspace(0.04, 0.06, 21)
LITTER = np.arange(1.0, 121).reshape(10, 12) // 4 / 100 + 0.1


@pytest.fixture(scope="module")
def fit():
    """A posterior with known draws of k, for a stock of litter / (k * warmth) at rest."""
    model = pysbm.SoilModel("decay", time_unit="year")
    carbon, k = model.pool("C", unit="kg C/m2"), model.parameter("k", 0.05)
    model.flux(None, carbon, model.driver("litter", unit="kg C/m2/year"))
    model.flux(carbon, None, k * model.driver("warmth") * carbon)
    sites = pd.DataFrame({"site": ["a", "b"], "litter": [200, 300], "warmth": 1})
    observations = sites[["site"]].assign(variable="C", value=[4.0, 6.0])
    data = pysbm.Data(observations, sites=sites, units={"litter": "g C/m2/year", "C": "kg C/m2"})
    built = model(data, priors={"k": pysbm.Prior("LogNormal", mu=-3, sigma=1)}, initial="steady")
    fit = unfitted(built, draws=21)
    fit["posterior"]["k"].values[:] = RATES
    return fit


def test_each_cell_gets_the_steady_state_of_its_drivers(tmp_path, fit):
    litter, warmth = LITTER.copy(), np.full(LITTER.shape, 2.0)
    litter[0, 0], warmth[1, 1] = np.nan, 0
    drivers = {
        "litter": {"path": write_raster(tmp_path / "in.tif", litter), "unit": "kg C/m2/year"}
    }
    drivers["warmth"] = write_raster(tmp_path / "warmth.tif", warmth)
    found = mapping.predict_process(fit, drivers, draws=21, tile=8, workers=1)
    litter[1, 1] = np.nan
    expected = {"": np.mean(1 / RATES), "_lower": 1 / RATES[-2], "_upper": 1 / RATES[1]}
    for end, years in expected.items():
        np.testing.assert_allclose(found.dataset[f"prediction{end}"], litter / 2 * years, rtol=1e-5)
        tonnes = np.nansum(litter) / 2 * years * 100 / 1000
        assert found.totals[f"total{end}"].tolist() == pytest.approx([tonnes], rel=1e-5)
    assert found.dataset["failed_draws"][1, 1] == 1 and "1 cell cannot be solved" in found.notes[0]
    with pytest.raises(DataError, match="Unknown driver 'liter'"):
        mapping.predict_process(fit, {"liter": drivers["litter"]})


def test_a_run_through_time_takes_shared_weather_and_groups_from_a_raster(tmp_path):
    sites = pd.DataFrame({"site": ["a", "b"], "use": ["1", "2"]})
    data = pysbm.Data(table([1, 1], site=["a", "b"]), drivers={"u": 1.0}, sites=sites)
    built = decay()(data, priors={"k": K}, vary={"k": "use"}, initial={"C": 0})
    fit, use = unfitted(built, draws=10), 1 + (LITTER > 0.2)
    drivers = {"use": {"path": write_raster(tmp_path / "use.tif", use), "categorical": True}}
    weather = pd.DataFrame({"time": [0, 10], "u": [3.0, 3.0]})
    found = mapping.predict_process(fit, drivers, time=5, weather=weather, draws=10, workers=1)
    k = fit["posterior"]["k"].values[0]
    expected = (3 / k * -np.expm1(-5 * k)).mean(axis=0)
    np.testing.assert_allclose(found.dataset["prediction"], expected[use - 1], rtol=1e-5)
    assert "total" not in found.totals
    with pytest.raises(DataError, match="Give the time"):
        mapping.predict_process(fit, drivers, weather=weather)


def test_a_study_maps_a_saved_fit(tmp_path, fit):
    pysbm.save(fit, tmp_path / "decay.nc")
    write_raster(tmp_path / "litter.tif", 1000 * LITTER)
    study = tmp_path / "regional.toml"
    study.write_text(
        '[map.process]\nfit = "decay.nc"\ndrivers = { litter = "litter.tif", warmth = 1 }'
    )
    folder = map_study.run(study, tmp_path / "out", draws=21, workers=1, log=lambda line: None)
    found = xr.load_dataset(folder / "process/maps.nc")
    np.testing.assert_allclose(found["prediction"], LITTER * np.mean(1 / RATES), rtol=1e-5)
    assert "The process model" in (folder / "report.html").read_text()


def test_a_boundary_limits_a_process_map(tmp_path, fit):
    ring = np.add(CORNER, [[0, 0], [40, 0], [40, -30], [0, -30], [0, 0]]).tolist()
    crs = {"properties": {"name": "EPSG:32633"}}
    (tmp_path / "field.json").write_text(
        json.dumps({"type": "Polygon", "coordinates": [ring], "crs": crs})
    )
    pysbm.save(fit, tmp_path / "decay.nc")
    write_raster(tmp_path / "in.tif", 1000 * LITTER)
    study = tmp_path / "field.toml"
    study.write_text(
        '[map]\nboundary = "field.json"\n'
        'process = { fit = "decay.nc", drivers = { litter = "in.tif", warmth = 1 } }'
    )
    folder = map_study.run(study, tmp_path / "out", draws=21, workers=1, log=lambda line: None)
    (total,) = pd.read_csv(folder / "process_totals.csv")["total"]
    assert total == pytest.approx(LITTER[:3, :4].sum() * np.mean(1 / RATES) / 10, rel=1e-5)


def test_a_cell_that_fails_through_time_leaves_its_neighbours_alone(tmp_path):
    model = pysbm.SoilModel("overflowing", time_unit="year")
    carbon = model.pool("C")
    model.flux(None, carbon, sympy.exp(model.driver("u")))
    model.flux(carbon, None, model.parameter("k", 0.05) * carbon)
    data = pysbm.Data(
        table([1, 1], site=["a", "b"]), sites=pd.DataFrame({"site": ["a", "b"], "u": 1})
    )
    fit = unfitted(model(data, priors={"k": K}, initial={"C": 0}), draws=4)
    u, k = np.array([[1, 2], [3, 1e9]]), fit["posterior"]["k"].values[0]
    drivers = {"u": write_raster(tmp_path / "u.tif", u)}
    found = mapping.predict_process(fit, drivers, time=5, draws=4, workers=1).dataset
    expected = np.where(u < 9, np.exp(u % 9), np.nan) * np.mean(-np.expm1(-5 * k) / k)
    np.testing.assert_allclose(found["prediction"], expected, rtol=1e-5)
    np.testing.assert_array_equal(found["failed_draws"], u > 9)
