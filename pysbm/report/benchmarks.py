"""The sections of a benchmark's report."""

from collections.abc import Callable, Mapping

import pandas as pd

from pysbm.benchmarking import Benchmark
from pysbm.benchmarking.workflow import ALL_DATA, DATA
from pysbm.plots import benchmarks as plots
from pysbm.plots.style import with_unit
from pysbm.report.parts import Block, Grid, Picture, Section, decimals, picture, readable
from pysbm.tables.problems import counted

type _Tables = Mapping[str, pd.DataFrame]

_SCORES = {"rmse": "RMSE", "concordance": "Concordance", "r2": "R²", "aic": "AIC"}
_MOST_PICTURES, _MOST_ROWS = 12, 120


def sections(benchmark: Benchmark, tables: _Tables, posteriors: Mapping[str, str]) -> list[Section]:
    """``posteriors`` holds, by model, what is to be said of its hierarchical fit."""
    return [
        _skill(benchmark, tables),
        _importance(tables),
        _shap(tables),
        *_dependence(benchmark, tables),
        _parameters(benchmark, tables, posteriors),
        _given(benchmark, tables),
    ]


def verdict(tables: _Tables) -> str:
    """Rank by the held-out error at the top, and say how often the first beats the second."""
    top = tables["scores"][tables["scores"]["top_cm"] == tables["scores"]["top_cm"].min()]
    errors = top.pivot(index="repeat", columns="model", values="rmse")
    means = errors.mean().sort_values()
    ranking = "; ".join(f"{rmse:.3f} for {model}" for model, rmse in means.items())
    wins = (errors[means.index[0]] < errors[means.index[1]]).sum()
    return (
        f"Held-out RMSE of ln soil carbon at {_depths(top).iloc[0]} cm, best first: {ranking}. "
        f"The first beats the second in {wins} of {counted(len(errors), 'split')}."
    )


def design(benchmark: Benchmark) -> str:
    plan, groups = benchmark.settings, benchmark.groups
    together = f" Profiles with the same {groups.name} are held out together"
    return (
        f"{counted(len(groups), 'profile')} in {counted(benchmark.clusters.nunique(), 'cluster')}. "
        f"{counted(plan.repeats, 'random split')} hold out "
        f"{100 * benchmark.tested.mean():.0f} % of them."
        + f"{together} ({groups.nunique():,} groups)."
        * (groups.nunique() < len(groups))
    )


def _ranked(tables: _Tables) -> list[str]:
    importance = tables["importance"]
    return list(importance.loc[importance["subject"] == DATA, "predictor"])


def _depths(table: pd.DataFrame) -> pd.Series:
    return table["top_cm"].map("{:g}–".format) + table["bottom_cm"].map("{:g}".format)


def _skill(benchmark: Benchmark, tables: _Tables) -> Section:
    skill, remarks = tables["skill"], [verdict(tables), design(benchmark)]
    for model, count in tables["scores"].groupby("model")["failed"].sum().items():
        remarks += [
            f"{model} had no steady state for {counted(count, 'held-out value')}, over all "
            "splits. Those are left out of every model's scores."
        ] * bool(count)
    shown = {"Depth (cm)": _depths(skill), "Model": skill["model"], "Profiles": skill["n"].round()}
    shown["Profiles"] = shown["Profiles"].astype(int)
    for score, name in _SCORES.items():
        mean, low, high = (
            decimals(skill[score + end], 0 if score == "aic" else 2) for end in ("", "_min", "_max")
        )
        shown[name] = mean + " (" + low + " to " + high + ")"
    pictures = [
        picture(f"{name} by depth", plots.skill_by_depth, skill, score, name)
        for score, name in _SCORES.items()
    ]
    pictures.append(_strip("Predictions against observations", plots.agreement, tables["held_out"]))
    grid = Grid.of(pd.DataFrame(shown), 2, _MOST_ROWS)
    guide = (
        "Scores are of the logarithm of soil carbon in profiles that were held out: the mean over "
        "the splits, and their range. AIC counts predictors. The cluster mean shows what the "
        "clusters tell without any model."
    )
    blocks = [Block(pictures[:-1], remarks), Block(pictures[-1:], grid=grid)]
    return Section("skill", "Which predicts best?", blocks, guide, answers=True)


def _importance(tables: _Tables) -> Section:
    table = tables["importance"]
    is_wide = table["subject"] == ALL_DATA
    fidelity = table[~is_wide].groupby("subject", sort=False)["forest_r2"].first()
    faithful = ", ".join(f"{name} {readable(r2)}" for name, r2 in fidelity.items())
    blocks = [
        Block(
            [_by_predictor("Permutation importance", plots.importance, table[~is_wide])],
            [f"R² of each forest on held-out profiles: {faithful}."],
        ),
        Block(
            [_by_predictor("Importance of all predictors", plots.importance, table[is_wide])],
            ["A predictor that ranks high here and that no model reads may be a missing driver."],
        ),
    ]
    guide = (
        "From here on everything is of the top interval. One forest learns the measured carbon, "
        "and one each model's, from the models' inputs. Importance is the rise in held-out error "
        "when a predictor is shuffled. Correlated predictors share it."
    )
    return Section("importance", "What controls soil carbon", blocks, guide)


