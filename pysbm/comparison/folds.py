"""Which observations each refit leaves out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm import calibration
from pysbm.comparison.pointwise import Mask, observation_table
from pysbm.errors import FitError, unknown_name
from pysbm.tables.clock import to_axis
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed

FUTURE, BLOCK = "future", "block"
MOST_FOLDS = 200
_BLOCKS, _FORECASTS = 5, 4
_RUN = ["site", "series"]


@dataclass(frozen=True, eq=False)
class Fold:
    """Observations to predict, and those to fit to: by default all the others."""

    label: str
    test: Sequence[str]
    train: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Layout:
    """The observations that can be left out, and where each lies in time.

    Attributes
    ----------
    begin, end
        In model time; NaN where there is none.
    """

    rows: pd.DataFrame
    begin: Floats
    end: Floats
    plan: Any = None

    @classmethod
    def of(cls, fit: xr.DataTree) -> "Layout":
        if recipe := calibration.recipe_of(fit):
            return cls.of_recipe(recipe)
        rows = observation_table(fit)
        timed = "time" in rows and rows["time"].dtype.kind in "fiuM"
        times = to_axis(rows["time"]) if timed else np.full(len(rows), np.nan)
        return cls(rows, times, times)

    @classmethod
    def of_recipe(cls, recipe: Any) -> "Layout":
        rows = recipe.plan.rows[recipe.kept]
        begin, end = (rows[c].where(rows["time"].notna()).to_numpy(float) for c in ("begin", "at"))
        return cls(recipe.observations[recipe.kept], begin, end, recipe.plan)

    @property
    def middle(self) -> Floats:
        return (self.begin + self.end) / 2

    @property
    def months(self) -> Floats:
        """The months from 1970, or from time 0, to each middle; NaN without a calendar."""
        if self.plan is None:
            return np.full(len(self.rows), np.nan)
        clock, known = self.plan.clock, ~np.isnan(self.middle)
        months = clock.axis_to_months(clock.model_to_axis(np.where(known, self.middle, 0.0)))
        return np.where(known, months, np.nan)

    @property
    def depth(self) -> pd.Series:
        """The middle of each observation's layer in cm, or NaN."""
        return self.rows.reindex(columns=["top_cm", "bottom_cm"]).astype(float).mean(axis=1)

    def column(self, name: str) -> pd.Series:
        """Return each observation's site, year or other group, as text."""
        sites = self.plan.sites if self.plan else pd.DataFrame()
        if name == "year" and name not in self.rows:
            labels = pd.Series(self._years(), self.rows.index)
        elif name in self.rows and name not in ("value", "sd"):
            labels = self.rows[name]
        elif name in sites:
            labels = self.rows["site"].map(sites[name])
        else:
            own = [*_RUN, "replicate", "variable"] if self.plan else self.rows.columns.drop("value")
            raise FitError(unknown_name("grouping", name, [*own, "year", *sites, FUTURE, BLOCK]))
        if labels.isna().any():
            raise FitError(f"There is no {name} for {listed(labels.index[labels.isna()], 3)}.")
        return labels.map(_text)

    def _years(self) -> np.ndarray:
        self.require_times("year")
        if self.plan is None:
            if self.rows["time"].dtype.kind != "M":
                raise FitError("Years need dates. Give each observation's year as a label.")
            return self.rows["time"].dt.year.to_numpy()
        # Past the end, so that an instant at New Year opens a year, as it does everywhere else.
        years, starts = self.plan.clock.years(self.middle.min(), self.middle.max() + 1)
        return years[np.searchsorted(starts, self.middle, side="right").clip(1) - 1]

    def require_times(self, purpose: str) -> None:
        if (timeless := np.isnan(self.middle)).any():
            raise FitError(
                f"{purpose!r} needs a time for every observation, and"
                f" {listed(self.rows.index[timeless], 3)} has none."
            )

    def before(self, time: Any) -> Mask:
        """Tell which observations are complete by a time, as written in the tables."""
        self.require_times("a split in time")
        if self.plan:
            (moment,) = self.plan.clock.to_model([str(time) if hasattr(time, "year") else time])
        else:
            dated = self.rows["time"].dtype.kind == "M"
            moment = to_axis(np.array(time, dtype="datetime64[us]" if dated else float))
        return (self.end <= moment) & (self.begin < moment)

    def selected(self, selection: Mapping[str, Any]) -> pd.Index:
        """Return the rows that meet all conditions, as ``{"site": ["a"], "from": 2003}``."""
        if not isinstance(selection, Mapping) or not selection:
            raise FitError(f"Select rows as in {{'year': [2002, 2003]}}, not with {selection!r}.")
        chosen = np.ones(len(self.rows), dtype=bool)
        for name, wanted in selection.items():
            if name in ("from", "until"):
                chosen &= self.before(wanted) == (name == "until")
            else:
                labels = self.column(name)
                chosen &= labels.isin(_known(name, wanted, labels.unique())).to_numpy()
        return self.rows.index[chosen]


