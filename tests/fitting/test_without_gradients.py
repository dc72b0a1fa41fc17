"""Metropolis, the two-stage fit and resampling, on simulated data with known posteriors."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats
from scipy.special import logsumexp

import pysbm
from pysbm import study
from pysbm.calibration import recipe_of
from pysbm.calibration.draws import evaluate_draws, flat_draws
from pysbm.calibration.resampling import ResamplingError
from pysbm.calibration.walkers import Walkers
from pysbm.errors import FitError, SolverError

pytestmark = pytest.mark.filterwarnings("error::pysbm.diagnostics.FitWarning")

QUIET = {"random_seed": 1, "progressbar": False}
NORMAL = {"family": "Normal", "mu": 0, "sigma": 1}
TIMES = np.arange(1.0, 7.0)
VALUES = np.array([1.2, 0.7, 1.9, 1.1, 0.3, 1.4])
LEVEL = pysbm.Data({"time": TIMES, "variable": "y", "value": VALUES, "sd": 0.5})
GRID = np.linspace(-4, 4, 4001)


def outside(response, names=("a",)):
    def function(parameters, drivers):
        return {"y": response(**parameters) + 0 * drivers["time"].to_numpy()}

    parameters = dict.fromkeys(names, NORMAL)
    return pysbm.OutsideModel("level", function, parameters=parameters, outputs=["y"])


def level(a):
    return a


def log_likelihood(values, law=stats.norm):
    return law.logpdf((VALUES - values[..., None]) / 0.5).sum(axis=-1)


def assert_follows(draws, log_density):
    """The Kolmogorov distance is within what 400 independent draws leave 99 times in 100."""
    cdf = np.cumsum(np.exp(log_density - log_density.max()))
    distance = stats.kstest(np.ravel(draws), lambda x: np.interp(x, GRID, cdf / cdf[-1])).statistic
    assert distance < 0.08


@pytest.fixture(scope="module")
def fit():
    return pysbm.fit(outside(level)(LEVEL), cores=1, **QUIET)


def test_every_run_is_counted_and_few_are_needed():
    calls = []
    fit = pysbm.fit(outside(lambda a: calls.append(a) or a)(LEVEL), cores=1, **QUIET)
    assert_follows(fit["posterior"]["a"], stats.norm.logpdf(GRID) + log_likelihood(GRID))
    assert len(calls) == fit["sample_stats"].attrs["simulations"] < 2500
    np.testing.assert_allclose(fit["posterior"]["expected"][..., 0], fit["posterior"]["a"])


def test_a_staircase_that_no_polynomial_fits_is_sampled_exactly():
    def stairs(a):
        return np.floor(3 * a) / 3 + 0.25 * np.sin(40 * a)

    fit = pysbm.fit(outside(stairs)(LEVEL), cores=1, **QUIET)
    assert_follows(fit["posterior"]["a"], stats.norm.logpdf(GRID) + log_likelihood(stairs(GRID)))


def test_a_curved_ridge_is_followed_to_both_its_ends():
    fit = pysbm.fit(outside(lambda a, b: a + b**2 / 2, "ab")(LEVEL), cores=1, **QUIET)
    marginal = stats.norm.logpdf(VALUES.mean() - GRID**2 / 2, 0, np.sqrt(1 + 0.25 / 6))
    assert_follows(fit["posterior"]["b"], stats.norm.logpdf(GRID) + marginal)


def test_draws_that_you_give_are_kept_and_cores_change_nothing(fit):
    again = pysbm.fit(outside(level)(LEVEL), cores=2, **QUIET)
    assert again["posterior"].equals(fit["posterior"])
    sized = pysbm.fit(outside(level)(LEVEL), draws=333, chains=3, start=fit, cores=1, **QUIET)
    assert sized["posterior"]["a"].shape == sized["sample_stats"]["logp"].shape == (3, 333)


def test_a_simulator_that_always_crashes_says_why():
    with pytest.raises(FitError, match="could not start.*crashed.*ZeroDivisionError"):
        pysbm.fit(outside(lambda a: 1 / 0)(LEVEL), cores=1, **QUIET)


def test_a_loaded_fit_runs_only_the_program_that_it_is_given(fit, tmp_path):
    def predicted(fit):
        return pysbm.predict(fit, times=[3.0], outputs=["y"])["y"].mean().item()

    pysbm.save(fit, tmp_path / "fit.nc")
    with pytest.raises(SolverError, match="never holds or runs code"):
        predicted(pysbm.load(tmp_path / "fit.nc"))
    shifted = pysbm.load(tmp_path / "fit.nc", simulator=outside(lambda a: a + 10))
    assert predicted(shifted) == pytest.approx(predicted(fit) + 10, abs=0.05)
    with pytest.raises(FitError, match="is not defined as"):
        pysbm.load(tmp_path / "fit.nc", simulator=outside(level, "ab"))


def test_resampling_reaches_the_posterior_of_another_prior_and_error_model(fit, tmp_path):
    pysbm.save(fit, tmp_path / "fit.nc")
    cannot_run = pysbm.load(tmp_path / "fit.nc")
    prior = {"family": "Normal", "mu": 0.5, "sigma": 0.5}
    other = pysbm.resample(cannot_run, priors={"a": prior}, **QUIET)
    assert_follows(
        other["posterior"]["a"], stats.norm.logpdf(GRID, 0.5, 0.5) + log_likelihood(GRID)
    )
    np.testing.assert_allclose(other["posterior"]["expected"][..., 0], other["posterior"]["a"])
    assert other["prior"]["a"].std() == pytest.approx(0.5, rel=0.1)
    assert pysbm.diagnose(other).min_ess < pysbm.diagnose(fit).min_ess

    heavy = pysbm.resample(cannot_run, errors="student_t", fixed={"nu": 8}, **QUIET)
    exact = stats.norm.logpdf(GRID) + log_likelihood(GRID, stats.t(8))
    assert_follows(heavy["posterior"]["a"], exact)
    z = (VALUES - heavy["posterior"]["a"].to_numpy()[..., None]) / 0.5
    np.testing.assert_allclose(heavy["log_likelihood"]["y"], stats.t.logpdf(z, 8) - np.log(0.5))
    assert "nu" in pysbm.resample(cannot_run, errors="student_t", **QUIET)["posterior"]


def test_resampling_too_far_is_refused_or_sampled_directly(fit):
    far = {"a": {"family": "Normal", "mu": -1, "sigma": 0.1}}
    with pytest.raises(ResamplingError, match="Pareto k is.*refit=True"):
        pysbm.resample(fit, priors=far, **QUIET)
    direct = pysbm.resample(fit, priors=far, refit=True, **QUIET)
    assert_follows(
        direct["posterior"]["a"], stats.norm.logpdf(GRID, -1, 0.1) + log_likelihood(GRID)
    )
    assert "sampled directly" in str(pysbm.diagnose(direct))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "Say what is to change"),
        ({"fixed": {"a": 1.0}}, "estimates a"),
        ({"errors": {"systematic": True}}, "alters the expected values"),
    ],
)
def test_a_change_that_weights_cannot_make_is_named(fit, change, words):
    with pytest.raises(FitError, match=words):
        pysbm.resample(fit, **change, **QUIET)


@pytest.mark.parametrize("scale", ["unbounded", "natural"])
def test_resampled_effects_keep_their_values_in_the_new_coordinates(scale):
    rows = [
        {"site": s, "time": TIMES, "variable": "y", "value": VALUES + s, "sd": 2} for s in (0, 1)
    ]
    vary = {"a": {"by": "site", "scale": scale}}
    model = outside(level)(pysbm.Data(pd.concat(map(pd.DataFrame, rows))), vary=vary)
    fit = pysbm.fit(model, cores=1, **QUIET)
    other = pysbm.resample(fit, priors={"a": NORMAL | {"mu": 0.2, "sigma": 0.9}}, **QUIET)
    posterior, rebuilt = other["posterior"].to_dataset(), recipe_of(other).build()
    free = {rv: flat_draws(posterior, rv.name)[:20] for rv in rebuilt.free_RVs}
    [solved] = evaluate_draws([rebuilt["expected"]], free)
    np.testing.assert_allclose(solved, flat_draws(posterior, "expected")[:20], atol=1e-9)


def test_arma_coefficients_are_fitted_to_a_first_stage_and_then_fixed():
    noise = signal.lfilter([1], [1, -0.7], np.random.default_rng(0).normal(0, 0.2, 600))
    data = pysbm.Data({"time": np.arange(1.0, 601), "variable": "y", "value": 1 + noise})
    model = outside(level)(data, errors={"arma": [1, 0]})
    fit = pysbm.fit(model, cores=1, **QUIET)
    found = json.loads(fit.attrs["recipe"])["fixed"]["partial_ar_1"]
    assert found == pytest.approx(np.corrcoef(noise[1:], noise[:-1])[0, 1], abs=0.01)
    assert f"held fixed: ar_1 = {found:.3g}" in str(pysbm.diagnose(fit))
    assert fit["posterior"]["a"].std() == pytest.approx(0.2 / (1 - found) / 600**0.5, rel=0.15)
    assert recipe_of(fit).in_stages == ["partial_ar_1"]
    given = recipe_of(pysbm.resample(fit, fixed={"ar_1": 0.69}, **QUIET))
    assert (given.fixed, given.in_stages) == ({"ar_1": 0.69}, [])
    again = recipe_of(pysbm.resample(fit, errors={"arma": [2, 0]}, **QUIET))
    assert again.fixed == pytest.approx({"partial_ar_1": found, "partial_ar_2": 0}, abs=0.06)


def test_a_study_file_resamples_and_reports_a_refusal(tmp_path):
    pd.DataFrame({"time": TIMES, "variable": "y", "value": VALUES, "sd": 0.5}).to_csv(
        tmp_path / "y.csv", index=False
    )
    (tmp_path / "level.py").write_text(f"""import pysbm
