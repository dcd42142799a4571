"""Filling all of a map's holes at once, exactly or with a network.

For a fill f, a mask M and a fresh Gaussian sky s with the map's spectrum and noise,

    sample = f(M d) + s - f(M s).

For the exact fill that is a draw from the posterior (Hoffman and Ribak 1991).
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.skymap import SkyMap
from skyreconnet.gaussian.conditional import Effort, ExactFill, GaussianModel
from skyreconnet.gaussian.image_model import image_model
from skyreconnet.gaussian.sky_model import sky_model
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.observed import Standardised, lattice

LOOSEST_TOLERANCE = 0.01
_SAMPLE_TOLERANCE_FACTOR = 30  # a sample's own scatter dwarfs the solver's error


class WholeMap(Method):
    """`spectra` and `variance` are in the map's unit, and are estimated if None."""

    def __init__(
        self,
        sky: SkyMap,
        standardised: Standardised,
        spectra: np.ndarray | None,
        variance: np.ndarray | None,
        network: Callable[[np.ndarray], np.ndarray] | None,
        tolerance: float,
        effort: Effort,
    ) -> None:
        self._sky, self._stated, self._network = sky, (spectra, variance), network
        self._tolerance, self._effort = tolerance, effort
        self._standard, self._trend, self._scale = standardised
        self.filled = ~sky.seen

    def mean(self) -> np.ndarray:
        if self._network is None:
            return self._restore(self._exact(self._standard, self._tolerance))
        return self._restore(self._network_mean)

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        for sky in map(self._fresh_sky, seeds):
            if self._network is None:
                # The exact fill is linear, so one solve serves for both terms.
                yield self._restore(sky + self._fill(self._standard - sky))
            else:
                yield self._restore(self._network_mean + sky - self._fill(sky))

    def errors(self, seeds: Seeds) -> Iterator[np.ndarray]:
        for sky in map(self._fresh_sky, seeds):
            yield ((sky - self._fill(sky)) * self._scale)[self.filled]

    @cached_property
    def _model(self) -> GaussianModel:
        """The signal and noise that the fill assumes, for maps of unit variance."""
        grid, seen = lattice(self._sky), self._sky.seen
        if isinstance(grid, Flat):
            return image_model(grid, self._standard, seen)
        spectra, variance = self._stated
        scale = np.where(self._scale > 0, self._scale, 1)
        if spectra is not None:
            spectra = spectra / (scale * scale.T)[..., None]
        if variance is not None:
            variance = variance / scale**2
        return sky_model(grid, self._standard, seen, spectra, variance, self._effort)

    @cached_property
    def _exact(self) -> ExactFill:
        return ExactFill(self._model, self._sky.seen, self._effort)

    @cached_property
    def _network_mean(self) -> np.ndarray:
        return self._fill(self._standard)

    def _fill(self, maps: np.ndarray) -> np.ndarray:
        if self._network is not None:
            return self._network(maps)
        return self._exact(maps, min(_SAMPLE_TOLERANCE_FACTOR * self._tolerance, LOOSEST_TOLERANCE))

    def _fresh_sky(self, seed: np.random.SeedSequence) -> np.ndarray:
        rng = np.random.default_rng(seed)
        signal = self._model.signal.draw(rng)
        return signal + np.sqrt(self._model.noise) * rng.standard_normal(signal.shape)

    def _restore(self, standard: np.ndarray) -> np.ndarray:
        maps = standard * self._scale
        maps[0] += self._trend
        return maps[self.filled]
