"""Plane waves in place of spherical harmonics, on any pixels in a patch of the sky.

They cost in proportion to the patch, however fine its pixels. On the plane that touches it,

    T = Σ_k T_k cas(k·x) / √A,      Q + iU = Σ_k (E_k + i B_k) exp(2iφ_k) cas(k·x) / √A,

with cas = cos + sin, so that the coefficients are real and have the variance C_ℓ at ℓ = |k|. The
waves are those of a torus of area A, twice as wide as the patch so that its edges are not tied.
"""

import math
from functools import cached_property
from itertools import count
from typing import Any

import ducc0
import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry.tangent import onto_plane, spin_onto_plane
from resunet_cmb.common.geometry.transform import Transform

LARGEST_RADIUS = math.radians(20)  # lengths are then right within 1.6%
_ACCURACY = 1e-8
_NARROWEST = 8  # pixels


class PlaneWaves(Transform):
    def __init__(
        self,
        axes: np.ndarray,
        vectors: np.ndarray,
        longitude: np.ndarray,
        areas: np.ndarray,
        lmax: int,
        zoom: float = 1.0,
    ) -> None:
        """The plane's `axes`, the pixels' places and areas, and a factor on all their lengths."""
        self.lmax, self.areas = lmax, areas * zoom**2
        self.share = float(self.areas.sum()) / (4 * np.pi)
        y, x, scale = onto_plane(axes, vectors)
        points = np.stack([y, x], axis=-1) * zoom / scale.mean()
        self._onto_plane = spin_onto_plane(axes, vectors, longitude)
        sides = 2 * np.maximum(np.ptp(points, axis=0), _NARROWEST * np.pi / lmax)
        self._area, cell = float(sides.prod()), 2 * np.pi / sides
        # On odd sides the list of waves is its own mirror image when reversed.
        ny, nx = (_fast_and_odd(2 * lmax / step + 1) for step in cell)
        self._shape = ny, nx
        ky, kx = np.meshgrid(*map(_centred, self._shape, cell), indexing="ij")
        self._kept = np.hypot(ky, kx) <= lmax
        k = (kx + 1j * ky)[self._kept]
        self._spin = np.exp(2j * np.angle(k))
        # The uniform wave stands for all that are longer than the torus.
        self.ell = np.rint(np.maximum(abs(k), cell.min() / 3)).astype(np.int32)
        self._ring = np.unique(np.rint(abs(k) / cell.max()), return_inverse=True)[1]
        self._members = np.bincount(self._ring)
        self._ring_ell = np.bincount(self._ring, self.ell) / self._members
        self._plan = ducc0.nufft.plan(
            nu2u=False,
            coord=points,
            grid_shape=self._shape,
            epsilon=_ACCURACY,
            nthreads=0,
            periodicity=sides,
        )

    def synthesis(self, alm: np.ndarray) -> np.ndarray:
        maps = [self._at_pixels((1 - 1j) * alm[0]).real]
        if len(alm) > 1:
            waves = (alm[1] + 1j * alm[2]) * self._spin / 2
            qu = (
                self._at_pixels((1 - 1j) * waves + (1 + 1j) * waves[::-1]) * self._onto_plane.conj()
            )
            maps += [qu.real, qu.imag]
        return np.array(maps)

    def transpose(self, maps: np.ndarray) -> np.ndarray:
        alm = [((1 + 1j) * self._on_waves(maps[0] + 0j)).real]
        if len(maps) > 1:
            waves = self._on_waves((maps[1] + 1j * maps[2]) * self._onto_plane)
            eb = ((1 + 1j) * waves + (1 - 1j) * waves[::-1]) * self._spin.conj() / 2
            alm += [eb.real, eb.imag]
        return np.array(alm)

    def overlaps(self, tapers: np.ndarray) -> np.ndarray:
        modes = [self.analysis(taper[None])[0] for taper in tapers]
        power = ([a * b + (a * b)[::-1] for b in modes] for a in modes)
        return np.array([[self._separations(p / 2 / self._area) for p in row] for row in power])

    def couple(
        self, spectrum: np.ndarray, indices: tuple[int, int], overlap: np.ndarray
    ) -> np.ndarray:
        power, coupled = spectrum[self.ell], np.zeros(len(self.ell))
        # The overlap is real, so it spreads the two parts of the spin's phase apart.
        for part in self._phases[(indices[0] - indices[1]) // 2]:
            modes = fourier.rfft2(self._on_grid(power * part))
            modes *= overlap
            coupled += part * fourier.irfft2(modes, self._shape)[self._kept]
        return self._by_degree(coupled)

    @cached_property
    def _phases(self) -> list[Any]:
        """The real and imaginary parts of exp(2inφ) that are not 0, for n = 0, 1 and 2."""
        turns = self._spin, self._spin**2
        return [[1], *(np.array([turn.real, turn.imag]) for turn in turns)]

    def _by_degree(self, power: np.ndarray) -> np.ndarray:
        """Most ℓ have no wave, so they are interpolated between the means of rings."""
        means = np.bincount(self._ring, power) / self._members
        return np.interp(np.arange(self.lmax + 1), self._ring_ell, means)

    def _unit_normal(self, fields: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((fields, len(self.ell)))

    def _separations(self, power: np.ndarray) -> np.ndarray:
        return fourier.rfft2(np.fft.ifftshift(self._on_grid(power))).real

    def _on_grid(self, waves: np.ndarray) -> np.ndarray:
        grid = np.zeros(self._shape, waves.dtype)
        grid[self._kept] = waves
        return grid

    def _at_pixels(self, waves: np.ndarray) -> np.ndarray:
        return self._plan.u2nu(grid=self._on_grid(waves / self._area**0.5), forward=False)

    def _on_waves(self, values: np.ndarray) -> np.ndarray:
        return self._plan.nu2u(points=values, forward=True)[self._kept] / self._area**0.5


def _fast_and_odd(least: float) -> int:
    return next(n for n in count(math.ceil(least) | 1, 2) if ducc0.fft.good_size(n) == n)


def _centred(side: int, step: float) -> np.ndarray:
    return (np.arange(side) - side // 2) * step
