"""First-order models of any number of pools: in parallel, in series, or with feedback."""

from functools import partial
from typing import Any

import numpy as np
import sympy

from pysbm.errors import ModelError, unknown_name
from pysbm.models import modifiers
from pysbm.soil_model import SoilModel
from pysbm.system import Prior
from pysbm.tables.spelling import SECONDS, time_unit_name

_MOST_POOLS = 12
_FASTEST, _SLOWEST, _LONE = 0.05, 1e-4, 1e-3  # typical rates per day
_ANY_SHARE = Prior("Uniform", lower=0, upper=1)
_WETNESS: dict[str, dict[str, Any]] = {
    "moisture": {"unit": "m3/m3", "upper": 1, "description": "volumetric water content"},
    "saturation": {
        "upper": 1,
        "shared": "moisture / porosity",
        "description": "water-filled share of the pore space",
    },
    "rain_over_evaporation": {"description": "rain over potential evapotranspiration"},
}
_DESCRIPTIONS = {
    "one_pool": "One pool that decays at a first-order rate.",
    "parallel": "Independent pools that share the input.",
    "series": "Each pool passes part of its loss to the next, slower one.",
    "feedback": "Each pool passes part of its loss to both of its neighbours.",
}


def _define(
    structure: str,
    /,
    pools: int = 2,
    temperature: str | None = None,
    moisture: str | None = None,
    time_unit: str = "day",
    unit: str = "mg C g^-1",
) -> SoilModel:
    """``temperature`` and ``moisture`` name factors in ``modifiers``; ``unit`` is the pools'."""
    allowed = range(1, 2) if structure == "one_pool" else range(2, _MOST_POOLS + 1)
    if pools not in allowed:
        raise ModelError(f"{structure} can have {allowed[0]} to {allowed[-1]} pools, not {pools}.")
    source = "Sierra, Müller and Trumbore 2012, Geosci. Model Dev. 5, 1045"
    m = SoilModel(structure, time_unit, description=_DESCRIPTIONS[structure], source=source)
    numbers, flux_unit = range(1, pools + 1), f"{unit} {time_unit}^-1"
    x = {j: m.pool(f"x{j}", unit=unit) for j in numbers}
    given = m.driver("xi", 1.0, lower=0, description="any further factor on all decay")
    climate = m.derived("climate", given * _temperature(m, temperature) * _moisture(m, moisture))

    days = SECONDS[time_unit_name(time_unit)] / SECONDS["day"]
    typical = np.geomspace(_FASTEST, _SLOWEST, pools) if pools > 1 else [_LONE]
    k: dict[int, sympy.Symbol] = {}
    for j, per_day in zip(numbers, typical, strict=True):
        rate = float(f"{per_day * days:.2g}")
        k[j] = m.parameter(
            f"k{j}",
            rate,
            unit=f"1/{time_unit}",
            prior=Prior("LogNormal", mu=float(np.log(rate)), sigma=2),
            bounds=(0, k.get(j - 1)),  # in order, so that pools cannot swap labels
            description=f"loss rate of x{j}",
        )

    for j in numbers:
        onward = [j + 1] * (structure in ("series", "feedback")) + [j - 1] * (
            structure == "feedback"
        )
        respired = sympy.S.One
        for i in (i for i in onward if i in x):
            share = m.parameter(
                f"a{i}{j}",
                0.2,
                description=f"share of x{j}'s loss to x{i}",
                bounds=(0, 1),
                prior=_ANY_SHARE,
            )
            if respired != 1:
                m.bound(share, upper=respired)
            m.flux(x[j], x[i], share * k[j] * climate * x[j])
            respired -= share
        m.flux(x[j], None, respired * k[j] * climate * x[j])

    plants = m.driver("plant_carbon", 0.0, unit=flux_unit, lower=0, description="input from plants")
    unshared = sympy.S.One
    for j in numbers:
        share = unshared
        if structure == "parallel" and j < pools:
            about = f"share of the remaining plant carbon that enters x{j}"
            share *= m.parameter(f"g{j}", 0.5, bounds=(0, 1), description=about)
        steady = m.parameter(
            f"u{j}", 0.0, unit=flux_unit, lower=0, description=f"constant input to x{j}"
        )
        m.flux(None, x[j], steady + share * plants)
        unshared -= share
    m.output("soc", sum(x.values()), unit=unit, description="all organic carbon")
    return m


def _temperature(m: SoilModel, name: str | None) -> sympy.Expr:
    if name is None:
        return sympy.S.One
    if name not in (known := ("q10", "arrhenius", *modifiers.TEMPERATURE)):
        raise ModelError(unknown_name("temperature factor", name, known))
    celsius = m.driver("temperature", unit="°C", lower=-80, upper=80, description="of the soil")
    if name in modifiers.TEMPERATURE:
        return modifiers.TEMPERATURE[name](celsius)
    reference = m.parameter("T_ref", 10.0, unit="°C", description="temperature of the rates k")
    if name == "q10":
        prior = Prior("LogNormal", mu=float(np.log(2.2)), sigma=0.3)
        return modifiers.q10(celsius, m.parameter("Q10", 2.0, prior=prior, lower=1), reference)
    prior = Prior("Normal", mu=60, sigma=20)
    energy = m.parameter(
        "Ea", 60.0, unit="kJ/mol", prior=prior, lower=0, description="activation energy"
    )
    return modifiers.arrhenius(celsius + 273.15, energy, reference + 273.15)


def _moisture(m: SoilModel, name: str | None) -> sympy.Expr:
    if name is None:
        return sympy.S.One
    if name not in modifiers.MOISTURE:
        raise ModelError(unknown_name("moisture factor", name, modifiers.MOISTURE))
    factor, driver = modifiers.MOISTURE[name]
    return factor(m.driver(driver, lower=0, **_WETNESS[driver]))


one_pool = SoilModel.with_variants(partial(_define, "one_pool"), pools=1)
parallel = SoilModel.with_variants(partial(_define, "parallel"))
series = SoilModel.with_variants(partial(_define, "series"))
feedback = SoilModel.with_variants(partial(_define, "feedback"))
