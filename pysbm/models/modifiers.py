"""Factors by which temperature and moisture scale decay, as SymPy expressions for any model.

Forms and constants are those of SoilR (Sierra, Müller and Trumbore 2012, Geosci. Model Dev. 5,
1045). They are not normalised alike, so a rate constant means something different under each.
"""

from collections.abc import Callable
from functools import partial

import sympy
from sympy import Expr, Max, Min, atan, exp, pi

type Number = Expr | float

_GAS_CONSTANT = 0.008314  # kJ / (mol K)


def arrhenius(kelvin: Number, energy: Number, reference: Number = 283.15) -> Expr:
    """``energy`` is in kJ/mol. The factor is 1 at the ``reference``, in kelvin."""
    return exp(energy / _GAS_CONSTANT * (1 / reference - 1 / kelvin))


def q10(celsius: Number, factor: Number = 2.0, reference: Number = 10.0) -> Expr:
    return sympy.Pow(factor, (celsius - reference) / 10)


def lloyd_taylor(celsius: Number) -> Expr:
    # The formula has a pole at -45.87 °C, towards which it falls to zero.
    return exp(308.56 * (1 / 56.02 - 1 / Max(celsius + 45.87, 0.1)))


def kirschbaum(celsius: Number) -> Expr:
    return exp(-3.764 + 0.204 * celsius * (1 - 0.5 * celsius / 36.9))


def century_poisson(celsius: Number) -> Expr:
    distance = Max((45 - celsius) / 10, 0)
    return distance**0.2 * exp(0.2 / 2.63 * (1 - distance**2.63))


def daycent_exp(celsius: Number) -> Expr:
    return 0.08 * exp(0.095 * celsius)


def daycent_arctan(celsius: Number) -> Expr:
    # The published curve is negative below -11.3 °C, which would run decay backwards.
    return Max(0.56 + 1.46 / pi * atan(0.0309 * pi * (celsius - 15.7)), 0)


def moyano(saturation: Number) -> Expr:
    return 3.11 * saturation - 2.42 * saturation**2


def skopp(saturation: Number) -> Expr:
    return Min(2 * saturation**1.3, 2 * (1 - saturation) ** 0.8)


def gompertz(water_content: Number) -> Expr:
    return exp(-exp(0.824 - 30.8 * water_content))


def century(rain_over_evaporation: Number) -> Expr:
    return 1 / (1 + 30 * exp(-8.5 * rain_over_evaporation))


def candy(saturation: Number) -> Expr:
    capped = Min(saturation, 0.5)
    return 4 * capped * (1 - capped)


def _daycent_water(saturation: Number, best: float, high: float, low: float, shape: float) -> Expr:
    wet = ((saturation - high) / (best - high)) ** (shape * (high - best) / (best - low))
    return wet * Max((saturation - low) / (best - low), 0) ** shape


daycent_fine = partial(_daycent_water, best=0.6, high=1.27, low=0.0012, shape=2.84)
daycent_coarse = partial(_daycent_water, best=0.55, high=1.7, low=-0.007, shape=3.22)

TEMPERATURE: dict[str, Callable[[Number], Expr]] = {
    "lloyd_taylor": lloyd_taylor,
    "kirschbaum": kirschbaum,
    "century_poisson": century_poisson,
    "daycent_exp": daycent_exp,
    "daycent_arctan": daycent_arctan,
}
"""The temperature factors that have no parameter, as functions of °C."""

MOISTURE: dict[str, tuple[Callable[[Number], Expr], str]] = {
    "moyano": (moyano, "saturation"),
    "skopp": (skopp, "saturation"),
    "gompertz": (gompertz, "moisture"),
    "century": (century, "rain_over_evaporation"),
    "candy": (candy, "saturation"),
    "daycent_fine": (daycent_fine, "saturation"),
    "daycent_coarse": (daycent_coarse, "saturation"),
}
"""Each moisture factor, with the driver that it reads."""
