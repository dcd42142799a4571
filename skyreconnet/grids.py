"""The two kinds of pixel grid: a HEALPix sphere and a flat image.

Inside the package a map of either kind is a flat array of `size` pixels.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import ducc0
import numpy as np

MAX_NSIDE = 4096
MAX_IMAGE_SIDE = 4096


@dataclass(frozen=True)
class Sphere:
    """HEALPix pixels in RING order."""

    nside: int

    def __post_init__(self) -> None:
        if not 2 <= self.nside <= MAX_NSIDE or self.nside & (self.nside - 1):
            raise ValueError(
                f"Nside {self.nside} is not supported. Use a power of two from 2 to {MAX_NSIDE}."
            )

    def __str__(self) -> str:
        return f"Nside {self.nside}"

    @property
    def size(self) -> int:
        return 12 * self.nside**2

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def lmax(self) -> int:
        return 3 * self.nside - 1

    @property
    def pixel_area(self) -> float:
        """In steradians."""
        return 4 * np.pi / self.size

    @property
    def pixel_arcmin(self) -> float:
        return float(np.rad2deg(np.sqrt(self.pixel_area)) * 60)

    @cached_property
    def healpix(self) -> ducc0.healpix.Healpix_Base:
        return ducc0.healpix.Healpix_Base(self.nside, "RING")

    def positions(self, pixels: np.ndarray) -> np.ndarray:
        """Unit vectors, [..., 3]."""
        return self.healpix.pix2vec(pixels.astype(np.int64, copy=False))

    def neighbours(self, pixels: np.ndarray) -> np.ndarray:
        """The eight neighbours in turn, [..., 8], with -1 for a missing one."""
        return self.healpix.neighbors(pixels.astype(np.int64, copy=False))

    def tree_keys(self, pixels: np.ndarray) -> np.ndarray:
        """Keys that are equal, less their last 2k bits, within a square of side 2^k."""
        return self.healpix.ring2nest(pixels.astype(np.int64, copy=False))

    def trends(self) -> np.ndarray:
        """The monopole and the three dipoles, [4, size]."""
        return np.vstack([np.ones(self.size), self.positions(np.arange(self.size)).T])


@dataclass(frozen=True)
class Plane:
    """The pixels of an image, row by row. It has the methods of `Sphere`."""

    height: int
    width: int

    def __post_init__(self) -> None:
        if not all(8 <= side <= MAX_IMAGE_SIDE for side in self.shape):
            raise ValueError(
                f"An image of {self} is not supported. Each side needs 8 to {MAX_IMAGE_SIDE} "
                "pixels."
            )

    def __str__(self) -> str:
        return f"{self.height} × {self.width} pixels"

    @property
    def size(self) -> int:
        return self.height * self.width

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width

    def positions(self, pixels: np.ndarray) -> np.ndarray:
        return np.stack(np.divmod(pixels, self.width), axis=-1).astype(float)

    def neighbours(self, pixels: np.ndarray) -> np.ndarray:
        y, x = np.divmod(pixels[..., None], self.width)
        y, x = y + [0, 1, 1, 1, 0, -1, -1, -1], x + [1, 1, 0, -1, -1, -1, 0, 1]  # noqa: RUF005
        inside = (y >= 0) & (y < self.height) & (x >= 0) & (x < self.width)
        return np.where(inside, y * self.width + x, -1)

    def tree_keys(self, pixels: np.ndarray) -> np.ndarray:
        y, x = np.divmod(pixels.astype(np.int64), self.width)
        keys = np.zeros_like(x)
        for bit in range(max(self.shape).bit_length()):
            keys |= (x >> bit & 1) << 2 * bit | (y >> bit & 1) << 2 * bit + 1
        return keys

    def trends(self) -> np.ndarray:
        """A constant and two gradients, [3, size]."""
        centred = self.positions(np.arange(self.size)) / np.array(self.shape) - 0.5
        return np.vstack([np.ones(self.size), 2 * centred.T])


Grid = Sphere | Plane


def is_healpix_size(size: int) -> bool:
    return size == 12 * round(np.sqrt(size / 12)) ** 2 and size > 0


def is_healpix_stack(shape: tuple[int, ...]) -> bool:
    """Tell HEALPix maps [n, npix] from an image [y, x], whose width may also be 12 n²."""
    rows, length = shape
    return rows <= 3 or (is_healpix_size(length) and length > min(16 * rows, MAX_IMAGE_SIDE))


@lru_cache(maxsize=8)
def grid_of(shape: tuple[int, ...]) -> Grid:
    """Return the grid of one map of this shape: [npix] or [y, x]."""
    if len(shape) == 2:
        return Plane(*shape)
    if len(shape) != 1 or not is_healpix_size(shape[0]):
        raise ValueError(
            f"An array of shape {shape} is neither a HEALPix map, which has 12 Nside² pixels, "
            "nor a 2-D image."
        )
    return Sphere(round(np.sqrt(shape[0] / 12)))


def fitted_trend(grid: Grid, values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return the monopole and dipole, or the plane, that fits the seen pixels of a map best."""
    trends = grid.trends()
    known = trends[:, seen]
    # On a small patch the trends are nearly degenerate. The cut-off keeps the fit bounded.
    inverse = np.linalg.pinv(known @ known.T, rcond=1e-10, hermitian=True)
    return inverse @ (known @ values[seen]) @ trends
