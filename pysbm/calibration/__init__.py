"""From a simulator and data to a PyMC model, a fit and its predictions."""

from importlib import import_module
from typing import Any

# Resolved on first use, so that loading a fit or reading a prior does not import PyMC.
_HOMES = {
    "Recipe": "recipe",
    "Simulator": "simulator",
    "adopt": "groups",
    "atomic_write": "storage",
    "build_model": "recipe",
    "complete": "results",
    "fit": "sampling",
    "fitted": "results",
    "load": "storage",
    "pointwise_log_likelihood": "results",
    "predict": "prediction",
    "prior_predictive": "results",
    "recipe_of": "recipe",
    "residual_variance": "results",
    "save": "storage",
    "scenario_effect": "prediction",
    "summarise": "prediction",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
