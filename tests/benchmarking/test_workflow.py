import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from pysbm.benchmarking import Benchmark, Collection
from pysbm.benchmarking.validation import scored
from pysbm.benchmarking.workflow import ALL_FOREST, CLUSTER_MEAN, INPUT_FOREST, TABLES
from pysbm.errors import PysbmError
from pysbm.study import benchmarks
from tests.benchmarking.support import column, simulated

NOISE = 0.1
SETTINGS = {"predictors": ["rain", "clay"], "clusters": "region", "repeats": 2, "trees": 30}
STUDY = """
title = "<b>Simulated</b> profiles"
profiles = "profiles.csv"
units = { soc = "g/kg", bulk_density = "g/cm3" }
prepare = { depths = [0, 20, 40], lam = false, cell_km = false, max_slope = false }
assumed = { warmth = { value = "air - (depth_cm - 10) / 20", why = "Cooler below." } }
models.column = { model = "column.py" }

[benchmarking]
predictors = ["rain"]
clusters = 2
repeats = 2
trees = 10
explained = 10
"""


def benchmark(table=None, **settings):
    collection = Collection(simulated(200, NOISE) if table is None else table)
    return Benchmark({"column": column()}, collection, **SETTINGS | settings)


@pytest.fixture(scope="module")
def tables():
    return benchmark().run(workers=1)


@pytest.fixture
def study(tmp_path):
    table = simulated(60, NOISE).drop(columns="warmth").assign(bulk_density=1.2)
    table.loc[table["profile"] == "p007", "air"] = np.nan
    table.to_csv(tmp_path / "profiles.csv", index=False)
    (tmp_path / "column.py").write_text(
        "from tests.benchmarking.support import column\nm = column()"
    )
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


def test_the_true_model_wins_and_a_forest_needs_the_missing_driver(tables):
    assert set(tables) == set(TABLES)
    rmse = tables["skill"].groupby("model")["rmse"].mean()
    assert list(rmse.sort_values().index[:2]) == ["column", ALL_FOREST]
    assert rmse["column"] == pytest.approx(NOISE, rel=0.2)
    assert min(rmse[INPUT_FOREST], rmse[CLUSTER_MEAN]) > 4 * NOISE
    ranked = tables["importance"].query("subject == 'data, all predictors'")["predictor"]
    assert ranked.iloc[-1] == "clay"


def test_scores_are_those_of_the_held_out_logarithms(tables):
    rows = tables["held_out"].query("model == 'column' and repeat == 2 and top_cm == 20")
    score = tables["scores"].query("model == 'column' and repeat == 2 and top_cm == 20").iloc[0]
    rmse = np.sqrt(np.mean(np.log(rows["predicted"] / rows["observed"]) ** 2))
    assert (score["n"], score["rmse"]) == (40, pytest.approx(rmse))
    assert score["paper_aic"] == pytest.approx(40 * np.log(rmse) + 2 * 2)


def test_held_out_carbon_never_reaches_a_prediction_of_it(tables):
    table, tested = simulated(200, NOISE), tables["held_out"].query("repeat == 1")
    table.loc[table["profile"].isin(tested["profile"]), "soc"] *= 0.2
    again = benchmark(table, explained=3).run(workers=2)["held_out"].query("repeat == 1")
    assert_allclose(again["predicted"], tested["predicted"], 1e-12)


def test_explanations_show_what_the_model_does(tables):
    slopes = tables["shap_summary"].set_index(["subject", "predictor"])["slope"]
    assert (slopes[:, "litter"] > 0).all() and (slopes[:, "warmth"] < 0).all()
    curve = tables["partial_dependence"].query("subject == 'column' and predictor == 'warmth'")
    assert curve["soc"].iloc[0] > 2.5 * curve["soc"].iloc[-1]
    shap = tables["shap"].query("subject == 'column'").groupby("profile")
    predicted = shap["shap"].sum() + shap["baseline"].first()
    fitted = tables["fitted"].query("top_cm == 0").set_index("profile")["predicted"]
    assert predicted.mean() == pytest.approx(fitted.mean(), rel=0.05)
    cells = tables["interactions"]
    assert (cells["soc"].isna() == (cells["profiles"] == 0)).all()


