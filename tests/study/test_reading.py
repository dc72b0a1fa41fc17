import shutil

import pandas as pd
import pytest

import pysbm
from pysbm import study
from pysbm.errors import Problems, StudyError
from pysbm.study.data import read_data
from tests.wetland.support import simulated_table


def add(path, text):
    path.write_text(path.read_text() + text)
    return path


def problems(path, **options):
    with pytest.raises(StudyError) as caught:
        study.read(path, **options)
    return str(caught.value)


def test_faults_in_every_part_are_reported_together(jar):
    jar.write_text(
        'observations = "absent.csv"\ndrivres = "x.csv"\n'
        "[models.awb]\nfixed = { SO = 50 }\nprior = {}\n[models.conn]\n[sampling]\ndraws = 0\n"
    )
    message = problems(jar)
    for part in ("absent.csv", "mean 'drivers'", "'SO'", "mean 'priors'", "mean 'con'", "draws"):
        assert part in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[projection]\noutputs = ['D']", "Unknown output 'D'"),
        ("[projection]\nuntil = 1e9\nevery = 1", "limit is 100,000"),
        ("[projection]\nuntil = 2050-01-01", "must be a number"),
        ("[projection]\nevery = 5\ntimes = [1]", "either times"),
        ("[projection]\nuntil = 9\nevery = 'very often'", "a length and a unit"),
        ("[scenarios.idle]", "changes nothing"),
        ("[scenarios.wet]\ndrivers = 'absent.csv'", "absent.csv"),
        ("[quantities.q]\noutput = 'C'", "quantities.q.time"),
        ("[sweep]\nc0 = [1, 2]", "Did you mean 'C0'"),
        ("[sweep]\nC0 = [-1]", "out of bounds"),
        (f"[sweep]\nC0 = {list(range(1, 41))}\nk = {list(range(1, 41))}", "1,600 settings"),
        ("[models.'../up']\nmodel = 'model.py'", "becomes a file name"),
        ("[models.Decay]\nmodel = 'model.py'", "more than case"),
        ("[models.other]\nmodel = 'model.py:decai'", "Did you mean 'decay'"),
        ("[models.other]\nmodel = 'model.py'\nfixed = { k = true }", "fixed.k"),
        ("[models.other]\nmodel = 'model.py'\nfixed = { k = 1, sigma = 1 }", "is fixed"),
        ("[models.other]\nmodel = 'model.py'\nsolver = 5", "solver"),
        ("[models.series]\nvariant = { pool = 3 }", "Did you mean 'pools'"),
        ("[models.series]\nvariant = { time_unit = 3 }", "models.series"),
        ("[projection]\nuntil = 'later'", "Expected a number or a date"),
        ("[models", "not a TOML file"),
        ("tune\N{NO-BREAK SPACE}= 5", "tune<NO-BREAK SPACE>= 5"),
        (r'sites = "C:\Users\sites.csv"', "'single quotes'"),
    ],
)
def test_a_fault_is_named_before_sampling(jar, text, expected):
    assert expected in problems(add(jar, text))


def test_a_fault_of_the_tables_is_told_once_for_all_models(jar):
    jar.write_text(jar.read_text().replace("drivers = { u = 1.0 }", ""))
    assert problems(jar).startswith("models.decay, models.wrong: ")


def test_streams_beside_a_dataset_keep_what_its_reader_set(tmp_path):
    table = simulated_table(years=1)
    table.to_csv(tmp_path / "fen.csv", index=False)
    keys = {
        "dataset": {"name": "fluxnet_wetland", "path": "fen.csv", "latitude": 60, "co2": True},
        "streams": {"CO2_flux": {"errors": {"family": "student_t"}}},
    }
    errors = read_data(keys, tmp_path / "study.toml", Problems())[0].streams["CO2_flux"].errors
    assert (errors["family"], errors["priors"]["sigma"]["lower"]) == ("student_t", 0.1)


def test_a_key_outside_its_table_is_told_where_it_belongs(jar):
    jar.write_text("seed = 3\ninitial = 'steady'" + jar.read_text())
    assert "seed belongs under [sampling]" in problems(jar)
    assert "initial belongs under each [models.LABEL]" in problems(jar)


def test_an_error_in_a_model_file_gives_its_line(jar):
    (jar.parent / "model.py").write_text("import pysbm\n\nundefined\n")
    assert "model.py, line 3: NameError" in problems(jar)


def test_models_with_different_time_units_cannot_share_bare_numbers(jar):
    source = (jar.parent / "model.py").read_text()
    (jar.parent / "yearly.py").write_text(source.replace('"day"', '"year"'))
    add(jar, "[models.yearly]\nmodel = 'yearly.py'")
    assert "time_unit" in problems(jar)
    jar.write_text("time_unit = 'day'\n" + jar.read_text())
    assert len(study.read(jar).recipes) == 3


def test_a_value_is_set_in_every_model_that_has_it_and_a_named_model_wins():
    recipes = study.read("warming", fixed={"awb.S0": 75, "S0": 50, "E0": 0.2, "sigma": 1}).recipes
    assert recipes["con"].fixed == {"S0": 50, "sigma": 1}
    assert recipes["awb"].fixed == {"S0": 75, "E0": 0.2, "sigma": 1}


def test_setting_a_value_replaces_its_prior(jar):
    add(jar, "[models.own]\nmodel = 'model.py'\npriors.k = { family = 'HalfNormal', sigma = 1 }")
    assert study.read(jar, fixed={"k": 0.1}).recipes["own"].plan.parameters.sampled == ["sigma"]


@pytest.mark.parametrize(("name", "expected"), [("K", "mean 'k'"), ("decai.k", "mean 'decay'")])
def test_setting_an_unknown_name_is_refused(jar, name, expected):
    assert expected in problems(jar, fixed={name: 1})


def test_the_bundled_sweep_has_the_papers_fourteen_settings_and_one_more():
    expected = {(s, 2) for s in range(25, 201, 25)} | {(100, m) for m in range(1, 9)}
    for settings in study.read("warming-sweep").sweep.values():
        assert sorted((s["S0"], s["M0"]) for s in settings) == sorted(expected)


@pytest.mark.parametrize("name", list(study.bundled()))
def test_a_copied_study_has_the_bundled_data(tmp_path, name):
    study.new(name, tmp_path / "mine")
    copy = study.read(tmp_path / "mine")
    assert copy.name == "mine"
    assert copy.data.streams == pysbm.datasets.warming().streams
    pd.testing.assert_frame_equal(copy.data.observations, pysbm.datasets.warming().observations)


def test_response_ratios_alone_are_read_as_the_warming_experiment_and_that_is_said(tmp_path):
    shutil.copy(study.bundled()["warming"].with_name("observations.csv"), tmp_path)
    path = tmp_path / "short.toml"
    path.write_text(
        'observations = "observations.csv"\n[models.con]\n[models.awb]\nfixed = { S0 = 50 }\n'
    )
    short = study.read(path)
    runs = short.recipes["awb"].plan.forcings.runs
    temperatures = {series: run.drivers["temperature"][0] for (_, series), run in runs.items()}
    assert temperatures == {"control": 283.15, "warmed": 286.15}
    assert "3 K warmer" in short.assumptions[0]
