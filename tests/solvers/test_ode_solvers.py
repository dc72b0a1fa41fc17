import numpy as np
import pandas as pd
import pytest
import sympy

import pysbm
from pysbm.errors import DataError, ModelError, SolverError
from tests.solvers.support import (
    NONLINEAR_SOLVERS,
    ODE_SOLVERS,
    assert_gradient_matches_differences,
    decay_model,
    differentiated,
)


@pytest.mark.parametrize("solver", ODE_SOLVERS)
def test_a_one_day_input_is_never_stepped_over(solver):
    drivers = pd.DataFrame({"time": [0, 200, 201, 365], "u": [0, 5, 0, 0]})
    run = decay_model().simulate([365], {"k": 0.001}, {"C": 50}, drivers, solver=solver)
    assert float(run["C"][0]) == pytest.approx(38.95142, abs=5e-6)


@pytest.mark.parametrize("solver", ODE_SOLVERS)
def test_gradients_reach_the_start_through_an_output_at_the_start(solver):
    def loss(x):
        run = decay_model().solve([0, 1, 5], {"k": x[1]}, {"C": x[0]}, {"u": 0}, solver=solver)
        return run["C"].sum()

    gradient = differentiated(loss, 2)([100, 0.1])[1]
    np.testing.assert_allclose(gradient, [2.511368, -393.7491], rtol=1e-6)


@pytest.mark.parametrize("solver", ODE_SOLVERS)
def test_gradients_are_right_for_a_system_that_starts_at_rest(solver):
    times = np.array([3.0, 40.0])

    def loss(x):
        return (
            decay_model().solve(times, {"k": x[1]}, {"C": x[0]}, {"u": 2}, solver=solver)["C"].sum()
        )

    left = np.exp(-0.1 * times)
    expected = [left.sum(), (-2 / 0.1**2 * (1 - left)).sum()]
    np.testing.assert_allclose(differentiated(loss, 2)([20, 0.1])[1], expected, rtol=2e-5)


@pytest.mark.parametrize("solver", ODE_SOLVERS)
def test_events_land_just_after_their_time_and_are_counted(solver):
    model = decay_model()
    model.flux(None, sympy.Symbol("C"), model.parameter("kept", 0.5) * model.event("manure"))
    events = {"time": [0, 10.5, 10.5], "event": ["manure"] * 3, "amount": [2, 3, 5]}
    inputs = {"initial": {"C": 0}, "drivers": {"u": 0}, "events": events, "solver": solver}
    expected = [0, np.exp(-1.05), np.exp(-2) + 4 * np.exp(-0.95)]
    np.testing.assert_allclose(model.simulate([0, 10.5, 20], **inputs)["C"], expected, rtol=1e-6)
    np.testing.assert_allclose(model.balance([20], **inputs)["inflow"], 5)
    last = differentiated(lambda x: model.solve([20], {"kept": x[0]}, **inputs)["C"][0], 1)
    assert last([0.5])[1][0] == pytest.approx(2 * expected[-1], rel=1e-5)


@pytest.mark.parametrize("solver", NONLINEAR_SOLVERS)
@pytest.mark.parametrize("rate", [0.0, 0.3, 300.0])
def test_explicit_time_follows_the_exact_solution_however_stiff(solver, rate):
    model = pysbm.SoilModel("seasonal")
    carbon = model.pool("C", initial=0)
    model.flux(None, carbon, 1 + sympy.sin(model.time))
    model.flux(carbon, None, model.parameter("k") * carbon)
    t = np.array([1.0, 50.0])
    left = np.exp(-rate * t)
    steady_part = (1 - left) / rate if rate else t
    exact = steady_part + (rate * np.sin(t) - np.cos(t) + left) / (1 + rate**2)
    np.testing.assert_allclose(model.simulate(t, {"k": rate}, solver=solver)["C"], exact, rtol=2e-6)


def test_linearly_interpolated_drivers_add_the_area_under_them():
    drivers = {"time": [0, 10, 20, 30], "u": [0, 4, 0, 0]}
    run = decay_model().simulate([5, 20], {"k": 0}, {"C": 0}, drivers, interpolation="linear")
    np.testing.assert_allclose(run["C"], [5, 40], rtol=1e-9)


