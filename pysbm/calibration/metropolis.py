"""Fitting with one run of the model for each draw, and no gradient of it."""

import json
import math
from dataclasses import replace

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from pysbm.calibration import modes
from pysbm.calibration.density import Density
from pysbm.calibration.groups import Chains, as_fit
from pysbm.calibration.runs import Runs
from pysbm.calibration.settings import Job, Settings
from pysbm.calibration.walkers import Walkers
from pysbm.calibration.warm_up import warmed_up
from pysbm.diagnostics import MIN_ESS, diagnose
from pysbm.solvers import watch_failures

_ATTEMPTS, _GROWTH_PER_ATTEMPT = 4, 4
_FEWEST_RUNS, _RUNS_PER_UNKNOWN = 1600, 130
# R-hat stays under 1.01 for every parameter only at about twice the least ESS.
_AIM, _GROWTH = 2 * MIN_ESS, (1.25, 2.5)
# The walkers learn whenever their paths have grown by this share, and by this many runs.
_LESSON_SHARE, _LESSON_RUNS = 0.15, 800


class _Paths:
    """The walkers' states after every ``every``-th sweep, of which a bounded number are kept.

    ``sweeps`` counts all that were made. ``accepted`` has a share for each that is not warm-up.
    """

    def __init__(self, walkers: Walkers, most: int) -> None:
        self.walkers, self._most = walkers, most
        self.sweeps, self.every, self._next_lesson = 0, 1, 0.0
        self.accepted: list[float] = []
        self._states: list[Runs] = []
        self._failed: list[np.ndarray] = []

    @property
    def dropped(self) -> int:
        return self.sweeps - len(self.accepted)

    def extend(self, sweeps: int) -> None:
        """Go on until the paths after warm-up are so long."""
        while len(self.accepted) < sweeps:
            while sweeps > 2 * self._most * self.every and not len(self._states) % 2:
                self._states = self._states[1::2]
                self._failed = list(map(np.logical_or, self._failed[::2], self._failed[1::2]))
                self.every *= 2
            self._failed.append(np.any([self._sweep() for _ in range(self.every)], axis=0))
            self._states.append(self.walkers.state)

    def _sweep(self) -> np.ndarray:
        if self.sweeps >= self._next_lesson:
            self.walkers.learn()
            wait = max(_LESSON_SHARE * self.sweeps, _LESSON_RUNS / len(self.walkers.state))
            self._next_lesson = self.sweeps + wait
        moved, failed = self.walkers.sweep(self.sweeps)
        self.sweeps += 1
        self.accepted.append(moved.mean())
        return failed

    def drop_slow_start(self) -> None:
        """Count the earlier half as warm-up, if the later half alone is worth more than both."""
        from arviz_stats.base import array_stats

        points, half = np.array([state.points for state in self._states]).T, len(self._states) // 2
        if array_stats.ess(points[..., half:]).min() > array_stats.ess(points).min():
            del self._states[:half], self._failed[:half], self.accepted[: half * self.every]

    def draws(self, chains: int, draws: int) -> tuple[Runs, np.ndarray]:
        """Return evenly spaced draws. A chain is the paths of its walkers, end to end."""
        every = Runs.join(self._states)
        rows = np.arange(len(every)).reshape(len(self._states), -1).T.reshape(chains, -1)
        places = np.arange(draws) * rows.shape[1] // draws
        failed = np.logical_or.reduceat(np.concatenate(self._failed)[rows], places, axis=1)
        return every[rows[:, places].ravel()], failed


def sample(density: Density, job: Job) -> xr.DataTree:
    """Sample until the chains have mixed, or the attempts allow no more."""
    runs = max(_FEWEST_RUNS, _RUNS_PER_UNKNOWN * density.size)
    length = job.given.get("draws", math.ceil(runs / job.chains))
    most = job.given.get("draws", Settings.draws)
    longest = length * _GROWTH_PER_ATTEMPT ** (job.given.get("attempts", _ATTEMPTS) - 1)
    failures = watch_failures([density.logp])
    with threadpool_limits(1):
        with failures:
            walkers, found = warmed_up(density, job)
        each = len(walkers.state) // job.chains
        paths = _Paths(walkers, math.ceil(most / each))
        while True:
            with failures:
                paths.extend(math.ceil(length / each))
            draws = min(length, most)
            kept, failed = paths.draws(job.chains, draws)
            note = (
                f"The model was solved at {density.evaluations:,} points, and"
                f" {np.mean(paths.accepted):.0%} of the moves after warm-up were accepted."
            )
            run = Chains.of(
                kept.points.reshape(job.chains, draws, -1),
                {"logp": kept.tempered(1).reshape(failed.shape), "solver_failed": failed},
                simulations=density.evaluations,
                solver_failures=failures.count,
                failure_details=modes.failure_details(failures),
                modes=modes.as_json(found, density) if found else "{}",
                notes=json.dumps([note]),
            )
            settings = replace(job.settings(method="metropolis"), draws=draws, thin=length // draws)
            result = as_fit(run, density, settings, solved=walkers.run.by_name(kept))
            diagnosis = diagnose(result)
            is_hopeless = "draws" in job.given and not settings.can_converge
            if diagnosis.converged or is_hopeless or paths.sweeps * each >= longest:
                return result
            if 1.5 * paths.sweeps * each <= longest:
                paths.drop_slow_start()
            growth = np.clip(_AIM / np.fmax(diagnosis.min_ess, 1), *_GROWTH)
            length = min(math.ceil(length * growth), longest - paths.dropped * each)
            job.say(f"{' '.join(diagnosis.problems)} Running on to {job.chains * length:,} moves.")
