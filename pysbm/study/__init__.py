"""A study file in, a results folder out."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that copying a bundled study does not import PyMC.
_HOMES = {
    "Results": "running",
    "Study": "reading",
    "bundled": "locations",
    "new": "locations",
    "predict": "predicting",
    "read": "reading",
    "run": "running",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
