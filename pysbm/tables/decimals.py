"""Decimal commas and thousands separators."""

from collections.abc import Iterable

import pandas as pd

from pysbm.errors import DataError, Problems
from pysbm.tables.cells import refuse

_SPACES = "[ '\u00a0\u202f\u2009’]"
_SIGN = "[-+−]?"


def with_decimal_points(
    frame: pd.DataFrame, names: Iterable[str], decimal: str | None
) -> pd.DataFrame:
    """Rewrite the numbers in these columns plainly. Without ``decimal``, the cells must tell."""
    columns = {n: frame[n] for n in names if isinstance(frame[n].dtype, pd.StringDtype)}
    marks = f",|{_SPACES}" + r"|\." * (decimal == ",")
    if not any(column.str.contains(marks).any() for column in columns.values()):
        return frame
    if decimal is None:
        seen = {m for m in ",." if any(_surely_decimal(c, m).any() for c in columns.values())}
        problems = Problems(DataError)
        for column in columns.values():
            # Where both marks are in use, or neither is sure, 1,234 could be either.
            for mark in {"": ",", ".": "", ",": ".", ",.": ",."}["".join(sorted(seen))]:
                with problems.noted(cause="numbers"):
                    refuse(
                        column,
                        _could_be_thousands(column, mark),
                        "could have a decimal mark or a thousands separator. "
                        'Give decimal = "," or ".".',
                    )
        problems.raise_all()
        decimal = "," if "," in seen else "."
    return frame.assign(**{name: _plain(column, decimal) for name, column in columns.items()})


def _could_be_thousands(column: pd.Series, mark: str) -> pd.Series:
    return column.str.fullmatch(rf"{_SIGN}[1-9]\d{{0,2}}[{mark}]\d{{3}}")


def _surely_decimal(column: pd.Series, mark: str) -> pd.Series:
    return column.str.fullmatch(_number(mark, fraction="")) & ~_could_be_thousands(column, mark)


def _number(mark: str, fraction: str = "?") -> str:
    thousands = f"(?:[{',.'.replace(mark, '')}]|{_SPACES})"
    whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
    return rf"{_SIGN}{whole}(?:[{mark}]\d+){fraction}(?:[eE][-+]?\d+)?"


def _plain(column: pd.Series, mark: str) -> pd.Series:
    digits = column.str.replace(f"[{',.'.replace(mark, '')}]|{_SPACES}", "", regex=True)
    return digits.str.replace(mark, ".").where(column.str.fullmatch(_number(mark)), column)
