"""A study file with a ``[benchmarking]`` table: process models against forests, on profiles."""
# ruff: noqa: RUF012

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from pysbm import profiles
from pysbm.benchmarking import Benchmark, Candidate, Collection, Workflow, hierarchical
from pysbm.benchmarking.collection import Assumed
from pysbm.benchmarking.workflow import TABLES
from pysbm.calibration import fit, load, save
from pysbm.calibration.recipe import required_recipe
from pysbm.calibration.storage import library_versions
from pysbm.diagnostics import FitWarning, diagnose, parameter_table
from pysbm.errors import Problems, StudyError, unknown_name
from pysbm.report import benchmarks as report
from pysbm.report import plain_page
from pysbm.study.catalogue import find_model, varied
from pysbm.study.folder import REPORT, Folder, Log, write_results
from pysbm.study.locations import name_of
from pysbm.study.reading import LABEL
from pysbm.study.spec import Count, Number, Sampling, parsed, read_toml
from pysbm.study.tasks import flagged
from pysbm.tables.options import Options
from pysbm.tables.writing import stacked


class CandidateSpec(Options):
    """One ``[models.LABEL]`` table: the model as in any study, and the rest of a ``Candidate``."""

    model: str | None = None
    variant: dict[str, Any] = {}
    priors: dict[str, Any] = {}
    fixed: dict[str, Number] = {}
    output: str = "soc"


class Posterior(Options):
    """``[posterior]``: also sample each model's hierarchy, on at most this many ``profiles``."""

    profiles: Count = 300


class BenchmarkSpec(profiles.ProfileSpec):
    """The whole file."""

    title: str | None = None
    description: str = ""
    prepare: profiles.Preparation = profiles.Preparation()
    assumed: dict[str, Assumed] = {}
    models: dict[str, CandidateSpec]
    benchmarking: Workflow
    posterior: Posterior | None = None
    sampling: Sampling = Sampling()


@dataclass(frozen=True)
class _Study:
    spec: BenchmarkSpec
    benchmark: Benchmark
    tables: Mapping[str, pd.DataFrame]
    posteriors: Mapping[str, Any]


def check(path: Path, *, fixed: Mapping[str, float]) -> list[str]:
    """Raise every problem that can be found without solving, and say what a run would do."""
    study = _read(path, fixed, {})
    benchmark, steps = study.benchmark, study.tables["filters"].query("removed > 0")
    return [
        *benchmark.collection.notes,
        *(f"Removed {count:,}: {step}." for step, count in steps[["step", "removed"]].to_numpy()),
        report.design(benchmark),
        *(
            f"{label}: {', '.join(process.ranges.names)} would be calibrated."
            for label, process in benchmark.processes.items()
        ),
        f"Model inputs: {', '.join(benchmark.inputs)}.",
    ]


def run(
    path: Path,
    out: Path | None = None,
    *,
    fixed: Mapping[str, float] | None = None,
    draws: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    log: Log = print,
) -> Path:
    """Run a benchmark, and return the folder that holds its tables and report."""
    study = _read(path, fixed or {}, {"draws": draws, "seed": seed})
    benchmark, spec = study.benchmark, study.spec
    home = Path("results", name_of(path)) if out is None else Path(out).expanduser()
    inputs = {f"{label}.nc": _digest(m, spec.sampling) for label, m in study.posteriors.items()}
    names = [*TABLES, *study.tables, *["posterior"] * bool(inputs)]
    with Folder.locked(home, [REPORT, *inputs, *(f"{name}.csv" for name in names)], log) as folder:
        # A finished benchmark stays in place until there is something to replace it with.
        current = [file for file, key in inputs.items() if folder.holds(file, key)]
        summaries: dict[str, pd.DataFrame] = {}
        remarks = {}
        for (label, model), file in zip(study.posteriors.items(), inputs, strict=True):
            if file not in current:
                log(f"Sampling the posterior of {label}")
                options = spec.sampling.for_fit() | {"cores": workers, "progressbar": False}
                # What the warning says is in the log, the table and the report.
                with warnings.catch_warnings(action="ignore", category=FitWarning):
                    drawn = fit(model, **options)
                folder.clear(current, log)
                with folder.writing(file, inputs[file]) as target:
                    save(drawn, target)
                current.append(file)
            drawn = load(home / file)
            summaries |= flagged({label: parameter_table(drawn)}, drawn)
            count = required_recipe(model).data.observations["site"].nunique()
            remarks[label] = f"From {count:,} of the profiles. {diagnose(drawn)}"
            log(f"{label}: {remarks[label]}")
        tables = benchmark.run(workers, log) | {**study.tables}
        if summaries:
            tables["posterior"] = stacked(summaries, "model")
        folder.clear(current, log)
        sections = report.sections(benchmark, tables, remarks)
        about = spec.title or name_of(path), spec.description
        write_results(
            folder, tables, plain_page(*about, sections, tables, benchmark.collection.notes)
        )
    log(report.verdict(tables))
    return home


