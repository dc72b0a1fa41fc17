import numpy as np
import pandas as pd
import pytest

from pysbm import profiles
from pysbm.errors import DataError


def core(name, soc=(20, 10), **changes):
    columns = {"top_cm": [0, 30], "bottom_cm": [30, 60], "soc": soc, "bulk_density": 1.3}
    columns |= {"longitude": sum(map(ord, name)) / 10, "latitude": 1.001, "cover": "grass"}
    return pd.DataFrame({"profile": name, "mat": 8.0, "clay": [10, 30]} | columns | changes)


def test_each_step_reports_the_profiles_that_it_removed():
    table = pd.concat(
        [
            core("kept", longitude=5.001),
            core("bare", cover="barren"),
            core("peat", (300, 10)),
            core("thin", (20, np.nan)),
            core("deep", top_cm=[200, 230], bottom_cm=[230, 260]),
            core("neighbour", (40, 20), longitude=5.002),
            core("rising", (5, 20)),
            core("frozen", mat=-2.0),
            core("unknown", clay=[10, np.nan]),
            core("uniform", (7, 7), bulk_density=np.nan),
        ]
    )
    steps = {"exclude": {"cover": "barren"}, "temperature": "mat", "predictors": ["clay"]}
    found = profiles.prepare(table, steps | {"lam": 0, "fill_bulk_density": 1.1})
    assert dict(found.removed.to_numpy()) == {
        "bare": "cover is barren",
        "peat": "soc of 120 g/kg or more",
        "thin": "fewer than 2 layers with soc",
        "deep": "no soc at the common depths",
        "neighbour": "averaged within 1 km",
        "rising": "carbon rises with depth",
        "frozen": "mat below 0",
        "unknown": "a predictor is missing",
    }
    assert found.steps["left"].tolist() == [10, 9, 8, 7, 6, 5, 5, 4, 3, 2]
    assert found.table["profile"].tolist() == ["kept", "kept", "uniform", "uniform"]
    np.testing.assert_allclose(found.table["soc"], [30, 15, 7, 7])
    np.testing.assert_allclose(found.table["bulk_density"], [1.3, 1.3, 1.1, 1.1])
    assert found.table["bulk_density_filled"].tolist() == [False, False, True, True]
    assert found.table["averaged"].tolist() == [2, 2, 1, 1]


def test_steps_can_be_turned_off():
    off = dict.fromkeys(["max_soc", "min_layers", "lam", "cell_km", "max_slope"], False)
    table = core("peat", (100, 400)).drop(columns="longitude")
    found = profiles.prepare(table, off | {"depths": [0, 40, 100], "min_covered": 0.5})
    assert found.removed.empty
    np.testing.assert_allclose(found.table[["soc", "clay"]], [[175, 15]])
    with pytest.raises(DataError, match="No profile is left after .*120 g/kg"):
        profiles.prepare(table)


def test_a_study_joins_sites_and_may_drop_invalid_profiles(tmp_path):
    layers = pd.concat([core("1"), core("2", top_cm=[0, 20]), core("3")])
    layers.to_csv(tmp_path / "layers.csv", index=False)
    (tmp_path / "sites.csv").write_text("Profile,rain\n1,600\n2,700\n")
    keys = {"profiles": "layers.csv", "sites": "sites.csv", "units": {"soc": "g/kg", "rain": "mm"}}
    with pytest.raises(DataError, match="Profile '2'.*overlap"):
        profiles.ProfileSpec(**keys).load(tmp_path)
    table = profiles.ProfileSpec(**keys, invalid="drop").load(tmp_path)
    np.testing.assert_allclose(table["rain"], [600, 600, np.nan, np.nan])
    assert table.attrs == {
        "notes": [
            "sites.csv: no row for 1 profile ('3').",
            "Left out 1 profile ('2') for overlapping layers.",
        ],
        "units": {"rain": "mm"},
    }


def test_properties_of_the_site_may_be_on_layers_that_overlap():
    density = core("a")[:1].assign(bottom_cm=60, bulk_density=1.5).drop(columns=["soc", "clay"])
    table = pd.concat([core("a").drop(columns="bulk_density"), density])
    found = profiles.prepare(table, {"lam": 0}).table[["soc", "bulk_density", "mat", "clay"]]
    np.testing.assert_allclose(found, [[20, 1.5, 8, 10], [10, 1.5, 8, 30]])
    with pytest.raises(DataError, match="overlap"):
        profiles.prepare(table.fillna({"clay": 20}))


def test_steps_read_their_columns_in_the_declared_units():
    table = pd.concat([core("mild", mat=280), core("frozen", mat=270)])
    table = table.assign(bulk_density=np.nan, mapped=1250)
    table = profiles.read(table, units={"mat": "K", "mapped": "kg/m3"})
    found = profiles.prepare(table, {"temperature": "mat", "fill_bulk_density": "mapped"})
    assert found.removed["profile"].tolist() == ["frozen"]
    np.testing.assert_allclose(found.table["bulk_density"], 1.25)


def test_the_spline_invents_no_carbon_below_a_rich_topsoil():
    layers = {"top_cm": [0, 10, 30], "bottom_cm": [10, 30, 60], "soc": [80, 3, 2]}
    table, steps = pd.DataFrame({"profile": "a"} | layers), {"depths": [0, 60], "cell_km": False}
    smooth = profiles.spline(table, [0, 60], column="soc", negative="keep")["soc"][0]
    assert profiles.prepare(table, steps).table["soc"][0] == pytest.approx(smooth)
    assert profiles.prepare(table, steps | {"negative": "clip"}).table["soc"][0] > 1.1 * smooth
