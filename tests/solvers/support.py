"""Models and checks that several solver tests share."""

from importlib.util import find_spec

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pysbm
from pysbm.errors import SolverError
from pysbm.solvers.steppers import sundials


def _lacks_cvodes():
    try:
        sundials.require()
    except SolverError:
        return True
    return False


CVODES = pytest.param(
    "cvodes",
    marks=pytest.mark.skipif(_lacks_cvodes(), reason="no sundials4py wheel exports CVODES here"),
)
SUNODE = pytest.param(
    "sunode", marks=pytest.mark.skipif(not find_spec("sunode"), reason="sunode is not installed")
)
NONLINEAR_SOLVERS = ["rosenbrock", "switching", CVODES, "scipy", SUNODE]
ODE_SOLVERS = ["exponential", *NONLINEAR_SOLVERS]


def decay_model(time_unit="day"):
    model = pysbm.SoilModel("decay", time_unit=time_unit)
    carbon, rate, supply = model.pool("C"), model.parameter("k", 0.1), model.driver("u")
    model.flux(None, carbon, supply)
    model.flux(carbon, None, rate * carbon)
    return model


def differentiated(loss_of, size, mode="FAST_COMPILE"):
    """Turn ``loss_of(vector)`` into a function that returns its value and gradient."""
    x = pt.vector("x", shape=(size,))
    loss = loss_of(x)
    return pytensor.function([x], [loss, pt.grad(loss, x)], mode=mode)


def assert_gradient_matches_differences(loss_of, at, rtol=1e-5):
    at = np.asarray(at, dtype=float)
    function = differentiated(loss_of, len(at))
    steps = 1e-4 * np.diag(at)
    differences = np.array([(function(at + s)[0] - function(at - s)[0]) / 2e-4 for s in steps])
    scaled = function(at)[1] * at
    assert np.abs(scaled).max() > 0
    np.testing.assert_allclose(scaled, differences, rtol=rtol, atol=rtol * np.abs(scaled).max())
