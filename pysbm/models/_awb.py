"""AWB: the microbe and enzyme model after Allison, Wallenstein and Bradford (2010)."""

from pysbm.errors import ModelError, unknown_name
from pysbm.models._warming import CARBON, WarmingModel
from pysbm.soil_model import SoilModel

# Whether substrate and catalyst saturate depolymerisation, and whether microbes saturate uptake.
_KINETICS = {"mm": (1, 0, 0), "reverse_mm": (0, 1, 0), "eca": (1, 1, 1)}


def _define(kinetics: str = "mm") -> SoilModel:
    """``kinetics``: Michaelis-Menten, its reverse, or the equilibrium chemistry approximation."""
    if kinetics not in _KINETICS:
        raise ModelError(unknown_name("kinetics", kinetics, _KINETICS))
    by_S, by_E, by_M = _KINETICS[kinetics]
    m = WarmingModel("awb", "Enzymes dissolve soil carbon; microbes take it up and make enzymes.")
    S, S0 = m.resting_pool("S", 100, "soil organic carbon")
    D, D0 = m.resting_pool("D", 0.2, "dissolved organic carbon")
    M, M0 = m.resting_pool("M", 2, "microbial biomass")
    E, E0 = m.resting_pool("E", 0.1, "enzymes")
    V_ref = m.uncertain("V_ref", 0.4, (0, 1), "fastest depolymerisation", "1/hour")
    V_U_ref = m.uncertain("V_U_ref", 0.01, (0.001, 0.1), "fastest uptake", "1/hour")
    V = V_ref * m.warming("Ea_V", "depolymerisation")
    V_U = V_U_ref * m.warming("Ea_VU", "uptake")
    warming_K = m.warming("Ea_K", "the half-saturation of depolymerisation")
    warming_KU = m.warming("Ea_KU", "the half-saturation of uptake")
    E_C_ref = m.uncertain("E_C_ref", 0.4, (0.01, 0.9), "carbon use efficiency at T_ref")
    m_t = m.uncertain("m_t", 0.002, (0, 0.03), "fall in that efficiency with warming", "1/K")
    a_MS = m.uncertain("a_MS", 0.5, (0.1, 0.9), "share of dead microbes that becomes soil carbon")
    r_L = m.constant("r_L", 5e-4, "1/hour", "enzyme loss rate")

    inputs = m.I_S + m.I_D
    F_D0 = inputs / (1 - E_C_ref)
    r_E = r_L * E0 / M0
    r_M = m.derived("r_M", E_C_ref * F_D0 / M0 - r_E, unit="1/hour")
    F_S0 = m.I_S + a_MS * r_M * M0
    crowding_S0, crowding_D0 = by_S * S0 + by_E * E0, D0 + by_M * M0
    K = m.derived("K", V_ref * E0 * S0 / F_S0 - crowding_S0, unit=CARBON)
    K_U = m.derived("K_U", V_U_ref * M0 * D0 / F_D0 - crowding_D0, unit=CARBON)
    # Beyond these, r_M, K or K_U is negative.
    m.bound(E_C_ref, lower=r_L * E0 / (inputs + r_L * E0))
    m.bound(V_ref, lower=F_S0 * crowding_S0 / (E0 * S0))
    m.bound(V_U_ref, lower=F_D0 * crowding_D0 / (M0 * D0))

    F_S = m.derived("F_S", V * E * S / (K * warming_K + by_S * S + by_E * E))
    F_D = m.derived("F_D", V_U * M * D / (K_U * warming_KU + D + by_M * M))
    E_C = m.derived("E_C", E_C_ref - m_t * (m.T - m.T_ref))
    m.flux(None, S, m.I_S)
    m.flux(None, D, m.I_D)
    m.flux(S, D, F_S)
    m.flux(D, M, E_C * F_D)
    m.flux(D, None, (1 - E_C) * F_D)
    m.flux(M, S, a_MS * r_M * M)
    m.flux(M, D, (1 - a_MS) * r_M * M)
    m.flux(M, E, r_E * M)
    m.flux(E, D, r_L * E)
    m.output("soc", S + D + M + E, unit=CARBON, description="all organic carbon")
    return m


awb = SoilModel.with_variants(_define)
