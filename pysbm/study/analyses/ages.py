"""``[ages]``: the age and transit time of carbon under each model."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from pysbm.calibration.recipe import Recipe
from pysbm.comparison.carbon_age import ages, checked, summarise_ages
from pysbm.errors import Problems
from pysbm.report.ages import section
from pysbm.study.analysis import Analysis, Context, Findings
from pysbm.study.spec import Count
from pysbm.tables.writing import stacked
from pysbm.turnover import QUANTILES

type Share = Annotated[float, Field(gt=0, lt=1)]


class Spec(Analysis):
    """The arguments of ``ages``, and the ``probability`` of its intervals, for every model."""

    tables = ("ages",)

    under: Literal["start", "run"] = "start"
    quantiles: list[Share] = [*QUANTILES]
    probability: Share = 0.9
    draws: Count | None = None

    def check(self, recipes: Mapping[str, Recipe], home: Path) -> None:
        problems = Problems()
        for label, recipe in recipes.items():
            with problems.noted(label):
                checked(recipe.plan, self.under)
        problems.raise_all()

    def run(self, context: Context) -> Findings:
        quantiles = sorted({*self.quantiles, 0.5})
        found = {
            label: ages(fit, under=self.under, quantiles=quantiles, draws=self.draws)
            for label, fit in context.fits.items()
        }
        summaries = {label: summarise_ages(each, self.probability) for label, each in found.items()}
        table = stacked(summaries, "model")
        shown = section(found, table, self.probability, self.under)
        return Findings({self.tables[0]: table}, [shown])
