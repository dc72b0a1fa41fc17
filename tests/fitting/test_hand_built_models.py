import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph import Apply, Op
from scipy import stats

import pysbm
from pysbm import diagnostics
from pysbm.calibration import attempts
from pysbm.calibration.density import Density
from pysbm.calibration.graph_digest import graph_digest
from pysbm.calibration.modes import after_search
from pysbm.calibration.nuts import Settings, run_nuts
from pysbm.calibration.settings import options_of
from pysbm.diagnostics import FitWarning
from pysbm.errors import FitError

pytestmark = pytest.mark.filterwarnings("error::pysbm.diagnostics.FitWarning")

Y = np.array([0.8, 1.9, 1.1, 0.4, 1.6])


def normal_mean(y=Y, prior_sd=2.0):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, pm.Data("prior_sd", prior_sd))
        pm.Deterministic("twice", 2 * mu)
        pm.Normal("y", mu, 1.0, observed=pm.Data("measured", y))
    return model


def one_dimensional(log_density):
    with pm.Model() as model:
        pm.Potential("density", log_density(pm.Flat("x")))
    return model


def fit(model, **settings):
    return pysbm.fit(model, **{"random_seed": 1, "progressbar": False, **settings})


@pytest.fixture(scope="module")
def first():
    return fit(normal_mean())


def test_a_hand_built_fit_has_all_its_groups(first):
    mu = first["posterior"]["mu"].to_numpy()
    assert mu.shape == (4, 1000)
    np.testing.assert_allclose(first["posterior"]["twice"], 2 * mu)
    np.testing.assert_allclose(first["log_likelihood"]["y"], stats.norm.logpdf(Y, mu[..., None]))
    np.testing.assert_array_equal(first["observed_data"]["y"], Y)
    assert first["posterior_predictive"]["y"].std() == pytest.approx(
        np.sqrt(1 + 1 / 5.25), rel=0.03
    )
    assert first["prior"]["mu"].std() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(("y", "prior_sd"), [(Y, 2.0), (Y, 0.2), (np.arange(30.0), 2.0)])
def test_compiled_code_is_reused_with_each_models_own_data(first, monkeypatch, y, prior_sd):
    monkeypatch.delattr(Density, "_compile_graph")
    mu = fit(normal_mean(y, prior_sd))["posterior"]["mu"]
    variance = 1 / (len(y) + prior_sd**-2)
    assert mu.mean() == pytest.approx(y.sum() * variance, abs=0.1 * variance**0.5)
    assert mu.std() == pytest.approx(variance**0.5, rel=0.07)


def test_the_seed_decides_the_draws_and_the_core_count_does_not(first):
    for cores in (1, 3):
        again = fit(normal_mean(), cores=cores)
        for group in ("posterior", "posterior_predictive", "prior"):
            assert again[group].equals(first[group])
    assert not fit(normal_mean(), random_seed=2)["posterior"].equals(first["posterior"])


def test_a_seed_is_drawn_and_recorded():
    unseeded = fit(normal_mean(), random_seed=None, attempts=6)
    repeated = fit(normal_mean(), random_seed=unseeded.attrs["random_seed"], attempts=6)
    assert repeated["posterior"].equals(unseeded["posterior"])


def test_a_cold_cache_and_a_warm_one_give_the_same_draws(tmp_path):
    script = """
import sys, pymc as pm, pysbm
from pysbm.calibration.density import Density
if sys.argv[1] == "warm":
    del Density._compile_graph
with pm.Model() as model:
    pm.Normal("y", 0, pm.LogNormal("sd") / 3, observed=[0.3, -1.2, 0.7])
print(pysbm.fit(model, 50, tune=50, random_seed=5).posterior["sd"].values.tolist())
"""
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path.as_posix()}"}
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", script, state], env=environment)
        for state in ("cold", "warm")
    )
    assert cold == warm
    assert np.std(json.loads(cold)) > 0


