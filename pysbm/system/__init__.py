"""The symbolic description of a model. No numerics."""

from pysbm.system.builder import Builder
from pysbm.system.description import System
from pysbm.system.expressions import above, below, column_sum, expm1, log1p, softplus
from pysbm.system.quantities import Driver, Parameter, Prior

__all__ = [
    "Builder",
    "Driver",
    "Parameter",
    "Prior",
    "System",
    "above",
    "below",
    "column_sum",
    "expm1",
    "log1p",
    "softplus",
]