def make_folds(
    layout: Layout, by: Any, count: int | None = None, only: Any = None, origins: Any = None
) -> tuple[list[Fold], str]:
    """Return checked folds, each with its ``train``, and a name for the scheme."""
    if count is not None and (not isinstance(count, Integral) or not 1 <= count <= MOST_FOLDS):
        raise FitError(f"folds must be a whole number from 1 to {MOST_FOLDS}, not {count!r}.")
    named = by if isinstance(by, str) else None
    if origins is not None and (named != FUTURE or count is not None):
        raise FitError("origins go with by='future', and in place of folds.")
    if named == FUTURE:
        folds, method = _forecasts(layout, count or _FORECASTS, origins), "predict the future"
    elif named == BLOCK:
        folds, method = _grouped(_blocks(layout, count or _BLOCKS)), "leave out a block of time"
    elif isinstance(by, Sequence) and len(by) and all(isinstance(one, Fold) for one in by):
        if count is not None:
            raise FitError("Give a list of folds or a number of folds, not both.")
        folds, method = list(by), "leave out given folds"
    else:
        labels, name = _labels(layout, by)
        if labels.nunique() < 2:
            raise FitError(f"Leaving out a {name} needs two or more, and the data have one.")
        if only is not None:
            labels, only = labels[labels.isin(_known(name, only, labels.unique()))], None
        folds, method = _grouped(labels, count), f"leave out a {name}"
        if len(folds) < labels.nunique():
            method = f"leave out {name}, in {len(folds)} folds"
    if only is not None:
        wanted = _known("fold", only, [fold.label for fold in folds])
        folds = [fold for fold in folds if fold.label in wanted]
    if len(folds) > MOST_FOLDS:
        raise FitError(
            f"That makes {len(folds):,} refits, and the limit is {MOST_FOLDS}. Pack the groups"
            " into fewer, as with folds=10."
        )
    return _checked(folds, layout.rows.index), method


def _labels(layout: Layout, by: Any) -> tuple[pd.Series, str]:
    names = [by] if isinstance(by, str) else by
    if isinstance(by, pd.Series | Mapping):
        labels = pd.Series(by).rename(index=str).reindex(layout.rows.index)
        if labels.isna().any():
            raise FitError(f"by gives no group for {listed(labels.index[labels.isna()], 3)}.")
        return labels.map(_text), "group"
    if not isinstance(names, list | tuple) or not names or {type(n) for n in names} != {str}:
        raise FitError(
            "by is a name such as 'site', 'year' or 'future', a list of names, a Series of groups"
            f" indexed by observation, or a list of Fold; not {by!r:.80}."
        )
    # Replicate 1 of one site has nothing to do with replicate 1 of another.
    columns = dict.fromkeys([*_RUN * ("replicate" in names and bool(layout.plan)), *names])
    parts = zip(*(layout.column(name) for name in columns), strict=True)
    labels = [":".join(filter(None, part)) for part in parts]
    return pd.Series(labels, layout.rows.index), ":".join(names)


