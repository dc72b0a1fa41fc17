"""A toy column of methane and oxygen, as a test of layers, reactions and storage."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from sympy import Eq, Piecewise, exp

import pysbm
from pysbm.errors import ModelError
from pysbm.solvers import Run, Start
from pysbm.solvers.compiler import native
from pysbm.system import below, column_sum
from pysbm.tables.forcing import Forcing
from tests.solvers.support import CVODES, assert_gradient_matches_differences

THICKNESS = np.array([0.1, 0.2, 0.4])
DEFAULTS = {"diffusivity": 0.02, "fastest": 3.0, "release": 0.2, "porosity": 0.8}
DRIVERS = {"warmth": [1.0, 0.7, 0.5]}
START = {"methane": [0.1, 0.3, 0.5], "oxygen": 0.2, "exudates": 1.0}


def column(thicknesses=THICKNESS):
    m = pysbm.SoilModel("column")
    layer, thickness, depth = m.layers(thicknesses)
    diffusivity, fastest, release, porosity = (m.parameter(*item) for item in DEFAULTS.items())
    m.substance("CH4", C=1, H=4)
    m.substance("O2", O=2)
    m.substance("CO2", C=1, O=2)
    m.substance("H2O", H=2, O=1)
    gas = {"layered": True, "storage": porosity * thickness}
    methane, oxygen = (
        m.pool("methane", substance="CH4", **gas),
        m.pool("oxygen", substance="O2", **gas),
    )
    exudates = m.pool("exudates")

    roots = exp(-depth) / column_sum(exp(-depth))
    m.flux(None, exudates, 0.1 + 0.01 * column_sum(methane))
    m.reaction("production", release * exudates * roots, {exudates: -1, "H": -4, methane: 1})
    oxidation = (
        fastest * m.driver("warmth", layered=True) * thickness * methane * oxygen / (0.1 + oxygen)
    )
    m.reaction("oxidation", oxidation, {methane: -1, oxygen: -2, "CO2": 1, "H2O": 2})
    for pool, air in ((methane, 0.0), (oxygen, 0.3)):
        m.exchange(pool, 2 * diffusivity * (pool - below(pool)) / (thickness + below(thickness)))
        escape = Piecewise((2 * diffusivity * (pool - air) / thickness, Eq(layer, 1)), (0, True))
        m.flux(pool, None, escape, name=f"{pool}_flux")
    return m


def written_by_hand(time, state):
    methane, oxygen, exudates = state[:3], state[3:6], state[6]
    roots = np.exp(-(np.cumsum(THICKNESS) - THICKNESS / 2))
    oxidation = 3.0 * np.array(DRIVERS["warmth"]) * THICKNESS * methane * oxygen / (0.1 + oxygen)

    def transport(values, air):
        distances = np.r_[THICKNESS[0], THICKNESS[:-1] + THICKNESS[1:]] / 2
        return np.diff(np.r_[0.02 * np.diff(np.r_[air, values]) / distances, 0])

    gains = (
        0.2 * exudates * roots / roots.sum() - oxidation + transport(methane, 0.0),
        transport(oxygen, 0.3) - 2 * oxidation,
    )
    return np.r_[
        *(g / (0.8 * THICKNESS) for g in gains), 0.1 + 0.01 * methane.sum() - 0.2 * exudates
    ]


@pytest.mark.parametrize("solver", ["auto", CVODES, "scipy"])
def test_the_column_follows_its_equations(solver):
    start = [0.1, 0.3, 0.5, 0.2, 0.2, 0.2, 1.0]
    expected = solve_ivp(written_by_hand, (0, 10), start, "Radau", rtol=1e-11, atol=1e-14).y[:, -1]
    run = column().simulate([0, 10], initial=START, drivers=DRIVERS, solver=solver).isel(time=1)
    assert run["methane"].dims == ("layer",)
    found = np.r_[run["methane"], run["oxygen"], run["exudates"]]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert float(run["methane_flux"]) == pytest.approx(0.4 * expected[0], rel=1e-6)


@pytest.mark.parametrize("element", ["C", "O"])
def test_each_element_balances(element):
    budget = column().balance([0, 10], initial=START, drivers=DRIVERS, element=element).diff("time")
    assert abs(float(budget["stock"][0])) > 0.01
    np.testing.assert_allclose(budget["stock"], budget["inflow"] - budget["outflow"], atol=1e-12)


def test_the_steady_column_is_at_rest():
    rest = column().steady_state(drivers=DRIVERS)
    state = np.r_[rest["methane"], rest["oxygen"], rest["exudates"]]
    assert state.min() > 0
    np.testing.assert_allclose(written_by_hand(0, state), 0, atol=1e-12)


@pytest.mark.parametrize("steady", [False, True])
def test_gradients_reach_parameters_and_each_layer(steady):
    def loss(x):
        params = {name: x[i] for i, name in enumerate(DEFAULTS)}
        initial = "steady" if steady else START | {"methane": x[4:]}
        tight = pysbm.Solver(rtol=1e-10)
        run = column().solve([0, 2, 6], params, initial, DRIVERS, solver=tight)
        return run["methane_flux"].sum() + (run["oxygen"] * np.arange(1, 4)).sum()

    assert_gradient_matches_differences(loss, [*DEFAULTS.values(), *START["methane"]])


def test_the_code_does_not_grow_with_the_layers(monkeypatch):
    sizes, load = [], native.load
    monkeypatch.setattr(
        native, "load", lambda text, names: sizes.append(text.count("\n")) or load(text, names)
    )
    for layers in (5, 405):  # neither fills its last vector
        start = START | {"methane": 0.1}
        column([0.1] * layers).simulate([0.1], initial=start, drivers={"warmth": 1.0})
    assert sizes[0] == sizes[1]


def test_coupling_beyond_neighbours_is_refused_rather_than_ignored():
    m = pysbm.SoilModel("crowded")
    m.layers([1, 1, 1])
    carbon = m.pool("C", layered=True, initial=1)
    m.flux(carbon, None, carbon * column_sum(carbon))
    with pytest.raises(ModelError, match="beyond its neighbours"):
        m.simulate([1])
    np.testing.assert_allclose(m.simulate([1], solver="scipy")["C"], 0.25, rtol=1e-7)


def test_one_value_of_a_layered_driver_serves_every_layer():
    model = pysbm.SoilModel("even")
    model.layers([1, 1, 1])
    C = model.pool("C", initial=0, layered=True)
    model.flux(None, C, model.driver("u", layered=True) * model.driver("v"))
    forcing = Forcing(np.zeros(1), np.inf, {"u": np.array([2.0]), "v": np.array([3.0])})
    wanted = {"instants": {"C": C}, "totals": {}, "start": Start()}
    found = model.simulator().run([Run("", forcing, np.ones(1))], {}, **wanted)
    np.testing.assert_allclose(found.instants["C"], [[6, 6, 6]])
