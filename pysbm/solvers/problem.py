"""One solve, made ready: which program, which schedule, and how values and results are packed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import sympy

from pysbm.errors import ModelError, SolverError
from pysbm.solvers.assembly import choose_method, gains_from_tangents, weather_terms
from pysbm.solvers.compiler.native import widest_lanes
from pysbm.solvers.failures import Failures
from pysbm.solvers.layout import tape_sizes
from pysbm.solvers.program import program_for
from pysbm.solvers.request import TAKEN, WANTED, Input, Request
from pysbm.solvers.runs import Run, Varying
from pysbm.solvers.schedule import Lookup, build_schedule, head_of
from pysbm.solvers.settings import LIBRARY_METHODS, Solver
from pysbm.solvers.timelines import Integers
from pysbm.system import System
from pysbm.system.expressions import names_in, symbol
from pysbm.tables.forcing import Floats

# Up to this many runs of a fixed step are quicker one by one, each in stretches of many steps.
FEW_RUNS = 3
# From these sizes on, the weather repays a program of its own, and a tape is unlikely to fit.
_MANY_STEPS, _STEPS_PAST_TAPE = 50_000, 400_000


def is_tensor(value: Any) -> bool:
    return hasattr(value.values if isinstance(value, Varying) else value, "owner")


class Problem:
    """Runs of a system, with the results wanted at their times.

    ``values`` are scalars or ``Varying``. With ``unknowns``, those values
    are first guesses for each run, and the results are the values that make ``instants`` zero.
    ``stretch`` and ``options`` are those of ``Request``; ``courses`` are indexed by stretch.
    """

    def __init__(
        self,
        system: System,
        solver: Solver,
        runs: Sequence[Run],
        values: Mapping[str, Any],
        instants: Sequence[sympy.Expr],
        totals: Sequence[sympy.Expr] = (),
        unknowns: Sequence[str] = (),
        stretch: int = 0,
        courses: Mapping[str, Varying] | None = None,
        **options: Any,
    ) -> None:
        self.run_names = tuple(run.name for run in runs)
        self.in_graph = any(map(is_tensor, values.values()))
        periods = sum(run.periods for run in runs)
        varying = {name: _as_varying(values[name], periods) for name in (*unknowns, *values)}
        courses = courses or {}
        lanes = 1 if stretch and len(runs) <= FEW_RUNS else _lanes(solver, len(runs))
        self.request = Request(
            system,
            solver,
            lanes=lanes,
            stretch=stretch,
            courses=tuple(courses),
            values={
                name: Input(_layers(value), is_tensor(value) or name in unknowns)
                for name, value in varying.items()
            },
            drivers=_drivers(system, runs, values, [*instants, *totals], stretch),
            events=tuple(n for n in system.events if any(n in run.forcing.events for run in runs)),
            instants=tuple(instants),
            totals=tuple(totals),
            unknowns=tuple(unknowns),
            advances=any(run.times[-1] > run.forcing.times[0] for run in runs if len(run.times)),
            is_ragged=lanes > 1 and _is_ragged(system, runs, stretch),
            **options,
        )
        self._pieces, lookup = _lay_out(varying, courses, unknowns, periods)
        steps = _steps_in_gradient(self.request, runs)
        if _gains_from_weather(self.request, steps):
            runs = self._with_weather(runs, lookup)
        is_steady = periods == len(runs) and not stretch
        if steps >= _STEPS_PAST_TAPE and is_steady and gains_from_tangents(self.request):
            self.request = replace(self.request, tangents=True)
        self.schedule = build_schedule(self.request, choose_method(self.request), runs, lookup)
        self.size, self._points = (
            int(head_of(self.schedule)[n]) for n in ("result_size", "points")
        )

    def _with_weather(self, runs: Sequence[Run], lookup: Lookup) -> list[Run]:
        """Solve once for what follows from the drivers alone, and put that in their place."""
        terms = weather_terms(self.request)
        reporting = replace(self.request, weather="reporting", terms=terms)
        self.request = replace(self.request, weather="reading", terms=terms)
        whole = [replace(run, times=np.union1d(run.forcing.times, run.times[-1:])) for run in runs]
        # The values of the graph lie first, and have no part in the weather.
        numbers = [np.ravel(piece) for piece in self._pieces if not is_tensor(piece)]
        values = np.concatenate([np.ones(lookup.value_count - sum(map(len, numbers))), *numbers])
        schedule = build_schedule(reporting, "map", whole, lookup)
        found = run_forward(reporting, values, schedule, taped=False)[0]
        found = found.reshape(terms, -1, reporting.stretch or 1)
        parts = np.split(found, np.cumsum([len(run.times) for run in whole])[:-1], axis=1)
        drivers = (dict(zip(self.request.columns, part, strict=True)) for part in parts)
        forcings = (replace(run.forcing, times=run.times, drivers=next(drivers)) for run in whole)
        return [run.under(forcing, run.times) for run, forcing in zip(runs, forcings, strict=True)]

    def solve(self) -> list[Any]:
        """One vector per result, or an array of points by layers. Stretches lie end to end."""
        flat = self._in_graph() if self.in_graph else self._at_once()
        results, start = [], 0
        for result in (*self.request.instants, *self.request.totals):
            layers = self.request.layers_of(result)
            size = (layers or 1) * self._points
            part = flat if size == self.size else flat[start : start + size]
            is_flat = not layers or self.request.stretch
            results.append(part if is_flat else part.reshape((layers, self._points)).T)
            start += size
        return results

    def _at_once(self) -> Floats:
        values = np.concatenate([np.empty(0), *map(np.ravel, self._pieces)])
        with Failures([(self.request, self.run_names)]) as failures:
            results = run_forward(self.request, values, self.schedule, taped=False)[0]
        if not np.isfinite(results).all() and not self.request.keeps_going:
            raise SolverError(
                f"{self.request.system.name} could not be solved: {failures.cause()}."
            )
        return results

    def _in_graph(self) -> Any:
        import pytensor.tensor as pt

        from pysbm.solvers import ops

        # Few, large nodes: each costs time at every gradient.
        parts: list[Any] = []
        for (are_numbers, are_vectors), group in groupby(self._pieces, _kind):
            pieces = list(group)
            if are_numbers:
                parts.append(np.concatenate([np.ravel(piece) for piece in pieces]))
            else:
                parts += pieces if are_vectors else [pt.stack(pieces)]
        values = pt.cast(pt.concatenate(parts), "float64")
        return ops.apply(self, pt.specify_shape(values, head_of(self.schedule)["value_count"]))


def run_forward(
    request: Request, values: Floats, schedule: Integers, *, taped: bool
) -> tuple[Floats, Floats]:
    head = head_of(schedule)
    results = np.empty(head["result_size"])
    tape = np.empty(tape_sizes(program_for(request).record, head)[0] if taped else 1)
    tape[0] = tape.size if taped else 0
    _enter(
        request,
        "equilibrium" if request.unknowns else "forward",
        schedule,
        values,
        results,
        tape,
        tape,
    )
    return results, tape


def run_backward(
    request: Request, values: Floats, schedule: Integers, tape: Floats, cotangent: Floats
) -> Floats:
    gradient = np.zeros(len(values))
    entry = "equilibrium_backward" if request.unknowns else "backward"
    _enter(request, entry, schedule, values, cotangent, tape, gradient)
    return gradient


def _enter(request: Request, entry: str, schedule: Integers, *arrays: Floats) -> None:
    program, schedule = program_for(request), np.ascontiguousarray(schedule)
    packed = [np.ascontiguousarray(array, dtype=np.float64) for array in arrays]
    addresses = (array.ctypes.data for array in packed)
    program.entry(entry)(
        program.address, schedule.ctypes.data, 0, head_of(schedule)["blocks"], *addresses
    )


def _as_varying(value: Any, periods: int) -> Varying:
    if isinstance(value, Varying):
        return value
    value = value if is_tensor(value) else np.asarray(value, dtype=np.float64)
    return Varying(value, np.zeros(periods, dtype=np.int64))


def _layers(value: Varying) -> int:
    return value.index.shape[1] if value.index.ndim == 2 else 0


def _lay_out(
    by_period: Mapping[str, Varying],
    courses: Mapping[str, Varying],
    first: Sequence[str],
    periods: int,
) -> tuple[list[Any], Lookup]:
    """Join the values end to end. Returns the pieces, and where each value is among them."""
    values = {**by_period, **courses}
    sizes: dict[int, int] = {}
    for value in values.values():
        sizes[id(value.values)] = max(sizes.get(id(value.values), 0), int(value.index.max()) + 1)
    rest = sorted(values, key=lambda name: _kind(values[name].values))
    pieces, starts, count = [], {}, 0
    for piece in (values[name].values for name in (*first, *rest)):
        if id(piece) not in starts:
            size, starts[id(piece)] = sizes[id(piece)], count
            is_whole = not piece.ndim or (
                piece.type.shape if is_tensor(piece) else piece.shape
            ) == (size,)
            if not is_tensor(piece) and piece.size < size:
                raise ModelError(f"A varying value has {piece.size} entries, but needs {size}.")
            pieces.append(piece if is_whole else piece[:size])
            count += size

    def places(chosen: Mapping[str, Varying]) -> Integers:
        columns = [starts[id(value.values)] + value.index for value in chosen.values()]
        return np.column_stack(columns or [np.zeros(periods, dtype=np.int64)])

    return pieces, Lookup(count, places(by_period), places(courses))


def _kind(piece: Any) -> tuple[bool, bool]:
    """Whether a piece is plain numbers, and whether it is a vector in a graph."""
    return not is_tensor(piece), is_tensor(piece) and piece.ndim > 0


def _steps_in_gradient(request: Request, runs: Sequence[Run]) -> int:
    """How many plain fixed steps a gradient takes, or zero if it takes others."""
    system = request.system
    is_plain = system.step and not (system.thickness or request.unknowns or request.keeps_going)
    if not (is_plain and request.advances and request.is_differentiated):
        return 0
    return sum(len(run.forcing.times) for run in runs) * (request.stretch or 1)


def _gains_from_weather(request: Request, steps: int) -> bool:
    """Many runs stream their rows from memory, so they gain only if the rows get shorter."""
    if request.stretch:
        return steps >= _MANY_STEPS / 50
    return steps >= _MANY_STEPS and 0 < weather_terms(request) < len(request.drivers)


def _is_ragged(system: System, runs: Sequence[Run], stretch: int) -> bool:
    if stretch:
        return len({len(run.times) for run in runs}) > 1
    spans = {run.times[-1] - run.forcing.times[0] if len(run.times) else 0 for run in runs}
    return system.step is not None and bool(max(spans) - min(spans) > system.step / 2)


def _lanes(solver: Solver, runs: int) -> int:
    if solver.method in LIBRARY_METHODS:
        return 1
    return min(widest_lanes(), 1 << (runs - 1).bit_length())


def _drivers(
    system: System,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    results: Sequence[sympy.Expr],
    stretch: int,
) -> dict[str, Input]:
    """The model's drivers, and any other that the results name."""
    forcings = [run.forcing for run in runs]
    known = {*system.names, *system.observable, *values}
    others = [n for result in results for n in names_in(result) if n not in known and "(" not in n]
    rates = [name for name in system.events if name in forcings[0].drivers]
    drivers = {}
    for name in (
        *system.drivers,
        *system.preparations,
        *rates,
        *others,
        *[TAKEN, WANTED] * bool(stretch),
    ):
        for run in runs:
            if name not in run.forcing.drivers:
                raise ModelError(
                    f"{name} is not known to {system.name}, nor a driver of {run.name}."
                )
        layers = stretch or len(system.thickness) * system.is_layered(symbol(name))
        drivers[name] = Input(layers, interpolated=any(name in f.slopes for f in forcings))
    return drivers
