import bz2
import gzip
import lzma
import unicodedata
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pysbm.errors import DataError
from pysbm.tables import Data, DataSpec, Need, Table, files

CLEAN = (
    "site,time,variable,value\n"
    "Höglwald,2021-03-04,co2,0.1234567890123457\n"
    "Höglwald,2021-03-18,co2,-1250.5\n"
)
SEMICOLONS = CLEAN.replace(",", ";")


def dated(first, second):
    return CLEAN.replace("2021-03-04", first).replace("2021-03-18", second)


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", role="observations", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Data(**{role: Table(path=tmp_path / name, **options)})

    return read


def assert_clean(data):
    rows = data.observations
    assert rows.index.tolist() == [f"co2 site=Höglwald time=2021-03-{day}" for day in ("04", "18")]
    assert rows["value"].tolist() == [0.1234567890123457, -1250.5]


def driver(data, name="u", key=("", "")):
    (forcing,) = data.forcings([key], {name: Need()}, {}, data.clock("day"), [0])
    return forcing.drivers[name]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "  "),
        CLEAN.replace(",", " , ").replace("\n", "\n\n,,,\n"),
        CLEAN.replace("site,time,variable,value", "Site,DATE,Variable,VALUE"),
        CLEAN.replace("-1250.5", '"−1,250.5"'),
        SEMICOLONS.replace(".", ","),
        SEMICOLONS.replace(".", ",").replace("1250", "1.250"),
        "sep=;\n" + SEMICOLONS,
        'Fluxes, "as measured"\nsite,Höglwald\n\n' + CLEAN + "# checked\n",
        CLEAN.replace("\nHöglwald,2021-03-18", "\nsite,time,variable,value\nHöglwald,2021-03-18"),
        unicodedata.normalize("NFD", CLEAN),
        dated("04.03.2021", "18.03.2021"),
        dated("3/4/2021", "3/18/2021"),
        dated("4 Mar 2021", "2021/03/18"),
        dated("2021-03-04T01:00+01:00", "2021-03-18T02:00+02:00"),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(read, text):
    assert_clean(read(text))


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "not UTF-8", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "not UTF-8", {"encoding": "utf-16"}),
        (dated("04/03/21", "18/03/21"), "row 2.*could be", {"date_format": "%d/%m/%y"}),
        (dated("20210304", "20210318"), "looks like a date", {"date_format": "%Y%m%d"}),
        (dated("44259", "44273"), "looks like a date", {"date_format": "spreadsheet"}),
        (CLEAN + "Höglwald,2021-04-01,co2,*\n", "row 4.*not a number", {"missing": "*"}),
        (CLEAN + "Total,,,3\n", "row 4", {"cells": "A1:D3"}),
        (CLEAN.replace("\n", "\n,d,,mg\n", 1), "row 2", {"header": 1, "cells": "3:"}),
        (CLEAN.split("\n", 1)[1], "no column", {"header": ["site", "time", "variable", "value"]}),
    ],
)
def test_an_unclear_file_names_the_cause_and_an_option_settles_it(read, text, message, options):
    with pytest.raises(DataError, match=f"t.csv.*{message}|{message}"):
        read(text)
    assert_clean(read(text, **options))


def test_a_number_or_date_with_two_readings_is_not_guessed(read):
    text = "time;variable;value\n1;co2;1,234\n"
    with pytest.raises(DataError, match="row 2, column 'value': '1,234' could have"):
        read(text)
    assert read(text, decimal=",").observations["value"].item() == 1.234
    assert read(text, decimal=".").observations["value"].item() == 1234
    with pytest.raises(DataError, match="01 February 2021 or 02 January 2021"):
        read(dated("01/02/2021", "01/03/2021"))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("time,variable,value\n", {}, "no rows under the header"),
        ("time,variable,value\n1,co2,4\n2,co2,4,5\n", {}, "row 3 has a cell beyond the header"),
        ("time,variable,value\n" + "1,co2,4\n" * 300 + "2,co2,4,5\n", {}, "row 302 has more cells"),
        ('time,variable,value\n1,co2,4\n2,"co2,4\n', {}, "row 3 opens a quotation"),
        ("time,variable,value,value\n1,co2,4,5\n", {}, "two columns are named 'value'"),
        ("," * 30_000, {}, "over 20,000 columns"),
        (CLEAN, {"name": "t.csv.gz"}, "cannot be opened"),
        (CLEAN, {"name": "t.xlsx"}, "cannot be read as a workbook"),
        (CLEAN, {"sheet": 2}, "sheet does not apply"),
        (CLEAN, {"columns": {"sd": "valu"}}, "Did you mean 'value'"),
        (CLEAN, {"drop": {"site": "Hoglwald"}}, "Did you mean 'Höglwald'"),
        (CLEAN, {"keep": {"value": {"min": 5}}}, "leave no rows"),
        (CLEAN, {"pattern": "C_.*"}, "matches none"),
        (CLEAN, {"constants": {"site": "a"}}, "has 'site' already"),
    ],
    ids=range(15),
)
def test_broken_files_are_refused(read, text, options, message):
    with pytest.raises(DataError, match=f"^t\\..*{message}"):
        read(text, **options)


