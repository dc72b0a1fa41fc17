import numpy as np
import pytest

import pysbm
from pysbm.errors import ModelError, SolverError
from pysbm.solvers import Run, Start, Varying
from pysbm.system.expressions import symbol
from pysbm.tables.forcing import Forcing
from tests.solvers.support import CVODES, assert_gradient_matches_differences, decay_model

SEASONS = Forcing(np.array([0.0, 4.0]), 10.0, {"u": np.array([3.0, 0.0])})


def carbon(model, runs, values, start=Start(), solver="auto"):  # noqa: B008
    simulator = model.simulator(pysbm.Solver(solver, rtol=1e-10))
    return simulator.run(runs, values, instants={"C": symbol("C")}, totals={}, start=start)


def test_a_steady_state_uses_the_time_mean_of_drivers():
    drivers = {"time": [0, 1, 2, 3], "u": [8, 0, 0, 0]}
    rest = decay_model().steady_state(drivers=drivers)
    assert (float(rest["C"]), float(rest["respiration"])) == pytest.approx((20, 2))


def test_awb_settles_where_its_closed_form_says_from_far_away():
    guess = {"S": 1e4, "D": 1e-4, "M": 50, "E": 1e-3}
    rest = pysbm.models.awb.steady_state(drivers={"temperature": 283.15}, initial=guess)
    np.testing.assert_allclose([rest[pool] for pool in "SDME"], [100, 0.2, 2, 0.1], rtol=1e-9)


def test_a_pool_that_only_grows_has_no_steady_state():
    with pytest.raises(SolverError, match="no steady or periodic state"):
        decay_model().steady_state({"k": 0}, {"u": 1})


def test_a_pool_whose_outflow_saturates_below_its_input_has_no_periodic_state():
    model = pysbm.SoilModel("runaway")
    fast, slow = model.pool("fast", initial=1), model.pool("slow", initial=100)
    living, warmth = model.pool("living", initial=1), model.driver("warmth")
    uptake = 10 * warmth * fast * living / (1 + living)
    model.flux(None, fast, 0.7)
    model.flux(fast, living, 0.4 * uptake)
    model.flux(fast, None, 0.6 * uptake)
    model.flux(living, slow, 0.2 * living**2)
    model.flux(slow, fast, model.parameter("most") * warmth * living * slow / (200 + slow))
    months = np.arange(12.0)
    drivers = {"time": months, "warmth": 1.7 ** np.sin(months * np.pi / 6)}
    for most in np.linspace(0.03, 0.28, 26):
        with pytest.raises(SolverError):
            model.simulate([0], {"most": most}, "periodic", drivers, solver=pysbm.Solver(rtol=1e-4))


def test_an_inert_pool_must_be_given_and_then_keeps_its_size():
    model, drivers = decay_model(), {"u": 2}
    model.pool("inert")
    with pytest.raises(ModelError, match="inert: no starting value"):
        model.steady_state(drivers=drivers)
    run = model.simulate([3], initial={"method": "steady", "inert": 7}, drivers=drivers)
    assert (float(run["C"][0]), float(run["inert"][0])) == pytest.approx((20, 7))
    with pytest.raises(ModelError, match="A steady start makes no use of .C."):
        model.simulate([3], initial={"method": "steady", "inert": 7, "C": 1}, drivers=drivers)


def test_a_pool_with_no_input_rests_at_zero():
    assert float(decay_model().steady_state(drivers={"u": 0})["C"]) == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (Start("steady"), 12.0),
        (Start("periodic"), 30 * np.expm1(0.4) / np.expm1(1)),
        (Start("spinup", cycles=2), 30 * np.expm1(0.4) * (np.exp(-1) + np.exp(-2))),
    ],
)
def test_computed_starts_are_exact_and_differentiable(start, expected):
    runs = [Run("field", SEASONS, np.array([0.0, 7.0]))]
    assert carbon(decay_model(), runs, {}, start).instants["C"][0] == pytest.approx(expected)
    assert_gradient_matches_differences(
        lambda x: carbon(decay_model(), runs, {"k": x[0]}, start).instants["C"].sum(), [0.1]
    )


@pytest.mark.parametrize("method", ["steady", "periodic"])
def test_inputs_are_scaled_to_a_measured_stock_in_a_nonlinear_model(method):
    model = pysbm.SoilModel("crowded")
    active, inert = model.pool("C"), model.pool("inert")
    model.flux(None, active, model.driver("u"))
    model.flux(active, None, model.parameter("k") * active**2)
    model.output("soc", active + inert)
    runs = [Run("field", SEASONS, np.array([0.0, 10.0]))]

    def results(x):
        values = {"k": x[0], "initial_stock": x[1], "initial_inert": x[2]}
        return carbon(model, runs, values, Start(method, stock="soc"))

    at = [1e-3, 12.0, 2.0]
    assert results(at).instants["C"][0] == pytest.approx(10)
    assert results(at).start["initial_input"][0] == pytest.approx(
        0.1, rel=1e-9 if method == "steady" else 0.1
    )
    assert_gradient_matches_differences(lambda x: results(x).start["initial_input"][0], at)


