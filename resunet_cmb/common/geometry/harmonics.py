"""Spherical harmonic transforms through ducc0. Coefficients are in healpy's order."""

from functools import cached_property, lru_cache

import ducc0
import numpy as np

from resunet_cmb.common.geometry.correlation import SCALAR, correlation, spectrum_of
from resunet_cmb.common.geometry.healpix import Healpix
from resunet_cmb.common.geometry.plane_waves import PlaneWaves
from resunet_cmb.common.geometry.transform import Transform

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


class Harmonics(Transform):
    """The synthesis Y: a_ℓm → Σ a_ℓm Y_ℓm and its transpose, on one whole sphere up to one ℓ."""

    def __init__(self, sphere: Healpix, lmax: int) -> None:
        self.sphere, self.lmax, self.areas, self.share = sphere, lmax, sphere.pixel_area, 1.0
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

    def overlaps(self, tapers: np.ndarray) -> np.ndarray:
        spectra = self.spectra(np.concatenate([self.analysis(taper[None]) for taper in tapers]))
        overlaps = np.apply_along_axis(correlation, -1, spectra, self._theta, SCALAR)
        return overlaps * ducc0.misc.GL_weights(len(self._theta), 1)

    def couple(
        self, spectrum: np.ndarray, indices: tuple[int, int], overlap: np.ndarray
    ) -> np.ndarray:
        """A taper W multiplies the correlation function by its own, so that

            <C̃_ℓ> = 2π ∫ ξ(θ) ξ_W(θ) d^ℓ_mn(θ) d cos θ.

        That is the coupling of Hivon et al. (2002, astro-ph/0105302) in the form of Chon et al.
        (2004, astro-ph/0303414), which needs no matrix.
        """
        weighted = correlation(spectrum, self._theta, indices) * overlap
        return spectrum_of(weighted, self._theta, indices, self.lmax)

    @cached_property
    def _theta(self) -> np.ndarray:
        return ducc0.misc.GL_thetas(3 * (self.lmax + 1) // 2)

    def _by_degree(self, power: np.ndarray) -> np.ndarray:
        total = 2 * np.bincount(self.ell, power) - power[: self.lmax + 1]
        return total / (2 * np.arange(self.lmax + 1) + 1)

    def _unit_normal(self, fields: int, rng: np.random.Generator) -> np.ndarray:
        unit = rng.standard_normal((fields, 2 * len(self.ell))).view(complex)
        unit[:, : self.lmax + 1].imag = 0
        unit[:, self.lmax + 1 :] /= np.sqrt(2)
        return unit


@lru_cache(maxsize=8)
def harmonics(sphere: Healpix, lmax: int | None = None) -> Transform:
    """Spherical harmonics on a whole sphere, and plane waves on a patch of it."""
    lmax = sphere.lmax if lmax is None else lmax
    if sphere.listed is None:
        return Harmonics(sphere, lmax)
    index = np.arange(sphere.size)
    places = sphere.positions(index).T, sphere.angles(index)[1]
    return PlaneWaves(sphere.plane, *places, sphere.areas(index), lmax)


def full_sky_spectra(sphere: Healpix, maps: np.ndarray) -> np.ndarray:
    """Return what `healpy.anafast` does up to 2 Nside."""
    transform = harmonics(sphere, 2 * sphere.nside)
    return transform.spectra(transform.analysis(maps, iterations=3))


def _spin_parts(fields: int) -> list[tuple[slice, int]]:
    return [(slice(0, 1), 0), (slice(1, 3), 2)][: 1 if fields == 1 else 2]
