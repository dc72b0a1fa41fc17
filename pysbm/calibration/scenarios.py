"""One set of tables run from posterior draws: the work behind a prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.calibration.dependence import Mask
from pysbm.calibration.depths import DEPTH
from pysbm.calibration.measurements import RUN, Measurement
from pysbm.calibration.noise import Values
from pysbm.calibration.plan import Plan
from pysbm.calibration.posterior_runs import PosteriorRuns
from pysbm.calibration.simulation import Forcings, is_timeless, placed, with_spinups
from pysbm.calibration.wanted import Wanted, depth_labels
from pysbm.errors import DataError, FitError
from pysbm.tables import Data
from pysbm.tables.forcing import Floats, Forcing
from pysbm.tables.problems import Key

TABLES = ("drivers", "events", "sites", "data")
UNCERTAINTY = ("parameters", "sites", "residual")
MAX_VALUES = 10**9
_AXES = [*RUN, "time"]


class Scenario:
    """The runs that predict some outputs under some tables.

    Parameters
    ----------
    started_as
        Another scenario, whose starting pools this one takes.
    """

    def __init__(
        self,
        plan: Plan,
        tables: Mapping[str, Any],
        times: Any,
        outputs: Sequence[str] | str | None,
        select: Mapping[str, Any] | None,
        started_as: Self | None = None,
        *,
        depths: Sequence[float] | None = None,
        totals: bool = False,
    ) -> None:
        self.plan, self.totals = plan, totals
        changes = {name: table for name, table in tables.items() if table is not None}
        data = changes.pop("data", plan.data)
        if not isinstance(data, Data):
            raise FitError(f"data must be a pysbm.Data, not a {type(data).__name__}.")
        observed, given = plan.data if data.observations.empty else data, data
        if changes:
            data = data.replace(observations=None, **changes)
            data = data.from_first_drivers() if "drivers" in changes else data
        wanted = Wanted(times, outputs, select, depths, totals=totals)
        try:
            self._set_up(data, observed, wanted, started_as)
        except DataError:
            # Some of the drivers, too few to run on, change those alone. A misspelt one does not.
            usual = started_as.data if started_as else given
            if "drivers" not in changes or not {*data.driver_names} < {*usual.driver_names}:
                raise
            self._set_up(data.with_drivers_of(usual, given), observed, wanted, started_as)

    def _set_up(self, data: Data, observed: Data, wanted: Wanted, started_as: Self | None) -> None:
        plan = self.plan
        own_clock = data.clock(plan.simulator.time_unit, calendar=plan.clock.calendar)
        if own_clock.dated and not plan.clock.dated:
            raise DataError("The fit has numeric times, so these tables cannot have dates.")
        if plan.clock.dated and not own_clock.dated:
            # Constants have no dates of their own, so they hold from the start.
            data = data.replace(start=str(plan.clock.from_model([0.0])[0]))
        self.clock = plan.clock if plan.clock.dated else own_clock
        self.data = data
        self.measured = wanted.measured(plan, self._keys(), data, observed, self.clock)
        self.at_rest = is_timeless(self.measured)
        self.forcings = self._forcings(started_as)
        self.measured = [
            (measurement, rows.assign(time=self.clock.from_model(rows["at"])))
            for measurement, rows in placed(self.measured, self.forcings)
        ]
        self.simulation = plan.simulation_of(
            self.measured, self.forcings, data.sites, at_rest=self.at_rest
        )
        used = plan.used
        if observed is not plan.data:
            used = plan.start.used_observations(observed, self.clock, self.forcings.runs)
        self.local = plan.local_values(self.simulation.periods, data, used)

    def keep_failures(self) -> None:
        """Let a run that cannot be solved leave the others standing."""
        start = self.plan.start.start
        if not (self.at_rest and start.method == "steady") or start.stock or self.plan.reference:
            raise FitError(
                "failures='keep' is for steady states: give no times, and a fit whose observations "
                "have none and whose runs each come to their own rest."
            )
        self.simulation.apart = True

    def _keys(self) -> pd.DataFrame:
        """Return the runs that the tables name. Where they name none, those of the fit serve.

        Events only add runs: a control is one that they do not name.
        """
        keys, fitted = (
            pd.DataFrame(data.keys, columns=RUN) for data in (self.data, self.plan.data)
        )
        has_sites, has_series = (any(k[i] for k in self.data.vouched_keys) for i in (0, 1))
        if not has_sites:
            series = keys.loc[(keys["site"] == "") | has_series, ["series"]]
            series = series if len(series) else pd.DataFrame({"series": [""]})
            known = fitted[["site"]].drop_duplicates().merge(series, how="cross")
            keys = pd.concat([keys[keys["site"] != ""], known])
        if not has_series:
            known = keys[["site"]].drop_duplicates().merge(fitted, how="left")
            everywhere = fitted[["series"]].drop_duplicates()
            new = known.loc[known["series"].isna(), ["site"]].merge(everywhere, how="cross")
            keys = pd.concat([keys[keys["series"] != ""], known.dropna(), new])
        return keys.drop_duplicates()

    def _forcings(self, started_as: Self | None) -> Forcings:
        plan = self.plan
        earlier = started_as.forcings if started_as else plan.forcings
        # A steady state has no history: it is that of the new tables.
        earlier = Forcings({}, {}) if self.at_rest else earlier
        # A new series at a known site starts like that site's others.
        known_runs, known_spinups = (
            {**{(site, None): forcing for (site, _), forcing in known.items()}, **known}
            for known in (earlier.runs, earlier.spinups)
        )
        sites = {site for _, rows in self.measured for site in rows["site"].unique()}
        by_series = "series" in plan.parameters.columns_of(plan.simulator.parameters)
        all_known = all((site, None) in known_runs for site in sites)
        reference = None if all_known and not by_series else plan.reference
        tables = (self.data, self.clock, reference)
        # A driver that new tables leave out must not quietly drop to its default.
        given = [
            name
            for name, need in plan.simulator.drivers.items()
            if self.data is not plan.data
            and not plan.data.from_events(need)
            and any(
                (run.drivers[name] != need.default).any() for run in plan.forcings.runs.values()
            )
        ]
        runs = plan.read_forcings(self.measured, *tables, given).runs
        runs = {key: _continued(_find(known_runs, key), run, key) for key, run in runs.items()}
        new = {key: run for key, run in runs.items() if _find(known_spinups, key) is None}
        spinups = {key: _find(known_spinups, key) for key in runs.keys() - new.keys()}
        if new:
            spinups |= with_spinups(Forcings(new, {}), plan.start, plan.simulator, *tables).spinups
        return Forcings(runs, spinups)

    def predict(
        self, posterior: Values, seed: int, rng: np.random.Generator, kept: Mask
    ) -> xr.Dataset:
        """Predict with ``seed`` deciding the effects of unseen groups, and ``rng`` the errors.

        ``kept`` marks the rows that were fitted to.
        """
        count = len(next(iter(posterior.values())))
        labels = [self._labels(measurement, rows) for measurement, rows in self.measured]
        every_row = pd.concat(labels)
        axes = {name: pd.Index(every_row[name].unique()).sort_values() for name in _AXES}
        if any(measurement.column for measurement, _ in self.measured):
            axes["depth"] = pd.Index(every_row.sort_values(DEPTH)["depth"].unique())
        shape = (len(UNCERTAINTY), count, *map(len, axes.values()))
        if (size := np.prod(shape, dtype=float) * len(self.measured)) > MAX_VALUES:
            raise FitError(
                f"This prediction has {size:,.0f} values, and the limit is {MAX_VALUES:,}. "
                "Ask for fewer draws, times or outputs, or select some of the sites."
            )
        runs = PosteriorRuns(self.plan, self.simulation, self.local, posterior)
        known, drawn = runs.effects(seed)
        typical = runs.run(known)
        varied = typical if drawn is known else runs.run(drawn)
        failed = np.any([~np.isfinite(part).all(axis=1) for part in (*typical, *varied)], axis=0)
        if failed.all() and not self.simulation.apart:
            raise FitError("The model could not be solved at any draw under these conditions.")
        variables = {}
        parts = zip(self.measured, labels, typical, varied, strict=True)
        for (measurement, rows), label, *levels in parts:
            if measurement.name in self.plan.errors and not self.totals:
                with np.errstate(all="ignore"):
                    levels.append(
                        self._measured(
                            measurement.name, rows, levels[1], runs.population, rng, kept
                        )
                    )
            if measurement.kind == "cumulative":
                levels = [_running_totals(level, rows) for level in levels]
            grid = np.full(shape, np.nan)
            places = [axis.get_indexer(label[name]) for name, axis in axes.items()]
            grid[: len(levels), :, *places] = levels
            grid[:, failed & (not self.simulation.apart)] = np.nan
            unit = rows["unit"].iloc[0] or measurement.reported_unit(self.clock.time_unit)
            attrs = {"unit": unit} if unit else {}
            variables[measurement.name] = (("uncertainty", "draw", *axes), grid, attrs)
        coords: dict[str, Any] = {"uncertainty": list(UNCERTAINTY), "draw": np.arange(count)}
        coords |= {name: axis.to_numpy() for name, axis in axes.items()}
        if "depth" in axes:
            intervals = every_row.drop_duplicates("depth").set_index("depth").loc[axes["depth"]]
            coords |= {name: ("depth", intervals[name].to_numpy()) for name in DEPTH}
        return xr.Dataset(variables, coords, {"failed_draws": int(failed.sum())})

    def _labels(self, measurement: Measurement, rows: pd.DataFrame) -> pd.DataFrame:
        labels = rows.filter([*_AXES, *(DEPTH if measurement.column else ())])
        return labels.assign(depth=depth_labels(rows) if measurement.column else "")

    def _measured(
        self,
        variable: str,
        rows: pd.DataFrame,
        expected: Floats,
        population: Values,
        rng: np.random.Generator,
        kept: Mask,
    ) -> Floats:
        """Return what one new replicate in each run would measure."""
        errors = self.plan.errors[variable].for_new(rows)
        own = errors.own(population, kept[self.plan.slices[variable]])
        expected, run = errors.as_measured(expected, own), rows.groupby(RUN).ngroup().to_numpy()
        if errors.replicate_effects:
            effects = own["sigma_replicate"] * rng.standard_normal((len(expected), run.max() + 1))
            expected = errors.with_effects(expected, effects[:, run], np)
        return errors.draw(rng, expected, own)


def _find(known: Mapping[Any, Forcing], key: Key) -> Any:
    return known.get(key, known.get((key[0], None)))


def _continued(earlier: Forcing | None, later: Forcing, key: Key) -> Forcing:
    """Put the fitted forcing before one that begins later, so that the run keeps its history."""
    if earlier is None or earlier.times[0] == later.times[0]:
        return later
    if len(later.times) == 1 and later.end == np.inf and later.times[0] < earlier.times[0]:
        return replace(later, times=earlier.times[:1])
    handover = later.times[0]
    if (
        not earlier.times[0] < handover <= earlier.end
        or earlier.drivers.keys() != later.drivers.keys()
    ):
        raise DataError(
            f"The new drivers{f' of site {key[0]!r}' * bool(key[0])} must begin when the fitted "
            "run does, or carry on from the fitted drivers without a gap."
        )
    rows = earlier.times < handover

    def splice(old: Mapping[str, Floats], new: Mapping[str, Floats], name: str) -> Floats:
        before = old.get(name, np.zeros_like(earlier.drivers[name]))[rows]
        return np.concatenate([before, new.get(name, np.zeros_like(later.drivers[name]))])

    return replace(
        later,
        times=np.concatenate([earlier.times[rows], later.times]),
        drivers={name: splice(earlier.drivers, later.drivers, name) for name in later.drivers},
        slopes={
            n: splice(earlier.slopes, later.slopes, n) for n in {*earlier.slopes, *later.slopes}
        },
        events={
            name: (
                np.concatenate([times[times < handover], later.events[name][0]]),
                np.concatenate([amounts[times < handover], later.events[name][1]]),
            )
            for name, (times, amounts) in earlier.events.items()
        },
    )


def _running_totals(increments: Floats, rows: pd.DataFrame) -> Floats:
    totals = np.empty_like(increments)
    for places in rows.groupby([*rows.filter([*RUN, *DEPTH])]).indices.values():
        totals[:, places] = increments[:, places].cumsum(axis=1)
    return totals
