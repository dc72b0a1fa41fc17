import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pysbm


@pytest.mark.parametrize("arguments", [["--help"], ["new", "warming", "copy"]])
def test_light_commands_import_nothing_heavy(tmp_path, arguments):
    call = [sys.executable, "-X", "importtime", "-m", "pysbm", *arguments]
    done = subprocess.run(call, capture_output=True, text=True, cwd=tmp_path, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pysbm.cli" in imported
    assert not imported & {"numpy", "pandas", "pymc", "sympy", "matplotlib"}


def test_the_warming_study_gives_the_published_scores(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert command("run", "warming", "--set", "S0=50", "--draws", 1500, "--seed", 3)[0] == 0
    folder = tmp_path / "results/warming"
    scores = pd.read_csv(folder / "comparison.csv", index_col="model")
    assert scores["waic"].to_dict() == pytest.approx({"con": -15.818, "awb": -11.379}, abs=0.5)
    loss = pd.read_csv(folder / "quantities.csv", index_col="model")["at_posterior_mean"]
    assert loss.to_dict() == pytest.approx({"con": 0.271, "awb": 0.172}, abs=0.015)
    assert pd.read_csv(folder / "projection.csv")["time"].max() == 57 * 8760
    fit = pysbm.load(folder / "awb.nc")
    assert (fit["posterior"].sizes["draw"], fit.attrs["random_seed"]) == (1500, 3)


def test_check_says_what_would_be_fitted_and_writes_nothing(jar, command):
    before = set(jar.parent.iterdir())
    status, output = command("check", jar)
    assert status == 0
    assert "decay fits k, sigma to 20 observations" in output
    assert "Errors are independent and Normal, with an unknown sd." in output
    assert set(jar.parent.iterdir()) == before


def test_new_copies_nothing_over_an_existing_file(jar, command):
    before = {path: path.read_bytes() for path in jar.parent.iterdir()}
    assert "already holds observations.csv" in command("new", "warming", ".")[0]
    assert {path: path.read_bytes() for path in jar.parent.iterdir()} == before


def test_models_lists_and_describes(jar, command):
    assert "warming-sweep" in command("models")[1]
    assert "dC/dt" in command("models", "model.py:decay")[1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("run warmin", "Did you mean 'warming'"),
        ("run jar.toml --set C0", "as in S0=50"),
        ("run jar.toml --set C0=nan", "as in S0=50"),
        ("run jar.toml --set C0=1 --set C0=2", "two values"),
        ("run jar.toml --set Z=1", "Unknown parameter 'Z'"),
        ("run jar.toml --draws 2", "25 draws"),
        ("run jar.toml --seed -1", "seed"),
        ("run jar.toml --out model.py", "is a file"),
        ("run jar.toml --out model.py/below", "model.py"),
        ("new nothing there", "Unknown bundled study"),
        ("predict .", "holds no fit"),
        ("predict model.py", "cannot be read as a saved fit"),
        ("models awbb", "Did you mean 'awb'"),
    ],
)
def test_bad_input_ends_with_one_message(jar, command, arguments, expected):
    status, _ = command(*arguments.split())
    assert status.startswith("Error: ")
    assert expected in status
    assert not (jar.parent / "results").exists()


def test_priors_are_simulated_without_fitting(jar, command):
    status, output = command("priors", jar)
    assert status == 0
    assert "decay: The 90 % band holds 20 of 20 observations" in output
    folder = jar.parent / "results/jar/priors"
    rows = pd.read_csv(folder / "prior_predictive.csv").query("model == 'decay'")
    k = np.exp(-2)  # The stock falls with the rate, so its median is that at the median rate.
    np.testing.assert_allclose(
        rows["median"], 1 / k + (50 - 1 / k) * np.exp(-k * rows["time"]), rtol=0.1
    )
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "What the priors predict" in page
    assert "converged" not in page
