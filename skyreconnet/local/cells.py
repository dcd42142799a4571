"""The data about a hole: the nearest pixels one by one, and further out ever larger squares."""

from typing import NamedTuple

import numpy as np

from skyreconnet.gaussian.conditional import field_groups

# How far from the hole a cell may lie, in its own sides. Where neighbouring pixels differ mostly
# by noise, larger cells lose nothing.
_DISTANCES, _DISTANCES_IF_NOISY = (1, 5), (0.5, 3)
_LARGEST_AT_SHORE = 4  # pixels a side. It may touch the hole if its noise hides the slope in it.
_QUARTERS = np.indices((2, 2), np.int32).reshape(2, 1, 4)


class Cells(NamedTuple):
    """The squares of one size whose means are data, for T or for Q and U."""

    fields: slice
    level: int
    corners: np.ndarray  # [(y, x), cell], in the window

    @property
    def size(self) -> int:
        """Of their values, over all of their fields."""
        return (self.fields.stop - self.fields.start) * self.corners.shape[1]

    @property
    def rows(self) -> list[tuple[int, slice]]:
        """Each field, and where its values lie among them."""
        count, fields = self.corners.shape[1], range(self.fields.start, self.fields.stop)
        return [(field, slice(n * count, (n + 1) * count)) for n, field in enumerate(fields)]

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
    found = []
    for fields in field_groups(len(known)):
        own, noise = target[fields.start], noisiness[fields.start]
        has_target = own.any()
        rim = _rim(own if has_target else target.any(axis=0))
        whole = pyramid(known[fields.start], levels, np.logical_and)
        near, far = _DISTANCES_IF_NOISY if noise > 1 else _DISTANCES
        places = np.indices(whole[-1].shape, np.int32).reshape(2, -1)
        for level in reversed(range(levels)):
            side = 2**level
            distance = _distance(side * places, side, rim)
            usable, is_near = whole[level][*places], distance <= far * side
            may_touch = side <= _LARGEST_AT_SHORE and side**4 < noise
            if level and has_target and not may_touch:
                usable &= distance > near * side
            if (chosen := usable & is_near).any():
                found.append(Cells(fields, level, side * places[:, chosen].astype(int)))
            places = (2 * places[:, is_near & ~usable, None] + _QUARTERS).reshape(2, -1)
    return found


def _rim(pixels: np.ndarray) -> np.ndarray:
    """The places, [(y, x), pixel], of those that are set and have a neighbour that is not."""
    rim = pixels.copy()
    inner = pixels[:-2, 1:-1] & pixels[2:, 1:-1] & pixels[1:-1, :-2] & pixels[1:-1, 2:]
    rim[1:-1, 1:-1] &= ~inner
    return np.array(np.divmod(np.flatnonzero(rim), rim.shape[1]), np.int32)


def _distance(corners: np.ndarray, side: int, points: np.ndarray) -> np.ndarray:
    """From each square's nearest pixel to the nearest of the points."""
    offsets = points[:, None] - corners[..., None]
    y, x = np.maximum(np.maximum(-offsets, offsets - (side - 1)), 0)
    return np.sqrt(np.min(y * y + x * x, axis=1))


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
