"""A model at rest, as stocks of carbon and the gross flows among them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import sympy

from pysbm.errors import ModelError
from pysbm.solvers import Run, Start, SystemSimulator
from pysbm.system import System, below
from pysbm.system.expressions import symbol
from pysbm.system.quantities import Formula
from pysbm.system.tracing import carbon_pools, carriages, inert_pools
from pysbm.tables.forcing import Floats
from pysbm.tables.spelling import SECONDS, time_unit_name


@dataclass(frozen=True, eq=False)
class Network:
    """For each run: the carbon in each node, and the flows per year. NaN where it has no rest.

    A node is a pool, or one layer of it; ``pools`` names that of each. ``flows[run, i, j]`` goes
    from node ``j`` to node ``i``, and one more node, the last, is the outside.
    """

    pools: Sequence[str]
    stocks: Floats
    flows: Floats


class _Arrow(NamedTuple):
    source: str | None
    target: str | None
    source_below: int = 0
    target_below: int = 0
    stage: int = 0


def network_at_rest(
    simulator: SystemSimulator, runs: Sequence[Run], values: Mapping[str, Any]
) -> Network:
    """Bring each run to rest. For a seasonal model, take the means over its cycle."""
    system = simulator.system.copy()
    pools = [name for name in carbon_pools(system) if name not in inert_pools(system)]
    if system.carbon_input == 0:
        raise ModelError(f"No carbon enters {system.name}, so it has no ages at rest.")
    rates: dict[_Arrow, sympy.Expr] = defaultdict(lambda: sympy.S.Zero)
    for arrow, rate in _arrows(system):
        rates[arrow] += rate
    names = {arrow: f"flow {number}" for number, arrow in enumerate(rates)}
    system.derived |= {names[arrow]: Formula(rate, arrow.stage) for arrow, rate in rates.items()}
    wanted = {name: symbol(name) for name in names.values()}
    wanted |= {n: system.content(n, "C") * system.pools[n].storage * symbol(n) for n in pools}
    found = _means_at_rest(SystemSimulator(system, simulator.solver), runs, values, wanted)

    nodes = [
        n for n in pools for _ in range(len(system.thickness) if system.pools[n].layered else 1)
    ]
    flows = np.zeros((len(runs), len(nodes) + 1, len(nodes) + 1))
    per_year = SECONDS["year"] / SECONDS[time_unit_name(system.time_unit)]

    def node(pool: str | None, layer: int) -> int:
        return nodes.index(pool) + layer * system.pools[pool].layered if pool else len(nodes)

    for arrow, name in names.items():
        is_layered = any(system.pools[pool].layered for pool in arrow[:2] if pool)
        amounts = found[name].reshape(len(runs), -1)
        layers = len(system.thickness) if is_layered else amounts.shape[1]
        amounts = np.broadcast_to(amounts, (len(runs), layers))
        for layer in range(layers - arrow.source_below - arrow.target_below):
            i = node(arrow.target, layer + arrow.target_below)
            j = node(arrow.source, layer + arrow.source_below)
            # A negative rate is a flow the other way.
            flows[:, i, j] += per_year * amounts[:, layer].clip(min=0)
            flows[:, j, i] -= per_year * amounts[:, layer].clip(max=0)
    return Network(nodes, np.column_stack([found[name] for name in pools]), flows)


def _arrows(system: System) -> Iterator[tuple[_Arrow, sympy.Expr]]:
    """Yield gross flows: a net exchange is split into its two directions."""
    own = sympy.Dummy("own")
    for carriage in carriages(system):
        process, donor = carriage.process, carriage.donor
        forward = process.rate
        if donor is not None:
            marked = {None: sympy.S.Zero, **dict.fromkeys(system.pools, sympy.S.Zero), donor: own}
            forward = carriage.rate(system, marked)
            forward = forward.replace(
                lambda e: e.func is below and e.has(own), lambda _: sympy.S.Zero
            )
            forward = forward.xreplace({own: symbol(donor)})
        backward = system.expand(forward) != system.expand(process.rate)
        for target, carbon in carriage.receivers.items():
            down, size = int(process.downward), carbon * carriage.share
            yield _Arrow(donor, target, 0, down, process.stage), size * forward
            if backward:
                yield _Arrow(target, donor, down, 0, process.stage), size * (forward - process.rate)


def _means_at_rest(
    simulator: SystemSimulator,
    runs: Sequence[Run],
    values: Mapping[str, Any],
    wanted: Mapping[str, sympy.Expr],
) -> dict[str, Floats]:
    runs = simulator.at_rest([Run(run.name, run.forcing, run.forcing.times[:1]) for run in runs])
    if not simulator.system.seasonal:
        found, failures = simulator.steady(runs, values, wanted)
        return {name: np.where(failures > 0, np.nan, each.T).T for name, each in found.items()}
    starts = np.array([run.forcing.times[0] for run in runs])
    ends = np.array([run.forcing.end for run in runs])
    ends = np.where(ends == math.inf, starts + (simulator.step or 1), ends)
    runs = [replace(run, times=ends[n : n + 1]) for n, run in enumerate(runs)]
    totals = simulator.run(runs, values, instants={}, totals=wanted, start=Start("periodic")).totals
    return {name: (total.T / (ends - starts)).T for name, total in totals.items()}
