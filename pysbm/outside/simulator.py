"""An outside program, as the simulator that calibration works with."""

import math
from collections.abc import Iterable, Mapping, Sequence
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

    Without a program it is the description in a saved fit, which refuses to run.
    See ``pysbm.calibration.simulator.Simulator``.
    """

    differentiable = False

    def __init__(
        self, system: System, program: Program | None, described: Mapping[str, str] | None = None
    ) -> None:
        self.system, self.program = system, program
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
        if any(run.periods > 1 for run in runs):
            raise ModelError(
                f"{self.name} is an outside simulator, whose parameters cannot change within a "
                "run. They may vary by site, series or group, but not by year."
            )
        if totals and self.step is None:
            raise ModelError(f"Means and totals over time need steps: give {self.name} a step.")
        runs = self._checked(runs)
        values = self._complete(values, runs, start)
        job = Job(self, runs, list(values), [*instants.values()], [*totals.values()])
        if any(map(is_tensor, values.values())):
            import pytensor.tensor as xp

            from pysbm.outside.ops import RunOutside

            solved = RunOutside(job)(_by_run(values, len(runs), xp))
        else:
            solved = job(_by_run(values, len(runs), np))
            if not np.isfinite(solved).all():
                raise SolverError(f"{self.name} could not be run. {self.last_failure}")
        return Results(
            {name: solved[row] for row, name in enumerate(instants)},
            {name: solved[row] for row, name in enumerate(totals, start=len(instants))},
            {},
        )

    def to_dict(self) -> dict[str, Any]:
        return {"kind": KIND, "system": self.system.to_dict(), KIND: self.described}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(System.from_dict(stored["system"]), None, stored[KIND])


class Job:
    """Some runs and what is wanted of them, as a function of the values called ``names``."""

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
        rows, values = self.rows[item[0]], dict(zip(self.names, item[1], strict=True))
        assert self.simulator.program is not None
        passed = {name: float(values[name]) for name in self.simulator.parameters}
        with np.errstate(all="ignore"):
            try:
                answer = self.simulator.program(passed, rows.conditions)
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


def _by_run(values: Mapping[str, Any], runs: int, xp: Any) -> Any:
    """Return an array of runs by names."""
    columns = [
        value.values[value.index] if isinstance(value, Varying) else value * np.ones(runs)
        for value in values.values()
    ]
    return xp.stack(columns, axis=1) if columns else np.empty((runs, 0))


def is_outside(variables: Iterable[Any]) -> bool:
    """Tell whether any of these PyTensor variables needs a run of an outside simulator."""
    from pytensor.graph.traversal import ancestors

    from pysbm.outside.ops import RunOutside

    return any(v.owner and isinstance(v.owner.op, RunOutside) for v in ancestors(list(variables)))
