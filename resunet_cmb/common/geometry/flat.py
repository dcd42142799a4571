"""Flat-sky geometry: the grid, its Fourier modes, E and B, tapers and binning.

Maps are [..., y, x], with x growing east and y north.
In Fourier space Q + iU = (E + iB) exp(2iφ), with φ = atan2(ℓy, ℓx).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType

import numpy as np
from scipy import fft

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry.image import FLATNESS, Image, Orientation

ARCMIN = math.pi / 180 / 60
PAPER_PIXEL = 2.34375  # arcmin: 128 pixels over 5 degrees
PAPER_TAPER = 90.0  # arcmin
_FLAT_RADIUS = 7e4  # a flat map lies on a sphere this many times the sky's, too large to curve


@dataclass(frozen=True)
class Flat(Image):
    """Square pixels of side `pixel` arcmin. Fourier arrays are in the order of `fft2`."""

    shape: tuple[int, int] = (128, 128)
    pixel: float = PAPER_PIXEL

    radius = _FLAT_RADIUS
    basis_sign = -1.0  # its polarization angles start from x

    def __post_init__(self) -> None:
        if len(self.shape) != 2 or min(self.shape) < 2:
            raise ValueError(f"A patch needs two sides of at least 2 pixels, not {self.shape}.")
        if not 0 < self.pixel < math.inf:
            raise ValueError(f"pixel must be a positive side in arcmin, not {self.pixel}.")

    @property
    def step(self) -> float:
        """The side of a pixel in radians."""
        return self.pixel * ARCMIN

    @property
    def area(self) -> float:
        """In steradians."""
        return self.shape[0] * self.shape[1] * self.step**2

    @property
    def fundamental(self) -> float:
        """The spacing of the modes along the shorter side."""
        return max(self.cell)

    @property
    def cell(self) -> tuple[float, float]:
        """The spacing of the modes along y and along x."""
        along_y, along_x = (2 * math.pi / (side * self.step) for side in self.shape)
        return along_y, along_x

    @property
    def nyquist(self) -> float:
        return math.pi / self.step

    @property
    def half(self) -> tuple[EllipsisType, slice]:
        """The index that takes the modes of `fft2` to those of `rfft2`."""
        return np.s_[..., : self.shape[1] // 2 + 1]

    @cached_property
    def wavevector(self) -> np.ndarray:
        """(ℓy, ℓx), shape [2, y, x]."""
        axes = (2 * np.pi * fft.fftfreq(n, self.step) for n in self.shape)
        return np.stack(np.meshgrid(*axes, indexing="ij"))

    @cached_property
    def ell(self) -> np.ndarray:
        return np.hypot(*self.wavevector)

    @cached_property
    def resolved(self) -> np.ndarray:
        """False on the Nyquist lines, where a mode cannot be told from its mirror image."""
        return np.all(abs(self.wavevector) < self.nyquist * (1 - 1e-9), axis=0)

    @cached_property
    def spin(self) -> np.ndarray:
        """exp(2iφ), rounded to ±1 on the Nyquist lines so that E and B stay real."""
        phase = np.exp(2j * np.arctan2(*self.wavevector))
        return np.where(self.resolved, phase, np.where(phase.real < 0, -1, 1))

    @cached_property
    def fourth_harmonics(self) -> np.ndarray:
        """cos 4φ and sin 4φ, from which cos² and sin² of twice an angle between modes are built."""
        fourth = self.spin**2
        return np.array([fourth.real, fourth.imag])

    @cached_property
    def potential_per_kappa(self) -> np.ndarray:
        """φ / κ = 2 / ℓ(ℓ + 1), as on the sphere and in orphics; 0 where it is undefined."""
        usable = self.resolved & (self.ell > 0)
        return usable * 2 / np.where(usable, self.ell * (self.ell + 1), 1)

    @cached_property
    def deflection_per_kappa(self) -> np.ndarray:
        """i times this takes the modes of κ to those of ∇φ in pixels, shape [2, y, x]."""
        return self.wavevector * self.potential_per_kappa / self.step

    @cached_property
    def ring(self) -> np.ndarray:
        """Each mode's ring, one fundamental wide. Ring n is centred on n fundamentals."""
        return np.rint(self.ell / self.fundamental).astype(int)

    @cached_property
    def ring_ell(self) -> np.ndarray:
        return self.ring_mean(self.ell)

    def on_modes(self, curve: np.ndarray) -> np.ndarray:
        """Interpolate a curve given at ℓ = 0, 1, ... onto the modes, with 0 past its end."""
        return np.interp(self.ell, np.arange(len(curve)), curve, right=0.0)

    def ring_mean(self, modes: np.ndarray) -> np.ndarray:
        """Average [..., y, x] over each ring, giving [..., ring]."""
        return _bin_mean(modes, self.ring, self.ring.max() + 1)

    def band_mean(self, modes: np.ndarray, edges: Sequence[float]) -> np.ndarray:
        """Average [..., y, x] over the modes in each [edge, next edge), giving [..., band]."""
        return _bin_mean(modes, np.digitize(self.ell, edges), len(edges) + 1)[..., 1:-1]

    def cross_power(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """C_ℓ = Re(a b*) Ω_pixel² / Ω_map mode by mode, from the `fft2` of two real maps."""
        product = first.real * second.real + first.imag * second.imag
        return product * (self.step**4 / self.area)

    def paper_taper(self) -> np.ndarray:
        """The paper's 1.5° cosine, or as much of it as fits."""
        width = min(int(PAPER_TAPER / self.pixel), (min(self.shape) - 1) // 2)
        return cosine_taper(self.shape, width)

    def bordered(self, border: int) -> "Flat":
        """A grid with at least `border` more pixels on every side, whose FFTs are fast."""
        quarters = (math.ceil((n + 2 * border) / 4) for n in self.shape)
        ny, nx = (4 * fft.next_fast_len(n, real=True) for n in quarters)
        return Flat((ny, nx), self.pixel)

    def angles_at(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y * self.step / self.radius, x * self.step / self.radius

    def orientation(self, pixel: float) -> Orientation | None:
        return Orientation(1, 1, 1.0) if abs(self.pixel / pixel - 1) < FLATNESS else None

    def positions(self, index: np.ndarray) -> np.ndarray:
        """(y, x) in pixels, [..., 2]."""
        return np.stack(np.divmod(index, self.shape[1]), axis=-1).astype(float)

    def neighbours(self, index: np.ndarray) -> np.ndarray:
        """The eight neighbours in turn, [..., 8], with -1 for one beyond the edge."""
        height, width = self.shape
        y, x = np.divmod(index[..., None], width)
        y, x = y + [0, 1, 1, 1, 0, -1, -1, -1], x + [1, 1, 0, -1, -1, -1, 0, 1]  # noqa: RUF005
        return np.where((y >= 0) & (y < height) & (x >= 0) & (x < width), y * width + x, -1)

    def tree_keys(self, index: np.ndarray) -> np.ndarray:
        """Keys that are equal, less their last 2k bits, within a square of side 2^k."""
        y, x = np.divmod(index.astype(np.int64), self.shape[1])
        return interleaved(y, x, max(self.shape).bit_length())

    def trends(self) -> np.ndarray:
        """A constant and two gradients, [3, size]."""
        centred = self.positions(np.arange(self.size)) / np.array(self.shape) - 0.5
        return np.vstack([np.ones(self.size), 2 * centred.T])


def interleaved(y: np.ndarray, x: np.ndarray, bits: int) -> np.ndarray:
    """Morton's code: the bits of x and y in turn, as in HEALPix's NESTED numbers."""
    keys = np.zeros_like(x)
    for bit in range(bits):
        keys |= (x >> bit & 1) << 2 * bit | (y >> bit & 1) << 2 * bit + 1
    return keys


def _bin_mean(modes: np.ndarray, bins: np.ndarray, count: int) -> np.ndarray:
    rows = modes.reshape(-1, bins.size)
    sums = np.stack([np.bincount(bins.ravel(), row, count) for row in rows])
    members = np.bincount(bins.ravel(), minlength=count)
    means = np.divide(sums, members, out=np.full(sums.shape, np.nan), where=members > 0)
    return means.reshape(*modes.shape[:-2], count)


def cosine_ramp(fraction: np.ndarray) -> np.ndarray:
    """Rise smoothly from 0 to 1 as `fraction` does."""
    return 0.5 - 0.5 * np.cos(np.pi * np.clip(fraction, 0, 1))


def cosine_taper(shape: tuple[int, int], width: int) -> np.ndarray:
    """0 on the outermost pixels and 1 from `width` pixels in."""
    y, x = (cosine_ramp(np.minimum(np.arange(n), np.arange(n)[::-1]) / width) for n in shape)
    return np.outer(y, x).astype(np.float32)


def qu_to_eb(q: np.ndarray, u: np.ndarray, grid: Flat) -> tuple[np.ndarray, np.ndarray]:
    """E + iB = (Q + iU) exp(-2iφ) mode by mode, for periodic maps [..., y, x] in any unit."""
    eb = fft.ifft2(fft.fft2(q + 1j * u) * grid.spin.conj())
    return eb.real, eb.imag


def eb_to_qu(e: np.ndarray, b: np.ndarray, grid: Flat) -> tuple[np.ndarray, np.ndarray]:
    """Q + iU = (E + iB) exp(2iφ) mode by mode, for periodic maps [..., y, x] in any unit."""
    qu = fft.ifft2(fft.fft2(e + 1j * b) * grid.spin)
    return qu.real, qu.imag


def filter_maps(maps: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Multiply the modes of real maps by an even, real `response`."""
    shape = maps.shape[-2:]
    half = response[..., : shape[1] // 2 + 1].astype(maps.dtype)
    return fourier.irfft2(fourier.rfft2(maps) * half, (shape[0], shape[1]))