def test_the_compiled_density_matches_pymc_for_arrays_and_dependent_bounds():
    with pm.Model() as model:
        top = pm.Exponential("top")
        x = pm.Uniform("x", 0, top, shape=(2, 2))
        pm.Normal("y", x.T[pm.Data("row", np.array([1, 0, 1]))], observed=np.eye(3, 2))
    point = np.random.default_rng(0).normal(size=5)
    named = {"top_log__": point[0], "x_interval__": point[1:].reshape(2, 2)}
    logp, gradient = Density(model)(point)
    assert logp == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(named))
    np.testing.assert_allclose(gradient, model.compile_dlogp(mode="FAST_COMPILE")(named))


def test_any_edit_to_a_graph_changes_its_digest_and_renaming_does_not():
    def digest(build, names="ab"):
        a, b = pt.dvector(names[0]), pt.dvector(names[1])
        return graph_digest([a, b], [build(a, b)])

    graphs = [
        lambda a, b: (a - 2.0 * b).sum(),
        lambda a, b: (b - 2.0 * a).sum(),
        lambda a, b: (a + 2.0 * b).sum(),
        lambda a, b: (a - (2.0 + 1e-15) * b).sum(),
        lambda a, b: (a - 2.0 * b).prod(),
        lambda a, b: (a - 2.0 * b)[1:].sum(),
        lambda a, b: (a - 2.0 * b)[:1].sum(),
        lambda a, b: a - b * np.r_[np.ones(5000), 0, np.ones(5000)],
        lambda a, b: a - b * np.ones(10001),
    ]
    assert len({digest(graph) for graph in graphs} - {None}) == len(graphs)
    assert [digest(graph) for graph in graphs] == [digest(graph, "pq") for graph in graphs]


class Outside(Op):
    __props__ = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = -(inputs[0] ** 2)


def test_a_graph_with_a_users_own_op_is_never_cached():
    x = pt.dscalar()
    assert graph_digest([x], [Outside()(x)]) is None


def test_a_run_that_diverges_is_repeated_with_smaller_steps_and_keeps_its_size():
    model = one_dimensional(lambda x: -(x**2) / 2 - pt.exp(pm.Data("steep", 30.0) * (x - 1)))
    with pytest.warns(FitWarning, match="transitions diverged"):
        fit(model, attempts=1)
    result = fit(model, draws=700)
    diagnosis = pysbm.diagnose(result)
    assert "diverged" in diagnosis.retries[0]
    assert diagnosis.converged
    assert result["posterior"]["x"].shape == (4, 700)
    assert json.loads(result.attrs["settings"])["target_accept"] > 0.95


def test_slow_chains_run_longer_and_are_thinned_to_the_draws_asked_for():
    slow = {"max_depth": 1, "target_accept": 0.97, "tune": 300}
    thinned = fit(normal_mean(), draws=300, attempts=6, **slow)
    settings = json.loads(thinned.attrs["settings"])
    assert thinned["posterior"]["mu"].shape == thinned["sample_stats"]["energy"].shape == (4, 300)
    assert settings["thin"] > 1
    assert slow.items() <= settings.items()
    grown = fit(normal_mean(), chains=1, attempts=6, **slow)
    assert grown["posterior"].sizes["draw"] > 1000


def test_chains_that_are_only_too_short_keep_their_draws(monkeypatch):
    first = fit(normal_mean())
    monkeypatch.setattr(diagnostics, "MIN_ESS", 1.3 * pysbm.diagnose(first).min_ess)
    longer = fit(normal_mean())
    assert longer["log_likelihood"].sizes["draw"] == options_of(longer)["draws"] == 2000
    old, new = np.split(longer["posterior"]["mu"].values, 2, axis=1)
    np.testing.assert_array_equal(old, first["posterior"]["mu"])
    assert abs(np.corrcoef(old.ravel(), new.ravel())[0, 1]) < 0.1


def two_modes(log_ratio):
    def log_density(x):
        right = pm.Data("log_ratio", log_ratio) - 500 * (x - 0.7) ** 2
        return pt.logaddexp(right, -500 * (x + 0.7) ** 2)

    return one_dimensional(log_density)


