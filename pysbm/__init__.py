"""Bayesian calibration and comparison of soil biogeochemical models."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Resolved on first use, so that ``import pysbm`` and ``pysbm --help`` do not import PyMC.
_HOMES = {
    "Data": "tables",
    "Prior": "system",
    "PysbmError": "errors",
    "SoilModel": "soil_model",
    "Solver": "solvers",
    "Stream": "tables",
    "compare": "comparison",
    "diagnose": "diagnostics",
    "fit": "calibration",
    "fitted": "calibration",
    "load": "calibration",
    "predict": "calibration",
    "prior_predictive": "calibration",
    "save": "calibration",
    "scenario_effect": "calibration",
}
_SUBMODULES = (
    "calibration",
    "comparison",
    "datasets",
    "diagnostics",
    "errors",
    "models",
    "plots",
    "solvers",
    "system",
    "tables",
)
__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"pysbm.{name}")
    if name in _HOMES:
        return getattr(import_module(f"pysbm.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'pysbm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
