"""Projections and scenarios from saved fits."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from pysbm import report
from pysbm.calibration.recipe import required_recipe
from pysbm.calibration.storage import load
from pysbm.errors import Problems, StudyError
from pysbm.parallel import run_all
from pysbm.study.folder import REPORT, Folder, Log, refuse_results, write_results
from pysbm.study.locations import locate
from pysbm.study.outlook import Outlook
from pysbm.study.reading import read_outline
from pysbm.study.running import PREDICTIONS, Results
from pysbm.study.spec import Outline, Sampling, parsed
from pysbm.study.tasks import flagged
from pysbm.tables.writing import stacked


def predict(
    fits: str | Path,
    file: str | Path | None = None,
    out: str | Path | None = None,
    *,
    projection: Mapping[str, Any] | None = None,
    seed: int | None = None,
    workers: int | None = None,
    log: Log = print,
) -> Results:
    """Predict from saved fits, and write the tables and a report. Nothing is refitted.

    Parameters
    ----------
    fits
        A results folder, or one fit's ``.nc`` file.
    file
        A TOML file with ``[projection]``, ``[scenarios.NAME]`` or ``[quantities.NAME]``. A whole
        study file serves: the fits hold their own data and models.
    out
        By default ``predictions`` beside the fits.
    projection
        Keys of ``[projection]`` in place of the file's.
    log
        Takes a line for each fit that has not converged.
    """
    fits, problems = Path(fits).expanduser(), Problems()
    path = None if file is None else locate(file)
    outline = read_outline(path, problems)[0] if path else Outline()
    if projection or not (outline.projection or outline.scenarios or outline.quantities):
        given = dict(outline.projection or {})
        if "until" in (projection or {}):
            given.pop("times", None)
        outline = outline.model_copy(update={"projection": {**given, **(projection or {})}})
    outlook = Outlook.read(outline, path.absolute().parent if path else Path(), problems)
    chosen = outline.sampling | ({} if seed is None else {"seed": seed})
    sampling = parsed(Sampling, chosen, "sampling", problems) or Sampling()
    loaded = {path.stem: load(path) for path in _fit_files(fits)}
    for label, fit in loaded.items():
        with problems.noted(label):
            outlook.check(required_recipe(fit).plan)
    problems.raise_all()

    beside = fits if fits.is_dir() else fits.parent
    target = beside / PREDICTIONS if out is None else Path(out).expanduser()
    names = [REPORT, *(f"{name}.csv" for name in outlook.names)]
    with Folder.locked(target, names, log) as folder:
        refuse_results(folder)
        work = partial(_predicted, outlook, sampling.seed)
        done = dict(run_all(work, list(loaded.items()), workers))
        tables = {
            name: stacked({label: done[label][0][name] for label in loaded}, "model")
            for name in outlook.names
        }
        title = f"Predictions from {fits.absolute().name}"
        page = report.page(title, "", [done[label][1] for label in loaded], tables)
        folder.clear(log=log)
        write_results(folder, tables, page)
    for label in (label for label in loaded if not done[label][1].converged):
        log(f"The fit of {label} has not converged, so its predictions may be wrong.")
    return Results(target, tables)


def _fit_files(fits: Path) -> list[Path]:
    if not fits.is_dir():
        return [fits]
    written = [fits / name for name in Folder(fits).written()]
    files = [path for path in sorted(fits.glob("*.nc")) if path in written or not written]
    if not files:
        raise StudyError(
            f"{fits} holds no fit. Give a folder that `pysbm run` wrote, or a .nc file."
        )
    return files


def _predicted(
    outlook: Outlook, seed: int, item: tuple[str, xr.DataTree]
) -> tuple[str, tuple[dict[str, pd.DataFrame], "report.Account"]]:
    label, fit = item
    tables = flagged(outlook.tables(fit, seed), fit)
    return label, (tables, report.account(label, fit, tables))
