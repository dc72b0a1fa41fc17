"""What is read from exact draws of posteriors whose faults are known."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

from pysbm.comparison import identifiability
from tests.comparison import three_sites
from tests.comparison.unsampled import drawn, two_layers

RNG = np.random.default_rng(0)
SHAPE = (4, 1000)


def normal(mean=0.0, sd=1.0):
    return RNG.normal(mean, sd, SHAPE)


@pytest.fixture(scope="module")
def found():
    """The data give the product of a rate and a stock, one parameter alone, and one far out."""
    with pm.Model() as model:
        product = pm.LogNormal("rate", 0, 1) * pm.LogNormal("stock", 0, 1)
        means = [pm.math.log(product), pm.Normal("known"), pm.Normal("pushed")]
        pm.Normal("idle")
        pm.Normal("y", pm.math.stack(means), [0.05, 0.1, 1], observed=[0, 0, 8])
    total, gap = normal(0, 0.05), normal(0, 2**0.5)
    posterior = {
        "rate": np.exp((total + gap) / 2),
        "stock": np.exp((total - gap) / 2),
        "known": normal(0, 101**-0.5),
        "pushed": normal(4, 0.5**0.5),
        "idle": normal(),
    }
    return identifiability(az.from_dict({"posterior": posterior}), model)


def test_shrinkage_is_the_share_of_prior_variance_removed(found):
    table = found.parameters.set_index("parameter")
    expected = {"rate": 0.5, "stock": 0.5, "known": 100 / 101, "pushed": 0.5, "idle": 0}
    assert table["shrinkage"].to_dict() == pytest.approx(expected, abs=0.12)
    assert list(table.index[table["scale"] == "log"]) == ["rate", "stock"]


def test_each_parameter_is_put_down_to_the_data_or_the_prior(found):
    table = found.parameters.set_index("parameter")
    assert table["set_by"][["known", "idle", "pushed"]].tolist() == [
        "data",
        "prior",
        "data, against the prior",
    ]
    assert table.loc["known", "prior_sensitivity"] < 0.05 < table.loc["idle", "prior_sensitivity"]
    assert table.loc["idle", "likelihood_sensitivity"] < 0.1
    assert table.loc["pushed", ["prior_sensitivity", "likelihood_sensitivity"]].min() > 0.3


def test_a_rate_and_a_stock_are_known_only_as_their_product(found):
    (row,) = found.combinations.itertuples()
    assert sorted(row.combination.split(" × ")) == ["rate", "stock"]
    assert row.shrinkage == pytest.approx(1 - 0.05**2 / 2, abs=1e-3)
    assert "cannot separate" in str(found)
    assert found.modes.empty


def test_a_sum_of_four_is_found_though_no_pair_correlates_much():
    prior = {name: normal() for name in "abcde"}
    total = sum(prior[name] for name in "abcd")
    posterior = {n: x - 0.2475 * total * (n != "e") for n, x in prior.items()}
    found = identifiability(az.from_dict({"posterior": posterior, "prior": prior}))
    assert sorted(found.combinations["combination"].item().split(" + ")) == list("abcd")


@pytest.mark.parametrize(
    ("prior", "reading"),
    [
        (abs(RNG.standard_t(4, SHAPE)), "data"),
        (abs(normal()), "data"),
        (np.exp(normal()), "data, against the prior"),
    ],
)
def test_a_tiny_error_surprises_only_a_prior_that_vanishes_at_zero(prior, reading):
    groups = {"posterior": {"sigma": normal(1e-3, 1e-4)}, "prior": {"sigma": prior}}
    assert identifiability(az.from_dict(groups)).parameters["set_by"].item() == reading


@pytest.mark.parametrize("stated", [False, True])
def test_persistent_errors_contradict_only_a_prior_that_the_user_gave(stated):
    priors = {"rho": pm.Beta.dist(1, 3)} if stated else {}
    recipe = two_layers({"autocorrelation": True}).replace(priors=priors)
    fit = drawn(recipe, 50)
    fit["posterior"]["rho"][:] = np.linspace(0.88, 0.9, 50)
    found = identifiability(fit).parameters.set_index("parameter")["set_by"]["rho"]
    assert (found == "data, against the prior") == stated


def test_parameters_that_the_prior_ties_together_are_no_finding():
    def tied():
        return {"a": (a := normal()), "b": a + normal(0, 0.1)}

    assert identifiability(az.from_dict({"posterior": tied(), "prior": tied()})).combinations.empty


def test_chains_in_different_modes_are_told_apart():
    swapped = np.array([[0], [1], [0], [0]])
    posterior = {"fast": normal(5, 0.1) - 4 * swapped, "other": normal()}
    found = identifiability(az.from_dict({"posterior": posterior}))
    assert found.modes["chains"].tolist() == ["0, 2, 3", "1"]
    np.testing.assert_allclose(found.modes["fast"], [5, 1], atol=0.02)
    assert "2 different modes" in str(found)
    assert "has not converged" in str(found)


@pytest.mark.parametrize("correlated", [False, True])
def test_three_sites_tell_the_population_as_much_as_theory_says(correlated):
    (row,) = identifiability(three_sites.fit(correlated=correlated)).parameters.itertuples()
    precision = 3 / three_sites.SITE_SD**2 + three_sites.SD**-2
    assert row.shrinkage == pytest.approx(1 - three_sites.SD**-2 / precision, abs=0.03)
    assert row.prior_sensitivity < 0.05