def test_a_failure_of_one_model_is_counted_and_scored_for_none():
    collection = Collection(simulated(4))
    failing = np.where(np.arange(4)[:, None] == 0, np.nan, collection.soc)[None]
    wrong_there = np.nan_to_num(failing, nan=500)
    predictions = {"failing": failing, "other": wrong_there}
    _, scores = scored(
        collection, np.ones((1, 4), bool), predictions, dict.fromkeys(predictions, 1)
    )
    assert scores[["failed", "n", "rmse"]].to_numpy().tolist() == [[1, 3, 0]] * 2 + [[0, 3, 0]] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"predictors": ["soc"]}, "soc is what is predicted"),
        ({"predictors": ["region"]}, "holds labels"),
        ({"clusters": 900}, "cannot form 900 clusters"),
        ({"group": "farm"}, "Unknown column 'farm'"),
        ({"pairs": [["litter", "clay"]]}, "Unknown input 'clay'"),
        ({"test_share": 20}, "less than 1"),
    ],
)
def test_bad_settings_are_refused_before_any_work(settings, message):
    with pytest.raises(PysbmError, match=message):
        benchmark(**settings)


def test_a_study_file_gives_tables_and_a_report(study, tmp_path):
    lines = benchmarks.check(study, fixed={"q10": 2.2})
    assert "Removed 1: a predictor or driver is missing." in lines
    assert "column: k would be calibrated." in lines
    folder = benchmarks.run(study, tmp_path / "out", workers=1, log=lambda line: None)
    assert pd.read_csv(folder / "removed.csv")["profile"].iloc[-1] == "p007"
    assert_allclose(sorted(pd.read_csv(folder / "parameters.csv")["k"]), [0.02, 0.06], 0.1)
    page = (folder / "report.html").read_text()
    assert "&lt;b&gt;Simulated" in page and "Cooler below." in page
    assert re.search(r"best first: [\d.]+ for column", page)
    assert "the same site are held out together" in page


def test_inputs_that_are_flat_rare_or_read_by_one_model_alone_are_drawn(study, tmp_path):
    extra = """assumed = { flat = 1, rare = "1 if clay > 48 else 0", """
    other = """models.box = { model = "column.py:box" }\nmodels.column"""
    text = STUDY.replace("assumed = { ", extra).replace("models.column", other)
    text = text.replace('"column.py" }', '"column.py:m" }').replace("repeats = 2", "repeats = 1")
    study.write_text(
        text + 'inputs = ["litter", "warmth", "flat", "rare"]\npairs = [["warmth", "flat"]]'
    )
    (tmp_path / "column.py").write_text(
        "from tests.benchmarking.support import *\nm, box = column(), box()"
    )
    folder = benchmarks.run(study, tmp_path / "out", workers=1, log=lambda line: None)
    assert set(pd.read_csv(folder / "interactions.csv")["subject"]) == {"data", "column"}
    assert set(pd.read_csv(folder / "skill.csv").query("model == 'box'")["top_cm"]) == {0}
    assert (pd.read_csv(folder / "shap.csv").query("predictor == 'flat'")["shap"] == 0).all()


def test_a_posterior_is_saved_and_not_sampled_twice(study, tmp_path):
    study.write_text(STUDY + "[posterior]\nprofiles = 40\n[sampling]\nmethod = 'laplace'")
    lines = []
    for _ in range(2):
        options = {"fixed": {"q10": 2.2}, "workers": 1, "log": lines.append}
        folder = benchmarks.run(study, tmp_path / "out", **options)
    assert lines.count("Sampling the posterior of column") == 1
    means = pd.read_csv(folder / "posterior.csv").set_index("parameter")["mean"]
    assert_allclose(sorted(means.filter(like="k[")), [0.02, 0.06], 0.1)
    assert means["sigma"] == pytest.approx(NOISE, rel=0.25)
    assert "From 40 of the profiles" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trees", "tres", "Did you mean 'trees'"),
        ("units", "sampling.draws = 9\nunits", "no use of draws without"),
        ("models.column", 'models."../up"', "file names"),
    ],
)
def test_faults_in_a_study_file_are_named(study, old, new, message):
    study.write_text(STUDY.replace(old, new))
    with pytest.raises(PysbmError, match=message):
        benchmarks.check(study, fixed={})


@pytest.mark.usefixtures("shared")
@pytest.mark.parametrize("name", ["wise", "afsis"])
def test_the_real_studies_pass_their_checks(name, pytestconfig):
    path = pytestconfig.rootpath / "benchmarks" / "studies" / f"{name}.toml"
    assert "mimics: x_beta, x_v, x_k, x_desorp, x_diff would be calibrated." in benchmarks.check(
        path, fixed={}
    )


def test_an_interrupted_run_keeps_the_last_ones_tables(study, tmp_path):
    out, lines = tmp_path / "out", []
    benchmarks.run(study, out, workers=1, log=lines.append)
    skill = (out / "skill.csv").read_bytes()

    def interrupt(line):
        if line.startswith("Calibrating"):
            with pytest.raises(PysbmError, match="Another run is writing"):
                benchmarks.run(study, out)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        benchmarks.run(study, out, workers=1, log=interrupt)
    assert (out / "skill.csv").read_bytes() == skill and (out / "report.html").exists()
