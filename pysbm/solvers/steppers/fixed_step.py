"""Models published as a fixed step: the step itself is the method."""

from dataclasses import replace

from pysbm.solvers.compiler.elementary import EXPANSIONS
from pysbm.solvers.compiler.graph import Pace, load, substitute, walk
from pysbm.solvers.compiler.kernels import Kernel, offset
from pysbm.solvers.layout import ENTER, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers import stretches
from pysbm.solvers.steppers.base import Stepper

_COSTLY = {*EXPANSIONS, "sin", "cos"}


def stepper(equations: Equations) -> Stepper:
    if equations.request.stretch:
        return stretches.stepper(equations)
    pairs = zip(equations.state, equations.stepped(), strict=True)
    updates = {place: new for place, new in pairs if new is not place}
    costly = [
        node
        for node in walk(updates.values())
        if node.op in _COSTLY and node.pace > Pace.PARAMETERS
    ]
    request = equations.request
    row_size = request.row_size if request.takes_many_steps else 0
    step = Kernel(updates=updates, remember=costly, when=equations.is_stepping, row_size=row_size)
    return Stepper({STEP: step})


def looking_ahead(equations: Equations, step: Kernel) -> dict[int, Kernel]:
    """Work out a step early the costly terms of drivers that other such terms would wait for."""
    costly = [n for n in walk(step.values) if n.op in _COSTLY and n.pace == Pace.DRIVERS]
    awaited = walk(argument for node in costly for argument in node.args)
    early = [n for n in awaited if n.op in (*_COSTLY, "reciprocal") and n.pace == Pace.DRIVERS]
    places = {n: equations.memory.place(n.layers, active=n.active) for n in early}
    next_row = {
        n: load("row", offset(n) + equations.request.row_size, n.layers, n.pace, False)
        for n in walk(places)
        if n.op == "load" and n.data[0] == "row"
    }
    ahead = dict(zip(places.values(), substitute(list(places), next_row), strict=True))
    step = step.with_values(substitute(step.values, places))
    # A term may lie in a branch that the next step does not take.
    guarded = frozenset(ahead)
    return {
        ENTER: Kernel(updates={place: node for node, place in places.items()}, guarded=guarded),
        STEP: replace(step, updates={**step.updates, **ahead}, guarded=guarded),
    }
