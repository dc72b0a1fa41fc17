"""Cross-validation by refitting: leave out a site, a year, any group, or the future."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from pysbm import calibration
from pysbm.comparison.baseline import baseline
from pysbm.comparison.calibrated import Calibrated
from pysbm.comparison.folds import Fold, Layout, make_folds
from pysbm.comparison.held_out import CrossValidation, with_observations
from pysbm.comparison.pointwise import Mask, seed_of
from pysbm.comparison.refits import Posterior, joint_score, refit
from pysbm.diagnostics import FitWarning
from pysbm.parallel import available_cores, run_all
from pysbm.tables.problems import listed


def cross_validate(
    subject: xr.DataTree | pm.Model,
    by: Any,
    *,
    model: pm.Model | None = None,
    folds: int | None = None,
    only: Any = None,
    origins: Any = None,
    workers: int | None = None,
    random_seed: int | None = None,
    **sampling: Any,
) -> CrossValidation:
    """Refit a model without each group of observations, and score its prediction of the group.

    A group is scored jointly, with the effects of unseen sites, years and replicates drawn from
    the hierarchy. All refits share the fit's compiled code.

    Parameters
    ----------
    subject
        A fit, or a model, which is then fitted.
    by
        ``"site"``, ``"year"``, ``"series"``, ``"replicate"``, ``"variable"``, a column of the
        sites table, or a list of these; ``"block"`` for stretches of each record; ``"future"`` to
        predict each stretch from those before it; a Series of groups indexed by observation; or
        a list of `Fold`. For a hand-built model, the names are those of the coordinates and
        ``pm.Data`` along its observations.
    model
        The model that was sampled, for a fit that carries no recipe.
    folds
        How many refits to pack the groups into; by default one each, 5 blocks or 4 forecasts.
    only
        Leave out these groups alone.
    origins
        For ``"future"``, the times at which forecasts begin. By default they share the later half
        of the record.
    workers
        The most cores to use; by default all. The result does not depend on it.
    random_seed
        For a fit, the default depends on its draws alone.
    **sampling
        Options of `pysbm.fit`. By default those of the fit, with shorter chains where they serve.

    Examples
    --------
    >>> cross_validate(fit, "site").skill()  # doctest: +SKIP
    """
    first = {"random_seed": random_seed, "cores": workers, **sampling}
    calibrated, scheme, method = _prepared(subject, model, (by, folds, only, origins), first)
    layout, index = Layout.of(calibrated.fit), calibrated.rows.index
    seed = seed_of(calibrated.fit) if random_seed is None else random_seed

    # One forecast's observations are the next one's past, so each posterior is sampled once.
    pairs = [(index.isin(f.train), index.isin(f.train) | index.isin(f.test)) for f in scheme]
    masks = [kept for pair in pairs for kept in pair if (kept != calibrated.kept).any()]
    posteriors = _refits(calibrated, masks, seed, workers, sampling, keep_fits=False)
    posteriors[calibrated.kept.tobytes()] = Posterior.of(calibrated)

    times = pd.Series(layout.middle, layout.rows.index)
    tests = [times[fold.test].sort_index().sort_values(kind="stable").index for fold in scheme]
    sides = [[posteriors[kept.tobytes()] for kept in pair] for pair in pairs]
    scorings = [
        (*both, index.get_indexer(test), _seed(seed + 1, both[0].given.kept.tobytes()))
        for both, test in zip(sides, tests, strict=True)
    ]
    scored = _in_order(joint_score, calibrated, scorings, workers)

    parts, summaries = [], {}
    for fold, test, (unseen, seen), (scores, details) in zip(
        scheme, tests, sides, scored, strict=True
    ):
        own = pd.DataFrame({"fold": fold.label, "elpd": scores}, test)
        parts.append(own.join(unseen.predictions).join(baseline(layout, fold.train, test)))
        converged = unseen.converged and seen.converged
        summaries[fold.label] = {"observations": len(test), "elpd": scores.sum(), **details}
        summaries[fold.label]["converged"] = converged
    table = pd.DataFrame.from_dict(summaries, orient="index").rename_axis("fold")
    pointwise = with_observations(pd.concat(parts), calibrated.fit)
    result = CrossValidation(pointwise, table, method, calibrated.fit)
    if not result.reliable.all():
        warnings.warn(
            f"The scores of {listed(table.index[~result.reliable], 5)} are unreliable: a fit has"
            " not converged, or the score rests on few draws. See .folds, and ask for more draws.",
            FitWarning,
            stacklevel=2,
        )
    return result


def refit_folds(
    subject: xr.DataTree | pm.Model,
    by: Any,
    *,
    only: Any = None,
    workers: int | None = None,
    random_seed: int | None = None,
    **sampling: Any,
) -> dict[str, Posterior]:
    """Make the refits of `cross_validate` for a pysbm model, a group each, and score none.

    Returns
    -------
    dict
        For each fold's label, its ``fit``, whether that ``converged``, and its ``predictions``.
    """
    first = {"random_seed": random_seed, "cores": workers, **sampling}
    calibrated, scheme, _ = _prepared(subject, None, (by, None, only), first)
    seed = seed_of(calibrated.fit) if random_seed is None else random_seed
    masks = {fold.label: calibrated.rows.index.isin(fold.train) for fold in scheme}
    found = _refits(calibrated, masks.values(), seed, workers, sampling, keep_fits=True)
    return {label: found[kept.tobytes()] for label, kept in masks.items()}


def _prepared(
    subject: Any, model: Any, scheme: tuple, options: dict[str, Any]
) -> tuple[Calibrated, list[Fold], str]:
    if recipe := isinstance(subject, pm.Model) and calibration.recipe_of(subject):
        make_folds(Layout.of_recipe(recipe), *scheme)  # Refuse before fitting.
    calibrated = Calibrated.of(subject, model, **options)
    return calibrated, *make_folds(Layout.of(calibrated.fit), *scheme)


def _refits(
    calibrated: Calibrated,
    masks: Iterable[Mask],
    seed: int,
    workers: int | None,
    sampling: dict[str, Any],
    keep_fits: bool,
) -> dict[bytes, Posterior]:
    distinct = {kept.tobytes(): kept for kept in masks}
    cores = max((workers or available_cores()) // len(distinct), 1)
    jobs = [
        (kept, {"cores": cores, **sampling, "random_seed": _seed(seed, key)}, keep_fits)
        for key, kept in distinct.items()
    ]
    return dict(zip(distinct, _in_order(refit, calibrated, jobs, workers), strict=True))


def _seed(seed: int, key: bytes) -> int:
    """Depend on what is left out, not on which other folds there are."""
    return int(np.random.SeedSequence([seed, int.from_bytes(key)]).generate_state(1)[0])


def _in_order[T](
    function: Callable[..., T], calibrated: Calibrated, jobs: Sequence[tuple], workers: int | None
) -> list[T]:
    bare = replace(calibrated)  # Without what it has built, which cannot be sent to a worker.
    done = dict(run_all(partial(_numbered, function, bare), enumerate(jobs), workers))
    return [done[number] for number in range(len(jobs))]


def _numbered[T](function: Callable[..., T], calibrated: Calibrated, job: tuple) -> tuple[int, T]:
    number, arguments = job
    _ = calibrated.model  # Building it tells this process of any code that the fit's recipe needs.
    return number, function(calibrated, *arguments)
