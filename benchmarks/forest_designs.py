"""Simulated data from each forest module at its prior modes, in three designs.

paper    The measurements of van Oijen et al. (2011): ten streams and 225 points over six years,
         after two of spin-up. Every parameter is free, and each variable has a systematic factor.
short    Four years of the gases with no spin-up, in a soil whose warmth and water are given. Of
         the host's parameters, only uptake, root respiration and the water limits are free. Soil
         respiration is measured by a reference, and by chambers with a planted factor.
precise  The same, with a monthly sigma of 0.3 of the true value in place of 1.

Errors follow Sivia's distribution, with a sigma in proportion to the true value. Each design's
seeds were fixed before it was run on them. Trials use seeds from 100 up.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from forest_weather import UNITS, weather

import pysbm
from pysbm.models import forest

MODULES = ("basfor", "coup", "daycent", "dndc")
TRUTH, PLANTED = {"f_fc": 0.67}, 0.7
KNOWN = ("T_m", "sigma_T", "tau_L", "tau_F", "tau_S", "cn_L", "cn_F", "cn_S", "h_L", "h_F")
KNOWN += ("C_L0", "C_0", "f_F", "I_L", "I_R", "K_U", "r_l")


class Stream(NamedTuple):
    """The first ``count`` monthly means or annual quantiles of an output."""

    output: str
    kind: str
    relative_sigma: float
    count: int
    factor: str | bool = False
    planted: float = 1.0


class Design(NamedTuple):
    years: int
    streams: dict[str, Stream]
    seeds: range = range(1, 6)
    soil: str = "bucket"
    initial: str | None = None
    known: tuple[str, ...] = ()


def _gas(name: str, months: int, years: int, sigma: float, factor: str | bool) -> dict[str, Stream]:
    kinds = {"mean": (sigma, months), "q10": (0.3, years), "q50": (0.2, years), "q90": (0.3, years)}
    return {f"{name}_{kind}": Stream(name, kind, *size, factor) for kind, size in kinds.items()}


def _short(sigma: float, seeds: range) -> Design:
    streams = _gas("N2O", 48, 4, sigma, False) | _gas("NO", 48, 4, sigma, False)
    streams["reference"] = Stream("soil_respiration", "mean", 0.2, 48)
    streams["chambers"] = Stream("soil_respiration", "mean", 0.2, 48, True, PLANTED)
    return Design(4, streams, seeds, "measured", "given", KNOWN)


DESIGNS = {
    "paper": Design(
        6,
        {
            **_gas("N2O", 70, 6, 1.0, "N2O"),
            **_gas("NO", 61, 5, 1.0, "NO"),
            "CO2": Stream("soil_respiration", "mean", 1.0, 36, True),
            "H2O": Stream("soil_water", "mean", 1.0, 25, True),
        },
    ),
    "short": _short(1.0, range(1, 6)),
    "precise": _short(0.3, range(6, 11)),
}


@cache
def variant(module: str, design: str) -> pysbm.SoilModel:
    return forest.variant(module=module, soil=DESIGNS[design].soil)


@cache
def drivers(design: str) -> dict[str, object]:
    """The weather, or the soil that the host model makes of it."""
    days = weather(DESIGNS[design].years)
    if DESIGNS[design].soil == "bucket":
        return {"drivers": days, "units": UNITS}
    water = forest.simulate(days["time"], TRUTH, drivers=days, units=UNITS)["soil_water"]
    warmth = days["temperature"].rolling(10, min_periods=1).mean()
    return {"drivers": days[["time"]].assign(soil_temperature=warmth, moisture=water.to_numpy())}


@cache
def periods(design: str, kind: str) -> tuple[pd.DatetimeIndex, np.ndarray]:
    """The dates that bound the months or years, and their numbers of days from the start."""
    first = drivers(design)["drivers"]["time"][0]
    last = first + pd.DateOffset(years=DESIGNS[design].years)
    dates = pd.date_range(first, last, freq="MS" if kind == "mean" else "YS")
    return dates, (dates - first).days.to_numpy()


def summarised(daily: np.ndarray, design: str, kind: str) -> np.ndarray:
    """Reduce the last axis to months or years, without the package's own operators."""
    edges = periods(design, kind)[1]
    if kind == "mean":
        return np.add.reduceat(daily, edges[:-1], axis=-1) / np.diff(edges)
    years = np.split(daily, edges[1:-1], axis=-1)
    return np.stack([np.quantile(year, int(kind[1:]) / 100, axis=-1) for year in years], axis=-1)


@cache
def true_values(truth: str, design: str) -> dict[str, np.ndarray]:
    model, tables = variant(truth, design), drivers(design)
    values = {name: value for name, value in TRUTH.items() if name in model.system.parameters}
    run = model.simulate(tables["drivers"]["time"], values, DESIGNS[design].initial, **tables)
    return {
        name: summarised(run[stream.output].to_numpy(), design, stream.kind) / stream.planted
        for name, stream in DESIGNS[design].streams.items()
    }


def observations(truth: str, seed: int, design: str) -> pd.DataFrame:
    rng, tables = np.random.default_rng([seed, MODULES.index(truth)]), []
    for name, true in true_values(truth, design).items():
        stream = DESIGNS[design].streams[name]
        dates, sd = periods(design, stream.kind)[0], stream.relative_sigma * true
        noise = rng.standard_normal(len(true)) / rng.random(len(true))  # Sivia's distribution
        rows = {"time": dates[:-1], "end": dates[1:], "value": true + sd * noise, "sd": sd}
        tables.append(pd.DataFrame(rows).assign(variable=name).head(stream.count))
    return pd.concat(tables, ignore_index=True)


def model_of(module: str, truth: str, seed: int, design: str) -> pm.Model:
    """One module's calibration against the data from another, or from itself."""
    model, plan = variant(module, design), DESIGNS[design]
    streams = {
        name: {"output": output, "kind": kind, "errors": {"family": "sivia", "systematic": factor}}
        for name, (output, kind, _, _, factor, _) in plan.streams.items()
    }
    data = pysbm.Data(observations(truth, seed, design), **drivers(design), streams=streams)
    known = {name: model.system.parameters[name].default for name in plan.known}
    return model(data, fixed=known, initial=plan.initial)
