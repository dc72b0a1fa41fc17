"""Fit the weights of the stride in `pysbm.solvers.steppers.explicit`, and measure its errors.

    python benchmarks/stride_weights.py

Eight conditions make the method one of fourth order. Its other freedom goes to the least squared
error on simulated systems that relax after a jump. None of them is a soil model. The optimum is
flat, so another machine may print other weights that are as good.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pprint import pformat

import harness
import numpy as np
from scipy.integrate import solve_ivp
from scipy.linalg import null_space
from scipy.optimize import least_squares, minimize

from pysbm.solvers.steppers.explicit import STRIDE_REACH

STAGES, POOLS = 18, 4
# What `polynomials` reach at time 1. The first four are the conditions of third order.
POWERS = 1 / np.array([[1.0], [2], [3], [6], [4], [8], [12], [24]])
KINDS = {
    "linear": {"bend": 0.0},
    "mild": {},
    "far from rest": {"jump": 0.5, "bend": 0.6},
    "tightly coupled": {"coupling": 1.5},
    "harsh, in shorter steps": {"jump": 1.0, "bend": 1.0, "coupling": 1.0, "shortest": 0.0},
}

type Rates = Callable[[np.ndarray], np.ndarray]


@dataclass
class Systems:
    """Random systems side by side, each with a fast, a middling and two slow pools."""

    count: int
    seed: int
    jump: float = 0.15
    bend: float = 0.3
    coupling: float = 0.3
    shortest: float = 1.0

    def __post_init__(self) -> None:
        random, count = np.random.default_rng(self.seed), self.count
        shares = [np.ones(count), random.random(count) ** 2, random.random(count) / 10]
        fastest = STRIDE_REACH * np.sin(random.uniform(0, np.pi / 2, count))
        decay = fastest * np.array([*shares, np.zeros(count)])
        self.push = (decay + 0.3) * self.jump * random.normal(size=(POOLS, count))
        self.linear, self.size, self.share = random.normal(size=(3, POOLS, POOLS, count)) / 2
        self.linear = self.coupling * self.linear - np.eye(POOLS)[..., None] * decay
        self.size *= ((decay + 1) * self.bend * random.random(count) ** 2)[:, None]
        self.step, self.start = random.uniform(self.shortest, 1, count), np.zeros((POOLS, count))

        def flat(t: float, pools: np.ndarray) -> np.ndarray:
            return self(pools.reshape(POOLS, count)).ravel()

        solved = solve_ivp(flat, (0, 1), self.start.ravel(), "DOP853", rtol=1e-12, atol=1e-14)
        self.end = solved.y[:, -1].reshape(POOLS, count)

    def __call__(self, pools: np.ndarray) -> np.ndarray:
        linear, size, share = (
            np.einsum("ijn,...jn->...in", matrix, pools)
            for matrix in (self.linear, self.size, self.share)
        )
        return self.step * (self.push + linear + size * np.tanh(share))


def polynomials(state: np.ndarray) -> np.ndarray:
    t, a, b, c = np.moveaxis(state, -2, 0)[:4]
    return np.stack([1 + 0 * t, t, t * t, a, t**3, t * a, b, c], axis=-2)


def stride(weights: np.ndarray, rates: Rates, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the end of a step of length 1, and its slopes. Weights may come in batches."""
    first, *others = np.moveaxis(weights, -1, 0)[..., None, None]
    slopes = [rates(state + 0 * first)]
    state = state + first * slopes[0]
    for older, newer in zip(others[::2], others[1::2], strict=True):
        slopes.append(rates(state))
        state = state + older * slopes[-2] + newer * slopes[-1]
    return state, np.array([*slopes, rates(state)])


def by_complex_steps(function: Rates) -> Rates:
    return lambda at: function(at + 1e-30j * np.eye(len(at))).imag.T * 1e30


def off_order(weights: np.ndarray) -> np.ndarray:
    return (stride(weights, polynomials, 0 * POWERS)[0] - POWERS)[..., 0]


def fitted_weights() -> np.ndarray:
    systems = Systems(600, seed=1)
    decay = STRIDE_REACH * np.sin(np.linspace(0, np.pi / 2, 41)[None, 1:]) ** 2

    def misfits(weights: np.ndarray) -> np.ndarray:
        bent = stride(weights, systems, systems.start)[0] - systems.end
        plain = stride(weights, lambda pool: -decay * pool, 1 + 0 * decay)[0] - np.exp(-decay)
        parts = [bent / systems.count**0.5, plain * systems.jump / decay.size**0.5]
        flat = (part.reshape(*weights.shape[:-1], -1) for part in parts)
        return 1e5 * np.concatenate([off_order(weights), *flat, 1e-7 * weights], axis=-1)

    # Euler steps to start from, shortest at the ends as Chebyshev's are.
    start = np.zeros(2 * STAGES - 1)
    start[::2] = np.sin(np.pi * (np.arange(STAGES) + 0.7) / (STAGES + 0.4))
    found = least_squares(misfits, start / start.sum(), by_complex_steps(misfits), max_nfev=400).x
    for _ in range(3):
        found -= np.linalg.lstsq(by_complex_steps(off_order)(found), off_order(found))[0]
    return found


def tried(weights: np.ndarray, seed: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return, for each kind of system, the sizes of the errors and the slopes."""
    found = {}
    for name, settings in KINDS.items():
        systems = Systems(1000, seed, **settings)
        end, slopes = stride(weights, systems, systems.start)
        found[name] = np.linalg.norm(end - systems.end, axis=0), slopes
    return found


def error_weights(weights: np.ndarray) -> np.ndarray:
    """Of the sums of slopes that vanish to third order, that whose size best follows the error."""
    errors, slopes = (
        np.concatenate(part, axis=-1) for part in zip(*tried(weights, 2).values(), strict=True)
    )
    matters = (errors > 1e-9) & (errors < 0.1)
    basis = null_space(stride(weights, polynomials, 0 * POWERS)[1][:, :4, 0].T)
    scaled = slopes[..., matters] / errors[matters]
    whitening = np.linalg.qr(scaled.reshape(len(scaled), -1).T @ basis, mode="r")
    basis = basis @ np.linalg.inv(whitening)

    def ratios(mix: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.tensordot(basis @ mix, scaled, 1), axis=0)

    def unevenness(mix: np.ndarray) -> float:
        """An estimate that is too small counts for much more than one that is too large."""
        found = ratios(mix)
        return np.log(found).mean() + np.log((1 / found).mean())

    starts = np.random.default_rng(3).normal(size=(8, basis.shape[1]))
    best = min((minimize(unevenness, start) for start in starts), key=lambda found: found.fun).x
    return basis @ best / np.quantile(ratios(best), 0.01)


def main() -> None:
    weights = fitted_weights()
    errors = error_weights(weights)
    pairs = (tuple(weights[:1].tolist()), *map(tuple, weights[1:].reshape(-1, 2).tolist()))
    print(f"_STRIDE_WEIGHTS = {pformat(pairs)}\n_STRIDE_ERRORS = {tuple(errors.tolist())}\n")
    rows = []
    for name, (true, slopes) in tried(weights, 4).items():
        ratios = np.linalg.norm(np.tensordot(errors, slopes, 1), axis=0) / true
        rows.append([name, f"{np.median(true):.0e}", *np.quantile(ratios, [0.01, 0.5]).round(1)])
    header = ["systems", "median error", "estimate / error, lowest 1 %", "median"]
    harness.print_table("On other systems than those fitted to", header, rows)


if __name__ == "__main__":
    main()
