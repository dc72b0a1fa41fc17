"""The distributions of age and transit time in a compartmental system at rest.

The formulas are those of Metzler and Sierra (2018), as SoilR has them. Each needs exp(a B) at
many ages a. So exp(h B) is doubled from a minute step h, and an age is built from its binary
digits; a quantile is found by choosing those digits, largest first.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pysbm.errors import ModelError
from pysbm.tables.forcing import Floats
from pysbm.turnover.network import Network

type Results = dict[str, tuple[tuple[str, ...], Floats]]

QUANTILES = (0.05, 0.5, 0.95)
_DIGITS = 64
_NEGLIGIBLE = 1e-13
_CACHED_VALUES = 30_000  # So many stay in the processor's cache from one digit to the next.


def distributions(
    network: Network, quantiles: Sequence[float], ages: Sequence[float] | Floats
) -> Results:
    """Return each result, in years, with the names of its axes after that of the runs."""
    levels, ages = np.asarray(quantiles, dtype=float), np.asarray(ages, dtype=float)
    if levels.ndim != 1 or not ((levels > 0) & (levels < 1)).all():
        raise ModelError(f"quantiles is a list of numbers between 0 and 1, not {quantiles!r}.")
    if ages.ndim != 1 or not ((ages >= 0) & (ages <= 1e9)).all():
        raise ModelError("ages is a list of years, from 0 to 1e9.")
    matrix, stocks, inputs, defined = _linear_system(network)
    age_mass = -np.linalg.solve(matrix, stocks[..., None])[..., 0]
    members = np.equal.outer(network.pools, list(dict.fromkeys(network.pools)))
    with np.errstate(invalid="ignore", divide="ignore"):
        pool_ages = np.where(stocks @ members > 0, age_mass @ members / (stocks @ members), np.nan)
    found: Results = {"pool_age": (("pool",), pool_ages)}
    means = {"age": age_mass.sum(1) / stocks.sum(1), "transit": stocks.sum(1) / inputs.sum(1)}
    # By Markov's inequality, no quantile lies beyond this.
    longest = np.maximum(*means.values()) / (1 - levels.max(initial=0)) + ages.max(initial=0)

    starts = np.stack([each / each.sum(1, keepdims=True) for each in (stocks, inputs)], axis=2)
    batch = max(1, _CACHED_VALUES // (len(matrix[0]) * (len(matrix[0]) + 2 * len(ages))))
    batches = (slice(first, first + batch) for first in range(0, len(matrix), batch))
    parts = [_follow(matrix[runs], starts[runs], longest[runs], levels, ages) for runs in batches]
    passed, density, left = (np.concatenate(each) for each in zip(*parts, strict=True))
    for number, name in enumerate(means):
        found[f"{name}_mean"] = (), means[name]
        found[f"{name}_quantile"] = ("quantile",), passed[..., number]
        found[f"{name}_density"] = ("age",), density[..., number]
        found[f"{name}_cdf"] = ("age",), 1 - left[..., number]
    return {n: (axes, np.where(defined, each.T, np.nan).T) for n, (axes, each) in found.items()}


def _linear_system(network: Network) -> tuple[Floats, Floats, Floats, NDArray[np.bool_]]:
    """Return B, the stocks, the inputs, and which runs have ages. Empty nodes get a stand-in."""
    stocks, flows = np.nan_to_num(network.stocks), np.nan_to_num(network.flows)
    nodes = np.arange(stocks.shape[1])
    flows[:, nodes, nodes] = 0
    inputs, losses = flows[:, :-1, -1], flows[:, :, :-1].sum(axis=1)
    defined = (inputs.sum(1) > 0) & (stocks.sum(1) > 0)
    active = (stocks > _NEGLIGIBLE * stocks.sum(1, keepdims=True)) & (losses > 0) & defined[:, None]
    sizes = np.where(active, stocks, np.inf)
    matrix = flows[:, :-1, :-1] / sizes[:, None, :] * active[..., None]
    matrix[:, nodes, nodes] = np.where(active, -losses / sizes, -1.0)
    stocks, inputs = (np.where(defined[:, None], each * active, 1.0) for each in (stocks, inputs))
    return matrix, stocks, inputs, defined


def _follow(
    matrix: Floats, starts: Floats, longest: Floats, levels: Floats, ages: Floats
) -> list[Floats]:
    """Return the quantiles, and the density and surviving share at each age, of each start."""
    step = (longest * 2.0 ** (1 - _DIGITS))[:, None]
    short = matrix * step[..., None]
    # Without the identity, slow pools keep their digits beside fast ones.
    changes = [short + short @ short / 2]
    for _ in range(_DIGITS - 1):
        changes.append(2 * changes[-1] + changes[-1] @ changes[-1])
    # A column for each level and then each age, of each of the two starts.
    sought, shares = 2 * len(levels), (1 - levels).repeat(2)
    left = np.tile(starts, len(levels) + len(ages))
    steps = (ages.repeat(2) / step).astype(np.uint64)
    taken, passed = np.empty(left[:, 0].shape), np.zeros((len(matrix), sought))
    for digit, change in reversed(list(enumerate(changes))):
        moved = change @ left
        taken[:, :sought] = (left[..., :sought] + moved[..., :sought]).sum(axis=1) >= shares
        taken[:, sought:] = steps >> digit & 1
        moved *= taken[:, None]
        left += moved
        passed += taken[:, :sought] * 2.0**digit
    density = -np.einsum("rjc,rj->rc", left[..., sought:], matrix.sum(axis=1))
    found = passed * step, density, left[..., sought:].sum(axis=1)
    return [each.reshape(len(each), each.shape[1] // 2, 2) for each in found]
