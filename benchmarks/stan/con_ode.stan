// CON by RK45, the fastest of Stan's own ODE solvers here.
functions {
  vector slope(real t, vector y, vector a, vector inputs, real u_M) {
    return [inputs[1] + a[1] * y[1] + a[2] * y[2] + a[3] * y[3],
            inputs[2] + a[4] * y[1] + a[5] * y[2] + a[6] * y[3],
            u_M * y[2] + a[7] * y[3]]';
  }
  matrix warmed_pools(matrix A, data vector inputs, data vector start, int years,
                      data real tolerance) {
    // Only the entries that depend on parameters get sensitivities.
    vector[7] a = [A[1, 1], A[1, 2], A[1, 3], A[2, 1], A[2, 2], A[2, 3], A[3, 3]]';
    array[years] vector[3] y = ode_rk45_tol(slope, start, 0,
        linspaced_array(years, 4380, 8760 * years - 4380), tolerance, tolerance, 10000,
        a, inputs, 0.002);
    matrix[3, years] pools;
    for (i in 1 : years) {
      pools[ : , i] = y[i];
    }
    return pools;
  }
}
#include con_posterior.stan
