"""How α, κ and τ couple an E mode ℓ₁ to a mode ℓ₂ = L - ℓ₁, summed over ℓ₁ by FFT.

A field θ turns E(ℓ₁) into g θ(L) E(ℓ₁) × (cos 2D or sin 2D), where D = φ₁ - φ₂:

    field   g                    into B    into E
    α       2                    cos       sin
    κ       2 L·ℓ₁ / L(L + 1)    sin       cos
    τ       1                    sin       cos

Arguments and results are arrays on the grid's modes, and results are stacked as α, κ, τ. The sums
wrap around the grid, exactly as the products of maps in an estimator do.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import Flat

_PAIRS = ((0, 0), (0, 1), (1, 1))


class Weights(NamedTuple):
    """The filters on a grid's modes. They include the beam, so they act on the observed modes."""

    grid: Flat
    signal: np.ndarray  # C_E
    e: np.ndarray  # 1 / C_E^total
    b: np.ndarray  # 1 / C_B^total
    deconvolve: np.ndarray


class Couplings:
    """The sums ∫ d²ℓ₁ / (2π)² that normalise the estimators and predict B power."""

    def __init__(self, grid: Flat) -> None:
        self.grid = grid
        self._harmonics = np.stack([np.ones(grid.shape), *grid.fourth_harmonics])
        self._ell = ell = grid.wavevector * grid.resolved
        self._dyad = np.stack([ell[i] * ell[j] for i, j in _PAIRS])
        self._lens_dyad = self._dyad * grid.potential_per_kappa**2
        self._lens_dyad[1] *= 2

    def eb_response(self, e_weight: np.ndarray, b_weight: np.ndarray) -> np.ndarray:
        """1 / N_L of the EB estimators, for weights C_E² / C_E^total and 1 / C_B^total."""
        return self._squared(e_weight, b_weight, sign=-1)

    def ee_response(self, signal: np.ndarray, e_weight: np.ndarray) -> np.ndarray:
        """1 / N_L of the EE estimators, for the spectrum C_E and the weight 1 / C_E^total."""
        wiener = signal * e_weight
        plain = self._to_space(self._harmonics * wiener)
        cosine, sine = (self._angular(plain, plain, sign) for sign in (1, -1))
        # These are odd in ℓ, so each transform is i times the one taken here.
        odd = self._to_space(-1j * self._ell[:, None] * self._harmonics * wiener)
        lens = np.stack([-self._angular(odd[i], odd[j], 1) for i, j in _PAIRS])
        cross = np.stack([-4 * sine, (self._lens_dyad * lens).sum(0), cosine])
        return self._squared(signal * wiener, e_weight, sign=1) + cross

    def kappa_tau_response(self, e_weight: np.ndarray, b_weight: np.ndarray) -> np.ndarray:
        """The unnormalised response of the EB estimator of τ to κ, and of κ to τ."""
        odd = self._to_space(-1j * self._ell[:, None] * self._harmonics * e_weight)
        b = self._to_space(self._harmonics * b_weight)
        sums = self._to_modes(1j * self._combine(odd, b, -1))
        return -(self._ell * self.grid.potential_per_kappa * sums).sum(0)

    def b_power(self, e_power: np.ndarray, field_power: np.ndarray) -> np.ndarray:
        """First-order C^BB from an E spectrum and those of α, κ and τ, [3, y, x]."""
        e = self._to_space(self._harmonics * e_power)
        alpha, tau = self._to_space(field_power[::2])
        lens_e = self._to_space(self._dyad[:, None] * self._harmonics * e_power)
        lens = self._to_space(self._lens_dyad * field_power[1])
        cosine_terms = 4 * alpha * e
        sine_terms = tau * e + (lens[:, None] * lens_e).sum(0)
        isotropic = self._to_modes(cosine_terms[0] + sine_terms[0])
        angular = self._to_modes(cosine_terms[1:] - sine_terms[1:])
        return (isotropic + (self._harmonics[1:] * angular).sum(0)) / 2

    def _squared(self, first: np.ndarray, second: np.ndarray, sign: int) -> np.ndarray:
        """∫ g² first(ℓ₁) second(ℓ₂) × the squared angular factor into B (sign -1) or E (+1)."""
        plain = self._to_space(self._harmonics * first)
        lens = self._to_space(self._dyad[:, None] * self._harmonics * first)
        other = self._to_space(self._harmonics * second)
        kappa = (self._lens_dyad * self._angular(lens, other, sign)).sum(0)
        alpha, tau = (self._angular(plain, other, s) for s in (-sign, sign))
        return np.stack([4 * alpha, kappa, tau])

    def _angular(self, first: np.ndarray, second: np.ndarray, sign: int) -> np.ndarray:
        return self._to_modes(self._combine(first, second, sign))

    @staticmethod
    def _combine(first: np.ndarray, second: np.ndarray, sign: int) -> np.ndarray:
        """Weight with (1 ± cos 4D) / 2, given each side's three harmonics on axis -3."""
        return np.einsum("h,...hyx->...yx", np.array([1, sign, sign]) / 2, first * second)

    def _to_space(self, modes: np.ndarray) -> np.ndarray:
        return fft.irfft2(modes[self.grid.half], self.grid.shape)

    def _to_modes(self, product: np.ndarray) -> np.ndarray:
        return fft.fft2(product).real / self.grid.step**2
