"""Collecting faults, so that all are reported together."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher

from pysbm.errors import DataError, UnitError

type Key = tuple[str, str]

SHOWN_PER_CAUSE = 5


class Problems:
    """Messages to raise as one ``DataError``. Of those with one cause, the first few are kept."""

    def __init__(self) -> None:
        self._messages: dict[str, type[DataError]] = {}
        self._causes: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, message: str, cause: str | None = None) -> None:
        if message in self._messages:
            return
        if cause is not None:
            self._causes[cause] += 1
            if self._causes[cause] > SHOWN_PER_CAUSE:
                return
        self._messages[message] = DataError

    @contextmanager
    def collect(self, prefix: str = "", cause: str | None = None) -> Iterator[None]:
        """Keep the problems of a ``DataError`` raised in the block, and carry on after it."""
        try:
            yield
        except DataError as error:
            for problem in error.problems:
                self.add(prefix + problem, cause)
                if prefix + problem in self._messages:
                    self._messages[prefix + problem] = type(error)

    def raise_any(self) -> None:
        if self._messages:
            raise self.error()

    def error(self) -> DataError:
        rest = [
            f"{count - SHOWN_PER_CAUSE:,} more of the same for {cause}."
            for cause, count in self._causes.items()
            if count > SHOWN_PER_CAUSE
        ]
        kind = UnitError if set(self._messages.values()) == {UnitError} else DataError
        return kind(*self._messages, *rest)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = [repr(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" * (len(texts) > most))


def place(key: Key) -> str:
    """Word a site and series for the middle of a sentence; empty if there are neither."""
    site, series = key
    return f" at site {site!r}" * bool(site) + f" in series {series!r}" * bool(series)


def plain(name: str) -> str:
    """Return a name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def spelt_as(name: str, known: Collection[str]) -> str:
    """Return the one known name that differs from ``name`` only in case; else ``name``.

    In short names case tells things apart, as with ``T`` and ``t``.
    """
    if name in known or len(plain(name)) < 3:
        return name
    alike = [other for other in known if folded(other) == folded(name)]
    return alike[0] if len(alike) == 1 else name


def folded(name: str) -> str:
    return "_".join(name.casefold().split())


def resembles(given: str, wanted: str) -> bool:
    """Tell whether ``given`` is likely another spelling of ``wanted``."""
    a, b = plain(given), plain(wanted)
    if a == b:
        return True
    if min(len(a), len(b)) < 4 or (a[-1].isdigit() and b[-1].isdigit() and a[:-1] == b[:-1]):
        return False
    return (
        b in re.split(r"[\W_]+", given.casefold())
        or plain(re.split(r"[(\[]", given)[0]) == b
        or b.startswith(a)
        or sorted(a) == sorted(b)
        or SequenceMatcher(None, a, b).ratio() >= 0.8
    )
