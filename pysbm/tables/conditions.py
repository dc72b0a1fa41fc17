"""The side of ``Data`` that drives a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pysbm.tables import checks
from pysbm.tables.assembly import Assembler
from pysbm.tables.atmosphere import AIR, INPUT, Atmosphere, calendar_years
from pysbm.tables.clock import Clock
from pysbm.tables.cohorts import Cohort
from pysbm.tables.depths import Depths
from pysbm.tables.events import Events
from pysbm.tables.forcing import Floats, Forcing, Need
from pysbm.tables.problems import Key
from pysbm.tables.readings import Reader
from pysbm.tables.records import Records
from pysbm.tables.sheet import Sheet
from pysbm.tables.sites import Sites
from pysbm.tables.stack import Stack, unstacked
from pysbm.tables.starts import Starts, earliest
from pysbm.tables.supply import Supply

SPINUP = ("spinup", "spinup_events")


class Conditions(ABC):
    """Drivers, events, sites and the atmosphere, once they are read and indexed."""

    atmosphere: Atmosphere | None
    _sheets: dict[str, list[Sheet]]
    _units: dict[str, str]
    _time_unit: str | None
    _interpolation: Mapping[str, str] | str | None
    _dated: bool
    _spinup_dated: bool
    _records: Records
    _spinup_records: Records
    _events: Events
    _spinup_events: Events
    _depths: Depths
    _sites: Sites

    @property
    @abstractmethod
    def vouched_keys(self) -> set[Key]: ...

    @property
    @abstractmethod
    def _starts(self) -> Starts: ...

    @abstractmethod
    def _radiocarbon_times(self) -> pd.Series: ...

    @property
    def has_spinup(self) -> bool:
        return bool(self._of(*SPINUP))

    def clock(self, time_unit: str, calendar: bool = False) -> Clock:
        """Return the clock for a model. With ``calendar``, calendar months are equally long."""
        return Clock(time_unit, self._time_unit, self._dated, self._starts.origin, calendar)

    def forcings(
        self,
        keys: Sequence[Key],
        drivers: Mapping[str, Need],
        events: Mapping[str, Need],
        clock: Clock,
        until: Iterable[float],
    ) -> list[Forcing]:
        """Return what drives each ``(site, series)``, checked to last until its model time.

        A driver comes from the driver tables, else the sites table, else the model's default.
        """
        supply = self._supply(self._records, self._events, drivers, events, clock)
        assembler, ends = supply.assembler, np.array([*until], float)
        lasts = clock.model_to_axis(ends)
        checks.check_events_apply(self._events.keys, keys, self.vouched_keys, assembler.problems)

        def assemble(cohort: Cohort) -> Iterator[Stack]:
            starts = self._starts.of(cohort.keys, cohort.records)
            for problem in self._starts.problems(cohort.keys, starts, clock):
                assembler.problems.add(problem, cause="the start")
            return assembler.assemble(cohort, starts, lasts[cohort.numbers])

        stacks = supply.stacks(keys, assemble)
        if self.atmosphere is None or INPUT not in drivers:
            return unstacked(stacks)
        if len(times := self._radiocarbon_times()):
            self.atmosphere.check_covers(times, clock)
        return unstacked(self.atmosphere.added_to(s, clock, ends[s.numbers].max()) for s in stacks)

    def origins(self, drivers: Mapping[str, Need]) -> dict[str, str]:
        """Say what each of a model's drivers is made from."""
        origins = self._supply(self._records, self._events, drivers, {}, Clock("day")).origins()
        if self.atmosphere is not None and INPUT in drivers:
            lagged = f"the atmosphere, {self.atmosphere.lag:g} years earlier"
            origins |= {INPUT: lagged, AIR: "the atmosphere"}
        return origins

    def from_events(self, need: Need) -> bool:
        """Tell whether a driver is derived from events alone, so that no events means none."""
        words = {word for way in need.shared for word in way.sources}
        return bool(words) and words <= {*self._events.names} - {*self._records}

    def spinup_forcings(
        self,
        keys: Sequence[Key],
        drivers: Mapping[str, Need],
        events: Mapping[str, Need],
        clock: Clock,
    ) -> list[Forcing] | None:
        """Return one cycle of the spin-up for each key, or None if there is no spin-up.

        A driver that the spin-up lacks is the run's own, if that is a constant or a climatology.
        """
        if not self.has_spinup:
            return None
        sheets, own_clock = self._of(*SPINUP), clock
        timed = any("time" in sheet.frame for sheet in sheets)
        if timed:
            origin = earliest(sheets) if self._spinup_dated else 0.0
            clock = replace(clock, dated=self._spinup_dated, start=origin)
        read = self._supply(self._records, self._events, drivers, events, clock).read
        records = checks.spinup_records(self._records, self._spinup_records, read)
        supply = self._supply(records, self._spinup_events, drivers, events, clock)
        known = self.vouched_keys | self._events.keys
        checks.check_events_apply(self._spinup_events.keys, keys, known, supply.problems)

        def assemble(cohort: Cohort) -> Iterator[Stack]:
            """Yearly cycles begin in the season in which the run does."""
            own = np.full(len(cohort.keys), clock.start) if timed else self._starts.of(cohort.keys)
            return supply.assembler.cycles(cohort, own)

        stacks = supply.stacks(keys, assemble)
        if self.atmosphere is None or INPUT not in drivers:
            return unstacked(stacks)
        years = calendar_years(self._starts.of(keys), own_clock)
        return unstacked(self.atmosphere.held_in(stack, years[stack.numbers]) for stack in stacks)

    def conversion(
        self, from_unit: str | None, to_unit: str | None, site: str = ""
    ) -> tuple[float, float]:
        """Return ``(scale, offset)`` between units, through the site's properties if need be."""
        return self._sites.conversion(from_unit, to_unit, site)

    def conversions(
        self, from_unit: str | None, to_unit: str | None, sites: Iterable[str]
    ) -> tuple[Floats, Floats]:
        """Return the scales and offsets at many sites: a row for each, or one for all."""
        return self._sites.conversions(from_unit, to_unit, sites)

    def carbon_stock(self, site: str, unit: str | None) -> float | None:
        """Return the site's property ``carbon`` in ``unit``, or None if it has none."""
        return self._sites.carbon(site, unit)

    def _of(self, *roles: str) -> list[Sheet]:
        return [sheet for role in roles for sheet in self._sheets[role]]

    def _supply(
        self,
        records: Records,
        events: Events,
        drivers: Mapping[str, Need],
        event_needs: Mapping[str, Need],
        clock: Clock,
    ) -> Supply:
        if self.atmosphere is not None:
            drivers = {name: need for name, need in drivers.items() if name not in (INPUT, AIR)}
        unreadable = {
            n: why for s in self._of("drivers", "spinup") for n, why in s.unreadable.items()
        }
        reader = Reader(self._sites, self._units, self._interpolation, clock)
        tables = Assembler(records, events, reader, unreadable, drivers, event_needs)
        return Supply(tables, self._depths)
