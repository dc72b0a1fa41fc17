"""From a study file to checked recipes. Nothing here compiles or samples."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from pysbm.calibration.recipe import Recipe
from pysbm.calibration.simulator import Simulator
from pysbm.errors import Problems, PysbmError, StudyError, unknown_name
from pysbm.outside_model import OutsideSpec
from pysbm.study import analyses
from pysbm.study.analysis import Analysis
from pysbm.study.catalogue import find_model, varied
from pysbm.study.data import read_data
from pysbm.study.kinds import kind_of
from pysbm.study.locations import locate, name_of
from pysbm.study.outlook import Outlook
from pysbm.study.spec import ModelSpec, Outline, Sampling, keys_of, parsed, read_toml
from pysbm.tables import Data, DataSpec

MAX_SWEEP = 1000
_FEWEST_DRAWS = 25
# Labels become file names.
LABEL = re.compile(r"\w[\w.+ -]{0,79}(?<![. ])")
# What parameters are called that the tables and settings add to a model's own.
_ADDED = re.compile(r"(sigma|rho|nu|initial|share|root)(_|$)")

type Setting = dict[str, float]


@dataclass(frozen=True)
class Study:
    """A study that has passed every check.

    Attributes
    ----------
    recipes
        Per label, the model with its settings and the data.
    sampling, sampling_of
        The study's settings; and per label, with the model's own on top.
    sweep
        Per label, the fixed values of each setting of the sweep.
    analyses
        The optional tables, such as ``[evidence]``, by name.
    home
        The folder of the study file.
    assumptions
        What was taken for granted because the file does not say.
    """

    name: str
    title: str
    description: str
    data: Data
    recipes: Mapping[str, Recipe]
    sampling: Sampling
    sampling_of: Mapping[str, Sampling]
    sweep: Mapping[str, list[Setting]]
    outlook: Outlook
    analyses: Mapping[str, Analysis]
    home: Path
    assumptions: tuple[str, ...] = ()


def read(
    study: str | Path,
    *,
    fixed: Mapping[str, float] | None = None,
    draws: int | None = None,
    seed: int | None = None,
) -> Study:
    """Read and check a study, raising all its problems together as one ``StudyError``.

    Parameters
    ----------
    study
        A TOML file, a folder with a ``study.toml``, or the name of a bundled study.
    fixed
        Values to fix: ``"S0"`` in every model that has it, ``"awb.S0"`` in one.
    draws, seed
        In place of the file's.
    """
    path, problems = locate(study), Problems()
    folder = path.absolute().parent
    if kind := kind_of(path):
        raise StudyError(f"{path.name} has a [{kind}] table, so only run and check take it.")
    outline, data_keys = read_outline(path, problems)
    name = name_of(path) if outline.name is None else outline.name
    if outline.name is not None and not LABEL.fullmatch(name):
        problems.add(f"name becomes a folder's, so {name!r} will not do. Put it under title.")
    chosen = {
        key: value for key, value in {"draws": draws, "seed": seed}.items() if value is not None
    }
    sampling = _read_sampling(outline.sampling | chosen, "sampling", problems)
    outlook = Outlook.read(outline, folder, problems)
    data, assumptions = read_data(data_keys, path, problems)
    models = _read_models(outline, folder, problems)

    recipes, sampling_of = {}, dict.fromkeys(models, sampling)
    for label, (model, spec) in models.items():
        if spec.sampling:
            own = outline.sampling | spec.sampling | chosen
            sampling_of[label] = _read_sampling(own, f"models.{label}.sampling", problems)
        with problems.noted(f"models.{label}"):
            if data is None:
                simulator = model.simulator(spec.solver.model_dump())
                _check_names_without_data(simulator, spec, str(data_keys.get("streams")))
            else:
                recipes[label] = model.recipe(data, **spec.for_call())
    complete = len(recipes) == len(outline.models)
    recipes = _with_overrides(recipes, fixed or {}, complete, problems)
    sound = _check_models(recipes, outlook, problems)
    sweep = _read_sweep(outline.sweep, sound, complete and len(sound) == len(recipes), problems)
    wanted = _read_analyses(
        outline, sound if len(sound) == len(outline.models) else {}, folder, problems
    )
    if problems:
        raise StudyError(*_once_each(problems.error().problems))
    assert data is not None
    about = (name, outline.title or name, outline.description)
    return Study(
        *about, data, recipes, sampling, sampling_of, sweep, outlook, wanted, folder, assumptions
    )


def _once_each(problems: Iterable[str]) -> list[str]:
    """Name together the models that share a problem, as they do one of the tables."""
    places: dict[str, list[str]] = {}
    for problem in problems:
        place, _, text = problem.partition(": ")
        if place.startswith("models.") and text:
            places.setdefault(text, []).append(place)
        else:
            places.setdefault(problem, [])
    return [f"{', '.join(where)}: {text}" if where else text for text, where in places.items()]


def _read_sampling(given: dict[str, Any], where: str, problems: Problems) -> Sampling:
    sampling = parsed(Sampling, given, where, problems) or Sampling()
    if sampling.draws and sampling.draws * sampling.chains < _FEWEST_DRAWS:
        problems.add(f"{where}: scores need {_FEWEST_DRAWS} draws or more over all chains.")
    return sampling


def read_outline(path: Path, problems: Problems) -> tuple[Outline, dict[str, Any]]:
    """Split a study file into its outline and its data keys."""
    given, own, data = read_toml(path), keys_of(Outline), [*keys_of(DataSpec), "dataset"]
    own = [*(key for key in own if key != "analyses"), *analyses.NAMES]
    valid: dict[str, Any] = {"analyses": {}}
    for key, value in given.items():
        if key in analyses.NAMES:
            valid["analyses"][key] = value
        elif key in own:
            with problems.noted():
                valid[key] = getattr(Outline.parse({key: value}, path.name), key)
        elif key in keys_of(Sampling):
            problems.add(f"{path.name}: {key} belongs under [sampling].")
        elif key in keys_of(ModelSpec):
            problems.add(f"{path.name}: {key} belongs under each [models.LABEL].")
        elif key not in data:
            problems.add(f"{path.name}: {unknown_name('key', key, [*data, *own])}")
    return Outline.model_construct(**valid), {key: given[key] for key in given if key in data}


def with_fixed(recipe: Recipe, values: Mapping[str, float]) -> Recipe:
    """Return the recipe with these parameters fixed, whatever priors or hierarchy they had."""
    if not values:
        return recipe
    return recipe.replace(
        fixed={**recipe.fixed, **values},
        priors={name: prior for name, prior in recipe.priors.items() if name not in values},
        vary={name: how for name, how in recipe.vary.items() if name not in values},
    )


def _read_models(
    outline: Outline, folder: Path, problems: Problems
) -> dict[str, tuple[Any, ModelSpec]]:
    if not outline.models:
        problems.add("The study has no model. Add a table such as [models.con].")
    if len({label.casefold() for label in outline.models}) < len(outline.models):
        problems.add("models: labels become file names, so they must differ by more than case.")
    models: dict[str, tuple[Any, ModelSpec]] = {}
    for label, given in outline.models.items():
        if not LABEL.fullmatch(label):
            problems.add(f"models: {label!r} becomes a file name. Use letters, digits, _ and -.")
        elif spec := parsed(ModelSpec, given, f"models.{label}", problems):
            with problems.noted(f"models.{label}"):
                if spec.outside is not None:
                    model: Any = OutsideSpec.parse(spec.outside, "outside").load(label, folder)
                else:
                    model = varied(find_model(spec.model or label, folder), spec.variant)
                models[label] = (model, spec)
    return models


def _check_names_without_data(simulator: Simulator, spec: ModelSpec, streams: str) -> None:
    """Find the misspelt parameters that can be told even though the tables are unreadable."""
    unknown = [
        unknown_name("parameter", name, simulator.parameters)
        for name in {**spec.fixed, **spec.priors, **spec.vary}
        if name not in simulator.parameters
        and not (_ADDED.match(name) or name in streams)
        and not any(name.startswith(f"{varying}_") for varying in spec.vary)
    ]
    if unknown:
        raise StudyError(*unknown)


def _parameter_names(recipe: Recipe) -> list[str]:
    """Return what can be fixed: the model's parameters, and those of its errors and its start."""
    own = [*recipe.simulator.parameters, *recipe.fixed, *recipe.priors]
    try:
        parameters = recipe.plan.parameters
    except PysbmError:  # Reported with the model, unless the value being set mends it.
        return own
    return [*dict.fromkeys([*own, *recipe.plan.declared, *parameters.sampled])]


