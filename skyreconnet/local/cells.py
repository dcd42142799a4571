"""The data about a hole: the nearest pixels one by one, and further out ever larger squares."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from skyreconnet.gaussian.conditional import field_groups

_NEAREST_IF_NOISY = 0.5  # where neighbours differ mostly by noise, larger cells lose nothing
_SMALL_CELL = 4  # pixels on the side of the largest cells that may come so near
_FARTHEST = 5  # of its own sides from the hole, beyond which a cell is left out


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
    target: np.ndarray, known: np.ndarray, levels: int, is_noisy: np.ndarray
) -> list[Cells]:
    """Cover the known pixels with squares as far from the target as they are wide, T's first."""
    if len(known) > 1 and all(np.array_equal(*maps[:2]) for maps in (known, target, is_noisy)):
        of_t = cells_about(target[:1], known[:1], levels, is_noisy)
        return of_t + [cells._replace(fields=slice(1, 3)) for cells in of_t]
    found = []
    for fields in field_groups(len(known)):
        own = target[fields.start]
        distance = ndimage.distance_transform_edt(~(own if own.any() else target.any(axis=0)))
        nearest = pyramid(distance, levels, np.minimum)
        whole = pyramid(known[fields.start], levels, np.logical_and)
        covered = np.zeros_like(whole[-1])
        for level in reversed(range(levels)):
            side, usable = 2**level, whole[level] & ~covered
            if level and own.any():
                may_be_near = is_noisy[fields.start] and side <= _SMALL_CELL
                usable &= nearest[level] > side * (_NEAREST_IF_NOISY if may_be_near else 1)
            corners = side * np.argwhere(usable & (nearest[level] <= _FARTHEST * side)).T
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
