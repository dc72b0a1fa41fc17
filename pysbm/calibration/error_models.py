"""The error model of one stream: its settings, parameters, density and random errors."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import sympy
from numpy.typing import NDArray

from pysbm.calibration.noise import FAMILIES, POSITIVE, Chains, Values, given_the_past
from pysbm.calibration.priors import to_prior
from pysbm.errors import DataError, ModelError, Problems, check_keys, unknown_name
from pysbm.system.quantities import Parameter, Prior
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed

# A stream with this many distinct times has autocorrelated errors unless told otherwise.
LONG_SERIES = 50
REPLICATE = ["site", "series", "replicate"]
_CHOICES: dict[str, tuple] = {
    "family": tuple(FAMILIES),
    "sd": ("known", "plus", "ignore"),
    "autocorrelation": (True, False),
    "proportional": (True, False),
    "replicate_effects": ("offset", "factor", False),
}
_SETTINGS = (*_CHOICES, "priors")


def settings_by_stream(errors: Any, variables: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Split ``errors=`` into the settings for all streams and those for each, and merge them."""
    variables = list(variables)
    errors = _as_table(errors)
    check_keys("error setting or variable", errors, [*_SETTINGS, *variables])
    own = {
        name: _as_table(value)
        for name, value in errors.items()
        if name in variables and (name not in _SETTINGS or isinstance(value, Mapping))
    }
    for settings in own.values():
        check_keys("error setting", settings, _SETTINGS)
    common = {key: value for key, value in errors.items() if key not in own}
    return {name: _merged(common, own.get(name, {})) for name in variables}


def _as_table(settings: Any) -> Any:
    return {"family": settings} if isinstance(settings, str) else settings


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    if not all(isinstance(settings.get("priors", {}), Mapping) for settings in (base, over)):
        raise ModelError("The priors of an error model are a table, such as {'sigma': ...}.")
    return {**base, **over, "priors": {**base.get("priors", {}), **over.get("priors", {})}}


