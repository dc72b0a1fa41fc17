"""Regressors, tuned within the rows that they learn from."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from math import prod
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from pysbm.errors import ModelError, needs_extra, unknown_name
from pysbm.mapping.clustering import FEWEST_GROUPS
from pysbm.mapping.forest import Grove
from pysbm.tables.forcing import Floats
from pysbm.tables.options import Options

with needs_extra("mapping"):
    from sklearn.base import clone, is_regressor
    from sklearn.model_selection import GroupKFold
    from sklearn.svm import SVR
    from sklearn.tree import DecisionTreeRegressor
    from sklearn.utils import all_estimators

MAX_SETTINGS = 1000
_TRIAL_TREES = 50
_FOREST = {"n_estimators": 500, "min_samples_leaf": 5, "max_features": 1 / 3}

type Grouping = Callable[[NDArray[np.bool_]], NDArray]
type Setting = dict[str, Any]
#: Held-out predictions, and a function that returns the final model and its held-out predictions.
type Trial = tuple[Floats, Callable[[], tuple[Any, Floats]]]


class Learner(Options):
    """A regressor and how to tune it. A name or a regressor alone will do in its place.

    Attributes
    ----------
    regressor
        ``"random_forest"``, ``"svm"``, ``"mars"``, the name of one of scikit-learn's regressors,
        or any object that behaves as they do.
    parameters
        Its fixed settings. Those of the forest are ``n_estimators`` and a regression tree's.
    grid
        Values to try in every combination. By default the first three search a grid of their
        own, from its likeliest point for as long as a neighbouring one is better.
    """

    regressor: Any = "random_forest"
    parameters: dict[str, Any] = {}
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = None

    def model_post_init(self, context: Any) -> None:
        if both := self.parameters.keys() & (self.grid or {}).keys():
            raise ValueError(f"{', '.join(both)} is under both parameters and grid.")
        if (size := prod(map(len, (self.grid or {}).values()))) > MAX_SETTINGS:
            raise ValueError(f"The grid has {size:,} settings; the limit is {MAX_SETTINGS:,}.")
        forest = self.name == "random_forest"
        known = [*(DecisionTreeRegressor() if forest else self._regressor()).get_params()]
        known = ["n_estimators", *(n for n in known if n != "random_state")] if forest else known
        if unknown := [name for name in self.parameters | (self.grid or {}) if name not in known]:
            raise ValueError(unknown_name(f"parameter of {self.name}", unknown[0], known))

    @property
    def name(self) -> str:
        given = self.regressor
        return given if isinstance(given, str) else type(given).__name__

    def fit(self, x: NDArray, y: Floats, grouped: Grouping, seed: int, joint: bool) -> "Regression":
        """Learn each column of ``y`` from the rows that have it.

        ``grouped`` labels those rows: each label is held out as a whole. With ``joint``, a forest
        takes the columns together, so that its curves are weighted means of real ones.
        """
        known, together = ~np.isnan(y), joint and self.name == "random_forest"
        groups: dict[Any, list[int]] = {}
        for column in range(y.shape[1]):
            groups.setdefault(known[:, column].tobytes() if together else column, []).append(column)
        parts, held_out = [], np.empty_like(y)
        for columns in groups.values():
            rows = known[:, columns[0]]
            try:
                part = self._tuned(x[rows], y[rows][:, columns], grouped(rows), seed)
            except (TypeError, ValueError) as error:
                raise ModelError(f"The learner {self.name} cannot be fitted: {error}") from None
            model, setting, held_out[np.ix_(rows, columns)] = part
            if not rows.all():
                held_out[np.ix_(~rows, columns)] = model.predict(x[~rows])
            parts.append((columns, model, setting))
        low, high = np.nanmin(y, axis=0), np.nanmax(y, axis=0)
        return Regression(parts, low, high, np.clip(held_out, low, high).T)

    def _tuned(self, x: NDArray, y: Floats, location: NDArray, seed: int) -> tuple[Any, ...]:
        """Return the fitted model, its setting, and predictions of each row made without it."""
        if self.name == "random_forest":
            train = partial(self._grove, x, y, location, seed)
        else:
            folds = GroupKFold(FEWEST_GROUPS, shuffle=True, random_state=seed)
            train = partial(self._inner_folds, x, y, list(folds.split(x, y, location)), seed)
        grid, start = self._grid(x.shape[1])

        def setting(place: tuple[int, ...]) -> Setting:
            return {name: grid[name][i] for name, i in zip(grid, place, strict=True)}

        trial = cache(lambda place: train(self.parameters | setting(place)))
        best = _search(lambda place: np.mean((trial(place)[0] - y) ** 2), grid, start)
        model, held_out = trial(best)[1]()
        return model, setting(best), held_out

    def _grid(self, predictors: int) -> tuple[dict[str, list], tuple[int, ...] | None]:
        own: dict[str, dict[str, tuple[list, int]]] = {
            "random_forest": {"max_features": (["sqrt", 1 / 3, 2 / 3], 1)},
            "svm": {
                "C": ([2.0**power for power in range(-2, 7)], 2),
                "gamma": ([scale / predictors for scale in (1 / 16, 1 / 4, 1, 4)], 1),
            },
            "mars": {"max_degree": ([1, 2], 0), "max_terms": ([5, 10, 21], 0)},
        }
        if self.grid is not None or self.name not in own:
            return self.grid or {}, None
        axes = {name: axis for name, axis in own[self.name].items() if name not in self.parameters}
        return {n: values for n, (values, _) in axes.items()}, tuple(i for _, i in axes.values())

    def _grove(
        self, x: NDArray, y: Floats, location: NDArray, seed: int, setting: Setting
    ) -> Trial:
        setting = _FOREST | setting
        size = setting.pop("n_estimators")
        if not isinstance(size, int) or not 10 <= size <= 100_000:
            raise ValueError(f"n_estimators must be from 10 to 100,000, not {size!r}.")
        grove = Grove(x, y, location, setting, seed)
        trial = size if "n_estimators" in (self.grid or {}) else min(size, _TRIAL_TREES)
        return grove.grow(trial), partial(grove.finished, size)

    def _inner_folds(
        self, x: NDArray, y: Floats, folds: list, seed: int, setting: Setting
    ) -> Trial:
        regressor = clone(self._regressor()).set_params(**setting)
        unseeded = [n for n, v in regressor.get_params().items() if v is None]
        regressor.set_params(**{n: seed for n in unseeded if n.endswith("random_state")})
        held_out = np.empty_like(y)
        for train, test in folds:
            held_out[test] = _Standardised(regressor, x[train], y[train]).predict(x[test])
        held_out = np.clip(held_out, y.min(), y.max())
        return held_out, lambda: (_Standardised(regressor, x, y), held_out)

    def _regressor(self) -> Any:
        if not isinstance(self.regressor, str):
            if not hasattr(self.regressor, "__sklearn_tags__") or not is_regressor(self.regressor):
                raise ValueError(f"{self.regressor!r} is not a scikit-learn regressor.")
            return self.regressor
        if self.name == "svm":
            return SVR()
        if self.name == "mars":
            with needs_extra("mapping"):
                from pyearth import Earth
            return Earth()
        if self.name not in (known := _regressors()):
            choices = ["random_forest", "svm", "mars", *known]
            raise ValueError(unknown_name("learner", self.name, choices))
        try:
            return known[self.name]()
        except TypeError:
            raise ValueError(f"{self.name} wraps other regressors: build it in Python.") from None


def _as_learner(given: Any) -> Any:
    return given if isinstance(given, Mapping | Learner) else {"regressor": given}


type LearnerLike = Annotated[Learner, BeforeValidator(_as_learner)]


@dataclass(frozen=True)
class Regression:
    """Fitted models for the columns of a table of targets.

    Predictions stay within the range of the targets: MARS would follow a line for ever, and an
    exponential would magnify that.

    Attributes
    ----------
    parts
        The columns of each model, the model, and the setting that tuning chose.
    held_out
        Targets by rows, each predicted without its own group.
    """

    parts: list[tuple[list[int], Any, Setting]]
    low: Floats
    high: Floats
    held_out: Floats

    def predict(self, features: NDArray) -> Floats:
        """Return targets by cells, from covariates by cells."""
        result = np.empty((len(self.low), features.shape[1]))
        for columns, model, _ in self.parts:
            result[columns] = model.predict(features.T).T
        return np.clip(result, self.low[:, None], self.high[:, None], out=result)


class _Standardised:
    """A regressor of one target, with both sides scaled by the rows that it learns from."""

    def __init__(self, regressor: Any, x: NDArray, y: Floats) -> None:
        self._x = x.mean(axis=0, dtype=float), np.where(np.ptp(x, axis=0), x.std(axis=0), np.inf)
        self._y, self._model = (y.mean(), y.std()), None
        if np.ptp(y) > 1e-9 * np.abs(y).max():
            self._model = clone(regressor).fit(self._scaled(x), (y[:, 0] - y.mean()) / y.std())

    def predict(self, x: NDArray) -> Floats:
        z = np.zeros(len(x)) if self._model is None else self._model.predict(self._scaled(x))
        return self._y[0] + self._y[1] * z.reshape(-1, 1)

    def _scaled(self, x: NDArray) -> Floats:
        return (x - self._x[0]) / self._x[1]


def _search(
    loss: Callable[[tuple[int, ...]], float], grid: Mapping[str, list], start: tuple | None
) -> tuple[int, ...]:
    """Return the best place in a grid: of all, or of those reached downhill from ``start``."""
    places = list(product(*(range(len(values)) for values in grid.values())))
    if start is None:
        return min(places, key=loss)
    near = [place for place in places if np.abs(np.subtract(place, start)).sum() == 1]
    best = min([start, *near], key=loss)
    return best if best == start else _search(loss, grid, best)


@cache
def _regressors() -> dict[str, type]:
    return dict(all_estimators(type_filter="regressor"))
