"""A process model set to predict a collection: its tables, parameters and steady states."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pysbm.benchmarking.collection import SOC_UNIT, Collection, Rows
from pysbm.benchmarking.ranges import Ranges
from pysbm.calibration.depths import depth_weights, layer_edges_cm
from pysbm.calibration.starts import site_values
from pysbm.errors import DataError, ModelError, unknown_name
from pysbm.soil_model import SoilModel
from pysbm.solvers import Run, Varying
from pysbm.system.expressions import symbol
from pysbm.tables import Data
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import resembles

type Scale = Literal["log", "linear"]


def has_failed(soc: Floats, codes: Floats) -> NDArray[np.bool_]:
    return (codes != 0) | ~(soc > 0).all(axis=1)


@dataclass(frozen=True)
class Candidate:
    """A model with a steady state, and what to change in it.

    Attributes
    ----------
    fixed, priors
        As for any calibration. A parameter is calibrated if it has a prior and is not fixed.
    output
        The output that stands for soil carbon.
    """

    model: SoilModel
    fixed: Mapping[str, float] = field(default_factory=dict)
    priors: Mapping[str, Any] = field(default_factory=dict)
    output: str = "soc"

    @classmethod
    def of(cls, given: "SoilModel | Candidate") -> "Candidate":
        return given if isinstance(given, Candidate) else cls(given)

    def __post_init__(self) -> None:
        if not isinstance(self.model, SoilModel):
            raise ModelError(f"Steady states need a SoilModel, not a {type(self.model).__name__}.")

    def columns(self, collection: Collection) -> list[str]:
        """Return the columns that the model reads."""
        system = self.model.system
        given, wanted = collection.columns, []
        for name, need in system.drivers.items():
            sources = [source for way in need.shared for source in way.sources]
            # A misspelt column goes along too, to be refused rather than passed over.
            alike = [c for c in given if c not in system.names and resembles(c, name)]
            wanted += [name] if name in given else sources + alike
        wanted += [*system.parameters, *([] if system.thickness else ["bulk_density"])]
        return [name for name in dict.fromkeys(wanted) if name in given]


class Process:
    """One candidate on one collection.

    A layered model predicts the intervals within its column, and any other the top interval.
    """

    def __init__(self, candidate: SoilModel | Candidate, collection: Collection) -> None:
        self.candidate, self.collection = Candidate.of(candidate), collection
        self.simulator = self.candidate.model.simulator()
        system, output = self.simulator.system, self.candidate.output
        if output not in system.observable:
            raise ModelError(unknown_name(f"output of {system.name}:", output, system.observable))
        self.columns = self.candidate.columns(collection)
        collection.matrix(self.columns)
        self.is_layered = system.is_layered(symbol(output))
        self.weights = self._weights()
        self.intervals = len(self.weights)
        self.data = self._tables()
        self.local = {
            name: site_values(self.data, name, parameter.unit, collection.names.to_numpy())
            for name, parameter in system.parameters.items()
            if name in self.columns
        }
        priors, fixed = self.candidate.priors, self.candidate.fixed
        self.ranges = Ranges(system.parameters, priors, fixed, self.local)

    def check(self) -> None:
        """Refuse units and drivers that the model cannot use, before anything is compiled."""
        middle = self.ranges.values(np.full(len(self.ranges.names), 0.5))
        free = dict(zip(self.ranges.names, middle, strict=True))
        self.simulator.check(
            self.runs, self._values(np.arange(len(self.to_soc)), free), at_rest=True
        )

    @cached_property
    def runs(self) -> list[Run]:
        system, keys = self.simulator.system, [(name, "") for name in self.collection.names]
        clock = self.data.clock(system.time_unit, calendar=system.step is not None)
        forcings = self.data.forcings(keys, system.drivers, {}, clock, [-np.inf] * len(keys))
        return [
            Run(f"profile {key[0]!r}", forcing, forcing.times[:1], key=key, clock=clock)
            for key, forcing in zip(keys, forcings, strict=True)
        ]

    @cached_property
    def to_soc(self) -> Floats:
        """For each profile, the factor from the output's unit to g/kg."""
        unit, names = self.simulator.outputs[self.candidate.output], self.collection.names
        if self.is_layered:
            return np.full(len(names), self.data.conversion(unit, SOC_UNIT)[0])
        return np.array([self.data.conversion(unit, SOC_UNIT, name)[0] for name in names])

    def at_rest(self, rows: Rows, free: Mapping[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        """Return g/kg by profile and interval, the pools, and the solver's codes of failure.

        These are arrays, or PyTensor variables if any value is one.
        """
        output = self.candidate.output
        pools = [name for name, state in self.simulator.pools.items() if not state.is_inert]
        found, codes = self.simulator.steady(
            [self.runs[row] for row in rows],
            self._values(rows, free),
            {name: symbol(name) for name in (output, *pools)},
        )
        soc = found[output].reshape((len(rows), -1)) @ self.weights.T * self.to_soc[rows, None]
        return soc, {name: found[name] for name in pools}, codes

    def predict(self, rows: Rows, values: Floats) -> tuple[Floats, list[str]]:
        """Return g/kg by profile and interval, and for each profile why that is NaN, or ""."""
        soc, _, codes = self.at_rest(rows, dict(zip(self.ranges.names, values, strict=True)))
        why = {code: self.simulator.reason(code) if code else "" for code in np.unique(codes)}
        failed = has_failed(soc, codes)
        reasons = [
            (why[code] or "the soil holds no carbon") * int(bad)
            for code, bad in zip(codes, failed, strict=True)
        ]
        return np.where(failed[:, None], np.nan, soc), reasons

    def _values(self, rows: Rows, free: Mapping[str, Any]) -> dict[str, Any]:
        local = {n: Varying(values[rows], np.arange(len(rows))) for n, values in self.local.items()}
        return {**self.ranges.constants, **local, **free}

    def _weights(self) -> Floats:
        if not self.is_layered:
            return np.ones((1, 1))
        top, bottom = self.collection.top_cm, self.collection.bottom_cm
        edges = layer_edges_cm(self.simulator)
        if not (within := bottom <= edges[-1]).any():
            raise ModelError(
                f"{self.simulator.name} ends at {edges[-1]:g} cm, within the first "
                f"interval of the profiles, {top[0]:g} to {bottom[0]:g} cm."
            )
        return depth_weights(np.diff(edges).tolist(), top[within], bottom[within])

    def _tables(self) -> Data:
        collection, drivers = self.collection, self.simulator.drivers
        scored = np.isfinite(collection.soc) & (np.arange(len(collection.top_cm)) < self.intervals)
        if not scored.any():
            raise DataError(f"No profile has soc at the depths that {self.simulator.name} reaches.")
        observations = collection.long(scored, value=collection.soc).assign(variable="soc")
        by_depth = [name for name in self.columns if name in drivers and drivers[name].layers]
        layered = {name: collection.columns[name] for name in by_depth}
        sites = {n: collection.columns[n][:, 0] for n in self.columns if n not in layered}
        units = {name: unit for name, unit in collection.units.items() if name in self.columns}
        if not self.is_layered:
            observations = observations.drop(columns=["top_cm", "bottom_cm"])
            sites["depth"] = np.full(
                len(collection), collection.bottom_cm[0] - collection.top_cm[0]
            )
            units["depth"] = "cm"
        return Data(
            observations.rename(columns={"profile": "site"}),
            drivers=self._by_depth(layered) if layered else None,
            sites=pd.DataFrame({"site": collection.names, **sites}),
            units=units | {"soc": SOC_UNIT},
            streams={"soc": {"output": self.candidate.output}},
        )

    def _by_depth(self, columns: Mapping[str, Floats]) -> pd.DataFrame:
        """Each interval reaches down to the next, and the last to the bottom of the model."""
        collection = self.collection
        last = max(collection.bottom_cm[-1], layer_edges_cm(self.simulator)[-1])
        edges = np.r_[0, collection.top_cm[1:], last]
        table = collection.long(np.ones(collection.soc.shape, dtype=bool), **columns)
        return table.rename(columns={"profile": "site"}).assign(
            top_cm=np.tile(edges[:-1], len(collection)),
            bottom_cm=np.tile(edges[1:], len(collection)),
        )
