"""From a symbolic system to numbers and their gradients."""

import lazy_loader

# Resolved on first use, so that defining or printing a model does not import Numba.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "failures": ["Failures", "watch_failures"],
        "runs": ["Results", "Run", "Start", "Varying"],
        "settings": ["METHODS", "Solver"],
        "simulator": ["SystemSimulator"],
    },
)
