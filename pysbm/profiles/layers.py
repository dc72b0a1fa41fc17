"""The layers of many profiles as flat arrays, and their means over other depths."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pysbm.errors import DataError
from pysbm.profiles import faults
from pysbm.profiles.reading import INDEX, read, require
from pysbm.tables.cells import is_text
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import counted

MAX_INTERVALS = 10_000


@dataclass(frozen=True)
class Layers:
    """The layers that have a value of one property, by profile and then by depth.

    ``profile`` holds positions in ``names``, which has every profile of the table.
    """

    names: pd.Index
    profile: NDArray[np.intp]
    top: Floats
    bottom: Floats
    value: Floats

    @classmethod
    def of(cls, table: pd.DataFrame, column: str) -> Self:
        require(table, [column])
        faults.refuse([faults.overlaps(table, column)])
        return cls.unchecked(table, column)

    @classmethod
    def unchecked(cls, table: pd.DataFrame, column: str) -> Self:
        codes, names = pd.factorize(table["profile"])
        top, bottom, value = (table[n].to_numpy(float) for n in ("top_cm", "bottom_cm", column))
        order = np.lexsort((top, codes))
        order = order[~np.isnan(value[order])]
        return cls(names, codes[order], top[order], bottom[order], value[order])

    @property
    def counts(self) -> NDArray[np.intp]:
        """The number of layers in each profile."""
        return np.bincount(self.profile, minlength=len(self.names))

    def only(self, kept: NDArray[np.bool_]) -> Self:
        arrays = (self.top, self.bottom, self.value)
        return type(self)(self.names, self.profile[kept], *(array[kept] for array in arrays))

    def table(self) -> pd.DataFrame:
        columns = {"top_cm": self.top, "bottom_cm": self.bottom, "value": self.value}
        return pd.DataFrame({"profile": self.names[self.profile], **columns})

    def total(self, values: Floats) -> Floats:
        """Add up a number per layer over each profile."""
        return np.bincount(self.profile, values, minlength=len(self.names))

    def integrals(self, depths: Floats) -> tuple[Floats, Floats]:
        """Return value times cm, and the cm sampled, by profile and interval."""
        amounts, sampled = [], []
        for top, bottom in pairwise(depths):
            share = np.clip(self.bottom, top, bottom) - np.clip(self.top, top, bottom)
            share[share < faults.SAME_DEPTH] = 0.0
            amounts.append(self.total(share * self.value))
            sampled.append(self.total(share))
        return np.transpose(amounts), np.transpose(sampled)

    def means(self, depths: Floats) -> Floats:
        return quotient(*self.integrals(depths))

    def at(self, profile: np.ndarray, depth: Floats) -> tuple[Floats, np.ndarray]:
        """Return the value at each depth, and whether it is interpolated between two layers."""
        # Complex numbers sort by their real and then their imaginary part.
        above = np.searchsorted(self.profile + 1j * self.top, profile + 1j * depth, side="right")
        owner = np.pad(self.profile, 1, constant_values=-1)
        top, bottom, value = (np.pad(a, 1) for a in (self.top, self.bottom, self.value))
        inside = (owner[above] == profile) & (depth < bottom[above])
        between = ~inside & (owner[above] == profile) & (owner[above + 1] == profile)
        values = np.where(inside, value[above], np.nan)
        i, middle = above[between], (top + bottom) / 2
        share = (depth[between] - middle[i]) / (middle[i + 1] - middle[i])
        values[between] = value[i] + share * (value[i + 1] - value[i])
        return values, between

    def padded(self) -> tuple[Floats, Floats, Floats]:
        """Return tops, bottoms and values by profile and layer. Filling is 0-1 cm, of NaN."""
        place = np.arange(len(self.profile)) - np.searchsorted(self.profile, self.profile)
        arrays = np.empty((3, len(self.names), place.max(initial=0) + 1))
        arrays[0], arrays[1], arrays[2] = 0.0, 1.0, np.nan
        arrays[:, self.profile, place] = self.top, self.bottom, self.value
        return arrays[0], arrays[1], arrays[2]


def layer_means(
    table: Any, depths: ArrayLike, columns: Sequence[str] | None = None
) -> pd.DataFrame:
    """Bring properties to common depths by means weighted by thickness.

    Parameters
    ----------
    table
        Anything that ``read`` takes.
    depths
        The boundaries of the intervals, in cm.
    columns
        By default, all that hold numbers.

    Returns
    -------
    DataFrame
        A row per profile and interval. A partly sampled interval has the mean of that part, and
        one that was not sampled has NaN.
    """
    table, bounds = read(table), boundaries(depths)
    if columns is None:
        columns = [n for n in table if n not in INDEX and table[n].dtype.kind == "f"]
    require(table, columns)
    means, profile = {}, pd.factorize(table["profile"])[0]
    for name in columns:
        # A property of the site is on every row, also where carbon's layers overlap density's.
        varies = table[name] != table[name].groupby(profile).transform("first")
        varies = np.isin(profile, profile[varies & table[name].notna()])
        faults.refuse([faults.overlaps(table[varies], name)])
        means[name] = Layers.unchecked(table, name).means(bounds)
    return by_interval(table, bounds, means)


def boundaries(depths: ArrayLike, what: str = "depths") -> Floats:
    """Check the boundaries of intervals."""
    try:
        bounds = np.asarray(depths, dtype=float)
    except (TypeError, ValueError):
        bounds = np.empty(0)
    if bounds.size > MAX_INTERVALS + 1:
        raise DataError(f"{what} has {bounds.size:,} values; the limit is {MAX_INTERVALS + 1:,}.")
    rises = bounds.ndim == 1 and len(bounds) > 1 and (np.diff(bounds) > 0).all()
    if not (rises and np.isfinite(bounds).all()):
        raise DataError(
            f"{what} must be two or more rising boundaries, such as [0, 10, 30], not {depths!r}."
        )
    return bounds


def by_interval(
    table: pd.DataFrame, depths: Floats, columns: dict[str, NDArray], notes: Sequence[str] = ()
) -> pd.DataFrame:
    """Lay out arrays of profiles by intervals as a long table that keeps the table's notes."""
    names = pd.Index(table["profile"].unique())
    index = {
        "profile": names.repeat(len(depths) - 1),
        "top_cm": np.tile(depths[:-1], len(names)),
        "bottom_cm": np.tile(depths[1:], len(names)),
    }
    result = pd.DataFrame(index | {name: values.ravel() for name, values in columns.items()})
    result.attrs = table.attrs | {"notes": [*table.attrs.get("notes", []), *notes]}
    return result


def labels_by_profile(table: pd.DataFrame) -> pd.DataFrame:
    """Return the uppermost label of each profile, for each column of text."""
    names = [name for name in table if name != "profile" and is_text(table[name])]
    return table.sort_values("top_cm", kind="stable").groupby("profile")[names].first()


def without_value(table: pd.DataFrame, column: str) -> list[str]:
    """Word the note on layers that lack a value, if there are any."""
    missing = int(table[column].isna().sum())
    return [f"Left out {counted(missing, 'layer')} with no {column}."] * bool(missing)


def quotient(numerator: Floats, denominator: Floats) -> Floats:
    """Divide, with NaN where there is nothing to divide by."""
    return numerator / np.where(denominator != 0, denominator, np.nan)
