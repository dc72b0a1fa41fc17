"""The same rates through the ``sunode`` package, with its adjoint."""

import operator
import threading
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import sympy

from pysbm.errors import SolverError
from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.kernels import offset
from pysbm.solvers.steppers.library import Places
from pysbm.solvers.steppers.python_library import AbstractPythonStepper
from pysbm.tables.forcing import Floats

_TO_SYMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(sympy, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    "power": operator.pow,
    "reciprocal": lambda x: 1 / x,
    "expm1": lambda x: sympy.exp(x) - 1,
    "log1p": lambda x: sympy.log(1 + x),
}


def require() -> None:
    if find_spec("sunode") is None:
        raise SolverError(
            'solver="sunode" needs the sunode package, which is not on PyPI: see '
            'https://github.com/pymc-devs/sunode. solver="cvodes" runs the same method without it.'
        )


class LibraryStepper(AbstractPythonStepper):
    def __init__(self, record: Any, places: Places) -> None:
        import sunode

        super().__init__(record, places)
        self._coefficients = [offset(node) for node in places.coefficients]
        self._wanted = [self._coefficients.index(place) for place in places.differentiated]
        # sunode wants at least one parameter.
        params, states = {"c": (len(self._coefficients) + 1,)}, {"y": (places.size,)}
        problem = sunode.symode.SympyProblem(
            params, states, self._rates_in_sympy, derivative_params=[("c",)]
        )
        self._solver = sunode.solver.AdjointSolver(
            problem, interpolation="hermite", checkpoint_n=1000
        )
        # sunode's README sets tolerances and step limits through these, having no other way.
        self._lib, self._forward_ode = sunode._cvodes.lib, self._solver._ode
        self._backward_ode = self._forward_ode, self._solver._odeB
        self._lib.CVodeSetMaxNumSteps(self._forward_ode, places.limits.max_steps)
        self._lib.CVodeSetMaxNumStepsB(*self._backward_ode, places.limits.max_steps)
        self._lib.CVodeSetMaxHnilWarns(self._forward_ode, -1)
        self._in_use = threading.RLock()

    def _rates_in_sympy(self, time: Any, state: Any, parameters: Any) -> dict[str, Any]:
        known = dict(zip(self._coefficients, parameters.c, strict=False))
        known |= {self.places.time: time, **dict(enumerate(state.y, start=self.places.trial))}
        results = list(self.places.rates_kernel.results.values())
        terms: dict[graph.Node, Any] = {}
        for node in graph.walk(results):
            if node.layers or (node.args and node.op not in _TO_SYMPY):
                raise SolverError(
                    'solver="sunode" takes only smooth rates of pools without layers. Use "cvodes".'
                )
            if node.args:
                terms[node] = _TO_SYMPY[node.op](*(terms[arg] for arg in node.args))
            else:
                terms[node] = known[offset(node)] if node.op == "load" else sympy.Float(node.data)
        return {"y": np.array([terms[result] for result in results])}

    def advance(self, work: Floats, begin: float, end: float, state: Floats) -> Floats:
        reached = np.empty((1, len(state)))
        with self._in_use:
            self._lib.CVodeSStolerances(
                self._forward_ode, self.rtol, self.atol(work, begin, end, state)
            )
            self._solver.set_params_dict({"c": np.append(work[self._coefficients], 0.0)})
            self._solver.solve_forward(begin, np.array([end]), state, reached)
        return reached[0]

    def retreat(
        self, work: Floats, begin: float, end: float, state: Floats, cotangent: Floats
    ) -> tuple[Floats, Floats]:
        times, scale = np.array([end]), np.abs(cotangent).max()
        _, gained, adjoint = self._solver.make_output_buffers(times)
        with self._in_use:
            self.advance(work, begin, end, state)
            # The cotangent goes in at unit size, to suit these absolute tolerances.
            self._lib.CVodeSStolerancesB(*self._backward_ode, self.rtol, self.rtol / 1000)
            self._lib.CVodeQuadSStolerancesB(*self._backward_ode, self.rtol, self.rtol)
            self._solver.solve_backward(end, begin, times, [cotangent / scale], gained, adjoint)
        return -scale * adjoint, scale * gained[self._wanted]
