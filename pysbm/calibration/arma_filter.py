"""The Kalman filter of an ARMA process with gaps, and its gradient, as compiled Ops.

Rows are visited in ``order``. Each lies ``steps`` after the one before, and 0 steps begins a new
series. A row that is not ``kept`` is predicted, but tells the filter nothing.
"""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pysbm.caches import guards

_compiled = guards.njit(error_model="numpy")
# A process that has not forgotten its past after 2**40 steps is not stationary.
_DOUBLINGS = 40
_TINY = 1e-30


@_compiled
def _advance(mean: Any, covariance: Any, ar: Any, noise: Any, first: Any) -> None:
    """Move the state on by one step. Each array ends in a zero, which the state shifts in."""
    now, size = mean[0], len(ar) - 1
    for i in range(size + 1):
        first[i] = covariance[0, i]
    for i in range(size):
        mean[i] = ar[i] * now + mean[i + 1]
        for j in range(size):
            carried = ar[i] * (ar[j] * first[0] + first[j + 1]) + ar[j] * first[i + 1]
            covariance[i, j] = carried + covariance[i + 1, j + 1] + noise[i] * noise[j]


@_compiled
def _add_product(total: Any, left: Any, right: Any) -> Any:
    """Add ``left @ right.T``, which for matrices this small beats a call to BLAS."""
    for i in range(len(total)):
        for j in range(len(total)):
            for k in range(len(total)):
                total[i, j] += left[i, k] * right[j, k]
    return total


@_compiled
def _stationary(ar: Any, noise: Any) -> Any:
    """Return the covariance of the state, summed over a span of the past that keeps doubling."""
    power = np.zeros((len(ar), len(ar)), ar.dtype)
    covariance = power.copy()
    for i in range(len(ar) - 1):
        power[i, 0], power[i, i + 1] = ar[i], 1.0
        for j in range(len(ar)):
            covariance[i, j] = noise[i] * noise[j]
    for _ in range(_DOUBLINGS):
        _add_product(covariance, _add_product(np.zeros_like(power), power, covariance), power)
        power = _add_product(np.zeros_like(power), power, power.T.copy())
        remembered = 0.0
        for value in power.flat:
            remembered += abs(value)
        if remembered < 1e-12:
            return covariance
    covariance[0, 0] = np.nan
    return covariance


@_compiled
def run_filter(
    given: Any, coefficients: Any, p: int, order: Any, steps: Any, kept: Any, inverse: bool
) -> tuple[Any, Any, Any]:
    """Return the innovations of the errors ``given``, their sds, and the gains.

    Innovations are divided by their sd. With ``inverse`` they are given, and errors returned.
    """
    size, kind = max(p, len(coefficients) - p + 1), coefficients.dtype
    ar, noise = np.zeros(size + 1, kind), np.zeros(size + 1, kind)
    mean, first = np.zeros(size + 1, kind), np.zeros(size + 1, kind)
    noise[0] = 1.0
    for i in range(len(coefficients)):
        if i < p:
            ar[i] = coefficients[i]
        else:
            noise[i - p + 1] = coefficients[i]

    settled = _stationary(ar, noise)
    results, sds = np.empty(len(given), kind), np.empty(len(given), kind)
    gains, covariance = np.zeros((len(given), size), kind), settled.copy()
    for row in order:
        if steps[row] == 0:
            for i in range(size):
                mean[i] = 0.0
                for j in range(size):
                    covariance[i, j] = settled[i, j]
        for _ in range(steps[row]):
            _advance(mean, covariance, ar, noise, first)
        variance = covariance[0, 0]
        sds[row] = np.sqrt(variance)
        surprise = given[row] * sds[row] if inverse else given[row] - mean[0]
        results[row] = mean[0] + surprise if inverse else surprise / sds[row]
        if kept[row]:
            for i in range(size):
                gains[row, i] = covariance[i, 0] / variance
            for i in range(size):
                mean[i] += gains[row, i] * surprise
                for j in range(size):
                    covariance[i, j] -= variance * gains[row, i] * gains[row, j]
    return results, sds, gains


