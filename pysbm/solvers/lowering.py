"""A symbolic system as expression graphs over a solver's memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import sympy

from pysbm.errors import ModelError
from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import is_affine, slopes
from pysbm.solvers.compiler.graph import ZERO, Node, Pace, Value, where
from pysbm.solvers.compiler.kernels import Kernel, Memory
from pysbm.solvers.layout import FIRST_REQUIREMENT, NO_EQUILIBRIUM, NOT_FINITE
from pysbm.solvers.request import FAILURE, INPUT_SCALE_NAME, Request, is_rate
from pysbm.solvers.runs import initial_name
from pysbm.system.description import TIME, rate_symbol
from pysbm.system.expressions import above, below, column_sum, evaluate, names_in


class Equations:
    """The places of a request's inputs and state, and the graphs that stepping is built from.

    The state is the pools, followed by one accumulator for each total.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.system = request, request.system
        self.layers = len(self.system.thickness)
        self.step = self.system.step or 0.0
        # The drivers of a fixed step change with every step, so their terms are not lifted.
        lifted = Pace.PARAMETERS if self.step else Pace.DRIVERS
        self.functions = _Functions(self.layers, lifted)
        self.memory, row = Memory("work"), Memory("row")
        self.status = self.memory.place()
        self.values = {
            name: self.memory.place(value.layers, Pace.PARAMETERS, value.differentiated)
            for name, value in request.values.items()
        }
        active = request.is_differentiated
        self.courses = {
            n: self.memory.place(request.stretch, active=active) for n in request.courses
        }
        self.state = [
            self.memory.place(self.layers * pool.layered, active=self._is_active(name))
            for name, pool in self.system.pools.items()
        ]
        self.state += [
            self.memory.place(request.layers_of(t), active=active) for t in request.totals
        ]
        # Implicit steps and stretches know their results only once taken, so they are read after.
        self.latest = {
            instant: self.memory.place(request.layers_of(instant), active=active)
            for instant in request.instants
            if request.stretch or (request.step and not self.step and is_rate(self.system, instant))
        }

        self.begin = row.place()
        self.end = graph.load("row", request.row_size, 0, Pace.STATE, False)
        self._driver_time = row.place(pace=Pace.DRIVERS) if request.interpolates else ZERO
        self._drivers = {
            name: (
                row.place(driver.layers, Pace.DRIVERS),
                row.place(driver.layers, Pace.DRIVERS) if driver.interpolated else ZERO,
            )
            for name, driver in request.drivers.items()
        }
        self._amounts = {name: row.place() for name in request.events}

    def _is_active(self, pool: str) -> bool:
        """Whether gradients reach a pool. In a fixed step, many follow the weather alone."""
        system, values = self.system, self.request.values
        if not self.step or INPUT_SCALE_NAME in values:
            return self.request.is_differentiated
        causes: set[str] = set()
        found = {pool}
        while found - causes:
            causes = system.reads(found, through_time=True)
            settings = (
                setting
                for name in causes & system.pools.keys()
                for setting in (system.pools[name].initial, system.pools[name].storage)
                if setting is not None
            )
            found = causes.union(*map(names_in, settings))
        if not causes.isdisjoint(self.request.courses):  # they too are unknown beforehand
            return self.request.is_differentiated
        causes |= set(map(initial_name, causes))
        return any(value.differentiated for name, value in values.items() if name in causes)

    @property
    def pools(self) -> list[Node]:
        return self.state[: len(self.system.pools)]

    @property
    def is_stepping(self) -> Node:
        """False in the lanes of runs that have taken all their fixed steps."""
        return self.end > self.begin if self.request.is_ragged else graph.ONE

    def rates(
        self, state: Sequence[Node], time: Node, events: Mapping[str, Node] | None = None
    ) -> list[Node]:
        """The right-hand side of the differential equations."""
        scope = self._scope(state, time, events)
        changes = [scope.change(name) for name in self.system.pools]
        return changes + [scope.evaluate(total) for total in self.request.totals]

    def read(self, results: Iterable[sympy.Expr], pools: Sequence[Node], time: Node) -> list[Node]:
        scope = self._scope(pools, time)
        return [
            graph.spread(scope.evaluate(result), self.request.layers_of(result))
            for result in results
        ]

    @property
    def is_linear(self) -> bool:
        """Whether the state moves linearly in itself, with terms constant between drivers."""
        moved = self.stepped() if self.system.step else self.rates(self.state, self.begin)
        return is_affine(moved, self.state)

    def driver(self, name: str) -> Node:
        return self._drivers[name][0]

    def stepped(self, pools: Sequence[Node] = (), time: Node | None = None) -> list[Node]:
        """The state after one fixed step, by default from the present one."""
        scope = self._scope(pools or self.state, time or self.begin)
        totals = zip(self.state[len(self.pools) :], self.request.totals, strict=True)
        return [
            *(scope.stages[-1][name] for name in self.system.pools),
            *(sum_ + scope.evaluate(total) * self.step for sum_, total in totals),
        ]

    def start_kernel(self) -> Kernel:
        """A pool's own start may read those of the pools before it."""
        scope, updates = self._scope(self.state, self.begin), {}
        for place, (name, pool) in zip(self.state, self.system.pools.items(), strict=False):
            given = self.values.get(initial_name(name))
            value = scope.evaluate(pool.initial) if given is None else given
            if value.layers and self.request.stretch:
                value = graph.entry(value, 0)
            updates[place] = scope[name] = value
        return Kernel(updates=updates)

    def observe_kernel(self) -> Kernel:
        request = self.request
        now = [i for i in request.instants if i not in self.latest and i != FAILURE]
        found = dict(zip(now, self.read(now, self.state, self.begin), strict=True))
        failure = self._failure(found.values())
        found |= {**self.latest, FAILURE: failure}
        observed = (
            *(found[instant] for instant in request.instants),
            *self.state[len(self.pools) :],
        )
        active = request.is_differentiated
        results = {self.memory.place(value.layers, active=active): value for value in observed}
        return Kernel(
            results=results,
            # All lanes are read when any is wanted.
            guarded=frozenset(place for place, value in results.items() if _may_be_steep(value)),
            control={} if failure is ZERO else {self.status: failure},
            failed=ZERO if request.keeps_going else failure > 0,
        )

    def _failure(self, results: Iterable[Node]) -> Node:
        """Why these results are no answer, or zero. The first cause is the one to name."""
        request, system, scope = self.request, self.system, self._scope(self.state, self.begin)
        of_inputs: list[tuple[Node, Value]] = []
        of_pools: list[tuple[Node, Value]] = []
        for number, required in enumerate(() if request.unknowns else system.requirements):
            names = system.reads(names_in(required.condition))
            # What drivers alone decide has been checked for every row.
            by_row = names <= system.drivers.keys() and not required.condition.has(
                above, below, column_sum
            )
            if request.at_rest or not (required.at_rest or by_row):
                causes = of_inputs if names.isdisjoint(system.pools) else of_pools
                causes.append((~scope.evaluate(required.condition), FIRST_REQUIREMENT + number))
        causes = [*of_inputs, *of_pools]
        if request.keeps_going and not request.unknowns:
            unfound: list[tuple[Node, Value]] = [(self.status > 0, self.status)]
            unfound += [(~(graph.abs(pool) < math.inf), NO_EQUILIBRIUM) for pool in self.pools]
            spoilt = [(~(graph.abs(result) < math.inf), NOT_FINITE) for result in results]
            causes = [*of_inputs, *unfound, *of_pools, *spoilt]
        failure = ZERO
        for broken, reason in reversed(causes):
            failure = where(graph.anywhere(broken), reason, failure)
        return failure

    def jump_kernel(self) -> Kernel:
        """An event moves, at once, what its fluxes would move in unit time."""
        amounts = self._amounts.values()
        rates = self.rates(self.state, self.begin, self._amounts)
        updates = {}
        for place, found in zip(self.state, slopes(rates, amounts), strict=True):
            if not set(amounts).isdisjoint(graph.walk(found.values())):
                raise ModelError(f"In {self.system.name}, fluxes must be proportional to events.")
            moved = [slope * amount for (amount, _), slope in found.items()]
            if moved:
                updates[place] = place + graph.add_up(moved)
        return Kernel(updates=updates, when=graph.add_up(map(graph.abs, amounts)) > 0)

    def _scope(
        self, state: Sequence[Node], time: Node, events: Mapping[str, Node] | None = None
    ) -> "_Scope":
        system = self.system
        given: dict[str, Node] = {**dict.fromkeys(system.events, ZERO), **(events or {})}
        for name, (value, slope) in self._drivers.items():
            given[name] = value + slope * (time - self._driver_time)
        if self.layers:
            bottoms = accumulate(system.thickness)
            middles = [bottom - d / 2 for bottom, d in zip(bottoms, system.thickness, strict=True)]
            given["layer"] = self.functions.layer
            given["thickness"], given["depth"] = graph.table(system.thickness), graph.table(middles)
        given |= {**self.values, TIME: time}

        stages: list[_Scope] = []
        pools = dict(zip(system.pools, state, strict=False))
        stages.append(_Scope(self, stages, given | pools))
        for number in range(len(system.stages) if system.step else 0):
            scope = stages[number]
            pools = {n: value + scope.change(n, number) * self.step for n, value in pools.items()}
            for name, new in system.assignments:
                if new.stage == number:
                    layers = self.layers * system.pools[name].layered
                    pools[name] = graph.spread(scope.evaluate(new.expression), layers)
            stages.append(_Scope(self, stages, given | pools))
        return stages[0]


