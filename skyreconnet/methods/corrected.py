"""The exact fill of a foreground's logarithm, corrected by a network that has seen filaments."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy.ndimage import distance_transform_edt

from resunet_cmb.common.skymap import SkyMap
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.network.strips import TileCover
from skyreconnet.observed import lattice

_TILES_AT_ONCE = 16


class Corrected(Method):
    """Samples keep the exact fill's scatter, about the network's mean.

    `network` takes tiles of the filled logarithm and of the mask, and returns the former, improved.
    """

    name = "network"

    def __init__(
        self, sky: SkyMap, exact: Method, network: Callable[[list[np.ndarray]], np.ndarray]
    ) -> None:
        self._sky, self._exact, self._network, self.filled = sky, exact, network, exact.filled

    def mean(self) -> np.ndarray:
        return self.uncorrected + self._correction

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        return (sample + self._correction for sample in self._exact.samples(seeds))

    @cached_property
    def uncorrected(self) -> np.ndarray:
        return self._exact.mean()

    @cached_property
    def _correction(self) -> np.ndarray:
        seen, holes = self._sky.seen[0], np.flatnonzero(self.filled[0])
        values = self._sky.values[0, 0].astype(np.float32)
        values[holes] = self.uncorrected
        cover, correction = TileCover(lattice(self._sky), holes), np.empty(len(holes))
        for first in range(0, cover.count, _TILES_AT_ONCE):
            # The last batch is made up with copies, so that there is one shape to compile.
            numbers = np.arange(first, first + _TILES_AT_ONCE).clip(max=cover.count - 1)
            pixels = cover.pixels(numbers)
            known = (pixels >= 0) & (seen[pixels] | self.filled[0][pixels])
            tiles = np.array(list(map(_continued, values[pixels], known)))
            changes = self._network([tiles, (known & seen[pixels]).astype(np.float32)]) - tiles
            for number, change in zip(numbers, np.asarray(changes), strict=True):
                which, rows, columns = cover.holes_in(number)
                correction[which] = change[rows, columns]
        return correction


def _continued(tile: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Give pixels beyond the map the value of the nearest within it."""
    if known.all():
        return tile
    return tile[tuple(distance_transform_edt(~known, return_distances=False, return_indices=True))]
