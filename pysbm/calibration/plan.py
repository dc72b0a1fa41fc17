"""A calibration worked out in NumPy and checked, before any graph is built."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pysbm.calibration.error_models import ErrorModel, settings_by_stream
from pysbm.calibration.hierarchy import Variation, with_site_columns
from pysbm.calibration.jars import check_jars, is_closed
from pysbm.calibration.measurements import (
    RESPIRATION,
    ROOT_Q10,
    ROOT_RATE,
    RUN,
    Measurement,
    root_warmth,
)
from pysbm.calibration.noise import Values
from pysbm.calibration.parameters import Parameters
from pysbm.calibration.priors import is_number, to_prior
from pysbm.calibration.simulation import (
    Forcings,
    Measured,
    Simulation,
    read_forcings,
    with_spinups,
)
from pysbm.calibration.simulator import Simulator
from pysbm.calibration.starts import TOTAL, StartPlan, site_values
from pysbm.errors import DataError, ModelError, Problems, check_keys, unknown_name
from pysbm.solvers.runs import Results, Start, initial_name
from pysbm.system.expressions import evaluate, names_in
from pysbm.system.quantities import Parameter
from pysbm.tables import Data
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import Key, listed


class Plan:
    """The streams, runs, error models and parameters that some settings imply.

    Raises all the problems that it can find together.

    Attributes
    ----------
    rows
        The scored observations, stream after stream; ``slices`` says where each stream lies.
    reference
        The series that sets the computed start of each site, if one does.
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
        self.variations: dict[str, Variation] = {}
        for name, how in vary.items():
            with problems.noted(f"vary[{name!r}]"):
                self.variations[name] = Variation.read(how, self.sites)
        for name, prior in priors.items():
            with problems.noted(f"priors[{name!r}]"):
                to_prior(prior)
        for name, value in fixed.items():
            if not (is_number(value) and np.isfinite(value)):
                problems.add(f"fixed[{name!r}] must be a finite number, not {value!r}.")
        pool_unit = self.start.pool_unit if has_start else None
        measured = self._read_streams({*priors, *fixed}, pool_unit, problems)
        self.reference = self._reference(measured) if has_start else None
        self.forcings = Forcings({}, {})
        self.used: dict[str, pd.DataFrame] = {}
        if measured:
            with problems.noted():
                measured = self._read_forcings(measured, has_start)
        self._read_errors(measured, errors, problems)
        if has_start and len(self._understood) == len(data.streams):
            self._check_names(priors, fixed, vary, problems)
        problems.raise_all()

        if not measured:
            raise DataError("Every observation sets a start, which leaves none to score.")
        self.rows = pd.concat([rows for _, rows in measured])
        ends = np.cumsum([0, *(len(rows) for _, rows in measured)]).tolist()
        self.slices = {m.name: slice(*ends[i : i + 2]) for i, (m, _) in enumerate(measured)}
        self.simulation = self.simulation_of(measured, self.forcings, self.sites)
        self.local = self.local_values(self.simulation.periods, data, self.used)
        with problems.noted():
            self.parameters = Parameters(
                self.declared,
                priors,
                fixed,
                self.local,
                self.variations,
                self.simulation.periods,
                len(self.rows),
            )
        problems.raise_all()
        self._check_carbon(measured)

    def _read_streams(self, named: set[str], pool_unit: str | None, problems: Problems) -> Measured:
        measured = []
        for variable, observed in self.data.observations.groupby("variable"):
            with problems.noted(f"Stream {variable!r}"):
                stream = self.data.streams[variable]
                measurement = Measurement.of_stream(
                    variable, stream, observed, self.simulator, named, pool_unit
                )
                rows = measurement.scored_rows(
                    observed, self.data, self.clock, self.simulator.time_unit
                )
                if rows.empty:
                    raise DataError("A cumulative series needs a row after its start.")
                new = dict.fromkeys(
                    sorted(named & {*names_in(measurement.expression)}), Parameter()
                )
                new |= measurement.root_parameters(rows)
                taken = {*self.declared, *self.simulator.outputs, *self.simulator.drivers}
                self.declared |= {name: new[name] for name in new if name not in taken}
                measured.append((measurement, rows))
        self.measurements = {measurement.name: measurement for measurement, _ in measured}
        return measured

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
        self.forcings = read_forcings(measured, self.simulator, self.declared, *tables)
        self._centre_roots(measured)
        if not has_start:
            return measured
        self.forcings = with_spinups(self.forcings, self.start, self.simulator, *tables)
        self.used = self.start.used_observations(self.data, self.clock, self.forcings.runs)
        spent = {identity for rows in self.used.values() for identity in rows.index}
        left = [(measurement, rows[~rows.index.isin(spent)]) for measurement, rows in measured]
        return [(measurement, rows) for measurement, rows in left if len(rows)]

    def _centre_roots(self, measured: Measured) -> None:
        """Move the default prior of the roots' rate at 10 °C to suit the soil when measured."""
        for measurement, rows in measured:
            stream = self.data.streams[measurement.name]
            has_q10 = ROOT_Q10 in names_in(measurement.expression)
            is_default = stream.efflux == "total" and not stream.root
            if has_q10 and is_default and ROOT_RATE not in self.simulator.parameters:
                warmth = root_warmth(self.forcings.mean("temperature", rows), self.simulator)
                self.declared[ROOT_RATE] = measurement.root_parameters(rows, warmth)[ROOT_RATE]
                return

    def _read_errors(self, measured: Measured, errors: Any, problems: Problems) -> None:
        self.errors: dict[str, ErrorModel] = {}
        self._understood = set(self.measurements) - {
            measurement.name for measurement, _ in measured
        }
        with problems.noted("errors"):
            chosen = settings_by_stream(errors, self.data.streams)
            taken = frozenset({*self.declared, *self.simulator.derived})
            for measurement, rows in measured:
                variable = measurement.name
                name_of = partial(_error_name, variable, len(measured) > 1, taken)
                with problems.noted(f"The errors of {variable!r}"):
                    pinned = self.data.streams[variable].errors
                    self.errors[variable] = ErrorModel(rows, pinned, chosen[variable], name_of)
                    self._understood.add(variable)
        # The model sees no error parameter, and no error parameter varies.
        self.model_parameters = list(self.declared)
        for model in self.errors.values():
            self.declared |= model.parameters

    def _check_names(self, priors: Values, fixed: Values, vary: Values, problems: Problems) -> None:
        above = [n for name, how in self.variations.items() for n in how.parameter_names(name)]
        for setting, given, known in (
            ("priors", priors, [*self.declared, *above]),
            ("fixed", fixed, [*self.declared, *above]),
            ("vary", vary, self.model_parameters),
        ):
            with problems.noted(setting):
                check_keys("parameter", given, known)

    def _check_carbon(self, measured: Measured) -> None:
        """Refuse runs that start empty for want of inputs, or respire more than they hold."""
        problems, fixed = Problems(), self._fixed_by_run()
        at_rest = self.start.start.method in ("steady", "periodic")
        spinups = self.forcings.spinups if at_rest and RESPIRATION in self.simulator.outputs else {}
        if empty := [key for key in spinups if is_closed(self.simulator, spinups[key], fixed[key])]:
            sites = listed(dict.fromkeys(site for site, _ in empty))
            advice = "Give the inputs, or starting pools such as initial = {'total': 'carbon'}."
            if self.start.start.stock:
                inputs = listed(names_in(self.simulator.inputs)) or "a flux from outside"
                advice = (
                    f"Say where it enters, with any positive value for one of {inputs}: "
                    "the stock then sets its size."
                )
            problems.add(
                f"No carbon enters{f' at {sites}' * bool(empty[0][0])}, so a steady start would be "
                f"empty. {advice}"
            )
        for measurement, rows in measured:
            with problems.noted(measurement.name):
                check_jars(measurement, rows, self.simulator, self.data, self.forcings.runs, fixed)
        problems.raise_all()

    def _fixed_by_run(self) -> dict[Key, dict[str, float]]:
        """Return the values that are not sampled, with the starting carbon as the total."""
        pools = [
            initial_name(pool) for pool, state in self.simulator.pools.items() if state.is_mass
        ]
        parts = (
            [p for p in (*pools, TOTAL) if p in self.declared] if TOTAL in self.declared else pools
        )
        fixed = {}
        for period, *key in self.simulation.periods[RUN].drop_duplicates().itertuples():
            own = self.parameters.prior.constants | {n: v[period] for n, v in self.local.items()}
            known = self.start.start.method == "given" and set(parts) <= own.keys()
            fixed[key[0], key[1]] = own | {TOTAL: sum(own[p] for p in parts) if known else np.inf}
        return fixed

    def simulation_of(
        self, measured: Measured, forcings: Forcings, sites: pd.DataFrame
    ) -> Simulation:
        by_year = any("year" in how.columns for how in self.variations.values())
        simulation = Simulation(measured, forcings, self.clock, by_year=by_year)
        simulation.periods = with_site_columns(simulation.periods, sites, self.variations.values())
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
        by_series = "series" in self.parameters.columns_of(self.simulator.parameters)
        if by_series and self.start.shared and start.method != "given":
            given |= simulation.start_of_reference(self.simulator, given, start, self.reference)
            start = Start("given")
        return simulation.solve(self.simulator, given, start)


def _error_name(variable: str, several: bool, taken: frozenset[str], name: str) -> str:
    return f"{name}_{variable}" if several or name in taken else name
