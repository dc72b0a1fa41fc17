"""The memory layouts and raw-pointer helpers that compiled code shares with Python."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from pysbm.caches import guards

# The kinds of kernel. The time loop calls the first nine, in this order, at each node in time.
KINDS = range(11)
PARAMETERS, START, OBSERVE, JUMP, ENTER, PLAN, STRIDE, REFINE, STEP, RATES, RELEASE = KINDS
_KIND_COUNT = len(KINDS)

# The bits that a kernel returns.
AGAIN, NEEDS_NEXT, NEEDS_SECOND, FAILED, KEEP = 1, 2, 4, 8, 16

# Why a solve failed.
NOT_FINITE, STEP_TOO_SMALL, TOO_MANY_STEPS, NO_EQUILIBRIUM, LIBRARY_GAVE_UP = range(1, 6)
NO_IMPLICIT_STEP, UNSTABLE = 6, 7
FIRST_REQUIREMENT = 100

# What an unknown is to the search for an equilibrium.
ANY_SIGN, MASS, INPUT_SCALE = range(3)

# Beyond this many doubles, the allocator maps fresh pages at every call, and it is quicker to
# solve a block again.
_LARGEST_TAPE = 4_000_000
CACHE_LINE = 8

MOST_STEPS = 32  # in one call

LOG_LENGTH = 256
LOG_HEADER = 3  # reason, run and time come before the parameter values


def record(*names: str, **typed: Any) -> np.dtype:
    return np.dtype([*((name, np.int64) for name in names), *typed.items()], align=True)


# Places count numbers from the start of the work array; each number is `lanes` doubles.
PROGRAM = record(
    "failures",  # first, so that the record's address is the counter's
    "log",
    "forward",
    "backward",
    "equilibrium",
    "equilibrium_backward",
    "lanes",
    "max_steps",
    "work_size",  # without the shadow and the scratch space
    "memory_size",  # with them
    "largest_frame",
    "status_place",
    "output_place",
    "output_count",
    "output_run",  # so many outputs of one time lie together in the results
    "roles",
    "is_linear",
    "is_cycle",  # the results are changes over a span of time, not rates
    "keeps_going",  # past runs that fail
    "has_fixed_step",
    "takes_many_steps",  # in one call, and has kernels of its own for taping
    "stepper",  # what a library's stepper needs to know
    kernels=(np.int64, len(KINDS)),
    taping_kernels=(np.int64, len(KINDS)),
    reverse_kernels=(np.int64, len(KINDS)),
    input_places=(np.int64, len(KINDS)),  # of the values that are looked up before each call
    input_counts=(np.int64, len(KINDS)),
    frame_sizes=(np.int64, len(KINDS)),
)

# The head of a schedule, which is one array. The last four names say where its sections start.
SCHEDULE = record(
    "key",
    "value_count",
    "result_size",
    "runs",
    "points",
    "blocks",
    "block_starts",
    "instructions",
    "lookups",
    "rows",
    calls=(np.int64, len(KINDS)),  # of each kernel, with an allowance for those that repeat
)

# One call of a kernel: where its row and its lookup lie, and how many steps it takes.
INSTRUCTION = record("kind", "row", "lookup", "count")

DOUBLES = types.CPointer(types.float64)
INTEGERS = types.CPointer(types.int64)
# Numba passes a record as a pointer to it.
PROGRAM_TYPE = numba.from_dtype(PROGRAM)
SCHEDULE_TYPE = numba.from_dtype(SCHEDULE)

# (program, schedule, first block, end block, values, results, tape, gradient)
ENTRY = types.int64(PROGRAM_TYPE, SCHEDULE_TYPE, types.int64, types.int64, *[DOUBLES] * 4)
# (work, frame, row, program); the time loop also passes a count of steps
KERNEL = types.int64(DOUBLES, DOUBLES, DOUBLES, PROGRAM_TYPE)

HELPER: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


@register_jitable
def tape_sizes(program: Any, schedule: Any) -> tuple[int, int]:
    """The room to give the tape of all blocks, and the room that one block's is likely to need."""
    numbers = schedule["blocks"] * (program["work_size"] + program["largest_frame"] + 3)
    for kind in range(_KIND_COUNT):
        frame = program["frame_sizes"][kind]
        numbers += schedule["calls"][kind] * (frame + 1) * (frame > 0 or kind <= OBSERVE)
    size, start = numbers * program["lanes"], 1 + CACHE_LINE + schedule["blocks"]
    # Where steps are that cheap, a tape of a few blocks costs more in memory traffic than it saves.
    is_futile = program["has_fixed_step"] and size > 2 * _LARGEST_TAPE
    return start + (0 if is_futile else min(size, _LARGEST_TAPE)), CACHE_LINE + size // schedule[
        "blocks"
    ]


