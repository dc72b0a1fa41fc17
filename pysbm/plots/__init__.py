"""Pictures of fits, predictions and model definitions.

Each function draws on ``ax``, or on a new pyplot figure, and returns the axes.
"""

from pysbm.plots.diagram import flow_diagram
from pysbm.plots.posterior import prior_posterior, ranks, varying
from pysbm.plots.scores import comparison, sweep
from pysbm.plots.series import fitted, observed_predicted, prediction

__all__ = [
    "comparison",
    "fitted",
    "flow_diagram",
    "observed_predicted",
    "prediction",
    "prior_posterior",
    "ranks",
    "sweep",
    "varying",
]
