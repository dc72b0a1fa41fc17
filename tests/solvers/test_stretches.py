"""The shortcuts for long runs of a fixed step must not change their results."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import sympy

import pysbm
from pysbm.solvers import Run, Start, Varying, means, problem, stepping, weather
from pysbm.system import softplus
from pysbm.system.expressions import symbol
from pysbm.tables.forcing import Forcing


def farm():
    """A weather-driven store, a lag, a chain, two pools that feed each other, and a bystander."""
    model = pysbm.SoilModel("farm", step=1)
    rain, k, V = model.driver("rain"), model.parameter("k", 0.05), model.parameter("V", 0.4)
    water, yesterday = model.state("water", initial=rain), model.state("yesterday", initial=0)
    model.assign(water, softplus(0.8 * water + rain - 0.5))
    model.assign(yesterday, rain)
    litter, S, B = (model.pool(name, initial=1 + k) for name in ("litter", "S", "B"))
    model.flux(None, litter, 0.1 * (1 + sympy.sin(model.time / 20)) + model.event("manure"))
    model.flux(litter, S, k * litter * sympy.atan(water + yesterday))
    model.stage("microbes")
    model.flux(S, B, V * B * S / (3 + S) / model.run_mean("usual", 1 + water))
    model.flux(B, S, 0.02 * B**2)
    model.flux(B, None, 0.05 * B)
    model.flux(None, model.pool("bystander", initial=0), k)
    return model


def results(runs):
    rng = np.random.default_rng(runs)
    days = np.arange(400.0)
    planned = [
        Run(
            str(number),
            Forcing(
                days,
                400.0,
                {"rain": rng.exponential(size=400)},
                events={"manure": (np.array([40.0, 300.0]), np.array([2.0, 1.0]))},
            ),
            np.array([0, 31, 32, 99.5, 250 + 75 * number]),
            changes=np.array([45.0, 64.0]),
        )
        for number in range(runs)
    ]
    x = pt.dvector()
    values = {"k": Varying(x[:3], np.tile(np.arange(3), runs)), "V": x[3]}
    wanted = {name: symbol(name) for name in ("S", "respiration", "water")}
    totals = {"respired": symbol("respiration")}
    found = farm().simulator().run(planned, values, instants=wanted, totals=totals, start=Start())
    joined = pt.concatenate([*found.instants.values(), *found.totals.values()])
    outputs = [joined, pytensor.grad((joined**2).sum(), x)]
    return pytensor.function([x], outputs, mode="FAST_COMPILE")([0.05, 0.02, 0.08, 0.4])


@pytest.mark.parametrize("runs", [1, 3])
def test_results_and_gradients_are_those_of_single_steps(runs, monkeypatch):
    stretched = results(runs)
    monkeypatch.setattr(stepping, "_LEAST_STEPS", np.inf)
    for found, expected in zip(stretched, results(runs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-13)


def test_result_that_is_undefined_only_where_it_is_not_wanted_is_no_failure():
    model = pysbm.SoilModel("ratio", step=1)
    C = model.pool("C", initial=0)
    model.flux(None, C, 2)
    model.output("inverse", 1 / C)
    np.testing.assert_allclose(model.simulate([1, 500])["inverse"], [0.5, 0.001])


def test_weather_worked_out_beforehand_changes_nothing(monkeypatch):
    model, rng = pysbm.SoilModel("field", step=1), np.random.default_rng(3)
    rain, sun, heat = (model.driver(name) for name in ("rain", "sun", "heat"))
    model.driver("unread")
    deficit, C = model.state("deficit", initial=0), model.pool("C", initial=9)
    model.assign(deficit, sympy.Max(0, sympy.Min(model.parameter("room"), deficit + sun - rain)))
    model.output("stock", C + model.pool("inert", initial=rain))
    model.stage("decay")
    model.flux(C, None, C * (1 - sympy.exp(-model.parameter("k", 0.1) * heat / (1 + deficit))))
    runs = [
        Run(
            str(days),
            Forcing(np.arange(days), days, {n: rng.random(days) for n in model.system.drivers}),
            np.array([0, 7.5, days]),
            changes=np.array([5.0]),
        )
        for days in range(20, 31)
    ]

    def solved():
        k = pt.dscalar()
        values = {"k": k, "room": Varying(np.linspace(0.2, 2, 22), np.arange(22))}
        wanted = {
            "instants": {"stock": symbol("stock"), "D": deficit},
            "totals": {"R": symbol("respiration")},
        }
        found = model.simulator().run(runs, values, **wanted, start=Start())
        joined = pt.concatenate([*found.instants.values(), *found.totals.values()])
        outputs = [joined, pytensor.grad((joined**2).sum(), k)]
        return pytensor.function([k], outputs, mode="FAST_COMPILE")(0.1)

    plain, used = solved(), []
    monkeypatch.setattr(problem, "_MANY_STEPS", 0)
    monkeypatch.setattr(
        weather, "reading", lambda *given, own=weather.reading: used.append(1) or own(*given)
    )
    for found, expected in zip(solved(), plain, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-13)
    assert used


def test_terms_worked_out_a_step_early_follow_each_change_of_parameters():
    model, warmth = pysbm.SoilModel("nested", step=1), np.linspace(-1, 1, 9)
    C, k = model.pool("C", initial=1), model.parameter("k")
    model.flux(C, None, C * (1 - sympy.exp(-sympy.exp(k * model.driver("warmth")))))
    run = Run(
        "", Forcing(np.arange(9.0), 9.0, {"warmth": warmth}), np.array([9.0]), np.array([4.0])
    )
    x = pt.dvector()
    values = {"k": Varying(x, np.arange(2))}
    found = model.simulator().run([run], values, instants={"C": C}, totals={}, start=Start())
    decay = -pt.log(found.instants["C"][0])
    evaluate = pytensor.function([x], [decay, pytensor.grad(decay, x)], mode="FAST_COMPILE")
    total, gradient = evaluate([0.3, -0.8])
    rates = np.exp(np.repeat([0.3, -0.8], [4, 5]) * warmth)
    assert total == pytest.approx(rates.sum(), rel=1e-13)
    np.testing.assert_allclose(gradient, np.add.reduceat(rates * warmth, [0, 4]), rtol=1e-12)


def leaky_chain(rate_of=lambda pool: pool):
    model = pysbm.SoilModel("chain", step=1)
    fast, slow = model.pool("fast", initial=1), model.pool("slow", initial=0)
    pace = sympy.exp(-model.parameter("k") * sympy.exp(model.driver("warmth")))
    model.flux(None, fast, model.parameter("supply"))
    model.flux(fast, slow, (1 - pace) * fast)
    model.flux(slow, None, 0.01 * rate_of(slow))
    return model


def chain_with_gradient(model, lengths):
    rng = np.random.default_rng(3)
    runs = [
        Run("", Forcing(np.arange(n), n, {"warmth": rng.normal(size=int(n))}), np.array([2, n]))
        for n in lengths
    ]
    x = pt.dvector()
    values = {"k": x[0], "initial_fast": x[1], "supply": Varying(x[2:], np.arange(len(runs)))}
    wanted = {"instants": {"slow": symbol("slow") ** 2}, "totals": {"R": symbol("respiration")}}
    found = model.simulator().run(runs, values, **wanted, start=Start())
    joined = pt.concatenate([found.instants["slow"], found.totals["R"]])
    at = np.r_[0.2, 1.5, rng.uniform(0.5, 1, len(runs))]
    outputs = [joined, pytensor.grad((joined**2).sum(), x)]
    return pytensor.function([x], outputs, mode="FAST_COMPILE"), at


@pytest.mark.parametrize("lengths", [[70.0] * 9, [3.0, 70.0, 33.0, 64.0, 5.0]], ids=["even", "not"])
def test_tangents_give_the_gradient_of_the_reverse_pass(lengths, monkeypatch):
    evaluate, at = chain_with_gradient(leaky_chain(), lengths)
    steps = 1e-6 * np.eye(len(at))
    changes = [(evaluate(at + s)[0] ** 2 - evaluate(at - s)[0] ** 2).sum() / 2e-6 for s in steps]
    np.testing.assert_allclose(evaluate(at)[1], changes, rtol=1e-6)

    monkeypatch.setattr(problem, "_STEPS_PAST_TAPE", 0)
    carrying, _ = chain_with_gradient(leaky_chain(), lengths)
    assert all(n.op.request.tangents for n in carrying.maker.fgraph.apply_nodes if solves(n))
    for found, expected in zip(carrying(at), evaluate(at), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def solves(node):
    return hasattr(node.op, "request")


def test_a_root_of_an_empty_pool_is_left_to_the_reverse_pass(monkeypatch):
    monkeypatch.setattr(problem, "_STEPS_PAST_TAPE", 0)
    evaluate, at = chain_with_gradient(leaky_chain(sympy.sqrt), [9.0] * 4)
    assert np.isfinite(evaluate(at)[1]).all()


def test_blocks_that_find_no_room_on_the_tape_are_solved_again(monkeypatch):
    evaluate, at = chain_with_gradient(leaky_chain(), [70.0] * 20)
    expected = evaluate(at)[1]
    for room in (12, 6000):
        monkeypatch.setattr(problem, "tape_sizes", lambda *_, room=room: (room, 0))
        np.testing.assert_array_equal(evaluate(at)[1], expected)


def thirsty_soil():
    model = pysbm.SoilModel("thirsty", step=1)
    water, carbon = model.pool("water", initial=1, substance="water"), model.pool("C", initial=5)
    lately, rain = model.state("lately", initial=0), model.driver("rain")
    model.assign(lately, 0.5 * lately + rain)
    model.flux(None, water, rain, "rain_in")
    model.flux(water, None, water * (1 - sympy.exp(-model.parameter("k") * water)), "drainage")
    activity = sympy.tanh(water) * sympy.exp(-lately)
    decay = model.parameter("supply") * activity / model.run_mean("usual", activity)
    model.flux(None, carbon, 0.1)
    model.flux(carbon, None, carbon * (1 - sympy.exp(-0.02 * decay)))
    return model


@pytest.mark.parametrize("lengths", [[1100], [150, 333], [140, 200, 131, 160, 129]], ids=str)
def test_pools_handed_on_from_a_run_mean_change_nothing(lengths, monkeypatch):
    rng = np.random.default_rng(5)
    runs = []
    for n in lengths:
        forcing = Forcing(np.arange(float(n)), n - 0.5, {"rain": rng.random(n)})
        runs.append(Run("", forcing, np.arange(3.0, n - 1), np.array([70.0])))

    def solved():
        x = pt.dvector()
        values = {"k": Varying(x[1:], np.tile([0, 1], len(runs))), "supply": x[0]}
        wanted = {"instants": {n: symbol(n) for n in ("respiration", "water")}, "totals": {}}
        found = thirsty_soil().simulator().run(runs, values, **wanted, start=Start())
        joined = pt.concatenate([*found.instants.values()])
        outputs = [joined, pytensor.grad((joined**2).sum(), x)]
        function = pytensor.function([x], outputs, mode="FAST_COMPILE")
        requests = [node.op.request for node in function.maker.fgraph.apply_nodes if solves(node)]
        return function([0.8, 0.3, 0.6]), requests

    found, requests = solved()
    assert any(request.stretch for request in requests)
    assert any(request.courses for request in requests) == (len(runs) <= problem.FEW_RUNS)
    monkeypatch.setattr(stepping, "_LEAST_STEPS", np.inf)
    monkeypatch.setattr(means, "FEW_RUNS", 0)
    for ours, plain in zip(found, solved()[0], strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-11)
