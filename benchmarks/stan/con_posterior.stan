// CON on the warming data. The including program defines warmed_pools, which solves
// dy/dt = input + A y from `start` and returns one column of pools for each year's middle.
data {
  int<lower=1> years;
  vector[years] ratio;
  real<lower=0> tolerance;
}
transformed data {
  real I_S = 9e-4, I_D = 1e-4, S0 = 100, D0 = 0.2, M0 = 2, u_M = 0.002;
  real U0 = u_M * D0;
  real warming = (1 / 283.15 - 1 / 286.15) / 0.008314;
  vector[3] start = [S0, D0, M0]';
  vector[3] inputs = [I_S, I_D, 0]';
}
parameters {
  real<lower=10, upper=90> Ea_S, Ea_D, Ea_M;
  real<lower=0.1, upper=0.9> a_DS, a_M, a_MS;
  real<lower=fmax(0.1, (U0 * (1 - a_M * (1 - a_MS)) - I_D) / (I_S + U0 * a_M * a_MS)),
       upper=0.9> a_SD;
  real<lower=0> sigma;
}
model {
  real a_to_S = a_M * a_MS;
  real a_to_D = a_M - a_to_S;
  real F_D0 = (I_D + a_SD * I_S - U0 * (1 - a_to_D - a_SD * a_to_S)) / (1 - a_DS * a_SD);
  real k_S = (I_S + a_DS * F_D0 + a_to_S * U0) / S0 * exp(warming * Ea_S);
  real k_D = F_D0 / D0 * exp(warming * Ea_D);
  real k_M = U0 / M0 * exp(warming * Ea_M);
  matrix[3, 3] A = [[-k_S, a_DS * k_D, a_to_S * k_M],
                    [a_SD * k_S, -k_D - u_M, a_to_D * k_M],
                    [0, u_M, -k_M]];
  // At rest the control respires exactly its inputs.
  row_vector[3] respired = [(1 - a_SD) * k_S, (1 - a_DS) * k_D, (1 - a_M) * k_M] / (I_S + I_D);

  [Ea_S, Ea_D, Ea_M] ~ normal(50, 25);
  [a_DS, a_SD, a_M] ~ normal(0.3, 0.15);
  a_MS ~ normal(0.5, 0.25);
  sigma ~ cauchy(0, 1);
  ratio ~ normal(respired * warmed_pools(A, inputs, start, years, tolerance), sigma);
}
