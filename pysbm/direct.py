"""Running a model straight from tables, with no observations, for ``simulate`` and ``solve``."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import sympy
import xarray as xr

from pysbm.errors import DataError, ModelError, check_keys, unknown_name
from pysbm.solvers import Run, Start, SystemSimulator, Varying
from pysbm.solvers.problem import is_tensor
from pysbm.solvers.request import STOCK_NAME
from pysbm.solvers.runs import AT_REST, SPINUP_KEYS, initial_name, split_initial
from pysbm.system.expressions import names_in, symbol
from pysbm.tables import Data
from pysbm.tables.problems import Key

_ON_FAILURE = ("raise", "keep")
_FOUND_INPUTS = ("initial_input", "input_scale")


class Experiment:
    """One system under one set of tables: a run for each site and series in them."""

    def __init__(self, simulator: SystemSimulator, tables: Mapping[str, Any]) -> None:
        self.system, self.simulator = simulator.system, simulator
        check_keys("keyword", tables, inspect.signature(Data).parameters)
        given = {name: table for name, table in tables.items() if table is not None}
        data = given.pop("drivers") if isinstance(given.get("drivers"), Data) else None
        self.data = Data(**given) if data is None else data.replace(**given) if given else data
        self.times: Any = None

    @cached_property
    def keys(self) -> list[Key]:
        """The runs, in the order of the results."""
        sites, series = self._places.values()
        return sorted(self.data.keys, key=lambda key: (sites[key[0]], series[key[1]]))

    @cached_property
    def _places(self) -> dict[str, dict[str, int]]:
        """Where each site and each series lies along its dimension."""
        labels = (
            sorted({*each}, key=_in_counting_order) for each in zip(*self.data.keys, strict=True)
        )
        places = ({label: place for place, label in enumerate(each)} for each in labels)
        return dict(zip(("site", "series"), places, strict=True))

    def at_times(
        self,
        times: Any,
        params: Mapping[str, Any] | None,
        initial: Mapping[str, Any] | str | None,
        instants: Mapping[str, sympy.Expr] | None = None,
        totals: Mapping[str, sympy.Expr] | None = None,
    ) -> dict[str, Any]:
        """Results with one entry per run and time, in the order in which the times were given."""
        self.times = np.atleast_1d(times)
        if self.times.ndim != 1 or not self.times.size:
            raise DataError("times must be a flat list of at least one number or date.")
        if self.times.dtype.kind not in "fiu" and not self._clock().dated:
            self.data = self.data.replace(start=pd.to_datetime(self.times, format="ISO8601").min())
        wanted = self._clock().to_model(self.times)
        if self.times.dtype.kind not in "fiu":
            self.times = self._clock().from_model(wanted)
        distinct, order = np.unique(wanted, return_inverse=True)
        if not np.isfinite(distinct).all():
            raise DataError("times holds a missing or infinite value.")
        start, values = self._start(params, initial, "given")
        pools = self.simulator.pools.items()
        start.check_given(
            [n for n, pool in pools if initial_name(n) in values and not pool.is_inert]
        )
        results = self._solve(self._runs(distinct, start), values, start, instants, totals)
        if np.array_equal(distinct, wanted):
            return results
        rows = (len(distinct) * np.arange(len(self.keys))[:, None] + order).ravel()
        return {name: result[rows] for name, result in results.items()}

    def at_rest(
        self,
        params: Mapping[str, Any] | None,
        initial: Mapping[str, Any] | None,
        failures: str = "raise",
    ) -> dict[str, Any]:
        start, runs, values = self.resting(params, initial)
        if failures not in _ON_FAILURE:
            raise ModelError(unknown_name("choice of failures", failures, _ON_FAILURE))
        runs = self.simulator.at_rest(runs)
        if failures == "raise":
            return self._solve(runs, values, start)
        if start.stock is not None:
            raise ModelError('failures="keep" cannot be combined with a stock.')
        wanted = {name: symbol(name) for name in self.system.observable}
        found, codes = self.simulator.steady(runs, values, wanted)
        masked = {name: np.where(codes > 0, np.nan, result.T).T for name, result in found.items()}
        return masked | {"failure": np.array([self.simulator.reason(code) for code in codes])}

    def resting(
        self, params: Mapping[str, Any] | None, initial: Mapping[str, Any] | None
    ) -> tuple[Start, list[Run], dict[str, Any]]:
        """What a steady state is found from."""
        start, values = self._start(params, initial, "steady")
        if start.method != "steady":
            raise ModelError(f"A steady state cannot be {start.method}: use simulate.")
        return start, self._runs(None, start), values

    def shaped(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Give several runs their own first axis."""
        if len(self.keys) == 1:
            return dict(results)
        shape = (len(self.keys), len(self.times))
        return {n: r.reshape((*shape, -1)[: r.ndim + 1]) for n, r in results.items()}

    def labelled(self, results: Mapping[str, Any]) -> xr.Dataset:
        """Label by site and series, where there are several, by time and by layer."""
        coordinates, positions = {}, []
        for part, (dimension, places) in enumerate(self._places.items()):
            if len(places) > 1:
                coordinates[dimension] = np.array([*places])
                positions.append(np.array([places[key[part]] for key in self.keys]))
        grid = tuple(map(len, coordinates.values()))
        if self.times is not None:
            coordinates["time"] = self.times
        shape, units, variables = tuple(map(len, coordinates.values())), self.system.observable, {}
        for name, result in results.items():
            if len(self.keys) == math.prod(grid):
                full = result.reshape((*shape, *result.shape[1:]))
            else:
                absent = "" if result.dtype.kind == "U" else np.nan
                full = np.full((*shape, *result.shape[1:]), absent, dtype=result.dtype)
                full[tuple(positions)] = result.reshape(len(self.keys), *full.shape[len(grid) :])
            attributes = {"units": units[name]} if units.get(name) else {}
            variables[name] = ([*coordinates, "layer"][: full.ndim], full, attributes)
        if any(result.ndim > 1 for result in results.values()):
            coordinates["layer"] = np.arange(1, len(self.system.thickness) + 1)
        return xr.Dataset(variables, coordinates, {"model": self.system.name})

    def _start(
        self, params: Mapping[str, Any] | None, initial: Mapping[str, Any] | str | None, method: Any
    ) -> tuple[Start, dict[str, Any]]:
        """How the run starts, and all values for it."""
        pools, settings = split_initial(initial, self.system.pools)
        stock = settings.pop("stock", {})
        # Any other name is taken for a misspelt pool.
        pools |= {
            key: settings.pop(key) for key in [*settings] if key not in ("method", *SPINUP_KEYS)
        }
        start = Start.read(settings, "steady" if stock else method, self.system.time_unit)
        if not isinstance(stock, Mapping) or len(stock) > (start.method in AT_REST):
            raise ModelError('A steady or periodic start takes one stock, as in {"soc": 36}.')
        start = replace(start, stock=next(iter(stock), None), scale_run=not self.data.has_spinup)
        return start, self._values(
            params, pools, dict(zip([STOCK_NAME], stock.values(), strict=False))
        )

    def _clock(self) -> Any:
        return self.data.clock(self.system.time_unit, calendar=self.system.step is not None)

    def _runs(self, times: Any, start: Start) -> list[Run]:
        system, keys = self.system, self.keys
        needs = (system.drivers, system.events, self._clock())
        until = [-np.inf if times is None else times[-1]] * len(keys)
        forcings = self.data.forcings(keys, *needs, until)
        spinups = start.method != "given" and self.data.spinup_forcings(keys, *needs)
        if spinups and times is None:
            forcings, spinups = spinups, None
        return [
            Run(
                " / ".join(filter(None, key)) or "the run",
                forcing,
                forcing.times[:1] if times is None else times,
                spinup=spinups[number] if spinups else None,
                key=key,
                clock=needs[-1],
            )
            for number, (key, forcing) in enumerate(zip(keys, forcings, strict=True))
        ]

    def _solve(
        self,
        runs: list[Run],
        values: Mapping[str, Any],
        start: Start,
        instants: Mapping[str, sympy.Expr] | None = None,
        totals: Mapping[str, sympy.Expr] | None = None,
    ) -> dict[str, Any]:
        instants = instants or {name: symbol(name) for name in self.system.observable}
        results = self.simulator.run(
            runs, values, instants=instants, totals=totals or {}, start=start
        )
        run_of = np.repeat(np.arange(len(runs)), len(runs[0].times))
        inputs = {n: results.start[n][run_of] for n in _FOUND_INPUTS if n in results.start}
        return {**results.instants, **results.totals, **inputs}

    def _values(
        self, params: Mapping[str, Any] | None, initial: Mapping[str, Any], others: dict[str, Any]
    ) -> dict[str, Any]:
        system, values, problems = self.system, others, []
        units = {name: parameter.unit for name, parameter in system.parameters.items()}
        units |= {
            initial_name(name): pool.unit for name, pool in system.pools.items() if not pool.layered
        }
        sites = self.data.sites
        for name in (name for name in sites if name in units):
            values[name] = self._by_site(sites[name], units[name])
        for kind, given, known in (
            ("parameter", params, system.parameters),
            ("pool", initial, system.pools),
        ):
            for key, value in (given or {}).items():
                if str(key) not in known:
                    problems.append(unknown_name(kind, str(key), known))
                values[str(key) if kind == "parameter" else initial_name(str(key))] = value
        layered = {initial_name(name) for name, pool in system.pools.items() if pool.layered}
        for name, value in values.items():
            if name not in layered and isinstance(value, pd.Series | Mapping):
                value = self._by_label(name, value)
            if not is_tensor(value):
                try:
                    values[name] = np.asarray(value, dtype=float)
                except (TypeError, ValueError):
                    problems.append(f"{name} must be a number, not {value!r}.")
                else:
                    problems += self._impossible(name, values[name])
        if problems:
            raise ModelError(*problems)
        return {n: v if n in layered else self._per_run(n, v) for n, v in values.items()}

    def _by_label(self, name: str, given: Any) -> list[Any]:
        """Values keyed by site, by site and series, or by series where there are no sites."""
        found = {tuple(map(str, np.atleast_1d(key))): value for key, value in given.items()}
        values = [found.get(key, found.get((key[0] or key[1],))) for key in self.keys]
        if missing := [key for key, v in zip(self.keys, values, strict=True) if v is None]:
            raise ModelError(f"{name} has no value for {' / '.join(filter(None, missing[0]))!r}.")
        return values

    def _by_site(self, column: pd.Series, unit: str | None) -> Any:
        """A parameter or starting pool from the sites table, in its own unit."""
        sites = [site for site, _ in self.keys]
        found = column.loc[sites].to_numpy()
        if found.dtype.kind not in "fiu":
            return found
        scale, offset = self.data.conversions(self.data.units.get(column.name), unit, sites)
        return found * scale[:, 0] + offset[:, 0]

    def _impossible(self, name: str, value: Any) -> list[str]:
        if not np.isfinite(value).all():
            return [f"{name} must be finite, not {value}."]
        if (parameter := self.system.parameters.get(name)) is None:
            pool = self.system.pools.get(name.removeprefix(initial_name("")))
            is_negative = pool is not None and pool.substance and (value < 0).any()
            return [f"{name} is {value}, but a pool cannot be negative."] if is_negative else []
        return [
            f"{name} is {value}, {side} its bound of {float(limit):g}."
            for side, limits, beyond in (
                ("below", parameter.lower, np.less),
                ("above", parameter.upper, np.greater),
            )
            for limit in limits
            if not names_in(limit) and beyond(value, float(limit)).any()
        ]

    def _per_run(self, name: str, value: Any) -> Any:
        """A vector gives each run its own value."""
        runs, shape = len(self.keys), value.type.shape if is_tensor(value) else value.shape
        if (runs > 1 or not is_tensor(value)) and shape in ((runs,), (None,)):
            if is_tensor(value):
                import pytensor.tensor as pt

                value = pt.specify_shape(value, (runs,))
            return Varying(value, np.arange(runs))
        return value


def _in_counting_order(label: str) -> list[Any]:
    """Sorts plot 2 before plot 10, as whoever lists a value for each would."""
    parts = re.split(r"(\d+)", label)
    return [(int(part), part) if place % 2 else part for place, part in enumerate(parts)]
