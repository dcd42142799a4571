"""Whether a map is what the fills take it for. Maps are standardised, [fields, npix]."""

import warnings

import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.geometry.harmonics import harmonics
from resunet_cmb.common.geometry.transform import Transform
from skyreconnet.gaussian.deconvolution import taper

_BRIGHTEST_DEVIATIONS = 12
_WEAKEST_TREND = 0.03  # as in a cap of about a third of the sky
_QUIETEST_MAP = 0.1  # its mean square over the stated variance of its noise
_SIGN_LMAX = 512  # any whole sky that shows E at all shows it below this
_FEWEST_MODES = 150  # in an octave of ℓ that may decide the sign of U
_CLEARER = 0.4  # what the other sign must add to ln(EE / BB), besides five deviations


def warn_if_unlike_a_sky(sphere: Healpix, maps: np.ndarray, seen: np.ndarray) -> None:
    if (peak := np.abs(maps).max()) > _BRIGHTEST_DEVIATIONS:
        warnings.warn(
            f"A seen pixel lies {peak:.0f} deviations from the mean. Sources or Galactic emission "
            "left outside the mask spread their power over every sample. Mask them too.",
            stacklevel=2,
        )
    trends = sphere.trends()[:, seen[0]]
    if np.linalg.eigvalsh(trends @ trends.T / trends.shape[1])[0] < _WEAKEST_TREND:
        warnings.warn(
            "The seen sky is too small to fix the monopole and the dipole. Trust the fill only "
            "near the seen pixels.",
            stacklevel=2,
        )


def require_noise_within_map(maps: np.ndarray, ivar: np.ndarray, seen: np.ndarray) -> None:
    """A map holds its noise, so <d² / σ²> is at least 1. `maps` are in the sky's unit."""
    ratio = np.mean(maps**2 * ivar, axis=1, where=seen).min()
    if 0 < ratio < _QUIETEST_MAP:
        raise ValueError(
            f"The stated variance is {1 / ratio:.2g} times the map's own. Check its unit, and "
            "give the map's with `unit`."
        )


def require_true_sphere_convention(sphere: Healpix, maps: np.ndarray, seen: np.ndarray) -> None:
    lmax = min(2 * sphere.nside, round(_SIGN_LMAX / sphere.share**0.25))
    weights = taper(sphere, seen[1], np.sqrt(sphere.pixel_area))
    require_true_convention(harmonics(sphere, lmax), maps, weights)


def require_true_convention(transform: Transform, maps: np.ndarray, weights: np.ndarray) -> None:
    """The wrong sign of U shares E's power equally with B. Every real sky has more E than B."""
    ell = np.arange(2, transform.lmax + 1)
    octave = np.log2(ell).astype(int)
    share = transform.share * np.mean(weights**2) ** 2 / np.mean(weights**4)
    modes = np.bincount(octave, 2 * ell + 1) * share
    log_ratios = []
    for sign in (1, -1):
        spectra = transform.spectra(transform.analysis(maps * weights * [[0], [1], [sign]]))
        ratio = np.log((spectra[1, 1, 2:] + 1e-300) / (spectra[2, 2, 2:] + 1e-300))
        log_ratios.append(np.bincount(octave, (2 * ell + 1) * ratio)[1:])
    held, other = np.array(log_ratios) / np.bincount(octave, 2 * ell + 1)[1:]
    # Each of the four spectra scatters by √(2 / modes).
    margin = np.where(modes[1:] < _FEWEST_MODES, np.inf, _CLEARER + 5 * np.sqrt(8 / modes[1:]))
    if (other - abs(held) > margin).any() and not (held - abs(other) > margin).any():
        raise ValueError(
            "This map has as much B as E, and would have far less with the other sign of U. Its "
            "`convention` seems to be the other of IAU and COSMO. State the right one."
        )
