"""Properties of sites, and the conversions that go through them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pysbm.errors import DataError, Problems, UnitError
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import Key, place
from pysbm.tables.records import Entry, distinct
from pysbm.tables.sheet import Sheet
from pysbm.tables.spelling import factors
from pysbm.tables.units import SITE_PROPERTIES, conversion


class Sites:
    """One row of properties per site. A row without a site applies to all of them."""

    def __init__(self, sheets: Sequence[Sheet], units: Mapping[str, str]) -> None:
        self._units = units
        self.properties: dict[str, dict[str, Any]] = {}
        self.names: set[str] = set()
        problems = Problems(DataError)
        for sheet in sheets:
            frame = sheet.frame
            self.names.update(frame["site"].tolist())
            for name in frame.columns.drop("site"):
                values = self.properties.setdefault(name, {})
                given = frame[frame[name].notna()]
                columns = (each.tolist() for each in (given.index, given["site"], given[name]))
                for row, site, value in zip(*columns, strict=True):
                    if values.setdefault(site, value) != value:
                        problems.add(
                            f"{sheet.source}: row {row}: conflicting values of {name}"
                            f"{place((site, ''))}, {values[site]!r} and {value!r}. "
                            "A site has one row.",
                            cause=sheet.source,
                        )
        problems.raise_all()

    def frame(self, sites: Sequence[str]) -> pd.DataFrame:
        columns = {
            name: [values.get(site, values.get("", math.nan)) for site in sites]
            for name, values in self.properties.items()
        }
        return pd.DataFrame(columns, index=pd.Index(sites, dtype="str", name="site"))

    def groups(self) -> dict[str, list[str]]:
        """Return the labels in each column that is not numeric."""
        return {
            name: labels
            for name, values in self.properties.items()
            if (labels := [value for value in values.values() if isinstance(value, str)])
        }

    def number(self, name: str, site: str) -> float | None:
        """Return a numeric property, or None where it is not given."""
        values = self.properties.get(name, {})
        if not site and len(self.names) == 1:
            (site,) = self.names
        value = values.get(site, values.get(""))
        try:
            return None if value is None else float(value)
        except ValueError:
            raise DataError(f"{name}{place((site, ''))} is {value!r}, not a number.") from None

    def carbon(self, site: str, unit: str | None) -> float | None:
        carbon, declared = self.number("carbon", site), self._units.get("carbon")
        if carbon is None or not unit:
            return carbon
        if not declared:
            raise UnitError("The site property 'carbon' has no unit. Give it under units.")
        of_carbon = "% C" if factors(declared) == factors("%") else declared
        return carbon * self.conversion(of_carbon, unit, site)[0]

    def conversions(
        self, from_unit: str | None, to_unit: str | None, sites: Iterable[str]
    ) -> tuple[Floats, Floats]:
        """Return the scale and the offset, in a row for each site or in one for all."""
        try:
            found = [conversion(from_unit, to_unit)]
        except UnitError:
            found, problems = [], Problems(DataError)
            for site in sites:
                with problems.noted():
                    found.append(self.conversion(from_unit, to_unit, site))
            problems.raise_all()
        scale, offset = np.reshape(found, (-1, 2)).T
        return scale[:, None], offset[:, None]

    def conversion(
        self, from_unit: str | None, to_unit: str | None, site: str
    ) -> tuple[float, float]:
        known = {
            name: (value, self._units[name])
            for name in SITE_PROPERTIES
            if name in self._units and (value := self.number(name, site)) is not None
        }
        try:
            return conversion(from_unit, to_unit, known)
        except UnitError as error:
            if site and self.properties and "the site's" in str(error):
                raise UnitError(f"At site {site!r}: {error}") from None
            raise


def as_property(name: str, entries: Mapping[Key, Entry]) -> Sheet:
    """Return a driver as a sites table, for a model in which it is a parameter."""
    ranges = {
        record: (np.fmin.reduce(record.values, axis=1), np.fmax.reduce(record.values, axis=1))
        for record in distinct(entries)
    }
    values: dict[str, float] = {}
    for (site, _), (record, row) in entries.items():
        lowest, highest = ranges[record]
        if not values.setdefault(site, lowest[row]) == lowest[row] == highest[row]:
            raise DataError(
                f"{name} is a parameter of the model, with one value for each site, but the "
                f"drivers give it several{place((site, ''))}. Rename the column, or use vary."
            )
    frame = pd.DataFrame({"site": pd.array([*values], dtype="str"), name: [*values.values()]})
    return Sheet(frame, "drivers")
