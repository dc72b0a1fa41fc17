"""The 2.5D and 3D workflows, with intervals from errors at neighbourhoods that were held out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pysbm.errors import DataError
from pysbm.mapping.depth import FORMS, WEIGHTS, DepthFunction, FitTo, nodes
from pysbm.mapping.intervals import CellErrors, TotalError
from pysbm.mapping.learners import Learner, Regression
from pysbm.mapping.survey import FEWEST, Survey
from pysbm.mapping.tiles import Sums
from pysbm.profiles.carbon import KG_PER_CM
from pysbm.profiles.reading import named
from pysbm.tables.forcing import Floats

# The depths of GlobalSoilMap.
_KNOTS = np.array([0, 5, 15, 30, 60, 100, 200.0])


@dataclass(frozen=True)
class Part:
    """One property: what was learned, and the curve that it describes, if any."""

    regression: Regression
    function: DepthFunction | None
    notes: list[str]


@dataclass(frozen=True)
class Lessons:
    """The rows of a survey to learn from, and what methods have learned from them already."""

    survey: Survey
    rows: NDArray[np.bool_]
    seed: int
    _learned: list[tuple[tuple, Part]] = field(default_factory=list)

    def grouped(self, some: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Number the neighbourhoods of some of the rows."""
        return self.survey.design(self.rows, some).groups

    def part(self, name: str, form: str, learner: Learner, fit_to: FitTo) -> Part:
        key = (name, form, learner, fit_to)
        if known := [part for other, part in self._learned if other == key]:
            return known[0]
        survey, rows = self.survey, self.rows
        function, targets = checked_targets(survey, rows, name, form, fit_to)
        x, y = survey.features[:, rows].T, targets[:, rows].T
        regression = learner.fit(x, y, self.grouped, self.seed, joint=bool(function))
        sampled = survey.layers[name].counts > 0
        skipped = survey.names[rows & sampled & np.isnan(targets).all(axis=0)]
        note = f"The {form} of {name} leaves out {named(skipped)}: too short, or too few layers."
        self._learned.append((key, Part(regression, function, [note] * bool(len(skipped)))))
        return self._learned[-1][1]


def checked_targets(
    survey: Survey, rows: NDArray[np.bool_], name: str, form: str, fit_to: FitTo
) -> tuple[DepthFunction | None, Floats]:
    """Return the curve and the targets by profile, if ``rows`` have enough of each."""
    function, targets, labels = _targets(survey, name, form, fit_to)
    for label, count in zip(labels, survey.places_with(targets[:, rows], rows), strict=True):
        if count < FEWEST:
            raise DataError(
                f"Only {count} locations have {name} {label}, and {FEWEST} are needed. Ask for "
                "other depths, or for the Bayesian workflow, which can use every layer."
            )
    return function, targets


def _targets(
    survey: Survey, name: str, form: str, fit_to: FitTo
) -> tuple[DepthFunction | None, Floats, list[str]]:
    """Return the curve, the targets by profile, and how messages word each target."""
    top, bottom = survey.depths[0], min(survey.depths[-1], survey.deepest)
    if form in ("layers", "spline"):
        inner = _KNOTS[(top + 1 < _KNOTS) & (0.8 * bottom > _KNOTS)]
        knots = survey.depths if form == "layers" else np.array([top, *inner, bottom])
        labels = [f"at {upper:g}-{lower:g} cm" for upper, lower in pairwise(knots)]
        function = None if form == "layers" else DepthFunction.spline(knots)
        return function, survey.measured(knots)[name], labels
    function, layers = FORMS[form].uncorrelated(top, bottom), survey.layers[name]
    coefficients, deepest = function.fit(layers, fit_to)[0], np.zeros(len(survey))
    np.maximum.at(deepest, layers.profile, layers.bottom)
    coefficients[deepest < function.reach * bottom] = np.nan
    count = coefficients.shape[1]
    label = f"in {count} layers or more that reach {function.reach * bottom:g} cm, for {form}"
    return function, coefficients.T, [label] * count


def stock_factor(measured: Floats, predicted: Floats, enough: NDArray[np.bool_]) -> Floats:
    """Return what makes each layer's stocks at the cores add up to the measured ones."""
    sums = (predicted * ~np.isnan(measured)).sum(axis=1, keepdims=True)
    observed = np.nansum(measured, axis=1, keepdims=True)
    return np.divide(observed, sums, out=np.ones_like(sums), where=enough & (sums > 0))


