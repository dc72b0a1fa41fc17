"""Time the classic models on one core, with simulated weather and management.

    python benchmarks/classic.py [models | jax | rothc_py] [--rothc-py FOLDER]

`models` times each model's simulation and gradient at 1 and 1,000 sites. `jax` sets RothC's
gradient against JAX scans. `rothc_py` sets its simulation against Rothamsted's RothC_Py, a clone
of https://github.com/Rothamsted-Models/RothC_Py in FOLDER.
"""

import argparse
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import harness
import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from harness import figure
from site_models import MonthlyMap
from sites import error, with_pysbm
from sympy import Float

import pysbm
from pysbm.models import rothc

MODELS = {
    "rothc": {},
    "rothc, ODE": {"scheme": "ode"},
    "century": {},
    "century, yearly": {"averaging": "year"},
    "icbm": {},
    "yasso07": {},
    "yasso15": {},
    "yasso20": {},
    "millennial": {},
}
SITES, YEARS = 1000, 30
CLAY, DEPTH, INERT = 23.4, 23.0, 2.7
DEEPEST = -(20 + 1.3 * CLAY - 0.01 * CLAY**2) * DEPTH / 23
NATIVE = {
    "Tmp": "temperature",
    "Rain": "rain",
    "Evap": "evaporation",
    "C_inp": "plant_carbon",
    "FYM": "manure",
    "PC": "cover",
}
UNITS = {"rain": "mm", "evaporation": "mm", "plant_carbon": "t C/ha", "manure": "t C/ha"}


class RothC(MonthlyMap):
    """The bundled model. No parameter enters the weather's factor, so a peer may get it ready."""

    title = "RothC, 1,200 monthly steps"
    start: ClassVar = MonthlyMap.start | {"IOM": INERT}
    shared: ClassVar = {"k_DPM": 10.0, "k_RPM": 0.3, "k_BIO": 0.66}
    by_site: ClassVar = {"k_HUM": 0.02, "plant_factor": 1.0}
    kept = 1 / (1 + 1.67 * (1.85 + 1.6 * np.exp(-0.0786 * CLAY)))

    def simulate_drivers(self, celsius: np.ndarray, random: Any) -> dict[str, np.ndarray]:
        month = np.arange(len(celsius))[:, None] % 12 + np.zeros_like(celsius)
        covered = 1.0 * ((month >= 1) & (month <= 5))
        return {
            "Tmp": celsius,
            "Rain": random.gamma(4, 15, celsius.shape),
            "Evap": (5 * celsius).clip(5),
            "C_inp": covered * random.uniform(0.2, 0.6, celsius.shape),
            "FYM": 1.0 * (month == 10),
            "PC": covered,
            "DPM_RPM": np.full(celsius.shape, 1.44),
        }

    def with_factor(self) -> "RothC":
        d, deficit, factors = self.drivers, np.zeros(self.sites), []
        for month in range(self.months):
            deficit, factor = weather(deficit, {name: d[name][month] for name in d}, np)
            factors.append(factor)
        ready = copy(self)
        ready.drivers = {"abc": np.array(factors)}
        ready.drivers |= {name: d[name] for name in ("C_inp", "FYM", "DPM_RPM")}
        return ready

    def conditions(self, p: Mapping[str, Any], d: Mapping[str, Any], exp: Callable) -> tuple:
        survive = [exp(-p[k] / 12 * d["abc"]) for k in self.rates]
        resistant = p["plant_factor"] * d["C_inp"] / (1 + d["DPM_RPM"])
        return survive, (resistant * d["DPM_RPM"], resistant, d["FYM"])

    def step(self, p: Mapping[str, Any], pools: Any, survive: Any, added: Any) -> list[Any]:
        left = [pools[i] * survive[i] for i in range(4)]
        kept = self.kept * sum(pools[i] - left[i] for i in range(4))
        return [
            left[0] + added[0] + 0.49 * added[2],
            left[1] + added[1] + 0.49 * added[2],
            left[2] + 0.46 * kept,
            left[3] + 0.54 * kept + 0.02 * added[2],
            pools[4],
        ]

    def exact(self, values: Mapping[str, Any]) -> np.ndarray:
        return MonthlyMap.exact(self.with_factor(), values)

    def model(self) -> Any:
        model = rothc.variant()
        for name, stock in self.start.items():
            model.system.pools[name] = replace(model.system.pools[name], initial=Float(stock))
        return model

    def peers(self) -> dict[str, harness.Family]:
        cases = {"the whole model": WholeRothC(self.sites), "weather ready": self.with_factor()}
        return {name: case.scan(hoist=False) for name, case in cases.items()}

    def data(self, years: int, *, spin_up: bool = False) -> pysbm.Data:
        months = 12 * years
        columns = {shared: self.drivers[own][:months].T.ravel() for own, shared in NATIVE.items()}
        sites = np.repeat([f"{site:04}" for site in range(self.sites)], months)
        table = pd.DataFrame(
            {"site": sites, "time": np.tile(np.arange(months), self.sites)} | columns
        )
        spinup = table[table["time"] < 12] if spin_up else None
        return pysbm.Data(drivers=table, units=UNITS, time_unit="month", spinup=spinup)


