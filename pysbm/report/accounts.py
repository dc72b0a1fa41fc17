"""One model's part of the report, drawn in the worker that holds its fit."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import xarray as xr

from pysbm import plots
from pysbm.calibration.noise import LogNormal
from pysbm.calibration.plan import Plan
from pysbm.calibration.recipe import Recipe, required_recipe
from pysbm.calibration.storage import library_versions
from pysbm.diagnostics import diagnose
from pysbm.plots.diagram import diagram_height
from pysbm.plots.posterior import ROW_HEIGHT
from pysbm.report import predictions
from pysbm.report.given import Given, given
from pysbm.report.parts import (
    MOST_SERIES,
    Block,
    Grid,
    Picture,
    decimals,
    interval,
    panels_of,
    picture,
    spread_over,
)
from pysbm.system.printing import text
from pysbm.tables.problems import counted

_MOST_PANELS = 12
_MOST_PARAMETERS = 24
_LONG_RECORD = 200
_OF_MODES = {"share": "Share of the mode", "log_density": "Log density", "climbs": "Climbs"}


@dataclass(frozen=True)
class Account:
    """All that the page says of one model; ``blocks`` are keyed by section."""

    label: str
    description: str
    source: str
    equations: list[str]
    given: Given
    blocks: dict[str, Block]
    versions: dict[str, str]
    time_unit: str
    converged: bool = True
    failed_solves: int = 0
    seed: Any = None


def account(label: str, fit: xr.DataTree, tables: Mapping[str, pd.DataFrame]) -> Account:
    """Draw and describe a fit, and whichever it has of the tables of a results folder."""
    recipe, diagnosis = required_recipe(fit), diagnose(fit)
    plan = recipe.plan
    modes = diagnosis.modes.iloc[:, :_MOST_PANELS].rename(columns=_OF_MODES)
    grid = Grid.of(modes, 0) if len(modes) > 1 else None
    blocks = {"diagnostics": Block(remarks=str(diagnosis).splitlines(), grid=grid)}
    if "fitted" in tables:
        blocks["fits"] = _fits(tables["fitted"], plan)
    if "parameters" in tables:
        names = [plan.parameters.reported_name(name) for name in plan.parameters.sampled]
        blocks["parameters"] = _parameters(fit, names, tables["parameters"], plan)
        worst = diagnosis.table["rhat"].reindex(names).dropna().nlargest(_MOST_PARAMETERS).index
        if ranked := [name for name in names if name in worst]:  # Weighted draws have no chains.
            blocks["diagnostics"].pictures.append(_rows("Ranks by chain", plots.ranks, fit, ranked))
    for name in ("projection", "scenarios"):
        if name in tables:
            blocks[name] = predictions.drawn(tables[name], plan)
    return replace(
        _defined(label, recipe, blocks, fit.attrs.get("versions")),
        converged=diagnosis.converged,
        failed_solves=diagnosis.failures_after_warmup,
        seed=fit.attrs.get("random_seed"),
    )


def prior_account(label: str, recipe: Recipe, table: pd.DataFrame) -> Account:
    """Draw and describe what a model predicts for its observations from the priors alone."""
    block = _fits(table, recipe.plan)
    if failed := table["failed_draws"].max():
        block.remarks.append(f"{counted(failed, 'draw')} could not be solved, and are left out.")
    return _defined(label, recipe, {"priors": block})


def _defined(
    label: str, recipe: Recipe, blocks: dict[str, Block], versions: str | None = None
) -> Account:
    system = getattr(recipe.simulator, "system", None)
    equations = []
    blocks["definition"] = Block()
    if system is not None and system.pools:
        equations = [f"{text(left)} = {text(right)}" for left, right in system.equations()]
        size = diagram_height(system)
        diagram = picture("Pools and fluxes", plots.flow_diagram, system, height=size, framed=False)
        blocks["definition"] = Block([diagram])
    return Account(
        label,
        system.description if system else "",
        system.source if system else "",
        equations,
        given(recipe),
        blocks,
        json.loads(versions or library_versions()),
        predictions.time_unit(recipe.plan),
    )


def _fits(table: pd.DataFrame, plan: Plan) -> Block:
    block, streams = Block(), table.groupby(["variable", "unit"])
    most, unit = max(_MOST_PANELS // streams.ngroups, 1), predictions.time_unit(plan)
    for (variable, _), rows in streams:
        inside = rows["value"].between(rows["lower"], rows["upper"]).sum()
        remark = (
            f"The 90 % band holds {inside:,} of {counted(len(rows), 'observation')} of {variable}."
        )
        panels = panels_of(rows.assign(misfit=(rows["value"] - rows["median"]) ** 2))
        lasting = panels["time"].nunique() > 1
        order = panels["misfit"].mean()[lasting].sort_values(kind="stable").index
        shown = spread_over(list(order), most)
        if panels.ngroups > 1 or not shown:
            description = f"Observed against fitted {variable}"
            log = isinstance(plan.errors[variable].family, LogNormal)
            block.pictures.append(picture(description, plots.observed_predicted, rows, log=log))
        if len(order) > most:
            remark += (
                f" Of {len(order):,} records, {most} are drawn, from the closest to the furthest."
            )
        else:
            shown.sort()
        for key in shown:
            own = panels.get_group(key if isinstance(key, tuple) else (key,))
            wide = len(shown) <= MOST_SERIES and own["time"].nunique() > _LONG_RECORD
            description = f"Observed and fitted {variable} through time"
            block.pictures.append(
                picture(description, plots.fitted, own, time_unit=unit, wide=wide)
            )
        block.remarks.append(remark)
    return block


def _rows(description: str, draw: Any, fit: xr.DataTree, names: list[str]) -> Picture:
    height = ROW_HEIGHT * max(len(names), 1)
    return picture(description, draw, fit, names, height=height, framed=False)


def _parameters(fit: xr.DataTree, names: list[str], table: pd.DataFrame, plan: Plan) -> Block:
    rows, own = table.set_index("parameter").loc[names], plan.parameters.sampled
    narrowed = (rows["sd"] / rows["prior_sd"]).fillna(0).nsmallest(_MOST_PARAMETERS).index
    drawn = [name for name in names if name in narrowed]
    pictures = [_rows("Priors and posteriors", plots.prior_posterior, fit, drawn)]
    for name in list(plan.parameters.effects)[:_MOST_PANELS]:
        if name in fit["posterior"] and fit["posterior"][name].ndim > 2:
            pictures.append(picture(f"How {name} varies", plots.varying, fit, name))
    declared = [plan.declared.get(name) for name in own]
    shown = pd.DataFrame(
        {
            "Parameter": names,
            "Meaning": [each and each.description for each in declared],
            "Unit": [each and each.unit for each in declared],
            "Prior": [str(plan.parameters.prior.marginals[name].prior) for name in own],
            "Mean": rows["mean"],
            "90 % interval": interval(rows["q05"], rows["q95"]),
            "R-hat": decimals(rows["rhat"], 3),
            "ESS": rows["ess"],
        }
    )
    return Block(pictures, grid=Grid.of(shown, 4, most=100))
