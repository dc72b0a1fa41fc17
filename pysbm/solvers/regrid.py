"""Forcings recut for fixed steps, steady states and spin-ups. No input is gained or lost."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from pysbm.errors import ModelError
from pysbm.system import System
from pysbm.tables.atmosphere import BOMB_YEAR, YEAR
from pysbm.tables.forcing import Floats, Forcing
from pysbm.tables.stack import Positions, Stack, at_rows, means, on_one_grid

# Times this close to the start of a step, as a share of it, are on it.
ROUNDING = 1e-9
MAX_ROWS = 50_000_000


def prepared(system: System, forcing: Forcing) -> Forcing:
    """Add the drivers that the model computes from others."""
    if not system.preparations:
        return forcing
    drivers = dict(forcing.drivers)
    for name, preparation in system.preparations.items():
        if name in drivers:
            continue
        if preparation.function is None:
            raise ModelError(
                f"{system.name} computes its driver {name} with Python code, which is never "
                "stored. Call the model on the same data and settings first, or use pysbm run."
            )
        inputs = (drivers[given].copy() for given in preparation.inputs)
        drivers[name] = np.asarray(preparation.function(forcing.times.copy(), *inputs), dtype=float)
        shape = (len(forcing.times), len(system.thickness))[: 1 + preparation.layered]
        if drivers[name].shape != shape or not np.isfinite(drivers[name]).all():
            raise ModelError(f"Preparing {name} must give finite values of shape {shape}.")
    return replace(forcing, drivers=drivers)


def before_start(system: System, forcings: Sequence[Forcing]) -> list[Forcing]:
    """Forcings as they set the start: without the later course of drivers ``held_before``."""
    always = [name for name, driver in system.drivers.items() if driver.held_before]
    seeks_radiocarbon = system.seeks_radiocarbon

    def held(forcing: Forcing) -> Forcing:
        if seeks_radiocarbon and (year := forcing.drivers.get(YEAR, [0])[0]) > BOMB_YEAR:
            raise ModelError(
                f"The run starts in {year:.0f}, when no soil was at rest with the radiocarbon in "
                f"the air. Set start to {BOMB_YEAR - 6} or earlier, or give the starting pools "
                "and each one's D14C0_<pool>."
            )
        if not (names := always + [YEAR] * (YEAR in forcing.drivers)):
            return forcing
        firsts = {name: forcing.drivers[name][:1].repeat(len(forcing.times), 0) for name in names}
        slopes = {name: slope for name, slope in forcing.slopes.items() if name not in names}
        return Forcing(
            forcing.times, forcing.end, {**forcing.drivers, **firsts}, slopes, forcing.events
        )

    return [*map(cache(held), forcings)]


def steps_before(times: Floats, start: float, step: float) -> Floats:
    return np.floor((times - start) / step + ROUNDING)


def step_edges(start: float, step: float, until: float) -> Floats:
    """The start of each fixed step up to the one that holds ``until``, and the end of that one."""
    count = _limited(int(steps_before(np.array(until), start, step)) + 1)
    return start + step * np.arange(count + 1)


def stepped(
    system: System, forcings: Sequence[Forcing], step: float, untils: Sequence[float]
) -> list[Forcing]:
    """One row per fixed step. Where the rows are steps already, one past the last is left off."""
    found = {}
    for numbers in on_one_grid(forcings, untils):
        first = forcings[numbers[0]]
        edges = step_edges(first.times[0], step, untils[numbers[0]])
        rows, count = _whole_rows(first, edges), min(len(edges) - 1, len(first.times))
        is_copy = rows is not None and np.array_equal(rows[:count], np.arange(count))
        if is_copy and len(edges) <= count + 2 and not system.events:
            times, end = edges[:count], edges[count]
            for number in numbers:
                drivers = forcings[number].drivers
                if count < len(first.times):
                    drivers = {name: values[:count] for name, values in drivers.items()}
                found[number] = Forcing(times, end, drivers)
        else:
            found |= zip(numbers, _averaged(system, forcings, numbers, edges), strict=True)
    return [found[number] for number in range(len(forcings))]


def averaged(system: System, forcing: Forcing, edges: Floats) -> Forcing:
    """The mean of each driver between ``edges``. Events become drivers too, as mean rates."""
    [found] = _averaged(system, [forcing], [0], edges)
    return found


def at_rest(system: System, forcings: Sequence[Forcing]) -> list[Forcing]:
    """The time mean of each forcing, held for ever."""
    distinct = [*dict.fromkeys(forcings)]
    found: dict[Forcing, Forcing] = {}
    for numbers in on_one_grid(distinct):
        first = distinct[numbers[0]]
        if math.isfinite(first.end):
            edges = np.array([first.times[0], first.end])
            stack = _averaged(system, distinct, numbers, edges)
        elif len(first.times) > 1 or first.slopes or system.events:
            # Over endless time only the last row counts, and events have a mean rate of zero.
            drivers = {name: np.zeros((1, 1)) for name in system.events}
            drivers |= {n: v[:, -1:] for n, v in Stack.of(distinct, numbers).drivers.items()}
            stack = Stack(numbers, first.times[:1], math.inf, drivers)
        else:
            continue
        found |= zip((distinct[n] for n in numbers), replace(stack, end=math.inf), strict=True)
    return [found.get(forcing, forcing) for forcing in forcings]


def _whole_rows(forcing: Forcing, edges: Floats) -> Positions | None:
    """The row that holds between each two edges, unless the drivers change there."""
    margins = ROUNDING * np.diff(edges)
    rows = np.searchsorted(forcing.times, edges[:-1] + margins, "right") - 1
    last_rows = np.searchsorted(forcing.times, edges[1:] - margins) - 1
    return None if forcing.slopes or (rows != last_rows).any() else rows


def _averaged(
    system: System, forcings: Sequence[Forcing], numbers: Sequence[int], edges: Floats
) -> Stack:
    stack, widths = Stack.of(forcings, numbers), np.diff(edges)
    if (rows := _whole_rows(forcings[numbers[0]], edges)) is not None:
        drivers = {name: at_rows(values, rows) for name, values in stack.drivers.items()}
    else:
        cut = replace(stack, end=edges[-1]).cut_at(edges)
        lengths = np.diff(cut.times.clip(max=edges[-1]), append=edges[-1])
        firsts = np.searchsorted(cut.times, edges[:-1])
        drivers = {n: means(cut.mean_of(n, lengths), lengths, firsts) for n in cut.drivers}
    for name in (name for name in system.events if name not in drivers):
        drivers[name] = np.zeros((1, len(widths)))
        if name in stack.events:
            totals = stack.events[name].totals(edges - ROUNDING * widths[0], len(numbers))
            drivers[name] = totals / widths
    return Stack(numbers, edges[:-1], edges[-1], drivers)


def until(forcing: Forcing, end: float) -> Forcing:
    if end >= forcing.end:
        return forcing
    rows = slice(np.searchsorted(forcing.times, end))
    return Forcing(
        forcing.times[rows],
        end,
        {name: values[rows] for name, values in forcing.drivers.items()},
        {name: values[rows] for name, values in forcing.slopes.items()},
        forcing.events,
    )


def repeated(forcing: Forcing, cycles: int) -> Forcing:
    _limited(cycles * len(forcing.times))
    start, length = forcing.times[0], forcing.end - forcing.times[0]
    offsets = length * np.arange(cycles)[:, None]

    def tiled(values: Floats) -> Floats:
        return np.concatenate([values] * cycles)

    events = {}
    for name, (times, amounts) in forcing.events.items():
        inside = (times >= start) & (times < forcing.end)
        events[name] = (offsets + times[inside]).ravel(), tiled(amounts[inside])
    return Forcing(
        (offsets + forcing.times).ravel(),
        start + length * cycles,
        {name: tiled(values) for name, values in forcing.drivers.items()},
        {name: tiled(values) for name, values in forcing.slopes.items()},
        events,
    )


def _limited(rows: int) -> int:
    if rows > MAX_ROWS:
        raise ModelError(f"A run of {rows:,} steps is beyond the limit of {MAX_ROWS:,}.")
    return rows
