"""What a stepper hands to the time loop."""

from collections.abc import Mapping
from dataclasses import dataclass

from pysbm.solvers.compiler.kernels import Kernel


@dataclass(frozen=True)
class Stepper:
    """Kernels by kind. With ``hoists_drivers``, terms of drivers are computed once per change."""

    kernels: Mapping[int, Kernel]
    hoists_drivers: bool = False
