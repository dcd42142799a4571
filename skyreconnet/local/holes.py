"""Finding an image's holes, and telling them from the outside of its footprint."""

from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from resunet_cmb.common.geometry import WcsImage
from resunet_cmb.common.skymap import SkyMap

TILE = 64  # pixels on a side that are filled at once
_BLOCK = 8  # pixels. Gaps in blocks that touch are one hole.
_WIDE = 160  # pixels across a hole, from which far pixels matter too
_THIN = 4  # pixels across a gap that is filled wherever it runs
_OUTSIDE_SPAN = 0.25  # of a side of the image
_PIXEL_TOLERANCE = 0.02  # within which pixels count as alike, and share a covariance
_TOUCHING = np.ones((3, 3))

Box = tuple[slice, slice]
Filled = tuple[np.ndarray, np.ndarray]
"""Places in [fields, size], and their values, [sample, place]."""


class Hole(NamedTuple):
    box: Box
    pixels: np.ndarray  # [fields, y, x] in the box: those to fill

    @property
    def is_wide(self) -> bool:
        return max(self.pixels.shape[1:]) > _WIDE


def edges_of(box: Box) -> np.ndarray:
    """[(y, x), (start, stop)]."""
    return np.array([(side.start, side.stop) for side in box])


def overlap(edges: np.ndarray, box: Box) -> np.ndarray:
    """Whether the box meets those with these `edges`, which may be stacked."""
    starts, stops = edges_of(box).T
    return np.all((edges[..., 0] < stops) & (starts < edges[..., 1]), axis=-1)


def outside_of(seen: np.ndarray) -> np.ndarray:
    """The gaps, [y, x], that reach the image's edge and span a quarter of it, unless thin."""
    gaps = _in_blocks(~seen, _THIN, np.logical_and)
    labels, count = ndimage.label(gaps)
    is_outside = np.zeros(count + 1, bool)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        sides = list(zip(box, gaps.shape, strict=True))
        at_edge = any(side.start == 0 or side.stop == size for side, size in sides)
        is_long = any(
            side.stop - side.start > max(_OUTSIDE_SPAN * size, _BLOCK) for side, size in sides
        )
        is_outside[label] = at_edge and is_long
    outside = _from_blocks(is_outside[labels], _THIN, seen.shape)
    if not is_outside.any():
        return outside
    return ndimage.binary_dilation(outside, _TOUCHING, iterations=_BLOCK, mask=~seen)


def find_holes(image: WcsImage, filled: np.ndarray) -> list[Hole]:
    """Those with like pixels and like sizes follow each other, since they share a covariance."""
    filled = filled.reshape(-1, *image.shape)
    labels, _ = ndimage.label(_in_blocks(np.max(filled, axis=0), _BLOCK, np.logical_or), _TOUCHING)
    holes = []
    for label, coarse in enumerate(ndimage.find_objects(labels), 1):
        y, x = (
            slice(_BLOCK * side.start, min(_BLOCK * side.stop, size))
            for side, size in zip(coarse, image.shape, strict=True)
        )
        pixels = filled[:, y, x]
        holes.append(
            Hole((y, x), pixels & _from_blocks(labels[coarse] == label, _BLOCK, pixels.shape[1:]))
        )
    return sorted(holes, key=lambda hole: _likeness(image, hole))


def _likeness(image: WcsImage, hole: Hole) -> tuple[float, ...]:
    sizes = (side > TILE // 2 for side in hole.pixels.shape[1:])
    return *rounded_steps(image, *middle_of(hole.pixels, hole.box)), hole.is_wide, *sizes


def middle_of(pixels: np.ndarray, box: Box) -> np.ndarray:
    """The mean (y, x) on the image of those pixels, [fields, y, x] in the box, that are set."""
    return np.argwhere(pixels)[:, 1:].mean(0) + [side.start for side in box]


def _in_blocks(mask: np.ndarray, side: int, combine: np.ufunc) -> np.ndarray:
    for axis, size in enumerate(mask.shape):
        mask = combine.reduceat(mask, np.arange(0, size, side), axis)
    return mask


def _from_blocks(mask: np.ndarray, side: int, shape: tuple[int, ...]) -> np.ndarray:
    return mask.repeat(side, 0).repeat(side, 1)[: shape[0], : shape[1]]


def rounded_steps(image: WcsImage, y: float, x: float) -> tuple[float, ...]:
    """`steps_at`, flattened. Each step's length and direction are rounded to the tolerance."""
    north, east = image.steps_at(y, x).T
    logs = np.log(east + 1j * north) / _PIXEL_TOLERANCE
    steps = np.exp(np.round(logs) * _PIXEL_TOLERANCE)
    return tuple(np.column_stack([steps.imag, steps.real]).ravel())


def window_of(maps: np.ndarray, box: Box) -> np.ndarray:
    """A copy of [..., y, x] in a box that may reach past its edges, with zeros there."""
    sides = zip(box, maps.shape[-2:], strict=True)
    y, x = (slice(max(side.start, 0), min(side.stop, size)) for side, size in sides)
    window = np.zeros((*maps.shape[:-2], *(side.stop - side.start for side in box)), maps.dtype)
    window[..., *relative((y, x), box)] = maps[..., y, x]
    return window


def relative(box: Box, origin: Box) -> Box:
    y, x = (slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, origin, strict=True))
    return y, x


def window_with_fills(
    sky: SkyMap, box: Box, fills: list[Filled], samples: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The sky's values, [sample, fields, y, x], and which are known, with the fills put in."""
    shape = (len(sky.seen), *sky.geometry.shape)
    maps, known = (window_of(part.reshape(shape), box) for part in (sky.values, sky.seen))
    maps = np.array([maps] * samples)
    for places, values in fills:
        field, y, x = np.unravel_index(places, shape)
        y, x = y - box[0].start, x - box[1].start
        inside = (y >= 0) & (y < known.shape[1]) & (x >= 0) & (x < known.shape[2])
        at = field[inside], y[inside], x[inside]
        maps[:, *at], known[at] = values[:, inside], True
    return maps, known


def continued(image: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Give each pixel of [y, x] the value of the nearest known one."""
    if known.all():
        return image
    nearest = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    return image[tuple(nearest)]


def binned(maps: Any, level: int, combine: Any) -> np.ndarray:
    """Combine the pixels of each square whose side is 2 to the `level`."""
    *leading, ny, nx = maps.shape
    squares = maps.reshape(*leading, ny >> level, 2**level, nx >> level, 2**level)
    return combine(combine(squares, axis=-3), axis=-1) if level else maps
