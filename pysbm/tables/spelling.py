"""Reading units as soil scientists write them, such as ``µg C g⁻¹ soil d⁻¹``."""

import re
import unicodedata
from functools import cache
from typing import NamedTuple

from pysbm.errors import UnitError, unknown_name

MAX_UNIT_LENGTH = 200

SECONDS = {
    "second": 1.0,
    "minute": 60.0,
    "hour": 3600.0,
    "day": 86400.0,
    "week": 7 * 86400.0,
    "month": 365.25 * 86400.0 / 12,
    "year": 365.25 * 86400.0,
}

_SPELLINGS = {
    "second": "s sec seconds",
    "minute": "min minutes",
    "hour": "h hr hrs hours",
    "day": "d days",
    "week": "wk weeks",
    "month": "mo months",
    "year": "a y yr yrs years",
    "degC": "°C degreeC degreesC degree_Celsius celsius oC",
    "degF": "°F fahrenheit",
    "K": "kelvin °K",
    "percent": "% pct",
    "permille": "‰ permil",
    "ug": "microg",
    "umol": "micromol",
}
_NAMES = {word: name for name, words in _SPELLINGS.items() for word in [name, *words.split()]}
# "D" or "S" alone could be something else; "Day" cannot.
_NAMES_IN_ANY_CASE = {word.lower(): name for word, name in _NAMES.items() if len(word) > 2}

_SUBSTANCE_SPELLINGS = {
    "C": "carbon SOC OC TOC Corg",
    "N": "nitrogen",
    "soil": "dw dwt DW dry",
    **dict.fromkeys(["CO2", "CH4", "N2O", "NO", "N2", "NO3", "NH4", "NH3", "O2"], ""),
    "H2O": "water",
}
_SUBSTANCES = {
    word: name for name, words in _SUBSTANCE_SPELLINGS.items() for word in [name, *words.split()]
}
_SUBSTANCES |= {word.capitalize(): name for word, name in _SUBSTANCES.items() if word.islower()}
_ANY_SUBSTANCE = "|".join(sorted(_SUBSTANCES, key=len, reverse=True))
_GAS = "CO2|CH4|N2O|NO3|NH4|NH3|NO|N2"
_POWER = r"(?:(?:\s*(?:\^|\*\*)\s*)?(?P<power>[-+]?\d)(?!\d))?"
_TOKEN = re.compile(
    rf"\s*(?:(?P<mark>[/*(])|(?:(?P<number>(?<![A-Za-z\d])\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
    rf"|(?P<word>(?:{_ANY_SUBSTANCE})(?![A-Za-z])|[A-Za-z_°]+|[%‰)])){_POWER})"
)


class Factor(NamedTuple):
    """One term of a unit, such as ``g soil`` to the power -1."""

    name: str
    substance: str | None
    power: int


def time_unit_name(text: str) -> str:
    """Return the full name of a unit of time."""
    name = _name(text.strip())
    if name not in SECONDS:
        raise UnitError(unknown_name("time unit", text, SECONDS))
    return name


@cache
def factors(unit: str) -> tuple[Factor, ...]:
    """Split a unit into its terms. Whether their names exist is not checked here."""
    if len(unit) > MAX_UNIT_LENGTH:
        raise UnitError(f"The unit {unit[:30]!r}... is longer than {MAX_UNIT_LENGTH} characters.")
    text = _respell(unit)
    if text in ("C", "F"):
        return (Factor(f"deg{text}", None, 1),)
    if text in ("", "-", "fraction", "ratio", "dimensionless", "unitless"):
        return ()
    tokens, position = [], 0
    while position < len(text) and (token := _TOKEN.match(text, position)):
        tokens.append(token)
        position = token.end()
    if position < len(text) or text.count("(") != text.count(")") or text[-1] in "/*":
        raise _unreadable(unit)
    terms = _product(tokens, unit)
    if tokens:
        raise _unreadable(unit)
    return tuple(term for term in terms if term.name != "1")


def written(terms: tuple[Factor, ...]) -> str:
    """Write terms as a unit that ``factors`` reads back."""
    words = [
        name + f"^{power}" * (power != 1) + f" {substance}" * bool(substance)
        for name, substance, power in terms
    ]
    return " ".join(words) or "1"


def _name(word: str) -> str:
    return _NAMES.get(word) or _NAMES_IN_ANY_CASE.get(word.lower(), word)


def _respell(unit: str) -> str:
    text = unicodedata.normalize("NFKC", unit.replace("º", "°").replace("˚", "°")).strip()
    for pattern, replacement in [
        ("[−–‐]", "-"),
        ("μ", "u"),
        (r"(?:\^|\*\*)[({]([-+]?\d)[)}]", r"^\1"),
        (r"[·⋅•×]|(?<!\d)\.|\.(?!\d)", " "),
        (r"(?:°|\bdeg(?:rees?)?)[ _]*(C|F)(?:elsius|ahrenheit)?\b", r"deg\1"),
        (r"\bper\b", "/"),
        (r"% ?of\b", "g/100 g"),
        (r"\bof\b", " "),
        (rf"(?:{_GAS})-([CN])\b|([CN])-(?:{_GAS})\b", r"\1\2"),
        (rf"((?<!de)g|mol|\bt)_?(?=(?:{_ANY_SUBSTANCE})(?![A-Za-z]))", r"\1 "),
        (r"\bdry (?:soil|weight|mass)\b", "soil"),
    ]:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _product(tokens: list[re.Match[str]], unit: str) -> list[Factor]:
    """Consume tokens up to a closing bracket. All that follows a slash divides, until a star."""
    terms: list[Factor] = []
    dividing = after_slash = False
    while tokens:
        token = tokens.pop(0)
        power = int(token["power"] or 1)
        word = token["word"] or token["number"]
        if word == ")":
            return [term._replace(power=term.power * power) for term in terms]
        if token["mark"] == "(":
            sign = -1 if dividing else 1
            terms += [term._replace(power=term.power * sign) for term in _product(tokens, unit)]
        elif token["mark"]:
            dividing = token["mark"] == "/"
        elif word in _SUBSTANCES:
            if not terms or terms[-1].substance or after_slash:
                raise _unreadable(unit)
            # In "g soil-1" the power belongs to the gram.
            last = terms.pop()
            terms.append(Factor(last.name, _SUBSTANCES[word], last.power * power))
        else:
            # In "mg/g d-1" the day divides once, not twice.
            terms.append(Factor(_name(word), None, -abs(power) if dividing else power))
        after_slash = token["mark"] == "/"
    return terms


def _unreadable(unit: str) -> UnitError:
    return UnitError(
        f"The unit {unit!r} cannot be read. Write it like 'mg C/g soil/day' or 'umol CO2 m-2 s-1'."
    )
