"""A patch's E and B power in bands of ℓ, and what any sky would give there through its taper.

With W the taper's transform, D the angle between ℓ and ℓ′, and sums over ℓ′,

    <|E|²>      = Σ |W(ℓ - ℓ′)|² (C^EE cos² 2D + C^BB sin² 2D)
    <|B|²>      = Σ |W(ℓ - ℓ′)|² (C^BB cos² 2D + C^EE sin² 2D)
    <|B_pure|²> = Σ |W(ℓ - ℓ′)|² (ℓ′ / ℓ)⁴ C^BB

Pure B brings small-scale noise to scales longer than the taper's, so ordinary B is used there.
"""

from functools import lru_cache

import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import Flat
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import pure_modes, turned, uniform_rotation

_EDGES = (25, 70, 120, 190, 280, 400, 550, 750, 1000, 1350, 1800, 2400, 3100, 3900)
_PURE_FROM = 280
_FEWEST_MODES = 4  # in a band
_FEWEST_PIXELS = 1400  # under the taper. With fewer, bands are too entangled to be fitted.
_ROTATION_FROM = 300  # longer modes may be foregrounds


class PseudoPower:
    """Powers are in µK², as [(E, B), y, x] on the modes of `rfft2`, or [(E, B), band] in bands."""

    def __init__(self, patch: Patch) -> None:
        self._patch, grid, experiment = patch, patch.grid, patch.experiment
        ell = grid.ell[grid.half]
        # A cut patch's sky does not wrap around, which on a plane of twice its side it need not.
        self._folds = 1 if patch.periodic else 2
        self._plane = _plane(grid, self._folds)
        self.ell = self._plane.ell[self._plane.half]
        self.kept = experiment.kept(self._plane)[self._plane.half] ** 2 * (self.ell > 0)
        taper = pure_modes(patch).taper.astype(float)
        squared, fourth = (max(np.mean(taper**power), 1e-30) for power in (2, 4))
        self.unevenness = patch.mean_variance(taper**2)
        self._to_power = grid.step**4 / grid.area / squared
        spread = abs(fft.rfft2(taper, self._plane.shape)) ** 2 / (grid.size * squared)
        self._correlation = fft.irfft2(spread, self._plane.shape)
        low, high = experiment.passband
        edges = np.unique(np.clip(_EDGES, low, min(high, grid.nyquist)))
        self._band = np.digitize(ell, edges).ravel()
        self._members = np.bincount(self._band, minlength=len(edges) + 1)
        self.freedom_per_mode = 2 * squared**2 / fourth
        modes = self._members * self.freedom_per_mode
        is_large = taper.sum() ** 2 > _FEWEST_PIXELS * np.sum(taper**2)
        self._used = 1 + np.flatnonzero((modes[1:-1] >= _FEWEST_MODES) & is_large)
        self.l_min, self.l_max = edges[self._used - 1], edges[self._used]
        self.modes = modes[self._used]  # real degrees of freedom
        self._is_pure = ell >= _PURE_FROM
        self._rotation_weight = (min(_ROTATION_FROM, high / 2) < ell) & (ell < high)

    def measure(self, qu: np.ndarray) -> np.ndarray:
        """The power of Q and U, [y, x, 2], with their uniform rotation taken out."""
        modes = pure_modes(self._patch)
        e, b = modes.ordinary(qu)
        angle = uniform_rotation(e, b, self._rotation_weight)
        plain_b = b * np.float32(np.cos(2 * angle)) - e * np.float32(np.sin(2 * angle))
        e, pure_b = modes(turned(qu, -angle))
        both = np.array([e, np.where(self._is_pure, pure_b, plain_b)])
        return (both.real**2 + both.imag**2) * np.float32(self._to_power)

    def expect(self, ee: np.ndarray, bb: np.ndarray) -> np.ndarray:
        """What spectra on the modes of `ell` give."""
        grid = self._patch.grid
        mean, half_gap = self._spread(((ee + bb) / 2).astype(np.float32)), 0.0
        if ee is not bb:
            turning = self._spread(
                _fourth_harmonics(self._plane) * ((ee - bb) / 2).astype(np.float32)
            )
            half_gap = (_fourth_harmonics(grid) * turning).sum(0)
        # Only this needs double precision, for the range of ℓ⁴.
        pure = self._spread(bb * (self.ell**2) ** 2) / np.maximum(grid.ell[grid.half], 1) ** 4
        return np.array([mean + half_gap, np.where(self._is_pure, pure, mean - half_gap)]).clip(0)

    def _spread(self, power: np.ndarray) -> np.ndarray:
        """Convolve with |W|², from the plane's modes onto the patch's."""
        (ny, nx), folds = self._patch.grid.shape, self._folds
        product = fft.irfft2(power, self._plane.shape)
        product *= self._correlation
        return fft.rfft2(
            product.reshape(*power.shape[:-2], folds, ny, folds, nx).sum((-4, -2))
        ).real

    def in_bands(self, power: np.ndarray) -> np.ndarray:
        sums = np.array([np.bincount(self._band, p.ravel(), len(self._members)) for p in power])
        return sums[:, self._used] / self._members[self._used]


pseudo_power = lru_cache(maxsize=4)(PseudoPower)


@lru_cache(maxsize=2)
def _plane(grid: Flat, folds: int) -> Flat:
    return Flat((folds * grid.shape[0], folds * grid.shape[1]), grid.pixel)


@lru_cache(maxsize=4)
def _fourth_harmonics(grid: Flat) -> np.ndarray:
    """cos 4φ and sin 4φ, from which cos 4D is built."""
    fourth = grid.spin[grid.half] ** 2
    return np.array([fourth.real, fourth.imag], np.float32)
