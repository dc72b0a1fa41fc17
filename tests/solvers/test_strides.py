"""The long explicit steps that cross a fast pool's relaxation after each jump in the drivers."""

import numpy as np
import pandas as pd
import pytest
import sympy

import pysbm
from pysbm.solvers import layout, ops
from pysbm.solvers.program import program_for
from pysbm.solvers.schedule import head_of
from pysbm.solvers.steppers import explicit
from tests.solvers.support import assert_gradient_matches_differences, differentiated

MONTH, MONTHS = 730.0, 36
SAMPLING, TIGHT = pysbm.Solver("switching", rtol=1e-4), pysbm.Solver("rosenbrock", rtol=1e-10)


def strode(rates, state):
    """One stride of length 1, and its estimated error."""
    slopes = [rates(state)]
    for weights in explicit._STRIDE_WEIGHTS:
        state = state + np.tensordot(weights, slopes[-len(weights) :], 1)
        slopes.append(rates(state))
    return state, np.tensordot(explicit._STRIDE_ERRORS, slopes, 1)


def test_a_stride_is_of_fourth_order_and_its_estimate_of_third():
    def polynomials(state):
        t, a, b, c = state[:4]
        return np.array([1, t, t * t, a, t**3, t * a, b, c])

    end, errors = strode(polynomials, np.zeros(8))
    np.testing.assert_allclose(end, 1 / np.array([1, 2, 3, 6, 4, 8, 12, 24]), rtol=1e-14)
    np.testing.assert_allclose(errors[:4], 0, atol=1e-14)


def test_a_stride_follows_every_decay_within_its_reach_and_is_stable_beyond():
    def grown(exponents):
        return strode(lambda pool: exponents * pool, np.ones_like(exponents))[0]

    decays = -np.linspace(0, explicit.STRIDE_REACH, 200)
    np.testing.assert_allclose(grown(decays), np.exp(decays), atol=2e-5)
    turns = 1j * np.linspace(0, explicit.STRIDE_RADIUS, 30)[:, None]
    assert np.abs(grown(1.1 * decays[1:] + turns)).max() < 1


def weather(sites, frosts=False):
    random, months = np.random.default_rng(0), np.tile(np.arange(MONTHS), sites)
    kelvin = 284 + 6 * np.sin(months * np.pi / 6) + random.normal(size=len(months))
    kelvin -= 40 * frosts * (random.random(len(months)) < 0.15)
    site = np.repeat(np.arange(sites), MONTHS)
    return pd.DataFrame({"site": site, "time": MONTH * months, "temperature": kelvin})


def awb_loss(drivers, solver):
    def loss(x):
        params = {"V_ref": x[0], "Ea_V": x[1], "Ea_KU": x[2], "E_C_ref": x[3]}
        times = MONTH * np.arange(1, MONTHS + 1)
        run = pysbm.models.awb.solve(times, params, drivers=drivers, solver=solver)
        return (run["D"] ** 2 + run["M"]).mean()

    return loss


AT = np.array([0.4, 65, 50, 0.35])


@pytest.mark.parametrize(("sites", "frosts"), [(1, False), (9, False), (9, True)])
def test_monthly_drivers_give_pools_and_gradients_within_tolerance(sites, frosts):
    drivers, times = weather(sites, frosts), MONTH * np.arange(1, MONTHS + 1)
    found, exact = (
        pysbm.models.awb.simulate(times, drivers=drivers, solver=solver).to_dataarray()
        for solver in (SAMPLING, TIGHT)
    )
    np.testing.assert_allclose(found, exact, rtol=2e-4)
    found, exact = (differentiated(awb_loss(drivers, s), 4)(AT)[1] * AT for s in (SAMPLING, TIGHT))
    np.testing.assert_allclose(found, exact, atol=2e-4 * np.abs(exact).max())


def test_the_gradient_is_that_of_the_strides_taken():
    assert_gradient_matches_differences(awb_loss(weather(9), SAMPLING), AT)


