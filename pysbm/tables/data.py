"""The tables of a study, checked and ready for any model."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from pysbm.errors import DataError, Problems, unknown_name
from pysbm.tables import checks
from pysbm.tables.atmosphere import Atmosphere
from pysbm.tables.clock import show_time, to_axis
from pysbm.tables.conditions import SPINUP, Conditions
from pysbm.tables.depths import Depths, is_by_depth, layers_side_by_side
from pysbm.tables.events import Events
from pysbm.tables.gaps import Fill
from pysbm.tables.loading import in_agreed_units, load_sheets, names_in
from pysbm.tables.observations import combine_observations
from pysbm.tables.problems import Key, counted, listed, spelt_as
from pysbm.tables.records import base_name, index_drivers
from pysbm.tables.sheet import Sheet
from pysbm.tables.sites import Sites, as_property
from pysbm.tables.starts import Starts, earliest
from pysbm.tables.stored import sheet_from_dict, sheet_to_dict
from pysbm.tables.streams import Stream
from pysbm.tables.tidy import KINDS

_RUN = ("observations", "drivers", "events")
_SETTINGS_APPLY_TO = {
    "units": tuple(KINDS),
    "streams": ("observations",),
    "fill": ("drivers", "spinup"),
    "interpolation": ("drivers", "spinup"),
}


class Data(Conditions):
    """Observations, with the drivers, events and site properties that go with them.

    Each table is a DataFrame, a path, a ``Table``, or a list of these. All problems found are
    raised together, as one ``DataError``.

    Parameters
    ----------
    observations
        ``time, variable, value``, and as needed ``site, series, replicate, unit, sd, end,
        top_cm, bottom_cm``. Rows with no value are dropped and counted in ``notes``.
    drivers
        ``time`` and a column per driver, and as needed ``site`` and ``series``; or a mapping of
        constants. A row holds until the next. With ``month`` for ``time`` it repeats every year.
    events
        ``time, event, amount``, and as needed ``site`` and ``series``.
    sites
        ``site`` and a column per property or group.
    units
        The unit of any variable, driver, event or property. Without one, it is the model's.
    time_unit
        The unit of numeric times. Without one, it is the model's.
    streams
        Per variable, a ``Stream`` or its settings.
    spinup, spinup_events
        Drivers and events that set the starting pools.
    fill
        For gaps in drivers: ``"linear"``, ``"hold"``, ``"climatology"`` or a number; for all of
        them, or per driver. Without a rule a gap is an error.
    interpolation
        ``"hold"`` (the default) or ``"linear"``; for all drivers, or per driver.
    start
        When runs start. By default 0, or with dates the first date of each run.
    atmosphere
        The curve of radiocarbon in the air: a path, a DataFrame, or the settings of an
        ``AtmosphereSpec``. With it, models carry radiocarbon.

    Examples
    --------
    >>> table = {"time": [7, 30], "variable": "respiration", "value": [4.1, 2.6]}
    >>> Data(table, drivers={"temperature": 15}, units={"temperature": "°C"})
    <Data: 2 observations of respiration; drivers temperature>
    """

    def __init__(
        self,
        observations: Any = None,
        drivers: Any = None,
        events: Any = None,
        sites: Any = None,
        *,
        units: Mapping[str, str] | None = None,
        time_unit: str | None = None,
        streams: Mapping[str, Stream | Mapping[str, Any]] | None = None,
        spinup: Any = None,
        spinup_events: Any = None,
        fill: Mapping[str, Fill] | Fill | None = None,
        interpolation: Mapping[str, str] | str | None = None,
        start: Any = None,
        atmosphere: Any = None,
    ) -> None:
        problems = Problems(DataError)
        tables = (observations, drivers, events, sites, spinup, spinup_events)
        declared = checks.declared_units(units, time_unit, problems)
        self._sheets = {
            role: load_sheets(given, role, problems)
            for role, given in zip(KINDS, tables, strict=True)
        }
        all_read = not problems
        with problems.noted():
            self.atmosphere = None if atmosphere is None else Atmosphere.load(atmosphere)
        settings: dict[str, Any] = {
            "units": declared,
            "streams": checks.streams(streams, problems),
            "fill": checks.fill_rules(fill, problems),
            "interpolation": checks.interpolation_rules(interpolation, problems),
        }
        # With a table unread, unknown names would only echo its faults.
        for name, roles in _SETTINGS_APPLY_TO.items() if all_read else ():
            with problems.noted():
                known = self._names(*roles) + ["time"] * (name == "units")
                settings[name] = checks.by_known_names(name, settings[name], known)
        self._units, self._fill = settings["units"], settings["fill"]
        self._interpolation = settings["interpolation"]
        for role, sheets in self._sheets.items():
            for number, sheet in enumerate(sheets):
                with problems.noted(sheet.source):
                    sheets[number] = in_agreed_units(sheet, role, self._units)
                    if KINDS[role].name == "drivers":
                        sheets[number] = layers_side_by_side(sheets[number])
        self._time_unit = self._units.pop("time", None)
        with problems.noted():
            self._start, self._dated = checks.time_axis(self._of(*_RUN), start, self._time_unit)
            self._records, self._fill_notes = index_drivers(self._by_time("drivers"), self._fill)
        with problems.noted():
            _, self._spinup_dated = checks.time_axis(self._of(*SPINUP))
            self._spinup_records, spinup_notes = index_drivers(self._by_time("spinup"), self._fill)
        with problems.noted():
            self._sites = Sites(self._sheets["sites"], self._units)
        problems.raise_all()
        self._fill_notes += [f"Spin-up: {note}" for note in spinup_notes]
        self._depths = Depths([*filter(is_by_depth, self._sheets["drivers"])])
        if any(map(is_by_depth, self._sheets["spinup"])):
            problems.add("spinup: drivers by depth that have no time belong under drivers.")
        self._events = Events(self._sheets["events"])
        self._spinup_events = Events(self._sheets["spinup_events"])
        self._set_observations(settings["streams"], problems)
        measured_in = self.observations[["variable", "unit"]].drop_duplicates().to_numpy()
        checks.check_units([*self._units.items(), *measured_in], problems)
        labels = {
            "site": [site for site, _ in self.vouched_keys],
            "series": [series for _, series in self.vouched_keys],
            "variable": list(self._streams),
            **self._sites.groups(),
        }
        for kind, names in labels.items():
            checks.check_labels(kind, names, problems)
        problems.raise_all()

    def _set_observations(self, streams: dict[str, Stream], problems: Problems) -> None:
        self._streams = {}
        for name in sorted(self._names("observations")):
            stream = streams.get(name, Stream())
            self._streams[name] = stream.model_copy(update={"output": stream.output or name})
            if stream.unit and self._units.get(name, stream.unit) != stream.unit:
                problems.add(f"{name} has two units: {stream.unit!r} and {self._units[name]!r}.")
        self._observed = None
        if sheets := self._sheets["observations"]:
            units = {name: s.unit for name, s in self._streams.items() if s.unit}
            self._observed = combine_observations(sheets, self._units | units)
            if self._observed.empty:
                problems.add(f"{sheets[0].source}: no observation has a value.")
            notes = tuple(note for sheet in sheets for note in sheet.notes)
            self._sheets["observations"] = [Sheet(self._observed, "observations", notes=notes)]

    @property
    def observations(self) -> pd.DataFrame:
        """All standard columns, sorted, and indexed by an identity that row order cannot change."""
        if self._observed is None:
            return combine_observations([], {})
        return self._observed.copy(deep=False)

    @property
    def sites(self) -> pd.DataFrame:
        """The properties of every site that any table names."""
        return self._sites.frame(sorted({site for site, _ in self.keys}))

    @property
    def streams(self) -> dict[str, Stream]:
        return dict(self._streams)

    @property
    def driver_names(self) -> list[str]:
        return self._names("drivers")

    @property
    def units(self) -> dict[str, str]:
        return dict(self._units)

    @property
    def time_unit(self) -> str | None:
        return self._time_unit

    @property
    def notes(self) -> list[str]:
        """What was dropped, filtered or filled, with counts."""
        notes = [
            (role, *note.split(": ", 1))
            for role in KINDS
            for sheet in self._of(role)
            for note in sheet.notes
        ]
        uses = Counter(source for source, _ in {(source, role) for role, source, _ in notes})
        return [
            f"{source}{f', as {role}' * (uses[source] > 1)}: {note}" for role, source, note in notes
        ] + self._fill_notes

    def with_drivers_of(self, other: Self, settings_of: Self) -> Self:
        """Add the drivers of ``other`` that these tables lack, with the settings of a third.

        Runs start when these tables' own drivers do.
        """
        own, kept = self._sheets["drivers"], []
        for sheet in other._sheets["drivers"]:
            sheet = sheet.with_frame(sheet.frame.drop(columns=self.driver_names, errors="ignore"))
            if names := names_in(sheet, "drivers"):
                known = {*names, *map(base_name, names)}
                units = {name: unit for name, unit in other.units.items() if name in known}
                kept.append(Sheet(sheet.frame, sheet.source, units, (), sheet.unreadable))
        both = settings_of.replace(**self._sheets | {"drivers": [*own, *kept]})
        if not any("time" in sheet.frame for sheet in own):
            return both
        first, begins = earliest(own), earliest([*own, *kept])
        if first <= (begins if both._start is None else both._start):
            return both
        return both.replace(start=show_time(first, True) if both._dated else first)

    def from_first_drivers(self) -> Self:
        """Return these tables with runs that start when the drivers do, as with dates."""
        timed = [sheet for sheet in self._of("drivers") if "time" in sheet.frame]
        if self._dated or not timed or earliest(timed) <= (self._start or 0):
            return self
        return self.replace(start=earliest(timed))

    @property
    def keys(self) -> list[Key]:
        """Every ``(site, series)`` that can be simulated."""
        return list(self._keys)

    @cached_property
    def _keys(self) -> list[Key]:
        known = self.vouched_keys | self._events.keys
        series_of: dict[str, set[str]] = {}
        for site, series in known:
            series_of.setdefault(site, set()).update([series] if series else [])
        shared = series_of.pop("", set())
        pairs = {
            (site, series)
            for site, own in (series_of or {"": set()}).items()
            for series in (own | shared) or {""}
        }
        return sorted(pairs | set(self._first_observed))

    def for_model(self, parameters: Collection[str], constants: Mapping[str, float]) -> Self:
        """Add constant drivers, and make site properties of those named like parameters."""
        changes: dict[str, Any] = {}
        if constants:
            changes["drivers"] = [*self._sheets["drivers"], constants]
        if named := [name for name in parameters if name in self._records]:
            properties = [as_property(name, self._records[name]) for name in named]
            changes["sites"] = [*self._sheets["sites"], *properties]
        return self.replace(**changes) if changes else self

    def with_sampled_depth(self) -> Self:
        """Give sites that have no ``depth`` the depth down to which their ``soc`` was sampled."""
        rows = self.observations
        rows = rows[
            rows["variable"].isin([n for n, s in self._streams.items() if s.output == "soc"])
        ]
        depths = (rows["bottom_cm"] - rows["top_cm"]).groupby(rows["site"]).max()
        if depths.empty or depths.hasnans or "depth" in self._names("sites", "drivers"):
            return self
        sampled = Sheet(depths.reset_index(name="depth"), "observations", {"depth": "cm"})
        return self.replace(sites=[*self._sheets["sites"], sampled])

    @property
    def radiocarbon_streams(self) -> list[str]:
        return [name for name, stream in self._streams.items() if "D14C" in (stream.output or "")]

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other tables or settings, named as in the constructor."""
        arguments: dict[str, Any] = self._sheets | self._settings()
        if unknown := changes.keys() - arguments.keys():
            raise DataError(*(unknown_name("table or setting", n, arguments) for n in unknown))
        problems = Problems(DataError)
        for role in KINDS.keys() & changes.keys():
            changes[role] = load_sheets(changes[role], role, problems)
        problems.raise_all()
        # Settings that are carried over go with the columns they were for.
        tables = {role: changes.get(role, self._sheets[role]) for role in KINDS}
        for setting, roles in _SETTINGS_APPLY_TO.items():
            if isinstance(arguments[setting], Mapping):
                names = {n for role in roles for s in tables[role] for n in names_in(s, role)}
                names |= {base_name(name) for name in names}
                kept = {spelt_as(n, names): v for n, v in arguments[setting].items()}
                arguments[setting] = {n: v for n, v in kept.items() if n in names}
        return type(self)(**(arguments | changes))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data from which ``from_dict`` makes an exact copy."""
        tables = {role: [*map(sheet_to_dict, sheets)] for role, sheets in self._sheets.items()}
        return tables | self._settings()

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, **{role: [*map(sheet_from_dict, stored[role])] for role in KINDS}})

    def __repr__(self) -> str:
        count = counted(len(self.observations), "observation")
        parts = [count + f" of {', '.join(self._streams)}" * bool(self._streams)]
        if len(keys := self.keys) > 1:
            sites = len({site for site, _ in keys})
            parts.append(f"{len(keys):,} runs" + f" at {sites:,} sites" * (sites > 1))
        for role in ("drivers", "events"):
            if names := self._names(role):
                parts.append(f"{role} {listed(names)}".replace("'", ""))
        return f"<Data: {'; '.join(parts)}>"

    def _settings(self) -> dict[str, Any]:
        start: Any = self._start
        return {
            "units": self.units,
            "time_unit": self._time_unit,
            "streams": {n: s.model_dump(exclude_defaults=True) for n, s in self._streams.items()},
            "fill": self._fill,
            "interpolation": self._interpolation,
            "atmosphere": self.atmosphere and self.atmosphere.to_dict(),
            "start": show_time(start, True) if self._dated and start is not None else start,
        }

    def _names(self, *roles: str) -> list[str]:
        return [*dict.fromkeys(n for r in roles for s in self._sheets[r] for n in names_in(s, r))]

    def _radiocarbon_times(self) -> pd.Series:
        rows = self.observations
        return rows.loc[rows["variable"].isin(self.radiocarbon_streams), "time"].dropna()

    def _by_time(self, role: str) -> list[Sheet]:
        return [sheet for sheet in self._sheets[role] if not is_by_depth(sheet)]

    @cached_property
    def _first_observed(self) -> dict[Key, float]:
        if self._observed is None:
            return {}
        first = self._observed.groupby(["site", "series"])["time"].min()
        return dict(zip(first.index, np.nan_to_num(to_axis(first), nan=np.inf), strict=True))

    @cached_property
    def vouched_keys(self) -> set[Key]:
        """The keys of all tables but the events, which alone cannot vouch for a name."""
        controls = {s.control for s in self._streams.values() if s.control}
        return {
            *self._first_observed,
            *((site, control) for site, _ in self._first_observed for control in controls),
            *(key for records in self._records.values() for key in records),
            *self._depths.keys,
            *((site, "") for site in self._sites.names),
        }

    @cached_property
    def _starts(self) -> Starts:
        tables = (self._of(*_RUN), self._records, self._events, self._first_observed, self.keys)
        return Starts(self._start, self._dated, *tables)
