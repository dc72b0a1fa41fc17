"""Checks of settings, and of tables against one another."""

import math
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import pandas as pd

from pysbm.errors import DataError, Problems, UnitError, unknown_name
from pysbm.tables.cells import parse_times
from pysbm.tables.clock import to_axis
from pysbm.tables.events import reaching
from pysbm.tables.forcing import Need
from pysbm.tables.gaps import FILL_RULES
from pysbm.tables.problems import Key, folded, listed, place, resembles, spelt_as
from pysbm.tables.records import Records, base_name, distinct
from pysbm.tables.sheet import Sheet
from pysbm.tables.spelling import time_unit_name
from pysbm.tables.streams import Stream
from pysbm.tables.units import check_spelling


def declared_units(
    units: Mapping[str, str] | None, time_unit: str | None, problems: Problems
) -> dict[str, str]:
    """Return the units by name, with that of numeric times under ``time``."""
    if not isinstance(units, Mapping | None):
        raise DataError(f"units maps names to units, as in {{'rain': 'mm'}}; it is {units!r}.")
    declared = dict(units or {})
    for name, unit in declared.items():
        if not isinstance(unit, str):
            problems.add(f"units.{name}: a unit is text, such as 'mg C/g', not {unit!r}.")
    with problems.noted():
        named = {time_unit_name(str(u)) for u in (declared.pop("time", None), time_unit) if u}
        if len(named) > 1:
            raise DataError(f"time_unit and units.time disagree: {listed(sorted(named))}.")
        if named:
            declared["time"] = named.pop()
    return declared


def check_units(units: Iterable[tuple[str, str]], problems: Problems) -> None:
    """Refuse a misspelt unit of any name, whether or not a conversion will need it."""
    for name, unit in units:
        try:
            check_spelling(unit)
        except UnitError as error:
            advice = "Correct it, or give no unit if the values need no converting."
            problems.add(f"{name}: {error} {advice}", cause="units", kind=UnitError)


def streams(given: Mapping[str, Any] | None, problems: Problems) -> dict[str, Stream]:
    parsed = {}
    for name, stream in (given or {}).items():
        with problems.noted():
            parsed[name] = Stream.parse(stream, f"streams.{name}")
    return parsed


def fill_rules(fill: Any, problems: Problems) -> Any:
    if isinstance(fill, Mapping):
        return {name: fill_rules(rule, problems) for name, rule in fill.items()}
    if isinstance(fill, Real) and not isinstance(fill, bool) and math.isfinite(fill):
        return float(fill)
    if fill is None or fill in FILL_RULES:
        return fill
    problems.add(unknown_name("fill rule", fill, [*FILL_RULES, "a number"]))
    return None


def interpolation_rules(rules: Any, problems: Problems) -> Any:
    if isinstance(rules, Mapping):
        return {name: interpolation_rules(rule, problems) for name, rule in rules.items()}
    if rules not in (None, "hold", "linear"):
        problems.add(unknown_name("interpolation", rules, ["hold", "linear"]))
    return rules


def by_known_names(setting: str, given: Any, known: Collection[str]) -> Any:
    """Spell a setting's keys as the tables do, refusing any that no table has."""
    if not isinstance(given, Mapping):
        return given
    allowed = {*known, *map(base_name, known)}
    spelt = {spelt_as(name, allowed): value for name, value in given.items()}
    if unknown := [name for name in spelt if name not in allowed]:
        raise DataError(*(f"{setting}: {unknown_name('name', name, known)}" for name in unknown))
    return spelt


