"""A calibration as plain data, from which its PyMC model can be built again."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import NDArray

from pysbm.caches.guards import guard_pytensor
from pysbm.calibration.defaults import with_defaults
from pysbm.calibration.factory import assemble
from pysbm.calibration.plan import Plan
from pysbm.calibration.priors import to_prior
from pysbm.calibration.simulator import Simulator
from pysbm.errors import FitError, ModelError, Problems
from pysbm.outside.simulator import KIND, OutsideSimulator
from pysbm.solvers import SystemSimulator, regrid
from pysbm.system.quantities import BundledFunction, Prior
from pysbm.tables import Data
from pysbm.tables.problems import listed

_SETTINGS = ("priors", "fixed", "vary", "errors", "initial")
_SIMULATORS: dict[str | None, Any] = {None: SystemSimulator, KIND: OutsideSimulator}
guard_pytensor()


def build_model(
    simulator: Simulator,
    data: Data,
    *,
    priors: Mapping[str, Any] | None = None,
    fixed: Mapping[str, float] | None = None,
    vary: Mapping[str, Any] | None = None,
    errors: Mapping[str, Any] | str | None = None,
    initial: Mapping[str, Any] | str | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> pm.Model:
    """Return the PyMC model that calibrates a simulator against data. Nothing is compiled.

    Parameters
    ----------
    priors
        Per parameter, such as ``pm.LogNormal.dist(-2, 1)``. A parameter is sampled if it has a
        prior, here or in the model, and is not fixed. Priors are truncated to the bounds.
    fixed
        Per parameter, its value.
    vary
        Per parameter, what it varies by: ``"site"``, ``("site", "year")``, ``"region/site"``, or
        ``{"by": "site", "covariates": ["clay"]}``.
    errors
        Settings of the error model, for all streams or per variable, such as
        ``{"family": "lognormal"}``.
    initial
        Starting pools, such as ``{"C": 50}``, ``{"total": "carbon"}`` or ``"steady"``. By default
        the model's own, or else the steady state.
    defaults
        The model's own ``vary``, ``errors`` and ``initial``, which those above override.

    Raises
    ------
    PysbmError
        Listing all the problems that were found.
    """
    if not isinstance(data, Data):
        raise ModelError(f"Expected a pysbm.Data, not a {type(data).__name__}: try Data(table).")
    given = zip(_SETTINGS, (priors, fixed, vary, errors, initial), strict=True)
    settings: dict[str, Any] = {name: value for name, value in given if value is not None}
    data, settings = with_defaults(defaults or {}, simulator, data, settings)
    return Recipe(simulator, data, **settings).build()


@dataclass(frozen=True, eq=False)
class Recipe:
    """The simulator, data and settings of ``build_model``, the settings as JSON data.

    Attributes
    ----------
    held_out
        Observations that the model predicts but is not fitted to. They scale no default prior.
    estimated
        The ARMA parameters that `fit` estimates first and then holds fixed, if that is settled.
        Their values in ``fixed`` come from an earlier fit, and the next one estimates them anew.
    """

    simulator: Simulator
    data: Data
    priors: Mapping[str, Any] = field(default_factory=dict)
    fixed: Mapping[str, float] = field(default_factory=dict)
    vary: Mapping[str, Any] = field(default_factory=dict)
    errors: Mapping[str, Any] | str = field(default_factory=dict)
    initial: Mapping[str, Any] | str = field(default_factory=dict)
    held_out: tuple[str, ...] = ()
    estimated: Sequence[str] | None = None

    def __post_init__(self) -> None:
        problems = Problems()
        for name in _SETTINGS:
            given = getattr(self, name)
            if name not in ("errors", "initial") and not isinstance(given, Mapping):
                problems.add(f"{name} maps names of parameters to settings, unlike {given!r}.")
            object.__setattr__(self, name, _plain(given, name, problems))
        object.__setattr__(self, "held_out", tuple(self.held_out))
        problems.raise_all()

    @cached_property
    def plan(self) -> Plan:
        return self._whole.fitted_to(self.kept) if self.held_out else self._whole

    @cached_property
    def _whole(self) -> Plan:
        return Plan(self.simulator, self.data, *(getattr(self, name) for name in _SETTINGS))

    @property
    def in_stages(self) -> list[str]:
        """The parameters that `fit` takes from the residuals of a first stage."""
        if self.estimated is not None:
            return list(self.estimated)
        streams = (errors for errors in self.plan.errors.values() if errors.in_stages)
        return [
            name for errors in streams for name in errors.coefficients if name not in self.fixed
        ]

    @property
    def observations(self) -> pd.DataFrame:
        """The scored rows, held-out ones included. A cumulative series appears as increments."""
        return self.plan.rows.drop(columns=["begin", "at", "scale", "offset", "from_first"])

    @property
    def kept(self) -> NDArray[np.bool_]:
        """Which of ``observations`` are fitted to."""
        identities = self._whole.rows.index
        if unknown := [name for name in self.held_out if name not in identities]:
            raise ModelError(f"Cannot hold out {listed(unknown, 5)}: no such row is scored.")
        return ~identities.isin(self.held_out)

    @property
    def correlated(self) -> bool:
        """Whether any stream has autocorrelated errors."""
        return any(errors.correlated for errors in self.plan.errors.values())

    def replace(self, **changes: Any) -> Self:
        changed = replace(self, **changes)
        if changes.keys() <= {"held_out", "estimated"}:
            vars(changed)["_whole"] = self._whole
        return changed

    def build(self) -> pm.Model:
        model, population = assemble(self.plan, self.kept)
        model.calibration = Calibration(self, population, _terms(model))
        return model

    def to_json(self) -> str:
        settings = {name: getattr(self, name) for name in (*_SETTINGS, "held_out")}
        settings |= {} if self.estimated is None else {"estimated": self.estimated}
        parts = {"simulator": self.simulator.to_dict(), "data": self.data.to_dict()}
        code = {"prepared": self._prepared_digest()} if self._prepared_by_user else {}
        return json.dumps(parts | settings | code, separators=(",", ":"))

    @property
    def holds_code(self) -> bool:
        """Whether it needs more than its text: an outside program, or a user's prepared drivers."""
        return bool(getattr(self.simulator, "holds_code", False) or self._prepared_by_user)

    @property
    def _prepared_by_user(self) -> list[str]:
        """The prepared drivers whose code no file can name."""
        system = getattr(self.simulator, "system", None)
        functions = {name: p.function for name, p in system.preparations.items()} if system else {}
        return [name for name, f in functions.items() if not isinstance(f, BundledFunction)]

    def _prepared_digest(self) -> str:
        """Identify the code of prepared drivers by what it makes of the fitted ones."""
        digest, forcings = hashlib.sha256(), self.plan.forcings
        for forcing in filter(None, (*forcings.runs.values(), *forcings.spinups.values())):
            drivers = regrid.prepared(vars(self.simulator)["system"], forcing).drivers
            for name in self._prepared_by_user:
                digest.update(drivers[name].tobytes())
        return digest.hexdigest()

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            stored = json.loads(text)
            stored.pop("prepared", None)
            described = stored.pop("simulator")
            simulator = _SIMULATORS[described.get("kind")].from_dict(described)
            return cls(simulator, Data.from_dict(stored.pop("data")), **stored)
        except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
            raise FitError(f"The recipe of this fit is damaged: {error!r}.") from error


