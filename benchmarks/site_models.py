"""The two many-site problems, each written for pysbm, for its peer and as a NumPy reference."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar

import awb_equations
import harness
import numpy as np
import sympy

import pysbm


class Case(ABC):
    """Monthly drivers, months by sites, and one output at the end of each year."""

    title: str
    peer: str
    target: int
    method: str
    adaptive: bool
    output: str
    months: int
    month: float
    shared: ClassVar[dict[str, float]]
    by_site: ClassVar[dict[str, float]]

    def __init__(self, sites: int) -> None:
        random = np.random.default_rng(1)
        self.sites = sites
        self.times = 12 * self.month * np.arange(1, self.months // 12 + 1)
        own = [value * random.uniform(0.8, 1.2, sites) for value in self.by_site.values()]
        self.theta = np.concatenate([list(self.shared.values()), *own])
        season = np.sin(np.arange(self.months) * np.pi / 6)[:, None]
        weather = random.normal(size=(self.months, sites))
        self.drivers = self.simulate_drivers(
            random.uniform(8, 14, sites) + 6 * season + weather, random
        )

    def unpack(self, theta: Any) -> dict[str, Any]:
        own = theta[len(self.shared) :].reshape((len(self.by_site), self.sites))
        shared = {name: theta[i] for i, name in enumerate(self.shared)}
        return shared | {name: own[i] for i, name in enumerate(self.by_site)}

    @cached_property
    def reference(self) -> np.ndarray:
        """The gradient by complex steps. Sites are independent, so one step serves them all."""
        values = self.unpack(self.theta + 0j)
        parts = []
        for name, value in values.items():
            by_site = (
                self.misfit(self.exact(values | {name: value + 1e-30j})).sum(axis=0).imag / 1e-30
            )
            parts.append(by_site if name in self.by_site else [by_site.sum()])
        return np.concatenate(parts)

    @staticmethod
    def misfit(output: Any) -> Any:
        return output**2

    @abstractmethod
    def simulate_drivers(self, celsius: np.ndarray, random: Any) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def exact(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return the output, years by sites."""

    @abstractmethod
    def model(self) -> Any: ...

    @abstractmethod
    def peers(self) -> dict[str, harness.Family]: ...


