import json
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from pysbm.errors import DataError
from pysbm.tables import Data, DataSpec, Need, Stream, write_csv


def observed(**columns):
    return pd.DataFrame({"time": [1, 2, 3], "variable": "co2", "value": [1.0, 2.0, 4.0], **columns})


def test_missing_observations_are_dropped_and_counted():
    data = Data(observed(value=[1, None, 4]))
    assert data.observations["value"].tolist() == [1, 4]
    assert data.notes == ["observations: dropped 1 observation with no value."]


def test_identity_does_not_depend_on_row_order():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "site": rng.choice(["a", "b"], 200),
            "time": rng.integers(0, 20, 200),
            "variable": rng.choice(["co2", "soc"], 200),
            "value": rng.normal(size=200),
        }
    )
    first = Data(table).observations
    assert first.index.is_unique
    assert sorted(first["value"]) == sorted(table["value"])
    pd.testing.assert_frame_equal(first, Data(table.sample(frac=1, random_state=2)).observations)


def test_numbering_repeats_does_not_invent_a_replicate_effect():
    values = np.random.default_rng(3).normal(size=1000)
    table = {"time": np.repeat(np.arange(500), 2), "variable": "co2", "value": values}
    means = Data(table).observations.groupby("replicate")["value"].mean()
    assert means.index.tolist() == ["1", "2"]
    assert abs(means["1"] - means["2"]) < 0.2  # Ranked by value, they would differ by 1.13.


def test_data_is_not_changed_through_its_tables():
    table = observed()
    data = Data(table)
    table.loc[0, "value"] = 9
    rows = data.observations
    rows.iloc[1, rows.columns.get_loc("value")] = 9
    assert data.observations["value"].tolist() == [1, 2, 4]


def test_a_row_keeps_its_own_unit():
    data = Data(observed(unit=["mg C/g", None, ""]), streams={"co2": Stream(unit="mg CO2/g")})
    assert data.observations["unit"].tolist() == ["mg C/g", "mg CO2/g", "mg CO2/g"]
    assert data.streams["co2"].output == "co2"


def test_keys_cross_sites_with_shared_series_and_controls():
    data = Data(
        observed(site=["a", "a", "b"], series="warm"),
        drivers={"rows": [{"series": "dry", "u": 1}]},
        streams={"co2": {"control": "cold"}},
    )
    assert data.keys == [(site, series) for site in "ab" for series in ("cold", "dry", "warm")]


@pytest.mark.parametrize("dated", [False, True])
def test_stored_data_comes_back_exactly(dated):
    rng = np.random.default_rng(4)
    times = pd.date_range("1852-03-01", periods=6, freq="7h") if dated else rng.random(6).cumsum()
    data = Data(
        pd.DataFrame(
            {"time": times, "site": "é", "variable": "co2", "value": [*rng.random(5), None]}
        ),
        drivers=[
            {"time": times, "u": [*rng.random(3), None, 1, 2]},
            {"climatology": {"w": range(12)}},
        ],
        events={"time": times[2], "event": "manure", "amount": 1 / 3},
        sites=pd.DataFrame({"site": ["é", "b"], "region": ["x", None], "clay": [0.1, None]}),
        spinup={"u": 0.1},
        units={"co2": "mg C/g", "u": "°C"},
        streams={"co2": {"errors": {"family": "laplace"}}},
        fill={"u": "linear"},
        start=times[0],
    )

    def forcing(data):
        needs = {"u": Need("K"), "w": Need()}
        (f,) = data.forcings([("é", "")], needs, {"manure": Need()}, data.clock("day"), [0])
        return [f.times, f.end, f.drivers, f.events]

    stored = json.loads(json.dumps(data.to_dict(), allow_nan=False, sort_keys=True))
    for copy in (Data.from_dict(stored), pickle.loads(pickle.dumps(data))):
        pd.testing.assert_frame_equal(copy.observations, data.observations, check_exact=True)
        pd.testing.assert_frame_equal(copy.sites, data.sites, check_exact=True)
        assert (copy.notes, copy.streams, copy.units) == (data.notes, data.streams, data.units)
        assert copy.to_dict() == stored
        np.testing.assert_equal(forcing(copy), forcing(data))


