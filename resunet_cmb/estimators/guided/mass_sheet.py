"""The last step on a small, quiet, cut patch: its uniform κ.

A uniform κ has no shear, so it makes no B, and the stages' short steps hardly find it. It does
move the acoustic peaks of their delensed E:

    δ ln C_ℓ = κ d ln(ℓ² C_ℓ) / d ln ℓ.

That is fitted beside a smooth function of ℓ, which takes up any error in the beam or the gain.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import PAPER_PIXEL
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.guided.canvas import edge_ramp
from resunet_cmb.estimators.guided.guide import ALIAS_POWER, equivalent_noise
from resunet_cmb.estimators.interface import Patch

_LOUDEST_NOISE = 0.55  # µK-arcmin. With more, the stages' steps are long enough.
_LONGEST_SIDE = 192  # pixels. On more, a projection's own scale would pass for κ.
_TAPER = 6.0  # pixels
_LOWEST_ELL, _HIGHEST_ELL, _LEAST_SIGNAL = 150, 4200, 1  # the last is over the noise
_SMOOTH_TERMS = 3
_UNKNOWN_SHARE = 0.5  # of the variance of the patch's mean κ, once its shear is known


class _Fit(NamedTuple):
    taper: np.ndarray
    weights: np.ndarray  # of the power in each mode of the tapered E


def lacks_uniform_kappa(patch: Patch) -> bool:
    grid, experiment = patch.grid, patch.experiment
    is_small = grid.pixel == PAPER_PIXEL and max(grid.shape) <= _LONGEST_SIDE
    is_quiet = equivalent_noise(experiment, grid.pixel) < _LOUDEST_NOISE
    return is_small and is_quiet and not (patch.periodic or experiment.is_directional)


def uniform_kappa(e: np.ndarray, patch: Patch, spectra: Spectra) -> np.float32:
    """The least-error estimate of what the stages left, from their E on the patch in µK."""
    fit = _fit(patch, spectra)
    return np.float32(np.sum(fit.weights * abs(fft.fft2(e * fit.taper, fit.weights.shape)) ** 2))


@lru_cache(maxsize=4)
def _fit(patch: Patch, spectra: Spectra) -> _Fit:
    ny, nx = patch.grid.shape
    grid = replace(patch.grid, shape=(2 * ny, 2 * nx))  # on which the patch does not wrap
    taper = edge_ramp(np.pad(patch.seen, 1), _TAPER)[1:-1, 1:-1]
    blur = abs(fft.fft2(taper, grid.shape)) ** 2

    def as_tapered(curve: np.ndarray) -> np.ndarray:
        coupled = fft.irfft2(fft.rfft2(grid.on_modes(curve)) * fft.rfft2(blur), grid.shape)
        return coupled / (grid.size * grid.step**2)

    noise = patch.experiment.deconvolved_noise(ELL) * patch.mean_variance(taper) + ALIAS_POWER
    kept = spectra.ee / (spectra.ee + noise)  # by the stages' Wiener filter
    power = as_tapered(spectra.ee * kept)
    change = as_tapered((2 * spectra.ee + ELL * np.gradient(spectra.ee)) * kept**2)
    used = (grid.ell > _LOWEST_ELL) & (grid.ell < _HIGHEST_ELL)
    used &= grid.on_modes(spectra.ee / noise) > _LEAST_SIGNAL
    if used.sum() <= _SMOOTH_TERMS:
        return _Fit(taper, np.zeros(grid.shape))
    smooth, slope = np.vander(grid.ell[used] / _HIGHEST_ELL, _SMOOTH_TERMS), (change / power)[used]
    wiggles = slope - smooth @ np.linalg.lstsq(smooth, slope)[0]
    # Each mode's power has a variance of 2, and the taper leaves only this share independent.
    independent = np.sum(taper**2) ** 2 / np.sum(taper**4) / grid.size
    prior = _UNKNOWN_SHARE * np.sum(blur * grid.on_modes(_flat_at_zero(spectra.kappa)))
    prior /= blur[0, 0] * grid.area
    weights = np.zeros(grid.shape)
    weights[used] = wiggles / (wiggles @ wiggles + 2 / (independent * prior)) / power[used]
    return _Fit(taper, weights)


def _flat_at_zero(power: np.ndarray) -> np.ndarray:
    return np.where(ELL < 30, power[30], power)
