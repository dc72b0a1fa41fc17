"""What a study file can say, besides the data keys of ``pysbm.tables.DataSpec``."""
# ruff: noqa: RUF012

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictInt, ValidationError, WrapValidator

from pysbm.errors import Problems, StudyError, unknown_name
from pysbm.tables.loading import load_sheets
from pysbm.tables.options import Options
from pysbm.tables.sheet import Sheet
from pysbm.tables.spec import Tables
from pysbm.tables.table import Several

MAX_TIMES = 100_000


def _expecting(wanted: str) -> WrapValidator:
    """One message for a value that fits none of several types, in place of one for each."""

    def validate(given: Any, handler: Any) -> Any:
        try:
            return handler(given)
        except ValidationError:
            raise ValueError(f"Expected {wanted}, not {given!r}.") from None

    return WrapValidator(validate)


def _as_solver(given: Any) -> Any:
    return {"method": given} if isinstance(given, str) else given


type Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
type Count = Annotated[StrictInt, Field(ge=1, le=10_000_000)]
type Time = Annotated[Number | datetime | date, _expecting("a number or a date")]
type Interval = Annotated[
    Annotated[Number, Field(gt=0)] | str, _expecting('a positive number or text like "1 month"')
]
type Values = Annotated[list[Number], Field(min_length=1)]
type Sheets = dict[str, list[Sheet]]


class SolverSpec(Options):
    """The arguments of ``pysbm.Solver``."""

    method: str = "auto"
    rtol: Number | None = None
    atol: Number | None = None
    max_steps: StrictInt | None = None
    step: Number | None = None


class ModelSpec(Options):
    """One ``[models.LABEL]`` table. All but the keys below go to the model's call.

    Attributes
    ----------
    model
        A built-in model, or ``"file.py:name"``. By default the label.
    variant
        The options of ``SoilModel.variant``.
    outside
        In place of a model, the settings of an ``OutsideModel``.
    sampling
        Keys of ``[sampling]`` that differ for this model.
    """

    model: str | None = None
    variant: dict[str, Any] = {}
    outside: dict[str, Any] | None = None
    solver: Annotated[SolverSpec, BeforeValidator(_as_solver)] = Field(default_factory=SolverSpec)
    priors: dict[str, Any] = {}
    fixed: dict[str, Number] = {}
    vary: dict[str, Any] = {}
    errors: Any = {}
    initial: Any = {}
    sampling: dict[str, Any] = {}

    def model_post_init(self, context: Any) -> None:
        if self.outside is not None and (self.model or self.variant):
            raise ValueError("An outside simulator takes no model or variant.")

    def for_call(self) -> dict[str, Any]:
        """Only what the file says, so that the model's own defaults hold for the rest."""
        return self.model_dump(
            exclude={"model", "variant", "outside", "sampling"}, exclude_unset=True
        )


class Sampling(Options):
    """``[sampling]``: the seed, and options of ``fit`` and ``score``, whose defaults hold."""

    seed: Annotated[StrictInt, Field(ge=0, lt=2**63)] = 1
    method: Literal["nuts", "laplace", "metropolis"] | None = None
    starts: Count | None = None
    precondition: bool | None = None
    draws: Count | None = None
    tune: Count | None = None
    chains: Annotated[StrictInt, Field(ge=1, le=1000)] = 4
    target_accept: Annotated[float, Field(gt=0, lt=1)] | None = None
    attempts: Annotated[StrictInt, Field(ge=1, le=10)] | None = None
    adaptation: Literal["diag", "draw_diag", "low_rank"] | None = None
    max_depth: Annotated[StrictInt, Field(ge=1, le=20)] | None = None
    max_matches: Annotated[StrictInt, Field(ge=0)] | None = None
    max_refits: Annotated[StrictInt, Field(ge=0)] | None = None

    def for_fit(self) -> dict[str, Any]:
        given = self.model_dump(exclude_none=True, exclude={"seed", *self.for_score()})
        return given | {"random_seed": self.seed}

    def for_score(self) -> dict[str, Any]:
        return self.model_dump(include={"max_matches", "max_refits"})