def test_options_that_would_do_nothing_are_refused():
    for table, message in [
        ({"path": "t.csv", "colums": {}}, "Did you mean 'columns'"),
        ({"path": "t.csv", "min_per_day": 3}, "no effect without daily"),
        ({"path": "t.csv", "pattern": "("}, "not a regular expression"),
    ]:
        with pytest.raises(DataError, match=message):
            DataSpec.parse({"observations": table}, "study.toml")
        with pytest.raises(DataError, match=message):
            Table(**table)


def test_compressed_files_are_read_up_to_the_limit(read, tmp_path, monkeypatch):
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        assert_clean(read(module.compress(CLEAN.encode()), f"t.csv.{suffix}"))
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    assert_clean(Data(tmp_path / "t.zip"))
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(DataError, match="over 1,000 bytes"):
        read(gzip.compress(b"0" * 2000), "t.csv.gz")


def test_a_workbook_gives_its_one_table_or_asks_which(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["Notes on the fluxes"])
    sheet = book.create_sheet("2021")
    sheet.append(["Fluxes"])
    sheet.append([None, "site", "time", "variable", "value"])
    sheet.append([None, "Höglwald", datetime(2021, 3, 4), "co2", 0.1234567890123457])
    sheet.append([None, "Höglwald", datetime(2021, 3, 18), "co2", "-1250.5"])
    book.save(path)
    assert_clean(Data(path))
    book.copy_worksheet(sheet)["G3"] = "a remark"
    book.save(path)
    with pytest.raises(DataError, match="Give sheet"):
        Data(path)
    assert_clean(Data(Table(path=path, sheet="2021")))
    assert_clean(Data(Table(path=path, sheet=3, cells="B2:E4")))
    sheet["XFD1000000"] = 1
    book.save(path)
    with pytest.raises(DataError, match="reaches cell XFD1000000"):
        Data(path)


def test_wide_headers_give_site_series_and_statistic(read):
    text = "day,a_15_mean,a_15_SD,b_25_mean,b_25_SD\n7,1,0.1,2,0.2\n14,3,0.3,,\n"
    options = {
        "pattern": r"(?P<site>\w)_(?P<series>\d+)_(?P<column>\w+)",
        "columns": {"time": "day"},
        "recode": {"column": {"mean": "value"}, "site": {"b": "beech"}},
        "constants": {"variable": "co2"},
    }
    rows = read(text, **options).observations[["site", "series", "time", "value", "sd"]]
    assert rows.to_numpy().tolist() == [
        ["a", "15", 7, 1, 0.1],
        ["a", "15", 14, 3, 0.3],
        ["beech", "25", 7, 2, 0.2],
    ]
    with pytest.raises(DataError, match="row 3 under 'a_15_mean'"):
        read(text.replace("14,3", "14,x"), **options)
    jars = {"columns": {"series": "series", "u": "series"}, "select": ["site", "series", "u"]}
    data = read(text, role="drivers", pattern=options["pattern"], **jars)
    assert driver(data, key=("b", "25")) == [25]


def test_rows_are_filtered_and_values_checked_with_counts(read):
    text = "year,doy,plot,u\n2020,60,P (a),1\n2020,61,P (a),99\n2020,62,P (a),-99.0\n"
    text += "2020,63,P (a),4\n2020,64,P (a),5\n2020,60,P (b),7\n"
    options = {
        "missing": -99,
        "extract": {"plot": r"\((.)\)"},
        "keep": {"plot": "a", "time": {"max": "2020-03-03"}},
        "valid": {"u": [0, 45]},
        "scale": {"u": -1},
    }
    data = read(text, role="drivers", **options).replace(fill="linear")
    assert_allclose(driver(data), [-1, -2, -3, -4])
    assert data.clock("day").from_model(0) == pd.Timestamp("2020-02-29")
    assert data.notes[:3] == [
        "t.csv: left out 1 row by keep.plot.",
        "t.csv: left out 1 row by keep.time.",
        "t.csv: took 1 value of u outside 0 to 45 as missing.",
    ]


