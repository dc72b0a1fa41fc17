import json
import pickle

import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import xarray as xr

from pysbm import mapping, skill
from pysbm.errors import DataError
from pysbm.mapping.clustering import Design
from pysbm.mapping.validation import deal
from tests.mapping.support import FOREST, TERRAIN, write_raster

TO_DEGREES = pyproj.Transformer.from_crs(32633, 4326, always_xy=True).transform


@pytest.fixture(scope="module")
def model(survey):
    return mapping.fit(survey, {"learner": FOREST})


@pytest.fixture(scope="module")
def maps(model):
    return mapping.predict(model, workers=1)


@pytest.mark.parametrize(
    "method",
    [
        {"workflow": "2.5d", "learner": FOREST},
        {"workflow": "direct", "learner": "svm"},
        {"fit_to": "means", "learner": "Ridge"},
        *({"depth_function": f, "learner": "Ridge"} for f in ("log", "poly2", "poly3", "spline")),
    ],
)
def test_each_workflow_recovers_the_pattern_and_the_total(catchment, survey, method):
    found = mapping.predict(mapping.fit(survey, method), workers=1)
    truth = catchment.totals(survey.depths)
    np.testing.assert_allclose(found.totals["total"], [*truth, truth.sum()], rtol=0.05)
    assert (
        skill.correlation(catchment.topsoil.ravel(), found.dataset["stock"].values[0].ravel()) > 0.6
    )


def test_totals_are_the_sum_of_the_cells_and_layers_do_not_add_their_intervals(maps):
    cells, totals = maps.dataset.astype(float), maps.totals
    np.testing.assert_allclose(cells["stock"].sum(["y", "x"]) * 100 / 1000, totals["total"][:3])
    np.testing.assert_allclose(cells["stock"].sum("depth"), cells["column_stock"], rtol=1e-6)
    assert totals["area_ha"][0] == 36
    assert totals["total_upper"][3] < totals["total_upper"][:3].sum()


def test_known_totals_lie_in_their_intervals_at_the_stated_rate(catchment, covariates):
    truth, inside = catchment.totals([0, 30])[0], []
    for seed in range(40):
        survey = mapping.Survey(catchment.cores(40, seed), covariates)
        found = mapping.predict(
            mapping.fit(survey, {"learner": "Ridge"}), probability=0.7, workers=1
        )
        inside.append(found.totals["total_lower"][0] < truth < found.totals["total_upper"][0])
    assert 0.55 <= np.mean(inside) <= 0.875


def test_clustered_cores_widen_the_interval_of_a_total():
    rng = np.random.default_rng(0)
    area, cluster = rng.uniform(0, 1000, (300, 2)), np.arange(120) % 12
    errors = rng.normal(size=12)[cluster] + rng.normal(size=120)
    by_clusters = 10 * errors.reshape(10, 12).mean(axis=0).var(ddof=1) / errors.var(ddof=1)
    clustered = Design(area[cluster] + rng.normal(size=(120, 2)), np.arange(120), area)
    assert by_clusters > 3 and clustered.effect(errors) == pytest.approx(by_clusters, rel=0.25)
    assert np.mean(clustered.groups == clustered.groups[cluster]) > 0.9 and 9 < clustered.worth < 14
    spread = Design(rng.uniform(0, 1000, (120, 2)), np.arange(120), area)
    assert spread.effect(errors) < 1.1 and spread.worth > 90


def test_clustered_cores_do_not_vouch_for_their_neighbours(catchment, covariates):
    truth, new = catchment.totals([0, 30])[0], mapping.Survey(catchment.cores(300, 99), covariates)
    measured, totals, cells = new.measured(new.depths)["column_stock"], [], []
    for seed in range(20):
        survey = mapping.Survey(catchment.cores(80, seed, clusters=8), covariates)
        found = mapping.predict(mapping.fit(survey, {"learner": FOREST}), workers=1)
        totals.append(found.totals["total_lower"][0] < truth < found.totals["total_upper"][0])
        there = found.dataset.sel(x=xr.DataArray(new.x), y=xr.DataArray(new.y))
        ends = there["column_stock_lower"], there["column_stock_upper"]
        cells.append(skill.coverage(measured, *ends))
    assert np.mean(totals) >= 0.8 and 0.85 < np.mean(cells) < 0.95


