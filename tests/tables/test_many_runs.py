import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pysbm import models
from pysbm.errors import DataError
from pysbm.solvers import regrid
from pysbm.tables import Data, Need

SITES = [*"abcde"]
UNITS = {"rain": "mm/month", "evaporation": "mm/month", "plant_carbon": "t C/ha/year"}
UNITS |= {"temperature": "°C", "manure": "t C/ha", "clay": "%", "silt": "%"}


def region(rng, months):
    """Sites with these counts of monthly rows, in any order, and with manure at some."""
    ranges = {"temperature": 20, "rain": 90, "evaporation": 70, "plant_carbon": 3}
    drivers = pd.concat(
        pd.DataFrame({name: rng.uniform(0, top, count) for name, top in ranges.items()}).assign(
            site=site, time=pd.date_range("1940", periods=count, freq="MS")
        )
        for site, count in zip(SITES, months, strict=True)
    )
    days = pd.Timestamp("1940") + pd.to_timedelta([40, 300, 300, 800], "D")
    events = {"site": [*"abdd"], "time": days, "event": "manure", "amount": rng.uniform(1, 3, 4)}
    sites = {"site": SITES, "clay": rng.uniform(5, 40, 5), "silt": 30}
    tables = {"drivers": drivers.sample(frac=1, random_state=rng), "events": events, "sites": sites}
    air = {"year": [1900, 1941.3, 1990], "D14C": [0, 20, 100]}
    return Data(**tables, units=UNITS, start="1940-01-01", atmosphere=air, interpolation="linear")


@pytest.mark.parametrize("months", [[30, 30, 41, 30, 41], [1] * 5], ids=["rows", "constants"])
@pytest.mark.parametrize("name", ["rothc", "century", "yasso20"])
def test_a_run_has_the_same_forcing_among_others_as_alone(name, months):
    system = models.named(name).with_radiocarbon(given_start=True).system
    data = region(np.random.default_rng(1), months)
    clock = data.clock(system.time_unit, calendar=system.step is not None)
    last = float(clock.to_model("1941-06-01"))

    def forcings(keys):
        own = data.forcings(keys, system.drivers, system.events, clock, [last] * len(keys))
        stepped = regrid.stepped(system, own, last / 7, [last] * len(keys))
        return zip(own, regrid.at_rest(system, own), stepped, strict=True)

    for key, among_others in zip(data.keys, forcings(data.keys), strict=True):
        for found, alone in zip(among_others, *forcings([key]), strict=True):
            assert_array_equal([*found.times, found.end], [*alone.times, alone.end])
            for driver, values in alone.drivers.items():
                assert_allclose(found.drivers[driver], values, rtol=1e-12, atol=1e-12)


def test_each_fault_among_many_sites_names_its_own_site_and_time():
    values = np.ones((9, 6))
    values[2, 3], values[4, 1], values[4, 2], values[7, 5] = np.nan, -1, -2, np.nan
    table = {"site": np.repeat(range(9), 6), "time": np.tile(range(6), 9), "u": values.ravel()}
    data = Data(drivers=table)
    with pytest.raises(DataError) as error:
        data.forcings(data.keys, {"u": Need(minimum=0)}, {}, data.clock("day"), [5] * 8 + [7])
    gap, short, low = error.value.problems
    assert "at site '2' has a gap from time 3 to time 4" in gap
    assert "at site '8' ends at time 6, but is needed until time 7" in short
    assert "at site '4' at time 1 is -1" in low


def test_sites_on_one_grid_share_their_times_and_cannot_alter_the_tables():
    data = Data(drivers={"site": [*"aabb"], "time": [0, 1, 0, 1], "u": [1, 2, 3, 4]})
    a, b = data.forcings(data.keys, {"u": Need()}, {}, data.clock("day"), [2, 2])
    assert a.times is b.times
    assert_array_equal([a.drivers["u"], b.drivers["u"]], [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="read-only"):
        a.drivers["u"][0] = 9


def test_a_gap_that_is_touched_only_by_rounding_adds_no_row():
    data = Data(drivers={"time": range(5), "u": [1, 2, 3, None, 5]})
    [forcing] = data.forcings(data.keys, {"u": Need()}, {}, data.clock("day"), [3 + 1e-12])
    assert_array_equal(forcing.drivers["u"], [1, 2, 3])


def test_a_gap_that_the_rule_cannot_fill_says_why():
    data = Data(drivers={"time": range(5), "u": [1, 2, 3, None, None]}, fill="linear")
    with pytest.raises(DataError, match="'linear' cannot fill: it needs values on both sides"):
        data.forcings(data.keys, {"u": Need()}, {}, data.clock("day"), [5])


def test_the_annual_mean_of_a_climatology_does_not_depend_on_the_day_of_the_start():
    climate = {"climatology": {"rain": [10] * 11 + [130]}}
    data = Data(drivers=climate, units={"rain": "mm/month"}, start="2001-12-15")
    needs = {"precip": models.yasso20.system.drivers["precip"]}
    [forcing] = data.forcings(data.keys, needs, {}, data.clock("year", calendar=False), [0.9])
    assert_allclose(forcing.drivers["precip"], 240, rtol=1e-3)
