"""Explicit Runge-Kutta steps: a short one, and a stride across the whole of a fast decay.

The short one is the 5(4) pair of Tsitouras (2011, Comput. Math. Appl. 62, 770). The stride has 18
stages but is only of fourth order: its other freedom is spent on following a pool that relaxes, for
up to 16 of its time scales. ``benchmarks/stride_weights.py`` fits its weights.
"""

from collections.abc import Sequence
from itertools import chain, pairwise, zip_longest

from pysbm.solvers.compiler.graph import ZERO, Node
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers.adaptive import Trial, combine
from pysbm.solvers.steppers.linear import Vector

# In time scales of the fastest decay: the longest steps, which leave a margin of stability.
SHORT_REACH, STRIDE_REACH = 3.0, 16.0
# The stride follows growth and oscillation for only so many of their time scales.
STRIDE_RADIUS = 4.0

_SHORT_WEIGHTS = (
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
_SHORT_ERRORS = (
    *(-0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995),
    *(-0.1447110071732629, 0.5823571654525552, -0.45808210592918697, 1 / 66),
)
_STRIDE_WEIGHTS = (
    (0.03104888992336637,),
    (-0.013346117742958876, 0.05909455782318533),
    (-0.0287117496812372, 0.1113437617203774),
    (-0.017807764131487738, 0.08249016138328287),
    (-0.10758389002514235, 0.1512142632310926),
    (-0.054638623168032134, 0.09425083066008502),
    (-0.01654384080780088, 0.12071285021324969),
    (-0.005737122240517602, 0.05819030179074087),
    (0.00016400025888149583, 0.07074068552012117),
    (-0.02427747550145841, 0.16789006235841716),
    (-0.1064326719647088, 0.07902670217706587),
    (-0.14358169343825694, 0.14796183739169855),
    (-0.08973513450017741, 0.15436170110128167),
    (-0.06137928538182071, 0.14262975877702389),
    (-0.055046929191975714, 0.11781275461179112),
    (-0.036647038927404896, 0.0942568830573682),
    (-0.019425497095410065, 0.059990602576412866),
    (-0.005569228769748096, 0.04328345799269559),
)
_STRIDE_ERRORS = (
    *(-0.0006304862397574591, 0.004439626400795951, -0.005038039263461677),
    *(-0.04775570827911571, 0.006495970180037546, 0.03195207996180296),
    *(0.04471394409123209, 0.01676519992630845, 0.010898560320915523),
    *(-0.009985220511085097, -0.013528153852937225, -0.1376040552317449),
    *(-0.017955358953018734, 0.016769857781849792, 0.06685055780359879),
    *(0.07888007447218606, 0.02520394886910505, -0.038940243378227796),
    -0.03153255409848359,
)


def short_step(equations: Equations, time: Node, step: Node) -> Trial:
    moves = [
        [new - old for old, new in zip_longest(*rows, fillvalue=0.0)]
        for rows in pairwise(_SHORT_WEIGHTS)
    ]
    states, slopes = _stages(moves, equations, time, step)
    return Trial(states[-1], _errors(_SHORT_ERRORS, slopes, step), remember=[*chain(*states)])


def stride(equations: Equations, time: Node, step: Node) -> Trial:
    states, slopes = _stages(_STRIDE_WEIGHTS, equations, time, step)
    # With many sites, working out the stages between these again is quicker than a longer tape.
    kept = [states[6], slopes[5], states[12], slopes[11]] if equations.request.lanes > 1 else states
    return Trial(states[-1], _errors(_STRIDE_ERRORS, slopes, step), [*chain(*kept)], is_long=True)


def _stages(
    moves: Sequence[Sequence[float]], equations: Equations, time: Node, step: Node
) -> tuple[list[Vector], list[Vector]]:
    """The states and their slopes. Each move leads to the next by weights on the latest slopes."""
    states, slopes, fraction = [equations.state], [equations.rates(equations.state, time)], 0.0
    for weights in moves:
        states.append(combine(states[-1], [step * w for w in weights], slopes[-len(weights) :]))
        fraction += sum(weights)
        slopes.append(equations.rates(states[-1], time + step * fraction))
    return states, slopes


def _errors(weights: Sequence[float], slopes: Sequence[Vector], step: Node) -> Vector:
    return [error * step for error in combine([ZERO] * len(slopes[0]), weights, slopes)]
