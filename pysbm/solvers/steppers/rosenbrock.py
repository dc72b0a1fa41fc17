"""Rodas5P: a fifth-order Rosenbrock method for any stiffness (Steinebach 2023, BIT 63, 27)."""

from pysbm.solvers.compiler.derivatives import slopes
from pysbm.solvers.compiler.graph import ZERO, Node
from pysbm.solvers.layout import PLAN, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.steppers.adaptive import Pacing, Trial, combine
from pysbm.solvers.steppers.base import Stepper
from pysbm.solvers.steppers.linear import ShiftedJacobian, Vector

_GAMMA = 0.21193756319429014
_SIXTH = (
    *(-7.502846399306121, 2.561846144803919, -11.627539656261098),
    *(-0.18268767659942256, 0.030198172008377946),
)
_STATE_WEIGHTS = (
    (),
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _SIXTH,
    (*_SIXTH, 1.0),
    (*_SIXTH, 1.0, 1.0),
)
_STAGE_WEIGHTS = (
    (),
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (
        *(24.854864614690072, -3.0009227002832186, 47.4931110020768),
        *(5.5814197821558125, -0.6610691825249471),
    ),
    (
        *(30.91273214028599, -3.1208243349937974, 77.79954646070892),
        *(34.28646028294783, -19.097331116725623, -28.087943162872662),
    ),
    (
        *(37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047),
        *(-40.06618937091002, -54.66780262877968, -9.48861652309627),
    ),
)
_TIMES = (
    0,
    0.6358126895828704,
    0.4095798393397535,
    0.9769306725060716,
    0.4288403609558664,
    1,
    1,
    1,
)
_TIME_WEIGHTS = (
    *(_GAMMA, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069),
    *(0, 0, 0),
)


def stepper(equations: Equations) -> Stepper:
    pacing = Pacing(equations)
    return Stepper({PLAN: pacing.plan(), STEP: pacing.attempt(rodas)}, hoists_drivers=True)


def rodas(equations: Equations, time: Node, step: Node) -> Trial:
    state = equations.state
    rates = equations.rates(state, time)
    jacobian = ShiftedJacobian((1 / step) * (1 / _GAMMA), rates, state, detached=True)
    drift = [found.get((time, 0), ZERO) for found in slopes(rates, [time])]
    stages: list[Vector] = []
    for weights, corrections, fraction, drift_weight in zip(
        _STATE_WEIGHTS, _STAGE_WEIGHTS, _TIMES, _TIME_WEIGHTS, strict=True
    ):
        trial = combine(state, weights, stages)
        right = [value * (step * drift_weight) for value in drift]
        right = combine(right, [correction / step for correction in corrections], stages)
        trial_rates = equations.rates(trial, time + step * fraction)
        stages.append(jacobian.solve_implicitly(combine(right, [1.0], [trial_rates])))
    remember = [*(value for stage in stages for value in stage), *jacobian.factors]
    return Trial(combine(trial, [1.0], stages[-1:]), stages[-1], remember=remember)
