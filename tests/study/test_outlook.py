"""What a study's projection and quantities ask for, against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm import study
from pysbm.errors import Problems, StudyError
from pysbm.study.outlook import Outlook
from pysbm.study.spec import Outline
from tests.calibration.helpers import unfitted
from tests.calibration.test_depths import column, horizons


def outlook(folder, **tables):
    problems = Problems()
    found = Outlook.read(Outline(**tables), folder, problems)
    problems.raise_all()
    return found


def means(table):
    return table.query("uncertainty == 'parameters'")["mean"].to_numpy()


def test_totals_are_what_is_respired_between_the_times(finished, tmp_path):
    fit, times = finished[1].folder / "decay.nc", np.array([0, 10, 20])
    asked = {"outputs": "respiration", "every": 10, "totals": True}
    table = study.predict(fit, out=tmp_path, projection=asked).tables["projection"]
    k = pysbm.load(fit)["posterior"]["k"].to_numpy().reshape(-1, 1)
    stock = 1 / k + (50 - 1 / k) * np.exp(-k * times)
    np.testing.assert_allclose(means(table), 10 - np.diff(stock).mean(axis=0), rtol=1e-3)
    assert set(table["variable"]) == {"total respiration"}


def test_depths_choose_the_intervals_of_a_projection_a_scenario_and_a_quantity(tmp_path):
    data = pysbm.Data(horizons([0, 10], [10, 30], time=1.0), drivers={"u": 1.0})
    fit = unfitted(column()(data))
    asked = outlook(
        tmp_path,
        projection={"outputs": "stock", "times": [500], "depths": [0, 20, 60]},
        scenarios={"doubled": {"drivers": {"u": 2.0}}},
        quantities={"top": {"output": "stock", "time": 5, "depths": [0, 20]}},
    )
    tables = asked.tables(fit, seed=1)
    for name in ("projection", "scenarios"):
        np.testing.assert_allclose(means(tables[name]), [1.5, 1.5], rtol=1e-5)
    assert tables["quantities"]["at_posterior_mean"].item() == pytest.approx(1.5)
    with pytest.raises(StudyError, match="site, series or depths"):
        unsaid = outlook(tmp_path, quantities={"top": {"output": "stock", "time": 5}})
        unsaid.check(pysbm.calibration.recipe_of(fit).plan)


def test_workers_need_none_of_the_files(finished, tmp_path):
    pd.DataFrame({"time": [0], "u": [0.0]}).to_csv(tmp_path / "none.csv", index=False)
    sent = pickle.dumps(outlook(tmp_path, projection={"drivers": "none.csv", "times": [10]}))
    (tmp_path / "none.csv").unlink()
    table = pickle.loads(sent).tables(pysbm.load(finished[1].folder / "decay.nc"), 1)["projection"]
    assert means(table) == pytest.approx(50 / np.e, rel=0.03)
