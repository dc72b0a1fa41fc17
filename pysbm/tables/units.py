"""Converting units, with regard to what is weighed: carbon, a gas, or soil."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import combinations, product
from typing import Any

from pysbm.errors import UnitError
from pysbm.tables.spelling import SECONDS, Factor, factors, time_unit_name, written

__all__ = [
    "SITE_PROPERTIES",
    "as_element",
    "check_spelling",
    "conversion",
    "convert",
    "integrated",
    "per_time",
    "same_kind",
]

#: Properties of a site that link amounts per soil mass, carbon, area, volume and vessel.
SITE_PROPERTIES = {
    "carbon": "g C/kg soil",
    "bulk_density": "g soil/cm3",
    "depth": "cm",
    "soil_mass": "g soil",
    "area": "m2",
}

type _Dimensions = tuple[tuple[str, float], ...]

_C, _N, _O, _H = 12.011, 14.007, 15.999, 1.008
# What each substance is counted as, the grams of that in a mole, and the molar mass.
_CHEMISTRY = {
    "C": ("C", _C, _C),
    "CO2": ("C", _C, _C + 2 * _O),
    "CH4": ("C", _C, _C + 4 * _H),
    "N": ("N", _N, _N),
    "N2": ("N", 2 * _N, 2 * _N),
    "N2O": ("N", 2 * _N, 2 * _N + _O),
    "NO": ("N", _N, _N + _O),
    "NO3": ("N", _N, _N + 3 * _O),
    "NH3": ("N", _N, _N + 3 * _H),
    "NH4": ("N", _N, _N + 4 * _H),
    "O2": ("O2", 2 * _O, 2 * _O),
    "H2O": ("H2O", 2 * _H + _O, 2 * _H + _O),
    "soil": ("soil", 1.0, 1.0),
}
_MASS, _MOLES = (("[mass]", 1),), (("[substance]", 1),)
_VOLUME = (("[length]", 3),)
# The size of a degree in kelvins, and the reading at which water freezes.
_TEMPERATURES = {"K": (1.0, 273.15), "degC": (1.0, 0.0), "degF": (5 / 9, 32.0)}
_AS_MASS_RATIO = {"percent": "cg/g", "permille": "mg/g", "ppm": "ug/g"}
_PREFIXES = {"": 1.0, "k": 1e3, "c": 1e-2, "m": 1e-3, "u": 1e-6, "n": 1e-9}
# Sizes in SI units, as Pint has them. They spare most studies the time that Pint takes to load.
_EVERYDAY: dict[str, tuple[float, _Dimensions]] = {
    **{name: (seconds, (("[time]", 1),)) for name, seconds in SECONDS.items()},
    **{f"{prefix}g": (size / 1e3, _MASS) for prefix, size in _PREFIXES.items()},
    **{f"{prefix}m": (size, (("[length]", 1),)) for prefix, size in _PREFIXES.items()},
    **{f"{prefix}mol": (size, _MOLES) for prefix, size in _PREFIXES.items()},
    "t": (1e3, _MASS),
    "ha": (1e4, (("[length]", 2),)),
    "percent": (1e-2, ()),
    "permille": (1e-3, ()),
    "ppm": (1e-6, ()),
}


@dataclass(frozen=True)
class _Size:
    """A unit as a multiple of base units. Masses of different elements are different dimensions."""

    scale: float
    dimensions: Mapping[str, float]

    def times(self, other: "_Size", power: int) -> "_Size":
        dimensions = Counter(self.dimensions)
        dimensions.update({name: n * power for name, n in other.dimensions.items()})
        return _Size(self.scale * other.scale**power, {d: n for d, n in dimensions.items() if n})


def convert(value: Any, from_unit: str | None, to_unit: str | None) -> Any:
    """Convert a number or array. Where either unit is not given, nothing changes.

    Examples
    --------
    >>> round(convert(22, "mg CO2/g", "mg C/g"), 3)
    6.004
    """
    scale, offset = conversion(from_unit, to_unit)
    return value * scale + offset


def conversion(
    from_unit: str | None,
    to_unit: str | None,
    properties: Mapping[str, tuple[float, str | None]] | None = None,
) -> tuple[float, float]:
    """Return ``(scale, offset)``, such that ``converted = value * scale + offset``.

    ``properties`` gives the value and unit of those ``SITE_PROPERTIES`` that are known.
    """
    if not from_unit or not to_unit or from_unit == to_unit:
        return 1.0, 0.0
    properties = properties or {}
    declared = tuple((name, unit) for name, (_, unit) in properties.items() if unit)
    route = _route(from_unit, to_unit, declared)
    if route is None:
        raise UnitError(_explain(from_unit, to_unit, dict(declared)))
    scale, offset, powers = route
    for name, power in powers.items():
        value = properties[name][0]
        if not value > 0:
            raise UnitError(
                f"Converting {from_unit!r} to {to_unit!r} needs a positive {name}, not {value:g}."
            )
        scale *= value**power
    return scale, offset


def check_spelling(unit: str) -> None:
    """Refuse a unit that cannot be read, or that holds an unknown name."""
    for term in factors(unit):
        if term.name not in _TEMPERATURES:
            _base(term.name, unit)


def same_kind(a: str | None, b: str | None) -> bool:
    """Tell whether one unit converts to the other, given whatever site properties that takes."""
    if not a or not b or a == b:
        return True
    return _route(a, b, tuple(SITE_PROPERTIES.items())) is not None


def integrated(unit: str, time_unit: str) -> str:
    """Return the unit of a rate's total over time.

    Examples
    --------
    >>> integrated("mg C/g/d", "day")
    'mg C g^-1'
    """
    terms, step = list(factors(unit)), time_unit_name(time_unit)
    if Factor(step, None, -1) in terms:
        terms.remove(Factor(step, None, -1))
    else:
        terms.append(Factor(step, None, 1))
    return written(tuple(terms))


def as_element(unit: str) -> str:
    """Return a unit with each gas replaced by the element that models count.

    Examples
    --------
    >>> as_element("mg CO2/g")
    'mg C g^-1'
    """
    terms = factors(unit)
    counted = tuple(
        t._replace(substance=_CHEMISTRY[t.substance][0]) if t.substance else t for t in terms
    )
    return unit if counted == terms else written(counted)


def per_time(unit: str | None) -> str | None:
    """Return the unit of time that a rate is per; None for anything else."""
    names = [name for name, _, power in factors(unit or "") if name in SECONDS and power == -1]
    return names[0] if names else None


@cache
def _route(
    from_unit: str, to_unit: str, properties: tuple[tuple[str, str], ...]
) -> tuple[float, float, dict[str, int]] | None:
    """Return the scale, the offset, and the fewest site properties that bridge the rest."""
    source, target = factors(from_unit), factors(to_unit)
    if source == target:
        return 1.0, 0.0, {}
    if all(
        len(t) == 1 and t[0].name in _TEMPERATURES and t[0].power == 1 for t in (source, target)
    ):
        (old, freezing), (new, frozen) = (_TEMPERATURES[t[0].name] for t in (source, target))
        return old / new, frozen - freezing * old / new, {}
    gases = {t.substance for t in source + target if t.power > 0} - {None, "C", "N", "soil"}
    # Water by weight is not water by volume.
    if len(gases) > 1 or {_ratio_of(source), _ratio_of(target)} == {_MASS, _VOLUME}:
        return None
    ratio = _size(source, target, from_unit).times(_size(target, source, to_unit), -1)
    for count in range(len(properties) + 1):
        for chosen in combinations(properties, count):
            for powers in product((1, -1), repeat=count):
                bridged = ratio
                for (name, unit), power in zip(chosen, powers, strict=True):
                    size = _size(factors(unit), factors(SITE_PROPERTIES[name]), unit)
                    bridged = bridged.times(size, power)
                if not bridged.dimensions:
                    names = [name for name, _ in chosen]
                    return (
                        float(f"{bridged.scale:.15g}"),
                        0.0,
                        dict(zip(names, powers, strict=True)),
                    )
    return None


def _size(terms: tuple[Factor, ...], other: tuple[Factor, ...], unit: str) -> _Size:
    """Size a unit, taking from the ``other`` unit whatever it leaves unsaid."""
    is_share = len(terms) == 1 and terms[0].name in _AS_MASS_RATIO
    if is_share and not terms[0].substance and ("C", -1) in [(t.substance, t.power) for t in other]:
        raise UnitError(f"Write {unit!r} as '% C' for carbon in soil, or as '% of C'.")
    has_mass = any(_base(t.name, written(other))[1] in (_MASS, _MOLES) for t in other)
    if is_share and (has_mass or terms[0].substance):
        part, whole = factors(_AS_MASS_RATIO[terms[0].name])
        terms = (part._replace(substance=terms[0].substance), whole)
    elif not terms and _ratio_of(other) == _MASS and not other[0].substance:
        terms = factors("g/g")
    named = [t.substance for t in other if t.substance and t.power > 0]
    size = _Size(1.0, {})
    for name, substance, power in terms:
        scale, dimensions = _base(name, unit)
        if dimensions in (_MASS, _MOLES):
            if substance is None and power < 0:
                substance = "soil" if dimensions == _MASS else None
            elif substance is None:
                substance = _implied(named, other, moles=dimensions == _MOLES, unit=unit)
            if substance is not None:
                element, grams, molar_mass = _CHEMISTRY[substance]
                scale *= grams / (molar_mass if dimensions == _MASS else 1000)
                dimensions = ((element, 1),)
        size = size.times(_Size(scale, dict(dimensions)), power)
    return size


def _implied(named: list[str], other: tuple[Factor, ...], *, moles: bool, unit: str) -> str:
    """Return what a bare mass or mole count is of: the other unit's element, or else carbon."""
    if not named:
        return "C"
    if moles and named[0] == "N" and all(_base(t.name, unit)[1] != _MOLES for t in other):
        raise UnitError(f"The unit {unit!r} must say moles of what, such as 'N2O' or 'N'.")
    return named[0] if moles else _CHEMISTRY[named[0]][0]


