"""Covering a map with overlapping tiles, each on a plane that touches the sphere."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from resunet_cmb.common.geometry import ARCMIN, PAPER_PIXEL, Geometry, cosine_ramp, unit_vectors
from resunet_cmb.common.geometry.tangent import angles_of, axes_at, from_plane, onto_plane

LARGEST_CELL = 400 * PAPER_PIXEL * ARCMIN  # 15.6°, over which the scale changes by 1%
_MARGIN = 24  # pixels by which a tile reaches into its neighbour's cell
_UNTRUSTED = 8  # pixels at a tile's rim that a neighbour replaces
_CENTRED = 0.2  # the length of the mean direction, above which a map has a middle
_LEAST_BLEND = 1e-3
_MULTIPLE = 16  # sides are rounded up to this, so that maps of like size share a compilation


@dataclass(frozen=True, eq=False)
class Tile:
    """A flat grid whose x runs along `axes[1]` and y along `axes[2]`, about the point `axes[0]`."""

    axes: np.ndarray  # [3, 3]
    radius: float  # of the sphere, in pixels
    frame: np.ndarray  # [3, 3]: turns vectors into the frame whose latitudes bound the cell
    cell: tuple[float, float, float, float]  # what it alone answers for: latitudes, longitudes
    shape: tuple[int, int] = (1, 1)

    def project(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return y and x, in pixels from the first one, and the factor by which lengths grow."""
        y, x, scale = onto_plane(self.axes, vectors)
        ny, nx = self.shape
        return y * self.radius + (ny - 1) / 2, x * self.radius + (nx - 1) / 2, scale

    def directions(self) -> np.ndarray:
        """The unit vector of each pixel, [3, y, x]."""
        middle = (np.array(self.shape)[:, None, None] - 1) / 2
        return np.tensordot(
            self.axes.T, from_plane(*(np.indices(self.shape) - middle) / self.radius), 1
        )

    def owned(self) -> np.ndarray:
        """Which pixels lie in the cell. Every point of the map lies in one cell only."""
        latitude, longitude = angles_of(np.tensordot(self.frame, self.directions(), 1))
        bottom, top, left, right = self.cell
        return (bottom <= latitude) & (latitude < top) & (left <= longitude) & (longitude < right)

    def blend(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """This tile's weight where tiles overlap. It is never zero, since the map may end here."""
        rims = (np.minimum(at, n - 1 - at) for at, n in zip((y, x), self.shape, strict=True))
        along_y, along_x = (
            cosine_ramp((d - _UNTRUSTED) / (2 * (_MARGIN - _UNTRUSTED))) for d in rims
        )
        return (along_y + _LEAST_BLEND) * (along_x + _LEAST_BLEND)


def cover(geometry: Geometry, seen: np.ndarray, pixel: float) -> list[Tile]:
    """Lay rows of equal tiles over the pixels with these numbers, which may be a sample of them.

    The tiles have pixels of side `pixel` arcmin.
    """
    radius = geometry.radius / (pixel * ARCMIN)
    vectors = unit_vectors(*geometry.angles(seen))
    vectors = vectors[:, np.isfinite(vectors).all(0)]
    mean = vectors.mean(1)
    # A map that circles the sky has no middle to put on the equator.
    frame = axes_at(*angles_of(mean)) if np.linalg.norm(mean) > _CENTRED else np.eye(3)
    latitude, longitude = angles_of(frame @ vectors)
    size = LARGEST_CELL / geometry.radius
    rows = _split(latitude, size)
    found, reach = [], np.zeros(2)
    for bottom, top, row_middle in rows:
        in_row = np.flatnonzero((bottom <= latitude) & (latitude < top))
        if not in_row.size:
            continue
        columns = _split(longitude[in_row], size / np.cos(latitude[in_row]).max())
        for left, right, middle in columns:
            inside = in_row[(left <= longitude[in_row]) & (longitude[in_row] < right)]
            if inside.size:
                place = axes_at(row_middle, middle) @ frame, radius, frame
                found.append((*place, (bottom, top, left, right)))
                y, x, _ = Tile(*found[-1]).project(vectors[:, inside])
                reach = np.maximum(reach, [abs(y).max(), abs(x).max()])
    margins = np.array([len(rows) > 1, len(found) > 1]) * _MARGIN
    ny, nx = (_MULTIPLE * max(math.ceil((2 * r + 2) / _MULTIPLE), 2) for r in reach + margins)
    return [Tile(*place, shape=(ny, nx)) for place in found]


def _split(values: np.ndarray, size: float) -> list[tuple[float, float, float]]:
    """Equal intervals with their middles. The outer two are open-ended."""
    count = max(math.ceil(np.ptp(values) / size), 1)
    edges = np.linspace(values.min(), values.max(), count + 1)
    bounds = pairwise([-np.inf, *edges[1:-1], np.inf])
    return [(*pair, (a + b) / 2) for pair, (a, b) in zip(bounds, pairwise(edges), strict=True)]
