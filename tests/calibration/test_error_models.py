import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pysbm
from pysbm.calibration import pointwise_log_likelihood, recipe_of, residual_variance
from pysbm.errors import PysbmError
from tests.calibration.helpers import K, at_typical, decay, likelihood_terms, table, unfitted

TIMES = np.array([1.0, 2.0, 3.0, 7.0, 8.5, 20.0])
MEAN = 10 * np.exp(-0.1 * TIMES)
VALUES = MEAN * np.array([1.1, 0.9, 1.2, 0.8, 1.05, 1.3])
SD = np.linspace(0.2, 0.7, 6)


def calibrated(rows, errors=None, **fixed):
    return decay()(pysbm.Data(rows), initial={"C": 10}, errors=errors, fixed=fixed)


def test_a_missing_observation_is_dropped_and_a_known_sd_adds_no_parameter():
    rows = table([1, 2, 3], [1.0, np.nan, 4.0], variable="level", sd=0.5)
    drivers = {"time": [0, 1, 2, 3], "u": [0, 1.5, 2, 3]}
    data = pysbm.Data(rows, drivers, streams={"level": {"output": "u"}})
    model = decay()(data, initial={"C": 1})
    terms = likelihood_terms(model)
    assert len(terms) == 2
    assert terms.sum() == pytest.approx(-2.951583, abs=1e-6)
    assert not model.free_RVs


@pytest.mark.parametrize(
    ("errors", "fixed", "law"),
    [
        ({}, {}, stats.norm(MEAN, SD)),
        ({"sd": "ignore"}, {"sigma": 0.3}, stats.norm(MEAN, 0.3)),
        ({"sd": "plus"}, {"sigma": 0.3}, stats.norm(MEAN, np.hypot(SD, 0.3))),
        (
            {"proportional": True},
            {"sigma_relative": 0.1},
            stats.norm(MEAN, np.hypot(SD, MEAN / 10)),
        ),
        ({"family": "lognormal", "sd": "ignore"}, {"sigma": 0.3}, stats.lognorm(0.3, 0, MEAN)),
        ("lognormal", {}, stats.lognorm(np.sqrt(np.log1p((SD / VALUES) ** 2)), 0, MEAN)),
        ({"C": {"family": "student_t"}}, {"nu": 5}, stats.t(5, MEAN, SD)),
        ("laplace", {}, stats.laplace(MEAN, SD / np.sqrt(2))),
    ],
)
def test_each_family_gives_the_density_of_the_value_as_measured(errors, fixed, law):
    rows = table(TIMES, VALUES, sd=SD)
    model = calibrated(rows, errors, **fixed)
    np.testing.assert_allclose(likelihood_terms(model), law.logpdf(VALUES), rtol=1e-8)

    # The same law makes the predictions.
    tight = {"k": {"family": "Normal", "mu": 0.1, "sigma": 1e-9}}
    fit = unfitted(recipe_of(model).replace(priors=tight).build(), draws=500)
    probabilities = law.cdf(fit["posterior_predictive"]["y"].values)
    assert stats.kstest(probabilities.ravel(), "uniform").pvalue > 0.001
    np.testing.assert_allclose(residual_variance(fit), law.var().mean(), rtol=1e-5)


def test_sigma_serves_only_the_rows_that_lack_an_sd():
    model = calibrated(table(TIMES[:2], VALUES[:2], sd=[0.2, np.nan]), sigma=0.9)
    wanted = stats.norm(MEAN[:2], [0.2, 0.9]).logpdf(VALUES[:2])
    np.testing.assert_allclose(likelihood_terms(model), wanted)


@pytest.mark.parametrize("held_out", [[], [2, 3], [0, 5, 6]])
def test_autocorrelation_at_irregular_times_is_the_multivariate_normal(held_out):
    rows = pd.concat(
        [table(TIMES, VALUES * f, sd=SD, replicate=r) for r, f in [("a", 1), ("b", 0.9)]]
    )
    recipe = recipe_of(calibrated(rows, {"autocorrelation": True}, rho=0.7))
    rows = recipe.observations
    model = recipe.replace(held_out=rows.index[held_out]).build()

    time, sd, replicate = (rows[column].to_numpy() for column in ("time", "sd", "replicate"))
    lags = np.abs(time - time[:, None]) / np.median(np.diff(TIMES))
    covariance = np.outer(sd, sd) * 0.7**lags * (replicate == replicate[:, None])
    residual = rows["value"].to_numpy() - 10 * np.exp(-0.1 * time)

    def joint(places):
        places = sorted(places)
        return stats.multivariate_normal(cov=covariance[np.ix_(places, places)]).logpdf(
            residual[places]
        )

    kept = set(range(len(rows))) - set(held_out)
    assert likelihood_terms(model).sum() == pytest.approx(joint(kept))
    left_out = [joint(kept | {i}) - joint(kept - {i}) for i in range(len(rows))]
    np.testing.assert_allclose(at_typical(model, pointwise_log_likelihood(model)), left_out)


