"""Finding each run's records, and grouping the runs whose records have the same rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pysbm.errors import DataError, Problems
from pysbm.tables.forcing import Need
from pysbm.tables.problems import Key, place
from pysbm.tables.records import Entry, Record, Records
from pysbm.tables.sites import Sites
from pysbm.tables.stack import alike

DEFAULT = "the model's default"


@dataclass(frozen=True, eq=False)
class Cohort:
    """Runs, with the record of each driver: one, or one per layer.

    The values of a record have a row for each run, or one for all.
    """

    keys: Sequence[Key]
    numbers: Sequence[int]
    found: Mapping[str, list[Record]]

    @property
    def records(self) -> list[Record]:
        return [record for layers in self.found.values() for record in layers]

    def part(self, members: Sequence[int]) -> Self:
        if len(members) == len(self.keys):
            return self
        found = {n: [_at(r, members) for r in layers] for n, layers in self.found.items()}
        keys, numbers = [self.keys[n] for n in members], [self.numbers[n] for n in members]
        return replace(self, keys=keys, numbers=numbers, found=found)


@dataclass(frozen=True)
class Finder:
    """Looks in the driver tables, then in the sites table. What is lacking joins ``problems``."""

    records: Records
    sites: Sites
    problems: Problems

    def cohorts(
        self, keys: Sequence[Key], columns: Mapping[str, list[str]], needs: Mapping[str, Need]
    ) -> Iterator[Cohort]:
        entries = {
            column: self._entries(column, keys, name)
            for name in columns
            for column in columns[name]
        }
        records = ([entry and entry[0] for entry in each] for each in entries.values())
        for numbers in alike(zip([None] * len(keys), *records, strict=True)):
            own = {column: each for column, each in entries.items() if each[numbers[0]]}
            # In the order of the longest table, its rows need no copying.
            if longest := max(
                own.values(), key=lambda e: e[numbers[0]][0].values.size, default=None
            ):
                numbers.sort(key=lambda number: longest[number][1])
            picked = {
                column: _at(each[numbers[0]][0], [each[number][1] for number in numbers])
                for column, each in own.items()
            }
            found = {
                name: [picked[column] for column in layers]
                or [Record(np.full((1, 1), needs[name].default, dtype=float), DEFAULT)]
                for name, layers in columns.items()
                if picked.keys() >= {*layers}
            }
            yield Cohort([keys[number] for number in numbers], numbers, found)

    def _entries(self, column: str, keys: Sequence[Key], cause: str) -> list[Entry | None]:
        given = self.records.get(column, {})
        if given.keys() == {("", "")}:
            return [given["", ""]] * len(keys)
        entries = [*map(given.get, keys)]
        by_site = Record(np.zeros((len(keys), 1)), "the sites table")
        for number, key in enumerate(keys):
            if entries[number] is None:
                try:
                    entries[number] = _shared(column, given, key) or (by_site, number)
                    if entries[number][0] is by_site:
                        by_site.values[number, 0] = self._of_site(column, key)
                except DataError as error:
                    entries[number] = None
                    self.problems.add(str(error), cause)
        return entries

    def _of_site(self, column: str, key: Key) -> float:
        if (value := self.sites.number(column, key[0])) is not None:
            return value
        other = next(iter(self.records.get(column, ())), None) or next(
            ((site, "") for site in self.sites.properties.get(column, ())), None
        )
        raise DataError(
            f"{column} has no value{place(key)}."
            + (f" It has one{place(other)}; give it for every run." if other else "")
        )


def _shared(column: str, given: Mapping[Key, Entry], key: Key) -> Entry | None:
    """Return what is given for a run's site, for its series, or else for all."""
    site, series = key
    of_site, of_series = given.get((site, "")), given.get(("", series))
    if site and series and of_site and of_series:
        raise DataError(
            f"{column} is given both for site {site!r} and for series {series!r}. "
            "Give it for each pair of site and series."
        )
    return of_site or of_series or given.get(("", ""))


def _at(record: Record, rows: Sequence[int]) -> Record:
    if len(record.values) == 1:
        return record
    first = rows[0]
    if rows.count(first) == len(rows):
        return replace(record, values=record.values[first : first + 1])
    if rows == [*range(first, first + len(rows))]:
        return replace(record, values=record.values[first : first + len(rows)])
    return replace(record, values=record.values[rows])
