import shutil

import pandas as pd
import pytest
from typer.testing import CliRunner

from pysbm.cli import app
from pysbm.errors import PysbmError
from pysbm.study import maps

STUDY = """
title = "Simulated <catchment>"
profiles = { path = "cores.csv", units = { soc = "%" } }

[map]
dem = "dem.tif"
terrain = { attributes = ["elevation", "slope"], radii = [0, 2] }
method = { learner = "Ridge" }
compare = [{ workflow = ["3d", "2.5d"], learner = "Ridge" }]
validation = { folds = 3 }
"""


@pytest.fixture
def study(tmp_path, catchment):
    shutil.copy(catchment.dem, tmp_path)
    cores = catchment.cores(60)
    cores.assign(soc=cores["soc"] / 10).to_csv(tmp_path / "cores.csv", index=False)
    (tmp_path / "farm.toml").write_text(STUDY)
    return tmp_path / "farm.toml"


def test_one_command_writes_maps_scores_and_a_report(study, catchment):
    out = study.parent / "out"
    result = CliRunner().invoke(app, ["map", str(study), "--out", str(out), "--workers", "1"])
    assert result.exit_code == 0, result.exception
    (total,) = pd.read_csv(out / "totals.csv")["total"]
    assert total == pytest.approx(catchment.totals([0, 30])[0], rel=0.06)
    assert set(pd.read_csv(out / "scores.csv")["method"]) == {"3d exp/log Ridge", "2.5d Ridge"}
    assert {"maps.nc", "stock.tif", "outside_range.tif"} < {
        p.name for p in (out / "maps").iterdir()
    }
    page = (out / "report.html").read_text()
    assert "Simulated &lt;catchment&gt;" in page and f"{total:,.0f} t" in page


def test_check_says_what_would_be_mapped(study):
    result = CliRunner().invoke(app, ["check", str(study)])
    assert "60 profiles and 4 covariates map 1 layer(s) on 60 by 60 cells" in result.output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('dem = "dem.tif"', "", "Give the elevation model"),
        ('"dem.tif"', '"height.tif"', "no raster file"),
        ("[map]", "depths = [0, 10]\n[map]", r"depths belongs under \[map\]"),
        ("[map]", "[map]\ndepths = [0, 200]", "deepest sample ends at 100"),
        ("[map]", '[map]\ncrs = "EPSG:32634"', "0 of 60 lie on cells"),
        (', units = { soc = "%" }', "", "give the unit of soc"),
        ('"slope"', '"slop"', "Did you mean 'slope'"),
        ('"2.5d"', '"2d"', "map.compare.1.workflow"),
        ("folds = 3", "folds = 100", "folds must be from 2"),
        ("{ folds = 3 }", "false", "cannot be false"),
    ],
)
def test_a_faulty_study_is_refused_before_any_work(study, old, new, message):
    study.write_text(STUDY.replace(old, new))
    with pytest.raises(PysbmError, match=message):
        maps.check(study)


def test_a_file_of_the_users_is_not_overwritten(study):
    (study.parent / "maps").mkdir()
    (study.parent / "maps/stock.tif").write_text("mine")
    with pytest.raises(PysbmError, match="maps/stock.tif"):
        maps.run(study, study.parent)


def test_a_second_run_replaces_the_first_and_loses_nothing_if_it_is_stopped(study):
    out = maps.run(study, study.parent / "out", workers=1)
    first = (out / "maps/stock.tif").read_bytes()

    def interrupt(line):
        if line.startswith("Mapping"):
            with pytest.raises(PysbmError, match="Another run is writing"):
                maps.run(study, out)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        maps.run(study, out, workers=1, log=interrupt)
    assert [path.read_bytes() for path in out.rglob("stock.tif")] == [first]
    assert (out / "scores.csv").exists() and not (out / "report.html").exists()
    maps.run(study, out, workers=1)
    assert (out / "maps/stock.tif").read_bytes() == first
