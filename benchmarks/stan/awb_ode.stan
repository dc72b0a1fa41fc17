// AWB by BDF, the fastest of Stan's own ODE solvers here.
functions {
  // c holds the warmed soil's V, K, V_U, K_U, E_C and r_M, and the rate a_MS r_M.
  vector slope(real t, vector y, vector c) {
    real F_S = c[1] * y[4] * y[1] / (c[2] + y[1]);
    real F_D = c[3] * y[3] * y[2] / (c[4] + y[2]);
    real dead = c[6] * y[3];
    real to_D = F_S - c[7] * y[3];
    real enzyme = 2.5e-5 * y[3];
    real lost = 5e-4 * y[4];
    return [9e-4 - to_D, 1e-4 + dead + to_D + lost - F_D, c[5] * F_D - dead - enzyme,
            enzyme - lost]';
  }
  array[] vector warmed_pools(vector c, data vector start, int years, data real tolerance) {
    return ode_bdf_tol(slope, start, 0, linspaced_array(years, 4380, 8760 * years - 4380),
                       tolerance, tolerance, 10000, c);
  }
}
#include awb_posterior.stan
