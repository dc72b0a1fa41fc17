"""Time every feature, from Python and from the command line, on a small and a large input.

    python benchmarks/features.py [ROW ...] [--size small | large]

Each size has a new Python process, in which every row is the first call of its feature, with the
imports and the loading of compiled code that it causes. Each command has a process of its own. All
cores are used. Run it twice: the first run fills the caches of compiled code.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import tomllib
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import pysbm

DRAWS = 200
SAMPLING: dict[str, Any] = {"draws": DRAWS, "tune": DRAWS, "chains": 2, "attempts": 1}
SEED: dict[str, Any] = {"random_seed": 1}
SETTINGS: dict[str, Any] = {"initial": "steady", "errors": "lognormal"}
BY_SITE = {"plant_factor": "site"}
YEARS = [f"{year}-01-01" for year in range(2001, 2011)]
ROWS: dict[str, str] = {}


def row(work: Callable[["Session"], Any]) -> Any:
    """Do the work once, and note the time that it takes beyond the rows that it builds on."""

    def timed(session: "Session") -> Any:
        before = session.unclaimed()
        result = work(session)
        wall, cpu = (now - then for now, then in zip(session.unclaimed(), before, strict=True))
        session.seconds[work.__name__] = wall, cpu
        return result

    ROWS[work.__name__] = work.__doc__ or ""
    return cached_property(timed)


class Session:
    """The features, on the files in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seconds: dict[str, tuple[float, float]] = {}

    def unclaimed(self) -> tuple[float, float]:
        """Wall and CPU seconds, those of finished processes included, that no row has taken."""
        times = os.times()
        cpu = time.process_time() + times.children_user + times.children_system
        claimed = self.seconds.values()
        return time.perf_counter() - sum(w for w, _ in claimed), cpu - sum(c for _, c in claimed)

    def read(self, name: str) -> Any:
        folder = self.folder / name
        study = tomllib.loads((folder / "study.toml").read_text(encoding="utf-8"))
        paths = (folder / study[role] for role in ("observations", "drivers", "events", "sites"))
        return pysbm.Data(*paths, units=study["units"])

    def command(self, *arguments: Any) -> None:
        call = [sys.executable, "-m", "pysbm", *map(str, arguments)]
        subprocess.run(call, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    @row
    def imports(self) -> Any:
        """`Data` and the models"""
        return pysbm.Data, pysbm.models.rothc, pysbm.models.icbm

    @row
    def tables(self) -> Any:
        """read and check the region's CSV files"""
        return self.imports and self.read("region")

    @row
    def simulate(self) -> Any:
        """RothC in the region, from a periodic start"""
        return pysbm.models.rothc.simulate(YEARS, drivers=self.tables)

    @row
    def steady(self) -> Any:
        """ICBM's steady state in the region"""
        return pysbm.models.icbm.steady_state(drivers=self.tables)

    @row
    def pymc(self) -> Any:
        """import what fitting needs"""
        return pysbm.fit

    @row
    def build(self) -> Any:
        """RothC's PyMC model of the region, varying by site"""
        return self.pymc and pysbm.models.rothc(self.tables, vary=BY_SITE, errors="lognormal")

    @cached_property
    def trial(self) -> Any:
        return self.imports and self.pymc and self.read("trial")

    @row
    def fit(self) -> Any:
        """read the trial, and fit ICBM varying by site"""
        model = pysbm.models.icbm(self.trial, vary=BY_SITE, **SETTINGS)
        return pysbm.fit(model, **SAMPLING, **SEED, progressbar=False)

    @row
    def refit(self) -> Any:
        """a second model: the same, varying in `k2`"""
        model = pysbm.models.icbm(self.fit and self.trial, vary={"k2": "site"}, **SETTINGS)
        return pysbm.fit(model, **SAMPLING, **SEED, progressbar=False)

    @row
    def summaries(self) -> Any:
        """diagnostics, parameters and fitted values"""
        str(pysbm.diagnose(self.fit))
        parameters = pysbm.diagnostics.parameter_table(self.fit)
        return {"fitted": pysbm.fitted(self.fit).reset_index(), "parameters": parameters}

    @row
    def compare(self) -> Any:
        """leave-one-out scores of both"""
        return pysbm.compare({"inputs": self.fit, "decay": self.refit})

    @row
    def cross_validate(self) -> Any:
        """two folds of sites"""
        return pysbm.cross_validate(self.fit, "site", folds=2, **SEED).skill()

    @row
    def evidence(self) -> Any:
        """by bridge sampling"""
        return pysbm.evidence(self.fit, **SEED)

    @row
    def mismatch(self) -> Any:
        """before and after calibration"""
        return pysbm.mismatch(self.fit, **SEED)

    @row
    def identifiability(self) -> Any:
        """shrinkage and prior sensitivity"""
        return pysbm.identifiability(self.fit)

    @row
    def sensitivity(self) -> Any:
        """Morris screening and partial correlations"""
        methods = pysbm.comparison.morris, pysbm.comparison.partial_correlations
        return [method(self.fit, **SEED) for method in methods]

    @row
    def predict(self) -> Any:
        """ten years at every site, summarised"""
        return pysbm.calibration.summarise(pysbm.predict(self.fit, YEARS, **SEED))

    @row
    def scenario(self) -> Any:
        """the effect of giving no manure"""
        effect = pysbm.scenario_effect(self.fit, {"events": []}, times=YEARS, **SEED)
        return pysbm.calibration.summarise(effect)

    @row
    def budgets(self) -> Any:
        """annual respiration"""
        return pysbm.annual_budgets(self.fit, "respiration", **SEED)

    @row
    def ages(self) -> Any:
        """ages and transit times, summarised"""
        return pysbm.summarise_ages(pysbm.ages(self.fit))

    @row
    def save(self) -> Path:
        """the fit"""
        pysbm.save(self.fit, path := self.folder / "fit.nc")
        return path

    @row
    def load(self) -> Any:
        """the fit, and its fitted values"""
        return pysbm.fitted(pysbm.load(self.save))

    @row
    def report(self) -> str:
        """the HTML page of one fit"""
        from pysbm import report

        tables = {"comparison": self.compare}
        tables |= {name: table.assign(model="inputs") for name, table in self.summaries.items()}
        return report.page("", "", [report.account("inputs", self.fit, self.summaries)], tables)

    @row
    def splines(self) -> Any:
        """read the profiles; splines and stocks"""
        table = pysbm.profiles.read(self.folder / "profiles.csv", units={"soc": "g/kg"})
        pysbm.profiles.spline(table, [0, 5, 15, 30, 60, 100], column="soc")
        pysbm.profiles.stocks(table, [0, 30, 100])
        return table

    @row
    def benchmarking(self) -> Any:
        """MIMICS against forests of 50 trees, two repeats"""
        collection = pysbm.benchmarking.Collection(self.splines)
        effort = {"predictors": ["temp", "npp", "clay"], "repeats": 2, "trees": 50}
        return pysbm.benchmarking.Benchmark({"m": pysbm.models.mimics}, collection, **effort).run()

    @row
    def terrain(self) -> Any:
        """all attributes of the raster"""
        return pysbm.mapping.terrain(self.folder / "catchment" / "dem.tif")

    @row
    def map(self) -> Any:
        """fit to 100 cores, and predict two layers"""
        mapping, folder = pysbm.mapping, self.folder / "catchment"
        cores = pysbm.profiles.read(folder / "cores.csv", units={"soc": "g/kg"})
        survey = mapping.Survey(cores, mapping.Covariates(folder / "dem.tif"), [0, 30, 100])
        return mapping.predict(mapping.fit(survey))

    @row
    def cli_help(self) -> None:
        """`pysbm --help`"""
        self.command("--help")

    @row
    def cli_models(self) -> None:
        """`pysbm models`"""
        self.command("models")

    @row
    def cli_new(self) -> None:
        """`pysbm new warming`"""
        self.command("new", "warming", "copy")

    @row
    def cli_check(self) -> None:
        """`pysbm check` of the region"""
        self.command("check", "region")

    @row
    def cli_priors(self) -> None:
        """`pysbm priors` of the trial"""
        self.command("priors", "trial", "--out", "priors")

    @row
    def cli_run(self) -> Path:
        """`pysbm run` of the trial"""
        self.command("run", "trial", "--out", results := self.folder / "results")
        return results

    @row
    def cli_resume(self) -> None:
        """the same again, reusing the fit"""
        self.command("run", "trial", "--out", self.cli_run)

    @row
    def cli_predict(self) -> None:
        """`pysbm predict`"""
        self.command("predict", self.cli_run, "--until", YEARS[-1])

    @row
    def cli_map(self) -> None:
        """`pysbm map`, with files and a report"""
        self.command("map", "catchment", "--out", "maps")


def measure(folder: Path, names: list[str]) -> dict[str, tuple[float, float]]:
    warnings.simplefilter("ignore")  # So few draws do not converge.
    session = Session(folder)
    for name in names:
        getattr(session, name)
    return session.seconds


def main() -> None:
    # The processes that are timed import this file, and must start without these.
    from feature_inputs import SIZES, write_all
    from harness import figure, print_machine, print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", choices=ROWS, help=", ".join(ROWS))
    parser.add_argument("--size", choices=SIZES)
    options = parser.parse_args()
    names = [name for name in ROWS if name in (options.rows or ROWS)]
    sizes = [options.size] if options.size else [*SIZES]
    print_machine("nutpie", "scikit-learn")
    found = []
    for size in sizes:
        spawned = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as scratch, spawned:
            write_all(Path(scratch), SIZES[size], DRAWS)
            found.append(spawned.submit(measure, Path(scratch), names).result())
    print_table(
        "Wall seconds, and CPU seconds in brackets",
        ["row", "work", *sizes],
        [
            [name, ROWS[name], *("{} ({})".format(*map(figure, each[name])) for each in found)]
            for name in names
        ],
    )
    for size in sizes:
        print(f"- {size.capitalize()}: {SIZES[size]}.")
    print(f"- All is simulated. A fit has two chains of {DRAWS} draws, after {DRAWS} of warm-up.")


if __name__ == "__main__":
    main()
