"""The evidence of a model: the probability density that it gives to the data."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pysbm.calibration.results import checked_count
from pysbm.calibration.stages import settled
from pysbm.comparison.bridge import FEWEST_EFFECTIVE, Estimate, log_constant, log_mean
from pysbm.comparison.calibrated import Calibrated, at_points, can_bridge
from pysbm.comparison.pointwise import observed_values, seed_of
from pysbm.comparison.prior_draws import allowed_share, possible_points, require_proper
from pysbm.diagnostics import FitWarning, diagnose
from pysbm.errors import FitError, unknown_name
from pysbm.tables import Data
from pysbm.tables.forcing import Floats

METHODS = ("bridge", "prior", "harmonic")
_PAPER_DRAWS = 1000
_FEWEST_DRAWS = 40
# With fewer effective draws, the formula gives about 1 however wrong the estimate is.
_FEWEST_FOR_ERROR = 10


@dataclass(frozen=True, eq=False)
class Evidence:
    """An estimate of a model's evidence, or marginal likelihood.

    Attributes
    ----------
    log_evidence, se
        The natural logarithm, and its Monte Carlo standard error. The harmonic mean has none,
        nor has an estimate from under ten effective draws.
    ess
        How many draws the estimate rests on, in effect.
    runs, failed
        The model runs made besides those of a fit, and those in which the data were impossible,
        as when a solve fails. They count as a likelihood of zero.
    problem
        Why the estimate should not be trusted; empty if it can be.
    observed
        The values that it is the evidence of, by observation.
    """

    log_evidence: float
    se: float
    method: str
    ess: float
    runs: int
    failed: int
    problem: str
    observed: Any

    @property
    def reliable(self) -> bool:
        return not self.problem

    def __repr__(self) -> str:
        error = f" ± {self.se:.3f}" if np.isfinite(self.se) else ""
        doubt = "" if self.reliable else ", unreliable"
        basis = f"{self.method}, {self.ess:,.0f} effective draws{doubt}"
        return f"<Evidence: log {self.log_evidence:.3f}{error} ({basis})>"


def evidence(
    subject: pm.Model | xr.DataTree,
    model: pm.Model | None = None,
    *,
    method: Literal["bridge", "prior", "harmonic"] = "bridge",
    second: Data | Mapping[str, Any] | None = None,
    random_seed: int | None = None,
    **sampling: Any,
) -> Evidence:
    """Estimate the probability density of the data under a model, its parameters integrated out.

    Parameters
    ----------
    subject
        A fit, or a model, which is then fitted.
    model
        The model that was sampled, for a fit that carries no recipe.
    method
        ``"bridge"`` bridges between the posterior and a normal distribution like it. The others
        are those of van Oijen et al. 2011 (Agric. For. Meteorol. 151, 1609), which fail for
        informative data: the mean likelihood over ``draws=1000`` draws from the ``"prior"``, and
        the ``"harmonic"`` mean over the posterior.
    second
        Return instead the evidence of a second data set, after calibration on the first. Either
        more ``Data``, or a selection of the model's rows, such as ``{"year": [2002, 2003]}``.
    random_seed
        For a fit, the default depends on its draws alone.
    **sampling
        Options of `pysbm.fit`, for any fit that has to be made.

    Examples
    --------
    >>> evidence(awb(pysbm.datasets.warming())).log_evidence  # doctest: +SKIP
    """
    if method not in METHODS:
        raise FitError(unknown_name("method", method, METHODS))
    if second is not None:
        result = _of_second(subject, model, method, second, random_seed, sampling)
    elif method == "prior":
        count = checked_count(sampling.pop("draws", _PAPER_DRAWS))
        _refuse_unused(sampling)
        if isinstance(subject, pm.Model) and model is None:
            subject = settled(subject, random_seed or 0)
        else:
            calibrated = Calibrated.of(subject, model)
            subject = calibrated.model
            random_seed = seed_of(calibrated.fit) if random_seed is None else random_seed
        result = _from_prior(subject, count, random_seed)
    else:
        if isinstance(subject, pm.Model):
            require_proper(subject)
        else:
            _refuse_unused(sampling)
        calibrated = Calibrated.of(subject, model, random_seed=random_seed, **sampling)
        rng = np.random.default_rng(seed_of(calibrated.fit) if random_seed is None else random_seed)
        result = _bridged(calibrated, rng) if method == "bridge" else _harmonic(calibrated)
    if result.problem:
        warnings.warn(result.problem, FitWarning, stacklevel=2)
    return result


def _refuse_unused(sampling: Mapping[str, Any]) -> None:
    if sampling:
        raise FitError(f"No fit has to be made, so {', '.join(sampling)} would have no effect.")


def _bridged(calibrated: Calibrated, rng: np.random.Generator) -> Evidence:
    model, diagnosis = calibrated.model, diagnose(calibrated.fit)
    require_proper(model)
    if model.discrete_value_vars:
        raise FitError("Bridge sampling needs continuous unknowns. Try method='prior'.")
    if diagnosis.draws < _FEWEST_DRAWS:
        raise FitError(f"The evidence needs chains of {_FEWEST_DRAWS} draws or more.")
    function, seen = at_points(model, [model.logp()]), []

    def log_density(points: Floats) -> Floats:
        seen.append(function(points)[0])
        return seen[-1]

    estimate = log_constant(
        log_density,
        calibrated.points,
        rng,
        exact=can_bridge(diagnosis),
        wanted=calibrated.wanted_error,
    )
    share = allowed_share(model, rng)
    estimate = Estimate(estimate.value - share.value, np.hypot(estimate.se, share.se), estimate.ess)
    problem = _too_few(estimate, "Fit with more draws.")
    if not diagnosis.converged:
        problem = "The fit has not converged, so its evidence may be wrong."
    return _result(
        estimate,
        "bridge",
        _counts(np.concatenate(seen, axis=None)),
        problem,
        observed_values(model),
    )


def _from_prior(model: pm.Model, count: int, random_seed: int | None) -> Evidence:
    require_proper(model)
    points = possible_points(model, count, np.random.default_rng(random_seed))
    (values,) = at_points(model, [model.datalogp])(points)
    estimate = log_mean(values)
    problem = _too_few(estimate, "Use method='bridge'.")
    return _result(estimate, "prior", _counts(values), problem, observed_values(model))


def _harmonic(calibrated: Calibrated) -> Evidence:
    (values,) = at_points(calibrated.model, [calibrated.model.datalogp])(calibrated.points)
    inverse = log_mean(-values)
    problem = (
        f"The harmonic mean rests on {inverse.ess:,.1f} effective draws of {values.size:,}, and is"
        " usually too high however many there are. Use method='bridge'."
    )
    estimate = Estimate(-inverse.value, np.nan, inverse.ess)
    return _result(
        estimate, "harmonic", _counts(values), problem, observed_values(calibrated.model)
    )


def _of_second(
    subject: Any, model: Any, method: str, second: Any, random_seed: int | None, sampling: Any
) -> Evidence:
    from pysbm.comparison.cross_validation import cross_validate
    from pysbm.comparison.folds import Fold, Layout
    from pysbm.comparison.second_data import joined

    if method == "harmonic":
        raise FitError("The harmonic mean has no form for a second data set. Use 'bridge'.")
    if isinstance(second, Data):
        subject, test = joined(subject if model is None else model, second)
        model = None
    calibrated = Calibrated.of(subject, model, random_seed=random_seed, **sampling)
    if not isinstance(second, Data):
        test = Layout.of(calibrated.fit).selected(second)
    result = cross_validate(
        calibrated.fit,
        [Fold("second", test)],
        model=calibrated.given_model,
        random_seed=random_seed,
        **sampling,
    )
    fold, prefix = result.folds.iloc[0], "plain_" * (method == "prior")
    estimate = Estimate(*(float(fold[prefix + name]) for name in ("elpd", "mcse", "ess")))
    problem = _too_few(estimate, "Use method='bridge'." if prefix else "Fit with more draws.")
    if not fold["converged"]:
        problem = "A fit has not converged, so the evidence may be wrong."
    counts = int(fold["runs"]), int(fold["failed"])
    return _result(estimate, method, counts, problem, result.pointwise["value"])


def _counts(densities: Floats) -> tuple[int, int]:
    return densities.size, int(np.isinf(densities).sum())


def _result(
    estimate: Estimate, method: str, counts: tuple[int, int], problem: str, observed: Any
) -> Evidence:
    value, se, ess = map(float, estimate)
    se = se if ess >= _FEWEST_FOR_ERROR else np.nan
    return Evidence(value, se, method, ess, *counts, problem, observed)


def _too_few(estimate: Estimate, advice: str) -> str:
    if estimate.ess >= FEWEST_EFFECTIVE:
        return ""
    return (
        f"The evidence rests on only {estimate.ess:.1f} effective draws, so it may be far off."
        f" {advice}"
    )
