"""Runs packed into the array that the time loop follows: side by side in blocks, one to a lane."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import batched, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pysbm.solvers import layout
from pysbm.solvers.layout import OBSERVE, PARAMETERS, REFINE, STEP
from pysbm.solvers.request import Request
from pysbm.solvers.runs import Run
from pysbm.solvers.timelines import Block, Integers, Timeline, block_of, fill, timelines_of
from pysbm.tables.forcing import Floats

_REPEATED = {"exponential": (REFINE,), "rosenbrock": (STEP,), "switching": (REFINE, STEP)}
_REPEATS_PER_NODE, _REPEATS_PER_RUN = 8, 150
_CACHED_DOUBLES = 100_000


class Lookup(NamedTuple):
    """Where, among so many values, those of each period and those of each stretch lie."""

    value_count: int
    periods: Integers
    stretches: Integers


class _Batch(NamedTuple):
    """Neighbouring blocks that are alike. Spare lanes repeat the last run, and report nothing."""

    timelines: tuple[Timeline, ...]
    block: Block
    runs: Integers  # blocks by lanes
    is_real: NDArray[np.bool_]


def build_schedule(request: Request, method: str, runs: Sequence[Run], lookup: Lookup) -> Integers:
    """Its head is a ``layout.SCHEDULE``, which says where the other sections lie."""
    row_size = request.row_size * request.lanes
    first_periods = np.cumsum([0, *(run.periods for run in runs)])
    first_points = np.cumsum([0, *(len(run.times) for run in runs)])
    batches = list(_batches(request, method, runs))
    instructions, lookups = [], []
    lookup_count = row_count = 0
    for batch in batches:
        block, count = batch.block, len(batch.runs)
        calls = np.zeros((count, len(block.nodes)), dtype=layout.INSTRUCTION)
        calls["kind"], calls["count"] = block.kinds, block.counts
        calls["row"] = row_count + (block.size * np.arange(count)[:, None] + block.nodes) * row_size
        for kind, table in _tables(request, batch, lookup, first_periods, first_points).items():
            places = np.arange(count * table.shape[1]).reshape(table.shape[:2])
            size = math.prod(table.shape[2:])
            calls["lookup"][:, block.kinds == kind] = lookup_count + places * size
            lookup_count += table.size
            lookups.append(table.ravel())
        instructions.append(calls.view(np.int64).ravel())
        row_count += count * block.size * row_size

    lengths = [len(batch.block.nodes) for batch in batches for _ in batch.runs]
    sections = {
        "block_starts": [np.cumsum([0, *lengths])],
        "instructions": instructions,
        "lookups": lookups,
    }
    head = np.zeros(1, dtype=layout.SCHEDULE)
    position = head.itemsize // 8
    for name, parts in sections.items():
        head[name] = position
        position += sum(map(len, parts))
    head["key"], head["value_count"], head["rows"] = request.key, lookup.value_count, position
    head["runs"], head["blocks"], head["points"] = len(runs), len(lengths), first_points[-1]
    head["result_size"] = request.result_size * first_points[-1]
    head["calls"] = sum(len(batch.runs) * _calls(method, batch.block) for batch in batches)

    # A vector that straddles two cache lines takes twice as long to read.
    memory = np.empty(position + row_count + layout.CACHE_LINE, dtype=np.int64)
    skipped = -(memory.ctypes.data // 8 + position) % layout.CACHE_LINE
    schedule = memory[skipped : skipped + position + row_count]
    pieces = [head.view(np.int64), *(part for parts in sections.values() for part in parts)]
    np.concatenate(pieces, out=schedule[:position])
    _write_rows(schedule[position:].view(np.float64), request, runs, batches)
    return schedule


def head_of(schedule: Integers) -> np.void:
    return schedule[: layout.SCHEDULE.itemsize // 8].view(layout.SCHEDULE)[0]


def _batches(request: Request, method: str, runs: Sequence[Run]) -> Iterator[_Batch]:
    timelines, lanes = timelines_of(request, runs), request.lanes
    seats = np.arange(len(runs) + -len(runs) % lanes).reshape(-1, lanes)
    members = np.minimum(seats, len(runs) - 1)
    by_block = [tuple(timelines[i] for i in numbers) for numbers in members.tolist()]
    planned = cache(partial(block_of, request, method))
    for own, alike in groupby(range(len(seats)), by_block.__getitem__):
        block = planned(*own)
        most = 1 + _CACHED_DOUBLES // (block.size * request.row_size * lanes)
        for numbers in map(list, batched(alike, most)):
            yield _Batch(own, block, members[numbers], seats[numbers] < len(runs))


def _tables(
    request: Request, batch: _Batch, lookup: Lookup, first_periods: Integers, first_points: Integers
) -> dict[int, Integers]:
    """What each kind of call looks up, by block and by call, with lanes last."""
    block, runs = batch.block, batch.runs[:, None]
    is_read = batch.is_real[:, None] & (block.points >= 0)
    tables = {
        PARAMETERS: lookup.periods[block.periods + first_periods[runs]].swapaxes(2, 3),
        OBSERVE: np.where(is_read, block.points + first_points[runs], -1),
    }
    if request.courses:
        # Each stretch ends at a point. The weather has a point more, but reads no course.
        stretches = block.nodes[block.kinds == STEP, None] + first_points[runs]
        tables[STEP] = lookup.stretches.take(stretches, 0, mode="clip").swapaxes(2, 3)
    return tables


def _write_rows(
    rows: Floats, request: Request, runs: Sequence[Run], batches: Sequence[_Batch]
) -> None:
    lanes = request.lanes
    for batch in batches:
        shape = (len(batch.runs), batch.block.size, request.row_size, lanes)
        own, rows = rows[: math.prod(shape)].reshape(shape), rows[math.prod(shape) :]
        width = lanes if len(set(batch.timelines)) == 1 else 1
        for lane in range(0, lanes, width):
            numbers = batch.runs[:, lane : lane + width].ravel().tolist()
            forcings = [runs[number].forcing for number in numbers]
            fill(own[..., lane : lane + width], request, forcings, batch.timelines[lane])


def _calls(method: str, block: Block) -> Integers:
    """How often each kernel may write to the tape. A block that does not fit is solved again."""
    calls = np.bincount(block.kinds, block.counts, len(layout.KINDS)).astype(np.int64)
    for kind in _REPEATED.get(method, ()):
        calls[kind] = _REPEATS_PER_NODE * calls[kind] + _REPEATS_PER_RUN
    return calls
