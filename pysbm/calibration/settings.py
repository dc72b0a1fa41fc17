"""The settings of a fit: checking those given, recording those used, and repeating them."""

import json
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from pysbm.diagnostics import MIN_ESS
from pysbm.errors import FitError, unknown_name
from pysbm.tables.forcing import Floats

_ADAPTATIONS = ("diag", "draw_diag", "low_rank")
_MOST = {"chains": 1000, "cores": 100_000, "attempts": 10, "max_depth": 20, "starts": 1000}
_COUNTS = ("draws", "tune", *_MOST)
# What each method takes, beyond the draws, chains, cores, seed and start.
METHODS = {
    "nuts": (
        "tune",
        "target_accept",
        "attempts",
        "adaptation",
        "max_depth",
        "precondition",
        "starts",
    ),
    "laplace": ("attempts", "starts"),
    "metropolis": ("attempts", "starts"),
}


@dataclass(frozen=True)
class Settings:
    """What decides the draws of one run. Every ``thin``-th of ``draws * thin`` draws is kept."""

    draws: int = 1000
    tune: int = 400
    chains: int = 4
    target_accept: float = 0.9
    adaptation: str = "low_rank"
    max_depth: int = 10
    seed: int = 0
    thin: int = 1
    method: str = "nuts"
    precondition: bool = False

    @property
    def can_converge(self) -> bool:
        """A result much smaller than this fails the checks by chance, however good its draws."""
        return self.chains * self.draws >= 2.5 * MIN_ESS


@dataclass(frozen=True)
class Job:
    """What a method is asked to do.

    Attributes
    ----------
    given
        The settings that the user gave, which never change.
    start
        The points of an earlier fit, by chain and draw.
    """

    given: Mapping[str, Any]
    chains: int
    seed: int
    cores: int
    progressbar: bool = False
    start: Floats | None = None

    def settings(self, **defaults: Any) -> Settings:
        """Return the settings given, or else these, or else the usual ones."""
        given = {name: value for name, value in self.given.items() if hasattr(Settings, name)}
        return Settings(**defaults | given, chains=self.chains, seed=self.seed)

    def say(self, text: str) -> None:
        if self.progressbar:
            print(text, file=sys.stderr)


def options_of(fit: xr.DataTree) -> dict[str, Any]:
    """Return the arguments with which `fit` repeats a fit's method and size on another model."""
    used = Settings(**json.loads(fit.attrs.get("settings", "{}")))
    tuning = ("target_accept", "max_depth", "precondition") if used.method == "nuts" else ()
    options = {name: getattr(used, name) for name in ("method", "chains", "draws", *tuning)}
    is_rough = used.method == "laplace" and not fit["sample_stats"].attrs.get("exact", True)
    return options | ({"attempts": 1} if is_rough else {})


def checked(chains: int, **settings: Any) -> dict[str, Any]:
    """Return the settings that were given, as plain values."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name, count in {**given, "chains": chains}.items():
        most = _MOST.get(name, 10_000_000)
        is_whole = isinstance(count, Integral) and not isinstance(count, bool)
        if name in _COUNTS and not (is_whole and 1 <= count <= most):
            raise FitError(f"{name} must be a whole number from 1 to {most:,}, not {count!r}.")
    target_accept = given.get("target_accept", 0.5)
    if not (isinstance(target_accept, Real) and 0 < float(target_accept) < 1):
        raise FitError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    if given.get("adaptation", "diag") not in _ADAPTATIONS:
        raise FitError(unknown_name("adaptation", given["adaptation"], _ADAPTATIONS))
    if not isinstance(given.get("precondition", True), bool):
        raise FitError(f"precondition is true or false, not {given['precondition']!r}.")
    return {name: v.item() if isinstance(v, np.generic) else v for name, v in given.items()}


def unused(method: str, given: Mapping[str, Any]) -> list[str]:
    """Return the settings that a method would ignore."""
    if method not in METHODS:
        raise FitError(unknown_name("method", method, METHODS))
    return sorted(given.keys() - {"draws", "cores", *METHODS[method]})


def checked_seed(random_seed: int | np.random.Generator | None) -> int:
    if random_seed is None:
        return secrets.randbits(32)
    if isinstance(random_seed, np.random.Generator):
        return int(random_seed.integers(2**32))
    if not isinstance(random_seed, Integral) or not 0 <= random_seed < 2**63:
        raise FitError(
            f"random_seed must be a whole number from 0 to 2**63 - 1, not {random_seed!r}."
        )
    return int(random_seed)
