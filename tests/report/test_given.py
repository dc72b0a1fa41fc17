import re

import pytest

import pysbm
from pysbm.calibration.recipe import recipe_of
from pysbm.models import rothc
from pysbm.report.given import facts

CONSTANT = {"temperature": 9, "rain": 60, "evaporation": 40, "plant_carbon": 0.2}
SEASONAL = {"climatology": {name: [value] * 11 + [2 * value] for name, value in CONSTANT.items()}}
UNITS = {"rain": "mm/month", "evaporation": "mm/month", "plant_carbon": "t C/ha/month"}


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({"drivers": CONSTANT}, "At rest under the mean of the run's own .* in the run too"),
        ({"drivers": SEASONAL}, r"In the cycle .* the run's own drivers \(36 months\)"),
        ({"drivers": CONSTANT, "spinup": SEASONAL}, r"In the cycle .*\(12 months\).* run only"),
    ],
)
def test_a_seasonal_start_is_called_a_cycle_only_if_the_drivers_have_one(tables, words):
    stocks = {"time": [0, 12, 30], "variable": "soc", "value": [40, 39, 38]}
    data = pysbm.Data(stocks, units=UNITS, time_unit="month", **tables)
    assert re.match(words, dict(facts(recipe_of(rothc(data, initial={"stock": "soc"}))))["Start"])
