"""SciPy's ``solve_ivp``, with gradients from forward sensitivities. Slow, and plain."""

from collections.abc import Callable

import numpy as np
from scipy.integrate import solve_ivp

from pysbm.solvers.steppers.python_library import AbstractPythonStepper
from pysbm.tables.forcing import Floats


def require() -> None:
    """SciPy is always there."""


class LibraryStepper(AbstractPythonStepper):
    def advance(self, work: Floats, begin: float, end: float, state: Floats) -> Floats:
        atol = self.atol(work, begin, end, state)
        return self._integrate(lambda t, y: self.rates(work, t, y), begin, end, state, atol)

    def retreat(
        self, work: Floats, begin: float, end: float, state: Floats, cotangent: Floats
    ) -> tuple[Floats, Floats]:
        size, atol = len(state), self.atol(work, begin, end, state)
        # Sensitivities to relative changes have the unit of the state, and share its tolerance.
        scales = np.abs([*state, *work[self.places.differentiated]])
        scales[:size] += atol / self.rtol
        scales[scales == 0] = 1.0

        def rates(time: float, joined: Floats) -> Floats:
            slopes = self.jacobians(work, time, joined[:size])
            changes = slopes[:, :size] @ joined[size:].reshape(size, -1)
            changes[:, size:] += slopes[:, size:] * scales[size:]
            return np.r_[self.rates(work, time, joined[:size]), changes.ravel()]

        start = np.r_[state, (np.eye(size, len(scales)) * scales).ravel()]
        sensitivities = self._integrate(rates, begin, end, start, atol)[size:].reshape(size, -1)
        gradient = cotangent @ sensitivities / scales
        return gradient[:size], gradient[size:]

    def _integrate(
        self,
        rates: Callable[[float, Floats], Floats],
        begin: float,
        end: float,
        start: Floats,
        atol: float,
    ) -> Floats:
        calls = iter(range(10 * self.places.limits.max_steps))

        def checked(elapsed: float, values: Floats) -> Floats:
            result = rates(begin + elapsed, values)
            if next(calls, None) is None or not np.isfinite(result).all():
                raise ArithmeticError
            return result

        solution = solve_ivp(checked, (0, end - begin), start, "LSODA", rtol=self.rtol, atol=atol)
        if not solution.success:
            raise ArithmeticError
        return solution.y[:, -1]
