"""The mean, samples and scatter of a filled map, in the form in which the map was given."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from resunet_cmb.common.skymap import SkyMap
from skyreconnet.methods.interface import Method
from skyreconnet.methods.logarithm import Logarithm

# These keys set our draws apart from a sky that the user simulated with the same seed.
_SAMPLE_STREAM, _SCATTER_STREAM = 0x5A, 0x5C


class Fill:
    """A filled map. Every result has the shape, unit, ordering and convention of the input.

    Attributes:
        sky: The input as it was read, on all the pixels that are filled.
        method: "exact", "network" or "diffusive".
        of_logarithm: Whether the map's logarithm was filled.
        dipole: "removed" if the monopole and dipole were taken as 0, or else "free".
        samples: [n, ...]. They have the right power, which the mean lacks inside the holes.
        seen: Which pixels were seen, and so were kept.
        filled: Which were filled. Any others lie outside an image's footprint, and are as given.
        pixels: If only a patch of a partial HEALPix file was filled, its pixels' numbers.
        seed: The seed given, or the one drawn.
    """

    def __init__(
        self, sky: SkyMap, way: Method, samples: int, seed: int | None, progress: bool
    ) -> None:
        self.sky, self._way, self.method, self._progress = sky, way, way.name, progress
        self.of_logarithm = isinstance(way, Logarithm)
        self.dipole = "removed" if way.dipole_is_removed else "free"
        self.seen, self.filled = (self._as_given(x, signed=False) for x in (sky.seen, way.filled))
        self.pixels = sky.listed_pixels
        self.seed = int(np.random.default_rng().integers(2**63)) if seed is None else seed
        self.samples = np.empty_like(self.seen, float, shape=(samples, *self.seen.shape))
        for index, sample in enumerate(self.stream(samples)):
            if samples == 1:  # a survey's map is too large to hold once more
                self.samples = sample[None]
            else:
                self.samples[index] = sample
        if samples == 0:
            _ = self.mean

    @cached_property
    def mean(self) -> np.ndarray:
        """The fill with the least error."""
        return self._restore(self._way.mean())

    def stream(self, count: int, first: int = 0) -> Iterator[np.ndarray]:
        """Yield samples `first` to `count` - 1, one at a time. They start as `samples` does."""
        seeds = self._seeds(_SAMPLE_STREAM, range(first, count))
        return map(
            self._restore, self._shown(self._way.samples(seeds), len(seeds)) if seeds else ()
        )

    def std(self, samples: int = 100) -> np.ndarray:
        """Return the scatter of samples about the mean, to 1/√(2 samples). It is 0 where seen."""
        require_count(samples, 2)
        errors = self._way.errors(self._seeds(_SCATTER_STREAM, range(samples)))
        scatter = np.zeros(self.sky.seen.shape)
        scatter[self._way.filled] = np.sqrt(
            sum(e**2 for e in self._shown(errors, samples)) / samples
        )
        return self._as_given(scatter, signed=False)

    def _seeds(self, stream: int, numbers: range) -> list[np.random.SeedSequence]:
        return [np.random.SeedSequence(self.seed, spawn_key=(stream, n)) for n in numbers]

    def _restore(self, found: np.ndarray) -> np.ndarray:
        unseen = np.flatnonzero(~self.sky.seen)  # first, to keep the peak of memory down
        maps = self.sky.values[0].copy()
        if self.sky.unseen_values is not None:
            maps.put(unseen, self.sky.unseen_values)
        maps[self._way.filled] = found
        return self._as_given(maps, signed=True)

    def _as_given(self, maps: np.ndarray, *, signed: bool) -> np.ndarray:
        shape = self.sky.form.leading + self.sky.geometry.shape
        return self.sky.as_given(maps, signed=signed).reshape(shape)

    def _shown(self, results: Iterable[np.ndarray], count: int) -> Iterable[np.ndarray]:
        hidden = not self._progress or count < 2
        return tqdm(results, "Samples", count, leave=False, disable=hidden, delay=2)


def require_count(samples: Any, least: int) -> None:
    if not isinstance(samples, int | np.integer) or samples < least:
        raise ValueError(f"`samples` must be a whole number, {least} or more, not {samples!r}.")
