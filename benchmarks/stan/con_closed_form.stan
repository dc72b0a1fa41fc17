// CON as a sum of three exponentials: Viete's roots of the characteristic cubic, then Sylvester's
// formula. It needs real, distinct eigenvalues, as CON's widely spaced turnover times give.
functions {
  matrix warmed_pools(matrix A, vector inputs, vector start, int years, data real tolerance) {
    real minor = A[2, 2] * A[3, 3] - A[2, 3] * A[3, 2];
    real shift = trace(A) / 3;
    real minors = minor + A[1, 1] * (A[2, 2] + A[3, 3]) - A[1, 2] * A[2, 1];
    real det = A[1, 1] * minor - A[2, 1] * (A[1, 2] * A[3, 3] - A[1, 3] * A[3, 2]);
    real radius = sqrt(square(shift) - minors / 3);
    real angle = acos((det + shift * (2 * square(shift) - minors)) / (2 * radius ^ 3)) / 3;
    vector[3] rate = shift + 2 * radius * cos(angle - [0, 2 * pi() / 3, 4 * pi() / 3]');

    vector[3] slope = inputs + A * start;
    vector[3] second = A * slope;
    vector[3] third = A * second;
    matrix[3, 3] modes;
    for (i in 1 : 3) {
      real a = rate[i % 3 + 1];
      real b = rate[(i + 1) % 3 + 1];
      modes[ : , i] = (third - (a + b) * second + a * b * slope)
                      / (rate[i] * (rate[i] - a) * (rate[i] - b));
    }
    row_vector[years] times = linspaced_row_vector(years, 4380, 8760 * years - 4380);
    return rep_matrix(start, years) + modes * (exp(rate * times) - 1);
  }
}
#include con_posterior.stan
