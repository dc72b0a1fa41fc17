"""The one time loop, forward and backward, for every model and every stepper.

Forward, it follows a schedule's instructions and stacks each kernel's frame on a tape. Backward,
it unstacks the frames and calls the reverse kernels. All memory belongs to the call, so any number
of threads can solve at once.

A tape starts with its own capacity and the position at which each block of runs ends.
"""

from typing import Any

import numba
import numpy as np

from pysbm.solvers.layout import (
    AGAIN,
    DOUBLES,
    FAILED,
    HELPER,
    KEEP,
    LIBRARY_GAVE_UP,
    NEEDS_NEXT,
    NEEDS_SECOND,
    NOT_FINITE,
    OBSERVE,
    PARAMETERS,
    RELEASE,
    TOO_MANY_STEPS,
    address_of,
    after,
    aligned,
    call,
    first_instruction,
    instruction,
    keep_until_here,
    log_failed_run,
    log_failure,
    pointer,
    tape_sizes,
)

_GAVE_UP, _NOT_TAPED = -1, -2
_BOTTOM = -1.0


@numba.njit(inline="always")
def _look_up(program: Any, kind: int, values: Any, lookup: Any, work: Any) -> None:
    inputs = after(work, program.input_places[kind] * program.lanes)
    for i in range(program.input_counts[kind] * program.lanes):
        inputs[i] = values[lookup[i]]


@numba.njit(inline="always")
def _report(program: Any, outputs: Any, results: Any, points: int, lookup: Any) -> int:
    """Copy out what is wanted. Returns a lane in which that is not finite, or else -1."""
    lanes, run, spoilt = program.lanes, program.output_run, -1
    for first in range(0, program.output_count, run):
        for lane in range(lanes):
            if lookup[lane] >= 0:
                source = after(outputs, first * lanes + lane)
                target = after(results, first * points + lookup[lane] * run)
                if not _copied(source, lanes, target, 1, run):
                    spoilt = lane
    return spoilt


@numba.njit(inline="always")
def _seed(program: Any, shadows: Any, cotangent: Any, points: int, lookup: Any) -> None:
    lanes, run = program.lanes, program.output_run
    for first in range(0, program.output_count, run):
        for lane in range(lanes):
            if lookup[lane] >= 0:
                source = after(cotangent, first * points + lookup[lane] * run)
                _copied(source, 1, after(shadows, first * lanes + lane), lanes, run)


@numba.njit(inline="always")
def _copied(source: Any, spacing: int, target: Any, target_spacing: int, count: int) -> bool:
    """Returns whether all was finite. The first case spares a loop, which would cost more."""
    if count == 1:
        target[0] = source[0]
        return source[0] - source[0] == 0.0
    is_finite = True
    for i in range(count):
        value = source[i * spacing]
        target[i * target_spacing] = value
        is_finite &= value - value == 0.0
    return is_finite


@numba.njit(**HELPER)
def _advance(
    program: Any,
    schedule: Any,
    block: int,
    values: Any,
    results: Any,
    work: Any,
    tape: Any,
    position: int,
    capacity: int,
) -> int:
    """Solve one block of runs. Returns where its tape ends, unless that did not fit.

    ``results`` is null where only the tape is wanted.
    """
    points = schedule.points
    lanes, work_size = program.lanes, program.work_size * program.lanes
    first, end = first_instruction(schedule, block), first_instruction(schedule, block + 1)
    status = after(work, program.status_place * lanes)
    outputs = after(work, program.output_place * lanes)
    spare_frame = after(work, program.memory_size * lanes)
    limit = capacity - work_size - (program.largest_frame + 2) * lanes
    for i in range(work_size):
        work[i] = 0.0
    taping = position <= limit
    kernels = program.taping_kernels if taping and program.takes_many_steps else program.kernels
    if taping:
        tape[position] = _BOTTOM
        position += lanes

    current = first
    _, row, parameters, _ = instruction(schedule, first)
    repeats, flags = 0, 0
    while current < end and not flags & FAILED:
        kind, row, lookup, count = instruction(schedule, current)
        parameters = lookup if kind == PARAMETERS else parameters
        _look_up(program, kind, values, lookup, work)
        frame = after(tape, position) if taping else spare_frame
        flags = call(kernels[kind], work, frame, row, program, count)
        if taping and flags & KEEP:
            position += (program.frame_sizes[kind] * count + 1) * lanes
            tape[position - lanes] = current
            taping = position <= limit
        if kind == OBSERVE and address_of(results):
            spoilt = _report(program, outputs, results, points, lookup)
            if spoilt >= 0 and not program.keeps_going:
                flags, status[spoilt] = FAILED, NOT_FINITE
        if flags & AGAIN:
            repeats += 1
            if repeats > program.max_steps + 100 * (current - first):
                flags, status[0] = FAILED, TOO_MANY_STEPS
        else:
            current += 1 if flags & NEEDS_NEXT else 2 if flags & NEEDS_SECOND else 3
    if program.kernels[RELEASE]:
        call(program.kernels[RELEASE], work, spare_frame, row, program)

    if flags & FAILED:
        lane = 0
        while lane < lanes - 1 and status[lane] == 0:
            lane += 1
        log_failure(program, status[lane], block * lanes + lane, row[lane], values, parameters)
        return _GAVE_UP
    if not taping:
        return _NOT_TAPED
    for i in range(work_size):
        tape[position + i] = work[i]
    return position + work_size