@pytest.mark.parametrize("solver", ["exponential", "rosenbrock", CVODES])
def test_a_parameter_changes_inside_one_continuous_run(solver):
    constant = Forcing(np.zeros(1), np.inf, {"u": np.zeros(1)})
    runs = [
        Run("changing", constant, np.array([5.0]), changes=np.array([2.0])),
        Run("steady", constant, np.array([1.0])),
    ]

    def final(rates):
        values = {"k": Varying(rates, np.array([0, 1, 0])), "initial_C": 1.0}
        return carbon(decay_model(), runs, values, solver=solver).instants["C"]

    np.testing.assert_allclose(final(np.array([0.1, 0.3])), np.exp([-1.1, -0.1]), rtol=1e-8)
    assert_gradient_matches_differences(lambda x: final(x).sum(), [0.1, 0.3])


def activity_model():
    model = pysbm.SoilModel("activity", step=1)
    smooth = model.prepared("smooth", lambda times, light: light + times, [model.driver("light")])
    raw = smooth ** model.parameter("shape", 2.0)
    model.flux(None, model.pool("C", initial=0), raw / model.run_mean("typical", raw))
    return model


def test_prepared_drivers_and_run_means_see_the_whole_record():
    drivers = {"time": [0, 1, 2], "light": [1, 1, 1]}
    run = activity_model().simulate([1, 3], drivers=drivers)
    np.testing.assert_allclose(run["C"], [3 / 14, 3])
    assert_gradient_matches_differences(
        lambda x: activity_model().solve([1], {"shape": x[0]}, drivers=drivers)["C"][0], [2.0]
    )


def test_a_run_mean_that_feeds_itself_is_refused():
    model = pysbm.SoilModel("circle")
    pool = model.pool("C", initial=1)
    model.flux(pool, None, model.run_mean("typical", pool))
    with pytest.raises(ModelError, match="depends, through the pools, on typical"):
        model.simulate([1])


def test_under_constants_a_run_mean_does_not_depend_on_the_times_asked_for():
    model = pysbm.SoilModel("relative", time_unit="year")
    water = model.pool("water", initial=1)
    model.flux(water, None, water)
    model.output("relative", water / model.run_mean("usual", water))
    for times in ([0], [0, 30]):
        assert model.simulate(times)["relative"][0] == pytest.approx(-1 / np.expm1(-1))


@pytest.mark.parametrize("drivers", [{"u": 2}, {"time": [0, 4], "u": [4, 0]}])
def test_a_periodic_start_is_held_to_the_requirements_on_pools(drivers):
    model = decay_model()
    model.require(symbol("u") > 0, "nothing enters", at_rest=True)
    model.require(symbol("C") < 25, "too much carbon")
    assert 15 < model.simulate([0], None, "periodic", drivers)["C"][0] < 25
    with pytest.raises(SolverError, match="too much carbon"):
        model.simulate([0], {"k": 0.05}, "periodic", drivers)


def test_under_constants_one_dressing_of_manure_leaves_the_steady_start_alone():
    drivers = {"r": 1, "i": 0.2}
    manure = {"time": 0.5, "event": "manure", "amount": 1, "unit": "kg C/m2"}
    run = pysbm.models.icbm.simulate([0, 1], None, "steady", drivers, events=manure)
    assert run["soc"][0] == pytest.approx(0.2 / 0.8 + 0.125 * 0.2 / 0.00605)
    assert run["Y_manure"][1] > 0.5


def test_the_sites_table_gives_starting_pools_as_it_does_in_a_calibration():
    sites = {"site": ["a", "b"], "initial_C": [3, 7]}
    run = decay_model().simulate([0], drivers={"u": 0}, sites=sites)
    np.testing.assert_allclose(run["C"][:, 0], [3, 7])


def test_a_parameter_may_be_given_by_series_where_there_are_no_sites():
    drivers = {"series": ["warm", "cold"], "u": 1}
    rest = decay_model().steady_state({"k": {"warm": 0.5, "cold": 0.1}}, drivers)
    np.testing.assert_allclose(rest["C"].sel(series=["warm", "cold"]), [2, 10])


def grazers(step=None):
    """Rosenzweig and MacArthur's pair: its steady state starts to oscillate above a room of 3."""
    model = pysbm.SoilModel("grazers", step=step)
    food, eaters = model.pool("food", initial=1.1), model.pool("eaters", initial=1.1)
    model.pool("inert", initial=7)
    model.flux(None, food, food)
    model.flux(food, None, food**2 / model.parameter("room"))
    model.flux(food, eaters, food * eaters / (1 + food))
    model.flux(eaters, None, eaters / 2)
    return model


