"""The few hundred numbers d that stand for all the pixels about a hole.

They are the means of cells and, for polarization, two weighted sums over every known pixel. A
wrong mean Q or U in the hole shows as a faint B pattern far around it, which cells are too coarse
to tell from E. The sums are the matched filters of those two patterns.
"""

from itertools import combinations_with_replacement, pairwise

import numpy as np

from skyreconnet.local.cells import Cells, cells_about, pyramid
from skyreconnet.local.torus import Torus

_JITTER = 1e-10  # of a sum's variance. On a noiseless map the cells may explain all the rest.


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
        self.signal, self.variance = signal, variance
        noisiness = np.min(variance, (1, 2)) / signal.roughness.clip(np.finfo(np.float32).tiny)
        self.cells = cells_about(target, known, levels, noisiness)
        self.levels = 1 + max(squares.level for squares in self.cells)
        ends = np.cumsum([0, *(squares.size for squares in self.cells)])
        self.rows = [slice(start, stop) for start, stop in pairwise(ends)]
        self.of_t = slice(sum(c.size for c in self.cells if c.fields.start == 0))
        self.filters = np.zeros((0, *target[1:].shape))  # on Q and U, [sum, 2, y, x]
        if target[1:].any() and known[1:].any():
            self.filters = signal.matched_filters(target[1], np.median(variance[1, ::8, ::8]))
            self.filters *= known[1]

    def of(self, maps: np.ndarray) -> np.ndarray:
        means = self._means(pyramid(maps, self.levels, np.add, 1 / 4))
        return np.concatenate([means, np.tensordot(self.filters, maps[1:], 3)])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """The transpose of `of`."""
        maps = np.zeros(self.variance.shape)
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
            covariance[own, other] = self._between(first, second)
        noise = self._means(pyramid(self.variance, self.levels, np.add, 1 / 16))
        covariance[np.diag_indices(count)] += noise + np.finfo(float).tiny
        for column, weights in enumerate(self.filters, count):
            response = self.signal.apply(weights, first=1)
            response[1:] += self.variance[1:] * weights
            covariance[:, column] = self.of(response)
            covariance[column, column] *= 1 + _JITTER
        return covariance

    def _means(self, levels: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([squares.means(levels) for squares in self.cells])

    def _between(self, first: Cells, second: Cells) -> np.ndarray:
        offsets = first.corners[:, :, None] - second.corners[:, None]
        fields, levels = (first.fields, second.fields), (first.level, second.level)
        blocks = self.signal.between(fields, levels, offsets)
        return blocks.swapaxes(1, 2).reshape(first.size, second.size)
