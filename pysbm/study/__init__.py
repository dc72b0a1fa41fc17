"""A study file in, a results folder out."""

import lazy_loader

from pysbm.caches import explained as _explained

# Resolved on first use, so that copying a bundled study does not import PyMC.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "kinds": ["kind_of", "runner_of"],
        "locations": ["bundled", "locate", "new"],
        "predicting": ["predict"],
        "prior_checks": ["check_priors"],
        "reading": ["Study", "read"],
        "running": ["Results", "run"],
    },
)
__getattr__ = _explained()(__getattr__)
