"""The diffusive fill as a method of `inpaint`."""

from collections.abc import Iterator

import numpy as np

from resunet_cmb.common.skymap import SkyMap
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.observed import lattice

NO_SAMPLES = "The diffusive fill has only a mean. For samples or their scatter, use the exact one."


class Diffusion(Method):
    def __init__(self, sky: SkyMap, filled: np.ndarray) -> None:
        self._sky, self.filled = sky, filled

    def mean(self) -> np.ndarray:
        grid, fields = lattice(self._sky), zip(self._sky.values[0], self.filled, strict=True)
        return np.concatenate(
            [DiffusiveFill(grid, ~holes)(values)[holes] for values, holes in fields]
        )

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        raise ValueError(NO_SAMPLES)
