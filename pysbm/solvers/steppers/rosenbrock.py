"""Rodas4 (Hairer and Wanner, Solving Ordinary Differential Equations II), fourth order and L-stable.

One attempt at a step is one kernel, with its error control; each lane keeps its own step size.
"""

from collections.abc import Iterable, Sequence

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import slopes
from pysbm.solvers.compiler.graph import ZERO, Node, where
from pysbm.solvers.compiler.kernels import Kernel
from pysbm.solvers.layout import NOT_FINITE, PLAN, START, STEP, STEP_TOO_SMALL
from pysbm.solvers.lowering import Equations
from pysbm.solvers.settings import SMALL_POOL
from pysbm.solvers.steppers.base import Stepper
from pysbm.solvers.steppers.linear import ShiftedJacobian, Vector

_GAMMA = 0.25
_FIFTH = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950)
_STATE_WEIGHTS = (
    (),
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _FIFTH,
    (*_FIFTH, 1.0),
)
_STAGE_WEIGHTS = (
    (),
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160),
    (
        8.083246795921522,
        -7.981132988064893,
        -31.52159432874371,
        16.31930543123136,
        -6.058818238834054,
    ),
)
_TIMES = (0.0, 0.386, 0.21, 0.63, 1.0, 1.0)
_TIME_WEIGHTS = (0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0)

_FIRST_STEP = 1e-3  # of the first interval
_SAFETY, _MOST_GROWTH, _MOST_SHRINKAGE = 0.9, 6.0, 0.2
_DISTURBANCE = 0.1


def stepper(equations: Equations) -> Stepper:
    state, pools, memory = equations.state, equations.pools, equations.memory
    elapsed, proposal, peak = memory.place(), memory.place(), memory.place()

    span = equations.end - equations.begin
    remaining = span - elapsed
    wanted = where(proposal > 0, proposal, remaining * _FIRST_STEP)
    pieces = graph.floor(remaining / wanted + 0.95)
    is_last = pieces < 2
    step = graph.frozen(where(is_last, remaining, remaining / pieces))
    time = graph.frozen(equations.begin + elapsed)

    rates = equations.rates(state, time)
    jacobian = ShiftedJacobian(1 / (step * _GAMMA), rates, state, slopes(rates, state))
    drift = [found.get((time, 0), ZERO) for found in slopes(rates, [time])]
    stages: list[Vector] = []
    for weights, corrections, fraction, drift_weight in zip(
        _STATE_WEIGHTS, _STAGE_WEIGHTS, _TIMES, _TIME_WEIGHTS, strict=True
    ):
        trial = _combine(state, weights, stages)
        right = _combine(
            [d * (step * drift_weight) for d in drift], [c / step for c in corrections], stages
        )
        trial_rates = equations.rates(trial, time + step * fraction)
        stages.append(jacobian.solve([a + b for a, b in zip(right, trial_rates, strict=True)]))
    errors = stages[-1]
    new = [value + error for value, error in zip(trial, errors, strict=True)]

    solver = equations.request.solver
    new_peak = _larger(peak, _mean_size(new[: len(pools)]))
    floor = 1e-300 + (solver.atol / solver.rtol if solver.atol else new_peak * SMALL_POOL)
    sizes = [_larger(graph.abs(a), graph.abs(b)) for a, b in zip(pools, new, strict=False)]
    # Totals are differenced afterwards, so their error is judged against what they gain.
    sizes += [
        graph.abs(b - a) + graph.abs(b) * 0.01
        for a, b in zip(state[len(pools) :], new[len(pools) :], strict=True)
    ]
    probe = _Probe(equations, jacobian, step)
    square = _sum_of_squares(e / (size + floor) for e, size in zip(errors, sizes, strict=True))
    square = (square + probe.square) * (1 / solver.rtol**2)

    running = remaining > 0
    accepted = running & (square <= 1)
    factor = _SAFETY / graph.sqrt(graph.sqrt(graph.sqrt(square)))
    factor = where(
        factor > _MOST_SHRINKAGE,
        where(factor < _MOST_GROWTH, factor, _MOST_GROWTH),
        _MOST_SHRINKAGE,
    )
    # A step cut short by the end of the interval says little about the next.
    following = where(is_last & (factor >= 1), _larger(wanted, step * factor), step * factor)
    stalled = running & ~accepted & (step < _larger(elapsed * 1e-15, span * 1e-25))
    reason = where(square < float("inf"), STEP_TOO_SMALL, NOT_FINITE)
    attempt = Kernel(
        updates=dict(zip(state, new, strict=True)),
        control={
            elapsed: where(accepted, where(is_last, span, elapsed + step), elapsed),
            proposal: where(running, following, proposal),
            peak: where(accepted, new_peak, peak),
            equations.status: where(stalled, reason, 0.0),
            **{place: where(accepted, value, place) for place, value in probe.moved.items()},
        },
        remember=[*(value for stage in stages for value in stage), *jacobian.factors],
        when=accepted,
        again=running & ~(accepted & is_last),
        failed=stalled,
    )
    start = equations.start_kernel()
    begun = Kernel(updates=start.updates, control=probe.start(list(start.updates.values())))
    kernels = {START: begun, PLAN: Kernel(control={elapsed: ZERO}), STEP: attempt}
    return Stepper(kernels, hoists_drivers=True)


class _Probe:
    """A disturbance of the starting pools, whose decay the steps must also resolve.

    A system at rest shows no error at any step size, but its gradients still change with time.
    Four solves with the step's own matrix advance the disturbance by one step, and their fourth
    difference has the size of the step's error in it.
    """

    def __init__(self, equations: Equations, jacobian: ShiftedJacobian, step: Node) -> None:
        pools = equations.pools
        self.places = [equations.memory.place(pool.layers) for pool in pools]
        self.sizes = [equations.memory.place(pool.layers) for pool in pools]
        history = [self.places]
        for _ in range(5):
            right = [value / (step * _GAMMA) for value in history[-1]]
            right += [ZERO] * (len(equations.state) - len(pools))
            history.append(jacobian.solve(right)[: len(pools)])
        errors = _combine(history[1], (-4.0, 6.0, -4.0, 1.0), history[2:])
        self.moved = dict(zip(self.places, history[4], strict=True))
        self.square = _DISTURBANCE**2 * _sum_of_squares(
            error / (size + graph.abs(pool) + graph.abs(value))
            for error, size, pool, value in zip(errors, self.sizes, pools, self.places, strict=True)
        )

    def start(self, pools: Sequence[Node]) -> dict[Node, Node]:
        mean = _mean_size(pools)
        sizes = [graph.abs(pool) + where(mean > 0, mean * 1e-3, 1.0) for pool in pools]
        signed = [size * (-1.0) ** number for number, size in enumerate(sizes)]
        return dict(zip([*self.sizes, *self.places], [*sizes, *signed], strict=True))


def _combine(start: Vector, weights: Sequence[graph.Value], stages: Sequence[Vector]) -> Vector:
    for weight, stage in zip(weights, stages, strict=True):
        start = [value + part * weight for value, part in zip(start, stage, strict=True)]
    return start


def _larger(left: Node, right: Node) -> Node:
    return where(left > right, left, right)


def _mean_size(pools: Sequence[Node]) -> Node:
    sizes = (graph.total(graph.abs(pool), pool.layers) / (pool.layers or 1) for pool in pools)
    return graph.add_up(sizes) / len(pools)


def _sum_of_squares(values: Iterable[Node]) -> Node:
    return graph.add_up(graph.total(v * v, v.layers) / (v.layers or 1) for v in values)
