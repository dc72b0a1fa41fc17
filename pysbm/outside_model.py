"""``OutsideModel``: a simulator from elsewhere, held like a ``SoilModel``."""
# ruff: noqa: RUF012  (pydantic copies mutable defaults)

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from pysbm.errors import ModelError, check_keys
from pysbm.outside import Command, Function, OutsideSimulator
from pysbm.outside.programs import TIME_LIMIT, Program
from pysbm.soil_model import SoilModel, SolverChoice
from pysbm.solvers.settings import Solver
from pysbm.system import System, printing
from pysbm.system.expressions import symbol
from pysbm.system.quantities import Formula
from pysbm.tables import Data, Table
from pysbm.tables.options import Options
from pysbm.tables.table import Several, as_table

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

    from pysbm.calibration.recipe import Recipe

_SETTINGS = ("priors", "fixed", "vary", "errors")
_FOR_COMMANDS = ("files", "templates", "results")
_COLUMNS = {"date", "site", "series"}


class _Output(Options):
    unit: str | None = None
    description: str = ""


class _Driver(_Output):
    default: float | None = None
    lower: float | None = None
    upper: float | None = None


class _Parameter(_Output):
    default: float | None = None
    prior: Any = None
    lower: float | str | None = None
    upper: float | str | None = None
    yearly: bool = False


def _with_units(given: Any) -> Any:
    """Spell out the short forms: a list of names, and a unit alone."""
    given = dict.fromkeys(given) if isinstance(given, list | tuple) else given
    if not isinstance(given, Mapping):
        return given
    return {n: each if isinstance(each, Mapping) else {"unit": each} for n, each in given.items()}


def _as_parameter(given: Any) -> Any:
    """Spell out the short forms: a number alone, and a prior alone."""
    if isinstance(given, Mapping) and "family" not in given:
        return given
    return {"default": given} if isinstance(given, int | float) else {"prior": given}


def _as_arguments(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        raise ValueError('No shell is used, so give a list, as in ["./model", "-n", "3"].')
    if not isinstance(given, Sequence):
        return given
    return [os.fspath(part) if isinstance(part, os.PathLike) else part for part in given]


class OutsideSpec(Options):
    """The settings of an ``OutsideModel``, which are also the keys of ``[models.X.outside]``."""

    command: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_arguments)] | None = None
    parameters: dict[str, Annotated[_Parameter, BeforeValidator(_as_parameter)]] = {}
    drivers: Annotated[dict[str, _Driver], BeforeValidator(_with_units)] = {}
    events: Annotated[dict[str, _Output], BeforeValidator(_with_units)] = {}
    outputs: Annotated[dict[str, _Output], Field(min_length=1), BeforeValidator(_with_units)]
    time_unit: str = "day"
    step: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = 1.0
    description: str = ""
    source: str = ""
    files: Several[Path] = []
    templates: Several[Path] = []
    results: Annotated[Table, BeforeValidator(as_table)] | None = None
    time_limit: Annotated[float, Field(gt=0, le=7 * 86_400)] = TIME_LIMIT

    def load(self, name: str, home: Path) -> "OutsideModel":
        """Return the model, with relative paths taken from ``home``."""
        return OutsideModel(name, home=home, **self.model_dump(exclude_unset=True))


