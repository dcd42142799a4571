"""Measuring the white noise of a map where a band-limited signal has no power.

A quarter of a HEALPix map's modes lie beyond ℓ = 3 Nside - 1. They hold only noise and aliased
power, and how little they hold decides how far the fill may trust the finest structure. A mask
mixes them with the signal, so we find them in small patches instead: as the eigenvectors of the
signal's covariance with the least variance. If such modes have the variances λ and the amplitudes
a, the excess σ² maximises -½ Σ [a² / (λ + σ²) + ln(λ + σ²)].
"""

import numpy as np
from scipy.linalg import eigh

from skyreconnet.gaussian.aliasing import Grain
from skyreconnet.gaussian.sky_signal import SkySignal

_PATCHES, _PATCH_PIXELS = 24, 144
_QUIET_SHARE = 0.14  # of a patch's modes: those that lie well beyond the band
_TRIALS = np.append(0, np.geomspace(1e-4, 2, 500))  # variances, over the quiet modes' mean power


def excess_variance(
    signal: SkySignal,
    maps: np.ndarray,
    seen: np.ndarray,
    known: np.ndarray,
    grain: Grain | None = None,
) -> tuple[float, float]:
    """Return the most likely variance a pixel beyond the signal and the `known` noise.

    `maps` and `known` are [1, npix] for T or [2, npix] for Q, U, and `seen` is [npix]. The
    excess is white, or else of the `grain`'s kind.

    Returns:
        The variance, and the gain in log-likelihood over having none.
    """
    expected, found, gains = [], [], []
    for patch in _patches(signal, seen):
        covariance = signal.between(patch[None], polarized=len(maps) == 2)[0]
        covariance += np.diag(known[:, patch].T.ravel())
        quiet = max(1, round(_QUIET_SHARE * len(covariance)))
        variances, modes = eigh(covariance, subset_by_index=(0, quiet - 1), check_finite=False)
        expected.append(variances.clip(1e-12))
        found.append((maps[:, patch].T.ravel() @ modes) ** 2)
        shaped = grain.between(patch[None])[0] @ modes if grain else modes
        gains.append(np.sum(modes * shaped, axis=0))
    power = np.concatenate(found)
    trials = power.mean() * _TRIALS
    totals = np.concatenate(expected) + trials[:, None] * np.concatenate(gains)
    log_likelihood = -0.5 * np.sum(power / totals + np.log(totals), axis=1)
    return float(trials[log_likelihood.argmax()]), float(log_likelihood.max() - log_likelihood[0])


def _patches(signal: SkySignal, seen: np.ndarray) -> list[np.ndarray]:
    """The seen pixels nearest to centres that are spread evenly over the seen sky."""
    sphere = signal.grid
    pixels = np.flatnonzero(seen)
    count = int(np.clip(len(pixels) // _PATCH_PIXELS, 1, _PATCHES))
    radius = min(np.sqrt(_PATCH_PIXELS * sphere.pixel_area), 3.0)
    patches = []
    # The golden ratio keeps the centres from lining up along a meridian.
    places = (np.arange(count) + (np.arange(count) * 0.618034 + 0.3) % 1) / count
    for centre in pixels[(places * len(pixels)).astype(int)]:
        middle = sphere.positions(np.array([centre]))[0]
        disc = sphere.near(middle, radius)
        disc = disc[seen[disc]]
        closeness = sphere.positions(disc) @ middle
        patches.append(disc[np.argsort(-closeness, kind="stable")[:_PATCH_PIXELS]])
    return patches
