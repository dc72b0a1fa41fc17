"""AWB in plain arithmetic, for the peers and the references. It shares no code with pysbm."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.integrate import solve_ivp

PARAMETERS = {
    "V_ref": 0.4,
    "V_U_ref": 0.01,
    "Ea_V": 65.0,
    "Ea_VU": 50.0,
    "Ea_K": 30.0,
    "Ea_KU": 50.0,
    "E_C_ref": 0.35,
    "m_t": 0.002,
    "a_MS": 0.5,
}
THETA = np.array(list(PARAMETERS.values()))
START = np.array([100.0, 0.2, 2.0, 0.1])
TIMES = 8760 * (np.arange(13) + 0.5)
T_REF, WARMED = 283.15, 286.15
I_S, I_D = 9e-4, 1e-4
R_L, R_E = 5e-4, 2.5e-5


def coefficients(theta: Sequence[Any], temperature: Any, exp: Callable) -> list[Any]:
    """Return the seven numbers that the equations use, so that no peer recomputes them per step."""
    V_ref, V_U_ref, Ea_V, Ea_VU, Ea_K, Ea_KU, E_C_ref, m_t, a_MS = theta
    S0, D0, M0, E0 = START.tolist()
    warming = (1 / T_REF - 1 / temperature) / 0.008314
    F_D0 = (I_S + I_D) / (1 - E_C_ref)
    r_M = E_C_ref * F_D0 / M0 - R_E
    K = S0 * (V_ref * E0 / (I_S + a_MS * r_M * M0) - 1)
    K_U = D0 * (V_U_ref * M0 / F_D0 - 1)
    return [
        V_ref * exp(warming * Ea_V),
        K * exp(warming * Ea_K),
        V_U_ref * exp(warming * Ea_VU),
        K_U * exp(warming * Ea_KU),
        E_C_ref - m_t * (temperature - T_REF),
        r_M,
        a_MS * r_M,
    ]


def slope(pools: Sequence[Any], c: Sequence[Any]) -> list[Any]:
    S, D, M, E = pools
    V, K, V_U, K_U, E_C, r_M, r_MS = c
    F_S = V * E * S / (K + S)
    F_D = V_U * M * D / (K_U + D)
    return [
        I_S + r_MS * M - F_S,
        I_D + (r_M - r_MS) * M + F_S + R_L * E - F_D,
        E_C * F_D - (r_M + R_E) * M,
        R_E * M - R_L * E,
    ]


def respiration(pools: Sequence[Any], c: Sequence[Any]) -> Any:
    _, D, M, _ = pools
    _, _, V_U, K_U, E_C, _, _ = c
    return (1 - E_C) * V_U * M * D / (K_U + D)


def misfit(respired: Any) -> Any:
    """The scalar that is differentiated: squared distance of the response ratio from one."""
    return ((respired / (I_S + I_D) - 1) ** 2).sum()


def solve_tightly(c: Sequence[Any], start: np.ndarray, times: Sequence[float]) -> np.ndarray:
    """Return the pools, with a last axis of times, from SciPy. Complex numbers pass through."""

    def flat(t: float, pools: np.ndarray) -> np.ndarray:
        return np.ravel(slope(pools.reshape(start.shape), c))

    solution = solve_ivp(flat, (0, times[-1]), start.ravel(), "DOP853", times, rtol=1e-10, atol=0)
    return solution.y.reshape(*start.shape, -1)
