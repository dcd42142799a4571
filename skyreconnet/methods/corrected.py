"""The exact fill of a foreground's logarithm, corrected by a network that has seen filaments."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from resunet_cmb.common.geometry import Lattice
from resunet_cmb.common.skymap import SkyMap
from skyreconnet.local.holes import continued
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.network.designs import CHANNELS, TILE
from skyreconnet.network.strips import TileCover, bends
from skyreconnet.network.whitened import WhitenedTile
from skyreconnet.observed import lattice

_TILES_AT_ONCE = 16


class Corrected(Method):
    """Samples keep the exact fill's scatter, about the network's mean.

    `network` takes the channels and masks of some `WhitenedTile`s, and returns their changes.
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
        grid, seen, holes = lattice(self._sky), self._sky.seen[0], np.flatnonzero(self.filled[0])
        values = self._sky.values[0, 0].copy()
        values[holes] = self.uncorrected
        cover, correction = TileCover(grid, holes), np.zeros(len(holes))
        channels = np.zeros((_TILES_AT_ONCE, TILE, TILE, CHANNELS), np.float32)
        masks = np.zeros(channels.shape[:3], np.float32)  # one shape of batch is compiled once
        for numbers in np.array_split(range(cover.count), math.ceil(cover.count / _TILES_AT_ONCE)):
            tiles: list[tuple[int, WhitenedTile]] = []
            for number, pixels in zip(numbers, cover.pixels(numbers), strict=True):
                tile = whitened_tile(grid, pixels, values, seen, self.filled[0])
                if tile.free.any():
                    channels[len(tiles)], masks[len(tiles)] = tile.channels(), tile.seen
                    tiles.append((number, tile))
            for (number, tile), answer in zip(
                tiles, self._network([channels, masks]), strict=False
            ):
                which, rows, columns = cover.holes_in(number)
                correction[which] = tile.correction(answer)[rows, columns]
        return correction


def whitened_tile(
    grid: Lattice, pixels: np.ndarray, values: np.ndarray, seen: np.ndarray, filled: np.ndarray
) -> WhitenedTile:
    """Cut a tile from maps [size]. Beyond the map, the nearest pixel stands in."""
    known = (pixels >= 0) & (seen[pixels] | filled[pixels])
    pixels = continued(pixels, known)
    return WhitenedTile(values[pixels], known & seen[pixels], bends(grid, pixels) * known, known)
