"""What happens when: runs laid out as instructions for the time loop.

A node is a time at which drivers or parameters change, an event falls or a result is wanted. No
stepper ever crosses one. Runs are packed side by side in blocks, one to a lane.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pysbm.solvers import layout
from pysbm.solvers.layout import ENTER, JUMP, OBSERVE, PARAMETERS, PLAN, REFINE, START, STEP
from pysbm.solvers.request import Request
from pysbm.solvers.runs import Run
from pysbm.solvers.settings import LIBRARY_METHODS
from pysbm.tables.forcing import Floats, Forcing

type Integers = NDArray[np.int64]
type Flags = NDArray[np.bool_]

_NOTHING = np.empty(0)
_REPEATED = {"exponential": (REFINE,), "rosenbrock": (STEP,), "switching": (REFINE, STEP)}
_REPEATS_PER_NODE, _REPEATS_PER_RUN = 8, 150


class Lookup(NamedTuple):
    """Where, among so many values, those of each period and those of each stretch lie."""

    value_count: int
    periods: Integers
    stretches: Integers


@dataclass(frozen=True, eq=False)
class _Timeline:
    """A run's nodes, without the numbers. Many sites tend to have the same one.

    For each node, ``sources`` is the row of the drivers, and ``points`` the result or else -1.
    """

    times: Floats
    sources: Integers
    periods: Integers
    points: Integers
    jumps: Flags

    def __len__(self) -> int:
        return len(self.times)


@dataclass(frozen=True)
class _Block:
    """The calls for timelines side by side. The tables count from each run's own first entry."""

    size: int
    nodes: Integers
    kinds: Integers
    counts: Integers
    periods: Integers
    points: Integers


