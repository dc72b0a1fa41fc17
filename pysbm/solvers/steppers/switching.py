"""Explicit steps across intervals over which a system is not stiff, Rosenbrock across the rest.

Between daily or monthly drivers most soil models are not stiff, and an explicit step costs half as
much. The explicit pair is that of Tsitouras (2011, Comput. Math. Appl. 62, 770).
"""

from dataclasses import replace

from pysbm.solvers.compiler.graph import ZERO, Node
from pysbm.solvers.layout import PLAN, REFINE, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers.adaptive import Pacing, Trial, combine, smaller
from pysbm.solvers.steppers.base import Stepper
from pysbm.solvers.steppers.linear import Vector
from pysbm.solvers.steppers.rosenbrock import rodas

_WEIGHTS = (
    (),
    (0.161,),
    (-0.008480655492356989, 0.335480655492357),
    (2.897153057105493, -6.359448489975075, 4.362295432869581),
    (5.325864828439257, -11.748883564062828, 7.495539342889836, -0.09249506636175525),
    (
        5.86145544294642,
        -12.92096931784711,
        8.159367898576159,
        -0.071584973281401,
        -0.028269050394068383,
    ),
    (
        0.09646076681806523,
        0.01,
        0.4798896504144996,
        1.379008574103742,
        -3.290069515436081,
        2.324710524099774,
    ),
)
_TIMES = (0.0, 0.161, 0.327, 0.9, 0.9800255409045097, 1.0, 1.0)
_ERROR_WEIGHTS = (
    *(-0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995),
    *(-0.1447110071732629, 0.5823571654525552, -0.45808210592918697, 1 / 66),
)
# In units of the fastest time scale: the longest stable step, and the longest interval worth it.
_STABLE_STEP, _LONGEST_INTERVAL = 3.0, 40.0
# Steps this far below the stable one mean that the system has stiffened within the interval.
_STIFFENED = 1e-2


def stepper(equations: Equations) -> Stepper:
    pacing, longest, is_explicit = (
        Pacing(equations),
        equations.memory.place(),
        equations.memory.place(),
    )
    plan, rate = pacing.plan(), pacing.fastest_rate()
    is_mild = rate * pacing.span <= _LONGEST_INTERVAL
    control = {
        longest: _STABLE_STEP * pacing.span / (rate * pacing.span + 1e-3),
        is_explicit: is_mild,
    }
    plan = replace(plan, control={**plan.control, **control}, needs_next=is_mild)

    chosen = is_explicit & (pacing.proposal > _STIFFENED * smaller(longest, pacing.span))
    explicit = pacing.attempt(_tsitouras, chosen, longest)
    explicit = replace(explicit, needs_next=explicit.control[pacing.elapsed] < pacing.span)
    return Stepper({PLAN: plan, REFINE: explicit, STEP: pacing.attempt(rodas)}, hoists_drivers=True)


def _tsitouras(equations: Equations, time: Node, step: Node) -> Trial:
    stages: list[Vector] = []
    remember: Vector = []
    for weights, fraction in zip(_WEIGHTS, _TIMES, strict=True):
        state = combine(equations.state, [step * weight for weight in weights], stages)
        remember += state
        stages.append(equations.rates(state, time + step * fraction))
    errors = combine([ZERO] * len(state), _ERROR_WEIGHTS, stages)
    return Trial(state, [error * step for error in errors], remember=remember)