class Learned:
    """A workflow fitted by a learner. ``parts`` holds each property's regression."""

    def __init__(
        self, lessons: Lessons, forms: Mapping[str, str], learner: Learner, fit_to: FitTo
    ) -> None:
        self.survey, self.rows, self._forms = lessons.survey, lessons.rows, set(forms.values())
        self.parts = {n: lessons.part(n, form, learner, fit_to) for n, form in forms.items()}
        self.notes = [note for part in self.parts.values() for note in part.notes]

    def predictor(self, depths: Floats, probability: float, extrapolate: bool) -> "_Predictor":
        own = self.survey.depths
        if "spline" in self._forms and not (
            extrapolate or own[0] <= depths[0] < depths[-1] <= own[-1]
        ):
            raise DataError(
                f"The spline spans {own[0]:g}-{own[-1]:g} cm. Make the survey with other depths, "
                "or give extrapolate = true."
            )
        if "layers" in self._forms and not np.array_equal(depths, own):
            raise DataError(
                "This workflow knows only the layers that it learned. For others, make the survey "
                'with those depths, or use the workflow "3d".'
            )
        return _Predictor(self, depths, probability, extrapolate)


class _Predictor:
    """Evaluates the learned targets in some layers, and calibrates them on the held-out errors.

    Stocks are scaled so that the held-out ones add up to the measured ones: the ratio estimator
    of survey sampling. Otherwise a depth function's misfit would go straight into the total.
    """

    def __init__(
        self, model: Learned, depths: Floats, probability: float, extrapolate: bool
    ) -> None:
        survey, rows = model.survey, model.rows
        self._parts, self._thickness = model.parts, np.diff(depths)[:, None]
        tail, z = (1 - probability) / 2, nodes(depths[:-1], depths[1:])
        self._designs = {n: p.function.basis(z) for n, p in model.parts.items() if p.function}
        measured = {name: values[..., rows] for name, values in survey.measured(depths).items()}
        enough = survey.places_with(measured["stock"], rows) >= FEWEST
        if not (enough.all() or extrapolate):
            layer = enough.argmin()
            raise DataError(
                f"Fewer than {FEWEST} locations have a stock at {depths[layer]:g}-"
                f"{depths[layer + 1]:g} cm, so its error is unknown. Ask for other depths, or give "
                "extrapolate = true to map it with no interval."
            )
        self._factor = np.ones_like(self._thickness)
        targets = {name: part.regression.held_out for name, part in model.parts.items()}
        unscaled = self._values(targets)[0]["stock"]
        self._factor = stock_factor(measured["stock"], unscaled, enough[:, None])
        held_out = self._values(targets)[0]
        self._errors = {n: CellErrors.of(measured[n], held_out[n], tail) for n in held_out}
        self._total = TotalError(survey, rows, measured["stock"], held_out["stock"], tail)

    def __call__(self, features: NDArray, x: Floats, y: Floats) -> tuple[dict[str, Floats], Sums]:
        targets = {name: part.regression.predict(features) for name, part in self._parts.items()}
        values, negative = self._values(targets)
        sums = {"stock": values["stock"].sum(axis=1), "negative": negative}
        return {name: self._errors[name].around(value) for name, value in values.items()}, sums

    def totals(self, sums: Sums) -> Floats:
        return self._total.around(sums["stock"])

    def _values(self, targets: Mapping[str, Floats]) -> tuple[dict[str, Floats], int]:
        """Return the quantities by layer and cell, and how many cells were cut at zero."""
        means, curves = dict(targets), {}
        for name, design in self._designs.items():
            curve = self._parts[name].function.evaluate(design, targets[name])  # type: ignore[union-attr]
            means[name], curves[name] = WEIGHTS @ curve, np.maximum(curve, 0, out=curve)
        negative = int(np.any([(mean < 0).any(axis=0) for mean in means.values()], axis=0).sum())
        means = {name: np.maximum(mean, 0) for name, mean in means.items()}
        if "stock" not in means:
            soc, density = ((curves or means)[name] for name in ("soc", "bulk_density"))
            carbon = WEIGHTS @ (soc * density) if curves else soc * density
            means["stock"] = carbon * (self._thickness * KG_PER_CM / 1000)
        means["stock"] = means["stock"] * self._factor
        return means | {"column_stock": means["stock"].sum(axis=0)}, negative
