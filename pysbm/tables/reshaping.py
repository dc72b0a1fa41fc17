"""The options of a ``Table`` that name, recode and filter what was read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pysbm.errors import DataError, unknown_name
from pysbm.tables import cells
from pysbm.tables.decimals import with_decimal_points
from pysbm.tables.layout import find_column
from pysbm.tables.problems import counted, listed
from pysbm.tables.sheet import MAX_ROWS, Sheet
from pysbm.tables.table import Table, by_layer
from pysbm.tables.tidy import LABELS, kind_of, with_standard_names, with_time

_NEVER_NUMBERS = (*LABELS, "event", "date", "profile")


def reshape(sheet: Sheet, table: Table, role: str) -> Sheet:
    """Apply the options in the order that ``Table`` lists them."""
    frame, known_units = sheet.frame, dict(sheet.units)
    if table.pattern is not None:
        frame = _melt(frame, table, known_units if role == "observations" else {})
    frame = with_standard_names(_rename(frame, table.columns, known_units), role)
    frame = _add_constants(frame, table.constants)
    for name, pattern in table.extract.items():
        frame = frame.assign(
            **{(name := _column("extract", name, frame)): _extract(frame[name], pattern)}
        )
    for name, codes in table.recode.items():
        if name != "column" or table.pattern is None:
            frame = frame.assign(
                **{(name := _column("recode", name, frame)): _recode(frame[name], codes)}
            )
    sheet = _filter(sheet.with_frame(frame), table, ranges=False)
    frame = sheet.frame
    in_use = _numeric_columns(frame, table, role)
    if table.path:
        frame = with_decimal_points(frame, in_use, table.decimal)
    if table.missing:
        values = [name for name in in_use if name not in ("time", "year", "month", "day")]
        frame = frame.assign(**{name: _blank(frame[name], table.missing) for name in values})
    if role not in ("sites", "profiles"):
        frame = with_time(frame, table.date_format)
    sheet = _filter(sheet.with_frame(frame), table, ranges=True)
    sheet = _adjust_values(sheet, table)
    frame = sheet.frame
    if table.select:
        frame = frame[[_column("select", name, frame) for name in table.select]]
    if role == "observations":
        if "value" in known_units and "unit" not in frame and not table.units:
            frame = frame.assign(unit=known_units["value"])
        known_units = {}
    units = {name: unit for name, unit in known_units.items() if name in frame}
    return replace(sheet, frame=frame, units=units | table.units)


def _column(option: str, name: str, columns: Iterable[str]) -> str:
    found = find_column(name, columns)
    if found is None:
        raise DataError(f"{option}: {unknown_name('column', name, columns)}")
    return found


def _melt(frame: pd.DataFrame, table: Table, units: Mapping[str, str]) -> pd.DataFrame:
    """Stack the columns whose headers match the pattern, with its groups as new columns."""
    blocks: dict[tuple[tuple[str, str], ...], dict[str, str]] = {}
    for header in frame:
        if match := re.fullmatch(table.pattern or "", header, re.IGNORECASE):
            groups = match.groupdict("")
            target = groups.pop("column", "")
            target = table.recode.get("column", {}).get(target, target) or table.into or "value"
            if header in units:
                groups["unit"] = units[header]
            block = blocks.setdefault(tuple(groups.items()), {})
            if block.setdefault(target, header) != header:
                raise DataError(
                    f"pattern: it does not tell {block[target]!r} from {header!r}. "
                    "Capture the difference in a group, such as (?P<replicate>...)."
                )
    if not blocks:
        raise DataError(f"pattern: it matches none of the headers {listed(frame)}.")
    if len(blocks) * len(frame) > MAX_ROWS:
        raise DataError(f"pattern: the stacked table is over the limit of {MAX_ROWS:,} rows.")
    shared = frame.drop(columns=[header for block in blocks.values() for header in block.values()])
    rows = frame.index.astype("str")
    return pd.concat(
        shared.assign(**dict(labels), **{name: frame[h] for name, h in block.items()}).set_axis(
            rows + f" under {' and '.join(map(repr, block.values()))}"
        )
        for labels, block in blocks.items()
    )


def _rename(
    frame: pd.DataFrame, columns: Mapping[str, list[str]], units: dict[str, str]
) -> pd.DataFrame:
    if not columns:
        return frame
    made, used = {}, set()
    for name, wanted in columns.items():
        first, *rest = (_column(f"columns.{name}", header, frame) for header in wanted)
        made[name] = frame[first]
        for header in rest:
            made[name] = (
                cells.as_text(made[name]) + " " + cells.as_text(frame[header])
            ).str.strip()
        if not rest:
            used.add(first)
            units |= {name: units[first]} if first in units else {}
    displaced = {find_column(name, frame) for name in made if len(name) > 2}
    return frame.drop(columns=[*used | displaced - {None}]).assign(**made)


def _add_constants(frame: pd.DataFrame, constants: Mapping[str, Any]) -> pd.DataFrame:
    if clashes := [name for name in constants if name in frame]:
        raise DataError(f"constants: the table has {listed(clashes)} already.")
    several = {n: v for n, v in constants.items() if n in ("site", "series") and np.ndim(v)}
    if single := by_layer({n: v for n, v in constants.items() if n not in several}):
        added = {name: np.full(len(frame), value) for name, value in single.items()}
        frame = pd.DataFrame({**dict(frame.items()), **added}, index=frame.index)
    for name, labels in several.items():
        frame = pd.concat(frame.assign(**{name: label}) for label in labels)
    return frame


def _extract(column: pd.Series, pattern: str) -> pd.Series:
    found = cells.as_text(column).str.extract(pattern).iloc[:, 0]
    cells.refuse(column, found.isna(), f"does not match {pattern!r}.")
    return found


def _present(option: str, column: pd.Series, values: Iterable[Any]) -> list[str]:
    """Return each value as the column spells it. One that no row has is likely a slip."""
    labels = cells.parse_labels(column).unique().tolist()
    spelt = {v: find_column(cells.cell_text(v), labels) for v in values}
    if absent := [cells.cell_text(v) for v, label in spelt.items() if label is None]:
        raise DataError(
            *(f"{option}.{column.name}: {unknown_name('value', v, labels)}" for v in absent)
        )
    return [label for label in spelt.values() if label is not None]


def _recode(column: pd.Series, codes: Mapping[str, str]) -> pd.Series:
    text = cells.parse_labels(column)
    mapping = dict(zip(_present("recode", column, codes), codes.values(), strict=True))
    return text.map(mapping).fillna(text).astype("str")


def _filter(sheet: Sheet, table: Table, *, ranges: bool) -> Sheet:
    """Apply the filters by value, or those by range, which need readable numbers and dates."""
    matches = [
        (option, name, (_within if ranges else _among)(sheet.frame, option, name, rule))
        for option, rules in (("keep", table.keep), ("drop", table.drop))
        for name, rule in rules.items()
        if isinstance(rule, Mapping) == ranges
    ]
    kept, notes = np.ones(len(sheet.frame), dtype=bool), []
    for option, name, match in matches:
        lost = kept & (match if option == "drop" else ~match)
        kept &= ~lost
        if lost.any():
            notes.append(f"left out {counted(lost.sum(), 'row')} by {option}.{name}.")
    if not kept.any():
        raise DataError("keep and drop leave no rows.")
    return sheet.with_frame(sheet.frame[kept], *notes) if notes else sheet


def _among(frame: pd.DataFrame, option: str, name: str, rule: Any) -> np.ndarray:
    column = frame[_column(option, name, frame)]
    values = _present(option, column, rule if isinstance(rule, list | tuple) else [rule])
    return cells.parse_labels(column).isin(values).to_numpy()


def _within(frame: pd.DataFrame, option: str, name: str, rule: Mapping[str, Any]) -> np.ndarray:
    if not rule or rule.keys() - {"min", "max"}:
        raise DataError(f"{option}.{name}: a range has min, max or both.")
    column = cells.parse_times(frame[_column(option, name, frame)])
    within = np.ones(len(frame), dtype=bool)
    for side, given in rule.items():
        limit = cells.parse_times(pd.Series([given], name=f"{option}.{name}.{side}"))
        if limit.dtype != column.dtype:
            raise DataError(
                f"{option}.{name}: {side} and the column must both be dates or numbers."
            )
        # A last date includes the whole of that day.
        whole_day = column.dtype.kind == "M" and limit[0] == limit[0].normalize()
        values = column.dt.normalize() if whole_day else column
        within &= (values >= limit[0] if side == "min" else values <= limit[0]).to_numpy()
    return within


def _numeric_columns(frame: pd.DataFrame, table: Table, role: str) -> list[str]:
    used = table.select or (kind_of(role).names if kind_of(role).closed else frame.columns)
    ranges = [n for n, rule in (table.keep | table.drop).items() if isinstance(rule, Mapping)]
    adjusted = [*table.valid, *table.scale, *table.offset]
    found = (find_column(name, frame) for name in [*used, *ranges, *adjusted])
    return [name for name in dict.fromkeys(found) if name and name not in _NEVER_NUMBERS]


def _blank(column: pd.Series, codes: list[str]) -> pd.Series:
    numbers = [float(code.replace("−", "-")) for code in codes if re.fullmatch(cells.NUMBER, code)]
    if not cells.is_text(column):
        return column.mask(column.isin(numbers))
    text = cells.as_text(column)
    as_number = text.where(text.str.fullmatch(cells.NUMBER)).str.replace("−", "-").astype(float)
    return text.mask(text.isin(codes) | as_number.isin(numbers), "")


def _adjust_values(sheet: Sheet, table: Table) -> Sheet:
    for name, (low, high) in table.valid.items():
        values = cells.parse_numbers(sheet.frame[name := _column("valid", name, sheet.frame)])
        outside = (values < low) | (values > high)
        count = counted(outside.sum(), "value")
        note = f"took {count} of {name} outside {low:g} to {high:g} as missing."
        frame = sheet.frame.assign(**{name: values.mask(outside)})
        sheet = sheet.with_frame(frame, *[note] * bool(outside.any()))
    frame = sheet.frame
    factors = {_column("scale", name, frame): factor for name, factor in table.scale.items()}
    offsets = {_column("offset", name, frame): offset for name, offset in table.offset.items()}
    if "value" in factors and "sd" in frame and (not table.select or "sd" in table.select):
        factors.setdefault("sd", abs(factors["value"]))
    changed = {
        name: cells.parse_measurements(frame[name]) * factors.get(name, 1) + offsets.get(name, 0)
        for name in factors | offsets
    }
    return sheet.with_frame(frame.assign(**changed))
