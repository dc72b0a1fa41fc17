"""The pieces that a page is made of: pictures, tables and numbers for reading."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from pysbm.plots.style import HEIGHT, LONGEST_TICK, WIDTH, typeset

MOST_ROWS = 40
MOST_SERIES = 4
# Text stays text, which is quick, and lets the browser find a font for any script.
_SVG: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pysbm",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.formatter.limits": (-4, 5),
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "text.usetex": False,
}
_BROWSER_FONTS = b"system-ui, 'Segoe UI', Helvetica, Arial"


@dataclass(frozen=True)
class Picture:
    """An SVG image as a data address, so that nothing in it can act on the page."""

    source: str
    description: str
    wide: bool = False


@dataclass(frozen=True)
class Grid:
    """A table as text. Its first ``labels`` columns name the rows, and the others are numbers."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    omitted: int = 0

    @classmethod
    def of(cls, table: pd.DataFrame, labels: int = 1, most: int = MOST_ROWS) -> "Grid":
        """Show a table, or rows from all through a long one, without its empty columns."""
        text = table.iloc[spread_over(range(len(table)), most)].astype(object).map(readable)
        if "Unit" in text:
            text["Unit"] = text["Unit"].map(typeset)
        filled = (text != "").any().to_numpy()
        text = text.loc[:, filled]
        rows = text.to_numpy().tolist()
        return cls(list(text), rows, int(filled[:labels].sum()), len(table) - len(rows))

    @property
    def common(self) -> list[int]:
        """The label columns with one value throughout. Said once, they leave room for numbers."""
        if self.omitted or not 1 < self.labels < len(self.headers):
            return []
        return [n for n in range(self.labels) if len({row[n] for row in self.rows}) == 1]


@dataclass(frozen=True)
class Block:
    """Remarks, then pictures, then a table: often what one section shows of one model."""

    pictures: list[Picture] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    grid: Grid | None = None
    heading: str = ""


@dataclass(frozen=True)
class Section:
    """A part of the page. ``name`` is its link, and ``guide`` says how to read it.

    If it ``answers`` the page's question, its first remark is set apart as the verdict.
    """

    name: str
    title: str
    blocks: Sequence[Block]
    guide: str = ""
    answers: bool = False


def picture(
    description: str,
    draw: Callable[..., Any],
    *arguments: Any,
    height: float = HEIGHT,
    framed: bool = True,
    wide: bool = False,
    margin: float = 0.8,
    **options: Any,
) -> Picture:
    """Draw one of ``pysbm.plots``. Margins are fixed, since fitting them means drawing twice."""
    left, bottom, right, top = (margin, 0.52, 0.14, 0.3) if framed else (0, 0, 0, 0)
    width = 2 * WIDTH if wide else WIDTH
    box = (left / width, bottom / height, 1 - (left + right) / width, 1 - (bottom + top) / height)
    buffer = io.BytesIO()
    with matplotlib.rc_context(_SVG), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height))
        draw(*arguments, ax=figure.add_axes(box), **options)
        figure.savefig(buffer, format="svg", dpi=160, metadata={"Date": None, "Creator": None})
    svg = buffer.getvalue().replace(b"'DejaVu Sans'", _BROWSER_FONTS)
    return Picture(f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", description, wide)


def margin_for(names: Iterable[str]) -> float:
    """Return the left margin of a picture whose vertical ticks are these names, in inches."""
    return max(0.8, 0.2 + 0.085 * min(max(map(len, names)), LONGEST_TICK))


def panels_of(rows: pd.DataFrame) -> Any:
    """Group rows into pictures: a site each, or a series each where a site has many."""
    crowded = rows.groupby("site")["series"].nunique().max() > MOST_SERIES
    return rows.groupby(["site", "series"] if crowded else ["site"])


def readable(value: Any) -> str:
    """Word a cell: three figures for a number, or all those before its point."""
    if pd.isna(value):
        return ""
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if not pd.api.types.is_number(value):
        return str(value)
    whole = pd.api.types.is_integer(value) or value == 0 or 99.95 <= abs(value) < 1e9
    return (f"{value:z,.0f}" if whole else f"{value:#.3g}").replace("-", "−")


def moments(times: pd.Series) -> pd.Series:
    """Word times in full: to three figures, 2019.5 would be another year."""
    return times.map(lambda time: f"{time:.10g}" if isinstance(time, float) else readable(time))


def percent(share: float) -> str:
    return f"{100 * share:g} %"


def decimals(values: pd.Series, places: int) -> pd.Series:
    return values.map(lambda x: "" if pd.isna(x) else f"{x:z,.{places}f}".replace("-", "−"))


def interval(lower: pd.Series, upper: pd.Series) -> list[str]:
    pairs = zip(lower, upper, strict=True)
    return ["" if pd.isna(low) else f"{readable(low)} to {readable(high)}" for low, high in pairs]


def with_interval(middle: pd.Series, lower: pd.Series, upper: pd.Series) -> list[str]:
    pairs = zip(middle, interval(lower, upper), strict=True)
    return [f"{readable(value)} ({span})" * bool(span) for value, span in pairs]


def spread_over[T](items: Sequence[T], most: int) -> list[T]:
    """Return at most ``most`` items, evenly spaced from the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(place * (len(items) - 1) / max(most - 1, 1))] for place in range(most)]
