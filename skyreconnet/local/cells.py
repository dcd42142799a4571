"""The data about a hole: the nearest pixels one by one, and further out ever larger squares."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from skyreconnet.gaussian.conditional import field_groups

# How far from the hole a cell may lie, in its own sides. Where neighbouring pixels differ mostly
# by noise, larger cells lose nothing.
_DISTANCES, _DISTANCES_IF_NOISY = (1, 5), (0.5, 3)
_LARGEST_AT_SHORE = 4  # pixels a side. It may touch the hole if its noise hides the slope in it.


class Cells(NamedTuple):
    """The squares of one size whose means are data, for T or for Q and U."""

    fields: slice
    level: int
    corners: np.ndarray  # [(y, x), cell], in the window

    @property
    def size(self) -> int:
        """Of their values, over all of their fields."""
        return (self.fields.stop - self.fields.start) * self.corners.shape[1]

    def means(self, levels: list[np.ndarray]) -> np.ndarray:
        """From the `pyramid` of [fields, y, x] to these fields' cells, in one row."""
        y, x = self.corners >> self.level
        return levels[self.level][self.fields, y, x].ravel()

    def spread(self, values: np.ndarray, maps: np.ndarray) -> None:
        """The transpose of `means`, written into `maps`."""
        side, (y, x) = 2**self.level, self.corners >> self.level
        squares = maps.reshape(len(maps), -1, side, maps.shape[2] // side, side)
        squares[self.fields, y, :, x] = values.reshape(-1, len(y)).T[..., None, None] / side**2


def cells_about(
    target: np.ndarray, known: np.ndarray, levels: int, noisiness: np.ndarray
) -> list[Cells]:
    """Cover the known pixels with squares about as far from the target as they are wide, T's first.

    `noisiness` is each field's noise variance over its signal's mean square step between pixels.
    """
    found, last = [], None
    for fields in field_groups(len(known)):
        own, noise = target[fields.start], noisiness[fields.start]
        if last is None or not np.array_equal(own, last):
            distance = ndimage.distance_transform_edt(~(own if own.any() else target.any(axis=0)))
            nearest, last = pyramid(distance, levels, np.minimum), own
        whole = pyramid(known[fields.start], levels, np.logical_and)
        covered = np.zeros_like(whole[-1])
        near, far = _DISTANCES_IF_NOISY if noise > 1 else _DISTANCES
        for level in reversed(range(levels)):
            side, usable = 2**level, whole[level] & ~covered
            may_touch = side <= _LARGEST_AT_SHORE and side**4 < noise
            if level and own.any() and not may_touch:
                usable &= nearest[level] > near * side
            corners = side * np.argwhere(usable & (nearest[level] <= far * side)).T
            if corners.size:
                found.append(Cells(fields, level, corners))
            covered = (covered | usable).repeat(2, 0).repeat(2, 1)
    return found


def pyramid(
    maps: np.ndarray, levels: int, combine: np.ufunc, factor: float = 1
) -> list[np.ndarray]:
    """The maps on ever larger cells, each of which combines four and takes this factor."""
    found = [maps]
    for _ in range(levels - 1):
        rows = combine(found[-1][..., ::2, :], found[-1][..., 1::2, :])
        found.append(combine(rows[..., ::2], rows[..., 1::2]))
        if factor != 1:
            found[-1] *= factor
    return found
