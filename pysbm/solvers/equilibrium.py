"""Steady and periodic states: the starting pools at which a program's results are zero.

The results are rates of change, or the change over one cycle. Pseudo-transient continuation
follows them as the system itself would, so it stays positive and finds the state that the system
settles in; one that it would leave again is refused. Gradients come from the implicit function
theorem.

The unknowns open the vector of values. Like the results, they are ordered by pool, then by run.
"""

from typing import Any

import numba
import numpy as np

from pysbm.solvers.layout import (
    ANY_SIGN,
    DOUBLES,
    HELPER,
    INPUT_SCALE,
    INTEGERS,
    NO_EQUILIBRIUM,
    UNSTABLE,
    after,
    call,
    keep_until_here,
    log_failed_run,
    pointer,
    tape_sizes,
)

_MAX_ITERATIONS = 300
_TOLERANCE = 1e-9
# With pools that small beside the largest, rounding decides the sign.
_NEGLIGIBLE = 1e-13
# Damping this small beside the first is dropped, which leaves Newton's method.
_UNDAMPED = 1e-10
# A pivot this small beside its pool's own turnover is rounding: all that leaves the pool returns.
_CANCELLED = 1e-11
# A pool that runs away ends up so large that what a cycle does to it is lost in rounding.
_LEAST_TURNOVER = 1e-14
# What is tracked for each run.
_DAMPING, _FIRST_DAMPING, _SIZE, _PHASE = range(4)
_SETTLING, _SCALING, _DONE, _REFUSED = range(4)
# A disturbance is followed from 2**-20 of the fastest time scale to 2**36 of it, or 2**36 cycles.
_HALVINGS, _DOUBLINGS, _RUNAWAY = 20, 36, 1e40


@numba.njit(**HELPER)
def _solve(matrix: Any, vector: Any) -> None:
    """Gaussian elimination with row pivoting, in place."""
    size = vector.size
    for k in range(size):
        pivot = k
        for i in range(k + 1, size):
            pivot = i if abs(matrix[i, k]) > abs(matrix[pivot, k]) else pivot
        vector[k], vector[pivot] = vector[pivot], vector[k]
        for j in range(k, size):
            matrix[k, j], matrix[pivot, j] = matrix[pivot, j], matrix[k, j]
        for i in range(k + 1, size):
            if matrix[i, k] != 0.0:
                factor = matrix[i, k] / matrix[k, k]
                vector[i] -= factor * vector[k]
                for j in range(k + 1, size):
                    matrix[i, j] -= factor * matrix[k, j]
    for k in range(size - 1, -1, -1):
        for j in range(k + 1, size):
            vector[k] -= matrix[k, j] * vector[j]
        vector[k] /= matrix[k, k]


@numba.njit(**HELPER)
def _linearise(
    program: Any, schedule: Any, block: int, values: Any, space: Any, jacobians: Any
) -> bool:
    """Fill in the residuals, and each run's Jacobian row by row from reverse passes."""
    runs, size = schedule.runs, program.output_count
    residual, cotangent, gradient, tape = _parts(space, schedule)
    first, last = block * program.lanes, min((block + 1) * program.lanes, runs)
    tape[0] = space[1].size
    if call(program.forward, program, schedule, block, block + 1, values, residual, tape, tape):
        return False
    for i in range(size):
        for run in range(first, last):
            cotangent[i * runs + run] = 1.0
        call(
            program.backward, program, schedule, block, block + 1, values, cotangent, tape, gradient
        )
        for run in range(first, last):
            cotangent[i * runs + run] = 0.0
            for j in range(size):
                jacobians[run - first, i, j] = gradient[j * runs + run]
                gradient[j * runs + run] = 0.0
    return True


@numba.njit(inline="always")
def _parts(space: Any, schedule: Any) -> Any:
    size, start = schedule.result_size, pointer(space[0], DOUBLES)
    return start, after(start, size), after(start, 2 * size), pointer(space[1], DOUBLES)


@numba.njit(inline="always")
def _workspace(program: Any, schedule: Any) -> Any:
    size = program.output_count
    tape = np.empty(1 + schedule.blocks + 4 * tape_sizes(program, schedule)[1])  # for any one block
    space = np.zeros(2 * schedule.result_size + schedule.value_count), tape
    return space, np.empty((program.lanes, size, size)), np.empty(size)


@numba.njit(**HELPER)
def _is_idle(jacobian: Any, i: int) -> bool:
    """Whether nothing acts on unknown ``i``, as on an inert pool. It then keeps its value."""
    for j in range(jacobian.shape[1]):  # noqa: SIM110
        if jacobian[i, j] != 0.0:
            return False
    return True