@numba.njit(**HELPER)
def _retreat(
    program: Any,
    schedule: Any,
    values: Any,
    cotangent: Any,
    gradient: Any,
    work: Any,
    tape: Any,
    position: int,
) -> bool:
    """Unwind one block's tape, adding to ``gradient``. Returns whether that succeeded."""
    points = schedule.points
    lanes, work_size = program.lanes, program.work_size * program.lanes
    shadow = after(work, work_size)
    outputs = after(shadow, program.output_place * lanes)
    position -= work_size
    for i in range(work_size):
        work[i], shadow[i] = tape[position + i], 0.0

    flags = 0
    while tape[position - lanes] != _BOTTOM and not flags & FAILED:
        current = int(tape[position - lanes])
        kind, row, lookup, count = instruction(schedule, current)
        position -= (program.frame_sizes[kind] * count + 1) * lanes
        if kind == OBSERVE:
            _seed(program, outputs, cotangent, points, lookup)
        _look_up(program, kind, values, lookup, work)
        flags = call(
            program.reverse_kernels[kind], work, after(tape, position), row, program, count
        )
        changes = after(shadow, program.input_places[kind] * lanes)
        for i in range(program.input_counts[kind] * lanes):
            gradient[lookup[i]] += changes[i]
            changes[i] = 0.0
    if program.kernels[RELEASE]:
        call(program.kernels[RELEASE], work, tape, tape, program)
    return not flags & FAILED


@numba.njit(inline="always")
def _memory(program: Any) -> Any:
    return np.zeros((program.memory_size + program.largest_frame) * program.lanes + 8)


def forward(
    program: Any, schedule: Any, first: int, end: int, values: Any, results: Any, tape: Any, _: Any
) -> int:
    """Solve blocks ``first`` to ``end``. On failure all results are infinite, and 1 is returned."""
    memory, capacity = _memory(program), int(tape[0])
    work = aligned(pointer(memory, DOUBLES))
    opening = aligned(after(tape, 1 + schedule.blocks))
    position, failed = (address_of(opening) - address_of(tape)) // 8, 0
    for block in range(first, end):
        reached = _advance(
            program, schedule, block, values, results, work, tape, position, capacity
        )
        if capacity:
            tape[1 + block] = reached
        if reached == _GAVE_UP:
            for i in range(schedule.result_size):
                results[i] = np.inf
            tape[0], failed = _GAVE_UP, 1
            break
        position = capacity if reached == _NOT_TAPED else reached
    keep_until_here(memory)
    return failed


def backward(
    program: Any,
    schedule: Any,
    first: int,
    end: int,
    values: Any,
    cotangent: Any,
    tape: Any,
    gradient: Any,
) -> int:
    """Add to ``gradient``. A block that is not on the tape is solved again, on one of its own."""
    if tape[0] == _GAVE_UP:
        return 1
    memory, failed = _memory(program), 0
    work = aligned(pointer(memory, DOUBLES))
    own_tape, nowhere = memory, pointer(0, DOUBLES)
    for block in range(first, end):
        source, reached = tape, int(tape[1 + block])
        while reached == _NOT_TAPED:
            if own_tape is memory:
                own_tape = np.empty(tape_sizes(program, schedule)[1])
            source = aligned(pointer(own_tape, DOUBLES))
            capacity = own_tape.size - 8
            reached = _advance(program, schedule, block, values, nowhere, work, source, 0, capacity)
            if reached == _NOT_TAPED:
                own_tape = np.empty(4 * own_tape.size)
        if not _retreat(program, schedule, values, cotangent, gradient, work, source, reached):
            log_failed_run(program, schedule, LIBRARY_GAVE_UP, block * program.lanes, values)
            gradient[0], failed = np.nan, 1
            break
    keep_until_here(memory, own_tape)
    return failed