@cache
def compiled(function: Callable[..., Any], signature: Any) -> Any:
    """A C function, cached on disk. Its name follows this file, which Numba does not watch."""
    function.__qualname__ += f"_{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]}"
    return guards.cfunc(function, signature, error_model="numpy")


@intrinsic
def call(typing: Any, address: Any, *arguments: Any) -> Any:
    """Call the C function at ``address``, which returns a 64-bit integer."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        passed = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        kind = ir.FunctionType(ir.IntType(64), [value.type for value in passed])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), passed)

    return types.int64(types.int64, types.StarArgTuple.from_types(arguments)), generate


@intrinsic
def pointer(typing: Any, source: Any, kind: Any) -> Any:
    """An address, a pointer or an array's data, as a pointer of the given type."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, target = values[0], context.get_value_type(signature.return_type)
        if isinstance(source, types.Array):
            value = context.make_array(source)(context, builder, value).data
        convert = builder.inttoptr if isinstance(source, types.Integer) else builder.bitcast
        return convert(value, target)

    return kind.instance_type(source, kind), generate


@intrinsic
def address_of(typing: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], ir.IntType(64))

    return types.int64(source), generate


@intrinsic
def after(typing: Any, start: Any, count: Any) -> Any:
    """The pointer ``count`` elements on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return start(start, types.int64), generate


@intrinsic
def aligned(typing: Any, start: Any) -> Any:
    """The next pointer on a cache line, at most seven doubles on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(64)
        address = builder.add(builder.ptrtoint(values[0], word), word(63))
        return builder.inttoptr(builder.and_(address, word(-64)), values[0].type)

    return start(start), generate


@intrinsic
def keep_until_here(typing: Any, *arrays: Any) -> Any:
    """Numba frees an array after its last use by name, whatever still points into it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.get_dummy_value()

    return types.none(types.StarArgTuple.from_types(arrays)), generate


@intrinsic
def _count(typing: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


@numba.njit(inline="always")
def instruction(schedule: Any, number: int) -> Any:
    """The fields of an ``INSTRUCTION``, with pointers for its row and its lookup."""
    base = pointer(schedule, INTEGERS)
    entry = after(base, schedule.instructions + 4 * number)
    row = pointer(after(base, schedule.rows + entry[1]), DOUBLES)
    return entry[0], row, after(base, schedule.lookups + entry[2]), entry[3]


@numba.njit(inline="always")
def first_instruction(schedule: Any, block: int) -> int:
    """Each block opens by looking up its parameters."""
    return pointer(schedule, INTEGERS)[schedule.block_starts + block]


@numba.njit(**HELPER)
def log_failure(
    program: Any, reason: float, run: int, time: float, values: Any, lookup: Any
) -> None:
    """Count a failure and note the run's parameters. Chains in threads may do so at once."""
    number = _count(pointer(program, INTEGERS)) % LOG_LENGTH
    count = program.input_counts[PARAMETERS]
    entry = after(pointer(program.log, DOUBLES), number * (LOG_HEADER + count))
    entry[0], entry[1], entry[2] = reason, run, time
    for i in range(count):
        entry[LOG_HEADER + i] = values[lookup[i * program.lanes + run % program.lanes]]


@numba.njit(**HELPER)
def log_failed_run(program: Any, schedule: Any, reason: int, run: int, values: Any) -> None:
    """For a failure that belongs to no one time."""
    lookup = instruction(schedule, first_instruction(schedule, run // program.lanes))[2]
    log_failure(program, float(reason), run, np.nan, values, lookup)
