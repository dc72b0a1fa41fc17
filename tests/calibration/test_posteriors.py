"""Real sampling, on simulated data."""

import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import signal, stats

import pysbm
from pysbm.calibration import recipe_of
from tests.calibration.helpers import K, decay, table

QUIET = {"progressbar": False, "random_seed": 1}
TIMES = np.array([1.0, 3.0, 6.0])
VALUES = np.array([9.3, 7.1, 5.9])


@pytest.fixture(scope="module")
def conjugate():
    """The starting pool enters linearly, so its posterior and the evidence are normal."""
    data = pysbm.Data(table(TIMES, VALUES, sd=0.5))
    model = decay()(data, initial={"C": pm.Normal.dist(10, 1)})
    x = np.exp(-0.1 * TIMES)
    precision = 1 + x @ x / 0.25
    posterior = stats.norm((10 + x @ VALUES / 0.25) / precision, precision**-0.5)
    evidence = stats.multivariate_normal(10 * x, np.outer(x, x) + 0.25 * np.eye(3)).logpdf(VALUES)
    return model, posterior, evidence


def assert_follows(draws, law):
    assert draws.mean() == pytest.approx(law.mean(), abs=0.15 * law.std())
    assert draws.std() == pytest.approx(law.std(), rel=0.12)


def test_plain_pm_sample_recovers_a_conjugate_posterior(conjugate):
    model, posterior, _ = conjugate
    tree = pm.sample(1000, tune=300, chains=2, cores=1, nuts_sampler="nutpie", model=model, **QUIET)
    assert_follows(tree["posterior"]["initial_C"], posterior)


def test_sequential_monte_carlo_recovers_the_evidence(conjugate):
    model, posterior, evidence = conjugate
    tree = pm.sample_smc(1000, chains=1, cores=1, model=model, **QUIET)
    assert_follows(tree["posterior"]["initial_C"], posterior)
    stages = np.hstack(tree["sample_stats"]["log_marginal_likelihood"].values.ravel()).astype(float)
    assert stages[np.isfinite(stages)][-1] == pytest.approx(evidence, abs=0.15)


def test_a_pickled_model_keeps_its_density_and_recipe_in_another_process(conjugate):
    model, *_ = conjugate
    script = (
        "import pickle, sys; from pysbm.calibration import recipe_of;"
        "model = pickle.load(sys.stdin.buffer);"
        "logp = model.compile_logp(mode='FAST_COMPILE')(model.initial_point());"
        "pickle.dump((logp, recipe_of(model).to_json()), sys.stdout.buffer)"
    )
    command, sent = [sys.executable, "-c", script], cloudpickle.dumps(model)
    logp, recipe = pickle.loads(subprocess.check_output(command, input=sent))
    assert logp == model.compile_logp(mode="FAST_COMPILE")(model.initial_point())
    assert recipe == recipe_of(model).to_json()


def test_a_model_extended_by_hand_has_no_recipe():
    with decay()(pysbm.Data(table(TIMES, VALUES)), initial={"C": 10}, priors={"k": K}) as model:
        pm.Potential("extra", -model["k"])
    assert recipe_of(model) is None


def test_a_long_correlated_series_does_not_overstate_what_it_knows():
    noise = np.random.default_rng(1).standard_normal(1000)
    residuals = signal.lfilter([0.6], [1, -0.8], noise)
    model = pysbm.SoilModel("constant", time_unit="day")
    model.flux(model.pool("C"), None, 0.0)
    data = pysbm.Data(table(np.arange(1000.0), 10 + residuals))
    posterior = pysbm.fit(model(data, initial={"C": pm.Normal.dist(10, 5)}), chains=2, **QUIET)[
        "posterior"
    ]
    assert 0.07 < posterior["initial_C"].std() < 0.13
    assert posterior["rho"].mean() == pytest.approx(0.8, abs=0.05)


def test_site_and_year_effects_are_recovered_and_unseen_sites_are_covered():
    rng = np.random.default_rng(1)
    by_site, by_year = rng.normal(0, 0.3, 330), rng.normal(0, 0.2, 10)
    carbon = 10 * np.exp(-np.exp(-2 + by_site[:, None] + by_year).cumsum(axis=1))
    measured = carbon + rng.normal(0, 0.1, carbon.shape)
    names, years = [f"s{number:03}" for number in range(330)], np.arange(1.0, 11)
    rows = table(np.tile(years, 30), measured[:30].ravel(), site=np.repeat(names[:30], 10))
    settings = {"priors": {"k": K}, "vary": {"k": ("site", "year")}, "initial": {"C": 10}}
    fit = pysbm.fit(decay(time_unit="year")(pysbm.Data(rows), **settings), **QUIET)

    assert pysbm.diagnose(fit).converged
    means = fit["posterior"].to_dataset().mean(["chain", "draw"])
    assert np.corrcoef(means["k_effect_site"], by_site[:30])[0, 1] > 0.99
    assert np.corrcoef(means["k_effect_year"], by_year)[0, 1] > 0.9
    # Correlation is blind to scale. The data fix each term's effects about their own mean.
    for term, truth in {"site": by_site[:30], "year": by_year}.items():
        effects = fit["posterior"][f"k_effect_{term}"]
        effects = effects - effects.mean(term)
        error = effects.mean(["chain", "draw"]) - (truth - truth.mean())
        assert 0.5 < (error / effects.std(["chain", "draw"])).std() < 1.6
        low, high = fit["posterior"][f"k_sd_{term}"].quantile([0.05, 0.95])
        assert low < truth.std(ddof=1) < high
    unseen = pysbm.predict(fit, years, sites=pd.DataFrame({"site": names[30:]}), random_seed=1)
    lower, upper = unseen["C"].sel(uncertainty="residual").squeeze().quantile([0.05, 0.95], "draw")
    assert 0.84 < ((lower < measured[30:]) & (measured[30:] < upper)).mean() < 0.96


@pytest.mark.filterwarnings("ignore::pysbm.diagnostics.FitWarning")
def test_true_values_rank_uniformly_among_posterior_draws():
    """Simulation-based calibration, with data drawn independently of the package."""
    rng, ranks = np.random.default_rng(1), []
    spread = pm.LogNormal.dist(-1, 0.3)
    priors = {"k": K, "k_sd_site": spread, "sigma": spread}
    for seed in range(60):
        k, (sd, sigma) = rng.lognormal(-2, 0.5), rng.lognormal(-1, 0.3, 2)
        rates = k * rng.lognormal(0, sd, (4, 1))
        values = rng.normal(10 * np.exp(-rates * TIMES), sigma).ravel()
        data = pysbm.Data(table(np.tile(TIMES, 4), values, site=np.repeat(list("abcd"), 3)))
        model = decay()(data, priors=priors, vary={"k": "site"}, initial={"C": 10})
        fit = pysbm.fit(
            model, 150, tune=150, chains=1, attempts=1, progressbar=False, random_seed=seed
        )
        truth = {"k_population": k, "k_sd_site": sd, "sigma": sigma, "k": rates[:, 0]}
        ranks.append(
            [(fit["posterior"][name].values[0] < truth[name]).mean(axis=0) for name in truth]
        )
    for column in zip(*ranks, strict=True):
        assert stats.kstest(np.ravel(column), "uniform").pvalue > 0.005
        # That test hardly sees a posterior that is too narrow or too wide. This one does.
        assert 0.75 < stats.norm.ppf((150 * np.ravel(column) + 0.5) / 151).std() < 1.3
