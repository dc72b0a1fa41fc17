"""What was measured: from a model's outputs to the expected value of each observation."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import sympy

from pysbm.calibration.depths import DEPTH, Column, is_amount_per
from pysbm.calibration.efflux import RESPIRATION, root_parameters, root_term, with_roots
from pysbm.calibration.simulator import Simulator
from pysbm.errors import DataError, ModelError, UnitError, unknown_name
from pysbm.solvers.runs import Results
from pysbm.system.expressions import evaluate, names_in, parse, symbol
from pysbm.system.quantities import Parameter
from pysbm.system.radiocarbon import PREFIX
from pysbm.tables import Clock, Data, Stream
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import listed
from pysbm.tables.units import as_element, integrated, per_time, same_kind

RUN = ["site", "series"]
REPLICATE = [*RUN, "replicate"]


@dataclass(frozen=True, eq=False)
class Measurement:
    """One stream's operator.

    It acts on rows with a site, a series, the model times ``begin`` and ``at``, and the ``scale``
    and ``offset`` that take the model's unit to the row's; ``from_first`` takes the stream's first
    unit there. Rows with no time lie at the start of their run.

    Attributes
    ----------
    unit
        That of the expression in the model, if known.
    column
        For a layered expression, how the rows' depth intervals combine its layers.
    without_roots
        For a total efflux, the expression that leaves roots out.
    weight
        For a property of carbon, such as its Δ14C: that carbon, which weights any mean of it.
    """

    name: str
    expression: sympy.Expr
    kind: str = "instant"
    unit: str | None = None
    control: str | None = None
    contrast: str | None = None
    column: Column | None = None
    without_roots: sympy.Expr | None = None
    weight: sympy.Expr | None = None

    @property
    def source(self) -> str:
        """The observed variable whose rows it measures."""
        return self.name

    @classmethod
    def of_output(cls, text: str, simulator: Simulator, known: Collection[str]) -> Self:
        """Read an output, or an expression of outputs, drivers and the ``known`` parameters."""
        expression = symbol(text) if text in simulator.outputs else parse(text)
        named = [name for name in names_in(expression) if name in simulator.outputs]
        others = {*known, *simulator.parameters, *simulator.derived, *simulator.drivers}
        if not named and not set(names_in(expression)) & others:
            raise ModelError(unknown_name("output", text, simulator.outputs))
        units = {simulator.outputs[name] for name in named}
        quantities: dict[str, Any] = {**simulator.parameters, **simulator.drivers}
        alike = [name for name, other in quantities.items() if other.unit in units - {None}]
        keeps_unit = len(units) == 1 and not _is_share(expression, [*named, *alike])
        unit = units.pop() if keeps_unit else None
        return cls(text, expression, unit=unit, weight=_carbon_behind(text, simulator))

    @classmethod
    def of_stream(
        cls,
        variable: str,
        stream: Stream,
        observed: pd.DataFrame,
        simulator: Simulator,
        known: Collection[str],
        pool_unit: str | None,
        temperature_unit: str | None,
    ) -> Self:
        """Read a stream. ``pool_unit`` serves a model that states no units."""
        output = cls.of_output(stream.output or variable, simulator, known)
        expression, unit = output.expression, output.unit
        given = next((text for text in observed["unit"].unique() if text), None)
        column, has_depths = None, observed[DEPTH].notna().any(axis=None)
        if has_depths and simulator.layers[0] and simulator.is_layered(expression):
            column = Column.of(simulator, stream.depth, unit, given)
            unit = column.unit(unit)
        elif stream.depth:
            raise ModelError("depth needs a layered output, and rows with top_cm and bottom_cm.")
        if given and not unit and expression.is_Symbol:
            is_rate = expression.name == RESPIRATION or stream.kind in ("total", "cumulative")
            unit = amount_in(given)
            unit = pool_unit if pool_unit and same_kind(pool_unit, unit) else unit
            unit = f"{unit} per {simulator.time_unit}" if is_rate or per_time(given) else unit
        contrast = stream.contrast if stream.control is not None else None
        is_efflux = expression.has(symbol(RESPIRATION)) and contrast != "ratio"
        per_area = is_efflux and is_amount_per(given or unit, "m2")
        expression = with_roots(expression, stream, simulator, temperature_unit, per_area=per_area)
        weight = output.weight
        if stream.root_signature:
            weight = symbol(RESPIRATION) + root_term(stream, simulator, temperature_unit)
        decay = output.expression if is_efflux and stream.efflux == "total" else None
        is_amount = bool(given and contrast != "ratio" and per_time(unit) and not per_time(given))
        kind = _kind("mean" if stream.is_quantile else stream.kind, observed, is_amount)
        if kind == "cumulative" and contrast == "ratio":
            raise ModelError("A ratio of cumulative series has no increments. Use kind = 'total'.")
        return cls(
            variable,
            expression,
            kind,
            unit,
            stream.control,
            contrast,
            column,
            None if stream.root_signature else decay,
            weight if RESPIRATION in simulator.outputs else output.weight,
        )

    def scored_rows(
        self, observed: pd.DataFrame, data: Data, clock: Clock, time_unit: str
    ) -> pd.DataFrame:
        """Place observations in model time and units, and cut a cumulative series into steps."""
        if self.column:
            self.column.check(observed)
        elif (observed.groupby(RUN)[DEPTH].nunique() > 1).any(axis=None):
            raise DataError(
                "One output cannot stand for several depths. Give each depth its own variable."
            )
        if self.control is not None and (observed["series"] == self.control).any():
            raise DataError(f"Some rows compare the control {self.control!r} with itself.")
        begin = model_times(observed["time"], clock)
        at = model_times(observed["end"].fillna(observed["time"]), clock)
        rows = self.with_units(observed.assign(begin=begin, at=at), data, time_unit)
        return _increments(rows) if self.kind == "cumulative" else rows

    def reported_unit(self, time_unit: str) -> str | None:
        """Return the unit of the measured quantity in the model."""
        if self.contrast == "ratio":
            return "1"
        is_amount = self.kind in ("total", "cumulative")
        return integrated(self.unit, time_unit) if self.unit and is_amount else self.unit

    def with_units(self, rows: pd.DataFrame, data: Data, time_unit: str) -> pd.DataFrame:
        # An expression with no unit of its own is in that of the observations.
        first = next(filter(None, rows["unit"].unique()), None)
        unit = self.reported_unit(time_unit) or first
        scale, offset, from_first = np.ones(len(rows)), np.zeros(len(rows)), np.ones(len(rows))
        for (to, site), places in rows.groupby(["unit", "site"]).indices.items():
            if to and to != unit:
                scale[places], offset[places] = data.conversion(unit, to, site)
            if first and (to or unit) != first:
                from_first[places], _ = data.conversion(first, to or unit, site)
        offset = 0 * offset if self.contrast else offset
        return rows.assign(scale=scale, offset=offset, from_first=from_first)

    @property
    def is_weighted(self) -> bool:
        is_mean = self.kind == "mean" or (self.kind == "instant" and self.column is not None)
        return is_mean and self.weight is not None

    @property
    def wanted(self) -> dict[str, sympy.Expr]:
        """What to ask of the model: a weighted mean is the ratio of two results."""
        if not self.is_weighted:
            return {self.source: self.expression}
        return {self.source: self.expression * self.weight, f"{self.source}'s weight": self.weight}

    def points(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the sites, series and times at which the rows need the model."""
        ends = ["at"] if self.kind == "instant" else ["begin", "at"]
        points = pd.concat([rows[RUN].assign(time=rows[end]) for end in ends])
        if self.control is None:
            return points
        return pd.concat([points, points.assign(series=self.control)])

    def expected(self, rows: pd.DataFrame, results: Results, locate: Callable, xp: Any) -> Any:
        def read(solved: Any, runs: pd.DataFrame, end: str) -> Any:
            points = locate(runs, rows[end])
            if self.column:
                return self.column.over(rows, solved, points)
            if solved.ndim > 1:
                raise ModelError(
                    f"{self.name} has a value in each layer. Give top_cm and bottom_cm, or use "
                    "its column_sum(...)."
                )
            return take(solved, points)

        def result(name: str, runs: pd.DataFrame) -> Any:
            if self.kind == "instant":
                return read(results.instants[name], runs, "at")
            totals = results.totals[name]
            return read(totals, runs, "at") - read(totals, runs, "begin")

        def measure(runs: pd.DataFrame) -> Any:
            value, *weight = (result(name, runs) for name in self.wanted)
            return value / weight[0] if weight else value

        value, scale = measure(rows[RUN]), rows["scale"].to_numpy()
        if self.control is not None:
            control = measure(rows[RUN].assign(series=self.control))
            if self.contrast == "ratio":
                # Dividing by a failed solve must not pass for a ratio of zero.
                value = xp.where(control < math.inf, value / control, math.inf)
            else:
                value = value - control
        if self.kind == "mean" and self.contrast != "ratio" and not self.is_weighted:
            scale = scale / (rows["at"] - rows["begin"]).to_numpy()
        if (scale != 1).any():
            value = value * _compact(scale)
        return value + _compact(rows["offset"].to_numpy()) if rows["offset"].any() else value

    def root_parameters(self, rows: pd.DataFrame, warmth: float = 0.0) -> dict[str, Parameter]:
        """Return those parameters of the default root term that the expression has."""
        rates = rows["value"] / rows["scale"]
        if self.kind in ("total", "cumulative"):
            rates = rates / (rows["at"] - rows["begin"])
        parameters = root_parameters(None if self.control else rates, self.unit, warmth)
        return {name: p for name, p in parameters.items() if self.expression.has(symbol(name))}


