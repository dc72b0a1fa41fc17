"""Models published as a fixed step: the step itself is the method."""

from pysbm.solvers.compiler.kernels import Kernel
from pysbm.solvers.layout import STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers.base import Stepper


def stepper(equations: Equations) -> Stepper:
    updates = dict(zip(equations.state, equations.stepped(), strict=True))
    return Stepper({STEP: Kernel(updates=updates, when=equations.end > equations.begin)})