def test_tiles_workers_and_files_do_not_change_the_values(tmp_path, model, maps):
    copy = pickle.loads(pickle.dumps(model))  # As a spawned worker gets it.
    written = mapping.predict(copy, out=tmp_path, tile=23, workers=2)
    pd.testing.assert_frame_equal(written.totals, maps.totals, rtol=1e-12)
    xr.testing.assert_identical(written.preview, maps.dataset)
    stored = xr.load_dataset(tmp_path / "maps.nc", decode_coords="all")
    for name in maps.dataset:
        np.testing.assert_array_equal(stored[name], maps.dataset[name])
    assert stored.rio.crs.to_epsg() == 32633 and stored["stock"].attrs["units"] == "kg m-2"
    assert stored["depth_bounds"].values.tolist() == [[0, 10], [10, 30], [30, 60]]
    with rasterio.open(tmp_path / "stock.tif") as file:
        np.testing.assert_array_equal(file.read(), maps.dataset["stock"])
        assert (file.crs.to_epsg(), file.units[1]) == (32633, "kg m-2")
        assert file.tags(2) == {"top_cm": "10", "bottom_cm": "30"}
        assert file.xy(2, 5) == (stored["x"][5], stored["y"][2])


def test_flow_and_warped_rasters_are_the_same_in_any_tile(tmp_path, catchment):
    noise = np.random.default_rng(0).normal(size=(30, 30))
    other = write_raster(tmp_path / "other.tif", noise, (499_987, 5_500_011), (23, 23))
    covariates = mapping.Covariates(catchment.dem, {"other": other})
    whole = covariates.at(covariates.grid.whole)
    for window in covariates.grid.windows(25):
        np.testing.assert_array_equal(covariates.at(window), whole[:, *window.toslices()])


def test_a_3d_map_gives_any_depth_but_no_unsampled_one_unless_asked(survey, model, maps):
    finer = mapping.predict(model, [0, 4, 10], workers=1)
    assert finer.totals["total"][2] == pytest.approx(maps.totals["total"][0], rel=1e-3)
    assert (finer.dataset["soc"][0] > finer.dataset["soc"][1]).all()
    with pytest.raises(DataError, match="deepest sample ends at 100 cm"):
        mapping.predict(model, [0, 100, 150])
    deep = mapping.predict(model, [0, 100, 150], extrapolate=True, workers=1).totals
    assert deep["total"][1] > 0 and deep["total_upper"].isna().tolist() == [False, True, True]
    with pytest.raises(DataError, match="only the layers that it learned"):
        mapping.predict(mapping.fit(survey, {"workflow": "2.5d", "learner": "Ridge"}), [0, 5])


def test_cells_beyond_the_cores_covariates_are_masked(survey, covariates, maps):
    values = covariates.at(covariates.grid.whole)
    low, high = (f(survey.features, axis=1)[:, None, None] for f in (np.min, np.max))
    outside = ((values < low) | (values > high)).any(axis=0)
    np.testing.assert_array_equal(maps.dataset["outside_range"] > 0, outside)
    assert 0 < maps.totals["outside_range"][0] == outside.mean()


def test_cores_in_degrees_are_projected_and_strays_are_reported(catchment, covariates, survey):
    table = catchment.cores(120)
    table.loc[table["profile"] == 3, "x"] += 5000
    table.loc[table["profile"] == 4, "x"] = np.nan
    table["longitude"], table["latitude"] = TO_DEGREES(table.pop("x"), table.pop("y"))
    placed = mapping.Survey(table.replace(np.inf, np.nan), covariates)
    np.testing.assert_array_equal(placed.features, np.delete(survey.features, [3, 4], axis=1))
    assert placed.sites["problem"][3:5].tolist() == ["off the grid", "no coordinates"]
    assert "Left out 1 profile ('3'): off the grid." in placed.notes
    swapped = table.dropna().rename(columns={"longitude": "latitude", "latitude": "longitude"})
    with pytest.raises(DataError, match="not swapped"):
        mapping.Survey(swapped, covariates)


