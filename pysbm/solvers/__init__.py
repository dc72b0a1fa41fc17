"""From a symbolic system to numbers and their gradients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pysbm.solvers.runs import Results, Run, Start, Varying
from pysbm.solvers.settings import METHODS, Solver

if TYPE_CHECKING:
    from pysbm.solvers.failures import Failures, watch_failures
    from pysbm.solvers.simulator import SystemSimulator

# These bring in Numba, which defining or printing a model does not need.
_HOMES = {"Failures": "failures", "watch_failures": "failures", "SystemSimulator": "simulator"}
__all__ = [
    "METHODS",
    "Failures",
    "Results",
    "Run",
    "Solver",
    "Start",
    "SystemSimulator",
    "Varying",
    "watch_failures",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