def test_a_large_model_adapts_a_diagonal_unless_that_fails_to_mix(monkeypatch):
    monkeypatch.setattr(attempts, "_MOST_FOR_LOW_RANK", 0)

    def adaptation(**settings):
        return json.loads(fit(normal_mean(), **settings).attrs["settings"])["adaptation"]

    assert adaptation() == "diag"
    monkeypatch.setattr(diagnostics, "MIN_ESS", 10**6)
    with pytest.warns(FitWarning):
        assert adaptation(attempts=2) == "low_rank"


def test_chains_leave_a_negligible_mode_but_a_real_one_is_reported():
    result = fit(two_modes(-40.0), chains=8)
    assert "disagree" in pysbm.diagnose(result).retries[0]
    assert result["posterior"]["x"].max() < 0
    with pytest.warns(FitWarning, match="disagree about x"):
        fit(two_modes(0.0), chains=8)


def test_a_search_starts_chains_in_every_mode_that_matters_and_no_other():
    def three_modes(x):
        heights = pm.Data("heights", [-1.0, -60.0, 0.0])
        return pt.logsumexp(heights - 200 * (x - np.array([-1.5, 0.0, 1.5])) ** 2)

    model = one_dimensional(three_modes)
    density = Density(model)
    frame = after_search(density, seed=1)
    run = run_nuts(density, Settings(draws=50, tune=100, chains=12), frame, cores=1)
    assert set(run.points.mean(axis=(1, 2)).round(1)) == {-1.5, 1.5}
    pm.set_data({"heights": [-1.0, -2.0, 0.0]}, model=model)
    assert after_search(density, seed=1) is density.frame


def test_a_wall_without_a_solver_counts_as_divergences():
    model = one_dimensional(lambda x: pt.switch(x < pm.Data("wall", 0.5), -(x**2), -np.inf))
    with pytest.warns(FitWarning):
        diagnosis = pysbm.diagnose(fit(model, attempts=1))
    assert diagnosis.divergences > 0
    assert diagnosis.solver_failures == diagnosis.failures_after_warmup == 0
    pm.set_data({"wall": -100.0}, model=model)
    with pytest.raises(FitError, match="could not start"):
        fit(model)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_raises_and_leaves_the_sampler_fit_for_use(first, monkeypatch):
    def interrupted(*arguments, sample=nutpie.sample, **settings):
        sampler = sample(*arguments, **settings)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        return sampler

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nutpie, "sample", interrupted)
        fit(normal_mean(), tune=10**7)
    signal.signal(signal.SIGUSR1, previous)
    assert fit(normal_mean())["posterior"].equals(first["posterior"])


def test_models_that_nuts_cannot_sample_are_refused():
    with pm.Model() as discrete:
        pm.Poisson("count", 3)
    for model, words in [
        (discrete, "count: it is discrete"),
        (pm.Model(), "nothing to estimate"),
        (one_dimensional(Outside()), "no gradient"),
        ("awb", "needs a PyMC model"),
    ]:
        with pytest.raises(FitError, match=words):
            fit(model)


@pytest.mark.parametrize(
    "setting",
    [
        {"draws": 0},
        {"draws": 10.5},
        {"draws": 10**12},
        {"tune": -1},
        {"chains": None},
        {"cores": 0},
        {"attempts": 0},
        {"target_accept": 1.0},
        {"random_seed": -1},
        {"adaptation": "dense"},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(FitError, match=next(iter(setting))):
        fit(normal_mean(), **setting)


def test_a_result_too_large_to_hold_is_refused_before_sampling():
    with pytest.raises(FitError, match="the limit is"):
        fit(normal_mean(), draws=10**7, chains=1000)


def test_fitted_values_follow_the_conjugate_posterior(first):
    variance = 1 / (len(Y) + 1 / 4)
    mean, table = variance * Y.sum(), pysbm.fitted(first)
    assert table["value"].tolist() == Y.tolist()
    np.testing.assert_allclose(table["mean"], mean, atol=0.04)
    for column, sd in {"expected_upper": variance**0.5, "upper": (1 + variance) ** 0.5}.items():
        np.testing.assert_allclose(table[column], stats.norm.ppf(0.95, mean, sd), atol=0.12)
    with pytest.raises(FitError, match="adopt"):
        pysbm.fitted(first.drop_nodes("posterior_predictive"))
