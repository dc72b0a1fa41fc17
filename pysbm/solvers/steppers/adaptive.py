"""Step-size control, shared by the adaptive methods. Each lane keeps its own step size.

One attempt at a step is one kernel, which the time loop repeats until the interval is crossed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import Slopes, slopes
from pysbm.solvers.compiler.graph import ONE, ZERO, Node, where
from pysbm.solvers.compiler.kernels import Kernel
from pysbm.solvers.layout import NOT_FINITE, STEP_TOO_SMALL
from pysbm.solvers.lowering import Equations
from pysbm.solvers.settings import SMALL_POOL
from pysbm.solvers.steppers.linear import Vector

_SAFETY, _MOST_GROWTH, _MOST_SHRINKAGE = 0.9, 6.0, 0.2


@dataclass(frozen=True)
class Trial:
    """A method's new state, its error, and what is worth keeping on the tape.

    The error of a long one is judged against its end alone, as a pool may all but empty in it.
    """

    state: Vector
    errors: Vector
    remember: Vector
    is_long: bool = False


type Method = Callable[[Equations, Node, Node], Trial]


class Pacing:
    """The controller's memory, and its kernels."""

    def __init__(self, equations: Equations) -> None:
        self.equations, place = equations, equations.memory.place
        self.elapsed, self.proposal, self.opening = place(), place(), place()
        self.peak, self.head_start = place(), place()
        self.limits = equations.request.solver.limits()
        self.span = equations.end - equations.begin
        self.remaining = self.span - self.elapsed

    def jacobian(self, time: Node) -> dict[Node, Slopes]:
        """By pool, the slopes of its rate in the present state."""
        pools = self.equations.pools
        rates = self.equations.rates(self.equations.state, time)[: len(pools)]
        return dict(zip(pools, slopes(rates, pools), strict=True))

    def fastest_rate(self, time: Node) -> Node:
        """About the largest eigenvalue of the Jacobian, whatever the units of the pools."""
        jacobian = self.jacobian(time)
        products = (
            graph.abs(slope * jacobian[other].get((pool, 0), ZERO))
            for pool, found in jacobian.items()
            for (other, distance), slope in found.items()
            if distance == 0
        )
        return graph.sqrt(graph.add_up(graph.total(value, value.layers) for value in products))

    def plan(self) -> Kernel:
        """Begin an interval with the step that suited the beginning of the last."""
        is_first = self.opening <= 0
        quickest = self.span / (self.fastest_rate(self.equations.begin) * self.span + 10)
        quickest = larger(quickest, self.span * 1e-12)
        return Kernel(
            control={
                self.elapsed: ZERO,
                self.proposal: where(is_first, self.span, self.opening),
                self.head_start: where(is_first, quickest - self.equations.begin, self.head_start),
            }
        )

    def attempt(
        self, method: Method, shortest: Node | None = None, longest: Node | None = None
    ) -> Kernel:
        """Try one step. A lane that needs one under the ``shortest`` is left to a later kernel."""

        def suits(proposal: Node) -> Node:
            return ONE if shortest is None else proposal > shortest

        equations = self.equations
        time = graph.frozen(equations.begin + self.elapsed)
        # A system at rest shows no error at any step size, but its gradients still change. Steps
        # that grow no faster than the run's age resolve every decay that began with it.
        wanted = smaller(self.proposal, (time + self.head_start) * (5 * self.limits.rtol**0.2))
        wanted = wanted if longest is None else smaller(wanted, longest)
        pieces = graph.floor(self.remaining / wanted + 0.95)
        is_last = pieces < 2
        step = where(is_last, self.remaining, self.remaining / pieces)
        step = graph.frozen(graph.shortcut(is_last, self.remaining, step))

        trial = method(equations, time, step)
        peak = larger(self.peak, _mean(map(graph.abs, trial.state[: len(equations.pools)])))
        square = self._squared_error(trial, peak)
        running = suits(self.proposal) & (self.remaining > 0)
        accepted = running & (square <= 1)
        factor = graph.apply("rough_inverse_tenth_root", square) * _SAFETY
        following = step * larger(
            smaller(factor, graph.as_node(_MOST_GROWTH)), graph.as_node(_MOST_SHRINKAGE)
        )
        # A step cut short by the end of the interval says little about the next.
        following = where(is_last & (factor >= 1), larger(wanted, following), following)
        stalled = running & ~accepted & (step < larger(self.elapsed * 1e-15, self.span * 1e-25))
        reason = where(square < float("inf"), STEP_TOO_SMALL, NOT_FINITE)
        elapsed = where(accepted, where(is_last, self.span, self.elapsed + step), self.elapsed)
        return Kernel(
            updates=dict(zip(equations.state, trial.state, strict=True)),
            control={
                self.elapsed: elapsed,
                self.proposal: where(running, following, self.proposal),
                self.opening: where(accepted & (self.elapsed <= 0), following, self.opening),
                self.peak: where(accepted, peak, self.peak),
                equations.status: where(stalled, reason, 0.0),
            },
            remember=trial.remember,
            when=accepted,
            again=running & ~(accepted & is_last) & suits(following),
            needs_next=ONE if shortest is None else elapsed < self.span,
            failed=stalled,
        )

    def _squared_error(self, trial: Trial, peak: Node) -> Node:
        """The squared error, as a share of what is allowed."""
        limits, pools = self.limits, len(self.equations.pools)
        floor = 1e-300 + (limits.atol / limits.rtol if limits.atol else peak * SMALL_POOL)
        pairs = list(zip(self.equations.state, trial.state, strict=True))
        sizes = [
            graph.abs(new) if trial.is_long else larger(graph.abs(old), graph.abs(new))
            for old, new in pairs[:pools]
        ]
        # Totals are differenced afterwards, so their error is judged against what they gain.
        sizes += [graph.abs(new - old) + graph.abs(new) * 0.01 for old, new in pairs[pools:]]
        errors = list(trial.errors)
        # Just below zero lies the pole of Michaelis-Menten kinetics, and a step can clear it with
        # no sign of error. So a pool may turn negative only by steps that are within tolerance.
        for number, pool in enumerate(self.equations.system.pools.values()):
            old, new = pairs[number]
            if pool.substance is not None:
                errors[number] = where(
                    (old > 0) & (new < -graph.abs(errors[number])), new, errors[number]
                )
        shares = [error / (size + floor) for error, size in zip(errors, sizes, strict=True)]
        return _mean(share * share for share in shares) * (len(shares) / limits.rtol**2)


def combine(start: Vector, weights: Sequence[graph.Value], stages: Sequence[Vector]) -> Vector:
    for weight, stage in zip(weights, stages, strict=True):
        start = [value + part * weight for value, part in zip(start, stage, strict=True)]
    return start


def larger(left: Node, right: Node) -> Node:
    return where(left > right, left, right)


def smaller(left: Node, right: Node) -> Node:
    return where(left < right, left, right)


def _mean(values: Iterable[Node]) -> Node:
    means = [graph.total(value, value.layers) / (value.layers or 1) for value in values]
    return graph.add_up(means) / len(means)
