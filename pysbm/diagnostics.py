"""Whether the draws of a fit can be trusted, in numbers and in plain words."""

import json
import re
from dataclasses import dataclass, field, replace
from hashlib import sha256
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from pysbm.errors import FitError

MAX_RHAT = 1.01
MIN_ESS = 400
MAX_DIVERGENT_SHARE = 0.0005
MAX_PARETO_K = 0.7
# Methods whose draws are weighted and resampled, and so form no chains.
_WEIGHTED = {"laplace": "Laplace approximation", "resampled": "Importance resampling"}


class FitWarning(UserWarning):
    """A fit or a score was made, but should not be trusted as it stands."""


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The health of a fit. ``str()`` gives it in plain words.

    Attributes
    ----------
    table
        Indexed by parameter: rank-normalised ``rhat``, bulk ``ess`` and ``ess_tail``. All are NaN
        for a quantity that never varies. Weighted draws have only their importance ``ess``.
    divergences
        Divergent transitions after warm-up, not counting those that a failed solve ended.
    solver_failures, failures_after_warmup
        Failed solves in the whole run, and the draws after warm-up that met one. Only `fit`
        counts them.
    failure_details
        Why and where solves failed.
    retries
        Why each earlier attempt fell short.
    method
        ``"nuts"``, ``"metropolis"``, ``"laplace"`` or ``"resampled"``; empty for other samplers.
    pareto_k
        Of the importance weights of the last two methods. Above 0.7 they are unreliable.
    exact
        False for a Laplace approximation that its weights could not correct.
    modes
        A row for each peak that a search found, heaviest first: its ``log_density``, the
        ``climbs`` that ended there, and its parameters. Unless chains have mixed and so measured
        the posterior itself, also its ``share`` by a normal approximation.
    notes
        What else the method has to tell.
    inherited
        The problems of the fit from which these draws were resampled.
    """

    table: pd.DataFrame
    chains: int
    draws: int
    divergences: int
    solver_failures: int = 0
    failures_after_warmup: int = 0
    failure_details: str = ""
    retries: tuple[str, ...] = ()
    method: str = ""
    pareto_k: float = np.nan
    exact: bool = True
    modes: pd.DataFrame = field(default_factory=pd.DataFrame)
    notes: tuple[str, ...] = ()
    inherited: tuple[str, ...] = ()

    @property
    def max_rhat(self) -> float:
        return float(self.table["rhat"].max())

    @property
    def min_ess(self) -> float:
        """The smallest bulk effective sample size."""
        return float(self.table["ess"].min())

    @property
    def mixed(self) -> bool:
        """Whether R-hat is at most 1.01 (or Pareto k 0.7), and every ESS at least 400."""
        if self.method in _WEIGHTED:
            return self.pareto_k <= MAX_PARETO_K and self.min_ess >= MIN_ESS and not self.inherited
        return self.max_rhat <= MAX_RHAT and self.min_ess >= MIN_ESS

    @property
    def diverged(self) -> bool:
        """Whether 0.05 % or more of the transitions diverged."""
        return self.divergences >= MAX_DIVERGENT_SHARE * self.chains * self.draws

    @property
    def converged(self) -> bool:
        return self.mixed and not self.diverged

    @property
    def problems(self) -> list[str]:
        """One sentence for each reason why the fit has not converged."""
        if self.method in _WEIGHTED:
            return [*self.inherited, *self._weight_problems()]
        found = []
        if np.isnan(self.max_rhat):
            found.append("The chains are too short to check, or never moved.")
        if self.max_rhat > MAX_RHAT:
            found.append(
                f"The chains disagree about {self.table['rhat'].idxmax()}:"
                f" R-hat is {self.max_rhat:.3f}, and should be at most {MAX_RHAT}."
            )
        if self.min_ess < MIN_ESS:
            found.append(
                f"The draws of {self.table['ess'].idxmin()} are worth only {self.min_ess:,.0f}"
                f" independent ones, and should be worth {MIN_ESS}."
            )
        if self.diverged:
            found.append(
                f"{self.divergences:,} of {self.chains * self.draws:,} transitions diverged, so"
                " part of the posterior may have been missed."
            )
        return found

    def __str__(self) -> str:
        lines = self._weight_lines() if self.method in _WEIGHTED else self._chain_lines()
        return "\n".join([*lines, *self._mode_lines(), *self.notes, *self._failure_lines()])

    def _chain_lines(self) -> list[str]:
        size = f"{_count(self.chains, 'chain')} of {_count(self.draws, 'draw')}"
        if self.converged:
            lines = [
                f"Converged: {size} agree (largest R-hat {self.max_rhat:.3f}) and are worth at"
                f" least {self.min_ess:,.0f} independent draws,"
                f" with {_count(self.divergences, 'divergence')}."
            ]
        else:
            lines = [f"Not converged, with {size}.", *self.problems, self._advice()]
        return lines + [f"Attempt {n} fell short: {why}" for n, why in enumerate(self.retries, 1)]

    def _weight_problems(self) -> list[str]:
        if self.pareto_k > MAX_PARETO_K:
            return [
                f"Pareto k is {self.pareto_k:.2f}, and should be at most {MAX_PARETO_K}: a few"
                f" draws carry all the weight (importance ESS {self.min_ess:,.0f})."
            ]
        few = f"The draws are worth only {self.min_ess:,.0f} independent ones, and should be worth"
        return [f"{few} {MIN_ESS}."] * (self.min_ess < MIN_ESS)

    def _weight_lines(self) -> list[str]:
        size = _count(self.chains * self.draws, "draw")
        if self.converged:
            return [
                f"{_WEIGHTED[self.method]}, with reliable weights (Pareto k {self.pareto_k:.2f}):"
                f" {size}, worth {self.min_ess:,.0f} independent ones."
            ]
        if self.exact:
            opening = f"{_WEIGHTED[self.method]} of {size}, not converged."
            return [opening, *self.problems, "Ask for more draws, or leave method out to sample."]
        return [
            f"Laplace approximation of {size}, which importance weights cannot correct.",
            *self.problems,
            "Its centre fits the data, but its intervals may be too narrow or too wide. For"
            " intervals to rely on, leave method out to sample.",
        ]

    def _mode_lines(self) -> list[str]:
        if len(self.modes) < 2:
            return []
        if "share" not in self.modes:
            return [
                f"{self.modes['climbs'].sum()} climbs ended on {len(self.modes)} peaks. The chains"
                " set out from the heaviest of them and have mixed, so the draws need no weighting."
            ]
        rest = 1 - self.modes["share"].iloc[0]
        share = f"roughly {rest:.1%}" if rest >= 0.001 else "under 0.1%"
        return [
            f"{self.modes['climbs'].sum()} climbs found {len(self.modes)} modes. By normal"
            f" approximations, all but the first hold {share} of the posterior."
        ]

    def _advice(self) -> str:
        if self.diverged or self.max_rhat > 1.1:
            return "Narrow the priors, or fix parameters that the data cannot tell apart."
        return "Ask for more draws."

    def _failure_lines(self) -> list[str]:
        if not self.solver_failures:
            return []
        failed = f"{_count(self.solver_failures, 'solve')} failed"
        if self.failures_after_warmup:
            effect = (
                f"{failed}, {self.failures_after_warmup:,} of them after warm-up. The posterior"
                " stops where the model cannot be solved; if it should, say so with a bound."
            )
            return [effect, self.failure_details]
        # An outside simulator's crashes are worth a look whenever they happen, but not every value.
        causes = re.sub(r"; \w+ = [^()]*\)", ")", self.failure_details)
        details = [causes] * ("outside simulator" in self.failure_details)
        return [f"{failed}, all during warm-up, whose draws are discarded.", *details]


def diagnose(fit: xr.DataTree) -> Diagnosis:
    """Check the convergence of a fit from `fit` or from any PyMC sampler.

    Examples
    --------
    >>> print(diagnose(fit))  # doctest: +SKIP
    """
    draws = parameter_draws(fit)
    stats = fit["sample_stats"].dataset if "sample_stats" in fit.children else xr.Dataset()
    method = stats.attrs.get("method", "")
    if method in _WEIGHTED:
        ess = float(stats.attrs["importance_ess"])
        rows = [(np.nan, np.nan if _is_constant(x) else ess, np.nan) for x in draws.values()]
    else:
        rows = [_mixing(values) for values in draws.values()]
    index = pd.Index(list(draws), name="parameter")
    table = pd.DataFrame(rows, index=index, columns=["rhat", "ess", "ess_tail"])
    found = Diagnosis(
        table,
        chains=fit["posterior"].sizes["chain"],
        draws=fit["posterior"].sizes["draw"],
        divergences=int(np.sum(stats.get("diverging", 0))),
        solver_failures=int(stats.attrs.get("solver_failures", 0)),
        failures_after_warmup=int(np.sum(stats.get("solver_failed", 0))),
        failure_details=stats.attrs.get("failure_details", ""),
        retries=tuple(json.loads(stats.attrs.get("retries", "[]"))),
        method=method,
        pareto_k=float(stats.attrs.get("pareto_k", np.nan)),
        exact=bool(stats.attrs.get("exact", True)),
        modes=pd.DataFrame(json.loads(stats.attrs.get("modes", "{}"))),
        notes=tuple(json.loads(stats.attrs.get("notes", "[]"))),
        inherited=tuple(json.loads(stats.attrs.get("inherited", "[]"))),
    )
    if found.mixed and method not in _WEIGHTED:
        return replace(found, modes=found.modes.drop(columns="share", errors="ignore"))
    return found


def parameter_table(fit: xr.DataTree) -> pd.DataFrame:
    """Summarise each parameter, one row per element, without rounding.

    Returns
    -------
    DataFrame
        ``parameter, mean, sd, q05, median, q95, rhat, ess, ess_tail, prior_mean, prior_sd``.
        The last two are of the fit's prior draws, and NaN where it has none.
    """
    draws = parameter_draws(fit)
    prior = parameter_draws(fit, "prior") if "prior" in fit.children else {}
    table = pd.DataFrame(
        [(x.mean(), x.std(ddof=1), *np.quantile(x, [0.05, 0.5, 0.95])) for x in draws.values()],
        index=pd.Index(list(draws), name="parameter"),
        columns=["mean", "sd", "q05", "median", "q95"],
    ).join(diagnose(fit).table)
    table["prior_mean"] = pd.Series({name: x.mean() for name, x in prior.items()}, dtype=float)
    table["prior_sd"] = pd.Series({name: x.std(ddof=1) for name, x in prior.items()}, dtype=float)
    return table.reset_index()


def parameter_draws(fit: xr.DataTree, group: str = "posterior") -> dict[str, NDArray[np.float64]]:
    """Return draws by chain for each element of each parameter, named like ``k[north]``.

    Left out are quantities computed for every observation, such as the expected values, and the
    rescaled forms in which a pysbm model samples its parameters.
    """
    require_fit(fit)
    observation_dims = set(fit["observed_data"].dims) if "observed_data" in fit.children else set()
    sampled = json.loads(fit["posterior"].attrs.get("sampled", "[]"))
    is_ours = "recipe" in fit.attrs or (
        "unconstrained" in fit["posterior"].data_vars and "parameter" in fit["posterior"].dims
    )
    draws = {}
    for name, variable in fit[group].dataset.data_vars.items():
        is_rescaled = name == "unconstrained" or str(name).endswith("_raw")
        if is_ours and is_rescaled and (name in sampled or not sampled):
            continue
        if name not in sampled and observation_dims.intersection(variable.dims):
            continue
        variable = variable.transpose(..., "chain", "draw")
        elements = variable.to_numpy().astype(float).reshape(-1, *variable.shape[-2:])
        labels = product(*(variable[dim].to_numpy().astype(str) for dim in variable.dims[:-2]))
        for label, values in zip(labels, elements, strict=True):
            draws[f"{name}[{', '.join(label)}]" if label else str(name)] = values
    return draws


def require_fit(fit: object, name: str = "This") -> None:
    """Raise `FitError` unless ``fit`` is a DataTree with posterior draws."""
    if not isinstance(fit, xr.DataTree):
        raise FitError(
            f"{name} is a {type(fit).__name__}, not a fit. Pass what pysbm.fit, pysbm.load or"
            " pm.sample returns."
        )
    if "posterior" not in fit.children or not {"chain", "draw"} <= set(fit["posterior"].dims):
        raise FitError(f"{name} is not a fit: it has no posterior with chains and draws.")


@cached(LRUCache(100_000), key=lambda values: (values.shape, sha256(values.tobytes()).digest()))
def _mixing(values: NDArray[np.float64]) -> tuple[float, float, float]:
    """Return R-hat and the bulk and tail ESS. Remembered, as every table and report asks again."""
    from arviz_stats.base import array_stats

    if values.shape[1] < 8 or not np.isfinite(values).all() or _is_constant(values):
        return np.nan, np.nan, np.nan
    # A single chain is compared with itself, half against half.
    chains = values if len(values) > 1 else values[0, values.size % 2 :].reshape(2, -1)
    with np.errstate(divide="ignore", invalid="ignore"):
        rhat, bulk = array_stats.rhat(chains), array_stats.ess(values)
        tail = array_stats.ess(values, method="tail", prob=0.05)
    return float(rhat), float(bulk), float(tail)


def _is_constant(values: NDArray[np.float64]) -> bool:
    """Whether the values differ by rounding alone, as a quantity derived from fixed ones may."""
    return bool(np.ptp(values) <= 1e-13 * np.abs(values).max())


def _count(number: int, noun: str) -> str:
    return f"{number or 'no':{',' if number else ''}} {noun}{'' if number == 1 else 's'}"