class WholeRothC(RothC):
    """For a scan that works the weather out as it goes."""

    start: ClassVar = RothC.start | {"deficit": 0.0}

    def conditions(self, p: Mapping[str, Any], d: Mapping[str, Any], exp: Callable) -> tuple:
        return (d,)

    def step(self, p: Mapping[str, Any], pools: Any, d: Any) -> list[Any]:
        jnp = harness.load_jax().numpy
        deficit, factor = weather(pools[5], d, jnp)
        active = super().step(p, pools, *super().conditions(p, d | {"abc": factor}, jnp.exp))[:4]
        return [*active, INERT - deficit, deficit]  # the scan adds up all that it carries


def weather(deficit: Any, d: Mapping[str, Any], xp: Any) -> tuple[Any, Any]:
    """Return the deficit after a month, and that month's factor on decay."""
    limit = xp.where(d["PC"] > 0, DEEPEST, xp.minimum(0.556 * DEEPEST, deficit))
    deficit = xp.maximum(limit, xp.minimum(0, deficit + d["Rain"] - 0.75 * d["Evap"]))
    warmth = xp.where(d["Tmp"] < -5, 0, 47.91 / (1 + xp.exp(106.06 / (d["Tmp"] + 18.27))))
    wetness = xp.minimum(1, 0.2 + 0.8 / 0.556 * (1 - deficit / DEEPEST))
    return deficit, warmth * wetness * (1 - 0.4 * d["PC"])


def time_model(label: str, data: pysbm.Data) -> list[str]:
    """Each run starts at rest, and gives the stock at the end of each year."""
    model = pysbm.models.named(label.split(",")[0]).variant(**MODELS[label])
    times, sampled = 12.0 * np.arange(1, YEARS + 1), model.system.parameters.items()
    defaults = {name: parameter.default for name, parameter in sampled if parameter.prior}
    theta, at = pt.vector(shape=(len(defaults),)), np.array([*defaults.values()])
    soc = model.solve(times, dict(zip(defaults, theta, strict=False)), "steady", data)["soc"]
    outputs = {"solve": soc, "gradient": pytensor.grad((soc**2).sum(), theta)}
    calls = {
        name: partial(pytensor.function([theta], output, mode="FAST_COMPILE"), at)
        for name, output in outputs.items()
    }
    calls["simulate"] = partial(model.simulate, times, None, "steady", data)
    if len(data.keys) == 1:
        seconds = harness.time_interleaved({n: harness.repeated(c) for n, c in calls.items()}, 3)
    else:
        for name in outputs:
            calls[name]()
        model.simulate(times, None, "steady", RothC(8).data(YEARS))
        seconds = {name: harness.cpu_seconds(call) for name, call in calls.items()}
    return [figure(1e3 * seconds[name]) for name in ("simulate", "solve", "gradient")]


def each_model() -> list[tuple[str, float, float | None]]:
    tables = [RothC(sites).data(YEARS) for sites in (1, SITES)]
    rows = [[label, *(n for data in tables for n in time_model(label, data))] for label in MODELS]
    header = [f"{what}, {n:,}" for n in (1, SITES) for what in ("simulate", "solve", "gradient")]
    title = f"CPU ms for a steady start and {YEARS} years of monthly tables, by the number of sites"
    harness.print_table(title, ["model", *header], rows)
    print("`simulate` includes deriving the drivers from the tables; the others have them ready.\n")
    return []