level = pysbm.OutsideModel(
    "level",
    lambda p, d: {{"y": p["a"] + 0 * d["time"]}},
    parameters={{"a": {NORMAL}}},
    outputs=["y"],
)
""")
    (tmp_path / "study.toml").write_text("""
observations = "y.csv"
[models.level]
model = "level.py:level"
[resampling.cases.near]
priors = { a = { family = "Normal", mu = 0.5, sigma = 0.5 } }
[resampling.cases.far]
priors = { a = { family = "Normal", mu = -1, sigma = 0.1 } }
""")
    study.run(study.read(tmp_path / "study.toml"), tmp_path / "out", workers=1)
    [row] = pd.read_csv(tmp_path / "out" / "resampled.csv").itertuples()
    assert (row.case, row.parameter) == ("near", "a")
    assert row.mean == pytest.approx((VALUES.sum() * 4 + 2) / 28, abs=0.02)
    assert "cannot be weighted" in (tmp_path / "out" / "report.html").read_text()


def test_paths_that_bounce_off_bounds_keep_a_posterior_that_presses_on_them():
    uniform = {"family": "Uniform", "lower": 0.2, "upper": 1.0}
    model = outside(lambda a, b: a * b, "ab")(LEVEL, priors=dict.fromkeys("ab", uniform))
    fit = pysbm.fit(model, cores=1, **QUIET)
    other = np.linspace(0.2, 1, 201)
    marginal = logsumexp(log_likelihood(GRID[:, None] * other), axis=1)
    assert_follows(fit["posterior"]["a"], np.where((GRID > 0.2) & (GRID < 1), marginal, -np.inf))


def test_moves_made_before_the_walkers_had_learnt_become_warm_up(monkeypatch):
    sweep, first_attempt = Walkers.sweep, 400

    def stuck_at_first(walkers, age=0):
        still = np.zeros((2, len(walkers.state)), bool)
        return still if 0 < age < first_attempt / 2 else sweep(walkers, age)

    monkeypatch.setattr(Walkers, "sweep", stuck_at_first)
    model = pysbm.SoilModel("level")
    carbon = model.pool("C", initial=1)
    model.output("y", model.parameter("a", prior=NORMAL) * carbon)
    fit = pysbm.fit(model(LEVEL), method="metropolis", cores=1, **QUIET)
    draws = fit["posterior"]["a"].to_numpy()
    assert (np.diff(draws[:, :50]) != 0).mean() > 0.5
    assert_follows(draws, stats.norm.logpdf(GRID) + log_likelihood(GRID))
