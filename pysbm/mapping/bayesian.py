"""Fitting the Bayesian 3D model, and its predictions in closed form."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy import stats

from pysbm import calibration, skill
from pysbm.calibration.draws import evaluate_draws, flat_draws
from pysbm.diagnostics import FitWarning, diagnose
from pysbm.errors import DataError
from pysbm.mapping.bayesian_model import (
    COEFFICIENTS,
    Features,
    Marginal,
    depth_basis,
    marginal,
    noise_terms,
    noise_variance,
)
from pysbm.mapping.depth import WEIGHTS, nodes
from pysbm.mapping.survey import FEWEST
from pysbm.mapping.tiles import Sums
from pysbm.mapping.workflows import Lessons, stock_factor
from pysbm.profiles.carbon import KG_PER_CM
from pysbm.tables.forcing import Floats

_MAP = {"draws": 300, "tune": 150, "target_accept": 0.8}
_FOLD = {"method": "laplace", "chains": 1, "draws": 25, "starts": 1}
_DRAWS_USED = 64


@dataclass(frozen=True)
class _Posterior:
    """One property's moments, over the posterior of the unknowns as well."""

    typical: Floats
    mean: Floats
    covariance: Floats
    own: Floats
    sigma: Floats
    trends: Floats

    @classmethod
    def of(cls, built: Marginal, fit: xr.DataTree) -> "_Posterior":
        posterior = fit["posterior"].to_dataset()
        draws = {rv.name: flat_draws(posterior, rv.name) for rv in built.model.free_RVs}
        step = -(-len(draws["sigma"]) // _DRAWS_USED)
        few = {built.model[name]: values[::step] for name, values in draws.items()}
        means, covariances, own = evaluate_draws(built.moments, few)
        covariance = covariances.mean(axis=0) + np.cov(means.T, ddof=0)
        mean = means.mean(axis=0).reshape(COEFFICIENTS, -1)
        noise = (draws["sigma"], draws["sigma_trends"])
        return cls(built.typical, mean, covariance, own.mean(axis=0), *noise)


class Bayesian:
    """The model of carbon and that of bulk density. ``fits`` holds their posteriors.

    With no ``sampling`` it is a quick fit, for a fold.
    """

    def __init__(
        self, lessons: Lessons, waves: int, sampling: Mapping[str, Any] | None, workers: int | None
    ) -> None:
        self.survey = survey = lessons.survey
        self.rows = rows = lessons.rows
        self.fits, self.posteriors = {}, {}
        self.features = Features.of(survey.features[:, rows], survey.covariates.grid, waves)
        design = self.features(survey.features, survey.x, survey.y)
        # Soil far below the map would bend the curves to no purpose.
        cut, carbon = min(1.5 * survey.depths[-1], survey.deepest), survey.layers["soc"]
        self.deepest = float(np.quantile(np.append(carbon.bottom[carbon.top < cut], cut), 0.95))
        self.deepest = max(self.deepest, float(cut))
        options: dict[str, Any] = _FOLD if sampling is None else dict(sampling)
        options = options if options.get("method", "nuts") != "nuts" else _MAP | options
        for name in ("soc", "bulk_density"):
            whole = survey.layers[name]
            top, bottom, values = whole.only(whole.top < cut).padded()
            used = rows & (values > 0).any(axis=1)
            if len(np.unique(survey.location[used])) < FEWEST:
                raise DataError(f"Fewer than {FEWEST} locations have {name} at the mapped depths.")
            layers = (top[used], bottom[used], values[used])
            built = marginal(layers, design[:, used], self.features, self.deepest)
            with warnings.catch_warnings():
                if sampling is None:  # So few draws never pass the checks.
                    warnings.simplefilter("ignore", FitWarning)
                self.fits[name] = calibration.fit(
                    built.model,
                    random_seed=lessons.seed,
                    cores=workers,
                    progressbar=False,
                    **options,
                )
            self.posteriors[name] = _Posterior.of(built, self.fits[name])
        self.thinnest = min(np.min(each.bottom - each.top) for each in survey.layers.values())

    @property
    def notes(self) -> list[str]:
        return [f"The model of {name}: {diagnose(fit)}" for name, fit in self.fits.items()]

    def predictor(self, depths: Floats, probability: float, extrapolate: bool) -> "_Predictor":
        if depths[-1] > self.deepest and not extrapolate:
            raise DataError(
                f"The model is fitted down to {self.deepest:g} cm. Make the survey with deeper "
                "layers, or give extrapolate = true."
            )
        return _Predictor(self, depths, probability)


class _Predictor:
    """Expected values are exact. Intervals are lognormal, with variances by the delta method.

    Two things come from the residuals at the cores. Carbon and density are fitted apart, so their
    errors take that correlation. And stocks are scaled to add up to the measured ones there,
    since errors that are not quite lognormal would bias the total.
    """

    def __init__(self, model: Bayesian, depths: Floats, probability: float) -> None:
        self._features, self._posteriors = model.features, model.posteriors
        thickness, self._width = np.diff(depths)[:, None], stats.norm.isf((1 - probability) / 2)
        basis = depth_basis(nodes(depths[:-1], depths[1:]), model.deepest)
        self._basis = basis[..., :COEFFICIENTS]
        self._common = {n: (basis @ p.typical)[..., None] for n, p in model.posteriors.items()}
        # Nothing is known of the error of a layer thinner than any that was measured.
        margin = np.maximum(model.thinnest - np.diff(depths), 0) / 2
        terms = noise_terms(depths[:-1] - margin, depths[1:] + margin, model.deepest)
        self._noise = {
            name: noise_variance(p.sigma[:, None], p.trends, terms).mean(axis=0)[:, None]
            for name, p in model.posteriors.items()
        }
        self._per_layer, self._correlation = thickness * KG_PER_CM / 1000, np.zeros_like(thickness)
        survey, rows = model.survey, model.rows
        fitted = self(survey.features[:, rows], survey.x[rows], survey.y[rows])[0]
        measured = {name: values[..., rows] for name, values in survey.measured(depths).items()}
        enough = survey.places_with(measured["stock"], rows)[:, None] >= FEWEST
        ratios = [measured[name] / fitted[name][0] for name in ("soc", "bulk_density")]
        self._correlation = np.nan_to_num(skill.correlation(*ratios))[:, None] * enough
        self._per_layer *= stock_factor(measured["stock"], fitted["stock"][0], enough)

    def __call__(self, features: NDArray, x: Floats, y: Floats) -> tuple[dict[str, Floats], Sums]:
        design, basis = self._features(features, x, y), self._basis
        squares = np.einsum("lnj,lnk->lnjk", basis, basis).reshape(*basis.shape[:2], -1)
        found, curves, spreads = {}, [], {}
        for name, posterior in self._posteriors.items():
            spreads[name] = spread = _covariances(posterior, design)
            log_median = self._common[name] + basis @ (posterior.mean @ design)
            curves.append(np.exp(log_median + squares @ spread.reshape(-1, len(x)) / 2))
            mean, gradient = self._integrated(curves[-1])
            variance = _quadratic(gradient / mean, spread) + self._noise[name]
            found[name] = self._around(mean, variance)
        stock, gradient = (a * self._per_layer for a in self._integrated(curves[0] * curves[1]))
        column = stock.sum(axis=0)
        share, layers, whole = stock / column, [], []
        for name, spread in spreads.items():
            noise = self._noise[name]
            layers.append(_quadratic(gradient / stock, spread) + noise)
            whole.append(_quadratic(gradient.sum(axis=1) / column, spread) + noise[:, 0] @ share**2)
        found["stock"] = self._around(stock, _of_sum(layers, self._correlation))
        found["column_stock"] = self._around(
            column, _of_sum(whole, self._correlation[:, 0] @ share)
        )
        return found, {"stock": stock.sum(axis=1), "gradient": gradient @ design.T}

    def totals(self, sums: Sums) -> Floats:
        """A core's own part and the errors of layers average out over an area."""
        gradient = sums["gradient"].swapaxes(0, 1).reshape(len(self._per_layer), -1)
        gradient = np.vstack([gradient, gradient.sum(axis=0)])
        total = np.append(sums["stock"], sums["stock"].sum())
        covariance = sum(posterior.covariance for posterior in self._posteriors.values())
        return self._around(total, (gradient @ covariance * gradient).sum(axis=1) / total**2)

    def _integrated(self, curve: Floats) -> tuple[Floats, Floats]:
        """Return the layers' means, and their derivatives by each coefficient."""
        weighted = (self._basis * WEIGHTS[:, None]).swapaxes(1, 2)
        return WEIGHTS @ curve, (weighted @ curve).swapaxes(0, 1)

    def _around(self, mean: Floats, log_variance: Floats) -> Floats:
        median, factor = mean * np.exp(-log_variance / 2), np.exp(self._width * log_variance**0.5)
        return np.array([mean, median / factor, median * factor])


def _covariances(posterior: _Posterior, design: Floats) -> Floats:
    """Return the covariance of each cell's coefficients."""
    blocks = posterior.covariance.reshape(COEFFICIENTS, len(design), COEFFICIENTS, len(design))
    result = np.empty((COEFFICIENTS, COEFFICIENTS, design.shape[1]))
    for j, k in zip(*np.triu_indices(COEFFICIENTS), strict=True):
        result[j, k] = result[k, j] = np.einsum("fc,fc->c", blocks[j, :, k] @ design, design)
    return result + posterior.own[..., None]


def _of_sum(variances: list[Floats], correlation: Floats) -> Floats:
    first, second = variances
    return first + second + 2 * correlation * np.sqrt(first * second)


def _quadratic(vectors: Floats, covariances: Floats) -> Floats:
    return np.einsum("j...c,jkc,k...c->...c", vectors, covariances, vectors)
