"""A model as data, and what follows from it symbolically."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import sympy

from pysbm.errors import ModelError, unknown_name
from pysbm.system import storage
from pysbm.system.expressions import column_sum, names_in, symbol
from pysbm.system.quantities import (
    Driver,
    Formula,
    Parameter,
    Pool,
    Preparation,
    Process,
    Requirement,
)

TIME = "time"
LAYER_NAMES = ("layer", "thickness", "depth")


class Budget(NamedTuple):
    """The stock of one element, and the rates at which it enters and leaves."""

    stock: sympy.Expr
    inflow: sympy.Expr
    outflow: sympy.Expr


@dataclass
class System:
    """Everything that a definition says.

    ``assignments`` are ``(state, formula)`` pairs of a fixed step; ``means`` are expressions
    averaged over a whole run; ``substances`` give the elements in one unit of each;
    ``solver`` is what ``"auto"`` stands for. A ``seasonal`` model is at rest in a repeating cycle
    of its drivers, and not under their mean.
    """

    name: str
    time_unit: str
    description: str = ""
    source: str = ""
    step: float | None = None
    stages: list[str] = field(default_factory=lambda: [""])
    thickness: tuple[float, ...] = ()
    substances: dict[str, dict[str, float]] = field(default_factory=dict)
    pools: dict[str, Pool] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    drivers: dict[str, Driver] = field(default_factory=dict)
    events: dict[str, Driver] = field(default_factory=dict)
    preparations: dict[str, Preparation] = field(default_factory=dict)
    derived: dict[str, Formula] = field(default_factory=dict)
    means: dict[str, Formula] = field(default_factory=dict)
    outputs: dict[str, Formula] = field(default_factory=dict)
    processes: list[Process] = field(default_factory=list)
    assignments: list[tuple[str, Formula]] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    solver: str = "auto"
    depth_unit: str | None = None
    seasonal: bool = False

    @property
    def names(self) -> list[str]:
        """Every name that an equation may use."""
        layers = LAYER_NAMES if self.thickness else ()
        given = (*self.parameters, *self.drivers, *self.preparations, *self.events)
        return [*self.pools, *given, *self.derived, *self.means, *layers, TIME]

    @property
    def fluxes(self) -> dict[str, list[Process]]:
        """The processes behind each flux name that no output has taken over."""
        named: dict[str, list[Process]] = {}
        for process in self.processes:
            if process.name is not None and process.name not in self.outputs:
                named.setdefault(process.name, []).append(process)
        return named

    @property
    def observable(self) -> dict[str, str | None]:
        """The unit of each pool, named flux and output."""
        return {
            **{name: pool.unit for name, pool in self.pools.items()},
            **{name: self._flux_unit(processes[0]) for name, processes in self.fluxes.items()},
            **{name: output.unit for name, output in self.outputs.items()},
        }

    def _flux_unit(self, process: Process) -> str | None:
        pools = [self.pools[name] for name in process.pools]
        if pools[0].unit is None or any(p.storage != 1 or p.unit != pools[0].unit for p in pools):
            return None
        return f"{pools[0].unit} {self.time_unit}^-1"

    def flux_total(self, name: str) -> sympy.Expr:
        """The sum of the fluxes with this name, over the whole column."""
        return sympy.Add(
            *(
                column_sum(rate_symbol(number))
                if self.acts_on_layers(process)
                else rate_symbol(number)
                for number, process in enumerate(self.processes)
                if process.name == name
            )
        )

    def written_out(self, expression: sympy.Expr) -> sympy.Expr:
        """Replace the symbols that stand for rates of processes."""
        return expression.xreplace({rate_symbol(i): p.rate for i, p in enumerate(self.processes)})

    def expand(self, expression: sympy.Expr) -> sympy.Expr:
        """Write out the derived quantities in an expression."""
        for name in reversed(self.derived):
            expression = expression.xreplace({symbol(name): self.derived[name].expression})
        return expression

    def reads(self, names: Iterable[str], *, through_time: bool = False) -> set[str]:
        """All names behind these; ``through_time`` also follows what changes each pool."""
        found: set[str] = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name in found:
                continue
            found.add(name)
            causes = [
                table[name].expression for table in (self.derived, self.outputs) if name in table
            ]
            causes += [process.rate for process in self.fluxes.get(name, ())]
            if through_time:
                for process in self.processes:
                    causes += [process.rate, process.pools[name]] if name in process.pools else []
                causes += [new.expression for state, new in self.assignments if state == name]
            waiting += [read for cause in causes for read in names_in(cause)]
        return found

    def is_constant(self, expression: sympy.Expr) -> bool:
        """Whether an expression depends on parameters alone."""
        return self.reads(names_in(expression)) <= {*self.parameters, *self.derived}

    def is_layered(self, expression: sympy.Basic) -> bool:
        if not self.thickness or expression.func is column_sum:
            return False
        if not expression.is_Symbol:
            return any(self.is_layered(argument) for argument in expression.args)
        name = expression.name
        for formulas in (self.derived, self.outputs, self.means):
            if name in formulas:
                return self.is_layered(formulas[name].expression)
        for carriers in (self.pools, self.preparations):
            if name in carriers:
                return carriers[name].layered
        return name in LAYER_NAMES or bool(name in self.drivers and self.drivers[name].layers)

    def acts_on_layers(self, process: Process) -> bool:
        terms = (process.rate, *map(symbol, process.pools), *process.pools.values())
        return any(map(self.is_layered, terms))

    def elements(self, substance: str) -> Mapping[str, float]:
        return self.substances.get(substance, {substance: 1})

    def content(self, pool: str, element: str) -> float:
        substance = self.pools[pool].substance
        return 0 if substance is None else self.elements(substance).get(element, 0)

    @property
    def all_elements(self) -> list[str]:
        substances = [pool.substance for pool in self.pools.values() if pool.substance]
        return list(dict.fromkeys(e for substance in substances for e in self.elements(substance)))

    def budget(self, element: str) -> Budget:
        """The whole column's budget. ``rate(i)`` stands for the rate of process ``i``."""
        if element not in self.all_elements:
            raise ModelError(unknown_name("element", element, self.all_elements))
        stock, inflow, outflow = [], [], []
        for name, pool in self.pools.items():
            held = self.content(name, element) * pool.storage * symbol(name)
            stock.append(column_sum(held) if pool.layered else held)
        for number, process in enumerate(self.processes):
            for substance, gain in process.outside.items():
                flow = self.elements(substance).get(element, 0) * gain * rate_symbol(number)
                flow = column_sum(flow) if self.acts_on_layers(process) else flow
                if gain.could_extract_minus_sign():
                    inflow.append(-flow)
                else:
                    outflow.append(flow)
        return Budget(sympy.Add(*stock), sympy.Add(*inflow), sympy.Add(*outflow))

    @property
    def carbon_input(self) -> sympy.Expr:
        """The inflow of the carbon budget; zero in a model without carbon."""
        return self.budget("C").inflow if "C" in self.all_elements else sympy.S.Zero

    @property
    def seeks_radiocarbon(self) -> bool:
        """Whether it has 14C with no starting value, which a state of rest must then supply."""
        twins = (self.pools.get(twin(name)) for name in self.pools)
        return any(pool and pool.initial is None for pool in twins)

    def flows(self) -> list[tuple[str | None, str | None, str | None, sympy.Expr]]:
        """``(source, target, name, rate)`` for each arrow of a diagram; None is the outside."""
        arrows = []
        for process in self.processes:
            gains = [(n, gain) for n, gain in process.pools.items() if self.pools[n].substance]
            ends: list[tuple[str | None, sympy.Expr]] = [
                *gains,
                *((None, gain) for gain in process.outside.values()),
            ]
            arrows += [
                (source, target, process.name, gain * process.rate)
                for source, loss in ends
                for target, gain in ends
                if loss.could_extract_minus_sign()
                and not gain.could_extract_minus_sign()
                and source != target
            ]
        return arrows

    def equations(self) -> list[tuple[sympy.Expr, sympy.Expr]]:
        """Left and right sides for reading: formulas and changes by stage, then the outputs."""
        lines = [
            (symbol(name), sympy.Function("run_mean")(mean.expression))
            for name, mean in self.means.items()
        ]
        for stage in range(len(self.stages)):
            lines += [
                (symbol(n), f.expression) for n, f in self.derived.items() if f.stage == stage
            ]
            lines += [line for name in self.pools if (line := self._change(name, stage))]
            lines += [
                (sympy.Function("next")(symbol(state)), new.expression)
                for state, new in self.assignments
                if new.stage == stage
            ]
        lines += [(symbol(name), self.written_out(self.flux_total(name))) for name in self.fluxes]
        return lines + [(symbol(name), output.expression) for name, output in self.outputs.items()]

    def _change(self, name: str, stage: int) -> tuple[sympy.Expr, sympy.Expr] | None:
        pool, terms = self.pools[name], []
        for process in self.processes:
            if process.stage == stage and name in process.pools:
                gain = process.pools[name] * process.rate
                if process.downward:
                    gain += sympy.Function("from_above")(process.rate)
                summed = self.acts_on_layers(process) and not pool.layered
                terms.append(column_sum(gain) if summed else gain)
        if not terms:
            return None
        change = sympy.Add(*terms) / pool.storage
        if self.step is None:
            return sympy.Derivative(symbol(name), sympy.Symbol("t")), change
        step = sympy.nsimplify(self.step)
        return sympy.Function("next")(symbol(name)), symbol(name) + step * change

    def copy(self) -> Self:
        """A snapshot that later declarations leave alone."""
        parts: dict[str, Any] = {part.name: getattr(self, part.name) for part in fields(self)}
        return replace(self, **{n: p.copy() for n, p in parts.items() if hasattr(p, "copy")})

    def driven_by(self, formulas: Mapping[str, sympy.Expr]) -> Self:
        """A copy in which these drivers are expressions of time, parameters and other drivers."""
        system, derived = self.copy(), {}
        prepared = {name for each in self.preparations.values() for name in each.inputs}
        for name, formula in formulas.items():
            if name not in self.drivers.keys() - prepared:
                raise ModelError(unknown_name("driver", name, self.drivers.keys() - prepared))
            driver = system.drivers.pop(name)
            derived[name] = Formula(formula, 0, driver.unit, driver.description)
        known = [TIME, *system.parameters, *system.drivers, *LAYER_NAMES * bool(self.thickness)]
        for name in (name for formula in formulas.values() for name in names_in(formula)):
            if name not in known:
                raise ModelError(unknown_name("name in a driver's formula:", name, known))
        return replace(system, derived=derived | system.derived)

    def to_dict(self) -> dict[str, Any]:
        return storage.encode(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return storage.decode(cls, stored)


def rate_symbol(process_number: int) -> sympy.Symbol:
    """Names the rate of one process, which in a fixed step belongs to its stage."""
    return symbol(f"rate({process_number})")


def twin(name: str) -> str:
    """Names the radiocarbon of a pool or flux."""
    return f"{name}_14C"
