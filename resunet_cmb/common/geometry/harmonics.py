"""Spherical harmonic transforms of T or T, Q, U, and Gaussian skies, through ducc0.

Maps are [fields, npix], coefficients [fields, modes] in healpy's order, and spectra are
matrices [fields, fields, ℓ] over T or T, E, B.
"""

from functools import lru_cache

import ducc0
import numpy as np

from resunet_cmb.common.geometry.healpix import Healpix

_SCATTERED_ACCURACY = 1e-5


def degrees_and_orders(lmax: int) -> tuple[np.ndarray, np.ndarray]:
    """ℓ and m of each coefficient."""
    m, ell = np.triu_indices(lmax + 1)
    return ell, m


def synthesis_at(alm: np.ndarray, lmax: int, places: np.ndarray) -> np.ndarray:
    """Σ a_ℓm Y_ℓm of one scalar field at any places, [n, (colatitude, longitude)]."""
    options = {"spin": 0, "lmax": lmax, "loc": places, "epsilon": _SCATTERED_ACCURACY}
    return ducc0.sht.synthesis_general(alm=alm[None], **options)[0]


def transpose_at(values: np.ndarray, lmax: int, places: np.ndarray) -> np.ndarray:
    """Σ value × Y*_ℓm over the places: the transpose of `synthesis_at`."""
    options = {"spin": 0, "lmax": lmax, "loc": places, "epsilon": _SCATTERED_ACCURACY}
    return ducc0.sht.adjoint_synthesis_general(map=values[None].astype(float), **options)[0]


class Harmonics:
    """The synthesis Y: a_ℓm → Σ a_ℓm Y_ℓm and its transpose, on one whole sphere up to one ℓ."""

    def __init__(self, sphere: Healpix, lmax: int) -> None:
        self.sphere, self.lmax = sphere, lmax
        self.ell = degrees_and_orders(lmax)[0].astype(np.int32)
        # Starting threads costs more than a small transform does.
        self.options = {
            **sphere.base.sht_info(),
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
        """C_ℓ^XY = Σ_m Re(a^X_ℓm a^Y*_ℓm) / (2ℓ + 1)."""
        result = np.empty((len(alm), len(alm), self.lmax + 1))
        for row, column in zip(*np.triu_indices(len(alm)), strict=True):
            power = (alm[row] * alm[column].conj()).real
            total = 2 * np.bincount(self.ell, power) - power[: self.lmax + 1]
            result[row, column] = result[column, row] = total
        return result / (2 * np.arange(self.lmax + 1) + 1)

    def draw(self, spectra: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return C^½ g for unit normal g: the coefficients of one Gaussian sky."""
        unit = rng.standard_normal((len(spectra), 2 * len(self.ell))).view(complex)
        unit[:, : self.lmax + 1].imag = 0
        unit[:, self.lmax + 1 :] /= np.sqrt(2)
        return self.multiply(_square_root(spectra), unit)


@lru_cache(maxsize=8)
def harmonics(sphere: Healpix, lmax: int | None = None) -> Harmonics:
    return Harmonics(sphere, sphere.lmax if lmax is None else lmax)


def full_sky_spectra(sphere: Healpix, maps: np.ndarray) -> np.ndarray:
    """Return what `healpy.anafast` does up to 2 Nside."""
    transform = harmonics(sphere, 2 * sphere.nside)
    return transform.spectra(transform.analysis(maps, iterations=3))


def _spin_parts(fields: int) -> list[tuple[slice, int]]:
    return [(slice(0, 1), 0), (slice(1, 3), 2)][: 1 if fields == 1 else 2]


def _square_root(spectra: np.ndarray) -> np.ndarray:
    if len(spectra) == 1:
        return np.sqrt(spectra)
    values, vectors = np.linalg.eigh(spectra.transpose(2, 0, 1))
    return np.einsum("lik,lk,ljk->ijl", vectors, np.sqrt(values.clip(0)), vectors)