def test_several_files_make_one_table(tmp_path):
    (tmp_path / "met_a.csv").write_text("time,rain\n0,1\n1,2\n")
    (tmp_path / "met_b.csv").write_text("Rain;Time\n3,5;0\n4;1\n")
    table = {"path": "met_*.csv", "columns": {"site": "file"}, "extract": {"site": "_(.)"}}
    spec = DataSpec(drivers=table)
    assert [path.name for path in spec.files(tmp_path)] == ["met_a.csv", "met_b.csv"]
    assert_array_equal(driver(spec.load(tmp_path), "rain", ("b", "")), [3.5, 4])
    (tmp_path / "met_c.csv").write_text("time,rain\n0,wet\n")
    with pytest.raises(DataError, match="row 2 of met_c.csv"):
        spec.load(tmp_path)


def test_daily_observations_are_means_over_each_replicates_day(read):
    text = "date,time,replicate,variable,value,sd\n"
    text += "2021-03-04,01:00,a,co2,1,3\n2021-03-04,23:30,a,co2,2,4\n2021-03-04,12:00,b,co2,7,\n"
    rows = read(text, daily="mean").observations
    assert_array_equal(rows[["value", "sd"]], [[1.5, 2.5], [7, float("nan")]])
    assert set(rows["end"] - rows["time"]) == {pd.Timedelta(days=1)}
    assert read(text, daily="mean", min_per_day=2).observations["value"].tolist() == [1.5]


def test_part_of_a_day_does_not_pass_as_its_total(read):
    times = pd.date_range("2021-03-04", periods=12, freq="6h").delete(5)
    text = pd.DataFrame({"time": times, "u": 1, "w": times.hour}).to_csv(index=False)
    data = read(text, role="drivers", daily={"u": "sum", "w": "max"}).replace(fill={"u": -1})
    assert_array_equal([driver(data), driver(data, "w")], [[4, -1, 4], [18, 18, 18]])


def test_notes_say_which_table_they_concern_when_one_file_serves_two(tmp_path):
    path = tmp_path / "plot.csv"
    path.write_text("time,value,u\n0,1,5\n1,2,6\n2,3,7\n")
    table = {"path": path, "keep": {"time": {"max": 1}}}
    data = Data(
        table | {"constants": {"variable": "C"}, "select": ["time", "variable", "value"]},
        table | {"select": ["time", "u"]},
    )
    assert data.notes == [
        "plot.csv, as observations: left out 1 row by keep.time.",
        "plot.csv, as drivers: left out 1 row by keep.time.",
    ]


def test_a_path_needs_no_keyword(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN)
    assert_clean(Data(Table(tmp_path / "t.csv", separator=",")))


def test_an_offset_is_added_after_the_scale(read):
    data = read("time;u\n0;1,5\n1;2\n", role="drivers", scale={"u": 10}, offset={"u": 2})
    assert driver(data)[0] == 17


def test_rows_of_units_are_named_once_with_the_options_that_skip_them(read):
    text = "Weather\n\ntime,u,v\n,mm,°C\n,5 inch,\n0,1,2\n1,3,4\n"
    with pytest.raises(DataError, match=r'row 4.*header = 3 and cells = "6:"') as refused:
        read(text, role="drivers")
    assert len(refused.value.problems) == 1
    assert driver(read(text, role="drivers", header=3, cells="6:"))[0] == 1


def test_daily_means_keep_layers_apart(read):
    rows = [f"2021-03-04 {h}:00,{n},{10 * n + h}" for h in (10, 12) for n in (1, 2, 3)]
    data = read("\n".join(["time,layer,u", *rows]), role="drivers", daily="mean")
    (forcing,) = data.forcings([("", "")], {"u": Need(layers=3)}, {}, data.clock("day"), [0])
    assert forcing.drivers["u"].tolist() == [[21, 31, 41]]


@pytest.mark.parametrize(("scale", "sd"), [({"value": -10}, 5), ({"value": -10, "sd": 2}, 1)])
def test_an_sd_is_scaled_with_its_value(read, scale, sd):
    rows = read("time,variable,value,sd\n1,co2,3,0.5\n", scale=scale).observations
    assert rows[["value", "sd"]].to_numpy().tolist() == [[-30, sd]]


def test_a_daily_mean_of_totals_does_not_pass_as_the_days_total():
    hours = Table(rows=[{"time": f"2021-03-04 {h}:00", "rain": 2} for h in (0, 12)], daily="mean")
    assert driver(Data(drivers=hours, units={"rain": "mm/day"}), "rain")[0] == 2
    with pytest.raises(DataError, match='rain = "sum"'):
        Data(drivers=hours, units={"rain": "mm"})
