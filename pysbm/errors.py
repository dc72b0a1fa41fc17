"""Exceptions. Each message says what is wrong, where, and what to do."""

from collections.abc import Iterable
from difflib import get_close_matches


class PysbmError(Exception):
    """Base class. Takes one message, or several when problems are reported together."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join([f"{len(self.problems)} problems:", *self.problems])


class ModelError(PysbmError, ValueError):
    """A model definition, or a setting given to a model, cannot be used."""


class DataError(PysbmError, ValueError):
    """A table is unreadable, ambiguous or impossible."""


class UnitError(DataError):
    """A unit is unknown, or cannot be converted to the one needed."""


class SolverError(PysbmError, RuntimeError):
    """A solver is unavailable, or could not reach a solution."""


class FitError(PysbmError, ValueError):
    """A fit cannot be made, stored, opened or compared."""


class StudyError(PysbmError, ValueError):
    """A study file or its results folder cannot be used."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Word the message for a name that is not among ``known``."""
    choices = [str(choice) for choice in known]
    if not choices:
        return f"Unknown {kind} {name!r}: there are none."
    close = [c for c in choices if c.lower() == str(name).lower()]
    close = close or get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(choices[:40]) + (", ..." if len(choices) > 40 else "")
    return f"Unknown {kind} {name!r}.{hint} Choose from: {listed}."
