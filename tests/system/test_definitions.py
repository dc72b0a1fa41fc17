import json

import numpy as np
import pymc as pm
import pytest
import sympy

import pysbm
from pysbm.errors import ModelError
from pysbm.system import System
from pysbm.system.expressions import evaluate, from_tree, parse
from tests.solvers.support import decay_model
from tests.solvers.test_fixed_step import rothc
from tests.solvers.test_layers import column


@pytest.mark.parametrize(
    "model", [*pysbm.models.catalogue().values(), rothc(), column()], ids=lambda m: m.name
)
def test_a_definition_survives_json(model):
    stored = json.loads(json.dumps(model.system.to_dict(), allow_nan=False))
    reread = System.from_dict(stored)
    assert reread.equations() == model.system.equations()
    assert reread.to_dict() == stored


def test_a_model_shows_its_equations_as_text_and_typeset():
    model = decay_model()
    assert "dC/dt        = -C*k + u" in repr(model)
    assert r"\frac{d}{d t} C &= - C k + u" in model._repr_markdown_()


def test_carbon_lost_is_respiration_unless_named():
    model = decay_model()
    model.flux(sympy.Symbol("C"), None, 0.3 * sympy.Symbol("C"), name="leaching")
    run = model.simulate([0], initial={"C": 10}, drivers={"u": 0})
    assert (float(run["respiration"][0]), float(run["leaching"][0])) == pytest.approx((1, 3))


def test_a_pymc_prior_is_stored_as_data():
    model = pysbm.SoilModel("m")
    model.parameter("k", 0.1, prior=pm.LogNormal.dist(-2, 1))
    assert model.system.parameters["k"].prior == pysbm.Prior("LogNormal", mu=-2, sigma=1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, C, k: m.pool("k"), "already has something named 'k'"),
        (lambda m, C, k: m.pool("my pool"), "cannot be a name"),
        (lambda m, C, k: m.flux(C, None, sympy.Symbol("K") * C), "Did you mean 'k'"),
        (lambda m, C, k: m.flux("C", None, 1), "Pass the symbol"),
        (lambda m, C, k: m.flux(C, C, 1), "two different ends"),
        (lambda m, C, k: m.flux(C, m.pool("N", substance="N"), 1), "does not balance"),
        (lambda m, C, k: m.reaction("r", 1, {C: -1, "C": k}), "does not balance"),
        (lambda m, C, k: m.flux(m.state("water"), None, 1), "not mass"),
        (lambda m, C, k: m.change(C, 1), "holds mass"),
        (lambda m, C, k: m.flux(C, None, sympy.gamma(C)), "Unknown function 'gamma'"),
        (lambda m, C, k: m.flux(C, None, C / 0), "not a finite real number"),
        (lambda m, C, k: m.stage("late"), "needs a fixed step"),
        (lambda m, C, k: m.pool("deep", layered=True), "call layers"),
        (lambda m, C, k: m.pool("D", initial=C), "cannot depend on C"),
        (lambda m, C, k: m.parameter("p", 2, upper=1), "beyond its upper bound"),
        (lambda m, C, k: m.bound(k, lower=C), "only other parameters"),
        (lambda m, C, k: m.bound(k, lower=m.parameter("p", 0, upper=k)), "lead back"),
    ],
)
def test_mistakes_are_named_where_they_are_made(mistake, message):
    model = pysbm.SoilModel("m")
    with pytest.raises(ModelError, match=message):
        mistake(model, model.pool("C"), model.parameter("k", 0.1))


def test_text_is_read_as_arithmetic():
    expression = parse("max(a, 2)^2 / 4 + (exp(E) if E > 0 else -1)")
    assert evaluate(expression, {"a": 3.0, "E": 1.0}, np) == pytest.approx(2.25 + np.e)


@pytest.mark.parametrize(
    "text", ["open('x')", "a.b", "[1]", "lambda: 1", "1 +", "exp()", "x" * 20_000]
)
def test_text_that_is_not_arithmetic_is_refused(text):
    with pytest.raises(ModelError):
        parse(text)


def test_a_stored_tree_can_name_only_known_operations():
    with pytest.raises(ModelError, match="not a stored expression"):
        from_tree(["print", "x"])