def _may_be_steep(value: Node) -> bool:
    steep = ("reciprocal", "sqrt", "log", "log1p", "power")
    return any(node.op in steep and node.pace > Pace.PARAMETERS for node in graph.walk([value]))


class _Scope(dict[str, Node]):
    """The value of every name as one stage begins. Each is worked out when first asked for."""

    def __init__(
        self, equations: Equations, stages: list["_Scope"], given: dict[str, Node]
    ) -> None:
        super().__init__(given)
        self.equations, self.system, self.stages = equations, equations.system, stages

    def evaluate(self, expression: sympy.Expr) -> Node:
        return graph.as_node(evaluate(expression, self, self.equations.functions))

    def change(self, name: str, stage: int = 0) -> Node:
        """The rate at which the processes of one stage change a pool."""
        pool, layers, gains = self.system.pools[name], self.equations.layers, []
        for number, process in enumerate(self.system.processes):
            if process.stage == stage and name in process.pools:
                rate = self[rate_symbol(number).name]
                gain = self.evaluate(process.pools[name]) * rate
                if process.downward:
                    gain += graph.shift(rate, -1, layers)
                summed = self.system.acts_on_layers(process) and not pool.layered
                gains.append(graph.total(gain, layers) if summed else gain)
        return graph.spread(
            self.equations.functions.add_up(gains) / self.evaluate(pool.storage),
            layers * pool.layered,
        )

    def __missing__(self, name: str) -> Node:
        system = self.system
        if name in system.derived or name in system.outputs:
            formula = system.derived.get(name) or system.outputs[name]
            value = self.stages[formula.stage].evaluate(formula.expression)
        elif name.startswith("rate("):
            value = self._rate(int(name[len("rate(") : -1]))
        elif name.startswith("change("):
            value = self.change(name[len("change(") : -1])
        else:
            value = self.evaluate(system.flux_total(name))
        self[name] = value
        return value

    def _rate(self, number: int) -> Node:
        process = self.system.processes[number]
        rate = self.stages[process.stage].evaluate(process.rate)
        if process.downward:
            return where(self.equations.functions.layer < self.equations.layers, rate, ZERO)
        if process.is_scaled and INPUT_SCALE_NAME in self:
            return rate * self[INPUT_SCALE_NAME]
        return rate


class _Functions:
    """The graph's functions, and those that need to know the column."""

    def __init__(self, layers: int, lifted: Pace) -> None:
        self.layers, self.layer = layers, graph.table(range(1, layers + 1))
        self.add_up = partial(graph.add_up, lifted=lifted)
        self.multiply_all = partial(graph.multiply_all, lifted=lifted)

    def __getattr__(self, name: str) -> Any:
        return getattr(graph, name)

    def above(self, value: Value) -> Node:
        return where(self.layer > 1, graph.shift(value, -1, self.layers), value)

    def below(self, value: Value) -> Node:
        return where(self.layer < self.layers, graph.shift(value, 1, self.layers), value)

    def column_sum(self, value: Value) -> Node:
        return graph.total(value, self.layers)