@pytest.mark.parametrize("solver", ["rosenbrock", "switching"])
def test_error_follows_the_tolerance(solver):
    model = pysbm.SoilModel("second_order")
    carbon = model.pool("C", initial=1)
    model.flux(carbon, None, carbon**2)
    for rtol in (1e-3, 1e-6, 1e-9):
        found = model.simulate([30], solver=pysbm.Solver(solver, rtol=rtol))["C"]
        assert float(found[0]) == pytest.approx(1 / 31, rel=3 * rtol)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("solver", ["exponential", "rosenbrock", "switching", "scipy"])
def test_accuracy_does_not_depend_on_the_unit_of_the_pools(solver, scale):
    run = decay_model().simulate([30], initial={"C": scale}, drivers={"u": 0}, solver=solver)
    assert float(run["C"][0]) == pytest.approx(scale * np.exp(-3), rel=1e-7, abs=0)


@pytest.mark.parametrize("solver", ["rosenbrock", "switching"])
def test_a_saturated_pool_empties_without_jumping_the_pole_of_its_kinetics(solver):
    model = decay_model()
    carbon = sympy.Symbol("C")
    model.flux(carbon, None, carbon / (1e-9 + carbon))
    run = model.simulate(
        [10], {"k": 0}, {"C": 1}, {"u": 0.5}, solver=pysbm.Solver(solver, rtol=1e-4)
    )
    assert float(run["respiration"][0]) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("solver", ["rosenbrock", "switching"])
@pytest.mark.parametrize("is_hill", [False, True])
def test_a_pool_that_starts_empty_has_a_gradient_under_fractional_powers(solver, is_hill):
    model = pysbm.SoilModel("late")
    carbon, k = model.pool("C", initial=0), model.parameter("k")
    model.flux(None, carbon, model.parameter("supply") * model.driver("u"))
    model.flux(carbon, None, carbon ** (1 + k) / (1 + carbon) if is_hill else k * carbon**1.5)
    drivers = {"time": [0, 1, 2], "u": [0, 1, 2]}

    def loss(x):
        return model.solve([3], {"k": x[0], "supply": x[1]}, drivers=drivers, solver=solver)["C"][0]

    assert_gradient_matches_differences(loss, [0.6, 1.1], rtol=1e-4)


def test_the_gradient_holds_where_an_interpolated_driver_makes_a_system_stiff():
    model, days = pysbm.SoilModel("spikes"), np.arange(21.0)
    carbon, pace = model.pool("C", initial=1), model.driver("pace")
    model.flux(None, carbon, pace)
    model.flux(carbon, None, model.parameter("k") * pace * carbon**2 / (1 + carbon))
    drivers = {"time": days, "pace": np.where(days % 4 == 3, 1000, 6)}

    def slope(solver):
        def loss(x):
            run = model.solve(
                days[3::4] - 0.3,
                {"k": x[0]},
                drivers=drivers,
                interpolation="linear",
                solver=solver,
            )
            return run["C"].sum()

        return differentiated(loss, 1)([0.9])[1]

    exact = slope(pysbm.Solver("rosenbrock", rtol=1e-9))
    np.testing.assert_allclose(slope(pysbm.Solver(rtol=1e-4)), exact, rtol=1e-3)


def test_a_pool_still_passes_zero_where_its_equations_do():
    run = decay_model().simulate([3], {"k": 0}, {"C": 1}, {"u": -1}, solver="rosenbrock")
    assert float(run["C"][0]) == pytest.approx(-2)


def test_the_exponential_keeps_a_slow_pool_exact_beside_a_very_fast_one():
    model = pysbm.SoilModel("stiff")
    fast, slow = model.pool("fast", initial=1), model.pool("slow", initial=0)
    model.flux(fast, slow, 1e9 * fast)
    model.flux(slow, None, 1e-6 * slow)
    assert float(model.simulate([1e6])["slow"][0]) == pytest.approx(np.exp(-1), rel=1e-12)


