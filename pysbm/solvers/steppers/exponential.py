"""The exact solution of a linear system between changes of its drivers.

For dy/dt = A y + b, one step is y + F [y, 1] with F = exp(h [A, b]) - I. F comes from a Taylor
series over a short step, doubled up to h. Keeping the identity out of F keeps slow pools accurate
however fast the others are. F is reused until the drivers or the length of the step change.
"""

import math

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import slopes
from pysbm.solvers.compiler.elementary import two_to
from pysbm.solvers.compiler.graph import ZERO, Node, where
from pysbm.solvers.compiler.kernels import Kernel
from pysbm.solvers.layout import NOT_FINITE, PLAN, REFINE, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers.base import Stepper

type Matrix = dict[tuple[int, int], Node]

# The series is cut where its remainder, 0.0625**8 / 9!, is rounding error.
_DEGREE, _SHORT_STEP = 8, 0.0625


def stepper(equations: Equations) -> Stepper:
    state, memory = equations.state, equations.memory
    system = _system_matrix(equations)
    length = equations.end - equations.begin

    pools = range(len(equations.pools))
    norm = length * graph.add_up(
        graph.abs(value) for (i, j), value in system.items() if i in pools and j in pools
    )
    halvings = graph.maximum(0.0, graph.floor(graph.log(norm / _SHORT_STEP) / math.log(2)) + 1)
    short = graph.frozen(length * two_to(-halvings))
    scaled = {entry: value * short for entry, value in system.items()}
    series = scaled
    for order in range(_DEGREE, 1, -1):
        series = _sum(scaled, {e: v * (1 / order) for e, v in _product(scaled, series).items()})

    filled = series
    while len(grown := _sum(filled, _product(filled, filled))) > len(filled):
        filled = grown
    active = any(value.active for value in system.values())
    change = {entry: memory.place(active=active) for entry in filled}
    doublings_left = memory.place()
    unusable = ~(norm < 1e300)
    plan = Kernel(
        updates={place: series.get(entry, ZERO) for entry, place in change.items()},
        control={doublings_left: halvings, equations.status: where(unusable, NOT_FINITE, 0.0)},
        needs_next=halvings > 0,
        failed=unusable,
    )
    doubled = _sum({e: place * 2.0 for e, place in change.items()}, _product(change, change))
    refine = Kernel(
        updates={place: doubled[entry] for entry, place in change.items()},
        control={doublings_left: doublings_left - 1},
        when=doublings_left > 0,
        again=doublings_left > 1,
    )
    extended = [*state, graph.ONE]
    step = Kernel(
        updates={
            place: place + graph.add_up(v * extended[j] for (i, j), v in change.items() if i == row)
            for row, place in enumerate(state)
        }
    )
    return Stepper({PLAN: plan, REFINE: refine, STEP: step})


def _system_matrix(equations: Equations) -> Matrix:
    """A, with b as one more column."""
    state = equations.state
    columns = {place: number for number, place in enumerate(state)}
    rows = slopes(equations.rates(state, equations.begin), state)
    matrix = {(i, columns[y]): slope for i, row in enumerate(rows) for (y, _), slope in row.items()}
    inputs = equations.rates([ZERO] * len(state), equations.begin)
    return matrix | {(i, len(state)): rate for i, rate in enumerate(inputs) if rate is not ZERO}


def _sum(left: Matrix, right: Matrix) -> Matrix:
    return {entry: left.get(entry, ZERO) + right.get(entry, ZERO) for entry in left | right}


def _product(left: Matrix, right: Matrix) -> Matrix:
    product: Matrix = {}
    for (i, k), first in left.items():
        for (middle, j), second in right.items():
            if middle == k:
                product[i, j] = product.get((i, j), ZERO) + first * second
    return product
