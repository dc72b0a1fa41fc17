"""Modes, normal approximations and preconditioning, on densities whose answers are known."""

import json

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pysbm
from pysbm.calibration.density import Density
from pysbm.calibration.importance import Weights, resampled
from pysbm.calibration.modes import climb, find_modes
from pysbm.calibration.settings import options_of
from pysbm.diagnostics import FitWarning
from pysbm.errors import FitError

pytestmark = pytest.mark.filterwarnings("error::pysbm.diagnostics.FitWarning")

QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}
RIDGE = np.array([[100.0, 99.0, 0.0], [0.0, 0.5, 0.0], [0.0, 0.3, 2.0]])
COVARIANCE = np.linalg.inv(RIDGE.T @ RIDGE)
CENTRE = np.array([0.5, -0.5, 1.0])


def landscape(whitening=RIDGE, centres=(CENTRE, CENTRE), masses=(0.5, 0.5), ripple=0.0, bend=0.0):
    """Two normals, which may be bent and rippled. All of it is data, so it compiles once."""
    with pm.Model() as model:
        x = pm.Flat("x", shape=3)
        whitening = pm.Data("whitening", whitening)
        straight = x + pm.Data("bend", np.array([bend, 0, 0])) * x[1] ** 2
        z = ((straight - pm.Data("centres", np.array(centres, float)))[:, None] * whitening).sum(
            axis=2
        )
        heights = pm.Data("heights", np.log(masses) + np.linalg.slogdet(whitening.get_value())[1])
        hills = pt.logsumexp(heights - (z**2).sum(axis=1) / 2) - 1.5 * np.log(2 * np.pi)
        pm.Potential("density", hills + pm.Data("ripple", ripple) * pt.cos(12 * x[2]))
    return model


def test_batches_match_single_points_on_any_number_of_threads():
    density, points = Density(landscape()), np.random.default_rng(0).normal(size=(2, 40, 3))
    exact = stats.multivariate_normal(CENTRE, COVARIANCE).logpdf(points)
    np.testing.assert_allclose(density.log_density(points), exact, rtol=1e-7)
    np.testing.assert_array_equal(density.log_density(points, 3), density.log_density(points))
    assert density.log_density(np.full(3, np.nan)) == -np.inf


@pytest.mark.parametrize("seed", range(5))
def test_a_normal_of_any_shape_has_one_mode_with_its_own_covariance_and_mass(seed):
    rng = np.random.default_rng(seed)
    whitening = 10 ** rng.uniform(-1.5, 2.5, (3, 1)) * stats.ortho_group.rvs(3, random_state=rng)
    [mode] = find_modes(Density(landscape(whitening)), seed=seed)
    assert mode.climbs == 8
    assert mode.log_mass == pytest.approx(0, abs=0.05)
    np.testing.assert_allclose(whitening @ (mode.point - CENTRE), 0, atol=0.05)
    np.testing.assert_allclose(np.linalg.svd(whitening @ mode.normal.factor)[1], 1, atol=0.01)


def test_ripples_trap_a_climb_but_are_not_taken_for_modes():
    density = Density(landscape(np.eye(3), ripple=0.5))
    trapped = climb(density, CENTRE + np.array([0, 0, 2.1]))
    assert trapped.point[2] > 2.5
    [mode] = find_modes(density, seed=1)
    np.testing.assert_allclose(mode.normal.centre, CENTRE, atol=0.8)


def test_laplace_is_exact_for_a_normal_and_survives_saving(tmp_path):
    fit = pysbm.fit(landscape(), method="laplace", **QUIET)
    z = (fit["posterior"]["x"].to_numpy().reshape(-1, 3) - CENTRE) @ RIDGE.T
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(z.T), np.eye(3), atol=0.09)
    pysbm.save(fit, tmp_path / "fit.nc")
    diagnosis = pysbm.diagnose(pysbm.load(tmp_path / "fit.nc"))
    assert (diagnosis.method, diagnosis.exact, diagnosis.converged) == ("laplace", True, True)
    assert diagnosis.pareto_k < 0.5
    assert 3000 < diagnosis.min_ess < 4000
    assert np.isnan(diagnosis.max_rhat)
    assert options_of(fit)["method"] == "laplace"
    again = pysbm.fit(landscape(), **options_of(fit), **QUIET | {"cores": 2})
    assert again["posterior"].equals(fit["posterior"])


