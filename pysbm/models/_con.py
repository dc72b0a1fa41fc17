"""CON: the conventional model, with first-order decay of three pools."""

from pysbm.models._warming import CARBON, WarmingModel

con = m = WarmingModel("con", "First-order decay of soil, dissolved and microbial carbon.")
S, S0 = m.resting_pool("S", 100, "soil organic carbon")
D, D0 = m.resting_pool("D", 0.2, "dissolved organic carbon")
M, M0 = m.resting_pool("M", 2, "microbial biomass")
warming_S = m.warming("Ea_S", "soil carbon decay")
warming_D = m.warming("Ea_D", "dissolved carbon decay")
warming_M = m.warming("Ea_M", "microbial turnover")
a_DS = m.uncertain("a_DS", 0.3, (0.1, 0.9), "share of dissolved decay that becomes soil carbon")
a_SD = m.uncertain("a_SD", 0.3, (0.1, 0.9), "share of soil decay that is dissolved")
a_M = m.uncertain("a_M", 0.3, (0.1, 0.9), "share of microbial turnover that is not respired")
a_MS = m.uncertain("a_MS", 0.5, (0.1, 0.9), "share of that which becomes soil carbon")
u_M = m.constant("u_M", 0.002, "1/hour", "microbial uptake rate")

U0 = u_M * D0
to_S, to_D = a_M * a_MS, a_M * (1 - a_MS)
unreturned = U0 * (1 - to_D) - m.I_D
k_M = m.derived("k_M", U0 / M0, unit="1/hour")
k_D = m.derived(
    "k_D", (a_SD * (m.I_S + to_S * U0) - unreturned) / (D0 * (1 - a_DS * a_SD)), unit="1/hour"
)
k_S = m.derived("k_S", (m.I_S + a_DS * k_D * D0 + to_S * U0) / S0, unit="1/hour")
m.bound(a_SD, lower=unreturned / (m.I_S + to_S * U0))  # below it, k_D is negative

F_S = m.derived("F_S", k_S * warming_S * S)
F_D = m.derived("F_D", k_D * warming_D * D)
F_M = m.derived("F_M", k_M * warming_M * M)
m.flux(None, S, m.I_S)
m.flux(None, D, m.I_D)
m.flux(S, D, a_SD * F_S)
m.flux(S, None, (1 - a_SD) * F_S)
m.flux(D, S, a_DS * F_D)
m.flux(D, None, (1 - a_DS) * F_D)
m.flux(D, M, u_M * D)
m.flux(M, S, to_S * F_M)
m.flux(M, D, to_D * F_M)
m.flux(M, None, (1 - a_M) * F_M)
m.output("soc", S + D + M, unit=CARBON, description="all organic carbon")
