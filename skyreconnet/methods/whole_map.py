"""Filling all of a map's holes at once, exactly or with a network.

For a fill f, a mask M and a fresh Gaussian sky s with the map's spectrum and noise,

    sample = f(M d) + s - f(M s).

For the exact fill that is a draw from the posterior (Hoffman and Ribak 1991).
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import batched

import numpy as np

from resunet_cmb.common.geometry import Flat, Healpix, Lattice
from resunet_cmb.common.skymap import SkyMap
from skyreconnet.gaussian import long_modes
from skyreconnet.gaussian.conditional import Effort, ExactFill, GaussianModel, Signal
from skyreconnet.gaussian.dense import DenseFill, repays
from skyreconnet.gaussian.image_model import image_model
from skyreconnet.gaussian.sky_model import SkyEvidence
from skyreconnet.gaussian.sky_signal import SkySignal
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.observed import Standardised, lattice

LOOSEST_TOLERANCE = 0.01
_DENSE_AT_ONCE = 100
_SAMPLE_TOLERANCE_FACTOR = 30  # a sample's own scatter dwarfs the solver's error


class WholeMap(Method):
    """`spectra` and `variance` are in the map's unit, and are estimated if None."""

    def __init__(
        self,
        sky: SkyMap,
        standardised: Standardised,
        spectra: np.ndarray | None,
        variance: np.ndarray | None,
    ) -> None:
        self.filled, self._grid, self._seen = ~sky.seen, lattice(sky), sky.seen
        self._standard, self._trend, self._scale = standardised
        scale = np.where(self._scale > 0, self._scale, 1)
        self._spectra = None if spectra is None else spectra / (scale * scale.T)[..., None]
        self._variance = None if variance is None else variance / scale**2

    def _gaussian_model(self, effort: Effort) -> GaussianModel:
        """The signal and noise that the fill assumes, for maps of unit variance."""
        if isinstance(self._grid, Flat):
            return image_model(self._grid, self._standard, self._seen)
        if self._spectra is not None:
            return self._evidence.stated_model(self._spectra)
        return self._evidence.estimated_model(effort)

    @cached_property
    def _evidence(self) -> SkyEvidence:
        assert isinstance(self._grid, Healpix)
        return SkyEvidence(self._grid, self._standard, self._seen, self._variance)

    def _restore(self, standard: np.ndarray) -> np.ndarray:
        maps = standard * self._scale
        maps[0] += self._trend
        return maps[self.filled]


class Exact(WholeMap):
    def __init__(
        self,
        sky: SkyMap,
        standardised: Standardised,
        spectra: np.ndarray | None,
        variance: np.ndarray | None,
        dipole: str,
        tolerance: float,
        effort: Effort,
    ) -> None:
        super().__init__(sky, standardised, spectra, variance)
        self._tolerance, self._model = tolerance, self._gaussian_model(effort)
        self._draws_spectrum = spectra is None and isinstance(self._grid, Healpix)
        signal = loudest = self._model.signal
        if self._draws_spectrum:
            assert isinstance(signal, SkySignal)
            loudest = long_modes.with_high_draw(signal, self._evidence.pseudo)
        exact = ExactFill(replace(self._model, signal=loudest), sky.seen, effort)
        self._exact = exact.assuming(signal, free_trends=True)
        if dipole != "free" and is_whole_sphere(self._grid) and self._scale[0, 0] > 0:
            self._consider_removed_dipole(insist=dipole == "removed")

    def mean(self) -> np.ndarray:
        return self._restore(self._exact(self._standard, self._tolerance))

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        tolerance = min(_SAMPLE_TOLERANCE_FACTOR * self._tolerance, LOOSEST_TOLERANCE)
        # The fill is linear, so one solve serves for both of its terms.
        drawn = map(self._drawn, seeds)
        if dense := self._dense(len(seeds), tolerance):
            for some in batched(drawn, _DENSE_AT_ONCE, strict=False):
                signals, skies = zip(*some, strict=True)
                whole = np.concatenate(skies)
                yield from map(
                    self._restore, (whole + dense(self._standard - whole, signals))[:, None]
                )
            return
        for signal, sky in drawn:
            exact = self._exact.assuming(signal, free_trends=not self.dipole_is_removed)
            yield self._restore(sky + exact(self._standard - sky, tolerance))

    def _drawn(self, seed: np.random.SeedSequence) -> tuple[Signal, np.ndarray]:
        rng, signal = np.random.default_rng(seed), self._model.signal
        if self._draws_spectrum:
            assert isinstance(signal, SkySignal)
            signal = long_modes.with_drawn_spectrum(signal, self._evidence.pseudo, rng)
        return signal, replace(self._model, signal=signal).draw(rng)

    def _dense(self, samples: int, tolerance: float) -> DenseFill | None:
        with suppress(np.linalg.LinAlgError):
            if is_whole_sphere(self._grid) and repays(self._exact, samples):
                return DenseFill(self._exact, tolerance)
        return None

    def _consider_removed_dipole(self, *, insist: bool) -> None:
        temperature = self._standard[0] + self._seen[0] * self._trend / self._scale[0]
        if not long_modes.agrees_with_no_dipole(self._exact, temperature):
            if not insist:
                return
            warnings.warn(
                "The seen sky seems to have a monopole or dipole, which the fill then has to "
                'balance inside the holes. `dipole="free"` allows for them.',
                stacklevel=2,
            )
        signal = self._model.signal
        assert isinstance(signal, SkySignal)
        if self._spectra is None:
            signal = long_modes.with_trend_restored(signal, self._evidence.pseudo, temperature)
        self._model = replace(self._model, signal=long_modes.with_removed_dipole(signal))
        self._exact = self._exact.assuming(self._model.signal, free_trends=False)
        self._standard[0], self._trend = temperature, np.zeros(1)
        self.dipole_is_removed = True


class ByNetwork(WholeMap):
    """A network's fill. Only its samples need the Gaussian model."""

    name = "network"

    def __init__(
        self,
        sky: SkyMap,
        standardised: Standardised,
        spectra: np.ndarray | None,
        variance: np.ndarray | None,
        network: Callable[[np.ndarray], np.ndarray],
        effort: Effort,
    ) -> None:
        super().__init__(sky, standardised, spectra, variance)
        self._network, self._effort = network, effort

    def mean(self) -> np.ndarray:
        return self._restore(self._mean)

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        for sky in map(self._model.draw, map(np.random.default_rng, seeds)):
            yield self._restore(self._mean + sky - self._network(sky))

    @cached_property
    def _model(self) -> GaussianModel:
        return self._gaussian_model(self._effort)

    @cached_property
    def _mean(self) -> np.ndarray:
        return self._network(self._standard)


def is_whole_sphere(grid: Lattice) -> bool:
    return isinstance(grid, Healpix) and grid.listed is None
