"""Guzman and Meyers's scores: the bias A_ℓ, the noise N_ℓ and R², from tapered maps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import Flat

BANDS = (50, 250, 500, 1000, 1500, 2000, 3000)
_JACKKNIFE_GROUPS = 32


class Measured(NamedTuple):
    """Values from all skies, and then with each group of skies left out."""

    resamples: np.ndarray

    @property
    def value(self) -> np.ndarray:
        return self.resamples[0]

    @property
    def error(self) -> np.ndarray:
        """The Monte Carlo standard error, by jackknife."""
        return self.resamples[1:].std(0) * np.sqrt(len(self.resamples) - 2)


class Scores:
    """Gathers the spectra of truths and estimates. Its memory does not grow with their number."""

    def __init__(self, grid: Flat) -> None:
        self.grid = grid
        self.taper = grid.paper_taper()
        self.count = 0
        # For each field [group, (truth, estimate, cross), ring], and the skies in each group.
        self._sums: dict[str, np.ndarray] = {}
        self._skies = np.zeros(_JACKKNIFE_GROUPS)

    @property
    def fields(self) -> list[str]:
        return list(self._sums)

    def add(self, truth: Mapping[str, np.ndarray], estimate: Mapping[str, np.ndarray]) -> None:
        """Add one sky's tapered truths and tapered estimates, for each field that both have."""
        group = self.count % _JACKKNIFE_GROUPS
        for name in (name for name in truth if name in estimate):
            true, found = fft.fft2(truth[name]), fft.fft2(estimate[name])
            pairs = ((true, true), (found, found), (true, found))
            power = np.array([self.grid.cross_power(*pair) for pair in pairs], float)
            rings = self.grid.ring_mean(power) / np.mean(self.taper**2)
            self._sums.setdefault(name, np.zeros((_JACKKNIFE_GROUPS, *rings.shape)))[group] += rings
        self._skies[group] += 1
        self.count += 1

    def spectra(self, name: str) -> np.ndarray:
        """The mean spectra of truth, of estimate and of the two crossed, [3, ring]."""
        return self._sums[name].sum(0) / self.count

    def bias(self, name: str, edges: Sequence[float] | None = None) -> Measured:
        """A_ℓ = <C^θθ> / <C^θθ′>, in rings or averaged over bands."""
        true, _, cross = self._resampled(name)
        return self._measured(true / cross, edges)

    def noise(self, name: str, edges: Sequence[float] | None = None) -> Measured:
        """N_ℓ = A_ℓ² <C^θ′θ′> - <C^θθ>, in rings or averaged over bands."""
        true, found, cross = self._resampled(name)
        return self._measured((true / cross) ** 2 * found - true, edges)

    def power(self, name: str, edges: Sequence[float] | None = None) -> Measured:
        """<C^θ′θ′>, in rings or averaged over bands."""
        return self._measured(self._resampled(name)[1], edges)

    def signal(self, name: str, edges: Sequence[float] | None = None) -> Measured:
        """<C^θθ>, in rings or averaged over bands."""
        return self._measured(self._resampled(name)[0], edges)

    def response(self, name: str, edges: Sequence[float]) -> Measured:
        """The mean of <C^θθ′> / <C^θθ> over each band's modes."""
        true, _, cross = self._resampled(name)
        return self._measured(cross / true, edges)

    def correlation(self, name: str, edges: Sequence[float]) -> Measured:
        true, found, cross = self._resampled(name)
        return self._measured(cross / np.sqrt(true * found), edges)

    def r_squared(self, name: str) -> float:
        """1 - <(θ - θ′)²> / <θ²>."""
        true, found, cross = self.spectra(name) @ np.bincount(self.grid.ring.ravel())
        return float((2 * cross - found) / true)

    def _resampled(self, name: str) -> np.ndarray:
        """Mean spectra [3, 1 + group, ring]: of all skies, then with each group left out."""
        used = self._skies > 0
        sums, skies = self._sums[name][used], self._skies[used, None, None]
        left_out = (sums.sum(0) - sums) / np.where(skies < self.count, self.count - skies, np.nan)
        return np.moveaxis(np.concatenate([[self.spectra(name)], left_out]), 1, 0)

    def _measured(self, rings: np.ndarray, edges: Sequence[float] | None) -> Measured:
        if edges is None:
            return Measured(rings)
        return Measured(self.grid.band_mean(rings[:, self.grid.ring], edges))
