"""One fit of a study, and what is worked out from it in the process that made it."""

import hashlib
import json
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

import pandas as pd
import xarray as xr

from pysbm import outside, report
from pysbm.calibration.prediction import efflux_parts
from pysbm.calibration.recipe import Recipe
from pysbm.calibration.results import fitted
from pysbm.calibration.sampling import fit as sample
from pysbm.calibration.storage import library_versions, load, write_fit
from pysbm.comparison import compare, score
from pysbm.diagnostics import FitWarning, diagnose, parameter_table
from pysbm.errors import FitError, PysbmError
from pysbm.parallel import is_local, portable, run_all
from pysbm.report.accounts import Account
from pysbm.study.folder import Folder, Log
from pysbm.study.outlook import Outlook
from pysbm.study.reading import Setting, with_fixed
from pysbm.study.spec import Sampling

_RANKING = ["rank", "weight", "elpd_diff", "dse"]
# A fit that took this many seconds is saved before its scores and predictions, as well as after.
_WORTH_SAVING = 10


@dataclass(frozen=True)
class Task:
    """One fit: a model as the study gives it, or at one ``setting`` of the sweep."""

    sampling: Sampling
    outlook: Outlook
    label: str
    base: Recipe
    setting: Setting | None
    progressbar: bool = False
    scored: bool = True

    @property
    def changes(self) -> Setting:
        own = self.base.plan.parameters.prior.constants
        return {name: v for name, v in (self.setting or {}).items() if own.get(name) != v}

    @property
    def is_outside(self) -> bool:
        return isinstance(self.base.simulator, outside.OutsideSimulator)

    @property
    def splits_efflux(self) -> list[str]:
        """The total effluxes. An outside model is spared the runs that splitting them takes."""
        streams = () if self.is_outside else self.base.plan.measurements.values()
        return [one.name for one in streams if one.without_roots is not None and not one.control]

    @property
    def file(self) -> str:
        return f"sweep/{self}.nc" if self.changes else f"{self.label}.nc"

    def __str__(self) -> str:
        values = (f"{name}={value!r}".removesuffix(".0") for name, value in self.changes.items())
        return " ".join([self.label, *values])

    @cached_property
    def inputs(self) -> str:
        """A digest of all that decides the draws."""
        recipe = with_fixed(self.base, self.changes).to_json()
        parts = [recipe, self.sampling.model_dump(), library_versions()]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def load(self, folder: Folder) -> xr.DataTree:
        program = self.base.simulator if self.base.holds_code else None
        return load(folder.path / self.file, simulator=program)

    def save(self, fit: xr.DataTree, folder: Folder) -> None:
        with folder.writing(self.file, self.inputs) as path:
            write_fit(fit, path)


@dataclass(frozen=True)
class Outcome:
    """What comes of a task. A sweep's fits stay on disk, and have no part of the report."""

    task: Task
    tables: Mapping[str, pd.DataFrame]
    fit: xr.DataTree | None = None
    account: Account | None = None


def run_tasks(
    tasks: Sequence[Task], folder: Folder, workers: int | None, log: Log
) -> list[Outcome]:
    """Return the outcomes in order. One failure does not keep the other fits from being saved."""
    reused = [folder.holds(task.file, task.inputs) for task in tasks]

    def jobs(here: bool) -> Iterator[tuple]:
        for place, task in enumerate(tasks):
            # An outside simulator spreads its own runs over the cores, which it cannot do from a
            # worker. A sweep's finished fits are read one at a time, as they may be many.
            if here == (task.is_outside or (reused[place] and task.setting is not None)):
                yield place, task, task.load(folder) if reused[place] else None

    spread = run_all(partial(_work, folder if is_local() else None, workers), jobs(False), workers)
    done, failures, surprises = {}, [], []
    for place, fit, is_new, parts in chain(spread, (_work(folder, workers, j) for j in jobs(True))):
        task = tasks[place]
        if is_new:
            task.save(fit, folder)
        if isinstance(parts, PysbmError):
            failures.append(f"{task}: {parts}")
        elif isinstance(parts, Exception):
            surprises.append(parts)
        else:
            message, tables, account = parts
            log(f"{task}: {'Reused the finished fit. ' * reused[place]}{message}")
            done[place] = Outcome(task, tables, fit if task.setting is None else None, account)
    if failures or surprises:
        raise surprises[0] if surprises else FitError(*failures)
    return [done[place] for place in sorted(done)]


def _work(folder: Folder | None, workers: int | None, job: tuple) -> tuple[int, Any, bool, Any]:
    """Return the task's place, its fit, whether to save that, and its parts or else an error."""
    (place, task, fit), is_new = job, False
    # What these warnings say is in the log, the tables and the report.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        try:
            model = with_fixed(task.base, task.changes).build()
            if fit is None:
                started = time.monotonic()
                fit = sample(model, **task.sampling.for_fit(), progressbar=task.progressbar)
                is_new = True
                if folder and time.monotonic() - started > _WORTH_SAVING:
                    task.save(fit, folder)
            if task.scored:
                is_new |= "loo" not in fit.children
                score(fit, model, **task.sampling.for_score(), workers=workers)
            is_main = task.setting is None
            parts = _main_parts(task, fit) if is_main else _sweep_parts(task, fit, workers)
            return place, fit, is_new, (str(diagnose(fit)), *parts)
        except Exception as error:
            return place, fit, is_new, portable(error)


def _main_parts(task: Task, fit: xr.DataTree) -> tuple:
    tables = {"fitted": fitted(fit).reset_index(), "parameters": parameter_table(fit)}
    if task.splits_efflux:
        parts = efflux_parts(fit)
        tables["efflux"] = parts[parts["variable"].isin(task.splits_efflux)].reset_index()
    tables = flagged(tables | task.outlook.tables(fit, task.sampling.seed), fit)
    return tables, report.account(task.label, fit, tables)


def _sweep_parts(task: Task, fit: xr.DataTree, workers: int | None) -> tuple:
    row = compare({task.label: fit}, workers=workers).drop(columns=_RANKING).reset_index(drop=True)
    posterior = fit["posterior"].to_dataset()
    values: dict[str, float] = {"draws": posterior.sizes["chain"] * posterior.sizes["draw"]}
    if task.outlook.quantities:
        quantities = task.outlook.quantity_table(fit, task.sampling.seed).set_index("quantity")
        summaries = quantities[["at_posterior_mean", "median", "lower", "upper"]].stack()
        values |= {"_".join(key): value for key, value in summaries.items()}
    values |= {f"{name}_mean": float(v.mean()) for name, v in posterior.items() if v.ndim == 2}
    return {"sweep": row.join(pd.DataFrame([values]))}, None


def flagged(tables: Mapping[str, pd.DataFrame], fit: xr.DataTree) -> dict[str, pd.DataFrame]:
    """Say on every row whether its fit converged, since tables travel without their report."""
    converged = diagnose(fit).converged
    return {name: table.assign(converged=converged) for name, table in tables.items()}
