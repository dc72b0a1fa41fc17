"""The sections of a map's report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pysbm.plots import maps as plots
from pysbm.plots.style import WIDTH
from pysbm.report.parts import (
    Block,
    Grid,
    Picture,
    Section,
    decimals,
    interval,
    percent,
    picture,
    readable,
    spread_over,
)

if TYPE_CHECKING:
    from pysbm.mapping import Maps, Survey, Validation

_MOST_LAYERS = 6
_TITLES = {"stock": "Stock", "soc": "Carbon", "bulk_density": "Bulk density"}
_UNITS = {"stock": "kg/m²", "soc": "g/kg", "bulk_density": "g/cm³"}


def stocks(maps: "Maps", survey: "Survey", label: str, probability: float) -> Section:
    whole, preview = maps.totals.iloc[-1], maps.preview
    span, level = _span(whole), percent(probability)
    within = interval(maps.totals["total_lower"], maps.totals["total_upper"])[-1]
    remarks = [
        f"The {readable(whole['area_ha'])} ha hold {readable(whole['total'])} t of organic carbon "
        f"at {span}{f' ({level} interval: {within} t)' * bool(within)}, or "
        f"{readable(whole['mean'])} kg/m².",
        f"The method is {label}, from {len(survey):,} profiles. "
        f"In {100 * whole['outside_range']:.0f} % of the area, at least one of the "
        f"{len(survey.features)} covariates is outside its range at the cores.",
    ]
    width = preview["column_stock_upper"] - preview["column_stock_lower"]
    outside = preview["outside_range"]
    counts = (0, max(float(outside.max()), 1))
    pictures = [
        _map(preview["column_stock"], f"Stock at {span}, and the cores", sites=survey.sites),
        _map(width.assign_attrs(units="kg m-2"), f"Width of its {level} interval", "Purples"),
        _map(outside, "Number of covariates out of range", "Reds", limits=counts),
    ]
    guide = (
        "A cell's interval is for a new core there. That of a total is much narrower, since the "
        "errors of cells largely cancel. It assumes that cores were placed blind to carbon."
    )
    blocks = [Block(pictures, remarks, _totals(maps.totals, level, "kg/m²"))]
    return Section("stocks", "Carbon stocks", blocks, guide, answers=True)


def layers(maps: "Maps") -> Section:
    blocks = [
        Block(_by_layer(maps.preview[name], title), heading=title)
        for name, title in _TITLES.items()
        if name in maps.preview
    ]
    guide = (
        "Each picture has its own scale. The folder maps holds every layer and its intervals at "
        "full resolution."
    )
    return Section("layers", "Layer by layer", blocks, guide)


def validation(found: "Validation", label: str, probability: float) -> Section:
    scores, predictions = found.scores, found.predictions
    own = scores[scores["method"] == label]
    column = scores[scores["variable"] == "column_stock"]
    remarks = [
        _verdict(row, probability) for _, row in column[column["method"] == label].iterrows()
    ]
    first = predictions[
        (predictions["method"] == label) & (predictions["scheme"] == own["scheme"].iloc[0])
    ]
    pictures = [
        picture(f"{title}, held out", plots.held_out, part, f"{title}, held out", unit)
        for name, title, unit in [
            ("column_stock", "Stock of all layers", "kg m-2"),
            ("soc", "Carbon", "g kg-1"),
        ]
        if len(part := first[first["variable"] == name])
    ]
    blocks = [Block(pictures, remarks, _scores(own), label)]
    if column["method"].nunique() > 1:
        blocks.append(_comparison(scores, column, probability))
    guide = "Every prediction is of a location that neither the fit nor its tuning saw."
    if found.block_m:
        guide += (
            " Random folds test the map between the cores. Block folds, "
            f"{found.block_m:,.0f} m wide, test it on ground that has none."
        )
    return Section("validation", "Against held-out measurements", blocks, guide)


def depth_functions(fits: pd.DataFrame) -> Section:
    groups = fits.dropna(subset="rmse").groupby(["variable", "function"], sort=False)
    table = groups.agg(n=("rmse", "size"), rmse=("rmse", "mean"), r2=("r2", "mean")).reset_index()
    table["variable"] = table["variable"].map(_TITLES)
    table.columns = ["Variable", "Function", "Profiles", "Mean RMSE", "Mean R²"]
    guide = (
        "How closely each function follows single profiles, in g/kg and g/cm³. More coefficients "
        "always fit closer, which says nothing of how well they can be mapped."
    )
    return Section("profiles", "Depth functions", [Block(grid=Grid.of(table, 2))], guide)


def process(maps: "Maps", probability: float) -> Section:
    mean, level = maps.preview["prediction"], percent(probability)
    name, unit = mean.attrs["long_name"], mean.attrs.get("units", "")
    width = maps.preview["prediction_upper"] - maps.preview["prediction_lower"]
    width = width.assign_attrs(mean.attrs)
    pictures = [
        *_by_layer(mean, name),
        *_by_layer(width, f"Width of {level} interval", "Purples"),
    ]
    guide = (
        "The posterior mean under each cell's drivers. Intervals hold the uncertainty of the "
        "parameters and of new sites, but not that of the drivers or of the model's structure."
    )
    block = Block(pictures, list(maps.notes), _totals(maps.totals, level, unit))
    return Section("process", "The process model", [block], guide)


def _map(values: xr.DataArray, title: str, colours: str = "YlOrBr", **options: Any) -> Picture:
    height = float(np.clip(0.82 * WIDTH * values.sizes["y"] / values.sizes["x"] / 0.8, 1.8, 4.4))
    options |= {"colours": colours, "height": height, "framed": False}
    return picture(title, plots.raster, values, title, **options)


def _by_layer(values: xr.DataArray, title: str, colours: str = "YlOrBr") -> list[Picture]:
    if "depth" not in values.dims:
        return [_map(values, title, colours)]
    shown = (values.isel(depth=i) for i in spread_over(range(values.sizes["depth"]), _MOST_LAYERS))
    return [_map(layer, f"{title}, {_span(layer)}", colours) for layer in shown]


def _span(layer: Any) -> str:
    top, bottom = float(layer["top_cm"]), float(layer["bottom_cm"])
    return f"{top:g}\N{NON-BREAKING HYPHEN}{bottom:g}\N{NO-BREAK SPACE}cm"


def _spans(table: pd.DataFrame) -> Sequence[str]:
    return [_span(row) if "top_cm" in row else "" for _, row in table.iterrows()]


def _totals(table: pd.DataFrame, level: str, unit: str) -> Grid:
    shown = {"Depth": _spans(table)}
    for name, title, of in [("mean", "Mean", unit), ("total", "Total", "t")]:
        if name in table:
            shown[title + f" ({of})" * bool(of)] = table[name]
            ends = interval(table[f"{name}_lower"], table[f"{name}_upper"])
            shown[f"{level} interval of the {name}"] = ends
    return Grid.of(pd.DataFrame(shown))


def _verdict(row: pd.Series, probability: float) -> str:
    skill = f"explains {100 * row['r2']:.0f} % of the variance of"
    skill = skill if row["r2"] >= 0.005 else "does no better than the mean for"
    scheme = row["scheme"].removesuffix("s")
    return (
        f"With {scheme} folds the map {skill} the stock at {_span(row)}, and its "
        f"{percent(probability)} intervals hold {100 * row['coverage']:.0f} % of the measurements."
    )


def _scores(scores: pd.DataFrame) -> Grid:
    wide = scores.set_index(["variable", "top_cm", "bottom_cm"])
    rows = wide.index.unique()
    names = rows.to_frame(index=False)
    kinds = names["variable"].replace("column_stock", "stock")
    shown = {"Variable": kinds.map(_TITLES), "Depth": _spans(names), "Unit": kinds.map(_UNITS)}
    for scheme, part in wide.groupby("scheme", sort=False):
        part = part.reindex(rows).reset_index()
        shown |= {"n": part["n"], f"R², {scheme}": decimals(part["r2"], 2)}
        shown |= {f"RMSE, {scheme}": part["rmse"], f"Bias, {scheme}": decimals(part["bias"], 2)}
        shown |= {f"Covered, {scheme}": decimals(100 * part["coverage"], 0) + " %"}
    return Grid.of(pd.DataFrame(shown), 3)


def _comparison(scores: pd.DataFrame, column: pd.DataFrame, probability: float) -> Block:
    height, span = 1.3 + 0.22 * column["method"].nunique(), _span(column.iloc[0])
    chance = 2 * np.sqrt(probability * (1 - probability) / column["n"].max())
    band = (probability - chance, min(probability + chance, 1))
    drawn = [("r2", f"R² of the stock at {span}", (0, 0)), ("coverage", "Share in intervals", band)]
    pictures = [picture(a[1], plots.by_method, column, *a, height=height) for a in drawn]
    shown = {}
    for (scheme,), part in scores.groupby(["scheme"], sort=False):
        whole = part[part["variable"] == "column_stock"].set_index("method")
        carbon = part[part["variable"] == "soc"].groupby("method")["r2"].mean()
        shown[f"Stock R², {scheme}"] = decimals(whole["r2"], 2)
        shown[f"Stock RMSE, {scheme}"] = whole["rmse"]
        shown[f"Carbon R², {scheme}"] = decimals(carbon, 2)
    table = pd.DataFrame(shown).reindex(column["method"].unique()).rename_axis("Method")
    remark = (
        f"All on the same folds. The stock is that at {span}, and carbon's R² is the mean of the "
        "layers'. The grey band is the coverage that chance allows. The best of many methods owes "
        "part of its lead to luck."
    )
    return Block(pictures, [remark], Grid.of(table.reset_index(), most=100), "All methods")
