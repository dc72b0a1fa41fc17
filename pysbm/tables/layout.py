"""Finding the table within a grid of cells: its range, its header and its rows."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from pysbm.errors import DataError
from pysbm.tables.cells import MISSING
from pysbm.tables.files import column_letters, column_number
from pysbm.tables.problems import folded
from pysbm.tables.table import Table

UNNAMED = "column "
_ROWS_SEARCHED = 100
_NUMBER_OR_DATE = re.compile(r"[-+−]?[.,]?\d[-+−\d.,:/ eET]*")


def find_table(grid: pd.DataFrame, table: Table, is_name: Callable[[str], bool]) -> pd.DataFrame:
    """Return the rows under the header. ``is_name`` tells the headers that are expected."""
    top, left, bottom, right = _range(table.cells)
    grid = grid.loc[:, left:right]
    body = _without_blanks(grid.loc[top:bottom])
    if body.empty:
        raise DataError(f"there is nothing in {table.cells or 'the file'}.")
    if isinstance(table.header, list):
        names = [*table.header, *[""] * grid.shape[1]][: grid.shape[1]]
    else:
        row = table.header or _header_row(body, is_name)
        if row not in grid.index:
            raise DataError(f"there is no row {row} to take the header from.")
        names = [" ".join(cell.split()) for cell in grid.loc[row]]
        body = body.loc[row + 1 :]
        # Files that were joined end to end repeat their header.
        first = next((n for n, name in enumerate(names) if name), 0)
        repeats = body[body.iloc[:, first] == names[first]]
        body = body.drop(repeats.index[(repeats == grid.loc[row]).all(axis=1)])
        _refuse_units(body, table, row)
    if body.empty:
        raise DataError("there are no rows under the header.")
    last_named = max((n for n, name in enumerate(names) if name), default=-1)
    columns: dict[str, pd.Series] = {}
    for position, (name, number) in enumerate(zip(names, grid.columns, strict=True)):
        if name in columns:
            if not columns[name].equals(body[number]):
                raise DataError(f"two columns are named {name!r}. Give cells or header.")
        elif name:
            columns[name] = body[number]
        elif (filled := body[number] != "").any():
            name = UNNAMED + column_letters(number)
            if any(name in sources for sources in table.columns.values()):
                columns[name] = body[number]
            elif position > last_named:
                raise DataError(
                    f"row {filled.idxmax()} has a cell beyond the header, in {name}. "
                    "Look for a stray separator, or give cells."
                )
    return pd.DataFrame(columns)


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the column with that name, or else the only one that has it in another case."""
    columns = list(columns)
    if name in columns:
        return name
    alike = [column for column in columns if folded(column) == folded(name)]
    return alike[0] if len(alike) == 1 else None


def _refuse_units(body: pd.DataFrame, table: Table, header: int) -> None:
    """Name rows of units under the header once, where each of their cells would be refused."""
    if table.keep or table.drop or body.empty:
        return
    top = body.iloc[:_ROWS_SEARCHED].to_numpy()
    is_data = np.vectorize(lambda cell: bool(_NUMBER_OR_DATE.fullmatch(cell)))(top)
    first = is_data.any(axis=1).argmax()
    over_numbers = top[:first, is_data[first]]
    if (~np.isin(over_numbers, [*MISSING, *table.missing])).sum() > 1:
        span = re.sub(r"^([A-Z]*)\d*", rf"\g<1>{body.index[first]}", (table.cells or ":").upper())
        raise DataError(
            f"row {body.index[0]}, under the header, holds no number or date. If it holds units, "
            f'skip it with header = {header} and cells = "{span}".'
        )


def _range(cells: str | None) -> tuple[int | None, int | None, int | None, int | None]:
    if cells is None:
        return None, None, None, None
    parts = re.fullmatch(r"([A-Z]{0,3})(\d*):([A-Z]{0,3})(\d*)", cells.upper().replace("$", ""))
    if parts is None:
        raise DataError(f"cells is {cells!r}. Write a range like 'B5:E13', 'B5:E' or '5:13'.")
    left, right = (column_number(letters) or None for letters in (parts[1], parts[3]))
    top, bottom = (int(digits) if digits else None for digits in (parts[2], parts[4]))
    return top, left, bottom, right


def _without_blanks(grid: pd.DataFrame) -> pd.DataFrame:
    """Leave out empty rows, and comments that begin with ``#``."""
    if grid.empty:
        return grid
    filled = np.sum([(grid[number] != "").to_numpy() for number in grid], axis=0)
    first = grid.iloc[:, 0]
    comment = first.str.startswith(("#", "```")) & (
        (filled == 1) | (first.str.startswith("# ") & (filled < np.median(filled)))
    )
    return grid[(filled > 0) & ~comment]


def _header_row(grid: pd.DataFrame, is_name: Callable[[str], bool]) -> int:
    """Return the first row with the most expected names; failing any, the first full row."""
    top = grid.iloc[:_ROWS_SEARCHED]
    rows = {
        n: [cell for cell in row if cell] for n, row in zip(top.index, top.to_numpy(), strict=True)
    }
    usual = np.median([len(cells) for cells in rows.values()])
    full = [number for number, cells in rows.items() if len(cells) > usual / 2]

    def likeness(number: int) -> tuple[int, bool]:
        names = sum(map(is_name, rows[number]))
        return names, names > 0 and not any(cell[0].isdigit() for cell in rows[number])

    return int(max(full, key=likeness))
