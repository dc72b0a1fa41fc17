"""From a CSV file or a workbook to a grid of text, indexed by row number."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from pysbm.errors import DataError, unknown_name
from pysbm.tables.cells import cell_text
from pysbm.tables.problems import listed
from pysbm.tables.sheet import MAX_COLUMNS, MAX_ROWS
from pysbm.tables.table import Table

MAX_BYTES = 2_000_000_000
MAX_WORKBOOK_CELLS = 50_000_000

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# A comma comes last: beside any other separator it is a decimal mark.
_SEPARATORS = "\t;|,"


def read_grid(path: Path, table: Table, role: str, is_name: Callable[[str], bool]) -> pd.DataFrame:
    """Return every cell as stripped text. Rows and columns are numbered from 1.

    Of several sheets, it is the one named after the ``role``, or the only one with an expected
    header, as ``is_name`` tells.
    """
    is_workbook = path.suffix.lower() in _WORKBOOKS
    for option in ("separator", "encoding") if is_workbook else ("sheet",):
        if getattr(table, option) is not None:
            raise DataError(f"{option} does not apply to this kind of file.")
    try:
        _check_bytes(path.stat().st_size)
        grid = (
            _read_workbook(path, table.sheet, role, is_name)
            if is_workbook
            else _read_csv(path, table)
        )
    except FileNotFoundError:
        raise DataError(f"there is no such file ({path}).") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise DataError(f"the file cannot be opened: {error}.") from None
    columns = {n + 1: grid[name].fillna("").str.strip() for n, name in enumerate(grid)}
    return pd.DataFrame(columns).set_axis(pd.RangeIndex(1, len(grid) + 1))


def column_number(letters: str) -> int:
    """Return 1 for A, and 27 for AA."""
    return sum((ord(c) - 64) * 26**power for power, c in enumerate(reversed(letters.upper())))


def column_letters(number: int) -> str:
    rest, last = divmod(number - 1, 26)
    return (column_letters(rest) if rest else "") + chr(65 + last)


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise DataError(f"the file holds over {MAX_BYTES:,} bytes, which is the limit.")


def _read_bytes(path: Path) -> bytes:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [m for m in archive.infolist() if not m.is_dir()]
            members = [m for m in members if not m.filename.startswith("__MACOSX/")]
            if len(members) != 1:
                raise DataError(f"the archive must hold one file, not {len(members)}.")
            _check_bytes(members[0].file_size)
            return archive.read(members[0])
    if path.suffix.lower() not in _OPENERS:
        return path.read_bytes()
    with _OPENERS[path.suffix.lower()](path, "rb") as stream:  # type: ignore[operator]
        # Measured first, so that a file past the limit never fills the memory.
        _check_bytes(stream.seek(MAX_BYTES + 1))
        stream.seek(0)
        return stream.read()


def _read_csv(path: Path, table: Table) -> pd.DataFrame:
    try:
        text = _read_bytes(path).decode(table.encoding or "utf-8-sig")
    except UnicodeError as error:
        raise DataError(
            f"the file is not {table.encoding or 'UTF-8'} text ({error}). Save it as UTF-8, or "
            'give its encoding, such as "cp1252" or "utf-16".'
        ) from None
    except LookupError:
        raise DataError(f"there is no encoding {table.encoding!r}.") from None
    if "\0" in text:
        raise DataError("the file is not text: it holds null bytes. Check its encoding.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_ROWS:
        raise DataError(f"the file has over {MAX_ROWS:,} rows, which is the limit.")
    lines = text[:2_000_000].split("\n", 200)[:200]
    separator = table.separator or _recognise_separator(lines)
    width = max(line.count(separator) for line in lines) + 1
    if width > MAX_COLUMNS:
        raise DataError(f"the file has over {MAX_COLUMNS:,} columns, which is the limit.")
    if not text or text.isspace():
        raise DataError("the file is empty.")
    try:
        # The first line fixes the width, whatever titles follow.
        return pd.read_csv(
            io.BytesIO((separator.join("x" * width) + "\n" + text).encode()),
            sep=r"\s+" if separator == " " else separator,
            header=None,
            dtype="str",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).iloc[1:]
    except pd.errors.ParserError as error:
        if line := re.search(r"in line (\d+)", str(error)):
            raise DataError(f"row {int(line[1]) - 1} has more cells than the header.") from None
        if line := re.search(r"string starting at row (\d+)", str(error)):
            raise DataError(f"row {line[1]} opens a quotation mark that never closes.") from None
        raise DataError(f"the file is not a table: {error}") from None


def _recognise_separator(lines: list[str]) -> str:
    """Return the separator that splits the most lines; a space if none splits many."""
    lines = [line[:100_000] for line in lines if line.strip() and not line.startswith("#")]

    def lines_split(separator: str) -> int:
        return sum(len(next(csv.reader([line], delimiter=separator))) > 1 for line in lines)

    best = max(_SEPARATORS, key=lines_split)
    return best if lines_split(best) else " "


def _read_workbook(
    path: Path, sheet: int | str | None, role: str, is_name: Callable[[str], bool]
) -> pd.DataFrame:
    from python_calamine import CalamineError, CalamineWorkbook

    _check_workbook_size(path)
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names
            sheet_named = partial(book.get_sheet_by_name, load_merged_cells=False)
            if sheet is None:
                tops = {name: sheet_named(name).to_python(nrows=100) for name in names}
                filled = [name for name in names if tops[name]]
                choices = (
                    [name for name in filled if name.strip().lower() == role]
                    or [n for n in filled if any(is_name(cell_text(c)) for r in tops[n] for c in r)]
                    or filled
                )
                if len(choices) > 1:
                    raise DataError(f"the workbook has the sheets {listed(filled)}. Give sheet.")
                sheet = (choices or names)[0]
            elif isinstance(sheet, int) and sheet <= len(names):
                sheet = names[sheet - 1]
            if str(sheet) not in names:
                raise DataError(unknown_name("sheet", str(sheet), names))
            rows = sheet_named(str(sheet)).to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(f"the file cannot be read as a workbook: {error}.") from None
    return pd.DataFrame([[*map(cell_text, row)] for row in rows], dtype="str")


def _check_workbook_size(path: Path) -> None:
    """Look at the declared extent: the reader allocates all of it, and aborts if it cannot."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        _check_bytes(sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as member:
                extent = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', member.read(2000))
            if extent and column_number(extent[1].decode()) * int(extent[2]) > MAX_WORKBOOK_CELLS:
                raise DataError(
                    f"a sheet reaches cell {(extent[1] + extent[2]).decode()}, past the limit of "
                    f"{MAX_WORKBOOK_CELLS:,} cells. Clear stray cells, or save it as CSV."
                )
