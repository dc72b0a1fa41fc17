"""Does the evidence find the forest module that made the data, and a planted systematic factor?

    python benchmarks/forest_recovery.py [--design NAME] [--seeds N ...] [--truths MODULE ...]

Each module in turn makes simulated data, as forest_designs.py describes. All four are then
calibrated: 16 evidences a seed, on one compiled model per module. The chains are too short to
converge, so that 80 fits take under an hour. Repeat a close contest with --long and --modules.
"""

import argparse
import time
import warnings
from functools import partial

import pandas as pd
from forest_designs import DESIGNS, MODULES, PLANTED, model_of
from harness import print_table
from scipy.special import softmax

import pysbm
from pysbm.diagnostics import FitWarning
from pysbm.parallel import run_all

SHORT = {"chains": 2, "tune": 100, "draws": 200, "attempts": 1, "precondition": False}
SHORT |= {"target_accept": 0.75, "max_depth": 4}
LONG = {"tune": 200, "target_accept": 0.8, "attempts": 1, "precondition": False}


def calibrate(case: tuple[str, str, int], design: str, sampling: dict) -> dict[str, object]:
    started, seed = time.process_time(), case[-1]
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # Told after the tables.
        model = model_of(*case, design)
        fit = pysbm.fit(model, **sampling, random_seed=seed, cores=1, progressbar=False)
        evidence = pysbm.evidence(fit, random_seed=seed)
    diagnosis, factor = pysbm.diagnose(fit), {}
    if (draws := fit["posterior"].get("systematic_chambers")) is not None:
        factor = {name: float(draws.quantile(p)) for name, p in (("low", 0.05), ("high", 0.95))}
    return {
        **dict(zip(("module", "truth", "seed"), case, strict=True)),
        "log_evidence": evidence.log_evidence,
        "se": evidence.se,
        **factor,
        "rhat": diagnosis.max_rhat,
        "ess": diagnosis.min_ess,
        "divergences": diagnosis.divergences,
        "seconds": time.process_time() - started,
    }


def report(results: pd.DataFrame) -> None:
    table = []
    for truth, rows in results.groupby("truth"):
        logs = rows.pivot(index="seed", columns="module", values="log_evidence")
        leads = logs[truth] - logs.drop(columns=truth).max(axis=1)
        chances = softmax(logs, axis=1)[:, logs.columns.get_loc(truth)]
        cells = (f"{p:.3f} ({lead:+.2f})" for p, lead in zip(chances, leads, strict=True))
        table.append((truth, *cells, f"{(leads > 0).sum()} of {len(leads)}"))
    print_table(
        "Probability of the true module, and its lead in log evidence",
        ["data from", *(f"seed {seed}" for seed in logs.index), "highest in"],
        table,
    )
    if "low" in (own := results.query("truth == module")):
        covering = (own["low"] < PLANTED) & (own["high"] > PLANTED)
        print(
            f"The 90 % interval of the planted factor holds {PLANTED} in {covering.sum()} of"
            f" {len(own)}, and lies below 1 in {own['high'].lt(1).sum()}."
        )
    print(
        f"Of {len(results)} fits, the largest standard error of a log evidence is"
        f" {results['se'].max():.2f}, the median R-hat {results['rhat'].median():.3f}, the largest"
        f" {results['rhat'].max():.3f} and the smallest ESS {results['ess'].min():.0f};"
        f" {results['divergences'].sum()} transitions diverged in all."
        f" They took {results['seconds'].sum():.0f} s of CPU time."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--design", choices=DESIGNS, default="paper")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--truths", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--modules", nargs="+", choices=MODULES, default=MODULES, help="the rivals")
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--workers", type=int)
    chosen = parser.parse_args()
    cases = [
        (module, truth, seed)
        for seed in chosen.seeds or DESIGNS[chosen.design].seeds
        for truth in chosen.truths
        for module in dict.fromkeys([*chosen.modules, truth])
    ]
    work = partial(calibrate, design=chosen.design, sampling=LONG if chosen.long else SHORT)
    results = []
    for result in run_all(work, cases, chosen.workers):
        results.append(result)
        print(
            *(f"{k}={v:.6g}" if isinstance(v, float) else v for k, v in result.items()), flush=True
        )
    print()
    report(pd.DataFrame(results))


if __name__ == "__main__":
    main()
