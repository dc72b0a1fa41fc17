"""A symbolic system as expression graphs over a solver's memory."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import sympy

from pysbm.errors import ModelError
from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import is_affine, slopes
from pysbm.solvers.compiler.graph import ZERO, Node, Pace, Value, where
from pysbm.solvers.compiler.kernels import Kernel, Memory
from pysbm.solvers.request import INPUT_SCALE_NAME, Request
from pysbm.solvers.runs import initial_name
from pysbm.system.description import TIME, rate_symbol
from pysbm.system.expressions import evaluate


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
        layered = [pool.layered for pool in self.system.pools.values()]
        layered += map(request.is_layered, request.totals)
        active = request.is_differentiated
        self.state = [self.memory.place(self.layers * each, active=active) for each in layered]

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

    @property
    def pools(self) -> list[Node]:
        return self.state[: len(self.system.pools)]

    def rates(
        self, state: Sequence[Node], time: Node, events: Mapping[str, Node] | None = None
    ) -> list[Node]:
        """The right-hand side of the differential equations."""
        scope = self._scope(state, time, events)
        changes = [scope.change(name) for name in self.system.pools]
        return changes + [scope.evaluate(total) for total in self.request.totals]

    @property
    def is_linear(self) -> bool:
        """Whether the state moves linearly in itself, with terms constant between drivers."""
        moved = self.stepped() if self.system.step else self.rates(self.state, self.begin)
        return is_affine(moved, self.state)

    def stepped(self) -> list[Node]:
        """The state after one fixed step."""
        scope = self._scope(self.state, self.begin)
        totals = zip(self.state[len(self.pools) :], self.request.totals, strict=True)
        return [
            *(scope.stages[-1][name] for name in self.system.pools),
            *(sum_ + scope.evaluate(total) * self.step for sum_, total in totals),
        ]

    def start_kernel(self) -> Kernel:
        scope = self._scope(self.state, self.begin)
        return Kernel(
            updates={
                place: self.values[initial_name(name)]
                if initial_name(name) in self.values
                else scope.evaluate(pool.initial)
                for place, (name, pool) in zip(self.state, self.system.pools.items(), strict=False)
            }
        )

    def observe_kernel(self) -> Kernel:
        scope = self._scope(self.state, self.begin)
        observed = [
            graph.spread(scope.evaluate(instant), self.layers * self.request.is_layered(instant))
            for instant in self.request.instants
        ]
        active = self.request.is_differentiated
        return Kernel(
            results={
                self.memory.place(value.layers, active=active): value
                for value in (*observed, *self.state[len(self.pools) :])
            }
        )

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
        if process.is_input and INPUT_SCALE_NAME in self:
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
