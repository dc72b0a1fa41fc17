"""A study file with a ``[map]`` table in, maps and their report out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pysbm import mapping
from pysbm.errors import Problems, StudyError, unknown_name
from pysbm.mapping.depth import FORMS
from pysbm.mapping.fitted import QUANTITIES, Fitted
from pysbm.mapping.stock_maps import variables_of
from pysbm.mapping.tiles import Tiling, file_names
from pysbm.mapping.validation import deal, labelled
from pysbm.profiles import ProfileSpec
from pysbm.report import maps as sections
from pysbm.report.pages import plain_page
from pysbm.report.parts import Section
from pysbm.study.folder import REPORT, Folder, Log, write_results
from pysbm.study.locations import name_of
from pysbm.study.map_spec import MapFile, MapSpec
from pysbm.study.spec import keys_of, read_toml
from pysbm.tables.writing import write_csv

if TYPE_CHECKING:
    from pysbm.mapping.process import ProcessMap

_TABLES = ("totals", "sites", "depth_functions", "scores", "held_out", "process_totals")
_TABLES_AND_REPORT = (REPORT, *(f"{table}.csv" for table in _TABLES))


@dataclass(frozen=True)
class _Study:
    file: MapFile
    spec: MapSpec
    survey: "mapping.Survey | None"
    methods: dict[str, "mapping.Method"]
    process: "ProcessMap | None"


@dataclass
class _Findings:
    folder: Folder
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def save(self, **tables: pd.DataFrame) -> None:
        """Write tables as soon as they are known, so that a later fault cannot lose them."""
        for name, table in tables.items():
            with self.folder.writing(f"{name}.csv") as path:
                write_csv(table, path)
        self.tables |= tables


def check(path: Path, *, fixed: Mapping[str, float] | None = None) -> list[str]:
    """Read a study without fitting or mapping, and return what it would do."""
    study, lines = _read(path, fixed, None, None), []
    if survey := study.survey:
        lines += [f"Note: {note}" for note in survey.notes]
        lines.append(
            f"{len(survey):,} profiles and {len(survey.features)} covariates map "
            f"{len(survey.depths) - 1} layer(s) on {survey.covariates.grid}."
        )
        first, *others = study.methods
        lines += [f"Method: {first}", *(f"  compared with {label}" for label in others)]
    if study.process:
        lines.append(f"The process model maps {study.process.output} on {study.process.grid}.")
    return [*lines, "No problems found."]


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
    """Validate and make a study's maps, and return its results folder."""
    study = _read(path, fixed, draws, seed)
    spec, name = study.spec, study.file.name or name_of(path)
    place = Path("results", name) if out is None else Path(out).expanduser()
    with Folder.locked(place, _file_names(study), log) as folder:
        if any(file not in _TABLES_AND_REPORT and "/" not in file for file in folder.written()):
            raise StudyError(
                f"{place} holds the results of a study that is no map. Choose another folder with"
                " --out."
            )
        # What is likeliest to be refused comes before an earlier run's files are cleared.
        model = study.survey and _learn(study, study.survey, workers, log)
        folder.clear(log=log)
        found = _Findings(folder)
        if model:
            validation = _score(study, model.survey, found, workers, log)
            _map(study, model, validation, found, workers, log)
        if study.process:
            log(f"Running the process model on {study.process.grid}.")
            tiling = Tiling(
                lambda n: folder.writing(f"process/{n}"), spec.formats, spec.tile, workers
            )
            maps = study.process.make(tiling)
            found.save(process_totals=maps.totals)
            found.sections.append(sections.process(maps, spec.probability))
        about = (study.file.title or name, study.file.description)
        write_results(folder, {}, plain_page(*about, found.sections, found.tables, found.notes))
    return place


def _file_names(study: _Study) -> list[str]:
    variables = {"maps": variables_of(list(QUANTITIES), study.spec.probability)}
    variables |= {"process": study.process.variables} if study.process else {}
    files = {kind: file_names([*some], study.spec.formats) for kind, some in variables.items()}
    return [*_TABLES_AND_REPORT, *(f"{kind}/{name}" for kind in files for name in files[kind])]


def _learn(study: _Study, survey: "mapping.Survey", workers: int | None, log: Log) -> Fitted:
    spec = study.spec
    for note in survey.notes:
        log(f"Note: {note}")
    log(f"Fitting {spec.method.label} to {len(survey):,} profiles.")
    model = mapping.fit(survey, spec.method, random_seed=spec.seed, workers=workers)
    model.predictor(survey.depths, spec.probability, spec.extrapolate)
    return model


def _score(
    study: _Study, survey: "mapping.Survey", found: _Findings, workers: int | None, log: Log
) -> "mapping.Validation | None":
    spec, methods = study.spec, list(study.methods.values())
    if not spec.validation:
        return None
    count = spec.validation.folds * len(spec.validation.schemes)
    log(f"Scoring {len(methods)} method(s) on {count} folds.")
    options = dict(spec.validation) | {"probability": spec.probability, "random_seed": spec.seed}
    validation = mapping.cross_validate(survey, methods, workers=workers, **options)
    found.save(scores=validation.scores, held_out=validation.predictions)
    return validation


