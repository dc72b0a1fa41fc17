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
_LACKING = Record(np.full((1, 1), np.nan), "nowhere")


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

    def part(self, members: list[int]) -> Self:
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
        records = ([record for record, _ in each] for each in entries.values())
        for numbers in alike(zip([None] * len(keys), *records, strict=True)):
            own = {
                c: e[numbers[0]][0] for c, e in entries.items() if e[numbers[0]][0] is not _LACKING
            }
            if own:
                # In the order of the longest table, its rows need no copying.
                longest = entries[max(own, key=lambda column: own[column].values.shape[1])]
                numbers.sort(key=lambda number: longest[number][1])
            picked = {
                c: _at(record, [entries[c][n][1] for n in numbers]) for c, record in own.items()
            }
            found = {
                name: [picked[column] for column in layers]
                or [Record(np.full((1, 1), needs[name].default, dtype=float), DEFAULT)]
                for name, layers in columns.items()
                if picked.keys() >= {*layers}
            }
            yield Cohort([keys[number] for number in numbers], numbers, found)

    def _entries(self, column: str, keys: Sequence[Key], cause: str) -> list[Entry]:
        given = self.records.get(column, {})
        if given.keys() == {("", "")}:
            return [given["", ""]] * len(keys)
        by_site = Record(np.zeros((len(keys), 1)), "the sites table")

        def otherwise(number: int, key: Key) -> Entry:
            try:
                if shared := _shared(column, given, key):
                    return shared
                by_site.values[number] = self._of_site(column, key)
            except DataError as error:
                self.problems.add(str(error), cause)
                return _LACKING, 0
            return by_site, number

        return [given.get(key) or otherwise(number, key) for number, key in enumerate(keys)]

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


def _at(record: Record, rows: list[int]) -> Record:
    if len(record.values) == 1:
        return record
    first = rows[0]
    if rows.count(first) == len(rows):
        return replace(record, values=record.values[first : first + 1])
    if rows == [*range(first, first + len(rows))]:
        return replace(record, values=record.values[first : first + len(rows)])
    return replace(record, values=record.values[rows])
