"""The look that all plots share."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, ScalarFormatter

INK = "#22292f"
GREY = "#6b747c"
PALE = "#d5d9dc"
# After Okabe and Ito: told apart with any colour vision.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5c3e", "#555555")
_LOW_TO_HIGH = LinearSegmentedColormap.from_list("", ["#0072b2", "#9a6fb0", "#d55e00"])
WIDTH = 4.8
HEIGHT = 3.2
TEXT_SIZE = 9
LONGEST_NAME, LONGEST_TICK = 32, 20
# A power follows a caret, or a unit's symbol as in "m-2"; the 2 of CO2 is none.
_POWER = re.compile(r"(?:\^|(?<=[a-z])(?<!\de)|(?<=\b[KL]))(-?\d+)(?![\w.])")
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def colour(position: int) -> str:
    return _COLOURS[position % len(_COLOURS)]


def series_colours(names: Iterable[str]) -> dict[str, str]:
    """Order and colour series. Numbers, such as temperatures, run from blue up to orange."""
    distinct = sorted(set(names))
    try:
        distinct.sort(key=float)
    except ValueError:
        return {name: colour(position) for position, name in enumerate(distinct)}
    shades = _LOW_TO_HIGH(np.linspace(0, 1, len(distinct)))
    return dict(zip(distinct, map(to_hex, shades), strict=True))


def literal(text: object, longest: int = 56) -> str:
    """Shorten users' text to fit, and keep Matplotlib from reading it as mathematics."""
    words = str(text)
    if len(words) > longest:
        # Names often differ only at the end, and a label ends with its unit.
        words = f"{words[: longest // 2]}…{words[-((longest - 1) // 2) :]}"
    return words.replace("$", r"\$")


def typeset(unit: str | None) -> str:
    """Write a unit with raised powers, and that of a pure number as nothing."""
    if not isinstance(unit, str) or unit == "1":
        return ""
    unit = re.sub(r"\bu(?=(g|mol)\b)", "µ", unit.replace("degC", "°C"))
    return _POWER.sub(lambda power: power[1].translate(_RAISED), unit)


def with_unit(name: str, unit: str | None) -> str:
    return f"{name} ({typeset(unit)})" if typeset(unit) else name


def axes(ax: Axes | None, height: float = HEIGHT) -> Axes:
    """Return ``ax``, or the axes of a new pyplot figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(WIDTH, height), layout="constrained")[1]


def finish(ax: Axes, x: str = "", y: str = "", title: str = "") -> Axes:
    """Label a chart and quieten its frame."""
    for side in ("top", "right"):
        ax.spines[side].set_visible(False)
    for side in ("bottom", "left"):
        ax.spines[side].set_color(GREY)
    for axis in (ax.xaxis, ax.yaxis):
        # Ticks are the dearest part of a figure to draw.
        if isinstance(locator := axis.get_major_locator(), MaxNLocator):
            locator.set_params(nbins=5)
    if isinstance(ax.yaxis.get_major_formatter(), ScalarFormatter):
        # Each tick in full: a common factor would be written over the title.
        ax.yaxis.set_major_formatter(_in_full)
    ax.tick_params(color=GREY, labelcolor=INK, labelsize=TEXT_SIZE, length=3)
    ax.set_xlabel(literal(x), color=INK, size=TEXT_SIZE)
    ax.set_ylabel(literal(y, 44), color=INK, size=TEXT_SIZE)
    entitle(ax, title)
    return ax


def logarithmic(ax: Axes, decades: float) -> None:
    """Put both axes on a logarithmic scale, with plain numbers for ticks."""
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 3) if decades < 3 else (1,), numticks=7))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(_in_full)


def _in_full(value: float, position: float) -> str:
    return f"{value:z.6g}".replace("-", "−")


def entitle(ax: Axes, title: str) -> None:
    # A stated height spares Matplotlib measuring all that might be in the way.
    ax.set_title(literal(title), loc="left", y=1, color=INK, size=TEXT_SIZE + 1)


def legend(ax: Axes, entries: Mapping[Any, Artist], title: str | None = None) -> None:
    """Name the entries, if there are several and few enough to have a colour each."""
    if 1 < len(entries) <= len(_COLOURS):
        low, high = ax.get_ylim()
        columns = min(len(entries), 3 if max(len(str(name)) for name in entries) < 16 else 2)
        lines = -(-len(entries) // columns) + bool(title)
        ax.set_ylim(low, high + 0.1 * (high - low) * lines)
        ax.legend(
            list(entries.values()),
            [literal(name, 24) for name in entries],
            title=title,
            title_fontsize=TEXT_SIZE,
            alignment="left",
            loc="upper right",
            ncols=columns,
            frameon=False,
            fontsize=TEXT_SIZE,
            handlelength=1.2,
            columnspacing=1.2,
            borderaxespad=0,
        )


def write(ax: Axes, x: float, y: float, text: object, **style: Any) -> None:
    defaults: dict[str, Any] = {"size": TEXT_SIZE, "color": INK, "ha": "center", "va": "center"}
    ax.text(x, y, literal(text, LONGEST_NAME), **defaults | style)
