"""Where a map's pixels lie on the sky. Pixels are numbered as in the flattened map.

Lengths are in the networks' pixels of 2.34375′. A flat map lies on a sphere too large to curve.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import ducc0
import numpy as np

from resunet_cmb.common.flat_sky import ARCMIN, PAPER_PIXEL

SKY_RADIUS = 1 / (PAPER_PIXEL * ARCMIN)
_FLAT_RADIUS = 1e8
_BLOCK = 8  # pixels on the side of the blocks by which an image is searched
_FLATNESS = 0.003  # an image that is distorted less than this counts as flat
_HEALPIX_BAND = 3.2  # lmax over Nside


def unit_vectors(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return [3, ...]."""
    ring = np.cos(latitude)
    return np.array([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)])


class Pixels(ABC):
    shape: tuple[int, ...]
    radius = SKY_RADIUS
    basis_sign = 1.0  # times Q + iU gives the HEALPix convention, measured from south to east

    @abstractmethod
    def angles(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Latitude and longitude in radians; NaN for a pixel that is off the sky."""

    @abstractmethod
    def areas(self, index: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def near(self, centre: np.ndarray, distance: float) -> np.ndarray:
        """The numbers of at least those pixels within `distance` of a unit vector."""

    @abstractmethod
    def band_limit(self, index: np.ndarray) -> float:
        """The highest ℓ that these pixels sample."""

    def as_patch(self) -> tuple[int, int, float] | None:
        """If the map is flat, on the networks' pixels: its steps along y and x, and Q's sign."""
        return None


class HealpixPixels(Pixels):
    def __init__(self, nside: int, nested: bool) -> None:
        self.nside, self.nested, self.shape = nside, nested, (12 * nside**2,)
        self._ring = ducc0.healpix.Healpix_Base(nside, "RING")

    def angles(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        theta, phi = self._ring.pix2ang(self._ring.nest2ring(index) if self.nested else index).T
        return np.pi / 2 - theta, phi

    def areas(self, index: np.ndarray) -> np.ndarray:
        return np.full(index.shape, 4 * np.pi * self.radius**2 / self.shape[0])

    def near(self, centre: np.ndarray, distance: float) -> np.ndarray:
        spans = self._ring.query_disc(ducc0.healpix.vec2ang(centre), distance / self.radius)
        index = np.concatenate([np.arange(*span) for span in spans])
        return self._ring.ring2nest(index) if self.nested else index

    def band_limit(self, index: np.ndarray) -> float:
        return _HEALPIX_BAND * self.nside


class GridPixels(Pixels):
    """An image, given the angles at any (y, x)."""

    @abstractmethod
    def angles_at(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...

    def angles(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.angles_at(*np.divmod(index, self.shape[1]))

    def areas(self, index: np.ndarray) -> np.ndarray:
        return self._block_areas[self._block_of(index)]

    def near(self, centre: np.ndarray, distance: float) -> np.ndarray:
        reach = distance + _BLOCK * self._block_sides
        chord = np.linalg.norm(self._blocks[0] - centre[:, None, None], axis=0) * self.radius
        corners = _BLOCK * np.array(np.nonzero(chord < reach))
        y, x = corners[:, :, None] + np.indices((_BLOCK, _BLOCK)).reshape(2, 1, -1)
        return (y * self.shape[1] + x)[(y < self.shape[0]) & (x < self.shape[1])]

    def band_limit(self, index: np.ndarray) -> float:
        return math.pi * SKY_RADIUS / np.nanmax(self._block_sides[self._block_of(index)])

    def _block_of(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, x = np.divmod(index, self.shape[1])
        return y // _BLOCK, x // _BLOCK

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, ...]:
        """Each block's direction, and the vectors of one pixel's step along y and x there."""
        starts = (np.arange(0, n, _BLOCK) for n in self.shape)
        middles = (
            (a + np.minimum(a + _BLOCK, n) - 1) / 2 for a, n in zip(starts, self.shape, strict=True)
        )
        y, x = np.meshgrid(*middles, indexing="ij")
        here, *moved = (
            unit_vectors(*self.angles_at(y + dy, x + dx)) for dy, dx in ((0, 0), (0.1, 0), (0, 0.1))
        )
        return here, *((there - here) * 10 * self.radius for there in moved)

    @cached_property
    def _block_sides(self) -> np.ndarray:
        return np.linalg.norm(self._blocks[1:], axis=1).max(0)

    @cached_property
    def _block_areas(self) -> np.ndarray:
        _, along_y, along_x = self._blocks
        return np.linalg.norm(np.cross(along_y, along_x, axis=0), axis=0)


class FlatPixels(GridPixels):
    """A bare array: x runs east and y north, and its angles start from x."""

    radius = _FLAT_RADIUS
    basis_sign = -1.0

    def __init__(self, shape: tuple[int, ...], pixel: float) -> None:
        if not 0 < pixel < math.inf:
            raise ValueError(f"pixel must be a positive side in arcmin, not {pixel}.")
        self.shape, self.side = shape, pixel / PAPER_PIXEL

    def angles_at(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return y * self.side / self.radius, x * self.side / self.radius

    def as_patch(self) -> tuple[int, int, float] | None:
        return (1, 1, 1.0) if abs(self.side - 1) < _FLATNESS else None


class ImagePixels(GridPixels):
    """An image in any projection that astropy knows."""

    def __init__(self, shape: tuple[int, ...], wcs: Any) -> None:
        self.shape, self.wcs = shape, wcs.deepcopy()
        self.wcs.wcs.set()
        # Maps that circle the sky run past the longitudes that the FITS standard allows.
        self.wcs.wcs.bounds_check(False, False)

    def angles_at(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        world = np.radians(self.wcs.all_pix2world(x, y, 0))
        return (world[0], world[1]) if self.wcs.wcs.lat == 0 else (world[1], world[0])

    def as_patch(self) -> tuple[int, int, float] | None:
        here, along_y, along_x = self._blocks
        east = np.cross([0, 0, 1], here, axisb=0, axisc=0)
        east /= np.linalg.norm(east, axis=0)
        north = np.cross(here, east, axis=0)
        steps = np.round([np.mean((along_y * north).sum(0)), np.mean((along_x * east).sum(0))])
        strays = [along_y - steps[0] * north, along_x - steps[1] * east]
        if np.all(abs(steps) == 1) and np.all(np.linalg.norm(strays, axis=1) < _FLATNESS):
            return int(steps[0]), int(steps[1]), -1.0
        return None
