"""HEALPix pixels (Górski et al. 2005), of the whole sky or of a part. We keep them in RING."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ducc0
import numpy as np

from resunet_cmb.common.geometry.flat import interleaved
from resunet_cmb.common.geometry.tangent import angles_of, axes_at, onto_plane

MAX_NSIDE = 2**15
_BAND_PER_NSIDE = 3.2  # the highest ℓ that a least-squares fit to the pixels still measures
_AT_ONCE = 2**21  # pixels that are renumbered together, which bounds the memory


def nside_of(size: int) -> int:
    """Return the Nside of a whole sky of `size` pixels, or 0 if there is none."""
    nside = math.isqrt(size // 12)
    return nside if 12 * nside**2 == size else 0


@dataclass(frozen=True, eq=False)
class Healpix:
    nside: int
    listed: np.ndarray | None = None  # the rising RING numbers of a partial sky's pixels

    radius = 1.0
    basis_sign = 1.0

    def __post_init__(self) -> None:
        if not 1 <= self.nside <= MAX_NSIDE:
            raise ValueError(f"Nside must lie between 1 and {MAX_NSIDE}, not at {self.nside}.")

    def __eq__(self, other: object) -> bool:
        same_sphere = isinstance(other, Healpix) and self.nside == other.nside
        return same_sphere and np.array_equal(self.listed, other.listed)  # type: ignore

    def __hash__(self) -> int:
        return hash((self.nside, self.size))

    def __str__(self) -> str:
        return f"Nside {self.nside}"

    @property
    def size(self) -> int:
        return 12 * self.nside**2 if self.listed is None else len(self.listed)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def lmax(self) -> int:
        return 3 * self.nside - 1

    @property
    def pixel_area(self) -> float:
        """In steradians."""
        return math.pi / (3 * self.nside**2)

    @property
    def share(self) -> float:
        """Of the whole sky."""
        return self.size / (12 * self.nside**2)

    @property
    def pixel_arcmin(self) -> float:
        return math.degrees(math.sqrt(self.pixel_area)) * 60

    @property
    def can_nest(self) -> bool:
        """Only a power of two has a NESTED ordering."""
        return self.nside & (self.nside - 1) == 0

    @property  # not cached, since it could not then be sent to another process
    def base(self) -> ducc0.healpix.Healpix_Base:
        return ducc0.healpix.Healpix_Base(self.nside, "RING")

    def numbers(self, index: np.ndarray) -> np.ndarray:
        """The RING numbers of the pixels at these places in a map."""
        return index.astype(np.int64, copy=False) if self.listed is None else self.listed[index]

    def places(self, numbers: np.ndarray) -> np.ndarray:
        """Undo `numbers`, with -1 for a pixel that is not listed."""
        if self.listed is None:
            return numbers
        found = np.searchsorted(self.listed, numbers).clip(max=self.size - 1)
        return np.where(self.listed[found] == numbers, found, -1)

    def angles(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        colatitude, longitude = self.base.pix2ang(self.numbers(index)).T
        return np.pi / 2 - colatitude, longitude

    def areas(self, index: np.ndarray) -> np.ndarray:
        return np.full(index.shape, self.pixel_area)

    def near(self, centre: np.ndarray, distance: float) -> np.ndarray:
        """The pixels within `distance` radians of a unit vector."""
        spans = self.base.query_disc(ducc0.healpix.vec2ang(centre), distance)
        if self.listed is not None:
            spans = np.searchsorted(self.listed, spans)
        return np.concatenate([np.arange(0), *(np.arange(*span) for span in spans)])

    def cap_around(self, index: np.ndarray) -> tuple[np.ndarray, float]:
        """The middle of these pixels as a unit vector, and their reach from it in radians."""
        parts = np.array_split(index, 1 + len(index) // _AT_ONCE)
        total = np.sum([self.positions(part).sum(axis=0) for part in parts], axis=0)
        middle = total / (np.linalg.norm(total) or 1)
        lowest = min((self.positions(part) @ middle).min() for part in parts)
        return middle, math.acos(min(max(lowest, -1), 1))

    @cached_property
    def cap(self) -> tuple[np.ndarray, float]:
        """The `cap_around` all pixels."""
        if self.listed is None:
            return np.array([0, 0, 1.0]), math.pi
        return self.cap_around(np.arange(self.size))

    @cached_property
    def plane(self) -> np.ndarray:
        """The axes of the plane that touches a patch in its middle, with x along its length."""
        middle, east, north = axes = axes_at(*angles_of(self.cap[0]))
        y, x, _ = onto_plane(axes, self.positions(np.arange(self.size)).T)
        along = np.angle(np.sum((x + 1j * y) ** 2)) / 2
        length = east * math.cos(along) + north * math.sin(along)
        return np.array([middle, length, np.cross(middle, length)])

    def on_plane(self, vectors: np.ndarray) -> np.ndarray:
        """(y, x) in radians on `plane`, for unit vectors [n, 3]."""
        return np.stack(onto_plane(self.plane, vectors.T)[:2], axis=-1)

    def with_gaps_closed(self) -> "Healpix":
        """A patch with all pixels that lie within its convex outline."""
        from scipy.spatial import ConvexHull, Delaunay

        points, whole = self.on_plane(self.positions(np.arange(self.size))), Healpix(self.nside)
        outline = Delaunay(
            points[ConvexHull(points, qhull_options="QJ").vertices], qhull_options="QJ"
        )
        cap = whole.near(*self.cap)
        inside = [
            part[outline.find_simplex(self.on_plane(whole.positions(part))) >= 0]
            for part in np.array_split(cap, 1 + len(cap) // _AT_ONCE)
        ]
        return Healpix(
            self.nside, np.union1d(np.concatenate(inside), self.numbers(np.arange(self.size)))
        )

    def with_rim(self) -> "Healpix":
        """A patch with the neighbours of its pixels."""
        around = self.base.neighbors(self.listed)
        return Healpix(
            self.nside, np.union1d(around[around >= 0], self.numbers(np.arange(self.size)))
        )

    def band_limit(self, index: np.ndarray) -> float:
        return _BAND_PER_NSIDE * self.nside

    def orientation(self, pixel: float) -> None:
        """A HEALPix map is never a flat image."""

    def positions(self, index: np.ndarray) -> np.ndarray:
        """Unit vectors, [..., 3]."""
        return self.base.pix2vec(self.numbers(index))

    def neighbours(self, index: np.ndarray) -> np.ndarray:
        """The eight neighbours in turn, [..., 8], with -1 for a missing one."""
        return self.places(self.base.neighbors(self.numbers(index)))

    def tree_keys(self, index: np.ndarray) -> np.ndarray:
        """Keys that are equal, less their last 2k bits, within a square of side 2^k."""
        if self.can_nest:
            return self.base.ring2nest(self.numbers(index))
        x, y, face = np.moveaxis(self.base.pix2xyf(self.numbers(index)), -1, 0)
        bits = self.nside.bit_length()
        return face << 2 * bits | interleaved(y, x, bits)

    def trends(self) -> np.ndarray:
        """The monopole and the three dipoles, [4, size]. A patch has two gradients for those."""
        positions = self.positions(np.arange(self.size))
        if self.listed is not None:
            positions = self.on_plane(positions)
            positions /= abs(positions).max(axis=0)
        return np.vstack([np.ones(self.size), positions.T])

    @cached_property
    def nested_order(self) -> np.ndarray:
        """`values[nested_order]` is a map in NESTED order."""
        if not self.can_nest:
            raise ValueError(f"A NESTED map's Nside is a power of two, not {self.nside}.")
        if self.listed is not None:
            return np.argsort(self.base.ring2nest(self.listed))
        order = np.empty(self.size, np.min_scalar_type(self.size))
        for start in range(0, self.size, _AT_ONCE):
            stop = min(start + _AT_ONCE, self.size)
            order[start:stop] = self.base.nest2ring(np.arange(start, stop))
        return order

    def listed_as(self, *, nested: bool) -> np.ndarray:
        """The rising numbers of all pixels, in either ordering."""
        numbers = self.numbers(np.arange(self.size))
        return np.sort(self.base.ring2nest(numbers)) if nested else numbers

    def from_nested(self, values: np.ndarray) -> np.ndarray:
        """Put maps [..., size] that are in NESTED order into RING order."""
        ring = np.empty_like(values)
        ring[..., self.nested_order] = values
        return ring

    def gather(self, values: np.ndarray, source: Any, name: str) -> np.ndarray:
        """The source may list other pixels. Those that it lacks are NaN."""
        if not isinstance(source, Healpix) or source.nside != self.nside:
            raise ValueError(f"{name} has {source}, and the map has {self}. They must match.")
        if source == self:
            return values
        places = source.places(self.numbers(np.arange(self.size)))
        return np.where(places < 0, np.nan, values[places])

    def average(self, values: np.ndarray, source: "Healpix") -> np.ndarray:
        """The mean in each pixel of a map at any Nside, in which unlisted pixels count as 0.

        Each pixel is sampled on a square grid as fine as the source. Between powers of two that
        is `healpy.ud_grade`, which takes neither other Nsides nor partial skies.
        """
        if source == self:
            return values
        side = math.ceil(source.nside / self.nside)
        offsets = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
        mean, at_once = np.empty(self.size), max(_AT_ONCE // side**2, 1)
        for start in range(0, self.size, at_once):
            index = np.arange(start, min(start + at_once, self.size))
            xyf = np.repeat(self.base.pix2xyf(self.numbers(index))[:, None], side**2, axis=1)
            xyf[..., :2] = (xyf[..., :2] + offsets) * (source.nside / self.nside)
            places = source.places(source.base.xyf2pix(xyf))
            mean[index] = np.where(places < 0, 0, values[places]).mean(axis=1)
        return mean