def test_each_site_gets_the_result_it_would_get_alone():
    random, sites = np.random.default_rng(4), [f"s{i:02}" for i in range(11)]
    tables = {
        site: pd.DataFrame({"time": np.arange(0, 60.0, 2 + i), "site": site}).assign(
            temperature=lambda frame: random.uniform(275, 295, len(frame))
        )
        for i, site in enumerate(sites)
    }
    efficiencies = random.uniform(0.2, 0.5, len(sites))
    model, times = pysbm.models.awb, [0, 7.5, 55]
    together = model.simulate(times, {"E_C_ref": efficiencies}, drivers=pd.concat(tables.values()))
    for site, efficiency in zip(sites, efficiencies, strict=True):
        alone = model.simulate(times, {"E_C_ref": efficiency}, drivers=tables[site])
        np.testing.assert_allclose(together["D"].sel(site=site), alone["D"], rtol=1e-12)


@pytest.mark.parametrize("solver", ["exponential", "switching"])
def test_gradients_are_right_where_the_tape_is_too_large_to_keep(solver):
    sites, days = 19, 6000
    drivers = pd.DataFrame(
        {
            "site": np.repeat(np.arange(sites), days),
            "time": np.tile(np.arange(days), sites),
            "u": np.random.default_rng(0).uniform(size=sites * days),
        }
    )

    def loss(x):
        rates = x[0] + x[1] * np.arange(sites)
        run = decay_model().solve(
            np.arange(1, days), {"k": rates}, {"C": 1}, drivers, solver=solver
        )
        return run["C"].mean()

    assert_gradient_matches_differences(loss, [0.01, 0.001])


def test_times_come_back_in_the_order_given():
    run = decay_model().simulate([5, 0, 5], initial={"C": 1}, drivers={"u": 0})
    np.testing.assert_allclose(run["C"], np.exp([-0.5, 0, -0.5]))


def test_dates_are_times_too():
    dates = ["2020-01-01", "2020-01-11"]
    run = decay_model().simulate(dates, initial={"C": 1}, drivers={"u": 0})
    assert float(run["C"].sel(time="2020-01-11")) == pytest.approx(np.exp(-1))


@pytest.mark.parametrize("solver", ["exponential", "rosenbrock", "switching", "scipy"])
def test_a_failed_simulation_names_its_cause_and_values(solver):
    model = pysbm.SoilModel("root")
    carbon = model.pool("C", initial=1)
    model.flux(carbon, None, sympy.sqrt(1.5 - model.parameter("k")) * carbon)
    with pytest.raises(SolverError, match=r"root could not be solved.*k = 2"):
        model.simulate([1], {"k": 2}, solver=solver)


def test_a_step_cap_ends_a_solve():
    model = pysbm.SoilModel("ringing")
    model.flux(None, model.pool("C", initial=0), 1 + sympy.sin(model.time))
    with pytest.raises(SolverError, match="max_steps"):
        model.simulate([1e5], solver=pysbm.Solver(max_steps=50))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"params": {"K": 1}}, ModelError, "Did you mean 'k'"),
        ({"params": {"k": np.nan}}, ModelError, "finite"),
        ({"params": {"k": [1, 2]}}, ModelError, "one number"),
        ({"initial": None}, ModelError, "no starting value"),
        ({"initial": {"C": -1}}, ModelError, "negative"),
        ({"drivers": None}, DataError, "'u'"),
        ({"drivers": {"time": [0, 1], "u": [1, 1]}}, DataError, "end"),
        ({"times": [-1]}, ModelError, "wanted from -1"),
        ({"driver": {"u": 1}}, ModelError, "Did you mean 'drivers'"),
        ({"solver": "rk4"}, ModelError, "Choose from"),
        ({"solver": "map"}, ModelError, "fixed step"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    good = {"times": [5], "initial": {"C": 1}, "drivers": {"u": 0}}
    with pytest.raises(error, match=message):
        decay_model().simulate(**(good | arguments))


def test_the_exponential_refuses_a_nonlinear_model():
    with pytest.raises(ModelError, match="linear in the pools"):
        pysbm.models.awb.simulate([1], drivers={"temperature": 280}, solver="exponential")
