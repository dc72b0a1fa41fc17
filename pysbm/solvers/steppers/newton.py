"""What implicit steps and steady states share: Newton's method, outside the tape.

The iterations leave only their root. Its gradient is that of one more Newton step from there, which
is the implicit function theorem: one transposed solve, whatever the number of parameters.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.graph import ZERO, Node, Pace, where
from pysbm.solvers.compiler.kernels import Kernel, hoist, offset
from pysbm.solvers.layout import PLAN, REFINE, STEP
from pysbm.solvers.lowering import Equations
from pysbm.solvers.settings import SMALL_POOL
from pysbm.solvers.steppers.base import Stepper
from pysbm.solvers.steppers.linear import ShiftedJacobian, Vector

_LEAST_KEPT = 0.1


class Newton:
    """The search for all pools but the ``known`` ones, which the others see at the values given."""

    def __init__(self, equations: Equations, known: Mapping[Node, Node], time: Node) -> None:
        self.equations, self.known, self.time = equations, known, time
        declared = dict(zip(equations.pools, equations.system.pools.values(), strict=True))
        self.places = [place for place in equations.pools if place not in known]
        self.is_mass = [declared[place].substance is not None for place in self.places]
        self.guess = [equations.memory.place(place.layers) for place in self.places]
        self.tries, self.done, self.floor = (equations.memory.place() for _ in range(3))

    def pools(self, sought: Vector) -> Vector:
        values = {**self.known, **dict(zip(self.places, sought, strict=True))}
        return [values[place] for place in self.equations.pools]

    def rates(self, sought: Vector) -> Vector:
        rates = self.equations.rates(self.pools(sought), self.time)
        return [
            rate
            for p, rate in zip(self.equations.pools, rates, strict=False)
            if p not in self.known
        ]

    def opening(self) -> dict[Node, Node]:
        """What the search starts from. Lanes that only wait are done at once."""
        sizes = [graph.total(graph.abs(p), p.layers) / (p.layers or 1) for p in self.places]
        limits = self.equations.request.solver.limits()
        floor = graph.add_up(sizes) * (SMALL_POOL / len(sizes))
        return {
            **dict(zip(self.guess, self.places, strict=True)),
            self.tries: ZERO,
            self.done: self.equations.end <= self.equations.begin,
            self.floor: graph.as_node(limits.atol / limits.rtol) if limits.atol else floor,
        }

    def moved(self, changes: Vector) -> Vector:
        """The next guess. No pool is taken to zero or below, where kinetics have their poles."""
        moved = []
        for value, change, is_mass in zip(self.guess, changes, self.is_mass, strict=True):
            least = value * _LEAST_KEPT
            is_cut = (value + change < least) & (value >= 0) if is_mass else ZERO
            moved.append(where(is_cut, least, value + change))
        return moved

    def exceeds(self, changes: Vector, tolerance: float) -> Node:
        """Whether any change is above this share of its pool, or is not a number."""
        pairs = zip(self.guess, changes, strict=True)
        large = [~(graph.abs(c) <= (graph.abs(v) + self.floor) * tolerance) for v, c in pairs]
        return any_of(large)

    def root(self, shift: Node, residuals: Callable[[Vector, Vector], Vector]) -> Vector:
        """The final guess, with the gradient of the root of ``residuals(pools, rates)``."""
        found = [graph.frozen(value) for value in self.guess]
        rates = self.rates(found)
        jacobian = ShiftedJacobian(shift, rates, found, detached=True)
        changes = jacobian.solve(residuals(found, rates))
        return [graph.steered(value, change) for value, change in zip(found, changes, strict=True)]

    def stepper(
        self,
        plan: Kernel,
        refine: Kernel,
        root: Vector,
        outcome: Callable[[Vector], dict[Node, Node]],
    ) -> Stepper:
        """Terms of drivers are worked out once for the search, and again for the gradient."""
        equations = self.equations
        step = Kernel(updates=outcome(self.guess), when=equations.end > equations.begin)
        # The known pools hold still during the search, just as drivers do.
        still = {
            p: graph.load("work", offset(p), p.layers, Pace.DRIVERS, False) for p in self.known
        }
        kernels = (k.with_values(graph.substitute(k.values, still)) for k in (refine, step))
        lifted, (refine, step) = hoist(kernels, Pace.DRIVERS, equations.memory)
        plan = plan.setting(lifted.updates)
        like = outcome(root)
        updates = {
            place: graph.steered(value, like[place]) for place, value in step.updates.items()
        }
        return Stepper({PLAN: plan, REFINE: refine, STEP: replace(step, updates=updates)})


def any_of(conditions: Sequence[Node]) -> Node:
    layered = sum((condition for condition in conditions if condition.layers), ZERO)
    single = sum((condition for condition in conditions if not condition.layers), ZERO)
    return graph.total(layered, layered.layers) + single > 0