def build_schedule(request: Request, method: str, runs: Sequence[Run], lookup: Lookup) -> Integers:
    """Pack the runs into one array."""
    lanes, row_size = request.lanes, request.row_size * request.lanes
    first_periods = np.cumsum([0, *(run.periods for run in runs)])
    first_points = np.cumsum([0, *(len(run.times) for run in runs)])
    timeline_of, block_of = by_content(_timeline), cache(partial(_block, request, method))
    timelines = [timeline_of(*_moments(request, run)) for run in runs]
    # Spare lanes repeat the last run, and report nothing.
    seats = np.arange(len(runs) + -len(runs) % lanes).reshape(-1, lanes)
    members = np.minimum(seats, len(runs) - 1)
    blocks = [block_of(*(timelines[i] for i in numbers)) for numbers in members]

    instructions, lookups = [], []
    lookup_count = row_count = 0
    for block, numbers, is_real in zip(blocks, members, seats == members, strict=True):
        points = np.where(is_real & (block.points >= 0), block.points + first_points[numbers], -1)
        tables = {
            PARAMETERS: lookup.periods[block.periods + first_periods[numbers]].swapaxes(1, 2),
            OBSERVE: points,
        }
        if request.courses:
            # Each stretch ends at a point. The weather has a point more, but reads no course.
            stretches = block.nodes[block.kinds == STEP, None] + first_points[numbers]
            tables[STEP] = lookup.stretches.take(stretches, 0, mode="clip").swapaxes(1, 2)
        places = np.zeros_like(block.nodes)
        for kind, table in tables.items():
            size = math.prod(table.shape[1:])
            places[block.kinds == kind] = lookup_count + np.arange(len(table)) * size
            lookup_count += table.size
            lookups.append(table.ravel())
        instructions.append(
            np.stack(
                [block.kinds, row_count + block.nodes * row_size, places, block.counts], 1
            ).ravel()
        )
        row_count += block.size * row_size

    sections = {
        "block_starts": [np.cumsum([0, *(len(block.nodes) for block in blocks)])],
        "instructions": instructions,
        "lookups": lookups,
    }
    head = np.zeros(1, dtype=layout.SCHEDULE)
    position = head.itemsize // 8
    for name, parts in sections.items():
        head[name] = position
        position += sum(map(len, parts))
    head["key"], head["value_count"], head["rows"] = request.key, lookup.value_count, position
    head["runs"], head["blocks"], head["points"] = len(runs), len(blocks), first_points[-1]
    head["result_size"] = request.result_size * first_points[-1]
    head["calls"] = _calls(method, blocks)

    # A vector that straddles two cache lines takes twice as long to read.
    memory = np.empty(position + row_count + layout.CACHE_LINE, dtype=np.int64)
    skipped = -(memory.ctypes.data // 8 + position) % layout.CACHE_LINE
    schedule = memory[skipped : skipped + position + row_count]
    pieces = [head.view(np.int64), *(part for parts in sections.values() for part in parts)]
    np.concatenate(pieces, out=schedule[:position])
    rows = schedule[position:].view(np.float64).reshape(-1, request.row_size, lanes)
    for block, numbers in zip(blocks, members, strict=True):
        for lane, number in enumerate(numbers):
            _fill(rows[: block.size, :, lane], request, runs[number], timelines[number])
        rows = rows[block.size :]
    return schedule


def head_of(schedule: Integers) -> np.void:
    return schedule[: layout.SCHEDULE.itemsize // 8].view(layout.SCHEDULE)[0]


def by_content[T](function: Callable[..., T]) -> Callable[..., T]:
    """Remember results for vectors of equal content, such as the times that many sites share."""
    known: dict[tuple[bytes, ...], T] = {}

    def remembering(*vectors: NDArray[np.generic]) -> T:
        key = tuple(vector.tobytes() for vector in vectors)
        if key not in known:
            known[key] = function(*vectors)
        return known[key]

    return remembering


def _columns(request: Request, forcing: Forcing) -> Iterator[Floats]:
    """What a row holds between its time and its events."""
    if request.interpolates:
        yield forcing.times
    for name, driver in request.columns.items():
        yield forcing.drivers[name]
        if driver.interpolated:
            yield forcing.slopes.get(name, np.zeros_like(forcing.drivers[name]))


def _events(request: Request, forcing: Forcing) -> list[tuple[Floats, Floats]]:
    return [forcing.events.get(name, (_NOTHING, _NOTHING)) for name in request.events]


def _moments(request: Request, run: Run) -> tuple[NDArray[np.generic], ...]:
    """Rows of a fixed-step model are its steps; elsewhere only a row that differs is a node."""
    forcing = run.forcing
    differs = np.full(len(forcing.times), request.step is not None)
    differs[0] = True
    for column in _columns(request, forcing) if request.step is None else ():
        differs[1:] |= _changes(column)[1:]
    events = np.concatenate([_NOTHING, *(at for at, _ in _events(request, forcing))])
    return forcing.times, differs, run.times, run.changes, events


def _timeline(
    rows: Floats, differs: Flags, wanted: Floats, changes: Floats, events: Floats
) -> _Timeline:
    times = np.concatenate([rows[differs], wanted, changes, events])
    times = np.unique(times[(times >= rows[0]) & (times <= wanted.max(initial=rows[0]))])
    sources = np.flatnonzero(differs)[np.searchsorted(rows[differs], times, "right") - 1]
    points = np.full(len(times), -1)
    points[np.searchsorted(times, wanted)] = np.arange(len(wanted))
    jumps = np.isin(times, events) & (times < times[-1])
    return _Timeline(times, sources, np.searchsorted(changes, times, "right"), points, jumps)


def _fill(rows: Floats, request: Request, run: Run, timeline: _Timeline) -> None:
    """Write one lane. A run that is shorter than its neighbours waits at its last node."""
    own, times, first = rows[: len(timeline)], timeline.times, 1
    own[:, 0] = times
    for column in _columns(request, run.forcing):
        width = column.size // len(column)
        own[:, first : first + width] = column.take(timeline.sources, 0).reshape(len(own), width)
        first += width
    for number, (at, amounts) in enumerate(_events(request, run.forcing), start=first):
        inside = (at >= times[0]) & (at < times[-1])
        own[:, number] = np.bincount(np.searchsorted(times, at[inside]), amounts[inside], len(own))
    rows[len(own) :] = own[-1]


def _changes(values: NDArray[np.generic]) -> Flags:
    changed = (values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))
    return np.concatenate([[True], changed])


def _block(request: Request, method: str, *timelines: _Timeline) -> _Block:
    """Which kernels to call at each node."""
    node = np.arange(max(map(len, timelines)))
    times, sources, periods, points, jumps = (
        np.stack([getattr(line, part.name).take(node, mode="clip") for line in timelines], axis=1)
        for part in fields(_Timeline)
    )
    points[node[:, None] >= [len(line) for line in timelines]] = -1
    due = np.zeros((len(node), STEP + 1), dtype=bool)
    due[0, START] = True
    due[:, PARAMETERS] = _changes(periods)
    due[:, OBSERVE] = (points >= 0).any(axis=1)
    due[:, JUMP] = jumps.any(axis=1)
    due[:, STEP] = True
    if method in ("backward_euler", "settling"):
        due[:, PLAN] = due[:, REFINE] = True
    elif method == "map":
        due[:, ENTER] = due[:, PARAMETERS] & (not request.stretch)
    else:
        renewed = due[:, PARAMETERS] | _changes(sources)
        if method == "exponential":
            lengths = np.diff(times, axis=0, append=times[-1:])
            due[:, PLAN] = due[:, REFINE] = renewed | _changes(lengths)
        else:
            due[:, ENTER] = renewed
            due[:, PLAN] = renewed | due[:, JUMP] if method in LIBRARY_METHODS else True
            due[:, REFINE] = method == "switching"
    due[-1, JUMP:] = False
    if request.takes_many_steps:
        due[:, STEP] &= due[:, :STEP].any(axis=1) | (node % layout.MOST_STEPS == 0)
    nodes, kinds = np.nonzero(due)
    counts = np.ones_like(nodes)
    counts[kinds == STEP] = np.diff(nodes[kinds == STEP], append=node[-1])
    tables = periods[due[:, PARAMETERS]], points[due[:, OBSERVE]]
    return _Block(len(node), nodes, kinds, counts, *tables)


def _calls(method: str, blocks: Sequence[_Block]) -> Integers:
    """How often each kernel may write to the tape. A block that does not fit is solved again."""
    kinds = np.concatenate([block.kinds for block in blocks])
    counts = np.concatenate([block.counts for block in blocks])
    calls = np.bincount(kinds, counts, len(layout.KINDS)).astype(np.int64)
    for kind in _REPEATED.get(method, ()):
        calls[kind] = _REPEATS_PER_NODE * calls[kind] + _REPEATS_PER_RUN * len(blocks)
    return calls
