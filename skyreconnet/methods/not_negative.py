"""Keeping a map that is nowhere negative so, such as a polarized intensity or an image."""

from collections.abc import Iterator

import numpy as np

from skyreconnet.methods.interface import Method, Seeds


class NotNegative(Method):
    """Where another fill falls below 0, it gets the map's `least` seen value."""

    def __init__(self, inner: Method, least: float) -> None:
        self._inner, self._least = inner, least
        self.filled, self.name = inner.filled, inner.name
        self.dipole_is_removed = inner.dipole_is_removed

    def mean(self) -> np.ndarray:
        return self._raised(self._inner.mean())

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        return map(self._raised, self._inner.samples(seeds))

    def _raised(self, values: np.ndarray) -> np.ndarray:
        return np.where(values < 0, self._least, values)
