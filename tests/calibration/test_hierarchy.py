import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pysbm
from pysbm.calibration.centring import recentred
from pysbm.calibration.draws import evaluate_draws
from pysbm.errors import PysbmError
from tests.calibration.helpers import K, decay, table, unfitted

SITES = pd.DataFrame(
    {"site": list("abcde"), "region": list("nnnss"), "clay": [10.5, 20, 25, 40, 54.5]}
)
ROWS = pd.concat([table([1.0, 2.0, 3.0], site=site, sd=1.0) for site in SITES["site"]])


def varied(vary, rows=ROWS, **settings):
    data = pysbm.Data(rows, sites=SITES[SITES["site"].isin(rows["site"])])
    settings = {"priors": {"k": K}, "initial": {"C": 10}, **settings}
    return decay(time_unit="year")(data, vary={"k": vary}, **settings)


def prior_of(model, draws=4000):
    return (
        pysbm.prior_predictive(model, draws, random_seed=1)["prior"].to_dataset().squeeze("chain")
    )


@pytest.mark.parametrize("resolution", [0, 0.3, 100])
def test_the_samplers_coordinates_leave_the_plain_hierarchical_model(resolution):
    """The density of the coordinates is that of independent effects, times the Jacobian."""
    model = varied({"by": ["region/site", "year"], "covariates": "clay"})
    for effects in model.normal_effects:
        effects.resolution.set_value(resolution)
    terms = ["region", "year", "site"]
    names = ["k_population", "k_slope_clay", *(f"k_sd_{t}" for t in terms)]
    outputs = model.replace_rvs_by_values(
        [model[n] for n in names + [f"k_effect_{t}" for t in terms]]
    )
    sizes = [value.type.shape[0] for value in model.value_vars]

    point, step = np.random.default_rng(1).normal(0, 0.5, sum(sizes)), 1e-6
    points = point + np.vstack([0 * point, step * np.eye(len(point))])
    parts = dict(
        zip(model.value_vars, np.split(points, np.cumsum(sizes)[:-1], axis=1), strict=True)
    )
    log_density, *values = evaluate_draws([model.varlogp, *outputs], parts)
    natural = np.column_stack(values)
    _, log_jacobian = np.linalg.slogdet((natural[1:] - natural[0]) / step)

    k, slope, *rest = (value[0] for value in values)
    wanted = stats.lognorm(0.5, 0, np.exp(-2)).logpdf(k) + stats.norm(0, 0.5).logpdf(slope)
    for sd, effects in zip(rest[:3], rest[3:], strict=True):
        wanted += (
            stats.t(4, 0, 0.5).logpdf(sd) + np.log(2) + stats.norm(0, sd).logpdf(effects).sum()
        )
    assert log_density[0] == pytest.approx(wanted + log_jacobian, abs=1e-4)


def test_prior_draws_have_independent_effects_about_the_population_value():
    prior = prior_of(varied("region/site", fixed={"k_sd_site": 0.3, "k_sd_region": 0.2}))
    assert stats.kstest(np.log(prior["k_population"]), stats.norm(-2, 0.5).cdf).pvalue > 0.01
    same_region = SITES["region"].to_numpy() == SITES["region"].to_numpy()[:, None]
    departures = np.log(prior["k"] / prior["k_population"])
    np.testing.assert_allclose(
        np.cov(departures.T), 0.09 * np.eye(5) + 0.04 * same_region, atol=0.01
    )


@pytest.mark.parametrize("resolved", [False, True])
def test_recentring_follows_the_data_and_leaves_the_draws_meaning_the_same(resolved):
    model = varied("site")
    fit, [effects] = unfitted(model, 2000), model.normal_effects
    posterior, own = fit["posterior"].to_dataset(), effects.resolution.get_value()
    free = {rv: posterior[rv.name].values[0] for rv in model.free_RVs}
    if resolved:
        values, *others = effects.draws(free)
        pinned = np.random.default_rng(1).normal(0.3, 0.001, values.shape)
        fit["posterior"][effects.raw.name].values[0] = effects.to_raw((pinned, *others), own)[0]

    with recentred(model, fit) as restore:
        assert (effects.resolution.get_value() < own) == resolved
        [meant] = evaluate_draws([model["k"]], free)
        restored = restore(posterior)
    assert effects.resolution.get_value() == own
    free = {rv: restored[rv.name].values[0] for rv in model.free_RVs}
    np.testing.assert_allclose(evaluate_draws([model["k"]], free)[0], meant)


def test_a_slope_is_per_standard_deviation_of_its_covariate():
    prior = prior_of(varied({"covariates": ["clay"]}), 10)
    wanted = prior["k_slope_clay"].values[:, None] * stats.zscore(SITES["clay"].to_numpy())
    np.testing.assert_allclose(np.log(prior["k"] / prior["k_population"]), wanted)


def test_a_yearly_parameter_changes_inside_one_continuous_run():
    prior = prior_of(varied(("site", "year")), 10)
    assert prior["k"].dims == ("draw", "site", "year")
    assert prior["year"].values.tolist() == [1, 2, 3]
    wanted = 10 * np.exp(-prior["k"].cumsum("year").values.reshape(10, -1))
    np.testing.assert_allclose(prior["expected"], wanted, rtol=1e-6)


def test_sites_with_different_years_are_labelled_by_pair():
    rows = table([1.0, 2.0], site=["a", "b"])
    assert prior_of(varied("site:year", rows), 5)["site_year"].values.tolist() == [
        "a:1",
        "b:1",
        "b:2",
    ]


def test_every_group_stays_within_the_bounds():
    bounded = {"k": {"family": "Uniform", "lower": 0.1, "upper": 0.2}}
    k = prior_of(varied("site", priors=bounded, fixed={"k_sd_site": 3}), 200)["k"]
    assert 0.1 < k.min() < 0.101
    assert 0.199 < k.max() < 0.2


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("regoin", "Did you mean 'region'"),
        ("clay", "holds measurements"),
        ({"covariates": ["region"]}, "Unknown covariate"),
        ({"by": "site", "slope": K}, "no effect"),
    ],
)
def test_a_variation_that_makes_no_sense_is_refused(vary, message):
    with pytest.raises(PysbmError, match=message):
        varied(vary)
