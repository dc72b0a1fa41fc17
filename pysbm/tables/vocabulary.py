"""The names that all models share, and how a model's own drivers are made from them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pysbm.errors import DataError, Problems
from pysbm.tables.clock import Clock
from pysbm.tables.forcing import Derivation, Floats, Need
from pysbm.tables.months import Months
from pysbm.tables.names import columns_for
from pysbm.tables.problems import listed, spelt_as
from pysbm.tables.records import base_name, setting_for
from pysbm.tables.stack import Stack
from pysbm.tables.units import integrated, per_time, same_kind

VOCABULARY = {
    "temperature": Need("°C", minimum=-80, maximum=70),
    "rain": Need("mm/month", minimum=0),
    "evaporation": Need("mm/month", minimum=-100),  # dew is negative
    "moisture": Need("m3/m3", minimum=0, maximum=1),
    "porosity": Need("m3/m3", minimum=0.01, maximum=1),
    "plant_carbon": Need("t C/ha/year", minimum=0),
    "manure": Need("t C/ha/year", minimum=0),
    "cover": Need(minimum=0, maximum=1),
    "clay": Need("%", minimum=0, maximum=100),
    "silt": Need("%", minimum=0, maximum=100),
    "modern": Need(minimum=0, maximum=300),
}


class Translation:
    """What to read from some tables, and what to compute from that, to give a model its drivers.

    Attributes
    ----------
    needs, events
        What to read: the drivers that are given directly, and the sources of the others.
    columns
        The columns of those ``needs`` that are not found by their own name.
    """

    def __init__(
        self,
        drivers: Mapping[str, Need],
        events: Mapping[str, Need],
        given: Sequence[str],
        given_events: Collection[str],
        units: Mapping[str, str],
        clock: Clock,
    ) -> None:
        self.needs, self.events = dict(drivers), dict(events)
        self.columns: dict[str, list[str]] = {}
        self._drivers, self._model_events = drivers, events
        self._given, self._given_events = given, given_events
        self._units, self._clock = units, clock
        self._derived: dict[str, tuple[Derivation, dict[str, str]]] = {}
        self._pulses: dict[str, str] = {}
        # A column that is meant for one thing is no misspelling of another.
        sources = [n for need in drivers.values() for way in need.shared for n in way.sources]
        self._known = {*VOCABULARY, *drivers, *sources}
        problems = Problems(DataError)
        for name, need in drivers.items():
            with problems.noted():
                if need.shared:
                    self._choose(name, need)
        problems.raise_all()

    def apply(self, stack: Stack) -> Stack:
        """Return the forcings with the model's drivers in place of their sources."""
        if not self._derived:
            return stack
        pulses = {key: stack.events[word] for key, word in self._pulses.items()}
        months = Months(stack, self._clock, pulses)
        if pulses or not all(way.is_alias for way, _ in self._derived.values()):
            stack = months.stack
        drivers = {name: stack.drivers[name] for name in self._drivers if name in self.needs}
        slopes = {name: slope for name, slope in stack.slopes.items() if name in drivers}
        for name, (way, keys) in self._derived.items():
            if way.is_alias:
                [key] = keys.values()
                drivers[name] = stack.drivers[key]
                slopes |= {name: stack.slopes[key]} if key in stack.slopes else {}
            else:
                drivers[name] = self._evaluated(name, months)
            if layers := self._drivers[name].layers:
                for table in (each for each in (drivers, slopes) if name in each):
                    table[name] = np.broadcast_to(
                        table[name][..., None], (*table[name].shape, layers)
                    )
        events = {name: stack.events[name] for name in self._model_events}
        return replace(stack, drivers=drivers, slopes=slopes, events=events)

    def origin(self, name: str) -> str:
        """Say where a driver comes from."""
        if name not in self._derived:
            found = self.columns.get(name)
            return self._wording(
                columns_for(name, self.needs, self._given) if found is None else found
            )
        way, keys = self._derived[name]
        parts = [
            f"{word} events in {self._units[word]}"
            if key in self._pulses and not self.columns[key]
            else self._wording(self.columns[key], f"{word} = {way.sources[word].default}")
            for word, key in keys.items()
        ]
        return parts[0] if way.is_alias else f"{way}, from {', '.join(parts)}"

    def _wording(self, columns: Sequence[str], otherwise: str = "the model's default") -> str:
        if not columns:
            return otherwise
        unit = setting_for(columns[0], self._units)
        span = columns[0] + f" to {columns[-1]}" * (len(columns) > 1)
        return f"{span} in {unit}" if unit else span

    def _choose(self, name: str, need: Need) -> None:
        """The driver's own column comes first, then each derivation in turn, then its default."""
        is_shared = name in self._units or name in self._given_events
        stems = {
            column: base_name(column) if need.layers else column
            for column in self._given
            if column not in VOCABULARY or (column == name and not is_shared)
        }
        if own := [column for column, stem in stems.items() if spelt_as(stem, [name]) == name]:
            self.columns[name] = self._find(name, need, own)
            return
        lacking: list[str] = []
        for way in need.shared:
            required = [word for word, source in way.sources.items() if source.default is None]
            lacking = [word for word in required if not self._has(word)]
            if not lacking:
                keys = {word: self._source(word, way, need) for word in way.sources}
                self._derived[name] = way, keys
                del self.needs[name]
                return
            if len(lacking) < len(required):
                need = replace(need, default=None)
        if need.default is None and lacking == ["modern"]:
            raise DataError("Radiocarbon needs the curve of the air: give it as atmosphere.")
        if need.default is None:
            raise DataError(
                f"The model needs {' and '.join(map(repr, lacking))} in the tables, or else its "
                f"own {listed(self._alike(need), 6)}."
                + f" The tables have {listed(self._given, 20)}."
                * bool(self._given)
            )
        self.columns[name] = self._find(name, need)

    def _alike(self, need: Need) -> list[str]:
        """The drivers with the same sources, so that one message serves them all."""
        words = need.shared[-1].sources.keys() & VOCABULARY
        return [
            name
            for name, other in self._drivers.items()
            if other.shared and other.shared[-1].sources.keys() & VOCABULARY == words
        ]

    def _has(self, word: str) -> bool:
        is_pulse = word in self._given_events and word not in self._model_events
        return is_pulse or bool(self._find(word, Need(default=0)))

    def _find(self, name: str, need: Need, among: Sequence[str] = ()) -> list[str]:
        free = [c for c in self._given if c not in self._known or spelt_as(c, [name]) == name]
        return columns_for(name, {name: need}, among or free)

    def _source(self, word: str, way: Derivation, wanted: Need) -> str:
        """Ask for one source, and return its key among the ``needs``."""
        need, columns = way.sources[word], self._find(word, Need(default=0))
        is_rate = per_time(need.unit) is not None
        if is_rate and wanted.unit and per_time(wanted.unit) and same_kind(need.unit, wanted.unit):
            need = replace(need, unit=wanted.unit)
        key = f"{word} in {need.unit}" if need.unit else f"{word} of the tables"
        if way.is_alias and need.unit in (None, wanted.unit):
            need = replace(need, minimum=wanted.minimum, maximum=wanted.maximum)
        elif way.is_alias and wanted.unit:
            key, need = (
                f"{word} in {wanted.unit}",
                Need(wanted.unit, None, None, wanted.minimum, wanted.maximum),
            )
        is_pulse = word in self._given_events and word not in self._model_events
        if not all(setting_for(column, self._units) for column in columns or [word] * is_pulse):
            _refuse_without_unit(word)
        if is_pulse:
            self.events[word] = Need(integrated(need.unit or "", self._clock.time_unit), minimum=0)
            self._pulses[key], need = word, replace(need, default=0.0)
        self.needs[key] = replace(need, seasonal=way.is_seasonal or self._is_seasonal(key))
        self.columns[key] = columns
        return key

    def _is_seasonal(self, key: str) -> bool:
        return key in self.needs and self.needs[key].seasonal

    def _evaluated(self, name: str, months: Months) -> Floats:
        (way, keys), need = self._derived[name], self._drivers[name]
        try:
            values = way.evaluate({word: months.mean_of(key) for word, key in keys.items()}, months)
        except DataError as error:
            raise DataError(f"The driver {name} is {way}. {error}") from None
        faults = [
            f"The driver {name}, which is {way}, comes to {values[place]:g}: beyond the model's "
            f"range. Check the values and units of {listed(keys)}."
            for place in need.refused(values)
        ]
        if faults:
            raise DataError(*faults)
        return values


def _refuse_without_unit(word: str) -> None:
    """Refuse those shared names that each model would read in its own way."""
    unit = VOCABULARY.get(word, Need()).unit
    if unit == "%":
        raise DataError(f"{word} has no unit. Give one under units: '%', or 'g/g' for a fraction.")
    if unit and (period := per_time(unit)):
        total = unit.removesuffix(f"/{period}")
        raise DataError(
            f"{word} has no unit, and each model would read it at its own time step. Give one "
            f"under units: '{total}' for the total of each row, or a rate such as '{total}/year'."
        )
