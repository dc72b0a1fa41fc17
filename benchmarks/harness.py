"""Timing, tuning and printing, shared by the speed benchmarks."""

import os
import platform
import statistics
import subprocess
import time
import tracemalloc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numba
import numpy as np
import pytensor

GRADIENT_ERROR = 1e-5
TOLERANCES = [float(f"{digit}e-{power}") for power in range(2, 12) for digit in (5, 2, 1)]


@dataclass(frozen=True)
class Contender:
    """One way to get a gradient.

    ``native(n)`` computes it n times without returning to Python, as a compiled sampler does.
    ``memory()`` gives the bytes that one gradient needs, its data included.
    """

    gradient: Callable[[], Any]
    native: Callable[[int], Any] | None = None
    memory: Callable[[], int] | None = None
    tolerance: float | None = None


# From a solver tolerance, or None where steps are fixed, to a contender.
type Family = Callable[[Any], Contender]


def from_pytensor(loss: Any, theta: Any, at: np.ndarray) -> Contender:
    outputs = [pytensor.grad(loss, theta), loss]
    function = pytensor.function([theta], outputs, trust_input=True)
    compiled, data = function.vm.jit_fn, tuple(cell.data for cell in function.input_storage[1:])

    @numba.njit
    def loop(count: int, arguments: tuple) -> float:
        total = 0.0
        for _ in range(count):
            total += compiled(*arguments)[0][0]
        return total

    def memory() -> int:
        tracemalloc.start()
        function(at)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak + sum(array.nbytes for array in data)

    return Contender(lambda: function(at)[0], lambda count: loop(count, (at, *data)), memory)


def from_jax(gradient_and_value: Callable[..., Any], at: np.ndarray, *data: Any) -> Family:
    """The function takes the parameters, a tolerance and the data, which stay on the device."""
    jax = load_jax()
    function = jax.jit(gradient_and_value)

    @jax.jit
    def loop(count: int, theta: Any, *rest: Any) -> Any:
        def again(_: int, theta: Any) -> Any:
            # Each pass depends on the last, so that none can be optimised away.
            gradient, value = function(theta, *rest)
            return theta + 1e-300 * gradient * value

        return jax.lax.fori_loop(0, count, again, theta)

    def contender(tolerance: float | None) -> Contender:
        arguments = jax.device_put((at, tolerance, *data))

        def memory() -> int:
            sizes = function.lower(*arguments).compile().memory_analysis()
            return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes

        return Contender(
            lambda: np.asarray(function(*arguments)[0]),
            lambda count: loop(count, *arguments).block_until_ready(),
            memory,
        )

    return contender


def pin_to_one_core() -> None:
    """Call before JAX starts, which sizes its thread pool by the cores that it may use."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def available(package: str) -> bool:
    found = find_spec(package) is not None
    if not found:
        print(f"Skipped {package}: it is not installed.\n")
    return found


def load_jax() -> Any:
    # XLA leaves AVX-512 unused unless asked; the scans gain about a third from it.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_prefer_vector_width=512")
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


def relative_error(gradient: Any, reference: Any, scale: Any = 1.0) -> float:
    """Return the relative Euclidean distance. Scaling by the parameters removes their units."""
    distance = np.linalg.norm((np.asarray(gradient) - reference) * scale)
    return float(distance / np.linalg.norm(reference * scale))


def loosest_tolerance(error_at: Callable[[float], float]) -> float:
    """Return the loosest tolerance that meets the gradient error.

    The next tighter one must meet it too, so that nobody wins by a lucky cancellation.
    """

    @cache
    def passes(rung: int) -> bool:
        return error_at(TOLERANCES[rung]) <= GRADIENT_ERROR

    rung = TOLERANCES.index(GRADIENT_ERROR)
    while not (passes(rung) and passes(rung + 1)):
        rung += 1
        if rung + 1 == len(TOLERANCES):
            raise RuntimeError(f"No tolerance gives a gradient error of {GRADIENT_ERROR:g}.")
    while rung > 0 and passes(rung - 1):
        rung -= 1
    return TOLERANCES[rung]


def tuned(family: Family, error: Callable[[Contender], float]) -> Contender:
    tolerance = loosest_tolerance(lambda tolerance: error(family(tolerance)))
    return replace(family(tolerance), tolerance=tolerance)


def execute(*command: Any, **options: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout}\n{done.stderr}")
    return done.stdout


def empty_caches(folder: Path) -> dict[str, str]:
    """Return the environment in which a new process finds nothing compiled."""
    return {
        "PYSBM_CACHE_DIR": str(folder / "pysbm"),
        "NUMBA_CACHE_DIR": str(folder / "numba"),
        "PYTENSOR_FLAGS": f"base_compiledir={folder / 'pytensor'}",
    }


def cpu_seconds(work: Callable[..., Any], *arguments: Any) -> float:
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def repeated(call: Callable[[], Any]) -> Callable[[int], None]:
    def loop(count: int) -> None:
        for _ in range(count):
            call()

    return loop


def time_interleaved[K](loops: Mapping[K, Callable[[int], Any]], rounds: int) -> dict[K, float]:
    """Return the median CPU seconds per pass of each loop, taking turns of about 50 ms."""
    counts = {}
    for name, loop in loops.items():
        loop(1)
        counts[name] = max(1, round(0.05 / cpu_seconds(loop, 1)))
    turns = [
        {name: cpu_seconds(loop, counts[name]) / counts[name] for name, loop in loops.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in loops}


def figure(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return "-"
    return f"{float(f'{value:.3g}'):,f}".rstrip("0").rstrip(".")


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"### {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_targets(targets: Iterable[tuple[str, float, float | None]]) -> None:
    """Print (comparison, measured speed-up, target) rows."""
    rows = [
        (name, f"{figure(ratio)}x", "-", "-")
        if target is None
        else (name, f"{figure(ratio)}x", f"{target}x", "yes" if ratio >= target else "no")
        for name, ratio, target in targets
    ]
    print_table("Speed-up of pysbm", ["comparison", "measured", "target", "met"], rows)


def print_machine(*packages: str) -> None:
    processor = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = (line for line in cpuinfo.read_text().splitlines() if "model name" in line)
        processor = next(lines, processor).split(": ")[-1]
    names = ["pysbm", "pymc", "pytensor", "numba", *packages]
    versions = ", ".join(f"{name} {version(name)}" for name in names if find_spec(name))
    print(
        f"{processor}, {os.cpu_count()} cores, {platform.system()}; "
        f"Python {platform.python_version()}, {versions}.\n",
        flush=True,
    )
