"""Field efflux: the CO2 of roots, added to what a model respires or mixed into its signature."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd
import sympy

from pysbm.calibration.noise import POSITIVE
from pysbm.calibration.simulator import Simulator
from pysbm.errors import DataError, ModelError, Problems
from pysbm.system.expressions import parse, symbol
from pysbm.system.quantities import Parameter, Prior
from pysbm.tables import Data, Stream
from pysbm.tables.units import convert

RESPIRATION = "respiration"
ROOT_RATE, ROOT_Q10, ROOT_SHARE = "root_respiration", "root_q10", "root_share"
# Outputs that are a property of what is respired, and that property of the CO2 of roots.
_SIGNATURES = {"D14C_respired": "D14C_atmosphere"}
_USUAL_Q10 = 2.0


def with_root_defaults(
    streams: Mapping[str, Stream], simulator: Simulator, named: Collection[str], problems: Problems
) -> dict[str, Stream]:
    """Say what roots mix into each signature, and how much, where the streams do not.

    Their share follows from the root term of a measured efflux. With none, it is a parameter.
    """
    totals = {n: s for n, s in streams.items() if s.efflux == "total"}
    effluxes = [s for s in totals.values() if not s.root_signature and s.output not in _SIGNATURES]
    amount: dict[str, str | None] = {"root_share": ROOT_SHARE}
    if effluxes:
        amount = {"root": effluxes[0].root, "root_share": effluxes[0].root_share}
    elif ROOT_RATE in {*named, *simulator.outputs}:
        amount = {}
    completed = dict(streams)
    for name, stream in streams.items():
        if stream.output in _SIGNATURES and stream.efflux is None:
            problems.add(
                f"Stream {name!r}: roots respire recent carbon, which must not pass as fast decay. "
                "Declare its efflux: 'heterotrophic' (a jar or a trenched plot), or 'total'.",
                kind=DataError,
            )
        if name in totals and (
            signature := stream.root_signature or _SIGNATURES.get(stream.output or "")
        ):
            own = {} if stream.root or stream.root_share else amount
            completed[name] = stream.model_copy(update={"root_signature": signature, **own})
    return completed


def with_roots(
    expression: sympy.Expr,
    stream: Stream,
    simulator: Simulator,
    thermometer: str | None,
    *,
    per_area: bool,
) -> sympy.Expr:
    """Return what a stream measures, given what it would without roots.

    ``thermometer`` is the unit of the temperature to which roots respond, if there is one.
    """
    decay = symbol(RESPIRATION)
    if stream.root_signature:
        root = root_term(stream, simulator, thermometer)
        share = parse(stream.root_share) if stream.root_share else root / (decay + root)
        return (1 - share) * expression + share * parse(stream.root_signature)
    if not expression.has(decay):
        if stream.efflux == "total":
            raise ModelError(
                f"A root term is added to {RESPIRATION}, which this stream lacks. "
                "If it measures a property of the efflux, give that of roots as root_signature."
            )
        return expression
    if stream.efflux is None and per_area:
        raise DataError(
            "Respiration per area may include roots, which must not pass as decomposition. "
            "Declare the stream's efflux: 'heterotrophic' (trenched, bare or partitioned), "
            "or 'total' to add a root term."
        )
    if stream.efflux != "total":
        return expression
    return expression.xreplace({decay: decay + root_term(stream, simulator, thermometer)})


def root_term(stream: Stream, simulator: Simulator, thermometer: str | None) -> sympy.Expr:
    if stream.root:
        return parse(stream.root)
    if stream.root_share:
        return symbol(RESPIRATION) * (1 / (1 - parse(stream.root_share)) - 1)
    if ROOT_RATE in simulator.outputs or thermometer is None:
        return symbol(ROOT_RATE)
    return symbol(ROOT_RATE) * symbol(ROOT_Q10) ** root_warmth(symbol("temperature"), thermometer)


def temperature_unit(simulator: Simulator, data: Data) -> str | None:
    """Return the unit of the model's driver ``temperature``, or of the column that it reads."""
    if own := simulator.drivers.get("temperature"):
        return None if own.layers else own.unit
    ways = (way for need in simulator.drivers.values() for way in need.shared)
    if "temperature" in data.driver_names and any("temperature" in way.sources for way in ways):
        return data.units.get("temperature", "degC")
    return None


def root_parameters(
    rates: pd.Series | None, unit: str | None, warmth: float = 0.0
) -> dict[str, Parameter]:
    """Return the parameters of the default root term. Roots give about half of the ``rates``.

    ``warmth`` is the exponent of ``root_q10`` at the usual temperature of those rates.
    """
    prior = None
    if rates is not None and rates.mean() > 0:
        prior = Prior("LogNormal", mu=math.log(rates.mean() / 2 / _USUAL_Q10**warmth), sigma=0.7)
    q10 = Prior("LogNormal", mu=math.log(_USUAL_Q10), sigma=0.3)
    return {
        ROOT_RATE: Parameter(unit=unit, prior=prior, lower=POSITIVE),
        ROOT_Q10: Parameter(prior=q10, lower=POSITIVE),
        ROOT_SHARE: Parameter(
            prior=Prior("Beta", alpha=5, beta=5), lower=POSITIVE, upper=(sympy.S.One,)
        ),
    }


def root_warmth(temperature: Any, unit: str | None) -> Any:
    """Return the tens of degrees above 10 °C."""
    ten, twenty = (convert(t, "degC", unit) for t in (10.0, 20.0))
    return (temperature - ten) / (twenty - ten)
