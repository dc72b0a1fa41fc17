import numpy as np
import pandas as pd
import pytensor
import pytest
from pytensor.graph.traversal import toposort
from scipy import linalg, signal, stats

import pysbm
from pysbm.calibration import Recipe, adopt, recipe_of, residual_variance
from pysbm.calibration.density import Density
from pysbm.calibration.held_out import score_held_out
from pysbm.calibration.residuals import fit_coefficients, log_density, terms
from pysbm.calibration.stages import first_stage
from pysbm.errors import PysbmError
from pysbm.tables.seasons import climatology, day_index
from tests.calibration.helpers import K, at_typical, decay, likelihood_terms, table, unfitted

TIMES = np.array([1.0, 2, 3, 4, 7, 8, 9, 30, 31, 33, 34, 35])
VALUES = 10 * np.exp(-0.1 * TIMES) + np.random.default_rng(0).normal(0, 0.5, len(TIMES))
USUAL = {"ar_1": 1.2, "ar_2": -0.25, "ma_1": -0.5}
WETLAND = {"family": "laplace", "arma": [2, 1], "seasonal": True}


def calibrated(rows, errors, priors=None, **fixed):
    return decay()(pysbm.Data(rows), initial={"C": 10}, errors=errors, fixed=fixed, priors=priors)


def covariance(ar, ma, times):
    response = signal.lfilter([1, *ma], [1, *np.negative(ar)], np.eye(1, 3000)[0])
    by_lag = [response[lag:] @ response[: 3000 - lag] for lag in range(int(times.max()) + 1)]
    return linalg.toeplitz(by_lag)[np.ix_(*[times.astype(int)] * 2)]


def given_all(model):
    recipe, values = recipe_of(model), model.calibration.population
    return at_typical(model, terms(recipe, model["expected"], values, recipe.kept | True))


def seasons(years=2, seed=0):
    rng = np.random.default_rng(seed)
    dates = pd.date_range("2019-01-01", periods=365 * years)
    values = 5 + 4 * np.sin(np.arange(len(dates)) / 58) + rng.normal(size=len(dates))
    return table(dates, values)[rng.random(len(dates)) < 0.3]


@pytest.mark.parametrize(
    ("ar", "ma"),
    [([1.2, -0.25], [-0.5]), ([], [0.6, 0.3]), ([0.0, 0.7], []), ([0.5], [0.4, -0.2, 0.3])],
)
def test_gaussian_terms_add_up_to_the_dense_normal_density(ar, ma):
    fixed = {f"{p}_{i + 1}": v for p, own in (("ar", ar), ("ma", ma)) for i, v in enumerate(own)}
    rows = pd.concat([table(TIMES, VALUES + shift, replicate=shift) for shift in (0, 1)])
    recipe = recipe_of(calibrated(rows, {"arma": [len(ar), len(ma)]}, sigma=0.4, **fixed))
    rows = recipe.observations
    model = recipe.replace(held_out=rows.index[[0, 5, 6, 15]]).build()
    dense = linalg.block_diag(*[0.4**2 * covariance(ar, ma, TIMES)] * 2)
    errors = (rows["value"] - 10 * np.exp(-0.1 * rows["time"])).to_numpy()

    kept = recipe_of(model).kept
    wanted = stats.multivariate_normal(cov=dense[np.ix_(kept, kept)]).logpdf(errors[kept])
    assert likelihood_terms(model).sum() == pytest.approx(wanted, rel=1e-12)
    everything = given_all(model)
    assert everything.sum() == pytest.approx(stats.multivariate_normal(cov=dense).logpdf(errors))


def test_an_unbroken_run_has_laplace_innovations():
    times = np.arange(1.0, 9)
    errors = VALUES[:8] - 10 * np.exp(-0.1 * times)
    model = calibrated(
        table(times, VALUES[:8]), {"family": "laplace", "arma": [1, 0]}, sigma=0.4, ar_1=0.8
    )
    wanted = stats.laplace(scale=0.4 / np.sqrt(2)).logpdf(errors[1:] - 0.8 * errors[:-1])
    np.testing.assert_allclose(likelihood_terms(model)[1:], wanted, atol=2e-3)


def test_the_seasonal_scale_never_sees_held_out_values():
    rows = seasons()
    recipe = recipe_of(
        calibrated(
            rows, {"seasonal": True, "autocorrelation": False}, k=0, sigma=0.3, sigma_seasonal=0.2
        )
    )
    early = (rows["time"] < "2020").to_numpy()
    model = recipe.replace(held_out=recipe.observations.index[~early]).build()
    usual = climatology(rows["time"][early], rows["value"].abs().to_numpy()[early])
    wanted = stats.norm(10, 0.3 + 0.2 * usual[day_index(rows["time"])]).logpdf(rows["value"])
    np.testing.assert_allclose(likelihood_terms(model), wanted * early)
    np.testing.assert_allclose(given_all(model), wanted)


def test_the_compiled_gradient_matches_differences_with_free_coefficients():
    recipe = recipe_of(calibrated(seasons(1), WETLAND | {"arma_fit": "joint"}, k=0.01))
    density = Density(recipe.replace(held_out=recipe.observations.index[20:30]).build())
    point = np.array([-0.3, 0.2, 1.1, -0.4, 0.3])
    differences = [(density(point + s)[0] - density(point - s)[0]) / 2e-6 for s in 1e-6 * np.eye(5)]
    np.testing.assert_allclose(density(point)[1], differences, rtol=1e-5)


