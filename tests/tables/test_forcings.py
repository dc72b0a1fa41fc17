import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pysbm.errors import DataError
from pysbm.tables import Data, Need

U, MANURE = {"u": Need()}, {"manure": Need(minimum=0)}


def run(data, needs=U, until=0, events=None, key=("", ""), clock=("day",)):
    return data.forcings([key], needs, events or {}, data.clock(*clock), [until])[0]


def total(forcing, name="u"):
    return forcing.drivers[name] @ np.diff([*forcing.times, forcing.end])


def rows(times, values=None, **settings):
    return Data(drivers={"time": times, "u": times if values is None else values}, **settings)


@pytest.mark.parametrize("times", [[0, 200, 201, 365], [0, 1, 100, 101, 200, 201]])
def test_irregular_rows_hold_and_are_no_gap(times):
    forcing = run(rows(times), until=times[-1])
    assert_array_equal(forcing.times, times)
    assert_array_equal(forcing.drivers["u"], times)
    assert forcing.end == 2 * times[-1] - times[-2]


def test_asking_beyond_the_last_interval_is_an_error():
    assert run(rows([0, 10, 20]), until=30).end == 30
    with pytest.raises(DataError, match="u ends at time 30, but is needed until time 31"):
        run(rows([0, 10, 20]), until=31)


@pytest.mark.parametrize("drivers", [{"u": 2}, {"time": [0], "u": [2]}])
def test_constants_and_single_rows_hold_for_ever(drivers):
    forcing = run(Data(drivers=drivers), until=1e9)
    assert (forcing.drivers["u"].tolist(), forcing.end) == ([2], np.inf)


GAPPY = [([0, 1, 2, 5, 6], [0, 1, 2, 8, 9]), (range(7), [0, 1, 2, None, None, 8, 9])]


@pytest.mark.parametrize(("times", "values"), GAPPY)
def test_a_gap_is_an_error_only_where_it_is_needed(times, values):
    assert run(rows(times, values), until=3).end == 3
    with pytest.raises(DataError, match="u has a gap from time 3 to time 5"):
        run(rows(times, values), until=6)


@pytest.mark.parametrize(("times", "values"), GAPPY)
@pytest.mark.parametrize(("rule", "filled"), [("linear", [4, 6]), ("hold", [2, 2]), (0, [0, 0])])
def test_gaps_are_filled_by_the_stated_rule(times, values, rule, filled):
    data = rows(times, values, fill={"u": rule})
    assert_allclose(run(data, until=7).drivers["u"], [0, 1, 2, *filled, 8, 9])
    assert data.notes[0].startswith("Filled 2 missing values of u")


def test_november_does_not_last_all_winter():
    months = pd.date_range("2001-01-01", periods=36, freq="MS")
    kept = months.delete([23, 24, 25])
    with pytest.raises(DataError, match="gap from 2002-12-01 to 2003-03-01"):
        run(rows(kept, kept.month), until=1000)
    forcing = run(rows(kept, kept.month, fill="climatology"), until=1095)
    assert_array_equal(forcing.drivers["u"], months.month)
    assert_array_equal(forcing.times, (months - months[0]).days)


def test_linear_interpolation_is_continuous_across_other_drivers_rows():
    drivers = [{"time": [0, 10], "u": [0, 5]}, {"time": [0, 4, 15], "w": [1, 2, 3]}]
    forcing = run(Data(drivers=drivers, interpolation={"u": "linear"}), U | {"w": Need()})
    assert_allclose(forcing.times, [0, 4, 10, 15])
    assert_allclose(forcing.drivers["u"], [0, 2, 5, 5])
    assert_allclose(forcing.slopes["u"], [0.5, 0.5, 0, 0])
    assert list(forcing.slopes) == ["u"]


@pytest.mark.parametrize("clock", [("hour",), ("day",), ("month", True), ("year", True), ("year",)])
@pytest.mark.parametrize(
    ("frequency", "unit"),
    [("MS", "mm"), ("ME", "mm"), ("D", "mm"), ("D", "mm/d"), ("MS", "mm/month")],
)
def test_rain_keeps_its_total_under_any_clock(clock, frequency, unit):
    rain = np.random.default_rng(5).exponential(size=50)
    data = rows(pd.date_range("2003-11-01", periods=50, freq=frequency), rain, units={"u": unit})
    forcing = run(data, {"u": Need(f"mm/{clock[0]}", minimum=0)}, clock=clock)
    assert total(forcing) == pytest.approx(rain.sum(), rel=1e-12)


