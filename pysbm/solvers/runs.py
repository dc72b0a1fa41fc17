"""What a caller asks of a simulator."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pysbm.errors import ModelError, unknown_name
from pysbm.tables.clock import Clock
from pysbm.tables.forcing import Floats, Forcing
from pysbm.tables.problems import listed
from pysbm.tables.units import convert

START_METHODS = ("given", "steady", "periodic", "spinup")
AT_REST = ("steady", "periodic")
SPINUP_KEYS = ("cycles", "days", "spinup")
MAX_CYCLES = 100_000
_NO_CHANGES = np.empty(0)


def initial_name(pool: str) -> str:
    """Names the value at which a pool starts."""
    return f"initial_{pool}"


def split_initial(initial: Any, pools: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that ``initial=`` gives to pools, and its other settings."""
    given = {"method": initial} if isinstance(initial, str) else {} if initial is None else initial
    if not hasattr(given, "items"):
        raise ModelError(f"initial is a method's name or a table of pools, not {initial!r}.")
    settings = {str(key): value for key, value in given.items()}
    return {name: settings.pop(name) for name in [*settings] if name in pools}, settings


@dataclass(frozen=True, eq=False)
class Run:
    """One continuous simulation.

    Attributes
    ----------
    name
        How messages refer to it.
    times
        Strictly increasing times at which results are wanted.
    changes
        Increasing times, after the start, at which parameters take new values. They cut the
        run into periods.
    spinup
        The forcing that sets the start. Without one, the run's own forcing serves.
    key, clock
        The site and series, and what turns times into dates. Only outside simulators need them.
    """

    name: str
    forcing: Forcing
    times: Floats
    changes: Floats = field(default_factory=lambda: _NO_CHANGES)
    spinup: Forcing | None = None
    key: tuple[str, str] = ("", "")
    clock: Clock | None = None

    @property
    def periods(self) -> int:
        return len(self.changes) + 1

    def under(self, forcing: Forcing, times: Floats) -> "Run":
        """The same run with another forcing and times. Quicker than ``replace``, for many sites."""
        return Run(self.name, forcing, times, self.changes, self.spinup, self.key, self.clock)


@dataclass(frozen=True, eq=False)
class Varying:
    """A parameter that differs between runs or periods: period ``i`` gets ``values[index[i]]``.

    Periods are counted through all runs in order. ``values`` is a NumPy or PyTensor vector.
    """

    values: Any
    index: NDArray[np.int64]


@dataclass(frozen=True)
class State:
    """What choosing a start needs to know of a pool or other state.

    Attributes
    ----------
    has_start
        Whether the model gives it a starting value.
    is_mass
        Whether it is an amount, and so cannot be negative.
    is_inert
        Whether nothing changes it, so that no steady state decides its value.
    """

    has_start: bool
    is_mass: bool
    is_inert: bool


@dataclass(frozen=True)
class Start:
    """How the pools are set at the start of each run.

    Attributes
    ----------
    method
        ``"given"``: the value named ``initial_<pool>``, or else the model's own.
        ``"steady"``: at rest under the time mean of the spin-up forcing.
        ``"periodic"``: unchanged by one pass through the spin-up forcing.
        ``"spinup"``: after ``cycles`` passes through it, from the given pools.
    span
        With ``"spinup"``: a pass takes only this much of the forcing, in the model's time.
    duration
        With ``"spinup"``, in place of ``cycles``: as many passes as cover this time.
    stock
        With ``"steady"`` or ``"periodic"``: an output. All inputs from outside are scaled so
        that it starts at the value named ``initial_stock``.
    scale_run
        Whether that scale holds during the run too, or only before it.
    """

    method: Literal["given", "steady", "periodic", "spinup"] = "given"
    cycles: int = 1
    stock: str | None = None
    scale_run: bool = True
    span: float | None = None
    duration: float | None = None

    @classmethod
    def read(cls, settings: Mapping[str, Any], method: str, time_unit: str) -> Self:
        """From the keys ``method`` and ``SPINUP_KEYS`` of ``initial=``. Those imply a spin-up."""
        timing = {key: settings[key] for key in SPINUP_KEYS if key in settings}
        chosen = settings.get("method", "spinup" if timing else method)
        if chosen not in START_METHODS:
            raise ModelError(unknown_name("start", chosen, START_METHODS))
        if timing and chosen != "spinup":
            raise ModelError(f"A {chosen} start makes no use of {', '.join(timing)}.")
        if timing.keys() >= {"cycles", "spinup"}:
            raise ModelError("Give the cycles of a spin-up or its length, not both.")
        cycles = timing.get("cycles", 1)
        if not (
            isinstance(cycles, int | float | np.integer)
            and 1 <= cycles <= MAX_CYCLES
            and cycles % 1 == 0
        ):
            raise ModelError(f"cycles is a whole number from 1 to {MAX_CYCLES:,}, not {cycles!r}.")
        span, duration = (
            _length(key, timing[key], unit, time_unit) if key in timing else None
            for key, unit in (("days", "day"), ("spinup", time_unit))
        )
        return cls(chosen, int(cycles), span=span, duration=duration)

    def check_given(self, moving: Collection[str]) -> None:
        """Refuse values that were given to these pools, if this start computes them."""
        if moving and self.method in AT_REST:
            raise ModelError(
                f"A {self.method} start makes no use of {listed(moving)}: it computes every pool "
                "but the inert ones, which nothing enters or leaves."
            )


def _length(key: str, given: Any, unit: str, time_unit: str) -> float:
    number, _, named = str(given).strip().partition(" ")
    try:
        length = float(number)
    except ValueError:
        length = math.nan
    if not 0 < length < math.inf:
        raise ModelError(f'{key} is a positive number, or text like "500 years", not {given!r}.')
    return convert(length, named or unit, time_unit)


@dataclass(frozen=True)
class Results:
    """NumPy arrays, or PyTensor vectors if any value given was a PyTensor variable.

    Attributes
    ----------
    instants, totals
        Per name, one value for each wanted time, run after run. A total is the integral since
        the start of the run. What is layered has a second axis. A failed solve raises
        ``SolverError``, or in PyTensor gives infinity throughout.
    start
        One value per run, for starts that are computed: ``initial_<pool>``, and with a measured
        stock ``input_scale`` and ``initial_input``, the mean input that sustains it.
    """

    instants: Mapping[str, Any]
    totals: Mapping[str, Any]
    start: Mapping[str, Any]