class Conditions(Options):
    """``[scenarios.NAME]``: tables in place of those of the projection."""

    drivers: Tables | None = None
    events: Tables | None = None
    sites: Tables | None = None

    def read(self, folder: Path) -> Sheets:
        """Read the tables that are given, with their paths taken from ``folder``."""
        problems, sheets = Problems(), {}
        for role in Conditions.model_fields:
            if (tables := getattr(self, role)) is not None:
                sheets[role] = load_sheets([t.relative_to(folder) for t in tables], role, problems)
        problems.raise_all()
        return sheets


class Projection(Conditions):
    """``[projection]``: what to predict from each fit, and the baseline of any scenarios.

    Attributes
    ----------
    outputs
        Observed variables, the model's outputs, or expressions. By default what was observed.
    times
        Numbers or dates, as in the tables. By default those of the observations.
    first, until, every
        In place of ``times``, a regular series. ``first`` is written ``from``, and defaults to
        the start, and ``until`` to the last observation. ``every`` is a number or text such as
        ``"1 month"``; by default 100 steps.
    site, series
        The runs to predict. By default all.
    depths
        For layered outputs, the edges of depth intervals in cm.
    totals
        Whether to give each output as its total between the times.
    draws
        How many posterior draws to use.
    """

    outputs: Several[str] | None = None
    times: Annotated[list[Time], Field(min_length=1, max_length=MAX_TIMES)] | None = None
    first: Time | None = Field(None, alias="from")
    until: Time | None = None
    every: Interval | None = None
    site: Several[str] | None = None
    series: Several[str] | None = None
    depths: Annotated[list[Number], Field(min_length=2)] | None = None
    totals: StrictBool = False
    draws: Count | None = None

    def model_post_init(self, context: Any) -> None:
        if self.times is not None and self.is_regular:
            raise ValueError("Give either times, or from, until and every.")

    @property
    def is_regular(self) -> bool:
        return (self.first, self.until, self.every) != (None, None, None)


class Quantity(Options):
    """``[quantities.NAME]``: one number from each fit, sweep settings included.

    Attributes
    ----------
    output, time
        An output or an expression, such as ``"1 - S / S0"``, and when to take it.
    site, series
        The run, where there is a choice.
    depths
        For a layered output, the top and bottom in cm.
    """

    output: str
    time: Time
    site: str | None = None
    series: str | None = None
    depths: Annotated[list[Number], Field(min_length=2, max_length=2)] | None = None


class Outline(Options):
    """The top level of a study file. Tables are checked one by one, to find all their faults."""

    name: str | None = None
    title: str | None = None
    description: str = ""
    models: dict[str, Any] = {}
    sampling: dict[str, Any] = {}
    sweep: Several[Annotated[dict[str, Values], Field(min_length=1)]] = []
    projection: dict[str, Any] | None = None
    scenarios: dict[str, Any] = {}
    quantities: dict[str, Any] = {}
    analyses: dict[str, Any] = {}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise StudyError(f"{path} is not a TOML file in UTF-8: {error}.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise StudyError(f"{path} is not a TOML file: {error}.{_quoted(text, error)}") from None


def _quoted(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Show the faulty line, with what cannot be seen in it spelt out."""
    place = re.search(r"at line (\d+)", str(error))
    if not place:
        return ""
    line = text.split("\n")[int(place[1]) - 1][:120]
    shown = "".join(c if c.isprintable() else f"<{unicodedata.name(c, repr(c))}>" for c in line)
    advice = "\nPut text with a backslash in 'single quotes', or use / in paths." * ("\\" in line)
    return f" The line is:\n{shown}{advice}"


def parsed[T: Options](kind: type[T], given: Any, where: str, problems: Problems) -> T | None:
    """Validate what can be, noting the faults. An unknown key hides none of the others."""
    if not isinstance(given, Mapping):
        problems.add(f"{where} must be a table, as in [{where}], not {given!r}.")
        return None
    known = keys_of(kind)
    for key in (key for key in given if key not in known):
        problems.add(f"{where}: {unknown_name('key', key, known)}")
    with problems.noted():
        return kind.parse({key: given[key] for key in given if key in known}, where)
    return None


def keys_of(kind: type[Options]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items()]