@pytest.mark.parametrize("step", [None, 0.001])
def test_a_steady_state_that_would_oscillate_ever_more_widely_is_refused(step):
    rest = grazers(step).steady_state({"room": 2.9})
    assert (float(rest["food"]), float(rest["eaters"])) == pytest.approx((1, 2 - 2 / 2.9))
    with pytest.raises(SolverError, match="unstable"):
        grazers(step).steady_state({"room": 3.1})
    sites = {"site": ["calm", "wild"], "room": [2.9, 3.1]}
    kept = grazers(step).steady_state(sites=sites, failures="keep")["food"]
    np.testing.assert_allclose(kept, [1, np.nan])


def test_the_site_without_a_steady_state_is_named_with_its_own_values():
    model = pysbm.SoilModel("filling")
    carbon = model.pool("C", initial=1)
    model.flux(None, carbon, model.parameter("supply"))
    model.flux(carbon, None, carbon / (1 + carbon))
    sites = {"site": [f"s{n:02}" for n in range(20)], "supply": [0.5] * 19 + [1.25]}
    with pytest.raises(SolverError, match=r"s19.*supply = 1\.25"):
        model.steady_state(sites=sites)


def test_fixed_steps_under_constants_go_on_beyond_the_year_of_their_run_mean():
    model = pysbm.SoilModel("draining", step=1)
    water = model.pool("water", initial=1)
    model.flux(water, None, 0.002 * water)
    model.flux(None, model.pool("C", initial=0), water / model.run_mean("usual", water))
    usual = np.average(0.998 ** np.arange(366), weights=[1] * 365 + [0.25])
    times = np.array([200, 1000])
    np.testing.assert_allclose(model.simulate(times)["C"], (1 - 0.998**times) / 0.002 / usual)


def test_a_state_about_which_oscillations_keep_their_size_is_accepted():
    model = pysbm.SoilModel("Lotka and Volterra")
    food, eaters = model.pool("food", initial=1.1), model.pool("eaters", initial=1.1)
    model.flux(None, food, food)
    model.flux(food, eaters, food * eaters)
    model.flux(eaters, None, 0.9 * eaters)
    assert float(model.steady_state()["food"]) == pytest.approx(0.9)


def test_a_closed_cycle_has_no_one_steady_state_but_the_slightest_leak_gives_it_one():
    model, rng = pysbm.SoilModel("cycle", step=0.5), np.random.default_rng(0)
    a, b, c = (model.pool(name, initial=1) for name in "abc")
    model.flux(a, b, model.parameter("k") * a)
    model.flux(b, c, 0.2 * b)
    model.flux(c, a, 0.37 * c)
    leak = model.parameter("leak")
    model.flux(None, a, 2 * leak)
    model.flux(a, None, leak * a)
    sites = {"site": [*"ABCDEFGH"], "k": rng.uniform(0.7, 1, 8), "leak": [0] * 7 + [1e-6]}
    rest = model.steady_state(sites=sites, failures="keep")
    np.testing.assert_allclose(rest["a"], [*[np.nan] * 7, 2], rtol=1e-8)


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("start", [Start("steady"), Start("periodic"), Start("steady", stock="C")])
def test_a_computed_start_waits_for_the_run_mean(start, step):
    """Until the mean is known, decay cannot keep up with the input."""
    model = pysbm.SoilModel("relative", step=step)
    water, C = model.pool("water", initial=0.03, substance="water"), model.pool("C")
    model.flux(None, water, model.driver("u") / 100, known=True)
    model.flux(water, None, water / 2)
    model.flux(None, C, 0.5)
    model.flux(C, None, water / model.run_mean("usual", water) * C / (1 + C))
    runs = [Run("", Forcing(np.zeros(1), 10.0, {"u": np.ones(1)}), np.array([5.0]))]
    found = carbon(model, runs, {"initial_stock": 3.0} if start.stock else {}, start)
    assert found.instants["C"][0] == pytest.approx(3 if start.stock else 1)
    if start.stock:
        assert found.start["input_scale"][0] == pytest.approx(1.5)


def test_a_run_mean_that_feeds_itself_through_the_scale_of_inputs_is_refused():
    model = pysbm.SoilModel("circle")
    litter, C = model.pool("litter"), model.pool("C")
    model.flux(None, litter, 1)
    model.flux(litter, C, litter)
    model.flux(C, None, C * model.run_mean("usual", litter))
    runs = [Run("", SEASONS, np.zeros(1))]
    with pytest.raises(ModelError, match="depends, through the pools, on usual"):
        carbon(model, runs, {"initial_stock": 3.0}, Start("steady", stock="C"))