def time_axis(
    sheets: Sequence[Sheet], start: Any = None, time_unit: str | None = None
) -> tuple[float | None, bool]:
    """Return the start on the tables' axis, and whether that axis is of dates."""
    times = [(s.source, s.frame["time"]) for s in sheets if "time" in s.frame]
    times = [(source, column) for source, column in times if column.notna().any()]
    if start is not None:
        times.append(("start", _start_column(start)))
    kinds = {column.dtype.kind == "M": source for source, column in times}
    if len(kinds) > 1:
        raise DataError(
            f"{kinds[True]} has dates, but {kinds[False]} has numeric times. Use one kind; "
            "date_format reads numbers such as 1998 or 19980131 as dates."
        )
    if start is None and False in kinds:
        first, last = min(c.min() for _, c in times), max(c.max() for _, c in times)
        if form := _date_format_of(first, last, time_unit):
            raise DataError(
                f"The times in {kinds[False]} begin at {first:.0f}, which looks like a date, but "
                f'runs start at 0. Give date_format = "{form}" to read them as dates, or set start.'
            )
    return None if start is None else float(to_axis(times[-1][1])[0]), True in kinds


def _start_column(start: Any) -> pd.Series:
    with suppress(DataError):
        if (column := parse_times(pd.Series([start]))).notna().all():
            return column
    raise DataError(f"start is {start!r}. Give a number, or a date like 2024-01-31.")


def _date_format_of(first: float, last: float, time_unit: str | None) -> str | None:
    """Return the format in which numeric times make plausible dates, if there is one."""
    if time_unit in (None, "year") and 1700 <= first < last <= 2200:
        return "%Y"
    if time_unit in (None, "day") and 25_000 <= first < last <= 60_000:
        return "spreadsheet"
    digits = f"{first:.0f}"
    if "17" <= digits[:2] <= "21" and "01" <= digits[4:6] <= "12":
        return {8: "%Y%m%d", 12: "%Y%m%d%H%M"}.get(len(digits))
    return None


def check_labels(kind: str, labels: Iterable[str], problems: Problems) -> None:
    """Refuse names that differ only in case or the like: one thing would be taken for two."""
    seen: dict[str, str] = {}
    for label in sorted(set(labels)):
        other = seen.setdefault(folded(unicodedata.normalize("NFKC", label)).rstrip("."), label)
        # Short codes often differ in case on purpose, as A and a do.
        if other != label and len(label) > 2:
            problems.add(
                f"The {kind} names {other!r} and {label!r} are nearly the same. Recode one.",
                cause=f"{kind} names",
            )


def check_events_apply(
    event_keys: Collection[Key], runs: Iterable[Key], known: Collection[Key], problems: Problems
) -> None:
    """Refuse events for a site or series that is not run, and that no other table names."""
    if not event_keys:
        return
    sites, series = ({key[part] for key in known} | {""} for part in (0, 1))
    reached = {key for run in runs for key in reaching(run)}
    for key in sorted(set(event_keys) - reached):
        if key[0] not in sites or key[1] not in series:
            kind, label, labels = (
                ("site", key[0], sites) if key[0] not in sites else ("series", key[1], series)
            )
            problems.add(
                f"The events{place(key)} would never happen. "
                + unknown_name(kind, label, sorted(labels - {""})),
                cause="events",
            )


def spinup_records(records: Records, spinup: Records, needs: Mapping[str, Need]) -> Records:
    """Return the spin-up's drivers, and those of the run that have no times of their own."""
    problems = Problems(DataError)
    merged = {spelt_as(name, records): by_key for name, by_key in spinup.items()}
    spare = [name for name in merged if spelt_as(base_name(name), needs) not in needs]
    for name, by_key in records.items():
        if name in merged or not {spelt_as(n, needs) for n in (name, base_name(name))} & {*needs}:
            continue
        if alike := [other for other in spare if other not in needs and resembles(other, name)]:
            problems.add(f"The model reads {name!r}, but the spin-up has {listed(alike)}.")
        elif any(record.varies and record.grid for record in distinct(by_key)):
            problems.add(f"{name} varies during the run, so the spin-up must give it too.")
        timeless = {record: replace(record, grid=None) for record in distinct(by_key)}
        merged[name] = {key: (timeless[record], row) for key, (record, row) in by_key.items()}
    problems.raise_all()
    return merged
