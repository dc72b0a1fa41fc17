"""What an outside simulator is given and gives back, and the kind that is a Python function."""

import hashlib
import inspect
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import cloudpickle
import pandas as pd

from pysbm.outside.deadline import Overdue, deadline

TIME_LIMIT = 600.0


class RunFailed(Exception):
    """One run gave no results. Runs that share a ``cause`` are counted together."""

    def __init__(self, cause: str, detail: str = "", timed_out: bool = False) -> None:
        super().__init__(cause, detail, timed_out)
        self.cause, self.detail, self.timed_out = cause, detail, timed_out

    @classmethod
    def overdue(cls, time_limit: float) -> Self:
        return cls(f"passed the time limit of {time_limit:g} s", timed_out=True)


@dataclass(frozen=True, eq=False)
class Conditions:
    """One site and series. ``table`` has the time and drivers of each row that is wanted."""

    site: str
    series: str
    table: pd.DataFrame

    @cached_property
    def csv(self) -> bytes:
        return self.table.to_csv(index=False, lineterminator="\n").encode()


class Program(Protocol):
    """The code behind an outside simulator."""

    def __call__(self, parameters: Mapping[str, float], conditions: Conditions) -> Any:
        """Return columns of results by name, or raise ``RunFailed``."""

    def describe(self) -> dict[str, str]:
        """Return ``runs``, for people, and a ``digest`` that changes when the code does."""


class Function:
    """A Python function of the parameters and a table of drivers."""

    def __init__(
        self,
        function: Callable[[dict[str, float], pd.DataFrame], Any],
        time_limit: float = TIME_LIMIT,
    ) -> None:
        self.function, self.time_limit = function, time_limit

    def __call__(self, parameters: Mapping[str, float], conditions: Conditions) -> Any:
        drivers = conditions.table.copy(deep=False)
        drivers.attrs = {"site": conditions.site, "series": conditions.series}
        try:
            with deadline(self.time_limit):
                return self.function(dict(parameters), drivers)
        except Overdue:
            raise RunFailed.overdue(self.time_limit) from None
        except (Exception, SystemExit) as error:
            raise RunFailed(f"raised {type(error).__name__}", str(error)) from None

    def describe(self) -> dict[str, str]:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return {"runs": f"the Python function {name}", "digest": self._digest}

    @cached_property
    def _digest(self) -> str:
        try:
            digest = hashlib.sha256(cloudpickle.dumps((self.function, self.time_limit)))
        except Exception:
            return secrets.token_hex()  # What cannot be recognised must never pass for unchanged.
        # A function that can be imported is pickled by its name alone.
        with suppress(TypeError, OSError):
            inner = getattr(self.function, "func", self.function)
            digest.update(Path(inspect.getfile(inner)).read_bytes())
        return digest.hexdigest()
