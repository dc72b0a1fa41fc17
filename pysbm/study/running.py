"""A checked study in, a results folder out."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pysbm import outside, report
from pysbm.comparison import compare, verdict
from pysbm.diagnostics import FitWarning
from pysbm.report import efflux
from pysbm.study import analyses
from pysbm.study.analysis import KEPT, Analysis, Context, Findings
from pysbm.study.folder import REPORT, Folder, Log, write_results
from pysbm.study.reading import Study
from pysbm.study.tasks import Outcome, Task, run_tasks
from pysbm.tables.writing import stacked

PREDICTIONS = "predictions"


@dataclass(frozen=True)
class Results:
    """Where a study's results are, and its tables by the names of their CSV files."""

    folder: Path
    tables: Mapping[str, pd.DataFrame]


def run(
    study: Study, out: str | Path | None = None, *, workers: int | None = None, log: Log = print
) -> Results:
    """Fit a study's models side by side, and write its results folder.

    A finished fit in the folder is reused if, and only if, its inputs are unchanged.

    Parameters
    ----------
    study
        From ``read``.
    out
        The folder; by default ``results/<name of the study>``.
    workers
        The most fits to make at once; by default one per core.
    log
        Takes each line of progress.
    """
    target = Path("results", study.name) if out is None else Path(out).expanduser()
    wanted = _analyses(study)
    alone = len(study.recipes) == 1 and log is print and sys.stderr.isatty()
    singly = "cross_validation" not in wanted
    shared = {
        label: (study.sampling_of[label], study.outlook, label, recipe)
        for label, recipe in study.recipes.items()
    }
    main = [Task(*own, None, alone, singly) for own in shared.values()]
    swept = [
        Task(*shared[label], setting)
        for label, settings in study.sweep.items()
        for setting in settings
    ]
    inputs = {task.file: task.inputs for task in main + swept}
    names = [*inputs, REPORT, *(f"{name}.csv" for name in _table_names(study, wanted))]
    names += ["efflux.csv"] * any(task.splits_efflux for task in main)
    with Folder.locked(target, names, log) as folder, outside.using(workers), ExitStack() as held:
        finished = [file for file, key in inputs.items() if folder.holds(file, key)]
        endings = tuple(f" {task.file}" for task in main if task.file in finished)
        finished += [
            f for f in folder.written() if f.startswith(f"{KEPT}/") and f.endswith(endings)
        ]
        outdated = any(path.suffix == ".nc" for path in folder.clear(finished, log))
        if outdated and Folder(target / PREDICTIONS).written():
            held.enter_context(Folder.locked(target / PREDICTIONS, (), log)).clear(log=log)
        # The sweep waits for the main fits, so that it finds each model compiled.
        outcomes, points = (run_tasks(tasks, folder, workers, log) for tasks in (main, swept))
        fits = {o.task.label: o.fit for o in outcomes if o.fit is not None}
        found: dict[str, Findings] = {}
        digests = {task.label: task.inputs for task in main}
        given = (study.recipes, fits, study.sampling, study.outlook)
        context = Context(*given, workers, log, study.home, folder, digests, found)
        scored: dict[str, Any] = dict(fits)
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            for name, analysis in wanted.items():
                found[name] = analysis.run(context)
                scored |= found[name].scores
            tables = {"comparison": compare(scored, workers=workers)}
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome.tables):
            own = {o.task.label: o.tables[name] for o in outcomes if name in o.tables}
            tables[name] = stacked(own, "model")
        sections = [efflux.section(tables["efflux"])] if "efflux" in tables else []
        if points:
            tables["sweep"] = _sweep_table(points)
        for findings in found.values():
            tables |= findings.tables
            sections += findings.sections
        page = report.page(
            study.title,
            study.description,
            [outcome.account for outcome in outcomes if outcome.account],
            tables,
            notes=[*study.assumptions, *study.data.notes],
            sections=sections,
        )
        write_results(folder, tables, page)
    log(verdict(tables["comparison"]))
    return Results(target, tables)


def _analyses(study: Study) -> dict[str, Analysis]:
    """Where neighbours would give single observations away, rank by blocks of time."""
    wanted = dict(study.analyses)
    if len(study.recipes) > 1 and any(recipe.correlated for recipe in study.recipes.values()):
        return {"cross_validation": analyses.kind_of("cross_validation")()} | wanted
    return wanted


def _sweep_table(points: Sequence[Outcome]) -> pd.DataFrame:
    scores = pd.concat([point.tables["sweep"] for point in points], ignore_index=True)
    settings = pd.DataFrame([point.task.setting for point in points], index=scores.index)
    # A rate called r2 must not be taken for the score.
    settings = settings.rename(columns=lambda n: f"fixed_{n}" if n in {*scores, "model"} else n)
    settings.insert(0, "model", [point.task.label for point in points])
    return settings.join(scores)


def _table_names(study: Study, wanted: Mapping[str, Analysis]) -> Iterator[str]:
    yield from ("comparison", "fitted", "parameters", *study.outlook.names)
    for analysis in wanted.values():
        yield from analysis.tables
    if study.sweep:
        yield "sweep"
