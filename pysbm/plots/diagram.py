"""A model's pools and fluxes, drawn from its definition."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, FancyArrowPatch
from numpy.typing import NDArray

from pysbm.plots.style import GREY, INK, axes, colour, write

type Point = NDArray[np.float64]

_OUTSIDE = 0.5
_MOST_NAMES = 3


def flow_diagram(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw pools as discs, with inputs (green), transfers (grey) and losses (orange) as arrows.

    Parameters
    ----------
    model
        A ``SoilModel``, or its ``system``.
    """
    flows, pools = _flows(model), _pools(model)
    angles = {pool: np.pi * (1 - 2 * place / len(pools)) for place, pool in enumerate(pools)}
    ring = 1.0 if len(pools) > 1 else 0.0
    centres = {pool: ring * _direction(angle) for pool, angle in angles.items()}
    radius = min(0.33, 0.6 * np.sin(np.pi / max(len(pools), 2)))

    height = diagram_height(model)
    ax = axes(ax, height)
    ax.set_axis_off()
    ax.set(xlim=(-2.65, 2.65), ylim=(-height / 1.8, height / 1.8), aspect="equal")
    for pool, centre in centres.items():
        ax.add_artist(Circle(tuple(centre), radius, fc="#f1e7d8", ec="#7a5c3e", lw=1.2))
        size = float(np.clip(170 * radius / len(pool), 7, 12))
        write(ax, centre[0], centre[1], pool, size=size, color=INK)

    # Fluxes between the same two places share an arrow.
    arrows: dict[tuple[str | None, str | None], list[str]] = {}
    for source, target, name, _ in flows:
        arrows.setdefault((source, target), []).append(name or "")
    for (source, target), names in arrows.items():
        if source is not None and target is not None:
            if source != target:
                both_ways = (target, source) in arrows
                _transfer(ax, centres[source], centres[target], radius, both_ways)
        else:
            pool, entering = str(source or target), source is None
            turn = min(0.6, 3.6 / len(pools)) * ((None, pool) in arrows and (pool, None) in arrows)
            outward = _direction(angles[pool] + (-turn if entering else turn))
            near = centres[pool] + (radius + 0.03) * outward
            far = near + _OUTSIDE * outward
            paint = colour(2) if entering else colour(1)
            _arrow(ax, far if entering else near, near if entering else far, paint)
            _label(ax, far, outward, ["input"] if entering else names, paint)
    return ax


def diagram_height(model: Any) -> float:
    """Return the height that suits a model's diagram, in inches."""
    return 4.2 if len(_pools(model)) > 2 else 1.5


def _flows(model: Any) -> list[tuple[str | None, str | None, str | None, Any]]:
    return getattr(model, "system", model).flows()


def _pools(model: Any) -> list[str]:
    ends = (pool for source, target, *_ in _flows(model) for pool in (source, target))
    # An inert pool has no arrow.
    stores = (
        name for name, pool in getattr(model, "system", model).pools.items() if pool.substance
    )
    return list(dict.fromkeys(filter(None, [*ends, *stores])))


def _label(ax: Axes, tip: Point, outward: Point, names: list[str], paint: str) -> None:
    """Write names over or under an arrow's end, since the page has no room beside it."""
    lines = [*dict.fromkeys(filter(None, names))] or ["loss"]
    if len(lines) > _MOST_NAMES:
        lines[_MOST_NAMES - 1 :] = [f"and {len(lines) - _MOST_NAMES + 1} more"]
    is_below = outward[1] < -0.01
    for place, line in enumerate(lines if is_below else lines[::-1]):
        rise = (0.13 + 0.14 * place) * (-1 if is_below else 1)
        write(ax, tip[0] + 0.15 * outward[0], tip[1] + rise, line, color=paint, size=8)


def _direction(angle: float) -> Point:
    return np.array([np.cos(angle), np.sin(angle)])


def _transfer(ax: Axes, source: Point, target: Point, radius: float, both_ways: bool) -> None:
    along = (target - source) / np.linalg.norm(target - source)
    aside = 0.25 * radius * both_ways * np.array([-along[1], along[0]])
    gap = (radius + 0.03) * along
    _arrow(ax, source + gap + aside, target - gap + aside, GREY)


def _arrow(ax: Axes, start: Point, end: Point, paint: str) -> None:
    style: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 12, "shrinkA": 0, "shrinkB": 0}
    ax.add_artist(FancyArrowPatch(tuple(start), tuple(end), color=paint, lw=1.2, **style))
