"""Spherical harmonic transforms of T or T, Q, U, and Gaussian skies, through ducc0.

Maps are [fields, npix], coefficients [fields, modes] in healpy's order, and spectra are
matrices [fields, fields, ℓ] over T or T, E, B.
"""

from functools import lru_cache

import ducc0
import numpy as np

from skyreconnet.grids import Sphere


class Harmonics:
    """The synthesis Y and its transpose, on one sphere up to one ℓ."""

    def __init__(self, sphere: Sphere, lmax: int) -> None:
        self.sphere, self.lmax = sphere, lmax
        degrees = np.arange(lmax + 1, dtype=np.int32)
        self.ell = np.concatenate([degrees[m:] for m in degrees])
        # Starting threads costs more than a small transform does.
        self.options = {
            **sphere.healpix.sht_info(),
            "lmax": lmax,
            "nthreads": 0 if sphere.nside > 64 else 1,
        }

    def synthesis(self, alm: np.ndarray) -> np.ndarray:
        maps = np.empty((len(alm), self.sphere.size))
        for part, spin in _spin_parts(len(alm)):
            ducc0.sht.synthesis(alm=alm[part], map=maps[part], spin=spin, **self.options)
        return maps

    def transpose(self, maps: np.ndarray) -> np.ndarray:
        alm = np.empty((len(maps), len(self.ell)), complex)
        for part, spin in _spin_parts(len(maps)):
            ducc0.sht.adjoint_synthesis(map=maps[part], alm=alm[part], spin=spin, **self.options)
        return alm

    def analysis(self, maps: np.ndarray, iterations: int = 0) -> np.ndarray:
        """Return what `healpy.map2alm` does with `iter=iterations`."""
        alm = self.transpose(maps) * self.sphere.pixel_area
        for _ in range(iterations):
            alm += self.transpose(maps - self.synthesis(alm)) * self.sphere.pixel_area
        return alm

    def multiply(self, matrices: np.ndarray, alm: np.ndarray) -> np.ndarray:
        """Multiply each mode by the matrix of its ℓ."""
        product = np.zeros_like(alm)
        for row, column in np.argwhere(matrices.any(axis=-1)):
            product[row] += matrices[row, column].take(self.ell) * alm[column]
        return product

    def spectra(self, alm: np.ndarray) -> np.ndarray:
        result = np.empty((len(alm), len(alm), self.lmax + 1))
        for row, column in zip(*np.triu_indices(len(alm)), strict=True):
            power = (alm[row] * alm[column].conj()).real
            total = 2 * np.bincount(self.ell, power) - power[: self.lmax + 1]
            result[row, column] = result[column, row] = total
        return result / (2 * np.arange(self.lmax + 1) + 1)

    def draw(self, spectra: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the coefficients of one Gaussian sky."""
        unit = rng.standard_normal((len(spectra), 2 * len(self.ell))).view(complex)
        unit[:, : self.lmax + 1].imag = 0
        unit[:, self.lmax + 1 :] /= np.sqrt(2)
        return self.multiply(_square_root(spectra), unit)


@lru_cache(maxsize=8)
def harmonics(sphere: Sphere, lmax: int | None = None) -> Harmonics:
    return Harmonics(sphere, sphere.lmax if lmax is None else lmax)


def full_sky_spectra(sphere: Sphere, maps: np.ndarray) -> np.ndarray:
    """Return what `healpy.anafast` does up to 2 Nside."""
    transform = harmonics(sphere, 2 * sphere.nside)
    return transform.spectra(transform.analysis(maps, iterations=3))


def gaussian_beam(fwhm_arcmin: float, lmax: int, spin: int = 0) -> np.ndarray:
    ell = np.arange(lmax + 1)
    variance = np.deg2rad(fwhm_arcmin / 60) ** 2 / (8 * np.log(2))
    return np.exp(-0.5 * np.maximum(ell * (ell + 1) - spin**2, 0) * variance)


def _spin_parts(fields: int) -> list[tuple[slice, int]]:
    return [(slice(0, 1), 0), (slice(1, 3), 2)][: 1 if fields == 1 else 2]


def _square_root(spectra: np.ndarray) -> np.ndarray:
    if len(spectra) == 1:
        return np.sqrt(spectra)
    values, vectors = np.linalg.eigh(spectra.transpose(2, 0, 1))
    return np.einsum("lik,lk,ljk->ijl", vectors, np.sqrt(values.clip(0)), vectors)
