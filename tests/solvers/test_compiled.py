"""The machine code: its functions, its cache, and the Ops around it."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import sympy
from pytensor.graph.replace import vectorize_graph

import pysbm
from pysbm.solvers import program, watch_failures
from pysbm.solvers.ops import Solve, TapedSolve
from pysbm.system import expm1, log1p, softplus
from tests.solvers.support import (
    CVODES,
    assert_gradient_matches_differences,
    decay_model,
    differentiated,
)

WIDE = np.r_[-np.geomspace(1e-12, 700, 300), 0, np.geomspace(1e-12, 700, 300)]
POSITIVE = np.r_[np.geomspace(1e-310, 1e308, 300), np.linspace(0.5, 2, 301)]


def calculator(function):
    model = pysbm.SoilModel("calculator")
    model.pool("C", initial=0)
    model.output("y", function(model.driver("x") * model.parameter("scale", 1.0)))
    return model


@pytest.mark.parametrize(
    ("ours", "theirs", "points"),
    [
        (sympy.exp, np.exp, WIDE),
        (expm1, np.expm1, WIDE),
        (sympy.tanh, np.tanh, WIDE),
        (softplus, lambda x: np.logaddexp(0, x), WIDE),
        (sympy.log, np.log, POSITIVE),
        (log1p, np.log1p, POSITIVE),
        (lambda x: x**0.3, lambda x: x**0.3, np.linspace(0, 9, 601)),
        (lambda x: x**-3, lambda x: x**-3.0, np.linspace(-9, -1, 601)),
        (
            lambda x: 1 / (1 + sympy.exp(x)),
            lambda x: 1.0 * (x < 0),
            np.array([-1e300, -800, 710, 1e300, 800]),
        ),
        (sympy.atan, np.arctan, WIDE),
        (lambda x: sympy.Mod(x, 4), lambda x: x % 4, np.arange(-300, 301) / 2),
    ],
)
@pytest.mark.parametrize("by_site", [False, True], ids=["alone", "in vector lanes"])
def test_functions_are_accurate_to_rounding(ours, theirs, points, by_site):
    times = np.arange(len(points))
    if by_site:
        found = calculator(ours).simulate([0], sites={"site": 1000 + times, "x": points})["y"][:, 0]
    else:
        found = calculator(ours).simulate(times, drivers={"time": times, "x": points})["y"]
    # An exponential is as uncertain as the last digit of its argument.
    np.testing.assert_array_less(
        np.abs(found - theirs(points)),
        1e-15 * np.abs(found) * (1 + np.abs(np.log(np.abs(found) + 1e-300)) / 10) + 1e-320,
    )


def test_a_decay_too_slow_to_show_never_turns_into_growth():
    points = -np.r_[0, np.geomspace(1e-20, 1e-13, 200)]
    sites = {"site": 1000 + np.arange(len(points)), "x": points}
    found = calculator(sympy.exp).simulate([0], sites=sites)["y"].to_numpy()[:, 0]
    assert found[0] == 1 and (np.diff(found) <= 0).all()


def test_every_function_has_the_right_slope_and_unused_branches_do_no_harm():
    def everything(x):
        smooth = (
            sympy.exp,
            expm1,
            sympy.tanh,
            softplus,
            sympy.sin,
            sympy.cos,
            sympy.atan,
            sympy.Abs,
        )
        positive = sympy.log(x) + log1p(x) + sympy.sqrt(x) + x**x + x**1.5
        branches = sympy.Piecewise((positive, x > 0), (0, True)) + sympy.Max(x, 1) * sympy.Min(
            x, 0.5
        )
        return sum(f(x) for f in smooth) + branches

    drivers = {"time": [0, 1, 2, 3], "x": [-1.3, 0.0, 0.4, 2.2]}
    model = calculator(everything)
    assert_gradient_matches_differences(
        lambda x: model.solve([0, 1, 2, 3], {"scale": x[0]}, drivers=drivers)["y"].sum(), [1.0]
    )


def final_carbon(rate):
    model = pysbm.SoilModel("edited")
    carbon = model.pool("C", initial=1)
    model.flux(carbon, None, rate * carbon)
    return float(model.simulate([1])["C"][0])


def test_the_cache_is_reused_survives_damage_and_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("PYSBM_CACHE_DIR", str(tmp_path))
    assert final_carbon(0.125) == pytest.approx(np.exp(-0.125))
    *_, request = program._PROGRAMS
    [entry] = (tmp_path / "kernels").iterdir()
    code, written = entry.read_bytes(), entry.stat().st_mtime_ns
    program.Program(request)
    assert entry.stat().st_mtime_ns == written
    entry.write_bytes(code[:-9])
    program.Program(request)
    assert entry.read_bytes() == code
    assert final_carbon(0.375) == pytest.approx(np.exp(-0.375))


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYSBM_CACHE_DIR", str(tmp_path / "file"))
    assert final_carbon(0.625) == pytest.approx(np.exp(-0.625))


def test_editing_a_model_changes_later_results_and_not_earlier_ones():
    model, inputs = decay_model(), {"initial": {"C": pt.constant(1.0)}, "drivers": {"u": 0}}
    before = model.solve([1], **inputs)["C"]
    model.flux(sympy.Symbol("C"), None, sympy.Symbol("C"))
    after = model.solve([1], **inputs)["C"]
    found = pt.stack([before, after]).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(found.ravel(), np.exp([-0.1, -1.1]))


@pytest.mark.parametrize("solver", ["exponential", "switching", CVODES])
def test_under_numba_one_solve_serves_value_and_gradient_in_any_thread(solver):
    def loss(x):
        return (
            decay_model()
            .solve([0, 1, 5], {"k": x[1]}, {"C": x[0]}, {"u": 0}, solver=solver)["C"]
            .sum()
        )

    function = differentiated(loss, 2, mode="NUMBA")
    kinds = [type(node.op) for node in function.maker.fgraph.apply_nodes]
    assert (kinds.count(TapedSolve), kinds.count(Solve)) == (1, 0)
    np.testing.assert_allclose(function([100, 0.1])[1], [2.511368, -393.7491], rtol=1e-6)

    # Outside Numba the solver releases the GIL, so these really overlap.
    copies = [differentiated(loss, 2) for _ in range(2)]
    points = [[100, k] for k in np.linspace(0.01, 3, 100)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda copy: [copy(point)[1] for point in points], copies)
    np.testing.assert_array_equal(first, second)


def test_a_failed_solve_has_zero_density_and_is_counted():
    model = pysbm.SoilModel("root")
    carbon = model.pool("C", initial=1)
    model.flux(carbon, None, sympy.sqrt(1.5 - model.parameter("k")) * carbon)
    with pm.Model() as built:
        pm.Normal("y", model.solve([1], {"k": pm.Normal("k")})["C"], 1.0, observed=[0.5])
    logp = built.compile_logp(mode="FAST_COMPILE")
    with watch_failures(built.observed_RVs) as failures:
        densities = [logp({"k": k}) for k in (1.0, 1.75, 2.5)]
    assert np.isfinite(densities[0])
    assert densities[1:] == [-np.inf, -np.inf]
    assert failures.describe().startswith("2 solves failed")
    assert "k from 1.75 to 2.5" in failures.describe()


def test_models_and_graphs_pickle():
    awb = pickle.loads(pickle.dumps(pysbm.models.awb)).variant(kinetics="eca")
    energy = pt.scalar("energy")
    graph = awb.solve([9000], {"Ea_V": energy}, drivers={"temperature": 286})["S"]
    energy, graph = pickle.loads(pickle.dumps((energy, graph)))
    expected = awb.simulate([9000], {"Ea_V": 60}, drivers={"temperature": 286})["S"]
    np.testing.assert_allclose(graph.eval({energy: 60.0}, mode="FAST_COMPILE"), expected, rtol=1e-6)


def test_a_solve_vectorises_over_draws():
    rate, rates = pt.scalar(), np.array([0.1, 0.2, 0.3])
    carbon = decay_model().solve([1, 2], {"k": rate}, {"C": 1}, {"u": 0})["C"]
    found = vectorize_graph(carbon, {rate: pt.as_tensor(rates)}).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(found, np.exp(-np.outer(rates, [1, 2])))
