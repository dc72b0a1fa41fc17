"""The Laplace approximation, checked and corrected by importance sampling."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr
from scipy import stats
from scipy.special import logsumexp

from pysbm.calibration import attempts, modes
from pysbm.calibration.density import Density
from pysbm.calibration.groups import Chains, as_fit
from pysbm.calibration.importance import Weights, resampled
from pysbm.calibration.settings import Job
from pysbm.diagnostics import MIN_ESS
from pysbm.errors import FitError
from pysbm.solvers import watch_failures
from pysbm.tables.forcing import Floats

_MOST_UNKNOWNS = 2000
# Draws worth less than this share of their number can miss a tail that Pareto k does not see.
_LEAST_WORTH = 0.25


def approximate(density: Density, job: Job) -> xr.DataTree:
    """Draw around each mode that matters, and resample if the weights are reliable.

    If they are poor, sample with NUTS instead, unless a rough answer is what was asked for.
    """
    if density.size > _MOST_UNKNOWNS:
        raise FitError(
            f"The Laplace approximation takes up to {_MOST_UNKNOWNS:,} unknowns, and this model has"
            f" {density.size:,}. Use method='nuts'."
        )
    settings = job.settings(method="laplace", draws=250 if density.is_costly else 1000)
    count, rng = settings.chains * settings.draws, np.random.default_rng(job.seed)
    found = modes.for_job(density, job)
    if not density.is_costly:
        number = len(modes.weighty(found))
        found[:number] = [modes.polished(density, mode, rng, job.cores) for mode in found[:number]]
        found.sort(key=lambda mode: -mode.log_mass)
    points, log_proposal = _propose(modes.weighty(found), count, rng)
    with watch_failures([density.logp]) as failures:
        logp = density.log_density(points, job.cores)
    if not np.isfinite(logp).any():
        raise FitError("The model cannot be solved at any draw around its mode. Use method='nuts'.")
    weights = Weights.of(logp - log_proposal)
    chosen = weights.values if weights.reliable else np.isfinite(logp)
    rows = rng.permutation(resampled(chosen, count, rng)).reshape(settings.chains, -1)
    is_good = weights.reliable and weights.ess >= max(MIN_ESS, _LEAST_WORTH * count)
    may_go_on = job.given.get("attempts", 1 if density.is_costly else 2) > 1
    if not is_good and may_go_on and settings.can_converge:
        why = (
            "Importance weights could not correct the Laplace approximation: Pareto k is"
            f" {weights.pareto_k:.2f}, and its {count:,} draws are worth {weights.ess:,.0f}."
        )
        job.say(f"{why} Sampling with NUTS.")
        # Chains that started from these draws would agree on the part that they cover.
        return attempts.sample(density, replace(job, start=None), [why])
    failed = ~np.isfinite(logp) & bool(failures.count)
    columns = {"logp": logp[rows], "solver_failed": failed.reshape(rows.shape)}
    run = Chains.of(
        points[rows],
        columns,
        pareto_k=weights.pareto_k,
        importance_ess=weights.ess,
        exact=int(weights.reliable),
        modes=modes.as_json(found, density),
        solver_failures=failures.count,
        failure_details=modes.failure_details(failures),
    )
    return as_fit(run, density, settings)


def _propose(
    found: Sequence[modes.Mode], count: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Return draws from a mixture over the modes, and its log density at each."""
    shares, size = modes.shares(found), found[0].point.size
    normals, counts = [mode.normal for mode in found], rng.multinomial(count, shares)
    # Tails a little heavier than a normal's keep the weights bounded.
    unit = stats.multivariate_t(np.zeros(size), df=size + 6, seed=rng)
    z = np.split(unit.rvs(count).reshape(count, size), counts.cumsum()[:-1])
    points = np.vstack([normal.at(part) for normal, part in zip(normals, z, strict=True)])
    each = [np.atleast_1d(unit.logpdf(n.standardised(points))) - n.log_volume for n in normals]
    return points, logsumexp(each, axis=0, b=shares[:, None])
