"""Assembling records and events into the forcings that one model asks for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pysbm.errors import DataError, Problems, unknown_name
from pysbm.tables.clock import Clock
from pysbm.tables.cohorts import Cohort, Finder
from pysbm.tables.events import Events
from pysbm.tables.forcing import Floats, Need
from pysbm.tables.gaps import Fill
from pysbm.tables.names import columns_for
from pysbm.tables.problems import Key, place
from pysbm.tables.readings import Reader
from pysbm.tables.records import Record, Records
from pysbm.tables.stack import Pulses, Stack, alike

MAX_YEARS = 100_000
_NEEDS: dict[Fill, str] = {
    "linear": "needs values on both sides",
    "hold": "needs an earlier value",
    "climatology": "needs the same dates in another year",
}


@dataclass(frozen=True)
class Assembler:
    """Builds forcings from the tables of a run, or of its spin-up.

    ``named`` holds the columns of any needs that are not to be found by their own name.
    """

    records: Records
    events: Events
    reader: Reader
    unreadable: Mapping[str, str]
    needs: Mapping[str, Need]
    event_needs: Mapping[str, Need]
    named: Mapping[str, list[str]] = field(default_factory=dict)
    problems: Problems = field(default_factory=lambda: Problems(DataError))

    @property
    def clock(self) -> Clock:
        return self.reader.clock

    @cached_property
    def given(self) -> list[str]:
        return [*dict.fromkeys([*self.records, *self.reader.sites.properties, *self.unreadable])]

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The columns of each driver that can be read. The rest are among the ``problems``."""
        taken = {column for found in self.named.values() for column in found} - {*self.needs}
        given, columns = [column for column in self.given if column not in taken], {}
        for name in self.needs:
            with self.problems.noted():
                found = (
                    self.named[name] if name in self.named else columns_for(name, self.needs, given)
                )
                if unread := [self.unreadable[c] for c in found if c in self.unreadable]:
                    raise DataError(*unread)
                columns[name] = found
        for name in self.events.names:
            if name not in self.event_needs:
                self.problems.add(
                    f"{unknown_name('event', name, self.event_needs)} "
                    "Recode it, or drop its rows if this model is to do without it."
                )
        return columns

    def cohorts(self, keys: Sequence[Key]) -> Iterator[Cohort]:
        finder = Finder(self.records, self.reader.sites, self.problems)
        return finder.cohorts(keys, self.columns, self.needs)

    def assemble(
        self, cohort: Cohort, starts: Floats, untils: Floats, *, cyclic: bool = False
    ) -> Iterator[Stack]:
        """Build forcings from ``starts``, which must reach ``untils``; both on the tables' axis.

        They run as far as the tables allow, so that their time means do not depend on ``untils``.
        Constants hold for ever, but for whole years if anything recurs, as ``cyclic`` events do.
        """
        for members in alike(starts.tolist()):
            part, start = cohort.part(members), float(starts[members[0]])
            until = np.maximum(start, untils[members])
            ends = self._ends(part, start, until)
            recurs = self.events.recur(part.keys) | any(r.is_climatology for r in part.records)
            if cyclic:
                recurs |= self.events.span(part.keys)[1] > -math.inf
            if (yearly := recurs & (ends == math.inf)).any():
                ends[yearly] = self._whole_years(start, until[yearly])
            # Under constants, the last event decides how many months are written out.
            lasts = [
                np.where(ends == math.inf, self.events.span(part.keys, name)[1], 0).tolist()
                for name in self.events.names
                if math.inf in ends
            ]
            for same in alike(zip(ends.tolist(), *lasts, strict=True)):
                yield self._stack(part.part(same), start, float(ends[same[0]]))

    def cycles(self, cohort: Cohort, starts: Floats) -> Iterator[Stack]:
        """Build one pass through a spin-up: its rows, or else whole years if anything recurs."""
        grids = [record.grid for record in cohort.records if record.grid is not None]
        first_events, last_events = self.events.span(cohort.keys)
        if rows := [grid.edges for grid in grids if len(grid.edges) > 2]:
            starts = np.minimum(first_events, min(edges[0] for edges in rows))
            return self.assemble(cohort, starts, np.maximum(last_events, max(e[-1] for e in rows)))
        starts = np.maximum(starts, max((grid.edges[0] for grid in grids), default=-math.inf))
        return self.assemble(cohort, starts, last_events, cyclic=True)

    def _stack(self, cohort: Cohort, start: float, end: float) -> Stack:
        reader = self.reader
        grids = {(r.grid, r.is_climatology): r for r in cohort.records}.values()
        # A row that starts at the end, but for rounding, may be a gap.
        limit = end - self._slack(end - start)
        inside = [
            e[(e > start) & (e < limit)] for e in (reader.edges(r, start, end) for r in grids)
        ]
        axis = np.unique(np.concatenate([[start], *inside]))
        drivers, slopes, events = {}, {}, {}
        for name, layers in cohort.found.items():
            need = self.needs[name]
            with self.problems.noted(name, cause=name):
                pairs = [
                    reader.sample(column, need, record, cohort.keys, axis, end)
                    for column, record in zip(self.columns[name] or [name], layers, strict=True)
                ]
                drivers[name] = _by_layer([values for values, _ in pairs], need.layers)
                if any(slope is not None and slope.any() for _, slope in pairs):
                    level = np.zeros((1, len(axis)))
                    rates = [level if slope is None else slope for _, slope in pairs]
                    slopes[name] = _by_layer(rates, need.layers)
        for name, need in self.event_needs.items():
            with self.problems.noted(name, cause=name):
                runs, when, amounts = self.events.between(name, cohort.keys, start, end, self.clock)
                if len(runs):
                    amounts = reader.amounts(name, need, cohort.keys, Pulses(runs, when, amounts))
                events[name] = Pulses(runs, self.clock.axis_to_model(when), amounts)
        last = float(self.clock.axis_to_model(np.array(end))) if end < math.inf else end
        return Stack(cohort.numbers, self.clock.axis_to_model(axis), last, drivers, slopes, events)

    def _slack(self, span: float) -> float:
        return 1e-3 if self.clock.dated else 1e-9 * span if span < math.inf else 0.0

    def _whole_years(self, start: float, untils: Floats) -> Floats:
        """Return the first anniversary of ``start`` after each of ``untils``."""
        first, lasts = self.clock.axis_to_months(np.array(start)), self.clock.axis_to_months(untils)
        if not lasts.max() - first < 12 * MAX_YEARS:
            raise DataError(f"A yearly cycle can be repeated for at most {MAX_YEARS:,} years.")
        return self.clock.months_to_axis(first + 12 * ((lasts - first) // 12 + 1))

    def _ends(self, cohort: Cohort, start: float, until: Floats) -> Floats:
        """Return how far each run's records all run from ``start`` without a gap."""
        ends = np.full(len(until), math.inf)
        for name, layers in cohort.found.items():
            for record in layers:
                if record.grid is None and not record.varies:
                    continue
                reach, faulty, why = self._reach(record, start, until)
                for run in np.flatnonzero(faulty).tolist():
                    where = f"{record.source}: {name}{place(cohort.keys[run])}"
                    self.problems.add(f"{where} {why(run)}", cause=name)
                ends = np.where(faulty, ends, np.minimum(ends, np.maximum(reach, until)))
        return ends

    def _reach(
        self, record: Record, start: float, until: Floats
    ) -> tuple[Floats, NDArray[np.bool_], Callable[[int], str]]:
        """Return where a record stops for each run, whether that is too soon, and how to say so."""
        missing, show = np.isnan(record.values), self.clock.show
        rows = np.arange(len(until)) % len(missing)
        if record.grid is None:
            return (
                np.full(len(until), math.inf),
                missing.any(axis=1)[rows],
                lambda run: f"is empty in month {missing[rows[run]].argmax() + 1}.",
            )
        edges = record.grid.edges
        missing[:, : np.searchsorted(edges[1:], start, "right")] = False
        firsts = np.where(missing.any(axis=1), missing.argmax(axis=1), len(edges) - 1)[rows]
        reach, slack = edges[firsts], self._slack(edges[-1] - edges[0])

        def why(run: int) -> str:
            first, own = firsts[run], missing[rows[run]]
            if edges[0] > start:
                return (
                    f"begins at {show(edges[0])}, but the run starts at {show(start)}. "
                    "Extend it, drop what comes earlier, or set start."
                )
            if not own.any():
                return (
                    f"ends at {show(edges[-1])}, but is needed until {show(until[run])}. "
                    "Extend it, or drop the later times."
                )
            length = np.append(own[first:], False).argmin()
            gaps = np.count_nonzero((np.diff(own * 1, prepend=0) == 1) & (edges[:-1] < until[run]))
            return (
                f"has a gap from {show(edges[first])} to {show(edges[first + length])}"
                + f" (the first of {gaps:,})" * bool(gaps > 1)
                + _advice(record.fill)
            )

        return reach, (edges[0] > start) | (reach < until - slack) | (reach <= start), why


def _advice(rule: Fill | None) -> str:
    if rule is None:
        return (
            ". Supply the values, or give a fill rule that covers it: 'linear', 'hold', "
            "'climatology' or a number."
        )
    return (
        f", which the rule {rule!r} cannot fill: it {_NEEDS[rule]}. Supply the values, give "
        "another rule, or leave out the times that need them."
    )


def _by_layer(layers: Sequence[Floats], count: int | None) -> Floats:
    if count is None:
        return layers[0]
    joined = np.stack(np.broadcast_arrays(*layers), axis=-1)
    return np.broadcast_to(joined, (*joined.shape[:2], count))
