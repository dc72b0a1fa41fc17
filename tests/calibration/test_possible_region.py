import numpy as np
import pandas as pd
import pymc as pm
import pytest
import sympy
from scipy import stats

import pysbm
from pysbm.calibration import recipe_of
from pysbm.calibration.draws import evaluate_draws
from pysbm.errors import ModelError
from tests.calibration.helpers import K, series, table

UNIFORM = {"family": "Uniform", "lower": 0, "upper": 1}
DATA = pysbm.Data(table([1.0, 2.0], sd=1.0))


def bounded(lower=None, upper=None, **settings):
    """A model in which ``c`` is bounded by functions of ``a`` and ``b``."""
    model = pysbm.SoilModel("bounded", time_unit="day")
    a, b = (model.parameter(name, prior=UNIFORM) for name in "ab")
    c = model.parameter(
        "c", prior=UNIFORM, lower=lower and lower(a, b), upper=upper and upper(a, b)
    )
    carbon = model.pool("C", initial=1.0)
    model.flux(carbon, None, (a + b + c) * carbon)
    return model(DATA, **settings)


def weighted_points(model, count=2**14):
    """Importance-sample the density that samplers see, over the whole unconstrained space."""
    [value], proposal = model.value_vars, stats.t(4, scale=1.5)
    points = proposal.ppf(stats.qmc.Sobol(value.type.shape[0], rng=1).random(count))
    names = list(model.coords["parameter"])
    outputs = [model.varlogp, *model.replace_rvs_by_values([model[name] for name in names])]
    log_density, *values = evaluate_draws(outputs, {value: points})
    weights = np.exp(log_density - proposal.logpdf(points).sum(axis=1)) / count
    return weights, dict(zip(names, values, strict=True))


REGIONS = {
    "ordered": ({"lower": lambda a, b: a}, {"a": 1 / 3, "c": 2 / 3}),
    "simplex": ({"upper": lambda a, b: 1 - a - b}, {"a": 1 / 4, "b": 1 / 4, "c": 1 / 4}),
    "fixed below": ({"upper": lambda a, b: 1 - a - b, "fixed": {"c": 0.4}}, {"a": 0.2, "b": 0.2}),
    "fixed bound": ({"lower": lambda a, b: a, "fixed": {"a": 0.6}}, {"c": 0.8}),
    "solved ratio": ({"lower": lambda a, b: a / b, "fixed": {"c": 0.5}}, {"a": 1 / 6, "b": 2 / 3}),
}


@pytest.mark.parametrize("region", REGIONS)
def test_the_restricted_prior_is_normalised_and_has_no_impossible_point(region):
    settings, means = REGIONS[region]
    model = bounded(**settings)
    weights, values = weighted_points(model)
    assert weights.sum() == pytest.approx(1, abs=0.01)
    assert np.mean(weights > 0) > 0.999
    prior = pysbm.prior_predictive(model, 4000, random_seed=1)["prior"]
    for name, mean in means.items():
        assert weights @ values[name] == pytest.approx(mean, abs=0.01)
        assert prior[name].mean() == pytest.approx(mean, abs=0.015)


def test_a_bound_that_cannot_be_solved_still_gives_the_right_prior():
    model = bounded(lower=lambda a, b: a**2 + b**2, fixed={"c": 1.0})
    weights, values = weighted_points(model)
    assert weights.sum() == pytest.approx(1, abs=0.01)
    assert weights @ values["a"] == pytest.approx(4 / (3 * np.pi), abs=0.01)


def test_pymc_draws_from_the_restricted_prior():
    model = bounded(lower=lambda a, b: a)
    prior = pm.sample_prior_predictive(400, model, var_names=["a", "c"], random_seed=1)["prior"]
    assert (prior["c"] > prior["a"]).all()
    assert stats.kstest(prior["a"].values.ravel(), stats.beta(1, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize("vary", [{"k1": "site"}, {"k2": "site"}, {"k1": "site", "k2": "site"}])
def test_ordered_rates_stay_ordered_at_every_site(vary):
    data = pysbm.Data(table(1.0, variable="soc", site=list("abcd")))
    model = series()(data, priors={"k1": K, "k2": K}, vary=vary, initial={"fast": 1, "slow": 1})
    prior = pysbm.prior_predictive(model, 300, random_seed=1)["prior"]
    assert (prior["k1"] > prior["k2"]).all()
    assert all(prior[name].std("site").median() > 0.005 for name in vary)


def test_a_shared_parameter_respects_a_bound_fixed_per_site():
    sites = pd.DataFrame({"site": ["a", "b"], "k2": [0.05, 0.2]})
    data = pysbm.Data(table(1.0, variable="soc", site=["a", "b"]), sites=sites)
    model = series()(data, priors={"k1": K}, initial={"fast": 1, "slow": 1})
    assert 0.2 < pysbm.prior_predictive(model, 300, random_seed=1)["prior"]["k1"].min() < 0.21


def test_a_sweep_changes_data_but_not_the_graph():
    from pytensor.compile import SharedVariable
    from pytensor.graph.traversal import graph_inputs

    from pysbm.calibration.graph_digest import graph_digest

    def digest(model):
        logp = model.logp()
        shared = [v for v in graph_inputs([logp]) if isinstance(v, SharedVariable)]
        return graph_digest([*model.value_vars, *shared], [logp])

    recipe = recipe_of(bounded(lower=lambda a, b: a * b, fixed={"a": 0.6}))
    changed = recipe.replace(fixed={"a": 0.3}, held_out=recipe.observations.index[:1])
    assert digest(recipe.build()) == digest(changed.build()) is not None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lower": lambda a, b: a, "fixed": {"a": 0.6, "c": 0.5}}, "c = 0.5 is out of bounds"),
        ({"lower": lambda a, b: 1 + a}, "of the prior of a, c is possible"),
        ({"upper": lambda a, b: sympy.Float(0.5), "fixed": {"c": 0.7}}, "out of bounds"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(ModelError, match=message):
        bounded(**settings)
