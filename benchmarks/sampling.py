"""Sample CON and AWB on the warming data: pysbm against Stan, found through CMDSTAN.

    python benchmarks/sampling.py ess       smallest effective sample size per CPU second
    python benchmarks/sampling.py whole     all of `pysbm run warming`, by the wall clock
    python benchmarks/sampling.py sunode    one AWB posterior through sunode, against the default

pysbm has its default tolerance. Stan's is the loosest that keeps the median gradient error over
posterior draws within 1e-5.
"""

import argparse
import math
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import arviz as az
import harness
import numpy as np
import pandas as pd
import stan_programs
import xarray as xr
from harness import figure
from stan_programs import Program

import pysbm
from pysbm.calibration.density import Density
from pysbm.calibration.groups import adopt, constrained
from pysbm.calibration.nuts import Settings, run_nuts
from pysbm.parallel import available_cores

# Each model's programs, fastest first. The last uses one of Stan's own ODE solvers.
PROGRAMS = {
    "con": ["con_closed_form", "con_matrix_exp", "con_ode"],
    "awb": ["awb_rosenbrock", "awb_ode"],
}
EXACT = {"con_closed_form", "con_matrix_exp"}
CORES, DRAWS, TIGHT, TEST_POINTS = min(available_cores(), 4), 1000, 1e-11, 9
SAMPLER, FIT = "pysbm, sampler", "pysbm, all of fit()"


@dataclass(frozen=True)
class Sample:
    draws: xr.Dataset
    divergences: int
    cpu_seconds: float

    @property
    def ess(self) -> float:
        return float(az.ess(self.draws).to_dataarray().min())

    def distance(self, other: "Sample") -> float:
        """Return the largest difference of posterior means, in Monte Carlo standard errors."""
        error = np.hypot(az.mcse(self.draws), az.mcse(other.draws))
        return float(abs((self.draws.mean() - other.draws.mean()) / error).to_dataarray().max())


def cpu_clock() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def timed(clock: Callable[[], float], work: Callable[[], Any]) -> tuple[Any, float]:
    started = clock()
    return work(), clock() - started


def build_model(name: str, solver: Any = "auto") -> Any:
    return getattr(pysbm.models, name)(pysbm.datasets.warming(), solver=solver)


def from_fit(fit: xr.DataTree, cpu_seconds: float = math.nan) -> Sample:
    posterior = fit["posterior"].dataset
    draws = posterior[posterior["parameter"].to_numpy().tolist()]
    return Sample(draws, int(fit["sample_stats"]["diverging"].sum()), cpu_seconds)


def by_fit(model: Any, seed: int, **settings: Any) -> Sample:
    fit = partial(pysbm.fit, model, random_seed=seed, progressbar=False, **settings)
    return from_fit(*timed(cpu_clock, fit))


def by_sampler(density: Density, seed: int) -> Sample:
    """The sampling inside `fit`, without the predictions and diagnostics that Stan also omits."""
    sample = partial(run_nuts, density, Settings(seed=seed), density.frame, cores=CORES)
    chains, seconds = timed(cpu_clock, sample)
    posterior = constrained(chains.points, density.shapes, density.model)
    tree = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": chains.stats})
    return from_fit(adopt(tree, density.model), seconds)


def by_stan(program: Program, seed: int, draws: int = DRAWS) -> Sample:
    files, seconds = timed(cpu_clock, partial(program.sample, draws, seed, CORES))
    columns = stan_programs.read_draws(files)
    kept = {name: (("chain", "draw"), x) for name, x in columns.items() if not name.endswith("__")}
    return Sample(xr.Dataset(kept), int(columns["divergent__"].sum()), seconds)


def tune(gradients_at: Callable[[float], Sequence[Any]], exact: bool) -> tuple[float, float]:
    """Return a tolerance and its median error, judged against the same code run tightly."""
    tight = gradients_at(TIGHT)

    def error(tolerance: float) -> float:
        return statistics.median(map(harness.relative_error, gradients_at(tolerance), tight))

    tolerance = TIGHT if exact else harness.loosest_tolerance(error)
    return tolerance, error(tolerance)


