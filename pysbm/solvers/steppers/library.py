"""What steppers from other libraries share: the rates as a kernel, and where their numbers lie.

Such a stepper supplies the forward and reverse of the STEP kernel itself. A stretch is a span
with no change of drivers or parameters and no event; a library may integrate right through one.
"""

from collections.abc import Mapping

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import ONE
from pysbm.solvers.compiler.kernels import Kernel, offset
from pysbm.solvers.layout import PLAN, RATES, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers.base import Stepper

# Room in the work array for a library's own pointers and flags.
HANDLES = 24


def stepper(equations: Equations) -> Stepper:
    state, memory = equations.state, equations.memory
    origin = [memory.place(place.layers) for place in (equations.begin, *state)]
    is_new, *_ = [memory.place() for _ in range(1 + HANDLES)]
    plan = Kernel(
        updates=dict(zip(origin, (equations.begin, *state), strict=True)), control={is_new: ONE}
    )
    time, trial = memory.place(), [memory.place(place.layers, active=True) for place in state]
    results = [memory.place(place.layers, active=True) for place in state]
    rates = Kernel(results=dict(zip(results, equations.rates(trial, time), strict=True)))
    # Stands in for the library's step, to give it a frame that holds the state.
    step = Kernel(updates=dict(zip(state, state, strict=True)))
    return Stepper({PLAN: plan, STEP: step, RATES: rates}, hoists_drivers=True)


class Places:
    """Offsets in the work array, in the order in which ``stepper`` laid them out."""

    def __init__(self, equations: Equations, kernels: Mapping[int, Kernel]) -> None:
        self.limits, self.rates_kernel = equations.request.solver.limits(), kernels[RATES]
        self.size = sum(place.layers or 1 for place in equations.state)
        self.pools = sum(place.layers or 1 for place in equations.pools)
        self.state, self.status = offset(equations.state[0]), offset(equations.status)
        self.row_size = equations.request.row_size
        self.origin = offset(next(iter(kernels[PLAN].updates)))
        self.is_new = self.origin + 1 + self.size
        self.time = self.is_new + 1 + HANDLES
        self.trial, self.rates = self.time + 1, self.time + 1 + self.size
        read = (node for node in graph.walk(kernels[RATES].values) if node.op == "load")
        self.coefficients = [node for node in read if node.pace < graph.Pace.STATE]
        self.differentiated = [
            offset(node) + layer
            for node in self.coefficients
            for layer in range(node.layers or 1)
            if node.active
        ]
