"""Whether a map's excess power is patchy, as dust is, and not the same everywhere.

Patchy B imitates α and τ. If a share f of the B in a band has its amplitude multiplied by
exp(σ g), for a smooth and unit normal g, then

    <B⁴> / 3 <B²>² = 1 + f² (exp(4σ²) - 1).
"""

import math

import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import Modes, pure_modes

_ELL_RANGE = (150, 600)  # shorter than the patches, and long enough for foregrounds to show
_EVIDENT = 4.0  # deviations of a Gaussian sky's kurtosis, which has a long upper tail
_MOST = 0.6


def patchiness(maps: list[Modes], patch: Patch, spectra: Spectra) -> float:
    """Return σ for the excess of the patch's experiment, or 0 unless the maps demand more."""
    grid, experiment, half = patch.grid, patch.experiment, patch.grid.half
    ell, taper = grid.ell[half], pure_modes(patch).taper.astype(float)
    used = (_ELL_RANGE[0] < ell) & (ell < _ELL_RANGE[1]) & (experiment.band(ell) == 1)
    excess = experiment.excess_power(ell)
    lensing = grid.on_modes(spectra.bb_lensed)[half] * experiment.transfer(ell) ** 2
    total = excess + lensing + experiment.noise_power(ell) + 1e-30
    if not excess[used].any():
        return 0.0
    b = fourier.irfft2(np.array([modes.pure_b for modes in maps]) * used / total**0.5, grid.shape)
    # The band's kernel is wider than the taper's slope, so it blurs the variance of b.
    kernel = fourier.irfft2(used.astype(complex), grid.shape) ** 2
    variance = fourier.irfft2(fourier.rfft2(taper**2) * fourier.rfft2(kernel), grid.shape)
    second, fourth = (np.mean(b ** (2 * n)) / np.mean(variance**n) for n in (1, 2))
    kurtosis = fourth / (3 * second**2) - 1
    modes = 2 * used.sum() * np.mean(taper**4) * len(maps)
    if kurtosis < _EVIDENT * math.sqrt(24 / modes) / 3:
        return 0.0
    share = np.mean(excess[used] / total[used])
    return round(min(math.sqrt(math.log1p(kurtosis / share**2)) / 2, _MOST), 1)