def test_laplace_shows_two_modes_and_weighs_them():
    model = landscape(10 * np.eye(3), [[-1, 0, 0], [1, 0, 0]], (0.25, 0.75))
    fit = pysbm.fit(model, method="laplace", **QUIET)
    diagnosis = pysbm.diagnose(fit)
    np.testing.assert_allclose(diagnosis.modes["share"], [0.75, 0.25], atol=0.01)
    np.testing.assert_allclose(diagnosis.modes["x[0]"], [1, -1], atol=1e-3)
    assert "8 climbs found 2 modes" in str(diagnosis)
    assert (fit["posterior"]["x"][..., 0] > 0).mean() == pytest.approx(0.75, abs=0.03)


def test_laplace_goes_on_to_sample_a_curved_ridge_or_says_that_it_is_rough():
    model = landscape(np.diag([10.0, 1, 1]), bend=1.0)
    with pytest.warns(FitWarning, match="cannot correct"):
        rough = pysbm.fit(model, method="laplace", attempts=1, **QUIET)
    assert not pysbm.diagnose(rough).exact
    assert options_of(rough)["attempts"] == 1
    fit = pysbm.fit(model, method="laplace", **QUIET)
    assert "could not correct the Laplace" in str(pysbm.diagnose(fit))
    assert fit["posterior"]["x"][..., 1].std() == pytest.approx(1, abs=0.1)


def test_chains_that_have_mixed_between_peaks_give_no_shares_for_them():
    fit = pysbm.fit(landscape(), precondition=True, **QUIET)
    peaks = {"share": [0.9, 0.1], "log_density": [0, -4], "climbs": [2, 1]}
    fit["sample_stats"].attrs["modes"] = json.dumps(peaks)
    assert "3 climbs ended on 2 peaks" in str(pysbm.diagnose(fit))
    assert "roughly 10.0%" in str(pysbm.diagnose(fit.isel(draw=slice(20))))


def test_preconditioned_nuts_crosses_a_thin_ridge_in_a_few_steps():
    fit = pysbm.fit(landscape(), precondition=True, **QUIET)
    z = (fit["posterior"]["x"].to_numpy().reshape(-1, 3) - CENTRE) @ RIDGE.T
    np.testing.assert_allclose(np.cov(z.T), np.eye(3), atol=0.15)
    assert fit["sample_stats"]["n_steps"].mean() < 6
    assert json.loads(fit.attrs["settings"])["precondition"]
    again = pysbm.fit(landscape(), precondition=True, **QUIET | {"cores": 2})
    assert again["posterior"].equals(fit["posterior"])


def test_a_warm_start_stays_in_the_mode_of_the_earlier_fit():
    left = pysbm.fit(landscape(10 * np.eye(3), [[-1, 0, 0]] * 2), method="laplace", **QUIET)
    both = landscape(10 * np.eye(3), [[-1, 0, 0], [1, 0, 0]])
    for settings in ({"method": "laplace"}, {"precondition": True}):
        assert pysbm.fit(both, start=left, **settings, **QUIET)["posterior"]["x"][..., 0].max() < 0
    with pytest.raises(FitError, match="differ in size"):
        pysbm.fit(both, start=left.isel(x_dim_0=[0, 1]), **QUIET)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "advi"}, "Unknown method"),
        ({"method": "laplace", "tune": 100}, "tune has no effect"),
        ({"method": "metropolis", "target_accept": 0.9}, "target_accept has no effect"),
        ({"method": "metropolis"}, "built by hand"),
        ({"precondition": "yes"}, "true or false"),
        ({"starts": 0}, "starts must be"),
        ({"start": "earlier.nc"}, "not a fit"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, words):
    with pytest.raises(FitError, match=words):
        pysbm.fit(landscape(), **settings)


@pytest.mark.parametrize(("sd", "reliable"), [(0.0, True), (0.7, True), (6.0, False)])
def test_lognormal_weights_have_their_known_worth(sd, reliable):
    weights = Weights.of(sd * np.random.default_rng(0).normal(size=20_000))
    assert weights.reliable == reliable
    assert weights.ess == pytest.approx(20_000 * np.exp(-(sd**2)), rel=0.05, abs=100)


def test_resampling_takes_each_row_within_one_of_its_due():
    rng = np.random.default_rng(0)
    for _ in range(20):
        weights = rng.exponential(size=50) * rng.integers(2, size=50)
        counts = np.bincount(resampled(weights, 200, rng), minlength=50)
        assert np.abs(counts - 200 * weights / weights.sum()).max() < 1
