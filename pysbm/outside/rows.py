"""One run as rows in time: the table that a program is given, and what its answer amounts to."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pysbm.errors import DataError
from pysbm.outside.programs import Conditions, RunFailed
from pysbm.solvers import regrid
from pysbm.solvers.runs import Run
from pysbm.system import System
from pysbm.tables.forcing import Floats
from pysbm.tables.layout import find_column
from pysbm.tables.problems import listed

# A time that a program has printed with a few digits is still that of its row.
_NEAR = 1e-3


class Rows:
    """A row for each step; without steps, for each driver change, event and wanted time.

    Attributes
    ----------
    given
        The time, drivers and rates of events in each row, for expressions to read.
    period
        The period of the run in which each row begins.
    """

    def __init__(self, system: System, run: Run, *, has_instants: bool) -> None:
        self.run, self.step = run, system.step
        start = run.forcing.times[0]
        last = run.times.max(initial=start)
        if self.step:
            # Totals up to the start of a step do not need that step, which may have no drivers.
            until = last if has_instants else max(start, last - _NEAR * self.step)
            forcing = regrid.averaged(
                system, run.forcing, regrid.step_edges(start, self.step, until)
            )
        else:
            events = [times for times, _ in run.forcing.events.values()]
            times = np.unique(np.concatenate([run.forcing.times, run.times, run.changes, *events]))
            times = times[(times >= start) & (times <= last)]
            forcing = regrid.averaged(system, run.forcing, np.append(times, last + _NEAR))
        self.times, self.widths = forcing.times, np.diff(forcing.times, append=forcing.end)
        self.given = {"time": self.times, **forcing.drivers}
        nudged = self.times - regrid.ROUNDING * self.widths
        self.wanted = np.searchsorted(nudged, run.times, "right") - 1
        self.period = np.searchsorted(run.changes, 2 * self.times - nudged, "right")
        self._covered = run.times - self.times[self.wanted]

        table: dict[str, Any] = {"time": self.times}
        if run.clock is not None and run.clock.dated:
            table["date"] = run.clock.from_model(self.times)
        table |= {name: forcing.drivers[name] for name in system.drivers}
        table |= {name: forcing.drivers[name] * self.widths for name in system.events}
        self.conditions = Conditions(*run.key, pd.DataFrame(table))

    def instants(self, values: Any) -> Floats:
        return np.broadcast_to(values, self.times.shape)[self.wanted]

    def totals(self, rates: Any) -> Floats:
        rates = np.array(np.broadcast_to(rates, self.times.shape))
        # Only differences are used, so a program may leave out the rows before the first.
        early = rates[: self.wanted.min(initial=len(rates))]
        early[np.isnan(early)] = 0.0
        before = np.append(0.0, np.cumsum(rates * self.widths))[self.wanted]
        return before + np.where(self._covered > 0, rates[self.wanted] * self._covered, 0.0)

    def outputs(self, answer: Any, names: Collection[str]) -> dict[str, Floats]:
        """Return these outputs in each row, with NaN in the rows that the answer leaves out."""
        if not isinstance(answer, Mapping | pd.DataFrame):
            raise RunFailed("gave no table or dict of outputs", f"it gave {type(answer).__name__}")
        headers = [header for header in answer if isinstance(header, str)]
        timed = next((answer[name] for name in ("time", "date") if name in headers), None)
        places, kept = (slice(None), slice(None)) if timed is None else self._places(timed)
        expected = len(self.times if timed is None else timed)
        outputs = {}
        for name in names:
            if (header := find_column(name, headers)) is None:
                raise RunFailed(f"gave no numbers for {name}", f"it gave {listed(headers)}")
            try:
                values = np.asarray(answer[header], dtype=float)
            except (TypeError, ValueError) as error:
                raise RunFailed(f"gave no numbers for {name}", str(error)) from None
            if values.shape != (expected,):
                sizes = f"shape {values.shape}, for {expected} rows"
                raise RunFailed(f"did not give one {name} per row", sizes)
            outputs[name] = np.full(len(self.times), np.nan)
            outputs[name][places] = values[kept]
        return outputs

    def _places(self, given: Any) -> tuple[Any, Any]:
        """Return the rows that these times stand for, and which of the times stand for one."""
        times = np.asarray(given)
        if times.dtype.kind not in "fiu":
            assert self.run.clock is not None
            try:
                times = self.run.clock.to_model(times)
            except DataError as error:
                raise RunFailed("gave times that cannot be used", str(error)) from None
        if np.array_equal(times, self.times):
            return slice(None), slice(None)
        places = pd.Index(self.times).get_indexer(times, method="nearest")
        kept = np.abs(times - self.times[places]) <= _NEAR * self.widths[places]
        inside = (times > self.times[0]) & (times < self.times[-1])
        if self.step and (between := times[inside & ~kept]).size:
            raise RunFailed(
                "gave results between its steps",
                f"one is at time {between[0]:g}: set step, or daily under results",
            )
        if len(np.unique(places[kept])) < kept.sum():
            raise RunFailed("gave several results for one time", "choose among them with keep")
        return places[kept], kept