def test_amounts_are_filled_row_by_row_and_never_interpolated():
    need, settings = {"u": Need("g/day")}, {"units": {"u": "g"}, "fill": 0}
    data = rows([0, 10, 20, 50], [5, 0, 7, 3], interpolation="linear", **settings)
    assert total(run(data, need)) == pytest.approx(15)
    assert run(data, need).slopes == {}
    with pytest.raises(DataError, match="would change their total"):
        run(data.replace(interpolation={"u": "linear"}), need)
    with pytest.raises(DataError, match="an amount with no period"):
        run(Data(drivers={"u": 60}, units={"u": "g"}), need)


def test_drivers_come_from_the_most_specific_table():
    drivers = {"rows": [{"site": "a", "series": "warm", "u": 1}, {"site": "a", "u": 2}]}
    data = Data(drivers=drivers, sites={"site": "b", "u": 3})
    for key, value in {("a", "warm"): 1, ("a", "cold"): 2, ("b", "warm"): 3}.items():
        assert run(data, key=key).drivers["u"] == [value]
    with pytest.raises(DataError, match="u has no value at site 'c'"):
        run(data, {"u": Need(default=0)}, key=("c", ""))


def test_each_table_is_converted_from_its_own_units():
    first = {"rows": [{"time": 0, "u": 10}], "units": {"u": "°C", "time": "day"}}
    second = {"rows": [{"time": 48, "u": 293.15}], "units": {"u": "K", "time": "h"}}
    forcing = run(Data(drivers=[first, second]), {"u": Need("K")}, clock=("hour",))
    assert_allclose([forcing.times, forcing.drivers["u"]], [[0, 48], [283.15, 293.15]])


def test_long_driver_tables_are_read_by_variable():
    table = {"time": [0, 1, 0], "variable": [*"uuw"], "value": [1, 2, 3], "unit": ["g", "g", ""]}
    forcing = run(Data(drivers=table), {"u": Need("mg"), "w": Need()})
    assert_allclose([forcing.drivers["u"], forcing.drivers["w"]], [[1000, 2000], [3, 3]])


def test_layered_drivers_take_arrays_columns_or_one_value():
    need = {"u": Need("K", layers=2)}
    for drivers, expected in [
        ({"u": np.array([1, 2])}, [[1, 2]]),
        ({"u": 1}, [[1, 1]]),
        ({"time": [0, 1], "u": np.array([[1, 2], [3, 4]])}, [[1, 2], [3, 4]]),
        ({"time": [0, 1], "u_2": [2, 4], "u_1": [1, 3]}, [[1, 2], [3, 4]]),
    ]:
        forcing = run(Data(drivers=drivers, units={"u": "°C"}), need)
        assert_allclose(forcing.drivers["u"] - 273.15, expected)
    with pytest.raises(DataError, match="each of 2 layers"):
        run(Data(drivers={"u": [1, 2, 3]}), need)


@pytest.mark.parametrize("name", ["temprature", "temp", "soil_temperature", "Temperature (C)"])
def test_a_misspelt_driver_does_not_give_way_to_the_default(name):
    with pytest.raises(DataError, match="reads the driver 'temperature', but the tables have"):
        run(Data(drivers={name: 300}), {"temperature": Need(default=283)})


def test_a_driver_is_found_in_any_case_unless_its_name_is_short():
    data = Data(drivers={"Temperature": 10, "U": 1}, units={"temperature": "°C"})
    forcing = run(data, {"temperature": Need("K", default=0), "rain": Need(default=4)})
    assert_allclose([forcing.drivers["temperature"], forcing.drivers["rain"]], [[283.15], [4]])
    with pytest.raises(DataError, match="tables have 'U'"):
        run(data, {"u": Need(default=0)})


