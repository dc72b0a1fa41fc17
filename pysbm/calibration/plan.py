"""A calibration worked out in NumPy and checked, before any graph is built."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pysbm.calibration.covariates import distinct
from pysbm.calibration.dependence import Mask
from pysbm.calibration.efflux import (
    RESPIRATION,
    ROOT_Q10,
    ROOT_RATE,
    root_warmth,
    temperature_unit,
    with_root_defaults,
)
from pysbm.calibration.hierarchy import Variation, with_site_columns
from pysbm.calibration.jars import check_carbon
from pysbm.calibration.measurements import RUN, Measurement
from pysbm.calibration.noise import Values
from pysbm.calibration.parameters import Parameters
from pysbm.calibration.priors import is_number, to_prior
from pysbm.calibration.simulation import (
    Forcings,
    Measured,
    Simulation,
    is_timeless,
    placed,
    read_forcings,
    with_spinups,
)
from pysbm.calibration.simulator import Simulator
from pysbm.calibration.starts import StartPlan, site_values
from pysbm.calibration.stream_errors import check_coefficients, read_errors
from pysbm.calibration.summaries import summarised
from pysbm.errors import DataError, ModelError, Problems, check_keys, unknown_name
from pysbm.solvers.runs import Results, Start, Varying
from pysbm.system.expressions import evaluate, names_in
from pysbm.system.quantities import Parameter
from pysbm.tables import Clock, Data
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed
from pysbm.tables.units import per_time


class Plan:
    """The streams, runs, error models and parameters that some settings imply.

    Raises all the problems that it can find together.

    Attributes
    ----------
    rows
        The scored observations, stream after stream; ``slices`` says where each stream lies.
    reference
        The series that sets the computed start of each site, if one does.
    streams
        The settings of each scored variable. A summary has those of the variable that it sums up.
    """

    def __init__(
        self,
        simulator: Simulator,
        data: Data,
        priors: Mapping[str, Any],
        fixed: Mapping[str, Any],
        vary: Mapping[str, Any],
        errors: Any,
        initial: Any,
    ) -> None:
        if data.observations.empty:
            raise DataError("The data hold no observations to calibrate against.")
        self.simulator, self.data, self.sites = simulator, data, data.sites
        self.clock = data.clock(simulator.time_unit, calendar=simulator.step is not None)
        self.declared: dict[str, Parameter] = dict(simulator.parameters)
        problems = Problems()

        self.start: StartPlan
        with problems.noted("initial"):
            self.start = StartPlan(initial, simulator, data, {*priors, *fixed, *self.sites})
            self.declared |= self.start.parameters
        has_start = not problems
        self._read_variations(vary, problems)
        for name, prior in priors.items():
            with problems.noted(f"priors[{name!r}]"):
                to_prior(prior)
        for name, value in fixed.items():
            if not (is_number(value) and np.isfinite(value)):
                problems.add(f"fixed[{name!r}] must be a finite number, not {value!r}.")
        pool_unit = self.start.pool_unit if has_start else None
        measured = self._read_streams({*priors, *fixed}, pool_unit, problems)
        self.reference = self._reference(measured) if has_start else None
        self.forcings, self.at_rest = Forcings({}, {}), is_timeless(measured)
        self.used: dict[str, pd.DataFrame] = {}
        if measured:
            with problems.noted():
                measured = self._read_forcings(measured, has_start)
        unscored = self.measurements.keys() - {measurement.name for measurement, _ in measured}
        as_observed, measured = measured, self._summarised(measured, problems)
        # The model sees no error parameter, and no error parameter varies.
        self.model_parameters = list(self.declared)
        taken = frozenset({*self.declared, *simulator.derived})
        self.errors, own = read_errors(measured, data, errors, self.clock, taken, fixed, problems)
        self.declared |= own
        understood = {self.measurements[name].source for name in self.errors} | unscored
        if has_start and understood == data.streams.keys() and len(self.errors) == len(measured):
            self._check_names(priors, fixed, vary, problems)
            for model in self.errors.values():
                check_coefficients(model, priors, fixed, problems)
        problems.raise_all()

        if not measured:
            raise DataError("Every observation sets a start, which leaves none to score.")
        self.rows = pd.concat([rows for _, rows in measured])
        ends = np.cumsum([0, *(len(rows) for _, rows in measured)]).tolist()
        self.slices = {m.name: slice(*ends[i : i + 2]) for i, (m, _) in enumerate(measured)}
        self.simulation = self.simulation_of(
            measured, self.forcings, self.sites, at_rest=self.at_rest
        )
        self.local = self.local_values(self.simulation.periods, data, self.used)
        self._stated = {*priors, *fixed, *self.local, *simulator.parameters}
        with problems.noted():
            self.parameters = Parameters(
                self.declared,
                priors,
                fixed,
                self.local,
                self.variations,
                self.simulation.periods,
                len(self.rows),
                list(self._stretches(np.ones(len(self.rows), dtype=bool))),
            )
        problems.raise_all()
        check_carbon(self, as_observed)

    def fitted_to(self, kept: Mask) -> Self:
        """Return the plan in which only these rows scale the default priors."""
        plan = copy.copy(self)
        plan.parameters = copy.copy(self.parameters)
        plan.parameters.prior = self.parameters.prior.stretched(self._stretches(kept))
        return plan

    def _stretches(self, kept: Mask) -> dict[str, float]:
        stretches: dict[str, float] = {}
        left = []
        for measurement, rows in self.simulation.measured:
            own = kept[self.slices[measurement.name]]
            stretches |= self.errors[measurement.name].stretches(own)
            left.append((measurement, rows[own]))
        ours, whole = map(self._root_rate, (left, self.simulation.measured))
        if whole and whole.prior:
            prior = (ours and ours.prior) or whole.prior
            stretches[ROOT_RATE] = math.exp(prior.arguments["mu"] - whole.prior.arguments["mu"])
        return {name: stretch for name, stretch in stretches.items() if name not in self._stated}

    def _read_variations(self, vary: Values, problems: Problems) -> None:
        self.variations: dict[str, Variation] = {}
        drivers = dict.fromkeys([*self.data.driver_names, *self.simulator.drivers])
        several = bool(vary) and len({series for _, series in self.data.keys}) > 1
        for name, how in vary.items():
            with problems.noted(f"vary[{name!r}]"):
                self.variations[name] = Variation.read(
                    how, self.sites, drivers, several_series=several
                )
        yearly = [pair for how in self.variations.values() for pair in how.yearly.items()]
        self.yearly = {}
        with problems.noted("vary"):
            self.yearly = distinct(yearly, {*RUN, "run", "year", *self.sites})

    def _read_streams(self, named: set[str], pool_unit: str | None, problems: Problems) -> Measured:
        measured = []
        streams = with_root_defaults(self.data.streams, self.simulator, named, problems)
        thermometer = temperature_unit(self.simulator, self.data)
        # The size of the root term is judged from an efflux, never from its signature.
        for variable, observed in sorted(
            self.data.observations.groupby("variable"),
            key=lambda pair: bool(streams[pair[0]].root_signature),
        ):
            with problems.noted(f"Stream {variable!r}"):
                stream = streams[variable]
                measurement = Measurement.of_stream(
                    variable, stream, observed, self.simulator, named, pool_unit, thermometer
                )
                rows = measurement.scored_rows(
                    observed, self.data, self.clock, self.simulator.time_unit
                )
                if rows.empty:
                    raise DataError("A cumulative series needs a row after its start.")
                new = dict.fromkeys(
                    sorted(named & {*names_in(measurement.expression)}), Parameter()
                )
                new |= measurement.root_parameters(rows[:0] if stream.root_signature else rows)
                taken = {*self.declared, *self.simulator.outputs, *self.simulator.drivers}
                self.declared |= {name: new[name] for name in new if name not in taken}
                measured.append((measurement, rows))
        self.measurements = {measurement.name: measurement for measurement, _ in measured}
        return measured

    def _summarised(self, measured: Measured, problems: Problems) -> Measured:
        scored: list[tuple[Measurement, pd.DataFrame]] = []
        for measurement, rows in measured:
            with problems.noted(f"Stream {measurement.name!r}"):
                stream = self.data.streams[measurement.name]
                scored += summarised(measurement, rows, stream, self.clock)
        if len({measurement.name for measurement, _ in scored}) < len(scored):
            problems.add("A summary has the name of an observed variable. Recode that variable.")
        self.measurements |= {measurement.name: measurement for measurement, _ in scored}
        self.streams = {name: self.data.streams[m.source] for name, m in self.measurements.items()}
        return scored

    def _reference(self, measured: Measured) -> str | None:
        if self.start.start.method == "given" or not self.start.shared:
            return None
        controls = {measurement.control for measurement, _ in measured} - {None}
        by_series = any("series" in how.columns for how in self.variations.values())
        if self.start.series is None and (by_series or not self.data.has_spinup):
            return controls.pop() if len(controls) == 1 else None
        return self.start.series

    def _read_forcings(self, measured: Measured, has_start: bool) -> Measured:
        """Read the forcings, and return the rows that are left once the start is set."""
        known = {series for _, series in self.data.keys}
        if self.reference is not None and self.reference not in known:
            raise DataError(unknown_name("series to start from", self.reference, sorted(known)))
        tables = (self.data, self.clock, self.reference)
        self.forcings = self.read_forcings(measured, *tables)
        timeless = [measurement for measurement, rows in measured if rows["at"].hasnans]
        if timeless and has_start:
            self._check_timeless(timeless)
        measured = placed(measured, self.forcings)
        if root_rate := self._root_rate(measured):
            self.declared[ROOT_RATE] = root_rate
        if not has_start:
            return measured
        self.forcings = with_spinups(self.forcings, self.start, self.simulator, *tables)
        self.used = self.start.used_observations(self.data, self.clock, self.forcings.runs)
        spent = {identity for rows in self.used.values() for identity in rows.index}
        left = [(measurement, rows[~rows.index.isin(spent)]) for measurement, rows in measured]
        return [(measurement, rows) for measurement, rows in left if len(rows)]

    def read_forcings(
        self,
        measured: Measured,
        data: Data,
        clock: Clock,
        reference: str | None,
        required: Collection[str] = (),
    ) -> Forcings:
        """Read the drivers of the model, of the measurements and of the covariates."""
        also = {covariate.driver for covariate in self.yearly.values()} & {*self.data.driver_names}
        tables = (data, clock, reference, required, also, self.data.units)
        return read_forcings(measured, self.simulator, self.declared, *tables)

    def _check_timeless(self, timeless: list[Measurement]) -> None:
        if self.start.start.method == "given":
            raise DataError(
                f"Rows of {listed(m.name for m in timeless)} have no time, so they are of a steady "
                "state, but the starting pools are given. Add a time, or set initial = 'steady'."
            )
        rates = [
            m.name for m in timeless if per_time(m.unit) or RESPIRATION in names_in(m.expression)
        ]
        varies = self.data.has_spinup or any(len(f.times) > 1 for f in self.forcings.runs.values())
        if rates and varies and not self.at_rest:
            raise DataError(
                f"{listed(rates)} is a rate under drivers that change, beside observations that "
                "have times. Give its rows a time and an end too."
            )

    def _root_rate(self, measured: Measured) -> Parameter | None:
        """Return the roots' rate at 10 °C, with a prior that suits the first efflux measured."""
        simulator = self.simulator
        if ROOT_RATE in {*simulator.parameters, *simulator.outputs, *simulator.drivers}:
            return None
        for measurement, rows in measured:
            stream, names = self.data.streams[measurement.source], names_in(measurement.expression)
            if measurement.without_roots is None or ROOT_RATE not in names or rows.empty:
                continue
            warmth = 0.0
            if ROOT_Q10 in names and not stream.root:
                unit = temperature_unit(simulator, self.data)
                warmth = root_warmth(self.forcings.mean("temperature", rows), unit)
            return measurement.root_parameters(rows, warmth)[ROOT_RATE]
        return None

    def _check_names(self, priors: Values, fixed: Values, vary: Values, problems: Problems) -> None:
        above = [n for name, how in self.variations.items() for n in how.parameter_names(name)]
        for setting, given, known in (
            ("priors", priors, [*self.declared, *above]),
            ("fixed", fixed, [*self.declared, *above]),
            ("vary", vary, self.model_parameters),
        ):
            with problems.noted(setting):
                check_keys("parameter", given, known)

    def simulation_of(
        self, measured: Measured, forcings: Forcings, sites: pd.DataFrame, *, at_rest: bool
    ) -> Simulation:
        by_year = any("year" in how.columns for how in self.variations.values())
        simulation = Simulation(measured, forcings, self.clock, by_year=by_year)
        simulation.periods = with_site_columns(simulation.periods, sites, self.variations.values())
        for name, covariate in self.yearly.items():
            means = covariate.table(self.simulator, simulation.extents, self.clock).rename(name)
            simulation.periods = simulation.periods.join(means, on=[*RUN, "year"])
        if at_rest and self.start.start.method == "steady":
            simulation.bring_to_rest(self.simulator)
        return simulation

    def local_values(
        self, periods: pd.DataFrame, data: Data, used: Mapping[str, pd.DataFrame]
    ) -> dict[str, Floats]:
        """Return, for each period, the parameters that the tables fix."""
        columns = set(data.sites) | set(self.sites)
        local = {
            name: site_values(data, name, self.declared[name].unit, periods["site"].to_numpy())
            for name in self.model_parameters
            if name in columns
        }
        if twice := [name for name in local if self.start.stated.get(name, name) != name]:
            raise ModelError(f"{twice[0]} is set both by initial and by the sites table.")
        return local | self.start.values(periods[RUN], data, used)

    def start_pools(self, values: Values, xp: Any) -> dict[str, Any]:
        return {name: evaluate(pool, values, xp) for name, pool in self.start.formulas.items()}

    def solve(self, simulation: Simulation, values: Values) -> Results:
        """Simulate, given the parameters and ``start_pools``, as scalars or for each period."""
        start = replace(self.start.start, scale_run=not self.data.has_spinup)
        given = {name: values[name] for name in (*self.model_parameters, *self.start.formulas)}
        run = simulation.periods["run"].to_numpy()
        for name in given.keys() & self.simulator.parameters.keys():
            # One value for all periods of a run tells a simulator that nothing changes in it.
            if getattr(given[name], "ndim", 0) and "year" not in self.parameters.columns_of([name]):
                given[name] = Varying(given[name], np.searchsorted(run, run))
        by_series = "series" in self.parameters.columns_of(self.simulator.parameters)
        if by_series and self.start.shared and start.method != "given":
            given |= simulation.start_of_reference(self.simulator, given, start, self.reference)
            start = Start("given")
        return simulation.solve(self.simulator, given, start)
