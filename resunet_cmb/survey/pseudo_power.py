"""A patch's E and B power in bands of ℓ, and what any sky would give there through its taper.

With W the taper's transform, D the angle between ℓ and ℓ′, and sums over ℓ′,

    <|E|²>      = Σ |W(ℓ - ℓ′)|² (C^EE cos² 2D + C^BB sin² 2D)
    <|B|²>      = Σ |W(ℓ - ℓ′)|² (C^BB cos² 2D + C^EE sin² 2D)
    <|B_pure|²> = Σ |W(ℓ - ℓ′)|² (ℓ′ / ℓ)⁴ C^BB

Pure B brings small-scale noise to scales longer than the taper's, so ordinary B is used there.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import Modes, pure_modes

_EDGES = (25, 70, 120, 190, 280, 400, 550, 750, 1000, 1350, 1800, 2400, 3100, 3900)
_PURE_FROM = 280
_FEWEST_MODES = 4  # in a band
_FEWEST_PIXELS = 1400  # under the taper. With fewer, bands are too entangled to be fitted.


class Correlations(NamedTuple):
    """Spectra as functions of the separation on a plane, where a taper only multiplies them."""

    plain: np.ndarray  # of (C^EE + C^BB) / 2, then of (C^EE - C^BB) / 2 times cos 4φ and sin 4φ
    pure: np.ndarray  # of ℓ⁴ C^BB, whose range needs double precision

    @classmethod
    def of(cls, ee: np.ndarray, bb: np.ndarray, plane: Flat) -> "Correlations":
        """The spectra are on the plane's modes of `rfft2`."""
        half = plane.half
        parts = np.array([(ee + bb) / 2, *plane.fourth_harmonics[half] * (ee - bb) / 2], np.float32)
        pure = bb * (plane.ell[half] ** 2) ** 2
        return cls(fourier.irfft2(parts, plane.shape), fourier.irfft2(pure, plane.shape))


class PseudoPower:
    """Powers are in µK², as [(E, B), y, x] on the modes of `rfft2`, or [(E, B), band] in bands."""

    def __init__(self, patch: Patch) -> None:
        self._grid = grid = patch.grid
        ell = grid.ell[grid.half]
        # A cut patch's sky does not wrap around, which on a plane of twice its side it need not.
        self._folds = 1 if patch.periodic else 2
        self.plane = _plane(grid, self._folds)
        taper = pure_modes(patch).taper.astype(float)
        weight = taper * taper
        squared, fourth = (max(np.mean(x), 1e-30) for x in (weight, weight * weight))
        self.unevenness = patch.mean_variance(weight)
        self._to_power = grid.step**4 / grid.area / squared
        modes = fourier.rfft2(np.pad(taper, [(0, (self._folds - 1) * n) for n in grid.shape]))
        spread = (modes.real**2 + modes.imag**2) / (grid.size * squared)
        self._overlap = fourier.irfft2(spread, self.plane.shape)
        low, high = patch.experiment.passband
        edges = np.unique(np.clip(_EDGES, low, min(high, grid.nyquist)))
        self._band = np.digitize(ell, edges).ravel()
        self._members = np.bincount(self._band, minlength=len(edges) + 1)
        self.freedom_per_mode = 2 * squared**2 / fourth
        modes = self._members * self.freedom_per_mode
        is_large = taper.sum() ** 2 > _FEWEST_PIXELS * weight.sum()
        self._used = 1 + np.flatnonzero((modes[1:-1] >= _FEWEST_MODES) & is_large)
        self.l_min, self.l_max = edges[self._used - 1], edges[self._used]
        self.modes = modes[self._used]  # real degrees of freedom
        self._is_pure = ell >= _PURE_FROM

    def measure(self, modes: Modes) -> np.ndarray:
        both = np.array([modes.e, np.where(self._is_pure, modes.pure_b, modes.b)])
        return (both.real**2 + both.imag**2) * np.float32(self._to_power)

    def expect(self, correlations: Correlations) -> np.ndarray:
        """The mean of `measure` over skies that have these correlations on `plane`."""
        grid = self._grid
        mean, *turning = self._spread(correlations.plain * self._overlap.astype(np.float32))
        half_gap = (grid.fourth_harmonics[grid.half] * turning).sum(0)
        squared = np.maximum(grid.ell[grid.half], 1) ** 2
        pure = self._spread(correlations.pure * self._overlap) / squared**2
        return np.array([mean + half_gap, np.where(self._is_pure, pure, mean - half_gap)]).clip(0)

    def _spread(self, tapered: np.ndarray) -> np.ndarray:
        """From separations on the plane to the patch's modes."""
        (ny, nx), folds = self._grid.shape, self._folds
        folded = tapered.reshape(*tapered.shape[:-2], folds, ny, folds, nx).sum(-4).sum(-2)
        return fourier.rfft2(folded).real

    def in_bands(self, power: np.ndarray) -> np.ndarray:
        sums = np.array([np.bincount(self._band, p.ravel(), len(self._members)) for p in power])
        return sums[:, self._used] / self._members[self._used]


@lru_cache(maxsize=2)
def _plane(grid: Flat, folds: int) -> Flat:
    return Flat((folds * grid.shape[0], folds * grid.shape[1]), grid.pixel)