def _carbon_behind(output: str, simulator: Simulator) -> sympy.Expr | None:
    """Return the pool or flux of which an output is the Δ14C, if it is one."""
    if output not in simulator.outputs or not output.startswith(PREFIX):
        return None
    name = output.removeprefix(PREFIX)
    if name == "profile":
        pools = (symbol(pool) for pool in simulator.pools if PREFIX + pool in simulator.outputs)
        return sympy.Add(*filter(simulator.is_layered, pools))
    name = RESPIRATION if name == "respired" else name
    return symbol(name) if name in simulator.outputs else None


def model_times(times: pd.Series, clock: Clock) -> Floats:
    """Return model times, and NaN for rows that have no time."""
    converted = np.full(len(times), np.nan)
    converted[times.notna().to_numpy()] = clock.to_model(times.dropna())
    return converted


def take(vector: Any, places: np.ndarray) -> Any:
    """Index a vector, by a slice where possible: its gradient is cheaper."""
    if (np.diff(places) == 1).all():
        return vector[int(places[0]) : int(places[-1]) + 1]
    return vector[places]


def _compact(values: np.ndarray) -> Any:
    return float(values[0]) if (values == values[0]).all() else values


def _kind(kind: str | None, observed: pd.DataFrame, is_amount: bool) -> str:
    """Return the stream's kind. Unless it is declared, the times and units tell."""
    intervals = observed["end"].notna()
    if observed["time"].isna().any() and (kind not in (None, "instant") or is_amount):
        raise DataError("A mean, total or cumulative amount needs a time in every row.")
    if kind is None:
        kinds = ("mean", "total") if intervals.any() else ("instant", "cumulative")
        kind = kinds[is_amount]
    if kind in ("mean", "total"):
        if not (proper := observed["end"] > observed["time"]).all():
            raise DataError(
                f"A {kind} needs an end after its time, unlike {listed(proper.index[~proper], 5)}."
            )
    elif kind == "instant" and intervals.any():
        raise DataError("These rows have an end, so their kind is 'mean' or 'total'.")
    return kind


