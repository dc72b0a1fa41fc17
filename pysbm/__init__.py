"""Bayesian calibration and comparison of soil biogeochemical models."""

import lazy_loader

from pysbm.caches import explained as _explained

__version__ = "0.1.0"

# Resolved on first use, so that ``import pysbm`` and ``pysbm --help`` do not import PyMC.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=[
        "benchmarking",
        "calibration",
        "comparison",
        "datasets",
        "diagnostics",
        "errors",
        "mapping",
        "models",
        "outside",
        "plots",
        "profiles",
        "skill",
        "solvers",
        "study",
        "system",
        "tables",
    ],
    submod_attrs={
        "calibration": [
            "fit",
            "fitted",
            "load",
            "predict",
            "prior_predictive",
            "resample",
            "save",
            "scenario_effect",
        ],
        "comparison": [
            "ages",
            "annual_budgets",
            "compare",
            "cross_validate",
            "evidence",
            "identifiability",
            "leave_one_year_out",
            "mismatch",
            "model_probabilities",
            "summarise_ages",
        ],
        "diagnostics": ["diagnose"],
        "errors": ["PysbmError"],
        "outside_model": ["OutsideModel"],
        "parallel": ["on_cluster"],
        "soil_model": ["SoilModel"],
        "solvers": ["Solver"],
        "system": ["Prior"],
        "tables": ["Data", "Stream"],
    },
)
__getattr__ = _explained()(__getattr__)
