import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm.calibration import recipe_of
from pysbm.errors import PysbmError
from tests.calibration.helpers import K, at_typical, decay, series, table

TREATMENTS = pd.DataFrame({"time": 0, "series": ["control", "fed"], "u": [1.0, 2.0]})


def test_a_measured_stock_sets_the_input_and_the_pools():
    data = pysbm.Data(table([5.0], variable="soc"), {"u": 1.0})
    model = series()(data, initial={"method": "steady", "stock": {"soc": 36}})
    assert at_typical(model, "initial_input") == pytest.approx(3)
    assert at_typical(model, "expected") == pytest.approx(36)
    pools = pysbm.Data(table(0.0, variable=["fast", "slow"]), {"u": 1.0})
    model = series()(pools, initial={"stock": {"soc": 36}})
    np.testing.assert_allclose(at_typical(model, "expected"), [6, 30])


@pytest.mark.parametrize("sites", [None, pd.DataFrame({"site": ["a", "b"], "soc": [36.0, 72.0]})])
def test_a_stock_that_sets_the_start_is_not_scored_again(sites):
    rows = table([0, 5, 0, 5], [36, 35, 72, 70], "soc", site=list("aabb"))
    model = series()(pysbm.Data(rows, {"u": 1.0}, sites=sites), initial={"stock": "soc"})
    assert recipe_of(model).observations["value"].tolist() == [35, 70]
    np.testing.assert_allclose(at_typical(model, "initial_input"), [3, 6])


@pytest.mark.parametrize(("shared", "starts"), [(True, [15, 15]), (False, [10, 20])])
def test_treatments_share_an_observed_start_unless_told_otherwise(shared, starts):
    rows = table([0, 5, 0, 5], [10, 1, 20, 1], series=list("aabb"))
    model = decay()(pysbm.Data(rows), initial={"C": "observed", "shared": shared})
    np.testing.assert_allclose(at_typical(model, "expected"), np.exp(-0.5) * np.array(starts))


def test_the_sites_table_fixes_parameters_and_pools_by_name():
    sites = pd.DataFrame({"site": ["a", "b"], "k": [0.1, 0.2], "initial_C": [10.0, 20.0]})
    model = decay()(pysbm.Data(table(5.0, site=["a", "b"]), sites=sites))
    np.testing.assert_allclose(at_typical(model, "expected"), [10 / np.e**0.5, 20 / np.e])


def test_a_pool_cannot_be_set_in_two_places():
    data = pysbm.Data(table([5.0], site="a"), sites={"site": ["a"], "initial_C": [10.0]})
    with pytest.raises(PysbmError, match="set both"):
        decay()(data, initial={"C": 5})


def test_without_a_start_the_soil_is_at_rest():
    model = decay()(pysbm.Data(table([0.0, 50.0]), {"u": 2.0}))
    np.testing.assert_allclose(at_typical(model, "expected"), 20)


@pytest.mark.parametrize(
    ("tables", "initial"),
    [({}, {"method": "steady", "series": "control"}), ({"spinup": {"u": 1.0}}, "steady")],
)
def test_treatments_start_from_one_steady_state(tables, initial):
    data = pysbm.Data(table([0.0, 10.0], series="fed"), TREATMENTS, **tables)
    model = decay()(data, initial=initial)
    np.testing.assert_allclose(at_typical(model, "expected"), [10, 20 - 10 / np.e])


def test_a_steady_start_without_inputs_is_refused():
    with pytest.raises(PysbmError, match="No carbon enters"):
        decay()(pysbm.Data(table([1.0])))


def test_a_control_sets_the_start_by_default():
    streams = {"C": {"control": "control"}}
    model = decay()(pysbm.Data(table([0.0, 10.0], series="fed"), TREATMENTS, streams=streams))
    np.testing.assert_allclose(at_typical(model, "expected"), [1, 2 - 1 / np.e])


def test_treatments_never_start_adapted_to_their_treatment_by_accident():
    data = pysbm.Data(table(0.0, series=["control", "fed"]), TREATMENTS)
    with pytest.raises(PysbmError, match="adapted to its own treatment"):
        decay()(data)
    model = decay()(data, initial={"shared": False})
    np.testing.assert_allclose(at_typical(model, "expected"), [10, 20])


def test_series_that_differ_in_a_parameter_still_share_their_start():
    data = pysbm.Data(table(0.0, series=["control", "tilled"]), {"u": 1.0})
    model = decay()(data, priors={"k": K}, vary={"k": "series"}, initial={"series": "control"})
    prior = pysbm.prior_predictive(model, 20, random_seed=1)["prior"]
    start = 1 / prior["k"].sel(series="control").values[..., None]
    np.testing.assert_allclose(prior["expected"] / start, 1)


@pytest.mark.parametrize("initial", ["periodic", {"cycles": 40, "C": 0}])
def test_a_periodic_start_is_what_a_long_spin_up_reaches(initial):
    data = pysbm.Data(table([0.0]), {"u": 0.0}, spinup={"time": [0, 5], "u": [2.0, 0.0]})
    kept = np.exp(-0.5)
    wanted = 20 * (1 - kept) * kept / (1 - kept**2)
    assert at_typical(decay()(data, initial=initial), "expected") == pytest.approx(wanted)