def _with_overrides(
    recipes: dict[str, Recipe], fixed: Mapping[str, float], complete: bool, problems: Problems
) -> dict[str, Recipe]:
    values: dict[str, Setting] = {label: {} for label in recipes}
    # Those for one model come last, and so win.
    for key in sorted(fixed, key=lambda key: "." in key):
        label, _, name = key.rpartition(".")
        meant = [each for each in recipes if label in ("", each)]
        found = [
            each
            for each in meant
            if name in recipes[each].simulator.parameters or name in _parameter_names(recipes[each])
        ]
        for each in found:
            values[each][name] = fixed[key]
        if complete and not meant:
            problems.add(f"--set {key}: {unknown_name('model', label, recipes)}")
        elif complete and not found:
            known = dict.fromkeys(n for each in meant for n in _parameter_names(recipes[each]))
            problems.add(f"--set {key}: {unknown_name('parameter', name, known)}")
    return {label: with_fixed(recipe, values[label]) for label, recipe in recipes.items()}


def _check_models(
    recipes: dict[str, Recipe], outlook: Outlook, problems: Problems
) -> dict[str, Recipe]:
    """Note what is wrong with each model and between them, and return those that are sound."""
    sound = {}
    for label, recipe in recipes.items():
        with problems.noted(f"models.{label}"):
            if not recipe.build().free_RVs:
                raise StudyError("Every parameter is fixed. Give at least one a prior.")
            sound[label] = recipe
            outlook.check(recipe.plan)
    plans = {label: recipe.plan for label, recipe in sound.items()}
    units = {p.clock.time_unit for p in plans.values() if not (p.clock.dated or p.data.time_unit)}
    if len(units) > 1:
        problems.add(
            f"The models count time in {' and '.join(sorted(units))}, and would read the same"
            " numbers differently. Give the tables' time_unit."
        )
    if len({frozenset(plan.rows.index) for plan in plans.values()}) > 1:
        counts = ", ".join(f"{label} {len(plan.rows)}" for label, plan in plans.items())
        problems.add(
            f"The models would be scored on different observations ({counts}), since one that"
            " sets a start is not scored. Start them all from the same ones."
        )
    return sound


