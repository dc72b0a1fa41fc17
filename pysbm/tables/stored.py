"""Tidy tables as JSON data, exactly and compactly."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pysbm.tables.sheet import Sheet

_TYPES = {"f": "<f8", "i": "<i8", "M": "<M8[us]"}


def sheet_to_dict(sheet: Sheet) -> dict[str, Any]:
    return {
        "source": sheet.source,
        "units": dict(sheet.units),
        "notes": list(sheet.notes),
        "unreadable": dict(sheet.unreadable),
        "rows": len(sheet.frame),
        # A list, so that the order survives sorted keys.
        "columns": [{"name": name, **_pack(column)} for name, column in sheet.frame.items()],
    }


def sheet_from_dict(stored: Mapping[str, Any]) -> Sheet:
    frame = pd.DataFrame({c["name"]: _unpack(c, stored["rows"]) for c in stored["columns"]})
    return Sheet(
        frame,
        stored["source"],
        stored["units"],
        tuple(stored["notes"]),
        stored["unreadable"],
    )


def _pack(column: pd.Series) -> dict[str, Any]:
    kind = column.dtype.kind
    if kind not in _TYPES:
        codes, labels = pd.factorize(column)
        return {"labels": labels.tolist(), **_pack(pd.Series(codes))}
    # Bytes of equal significance lie together, where they compress well.
    planes = np.ascontiguousarray(column, _TYPES[kind]).view(np.uint8).reshape(-1, 8).T
    return {"kind": kind, "data": base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()}


def _unpack(stored: Mapping[str, Any], rows: int) -> Any:
    raw = zlib.decompressobj().decompress(base64.b64decode(stored["data"]), 8 * rows + 1)
    planes = np.frombuffer(raw, np.uint8).reshape(8, rows)
    values = planes.T.copy().view(_TYPES[stored["kind"]]).ravel()
    if "labels" in stored:
        return pd.array(stored["labels"], dtype="str").take(values, allow_fill=True)
    return values