def test_shares_of_a_total_are_uniform_on_the_simplex():
    model = series()
    model.flux(model.pool("passive"), None, 0.0)
    built = model(pysbm.Data(table([0.0], variable="passive")), initial={"total": 30})
    prior = pysbm.prior_predictive(built, 3000, random_seed=1)["prior"]
    pools = np.stack(
        [prior[f"initial_{pool}"].values.ravel() for pool in ("fast", "slow", "passive")]
    )
    np.testing.assert_allclose(pools.sum(axis=0), 30)
    np.testing.assert_allclose(pools.mean(axis=1), 10, rtol=0.04)
    np.testing.assert_allclose(prior["expected"].values.ravel(), pools[2])


def test_an_estimated_pool_cannot_be_negative():
    model = decay()(
        pysbm.Data(table([0.0])), initial={"C": {"family": "Normal", "mu": 0, "sigma": 1}}
    )
    prior = pysbm.prior_predictive(model, 100, random_seed=1)["prior"]
    assert prior["initial_C"].min() > 0
    np.testing.assert_allclose(prior["expected"].values.ravel(), prior["initial_C"].values.ravel())


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        ({"fast": 1}, "No starting value for 'slow'"),
        ({"fast": -1, "slow": 1}, "out of bounds"),
        ("stedy", "Did you mean 'steady'"),
        ({"method": "steady", "total": 3}, "makes no use of 'total'"),
        ({"total": 3, "shares": {"fast": 1.2}}, "out of bounds"),
        ({"total": "carbn"}, "Unknown site property or variable"),
        ({"stock": "soc"}, "observation at the start"),
    ],
)
def test_a_start_that_cannot_be_used_is_refused(initial, message):
    with pytest.raises(PysbmError, match=message):
        series()(pysbm.Data(table([5.0], variable="soc"), {"u": 1.0}), initial=initial)


def with_inert():
    model = pysbm.SoilModel("with inert", time_unit="year")
    active, inert = model.pool("active"), model.pool("inert")
    model.flux(None, active, model.driver("u"))
    model.flux(active, None, 0.1 * active)
    model.output("soc", active + inert)
    return model


@pytest.mark.parametrize(
    ("initial", "pools"),
    [
        ({"inert": 3}, [10, 3]),
        ({"method": "periodic", "inert": 3}, [10, 3]),
        ({"inert": pysbm.Prior("Uniform", lower=2, upper=6)}, [10, 4]),
        ({"stock": {"soc": 36}, "inert": 3}, [33, 3]),
    ],
)
def test_an_inert_pool_keeps_its_value_in_a_computed_start(initial, pools):
    data = pysbm.Data(table(5.0, variable=["active", "inert"]), {"u": 1.0})
    np.testing.assert_allclose(at_typical(with_inert()(data, initial=initial), "expected"), pools)


@pytest.mark.parametrize(
    ("initial", "message"),
    [
        ("steady", "Nothing enters or leaves 'inert'"),
        ({"method": "steady", "inert": 3, "active": 5}, "makes no use of 'active'"),
    ],
)
def test_a_computed_start_takes_the_inert_pools_and_no_others(initial, message):
    with pytest.raises(PysbmError, match=message):
        with_inert()(pysbm.Data(table([5.0], variable="soc"), {"u": 1.0}), initial=initial)


@pytest.mark.parametrize("deficit", [-20, pysbm.Prior("Uniform", lower=-30, upper=-10)])
def test_a_state_that_is_not_mass_may_start_negative_and_shares_no_total(deficit):
    model = decay()
    model.change(model.state("deficit"), 1)
    data = pysbm.Data(table(5.0, variable=["C", "deficit"]))
    expected = at_typical(model(data, initial={"total": 10, "deficit": deficit}), "expected")
    np.testing.assert_allclose(expected, [10 * np.exp(-0.5), -15])
    with pytest.raises(PysbmError, match="No starting value for 'deficit'"):
        model(data, initial={"total": 10})
    with pytest.raises(PysbmError, match="initial_C = -1 is out of bounds"):
        model(data, initial={"C": -1, "deficit": deficit})


def test_a_stock_without_inputs_asks_where_carbon_enters():
    with pytest.raises(PysbmError, match="spin-up drivers.*depends on 'u'"):
        series()(pysbm.Data(table([5.0], variable="soc")), initial={"stock": {"soc": 36}})


def test_replicates_whose_mean_is_the_start_cannot_share_an_offset():
    rows = [table([0.0, 5.0], 9.0 + n, site=s, replicate=n) for s in "ab" for n in range(3)]
    errors = {"replicate_effects": "offset"}
    model = decay()(pysbm.Data(pd.concat(rows)), initial={"C": "observed"}, errors=errors)
    prior = pysbm.prior_predictive(model, 5, random_seed=1)["prior"]
    by_site = prior["expected"].values.reshape(5, 2, 3)
    np.testing.assert_allclose(by_site.mean(axis=2), 10 * np.exp(-0.5))
    assert by_site.std(axis=2).min() > 0
