"""Estimating TT, or TT, EE, BB and TE, from the seen pixels of a sky.

Spectra are in the square of the map's unit.
"""

import warnings
from functools import cached_property
from itertools import pairwise

import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.geometry.correlation import (
    CROSS,
    MINUS,
    PLUS,
    SCALAR,
)
from resunet_cmb.common.geometry.harmonics import harmonics
from resunet_cmb.common.geometry.transform import Transform
from skyreconnet.gaussian.deconvolution import SmoothBands, taper

_SMOOTH_TT = 14  # Δℓ of the bands of TT alone, at low ℓ
_LEAST_KEPT = 0.01  # of a spectrum, when noise is taken from it
_CHANCE = 5  # deviations of cosmic variance, beyond which a stated spectrum is judged
_WARNED, _REFUSED = 0.05, np.log(2)  # in ln of the map's power over the stated
_LEAK_SCATTER = 2.0  # what may be added to that if all the power has leaked in from a few modes
_BLURRED = 1.15  # the tapered map's roughness over its spectrum's, beyond which that is doubtful
_FAINT_MODES = 60  # seen in a band, for its power to be measured well enough to bound the noise
_DEEP_PERCENTILE, _SHALLOW = 25, 3.0  # of the variance, and the factor over it that is shallow
_MAX_CORRELATION = 0.75  # a higher one, if it is noise, pushes the rest of E into B


class PseudoSpectra:
    """The spectra of a tapered sky [fields, npix], and what the taper does to any spectrum."""

    def __init__(self, transform: Transform, maps: np.ndarray, tapers: np.ndarray) -> None:
        """`tapers` has one row for T, and one for any Q and U."""
        self.transform, lmax = transform, transform.lmax
        self.weights = np.concatenate([tapers, tapers[1:]])
        self.measured = transform.spectra(transform.analysis(maps * self.weights))
        self.overlaps = transform.overlaps(tapers)
        self.seen_share = float(np.mean(self.weights**2, axis=1).min()) * transform.share
        # At low ℓ, TT is nearly a power law, and EE has the narrow bump of reionization.
        smooth_over = min(_SMOOTH_TT, lmax / 10) if len(maps) == 1 else 0
        self.bands = SmoothBands(2 * np.arange(lmax + 1) + 1, 2, self.seen_share, smooth_over)

    @classmethod
    def of(
        cls, sphere: Healpix, maps: np.ndarray, seen: np.ndarray, variance: np.ndarray | None = None
    ) -> "PseudoSpectra":
        tapers = np.array([taper(sphere, mask, np.sqrt(sphere.pixel_area)) for mask in seen[:2]])
        if variance is not None:
            tapers *= depth_weights(np.broadcast_to(variance, seen.shape), seen)
        return cls(harmonics(sphere), maps, tapers)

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

    def is_blurred_by_taper(self, spectrum: np.ndarray) -> bool:
        """Whether TT falls so steeply that the taper's own slopes roughen the map."""
        weights = self.bands.ell.astype(float) ** 5
        return bool(self.measured[0, 0] @ weights > _BLURRED * self._kept[0] * spectrum @ weights)

    def faintest(self, spectrum: np.ndarray) -> float:
        """The least power of any band with enough modes, below two thirds of the highest ℓ."""
        bands = self.bands
        used = (self.seen_share * bands.totals > _FAINT_MODES) & (bands.knots < bands.ell[-1] / 1.5)
        return float(bands.mean(spectrum).min(where=used, initial=np.inf))

    @cached_property
    def _kept(self) -> np.ndarray:
        """The share of a flat spectrum that each field's taper keeps."""
        flat = np.ones((len(self.weights), len(self.bands.ell)))
        return self.couple(flat)[:, len(self.bands.ell) // 2]

    def white_level(self, variance: np.ndarray) -> np.ndarray:
        """Return the flat C_ℓ that noise of this variance adds to the estimate, [fields, 1]."""
        power = np.broadcast_to(variance * self.transform.areas, self.weights.shape)
        mean = np.average(power, 1, self.weights**2)
        mean[1:] = mean[1:].sum() / 2
        return mean[:, None]

    def require_agreement(self, stated: np.ndarray, edges: np.ndarray, zoom: float = 1) -> None:
        """Refuse spectra of signal plus noise, [fields, ℓ], that are not the map's in these bands.

        BB may be stated as zero on purpose. `zoom` is the true ℓ over the transform's.
        """
        expected = self.couple(stated)
        for field, name in enumerate(("TT", "EE")[: len(stated)]):
            for low, high in pairwise(np.maximum(2, edges).astype(int)):
                ell = np.arange(low, high + 1)
                ratios = self.measured[field, field, ell] / expected[field, ell]
                ratio = np.average(ratios, weights=2 * ell + 1)
                scatter = np.sqrt(2 / (self.seen_share * np.sum(2 * ell + 1)))
                own = self._kept[field] * stated[field, ell] / expected[field, ell]
                leaked = np.average(1 - own.clip(max=1), weights=2 * ell + 1)
                mismatch = abs(np.log(ratio + 1e-300)) - _CHANCE * scatter - _LEAK_SCATTER * leaked
                message = (
                    f"The map has {ratio:.3g} times the {name} power that the spectrum, beam and "
                    f"noise predict at ℓ = {low * zoom:.0f} to {high * zoom:.0f}. Check the units, "
                    "the beam and the pixel window, and that the spectrum is C_ℓ and not D_ℓ; or "
                    "give none, and it is estimated."
                )
                if mismatch > _REFUSED:
                    raise ValueError(message)
                if mismatch > _WARNED:
                    warnings.warn(message, stacklevel=2)


def depth_weights(variance: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For T, and for Q and U: 1 but in shallow pixels, whose noise would pass for signal."""
    pairs = zip(variance[:2], seen, strict=False)
    deep = np.array(
        [[_SHALLOW * np.percentile(own[where], _DEEP_PERCENTILE)] for own, where in pairs]
    )
    return np.divide(deep, variance[:2], out=np.ones(seen[:2].shape), where=variance[:2] > deep)


def less_white(spectra: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Take the noise's level from each auto-spectrum, but never all of it."""
    result = spectra.copy()
    for field, white in enumerate(level):
        result[field, field] = np.maximum(
            spectra[field, field] - white, _LEAST_KEPT * spectra[field, field]
        )
    return limit_correlation(result, 1.0)


def limit_correlation(spectra: np.ndarray, largest: float = _MAX_CORRELATION) -> np.ndarray:
    """Clip TE in place, so that the covariance stays positive."""
    if len(spectra) > 1:
        bound = largest * np.sqrt(spectra[0, 0] * spectra[1, 1])
        spectra[0, 1] = spectra[1, 0] = spectra[0, 1].clip(-bound, bound)
    return spectra
