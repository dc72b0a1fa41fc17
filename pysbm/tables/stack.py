"""The forcings of many runs on one time grid, so that each step of work serves them all."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, repeat
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pysbm.tables.forcing import Floats, Forcing

type Positions = NDArray[np.intp]


class Pulses(NamedTuple):
    """The events of one kind, in order of run and then of time."""

    runs: Positions
    times: Floats
    amounts: Floats

    def totals(self, edges: Floats, runs: int) -> Floats:
        """Return each run's total from each edge to the next."""
        slots = len(edges) + 1
        places = self.runs * slots + np.searchsorted(edges, self.times, "right")
        return np.bincount(places, self.amounts, runs * slots).reshape(runs, slots)[:, 1:-1]


@dataclass(frozen=True, eq=False)
class Stack:
    """Like a ``Forcing``, but drivers and slopes have a first axis: of runs, or of one for all.

    ``numbers`` are the places of its runs among those of all stacks.
    """

    numbers: Sequence[int]
    times: Floats
    end: float
    drivers: Mapping[str, Floats] = field(default_factory=dict)
    slopes: Mapping[str, Floats] = field(default_factory=dict)
    events: Mapping[str, Pulses] = field(default_factory=dict)

    @classmethod
    def of(cls, forcings: Sequence[Forcing], numbers: Sequence[int]) -> Self:
        """Stack the forcings with these numbers, which ``on_one_grid`` has found alike."""
        members = [forcings[number] for number in numbers]
        first = members[0]
        drivers = {n: _joined([each.drivers[n] for each in members]) for n in first.drivers}
        slopes = {n: _joined([each.slopes[n] for each in members]) for n in first.slopes}
        events = {}
        for name in first.events:
            times, amounts = zip(*(each.events[name] for each in members), strict=True)
            runs = np.repeat(np.arange(len(members)), [*map(len, times)])
            events[name] = Pulses(runs, np.concatenate(times), np.concatenate(amounts))
        return cls(numbers, first.times, first.end, drivers, slopes, events)

    def cut_at(self, times: Floats) -> Self:
        """Return the same forcings, with rows that also start at these times."""
        times = np.union1d(self.times, times[(times > self.times[0]) & (times < self.end)])
        if len(times) == len(self.times):
            return self
        rows = np.searchsorted(self.times, times, "right") - 1
        drivers = {name: at_rows(values, rows) for name, values in self.drivers.items()}
        slopes = {name: at_rows(values, rows) for name, values in self.slopes.items()}
        for name, slope in slopes.items():
            drivers[name] = drivers[name] + slope * _by_row(times - self.times[rows], slope)
        return replace(self, times=times, drivers=drivers, slopes=slopes)

    def mean_of(self, name: str, lengths: Floats) -> Floats:
        """Return the mean of a driver over each row, given how long they last."""
        values = self.drivers[name]
        if name not in self.slopes:
            return values
        return values + self.slopes[name] * _by_row(lengths, values) / 2

    def __iter__(self) -> Iterator[Forcing]:
        """Yield each run's forcing. They share the times, and their arrays are views."""
        count, events = len(self.numbers), {}
        for name, (runs, times, amounts) in self.events.items():
            bounds = np.searchsorted(runs, np.arange(count + 1)).tolist()
            events[name] = [(times[a:b], amounts[a:b]) for a, b in pairwise(bounds)]
        for parts in zip(
            *(_by_run(each, count) for each in (self.drivers, self.slopes, events)), strict=True
        ):
            yield Forcing(self.times, self.end, *parts)


def unstacked(stacks: Iterable[Stack]) -> list[Forcing]:
    """Return the forcings of all runs, in the order of their numbers."""
    found = {n: each for stack in stacks for n, each in zip(stack.numbers, stack, strict=True)}
    return [found[number] for number in range(len(found))]


def alike(traits: Iterable[Hashable]) -> list[list[int]]:
    """Group the positions that have equal traits."""
    groups = defaultdict(list)
    for position, trait in enumerate(traits):
        groups[trait].append(position)
    return list(groups.values())


def on_one_grid(forcings: Sequence[Forcing], *traits: Iterable[Hashable]) -> list[list[int]]:
    """Group the numbers of the forcings that can be stacked, and that share any other traits."""
    grids = {
        key: times.tobytes() for key, times in {id(f.times): f.times for f in forcings}.items()
    }
    shapes = (
        (grids[id(f.times)], f.end, tuple(f.drivers), tuple(f.slopes), tuple(f.events))
        for f in forcings
    )
    return alike(zip(shapes, *traits, strict=True))


def at_rows(values: Floats, rows: Positions) -> Floats:
    """Return these rows of each run. A constant stays one number in memory."""
    if values.shape[1] == 1 or values.strides[1] == 0:
        return np.broadcast_to(values[:, :1], (len(values), len(rows), *values.shape[2:]))
    if 0 < len(rows) == rows[-1] - rows[0] + 1 and (rows[1:] > rows[:-1]).all():
        return values[:, rows[0] : rows[-1] + 1]
    return values.take(rows, axis=1)


def means(values: Floats, lengths: Floats, firsts: Positions) -> Floats:
    """Return each run's time mean over the rows from each of ``firsts`` to the next."""
    if len(firsts) == len(lengths) or values.strides[1] == 0:
        return at_rows(values, firsts)
    totals = np.add.reduceat(values * _by_row(lengths, values), firsts, axis=1)
    return totals / _by_row(np.add.reduceat(lengths, firsts), values)


def _by_row(vector: Floats, like: Floats) -> Floats:
    return vector[:, None] if like.ndim > 2 else vector


def _joined(arrays: Sequence[Floats]) -> Floats:
    if all(array is arrays[0] for array in arrays):
        return np.asarray(arrays[0], dtype=float)[None]
    return np.array(arrays, dtype=float)


def _by_run(table: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    columns = [rows if len(rows) > 1 else repeat(rows[0], count) for rows in table.values()]
    if not columns:
        return [{}] * count
    return [dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True)]