@numba.njit(**HELPER)
def _improve(
    program: Any, jacobian: Any, residual: Any, unknowns: Any, runs: int, step: Any, track: Any
) -> None:
    """One damped Newton step for one run, whose entries lie ``runs`` apart."""
    size, roles = step.size, pointer(program.roles, INTEGERS)
    has_scale = roles[size - 1] == INPUT_SCALE
    pools = size - has_scale
    if track[_FIRST_DAMPING] == 0.0:
        for i in range(pools):
            track[_FIRST_DAMPING] = max(track[_FIRST_DAMPING], abs(jacobian[i, i]), 1e-30)
        track[_DAMPING] = 0.0 if program.is_linear else track[_FIRST_DAMPING]
    for i in range(size):
        step[i] = -residual[i * runs]
        if (step[i] == 0.0 and _is_idle(jacobian, i)) or (
            i == pools and track[_PHASE] == _SETTLING
        ):
            for j in range(size):
                jacobian[i, j] = 0.0
            jacobian[i, i], step[i] = -1.0, 0.0
        elif i < pools:
            jacobian[i, i] -= track[_DAMPING]
            track[_SIZE] = max(track[_SIZE], abs(unknowns[i * runs]))
    _solve(jacobian, step)

    floor, share, change = _NEGLIGIBLE * track[_SIZE], 1.0, 0.0
    for i in range(size):
        value = unknowns[i * runs]
        if not np.isfinite(step[i]):
            share = 0.0
        elif roles[i] != ANY_SIGN and value + step[i] < 0.1 * value - floor:
            exact = program.is_linear and track[_DAMPING] == 0.0 and value + step[i] > -floor
            share = share if exact else min(share, 0.9 * value / -step[i])
        change = max(change, abs(step[i]) / (abs(value) + floor / _TOLERANCE + 1e-300))
    if share < 1.0 and track[_PHASE] == _SETTLING:
        track[_DAMPING] = 4 * max(track[_DAMPING], _UNDAMPED * track[_FIRST_DAMPING])
        return
    for i in range(size if share > 0.0 else 0):
        value = unknowns[i * runs] + share * step[i]
        unknowns[i * runs] = value if roles[i] == ANY_SIGN else max(value, 0.0)
    if track[_DAMPING] == 0.0 and share == 1.0 and change < _TOLERANCE:
        track[_PHASE] = _SCALING if has_scale and track[_PHASE] == _SETTLING else _DONE
    track[_DAMPING] /= 10 if change < 0.1 else 2
    if track[_DAMPING] < _UNDAMPED * track[_FIRST_DAMPING]:
        track[_DAMPING] = 0.0


@numba.njit(**HELPER)
def _objection(
    program: Any, jacobian: Any, eliminated: Any, guess: Any, found: Any, runs: int
) -> int:
    """Why the state that was found is no answer, or zero. Both matrices are overwritten."""
    for i in range(len(jacobian)):
        # A closed cycle rests with any total, and Newton's method would leave that to rounding.
        if abs(eliminated[i, i]) < _CANCELLED * abs(jacobian[i, i]):
            return NO_EQUILIBRIUM
        has_grown = abs(found[i * runs]) > abs(guess[i * runs])
        is_still = abs(eliminated[i, i]) < _LEAST_TURNOVER or _is_idle(jacobian, i)
        if program.is_cycle and has_grown and is_still:
            return NO_EQUILIBRIUM
    return UNSTABLE if not program.is_linear and _is_unstable(program, jacobian, eliminated) else 0


@numba.njit(**HELPER)
def _is_unstable(program: Any, change: Any, square: Any) -> bool:
    """Whether some small disturbance grows for ever. ``change`` starts as the Jacobian.

    It stands for what a span of time does to a disturbance, less the identity, and that span is
    doubled until every disturbance has shrunk or one has run away.
    """
    size = len(change) - (pointer(program.roles, INTEGERS)[len(change) - 1] == INPUT_SCALE)
    fastest = 1e-300
    for i in range(size):
        for j in range(size):
            fastest = max(fastest, abs(change[i, j]))
    short = 1.0 if program.is_cycle else 2.0**-_HALVINGS / fastest
    for i in range(size):
        is_idle = _is_idle(change, i)
        for j in range(size):
            change[i, j] = -1.0 if is_idle and i == j else change[i, j] * short
    for doubling in range(_DOUBLINGS + (0 if program.is_cycle else _HALVINGS)):
        # Rates open with a step of second order, as Euler's would widen a steady oscillation.
        growth, weight = 0.0, 1.0 if doubling or program.is_cycle else 2.0
        for i in range(size):
            row_sum = 0.0
            for j in range(size):
                product = 0.0
                for k in range(size):
                    product += change[i, k] * change[k, j]
                square[i, j] = 2 * change[i, j] + weight * product
                row_sum += abs(square[i, j] + (i == j))
            growth = max(growth, row_sum)
        if not 0.5 < growth < _RUNAWAY:
            return growth > 1
        change, square = square, change
    return False