def tuned_stan(executable: Path, draws: xr.Dataset) -> tuple[Program, float]:
    observations = pysbm.datasets.warming().observations.sort_values("time")
    program = partial(Program, executable, observations["value"].tolist())
    points = draws.isel(chain=0).to_dataframe().sample(TEST_POINTS, random_state=0)
    tolerance, error = tune(
        lambda tolerance: [program(tolerance).gradient(p) for p in points.to_dict("records")],
        executable.name in EXACT,
    )
    return program(tolerance), error


def default_pysbm(name: str) -> tuple[Density, float]:
    """Return the density as users get it, and the median error of its gradient."""
    default = Density(build_model(name))
    tight = Density(build_model(name, pysbm.Solver(rtol=TIGHT)))
    chains = run_nuts(default, Settings(), default.frame, cores=CORES)
    points = np.random.default_rng(0).choice(chains.points[0], TEST_POINTS, replace=False)
    errors = (harness.relative_error(default(point)[1], tight(point)[1]) for point in points)
    return default, statistics.median(errors)


def compare_ess(folder: Path, stan: bool) -> None:
    if stan:
        stan_programs.build([*PROGRAMS["con"], *PROGRAMS["awb"]], folder, CORES)
    targets = []
    for name, programs in PROGRAMS.items():
        density, error = default_pysbm(name)
        pilot = by_fit(density.model, seed=0)
        accuracy = "exact" if name == "con" else f"default, {error:.1e}"
        contenders = {
            SAMPLER: (partial(by_sampler, density), accuracy),
            FIT: (partial(by_fit, density.model), accuracy),
        }
        for label in programs if stan else ():
            program, error = tuned_stan(folder / label, pilot.draws)
            accuracy = "exact" if label in EXACT else f"{program.tolerance:.0e}, {error:.1e}"
            contenders[f"Stan, {label}"] = (partial(by_stan, program), accuracy)
        samples: dict[str, list[Sample]] = {label: [] for label in contenders}
        for seed in (1, 2, 3):
            for label, (sample, _) in contenders.items():
                if seed == 1 or not label.endswith("_ode"):  # Those take minutes.
                    samples[label].append(sample(seed))
        rates = {
            label: statistics.median(run.ess / run.cpu_seconds for run in runs)
            for label, runs in samples.items()
        }
        harness.print_table(
            f"{name.upper()}: four chains of {DRAWS:,} draws, warm-up included, medians",
            [
                *("contender", "tolerance, gradient error", "runs", "CPU s", "smallest ESS"),
                *("ESS per CPU s", "divergences in all", "means from pysbm's, in MCSE"),
            ],
            [
                (
                    *(label, contenders[label][1], len(runs)),
                    figure(statistics.median(run.cpu_seconds for run in runs)),
                    figure(statistics.median(run.ess for run in runs)),
                    figure(rates[label]),
                    sum(run.divergences for run in runs),
                    f"{runs[0].distance(pilot):.1f}",
                )
                for label, runs in samples.items()
            ],
        )
        peers = sorted(rates.keys() - {SAMPLER, FIT}, key=rates.get, reverse=True)
        targets += [
            (
                f"{SAMPLER} against {peer}",
                rates[SAMPLER] / rates[peer],
                30 if peer == peers[0] else None,
            )
            for peer in peers
        ]
    harness.print_targets(targets)


