"""Collecting problems, so that a user hears of all of them at once."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pysbm.errors import ModelError, PysbmError, unknown_name


class Problems:
    def __init__(self) -> None:
        self._messages: list[str] = []
        self._kinds: set[type[PysbmError]] = set()

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, *messages: str, kind: type[PysbmError] = ModelError) -> None:
        self._messages.extend(messages)
        self._kinds.add(kind)

    @contextmanager
    def noted(self, where: str = "") -> Iterator[None]:
        """Note what the block raises, and carry on after it."""
        try:
            yield
        except PysbmError as error:
            prefix = f"{where}: " if where else ""
            self.add(*(prefix + problem for problem in error.problems), kind=type(error))

    def raise_all(self) -> None:
        if self._messages:
            shared = (k for k in next(iter(self._kinds)).mro() if self._all_are(k))
            kind = next(shared)
            raise (ModelError if kind is PysbmError else kind)(*dict.fromkeys(self._messages))

    def _all_are(self, kind: type) -> bool:
        return all(issubclass(found, kind) for found in self._kinds)


def check_keys(what: str, given: Any, known: Iterable[str]) -> None:
    if not isinstance(given, Mapping):
        raise ModelError(f"Expected a table of {what}s, not {given!r}.")
    known = list(known)
    if unknown := [unknown_name(what, key, known) for key in given if key not in known]:
        raise ModelError(*unknown)
