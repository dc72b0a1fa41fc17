"""`fit`: sample a model, check the result, and try again more carefully if need be."""

import json
import secrets
import sys
import warnings
from dataclasses import asdict, replace
from numbers import Integral, Real
from typing import Literal

import numpy as np
import pymc as pm
import xarray as xr

from pysbm.calibration import modes
from pysbm.calibration.centring import recentred
from pysbm.calibration.density import Density
from pysbm.calibration.groups import adopt, constrained
from pysbm.calibration.nuts import Settings, run_nuts
from pysbm.calibration.recipe import recipe_of
from pysbm.diagnostics import MIN_ESS, Diagnosis, FitWarning, diagnose
from pysbm.errors import FitError, unknown_name
from pysbm.parallel import available_cores

_ADAPTATIONS = ("diag", "draw_diag", "low_rank")
# Beyond this many unknowns, low-rank adaptation takes many times as long and gains little.
_MOST_FOR_LOW_RANK = 200
_MAX_STORED_VALUES = 1_000_000_000


def fit(
    model: pm.Model,
    draws: int | None = None,
    *,
    tune: int | None = None,
    chains: int = 4,
    target_accept: float | None = None,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
    cores: int | None = None,
    attempts: int = 3,
    adaptation: Literal["diag", "draw_diag", "low_rank"] | None = None,
    max_depth: int = 10,
) -> xr.DataTree:
    """Sample the posterior of a model with nutpie's NUTS.

    A run that diverges is repeated with smaller steps, and one whose chains have not mixed is
    repeated at twice the length. Settings that you give are kept throughout.

    Parameters
    ----------
    model
        What a `SoilModel` returns when called on data, or any continuous PyMC model.
    draws
        Draws per chain in the result; longer attempts are thinned to it. By default 1,000, and
        more if the chains need them.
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
        How many chains run at once; by default as many as there are cores.
    attempts
        The most runs to make; 1 never tries again.
    adaptation
        nutpie's mass matrix adaptation. By default ``"low_rank"``; with more than 200 unknowns,
        ``"diag"`` unless that fails to mix.
    max_depth
        The base-2 logarithm of the most steps in a draw.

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
    given = {"draws": draws, "tune": tune, "target_accept": target_accept, "adaptation": adaptation}
    _check_counts(draws=draws, tune=tune, chains=chains, cores=cores)
    _check_counts(attempts=attempts, max_depth=max_depth)
    _check_adaptation(target_accept, adaptation)
    seed = _seed(random_seed)
    density = Density(model)
    settings = Settings(
        draws=int(draws or Settings.draws),
        tune=int(tune or Settings.tune),
        chains=int(chains),
        target_accept=float(target_accept or Settings.target_accept),
        adaptation=adaptation or ("diag" if density.size > _MOST_FOR_LOW_RANK else "low_rank"),
        max_depth=int(max_depth),
        seed=seed,
    )
    _check_size(settings, density)
    cores = int(min(cores or available_cores(), chains))
    frame = modes.after_search(density, seed) if recipe_of(model) else density.frame
    retries: list[str] = []
    result = None
    while True:
        with recentred(model, result) as restore:
            run = run_nuts(density, settings, frame, cores=cores, progressbar=progressbar)
            posterior = restore(constrained(run.points, density.shapes, model))
        run.stats.attrs["retries"] = json.dumps(retries)
        tree = xr.DataTree.from_dict({"posterior": posterior, "sample_stats": run.stats})
        result = adopt(tree, model, random_seed=seed)
        diagnosis = diagnose(result)
        left = attempts - len(retries) - 1
        careful = _more_careful(settings, diagnosis, given, last_chance=left == 1)
        if diagnosis.converged or not left or careful == settings:
            break
        retries.append(" ".join(diagnosis.problems))
        if progressbar:
            print(retries[-1], "Trying again more carefully.", file=sys.stderr)
        settings, frame = careful, modes.after_run(run) or frame

    result.attrs.update(random_seed=seed, settings=json.dumps(asdict(settings)))
    if not diagnosis.converged or diagnosis.failures_after_warmup:
        warnings.warn(str(diagnosis), FitWarning, stacklevel=2)
    elif progressbar:
        print(diagnosis, file=sys.stderr)
    return result


def _more_careful(
    settings: Settings, diagnosis: Diagnosis, given: dict, last_chance: bool
) -> Settings:
    """Return the settings of the next attempt, or the same ones if nothing can be improved."""
    careful = settings
    if diagnosis.diverged and given["target_accept"] is None:
        careful = replace(careful, target_accept=1 - (1 - settings.target_accept) / 5)
    if diagnosis.mixed and not (last_chance and careful != settings):
        return careful
    if given["draws"] is None:
        careful = replace(careful, draws=2 * settings.draws)
    # A result much smaller than this fails the checks by chance, however good its draws are.
    elif settings.chains * settings.draws >= 2.5 * MIN_ESS:
        careful = replace(careful, thin=2 * settings.thin)
    if careful != settings and given["tune"] is None:
        careful = replace(careful, tune=2 * settings.tune)
    if careful != settings and not diagnosis.mixed and given["adaptation"] is None:
        careful = replace(careful, adaptation="low_rank")
    return careful


def _seed(random_seed: int | np.random.Generator | None) -> int:
    if random_seed is None:
        return secrets.randbits(32)
    if isinstance(random_seed, np.random.Generator):
        return int(random_seed.integers(2**32))
    if not isinstance(random_seed, Integral) or not 0 <= random_seed < 2**63:
        raise FitError(
            f"random_seed must be a whole number from 0 to 2**63 - 1, not {random_seed!r}."
        )
    return int(random_seed)


def _check_counts(**counts: int | None) -> None:
    limits = {"chains": 1000, "cores": 100_000, "attempts": 10, "max_depth": 20}
    for name, count in counts.items():
        if count is None and name in ("draws", "tune", "cores"):
            continue
        most = limits.get(name, 10_000_000)
        if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= most:
            raise FitError(f"{name} must be a whole number from 1 to {most:,}, not {count!r}.")


def _check_adaptation(target_accept: float | None, adaptation: str | None) -> None:
    if target_accept is not None and not (
        isinstance(target_accept, Real) and 0 < target_accept < 1
    ):
        raise FitError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    if adaptation is not None and adaptation not in _ADAPTATIONS:
        raise FitError(unknown_name("adaptation", adaptation, _ADAPTATIONS))


def _check_size(settings: Settings, density: Density) -> None:
    observations = len(density.model.coords.get("observation") or ())
    values = settings.chains * settings.draws * (density.size + observations)
    if values > _MAX_STORED_VALUES:
        raise FitError(
            f"{settings.chains} chains of {settings.draws:,} draws of {density.size:,} unknowns and"
            f" {observations:,} observations make {values:,} values; the limit is"
            f" {_MAX_STORED_VALUES:,}. Ask for fewer draws, or aggregate the observations."
        )
