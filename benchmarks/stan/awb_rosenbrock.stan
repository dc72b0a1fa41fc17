// AWB by Rodas4 (Hairer and Wanner) written out in scalars, which Stan differentiates faster than
// small vectors. The steps are fixed, so `tolerance` only sets their number and controls no error.
functions {
  array[] vector warmed_pools(vector c, data vector start, int years, data real tolerance) {
    array[5, 4] real a = {
      {0.0, 0, 0, 0}, {1.544, 0, 0, 0}, {0.9466785280815826, 0.2557011698983284, 0, 0},
      {3.314825187068521, 2.896124015972201, 0.9986419139977817, 0},
      {1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895}};
    array[6, 5] real b = {
      {0.0, 0, 0, 0, 0}, {-5.6688, 0, 0, 0, 0}, {-2.430093356833875, -0.2063599157091915, 0, 0, 0},
      {-0.1073529058151375, -9.594562251023355, -20.47028614809616, 0, 0},
      {7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616, 0},
      {8.083246795921522, -7.981132988064893, -31.52159432874371, 16.31930543123136,
       -6.058818238834054}};
    int steps = to_int(ceil(0.2 / tolerance ^ 0.25));
    int first = 2 * steps + 1;
    real r_MD = c[6] - c[7];
    real M_loss = c[6] + 2.5e-5;
    array[years] vector[4] pools;
    array[6, 4] real k;
    array[4] real y = to_array_1d(start), u, r;

    for (year in 1 : years) {
      for (step in 1 : (year == 1 ? first : steps)) {
        // Steps grow through the first half year, while the fast pools settle.
        real h = year == 1 ? 4380.0 * (2 * step - 1) / square(first) : 8760.0 / steps;
        real d = 4 / h;
        // Derivatives of the two fluxes, then elimination of E, S and D in terms of M.
        real S_E = c[1] * y[1] / (c[2] + y[1]);
        real S_S = c[1] * c[2] * y[4] / square(c[2] + y[1]);
        real D_M = c[3] * y[2] / (c[4] + y[2]);
        real D_D = c[3] * c[4] * y[3] / square(c[4] + y[2]);
        real pivot_E = d + 5e-4, pivot_S = d + S_S, pivot_D = d + D_D;
        real E_to_D = 5e-4 + S_E, D_to_M = c[5] * D_D;
        real E1 = 2.5e-5 / pivot_E;
        real S1 = (c[7] - S_E * E1) / pivot_S;
        real D1 = (S_S * S1 + r_MD - D_M + E_to_D * E1) / pivot_D;
        real pivot_M = d + M_loss - c[5] * D_M - D_to_M * D1;

        for (s in 1 : 6) {
          for (i in 1 : 4) {
            if (s == 6) {
              u[i] += k[5, i];
            } else {
              u[i] = y[i];
              for (j in 1 : s - 1) {
                u[i] = fma(a[s, j], k[j, i], u[i]);
              }
            }
          }
          real to_D = c[1] * u[4] * u[1] / (c[2] + u[1]) - c[7] * u[3];
          real F_D = c[3] * u[3] * u[2] / (c[4] + u[2]);
          real lost = 5e-4 * u[4];
          r[1] = 9e-4 - to_D;
          r[2] = fma(c[6], u[3], to_D) + lost - F_D + 1e-4;
          r[3] = c[5] * F_D - M_loss * u[3];
          r[4] = 2.5e-5 * u[3] - lost;
          for (j in 1 : s - 1) {
            real weight = b[s, j] / h;
            for (i in 1 : 4) {
              r[i] = fma(weight, k[j, i], r[i]);
            }
          }
          real E0 = r[4] / pivot_E;
          real S0 = (r[1] - S_E * E0) / pivot_S;
          real D0 = fma(S_S, S0, fma(E_to_D, E0, r[2])) / pivot_D;
          k[s, 3] = fma(D_to_M, D0, r[3]) / pivot_M;
          k[s, 1] = fma(S1, k[s, 3], S0);
          k[s, 2] = fma(D1, k[s, 3], D0);
          k[s, 4] = fma(E1, k[s, 3], E0);
        }
        for (i in 1 : 4) {
          y[i] = u[i] + k[6, i];
        }
      }
      pools[year] = to_vector(y);
    }
    return pools;
  }
}
#include awb_posterior.stan
