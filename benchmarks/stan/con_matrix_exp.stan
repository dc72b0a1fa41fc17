// CON by one matrix exponential, which carries the distance from the warmed steady state.
functions {
  matrix warmed_pools(matrix A, vector inputs, vector start, int years, data real tolerance) {
    vector[3] rest = -(A \ inputs);
    matrix[3, 3] half_year = matrix_exp(4380 * A);
    matrix[3, 3] year = half_year * half_year;
    matrix[3, years] distance;
    distance[ : , 1] = half_year * (start - rest);
    for (i in 2 : years) {
      distance[ : , i] = year * distance[ : , i - 1];
    }
    return distance + rep_matrix(rest, years);
  }
}
#include con_posterior.stan
