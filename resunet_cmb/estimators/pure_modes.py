"""E and B of a masked patch, with no E leaking into B (Smith 2006, astro-ph/0511629).

For a taper W whose value and slope vanish at every edge,

    ℓ² B_pure = the transform of W × (2 ∂x∂y Q - (∂x² - ∂y²) U), up to its sign,

and E modes give exactly zero there. Moving the derivatives onto W and the wave leaves none on the
noisy map. E is the ordinary transform of W Q and W U.
"""

import math
from functools import cached_property, lru_cache

import numpy as np
from scipy import fft, ndimage

from resunet_cmb.common.geometry import filter_maps
from resunet_cmb.estimators.interface import Patch

_RADIUS = 6  # pixels: the taper rises over twice this


class PureModes:
    """Returns the `rfft2` of E and B under a smooth `taper` that is zero in every gap."""

    def __init__(self, patch: Patch) -> None:
        self._grid = grid = patch.grid
        half = grid.half
        self.taper = taper = _smooth_taper(patch)
        cosine, sine = grid.spin.real, grid.spin.imag
        self._into_e = np.array([cosine, sine])[half].astype(np.float32)
        windows, into_b = [taper], [-sine, cosine]
        if taper.min() < 1:
            # ℓ² B is 2 ∂x∂y Q - (∂x² - ∂y²) U. The product rule moves the taper inside that.
            ly, lx = grid.wavevector * grid.resolved
            kernels = np.array([1j * lx, 1j * ly, -2 * lx * ly, lx**2 - ly**2])
            windows += list(fft.ifft2(fft.fft2(taper) * kernels).real * patch.seen)
            inverse = (grid.ell > 0) / np.maximum(grid.ell, 1) ** 2
            into_b += [term * inverse for term in (-2j * ly, 2j * lx, -2j * lx, -2j * ly, 1)]
        self._windows = np.array(windows, np.float32)
        self._into_b = np.array(into_b, np.complex64)[half].copy()

    @cached_property
    def moments(self) -> tuple[float, float]:
        """<k²> and <k⁴> of the taper's modes, to one digit so that like patches agree.

        Pure B has 1 + 4 <k²> / ℓ² + <k⁴> / ℓ⁴ times the power of a white B.
        """
        power = abs(fft.fft2(self.taper.astype(float))) ** 2 + 1e-30
        second, fourth = (np.average(self._grid.ell**n, weights=power) for n in (2, 4))
        return (float(f"{second:.0e}"), float(f"{fourth:.0e}")) if self.taper.min() < 1 else (0, 0)

    def __call__(self, qu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`qu` is [y, x, 2]."""
        maps = np.ascontiguousarray(np.moveaxis(qu, -1, 0), np.float32)
        products = np.empty((len(self._into_b), *maps.shape[1:]), np.float32)
        for place, window in enumerate(self._windows[:3]):
            np.multiply(window, maps, out=products[2 * place : 2 * place + 2])
        if len(self._windows) > 1:
            np.einsum("syx,syx->yx", self._windows[3:], maps, out=products[-1])
        modes = fft.rfft2(products)
        e = modes[0] * self._into_e[0] + modes[1] * self._into_e[1]
        modes *= self._into_b
        return e, modes.sum(0)

    def ordinary(self, qu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """E and B with the leak left in. On scales above the taper's, that B is the less noisy."""
        q, u = fft.rfft2(np.moveaxis(qu, -1, 0).astype(np.float32) * self.taper)
        cosine, sine = self._into_e
        return cosine * q + sine * u, cosine * u - sine * q


def uniform_rotation(e: np.ndarray, b: np.ndarray, weight: np.ndarray) -> float:
    """The angle in radians that nulls EB: tan 4α = 2 Σ w E B / Σ w (E² - B²)."""
    cross, e_power, b_power = (np.vdot(x * weight, y).real for x, y in ((e, b), (e, e), (b, b)))
    return math.atan2(2 * cross, e_power - b_power) / 4


def turned(qu: np.ndarray, angle: float) -> np.ndarray:
    """Q + iU → exp(2i angle) (Q + iU), for [y, x, 2]."""
    cosine, sine = math.cos(2 * angle), math.sin(2 * angle)
    return qu @ np.array([[cosine, sine], [-sine, cosine]], np.float32)


pure_modes = lru_cache(maxsize=4)(PureModes)


def _smooth_taper(patch: Patch) -> np.ndarray:
    if patch.periodic and patch.seen.all():
        return np.ones(patch.grid.shape, np.float32)
    padded = np.pad(patch.seen, _RADIUS, mode="wrap" if patch.periodic else "constant")
    core = ndimage.distance_transform_edt(padded)[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS] > _RADIUS
    offsets = np.meshgrid(*(fft.fftfreq(n, 1 / n) for n in core.shape), indexing="ij")
    kernel = np.maximum(1 - (np.hypot(*offsets) / (_RADIUS + 0.5)) ** 2, 0) ** 3
    smooth = filter_maps(core.astype(float), fft.fft2(kernel / kernel.sum()).real)
    return (smooth.round(9) * patch.seen).astype(np.float32)
