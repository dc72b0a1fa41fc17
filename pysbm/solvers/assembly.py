"""Choosing a request's method, and gathering its kernels. Nothing is compiled here."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from pysbm.errors import ModelError
from pysbm.solvers import tangents, weather
from pysbm.solvers.compiler.derivatives import slopes
from pysbm.solvers.compiler.graph import Pace
from pysbm.solvers.compiler.kernels import Kernel, Kernels, hoist, without_unread
from pysbm.solvers.layout import ENTER, JUMP, OBSERVE, PARAMETERS, START, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.request import Request
from pysbm.solvers.settings import LIBRARY_METHODS
from pysbm.solvers.steppers import (
    backward_euler,
    exponential,
    fixed_step,
    library,
    rosenbrock,
    settling,
    switching,
)
from pysbm.solvers.steppers.base import Stepper
from pysbm.solvers.steppers.linear import is_banded

# Above this many pools and totals, powers of a matrix cost more than Rosenbrock steps.
_MOST_EXPONENTIAL_STATES = 12
_STEPPERS: dict[str, Callable[[Equations], Stepper]] = {
    "exponential": exponential.stepper,
    "rosenbrock": rosenbrock.stepper,
    "switching": switching.stepper,
    "backward_euler": backward_euler.stepper,
    "settling": settling.stepper,
    "map": fixed_step.stepper,
    **dict.fromkeys(LIBRARY_METHODS, library.stepper),
}


@cache
def choose_method(request: Request) -> str:
    """The method asked for, if the system allows it; for "auto", the best for its structure."""
    system, method = request.system, request.solver.method
    if system.step is not None:
        if method not in ("auto", "map"):
            raise ModelError(
                f'{system.name} is a fixed step, so its solver is "map", not "{method}".'
            )
        return "map"
    if method == "map":
        raise ModelError(f'The solver "map" needs a fixed step, and {system.name} has none.')
    if request.at_rest:
        return "settling"
    if method in LIBRARY_METHODS:
        library_module(method).require()
    if method not in ("auto", "exponential"):
        return method
    equations = Equations(request)
    is_layered = any(place.layers for place in equations.state)
    is_exact = not is_layered and equations.is_linear
    if method == "exponential" and not is_exact:
        raise ModelError(
            'The solver "exponential" needs fluxes and totals that are linear in the pools, '
            f'stepwise drivers, no layers and no explicit time. Use "rosenbrock" for {system.name}.'
        )
    is_small = len(equations.state) <= _MOST_EXPONENTIAL_STATES
    if is_exact and (is_small or method != "auto"):
        return "exponential"
    return "rosenbrock" if is_layered else "switching"


@cache
def can_settle(request: Request) -> bool:
    """Whether the steady state can be found layer by layer."""
    equations = Equations(request)
    rates = equations.rates(equations.state, equations.begin)
    return is_banded(equations.state, slopes(rates, equations.state))


def library_module(method: str) -> Any:
    return import_module(f"pysbm.solvers.steppers.{method}")


@cache
def weather_terms(request: Request) -> int:
    """How many terms of a fixed step follow from its drivers alone."""
    equations = Equations(request)
    return len(weather.terms_of(equations, _of_stepper(equations)))


@cache
def gains_from_tangents(request: Request) -> bool:
    equations = Equations(request)
    return tangents.are_quicker(equations, _gathered(equations))


def assemble(equations: Equations) -> list[dict[int, Kernel]]:
    """All kernels by kind, with what changes slowly lifted out of them.

    A second set follows if other kernels serve where a gradient is wanted.
    """
    request, kernels = equations.request, _gathered(equations)
    sets = [kernels]
    if request.takes_many_steps:
        sets = [{kind: kernel.untaped() for kind, kernel in kernels.items()}]
        if request.is_differentiated:
            sets.append(tangents.carried(equations, kernels) if request.tangents else kernels)
    return [_with_parameters_lifted(equations, kernels) for kernels in sets]


def _with_parameters_lifted(equations: Equations, kernels: Kernels) -> dict[int, Kernel]:
    lifted, rest = hoist(kernels.values(), Pace.PARAMETERS, equations.memory)
    return {PARAMETERS: lifted, **dict(zip(kernels, rest, strict=True))}


def _gathered(equations: Equations) -> dict[int, Kernel]:
    kernels = _of_stepper(equations)
    if role := equations.request.weather:
        kernels = getattr(weather, role)(equations, kernels)
    if STEP in kernels and equations.step and not equations.request.stretch:
        kernels |= fixed_step.looking_ahead(equations, kernels[STEP])
    return kernels


def _of_stepper(equations: Equations) -> dict[int, Kernel]:
    request = equations.request
    kernels = {START: equations.start_kernel(), OBSERVE: equations.observe_kernel()}
    if request.events:
        kernels[JUMP] = equations.jump_kernel()
    if request.advances:
        stepper = _STEPPERS[choose_method(request)](equations)
        kernels |= stepper.kernels
        if stepper.hoists_drivers:
            kernels[ENTER], rest = hoist(stepper.kernels.values(), Pace.DRIVERS, equations.memory)
            kernels |= zip(stepper.kernels, rest, strict=True)
    return without_unread(kernels) if equations.step else kernels