def test_any_sampler_is_given_the_coefficients_and_fit_keeps_them_out_of_the_gradient():
    model = calibrated(seasons(1), WETLAND, {"k": K})
    recipe, partials = recipe_of(model), [f"partial_{name}" for name in USUAL]
    assert recipe.plan.parameters.sampled == ["k", "sigma", "sigma_seasonal", *partials]
    assert recipe.in_stages == partials
    assert not recipe.replace(fixed=USUAL).in_stages
    first = first_stage(model)
    gradient = pytensor.grad(first.logp(), first.value_vars)
    parts = {getattr(node.op, "part", None) for node in toposort(gradient)}
    assert parts == {None, "whiten", "errors"}


def test_the_model_as_built_has_the_density_of_correlated_errors():
    model = calibrated(table(TIMES, VALUES), {"arma": [1, 0]}, sigma=0.4)
    errors = VALUES - 10 * np.exp(-0.1 * TIMES)
    wanted = stats.multivariate_normal(cov=0.4**2 * covariance([0.8], [], TIMES)).logpdf(errors)
    [point] = recipe_of(model).plan.parameters.prior.points_of({"partial_ar_1": np.array([0.8])})
    found = model.datalogp.eval({model.value_vars[0]: point}, mode="FAST_COMPILE")
    assert found == pytest.approx(wanted)
    assert not recipe_of(adopt(unfitted(model, 4), model)).in_stages


def test_coefficients_follow_the_kept_rows_and_their_priors():
    rng, days = np.random.default_rng(0), np.arange(2000.0)
    halves = [signal.lfilter([1], [1, -ar], rng.normal(size=1000)) for ar in (0.3, 0.9)]
    recipe = recipe_of(calibrated(table(days, np.concatenate(halves)), {"arma": [1, 0]}))
    whole, rows = fit_coefficients(recipe, 0 * days), recipe.observations.index
    stored = Recipe.from_json(whole.to_json())
    for held_out, ar in ((rows[1000:], 0.3), (rows[:1000], 0.9)):
        fold = fit_coefficients(stored.replace(held_out=held_out), 0 * days)
        assert fold.fixed["partial_ar_1"] == pytest.approx(ar, abs=0.05)
    bound = {"partial_ar_1": {"family": "Uniform", "lower": -1, "upper": 0.5}}
    bounded = fit_coefficients(whole.replace(priors=bound), 0 * days)
    assert bounded.fixed["partial_ar_1"] == pytest.approx(0.5, abs=1e-3)


def test_coefficients_are_recovered_through_gaps():
    rng, days = np.random.default_rng(3), np.arange(20_000)
    errors = signal.lfilter([1, -0.5], [1, -1.2, 0.25], rng.laplace(0, 0.3, len(days)))
    seen = (rng.random(len(days)) < 0.8) & (days % 400 < 330)
    recipe = recipe_of(
        calibrated(table(days, 10 + errors)[seen], {"family": "laplace", "arma": [2, 1]})
    )
    partials = fit_coefficients(recipe, np.full(seen.sum(), 10.0)).fixed
    found = recipe.plan.errors["C"].chains.coefficients(partials)
    assert found == pytest.approx(list(USUAL.values()), abs=0.06)


def test_predicted_errors_have_the_covariance_of_the_process():
    model = calibrated(
        table(TIMES, VALUES), {"family": "laplace", "arma": [2, 1]}, {"k": K}, sigma=0.4, **USUAL
    )
    fit, wanted = unfitted(model, draws=4000), 0.4**2 * covariance([1.2, -0.25], [-0.5], TIMES)
    errors = (fit["posterior_predictive"]["y"] - fit["posterior"]["expected"]).values[0]
    np.testing.assert_allclose(np.cov(errors.T), wanted, atol=0.1 * wanted.max())
    np.testing.assert_allclose(residual_variance(fit), wanted.max())
    assert fit["log_likelihood"].attrs["pointwise"] == "sequential"
    levels = pysbm.predict(fit, TIMES + 50, draws=4000, random_seed=1)["C"].values.squeeze()
    np.testing.assert_allclose(np.cov((levels[2] - levels[1]).T), wanted, atol=0.1 * wanted.max())


def test_stored_draws_are_scored_again_without_the_model():
    recipe = recipe_of(calibrated(seasons(), WETLAND, {"k": K}, **USUAL))
    recipe = recipe.replace(held_out=recipe.observations.index[-30:])
    fit = unfitted(recipe.build(), draws=4)
    draws = {name: values.values[0] for name, values in fit["posterior"].items()}
    again = log_density(recipe, draws["expected"], draws)
    np.testing.assert_allclose(again, fit["log_likelihood"]["y"][0])
    joint = log_density(recipe, draws["expected"], draws, recipe.kept | True)
    np.testing.assert_allclose(score_held_out(fit)["log_density"], joint[:, -30:])


@pytest.mark.parametrize(
    ("times", "errors", "fixed", "message"),
    [
        (TIMES**1.3, {"arma": [1, 1]}, {}, "regular grid"),
        (TIMES, {"arma": 2}, {}, "orders p and q"),
        (TIMES, {"arma": [2, 1]}, {"ar_1": 0.5}, "Fix all"),
        (TIMES, {"arma": [1, 0]}, {"ar_1": 1.0}, "without limit"),
        (TIMES, {"arma": [1, 0], "priors": {"ar_1": K}}, {}, "partial_ar_1"),
        (TIMES, {"arma": [1, 0], "autocorrelation": True}, {}, "not both"),
        (TIMES, {"arma_fit": "joint"}, {}, "no effect without arma"),
    ],
)
def test_what_is_no_stationary_process_on_a_grid_is_refused(times, errors, fixed, message):
    with pytest.raises(PysbmError, match=message):
        calibrated(table(times, VALUES), errors, **fixed)
