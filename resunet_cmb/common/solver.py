"""Preconditioned conjugate gradients, for the exact fill and for resampling."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Operator = Callable[[np.ndarray], np.ndarray]


class Solution(NamedTuple):
    x: np.ndarray
    residual: np.ndarray  # b - A x
    error: float  # the residual over b
    iterations: int


def conjugate_gradients(
    apply: Operator,
    b: np.ndarray,
    precondition: Operator,
    *,
    tolerance: float,
    max_iterations: int,
    slack: float = 1.0,
    deflate: Callable[[np.ndarray], object] = lambda residual: None,
    watch: Callable[[float], object] = lambda error: None,
) -> Solution:
    """Solve A x = b for a Hermitian, positive A. The caller decides what a large error means.

    The residual must fall to `tolerance` of b both as it is, where large scales dominate, and
    whitened by the preconditioner, where small scales do. SciPy's solver tests only the first,
    and needs a preconditioner free of rounding.

    Args:
        apply: Multiplies by A.
        b: Real or complex, of any shape. It is not changed.
        precondition: Multiplies by an approximate inverse of A.
        slack: A factor on the tolerance of the first test.
        deflate: Takes out of each residual, in place, a part that is solved for by other means.
        watch: Is told the error after each step.
    """
    x, residual = np.zeros_like(b), b.copy()
    deflate(residual)
    direction = precondition(residual)
    size = _dot(residual, direction)
    initial = np.array([size, slack**2 * _dot(residual, residual)])
    error, iterations = float(residual.any()), 0
    while error > tolerance and iterations < max_iterations:
        product = apply(direction)
        step = size / _dot(direction, product)
        x += step * direction
        residual -= step * product
        deflate(residual)
        preconditioned = precondition(residual)
        # Polak and Ribière's form tolerates the preconditioner's rounding.
        direction *= -step * _dot(preconditioned, product) / size
        direction += preconditioned
        size = _dot(residual, preconditioned)
        error = float(np.sqrt(np.max(np.abs([size, _dot(residual, residual)]) / initial)))
        iterations += 1
        watch(error)
    return Solution(x, residual, error, iterations)


def _dot(first: np.ndarray, second: np.ndarray) -> np.floating:
    return np.vdot(first, second).real
