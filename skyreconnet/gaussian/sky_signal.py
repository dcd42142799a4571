"""The covariance S = Y C Yᵀ of a Gaussian sky, in T or in T, Q, U.

Y is the synthesis of maps [fields, npix] from a_ℓm, and C holds the spectra. Between two pixels θ
apart, <T T> = Σ (2ℓ + 1)/4π C_ℓ P_ℓ(cos θ). With P = Q + iU measured along the arc between them,
<P P*> and <P P> are the same sums of (EE + BB) d^ℓ_22 and (EE - BB) d^ℓ_2,-2.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.geometry.correlation import MINUS, PLUS, SCALAR, correlation
from resunet_cmb.common.geometry.harmonics import harmonics
from resunet_cmb.common.geometry.transform import Transform
from skyreconnet.gaussian.aliasing import Grain


@dataclass(frozen=True)
class SkySignal:
    grid: Healpix
    spectra: np.ndarray  # [fields, fields, ℓ] up to 3 Nside - 1, with the beam applied
    aliased: float = 0.0  # the σ² of the grain in Q and U
    grain: Grain | None = None

    @cached_property
    def transform(self) -> Transform:
        return harmonics(self.grid)

    def apply(self, maps: np.ndarray) -> np.ndarray:
        transform = self.transform
        result = transform.synthesis(transform.multiply(self.spectra, transform.transpose(maps)))
        if self.grain:
            result[1:] += self.aliased * self.grain(self.grain(maps[1:]))
        return result

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        maps = self.transform.synthesis(self.transform.draw(self.spectra, rng))
        self.add_grain(maps, rng)
        return maps

    def add_grain(self, maps: np.ndarray, rng: np.random.Generator) -> None:
        if self.grain:
            maps[1:] += self.aliased**0.5 * self.grain(rng.standard_normal(maps[1:].shape))

    def aliased_spectra(self) -> np.ndarray:
        spectra = np.zeros_like(self.spectra)
        if self.grain:
            spectra[1, 1] = spectra[2, 2] = self.aliased * self.grain.spectrum()
        return spectra

    def between(self, pixels: np.ndarray, polarized: bool) -> np.ndarray:
        """Return S among each row of pixels [n, k]: [n, k, k] for T, [n, 2k, 2k] for Q, U.

        It is interpolated from a table, which serves a preconditioner but not a solve.
        """
        vectors = self.grid.positions(pixels)
        cosines = vectors @ vectors.swapaxes(1, 2).copy()
        if not polarized:
            return self.at_cosines(cosines)
        # With m = e_θ + i e_φ, the products m·m' turn Q + iU along the arc between two pixels.
        east = np.cross([0, 0, 1], vectors)
        east /= np.linalg.norm(east, axis=-1, keepdims=True)
        m = np.cross(east, vectors) + 1j * east
        plus, minus = self._polarization_table.at(cosines)
        plus = plus * (m @ m.conj().swapaxes(1, 2)) ** 2
        minus = minus * (m @ m.swapaxes(1, 2)) ** 2
        total, difference = (plus + minus) / 2, (plus - minus) / 2
        count, size = pixels.shape
        matrix = np.empty((count, size, 2, size, 2))
        matrix[:, :, 0, :, 0], matrix[:, :, 0, :, 1] = total.real, -difference.imag
        matrix[:, :, 1, :, 0], matrix[:, :, 1, :, 1] = total.imag, difference.real
        square = matrix.reshape(count, 2 * size, 2 * size)
        return square + self.aliased * self.grain.between(pixels) if self.grain else square

    def at_cosines(self, cosines: np.ndarray) -> np.ndarray:
        """<T T> from the same table. `cosines` is used up as scratch space."""
        return self._temperature_table.at(cosines)[0]

    @property
    def _theta(self) -> np.ndarray:
        """The table's angles, as far as two pixels can lie apart."""
        return _AngleTable.THETA[: np.searchsorted(_AngleTable.THETA, 2 * self.grid.cap[1]) + 2]

    @cached_property
    def _temperature_table(self) -> "_AngleTable":
        return _AngleTable([correlation(self.spectra[0, 0], self._theta, SCALAR)])

    @cached_property
    def _polarization_table(self) -> "_AngleTable":
        ee, bb = self.spectra[1, 1], self.spectra[2, 2]
        theta = self._theta.clip(1e-6, np.pi - 1e-3)
        plus = correlation(ee + bb, theta, PLUS) / (2 * np.cos(theta / 2) ** 2) ** 2
        minus = correlation(ee - bb, theta, MINUS) / (2 * np.sin(theta / 2) ** 2) ** 2
        return _AngleTable([plus, minus])


class _AngleTable:
    """Functions of the angle, tabulated evenly in (1 - cos θ)^¼, so most finely at short range."""

    STEPS = 2**16
    THETA = 2 * np.arcsin(np.linspace(0, 1, STEPS + 1) ** 2)

    def __init__(self, functions: list[np.ndarray]) -> None:
        self.functions = [(values, np.diff(values, append=values[-1])) for values in functions]

    def at(self, cosines: np.ndarray) -> list[np.ndarray]:
        """Interpolate each function. `cosines` is used up as scratch space."""
        place = np.subtract(1, cosines, out=cosines)
        place *= self.STEPS**4 / 2
        np.sqrt(np.sqrt(np.abs(place, out=place), out=place), out=place)
        below = place.astype(np.intp)
        place -= below
        results = []
        for values, slopes in self.functions:
            result = slopes.take(below, mode="clip")
            result *= place
            result += values.take(below, mode="clip")
            results.append(result)
        return results
