"""Counting failed solves, and saying where they happened."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pysbm.solvers import layout
from pysbm.solvers.program import program_for
from pysbm.solvers.request import Request
from pysbm.system import System

_REASONS = {
    layout.NOT_FINITE: "a rate or result was not a finite number",
    layout.STEP_TOO_SMALL: "the step size vanished, as when a pool grows without limit",
    layout.TOO_MANY_STEPS: "it took more steps than the solver's max_steps",
    layout.NO_EQUILIBRIUM: "no steady or periodic state is positive, stable and unique",
    layout.LIBRARY_GAVE_UP: "the solver library gave up",
    layout.NO_IMPLICIT_STEP: "an implicit step has no solution with positive pools",
    layout.UNSTABLE: "the steady state is unstable, so the pools would not stay in it",
}


def reason_for(code: int, system: System) -> str:
    if code >= layout.FIRST_REQUIREMENT:
        return system.requirements[code - layout.FIRST_REQUIREMENT].message
    return _REASONS[code] if code else ""


class _Failure(NamedTuple):
    reason: str
    place: str
    values: dict[str, float]


class Failures:
    """The solves that failed in this process while it was entered, whatever the thread."""

    def __init__(self, problems: Iterable[tuple[Request, Sequence[str]]]) -> None:
        self._run_names = dict(problems)
        self.count = 0
        self._latest: list[_Failure] = []

    def __enter__(self) -> Self:
        self._before = {r: int(program_for(r).record["failures"]) for r in self._run_names}
        return self

    def __exit__(self, *_: object) -> None:
        for request, before in self._before.items():
            program = program_for(request)
            after = int(program.record["failures"])
            self.count += after - before
            for number in range(max(before, after - layout.LOG_LENGTH), after):
                self._latest.append(self._read(request, program.log[number % layout.LOG_LENGTH]))

    def _read(self, request: Request, entry: Any) -> _Failure:
        (reason, run, time), numbers = entry[: layout.LOG_HEADER], entry[layout.LOG_HEADER :]
        names, values, position = self._run_names[request], {}, 0
        for name, value in request.values.items():
            is_shown = value.differentiated or not request.is_differentiated
            if not value.layers and name not in request.unknowns and (is_shown or request.unknowns):
                values[name] = float(numbers[position])
            position += value.layers or 1
        place = f"in {names[min(int(run), len(names) - 1)]}"
        if np.isfinite(time) and not request.at_rest:
            place += f", in the interval from {request.system.time_unit} {time:g}"
        return _Failure(reason_for(int(reason), request.system), place, values)

    def cause(self) -> str:
        """The commonest reason, where it last arose, and the range of values that met it."""
        if not self._latest:
            return "no failure was recorded"
        [(reason, _)] = Counter(failure.reason for failure in self._latest).most_common(1)
        alike = [failure for failure in self._latest if failure.reason == reason]
        ranges = []
        for name in alike[-1].values:
            seen = [failure.values[name] for failure in alike if name in failure.values]
            low, high = min(seen), max(seen)
            ranges.append(
                f"{name} = {low:.6g}" if low == high else f"{name} from {low:.6g} to {high:.6g}"
            )
        return f"{reason} ({alike[-1].place}" + (f"; {', '.join(ranges)})" if ranges else ")")

    def describe(self) -> str:
        if not self.count:
            return "No solve failed."
        return f"{self.count:,} solve{'s' * (self.count > 1)} failed: {self.cause()}."


def watch_failures(variables: Iterable[Any]) -> Failures:
    """Watch the solves behind these PyTensor variables, as a context manager."""
    from pytensor.graph.traversal import ancestors

    from pysbm.solvers.ops import Solve

    nodes = (variable.owner for variable in ancestors(list(variables)) if variable.owner)
    ops = (getattr(node.op, "core_op", node.op) for node in nodes)
    return Failures((op.request, op.run_names) for op in ops if isinstance(op, Solve))
