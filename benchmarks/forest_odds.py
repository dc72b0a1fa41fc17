"""How often does the true forest module have the highest evidence, and by how much?

    python benchmarks/forest_odds.py [--design NAME] [--draws N] [--trials N] [--truths MODULE ...]

One set of prior draws of each module is weighted by every data set. That needs no chains, so it is
cheap for many seeds, and it checks forest_recovery.py with a likelihood written apart from the
package's. An evidence that rests on few draws tends to be too low.
"""

import argparse
from dataclasses import replace

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from forest_designs import DESIGNS, MODULES, Stream, model_of, observations, summarised
from harness import print_table
from scipy.special import logsumexp

from pysbm.calibration import recipe_of
from pysbm.comparison.bridge import Estimate, log_mean
from pysbm.solvers import Varying
from pysbm.system.expressions import symbol

BATCH, FIRST_TRIAL = 64, 100
DRAWS = {"paper": 48_000, "short": 128_000, "precise": 128_000}


def streams_of(design: str) -> dict[str, Stream]:
    """Under a known host, respiration has the same evidence in every module and is left out."""
    plan = DESIGNS[design]
    return {n: s for n, s in plan.streams.items() if not plan.known or s.output in ("N2O", "NO")}


def prior_runs(module: str, design: str, draws: int) -> dict[str, np.ndarray]:
    """Each output's summaries, by draw and observation. A batch of draws runs as so many sites."""
    plan, streams = (
        recipe_of(model_of(module, module, FIRST_TRIAL, design)).plan,
        streams_of(design),
    )
    (run,), prior = plan.simulation.runs, plan.parameters.prior
    inputs = {n: pt.vector(shape=(BATCH,)) for n in prior.names if n in plan.model_parameters}
    outputs = {stream.output: symbol(stream.output) for stream in streams.values()}
    days = np.arange(round(run.forcing.end), dtype=float)
    daily = plan.simulator.run(
        [replace(run, times=days)] * BATCH,
        {name: Varying(vector, np.arange(BATCH)) for name, vector in inputs.items()},
        instants=outputs,
        totals={},
        start=plan.start.start,
    ).instants
    graphs = [daily[name].reshape((BATCH, -1)) for name in outputs]
    solve = pytensor.function([*inputs.values()], graphs, mode="FAST_COMPILE")
    shares = np.random.default_rng(0).random((len(inputs), draws // BATCH, BATCH))
    values = [prior.quantile(name, share) for name, share in zip(inputs, shares, strict=True)]
    batches = {name: [] for name in outputs}
    for batch in zip(*values, strict=True):
        for name, series in zip(outputs, solve(*batch), strict=True):
            own = (stream for stream in streams.values() if stream.output == name)
            parts = [summarised(series, design, s.kind)[:, : s.count] for s in own]
            batches[name].append(np.hstack(parts, dtype=np.float32))
    return {name: np.vstack(parts) for name, parts in batches.items()}


def log_likelihood(expected: np.ndarray, rows: pd.DataFrame, factor: float) -> np.ndarray:
    """Sivia's, without the terms that all modules share. The offset guards the limit at zero."""
    value, sd = (rows[name].to_numpy(np.float32) for name in ("value", "sd"))
    totals = []
    for part in np.array_split(expected, len(expected) // 1000 + 1):
        half = ((part / float(factor) - value) / sd) ** 2 / 2 + 1e-3
        totals.append(np.log((1 - np.exp(-half.clip(max=40))) / half).sum(axis=1))
    return np.concatenate(totals)


def evidence(runs: dict[str, np.ndarray], rows: pd.DataFrame, design: str) -> Estimate:
    """Each systematic factor is integrated out on a grid, finer where quantiles narrow it."""
    total = 0.0
    for output, expected in runs.items():
        own = {n: stream for n, stream in streams_of(design).items() if stream.output == output}
        nodes = (10 if len(own) > 1 else 3) if any(s.factor for s in own.values()) else 1
        factors = 4 ** ((np.arange(nodes) + 0.5) / nodes) / 2
        terms = [log_likelihood(expected, rows[rows["variable"].isin(own)], f) for f in factors]
        total = total + logsumexp(np.array(terms, float), axis=0) - np.log(nodes)
    return log_mean(total)


def contest(runs: dict[str, dict], truth: str, seed: int, design: str) -> dict[str, object]:
    rows = observations(truth, seed, design)
    found = {module: evidence(own, rows, design) for module, own in runs.items()}
    own = found.pop(truth)
    rival = max(found, key=lambda module: found[module].value)
    lead, se = own.value - found[rival].value, np.hypot(own.se, found[rival].se)
    return {"truth": truth, "seed": seed, "rival": rival, "lead": lead, "se": se}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--design", choices=DESIGNS, default="paper")
    parser.add_argument("--draws", type=int)
    parser.add_argument("--trials", type=int, default=10, help="seeds from 100 up, per module")
    parser.add_argument("--truths", nargs="+", choices=MODULES, default=MODULES)
    chosen = parser.parse_args()
    design, seeds = chosen.design, DESIGNS[chosen.design].seeds
    runs = {module: prior_runs(module, design, chosen.draws or DRAWS[design]) for module in MODULES}
    every = [*seeds, *range(FIRST_TRIAL, FIRST_TRIAL + chosen.trials)]
    table = pd.DataFrame(
        contest(runs, truth, seed, design) for truth in chosen.truths for seed in every
    )
    print_table(
        "Lead of the true module in log evidence, and its closest rival",
        ["data from", *(f"seed {seed}" for seed in seeds)],
        [
            (truth, *(f"{r.lead:.2f} ± {r.se:.2f} {r.rival}" for r in rows.itertuples()))
            for truth, rows in table[table["seed"] < FIRST_TRIAL].groupby("truth")
        ],
    )
    if not chosen.trials:
        return
    print_table(
        f"The same on {chosen.trials} further seeds",
        ["data from", "mean lead", "sd", "highest in"],
        [
            (truth, f"{leads.mean():.1f}", f"{leads.std():.1f}", (leads > 0).sum())
            for truth, leads in table[table["seed"] >= FIRST_TRIAL].groupby("truth")["lead"]
        ],
    )


if __name__ == "__main__":
    main()
