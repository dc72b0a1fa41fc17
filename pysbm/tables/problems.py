"""Wording faults, and telling when one name is a misspelling of another."""

import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher

type Key = tuple[str, str]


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
