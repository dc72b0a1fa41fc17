"""A model as a function from its calibrated parameters to one number for each output."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from pysbm import outside
from pysbm.calibration.draws import compile_draws, evaluate_draws
from pysbm.calibration.factory import UNCONSTRAINED
from pysbm.calibration.recipe import Recipe
from pysbm.calibration.scenarios import Scenario
from pysbm.errors import FitError, unknown_name
from pysbm.parallel import run_all
from pysbm.tables.forcing import Floats

STATISTICS = {"mean": pt.mean, "sd": pt.std}
_DRAWS_FOR_QUANTILES = 20_000
_CHUNK = 500


class Response:
    """Outputs at a typical site and year, each reduced over all its runs and times.

    Attributes
    ----------
    names
        The model's parameters that have a prior. Those of the errors change no output.
    """

    def __init__(
        self, recipe: Recipe, outputs: Sequence[str] | str | None, times: Any, statistic: str
    ) -> None:
        if statistic not in STATISTICS:
            raise FitError(unknown_name("statistic", statistic, STATISTICS))
        self.recipe, self._settings = recipe, (outputs, times, statistic)
        self.prior = recipe.plan.parameters.prior
        self.names = [name for name in self.prior.names if name in recipe.plan.model_parameters]
        if not self.names:
            raise FitError(f"{recipe.simulator.name} has no parameter with a prior to vary.")
        self._scenario = Scenario(recipe.plan, {}, times, outputs, None)
        self.outputs = [measurement.name for measurement, _ in self._scenario.measured]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dataclasses.replace(self.recipe), *self._settings)

    def __call__(self, values: Floats, workers: int | None) -> Floats:
        """From draws by ``names`` to draws by ``outputs``, with NaN where a run fails."""
        # An outside simulator spreads its own runs over the cores.
        is_outside = isinstance(self.recipe.simulator, outside.OutsideSimulator)
        size = len(values) if is_outside else _CHUNK
        chunks = [(first, values[first : first + size]) for first in range(0, len(values), size)]
        results = np.empty((len(values), len(self.outputs)))
        with outside.using(workers):
            for first, part in run_all(self._evaluate, chunks, workers):
                results[first : first + size] = part
        possible = np.isfinite(results).all(axis=1)
        for wall in self.prior.walls:
            possible &= wall.margin(self._known(dict(zip(self.names, values.T, strict=True)))) > 0
        return np.where(possible[:, None], results, np.nan)

    def prior_draws(self, count: int, rng: np.random.Generator) -> pd.DataFrame:
        model = self.recipe.build()
        graphs = [model.calibration.population[name] for name in self.names]
        draws = evaluate_draws(graphs, {model[UNCONSTRAINED]: self.prior.draw_many(rng, count)})
        return pd.DataFrame(dict(zip(self.names, draws, strict=True)))

    def quantiles(self, probabilities: Floats) -> Floats:
        """Turn independent probabilities, by draw and name, into values that are possible.

        Where bounds tie parameters together, a probability sets the position of each within the
        range that those before it leave.
        """
        tied = {name for condition in self.prior.conditions for name in condition.names}
        if tied:
            drawn = self.prior_draws(_DRAWS_FOR_QUANTILES, np.random.default_rng(0))
        values: dict[str, Floats] = {}
        for name, probability in zip(self.names, probabilities.T, strict=True):
            if name in tied:
                limits = self.prior.limits[name]
                positions = limits.link(self._known(drawn), np).to_line(drawn[name])
                link = limits.link(self._known(values), np)
                values[name], _ = link.to_value(np.quantile(positions, probability))
            else:
                values[name] = self.prior.quantile(name, probability)
        return np.column_stack([*values.values()])

    def _known(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.prior.constants, **values}

    def _evaluate(self, chunk: tuple[int, Floats]) -> tuple[int, Floats]:
        return chunk[0], np.column_stack(self._function(chunk[1]))

    @cached_property
    def _function(self) -> Any:
        plan, scenario = self.recipe.plan, self._scenario
        vector = pt.vector(shape=(len(self.names),))
        population = self._known(dict(zip(self.names, vector, strict=True)))
        typical = dict.fromkeys(plan.parameters.effects, 0.0)
        values = plan.parameters.by_period(population, scenario.local, typical, pt)
        results = plan.solve(scenario.simulation, values | plan.start_pools(values, pt))
        reduced = STATISTICS[self._settings[-1]]
        return compile_draws([*map(reduced, scenario.simulation.expected(results, pt))], [vector])
