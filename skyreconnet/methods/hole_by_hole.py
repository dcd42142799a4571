"""Filling an image on the sky one hole at a time, so that the cost follows the holes."""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

from resunet_cmb.common.geometry import WcsImage
from resunet_cmb.common.skymap import SkyMap
from resunet_cmb.common.workers import progress
from skyreconnet.local.depth import Depth
from skyreconnet.local.holes import find_holes
from skyreconnet.local.sequence import fill_holes
from skyreconnet.local.spectrum import image_spectra
from skyreconnet.local.torus import ImageSpectra, torus
from skyreconnet.methods.interface import Method, Seeds

_VALUES_AT_ONCE = 2**24  # of samples that share each hole's factorisation
_MOST_AT_ONCE = 16
_CROWDED = 0.1  # of Q and U. A fifth in holes of 5′ raises BB by 16% below ℓ = 1200.


class HoleByHole(Method):
    """`filled` may leave out hidden pixels, which then play no part."""

    def __init__(
        self,
        sky: SkyMap,
        filled: np.ndarray,
        noise: float | None,
        stated: ImageSpectra | None,
        *,
        sign_is_stated: bool,
        show: bool,
    ) -> None:
        assert isinstance(sky.geometry, WcsImage)
        self.filled, self._places, self._show = filled, np.flatnonzero(filled), show
        self._holes, depth = find_holes(sky.geometry, filled), Depth(sky, noise)
        spectra = image_spectra(depth, self._holes, stated, sign_is_stated=sign_is_stated)
        of_q_and_u = np.count_nonzero(filled[1:])
        self._crowding = of_q_and_u / (of_q_and_u + np.count_nonzero(sky.seen[1:]) or 1)
        self._fill = partial(fill_holes, spectra, depth, self._holes)

    def mean(self) -> np.ndarray:
        return self._draw([None])[0]

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        if seeds and self._crowding > _CROWDED:
            warnings.warn(
                f"Holes hide {self._crowding:.0%} of Q and U. A sample's BB may be too high "
                "by about as much, so check it on simulations.",
                stacklevel=2,
            )
        at_once = int(np.clip(_VALUES_AT_ONCE // len(self._places), 1, _MOST_AT_ONCE))
        for first in range(0, len(seeds), at_once):
            yield from self._draw(list(seeds[first : first + at_once]))

    def _draw(self, seeds: list[np.random.SeedSequence | None]) -> np.ndarray:
        """One row for each seed, where None gives the mean."""

        results = self._fill(lambda hole: [_generator(seed, hole) for seed in seeds])
        shown = progress(results, "Holes", len(self._holes)) if self._show else results
        values = np.empty((len(seeds), len(self._places)))
        for places, found in shown:
            values[:, np.searchsorted(self._places, places)] = found
        torus.cache_clear()
        return values


def _generator(seed: np.random.SeedSequence | None, hole: int) -> np.random.Generator | None:
    if seed is None:
        return None
    key = (*seed.spawn_key, hole)
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed.entropy, spawn_key=key)))
