"""The runs that a set of measurements needs, and their expected values from one solve."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import sympy
from numpy.typing import NDArray

from pysbm.calibration.measurements import RUN, Measurement
from pysbm.calibration.noise import Values
from pysbm.calibration.simulator import Simulator
from pysbm.calibration.starts import StartPlan
from pysbm.errors import DataError, ModelError
from pysbm.solvers.runs import Results, Run, Start, Varying, initial_name
from pysbm.system.expressions import names_in
from pysbm.tables import Clock, Data
from pysbm.tables.forcing import Forcing, Need
from pysbm.tables.problems import Key, listed

type Measured = Sequence[tuple[Measurement, pd.DataFrame]]


@dataclass(frozen=True, eq=False)
class Forcings:
    """What drives each site and series, and what sets its start."""

    runs: Mapping[Key, Forcing]
    spinups: Mapping[Key, Forcing]

    def mean(self, driver: str, rows: pd.DataFrame) -> float:
        """Return the mean of a driver at the middle of each row."""
        middles, total = (rows["begin"] + rows["at"]).to_numpy() / 2, 0.0
        for key, places in rows.groupby(RUN).indices.items():
            forcing = self.runs[key]
            total += np.interp(middles[places], forcing.times, forcing.drivers[driver]).sum()
        return total / len(rows)


def points_of(measured: Measured) -> pd.DataFrame:
    points = pd.concat([measurement.points(rows) for measurement, rows in measured])
    return points.drop_duplicates().sort_values([*RUN, "time"], ignore_index=True)


def read_forcings(
    measured: Measured,
    simulator: Simulator,
    parameters: Collection[str],
    data: Data,
    clock: Clock,
    reference: str | None,
    required: Collection[str],
    also: Collection[str],
    units: Mapping[str, str],
) -> Forcings:
    """Read the forcing of each measured run, and of its site's ``reference`` series.

    Any name in an expression that is neither the model's nor in ``parameters`` is a driver.
    The ``required`` drivers do not fall back on their defaults. ``also`` names further ones.
    Those that the model does not know are read in these ``units``.
    """
    until = points_of(measured).groupby(RUN)["time"].max().fillna(0.0).to_dict()
    if reference is not None:
        for (site, _), last in list(until.items()):
            until.setdefault((site, reference), last)
    named = {name for measurement, _ in measured for name in names_in(measurement.expression)}
    named -= {*simulator.outputs, *simulator.derived, *simulator.events, *parameters, "time"}
    drivers = {
        **{name: Need(units.get(name)) for name in sorted({*named, *also})},
        **simulator.drivers,
    }
    drivers |= {name: replace(drivers[name], default=None) for name in required}
    keys = sorted(until)
    runs = data.forcings(keys, drivers, simulator.events, clock, [until[key] for key in keys])
    return Forcings(dict(zip(keys, runs, strict=True)), {})


def is_timeless(measured: Measured) -> bool:
    return all(rows["at"].isna().all() for _, rows in measured)


def placed(measured: Measured, forcings: Forcings) -> Measured:
    """Put the rows that have no time at the start of their runs."""
    if not any(rows["at"].hasnans for _, rows in measured):
        return measured
    starts = pd.Series({key: forcing.times[0] for key, forcing in forcings.runs.items()})

    def at_start(rows: pd.DataFrame) -> pd.DataFrame:
        start = starts.reindex(pd.MultiIndex.from_frame(rows[RUN])).to_numpy()
        return rows.assign(**{t: np.where(rows[t].isna(), start, rows[t]) for t in ("begin", "at")})

    return [(measurement, at_start(rows)) for measurement, rows in measured]


def with_spinups(
    forcings: Forcings,
    start: StartPlan,
    simulator: Simulator,
    data: Data,
    clock: Clock,
    reference: str | None,
) -> Forcings:
    """Choose the forcing that sets each computed start: a spin-up table's, or else a run's own."""
    if start.start.method == "given":
        return forcings
    keys = list(forcings.runs)
    spinups = data.spinup_forcings(keys, simulator.drivers, simulator.events, clock)
    own = dict(zip(keys, spinups, strict=True)) if spinups else forcings.runs
    if reference is not None:
        return replace(forcings, spinups={key: own[key[0], reference] for key in keys})
    if start.shared and not spinups:
        first = {site: own[site, series] for site, series in keys}
        if differing := [key for key in keys if not _same(own[key], first[key[0]])]:
            series = [series for site, series in keys if site == differing[0][0]]
            raise ModelError(
                _unshared(f"The series {listed(series)} have different drivers or events")
            )
    return replace(forcings, spinups=own)


def _unshared(reason: str) -> str:
    return (
        f"{reason}, so each would start adapted to its own treatment. Name the one that sets the "
        "start, as in initial = {'method': 'steady', 'series': 'control'}, or set 'shared' to "
        "false if they did start apart."
    )


def _same(a: Forcing, b: Forcing) -> bool:
    pairs: list[tuple[Values, Values]] = [(a.drivers, b.drivers), (a.events, b.events)]
    return np.array_equal(a.times, b.times) and all(
        np.array_equal(one[name], other[name]) for one, other in pairs for name in one
    )


class Simulation:
    """One run for each site and series, cut into the periods over which parameters hold.

    Attributes
    ----------
    periods
        The ``site``, ``series`` and ``year`` of each period, and its ``run``. Without
        ``by_year``, a run is one period.
    apart
        Whether a steady state that fails leaves those of the other runs standing.
    """

    apart = False

    def __init__(
        self, measured: Measured, forcings: Forcings, clock: Clock, *, by_year: bool
    ) -> None:
        self.measured = measured
        points = points_of(measured)
        measured_keys = set(points[RUN].itertuples(index=False, name=None))
        # A series that only sets the start is wanted at its first instant.
        idle = [(*k, f.times[0]) for k, f in forcings.runs.items() if k not in measured_keys]
        if idle:
            points = pd.concat([points, pd.DataFrame(idle, columns=points.columns)])
            points = points.sort_values([*RUN, "time"], ignore_index=True)
        self._points = pd.MultiIndex.from_frame(points)
        all_times = points["time"].to_numpy(float)
        self.runs: list[Run] = []
        periods: list[tuple] = []
        for key, places in sorted(points.groupby(RUN).indices.items()):
            forcing, times = forcings.runs[key], all_times[places]
            name = ", ".join(f"{c} {part!r}" for c, part in zip(RUN, key, strict=True) if part)
            if times[0] < forcing.times[0]:
                asked, first = (
                    clock.show(float(clock.model_to_axis(t))) for t in (times[0], forcing.times[0])
                )
                run = f"The run of {name}" if name else "The run"
                raise DataError(f"{run} starts at {first}, and is wanted at {asked}.")
            years, starts = np.zeros(1, dtype=np.int64), forcing.times[:1]
            if by_year:
                years, starts = clock.years(forcing.times[0], times[-1])
            periods += [(len(self.runs), *key, year) for year in years]
            spinup = forcings.spinups.get(key)
            spinup = None if spinup is forcing else spinup
            self.runs.append(Run(name or "the run", forcing, times, starts[1:], spinup, key, clock))
        self.periods = pd.DataFrame(periods, columns=["run", *RUN, "year"])

    @property
    def extents(self) -> dict[Key, tuple[Forcing, float]]:
        """The forcing of each site and series, and the last time at which it is wanted."""
        return {run.key: (run.forcing, run.times[-1]) for run in self.runs}

    def bring_to_rest(self, simulator: Simulator) -> None:
        """Let outputs read the mean drivers that make the start steady, and not their first row."""
        if not any(run.spinup or run.forcing.end < np.inf for run in self.runs):
            return
        starts = [replace(r, forcing=r.spinup or r.forcing, spinup=None) for r in self.runs]
        self.runs = simulator.at_rest([r.under(r.forcing, r.forcing.times[:1]) for r in starts])

    def with_only(self, measured: Measured) -> Self:
        """Return the same runs with other measurements, of rows that they cover."""
        other = copy.copy(self)
        other.measured = measured
        return other

    def locate(self, runs: pd.DataFrame, times: pd.Series) -> NDArray[np.intp]:
        return self._points.get_indexer(pd.MultiIndex.from_frame(runs.assign(time=times)))

    def solve(self, simulator: Simulator, values: Values, start: Start) -> Results:
        """Simulate with scalars, and with vectors that hold one value for each period."""
        values = _indexed(values, np.arange(len(self.periods)))
        # Streams of one expression share its result, and with it whatever they make of it alike.
        asked: dict[bool, dict[sympy.Expr, str]] = {True: {}, False: {}}
        answers = [
            (name, m.kind == "instant", asked[m.kind == "instant"].setdefault(expression, name))
            for m, _ in self.measured
            for name, expression in m.wanted.items()
        ]
        instants, totals = ({name: e for e, name in own.items()} for own in asked.values())
        if self.apart:
            found, codes = simulator.steady(self.runs, values, instants)
            masked = {name: pt.where(codes > 0, np.nan, v.T).T for name, v in found.items()}
            results = Results(masked, {}, {})
        else:
            results = simulator.run(
                self.runs, values, instants=instants, totals=totals, start=start
            )
        return Results(
            {name: results.instants[first] for name, instant, first in answers if instant},
            {name: results.totals[first] for name, instant, first in answers if not instant},
            results.start,
        )

    def start_of_reference(
        self, simulator: Simulator, values: Values, start: Start, reference: str | None
    ) -> dict[str, Any]:
        """Return for each period the pools with which its site's ``reference`` series starts.

        This is how series share a start when they differ in parameters as well as drivers.
        """
        if reference is None:
            raise ModelError(_unshared("A parameter varies by series"))
        if start.stock and start.scale_run:
            raise ModelError(
                "Series that differ in parameters cannot share inputs scaled to a stock. "
                "Give spin-up drivers, or set 'shared' to false."
            )
        firsts = self.periods[self.periods["series"] == reference].drop_duplicates("run")
        runs = [self.runs[number] for number in firsts["run"]]
        runs = [replace(run, times=run.forcing.times[:1], changes=np.empty(0)) for run in runs]
        indexed = _indexed(values, firsts.index.to_numpy())
        found = simulator.run(runs, indexed, instants={}, totals={}, start=start).start
        which = pd.Index(firsts["site"]).get_indexer(self.periods["site"])
        return {initial_name(pool): found[initial_name(pool)][which] for pool in simulator.pools}

    def expected(self, results: Results, xp: Any) -> list[Any]:
        return [m.expected(rows, results, self.locate, xp) for m, rows in self.measured]


def _indexed(values: Values, index: NDArray[np.int64]) -> dict[str, Any]:
    """Return the values of the periods in ``index``, in the simulator's form."""

    def indexed(value: Any) -> Any:
        if isinstance(value, Varying):
            return Varying(value.values, value.index[index])
        return Varying(value, index) if getattr(value, "ndim", 0) else value

    return {name: indexed(value) for name, value in values.items()}
