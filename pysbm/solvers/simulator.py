"""A system and a solver, as the simulator that calibration works with."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any, Self

import numpy as np
import sympy

from pysbm.errors import ModelError
from pysbm.solvers import regrid
from pysbm.solvers.failures import reason_for
from pysbm.solvers.means import with_means
from pysbm.solvers.problem import is_tensor
from pysbm.solvers.request import FAILURE
from pysbm.solvers.requirements import check_requirements
from pysbm.solvers.runs import Results, Run, Start, State, Varying, initial_name
from pysbm.solvers.settings import SAMPLING, Solver
from pysbm.solvers.starts import solve_from, steady_results
from pysbm.system import Parameter, System
from pysbm.tables.forcing import Forcing, Need


class SystemSimulator:
    """Runs a snapshot of ``system``. See ``pysbm.calibration.simulator.Simulator``."""

    def __init__(self, system: System, solver: str | Mapping[str, Any] | Solver = "auto") -> None:
        if not system.pools:
            raise ModelError(f"{system.name} has no pools: declare one with pool().")
        self.system = system.copy()
        self.solver = Solver.of(solver).for_system(system).for_use(SAMPLING)

    @property
    def name(self) -> str:
        return self.system.name

    @property
    def time_unit(self) -> str:
        return self.system.time_unit

    @property
    def step(self) -> float | None:
        return self.system.step

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return self.system.parameters

    @property
    def derived(self) -> Mapping[str, sympy.Expr]:
        system = self.system
        formulas = ((name, formula.expression) for name, formula in system.derived.items())
        return {name: system.expand(e) for name, e in formulas if system.is_constant(e)}

    @property
    def drivers(self) -> Mapping[str, Need]:
        return self.system.drivers

    @property
    def events(self) -> Mapping[str, Need]:
        return self.system.events

    @property
    def pools(self) -> Mapping[str, State]:
        system = self.system
        changed = {name for process in system.processes for name in process.pools}
        changed |= {name for name, _ in system.assignments}
        return {
            name: State(pool.initial is not None, pool.substance is not None, name not in changed)
            for name, pool in system.pools.items()
        }

    @property
    def outputs(self) -> Mapping[str, str | None]:
        return self.system.observable

    @property
    def inputs(self) -> sympy.Expr:
        system = self.system
        return system.expand(system.written_out(system.carbon_input))

    def run(
        self,
        runs: Sequence[Run],
        values: Mapping[str, Any],
        *,
        instants: Mapping[str, sympy.Expr],
        totals: Mapping[str, sympy.Expr],
        start: Start,
    ) -> Results:
        runs = self._checked(runs)
        values = self._complete(values, runs, start)
        spinups = [run.under(run.spinup, run.times) for run in runs if run.spinup]
        self.check([*runs, *spinups], {n: values[n] for n in values.keys() - self.system.means})
        values, courses = with_means(self.system, self.solver, runs, values, start)
        wanted = [*instants.values()], [*totals.values()]
        solved, started = solve_from(
            self.system, self.solver, runs, values, start, *wanted, courses
        )
        return Results(
            dict(zip(instants, solved, strict=False)),
            dict(zip(totals, solved[len(instants) :], strict=True)),
            started,
        )

    def steady(
        self, runs: Sequence[Run], values: Mapping[str, Any], instants: Mapping[str, sympy.Expr]
    ) -> tuple[dict[str, Any], Any]:
        """The instants at each run's steady state, and a code for why a run has none, or else 0.

        One run's failure leaves the others alone, but its own results and gradients mean nothing.
        ``reason`` words a code.
        """
        runs, start = self._checked(runs), Start("steady")
        values, _ = with_means(
            self.system, self.solver, runs, self._complete(values, runs, start), start
        )
        wanted = [*instants.values(), FAILURE]
        *found, codes = steady_results(self.system, self.solver, runs, values, wanted, True)
        return dict(zip(instants, found, strict=True)), codes

    def check(self, runs: Sequence[Run], values: Mapping[str, Any], at_rest: bool = False) -> None:
        """Refuse drivers that break the model's requirements. Nothing is compiled."""
        defaults = {name: parameter.default for name, parameter in self.parameters.items()}
        for asked in {False, at_rest}:
            check_requirements(self.system, runs, {**defaults, **values}, at_rest=asked)

    def reason(self, code: float) -> str:
        return reason_for(int(code), self.system)

    @property
    def layers(self) -> tuple[tuple[float, ...], str | None]:
        """The thickness of each layer, and its unit."""
        return self.system.thickness, self.system.depth_unit

    def is_layered(self, expression: sympy.Expr) -> bool:
        return self.system.is_layered(expression)

    def prepared(self, forcing: Forcing) -> Forcing:
        """The forcing with the drivers that the model computes from others."""
        return regrid.prepared(self.system, forcing)

    def at_rest(self, runs: Sequence[Run]) -> list[Run]:
        """The runs under the time means of their forcings, so that their outputs are steady too."""
        given = (run.forcing for run in runs)
        forcings = regrid.before_start(self.system, [*map(cache(self.prepared), given)])
        if not self.system.seasonal:
            forcings = regrid.at_rest(self.system, forcings)
        return [run.under(f, run.times) for run, f in zip(runs, forcings, strict=True)]

    def to_dict(self) -> dict[str, Any]:
        return {"system": self.system.to_dict(), "solver": asdict(self.solver)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(System.from_dict(stored["system"]), stored["solver"])

    def _checked(self, runs: Sequence[Run]) -> Sequence[Run]:
        """The runs with their prepared drivers, once their times are known to be possible."""
        distinct = {(id(r.times), r.forcing.times[0], r.forcing.end): r for r in reversed(runs)}
        for run in reversed(distinct.values()):
            start, end, times = run.forcing.times[0], run.forcing.end, run.times
            if not (np.isfinite(times).all() and (times[1:] > times[:-1]).all()):
                raise ModelError(f"The times wanted of {run.name} must be finite and increasing.")
            if len(times) and not start <= times[0] <= times[-1] <= end + 1e-9 * abs(end):
                raise ModelError(
                    f"{run.name} is driven from {self.time_unit} {start:g} to {end:g}, but results "
                    f"are wanted from {times[0]:g} to {times[-1]:g}."
                )
        if not self.system.preparations:
            return runs
        prepared = cache(self.prepared)
        return [
            replace(run, forcing=prepared(run.forcing), spinup=run.spinup and prepared(run.spinup))
            for run in runs
        ]

    def _complete(
        self, given: Mapping[str, Any], runs: Sequence[Run], start: Start
    ) -> dict[str, Any]:
        """Add the defaults, and give layered starting values their second axis."""
        system = self.system
        values: dict[str, Any] = {name: p.default for name, p in system.parameters.items()}
        values |= dict(given) | dict.fromkeys(system.means, 1.0)
        problems = [
            f"The parameter {n} has no default: give it a value."
            for n, v in values.items()
            if v is None
        ]
        periods = sum(run.periods for run in runs)
        layered = {initial_name(name) for name, pool in system.pools.items() if pool.layered}
        for name, value in values.items():
            if value is None or isinstance(value, Varying):
                continue
            shape = value.type.shape if is_tensor(value) else np.shape(value)
            if name in layered and shape in ((len(system.thickness),), (None,)):
                vector = value if is_tensor(value) else np.asarray(value, dtype=np.float64)
                values[name] = Varying(
                    vector, np.tile(np.arange(len(system.thickness)), (periods, 1))
                )
            elif shape:
                wanted = "one number, or one per layer" if name in layered else "one number"
                problems.append(f"{name} must be {wanted}, not an array of shape {shape}.")
        unset = [
            name
            for name, pool in self.pools.items()
            if not pool.has_start and initial_name(name) not in values
            if start.method == "given" or pool.is_inert
        ]
        if unset:
            advice = 'or "steady"' if start.method == "given" else "since nothing changes it"
            problems.append(
                f"{', '.join(unset)}: no starting value. Give one in initial, {advice}."
            )
        if problems:
            raise ModelError(*problems)
        return values
