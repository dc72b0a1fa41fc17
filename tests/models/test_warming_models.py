"""Check values come from SciPy's Radau at a relative tolerance of 1e-12."""

import numpy as np
import pytest

import pysbm
from pysbm.models import awb, con
from pysbm.system.expressions import evaluate
from tests.solvers.support import NONLINEAR_SOLVERS, differentiated

TIMES = 8760 * (np.array([1, 5, 13]) - 0.5)
WARMED = {"temperature": 286.15}
CASES = {
    "con": (
        {"Ea_S": 60, "Ea_D": 45, "Ea_M": 55, "a_DS": 0.25, "a_SD": 0.35, "a_M": 0.3, "a_MS": 0.6},
        [1.27740945, 1.17806393, 1.07687999],
        [82.913164, 0.20332729, 1.5962954],
    ),
    "awb": (
        {"V_ref": 0.4, "V_U_ref": 0.01, "Ea_V": 65, "Ea_VU": 50, "Ea_K": 30, "Ea_KU": 50}
        | {"E_C_ref": 0.35, "m_t": 0.002, "a_MS": 0.5},
        [1.20020182, 1.35300665, 0.85714355],
        [85.489794, 0.20050537, 1.6685723, 0.08348225],
    ),
}


@pytest.mark.parametrize("solver", ["auto", *NONLINEAR_SOLVERS])
@pytest.mark.parametrize("name", CASES)
def test_every_solver_matches_the_check_values_and_gradients(name, solver):
    model, (params, ratios, pools) = pysbm.models.named(name), CASES[name]
    run = model.simulate(TIMES, params, drivers=WARMED, solver=solver)
    np.testing.assert_allclose(run["respiration"] / 1e-3, ratios, rtol=1e-7)
    np.testing.assert_allclose([run[pool][-1] for pool in model.system.pools], pools, rtol=1e-7)

    at = np.array([*params.values(), 100.0])

    def scaled_gradient(choice):
        def loss(x):
            given = {name: x[i] for i, name in enumerate(params)}
            return model.solve(TIMES, given, {"S": x[-1]}, WARMED, solver=choice)[
                "respiration"
            ].sum()

        return differentiated(loss, len(at))(at)[1] * at

    reference = scaled_gradient(pysbm.Solver("rosenbrock", rtol=1e-11))
    assert np.linalg.norm(scaled_gradient(solver) - reference) < 1e-5 * np.linalg.norm(reference)


@pytest.mark.parametrize(
    "model", [con, *(awb.variant(kinetics=k) for k in ("mm", "reverse_mm", "eca"))]
)
def test_the_soil_rests_at_any_baseline(model):
    params = {"T_ref": 290, "S0": 60, "M0": 3, "I_S": 2e-3}
    run = model.simulate(
        [0, 1e5], params, drivers={"temperature": 16.85}, units={"temperature": "°C"}
    )
    np.testing.assert_allclose(run["S"], 60, rtol=1e-9)
    np.testing.assert_allclose(run["respiration"], 2.1e-3, rtol=1e-9)


@pytest.mark.parametrize("model", [con, awb, awb.variant(kinetics="eca")])
def test_the_bounds_are_exactly_where_a_derived_rate_turns_negative(model):
    random, parameters = np.random.default_rng(1), model.system.parameters
    values = {
        name: p.default * (random.uniform(0.01, 1.9, 5000) if p.prior else 1)
        for name, p in parameters.items()
    }
    inside = [
        values[name] > evaluate(limit, values, np)
        for name, p in parameters.items()
        for limit in p.lower
        if not limit.is_number
    ]
    rates = np.broadcast_arrays(
        *(evaluate(e, values, np) for e in model.simulator().derived.values())
    )
    possible = np.all(np.array(rates) > 0, axis=0)
    assert 0.2 < possible.mean() < 0.99
    np.testing.assert_array_equal(np.all(inside, axis=0), possible)


def test_celsius_given_as_kelvin_is_refused():
    with pytest.raises(pysbm.errors.DataError, match="temperature"):
        con.simulate([1], drivers={"temperature": 12})
