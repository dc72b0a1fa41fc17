"""Reproduce the table of Xie et al. (2020, Biogeosciences 17, 4043), and exit 1 on a miss.

    python benchmarks/warming_table.py [--out DIR] [--seed N]

Runs the bundled study ``warming-sweep``: both models at the paper's 14 settings and at S0 = 25.
"""

import argparse
import sys

import pandas as pd

from pysbm import study
from pysbm.diagnostics import MAX_DIVERGENT_SHARE

SETTINGS = [(50, 2), (200, 2), (100, 1), (100, 8)]  # S0, M0
# From 4 x 25,000 draws. The paper gives the activation energies over the S0 sweep only.
PUBLISHED = {
    ("con", "looic"): [-15.704, -6.891, -11.963, -11.731],
    ("con", "waic"): [-15.818, -6.966, -12.035, -11.802],
    ("con", "loss"): [27.1, 9.2, 18.8, 17.4],
    ("con", "Ea_S_mean"): [77.6, 51.3],
    ("awb", "looic"): [-11.028, -5.970, -8.630, -8.181],
    ("awb", "waic"): [-11.379, -6.579, -9.302, -8.711],
    ("awb", "loss"): [17.2, 8.1, 11.3, 16.3],
    ("awb", "Ea_V_mean"): [74.8, 58.5],
}
# What sampling error allows with 8,000 draws.
TOLERANCE = {"looic": 0.6, "waic": 0.4, "loss": 1.5, "Ea_S_mean": 1.5, "Ea_V_mean": 1.5}
SHOWN = ["looic", "waic", "lpml", "r2", "loss", "divergences", "max_rhat", "min_ess"]


def beside_published(sweep: pd.DataFrame) -> pd.DataFrame:
    rows = [
        (model, figure, *setting, sweep.loc[(model, *setting), figure], value, TOLERANCE[figure])
        for (model, figure), values in PUBLISHED.items()
        for setting, value in zip(SETTINGS, values, strict=False)
    ]
    columns = ["model", "figure", "S0", "M0", "pysbm", "published", "tolerance"]
    table = pd.DataFrame(rows, columns=columns)
    return table.assign(within=(table["pysbm"] - table["published"]).abs() <= table["tolerance"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", help="the results folder; by default results/warming-sweep")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()

    checked = study.read("warming-sweep", seed=options.seed)
    results = study.run(checked, options.out, log=lambda line: print(line, file=sys.stderr))
    sweep = results.tables["sweep"].set_index(["model", "S0", "M0"])
    sweep["loss"] = 100 * sweep["soil_carbon_loss_at_posterior_mean"]
    table = beside_published(sweep)
    sound = sweep["converged"] & (sweep["divergences"] < MAX_DIVERGENT_SHARE * sweep["draws"])

    for shown in (sweep[SHOWN].assign(sound=sound).reset_index(), table):
        print(shown.to_string(index=False, float_format=lambda x: f"{x:.5g}"), end="\n\n")
    print(f"{table['within'].sum()} of {len(table)} published figures are within tolerance.")
    print(f"{sound.sum()} of {len(sound)} fits converged with under 0.05 % divergences.")
    return 0 if table["within"].all() and sound.all() else 1


if __name__ == "__main__":
    sys.exit(main())
