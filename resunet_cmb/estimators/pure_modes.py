"""E and B of a masked patch, with no E leaking into B (Smith 2006, astro-ph/0511629).

With P = Q + iU, D = ∂x - i∂y, and a taper W whose value and slope vanish at every edge,

    ℓ² B_pure = the transform of -Im(W D²P),

and E modes give exactly zero there. The product rule leaves no derivative on the noisy map:

    W D²P = D²(W P) - 2 D(P DW) + P D²W.

Its first term alone gives the ordinary E and B.
"""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat, filter_maps
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch

_RADIUS = 6  # pixels: the taper rises over twice this
_ROTATION_FROM = 300  # longer modes may be foregrounds
_LEAST_NOISE = 1e-8  # µK², for what the taper leaks


class Modes(NamedTuple):
    """The `rfft2` of a tapered map whose mean and uniform rotation have been taken out."""

    e: np.ndarray
    b: np.ndarray  # with E's leak left in. On scales above the taper's, it is the less noisy.
    pure_b: np.ndarray
    rotation: float  # radians


class PureModes:
    """Takes modes under a smooth `taper` that is zero in every gap."""

    def __init__(self, patch: Patch) -> None:
        self._grid = grid = patch.grid
        half = grid.half
        self.taper = taper = _smooth_taper(patch)
        self.is_tapered = bool(taper.min() < 1)
        self._averaging = (taper / max(taper.sum(), 1e-30)).astype(np.complex64)
        ell = grid.ell[half]
        self._rotation_weight = _rotation_weight(patch.experiment, grid)
        self._spin = np.array([grid.spin.real[half], grid.spin.imag[half]], np.float32)
        if self.is_tapered:
            ly, lx = grid.wavevector * grid.resolved
            slope = 1j * lx + ly
            derivatives = fourier.ifft2(fourier.fft2(taper) * np.array([slope, slope**2], "F"))
            self._derivatives = derivatives * patch.seen
            inverse = (ell > 0) / np.maximum(ell, 1) ** 2
            into_b = [-2j * ly[half] * inverse, 2j * lx[half] * inverse, -inverse]
            self._into_b = np.array(into_b, np.complex64)

    @cached_property
    def moments(self) -> tuple[float, float]:
        """<k²> and <k⁴> of the taper's modes, to one digit so that like patches agree.

        Pure B has 1 + 4 <k²> / ℓ² + <k⁴> / ℓ⁴ times the power of a white B.
        """
        if not self.is_tapered:
            return 0, 0
        total = float(np.vdot(self.taper, self.taper)) + 1e-30
        second, fourth = (float(np.vdot(d, d).real) / total for d in self._derivatives)
        return float(f"{second:.0e}"), float(f"{fourth:.0e}")

    def __call__(self, qu: np.ndarray) -> Modes:
        """`qu` is [y, x, 2]."""
        # A mean is far longer than the patch, and would show only as B at its edges.
        polarization = as_complex(qu)
        polarization -= np.vdot(self._averaging, polarization)
        q, u = fourier.rfft2(np.array([polarization.real, polarization.imag]) * self.taper)
        cosine, sine = self._spin
        e, b = cosine * q + sine * u, cosine * u - sine * q
        angle = _uniform_rotation(e, b, self._rotation_weight)
        back = complex(math.cos(2 * angle), -math.sin(2 * angle))
        e, b = e * back.real - b * back.imag, b * back.real + e * back.imag
        if not self.is_tapered:
            return Modes(e, b, b, angle)
        first, second = self._derivatives * (polarization * back)
        terms = fourier.rfft2(np.array([first.real, first.imag, second.imag]))
        terms *= self._into_b
        return Modes(e, b, b + terms.sum(0), angle)


pure_modes = lru_cache(maxsize=4)(PureModes)


def as_complex(qu: np.ndarray) -> np.ndarray:
    """Q + iU, from [y, x, 2]."""
    polarization = np.empty(qu.shape[:-1], np.complex64)
    polarization.real, polarization.imag = qu[..., 0], qu[..., 1]
    return polarization


def _uniform_rotation(e: np.ndarray, b: np.ndarray, weight: np.ndarray) -> float:
    """The angle in radians that nulls EB: tan 4α = 2 Σ w E B / Σ w (E² - B²)."""
    weighted = e * weight
    cross, e_power, b_power = np.vdot(weighted, b), np.vdot(weighted, e), np.vdot(b * weight, b)
    return math.atan2(2 * cross.real, (e_power - b_power).real) / 4


@lru_cache(maxsize=4)
def _rotation_weight(experiment: Experiment, grid: Flat) -> np.ndarray:
    """E's signal over the total powers of E and of B, which need not be known well."""
    ell, spectra = grid.ell[grid.half], Spectra.of()
    beam, high = experiment.transfer(ell) ** 2, experiment.passband[1]
    ee, bb = (np.interp(ell, ELL, cl) * beam for cl in (spectra.ee_lensed, spectra.bb_lensed))
    noise = experiment.noise_power(ell) + experiment.excess_power(ell) + _LEAST_NOISE
    weight = ee / (ee + noise) * _LEAST_NOISE / (bb + noise)
    return (weight * (min(_ROTATION_FROM, high / 2) < ell) * (ell < high)).astype(np.float32)


def _smooth_taper(patch: Patch) -> np.ndarray:
    if patch.periodic and patch.seen.all():
        return np.ones(patch.grid.shape, np.float32)
    padded = np.pad(patch.seen, _RADIUS, mode="wrap" if patch.periodic else "constant")
    core = ndimage.distance_transform_edt(padded)[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] > _RADIUS
    offsets = np.meshgrid(*(fft.fftfreq(n, 1 / n) for n in core.shape), indexing="ij")
    kernel = np.maximum(1 - (np.hypot(*offsets) / (_RADIUS + 0.5)) ** 2, 0) ** 3
    smooth = filter_maps(core.astype(float), fourier.rfft2(kernel / kernel.sum()).real)
    return (smooth.round(9) * patch.seen).astype(np.float32)