def _checked(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    check_keys("error setting", settings, _SETTINGS)
    if wrong := [
        unknown_name(f"value for {key}", settings[key], choices)
        for key, choices in _CHOICES.items()
        if key in settings and settings[key] not in choices
    ]:
        raise ModelError(*wrong)
    return settings


class ErrorModel:
    """How the observations of one stream scatter about their expected values.

    Parameters
    ----------
    rows
        The scored rows, with the model times ``begin`` and ``at``.
    pinned, chosen
        The stream's own settings, and those that override them.
    name_of
        Gives the model's name for a parameter such as ``sigma``.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        pinned: Mapping[str, Any],
        chosen: Mapping[str, Any],
        name_of: Callable[[str], str],
    ) -> None:
        settings = _checked(_merged(pinned, chosen))
        self.name_of = name_of
        self.family = FAMILIES[settings.get("family", "normal")]()
        self.proportional = settings.get("proportional", False)
        self.replicate_effects = settings.get("replicate_effects", False)
        self.observed = rows["value"].to_numpy(float)
        sd = rows["sd"].to_numpy(float)
        self._check(rows, sd, settings, chosen)
        if settings.get("sd") == "ignore":
            sd = np.full(len(rows), np.nan)
        variance = np.log1p((sd / self.observed) ** 2) if self.family.on_logs else sd**2
        self.known = np.nan_to_num(variance)
        self.unknown = np.isnan(sd) | (settings.get("sd") == "plus")

        self.replicate, self.replicates = pd.factorize(pd.MultiIndex.from_frame(rows[REPLICATE]))
        times = _midpoints(rows)
        gaps = Chains(self.replicate, times).gaps()
        long_series = len(np.unique(times)) >= LONG_SERIES and len(gaps) > 0
        self.correlated = settings.get("autocorrelation", long_series)
        if self.correlated and not len(gaps):
            raise ModelError("Autocorrelation needs a replicate with more than one time.")
        self.spacing = float(np.median(gaps)) if len(gaps) else 1.0
        self.chains = self.chains_of(rows, self.replicate)
        if self.replicate_effects and len(self.replicates) < 2:
            raise ModelError("Replicate effects need more than one replicate.")

        magnitude = float(np.abs(self.observed).mean()) or 1.0
        self.size = max(float(self.observed.std()), 0.1 * magnitude)
        self.usual_effect = self.size if self.replicate_effects == "offset" else 0.5
        self._own = self._default_parameters()
        check_keys("error parameter", chosen.get("priors", {}), self._own)
        possible = ["sigma", "sigma_relative", "sigma_replicate", "rho", "nu", *self._own]
        check_keys("error parameter", settings["priors"], dict.fromkeys(possible))
        for name in self._own.keys() & settings["priors"].keys():
            self._own[name] = replace(self._own[name], prior=to_prior(settings["priors"][name]))

    def _check(
        self, rows: pd.DataFrame, sd: Floats, settings: Mapping[str, Any], chosen: Mapping[str, Any]
    ) -> None:
        problems = Problems()
        if chosen.get("sd") in ("known", "plus") and np.isnan(sd).all():
            problems.add(f"sd = {chosen['sd']!r} needs an sd column, and these rows have none.")
        if settings.get("sd", "known") == "known" and (sd == 0).any():
            problems.add(
                f"An sd of 0 claims a perfect measurement: {listed(rows.index[sd == 0], 5)}. "
                "Leave it empty, or add an unknown error with sd = 'plus'.",
                kind=DataError,
            )
        if self.family.on_logs and (self.observed <= 0).any():
            problems.add(
                "Log-normal errors need positive values, unlike "
                f"{listed(rows.index[self.observed <= 0], 5)}. Choose another family.",
                kind=DataError,
            )
        if self.family.on_logs and (self.proportional or self.replicate_effects == "offset"):
            problems.add(
                "Log-normal errors are already in proportion to the value: "
                "drop 'proportional', and use replicate_effects = 'factor'."
            )
        problems.raise_all()

    def _default_parameters(self) -> dict[str, Parameter]:
        def scale(size: float) -> Parameter:
            return Parameter(prior=Prior("HalfStudentT", nu=4, sigma=size), lower=POSITIVE)

        own = dict(self.family.parameters)
        if self.unknown.any():
            own["sigma"] = scale(1.0 if self.family.on_logs else self.size)
        if self.proportional:
            own["sigma_relative"] = scale(0.5)
        if self.replicate_effects:
            own["sigma_replicate"] = scale(self.usual_effect)
        if self.correlated:
            # A correlation near 1 lets the errors explain any trend, so the prior vanishes there.
            prior = Prior("Beta", alpha=1, beta=3)
            own["rho"] = Parameter(prior=prior, lower=POSITIVE, upper=(sympy.Integer(1),))
        return own

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {self.name_of(name): parameter for name, parameter in self._own.items()}

    @property
    def plain_names(self) -> list[str]:
        return list(self._own)

    def own(self, values: Values) -> dict[str, Any]:
        """Pick this stream's parameters from the model's, under their plain names."""
        return {name: values[self.name_of(name)] for name in self._own}

    def chains_of(self, rows: pd.DataFrame, labels: NDArray[np.int64]) -> Chains:
        return Chains(labels, _midpoints(rows) / self.spacing)

    def with_effects(self, expected: Any, effects: Any, xp: Any) -> Any:
        if self.replicate_effects == "offset":
            return expected + effects
        return expected * xp.exp(effects)

    def scale(self, expected: Any, own: Values, xp: Any, *, new: bool = False) -> Any:
        """Return the scale of the observed rows' errors, or of ``new`` measurements like them."""
        known, unknown = self.known, self.unknown
        if new:
            # Where some rows lack an sd, sigma alone describes a measurement without one.
            partly = unknown.any() and not unknown.all()
            known, unknown = np.array(0.0 if partly else known.mean()), np.array(unknown.any())
        if unknown.all() and not known.any() and not self.proportional:
            return own["sigma"]
        variance = known
        if unknown.any():
            variance = own["sigma"] ** 2 * unknown.astype(float) + variance
        if self.proportional:
            variance = (own["sigma_relative"] * expected) ** 2 + variance
        return xp.sqrt(variance)

    def log_density(self, value: Any, expected: Any, own: Values, links: Sequence[Any]) -> Any:
        """Return one term per row, given earlier rows. The terms add up to the joint density."""
        return self._terms(value, expected, own, lambda z: given_the_past(z, own["rho"], *links))

    def pointwise(self, expected: Any, own: Values, kept: NDArray[np.bool_]) -> Any:
        """Return each row's density given the other kept rows, or else given those before it."""
        value = pt.as_tensor(self.observed)
        if not self.family.gaussian:
            return self.log_density(value, expected, own, self.chains.links(kept))
        return self._terms(
            value, expected, own, lambda z: self.chains.given_both_sides(z, own["rho"], kept)
        )

    def _terms(self, value: Any, expected: Any, own: Values, condition: Callable) -> Any:
        scale = self.scale(expected, own, pt)
        log_scale = pt.log(scale)
        if self.family.on_logs:
            value, expected = pt.log(value), pt.log(expected)
            log_scale = log_scale + value
        z = (value - expected) / scale
        if self.correlated:
            z, narrowing = condition(z)
            log_scale = log_scale + narrowing
        terms = self.family.log_density(z, own) - log_scale
        # A failed solve leaves NaN here, which some samplers would accept.
        return pt.where(terms < math.inf, terms, -math.inf)

    def draw(
        self, rng: np.random.Generator, expected: Floats, own: Values, new: Chains | None = None
    ) -> Floats:
        """Add errors to expected values of the observed rows, or of ``new`` ones."""
        errors = self.family.draw(rng, expected.shape, own)
        if self.correlated:
            errors = (new or self.chains).correlate(errors, own["rho"])
        errors *= self.scale(expected, own, np, new=new is not None)
        return expected * np.exp(errors) if self.family.on_logs else expected + errors


def _midpoints(rows: pd.DataFrame) -> Floats:
    return (rows["begin"].to_numpy(float) + rows["at"].to_numpy(float)) / 2