def test_replacing_a_table_keeps_the_units_that_still_apply():
    data = Data(observed(), {"T": 10, "u": 1}, units={"T": "°C", "u": "g/d"}, fill={"u": 0})
    warmer = data.replace(drivers={"T": 13})
    (forcing,) = warmer.forcings([("", "")], {"T": Need("K")}, {}, warmer.clock("day"), [3])
    assert forcing.drivers["T"] == pytest.approx([286.15])
    assert warmer.units == {"T": "°C"}
    with pytest.raises(DataError, match="Did you mean 'drivers'"):
        data.replace(driver={"T": 1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": observed().drop(columns="value")}, "no column 'value'"),
        ({"observations": observed(value=[1, -9999, 2])}, "row 1.*code for no value"),
        ({"observations": observed(value=[1, np.inf, 2])}, "row 1.*not finite"),
        ({"observations": observed(value=np.nan)}, "no observation has a value"),
        ({"observations": observed(sd=[1, -1, 1])}, "row 1, column 'sd'.*negative"),
        ({"observations": observed(end=[2, 2, 4])}, "row 1.*not beyond time"),
        ({"observations": observed(site=["a", None, "a"])}, "row 1, column 'site'"),
        ({"observations": observed(sites="a")}, "'sites' looks like 'site'"),
        ({"observations": observed(Treatment="a")}, "'Treatment' looks like 'series'"),
        ({"observations": observed(series=["warm", "Warm", "warm"])}, "nearly the same"),
        ({"observations": observed(time=[1990, 1995, 1999])}, 'date_format = "%Y"'),
        ({"observations": observed(time=[44259, 44260, 44270])}, '"spreadsheet"'),
        ({"observations": observed(), "start": "2020-01-01"}, "has dates, but"),
        ({"observations": observed(), "units": {"c02": "mg"}}, "units: Unknown name 'c02'"),
        ({"observations": observed(), "streams": {"co2": {"kinds": 1}}}, "Did you mean 'kind'"),
        ({"observations": observed(), "streams": {"co2": {"root": "r"}}}, "needs efflux"),
        ({"drivers": {"u": 1}, "fill": "spline"}, "Unknown fill rule"),
        ({"drivers": {"u": 1}, "time_unit": "fortnight"}, "Unknown time unit"),
        ({"drivers": {"time": [0, 0], "u": [1, 2]}}, "rows 0 and 1: conflicting values of u"),
        ({"drivers": [{"u": 1}, {"time": [0, 1], "u": [1, 2]}]}, "u is given twice"),
        ({"drivers": {"month": [1, 2], "u": [1, 2]}}, "needs all 12 months"),
        ({"drivers": 3}, "must be a DataFrame"),
        ({"sites": pd.DataFrame({"site": "a", "clay": [1, 2]})}, "conflicting values of clay"),
        ({"sites": pd.DataFrame({"site": [*"abc"], "pH": [5.5, 6, "?"]})}, "row 2.*not a number"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(DataError, match=message):
        Data(**arguments)


def test_a_study_reports_the_problems_of_all_its_files_at_once(tmp_path):
    (tmp_path / "o.csv").write_text("time,variable,value\n1,co2,x\n\nsoon,co2,2\n3,co2,3\n")
    (tmp_path / "d.csv").write_text("time,u\n0,1\n0,2\n")
    spec = DataSpec(observations="o.csv", drivers="d.csv", sites="s.csv", fill="cubic")
    assert spec.files(tmp_path) == [tmp_path / name for name in ("o.csv", "d.csv", "s.csv")]
    with pytest.raises(DataError) as error:
        spec.load(tmp_path)
    assert len(error.value.problems) == 5
    for part in ("o.csv: row 2", "o.csv: row 4", "d.csv: rows 2 and 3", "no such file", "'cubic'"):
        assert part in str(error.value)


def test_written_tables_keep_precision_and_run_no_formula(tmp_path):
    index = pd.Index(["=1+1", "b"], name="model")
    write_csv(
        pd.DataFrame({"@x": [-1 / 3, 1e-300], "note": ["-a", None]}, index), tmp_path / "t.csv"
    )
    assert (tmp_path / "t.csv").read_text().splitlines() == [
        "model,'@x,note",
        "'=1+1,-0.3333333333333333,'-a",
        "b,1e-300,",
    ]


def test_tables_in_the_models_units_import_nothing_heavy():
    code = (
        "import sys; from pysbm.tables import Data, Need;"
        "d = Data(drivers={'u': 1}, units={'u': 'mg C g-1 d-1'}, time_unit='hour');"
        "d.forcings(d.keys, {'u': Need('mg C/g/day')}, {}, d.clock('day'), [1]);"
        "print(sorted({'pint', 'sympy', 'pymc', 'scipy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_mapping_with_a_list_of_sites_is_a_table():
    sites = {"site": ["a", "b"], "k": [0.1, 0.2]}
    for data in (Data(sites=sites), DataSpec(sites=sites).load()):
        assert data.sites["k"].to_dict() == {"a": 0.1, "b": 0.2}
