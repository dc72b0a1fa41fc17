"""A wetland column of CH4, O2 and CO2, after sqHIMMELI.

Its structure and the roles of its 14 calibrated parameters follow Susiluoto's description. The
equations and all numbers are recalled or chosen, and were not checked against the original.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Eq, Expr, Max, Piecewise, exp

from pysbm.errors import ModelError, unknown_name
from pysbm.models._himmeli_heat import temperature_profile
from pysbm.soil_model import SoilModel
from pysbm.system import Prior, below, column_sum

DESCRIPTION = (
    "A model after sqHIMMELI: CH4, O2 and CO2 in a peat column under a moving water table."
)
SOURCE = "After Raivonen et al. 2017, GMD 10, 4665, and Susiluoto et al. 2018, GMD 11, 1199"
GRID = (*[0.025] * 8, *[0.05] * 4, 0.1, 0.1, 0.2, 0.2, 0.5, 0.5)
SECONDS_PER_DAY, DAYS_PER_YEAR, FREEZING = 86_400, 365.25, 273.15
PLANT_TRANSPORT = ("gas", "dissolved")
_RATE, _DISSOLVED, _FLUX = "mol m-3 s-1", "mol m-3", "nmol {} m-2 s-1"

# Unit, default, bounds, the mean and sd of a normal prior (or else it is uniform), and meaning.
_CALIBRATED = {
    "tau_exu": ("day", 14, (3, 30), (14, 2.5), "lifetime of exudates"),
    "zeta": (None, 0.5, (0.01, 0.99), (0.5, 0.2), "share of NPP that roots exude"),
    "tau_cato": ("year", 15_000, (1_000, 30_000), None, "lifetime of peat at 0 °C"),
    "Q10": (None, 3.5, (1.7, 16), (4.5, 1.5), "temperature response of peat decay"),
    "f_exu": (None, 0.635, (0.5, 0.77), (0.635, 0.06), "CH4 share of anaerobic exudate decay"),
    "V_R": (_RATE, 1e-5, (2e-6, 1e-4), (1e-5, 2e-5), "fastest aerobic respiration at 283 K"),
    "E_R": ("J mol-1", 5e4, (2e4, 8e4), (5e4, 5e3), "activation energy of aerobic respiration"),
    "V_O": (_RATE, 1e-5, (2e-6, 3e-4), (1e-5, 2e-5), "fastest CH4 oxidation at 283 K"),
    "E_O": ("J mol-1", 5e4, (2e4, 8e4), (5e4, 5e3), "activation energy of CH4 oxidation"),
    "lambda_root": ("m", 0.2517, (0.01, 0.4), (0.125, 0.25), "depth scale of roots"),
    "rho_root": ("m2 kg-1", 0.085, (0.05, 0.4), (0.085, 0.0425), "root-ending area per biomass"),
    "tau_root": (None, 1.5, (1, 5), (1.5, 0.2), "tortuosity of roots"),
    "f_Da": (None, 0.8, (0.01, 1), (0.8, 0.2), "diffusivity factor of air-filled peat"),
    "f_Dw": (None, 0.8, (0.01, 1), (0.8, 0.2), "diffusivity factor of water-filled peat"),
}
# Unit, value, upper bound and meaning.
_FIXED = {
    "porosity": (None, 0.85, 1, "pore share of the peat's volume"),
    "eta": ("m3 mol-1", 400, None, "inhibition of CH4 production by O2"),
    "K_R": (_DISSOLVED, 0.02, None, "half-saturation of aerobic respiration in O2"),
    "K_CH4": (_DISSOLVED, 0.03, None, "half-saturation of CH4 oxidation in CH4"),
    "K_O2": (_DISSOLVED, 0.03, None, "half-saturation of CH4 oxidation in O2"),
    "f_peat": (None, 0.4, 1, "CH4 share of anaerobic peat decay"),
    "rho_C": ("mol C m-3", 2667, None, "carbon density of peat"),
    "SLA": ("m2 kg-1", 15, None, "specific leaf area"),
    "k_e": ("s-1", 1 / 1800, None, "rate of ebullition"),
    "delta": (None, 0.02, None, "oversaturation over which ebullition sets in"),
    "P_0": ("Pa", 101_325, None, "air pressure"),
    "R": ("J mol-1 K-1", 8.314, None, "gas constant"),
    "x_CH4": (None, 1.9e-6, 1, "mole fraction of CH4 in air"),
    "x_O2": (None, 0.209, 1, "mole fraction of O2 in air"),
    "x_CO2": (None, 4e-4, 1, "mole fraction of CO2 in air"),
}
_YEARLY = {
    name: {
        "by": "year",
        "scale": "natural",
        "sd": {"family": "ScaledInverseChi", "nu": 4, "sigma": spread},
    }
    for name, spread in (("zeta", 0.1), ("Q10", 1.0))
}
_ERRORS = {
    "family": "laplace",
    "arma": [2, 1],
    "seasonal": True,
    "priors": {
        "sigma_seasonal": {"family": "LogNormal", "mu": math.log(0.1), "sigma": 1},
        # Errors that last much over ten days take the seasonal course away from the model.
        "partial_ar_1": {"family": "Uniform", "lower": -1, "upper": 0.9},
    },
}


class _Physics(NamedTuple):
    """How a gas dissolves (dissolved over gaseous concentration) and diffuses (m2 s-1)."""

    solubility: Expr
    in_air: Expr
    in_water: Expr


class _Gas(NamedTuple):
    """A gas's pool, and the gaseous concentrations in each layer and in the atmosphere."""

    dissolved: sympy.Symbol
    gaseous: Expr
    atmospheric: Expr
    physics: _Physics


