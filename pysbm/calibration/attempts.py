"""Sampling with NUTS: run, check the result, and try again more carefully if need be."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from pysbm.calibration import modes
from pysbm.calibration.centring import recentred
from pysbm.calibration.density import Density, Frame
from pysbm.calibration.groups import as_fit, constrained, lengthened
from pysbm.calibration.nuts import run_nuts
from pysbm.calibration.preconditioned import Preconditioned
from pysbm.calibration.recipe import recipe_of
from pysbm.calibration.settings import Job, Settings
from pysbm.diagnostics import Diagnosis, diagnose
from pysbm.errors import FitError

# Beyond this many unknowns, low-rank adaptation takes many times as long and gains little.
_MOST_FOR_LOW_RANK = 200
_ATTEMPTS = 3
# Chains that agree this well are in the posterior, and only too short.
_NEAR_MISS = 1.05
_PRECONDITIONED = {
    "precondition": True,
    "draws": 500,
    "tune": 150,
    "target_accept": 0.8,
    "adaptation": "diag",
}


class _Plain:
    """Runs of NUTS that learn their mass matrix, each with effects recentred to suit the last."""

    def __init__(self, density: Density, job: Job) -> None:
        self._density, self._job, self._frame = density, job, _first_frame(density, job)
        self._last: xr.DataTree | None = None

    def fit(self, settings: Settings) -> xr.DataTree:
        density, job = self._density, self._job
        with recentred(density.model, self._last) as restore:
            cores = min(job.cores, job.chains)
            run = run_nuts(density, settings, self._frame, cores=cores, progressbar=job.progressbar)
            posterior = restore(constrained(run.points, density.shapes, density.model))
        self._frame = modes.after_run(run) or self._frame
        self._last = as_fit(run, density, settings, posterior)
        return self._last


def sample(density: Density, job: Job, retries: Sequence[str] = ()) -> xr.DataTree:
    """Return the first attempt that converges, or else the last.

    ``retries`` says why any attempts by another method fell short.
    """
    is_small = density.size <= _MOST_FOR_LOW_RANK
    sampler: _Plain | Preconditioned
    if job.given.get("precondition", density.is_costly and is_small):
        sampler, settings = Preconditioned(density, job), job.settings(**_PRECONDITIONED)
    else:
        sampler = _Plain(density, job)
        settings = job.settings(adaptation="low_rank" if is_small else "diag")
    most = job.given.get("attempts", _ATTEMPTS + len(retries))
    result = sampler.fit(settings)
    while True:
        result["sample_stats"].attrs["retries"] = json.dumps(retries)
        diagnosis, left = diagnose(result), most - len(retries) - 1
        careful = _more_careful(settings, diagnosis, job.given, last_chance=left == 1)
        if diagnosis.converged or left < 1 or careful == settings:
            return result
        retries = [*retries, " ".join(diagnosis.problems)]
        is_near = diagnosis.max_rhat <= _NEAR_MISS and not diagnosis.diverged
        if is_near and careful.draws > settings.draws:
            job.say(f"{retries[-1]} Drawing as many again.")
            settings = replace(careful, tune=settings.tune)
            more = replace(settings, draws=diagnosis.draws, seed=job.seed + len(retries))
            result = lengthened(result, sampler.fit(more), settings)
        else:
            job.say(f"{retries[-1]} Trying again more carefully.")
            result = sampler.fit(settings := careful)


def _first_frame(density: Density, job: Job) -> Frame:
    if job.start is not None:
        if "starts" in job.given:
            raise FitError("starts has no effect on plain NUTS that is given a start.")
        spread = np.sqrt(job.start.var(axis=1).mean(axis=0))
        first, *others = job.start[:, -1]
        return Frame(first, np.where(spread > 0, spread, 1.0), tuple(others))
    if "starts" in job.given or recipe_of(density.model):
        return modes.after_search(density, job.seed, job.given.get("starts"))
    return density.frame


def _more_careful(
    settings: Settings, diagnosis: Diagnosis, given: Mapping, last_chance: bool
) -> Settings:
    """Return the settings of the next attempt, or the same ones if nothing can be improved."""
    careful = settings
    if diagnosis.diverged and "target_accept" not in given:
        careful = replace(careful, target_accept=1 - (1 - settings.target_accept) / 5)
    if diagnosis.mixed and not (last_chance and careful != settings):
        return careful
    if "draws" not in given:
        careful = replace(careful, draws=2 * settings.draws)
    elif settings.can_converge:
        careful = replace(careful, thin=2 * settings.thin)
    if careful != settings and "tune" not in given:
        careful = replace(careful, tune=2 * settings.tune)
    if careful != settings and not diagnosis.mixed and "adaptation" not in given:
        careful = replace(careful, adaptation="low_rank")
    return careful
