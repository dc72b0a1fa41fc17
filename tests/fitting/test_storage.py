import json
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from pysbm.atomic import atomic_write
from pysbm.calibration.storage import load, save, write_tree
from pysbm.errors import FitError


@pytest.fixture
def fit():
    rng = np.random.default_rng(0)
    groups = {
        "posterior": {"k": rng.normal(size=(2, 50, 2))},
        "sample_stats": {"diverging": rng.random((2, 50)) < 0.1},
        "observed_data": {"y": rng.normal(size=3)},
    }
    coords = {"site": ["Åre", "a/b, 1"], "time": pd.date_range("2020-01-01", periods=3)}
    tree = az.from_dict(groups, coords=coords, dims={"k": ["site"], "y": ["time"]})
    tree.attrs = {"random_seed": 2**62 + 1, "notes": "é" * 200_000}
    return tree


def test_a_fit_comes_back_exactly_with_its_format_and_versions(fit, tmp_path):
    before = fit.copy(deep=True)
    save(fit, tmp_path / "new folder" / "fit.nc")
    loaded = load(tmp_path / "new folder" / "fit.nc")
    xr.testing.assert_equal(loaded, fit)
    xr.testing.assert_identical(fit, before)
    assert loaded["sample_stats"]["diverging"].dtype == bool
    assert fit.attrs.items() <= loaded.attrs.items()
    assert loaded.attrs["pysbm_format"] == 1
    assert json.loads(loaded.attrs["versions"])["numpy"] == np.__version__


def test_a_loaded_fit_can_be_saved_over_its_own_file(fit, tmp_path):
    save(fit, tmp_path / "fit.nc")
    save(load(tmp_path / "fit.nc").isel(draw=slice(10)), tmp_path / "fit.nc")
    assert load(tmp_path / "fit.nc")["posterior"].sizes["draw"] == 10


def test_objects_that_netcdf_lacks_are_stored_as_numbers_or_text(fit, tmp_path):
    stats = fit["sample_stats"]
    stats["beta"] = xr.Variable(("chain", "stage"), np.array([[0.5, 1], [1, np.nan]], object))
    stats["message"] = xr.Variable("chain", np.array([None, "large error"], object))
    stats.attrs = {"flag": True, "nothing": None, "nested": {"a": [1, 2]}}
    save(fit, tmp_path / "fit.nc")
    loaded = load(tmp_path / "fit.nc")["sample_stats"]
    np.testing.assert_array_equal(loaded["beta"], [[0.5, 1], [1, np.nan]])
    assert loaded["message"].values.tolist() == ["", "large error"]
    assert {name: json.loads(text) for name, text in loaded.attrs.items()} == stats.attrs


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_is_called_incomplete(fit, tmp_path, kept):
    path = tmp_path / "fit.nc"
    save(fit, path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(FitError, match="fit.nc .* incomplete"):
        load(path)


def test_a_damaged_draw_is_noticed(fit, tmp_path):
    path = tmp_path / "fit.nc"
    save(fit, path)
    draw = fit["posterior"]["k"].to_numpy()[1, 7, 0].tobytes()
    path.write_bytes(path.read_bytes().replace(draw, bytes(8)))
    with pytest.raises(FitError, match="damaged"):
        load(path)


def test_foreign_missing_and_newer_files_are_each_explained(fit, tmp_path):
    (tmp_path / "table.nc").write_text("time,value\n0,1\n")
    fit.to_netcdf(tmp_path / "arviz.nc", engine="h5netcdf")
    fit.attrs["pysbm_format"] = 2
    fit.to_netcdf(tmp_path / "newer.nc", engine="h5netcdf")
    for name, words in {
        "table.nc": "another kind of file",
        "arviz.nc": "not written by pysbm.save",
        "newer.nc": "format 2.*Upgrade pysbm",
        "absent.nc": "no file",
    }.items():
        with pytest.raises(FitError, match=words):
            load(tmp_path / name)


def test_saving_to_a_folder_or_saving_a_path_is_refused(fit, tmp_path):
    (tmp_path / "results").mkdir()
    with pytest.raises(FitError, match="Cannot save"):
        save(fit, tmp_path / "results")
    with pytest.raises(FitError, match="not a fit"):
        save("fit.nc", fit)
    assert [path.name for path in tmp_path.iterdir()] == ["results"]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary:
        temporary.write_text("half of the n")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("table.csv", "old")]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_an_ordinary_error(fit):
    with pytest.raises(OSError, match="No space left"):
        write_tree(fit, Path("/dev/full"))
