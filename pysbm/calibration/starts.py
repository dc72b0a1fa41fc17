"""Starting pools: reading ``initial=``, and taking starting values from the tables."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import sympy

from pysbm.calibration.efflux import RESPIRATION
from pysbm.calibration.measurements import RUN, amount_in, model_times
from pysbm.calibration.noise import POSITIVE
from pysbm.calibration.priors import is_number, to_prior
from pysbm.calibration.simulator import Simulator
from pysbm.errors import DataError, ModelError, check_keys, unknown_name
from pysbm.solvers.runs import (
    AT_REST,
    SPINUP_KEYS,
    START_METHODS,
    Start,
    State,
    initial_name,
    split_initial,
)
from pysbm.system.expressions import symbol
from pysbm.system.quantities import Parameter
from pysbm.tables import Clock, Data
from pysbm.tables.forcing import Floats, Forcing
from pysbm.tables.problems import listed

TOTAL, STOCK = "initial_total", "initial_stock"
OBSERVED = "observed"
_ANY_SHARE = {"family": "Uniform", "lower": 0, "upper": 1}
# Each setting, and the methods that it serves.
_SETTINGS = {
    "method": START_METHODS,
    "shared": START_METHODS,
    "total": ("given", "spinup"),
    "shares": ("given", "spinup"),
    "stock": AT_REST,
    "series": ("steady", "periodic", "spinup"),
    **dict.fromkeys(SPINUP_KEYS, ("spinup",)),
}


class StartPlan:
    """How each run starts.

    Parameters
    ----------
    named
        Names that have a prior, a fixed value or a column in the sites table.

    Attributes
    ----------
    parameters
        The starting values and shares, which can be fixed, estimated or varied like any other.
    stated
        What ``initial`` said about each of them.
    sources
        For those read from the tables: the site property or the observed variable.
    formulas
        Starting pools that follow from a total and its shares.
    series, shared
        The series whose forcing sets a site's start, and whether treatments share one.
    pool_unit
        For a model that states no units, the unit that the tables imply for its pools.
    """

    def __init__(
        self, initial: Any, simulator: Simulator, data: Data, named: Collection[str]
    ) -> None:
        pools, settings = split_initial(initial, simulator.pools)
        check_keys("pool or start setting", settings, [*simulator.pools, *_SETTINGS])
        pools |= {p: None for p in simulator.pools if initial_name(p) in named and p not in pools}
        self.start = _read_method(settings, pools, simulator)
        self.series, self.shared = settings.get("series"), settings.get("shared", True)
        if not isinstance(self.shared, bool):
            raise ModelError(f"shared is true or false, not {self.shared!r}.")
        if self.series is not None and not self.shared:
            raise ModelError("series names the start to share, so it needs shared = true.")

        self.parameters: dict[str, Parameter] = {}
        self.stated: dict[str, Any] = {}
        self.sources: dict[str, str] = {}
        self.formulas: dict[str, sympy.Expr] = {}
        self._outputs: dict[str, str | None] = {}
        for pool, value in pools.items():
            self._declare(initial_name(pool), value, simulator.outputs[pool], pool)
            if not simulator.pools[pool].is_mass:
                self.parameters[initial_name(pool)] = replace(
                    self.parameters[initial_name(pool)], lower=()
                )
        if "stock" in settings:
            self._read_stock(settings["stock"], simulator)
        others = {name: state for name, state in simulator.pools.items() if name not in pools}
        if "total" in settings:
            masses = [name for name, state in others.items() if state.is_mass]
            self._share_out(settings["total"], settings.get("shares", {}), masses, simulator)
            others = {name: state for name, state in others.items() if not state.is_mass}
        elif "shares" in settings:
            raise ModelError("shares need the total that they divide.")
        _check_all_start(others, self.start)
        self._from_sites = {name for name, source in self.sources.items() if source in data.sites}
        self.pool_unit = _implied_unit(simulator, data, self.sources.values())
        for name in self.sources:
            if self.parameters[name].unit is None and self._outputs[name] is not None:
                self.parameters[name] = replace(self.parameters[name], unit=self.pool_unit)

    def _declare(self, name: str, value: Any, unit: str | None, output: str | None = None) -> None:
        parameter = Parameter(unit=unit, lower=POSITIVE)
        if value is not None and value is not _ANY_SHARE:
            self.stated[name] = value
        if is_number(value) and np.isfinite(value):
            parameter = replace(parameter, default=float(value))
        elif isinstance(value, str):
            self.sources[name], self._outputs[name] = value, output
        elif isinstance(value, Mapping):
            parameter = replace(parameter, prior=to_prior(value))
        elif value is not None:
            raise ModelError(f"{name} must be a number, a prior or a name, not {value!r}.")
        self.parameters[name] = parameter

    def _read_stock(self, stock: Any, simulator: Simulator) -> None:
        stock = {stock: stock} if isinstance(stock, str) else stock
        check_keys("output", stock, simulator.outputs)
        if len(stock) != 1:
            raise ModelError("stock names one output, as in {'soc': 36}.")
        [(output, value)] = stock.items()
        self.start = replace(self.start, stock=output)
        self._declare(STOCK, value, simulator.outputs[output], output)

    def _share_out(self, total: Any, shares: Any, pools: list[str], simulator: Simulator) -> None:
        """One pool takes what the others leave. By default, all splits are equally likely."""
        check_keys("pool to share the total", shares, pools)
        unshared = [pool for pool in pools if pool not in shares]
        units = {simulator.outputs[pool] for pool in pools}
        if not unshared or len(units) > 1:
            raise ModelError(
                "A total is shared by pools of one unit, and one of them takes the rest: "
                "leave that one out of shares."
            )
        self._declare(TOTAL, total, units.pop(), "soc")
        rest = sympy.Integer(1)
        for pool in (pool for pool in pools if pool != unshared[-1]):
            name = f"share_{pool}"
            self._declare(name, shares.get(pool, _ANY_SHARE), None)
            self.parameters[name] = replace(self.parameters[name], upper=(sympy.Integer(1), rest))
            self.formulas[initial_name(pool)] = symbol(TOTAL) * symbol(name)
            rest -= symbol(name)
        self.formulas[initial_name(unshared[-1])] = symbol(TOTAL) * rest

    def used_observations(
        self, data: Data, clock: Clock, forcings: Mapping[tuple[str, str], Forcing]
    ) -> dict[str, pd.DataFrame]:
        """Return the observations that set each starting value, and so must not be scored."""
        starts = pd.Series({key: forcing.times[0] for key, forcing in forcings.items()})
        used = {}
        for name, source in self.sources.items():
            variable = self._outputs[name] if source == OBSERVED else source
            rows = data.observations
            rows = rows[rows["variable"].isin([variable, self._outputs[name]])]
            start = starts.reindex(pd.MultiIndex.from_frame(rows[RUN])).to_numpy()
            at_start = (model_times(rows["time"], clock) == start) | rows["time"].isna()
            rows = rows[at_start & rows["end"].isna()]
            if name in self._from_sites:
                # The same measurement, entered in both tables.
                unit = self.parameters[name].unit
                in_sites = site_values(data, source, unit, rows["site"].to_numpy())
                used[name] = rows[
                    np.isclose(_in_unit(rows, unit, data), in_sites, rtol=1e-3, atol=0)
                ]
            elif variable in data.streams:
                used[name] = rows[rows["variable"] == variable]
            else:
                known = [*data.sites, *data.streams]
                raise DataError(unknown_name("site property or variable", str(variable), known))
        return used

    def values(
        self, keys: pd.DataFrame, data: Data, used: Mapping[str, pd.DataFrame]
    ) -> dict[str, Floats]:
        """Return the values that come from the tables, for each site and series in ``keys``."""
        values = {}
        for name, source in self.sources.items():
            unit = self.parameters[name].unit
            if name in self._from_sites:
                values[name] = site_values(data, source, unit, keys["site"].to_numpy())
                continue
            by = ["site"] if self.shared else RUN
            rows = used[name].assign(value=_in_unit(used[name], unit, data))
            found = keys.join(rows.groupby(by)["value"].mean(), on=by)
            if found["value"].isna().any():
                sites = found.loc[found["value"].isna(), "site"].unique()
                raise DataError(
                    f"{name} is to come from an observation at the start of the run, and there is "
                    f"none{f' at {listed(sites)}' * any(sites)}.{self._advice(name, data, sites)}"
                )
            values[name] = found["value"].to_numpy()
        return values

    def _advice(self, name: str, data: Data, sites: Collection[str]) -> str:
        rows, variables = data.observations, [self.sources[name], self._outputs[name]]
        times = rows.loc[rows["variable"].isin(variables) & rows["site"].isin(sites), "time"]
        if times.isna().all():
            return ""
        first = str(times.min()).removesuffix(" 00:00:00")
        return f" The first is at {first}. To begin there, give the data start = {first}."


def _read_method(
    settings: Mapping[str, Any], pools: Mapping[str, Any], simulator: Simulator
) -> Start:
    states = simulator.pools
    moving = [pool for pool in pools if not states[pool].is_inert]
    complete = all(state.has_start or name in pools for name, state in states.items())
    is_given = moving or "total" in settings or complete
    default = "given" if is_given and "stock" not in settings else "steady"
    start = Start.read(settings, default, simulator.time_unit)
    method = start.method
    idle = [key for key in settings if method not in _SETTINGS[key]]
    if idle:
        raise ModelError(f"A {method} start makes no use of {listed(idle)}.")
    start.check_given(moving)
    return start


def _check_all_start(unstated: Mapping[str, State], start: Start) -> None:
    lacking = [name for name, state in unstated.items() if not state.has_start]
    if start.method not in AT_REST and lacking:
        raise ModelError(
            f"No starting value for {listed(lacking)}. Give each a number or a prior, "
            "give a total to share out, or start from 'steady'."
        )
    if inert := [name for name in lacking if unstated[name].is_inert]:
        raise ModelError(
            f"Nothing enters or leaves {listed(inert)}, so a {start.method} start cannot find it. "
            f"Give it a value, as in initial = {{'method': {start.method!r}, {inert[0]!r}: 3}}."
        )


def _implied_unit(simulator: Simulator, data: Data, sources: Collection[str]) -> str | None:
    carbon = {*simulator.pools, RESPIRATION, "soc"}
    variables = [n for n, s in data.streams.items() if s.output in carbon and s.control is None]
    rows = data.observations
    units = [data.units.get(source) for source in sources if source not in data.streams]
    units += list(rows.loc[rows["variable"].isin([*sources, *variables]), "unit"].unique())
    if any(simulator.outputs.values()):
        return None
    # A bare percentage would be ambiguous in a rate, so a unit with a denominator goes first.
    amounts = [amount_in(unit) for unit in units if unit]
    return min(amounts, key=lambda amount: "^-" not in amount, default=None)


def site_values(data: Data, column: str, unit: str | None, sites: np.ndarray) -> Floats:
    """Return a site property at these sites, in ``unit``."""
    which, distinct = pd.factorize(sites)
    values = pd.to_numeric(data.sites.reindex(distinct, columns=[column])[column], errors="coerce")
    if values.isna().any():
        lacking = listed(values.index[values.isna()])
        raise DataError(f"The sites table gives no number for {column} at {lacking}.")
    rows = pd.DataFrame(
        {"site": distinct, "unit": data.units.get(column, ""), "value": values.array}
    )
    return _in_unit(rows, unit, data)[which]


def _in_unit(rows: pd.DataFrame, unit: str | None, data: Data) -> Floats:
    factors = [
        data.conversion(given, unit, site) if given and unit else (1.0, 0.0)
        for given, site in zip(rows["unit"], rows["site"], strict=True)
    ]
    scale, offset = np.reshape(factors, (-1, 2)).T
    return rows["value"].to_numpy(float) * scale + offset