class MonthlyMap(Case):
    title, peer, target = "Five pools, 1,200 monthly steps", "jax", 3
    method, adaptive, output, months, month = "map", False, "soc", 1200, 1.0
    start: ClassVar = {"DPM": 0.1, "RPM": 4.0, "BIO": 0.6, "HUM": 25.0, "IOM": 2.0}
    rates: ClassVar = {"k_DPM": 10.0, "k_RPM": 0.3, "k_BIO": 0.66, "k_HUM": 0.02}
    shares: ClassVar = {"kept": 0.22, "to_BIO": 0.46, "to_IOM": 0.02, "to_DPM": 0.59}
    shared: ClassVar = rates | shares | {"warmth": 0.07, "half_wet": 0.3}
    by_site: ClassVar = {"pace": 1.0, "productivity": 1.0}

    def simulate_drivers(self, celsius: np.ndarray, random: Any) -> dict[str, np.ndarray]:
        wetness, litter = (
            random.uniform(0.2, 1, celsius.shape),
            random.uniform(0, 0.4, celsius.shape),
        )
        return {"celsius": celsius, "wetness": wetness, "litter": litter}

    def conditions(self, p: Mapping[str, Any], d: Mapping[str, Any], exp: Callable) -> tuple:
        """Return the share of each active pool that survives the month, and the input."""
        climate = (
            exp(p["warmth"] * (d["celsius"] - 10)) * d["wetness"] / (p["half_wet"] + d["wetness"])
        )
        survive = [exp(-p[k] / 12 * p["pace"] * climate) for k in self.rates]
        return survive, p["productivity"] * d["litter"]

    @staticmethod
    def step(p: Mapping[str, Any], pools: Any, survive: Any, added: Any) -> list[Any]:
        left = [pools[i] * survive[i] for i in range(4)]
        kept = p["kept"] * sum(pools[i] - left[i] for i in range(4))
        return [
            left[0] + p["to_DPM"] * added,
            left[1] + (1 - p["to_DPM"]) * added,
            left[2] + p["to_BIO"] * kept,
            left[3] + (1 - p["to_BIO"] - p["to_IOM"]) * kept,
            pools[4] + p["to_IOM"] * kept,
        ]

    def exact(self, values: Mapping[str, Any]) -> np.ndarray:
        pools, totals = list(self.start.values()), []
        for month in range(self.months):
            drivers = {name: table[month] for name, table in self.drivers.items()}
            pools = self.step(values, pools, *self.conditions(values, drivers, np.exp))
            totals.append(sum(pools))
        return np.array(totals[11::12])

    def model(self) -> Any:
        model = pysbm.SoilModel("monthly", time_unit="month", step=1)
        pools = [model.pool(name, initial=stock) for name, stock in self.start.items()]
        p = {name: model.parameter(name) for name in self.shared | self.by_site}
        survive, added = self.conditions(p, {d: model.driver(d) for d in self.drivers}, sympy.exp)
        shares = [p["to_BIO"], 1 - p["to_BIO"] - p["to_IOM"], p["to_IOM"]]
        for pool, surviving in zip(pools[:4], survive, strict=True):
            lost = pool * (1 - surviving)
            model.flux(pool, None, (1 - p["kept"]) * lost)
            for target, share in zip(pools[2:], shares, strict=True):
                if target != pool:
                    model.flux(pool, target, p["kept"] * share * lost)
        model.flux(None, pools[0], p["to_DPM"] * added)
        model.flux(None, pools[1], (1 - p["to_DPM"]) * added)
        model.output("soc", sum(pools))
        return model

    def peers(self) -> dict[str, harness.Family]:
        return {
            "scan": self.scan(hoist=False),
            "scan with climate terms hoisted": self.scan(hoist=True),
        }

    def scan(self, hoist: bool) -> harness.Family:
        """Sites lie along vectors, in blocks that fit the cache, and each year is checkpointed."""
        jax = harness.load_jax()
        jnp, block = jax.numpy, min(self.sites, 200)

        def loss(shared: Any, own: Any, drivers: Any) -> Any:
            p = dict(zip(self.shared | self.by_site, [*shared, *own], strict=True))
            conditions = partial(self.conditions, p, exp=jnp.exp)

            def month(pools: Any, row: Any) -> Any:
                return self.step(p, pools, *(row if hoist else conditions(row))), None

            @jax.checkpoint
            def year(pools: Any, rows: Any) -> Any:
                pools, _ = jax.lax.scan(month, pools, rows)
                return pools, sum(pools)

            start = [jnp.full(block, stock) for stock in self.start.values()]
            _, soc = jax.lax.scan(year, start, conditions(drivers) if hoist else drivers)
            return self.misfit(soc).sum()

        def gradient_and_value(theta: Any, _: Any, drivers: Any) -> Any:
            shared, own = jnp.split(theta, [len(self.shared)])
            blocks = own.reshape(2, -1, block).swapaxes(0, 1), drivers
            each = jax.value_and_grad(loss, (0, 1))
            value, (by_shared, by_own) = jax.lax.map(lambda b: each(shared, *b), blocks)
            return jnp.concatenate([by_shared.sum(0), by_own.swapaxes(0, 1).ravel()]), value.sum()

        shape = (self.months // 12, 12, -1, block)
        drivers = {n: np.moveaxis(d.reshape(shape), 2, 0).copy() for n, d in self.drivers.items()}
        return harness.from_jax(gradient_and_value, self.theta, drivers)


class Awb(Case):
    title, peer, target = "AWB, 60 months of temperatures", "diffrax", 10
    method, adaptive, output, months, month = "auto", True, "respiration", 60, 730.0
    by_site: ClassVar = {name: awb_equations.PARAMETERS[name] for name in ("V_ref", "E_C_ref")}
    shared: ClassVar = {
        n: v for n, v in awb_equations.PARAMETERS.items() if n not in ("V_ref", "E_C_ref")
    }

    def simulate_drivers(self, celsius: np.ndarray, random: Any) -> dict[str, np.ndarray]:
        # Held across each year's end, so that respiration there is the same from either side.
        celsius[12::12] = celsius[11:-1:12]
        return {"temperature": celsius + 273.15}

    @staticmethod
    def misfit(output: Any) -> Any:
        return (output / (awb_equations.I_S + awb_equations.I_D) - 1) ** 2

    def exact(self, values: Mapping[str, Any]) -> np.ndarray:
        theta = [values[name] for name in awb_equations.PARAMETERS]
        pools, respired = np.outer(awb_equations.START + 0j, np.ones(self.sites)), []
        for temperature in self.drivers["temperature"]:
            c = awb_equations.coefficients(theta, temperature, np.exp)
            pools = awb_equations.solve_tightly(c, pools, [self.month])[..., 0]
            respired.append(awb_equations.respiration(pools, c))
        return np.array(respired[11::12])

    def model(self) -> Any:
        return pysbm.models.awb

    def peers(self) -> dict[str, harness.Family]:
        return {
            "Tsit5, sites as one system": self.tsit5(vmap=False),
            "Tsit5 under vmap": self.tsit5(vmap=True),
        }

    def tsit5(self, vmap: bool) -> harness.Family:
        """Reverse mode over blocks of sites, which share their steps unless under vmap."""
        jax = harness.load_jax()
        import diffrax

        jnp, block = jax.numpy, min(self.sites, 100)
        term = diffrax.ODETerm(lambda t, pools, c: jnp.stack(awb_equations.slope(pools, c)))

        def loss(theta: Any, temperatures: Any, tolerance: Any) -> Any:
            def month(pools: Any, temperature: Any) -> Any:
                c = awb_equations.coefficients(theta, temperature, jnp.exp)
                [pools] = diffrax.diffeqsolve(
                    term,
                    diffrax.Tsit5(),
                    t0=0.0,
                    t1=self.month,
                    dt0=50.0,
                    y0=pools,
                    args=c,
                    stepsize_controller=diffrax.PIDController(tolerance, tolerance / 100),
                    adjoint=diffrax.RecursiveCheckpointAdjoint(16),
                    throw=False,
                ).ys
                return pools, awb_equations.respiration(pools, c)

            start = np.multiply.outer(awb_equations.START, np.ones(temperatures.shape[1:]))
            return self.misfit(jax.lax.scan(month, start, temperatures)[1][11::12]).sum()

        def in_blocks(theta: Any) -> Any:
            table = jnp.broadcast_arrays(*map(self.unpack(theta).get, awb_equations.PARAMETERS))
            return jnp.stack(table).reshape(len(table), -1, block).swapaxes(0, 1)

        def gradient_and_value(theta: Any, tolerance: Any, temperatures: Any) -> Any:
            table, pull = jax.vjp(in_blocks, theta)
            each = jax.value_and_grad(loss)
            if vmap:
                each = jax.vmap(each, in_axes=(1, 1, None), out_axes=(0, 1))
            values, gradients = jax.lax.map(lambda b: each(*b, tolerance), (table, temperatures))
            return pull(gradients)[0], values.sum()

        blocks = self.drivers["temperature"].reshape(self.months, -1, block).swapaxes(0, 1).copy()
        return harness.from_jax(gradient_and_value, self.theta, blocks)
