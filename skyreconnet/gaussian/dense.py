"""Hundreds of fills of one small sphere's temperature, from one Cholesky factor.

K = S + N on the seen pixels is factored once. Each sample's spectrum differs by some Δ on the few
longest modes Y alone, and free trends have a huge Δ. So by Woodbury's identity its fill of d is

    S K⁻¹ (d - Y a) + Y a,      (1 + Δ Yᵀ K⁻¹ Y) a = Δ Yᵀ K⁻¹ d.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from resunet_cmb.common.geometry.harmonics import degrees_and_orders, harmonics
from skyreconnet.gaussian.conditional import ExactFill
from skyreconnet.gaussian.long_modes import DRAWN_BELOW
from skyreconnet.gaussian.sky_signal import SkySignal

_MOST_PIXELS, _SAMPLES_TO_REPAY = 11_000, 300  # the second is for the first, and goes as its square
_FREE = 1e6  # the power of a free trend, in a map of unit variance
_ROWS_AT_ONCE = 16


def repays(fill: ExactFill, samples: int) -> bool:
    share = int(fill.seen.sum()) / _MOST_PIXELS
    is_small = len(fill.seen) == 1 and share <= 1 and fill.signal.grid.size <= 2 * _MOST_PIXELS
    return is_small and samples >= _SAMPLES_TO_REPAY * max(share**2, 0.1)


class DenseFill:
    """What `fill` does on a whole sphere. Raises LinAlgError if it is not within `tolerance`."""

    def __init__(self, fill: ExactFill, tolerance: float) -> None:
        assert isinstance(fill.signal, SkySignal)
        self._signal, self._seen = signal, seen = fill.signal, fill.seen[0]
        self._has_free_trends = bool(fill.trend_covariance.any())
        vectors = signal.grid.positions(np.flatnonzero(seen))
        matrix = np.zeros((len(vectors), len(vectors)))
        for first in range(0, len(vectors), _ROWS_AT_ONCE):
            rows = np.s_[first : first + _ROWS_AT_ONCE]
            matrix[rows, first:] = signal.at_cosines(vectors[rows] @ vectors[first:].T)
        matrix[np.diag_indices(len(vectors))] += fill.noise
        self._factor = linalg.cho_factor(matrix.T, True, overwrite_a=True, check_finite=False)
        # S came from a table, whose error a map with next to no noise could show.
        rough = np.random.default_rng(0).standard_normal(len(vectors))
        solved = self._solved(rough)
        if np.std(self._spread(solved)[seen] + fill.noise * solved - rough) > tolerance:
            raise linalg.LinAlgError
        self._ell, self._modes = _long_modes(signal)
        self._solved_modes = self._solved(self._modes[:, seen].T)
        self._overlaps = self._modes[:, seen] @ self._solved_modes

    def __call__(self, maps: np.ndarray, signals: Sequence[SkySignal]) -> np.ndarray:
        """Fill maps [n, size], each for its own signal."""
        known = maps[:, self._seen]
        amplitudes = known @ self._solved_modes
        for own, signal in zip(amplitudes, signals, strict=True):
            change = (signal.spectra - self._signal.spectra)[0, 0, self._ell]
            change += _FREE * self._has_free_trends * (self._ell < 2)
            system = np.eye(len(change)) + change[:, None] * self._overlaps
            own[:] = np.linalg.solve(system, change * own)
        weights = self._solved(known.T).T - amplitudes @ self._solved_modes.T
        return np.array([self._spread(one) for one in weights]) + amplitudes @ self._modes

    def _solved(self, values: np.ndarray) -> np.ndarray:
        return linalg.cho_solve(self._factor, values, check_finite=False)

    def _spread(self, weights: np.ndarray) -> np.ndarray:
        """S times values on the seen pixels, everywhere."""
        maps = np.zeros((1, len(self._seen)))
        maps[0, self._seen] = weights
        return self._signal.apply(maps)[0]


def _long_modes(signal: SkySignal) -> tuple[np.ndarray, np.ndarray]:
    """The ℓ of the real, orthonormal harmonics below DRAWN_BELOW, and their maps."""
    lmax = min(DRAWN_BELOW - 1, signal.grid.lmax)
    ell, m = degrees_and_orders(lmax)
    cosines = np.diag(np.where(m > 0, 0.5**0.5, 1) + 0j)
    transform, coefficients = harmonics(signal.grid, lmax), [*cosines, *1j * cosines[m > 0]]
    maps = np.concatenate([transform.synthesis(one[None]) for one in coefficients])
    return np.append(ell, ell[m > 0]), maps
