"""From a symbolic system to numbers and their gradients."""

from pysbm.solvers.failures import Failures, watch_failures
from pysbm.solvers.runs import Results, Run, Start, Varying
from pysbm.solvers.settings import METHODS, Solver
from pysbm.solvers.simulator import SystemSimulator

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
