// AWB on the warming data. The including program defines warmed_pools, which returns the pools
// in the middle of each year.
data {
  int<lower=1> years;
  vector[years] ratio;
  real<lower=0> tolerance;
}
transformed data {
  real I_S = 9e-4, I_D = 1e-4, S0 = 100, D0 = 0.2, M0 = 2, E0 = 0.1;
  real inputs = I_S + I_D;
  real r_E = 5e-4 * E0 / M0;
  real warming = (1 / 283.15 - 1 / 286.15) / 0.008314;
  vector[4] start = [S0, D0, M0, E0]';
}
parameters {
  real<lower=10, upper=90> Ea_V, Ea_VU, Ea_K, Ea_KU;
  real<lower=0, upper=0.03> m_t;
  real<lower=0.1, upper=0.9> a_MS;
  real<lower=M0 * r_E / (inputs + M0 * r_E), upper=0.9> E_C_ref;
  real<lower=fmax(0.001, inputs / (1 - E_C_ref) / M0), upper=0.1> V_U_ref;
  real<lower=(I_S + a_MS * (E_C_ref * inputs / (1 - E_C_ref) - r_E * M0)) / E0, upper=1> V_ref;
  real<lower=0> sigma;
}
model {
  real F_D0 = inputs / (1 - E_C_ref);
  real r_M = E_C_ref * F_D0 / M0 - r_E;
  real K = S0 * (V_ref * E0 / (I_S + a_MS * r_M * M0) - 1);
  real K_U = D0 * (V_U_ref * M0 / F_D0 - 1);
  vector[7] c = [V_ref * exp(warming * Ea_V), K * exp(warming * Ea_K),
                 V_U_ref * exp(warming * Ea_VU), K_U * exp(warming * Ea_KU),
                 E_C_ref - 3 * m_t, r_M, a_MS * r_M]';
  array[years] vector[4] y = warmed_pools(c, start, years, tolerance);
  vector[years] D = to_vector(y[ : , 2]);
  vector[years] M = to_vector(y[ : , 3]);

  [Ea_V, Ea_VU, Ea_K, Ea_KU] ~ normal(50, 25);
  [V_ref, E_C_ref] ~ normal(0.4, 0.2);
  V_U_ref ~ normal(0.01, 0.005);
  m_t ~ normal(0.002, 0.001);
  a_MS ~ normal(0.5, 0.25);
  sigma ~ cauchy(0, 1);
  // At rest the control respires exactly its inputs.
  ratio ~ normal((1 - c[5]) * c[3] / inputs * (M .* D ./ (c[4] + D)), sigma);
}