def amount_in(unit: str) -> str:
    """Return a unit as a mass of its element, and without the time of a rate."""
    time_unit = per_time(unit)
    return as_element(integrated(unit, time_unit) if time_unit else unit)


def _is_share(expression: sympy.Expr, alike: Collection[str]) -> bool:
    """Tell whether the unit of these quantities cancels: doubling them all changes nothing."""
    names = names_in(expression)
    values = dict(zip(names, np.linspace(0.31, 0.47, len(names)), strict=True))
    doubled = values | {name: 2 * values[name] for name in names if name in alike}
    with np.errstate(all="ignore"):
        return math.isclose(evaluate(expression, values, np), evaluate(expression, doubled, np))


def _increments(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the steps of cumulative series: the running totals share their errors.

    A series counts from time 0, or from ``time`` in rows that have an ``end``. A first row of
    zero, or on a date, is where the count starts, and is not scored.
    """
    rows = rows.sort_values("at", kind="stable")
    before = rows.groupby([*REPLICATE, *DEPTH], dropna=False)[
        ["at", "end", "time", "value", "sd"]
    ].shift()
    first, has_end = before["at"].isna(), rows["end"].notna()
    dated = not pd.api.types.is_numeric_dtype(rows["time"])
    steps = rows.assign(
        begin=before["at"].fillna(rows["begin"].where(has_end, 0.0)),
        time=before["end"].fillna(before["time"]).fillna(rows["time"]),
        end=rows["end"].fillna(rows["time"]),
        value=rows["value"] - before["value"].fillna(0.0),
        sd=np.hypot(rows["sd"], before["sd"].fillna(0.0)),
    )
    if not dated:
        steps.loc[first & ~has_end, "time"] = 0.0
    if (rows["scale"] != rows.groupby(REPLICATE)["scale"].transform("first")).any():
        raise UnitError("A cumulative series must keep to one unit.")
    origin = first & ((rows["value"] == 0) | (steps["at"] <= steps["begin"]) | (~has_end & dated))
    return steps[~origin].sort_values([*REPLICATE, "at"], kind="stable")
