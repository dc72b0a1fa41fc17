"""Applying the options of a ``Table``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pysbm.errors import DataError
from pysbm.tables.sheet import Sheet
from pysbm.tables.table import Table
from pysbm.tables.tidy import standard_name


def frame_sheet(frame: pd.DataFrame, source: str) -> Sheet:
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index()
    return Sheet(frame.rename(columns=lambda name: standard_name(str(name))), source)


def read_table(table: Table, role: str) -> list[Sheet]:
    if beyond := table.model_fields_set - {"path", "constants", "units", "rows"}:
        raise DataError(f"{role}: cannot read {sorted(beyond)}.")
    frames = [pd.read_csv(path, dtype=str) for path in table.files()]
    frames = frames or [
        pd.DataFrame(
            [_by_layer(row) for row in table.rows or [{}]], index=range(len(table.rows) or 1)
        )
    ]
    return [
        Sheet(frame_sheet(f.assign(**_by_layer(table.constants)), role).frame, role, table.units)
        for f in frames
    ]


def _by_layer(row: Mapping[str, Any]) -> dict[str, Any]:
    cells = {}
    for name, value in row.items():
        if np.ndim(value):
            cells |= {f"{name}_{layer + 1}": cell for layer, cell in enumerate(value)}
        else:
            cells[name] = value
    return cells
