import arviz as az
import numpy as np
import pytest

from pysbm.diagnostics import diagnose, parameter_table
from pysbm.errors import FitError


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_rhat_and_ess_are_those_of_arviz_for_each_labelled_element():
    fit = az.from_dict(
        {"posterior": {"k": noise(4, 500, 2)}}, coords={"site": ["n", "s"]}, dims={"k": ["site"]}
    )
    diagnosis = diagnose(fit)
    assert list(diagnosis.table.index) == ["k[n]", "k[s]"]
    np.testing.assert_array_equal(diagnosis.table["rhat"], az.rhat(fit)["k"])
    np.testing.assert_array_equal(diagnosis.table["ess"], az.ess(fit)["k"])
    assert diagnosis.converged
    assert "no divergences" in str(diagnosis)


def test_chains_that_disagree_are_named():
    apart = noise(4, 500) + np.array([[0], [0], [0], [3]])
    diagnosis = diagnose(az.from_dict({"posterior": {"k": noise(4, 500), "q10": apart}}))
    assert not diagnosis.converged
    assert "disagree about q10" in str(diagnosis)


def test_a_single_chain_that_drifts_has_not_converged():
    steady = noise(1, 2001)
    assert diagnose(az.from_dict({"posterior": {"k": steady}})).converged
    drifting = steady + np.linspace(0, 3, 2001)
    assert diagnose(az.from_dict({"posterior": {"k": drifting}})).max_rhat > 1.1


@pytest.mark.parametrize(("divergences", "converged"), [(1, True), (2, False)])
def test_fewer_than_one_in_two_thousand_transitions_may_diverge(divergences, converged):
    diverging = np.arange(4000).reshape(4, 1000) < divergences
    groups = {"posterior": {"k": noise(4, 1000)}, "sample_stats": {"diverging": diverging}}
    diagnosis = diagnose(az.from_dict(groups))
    assert (diagnosis.divergences, diagnosis.converged) == (divergences, converged)


def test_a_constant_does_not_count_but_a_fit_that_never_moved_fails():
    constant = np.full((4, 500), 0.3)
    assert diagnose(az.from_dict({"posterior": {"k": noise(4, 500), "c": constant}})).converged
    assert "never moved" in str(diagnose(az.from_dict({"posterior": {"c": constant}})))


def test_the_parameter_table_is_unrounded_and_leaves_out_fitted_curves():
    k, prior = noise(2, 300), noise(1, 200, seed=1)
    groups = {
        "posterior": {"k": k, "curve": noise(2, 300, 3)},
        "prior": {"k": prior},
        "observed_data": {"y": np.ones(3)},
    }
    fit = az.from_dict(groups, dims={"curve": ["time"], "y": ["time"]})
    (row,) = parameter_table(fit).itertuples()
    assert (row.parameter, row.mean, row.sd) == ("k", k.mean(), k.std(ddof=1))
    assert (row.q95, row.prior_mean) == (np.quantile(k, 0.95), prior.mean())


def test_what_is_not_a_fit_is_refused():
    with pytest.raises(FitError, match="str, not a fit"):
        diagnose("awb.nc")
    with pytest.raises(FitError, match="no posterior"):
        diagnose(az.from_dict({"prior": {"k": noise(1, 10)}}))
