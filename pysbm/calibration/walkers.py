"""Metropolis walkers that spend as few runs of the model as they can.

Between two runs, a walker follows a Hamiltonian path on an emulator's posterior. One run then
accepts or rejects the whole trip, so the emulator decides how fast the walkers mix and never what
they sample. All walkers move in step, which makes each sweep one parallel batch of runs.
"""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from pysbm.calibration.billiards import Billiards, Chart
from pysbm.calibration.emulator import Emulator
from pysbm.calibration.runs import Runner, Runs
from pysbm.tables.forcing import Floats

# A long trip forgets its start. Where the emulator is wrong, a walker would wait for ever to have
# one accepted; short trips, and plain steps that ignore the emulator, lead it away.
_PLAIN, _SHORT, _LONG = range(3)
# Where paths need steps this small, plain steps and trips exchange their shares.
_PLAIN_SHARE, _USELESS_STEP = 0.05, 0.002
_LONG_DURATION, _SHORT_ACCEPTANCE = 1.7, 0.45
_MOST_STEPS, _PATH_ACCEPTANCE = 16, 0.8
# The emulator learns less from runs more than this far below the walkers, in log density.
_NEARBY = 10.0
_MOST_VALUES = 10_000_000


class Walkers:
    """Walkers on the prior times the likelihood to a ``power``. Only `learn` changes their moves.

    Parameters
    ----------
    tried
        Runs in the region of the walkers, from which the first emulator is fitted.
    """

    def __init__(
        self, run: Runner, emulator: Emulator, state: Runs, tried: Runs, rng: np.random.Generator
    ) -> None:
        self.run, self.emulator, self.state, self.rng = run, emulator, state, rng
        self.power, self._tried, self._chart = 1.0, [tried], Chart(run.density)
        self._step, self._short, self.long_acceptance = 0.3, 0.25, 0.5
        self._chances: dict[int | str, list[float]] = defaultdict(list)
        wanted = emulator.runs_wanted
        self._memory = max(
            wanted, 4 * len(state), min(12 * wanted, _MOST_VALUES // state.expected.shape[1])
        )

    def learn(self) -> None:
        """Fit the emulator and the metric to recent runs, and tune the trips."""
        runs = Runs.join(self._tried)
        self._tried = [runs := runs[np.isfinite(runs.tempered(1))][-self._memory :]]
        heights = runs.tempered(self.power)
        below = np.maximum(self.state.tempered(self.power).min() - heights, 0)
        weights = 1 / (1 + (np.minimum(below, 1e6) / _NEARBY) ** 4)
        self.emulator.fit(runs.points, runs.expected, weights, self.power)

        self._cloud = runs.points[self.rng.choice(len(runs), len(runs), p=weights / weights.sum())]
        self._blur = 0.05 * _factor(self._cloud, weights.sum())
        self._billiards = Billiards(
            self._chart, _factor(self._chart.places(self._cloud), weights.sum())
        )
        self._tune()

    def _tune(self) -> None:
        mean = {kind: float(np.mean(x)) for kind, x in self._chances.items() if len(x) >= 10}
        self._step *= math.exp(1.5 * (mean.get("path", _PATH_ACCEPTANCE) - _PATH_ACCEPTANCE))
        self._short *= math.exp(1.5 * (mean.get(_SHORT, _SHORT_ACCEPTANCE) - _SHORT_ACCEPTANCE))
        self._step, self._short = min(self._step, 0.9), min(self._short, 0.8)
        self.long_acceptance = mean.get(_LONG, self.long_acceptance)
        for kind in mean:
            del self._chances[kind]

    def sweep(self, age: int = 0) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Offer each walker one move. Return which moved, and whose run failed.

        The runs kept to learn from reach back over about half of ``age`` sweeps. The latest alone
        would show slow walkers only where they have just been.
        """
        state, count = self.state, len(self.state)
        plain = _PLAIN_SHARE if self._step > _USELESS_STEP else 1 - _PLAIN_SHARE
        short = (1 - plain) * (1 - self.long_acceptance) / 2
        kinds = self.rng.choice(3, count, p=[plain, short, 1 - plain - short])
        points, expected_gain = self._stepped(state.points), np.zeros(count)
        if (led := kinds != _PLAIN).any():
            points[led], expected_gain[led] = self._trip(state.points[led], kinds[led] == _LONG)
        rows = np.flatnonzero((points != state.points).any(axis=1))
        moved, failed = np.zeros((2, count), bool)
        if not len(rows):
            return moved, failed
        tried = self.run(points[rows])
        surprise = (
            tried.tempered(self.power) - state[rows].tempered(self.power) - expected_gain[rows]
        )
        chance = np.exp(np.minimum(surprise, 0))
        moved[rows], failed[rows] = self.rng.random(len(rows)) < chance, tried.failed
        source = np.arange(count)
        source[rows] = np.where(moved[rows], count + np.arange(len(rows)), rows)
        self.state = Runs.join([state, tried])[source]

        for kind in (_SHORT, _LONG):
            self._chances[kind] += chance[kinds[rows] == kind].tolist()
        if not age % max(1, age * count // (2 * self._memory)):
            self._tried.append(tried)
        if len(self._tried) * count > 2 * self._memory:
            self._tried = [Runs.join(self._tried)[-self._memory :]]
        return moved, failed

    def _trip(self, start: Floats, is_long: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        """Make a Hamiltonian move on the emulator. Return the ends, and the log density gained."""
        durations = np.where(is_long, _LONG_DURATION, self._short)
        counts = np.minimum(np.ceil(durations / self._step), _MOST_STEPS)
        steps = np.minimum(durations / counts, self._step) * self.rng.uniform(0.8, 1.2, len(start))
        ends, gains, chances = self._billiards.move(
            self.emulator.with_gradients, start, steps, counts.astype(int), self.rng
        )
        self._chances["path"] += chances[is_long].tolist()
        return ends, gains

    def _stepped(self, points: Floats) -> Floats:
        """Step by a share of the way between two recent points (differential evolution)."""
        count, size = points.shape
        one, other = self._cloud[self.rng.integers(len(self._cloud), size=(2, count))]
        blur = self.rng.standard_normal(points.shape) @ self._blur.T
        share = 2.38 / np.sqrt(2 * size) * 10 ** self.rng.uniform(-0.7, 0.1, (count, 1))
        share[self.rng.random(count) < 0.1] = 1  # The whole way can lead to another mode.
        return points + share * (one - other + blur)


def _factor(cloud: Floats, worth: float) -> Floats:
    """Return a square root of the covariance, widened as far as few points make it uncertain."""
    spread = np.atleast_2d(np.cov(cloud.T))
    return np.linalg.cholesky(spread + np.diag(np.diag(spread) * len(spread) / worth**2 + 1e-14))
