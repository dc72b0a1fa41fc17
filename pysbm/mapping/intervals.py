"""Intervals for cells and for totals, from the errors of held-out predictions at the cores."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from pysbm.mapping.survey import FEWEST, Survey
from pysbm.tables.forcing import Floats

# Errors scale with the prediction, but never with less than this share of the layer's mean.
_LEAST_SCALE = 0.25


class TotalError:
    """The error of the ratio estimator of each layer's total, and of their sum."""

    def __init__(
        self,
        survey: Survey,
        rows: NDArray[np.bool_],
        measured: Floats,
        predicted: Floats,
        tail: float,
    ) -> None:
        known, counts = ~np.isnan(measured), survey.places_with(measured, rows)
        used = known.any(axis=0)
        counts = np.where(counts >= FEWEST, counts, np.nan)
        # Each profile's share in the relative error of each layer's total.
        shares = np.nan_to_num(measured - predicted)[:, used]
        observed = np.nansum(measured, axis=1) + 1e-300
        self._shares = shares * (np.sqrt(counts / (counts - 1)) / observed)[:, None]
        self._design = survey.design(rows, used) if (counts > 0).any() else None
        worth = [
            survey.design(rows, some).worth if count > 0 else np.nan
            for some, count in zip(known, counts, strict=True)
        ]
        self._quantiles = stats.t.isf(tail, np.append(worth, np.min(worth)) - 1)

    def around(self, stocks: Floats) -> Floats:
        """Return the totals by layer and in all, and the two ends of their intervals."""
        total, errors = np.append(stocks, stocks.sum()), self._shares * stocks[:, None]
        half = self._quantiles
        if self._design:
            effect = self._design.effect(np.nansum(errors, axis=0))
            half = half * effect**0.5 * self._design.spread(np.vstack([errors, errors.sum(axis=0)]))
        return np.array([total, np.maximum(total - half, 0), total + half])


@dataclass(frozen=True)
class CellErrors:
    """The two quantiles of the held-out errors of a quantity, in each layer.

    Stocks have errors of their own, so the correlations of carbon, density and layers are kept.
    """

    least: Floats
    ends: Floats

    @classmethod
    def of(cls, measured: Floats, predicted: Floats, tail: float) -> "CellErrors":
        least = _LEAST_SCALE * predicted.mean(axis=-1, keepdims=True) + 1e-300
        errors = np.atleast_2d((measured - predicted) / np.maximum(predicted, least))
        ends = np.transpose([_range(row[~np.isnan(row)], tail) for row in errors])
        return cls(least, ends.reshape(2, *least.shape))

    def around(self, value: Floats) -> Floats:
        ends = np.maximum(value + self.ends * np.maximum(value, self.least), 0)
        return np.array([value, np.minimum(ends[0], value), np.maximum(ends[1], value)])


def _range(errors: Floats, tail: float) -> Floats:
    """Return the range that one more error falls outside with probability ``tail`` each side."""
    if len(errors) < FEWEST:
        return np.full(2, np.nan)
    if (len(errors) + 1) * tail >= 1:
        return np.quantile(errors, [tail, 1 - tail], method="weibull")
    # The ranks of so few errors do not reach that far out.
    half = stats.t.isf(tail, len(errors) - 1) * errors.std(ddof=1) * np.sqrt(1 + 1 / len(errors))
    return errors.mean() + np.array([-half, half])
