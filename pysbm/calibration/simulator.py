"""All that calibration knows of a model."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import sympy

from pysbm.solvers.runs import Results, Run, Start, State
from pysbm.system.quantities import Parameter
from pysbm.tables.forcing import Forcing, Need


class Simulator(Protocol):
    """Parameters and drivers in, labelled outputs out."""

    @property
    def name(self) -> str: ...

    @property
    def time_unit(self) -> str: ...

    @property
    def step(self) -> float | None:
        """Length of the fixed step, or None for a model in continuous time."""

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    @property
    def derived(self) -> Mapping[str, sympy.Expr]:
        """Named quantities that depend on parameters alone, written out in parameters."""

    @property
    def drivers(self) -> Mapping[str, Need]: ...

    @property
    def events(self) -> Mapping[str, Need]: ...

    @property
    def pools(self) -> Mapping[str, State]: ...

    @property
    def outputs(self) -> Mapping[str, str | None]:
        """The unit of everything that can be observed, pools included."""

    @property
    def inputs(self) -> sympy.Expr:
        """The rate at which carbon enters from outside, written out; zero if none does."""

    @property
    def layers(self) -> tuple[tuple[float, ...], str | None]:
        """The thickness of each layer, if there are any, and its unit."""

    def is_layered(self, expression: sympy.Expr) -> bool:
        """Whether an expression has a value in each layer."""

    def prepared(self, forcing: Forcing) -> Forcing:
        """Return the forcing with any drivers that the model computes from others."""

    def at_rest(self, runs: Sequence[Run]) -> list[Run]:
        """Return the runs under the time means of their forcings."""

    def run(
        self,
        runs: Sequence[Run],
        values: Mapping[str, Any],
        *,
        instants: Mapping[str, sympy.Expr],
        totals: Mapping[str, sympy.Expr],
        start: Start,
    ) -> Results:
        """Simulate all runs.

        ``values`` maps names to scalars or to ``Varying``; absent parameters take their defaults.
        The expressions may use the model's names, any further name in ``values`` and any
        further driver in the runs' forcing. Nothing is compiled until a number is needed.
        """

    def steady(
        self, runs: Sequence[Run], values: Mapping[str, Any], instants: Mapping[str, sympy.Expr]
    ) -> tuple[dict[str, Any], Any]:
        """Return the instants at each run's steady state, and a code above 0 where it has none."""

    def to_dict(self) -> dict[str, Any]:
        """Return the definition and its solver settings as JSON data."""