class OutsideModel:
    """A Python function or a command, calibrated without gradients like any other model.

    Each run is one site and series. It is given the parameters and a table with a row per step:
    ``time``, ``date`` if the data have dates, the drivers, and the amounts of events. It gives
    back each output for those rows: a stock as the step begins, a flux as its mean rate.

    Parameters
    ----------
    name
        How results and messages refer to it.
    function
        ``function(parameters, drivers)`` takes a dict and a DataFrame, whose ``attrs`` hold the
        site and series, and returns a dict or DataFrame. An exception counts as a crash.
    command
        In place of a function, a list of arguments. It runs in a new folder that holds
        ``parameters.csv`` and ``drivers.csv``, and writes ``results.csv``.
    parameters
        Per name: a default, a prior, or ``default, prior, lower, upper, unit, description``.
        With ``yearly=True`` it is a column of the table instead, so that it can vary by year.
    drivers, events, outputs
        A list of names, or per name its unit, or ``unit, description``. Drivers also take
        ``default, lower, upper``.
    time_unit, step
        By default a step is one day. With a step of 0, rows are at the times that are wanted.
    files
        Files to copy into a command's folder. A folder gives its contents.
    templates
        Those of them in which ``{{name}}`` or ``{{name:10.4f}}`` is replaced by a parameter, the
        ``site`` or the ``series``. The same goes for the command's arguments.
    results
        The file that a command writes, with any options of a ``Table`` of drivers.
    time_limit
        Seconds after which a run is stopped and counted as failed; by default 600.
    home
        The folder from which relative paths are taken; by default the current one.

    Examples
    --------
    >>> def decay(parameters, drivers):
    ...     return {"C": 50 * 0.5 ** (drivers["time"] / parameters["half_life"])}
    >>> model = OutsideModel("decay", decay, parameters={"half_life": 10}, outputs=["C"])
    >>> float(model.simulate([20])["C"][0])
    12.5
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any] | None = None,
        *,
        home: str | os.PathLike[str] = ".",
        **settings: Any,
    ) -> None:
        spec = OutsideSpec.parse(settings, name)
        self.system = _declared(name, spec)
        options = {key: getattr(spec, key) for key in _FOR_COMMANDS if key in settings}
        self._yearly = [key for key, parameter in spec.parameters.items() if parameter.yearly]
        self._program: Program
        if spec.command is not None and function is None:
            given = (spec.command, spec.parameters.keys() - self._yearly, Path(home).absolute())
            self._program = Command(*given, time_limit=spec.time_limit, **options)
        elif spec.command is not None or not callable(function):
            raise ModelError(f"{name} needs a function or a command, as in command=['./model'].")
        elif options:
            raise ModelError(f"Only a command has {', '.join(options)}, and {name} is a function.")
        else:
            self._program = Function(function, spec.time_limit)

    @property
    def name(self) -> str:
        return self.system.name

    def __call__(self, data: Any, **settings: Any) -> "pm.Model":
        """Return a PyMC model; takes ``priors``, ``fixed``, ``vary`` and ``errors``."""
        return self.recipe(data, **settings).build()

    def recipe(self, data: Any, *, solver: SolverChoice = "auto", **settings: Any) -> "Recipe":
        from pysbm.calibration.recipe import Recipe

        check_keys("setting of an outside simulator", settings, _SETTINGS)
        if not isinstance(data, Data):
            raise ModelError(f"{self.name} is called on a pysbm.Data, as in model(Data(table)).")
        given = {name: value for name, value in settings.items() if value is not None}
        return Recipe(self.simulator(solver), data, **given)

    def simulator(self, solver: SolverChoice = "auto") -> OutsideSimulator:
        if Solver.of(solver) != Solver():
            raise ModelError(f"{self.name} is an outside simulator, so it takes no solver.")
        return OutsideSimulator(self.system, self._program, yearly=self._yearly)

    def simulate(
        self, times: Any, params: Mapping[str, Any] | None = None, **tables: Any
    ) -> "xr.Dataset":
        """Run once and return the outputs at ``times``. ``tables`` are those of ``pysbm.Data``.

        A run that fails raises ``SolverError``, with the last that the program printed.
        """
        from pysbm.direct import Experiment

        experiment = Experiment(self.simulator(), tables)
        return experiment.labelled(experiment.at_times(times, params, None))

    def __repr__(self) -> str:
        listing = printing.describe(self.system, equations=False)
        return f"{listing}\n\nIt runs {self._program.describe()['runs']}."


def _declared(name: str, spec: OutsideSpec) -> System:
    """Have the names and numbers checked as any model's are."""
    about: dict[str, Any] = {"description": spec.description, "source": spec.source}
    model = SoilModel(name, spec.time_unit, step=spec.step or None, **about)
    for key in _COLUMNS & {*spec.drivers, *spec.events, *spec.parameters, *spec.outputs}:
        raise ModelError(f"The name {key!r} is reserved: choose another.")
    for key, p in spec.parameters.items():
        model.parameter(key, p.default, unit=p.unit, prior=p.prior, description=p.description)
    for key, p in spec.parameters.items():
        model.bound(symbol(key), lower=p.lower, upper=p.upper)
    for key, driver in spec.drivers.items():
        model.driver(key, **dict(driver))
    for key, event in spec.events.items():
        model.event(key, **dict(event))
    for key, output in spec.outputs.items():
        model.output(key, 0)  # It has no formula here, so it stands for itself.
        model.system.outputs[key] = Formula(symbol(key), 0, output.unit, output.description)
    return model.system
