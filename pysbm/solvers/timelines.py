"""What happens when: the nodes of each run, and the kernels to call at them.

A node is a time at which drivers or parameters change, an event falls or a result is wanted. No
stepper ever crosses one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray

from pysbm.solvers import layout
from pysbm.solvers.layout import ENTER, JUMP, OBSERVE, PARAMETERS, PLAN, REFINE, START, STEP, STRIDE
from pysbm.solvers.request import Request
from pysbm.solvers.runs import Run
from pysbm.solvers.settings import LIBRARY_METHODS
from pysbm.tables.forcing import Floats, Forcing

type Integers = NDArray[np.int64]
type Flags = NDArray[np.bool_]

_NOTHING = np.empty(0)


@dataclass(frozen=True, eq=False)
class Timeline:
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
class Block:
    """The calls for timelines side by side. The tables count from each run's own first entry."""

    size: int
    nodes: Integers
    kinds: Integers
    counts: Integers
    periods: Integers
    points: Integers


def timelines_of(request: Request, runs: Sequence[Run]) -> list[Timeline]:
    shared = by_content(_timeline)
    return [shared(*_moments(request, run)) for run in runs]


def block_of(request: Request, method: str, *timelines: Timeline) -> Block:
    """Which kernels to call at each node."""
    node = np.arange(max(map(len, timelines)))
    times, sources, periods, points, jumps = (
        np.stack([getattr(line, part.name).take(node, mode="clip") for line in timelines], axis=1)
        for part in fields(Timeline)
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
            due[:, STRIDE] = due[:, REFINE] = method == "switching"
    due[-1, JUMP:] = False
    if request.takes_many_steps:
        due[:, STEP] &= due[:, :STEP].any(axis=1) | (node % layout.MOST_STEPS == 0)
    nodes, kinds = np.nonzero(due)
    counts = np.ones_like(nodes)
    counts[kinds == STEP] = np.diff(nodes[kinds == STEP], append=node[-1])
    tables = periods[due[:, PARAMETERS]], points[due[:, OBSERVE]]
    return Block(len(node), nodes, kinds, counts, *tables)


def fill(rows: Floats, request: Request, forcings: Sequence[Forcing], timeline: Timeline) -> None:
    """Write blocks by nodes by columns by lanes. A run shorter than its block waits at its end."""
    blocks, _, _, lanes = rows.shape
    own, times, first = rows[:, : len(timeline)], timeline.times, 1
    own[:, :, 0] = times[:, None]
    by_forcing = (_columns(request, forcing) for forcing in forcings)
    for width, *columns in zip(request.widths, *by_forcing, strict=True):
        values = np.array(columns).reshape(blocks, lanes, len(columns[0]), -1)
        own[:, :, first : first + width] = values.transpose(0, 2, 3, 1).take(timeline.sources, 1)
        first += width
    for seat, forcing in enumerate(forcings if request.events else ()):
        for column, (at, amounts) in enumerate(_events(request, forcing), start=first):
            inside = (at >= times[0]) & (at < times[-1])
            nodes = np.searchsorted(times, at[inside])
            totals = np.bincount(nodes, amounts[inside], len(times))
            own[seat // lanes, :, column, seat % lanes] = totals
    rows[:, len(times) :] = own[:, -1:]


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
    for column in _columns(request, forcing) if request.step is None and len(differs) > 1 else ():
        differs[1:] |= _changes(column)[1:]
    events = np.concatenate([_NOTHING, *(at for at, _ in _events(request, forcing))])
    return forcing.times, differs, run.times, run.changes, events


def _timeline(
    rows: Floats, differs: Flags, wanted: Floats, changes: Floats, events: Floats
) -> Timeline:
    times = np.concatenate([rows[differs], wanted, changes, events])
    times = np.unique(times[(times >= rows[0]) & (times <= wanted.max(initial=rows[0]))])
    sources = np.flatnonzero(differs)[np.searchsorted(rows[differs], times, "right") - 1]
    points = np.full(len(times), -1)
    points[np.searchsorted(times, wanted)] = np.arange(len(wanted))
    jumps = np.isin(times, events) & (times < times[-1])
    return Timeline(times, sources, np.searchsorted(changes, times, "right"), points, jumps)


def _changes(values: NDArray[np.generic]) -> Flags:
    changed = (values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))
    return np.concatenate([[True], changed])