def wall_seconds(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    return timed(time.perf_counter, partial(work, *arguments, **options))[1]


def stan_whole(
    programs: Mapping[str, str], folder: Path, results: Path, draws: dict[str, int]
) -> tuple[float, float, list[float]]:
    """Compile, then sample to pysbm's ESS. Pilot runs, not timed, fill in ``draws``."""
    compiling = wall_seconds(stan_programs.build, list(programs.values()), folder, CORES)
    wanted = pd.read_csv(results / "comparison.csv", index_col="model")["min_ess"]
    sampling, reached = 0.0, []
    for name, label in programs.items():
        program, _ = tuned_stan(folder / label, from_fit(pysbm.load(results / f"{name}.nc")).draws)
        if name not in draws:
            draws[name] = math.ceil(DRAWS * wanted[name] / by_stan(program, seed=1).ess)
        sample, seconds = timed(time.perf_counter, partial(by_stan, program, 1, draws[name]))
        sampling += seconds
        reached.append(sample.ess)
    return compiling, sampling, reached


def compare_whole(folder: Path, stan: bool) -> None:
    environment = os.environ | harness.empty_caches(folder / "caches")
    rows, ours, targets = [], {}, []
    for run in ("first", "second"):
        command = [
            sys.executable,
            "-m",
            "pysbm",
            "run",
            "warming",
            "--seed",
            1,
            "--out",
            folder / run,
        ]
        ours[run] = wall_seconds(harness.execute, *command, env=environment)
        ess = pd.read_csv(folder / run / "comparison.csv", index_col="model")["min_ess"]
        rows.append((f"pysbm run warming, {run} run", ours[run], *ess[list(PROGRAMS)]))
    draws: dict[str, int] = {}
    for label, index in [("best programs", 0), ("its ODE solvers", -1)] if stan else ():
        programs = {name: programs[index] for name, programs in PROGRAMS.items()}
        compiling, sampling, ess = stan_whole(programs, folder / "stan", folder / "first", draws)
        both = compiling + sampling
        rows += [
            (f"Stan, {label}: compiling and sampling", both, *ess),
            (f"Stan, {label}: sampling alone", sampling, *ess),
        ]
        first, second = (3, 10) if index == 0 else (None, None)
        targets += [
            (f"first run against Stan, {label}, compiling", both / ours["first"], first),
            (f"second run against Stan, {label}, compiling", both / ours["second"], second),
            (f"second run against Stan, {label}, compiled", sampling / ours["second"], None),
        ]
    harness.print_table(
        f"Both models on {CORES} cores. Only pysbm's time includes scores, figures and a report",
        ["contender", "wall seconds", "smallest ESS, CON", "smallest ESS, AWB"],
        [(label, *map(figure, numbers)) for label, *numbers in rows],
    )
    harness.print_targets(targets)


def compare_sunode() -> None:
    samples = {
        "auto": by_fit(build_model("awb"), seed=1),
        "sunode": by_fit(
            build_model("awb", "sunode"), seed=2, chains=2, tune=200, draws=600, attempts=1
        ),
    }
    harness.print_table(
        "AWB: posterior mean ± Monte Carlo standard error",
        ["parameter", *(f'solver="{solver}"' for solver in samples)],
        [
            [name]
            + [
                f"{sample.draws[name].mean():.4g} ± {az.mcse(sample.draws)[name]:.2g}"
                for sample in samples.values()
            ]
            for name in samples["auto"].draws
        ]
        + [
            ["smallest ESS", *(figure(sample.ess) for sample in samples.values())],
            ["divergences", *(sample.divergences for sample in samples.values())],
            ["CPU s, compiling included", *(figure(s.cpu_seconds) for s in samples.values())],
        ],
    )
    distance = samples["sunode"].distance(samples["auto"])
    print(f"The means differ by at most {distance:.1f} standard errors.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["ess", "whole", "sunode"])
    comparison = parser.parse_args().comparison
    harness.print_machine("nutpie", "sunode")
    if comparison == "sunode":
        if harness.available("sunode"):
            compare_sunode()
        return
    stan = stan_programs.available()
    with tempfile.TemporaryDirectory() as folder:
        {"ess": compare_ess, "whole": compare_whole}[comparison](Path(folder), stan)


if __name__ == "__main__":
    main()
