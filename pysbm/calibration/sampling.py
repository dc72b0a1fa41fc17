"""`fit`: choose a method, run it, and say whether the result can be trusted."""

import json
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pymc as pm
import xarray as xr

from pysbm import outside
from pysbm.calibration import attempts, laplace, metropolis, stages
from pysbm.calibration.density import Density
from pysbm.calibration.recipe import required_recipe
from pysbm.calibration.settings import Job, Settings, checked, checked_seed, unused
from pysbm.diagnostics import FitWarning, diagnose
from pysbm.errors import FitError
from pysbm.parallel import available_cores

_METHODS = {
    "nuts": attempts.sample,
    "laplace": laplace.approximate,
    "metropolis": metropolis.sample,
}
# An emulator of more unknowns has too many terms to learn.
_MOST_TO_EMULATE = 45
_MAX_STORED_VALUES = 1_000_000_000


def fit(
    model: pm.Model,
    draws: int | None = None,
    *,
    method: Literal["nuts", "laplace", "metropolis"] | None = None,
    tune: int | None = None,
    chains: int = 4,
    target_accept: float | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    cores: int | None = None,
    start: xr.DataTree | None = None,
    starts: int | None = None,
    attempts: int | None = None,
    precondition: bool | None = None,
    adaptation: Literal["diag", "draw_diag", "low_rank"] | None = None,
    max_depth: int | None = None,
) -> xr.DataTree:
    """Draw from the posterior of a model.

    A run that diverges is repeated with smaller steps, and one whose chains have not mixed is
    made longer. Settings that you give are kept throughout. The coefficients of ARMA errors are
    first fitted to the residuals of a fit with independent errors, and then held fixed.

    Parameters
    ----------
    model
        What a `SoilModel` returns when called on data, or any continuous PyMC model.
    draws
        Draws per chain in the result; longer attempts are thinned to it. By default 1,000, or
        fewer for a costly model, and more if NUTS needs them.
    method
        ``"nuts"`` is nutpie's NUTS, and the usual default. ``"metropolis"`` solves the model once
        for each move, with no gradient; it is the default for an outside simulator, and for a
        costly model with few unknowns. ``"laplace"`` draws around the modes, and corrects the
        draws by importance weights. Where those fail it goes on to NUTS, unless the model is
        costly or fewer than 1,000 draws are wanted in all; the result then says that it is rough.
    tune
        Warm-up draws per chain, which are discarded. By default 400 at first.
    target_accept
        Higher values give smaller steps and fewer divergences. By default 0.9 at first.
    random_seed
        The same seed gives the same draws, whatever the core count or the state of the compile
        cache. Without one, a seed is drawn and recorded.
    progressbar
        Whether to show progress and print the diagnosis. Trouble is a `FitWarning` either way.
    cores
        How many chains or simulations run at once; by default as many as there are cores.
    start
        An earlier fit with the same free variables, from whose draws this one sets out.
    starts
        How many scattered points the search for modes climbs from.
    attempts
        The most runs of NUTS, by default 3; 1 never tries again. Metropolis has 4 by default, and
        each lets it run four times as long. Laplace with 1 never goes on to NUTS.
    precondition
        Whether NUTS starts at the modes, in coordinates that a normal approximation whitens.
        By default it does for a model that is costly to solve.
    adaptation
        nutpie's mass matrix adaptation. By default ``"low_rank"``; with more than 200 unknowns,
        ``"diag"`` unless that fails to mix.
    max_depth
        The base-2 logarithm of the most steps in a draw; by default 10.

    Returns
    -------
    DataTree
        The usual ArviZ groups, with ``log_likelihood``. ``attrs["settings"]`` holds, as JSON,
        the settings of the run that was kept, and ``attrs["random_seed"]`` the seed.

    Examples
    --------
    >>> fit(awb(pysbm.datasets.warming()), random_seed=1)  # doctest: +SKIP
    """
    if not isinstance(model, pm.Model):
        raise FitError(
            f"fit needs a PyMC model, not a {type(model).__name__}. A soil model gives one when"
            " called on data, as in fit(awb(data))."
        )
    given = checked(
        chains,
        draws=draws,
        tune=tune,
        target_accept=target_accept,
        cores=cores,
        starts=starts,
        attempts=attempts,
        precondition=precondition,
        adaptation=adaptation,
        max_depth=max_depth,
    )
    seed = checked_seed(random_seed)
    _require_used("nuts" if method is None else method, given)
    density = Density(stages.first_stage(model))
    _require_used(chosen := method or _usual_method(density, given), given)
    _check_size(chains, given.get("draws", Settings.draws), density)
    points = None if start is None else density.points_of(start)
    job = Job(given, int(chains), seed, given.get("cores", available_cores()), progressbar, points)
    with outside.using(given.get("cores")) as tally:
        if density.model is not model:
            density = Density(stages.second_stage(density, job))
        result = _METHODS[chosen](density, job)
    if tally.count:
        result["sample_stats"].attrs.update(
            solver_failures=tally.count, failure_details=tally.describe()
        )
    if density.model is not model:
        add_note(result, stages.described(required_recipe(density.model)))
    announce(result, progressbar)
    return result


def _usual_method(density: Density, given: Mapping[str, Any]) -> Any:
    is_emulated = density.is_costly and density.size <= _MOST_TO_EMULATE
    if not density.differentiable or (is_emulated and not unused("metropolis", given)):
        return "metropolis"
    return "nuts"


def _require_used(method: str, given: Mapping[str, Any]) -> None:
    if idle := unused(method, given):
        raise FitError(f"{idle[0]} has no effect on method={method!r}. Leave it out.")


def announce(result: xr.DataTree, progressbar: bool) -> None:
    """Warn the caller's caller of a fit that cannot be trusted, or else print its diagnosis."""
    diagnosis = diagnose(result)
    if not diagnosis.converged or diagnosis.failures_after_warmup:
        warnings.warn(str(diagnosis), FitWarning, stacklevel=3)
    elif progressbar:
        print(diagnosis, file=sys.stderr)


def add_note(result: xr.DataTree, note: str) -> None:
    attrs = result["sample_stats"].attrs
    attrs["notes"] = json.dumps([*json.loads(attrs.get("notes", "[]")), note])


def _check_size(chains: int, draws: int, density: Density) -> None:
    observations = len(density.model.coords.get("observation") or ())
    values = int(chains) * draws * (density.size + observations)
    if values > _MAX_STORED_VALUES:
        raise FitError(
            f"{chains} chains of {draws:,} draws of {density.size:,} unknowns and"
            f" {observations:,} observations make {values:,} values; the limit is"
            f" {_MAX_STORED_VALUES:,}. Ask for fewer draws, or aggregate the observations."
        )
