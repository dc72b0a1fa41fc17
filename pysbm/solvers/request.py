"""Everything that decides what is compiled. Numbers that may change are not part of it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import sympy

from pysbm.solvers.settings import Solver
from pysbm.system import System, storage
from pysbm.system.description import TIME
from pysbm.system.expressions import names_in, symbol

INPUT_SCALE_NAME = "input_scale"
STOCK_NAME = "initial_stock"
# In a stretch, these drivers mark the steps that are taken, and those whose results are wanted.
TAKEN, WANTED = "taken()", "wanted()"
FAILURE = symbol("failure()")


def change_symbol(pool: str) -> sympy.Symbol:
    """Names a pool's rate of change."""
    return symbol(f"change({pool})")


def is_rate(system: System, expression: sympy.Expr) -> bool:
    """Whether it reads what holds through a step, like a flux or a driver, and not pools alone."""
    moving = {*system.fluxes, *system.drivers, *system.preparations, *system.events, TIME}
    return any(n in moving or n.startswith("rate(") for n in system.reads(names_in(expression)))


class Input(NamedTuple):
    layers: int = 0
    differentiated: bool = False
    interpolated: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    """A system with its inputs and results, each in the order in which they lie in memory.

    ``events`` are those that make the pools jump; any other is zero, or a rate among the
    ``drivers``. With ``unknowns``, the results are residuals and those values are to be found.
    Results ``at_rest`` are those of a steady state: if the request ``advances``, it finds that
    state. One that ``keeps_going`` leaves the failure of a run to be read from its results.
    With a ``stretch``, each row holds that many fixed steps, and so does each result; the pools
    named in ``courses`` are then given for every step. Fixed steps are ragged if some lanes take
    fewer than others. For ``weather`` and its ``terms``, and for ``tangents``, see those modules.
    """

    system: System
    solver: Solver
    lanes: int
    values: Mapping[str, Input]
    drivers: Mapping[str, Input]
    events: tuple[str, ...]
    instants: tuple[sympy.Expr, ...]
    totals: tuple[sympy.Expr, ...] = ()
    unknowns: tuple[str, ...] = ()
    advances: bool = True
    at_rest: bool = False
    keeps_going: bool = False
    stretch: int = 0
    courses: tuple[str, ...] = ()
    weather: Literal["", "reporting", "reading"] = ""
    terms: int = 0
    tangents: bool = False
    is_ragged: bool = True

    @cached_property
    def step(self) -> float | None:
        """The length of every step, if they are all alike."""
        return self.solver.grid(self.system, self.at_rest)

    @cached_property
    def key(self) -> int:
        digest = hashlib.sha256(json.dumps(storage.encode(self)).encode()).digest()
        return 1 + (int.from_bytes(digest[:8]) >> 2)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Request) and self.key == other.key

    def __hash__(self) -> int:
        return self.key

    def __repr__(self) -> str:
        return f"{self.system.name}:{self.key:x}"

    def layers_of(self, result: sympy.Expr) -> int:
        """How many numbers a result has at one time, or zero if it is a plain number."""
        changes = {change_symbol(pool): symbol(pool) for pool in self.system.pools}
        is_layered = self.system.is_layered(result.xreplace(changes))
        return self.stretch or len(self.system.thickness) * is_layered

    @property
    def is_differentiated(self) -> bool:
        return any(value.differentiated for value in self.values.values())

    @property
    def takes_many_steps(self) -> bool:
        """Whether one call takes all the fixed steps up to the next thing that happens."""
        return self.system.step is not None and not (self.stretch or self.system.thickness)

    @cached_property
    def columns(self) -> Mapping[str, Input]:
        """The drivers that lie in the rows."""
        if self.weather == "reading":
            return {f"term({number})": Input(self.stretch) for number in range(self.terms)}
        return self.drivers

    @property
    def result_size(self) -> int:
        """How many numbers are read at each time."""
        if self.weather == "reporting":
            return self.terms * (self.stretch or 1)
        return sum(self.layers_of(result) or 1 for result in (*self.instants, *self.totals))

    @cached_property
    def row_size(self) -> int:
        """A row holds the time, the time of its drivers, their values and slopes, and events."""
        return 1 + sum(self.widths) + len(self.events)

    @cached_property
    def widths(self) -> list[int]:
        """Of each thing that lies between a row's time and its events."""
        sizes = (d.layers or 1 for d in self.columns.values() for _ in range(1 + d.interpolated))
        return [*[1] * self.interpolates, *sizes]

    @cached_property
    def interpolates(self) -> bool:
        return any(driver.interpolated for driver in self.drivers.values())
