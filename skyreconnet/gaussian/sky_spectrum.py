"""Estimating TT, or TT, EE, BB and TE, from the seen pixels of a sky.

Spectra are in the square of the map's unit.
"""

import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.geometry.correlation import (
    CROSS,
    MINUS,
    PLUS,
    SCALAR,
)
from resunet_cmb.common.geometry.harmonics import harmonics
from skyreconnet.gaussian.deconvolution import SmoothBands, taper

_SMOOTH_TT = 14  # Δℓ of the bands of TT alone, at low ℓ
_MAX_CORRELATION = 0.75  # a higher one, if it is noise, pushes the rest of E into B


class PseudoSpectra:
    """The spectra of a tapered sky [fields, npix], and what the taper does to any spectrum."""

    def __init__(self, sphere: Healpix, maps: np.ndarray, seen: np.ndarray) -> None:
        self.sphere = sphere
        self.transform = transform = harmonics(sphere)
        tapers = [taper(sphere, mask, np.sqrt(sphere.pixel_area)) for mask in seen[:2]]
        self.weights = np.array(tapers + tapers[1:])
        self.measured = transform.spectra(transform.analysis(maps * self.weights))
        self.overlaps = transform.overlaps(np.array(tapers))
        self.seen_share = float(np.mean(self.weights**2, axis=1).min()) * sphere.share
        # At low ℓ, TT is nearly a power law, and EE has the narrow bump of reionization.
        smooth_over = min(_SMOOTH_TT, sphere.lmax / 10) if len(maps) == 1 else 0
        self.bands = SmoothBands(
            2 * np.arange(sphere.lmax + 1) + 1, 2, self.seen_share, smooth_over
        )

    def couple(self, spectra: np.ndarray) -> np.ndarray:
        """Return the expected power of the tapered sky, for rows TT or TT, EE, BB."""
        coupled = [self.transform.couple(spectra[0], SCALAR, self.overlaps[0, 0])]
        if len(spectra) > 1:
            plus = self.transform.couple(spectra[1] + spectra[2], PLUS, self.overlaps[1, 1])
            minus = self.transform.couple(spectra[1] - spectra[2], MINUS, self.overlaps[1, 1])
            coupled += [(plus + minus) / 2, (plus - minus) / 2]
        return np.array(coupled)

    def estimate(self) -> np.ndarray:
        """Return smooth spectra of signal plus noise, [fields, fields, ℓ]."""
        autos = self.bands.deconvolve(np.diagonal(self.measured).T, self.couple)
        spectra = np.eye(len(autos))[..., None] * autos
        if len(autos) > 1:
            largest = np.sqrt(autos[0] * autos[1])
            coupled = self.transform.couple(largest, CROSS, self.overlaps[0, 1])
            ratio = self.bands.mean(self.measured[0, 1] / np.maximum(coupled, 1e-300))
            spectra[0, 1] = spectra[1, 0] = largest * self.bands.interpolate(ratio)
        return limit_correlation(spectra)

    def white_level(self, variance: np.ndarray) -> np.ndarray:
        """Return the flat C_ℓ that noise of this variance adds to the estimate, [fields, 1]."""
        mean = np.average(np.broadcast_to(variance, self.weights.shape), 1, self.weights**2)
        mean[1:] = mean[1:].sum() / 2
        return mean[:, None] * self.sphere.pixel_area


def limit_correlation(spectra: np.ndarray, largest: float = _MAX_CORRELATION) -> np.ndarray:
    """Clip TE in place, so that the covariance stays positive."""
    if len(spectra) > 1:
        bound = largest * np.sqrt(spectra[0, 0] * spectra[1, 1])
        spectra[0, 1] = spectra[1, 0] = spectra[0, 1].clip(-bound, bound)
    return spectra
