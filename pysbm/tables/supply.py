"""From the tables of a run, or of its spin-up, to the forcings of one model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from pysbm.errors import DataError
from pysbm.tables.assembly import Assembler
from pysbm.tables.cohorts import Cohort
from pysbm.tables.depths import Depths
from pysbm.tables.forcing import Need
from pysbm.tables.problems import Key, spelt_as
from pysbm.tables.stack import Stack, at_rows
from pysbm.tables.vocabulary import Translation


class Supply:
    """Gives the ``tables``' needs their values: by time, by depth, or derived from shared names."""

    def __init__(self, tables: Assembler, depths: Depths) -> None:
        self._drivers, self._depths, self.problems = tables.needs, depths, tables.problems
        self._by_depth = {
            name: column
            for column in depths.names
            if (name := spelt_as(column, self._drivers)) in self._drivers
        }
        if twice := [c for c in self._by_depth.values() if c in tables.given]:
            raise DataError(f"{twice[0]} is given both by depth and without. Keep one.")
        others = {n: need for n, need in self._drivers.items() if n not in self._by_depth}
        self._translation = translation = Translation(
            others,
            tables.event_needs,
            tables.given,
            tables.events.names,
            tables.reader.units,
            tables.clock,
        )
        self.assembler = replace(
            tables,
            needs=translation.needs,
            event_needs=translation.events,
            named=translation.columns,
        )

    @property
    def read(self) -> dict[str, Need]:
        """The model's drivers, and the columns that they are derived from."""
        named, needs = self.assembler.named, self.assembler.needs
        return {column: needs[key] for key in named for column in named[key]} | {**self._drivers}

    def origins(self) -> dict[str, str]:
        return {
            name: f"{self._by_depth[name]}, by depth"
            if name in self._by_depth
            else self._translation.origin(name)
            for name in self._drivers
        }

    def stacks(
        self, keys: Sequence[Key], assemble: Callable[[Cohort], Iterable[Stack]]
    ) -> list[Stack]:
        """Return the forcings of all keys. ``assemble`` reads those of one cohort."""
        by_depth = {}
        for name, column in self._by_depth.items():
            with self.problems.noted(name, cause=name):
                need = self._drivers[name]
                values = self._depths.laid_out(column, need, keys)
                by_depth[name] = self.assembler.reader.constants(column, need, keys, values)
        read = [stack for cohort in self.assembler.cohorts(keys) for stack in assemble(cohort)]
        self.problems.raise_all()
        stacks = []
        for given in read:
            with self.problems.noted(cause="derived drivers"):
                stack = self._translation.apply(given)
                rows = np.arange(len(stack.times))
                layered = {n: at_rows(v[stack.numbers, None], rows) for n, v in by_depth.items()}
                stacks.append(replace(stack, drivers={**stack.drivers, **layered}))
        self.problems.raise_all()
        return stacks