def test_predicted_errors_are_correlated_within_a_replicate_only():
    rows = pd.concat([table(TIMES, VALUES, sd=1.0, replicate=r) for r in "ab"])
    settings = {"errors": {"autocorrelation": True}, "fixed": {"rho": 0.7}, "priors": {"k": K}}
    fit = unfitted(decay()(pysbm.Data(rows), initial={"C": 10}, **settings), draws=3000)
    errors = (fit["posterior_predictive"]["y"] - fit["posterior"]["expected"]).values[0]
    time, replicate = (pysbm.fitted(fit)[column].to_numpy() for column in ("time", "replicate"))
    wanted = 0.7 ** (np.abs(time - time[:, None]) / 1.5) * (replicate == replicate[:, None])
    np.testing.assert_allclose(np.cov(errors.T), wanted, atol=0.08)
    assert fit["log_likelihood"].attrs == {"correlated": 1, "pointwise": "leave-one-out"}


def test_correlated_errors_that_are_not_gaussian_are_marked_as_sequential():
    errors = {"family": "laplace", "autocorrelation": True}
    fit = unfitted(calibrated(table(TIMES, VALUES), errors), draws=5)
    assert fit["log_likelihood"].attrs["pointwise"] == "sequential"


@pytest.mark.parametrize(("count", "correlated"), [(49, False), (50, True)])
def test_a_long_series_has_correlated_errors_by_default(count, correlated):
    assert ("rho" in calibrated(table(np.arange(count) + 1.0)).named_vars) == correlated


def test_default_priors_follow_the_size_of_the_data():
    small, large = (at_typical(calibrated(table(TIMES, VALUES * f)), "sigma") for f in (1, 1e6))
    assert large == pytest.approx(1e6 * small)


@pytest.mark.parametrize("kind", ["offset", "factor"])
def test_a_replicate_keeps_its_effect_through_time(kind):
    rows = pd.concat([table(TIMES, VALUES, replicate=r) for r in "abc"])
    model = calibrated(rows, {"replicate_effects": kind}, sigma_replicate=0.4)
    fit = unfitted(model, draws=400)
    rows, posterior = pysbm.fitted(fit), fit["posterior"]
    effects = posterior["replicate_effect"].sel(replicate=rows["replicate"].to_numpy()).values
    mean = 10 * np.exp(-0.1 * rows["time"].to_numpy())
    wanted = mean + effects if kind == "offset" else mean * np.exp(effects)
    np.testing.assert_allclose(posterior["expected"], wanted)
    assert effects.std() == pytest.approx(0.4, rel=0.1)


def test_streams_have_their_own_errors_and_settings_override_pinned_ones():
    rows = pd.concat([table(TIMES, VALUES), table(TIMES[:2], [0.9, 0.8], "respiration")])
    data = pysbm.Data(rows, streams={"C": {"errors": {"family": "laplace"}}})
    fixed = {"sigma_C": 0.5, "sigma_respiration": 0.2}
    model = decay()(data, initial={"C": 10}, fixed=fixed, errors={"C": "normal"})
    wanted = [
        *stats.norm(MEAN, 0.5).logpdf(VALUES),
        *stats.norm(MEAN[:2] / 10, 0.2).logpdf([0.9, 0.8]),
    ]
    np.testing.assert_allclose(likelihood_terms(model), wanted)


@pytest.mark.parametrize("errors", [{}, {"family": "lognormal"}, {"autocorrelation": True}])
def test_a_failed_solve_has_a_log_density_of_minus_infinity(errors):
    model = pysbm.SoilModel("root", time_unit="day")
    carbon = model.pool("C", initial=10.0)
    model.flux(carbon, None, (1.5 - model.parameter("k", 2.0)) ** 0.5 * carbon)
    terms = likelihood_terms(model(pysbm.Data(table(TIMES, VALUES)), errors=errors))
    assert (terms == -np.inf).all()


@pytest.mark.parametrize(
    ("columns", "errors", "message"),
    [
        ({}, {"family": "gauss"}, "Choose from: normal"),
        ({}, {"famly": "normal"}, "Did you mean 'family'"),
        ({}, {"sd": "known"}, "needs an sd column"),
        ({"sd": 0.5}, {"priors": {"sigma": K}}, "Unknown error parameter 'sigma'"),
        ({"value": -1.0}, "lognormal", "need positive values"),
        ({}, {"replicate_effects": "factor"}, "more than one replicate"),
    ],
)
def test_settings_that_cannot_apply_are_refused(columns, errors, message):
    with pytest.raises(PysbmError, match=message):
        calibrated(table(TIMES, **columns), errors)