def _shap(tables: _Tables) -> Section:
    summary = tables["shap_summary"]
    shown = {"Predictor": _ranked(tables)}
    for subject, own in summary.groupby("subject", sort=False):
        own = own.set_index("predictor").reindex(shown["Predictor"])
        shown[f"{subject}: mean size"] = own["mean_abs_shap"].to_numpy()
        shown[f"{subject}: linear R²"] = own["r2"].where(own["p"] < 0.05).to_numpy()
    swarm = _by_predictor("SHAP values", plots.swarm, tables["shap"])
    guide = (
        "Each dot is what one predictor adds to one profile's carbon: blue where the predictor is "
        "low, and orange where it is high. R² is that of a straight line, where p < 0.05."
    )
    block = Block([swarm], grid=Grid.of(pd.DataFrame(shown)))
    return Section("SHAP", "What each predictor adds", [block], guide)


def _dependence(benchmark: Benchmark, tables: _Tables) -> list[Section]:
    units, surfaces = benchmark.collection.units, tables["interactions"]
    ranked = _ranked(tables)[:_MOST_PICTURES]
    curves = [
        _strip(f"Dependence on {name}", plots.dependence, tables["ice"], name, units.get(name))
        for name in ranked
    ]
    pairs = surfaces.dropna(subset="soc")[["first", "second"]].drop_duplicates()[:_MOST_PICTURES]
    maps = [
        _strip(
            f"Dependence on {first} and {second}",
            plots.interaction,
            *(
                surfaces,
                first,
                second,
                [with_unit(name, units.get(name)) for name in (first, second)],
            ),
        )
        for first, second in pairs.to_numpy()
    ]
    one = (
        "Blue is the density of ICE curves: each profile's carbon as this predictor alone changes. "
        "The line is their mean, the partial dependence. A model that does not read the predictor "
        "has no panel."
    )
    two = "Partial dependence on two predictors, where profiles lie. Most lie within the contours."
    return [
        Section("dependence", "How carbon depends on each input", [Block(curves)], one),
        *[Section("interactions", "How inputs act together", [Block(maps)], two)] * bool(maps),
    ]


def _parameters(benchmark: Benchmark, tables: _Tables, posteriors: Mapping[str, str]) -> Section:
    blocks = []
    for label, process in benchmark.processes.items():
        own = tables["parameters"][tables["parameters"]["model"] == label]
        named = {"cluster": "Cluster", "profiles": "Profiles", "at_limit": "At a limit"}
        shown = own[["cluster", "profiles", *process.ranges.names, "at_limit"]].rename(
            columns=named
        )
        failures = tables["failures"].loc[tables["failures"]["model"] == label, "why"]
        remarks = [
            f"No steady state at {counted(count, 'profile')}: {why}."
            for why, count in failures.value_counts().items()
        ]
        if own["pooled"].any():
            pooled = ", ".join(map(str, own.loc[own["pooled"], "cluster"]))
            remarks.append(f"With too few values, these clusters take the best for all: {pooled}.")
        blocks.append(Block(remarks=remarks, grid=Grid.of(shown), heading=label))
        if label in posteriors:
            summary = tables["posterior"][tables["posterior"]["model"] == label]
            common = summary[summary["parameter"].str.contains("_population|_sd_|^sigma")]
            shown = (common if len(common) > 1 else summary)[
                ["parameter", "mean", "sd", "q05", "q95"]
            ]
            grid = Grid.of(shown.rename(columns=str.capitalize))
            blocks.append(Block([], [posteriors[label]], grid, f"{label}: posterior"))
    guide = (
        "The best values for all the profiles of each cluster. Parameters often trade off, so that "
        "others fit almost as well, and one at a limit of its range is not set by the data."
    )
    return Section("parameters", "Calibrated parameters", blocks, guide)


def _given(benchmark: Benchmark, tables: _Tables) -> Section:
    remarks = [
        f"Predictors: {', '.join(benchmark.predictors)}.",
        f"Model inputs: {', '.join(benchmark.inputs)}.",
    ]
    for label, process in benchmark.processes.items():
        origins = process.data.origins(process.simulator.drivers)
        indirect = [
            f"{name} from {how}" for name, how in origins.items() if name not in process.columns
        ]
        remarks += [f"{label} takes {'; '.join(indirect)}."] * bool(indirect)
    assumed = tables["assumed"][["column", "value", "unit", "why", "least", "median", "most"]]
    assumed = assumed.rename(columns=str.capitalize)
    filters = tables["filters"][["step", "note", "removed", "left"]]
    blocks = [
        Block(remarks=remarks),
        *[Block(grid=Grid.of(assumed, 4), heading="Assumed")] * (not assumed.empty),
        Block(grid=Grid.of(filters.rename(columns=str.capitalize), 2), heading="Profiles removed"),
    ]
    guide = (
        "Where a profile lacks a property, as below its deepest sample, it takes that of the "
        "interval above, or else the one below."
    )
    return Section("inputs", "What the models were given", blocks, guide)


def _strip(description: str, draw: Callable, *arguments: object, height: float = 2.6) -> Picture:
    return picture(description, draw, *arguments, height=height, wide=True)


def _by_predictor(description: str, draw: Callable, table: pd.DataFrame) -> Picture:
    return _strip(description, draw, table, height=1.0 + 0.26 * table["predictor"].nunique())