def test_all_faults_of_a_forcing_are_reported_together():
    data = Data(
        drivers={"time": [0, 1, 2, 9], "T": 15, "text": "a"},
        events={"time": 1, "event": "manur", "amount": 1},
    )
    needs = {"T": Need("K", minimum=200), "rain": Need(), "text": Need(default=0)}
    with pytest.raises(DataError) as error:
        run(data, needs, until=9, events=MANURE)
    for part in ("needs the driver 'rain'", "no numbers", "mean 'manure'", "a gap", "at least 200"):
        assert part in str(error.value)


def test_events_of_a_site_add_to_those_of_its_series():
    events = [
        {"time": [5, 9], "event": "manure", "amount": [1, 2], "unit": "t C/ha"},
        {"time": 5, "series": "fed", "event": "manure", "amount": 50, "unit": "g C/m2"},
    ]
    forcing = run(Data(events=events), {}, 9, {"manure": Need("t C/ha")}, ("", "fed"))
    assert_allclose(forcing.events["manure"], [[5, 9], [1.5, 2]])


def test_events_that_would_be_lost_are_refused():
    observations = {"time": 3, "series": "fed", "variable": "soc", "value": 1}
    event = {"time": 1, "event": "manure", "amount": 1}
    for change, message in [
        ({"series": "Fed"}, "would never happen.*Did you mean 'fed'"),
        ({"time": -1}, "before the run starts"),
        ({"amount": -1}, "at least 0"),
    ]:
        with pytest.raises(DataError, match=message):
            run(Data(observations, events=event | change), {}, 3, MANURE, ("", "fed"))


def test_each_site_starts_with_its_own_dated_drivers():
    dates = ["2020-01-01", "2020-01-02", "2020-01-11", "2020-01-12"]
    data = Data(drivers={"time": dates, "site": [*"aabb"], "u": 1})
    assert_array_equal(run(data, key=("b", "")).times, [10, 11])
    assert_array_equal(run(data.replace(start="2020-01-12"), key=("b", "")).times, [0])
    early = {"time": "2020-01-05", "site": "b", "variable": "soc", "value": 1}
    with pytest.raises(DataError, match="observation at site 'b' at 2020-01-05, before the run"):
        run(data.replace(observations=early), key=("b", ""))


def test_a_climatology_and_a_yearly_event_recur_as_long_as_needed():
    data = Data(
        drivers={"climatology": {"u": range(1, 13)}},
        events={"month": "Feb", "day": 10, "event": "manure", "amount": 3},
        start="2003-11-01",
    )
    forcing = run(data, until=500, events=MANURE)
    assert_array_equal(forcing.drivers["u"], np.tile([11, 12, *range(1, 11)], 2))
    dates = data.clock("day").from_model(forcing.events["manure"][0])
    assert_array_equal(dates, np.array(["2004-02-10", "2005-02-10"], "datetime64"))


def test_a_yearly_schedule_has_ranges_and_exceptions():
    repeat = {"from": 1910, "to": 1913, "except": 1912}
    data = Data(
        drivers={"rows": [{"month": [4, 5], "u": 0.5}], "repeat": repeat | {"otherwise": 0}},
        events={"rows": [{"month": 2, "event": "manure", "amount": 3}], "repeat": repeat},
        units={"u": "t C/ha"},
    )
    forcing = run(data, {"u": Need("t C/ha/month")}, 48, MANURE, clock=("month", True))
    assert_array_equal(forcing.times, range(48))
    assert_array_equal(np.flatnonzero(forcing.drivers["u"]), [3, 4, 15, 16, 39, 40])
    assert total(forcing) == pytest.approx(3)
    assert_array_equal(forcing.events["manure"][0], [1, 13, 37])


def test_a_periodic_schedule_takes_numbers_or_dates():
    pulse = [{"time": 0, "u": 5}, {"time": 1, "u": 0}]
    repeat = {"every": 30, "to": 100, "except": 60, "otherwise": 0}
    forcing = run(Data(drivers={"rows": pulse, "repeat": repeat}), until=100)
    assert_array_equal(forcing.times[forcing.drivers["u"] > 0], [0, 30, 90])
    assert (total(forcing), forcing.end) == (15, 120)
    event = [{"time": "2021-01-31", "event": "manure", "amount": 1}]
    for every, days in {"1 month": [0, 28, 59], "20 d": [0, 20, 40]}.items():
        data = Data(events={"rows": event, "repeat": {"every": every, "to": "2021-03-31"}})
        assert_array_equal(run(data, {}, events=MANURE).events["manure"][0], days)


