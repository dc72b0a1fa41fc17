"""One set of tables run from posterior draws: the work behind a prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr

from pysbm.calibration.draws import compile_draws
from pysbm.calibration.measurements import RUN, Measurement
from pysbm.calibration.noise import Values
from pysbm.calibration.plan import Plan
from pysbm.calibration.results import with_constants
from pysbm.calibration.simulation import Forcings, read_forcings, with_spinups
from pysbm.errors import DataError, FitError, check_keys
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
    ) -> None:
        self.plan = plan
        changes = {name: table for name, table in tables.items() if table is not None}
        data = changes.pop("data", plan.data)
        if not isinstance(data, Data):
            raise FitError(f"data must be a pysbm.Data, not a {type(data).__name__}.")
        observed = plan.data if data.observations.empty else data
        if changes:
            data = data.replace(observations=None, **changes)
            data = data.from_first_drivers() if "drivers" in changes else data
        own_clock = data.clock(plan.simulator.time_unit, calendar=plan.clock.calendar)
        if own_clock.dated and not plan.clock.dated:
            raise DataError("The fit has numeric times, so these tables cannot have dates.")
        if plan.clock.dated and not own_clock.dated:
            # Constants have no dates of their own, so they hold from the start.
            data = data.replace(start=str(plan.clock.from_model([0.0])[0]))
        self.clock = plan.clock if plan.clock.dated else own_clock
        self.data = data

        keys = _selected(self._keys(), select)
        names = [outputs] if isinstance(outputs, str) else outputs
        names = list(dict.fromkeys(plan.errors if names is None else names))
        if not names:
            raise FitError("Name at least one output to predict.")
        self.measured = [self._measure(name, keys, times, observed) for name in names]
        self.forcings = self._forcings(started_as)
        self.simulation = plan.simulation_of(self.measured, self.forcings, data.sites)
        used = plan.used
        if observed is not plan.data:
            used = plan.start.used_observations(observed, self.clock, self.forcings.runs)
        self.local = plan.local_values(self.simulation.periods, data, used)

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

    def _measure(
        self, name: str, keys: pd.DataFrame, times: Any, observed: Data
    ) -> tuple[Measurement, pd.DataFrame]:
        plan = self.plan
        measurement = plan.measurements.get(name)
        if measurement is None:
            measurement = Measurement.of_output(name, plan.simulator, plan.declared)
            # No unit is worked out for a product, which may have any.
            if not all(term.is_Symbol for term in measurement.expression.as_coefficients_dict()):
                measurement = replace(measurement, unit=None)
        if measurement.control is not None:
            keys = keys[keys["series"] != measurement.control]
        wanted = self._times(measurement, times, observed)
        if times is None:
            # A run that neither the fit nor the observations know takes every observed time.
            rows, known = keys.merge(wanted), {*plan.data.keys, *observed.keys}
            met = pd.MultiIndex.from_frame(keys).isin(
                [*known, *zip(rows["site"], rows["series"], strict=True)]
            )
            every = wanted[["begin", "at"]].drop_duplicates()
            rows = pd.concat([rows, keys[~met].merge(every, how="cross")], ignore_index=True)
        else:
            rows = keys.merge(wanted, how="cross")
        if rows.empty:
            raise FitError(f"There is nothing to predict for {name!r}. Give times, or other runs.")
        if measurement.kind == "instant":
            rows["begin"] = rows["at"]
        rows = rows.drop_duplicates([*RUN, "at"]).sort_values([*RUN, "at"], ignore_index=True)
        if measurement.kind == "cumulative":
            rows["begin"] = rows.groupby(RUN)["at"].shift().fillna(rows["begin"])
        rows["time"], rows["unit"] = self.clock.from_model(rows["at"]), self._unit(name)
        return measurement, measurement.with_units(rows, self.data, plan.simulator.time_unit)

    def _unit(self, name: str) -> str:
        rows = self.plan.data.observations
        return next(filter(None, rows.loc[rows["variable"] == name, "unit"].unique()), "")

    def _times(self, measurement: Measurement, times: Any, observed: Data) -> pd.DataFrame:
        """Return the model times ``begin`` and ``at``; by site and series if they are observed."""
        if times is not None:
            at = np.unique(self.clock.to_model(np.atleast_1d(times)))
            if not np.isfinite(at).all():
                raise FitError("times must be finite numbers or dates.")
            if measurement.kind in ("mean", "total"):
                return pd.DataFrame({"begin": at[:-1], "at": at[1:]})
            return pd.DataFrame({"begin": at[:1].repeat(len(at)) * self.clock.dated, "at": at})
        rows = observed.observations
        if measurement.name in observed.streams:
            rows = rows[rows["variable"] == measurement.name]
        else:
            rows = rows.drop(columns="series").drop_duplicates(["site", "time", "end"])
        begin = self.clock.to_model(rows["time"])
        if measurement.kind == "cumulative" and not self.clock.dated:
            begin = np.where(rows["end"].notna(), begin, 0.0)
        at = self.clock.to_model(rows["end"].fillna(rows["time"]))
        return rows[[column for column in RUN if column in rows]].assign(begin=begin, at=at)

    def _forcings(self, started_as: Self | None) -> Forcings:
        plan = self.plan
        earlier = started_as.forcings if started_as else plan.forcings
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
            and any(
                (run.drivers[name] != need.default).any() for run in plan.forcings.runs.values()
            )
        ]
        runs = read_forcings(self.measured, plan.simulator, plan.declared, *tables, given).runs
        runs = {key: _continued(_find(known_runs, key), run, key) for key, run in runs.items()}
        new = {key: run for key, run in runs.items() if _find(known_spinups, key) is None}
        spinups = {key: _find(known_spinups, key) for key in runs.keys() - new.keys()}
        if new:
            spinups |= with_spinups(Forcings(new, {}), plan.start, plan.simulator, *tables).spinups
        return Forcings(runs, spinups)

    def predict(self, posterior: Values, seed: int, rng: np.random.Generator) -> xr.Dataset:
        """Predict with ``seed`` deciding the effects of unseen groups, and ``rng`` the errors."""
        count = len(next(iter(posterior.values())))
        every_row = pd.concat([rows[_AXES] for _, rows in self.measured])
        axes = {name: pd.Index(every_row[name].unique()).sort_values() for name in _AXES}
        shape = (len(UNCERTAINTY), count, *map(len, axes.values()))
        if (size := np.prod(shape, dtype=float) * len(self.measured)) > MAX_VALUES:
            raise FitError(
                f"This prediction has {size:,.0f} values, and the limit is {MAX_VALUES:,}. "
                "Ask for fewer draws, times or outputs, or select some of the sites."
            )
        population = with_constants(self.plan, posterior)
        typical, varied = self._simulate(population, count, seed)
        failed = np.any([~np.isfinite(part).all(axis=1) for part in (*typical, *varied)], axis=0)
        if failed.all():
            raise FitError("The model could not be solved at any draw under these conditions.")
        variables = {}
        for (measurement, rows), *levels in zip(self.measured, typical, varied, strict=True):
            if measurement.name in self.plan.errors:
                with np.errstate(all="ignore"):
                    levels.append(
                        self._measured(measurement.name, rows, levels[1], population, rng)
                    )
            if measurement.kind == "cumulative":
                levels = [_running_totals(level, rows) for level in levels]
            grid = np.full(shape, np.nan)
            places = [axis.get_indexer(rows[name]) for name, axis in axes.items()]
            grid[: len(levels), :, *places] = levels
            grid[:, failed] = np.nan
            unit = self._unit(measurement.name) or measurement.reported_unit(self.clock.time_unit)
            attrs = {"unit": unit} if unit else {}
            variables[measurement.name] = (("uncertainty", "draw", *_AXES), grid, attrs)
        coords = {"uncertainty": list(UNCERTAINTY), "draw": np.arange(count)}
        coords |= {name: axis.to_numpy() for name, axis in axes.items()}
        return xr.Dataset(variables, coords, {"failed_draws": int(failed.sum())})

    def _simulate(self, population: Values, count: int, seed: int) -> tuple[list, list]:
        """Return the outputs with unseen groups taken as typical, and with their effects drawn."""
        parameters, periods = self.plan.parameters, self.simulation.periods
        drawn = [name for name in self.plan.model_parameters if name in parameters.sampled]
        inputs = {
            name: pt.tensor(shape=(len(periods),) if name in parameters.effects else ())
            for name in drawn or parameters.sampled[:1]
        }
        given = {**population, **self.local, **inputs}
        results = self.plan.solve(self.simulation, given | self.plan.start_pools(given, pt))
        outputs = [pt.as_tensor(output) for output in self.simulation.expected(results, pt)]
        evaluate = compile_draws(outputs, list(inputs.values()))

        def run(effects: Values) -> list[Floats]:
            values = parameters.by_period(population, self.local, effects, np)
            return evaluate(*(values[n].reshape(count, *v.type.shape) for n, v in inputs.items()))

        parts = {
            n: effects.at(periods, population, seed) for n, effects in parameters.effects.items()
        }
        typical = run({name: known for name, (known, _) in parts.items()})
        if not any(new.any() for _, new in parts.values()):
            return typical, typical
        return typical, run({name: known + new for name, (known, new) in parts.items()})

    def _measured(
        self,
        variable: str,
        rows: pd.DataFrame,
        expected: Floats,
        population: Values,
        rng: np.random.Generator,
    ) -> Floats:
        """Return what one new replicate in each run would measure."""
        errors = self.plan.errors[variable]
        own, run = errors.own(population), rows.groupby(RUN).ngroup().to_numpy()
        if errors.replicate_effects:
            effects = own["sigma_replicate"] * rng.standard_normal((len(expected), run.max() + 1))
            expected = errors.with_effects(expected, effects[:, run], np)
        return errors.draw(rng, expected, own, errors.chains_of(rows, run))


def _selected(keys: pd.DataFrame, select: Mapping[str, Any] | None) -> pd.DataFrame:
    check_keys("column to select by", select or {}, RUN)
    for column, wanted in (select or {}).items():
        labels = dict.fromkeys(map(str, np.atleast_1d(wanted)))
        check_keys(column, labels, keys[column].unique())
        keys = keys[keys[column].isin(labels)]
    return keys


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
    for places in rows.groupby(RUN).indices.values():
        totals[:, places] = increments[:, places].cumsum(axis=1)
    return totals