def against_jax() -> list[tuple[str, float, float | None]]:
    if not harness.available("jax"):
        return []
    case = RothC(SITES)
    contenders = {"pysbm": with_pysbm(case, None)}
    contenders |= {f"jax, {name}": family(None) for name, family in case.peers().items()}
    loops = {name: harness.repeated(each.gradient) for name, each in contenders.items()}
    seconds = harness.time_interleaved(loops, rounds=7)
    rows = [(n, f"{error(case, c):.1e}", figure(1e3 * seconds[n])) for n, c in contenders.items()]
    harness.print_table(f"{case.title}, {SITES:,} sites", ["contender", "error", "CPU ms"], rows)
    ours = seconds.pop("pysbm")
    return [(f"RothC gradient, against {name}", time / ours, 3) for name, time in seconds.items()]


def official(step: Callable[..., None], rows: list[list[float]]) -> tuple[list[float], float]:
    """Run one site as RothC_Py's own program does. Returns yearly stocks, and the run's time."""
    pools, ages, deficit = [[0.0] for _ in range(4)], [[0.0] for _ in range(5)], [0.0]
    soc = [0.0]

    def advance(months: list[list[float]]) -> float:
        for T, rain, pan, plants, manure, cover, ratio in months:
            weather = (T, rain, pan, cover, ratio, plants, manure)
            step(12, *pools, [INERT], soc, *ages, 1.0, CLAY, DEPTH, *weather, deficit)
        return soc[0]

    before = np.inf
    while abs(before - (before := advance(rows[:12]))) > 1e-6:
        pass
    stocks: list[float] = []
    years = (rows[first : first + 12] for first in range(0, len(rows), 12))
    return stocks, harness.cpu_seconds(lambda: stocks.extend(map(advance, years)))


def against_rothc_py(folder: Path | None) -> list[tuple[str, float, float | None]]:
    if folder is None:
        print("Skipped RothC_Py: give --rothc-py.\n")
        return []
    # Only its functions: the program below them is to be edited before it can run.
    source, peer = (folder / "RothC_Py.py").read_text(), {"IOM_Rage": [50_000.0]}
    exec(source.split("# program RothC_Python")[0], peer)
    case, years, sampled = RothC(SITES), 100, 3
    results: list[tuple[list[float], float]] = []
    tables = [np.column_stack([d[:, n] for d in case.drivers.values()]) for n in range(sampled)]
    runs = (official(peer["RothC"], table.tolist()) for table in tables)
    whole = harness.cpu_seconds(results.extend, runs) / sampled * SITES
    run_alone = np.mean([seconds for _, seconds in results]) * SITES

    # It always carries radiocarbon, so ours does too.
    data = case.data(years, spin_up=True).for_model((), {"modern": 100})
    job = partial(rothc.with_radiocarbon().simulate, case.times, {"iom": INERT}, "periodic", data)
    found = job()["soc"][:sampled]
    start = {f"D14C0_{pool}": 0 for pool in ("DPM", "RPM", "BIO", "HUM")}
    given = rothc.with_radiocarbon(given_start=True)
    from_tables = partial(given.simulate, case.times, start, case.start, data)
    k = pt.scalar()
    soc = given.solve(case.times, start | {"k_HUM": k}, case.start, data)["soc"]
    ready = partial(pytensor.function([k], soc, mode="FAST_COMPILE"), 0.02)
    calls = {"job": job, "from tables": from_tables, "ready": ready}
    ours = harness.time_interleaved({n: harness.repeated(call) for n, call in calls.items()}, 7)
    rows = [
        ("equilibrium and run, from the tables", whole, ours["job"]),
        ("run alone, from the tables", run_alone, ours["from tables"]),
        ("run alone, drivers ready", run_alone, ours["ready"]),
    ]
    title = f"RothC with radiocarbon, {years} years at {SITES:,} sites, CPU s"
    shown = [(name, figure(theirs), figure(own)) for name, theirs, own in rows]
    harness.print_table(title, ["work", f"RothC_Py, scaled from {sampled} sites", "pysbm"], shown)
    gap = np.abs(found - [stocks for stocks, _ in results]).max().item()
    print(f"The stocks differ by at most {gap:.1e} t C/ha.\n")
    return [(f"RothC against RothC_Py: {name}", theirs / own, 300) for name, theirs, own in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("models", "jax", "rothc_py"))
    parser.add_argument("--rothc-py", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    parts = {
        "models": each_model,
        "jax": against_jax,
        "rothc_py": partial(against_rothc_py, arguments.rothc_py),
    }
    harness.pin_to_one_core()
    harness.print_machine("jax")
    chosen = [arguments.part] if arguments.part else parts
    if targets := [target for name in chosen for target in parts[name]()]:
        harness.print_targets(targets)


if __name__ == "__main__":
    main()
