"""Explicit steps across intervals over which a system is not stiff, Rosenbrock across the rest.

Between daily drivers most soil models are not stiff, and one short explicit step will do. Between
monthly ones their fastest pool relaxes after each jump, and one stride may cross all of that.
"""

import math
from dataclasses import replace

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import ZERO, Node, where
from pysbm.solvers.compiler.kernels import Kernel, Memory
from pysbm.solvers.layout import PLAN, REFINE, STEP, STRIDE
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers import explicit
from pysbm.solvers.steppers.adaptive import Pacing, larger, smaller
from pysbm.solvers.steppers.base import Stepper
from pysbm.solvers.steppers.linear import has_positive_pivots
from pysbm.solvers.steppers.rosenbrock import rodas

# In time scales of the fastest decay, the longest interval that is worth explicit steps.
_LONGEST_INTERVAL = 40.0
# Steps this far below the stable one mean that the system has stiffened within the interval.
_STIFFENED = 1e-2
# A tighter tolerance would reject most strides, so they are not even compiled.
_TIGHTEST_FOR_STRIDES = 1e-5
_STRIDE_COST = 2.8  # in short steps
# The cost of the method in use is an average over about so many intervals. That of the other
# fades in each, so that it is tried again in the end.
_RECENT, _FADING = 5.0, 0.98


def stepper(equations: Equations) -> Stepper:
    pacing, place = Pacing(equations), equations.memory.place
    plan, span, shortest, longest = pacing.plan(), pacing.span, place(), place()
    # Steps at the edge of stability keep the pools within tolerance, but not their gradients.
    stiffness = larger(*map(pacing.fastest_rate, (equations.begin, equations.end))) * span
    is_mild, time_scale = stiffness <= _LONGEST_INTERVAL, span / (stiffness + 1e-3)
    stable = explicit.SHORT_REACH * time_scale
    floor = where(is_mild, _STIFFENED * smaller(stable, span), math.inf)
    plan = plan.setting({shortest: floor, longest: stable})
    short = pacing.attempt(explicit.short_step, shortest, longest)

    strides, long = ZERO, Kernel()
    if pacing.limits.rtol >= _TIGHTEST_FOR_STRIDES and not equations.layers:
        ledger = _Ledger(equations.memory)
        strides, accounts = ledger.balanced()
        reach = where(strides, _longest_stride(pacing, time_scale), stable)
        # What suited short steps says little of how long a stride can be.
        opening = where(strides & ~ledger.is_striding, span, plan.control[pacing.proposal])
        plan = plan.setting(
            {**accounts, longest: graph.shortcut(~strides, stable, reach), pacing.proposal: opening}
        )
        short = ledger.charging(short, 1.0)
        long = ledger.charging(pacing.attempt(explicit.stride, shortest, longest), _STRIDE_COST)
    kernels = {
        PLAN: replace(plan, needs_next=strides & is_mild, needs_second=is_mild),
        STRIDE: replace(long, needs_next=ZERO, needs_second=long.needs_next),
        REFINE: short,
        STEP: pacing.attempt(rodas),
    }
    return Stepper(kernels, hoists_drivers=True)


class _Ledger:
    """What an interval has lately cost in short steps and in strides, which decides between them.

    Each call is charged to all lanes, so they choose alike: both kernels would cost the sum.
    """

    def __init__(self, memory: Memory) -> None:
        self.is_striding, self._streak, self._spent = (memory.place() for _ in range(3))
        self._short_cost, self._stride_cost = memory.place(), memory.place()

    def charging(self, kernel: Kernel, cost: float) -> Kernel:
        return kernel.setting({self._spent: self._spent + cost})

    def balanced(self) -> tuple[Node, dict[Node, Node]]:
        """Whether to stride across the next interval, and the accounts as that begins."""
        weight = 1 / smaller(larger(self._streak, graph.ONE), graph.as_node(_RECENT))

        def updated(cost: Node, was_used: Node) -> Node:
            return where(was_used, cost + weight * (self._spent - cost), cost * _FADING)

        short = updated(self._short_cost, ~self.is_striding)
        long = updated(self._stride_cost, self.is_striding)
        strides = (short > long) & (short > _STRIDE_COST)
        goes_on = where(strides, self.is_striding, ~self.is_striding) & (self._spent > 0)
        return strides, {
            self.is_striding: strides,
            self._streak: where(goes_on, self._streak + 1, 1.0),
            self._spent: ZERO,
            self._short_cost: short,
            self._stride_cost: long,
        }


def _longest_stride(pacing: Pacing, time_scale: Node) -> Node:
    """Its whole reach, unless the pools might oscillate or grow too fast for that.

    Neither rate exceeds the spectral radius of the Jacobian's absolute values, with decay left off
    the diagonal (Bauer and Fike). The pivots tell whether that lies below a given rate.
    """
    reach = explicit.STRIDE_REACH * time_scale
    rate = explicit.STRIDE_RADIUS / smaller(pacing.span, reach)
    jacobian = pacing.jacobian(pacing.equations.begin)

    def margin(pool: Node, other: Node) -> Node:
        slope = jacobian[pool].get((other, 0), ZERO)
        return rate - larger(slope, ZERO) if other is pool else -graph.abs(slope)

    is_calm = has_positive_pivots(
        [[margin(pool, other) for other in jacobian] for pool in jacobian]
    )
    return where(is_calm, reach, explicit.STRIDE_RADIUS * time_scale)