def _physics(T: Expr) -> dict[str, _Physics]:
    def henry(at_298: float, slope: float) -> Expr:
        return at_298 * exp(slope * (1 / T - 1 / 298)) * T / 12.2

    warmth = T / FREEZING
    return {
        "CH4": _Physics(henry(1.3e-3, 1700), 1.9e-5 * warmth**1.82, 1.5e-9 * T / 298),
        "O2": _Physics(henry(1.3e-3, 1500), 1.8e-5 * warmth**1.82, 2.4e-9 * T / 298),
        "CO2": _Physics(henry(3.4e-2, 2400), 1.47e-5 * warmth**1.792, 1.81e-6 * exp(-2032.6 / T)),
    }


def _ramp(x: Expr, width: float = 0.005) -> Expr:
    """``max(x, 0)`` with a rounded corner."""
    return Piecewise((0, x <= -width), ((x + width) ** 2 / (4 * width), x < width), (x, True))


class _Column(SoilModel):
    """The parts of the definition, and the quantities that they share.

    Rates are written per second, as their parameters are, and become daily as they are declared.
    """

    def __init__(self, grid: Sequence[float], probes: Sequence[float], diffusivity: float) -> None:
        super().__init__(
            "himmeli", "day", solver="backward_euler", description=DESCRIPTION, source=SOURCE
        )
        self.layer, self.d, self.z = self.layers(grid, unit="m")
        self.substance("CH4", C=1, H=4)
        self.substance("O2", O=2)
        self.substance("CO2", C=1, O=2)
        self.substance("H2O", H=2, O=1)
        self.p = self._parameters()
        self.w = self.driver(
            "water_table_depth", unit="m", lower=-5, upper=10, description="negative when flooded"
        )
        self.npp = self.driver(
            "npp", unit="mol C m-2 s-1", lower=0, upper=2e-4, description="net primary production"
        )
        self.leaf_area = self.driver(
            "leaf_area", unit="m2 m-2", lower=0, upper=20, description="of plants that conduct gas"
        )
        self.T = self._temperature(np.cumsum(grid) - np.divide(grid, 2), probes, diffusivity)

        top, bottom, scale = self.z - self.d / 2, self.z + self.d / 2, self.p["lambda_root"]
        wet = (_ramp(bottom - self.w) - _ramp(top - self.w)) / self.d
        self.wet = self.derived("wet", wet, description="share of the layer under water")
        roots = (exp(-top / scale) - exp(-bottom / scale)) / (1 - exp(-math.fsum(grid) / scale))
        self.roots = self.derived("roots", roots, description="the layer's share of the roots")
        self.gases = self._gases()

    def _parameters(self) -> dict[str, sympy.Symbol]:
        symbols = {}
        for name, (unit, default, bounds, normal, meaning) in _CALIBRATED.items():
            uniform = Prior("Uniform", lower=bounds[0], upper=bounds[1])
            prior = Prior("Normal", mu=normal[0], sigma=normal[1]) if normal else uniform
            symbols[name] = self.parameter(
                name, default, unit=unit, prior=prior, bounds=bounds, description=meaning
            )
        for name, (unit, value, upper, meaning) in _FIXED.items():
            symbols[name] = self.parameter(
                name, value, unit=unit, lower=0, upper=upper, description=meaning
            )
        return symbols

    def _temperature(
        self, centres: np.ndarray, probes: Sequence[float], diffusivity: float
    ) -> Expr:
        names = (
            [f"temperature_{n + 1}" for n in range(len(probes))] if probes[1:] else ["temperature"]
        )
        measured = [
            self.driver(name, unit="degC", lower=-60, upper=60, description=f"of peat at {z:g} m")
            for name, z in zip(names, probes, strict=True)
        ]
        profile = partial(
            temperature_profile,
            probe_depths=list(probes),
            depths=centres.tolist(),
            diffusivity=diffusivity,
        )
        celsius = self.prepared("peat_temperature", profile, measured, layered=True)
        self.output("temperature_profile", celsius, unit="degC")
        return self.derived("T", celsius + FREEZING, unit="K")

    def _at_top(self, value: Expr) -> Expr:
        return Piecewise((value, Eq(self.layer, 1)), (0, True))

    def _gases(self) -> dict[str, _Gas]:
        p, gases = self.p, {}
        surface = self.derived("T_top", column_sum(self._at_top(self.T)), unit="K")
        at_depth = {"CH4": 0.5, "O2": 0.0, "CO2": 1.0}
        for name, formulas in _physics(self.T).items():
            labels = (f"k_{name}", f"D_air_{name}", f"D_water_{name}")
            physics = _Physics(*map(self.derived, labels, formulas))
            air = self.derived(f"air_{name}", p[f"x_{name}"] * p["P_0"] / (p["R"] * surface))
            is_deep = (self.z > 0.4) | (self.wet > 0.5 if name == "O2" else False)
            pool = self.pool(
                name,
                unit=f"mol {name} m-3",
                substance=name,
                layered=True,
                storage=p["porosity"] * self.d,
                initial=Piecewise((at_depth[name], is_deep), (physics.solubility * air, True)),
                description="dissolved in pore water",
            )
            gases[name] = _Gas(pool, pool / physics.solubility, air, physics)
        return gases

    def add_reactions(self) -> None:
        """Exudates and peat decay to CO2, some of which becomes CH4. Oxygen burns peat and CH4."""
        p, (CH4, O2, CO2) = self.p, (gas.dissolved for gas in self.gases.values())
        exudates = self.pool("exudates", unit="mol C m-2", initial=0, description="of roots")
        self.flux(None, exudates, SECONDS_PER_DAY * p["zeta"] * self.npp, "exudation")

        def arrhenius(energy: str) -> Expr:
            return exp(p[energy] / p["R"] * (1 / 283 - 1 / self.T))

        release = self.roots * exudates / (p["tau_exu"] * SECONDS_PER_DAY)
        peat_rate = p["Q10"] ** ((self.T - FREEZING) / 10) / (p["tau_cato"] * DAYS_PER_YEAR)
        peat = self.wet * self.d * p["rho_C"] * peat_rate / SECONDS_PER_DAY
        production = p["f_exu"] * self.wet * release / (1 + p["eta"] * O2) + p["f_peat"] * peat
        aerobic = self.d * p["V_R"] * arrhenius("E_R") * O2 / (p["K_R"] + O2)
        saturation = CH4 / (p["K_CH4"] + CH4) * O2 / (p["K_O2"] + O2)
        oxidation = self.d * p["V_O"] * arrhenius("E_O") * saturation
        anaerobic = {"H2O": -2, CO2: 1, "H": 4}
        for name, of, rate, gains in (
            ("exudate_decay", "C", release, {exudates: -1, **anaerobic}),
            ("peat_decay", "C", peat, {"C": -1, **anaerobic}),
            ("aerobic_respiration", "C", aerobic, {"C": -1, O2: -1, CO2: 1}),
            ("CH4_production", "CH4", production, {CO2: -1, "H": -8, CH4: 1, "H2O": 2}),
            ("CH4_oxidation", "CH4", oxidation, {CH4: -1, O2: -2, CO2: 1, "H2O": 2}),
        ):
            per_second = self.derived(f"{name}_rate", rate, unit="mol m-2 s-1")
            self.reaction(name, SECONDS_PER_DAY * per_second, gains)
            self._report(name, of, per_second)

    def add_transport(self, plants: str) -> None:
        """Each gas diffuses, passes through plants, and bubbles out of oversaturated water."""
        p = self.p
        gaseous = sum(gas.gaseous for gas in self.gases.values())
        nitrogen = 0.78 * p["P_0"]
        ambient = p["P_0"] + 9810 * Max(self.z - self.w, 0)
        x = self.derived("oversaturation", 1 - ambient / (p["R"] * self.T * gaseous + nitrogen))
        # Exactly zero below saturation: any tail would strip gas, since ebullition is so fast.
        onset = Piecewise((x**3 / (x**2 + p["delta"] ** 2), x > 0), (0, True))
        bubbling = self.derived("bubbling", p["k_e"] * p["porosity"] * self.wet * self.d * onset)
        root_ends = p["rho_root"] * self.leaf_area / p["SLA"] * self.roots
        stems = self.derived("stems", root_ends * p["f_Da"] / (p["tau_root"] * Max(self.z, 0.05)))
        for name, gas in self.gases.items():
            excess = gas.gaseous - gas.atmospheric
            driving = excess * gas.physics.solubility if plants == "dissolved" else excess
            through_plants = stems * gas.physics.in_air * driving
            self._emit(name, self._diffuse(name), through_plants, bubbling * gas.gaseous)

    def _diffuse(self, name: str) -> Expr:
        """Join the layers by resistances in series, and return the flux out of the top one."""
        pool, u, air, (k, in_air, in_water) = self.gases[name]
        # A layer's concentration is that in the middle of its wet part.
        half_wet = self.wet * self.d / (2 * self.p["f_Dw"] * k * in_water)
        dry = (1 - self.wet) * self.d / (self.p["f_Da"] * in_air)
        to_top = self.derived(f"resistance_{name}", half_wet + dry, unit="s m-1")
        self.exchange(pool, SECONDS_PER_DAY * (u - below(u)) / (half_wet + below(to_top)))
        pond = _ramp(-self.w) / (k * in_water)
        return self._at_top((u - air) / (to_top + pond))

    def _emit(self, name: str, *pathways: Expr) -> None:
        diffusion, plants, bubbles = (
            self.derived(f"{name}_{pathway}_rate", rate, unit="mol m-2 s-1")
            for pathway, rate in zip(("surface", "plant", "bubble"), pathways, strict=True)
        )
        total = diffusion + plants + bubbles
        self.flux(self.gases[name].dissolved, None, SECONDS_PER_DAY * total, f"{name}_flux")
        # Bubbles that rise into drained peat reach the air by diffusion.
        flooded = Piecewise((1, self.w <= 0), (0, True))
        parts = {
            f"{name}_plants": plants,
            f"{name}_diffusion": diffusion + (1 - flooded) * bubbles,
            f"{name}_ebullition": flooded * bubbles,
        }
        for part, rate in parts.items():
            self._report(part, name, rate)
        self.output(f"{name}_flux", " + ".join(parts), unit=_FLUX.format(name))
        self._report(f"{name}_all_ebullition", name, bubbles)

    def _report(self, name: str, substance: str, rate: Expr) -> None:
        self.output(name, 1e9 * column_sum(rate), unit=_FLUX.format(substance))


