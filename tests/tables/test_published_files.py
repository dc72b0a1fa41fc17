"""Published files, read unedited through the keys of a study file."""

import numpy as np
import pandas as pd
import pytest

from pysbm.errors import DataError
from pysbm.tables import DataSpec, Need, read_fluxnet

CELSIUS = {"temperature": Need("°C")}


def test_haddix_headers_give_soil_and_temperature(shared):
    wide = {"path": "timeSeries.csv", "pattern": r"C_(?P<site>[A-Za-z]+)_(?P<series>\d+)"}
    jars = {"series": "series", "temperature": "series"}
    data = DataSpec(
        observations=wide | {"constants": {"variable": "respiration"}},
        drivers=wide | {"columns": jars, "select": ["site", *jars]},
    ).load(shared / "data/soil-carbon/incubation-sidb/Haddix2011")
    assert (len(data.keys), len(data.observations)) == (36, 36 * 13 - 6)
    assert data.observations.loc["respiration site=SasNG series=25 time=14", "value"] == 24.43
    forcings = data.forcings(data.keys, CELSIUS, {}, data.clock("day"), [588] * 36)
    assert [forcing.drivers["temperature"][0] for forcing in forcings] == [15, 25, 35] * 12


def test_eight_of_craines_soils_respire_more_than_they_hold_as_labelled(shared):
    data = DataSpec(
        observations={
            "path": "timeSeries.csv",
            "pattern": r"Cumresp_(?P<site>\w+)",
            "constants": {"variable": "respiration"},
        },
        sites={
            "path": "initConditions.csv",
            "columns": {"carbon": "carbonMean"},
            "extract": {"site": r"\((\w+)\)"},
        },
        units={"carbon": "mg/gSoil"},
    ).load(shared / "data/soil-carbon/incubation-sidb/Craine2010NatGeo")
    respired = data.observations.groupby("site")["value"].max()
    held = [data.carbon_stock(site, "mgCO2/gSoil") for site in respired.index]
    assert (len(data.sites), (respired > held).sum()) == (28, 8)


def test_howland_winters_need_a_rule(shared):
    path = shared / "data/forest/howland-co2/data_d20190610_SIHI_H1.csv.gz"
    columns = {"time": "CSR_TIMESTAMP_BEGIN", "temperature": "CSR_T10"}
    data = DataSpec(drivers={"path": path, "columns": columns, "daily": "mean"}).load()
    request = (data.keys, CELSIUS, {}, data.clock("day"), [2600])
    with pytest.raises(DataError, match="temperature has a gap"):
        data.forcings(*request)
    (forcing,) = data.replace(fill="linear").forcings(*request)
    raw = pd.read_csv(path)
    expected = raw.groupby(raw["CSR_TIMESTAMP_BEGIN"].str[:10])["CSR_T10"].mean().dropna()
    days = data.clock("day").to_model(expected.index).astype(int)
    np.testing.assert_allclose(forcing.drivers["temperature"][days], expected)


def test_mesocosm_ports_become_treatments_without_the_faulty_readings(shared):
    ambient = (2, 6, 10, 14)
    ports = {p: "ambient" if p in ambient else "warmed" for p in range(2, 15) if p != 8}
    table = {
        "path": "data_d20200229_PHILLIPS.csv.gz",
        "columns": {"time": "CSR_TIMESTAMP_BEGIN", "series": "CSR_PORT", "temperature": "CSR_T5"},
        "recode": {"series": ports},
        "valid": {"temperature": [-5, 45]},
        "daily": "mean",
    }
    data = DataSpec(drivers=table).load(shared / "data/soil-carbon/warming")
    assert "took 381 values" in data.notes[0]
    cool, warm = data.forcings(data.keys, CELSIUS, {}, data.clock("day"), [149, 149])
    assert 1 < np.mean(warm.drivers["temperature"] - cool.drivers["temperature"]) < 3.5


def test_hoosfield_stocks_and_rothamsted_weather(shared):
    data = DataSpec(
        observations={
            "path": "01-HBSOC1852-data.csv",
            "cells": "B5:E13",
            "pattern": "(?P<series>Unfertilized|FYM.*)",
            "columns": {"time": "column B"},
            "constants": {"variable": "soc"},
            "date_format": "%Y",
        },
        drivers={
            "path": "Rothamsted_30-year_mean_weather_data_1961-1990_CSV.csv",
            "encoding": "latin-1",
            "header": 3,
            "cells": "6:17",
            "columns": {"rain": "Total rain"},
        },
        units={"rain": "mm"},
    ).load(shared / "data/soil-carbon/rothamsted")
    assert len(data.observations) == 24
    assert data.observations.loc["soc series=FYM 1852-1871 time=1998-01-01", "value"] == 39.3
    clock = data.clock("month", calendar=True)
    (forcing,) = data.forcings([("", "FYM")], {"rain": Need("mm/month")}, {}, clock, [146 * 12])
    assert forcing.drivers["rain"].sum() == pytest.approx(147 * 691.9)


def test_siikaneva_methane_matches_its_published_totals(shared):
    path = shared / "data/wetland/FLX_FI-Sii_FLUXNET-CH4_DD_2013-2018_1-1.csv"
    table = {"path": path, "format": "fluxnet", "pattern": "(?P<variable>FCH4)"}
    data = DataSpec(observations=table).load()
    assert len(data.observations) == 1413
    scale, _ = data.conversion(data.observations["unit"].iloc[0], "g C m-2 d-1")
    filled = read_fluxnet(path, gap_filled=True)
    yearly = filled.groupby(filled["time"].dt.year)["FCH4"].sum() * scale
    np.testing.assert_allclose(yearly, [14.6, 13.5, 14.6, 17.5, 8.6, 9.5], atol=0.05)
