import numpy as np
import pandas as pd
import pytest

from pysbm import profiles
from pysbm.errors import DataError


def core(name="pit 7", **changes):
    columns = {"top_cm": [0, 10], "bottom_cm": [10, 30], "soc": [20, 10]}
    columns |= {"bulk_density": [1.2, 1.4], "stones": [0, 0.25]}
    return pd.DataFrame({"profile": name} | columns | changes)


def test_stones_hold_no_carbon():
    found = profiles.stocks(core(), [0, 30])
    assert found["stock"][0] == pytest.approx(4.5)
    assert found["soil_mass"][0] == pytest.approx(120 + 210)
    np.testing.assert_allclose(profiles.stocks(core(), [0, 5, 20])["stock"], [1.2, 1.2 + 1.05])


def test_a_file_in_other_units_gives_the_same_stock(tmp_path):
    path = tmp_path / "cores.csv"
    path.write_text("Cores\n\nID;From;To;C;BD;Rocks\n007;0;0,1;2;1200;0\n007;0,1;0,3;1;1400;25\n")
    names = ["profile", "top_cm", "bottom_cm", "soc", "bulk_density", "stones"]
    columns = dict(zip(names, ["ID", "From", "To", "C", "BD", "Rocks"], strict=True))
    units = dict(zip(names[1:], ["m", "m", "%", "kg/m3", "%"], strict=True))
    found = profiles.stocks({"path": path, "columns": columns, "units": units})
    assert found["profile"][0] == "007" and found["stock"][0] == pytest.approx(4.5)
    with pytest.raises(DataError, match="give the unit of soc"):
        profiles.read({"path": path, "columns": columns})


@pytest.mark.parametrize(
    ("changes", "units", "message"),
    [
        ({"stones": [0, 25]}, {}, "stones at 10-30 cm is 25.*percentage"),
        ({}, {"stones": "%"}, "stones are 0.25%.*fractions given as percent"),
        ({"soc": [0.02, 0.01]}, {"soc": "%"}, "soc is 0.2 g/kg.*mass fraction"),
        ({"soc": [200, 10]}, {"soc": "%"}, "soc at 0-10 cm is 2000"),
        ({"bulk_density": [1200, 1400]}, {}, "bulk_density at 0-10 cm is 1200.*kg/m3"),
        ({"top_cm": [0, 8]}, {}, "the layers 0-10 and 8-30 cm overlap"),
        ({"top_cm": [0, 15]}, {}, "there is a gap at 10-15 cm"),
        ({"top_cm": [2, 10]}, {}, "there is a gap at 0-2 cm"),
        ({"bottom_cm": [10, 25]}, {}, "there is a gap at 25-30 cm"),
        ({"bulk_density": [np.nan, 1.4]}, {}, "there is a gap at 0-10 cm"),
        ({"top_cm": [0, -10], "bottom_cm": [-10, -30]}, {}, "a layer runs from 0 to -10"),
    ],
)
def test_faults_are_caught_by_profile_name(changes, units, message):
    with pytest.raises(DataError, match=f"Profile 'pit 7': {message}"):
        profiles.stocks(profiles.read(core(**changes), units=units), [0, 30])


def test_stones_under_another_name_are_not_ignored():
    with pytest.raises(DataError, match="'Coarse fragments' looks like 'stones'"):
        profiles.stocks(core().rename(columns={"stones": "Coarse fragments"}))


def test_gaps_are_skipped_or_bridged_on_request_and_never_extended():
    table = core(top_cm=[0, 20], bulk_density=1.0, stones=0)
    skipped = profiles.stocks(table, [0, 10, 30, 40], gaps="skip")
    np.testing.assert_allclose(skipped["stock"], [2, np.nan, np.nan])
    bridged = profiles.stocks(table, [0, 10, 30, 40], gaps="interpolate")
    np.testing.assert_allclose(bridged["stock"], [2, 1.5 + 1, np.nan])
    assert "Interpolated soc across gaps in 1 profile ('pit 7')." in bridged.attrs["notes"]


def test_density_may_be_sampled_on_other_layers():
    density = core(top_cm=[0, 15], bottom_cm=[15, 30], bulk_density=[1, 2]).drop(columns="soc")
    table = pd.concat([core().drop(columns="bulk_density"), density]).drop(columns="stones")
    assert profiles.stocks(table)["stock"][0] == pytest.approx(2 + 0.5 + 3)


def test_compaction_changes_the_fixed_depth_stock_but_not_the_equivalent_one():
    loose = core("loose", bottom_cm=[10, 50], bulk_density=1.0, stones=0)
    packed = core("packed", top_cm=[0, 8], bottom_cm=[8, 40], bulk_density=1.25, stones=0)
    table = pd.concat([loose, packed])
    np.testing.assert_allclose(profiles.stocks(table)["stock"], [4, 4.75])
    for found in (
        profiles.equivalent_stocks(table, [0, 300]),
        profiles.equivalent_stocks(table, depths=[0, 30]),
    ):
        np.testing.assert_allclose(found["stock"], [4, 4])
        np.testing.assert_allclose(found["bottom_cm"], [30, 24])
    found = profiles.equivalent_stocks(table, depths=[8, 30], reference="packed")
    np.testing.assert_allclose(found[["stock", "soil_mass"]], [[2.75, 275]] * 2)
    with pytest.raises(DataError, match="Profile 'loose'.* 500 kg/m² .* short of 600"):
        profiles.equivalent_stocks(table, [0, 600])


def test_soil_below_a_gap_has_no_equivalent_mass():
    found = profiles.equivalent_stocks(core(top_cm=[0, 15]), [0, 100, 200], gaps="skip")
    np.testing.assert_allclose(found["stock"], [2, np.nan])


def test_cook_farm_stocks_equal_the_published_ones(shared):
    (path,) = (shared / "data/catchment").glob("soilCore*Horizon_2*.csv")
    columns = {"profile": "ID2", "top_cm": "TopDepth", "bottom_cm": "BottomDepth"}
    columns |= {"soc": "TocConc", "bulk_density": "BulkDensity"}
    table = {"path": path, "columns": columns, "keep": {"Year": 2015}, "units": {"soc": "%"}}
    assert profiles.stocks(table)["stock"].mean() == pytest.approx(6.29626, abs=1e-5)


@pytest.mark.parametrize("surface", [0, 4])
def test_litter_above_the_surface_changes_neither_equivalent_stocks_nor_their_depths(surface):
    layers = {"top_cm": [-5, surface, 10], "bottom_cm": [surface, 10, 30], "soc": [20, 20, 10]}
    table = core(**layers, bulk_density=1.0, stones=0)
    found = profiles.equivalent_stocks(table, masses=[0, 200])
    np.testing.assert_allclose(found[["top_cm", "bottom_cm", "stock"]], [[0, 20, 3]])
    with pytest.raises(DataError, match="from the surface"):
        profiles.equivalent_stocks(table, depths=[-5, 20])
