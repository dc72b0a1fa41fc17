"""How often a simulated catchment's known carbon lies in the 90 % intervals of its map.

Each repeat simulates 41 ha of new ground and a new survey of 80 cores. It takes about 2 s.

    python benchmarks/catchment.py [--repeats 100] [--first-seed 0] [--only default] [--workers N]
"""

import argparse
import tempfile
import warnings
from functools import partial

import numpy as np
import xarray as xr
from harness import print_table

from pysbm import mapping, profiles, skill
from pysbm.diagnostics import FitWarning
from pysbm.parallel import run_all

DEPTHS = [0, 30, 100]
LAPLACE = {"method": "laplace", "chains": 1, "draws": 50, "starts": 1}
BAYESIAN = {"workflow": "bayesian", "sampling": LAPLACE}
#: The method, and the number of clusters that the cores lie in.
CASES = {
    "default": ({}, None),
    "clustered": ({}, 16),
    "few-clusters": ({}, 6),
    "bayesian": (BAYESIAN, None),
    "bayesian-clustered": (BAYESIAN, 16),
}


def trial(cases: list[str], seed: int) -> dict[str, list[float]]:
    """Return per case: total covered, its relative error and half-width, and new cores covered."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        ground = mapping.simulate_catchment(folder, side=64, random_seed=seed)
        covariates, truth = mapping.Covariates(ground.dem), ground.totals(DEPTHS).sum()
        new = ground.cores(200, 10**6 + seed)
        measured = profiles.stocks(new, [0, 100])["stock"]
        places = new.drop_duplicates("profile")
        for case in cases:
            method, clusters = CASES[case]
            survey = mapping.Survey(ground.cores(80, seed, clusters), covariates, DEPTHS)
            with warnings.catch_warnings(action="ignore", category=FitWarning):
                maps = mapping.predict(mapping.fit(survey, method, workers=1), workers=1)
            total, lower, upper = maps.totals.iloc[-1][["total", "total_lower", "total_upper"]]
            there = maps.dataset.sel({axis: xr.DataArray(places[axis]) for axis in "xy"})
            ends = (there[f"column_stock_{end}"] for end in ("lower", "upper"))
            errors = [total / truth - 1, (upper - lower) / 2 / truth]
            results[case] = [lower <= truth <= upper, *errors, skill.coverage(measured, *ends)]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.repeats)
    trials = list(run_all(partial(trial, options.only), seeds, options.workers))
    rows = []
    for case in options.only:
        inside, error, width, cores = np.transpose([each[case] for each in trials])
        shares = (error.mean(), error.std(), width.mean(), cores.mean())
        rows.append([case, f"{inside.sum():.0f} of {len(inside)}", *(f"{s:.1%}" for s in shares)])
    header = ["case", "total covered", "bias", "sd of error", "half-width", "new cores covered"]
    print_table("Simulated catchments, 0-100 cm", header, rows)


if __name__ == "__main__":
    main()