def _read_analyses(
    outline: Outline, recipes: Mapping[str, Recipe], folder: Path, problems: Problems
) -> dict[str, Analysis]:
    given: dict[str, Any] = {name: {} for name in analyses.ALWAYS} | outline.analyses
    found = {}
    for name in (name for name in analyses.NAMES if name in given):
        if analysis := parsed(analyses.kind_of(name), given[name], name, problems):
            found[name] = analysis
            with problems.noted(name):
                if recipes:
                    analysis.check(recipes, folder)
    return found


def _read_sweep(
    grids: list[dict[str, list[float]]],
    recipes: dict[str, Recipe],
    complete: bool,
    problems: Problems,
) -> dict[str, list[Setting]]:
    """Return each model's distinct settings, with its own fixed value where a grid gives none."""
    if (size := sum(prod(map(len, grid.values())) for grid in grids)) > MAX_SWEEP:
        problems.add(f"sweep: that makes {size:,} settings, and the limit is {MAX_SWEEP:,}.")
        return {}
    swept = dict.fromkeys(name for grid in grids for name in grid)
    known = {label: _parameter_names(recipe) for label, recipe in recipes.items()}
    anywhere = dict.fromkeys(name for names in known.values() for name in names)
    for name in (name for name in swept if complete and name not in anywhere):
        problems.add(f"sweep: {unknown_name('parameter', name, anywhere)}")
    points = [dict(zip(g, row, strict=True)) for g in grids for row in product(*g.values())]
    sweep = {}
    for label, recipe in recipes.items() if grids else ():
        own = recipe.plan.parameters.prior.constants
        settings = (
            {n: both[n] for n in swept if n in known[label] and n in both}
            for both in ({**own, **point} for point in points)
        )
        sweep[label] = [*{tuple(setting.items()): setting for setting in settings}.values()]
        for setting in sweep[label]:
            with problems.noted(f"sweep of {label}"):
                _ = with_fixed(recipe, setting).plan
    return sweep