@_compiled
def _whiten(z: Any, coefficients: Any, p: Any, order: Any, steps: Any, kept: Any) -> Any:
    innovations, sds, _ = run_filter(z, coefficients, p.item(), order, steps, kept, False)
    return innovations, sds


@_compiled
def _to_errors(
    z: Any, coefficients: Any, p: Any, order: Any, steps: Any, kept: Any, change: Any
) -> Any:
    """The filter is linear in the errors, so their gradient is its transpose, run backward."""
    _, sds, gains = run_filter(z, coefficients, p.item(), order, steps, kept, False)
    size = gains.shape[1]
    gradient, pull = np.empty(len(z)), np.zeros(size)
    for row in order[::-1]:
        gradient[row] = change[row] / sds[row]
        for i in range(size):
            gradient[row] += gains[row, i] * pull[i]
        pull[0] -= gradient[row]
        if steps[row] == 0:
            pull[:] = 0.0
        for _ in range(steps[row]):
            first = 0.0
            for i in range(p.item()):
                first += coefficients[i] * pull[i]
            for i in range(size - 1, 0, -1):
                pull[i] = pull[i - 1]
            pull[0] = first
    return gradient


@_compiled
def _to_coefficients(
    z: Any, coefficients: Any, p: Any, order: Any, steps: Any, kept: Any, change: Any, of_sd: Any
) -> Any:
    """Differentiate by complex steps, which are exact to rounding."""
    gradient = np.zeros(len(coefficients))
    for i in range(len(coefficients)):
        nudged = coefficients.astype(np.complex128)
        nudged[i] += _TINY * 1j
        innovations, sds, _ = run_filter(z, nudged, p.item(), order, steps, kept, False)
        for row in order:
            gradient[i] += (change[row] * innovations[row] + of_sd[row] * sds[row]).imag / _TINY
    return gradient


# Each function, and for each result the input that it is shaped like.
_PARTS = {
    "whiten": (_whiten, (0, 0)),
    "errors": (_to_errors, (0,)),
    "coefficients": (_to_coefficients, (1,)),
}


class Filter(Op):
    """From ``z, coefficients, p, order, steps, kept`` to innovations and sds, or a gradient."""

    __props__ = ("part",)

    def __init__(self, part: str = "whiten") -> None:
        self.part = part

    def make_node(self, *inputs: Any) -> Apply:
        given = [pt.as_tensor(value) for value in inputs]
        return Apply(self, given, [given[like].type() for like in _PARTS[self.part][1]])

    def infer_shape(self, node: Apply, shapes: Any) -> list[Any]:
        return [shapes[like] for like in _PARTS[self.part][1]]

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        # Copies are contiguous and writable, so that one compiled signature serves every call.
        results = _PARTS[self.part][0](*map(np.array, inputs))
        for output, result in zip(outputs, results if outputs[1:] else [results], strict=True):
            output[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[not 2 <= place < 6] * len(node.outputs) for place in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        if self.part != "whiten":
            raise NotImplementedError("ARMA errors have first derivatives only.")
        change, of_sd = (
            pt.zeros_like(inputs[0]) if isinstance(given.type, DisconnectedType) else given
            for given in cotangents
        )
        return [
            Filter("errors")(*inputs, change),
            Filter("coefficients")(*inputs, change, of_sd),
            *(disconnected_type() for _ in inputs[2:]),
        ]


@register_funcify_and_cache_key(Filter)
def _numba_implementation(op: Filter, **_: Any) -> tuple[Any, str]:
    function = _PARTS[op.part][0]

    @numba_njit
    def call(*inputs: Any) -> Any:
        return function(*inputs)

    return call, hashlib.sha256(op.part.encode() + Path(__file__).read_bytes()).hexdigest()