@pytest.fixture
def calls(monkeypatch):
    """Counts the kernels on the tape of the last solve's first block, by kind."""
    counts, forward = np.zeros(len(layout.KINDS), int), ops.run_forward

    def counting(request, values, schedule, *, taped):
        results, tape = forward(request, values, schedule, taped=True)
        record, lanes, counts[:] = program_for(request).record, request.lanes, 0
        kinds = schedule[head_of(schedule)["instructions"] :: 4]
        position = int(tape[1]) - record["work_size"] * lanes
        while (marker := int(tape[position - lanes])) >= 0:
            counts[kinds[marker]] += 1
            position -= (record["frame_sizes"][kinds[marker]] + 1) * lanes
        return results, tape

    monkeypatch.setattr(ops, "run_forward", counting)
    return counts


def test_a_month_takes_one_stride_and_a_day_one_short_step(calls):
    differentiated(awb_loss(weather(8), SAMPLING), 4)(AT)
    assert MONTHS - 4 <= calls[layout.STRIDE] <= MONTHS + 4
    assert calls[layout.REFINE] < MONTHS

    daily = weather(8).assign(time=lambda table: table["time"] * 24 / MONTH)

    def loss(x):
        run = pysbm.models.awb.solve(
            [24.0 * MONTHS], {"V_ref": x[0]}, drivers=daily, solver=SAMPLING
        )
        return run["D"].sum()

    differentiated(loss, 1)(AT[:1])
    assert calls[layout.STRIDE] <= 2
    assert calls[layout.REFINE] <= MONTHS + 4


def test_a_fast_oscillation_at_rest_keeps_its_gradient():
    """No error shows in states that are zero, and whole strides would amplify their slopes."""
    model, damping, frequency = pysbm.SoilModel("ringing"), 2.0, 5.0
    x, y = model.state("x", initial=0), model.state("y", initial=0)
    model.change(x, model.parameter("push") - damping * x - frequency * y)
    model.change(y, frequency * x - damping * y)

    def loss(push):
        return model.solve(2.0 * np.arange(1, 31), {"push": push[0]}, solver=SAMPLING)["x"][-1]

    [slope] = differentiated(loss, 1)(np.zeros(1))[1]
    assert slope == pytest.approx(damping / (damping**2 + frequency**2), rel=1e-4)


def test_a_state_at_zero_that_would_grow_keeps_its_gradient():
    model, growth = pysbm.SoilModel("budding"), 8.0
    carbon, bud = model.pool("C", initial=1), model.state("bud", initial=0)
    model.flux(None, carbon, model.driver("u"))
    model.flux(carbon, None, 5 * carbon**2 / (1 + carbon))
    model.change(bud, model.driver("spring") * (model.parameter("push") + growth * bud))
    days = np.arange(31.0)
    drivers = {"time": days, "u": 8 + days % 2, "spring": 1.0 * (days >= 29)}

    def loss(push):
        return model.solve([30], {"push": push[0]}, drivers=drivers, solver=SAMPLING)["bud"][0]

    [slope] = differentiated(loss, 1)(np.zeros(1))[1]
    assert slope == pytest.approx(np.expm1(growth) / growth, rel=0.02)


@pytest.mark.parametrize("time_scales", [6.0, 9.0, 12.0])
def test_a_pool_that_all_but_empties_each_month_is_right_in_proportion(time_scales):
    model, months = pysbm.SoilModel("litter"), np.arange(24.0)
    litter = model.pool("C", initial=0)
    model.flux(None, litter, model.event("fall"))
    model.flux(litter, None, model.parameter("k") * litter)
    falls = {"time": months, "event": ["fall"] * len(months), "amount": np.ones(len(months))}
    run = model.simulate(months[3:] + 1, {"k": time_scales}, events=falls, solver=SAMPLING)
    np.testing.assert_allclose(run["C"], 1 / np.expm1(time_scales), rtol=1e-3)


def test_a_system_that_stiffens_within_an_interval_is_handed_on():
    model = pysbm.SoilModel("stiffening")
    carbon, clock = model.pool("C", initial=1), model.state("clock", initial=0)
    model.change(clock, 1)
    model.flux(None, carbon, model.driver("u"))
    model.flux(carbon, None, sympy.Piecewise((8, clock < 9.5), (1e9, True)) * carbon)
    drivers = {"time": np.arange(11.0), "u": 1 + np.arange(11) % 2}
    run = model.simulate([10], drivers=drivers, solver=SAMPLING)
    assert float(run["C"][0]) == pytest.approx(2e-9, rel=1e-3)
