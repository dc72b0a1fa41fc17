"""Time one value and gradient over 10, 100 and 1,000 sites, on one core, with simulated drivers.

    python benchmarks/sites.py [map | awb]

`map` sets a monthly RothC-like model against JAX scans; `awb` sets AWB against diffrax at equal
gradient error. The speed-up at each size is over the peer's fastest layout there.
"""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import harness
import numpy as np
import pytensor.tensor as pt
from harness import Contender, figure
from site_models import Awb, Case, MonthlyMap

import pysbm
from pysbm.solvers.runs import Run, Start, Varying
from pysbm.system.expressions import symbol
from pysbm.tables.forcing import Forcing

SIZES = (10, 100, 1000)
CASES = {"map": MonthlyMap, "awb": Awb}


def with_pysbm(case: Case, tolerance: float | None) -> Contender:
    theta = pt.vector("theta", shape=case.theta.shape)
    values = {
        name: Varying(value, np.arange(case.sites)) if value.ndim else value
        for name, value in case.unpack(theta).items()
    }
    rows, end = case.month * np.arange(case.months), case.month * case.months
    runs = [
        Run(
            f"site {i}",
            Forcing(rows, end, {n: d[:, i] for n, d in case.drivers.items()}),
            case.times,
        )
        for i in range(case.sites)
    ]
    simulator = case.model().simulator(pysbm.Solver(case.method, rtol=tolerance))
    results = simulator.run(
        runs, values, instants={"y": symbol(case.output)}, totals={}, start=Start()
    )
    return harness.from_pytensor(case.misfit(results.instants["y"]).sum(), theta, case.theta)


def families(case: Case, peer: bool) -> dict[str, harness.Family]:
    peers = (
        {f"{case.peer}, {name}": family for name, family in case.peers().items()} if peer else {}
    )
    return {"pysbm": partial(with_pysbm, case), **peers}


def error(case: Case, contender: Contender) -> float:
    return harness.relative_error(contender.gradient(), case.reference, case.theta)


def first_gradient(kind: type[Case], sites: int, name: str, tolerance: float | None) -> float:
    family = families(kind(sites), peer=name != "pysbm")[name]
    return harness.cpu_seconds(lambda: family(tolerance).gradient())


def compile_seconds(kind: type[Case], sites: int, name: str, tolerance: float | None) -> float:
    """Return the CPU time to the first gradient, in a new process with empty caches."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, harness.empty_caches(Path(folder))),
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        return pool.submit(first_gradient, kind, sites, name, tolerance).result()


def measure(kind: type[Case]) -> list[tuple[str, float, float]]:
    peer = harness.available(kind.peer)
    rows, targets = [], []
    for case in map(kind, SIZES):
        contenders = {
            name: harness.tuned(family, partial(error, case)) if kind.adaptive else family(None)
            for name, family in families(case, peer).items()
        }
        loops = {name: harness.repeated(c.gradient) for name, c in contenders.items()}
        seconds = harness.time_interleaved(loops, rounds=7)
        best = sorted(contenders.keys() - {"pysbm"}, key=seconds.get)[:1]
        rows += [
            (
                f"{case.sites:,}",
                name,
                f"{contenders[name].tolerance:.0e}" if kind.adaptive else "-",
                f"{error(case, contenders[name]):.1e}",
                figure(seconds[name] * 1e3),
                figure(seconds[name] * 1e6 / case.sites),
                figure(contenders[name].memory() / 1e6),
                figure(compile_seconds(kind, case.sites, name, contenders[name].tolerance)),
            )
            for name in contenders
        ]
        label = f"{kind.title}, {case.sites:,} sites, against {kind.peer}"
        targets += [(label, seconds[name] / seconds["pysbm"], kind.target) for name in best]
    header = ["sites", "contender", "tolerance", "gradient error", "CPU ms", "µs per site", "MB"]
    harness.print_table(kind.title, [*header, "cold compile, CPU s"], rows)
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=CASES)
    chosen = parser.parse_args().case
    harness.pin_to_one_core()
    harness.print_machine("jax", "diffrax")
    kinds = [CASES[chosen]] if chosen else CASES.values()
    harness.print_targets([target for kind in kinds for target in measure(kind)])


if __name__ == "__main__":
    main()