def _map(
    study: _Study,
    model: Fitted,
    validation: "mapping.Validation | None",
    found: _Findings,
    workers: int | None,
    log: Log,
) -> None:
    spec, survey, label = study.spec, model.survey, next(iter(study.methods))
    log(f"Mapping {survey.covariates.grid}.")
    options = {key: getattr(spec, key) for key in ("probability", "extrapolate", "formats", "tile")}
    maps = mapping.predict(
        model, out=lambda n: found.folder.writing(f"maps/{n}"), workers=workers, **options
    )
    fits = _depth_fits(survey, spec.method.fit_to)
    found.save(totals=maps.totals, sites=survey.sites, depth_functions=fits)
    found.notes += [*survey.notes, *model.notes, *maps.notes]
    found.sections.append(sections.stocks(maps, survey, label, spec.probability))
    if validation:
        found.sections.append(sections.validation(validation, label, spec.probability))
    found.sections += [sections.layers(maps), sections.depth_functions(fits)]
    for note in (*model.notes, *maps.notes):
        log(f"Note: {note}")
    log(found.sections[0].blocks[0].remarks[0])


def _depth_fits(survey: "mapping.Survey", fit_to: Any) -> pd.DataFrame:
    fits = {
        (name, form): mapping.fit_depth_function(survey.layers[name].table(), form, fit_to=fit_to)
        for name in ("soc", "bulk_density")
        for form in FORMS
    }
    table = pd.concat(fits, names=["variable", "function"]).reset_index()
    return table[["variable", "function", "profile", "c0", "c1", "c2", "c3", "rmse", "r2"]]


def _read(
    path: Path, fixed: Mapping[str, float] | None, draws: int | None, seed: int | None
) -> _Study:
    if fixed:
        raise StudyError("--set fixes a parameter of a process model, and a map fits none.")
    given, home, problems = read_toml(path), path.absolute().parent, Problems(StudyError)
    own, of_profiles = keys_of(MapFile), keys_of(ProfileSpec)
    for key in (key for key in given if key not in [*own, *of_profiles]):
        misplaced = f"{key} belongs under [map]." * (key in keys_of(MapSpec))
        problems.add(f"{path.name}: {misplaced or unknown_name('key', key, [*of_profiles, *own])}")
    file = None
    with problems.noted():
        settings = {key: given[key] for key in own if key in given}
        file = MapFile.parse(_with_options(settings, draws, seed), path.name)
    if file is None:
        raise problems.error()
    spec, survey, process = file.map, None, None
    methods = labelled(spec.methods(problems))
    profile_keys = {key: given[key] for key in of_profiles if key in given}
    if spec.dem:
        survey = _read_survey(spec, profile_keys, path, problems)
    elif profile_keys:
        problems.add('Profiles are mapped over an elevation model. Give dem = "dem.tif" in [map].')
    for label, method in methods.items():
        with problems.noted(label, cause="methods"):
            if survey:
                method.check(survey)
    if spec.process:
        with problems.noted("map.process"):
            process = _read_process(spec, home)
    problems.raise_all()
    return _Study(file, spec, survey, methods, process)


def _with_options(settings: dict[str, Any], draws: int | None, seed: int | None) -> dict[str, Any]:
    """Put the command line's options into the file's ``[map]``, once that is known to be sound."""
    if draws is None and seed is None:
        return settings
    spec, table = MapFile.parse(settings, "study").map, settings["map"]
    table |= {} if seed is None else {"seed": seed}
    if draws is not None:
        sampled = spec.method.workflow == "bayesian"
        if not (sampled or spec.process):
            raise StudyError(
                "--draws has no effect unless the map is Bayesian or a process model's."
            )
        if sampled:
            table["method"].setdefault("sampling", {})["draws"] = draws
        if spec.process:
            table["process"]["draws"] = draws
    return settings


def _read_survey(
    spec: MapSpec, keys: dict[str, Any], path: Path, problems: Problems
) -> "mapping.Survey | None":
    home, table, covariates = path.absolute().parent, None, None
    with problems.noted():
        table = ProfileSpec.parse(keys, path.name).load(home)
    with problems.noted():
        covariates = mapping.Covariates(
            spec.dem and spec.dem.relative_to(home),
            {name: raster.relative_to(home) for name, raster in spec.rasters.items()},
            boundary=spec.boundary and home / spec.boundary.expanduser(),
            cell_m=spec.cell_m,
            **spec.terrain.model_dump(exclude_none=True),
        )
    if table is not None and covariates is not None:
        with problems.noted():
            survey = mapping.Survey(table, covariates, spec.depths, spec.crs)
            survey.check_depths(survey.depths, spec.extrapolate)
            if folds := spec.validation:
                deal(survey, folds.schemes, folds.folds, folds.block_m, folds.buffer_m, spec.seed)
            return survey
    return None


def _read_process(spec: MapSpec, home: Path) -> "ProcessMap":
    from pysbm.calibration import load
    from pysbm.mapping.process import ProcessMap

    options = {key: value for key, value in spec.process or () if value is not None}
    drivers = {
        name: given
        if np.asarray(given).dtype.kind in "fiu"
        else mapping.Raster.of(given, f"drivers.{name}").relative_to(home)
        for name, given in options.pop("drivers").items()
    }
    for key in {"weather", "events"} & options.keys():
        options[key] = [table.relative_to(home) for table in options[key]]
    fit = load(home / options.pop("fit").expanduser())
    options |= {"cell_m": spec.cell_m, "probability": spec.probability, "random_seed": spec.seed}
    boundary = spec.boundary and home / spec.boundary.expanduser()
    return ProcessMap(fit, drivers, boundary=boundary, **options)
