"""The diffusive fill as a method of `inpaint`."""

from collections.abc import Iterator

import numpy as np

from resunet_cmb.common.skymap import SkyMap
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.observed import lattice

NO_SAMPLES = "The diffusive fill has only a mean. For samples or their scatter, use the exact one."


class Diffusion(Method):
    name = "diffusive"

    def __init__(self, sky: SkyMap, filled: np.ndarray) -> None:
        self._sky, self.filled = sky, filled

    def mean(self) -> np.ndarray:
        sky, grid = self._sky, lattice(self._sky)
        fields = zip(sky.values[0], sky.seen, self.filled, strict=True)
        fills = (DiffusiveFill(grid, seen, holes)(values)[holes] for values, seen, holes in fields)
        return np.concatenate(list(fills))

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        raise ValueError(NO_SAMPLES)