def _ratio_of(terms: tuple[Factor, ...]) -> _Dimensions | None:
    """Return what a unit such as g/kg or m3/m3 is a ratio of; None for any other unit."""
    named = [t for t in terms if not t.name[0].isdigit()]
    if len(named) != 2 or named[0].power <= 0 or named[1].power >= 0:
        return None
    top, bottom = (
        tuple((d, n * abs(t.power)) for d, n in _base(t.name, written(terms))[1]) for t in named
    )
    return top if top == bottom else None


@cache
def _base(name: str, unit: str) -> tuple[float, _Dimensions]:
    if name in _EVERYDAY:
        return _EVERYDAY[name]
    if name[0].isdigit() and 0 < float(name) < math.inf:
        return float(name), ()
    if name in ("ton", "tons"):
        raise UnitError(f"{name!r} in {unit!r} is ambiguous. Write 't' or 'short_ton'.")
    if not name.isidentifier() or name.startswith("_") or not _registry().parse_unit_name(name):
        raise UnitError(f"Unknown unit {name!r}{f' in {unit!r}' * (name != unit)}.")
    scale, base = _registry().get_base_units(name)
    return float(scale), tuple(base.dimensionality.items())


@cache
def _registry() -> Any:
    import pint

    return pint.UnitRegistry()


def _explain(from_unit: str, to_unit: str, declared: dict[str, str]) -> str:
    route = _route(from_unit, to_unit, tuple((SITE_PROPERTIES | declared).items()))
    if route is None:
        return f"{from_unit!r} cannot be converted to {to_unit!r}: they measure different things."
    wanted = [
        f"{name} (in {SITE_PROPERTIES[name]}, say)" for name in route[2] if name not in declared
    ]
    return (
        f"Converting {from_unit!r} to {to_unit!r} needs the site's {' and '.join(wanted)}. "
        "Give the value in the sites table and its unit under units."
    )
