"""Rectangular arrays of pixels on the sky, numbered row by row."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

FLATNESS = 0.003  # an image that is distorted less than this counts as flat
_BLOCK = 8  # pixels on the side of the blocks by which an image is searched
_NUDGE = 0.1  # pixels, for derivatives of the coordinates
_ALIGNMENT = 0.02  # pixels by which two images may be off and still have the same pixels
_CYLINDRICAL = ("CAR", "CEA", "MER", "CYP")  # projections whose x is in proportion to longitude


def unit_vectors(latitude: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """Return [3, ...], for angles in radians."""
    ring = np.cos(latitude)
    return np.array([ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)])


class Orientation(NamedTuple):
    """How an image becomes a bare array, whose x runs east and whose y runs north."""

    y_step: int  # -1 to mirror it
    x_step: int
    sign: float  # on Q and U


class Image(ABC):
    """What follows from knowing the angles at any (y, x)."""

    shape: tuple[int, int]
    radius = 1.0  # of the sphere on which the pixels lie, over the sky's
    basis_sign = 1.0  # times Q + iU gives the COSMO convention, measured from south to east

    def __str__(self) -> str:
        return f"{self.shape[0]} × {self.shape[1]} pixels"

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @abstractmethod
    def angles_at(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Latitude and longitude in radians; NaN for a place that is off the sky."""

    @abstractmethod
    def orientation(self, pixel: float) -> Orientation | None:
        """None unless the image is flat, with square pixels of `pixel` arcmin."""

    def angles(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.angles_at(*np.divmod(index, self.shape[1]))

    def areas(self, index: np.ndarray) -> np.ndarray:
        return self._block_areas[self._block_of(index)]

    def near(self, centre: np.ndarray, distance: float) -> np.ndarray:
        """The numbers of at least those pixels within `distance` radians of a unit vector."""
        reach = distance + _BLOCK * self._block_sides
        chord = np.linalg.norm(self._blocks[0] - centre[:, None, None], axis=0) * self.radius
        corners = _BLOCK * np.array(np.nonzero(chord < reach))
        y, x = corners[:, :, None] + np.indices((_BLOCK, _BLOCK)).reshape(2, 1, -1)
        return (y * self.shape[1] + x)[(y < self.shape[0]) & (x < self.shape[1])]

    def band_limit(self, index: np.ndarray) -> float:
        """Nyquist's limit, π over the longest side of these pixels."""
        return math.pi / np.nanmax(self._block_sides[self._block_of(index)])

    @cached_property
    def pixel_sides(self) -> tuple[float, float]:
        """Along y and along x in radians, at their medians."""
        along_y, along_x = np.nanmedian(np.linalg.norm(self._blocks[1:], axis=1), axis=(1, 2))
        return float(along_y), float(along_x)

    def steps_at(self, y: float, x: float) -> np.ndarray:
        """One pixel's step along y and along x, each as (north, east) in radians."""
        places = np.array([[y, y + _NUDGE, y], [x, x, x + _NUDGE]])
        latitude, longitude = self.angles_at(*places)
        here, *moved = unit_vectors(latitude, longitude).T
        bearings = unit_vectors(
            np.array([latitude[0] + np.pi / 2, 0]), longitude[0] + np.array([0, np.pi / 2])
        )
        return (moved - here) @ bearings * self.radius / _NUDGE

    def gather(self, values: np.ndarray, source: Any, name: str) -> np.ndarray:
        """Without coordinates on both sides, only the shapes can be compared."""
        if source.shape != self.shape:
            raise ValueError(
                f"{name} has shape {source.shape}, and the map's pixels have {self.shape}. They "
                "must match."
            )
        return values

    def _block_of(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y, x = np.divmod(index, self.shape[1])
        return y // _BLOCK, x // _BLOCK

    @cached_property
    def _blocks(self) -> tuple[np.ndarray, ...]:
        """Each block's direction, and one pixel's step along y and x there, in radians."""
        starts = (np.arange(0, n, _BLOCK) for n in self.shape)
        middles = (
            (a + np.minimum(a + _BLOCK, n) - 1) / 2 for a, n in zip(starts, self.shape, strict=True)
        )
        y, x = np.meshgrid(*middles, indexing="ij")
        places = (y, x), (y + _NUDGE, x), (y, x + _NUDGE)
        here, *moved = (unit_vectors(*self.angles_at(*place)) for place in places)
        return here, *((there - here) * self.radius / _NUDGE for there in moved)

    @cached_property
    def _block_sides(self) -> np.ndarray:
        return np.linalg.norm(self._blocks[1:], axis=1).max(0)

    @cached_property
    def _block_areas(self) -> np.ndarray:
        _, along_y, along_x = self._blocks
        return np.linalg.norm(np.cross(along_y, along_x, axis=0), axis=0)


class WcsImage(Image):
    """An image in any projection that astropy knows: a FITS image, or a pixell enmap."""

    def __init__(self, shape: tuple[int, int], wcs: Any) -> None:
        self.shape, self.wcs = shape, wcs

    @cached_property
    def _unbounded(self) -> Any:
        """Maps that circle the sky run past the longitudes that the FITS standard allows."""
        wcs = self.wcs.deepcopy()
        wcs.wcs.set()
        wcs.wcs.bounds_check(False, False)
        return wcs

    def angles_at(self, y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        world = np.radians(self._unbounded.all_pix2world(x, y, 0))
        return (world[0], world[1]) if self._unbounded.wcs.lat == 0 else (world[1], world[0])

    def orientation(self, pixel: float) -> Orientation | None:
        here, along_y, along_x = self._blocks
        along_y, along_x = np.array([along_y, along_x]) / math.radians(pixel / 60)
        east = np.cross([0, 0, 1], here, axisb=0, axisc=0)
        east /= np.linalg.norm(east, axis=0)
        north = np.cross(here, east, axis=0)
        steps = np.round([np.mean((along_y * north).sum(0)), np.mean((along_x * east).sum(0))])
        strays = [along_y - steps[0] * north, along_x - steps[1] * east]
        if np.all(abs(steps) == 1) and np.all(np.linalg.norm(strays, axis=1) < FLATNESS):
            return Orientation(int(steps[0]), int(steps[1]), -1.0)
        return None

    def gather(self, values: np.ndarray, source: Any, name: str) -> np.ndarray:
        """The source may be mirrored, or larger, or go round the sky and end inside this image."""
        if not isinstance(source, WcsImage):
            return super().gather(values, source, name)
        ours, theirs = self._unbounded.wcs, source._unbounded.wcs
        if source.shape == self.shape and ours.compare(theirs, cmp=1, tolerance=1e-12):
            return values
        places = self._places_in(source) if list(ours.ctype) == list(theirs.ctype) else None
        if places is None:
            raise ValueError(
                f"{name} is not on the same pixels as the map, or does not cover it. Reproject it "
                "onto them."
            )
        return values.reshape(source.shape)[np.ix_(*places)].ravel()

    def _places_in(self, source: "WcsImage") -> list[np.ndarray] | None:
        """The source's rows and columns that are ours, if a shift and a mirror take us there."""
        first = np.array(self.shape) // 2
        far = np.array([[1, 1, 3], [1, 3, 1]]) * np.array(self.shape)[:, None] // 4
        y, x = np.column_stack([first, first + 1, far])
        world = self._unbounded.all_pix2world(x, y, 0)
        their_x, their_y = source._unbounded.wcs_world2pix(*world, 0)
        places = []
        for here, there, size, held, period in zip(
            (y, x), (their_y, their_x), self.shape, source.shape, source._periods, strict=True
        ):
            step = np.sign(_wrapped(there[1] - there[0], period))
            start = there[0] - step * here[0]
            index = start + step * np.arange(size)
            if math.isfinite(period):
                outside = (index < -0.5) | (index > held - 0.5)
                index[outside] = (index[outside] + 0.5) % period - 0.5
            misses = np.append(_wrapped(start + step * here - there, period), index - index.round())
            covered = -0.5 < index.min() < index.max() < held - 0.5
            if not (covered and np.all(abs(misses) < _ALIGNMENT)):
                return None
            places.append(index.round().astype(int))
        return places

    @property
    def _periods(self) -> tuple[float, float]:
        """The pixels along y and x after which the sky repeats."""
        wcs = self._unbounded
        if wcs.wcs.lng != 0 or wcs.wcs.ctype[0][-3:] not in _CYLINDRICAL:
            return math.inf, math.inf
        return math.inf, 360 / np.linalg.norm(wcs.pixel_scale_matrix[:, 0])


def _wrapped(difference: Any, period: float) -> Any:
    return difference if math.isinf(period) else (difference + period / 2) % period - period / 2
