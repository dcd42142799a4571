"""The few hundred numbers d that stand for all the pixels about a hole.

They are the means of cells and, for polarization, two weighted sums over every known pixel. A
wrong mean Q or U in the hole shows as a faint B pattern far around it, which cells are too coarse
to tell from E. The sums are the matched filters of those two patterns.
"""

from itertools import combinations_with_replacement, pairwise

import numpy as np

from skyreconnet.local.cells import cells_about, pyramid
from skyreconnet.local.torus import Torus

_NOISY = 1e-4  # of the signal's variance. Above, noise hides the rounding of float32 transforms.
_FLOAT32_RANGE = 1e20  # of variances, either side of 1
# Of a sum's variance, for each precision, since the cells may explain all the rest of it.
_JITTER = {np.float32: 1e-5, np.float64: 1e-10}


class Evidence:
    """Maps are [fields, y, x] in the window. `variance` is that of their noise."""

    def __init__(
        self,
        signal: Torus,
        variance: np.ndarray,
        target: np.ndarray,
        known: np.ndarray,
        levels: int,
    ) -> None:
        least = np.min(variance, (1, 2))
        self.precision = _precision(least, signal.variance)
        self.signal, self.variance = signal, variance.astype(self.precision, copy=False)
        noisiness = least / signal.roughness.clip(1e-6 * least + np.finfo(float).tiny)
        self.cells = cells_about(target, known, levels, noisiness)
        self.levels = 1 + max(squares.level for squares in self.cells)
        ends = np.cumsum([0, *(squares.size for squares in self.cells)])
        self.rows = [slice(start, stop) for start, stop in pairwise(ends)]
        self.of_t = slice(sum(c.size for c in self.cells if c.fields.start == 0))
        self.filters = np.zeros((0, *target[1:].shape), self.precision)  # [sum, (Q, U), y, x]
        if target[1:].any() and known[1:].any():
            typical = float(np.median(variance[1, ::8, ::8]))
            self.filters = signal.matched_filters(target[1].astype(self.precision), typical)
            self.filters *= known[1]

    def of(self, maps: np.ndarray) -> np.ndarray:
        means = self._means(pyramid(maps, self.levels, np.add, 1 / 4))
        sums = np.tensordot(self.filters, maps[1:].astype(self.precision, copy=False), 3)
        return np.concatenate([means, sums])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `of`."""
        maps, values = np.zeros_like(self.variance), values.astype(self.precision)
        for squares, row in zip(self.cells, self.rows, strict=True):
            squares.spread(values[row], maps)
        maps[1:] += np.tensordot(values[self.rows[-1].stop :], self.filters, 1)
        return maps

    def upper_covariance(self) -> np.ndarray:
        """S + N, on and above its diagonal."""
        count = self.rows[-1].stop
        covariance = np.zeros((count + len(self.filters),) * 2)
        pairs = combinations_with_replacement(zip(self.cells, self.rows, strict=True), 2)
        for (first, own), (second, other) in pairs:
            self.signal.between(first, second, covariance[own, other])
        noise = self._means(pyramid(self.variance, self.levels, np.add, 1 / 16))
        covariance[np.diag_indices(count)] += noise + np.finfo(float).tiny
        for column, weights in enumerate(self.filters, count):
            response = self.signal.apply(weights, first=1)
            response[1:] += self.variance[1:] * weights
            covariance[:, column] = self.of(response)
            covariance[column, column] *= 1 + _JITTER[self.precision]
        return covariance

    def _means(self, levels: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([squares.means(levels) for squares in self.cells])


def _precision(noise: np.ndarray, signal: np.ndarray) -> type[np.floating]:
    """For the transforms of fields with these variances."""
    fits = (noise > 1 / _FLOAT32_RANGE) & (noise < _FLOAT32_RANGE)
    return np.float32 if np.all(fits & (noise > _NOISY * signal)) else np.float64
