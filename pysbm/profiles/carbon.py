"""Carbon stocks, to fixed depths or to equivalent masses of soil."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pysbm.errors import DataError, unknown_name
from pysbm.profiles import faults
from pysbm.profiles.layers import Layers, boundaries, by_interval
from pysbm.profiles.reading import named, read, refuse_stones_by_another_name
from pysbm.tables.forcing import Floats
from pysbm.tables.problems import counted

type Gaps = Literal["refuse", "skip", "interpolate"]

_GAPS = ("refuse", "skip", "interpolate")
#: kg/m² in a centimetre of soil at 1 g/cm³.
KG_PER_CM = 10.0


def stocks(table: Any, depths: ArrayLike = (0, 30), *, gaps: Gaps = "refuse") -> pd.DataFrame:
    """Return the carbon between fixed depths.

    A layer that a boundary cuts counts in proportion to its thickness. Carbon, density and stones
    may be measured on different layers.

    Parameters
    ----------
    table
        With ``soc`` (g/kg), ``bulk_density`` (g/cm³ of fine earth) and perhaps ``stones`` (the
        fraction of the volume), in any form that ``read`` takes.
    depths
        The boundaries of the intervals, in cm.
    gaps
        What to do where part of an interval lacks carbon or density. ``"skip"`` gives NaN.
        ``"interpolate"`` bridges gaps between layers, and gives NaN above and below them.

    Returns
    -------
    DataFrame
        ``profile, top_cm, bottom_cm``, and ``stock`` and ``soil_mass`` of fine earth in kg/m².

    Examples
    --------
    >>> core = {"profile": "a", "top_cm": [0, 10], "bottom_cm": [10, 30], "soc": [20, 10]}
    >>> core |= {"bulk_density": [1.2, 1.4], "stones": [0, 0.25]}
    >>> stocks(pd.DataFrame(core), [0, 30])["stock"].round(9).tolist()
    [4.5]
    """
    table, bounds = read(table), boundaries(depths)
    mass, soc, notes = slices(table, gaps)
    carbon, sampled = replace(mass, value=mass.value * soc / 1000).integrals(bounds)
    short = sampled < np.diff(bounds) - 10 * faults.SAME_DEPTH
    columns = {"stock": carbon, "soil_mass": mass.integrals(bounds)[0]}
    columns = {name: np.where(short, np.nan, values) for name, values in columns.items()}
    if (lacking := short.any(axis=1)).any():
        if gaps == "refuse":
            _refuse_gaps(mass, lacking, bounds[0], bounds[-1])
        notes.append(f"Part of the depth has no stock in {named(mass.names[lacking])}.")
    return by_interval(table, bounds, columns, notes)


def equivalent_stocks(
    table: Any,
    masses: ArrayLike | None = None,
    *,
    depths: ArrayLike | None = None,
    reference: Any = None,
    gaps: Gaps = "refuse",
) -> pd.DataFrame:
    """Return the carbon in equal masses of fine earth, which compaction does not change.

    Parameters
    ----------
    table, gaps
        As for ``stocks``.
    masses
        The boundaries of the intervals, in kg/m² from the surface: ``[0, 400]`` is about 30 cm.
    depths, reference
        In place of ``masses``: those down to these depths in the ``reference`` profile, or on
        average in a list of them. By default they are the lightest of all the profiles, so that
        none has to be sampled deeper.

    Returns
    -------
    DataFrame
        As for ``stocks``. ``top_cm`` and ``bottom_cm`` are where each profile has those masses.
    """
    table = read(table)
    if (masses is None) == (depths is None) or (depths is None and reference is not None):
        raise DataError("Give either masses, or depths and perhaps a reference.")
    bounds = boundaries(masses, "masses") if depths is None else boundaries(depths)  # type: ignore[arg-type]
    if bounds[0] < 0:
        raise DataError(f"Masses are counted from the surface, so none begins at {bounds[0]:g}.")
    if depths is not None:
        bounds = boundaries(_reference_masses(table, bounds, reference, gaps), "masses")
    mass, soc, notes = slices(table, gaps)
    # Litter above the surface does not count.
    below = mass.bottom > 0
    mass, soc = replace(mass, top=np.maximum(mass.top, 0)).only(below), soc[below]
    weight = mass.value * (mass.bottom - mass.top)
    # Below a gap the mass above is unknown.
    unbroken = _running(mass, mass.bottom - mass.top) > mass.bottom - 10 * faults.SAME_DEPTH
    usable, reached = unbroken & (weight > 0), _running(mass, weight)
    by_mass = Layers(mass.names, mass.profile, reached - weight, reached, soc).only(usable)
    carbon, sampled = by_mass.integrals(bounds)
    short = sampled < np.diff(bounds) * (1 - 1e-9)
    if (lacking := short.any(axis=1)).any():
        if gaps == "refuse":
            held = by_mass.total(weight[usable])
            wording = (
                "above any gap it has {held:.4g} kg/m² of fine earth, short of "
                f'{bounds[-1]:g}. Ask for less, or give gaps = "skip" or "interpolate".'
            )
            rows = pd.DataFrame({"profile": mass.names, "held": held})[lacking]
            faults.refuse([faults.Fault(rows, wording, "too little soil")])
        notes.append(f"Part of the mass has no stock in {named(mass.names[lacking])}.")
    edges = np.zeros((len(mass.names), len(bounds)))
    for column, limit in enumerate(bounds):
        above = np.clip((limit - reached + weight) / np.where(weight > 0, weight, 1e-300), 0, 1)
        edges[:, column] = mass.total((mass.bottom - mass.top) * above * unbroken)
    columns = {"top_cm": edges[:, :-1], "bottom_cm": edges[:, 1:]}
    columns |= {"stock": carbon / 1000, "soil_mass": sampled}
    columns = {name: np.where(short, np.nan, values) for name, values in columns.items()}
    return by_interval(table, bounds, columns, notes)


def _reference_masses(table: pd.DataFrame, depths: Floats, reference: Any, gaps: Gaps) -> Floats:
    if reference is not None:
        wanted, labels = [*map(str, np.atleast_1d(reference))], table["profile"].astype(str)
        if unknown := sorted(set(wanted) - set(labels)):
            raise DataError(*(unknown_name("profile", n, labels.unique()) for n in unknown))
        table = table[labels.isin(wanted)]
    bounds = np.union1d(depths, [0.0])
    masses = stocks(table, bounds, gaps=gaps)["soil_mass"].to_numpy().reshape(-1, len(bounds) - 1)
    whole = np.cumsum(masses[~np.isnan(masses).any(axis=1)], axis=1)
    if not len(whole):
        raise DataError(f"No reference profile is complete down to {depths[-1]:g} cm.")
    chosen = whole.min(axis=0) if reference is None else whole.mean(axis=0)
    return np.append(0.0, chosen)[-len(depths) :]


def slices(table: pd.DataFrame, gaps: Gaps) -> tuple[Layers, Floats, list[str]]:
    """Cut at every boundary. Return fine earth in kg/m² per cm where soc is known, and that soc."""
    if gaps not in _GAPS:
        raise DataError(unknown_name("choice for gaps", gaps, _GAPS))
    refuse_stones_by_another_name(table)
    codes, names = pd.factorize(table["profile"])
    cuts = pd.DataFrame({"profile": np.tile(codes, 2)})
    cuts["depth"] = np.concatenate([table["top_cm"], table["bottom_cm"]])
    cuts = cuts.drop_duplicates().sort_values(["profile", "depth"])
    profile, depth = cuts["profile"].to_numpy(), cuts["depth"].to_numpy()
    inner = np.flatnonzero((np.diff(profile) == 0) & (np.diff(depth) > faults.SAME_DEPTH))
    profile, top, bottom = profile[inner], depth[inner], depth[inner + 1]
    notes = []

    def at_slices(column: str, *, bridge: bool) -> Floats:
        values, bridged = Layers.of(table, column).at(profile, (top + bottom) / 2)
        if bridge and bridged.any():
            notes.append(f"Interpolated {column} across gaps in {named(names[profile[bridged]])}.")
        return np.where(bridged & (not bridge), np.nan, values)

    soc, density = (at_slices(n, bridge=gaps == "interpolate") for n in ("soc", "bulk_density"))
    known = ~np.isnan(soc * density)
    if "stones" in table:
        stones = at_slices("stones", bridge=gaps == "interpolate")
        if blank := int((np.isnan(stones) & known).sum()):
            notes.append(f"Took {counted(blank, 'layer')} with no value of stones to have none.")
        density = density * (1 - np.nan_to_num(stones))
    mass = Layers(names, profile, top, bottom, density * KG_PER_CM).only(known)
    return mass, soc[known], notes


def _running(layers: Layers, values: Floats) -> Floats:
    """Add up from the surface of each profile."""
    return pd.Series(values).groupby(layers.profile).cumsum().to_numpy()


def _refuse_gaps(mass: Layers, lacking: np.ndarray, top: float, bottom: float) -> None:
    """Name the first stretch that each profile lacks."""
    everyone = np.arange(len(mass.names))
    rows = pd.DataFrame(
        {
            "code": np.append(mass.profile, everyone),
            "end": np.append(mass.top, np.full(len(everyone), bottom)).clip(top, bottom),
            "until": np.append(mass.bottom, np.full(len(everyone), bottom)).clip(top, bottom),
        }
    ).sort_values("code", kind="stable")
    rows["start"] = rows.groupby("code")["until"].shift().fillna(top)
    rows = rows[lacking[rows["code"]] & (rows["end"] > rows["start"] + faults.SAME_DEPTH)]
    wording = (
        "there is a gap at {start:g}-{end:g} cm, with no soc or no bulk_density. Ask for other "
        'depths, or give gaps = "skip" or "interpolate".'
    )
    faults.refuse([faults.Fault(rows.assign(profile=mass.names[rows["code"]]), wording, "gaps")])
