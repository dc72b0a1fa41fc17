"""An outside program, as the simulator that calibration works with."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import sympy

from pysbm.errors import ModelError, SolverError
from pysbm.outside.batches import Batches
from pysbm.outside.command import Command
from pysbm.outside.processes import start_warden
from pysbm.outside.programs import Program, RunFailed
from pysbm.outside.rows import Rows
from pysbm.solvers.problem import is_tensor
from pysbm.solvers.runs import Results, Run, Start, Varying
from pysbm.solvers.simulator import SystemSimulator
from pysbm.system import System
from pysbm.system.expressions import evaluate, names_in
from pysbm.tables.forcing import Floats

KIND = "outside"


class OutsideSimulator(SystemSimulator):
    """Runs ``program`` for the outputs that ``system`` names.

    Without a program it is the description in a saved fit, which refuses to run. The ``yearly``
    parameters reach the program as columns of its table, and so can change within a run.
    See ``pysbm.calibration.simulator.Simulator``.
    """

    differentiable = False

    def __init__(
        self,
        system: System,
        program: Program | None,
        described: Mapping[str, str] | None = None,
        yearly: Collection[str] = (),
    ) -> None:
        self.system, self.program, self.yearly = system, program, sorted(yearly)
        self.described = dict(described or {}) if program is None else program.describe()
        self.last_failure = ""

    @property
    def holds_code(self) -> bool:
        return self.program is not None

    @property
    def inputs(self) -> sympy.Expr:
        """What enters is not known, so it must not pass for a closed jar."""
        return sympy.S.One

    def run(
        self,
        runs: Sequence[Run],
        values: Mapping[str, Any],
        *,
        instants: Mapping[str, sympy.Expr],
        totals: Mapping[str, sympy.Expr],
        start: Start,
    ) -> Results:
        if start.method != "given":
            raise ModelError(f"{self.name} is an outside simulator, which sets its own start.")
        if totals and self.step is None:
            raise ModelError(f"Means and totals over time need steps: give {self.name} a step.")
        runs = self._checked(runs)
        values = self._complete(values, runs, start)
        values = {name: _by_run(value, runs) for name, value in values.items()}
        if steady := [n for n in self.parameters if len(values[n]) > 1 and n not in self.yearly]:
            raise ModelError(
                f"{self.name} is given one value of {steady[0]} for a whole run. For it to vary by "
                "year, declare it with yearly = true, and read it from the table of drivers."
            )
        names = [name for name, periods in values.items() for _ in periods]
        columns = [column for periods in values.values() for column in periods]
        job = Job(self, runs, names, [*instants.values()], [*totals.values()])
        if any(map(is_tensor, columns)):
            import pytensor.tensor as xp

            from pysbm.outside.ops import RunOutside

            solved = RunOutside(job)(xp.stack(columns, axis=1))
        else:
            solved = job(np.reshape(columns, (-1, len(runs))).T)
            if not np.isfinite(solved).all():
                raise SolverError(f"{self.name} could not be run. {self.last_failure}")
        return Results(
            {name: solved[row] for row, name in enumerate(instants)},
            {name: solved[row] for row, name in enumerate(totals, start=len(instants))},
            {},
        )

    def to_dict(self) -> dict[str, Any]:
        yearly = {"yearly": self.yearly} if self.yearly else {}
        return {"kind": KIND, "system": self.system.to_dict(), KIND: self.described} | yearly

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(System.from_dict(stored["system"]), None, stored[KIND], stored.get("yearly", ()))


class Job:
    """Some runs and what is wanted of them, as a function of the values called ``names``.

    A name that is repeated has a value for each period of the runs.
    """

    def __init__(
        self,
        simulator: OutsideSimulator,
        runs: Sequence[Run],
        names: Sequence[str],
        instants: Sequence[sympy.Expr],
        totals: Sequence[sympy.Expr],
    ) -> None:
        system = simulator.system
        self.simulator, self.names = simulator, names
        self.rows = [Rows(system, run, has_instants=bool(instants)) for run in runs]
        self.instants, self.totals = instants, totals
        read = {name for wanted in (*self.instants, *self.totals) for name in names_in(wanted)}
        self.outputs = [name for name in system.outputs if name in read]
        self.ends = np.cumsum([0, *(len(run.times) for run in runs)])
        self.shape = (len(instants) + len(totals), int(self.ends[-1]))
        self._run_all = Batches(self._run_one)

    def __call__(self, values: Floats) -> Floats:
        """From ``[..., run, name]`` to ``[..., result, time]``, all infinite if any run fails."""
        if self.simulator.program is None:
            raise SolverError(
                f"This needs to run {self.simulator.name}, and a saved fit never holds or runs "
                "code. Give the model again, as in pysbm.load(path, simulator=model)."
            )
        if isinstance(self.simulator.program, Command):
            start_warden()
        draws = values.reshape(math.prod(values.shape[:-2]), *values.shape[-2:])
        # Samplers repeat draws, and a draw may differ from another at one site only.
        distinct = [
            np.unique(by_draw, axis=0, return_inverse=True) for by_draw in draws.swapaxes(0, 1)
        ]
        outcomes = self._run_all([(n, row) for n, (rows, _) in enumerate(distinct) for row in rows])
        results, first = np.empty((len(draws), *self.shape)), 0
        for number, (rows, which) in enumerate(distinct):
            solved = np.full((len(rows), self.shape[0], len(self.rows[number].wanted)), np.inf)
            for row, outcome in enumerate(outcomes[first : first + len(rows)]):
                if isinstance(outcome, RunFailed):
                    self.simulator.last_failure = f"It {outcome.cause} ({outcome.detail})."
                else:
                    solved[row] = outcome
            results[..., self.ends[number] : self.ends[number + 1]] = solved[which]
            first += len(rows)
        results[np.isinf(results).any(axis=(1, 2))] = np.inf
        return results.reshape(*values.shape[:-2], *self.shape)

    def _run_one(self, item: tuple[int, Floats]) -> Floats:
        rows, by_period = self.rows[item[0]], defaultdict(list)
        for name, value in zip(self.names, item[1], strict=True):
            by_period[name].append(value)
        values = {n: np.take(x, rows.period) if x[1:] else x[0] for n, x in by_period.items()}
        yearly = {name: values[name] for name in self.simulator.yearly}
        passed = {n: float(values[n]) for n in self.simulator.parameters if n not in yearly}
        conditions = rows.conditions
        if yearly:
            conditions = replace(conditions, table=conditions.table.assign(**yearly))
        assert self.simulator.program is not None
        with np.errstate(all="ignore"):
            try:
                answer = self.simulator.program(passed, conditions)
                known = {**rows.given, **values, **rows.outputs(answer, self.outputs)}
                results = np.array(
                    [rows.instants(evaluate(e, known, np)) for e in self.instants]
                    + [rows.totals(evaluate(e, known, np)) for e in self.totals]
                )
                if (lacking := ~np.isfinite(results).all(axis=0)).any():
                    first = f"the first is wanted at time {rows.run.times[lacking][0]:g}"
                    raise RunFailed("gave missing or infinite results", first)
            except RunFailed as failure:
                shown = ", ".join(f"{name} = {value:.6g}" for name, value in passed.items())
                detail = "; ".join(filter(None, [failure.detail, f"in {rows.run.name}", shown]))
                raise RunFailed(failure.cause, detail, failure.timed_out) from None
        return results


def _by_run(value: Any, runs: Sequence[Run]) -> list[Any]:
    """Return a vector over the runs for each period, or just one if no run sees a change."""
    if not isinstance(value, Varying):
        return [value * np.ones(len(runs))]
    counts = np.array([run.periods for run in runs])
    periods = np.minimum(np.arange(counts.max())[:, None], counts - 1)
    index = value.index[np.cumsum(counts) - counts + periods]
    return [value.values[places] for places in index[: 1 if (index == index[0]).all() else None]]


def is_outside(variables: Iterable[Any]) -> bool:
    """Tell whether any of these PyTensor variables needs a run of an outside simulator."""
    from pytensor.graph.traversal import ancestors

    from pysbm.outside.ops import RunOutside

    return any(v.owner and isinstance(v.owner.op, RunOutside) for v in ancestors(list(variables)))
