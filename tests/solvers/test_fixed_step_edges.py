"""Fixed steps where their shortcuts meet: past the last step, in idle lanes, in unused branches."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import sympy

import pysbm
from pysbm.solvers import Run, Start, Varying
from pysbm.system.expressions import symbol
from pysbm.tables.forcing import Forcing
from tests.solvers.support import assert_gradient_matches_differences


def solved(model, runs, values, name):
    wanted = {"instants": {name: symbol(name)}, "totals": {}}
    return model.simulator().run(runs, values, **wanted, start=Start()).instants[name]


def lagging_soil():
    """The run mean follows ``wet`` and ``damp``; ``lag`` comes after them."""
    model = pysbm.SoilModel("lagging", step=1)
    wet, damp, lag = (model.state(name, initial=1) for name in ("wet", "damp", "lag"))
    rain, C = model.driver("rain"), model.pool("C", initial=5)
    model.assign(wet, 0.8 * wet + rain)
    model.assign(damp, 0.5 * damp + rain)
    model.assign(lag, 0.99 * lag + 0.01 * wet)
    usual = model.run_mean("usual", wet + damp)
    model.flux(C, None, model.parameter("k") * C * lag * damp / usual)
    return model


def lagging_carbon(rain, k, last_step=1.0):
    """The carbon after each step."""
    states = [(1, 1, 1)]
    for amount in rain[:-1]:
        wet, damp, lag = states[-1]
        states.append((0.8 * wet + amount, 0.5 * damp + amount, 0.99 * lag + 0.01 * wet))
    wet, damp, lag = np.transpose(states)
    usual = np.average(wet + damp, weights=[*[1] * (len(rain) - 1), last_step])
    return 5 * np.cumprod(1 - k * lag * damp / usual)


def test_weather_that_follows_the_pools_of_a_run_mean_is_not_worked_out_without_them():
    rain, k = np.random.default_rng(0).random(1100), pt.dscalar()
    run = Run("", Forcing(np.arange(1100.0), 1100.0, {"rain": rain}), np.array([1100.0]))
    C = solved(lagging_soil(), [run], {"k": k}, "C")[0]
    found = pytensor.function([k], [C, pytensor.grad(C, k)], mode="FAST_COMPILE")(1e-3)
    expected = lagging_carbon(rain, 1e-3 + 1e-30j)[-1]
    np.testing.assert_allclose(found, [expected.real, 1e30 * expected.imag], rtol=1e-11)


def test_a_total_within_the_unfinished_last_step_of_a_record():
    rain = np.random.default_rng(1).random(200)
    run = Run("", Forcing(np.arange(200.0), 199.5, {"rain": rain}), np.array([199.25]))
    wanted = {"instants": {}, "totals": {"R": symbol("respiration")}}
    found = lagging_soil().simulator().run([run], {"k": 1e-3}, **wanted, start=Start())
    left = lagging_carbon(rain, 1e-3, last_step=0.5)[-2:] @ [0.75, 0.25]
    assert found.totals["R"][0] == pytest.approx(5 - left, rel=1e-11)


def test_a_term_that_is_undefined_in_the_branch_not_taken_leaves_the_gradient_alone():
    model = pysbm.SoilModel("threshold", step=1)
    C, warmth = model.pool("C", initial=5), model.driver("T") - model.parameter("least")
    model.flux(C, None, C * sympy.Piecewise((sympy.exp(-(warmth**0.7)), warmth > 0), (0, True)))
    forcing = Forcing(np.arange(5.0), 5.0, {"T": np.array([-1.0, 3, -2, 4, 5])})
    runs = [Run("", forcing, np.array([5.0]))]
    assert_gradient_matches_differences(lambda x: solved(model, runs, {"least": x[0]}, "C")[0], [1])


def test_a_result_that_is_undefined_while_only_another_run_is_read_has_a_gradient():
    model = pysbm.SoilModel("ratio", step=1)
    C = model.pool("C")
    model.flux(None, C, model.parameter("k"))
    model.output("share", model.parameter("q") / C)
    runs = [Run("", Forcing(np.zeros(1), np.inf), np.array(t)) for t in ([0.0, 5.0], [5.0])]
    starts = {"initial_C": Varying(np.array([1.0, 0.0]), np.arange(2))}
    assert_gradient_matches_differences(
        lambda x: solved(model, runs, {"k": x[0], "q": x[1], **starts}, "share").sum(), [1, 2]
    )


def test_a_run_with_fewer_stretches_than_its_neighbour_stops_at_its_end():
    model = pysbm.SoilModel("emptying", step=1)
    C = model.pool("C", initial=165)
    model.flux(C, None, 1 + model.parameter("k") * sympy.sqrt(C))
    forcing, days = Forcing(np.zeros(1), np.inf), np.arange(160.0)
    runs = [Run("", forcing, days, np.array([change])) for change in (16.0, 16.0, 16.0, 5.0)]

    def respired(x):
        return solved(model, runs, {"k": Varying(x, np.tile([0, 1], 4))}, "respiration").sum()

    assert_gradient_matches_differences(respired, [1e-4, 2e-4])
