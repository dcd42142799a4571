"""What every transform between pixels on the sky and modes of a known ℓ can do.

Maps are [fields, npix], coefficients [fields, modes], and spectra are matrices
[fields, fields, ℓ] over T or T, E, B.
"""

from abc import ABC, abstractmethod

import numpy as np


class Transform(ABC):
    areas: np.ndarray | float  # of the pixels, in steradians
    share: float  # of the sky that they cover
    lmax: int
    ell: np.ndarray  # of each coefficient

    @abstractmethod
    def synthesis(self, alm: np.ndarray) -> np.ndarray:
        """Y: the maps that have these coefficients."""

    @abstractmethod
    def transpose(self, maps: np.ndarray) -> np.ndarray:
        """Yᵀ."""

    @abstractmethod
    def overlaps(self, tapers: np.ndarray) -> np.ndarray:
        """The correlation of each pair of tapers, [taper, taper, ...], for `couple`."""

    @abstractmethod
    def couple(
        self, spectrum: np.ndarray, indices: tuple[int, int], overlap: np.ndarray
    ) -> np.ndarray:
        """The mean of `spectra` for a tapered sky. `indices` are those of `correlation`."""

    @abstractmethod
    def _by_degree(self, power: np.ndarray) -> np.ndarray:
        """The mean over the modes of each ℓ."""

    @abstractmethod
    def _unit_normal(self, fields: int, rng: np.random.Generator) -> np.ndarray:
        """The coefficients of skies with C_ℓ = 1."""

    def analysis(self, maps: np.ndarray, iterations: int = 0) -> np.ndarray:
        """Return what `healpy.map2alm` does with `iter=iterations`."""
        alm = self.transpose(maps * self.areas)
        for _ in range(iterations):
            alm += self.transpose((maps - self.synthesis(alm)) * self.areas)
        return alm

    def multiply(self, matrices: np.ndarray, alm: np.ndarray) -> np.ndarray:
        """Multiply each mode by the matrix of its ℓ."""
        product = np.zeros_like(alm)
        for row, column in np.argwhere(matrices.any(axis=-1)):
            product[row] += matrices[row, column].take(self.ell) * alm[column]
        return product

    def spectra(self, alm: np.ndarray) -> np.ndarray:
        """C_ℓ^XY = Σ_m Re(a^X_ℓm a^Y*_ℓm) / (2ℓ + 1)."""
        result = np.empty((len(alm), len(alm), self.lmax + 1))
        for row, column in zip(*np.triu_indices(len(alm)), strict=True):
            power = (alm[row] * alm[column].conj()).real
            result[row, column] = result[column, row] = self._by_degree(power)
        return result

    def draw(self, spectra: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return C^½ g for unit normal g: the coefficients of one Gaussian sky."""
        return self.multiply(_square_root(spectra), self._unit_normal(len(spectra), rng))


def _square_root(spectra: np.ndarray) -> np.ndarray:
    if len(spectra) == 1:
        return np.sqrt(spectra)
    values, vectors = np.linalg.eigh(spectra.transpose(2, 0, 1))
    return np.einsum("lik,lk,ljk->ijl", vectors, np.sqrt(values.clip(0)), vectors)