@dataclass(frozen=True, eq=False)
class Calibration:
    """What a model remembers of its making: also each parameter's graph, and its own terms."""

    recipe: Recipe
    population: Mapping[str, Any]
    terms: tuple[str, ...]


def recipe_of(model_or_fit: Any) -> Recipe | None:
    """Return the recipe of a model or fit. One that was built or extended by hand has none."""
    if isinstance(model_or_fit, pm.Model):
        made = getattr(model_or_fit, "calibration", None)
        return made.recipe if made and made.terms == _terms(model_or_fit) else None
    if not (text := getattr(model_or_fit, "attrs", {}).get("recipe")):
        return None
    live = getattr(model_or_fit, "encoding", {}).get("recipe")
    return live.recipe if live else _read(text)


def give_recipe(fit: xr.DataTree, recipe: Recipe) -> None:
    """Store a recipe in a fit. Any code goes in its ``encoding``, which no file ever holds."""
    fit.attrs["recipe"] = recipe.to_json()
    fit.encoding = {"recipe": _Live(recipe)} if recipe.holds_code else {}


@dataclass(frozen=True, eq=False)
class _Live:
    """A recipe with its code, which follows a fit to its copies and to other processes."""

    recipe: Recipe

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _revived, (cloudpickle.dumps(replace(self.recipe)),)


def _revived(recipe: bytes) -> _Live:
    return _Live(cloudpickle.loads(recipe))


def attach(fit: xr.DataTree, model: Any) -> None:
    """Give a loaded fit the code of its model: an outside program, or prepared drivers."""
    stored = required_recipe(fit)
    was = json.loads(fit.attrs["recipe"])
    if callable(getattr(model, "simulator", None)):
        model = model.simulator(was["simulator"].get("solver", "auto"))
    if not isinstance(model, SystemSimulator):
        raise FitError(
            f"simulator is a SoilModel or an OutsideModel, not a {type(model).__name__}."
        )
    recipe = stored.replace(simulator=model)
    is_same = json.loads(json.dumps(model.to_dict()))["system"] == was["simulator"]["system"]
    if not is_same or json.loads(recipe.to_json()).get("prepared") != was.get("prepared"):
        raise FitError(
            f"{model.name} is not defined as {stored.simulator.name} was when it was fitted."
            " Give that model, or fit again."
        )
    give_recipe(fit, recipe)


def required_recipe(model_or_fit: Any) -> Recipe:
    recipe = recipe_of(model_or_fit)
    if recipe is None:
        raise FitError(
            "This needs a model made by calling a SoilModel on data, or a fit of one from "
            "pysbm.fit. After pm.sample, use pysbm.calibration.adopt(tree, model)."
        )
    return recipe


_read = lru_cache(maxsize=4)(Recipe.from_json)


def _terms(model: pm.Model) -> tuple[str, ...]:
    return tuple(variable.name for variable in (*model.basic_RVs, *model.potentials))


def _plain(value: Any, where: str, problems: Problems) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item, f"{where}[{key!r}]", problems) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, problems) for item in value]
    if isinstance(value, Prior) or hasattr(value, "owner"):
        with problems.noted(where):
            return to_prior(value).to_dict()
    return value.item() if isinstance(value, np.generic) else value
