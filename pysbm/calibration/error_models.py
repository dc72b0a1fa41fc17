"""The error model of one stream: its parameters, density and random errors."""

import copy
import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import NDArray

from pysbm.calibration.dependence import Arma, Mask, chains_of, midpoints, sequences
from pysbm.calibration.error_settings import Settings, checked, merged
from pysbm.calibration.measurements import REPLICATE, RUN
from pysbm.calibration.noise import FAMILIES, POSITIVE, Laplace, RoundedLaplace, Values
from pysbm.calibration.priors import to_prior
from pysbm.errors import DataError, ModelError, Problems, check_keys
from pysbm.system.quantities import Parameter, Prior
from pysbm.tables import Clock, seasons
from pysbm.tables.clock import YEAR, to_dates
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed

SYSTEMATIC = "systematic"
_SIZES = ("sigma", "sigma_relative", "sigma_seasonal", "sigma_replicate")
_PARTIAL = r"partial_(ar|ma)_\d+"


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
    source
        The observed variable, after which a systematic factor is named.
    fixed
        The names of the parameters that are fixed.

    Attributes
    ----------
    in_stages
        Whether `fit` is to estimate the ARMA coefficients first, and then hold them fixed.
    """

    def __init__(
        self,
        rows: pd.DataFrame,
        pinned: Settings,
        chosen: Settings,
        name_of: Callable[[str], str],
        source: str,
        clock: Clock,
        fixed: Collection[str],
    ) -> None:
        settings = checked(merged(pinned, chosen))
        self.name_of, self._clock = name_of, clock
        self._rows = self._wanted = rows
        self.family = FAMILIES[settings.get("family", "normal")]()
        if settings.get("arma") and isinstance(self.family, Laplace):
            self.family = RoundedLaplace()
        self.proportional = settings.get("proportional", False)
        self.seasonal = settings.get("seasonal", False)
        self.relative, self.floor = settings.get("relative", False), settings.get("floor", 0.0)
        self.replicate_effects = settings.get("replicate_effects", False)
        self.systematic = settings.get(SYSTEMATIC) and settings.get("systematic_scale", "model")
        self.observed = rows["value"].to_numpy(float)
        # The sizes of errors are in the stream's first unit, whatever that of a row.
        units = rows["from_first"].to_numpy()
        self._units: Any = 1.0 if (units == 1).all() else units
        self._values = self.observed / self._units
        sd = self._known_sd(settings, chosen)
        self.known = np.nan_to_num(self._variance_of(sd, self.observed, np))
        self._has_sd = rows["sd"].notna().to_numpy() & (settings.get("sd") != "ignore")
        self.unknown = np.isnan(sd) | (settings.get("sd") == "plus")
        if self.seasonal and not self.unknown.any():
            raise ModelError("A seasonal error is an unknown one: add it with sd = 'plus'.")

        self.replicate = rows.groupby(REPLICATE, sort=False).ngroup().to_numpy()
        self.replicates = pd.MultiIndex.from_frame(rows[REPLICATE].drop_duplicates())
        if self.replicate_effects and len(self.replicates) < 2:
            raise ModelError("Replicate effects need more than one replicate.")
        self.in_stages = bool(settings.get("arma")) and settings.get("arma_fit") != "joint"
        self.chains = chains_of(rows, settings, self.family)
        if self.in_stages and isinstance(arma := self.chains, Arma):
            self.chains = replace(arma, given=any(name_of(name) in fixed for name in arma.names))

        self.size = _size(self._values)
        self.usual_effect = self.size if self.replicate_effects == "offset" else 0.5
        self._own = self._default_parameters()
        self._names = {name: name_of(name) for name in self._own}
        if self.systematic:
            shared = settings[SYSTEMATIC]
            self._names[SYSTEMATIC] = f"{SYSTEMATIC}_{source if shared is True else shared}"
        replaced = self.chains.partials if isinstance(self.chains, Arma) else {}
        check_keys("error parameter", chosen.get("priors", {}), self._own | replaced)
        others = [name for name in settings["priors"] if re.fullmatch(_PARTIAL, name)]
        possible = [*_SIZES, "rho", "nu", SYSTEMATIC, *others, *self._own]
        check_keys("error parameter", settings["priors"], dict.fromkeys(possible))
        self.stated = {self._names[name] for name in self._own.keys() & settings["priors"].keys()}
        for name in self._own.keys() & settings["priors"].keys():
            self._own[name] = replace(self._own[name], prior=to_prior(settings["priors"][name]))

    def _known_sd(self, settings: Settings, chosen: Settings) -> Floats:
        """Return the sd that the settings and the table state for each row, or NaN."""
        problems, rows = Problems(), self._rows
        sd = rows["sd"].to_numpy(float)
        if settings.get("sd") == "ignore":
            sd = np.full(len(rows), np.nan)
        if self.relative:
            if not np.isnan(sd).any():
                problems.add("Every row has an sd, so relative needs sd = 'ignore' to apply.")
            sd = np.where(np.isnan(sd), self._relative_sd(self.observed, np), sd)
        if chosen.get("sd") in ("known", "plus") and np.isnan(sd).all():
            problems.add(f"sd = {chosen['sd']!r} needs an sd column, and these rows have none.")
        if settings.get("sd") != "plus" and (sd == 0).any():
            advice = "Give relative a floor" if self.relative else "Leave it empty"
            problems.add(
                f"An sd of 0 claims a perfect measurement: {listed(rows.index[sd == 0], 5)}. "
                f"{advice}, or add an unknown error with sd = 'plus'.",
                kind=DataError,
            )
        if self.family.on_logs and (self.observed <= 0).any():
            problems.add(
                "Log-normal errors need positive values, unlike "
                f"{listed(rows.index[self.observed <= 0], 5)}. Choose another family.",
                kind=DataError,
            )
        grows = self.proportional or self.seasonal or self.systematic == "data"
        if self.family.on_logs and (grows or self.replicate_effects == "offset"):
            problems.add(
                "Log-normal errors are already in proportion to the value: drop 'proportional', "
                "'seasonal' and 'systematic_scale', and use replicate_effects = 'factor'."
            )
        problems.raise_all()
        return sd

    def _relative_sd(self, value: Any, xp: Any) -> Any:
        return xp.maximum(self.relative * xp.abs(value), self.floor * self._units)

    def _variance_of(self, sd: Any, value: Any, xp: Any) -> Any:
        return xp.log1p((sd / value) ** 2) if self.family.on_logs else sd**2

    def _relative_variance(self, expected: Any, xp: Any) -> Any:
        return self._variance_of(self._relative_sd(expected, xp), expected, xp)

    def _default_parameters(self) -> dict[str, Parameter]:
        def scale(size: float) -> Parameter:
            return Parameter(prior=Prior("HalfStudentT", nu=4, sigma=size), lower=POSITIVE)

        own = dict(self.family.parameters)
        if self.unknown.any():
            own["sigma"] = scale(1.0 if self.family.on_logs else self.size)
        if self.proportional:
            own["sigma_relative"] = scale(0.5)
        if self.seasonal:
            prior = Prior("LogNormal", mu=math.log(0.1), sigma=1)
            own["sigma_seasonal"] = Parameter(prior=prior, lower=POSITIVE)
        if self.replicate_effects:
            own["sigma_replicate"] = scale(self.usual_effect)
        if self.systematic:
            prior = Prior("LogUniform", lower=0.5, upper=2)
            own[SYSTEMATIC] = Parameter(prior=prior, lower=POSITIVE)
        return own | (self.chains.parameters if self.chains else {})

    @property
    def correlated(self) -> bool:
        return self.chains is not None

    @property
    def sequential(self) -> bool:
        """Whether a pointwise term is given the rows before it, and not all the others."""
        return isinstance(self.chains, Arma) or (self.correlated and not self.family.gaussian)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {self._names[name]: parameter for name, parameter in self._own.items()}

    @property
    def coefficients(self) -> list[str]:
        """The model's names for the parameters of an ARMA process."""
        names = self.chains.parameters if isinstance(self.chains, Arma) else {}
        return [self._names[name] for name in names]

    def stretches(self, kept: Mask) -> dict[str, float]:
        """Return how much wider each prior that the values scale is, given only these rows."""
        scaled = {
            "sigma": self.unknown.any() and not self.family.on_logs,
            "sigma_replicate": self.replicate_effects == "offset",
        }
        names = {self._names[name] for name, is_scaled in scaled.items() if is_scaled}
        stretch = _size(self._values[kept]) / self.size if kept.any() else 1.0
        return dict.fromkeys(sorted(names - self.stated), stretch)

    def picked(self, values: Values) -> dict[str, Any]:
        """Pick this stream's parameters from the model's, under their plain names."""
        return {name: values[full] for name, full in self._names.items()}

    def arrays(self, kept: Mask | None = None) -> dict[str, np.ndarray]:
        """Return the numbers that other values or other ``kept`` rows would change.

        A model holds them as data, so that neither needs compiling again.
        """
        kept = np.ones(len(self._rows), dtype=bool) if kept is None else kept
        arrays = {"known variance": self.known} if self.known.any() else {}
        if self.chains and self._wanted is self._rows:
            arrays |= self.chains.links(kept)
        return arrays | ({"season": self._climatology(kept)} if self.seasonal else {})

    def own(self, values: Values, kept: Mask | None = None) -> dict[str, Any]:
        """Return what densities and draws need: the stream's parameters and its ``arrays``."""
        return self.picked(values) | self.arrays(kept)

    def _climatology(self, kept: Mask) -> Floats:
        """Return the usual size of a run's values on each day. A run with none borrows all."""
        if not kept.any():
            raise DataError("A seasonal error needs some rows of its stream that are not held out.")
        dates, sizes = self._dates(self._rows[kept]), np.abs(self._values[kept])
        days = seasons.day_index(self._dates(self._wanted))
        usual = seasons.climatology(dates, sizes)[days]
        fitted = self._rows[kept].groupby(RUN).indices
        for key, places in self._wanted.groupby(RUN).indices.items():
            if (own := fitted.get(key)) is not None:
                usual[places] = seasons.climatology(dates[own], sizes[own])[days[places]]
        return usual

    def _dates(self, rows: pd.DataFrame) -> NDArray[np.datetime64]:
        axis = self._clock.model_to_axis(midpoints(rows))
        if self._clock.dated:
            return to_dates(axis)
        return to_dates(self._clock.axis_to_months(axis) / 12 % 1 * YEAR)

    def for_new(self, rows: pd.DataFrame) -> Self:
        """Return the errors of one new replicate in each run, measured in these rows."""
        new = copy.copy(self)
        # Where some rows lack an sd, sigma alone describes a measurement without one.
        partly = self.unknown.any() and not self.unknown.all()
        known = self.known if self.family.on_logs else self.known / self._units**2
        new.known, new._units = np.array(0.0 if partly or self.relative else known.mean()), 1.0
        new.unknown, new._wanted = np.array(self.unknown.any()), rows
        if self.chains:
            labels, times = sequences(rows, RUN)
            new.chains = replace(self.chains, labels=labels, times=times)
        return new

    def as_measured(self, expected: Any, own: Values) -> Any:
        """Return what is measured of the model's value, through any systematic error."""
        return expected / own[SYSTEMATIC] if self.systematic else expected

    def with_effects(self, expected: Any, effects: Any, xp: Any) -> Any:
        if self.replicate_effects == "offset":
            return expected + effects * self._units
        return expected * xp.exp(effects)

    def scale(self, expected: Any, own: Values, xp: Any) -> Any:
        """Return the scale of the errors; with ARMA errors, that of their innovations."""
        variance, unknown = own.get("known variance", 0.0), own.get("sigma", 0.0)
        if self.relative and self._wanted is not self._rows:
            variance = self._relative_variance(expected, xp)
        if self.seasonal:
            unknown = unknown + own["sigma_seasonal"] * own["season"]
        if np.ndim(self._units) and not self.family.on_logs:
            unknown = unknown * self._units
        if self.unknown.all() and not (self.known.any() or self.proportional or self.relative):
            scale = unknown
        else:
            if self.unknown.any():
                variance = unknown**2 * self.unknown.astype(float) + variance
            if self.proportional:
                variance = (own["sigma_relative"] * expected) ** 2 + variance
            scale = xp.sqrt(variance)
        return scale / own[SYSTEMATIC] if self.systematic == "data" else scale

    def variance(self, expected: Floats, own: Values) -> Floats:
        scale = self.scale(expected, own, np)
        scale = scale * np.sqrt(self.chains.variance(own)) if self.chains else scale
        return self.family.variance(expected, scale, own)

    def log_density(self, value: Any, expected: Any, own: Values) -> Any:
        """Return one term per row, given earlier rows. The terms add up to the joint density."""
        z, log_scale = self._standardised(value, expected, own)
        if self.chains:
            z, narrowing = self.chains.given_the_past(z, own)
            log_scale = log_scale + narrowing
        return self._terms(z, log_scale, own)

    def pointwise(self, expected: Any, own: Values, kept: Mask) -> Any:
        """Return each row's density given the other kept rows, or else given those before it."""
        value = pt.as_tensor(self.observed)
        if self.sequential or self.chains is None:
            return self.log_density(value, expected, own)
        z, log_scale = self._standardised(value, expected, own)
        z, narrowing = self.chains.given_both_sides(z, own["rho"], kept)
        return self._terms(z, log_scale + narrowing, own)

    def _standardised(self, value: Any, expected: Any, own: Values) -> tuple[Any, Any]:
        scale = self.scale(expected, own, pt)
        # The density of data that have been rescaled leaves the factor out.
        log_scale = pt.log(scale * own[SYSTEMATIC] if self.systematic == "data" else scale)
        if self.family.on_logs:
            value, expected = pt.log(value), pt.log(expected)
            log_scale = log_scale + value
        return (value - expected) / scale, log_scale

    def _terms(self, z: Any, log_scale: Any, own: Values) -> Any:
        terms = self.family.log_density(z, own) - log_scale
        # A failed solve leaves NaN here, which some samplers would accept.
        return pt.where(terms < math.inf, terms, -math.inf)

    def draw(self, rng: np.random.Generator, expected: Floats, own: Values) -> Floats:
        """Add errors to expected values, with rows along the last axis."""
        errors = self.family.draw(rng, expected.shape, own)
        if self.chains:
            errors = self.chains.correlate(errors, own)
        errors *= self.scale(expected, own, np)
        return expected * np.exp(errors) if self.family.on_logs else expected + errors

    def replicated(
        self, rng: np.random.Generator, expected: Floats, values: Values, kept: Mask
    ) -> Floats:
        """Measure the rows again. A relative error of one held out must not know its value."""
        own = self.own(values, kept)
        if self.relative and not kept.all():
            unseen = self._relative_variance(expected, np)
            own["known variance"] = np.where(kept | self._has_sd, self.known, unseen)
        return self.draw(rng, expected, own)


def _size(values: Floats) -> float:
    return max(float(values.std()), 0.1 * (float(np.abs(values).mean()) or 1.0))
