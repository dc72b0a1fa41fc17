"""Seeded property tests on models drawn at random."""

import numpy as np
import pytest
import sympy

import pysbm
from tests.solvers.support import CVODES, assert_gradient_matches_differences, differentiated

TIMES = [0, 0.4, 3, 11.5]


def random_case(seed, linear):
    random, model = np.random.default_rng(seed), pysbm.SoilModel(f"random_{seed}")
    pools = [model.pool(f"x{i}") for i in range(random.integers(2, 8))]
    warmth, pulse = model.driver("warmth"), model.event("pulse")

    def parameter(low, high):
        value = np.exp(random.uniform(np.log(low), np.log(high)))
        return model.parameter(f"p{len(model.system.parameters)}", value)

    for source in pools:
        for target in (None, random.choice([pool for pool in pools if pool != source])):
            other, laws = pools[random.integers(len(pools))], [source]
            if not linear:
                laws += [source * other / (1 + source), source**2, source * sympy.exp(-other / 5)]
            law = laws[random.integers(len(laws))]
            model.flux(source, target, parameter(0.01, 30) * parameter(1.5, 3) ** warmth * law)
    model.flux(None, pools[0], parameter(0.1, 2) * (1 + warmth) + pulse)
    model.flux(pools[0], pools[-1], 0.1 * pulse * pools[0])
    tables = {
        "drivers": {"time": [0, 4, 8], "warmth": random.uniform(0, 1, 3)},
        "events": {"time": [2, 4], "event": ["pulse"] * 2, "amount": random.uniform(0, 3, 2)},
    }
    return (
        model,
        dict(zip(map(str, pools), random.uniform(0.1, 5, len(pools)), strict=True)),
        tables,
    )


def loss_and_point(model, initial, tables, solver):
    defaults = {name: parameter.default for name, parameter in model.system.parameters.items()}

    def loss(x):
        params = {name: x[i] for i, name in enumerate(defaults)}
        start = {name: x[len(defaults) + i] for i, name in enumerate(initial)}
        run = model.solve(TIMES, params, start, solver=solver, **tables)
        return ((1 + run["respiration"]) ** 0.5 + run["x1"] * np.arange(1, 5)).sum()

    return loss, np.array([*defaults.values(), *initial.values()])


@pytest.mark.parametrize("seed", range(8))
def test_mass_balances_and_pools_stay_positive(seed):
    model, initial, tables = random_case(seed, linear=seed % 2)
    budget = model.balance(TIMES, initial=initial, **tables)
    gained = budget["stock"] - sum(initial.values())
    np.testing.assert_allclose(gained, budget["inflow"] - budget["outflow"], atol=1e-11)
    assert float(model.simulate(TIMES, initial=initial, **tables).to_dataarray().min()) > -1e-12


@pytest.mark.parametrize(
    ("seed", "method"), list(enumerate(["exponential", "rosenbrock", "switching"] * 2))
)
def test_gradients_match_finite_differences(seed, method):
    case = random_case(100 + seed, linear=method == "exponential")
    assert_gradient_matches_differences(*loss_and_point(*case, pysbm.Solver(method, rtol=1e-10)))


@pytest.mark.parametrize("solver", ["rosenbrock", CVODES, "scipy"])
def test_solvers_agree_on_gradients_at_their_default_tolerances(solver):
    case = random_case(203, linear=False)
    results = []
    for choice in (pysbm.Solver("switching", rtol=1e-11), solver):
        loss, at = loss_and_point(*case, choice)
        results.append(differentiated(loss, len(at))(at)[1] * at)
    np.testing.assert_allclose(*results, atol=1e-5 * np.abs(results[0]).max())
