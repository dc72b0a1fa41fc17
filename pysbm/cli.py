"""The command line. Each command imports what it needs, so that ``--help`` is quick."""

import gc
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pysbm import __version__, study
from pysbm.caches import explained
from pysbm.errors import PysbmError, StudyError
from pysbm.parallel import on_cluster

if TYPE_CHECKING:
    from pysbm.study.reading import Study

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

StudyName = Annotated[
    str, typer.Argument(metavar="STUDY", help="A TOML file, or a bundled study such as warming.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="Fix a parameter in every model that has it (S0=50), or in one (awb.S0=50).",
    ),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="By default results/<study name>.")]
Draws = Annotated[int | None, typer.Option(metavar="N", help="Draws per chain.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The random seed.")]
Workers = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Tasks at once; by default one per core.")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, in place of local cores.")
]


@contextmanager
def _plain_endings() -> Iterator[None]:
    """Around each command, since Typer says nothing of Ctrl-C and takes any EOFError for one."""
    try:
        with explained():
            yield
    except KeyboardInterrupt:
        print("\nStopped. Finished results are kept: run the command again.", file=sys.stderr)
        raise


def _version(asked: bool) -> None:
    if asked:
        print(f"pysbm {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Bayesian calibration and comparison of soil models. Try: pysbm run warming"""


@app.command()
@_plain_endings()
def run(
    name: StudyName,
    out: Out = None,
    assignments: Assignments = None,
    draws: Draws = None,
    seed: Seed = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Fit and compare a study's models, and write its report.

    Run again, it reuses each finished fit whose inputs are unchanged.
    """
    path, chosen = study.locate(name), {"fixed": _fixed(assignments), "draws": draws, "seed": seed}
    with _working_on(scheduler):
        if runner := study.runner_of(path):
            folder = runner.run(path, out, **chosen, workers=workers, log=print)
        else:
            checked = _read(name, **chosen)
            labels = ", ".join(checked.recipes)
            print(f"Fitting {labels}. A model is compiled the first time it is used.")
            folder = study.run(checked, out, workers=workers).folder
    print(f"Report: {folder / 'report.html'}")


@app.command("map")
def map_stocks(
    name: StudyName,
    out: Out = None,
    assignments: Assignments = None,
    draws: Draws = None,
    seed: Seed = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Map soil carbon in three dimensions, from cores and an elevation model."""
    if study.kind_of(study.locate(name)) != "map":
        raise StudyError(f"{name} has no [map] table. For other studies, use pysbm run.")
    run(name, out, assignments, draws, seed, workers, scheduler)


@app.command()
@_plain_endings()
def check(name: StudyName, assignments: Assignments = None) -> None:
    """Report all the problems of a study, without sampling."""
    if runner := study.runner_of(path := study.locate(name)):
        print(*runner.check(path, fixed=_fixed(assignments)), sep="\n")
        return
    from pysbm.report.given import facts

    checked = _read(name, fixed=_fixed(assignments))
    for label, recipe in checked.recipes.items():
        sampled, settings = recipe.plan.parameters.sampled, checked.sweep.get(label)
        sweep = f" The sweep has {len(settings)} settings." if settings else ""
        print(
            f"{label} fits {', '.join(sampled)} to {len(recipe.plan.rows):,} observations.{sweep}"
        )
        for term, fact in facts(recipe):
            print(f"  {term}: {fact}")
    print("No problems found.")


@app.command()
@_plain_endings()
def priors(
    name: StudyName,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default results/<study name>/priors.")
    ] = None,
    assignments: Assignments = None,
    seed: Seed = None,
) -> None:
    """Show what the priors alone predict for the observations, without fitting."""
    results = study.check_priors(_read(name, fixed=_fixed(assignments), seed=seed), out)
    print(f"Report: {results.folder / 'report.html'}")


@app.command()
@_plain_endings()
def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A bundled study, such as warming.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to put the copy.")],
) -> None:
    """Copy a bundled study and its tables, to start your own from."""
    print(f"Wrote {study.new(name, folder)} and its tables. Edit them, then use pysbm run.")


@app.command()
@_plain_endings()
def predict(
    fits: Annotated[Path, typer.Argument(metavar="FITS", help="A results folder or a .nc file.")],
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="TOML with a projection and scenarios.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default predictions, beside the fits.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="A number or a date.")] = None,
    output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="By default, what was observed.")
    ] = None,
    drivers: Annotated[Path | None, typer.Option(metavar="TABLE", help="New drivers.")] = None,
    events: Annotated[Path | None, typer.Option(metavar="TABLE", help="New events.")] = None,
    sites: Annotated[Path | None, typer.Option(metavar="TABLE", help="New sites.")] = None,
    draws: Annotated[int | None, typer.Option(metavar="N", help="Posterior draws to use.")] = None,
    seed: Seed = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Predict later times and scenarios from saved fits."""
    tables = {"drivers": drivers, "events": events, "sites": sites}
    given: dict[str, Any] = {name: path.absolute() for name, path in tables.items() if path}
    given |= {"until": until and _number_or_text(until), "outputs": output or None, "draws": draws}
    projection = {key: value for key, value in given.items() if value is not None}
    with _working_on(scheduler):
        results = study.predict(fits, file, out, projection=projection, seed=seed, workers=workers)
    print(f"Report: {results.folder / 'report.html'}")


@app.command()
@_plain_endings()
def models(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A model, or file.py:name, to describe.")
    ] = None,
) -> None:
    """List the models and bundled studies, or describe a model."""
    from pysbm.models import catalogue
    from pysbm.study.catalogue import find_model

    if name is not None:
        model = find_model(name)
        print(model)
        variants = getattr(model, "variants", {})
        if options := ", ".join(f"{key} = {value!r}" for key, value in variants.items()):
            print(f"\nVariant options\n  {options}")
        return
    width = max(map(len, catalogue()))
    for label, model in catalogue().items():
        print(f"{label:{width}}  {model.system.description}")
    print(f"\nBundled studies: {', '.join(study.bundled())}")


def _working_on(scheduler: str | None) -> AbstractContextManager[None]:
    return nullcontext() if scheduler is None else on_cluster(scheduler)


def _read(name: str, **overrides: Any) -> "Study":
    checked = study.read(name, **overrides)
    for note in (*checked.assumptions, *checked.data.notes):
        print(f"Note: {note}")
    return checked


def _fixed(assignments: list[str] | None) -> dict[str, float]:
    fixed: dict[str, float] = {}
    for assignment in assignments or ():
        name, _, text = (part.strip() for part in assignment.partition("="))
        value = _number_or_text(text)
        if not name or isinstance(value, str) or not math.isfinite(value):
            raise StudyError(f"--set needs a name and a number, as in S0=50, not {assignment!r}.")
        if fixed.setdefault(name, value) != value:
            raise StudyError(f"--set gives {name} two values. To try several, add a [sweep].")
    return fixed


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def main() -> None:
    """Run the command line. A fault of the input or the disk ends it with one message."""
    for stream in (sys.stdout, sys.stderr):
        # Progress shows at once in a log file too, and a name such as Δ14C on any console.
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(line_buffering=True, errors="backslashreplace")
    # Importing PyMC makes millions of objects that last. Searching them for garbage, now and at
    # exit, would take a fifth of a short run.
    gc.set_threshold(200_000, 20, 20)
    try:
        app(prog_name="pysbm")
    except PysbmError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {place}{error.strerror or error}.")
    except MemoryError:
        sys.exit("Error: out of memory. Ask for fewer --workers or --draws.")
    finally:
        gc.freeze()