def _numbers(name: str, given: object) -> list[float]:
    try:
        values = np.atleast_1d(np.asarray(given, dtype=float))
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim > 1 or not len(values) or not np.isfinite(values).all():
        raise ModelError(f"{name} must be a list of numbers, in metres, not {given!r}.")
    return values.tolist()


def _define(
    plants: str = "gas",
    pooled: bool = False,
    grid: Sequence[float] = GRID,
    probe_depths: Sequence[float] = (0.0,),
    thermal_diffusivity: float = 1.3e-7,
) -> SoilModel:
    """Define the model.

    Parameters
    ----------
    plants
        Whether the difference in ``"gas"`` or in ``"dissolved"`` concentration drives plant
        transport. Which the original uses is not known.
    pooled
        Whether ``zeta`` and ``Q10`` are the same in all years.
    grid
        The thickness of each layer in metres, from the top.
    probe_depths
        The depth in metres of the driver ``temperature``, or of ``temperature_1``,
        ``temperature_2`` and so on.
    thermal_diffusivity
        Of the peat below the deepest probe, in m2 s-1.
    """
    if plants not in PLANT_TRANSPORT:
        raise ModelError(unknown_name("plant transport", plants, PLANT_TRANSPORT))
    if not isinstance(pooled, bool):
        raise ModelError(f"pooled is true or false, not {pooled!r}.")
    probes = _numbers("probe_depths", probe_depths)
    if not 0 <= probes[0] <= probes[-1] <= 4 or any(a >= b for a, b in pairwise(probes)):
        raise ModelError(f"probe_depths must increase, from 0 to at most 4 metres; got {probes}.")
    if not (isinstance(thermal_diffusivity, float) and 1e-9 <= thermal_diffusivity <= 1e-5):
        raise ModelError(
            f"thermal_diffusivity must be 1e-9 to 1e-5 m2 s-1, not {thermal_diffusivity!r}."
        )
    model = _Column(_numbers("grid", grid), probes, thermal_diffusivity)
    model.add_reactions()
    model.add_transport(plants)
    model.defaults(
        vary={} if pooled else _YEARLY,
        errors={"CH4_flux": _ERRORS, "CO2_flux": _ERRORS},
        initial={"cycles": 3, "days": 365},
    )
    return model


himmeli = SoilModel.with_variants(_define)