def test_stones_lower_the_stock_and_density_may_be_missing(catchment, covariates, maps):
    table = catchment.cores(120).assign(stones=0.25)
    table.loc[table["profile"] % 4 == 0, "bulk_density"] = np.nan
    model = mapping.fit(mapping.Survey(table, covariates, [0, 10, 30, 60]), {"learner": FOREST})
    found = mapping.predict(model, workers=1).totals
    np.testing.assert_allclose(found["total"], 0.75 * maps.totals["total"], rtol=0.03)


def test_a_boundary_limits_the_area_and_holes_in_a_raster_are_counted(tmp_path, catchment):
    x, y = 5e5 + np.array([0, 300, 300, 0, 0]), 5.5e6 - np.array([0, 0, 200, 200, 0])
    ring = np.column_stack(TO_DEGREES(x, y)).tolist()
    (tmp_path / "field.json").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    holed = np.random.default_rng(0).normal(size=(60, 60))
    holed[:, :2] = np.nan
    rasters = {"holed": write_raster(tmp_path / "holed.tif", holed)}
    covariates = mapping.Covariates(
        catchment.dem, rasters, boundary=tmp_path / "field.json", **TERRAIN
    )
    survey = mapping.Survey(catchment.cores(120), covariates)
    assert set(survey.sites["problem"]) == {"", "no holed in the cell"}
    found = mapping.predict(mapping.fit(survey, {"learner": "Ridge"}), tile=32, workers=1)
    assert found.totals["area_ha"].tolist() == [5.6] and "40 cells" in found.notes[0]


def test_locations_and_blocks_stay_whole_and_a_buffer_keeps_its_distance(catchment, covariates):
    first = catchment.cores(60).assign(location=lambda table: table["profile"])
    again = first.assign(profile=first["profile"] + 100, x=np.maximum(first["x"] - 10, 500_001))
    survey = mapping.Survey(pd.concat([first, again]), covariates)
    folds, side = deal(survey, ["random", "blocks"], 5, None, 40.0, 0)
    assert (np.sum([fold.test for fold in folds], axis=0) == 2).all() and 100 < side <= 120
    for fold in folds:
        assert (fold.test[:60] == fold.test[60:]).all()
        gaps = np.hypot(*(z[fold.train][:, None] - z[fold.test] for z in (survey.x, survey.y)))
        assert gaps.min() >= 40 or fold.scheme == "random"
    with pytest.raises(DataError, match="fewer than the 10 folds"):
        deal(survey, "blocks", 10, 400.0, 0.0, 0)


def test_held_out_scores_show_real_skill_with_honest_intervals(survey):
    methods = [{"learner": FOREST}, {"workflow": "2.5d", "learner": FOREST}]
    found = mapping.cross_validate(survey, methods, folds=4, workers=1)
    column = found.scores[found.scores["variable"] == "column_stock"]
    assert len(column) == 4 and (column["n"] == 120).all() and (column["r2"] > 0.25).all()
    assert 0.85 < found.scores["coverage"].mean() < 0.95 and column["agreement"].min() > 0.8


def test_nothing_of_a_held_out_core_reaches_its_prediction(catchment, covariates):
    table, found = catchment.cores(40), []
    for factor in (1, 5):
        changed = table.assign(soc=table["soc"] * np.where(table["profile"] == 7, factor, 1))
        survey = mapping.Survey(changed, covariates)
        rows = mapping.cross_validate(
            survey, {"learner": "svm"}, folds=2, workers=factor
        ).predictions
        found.append(rows.loc[rows["profile"] == 7, ["predicted", "lower", "upper"]])
    pd.testing.assert_frame_equal(*found)