def _grouped(labels: pd.Series, count: int | None = None) -> list[Fold]:
    """Make a fold of each group, or deal the groups out, largest first, into ``count`` folds."""
    members = labels.groupby(labels).groups
    if count is not None and count > len(members):
        raise FitError(f"{len(members)} groups cannot fill {count} folds.")
    packs: list[list[str]] = [[] for _ in range(count or len(members))]
    sizes = np.zeros(len(packs))
    for label in sorted(members, key=lambda label: -len(members[label])):
        packs[sizes.argmin()].append(label)
        sizes[sizes.argmin()] += len(members[label])
    folds = [Fold(", ".join(sorted(pack)), labels.index[labels.isin(pack)]) for pack in packs]
    return sorted(folds, key=lambda fold: fold.label)


def _blocks(layout: Layout, count: int) -> pd.Series:
    """Cut each run's record into stretches with equally many times. Timeless rows are in none."""
    times = pd.Series(layout.middle, layout.rows.index).dropna()
    if times.empty:
        layout.require_times(BLOCK)
    runs = [layout.rows[name] for name in _RUN] if layout.plan else np.zeros(len(times))
    place = times.groupby(runs).rank(method="dense")
    block = ((place - 0.5) / place.groupby(runs).transform("max") * count).astype(int) + 1
    return block.map(lambda number: f"block {number:0{len(str(count))}}")


def _forecasts(layout: Layout, count: int, origins: Any) -> list[Fold]:
    """Predict each stretch from all before it. By default they fill the later half."""
    layout.require_times(FUTURE)
    if origins is None:
        ends = np.unique(layout.end)
        cuts = np.unique(np.linspace(len(ends) / 2, len(ends), count, endpoint=False).astype(int))
        pasts = [layout.end < ends[cut] for cut in cuts]
    else:
        origins = (
            origins if isinstance(origins, list | tuple | np.ndarray | pd.Index) else [origins]
        )
        pasts = sorted((layout.before(origin) for origin in origins), key=np.sum)
    folds, rows = [], layout.rows
    for past, known in zip(pasts, [*pasts[1:], np.ones(len(rows), dtype=bool)], strict=True):
        test = known & ~past
        if not past.any() or not test.any():
            raise FitError("Each origin needs observations before it, and some before the next.")
        first = rows["time"][test].iloc[layout.end[test].argmin()]
        folds.append(Fold(f"from {_text(first)}", rows.index[test], rows.index[past]))
    return folds


def _checked(folds: Sequence[Fold], index: pd.Index) -> list[Fold]:
    checked = []
    for fold in folds:
        test = pd.Index(fold.test).astype(str)
        train = index.difference(test) if fold.train is None else pd.Index(fold.train).astype(str)
        if len(unknown := test.union(train).difference(index)):
            raise FitError(f"Fold {fold.label!r} names {listed(unknown, 3)}, which is not fitted.")
        if test.empty or train.empty or train.isin(test).any():
            raise FitError(
                f"Fold {fold.label!r} needs some observations to predict, and others to fit to."
            )
        checked.append(Fold(str(fold.label), test.unique(), train))
    tested = pd.Index(np.concatenate([fold.test for fold in checked]))
    if tested.has_duplicates:
        raise FitError(f"{tested[tested.duplicated()][0]!r} is predicted in more than one fold.")
    if len({fold.label for fold in checked}) < len(checked):
        raise FitError("Each fold needs a label of its own.")
    return checked


def _known(kind: str, wanted: Any, known: Any) -> list[str]:
    labels = [_text(label) for label in (wanted if pd.api.types.is_list_like(wanted) else [wanted])]
    if not labels:
        raise FitError(f"Name at least one {kind}.")
    if unknown := [unknown_name(kind, label, known) for label in labels if label not in known]:
        raise FitError(*unknown)
    return labels


def _text(label: Any) -> str:
    text = str(label).removesuffix(" 00:00:00")
    return text.removesuffix(".0") if isinstance(label, float) else text
