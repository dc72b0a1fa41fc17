"""What a study asks of each fit: a projection, scenarios, and single quantities."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.calibration.plan import Plan
from pysbm.calibration.prediction import DEFAULT_DRAWS, predict, scenario_effect, summarise
from pysbm.calibration.recipe import required_recipe
from pysbm.calibration.scenarios import Scenario
from pysbm.errors import Problems, StudyError
from pysbm.study.spec import MAX_TIMES, Conditions, Outline, Projection, Quantity, Sheets, parsed
from pysbm.tables.spelling import SECONDS, time_unit_name
from pysbm.tables.writing import stacked

# Sites are predicted in batches of about this many values, so that memory does not grow with them.
_BATCH = 10_000_000


@dataclass(frozen=True)
class Outlook:
    """The predictions to make. It holds their tables, so that workers need no files.

    ``baseline`` has the tables of the projection, and each scenario has those with its own on top.
    """

    projection: Projection | None = None
    baseline: Sheets = field(default_factory=dict)
    scenarios: Mapping[str, Sheets] = field(default_factory=dict)
    quantities: Mapping[str, Quantity] = field(default_factory=dict)

    @classmethod
    def read(cls, outline: Outline, folder: Path, problems: Problems) -> Self:
        """Keep the parts that are valid, and note the faults of the others."""
        projection, baseline, scenarios, quantities = None, {}, {}, {}
        if outline.projection is not None or outline.scenarios:
            asked = parsed(Projection, outline.projection or {}, "projection", problems)
            with problems.noted("projection"):
                projection, baseline = asked, asked.read(folder) if asked else {}
        for name, given in outline.scenarios.items():
            if given == {}:
                problems.add(f"scenarios.{name} changes nothing. Give drivers, events or sites.")
            elif scenario := parsed(Conditions, given, f"scenarios.{name}", problems):
                with problems.noted(f"scenarios.{name}"):
                    scenarios[name] = baseline | scenario.read(folder)
        for name, given in outline.quantities.items():
            if quantity := parsed(Quantity, given, f"quantities.{name}", problems):
                quantities[name] = quantity
        return cls(projection, baseline, scenarios, quantities)

    @property
    def names(self) -> list[str]:
        """The tables that it makes."""
        return [name for name in ("projection", "scenarios", "quantities") if getattr(self, name)]

    def check(self, plan: Plan) -> None:
        """Set up every prediction without solving anything, and raise all faults together."""
        problems = Problems()
        if self.projection is not None:
            with problems.noted("projection"):
                asked = self._asked(plan)
                baseline = Scenario(plan, self.baseline, **asked)
                for name, tables in self.scenarios.items():
                    with problems.noted(f"scenarios.{name}"):
                        Scenario(plan, tables, **asked, started_as=baseline)
        for name, quantity in self.quantities.items():
            with problems.noted(f"quantities.{name}"):
                [(_, rows)] = Scenario(plan, {}, **_asked_by(quantity)).measured
                if len(rows) > 1:
                    raise StudyError(
                        f"It has {len(rows)} values. Choose one by site, series or depths."
                    )
        problems.raise_all()

    def tables(self, fit: xr.DataTree, seed: int) -> dict[str, pd.DataFrame]:
        """Return those asked for of the tables ``projection``, ``scenarios`` and ``quantities``."""
        found = {"quantities": self.quantity_table(fit, seed)} if self.quantities else {}
        if self.projection is None:
            return found
        plan = required_recipe(fit).plan
        found["projection"] = self.projected(plan, partial(predict, fit), seed)
        effects = {
            name: self._in_batches(plan, partial(scenario_effect, fit, tables, self.baseline), seed)
            for name, tables in self.scenarios.items()
        }
        return found | ({"scenarios": stacked(effects, "scenario")} if effects else {})

    def projected(self, plan: Plan, simulate: Callable[..., xr.Dataset], seed: int) -> pd.DataFrame:
        """Summarise the projection by a function that takes the keywords of ``predict``."""
        return self._in_batches(plan, partial(simulate, **self.baseline), seed)

    def _asked(self, plan: Plan) -> dict[str, Any]:
        projection = self.projection
        assert projection is not None
        asked = projection.model_dump(include={"outputs", "depths", "totals"})
        return asked | {"times": projection_times(projection, plan), "select": _select(projection)}

    def _in_batches(
        self, plan: Plan, simulate: Callable[..., xr.Dataset], seed: int
    ) -> pd.DataFrame:
        assert self.projection is not None
        asked, draws = self._asked(plan), self.projection.draws
        measured = Scenario(plan, self.baseline, **asked).measured
        rows = pd.concat(
            [rows.filter(["site", "series", "time", "top_cm"]) for _, rows in measured]
        )
        sites = np.unique(rows["site"])
        values = rows.nunique().clip(lower=1).prod() * len(measured) * (draws or DEFAULT_DRAWS)
        parts, select = [], asked.pop("select")
        for batch in np.array_split(sites, min(values // _BATCH + 1, len(sites))):
            chosen = select | {"site": list(batch)}
            parts.append(_summary(simulate(**asked, select=chosen, draws=draws, random_seed=seed)))
        table = pd.concat(parts, ignore_index=True)
        # A total must not pass for the rate that was observed under its name.
        return table.assign(variable="total " + table["variable"]) if asked["totals"] else table

    def quantity_table(self, fit: xr.DataTree, seed: int) -> pd.DataFrame:
        """Return each quantity at the posterior mean parameters, and its posterior summary."""
        means = fit["posterior"].to_dataset().mean(["chain", "draw"], keepdims=True)
        at_mean = xr.DataTree.from_dict({"/": xr.Dataset(attrs=fit.attrs), "posterior": means})
        at_mean.encoding = fit.encoding
        rows = []
        for name, quantity in self.quantities.items():
            # At the mean, a year that was not fitted is a typical one, and not a single draw.
            point, spread = (
                _summary(predict(draws, **_asked_by(quantity), random_seed=seed))
                .set_index("uncertainty")
                .loc[uncertainty]
                for draws, uncertainty in ((at_mean, "parameters"), (fit, "sites"))
            )
            rows.append(
                {"quantity": name, "output": quantity.output, "time": spread["time"]}
                | {"unit": spread["unit"], "at_posterior_mean": point["mean"]}
                | dict(spread[["mean", "median", "lower", "upper", "failed_draws"]])
            )
        return pd.DataFrame(rows)


def _summary(prediction: xr.Dataset) -> pd.DataFrame:
    table = summarise(prediction)
    return table.assign(failed_draws=prediction.attrs["failed_draws"])


def _asked_by(quantity: Quantity) -> dict[str, Any]:
    asked = {"times": _as_times([quantity.time]), "outputs": quantity.output}
    return asked | {"select": _select(quantity), "depths": quantity.depths}


def _select(request: Projection | Quantity) -> dict[str, Any]:
    return request.model_dump(include={"site", "series"}, exclude_none=True)


def _as_times(times: list[Any]) -> np.ndarray:
    numeric = [isinstance(time, float) for time in times]
    if any(numeric) != all(numeric):
        raise StudyError("Times are all numbers or all dates.")
    if any(getattr(time, "tzinfo", None) for time in times):
        raise StudyError("Write times as in the tables, without a time zone.")
    return np.array(times, dtype=float if all(numeric) else "datetime64[us]")


def projection_times(projection: Projection, plan: Plan) -> np.ndarray | None:
    if not projection.is_regular:
        return None if projection.times is None else _as_times(projection.times)
    clock, step = plan.clock, plan.simulator.step
    if projection.until is None and plan.at_rest:
        raise StudyError("The observations have no times, so give until.")
    start = max(forcing.times[0] for forcing in plan.forcings.runs.values())
    first = _model_time("from", projection.first, plan, start)
    last = _model_time("until", projection.until, plan, plan.rows["at"].max())
    if last <= first:
        raise StudyError(f"until must be after the first time, {clock.from_model([first])[0]}.")
    if projection.every is None:
        spacing = (last - first) / 100
        spacing = np.ceil(spacing / step) * step if step else spacing
    else:
        # Counted in the calendar's months and years, where the tables have dates.
        amount, unit = _interval(projection.every, plan)
        ends = clock.from_model([first, last])
        clock = plan.data.clock(unit, calendar=True) if clock.dated else clock
        first, last = clock.to_model(ends)
        spacing = amount * SECONDS[unit] / SECONDS[clock.time_unit]
    if (count := (last - first) / spacing) > MAX_TIMES:
        raise StudyError(f"That makes {count:,.0f} times, and the limit is {MAX_TIMES:,}.")
    return clock.from_model(np.minimum(first + spacing * np.arange(int(count + 1e-9) + 1), last))


def _model_time(key: str, given: Any, plan: Plan, default: float) -> float:
    if given is None:
        return default
    if plan.clock.dated == isinstance(given, float):
        kind = "a date, such as 2050-12-31" if plan.clock.dated else "a number"
        raise StudyError(f"{key} must be {kind}, as the times in the tables are.")
    return plan.clock.to_model(_as_times([given]))[0]


def _interval(every: float | str, plan: Plan) -> tuple[float, str]:
    if isinstance(every, float) and not plan.clock.dated:
        return every, plan.data.time_unit or plan.clock.time_unit
    match = re.fullmatch(r"(\d*\.?\d+)?\s*([A-Za-z]+)", str(every).strip())
    if not match or not float(match[1] or 1):
        raise StudyError(f'every needs a length and a unit, as in "1 month", not {every!r}.')
    return float(match[1] or 1), time_unit_name(match[2])