@pytest.mark.parametrize(
    ("row", "repeat", "message"),
    [
        ({"month": 2}, {"from": 1900, "to": 1910, "except": 1812}, "not in 1900 to 1910"),
        ({"time": 0}, {"every": 7, "to": 70, "except": 8}, "no repetition starts at '8'"),
        ({"time": 0}, {"every": 1e-9, "to": 70}, "over the limit"),
        ({"time": 0}, {"every": 0, "to": 70}, "positive number"),
    ],
)
def test_impossible_schedules_are_refused(row, repeat, message):
    with pytest.raises(DataError, match=message):
        Data(events={"rows": [row | {"event": "manure", "amount": 1}], "repeat": repeat})


def test_a_spinup_is_one_cycle_with_the_runs_constants():
    def spinup(**tables):
        data = Data(drivers=[{"time": [0, 1], "u": [7, 8]}, {"clay": 20}], **tables)
        needs = U | {"clay": Need()}
        return data.spinup_forcings([("", "")], needs, MANURE, data.clock("month", True))

    assert spinup() is None
    (constant,) = spinup(spinup={"u": 1})
    assert (constant.end, constant.drivers["u"], constant.drivers["clay"]) == (np.inf, [1], [20])
    event = {"month": 1, "event": "manure", "amount": 2}
    (yearly,) = spinup(spinup={"climatology": {"u": range(12)}}, spinup_events=event)
    assert (yearly.end, total(yearly)) == (12, 66)
    assert_array_equal(yearly.events["manure"], [[0], [2]])
    (dated,) = spinup(spinup={"time": ["1961-01-01", "1961-02-01"], "u": [1, 2]})
    assert (dated.times.tolist(), dated.end) == ([0, 1], 2)
    with pytest.raises(DataError, match="u varies during the run"):
        spinup(spinup={"clay": 30})


@pytest.mark.parametrize("start", ["1852-01-01", "2020-01-31", "2019-06-15T06:00"])
def test_calendar_months_are_whole_steps(start):
    clock = Data(start=start).clock("month", calendar=True)
    dates = [pd.Timestamp(start) + pd.DateOffset(months=n) for n in range(30)]
    assert_allclose(clock.to_model(dates), range(30), atol=1e-9)
    times = np.random.default_rng(6).uniform(0, 2000, 100)
    assert_allclose(clock.to_model(clock.from_model(times)), times, atol=1e-8)


def test_years_are_calendar_years_or_count_from_one():
    assert_array_equal(Data(start="2019-12-01").clock("day").years(0, 397), [[2019, 2020], [0, 31]])
    assert_array_equal(Data().clock("month").years(0, 30), [[1, 2, 3], [0, 12, 24]])
    assert Data(time_unit="hour").clock("day").to_model([24, 36]).tolist() == [1, 1.5]


@pytest.mark.parametrize("share", [0.25, 0.35, 0.5, 0.8])
@pytest.mark.parametrize("seed", range(5))
def test_a_daily_series_has_gaps_however_many_rows_it_lacks(share, seed):
    days = np.flatnonzero(np.random.default_rng(seed).random(365) < share)
    days -= days[0]
    with pytest.raises(DataError, match="u has a gap"):
        run(rows(days), until=days[-1])
    filled = run(rows(days, fill="linear"), until=days[-1])
    assert_allclose(filled.drivers["u"], np.arange(days[-1] + 1))


def test_a_winter_without_visits_is_a_gap_though_visits_are_irregular():
    summer = np.cumsum([0, 9, 23, 13, 31, 17, 26, 11, 35, 19])
    visits = pd.Timestamp("2001-05-01") + pd.to_timedelta([*summer, *(summer + 365)], "D")
    assert_array_equal(run(rows(visits, range(20)), until=180).times[:10], summer)
    with pytest.raises(DataError, match=r"gap from 2001-1.* to 2002-05-01"):
        run(rows(visits, range(20)), until=400)


def test_readings_that_thin_out_over_an_incubation_have_no_gap():
    days = [0, 1, 2, 3, 5, 7, 10, 14, 21, 28, 42, 56, 84, 140, 224, 365]
    assert_array_equal(run(rows(days), until=365).times, days)