def forward(
    program: Any, schedule: Any, first: int, end: int, values: Any, found: Any, _: Any, __: Any
) -> int:
    """Find each run's equilibrium, starting from the values given. On failure all is infinite."""
    lanes = program.lanes
    space, jacobians, step = _workspace(program, schedule)
    copy, tracks = np.empty(schedule.value_count), np.zeros((schedule.runs, 4))
    spare = np.empty((step.size, step.size))
    trial, residual = pointer(copy, DOUBLES), _parts(space, schedule)[0]
    for i in range(schedule.value_count):
        trial[i] = values[i]
    failed = 0
    for block in range(first, end):
        unsettled, iterations = block * lanes, 0
        while unsettled >= 0 and not failed:
            iterations += 1
            if iterations > _MAX_ITERATIONS and program.keeps_going:
                break
            if iterations > _MAX_ITERATIONS:
                log_failed_run(program, schedule, NO_EQUILIBRIUM, unsettled, values)
                failed = 1
            elif not _linearise(program, schedule, block, trial, space, jacobians):
                failed = 1
            unsettled = -1
            for run in range(
                block * lanes, 0 if failed else min((block + 1) * lanes, schedule.runs)
            ):
                jacobian, track = jacobians[run % lanes], tracks[run]
                if track[_PHASE] >= _DONE:
                    continue
                for i in range(jacobian.size):
                    spare.flat[i] = jacobian.flat[i]
                here, unknowns = after(residual, run), after(trial, run)
                _improve(program, spare, here, unknowns, schedule.runs, step, track)
                if track[_PHASE] < _DONE:
                    unsettled = run
                    continue
                reason = _objection(
                    program, jacobian, spare, after(values, run), unknowns, schedule.runs
                )
                if reason:
                    track[_PHASE] = _REFUSED
                    if not (program.keeps_going or failed):
                        log_failed_run(program, schedule, reason, run, values)
                        failed = 1
    for i in range(schedule.result_size):
        is_found = not failed and tracks[i % schedule.runs, _PHASE] == _DONE
        found[i] = copy[i] if is_found else np.inf
    keep_until_here(space)
    return failed


def backward(
    program: Any,
    schedule: Any,
    first: int,
    end: int,
    values: Any,
    cotangent: Any,
    found: Any,
    gradient: Any,
) -> int:
    """Add to ``gradient`` what reaches the values through the equilibrium that was ``found``."""
    if not np.isfinite(found[0]) and not program.keeps_going:
        return 1
    size, runs = program.output_count, schedule.runs
    space, jacobians, adjoint = _workspace(program, schedule)
    copy, weights = np.empty(schedule.value_count), np.zeros(2 * schedule.result_size)
    matrix, tape = np.empty((size, size)), _parts(space, schedule)[3]
    for i in range(schedule.value_count):
        copy[i] = found[i] if i < schedule.result_size else values[i]
    for block in range(first, end):
        solved, seeds = pointer(copy, DOUBLES), pointer(weights, DOUBLES)
        _linearise(program, schedule, block, solved, space, jacobians)
        for run in range(block * program.lanes, min((block + 1) * program.lanes, runs)):
            jacobian = jacobians[run % program.lanes]
            for i in range(size):
                adjoint[i] = -cotangent[i * runs + run]
                for j in range(size):
                    matrix[j, i] = jacobian[i, j]
                if _is_idle(jacobian, i):
                    matrix[i, i] = -1.0
            _solve(matrix, adjoint)
            for i in range(size):
                # An idle unknown is its own first guess, which takes its gradient.
                weights[_is_idle(jacobian, i) * schedule.result_size + i * runs + run] = adjoint[i]
        call(program.backward, program, schedule, block, block + 1, solved, seeds, tape, gradient)
    for i in range(schedule.result_size):
        gradient[i] = weights[schedule.result_size + i]
    keep_until_here(copy, space)
    return 0