def _read(path: Path, fixed: Mapping[str, float], chosen: Mapping[str, int | None]) -> _Study:
    given, problems, home = read_toml(path), Problems(StudyError), path.absolute().parent
    spec = parsed(BenchmarkSpec, given, path.name, problems)
    problems.raise_all()
    assert spec is not None
    sampling = given.get("sampling", {}) | {k: v for k, v in chosen.items() if v is not None}
    spec = spec.model_copy(update={"sampling": Sampling.parse(sampling, "sampling")})
    used = {"seed", *(spec.sampling.for_fit() if spec.posterior else ())}
    if idle := [key for key in sampling if key not in used]:
        advice = "" if spec.posterior else " without a [posterior] table"
        problems.add(f"sampling: a benchmark makes no use of {', '.join(idle)}{advice}.")
    candidates = _candidates(spec.models, home, problems)
    candidates = _with_fixed(candidates, fixed, problems) if not problems else candidates
    with problems.noted():
        prepared = profiles.prepare(spec.load(home), spec.prepare)
        collection = Collection(prepared.table, spec.assumed)
    problems.raise_all()
    seed, settings = spec.sampling.seed, spec.benchmarking.model_dump()
    benchmark = Benchmark(candidates, collection, random_seed=seed, **settings)
    posteriors = {}
    if spec.posterior:
        sample = benchmark.collection.sample(spec.posterior.profiles, seed)
        posteriors = {n: hierarchical(c, sample, benchmark.clusters) for n, c in candidates.items()}
    return _Study(spec, benchmark, _filters(prepared, collection, benchmark), posteriors)


def _candidates(
    specs: Mapping[str, CandidateSpec], home: Path, problems: Problems
) -> dict[str, Candidate]:
    found: dict[str, Candidate] = {}
    for label, spec in specs.items():
        with problems.noted(f"models.{label}"):
            if not LABEL.fullmatch(label) or label.casefold() in map(str.casefold, found):
                raise StudyError("Labels become file names. Use distinct letters, digits, _ and -.")
            model: Any = varied(find_model(spec.model or label, home), spec.variant)
            found[label] = Candidate(model, spec.fixed, spec.priors, spec.output)
    return found


def _with_fixed(
    candidates: dict[str, Candidate], fixed: Mapping[str, float], problems: Problems
) -> dict[str, Candidate]:
    """Apply ``--set``. Values for one model come last, and so win."""
    meanings: dict[str, list[tuple[str, str]]] = {}
    for label, candidate in candidates.items():
        for name in candidate.model.system.parameters:
            for key in (name, f"{label}.{name}"):
                meanings.setdefault(key, []).append((label, name))
    for key in sorted(fixed, key=lambda key: "." in key):
        if key not in meanings:
            problems.add(f"--set: {unknown_name('parameter', key, meanings)}")
        for label, name in meanings.get(key, ()):
            own = candidates[label]
            candidates[label] = replace(own, fixed={**own.fixed, name: fixed[key]})
    return candidates


def _filters(
    prepared: profiles.Prepared, collection: Collection, benchmark: Benchmark
) -> dict[str, pd.DataFrame]:
    """Add the benchmark's own filter to the account of what was removed."""
    step, left = "a predictor or driver is missing", benchmark.collection.names
    gone = collection.names.difference(left)
    note = "; ".join(f"{name}: {count:,}" for name, count in benchmark.incomplete.items())
    last = pd.DataFrame([{"step": step, "removed": len(gone), "left": len(left), "note": note}])
    return {
        "filters": pd.concat([prepared.steps, last], ignore_index=True),
        "removed": pd.concat([prepared.removed, pd.DataFrame({"profile": gone, "step": step})]),
    }


def _digest(model: Any, sampling: Sampling) -> str:
    parts = [required_recipe(model).to_json(), sampling.model_dump(), library_versions()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
