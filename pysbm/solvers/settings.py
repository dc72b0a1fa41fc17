"""The choice of solver and its tolerances."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from pysbm.errors import ModelError, unknown_name
from pysbm.system import System
from pysbm.tables.units import convert

NATIVE_METHODS = ("exponential", "rosenbrock", "switching", "backward_euler", "map")
LIBRARY_METHODS = ("cvodes", "scipy", "sunode")
METHODS = ("auto", *NATIVE_METHODS, *LIBRARY_METHODS)

# Pools below this share of the largest are held to an absolute tolerance.
SMALL_POOL = 1e-6


class Limits(NamedTuple):
    rtol: float
    atol: float | None
    max_steps: int


# In sampling, errors are far below any measurement's and a stalled draw costs milliseconds.
SAMPLING = Limits(1e-4, None, 100_000)
HAND_BUILT = Limits(1e-6, None, 1_000_000)
SIMULATION = Limits(1e-8, None, 100_000_000)


@dataclass(frozen=True)
class Solver:
    """How to solve. Everywhere a ``Solver`` is accepted, so is the name of a method.

    Parameters
    ----------
    method
        One of ``pysbm.solvers.METHODS``. ``"auto"`` chooses from the structure of the model.
    rtol
        Relative tolerance of each step. The default depends on the use.
    atol
        Absolute tolerance. The default follows the size of the pools, whatever their unit.
    max_steps
        Steps allowed in one run, on top of 100 for each change of drivers or output time.
    step
        For ``"backward_euler"``, the length of a step in the model's unit. By default one day.
    """

    method: str = "auto"
    rtol: float | None = None
    atol: float | None = None
    max_steps: int | None = None
    step: float | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ModelError(unknown_name("solver", self.method, METHODS))
        if self.rtol is not None and not 1e-14 <= self.rtol <= 0.1:
            raise ModelError(f"rtol must be between 1e-14 and 0.1, not {self.rtol}.")
        for name in ("atol", "max_steps", "step"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ModelError(f"{name} must be positive, not {value}.")

    @classmethod
    def of(cls, choice: "str | Mapping[str, Any] | Solver") -> "Solver":
        if isinstance(choice, Mapping):
            for key in choice.keys() - cls.__dataclass_fields__.keys():
                raise ModelError(unknown_name("solver setting", key, cls.__dataclass_fields__))
            return cls(**choice)
        return choice if isinstance(choice, Solver) else cls(choice)

    def for_system(self, system: System) -> Self:
        """With ``"auto"`` replaced by the method that the model is made for, if it names one."""
        chosen = replace(self, method=system.solver) if self.method == "auto" else self
        if chosen.step is not None and chosen.method != "backward_euler":
            raise ModelError(f'Only "backward_euler" takes a step, not "{chosen.method}".')
        return chosen

    def grid(self, system: System, at_rest: bool = False) -> float | None:
        """The length of every step, if they are all alike."""
        if system.step is None and self.method == "backward_euler" and not at_rest:
            return self.step or convert(1.0, "day", system.time_unit)
        return system.step

    def limits(self, use: Limits = SAMPLING) -> Limits:
        """This solver's limits, with those of the ``use`` for any that it leaves open."""
        # BDF's global error is far above its tolerance; Rosenbrock's is below.
        rtol = use.rtol / 100 if self.method in LIBRARY_METHODS else use.rtol
        return Limits(self.rtol or rtol, self.atol, self.max_steps or use.max_steps)

    def for_use(self, use: Limits) -> Self:
        return replace(self, **self.limits(use)._asdict())
