"""Filling one hole from the pixels about it.

The nearest pixels count one by one, and those further out as the means of ever larger squares,
so that a few hundred numbers d hold nearly all that the map knows of the hole. With their
covariance C = S + N, and a fresh sky s and noise n,

    sample = s + n + S C⁻¹ (d - d[s + n]),      mean = S C⁻¹ d.

A large hole is filled in tiles from its shore inwards, each of which counts the earlier as seen.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement, pairwise, product
from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage

from resunet_cmb.common.geometry import ARCMIN, WcsImage
from skyreconnet.gaussian.conditional import field_groups
from skyreconnet.local.depth import Depth
from skyreconnet.local.holes import Box, Hole, rounded_steps, window_of
from skyreconnet.local.torus import ImageSpectra, Torus, torus

_TILE = 64  # pixels on a side that are filled at once
_LEVELS = (5, 7)  # the fewest and the most. The largest cells have a side of 2 to one less.
_POLARIZED_REACH = 35 * ARCMIN  # with less, the E of a sample would leak into B at ℓ < 1000
_REACH = 2  # of those cells, beyond the tile
_NEAREST_IF_NOISY = 0.5  # where neighbours differ mostly by noise, larger cells lose nothing
_SMALL_CELL = 4  # pixels on the side of the largest cells that may come so near
_FARTHEST = 5  # of its own sides from the hole, beyond which a cell is left out
_TORUS_OVER_WINDOW = 1.2
_NOISE_FLOOR = 1e-10  # of the signal's variance

Generators = Sequence[np.random.Generator | None]


class _Cells(NamedTuple):
    """The squares of one size whose means are data, for T or for Q and U."""

    fields: slice
    level: int
    corners: np.ndarray  # [(y, x), cell], in the window

    def means(self, pyramid: list[np.ndarray]) -> np.ndarray:
        """From the `_pyramid` of [fields, y, x] to these fields' cells, in one row."""
        y, x = self.corners >> self.level
        return pyramid[self.level][self.fields, y, x].ravel()

    def spread(self, values: np.ndarray, maps: np.ndarray) -> None:
        """The transpose of `means`, written into `maps`."""
        side = 2**self.level
        y, x = self.corners[..., None] + np.indices((side, side)).reshape(2, 1, -1)
        maps[self.fields][:, y, x] = values.reshape(-1, len(y), 1) / side**2


def fill_hole(
    spectra: ImageSpectra, depth: Depth, hole: Hole, generators: Generators
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hole's places in [fields, size], and a sample, or the mean, for each generator."""
    sky, image = depth.sky, depth.sky.geometry
    assert isinstance(image, WcsImage)
    levels = _levels(image, hole)
    cell = 2 ** (levels - 1)
    region = _grown(hole.box, _REACH * cell, cell)
    within = _relative(hole.box, region)
    known = window_of(sky.seen.reshape(-1, *image.shape), region)
    values = np.array([window_of(sky.values.reshape(-1, *image.shape), region)] * len(generators))
    wanted = np.zeros_like(known)
    wanted[:, *within] = hole.pixels
    for tile in _tiles(wanted, known, within):
        box = _grown(tile, _REACH * cell, cell)
        target = np.zeros_like(known[:, *box])
        target[:, *_relative(tile, box)] = wanted[:, *tile]
        on_image = _relative(box, _relative((slice(0, 0), slice(0, 0)), region))
        middle = (
            side.start + at
            for side, at in zip(on_image, np.argwhere(target)[:, 1:].mean(0), strict=True)
        )
        ny, nx = (_TILE * math.ceil(_TORUS_OVER_WINDOW * n / _TILE) for n in target.shape[1:])
        signal = torus(spectra, (ny, nx), rounded_steps(image, *middle), levels)
        variance = (
            depth.variance(on_image, signal.finest) + _NOISE_FLOOR * signal.variance[:, None, None]
        )
        is_noisy = signal.roughness < np.min(variance, (1, 2))
        cells = _cells(known[:, *box], target, levels, np.where(is_noisy, _NEAREST_IF_NOISY, 1))
        _krige(values[..., *box], target, cells, signal, variance, generators)
        known[:, *box] |= target
    field, y, x = np.nonzero(wanted)
    places = field * image.size + (y + region[0].start) * image.shape[1] + x + region[1].start
    return places, values[:, wanted]


def _levels(image: WcsImage, hole: Hole) -> int:
    fewest, most = _LEVELS
    if hole.is_wide or len(hole.pixels) == 1:
        return most if hole.is_wide else fewest
    widest_cell = _POLARIZED_REACH / _REACH / min(image.pixel_sides)
    return int(np.clip(1 + round(math.log2(widest_cell)), fewest, most))


def _krige(
    values: np.ndarray,
    target: np.ndarray,
    cells: list[_Cells],
    signal: Torus,
    variance: np.ndarray,
    generators: Generators,
) -> None:
    """Fill the `target` pixels of each of `values`, [sample, fields, y, x], in place."""
    ends = np.cumsum([0, *((c.fields.stop - c.fields.start) * c.corners.shape[1] for c in cells)])
    rows = [slice(start, stop) for start, stop in pairwise(ends)]
    covariance = np.zeros((ends[-1], ends[-1]))
    for (first, own), (second, other) in combinations_with_replacement(
        zip(cells, rows, strict=True), 2
    ):
        offsets = first.corners[:, :, None] - second.corners[:, None]
        block = signal.between((first.fields, second.fields), (first.level, second.level), offsets)
        covariance[own, other] = block.swapaxes(1, 2).reshape(own.stop - own.start, -1)
    levels = 1 + max(c.level for c in cells)
    of_noise = _pyramid(variance, levels, np.add, 1 / 16)
    noise = np.concatenate([c.means(of_noise) for c in cells])
    covariance[np.diag_indices_from(covariance)] += noise + np.finfo(float).tiny
    # SciPy's factorisation would keep the other threads waiting.
    upper = np.linalg.cholesky(covariance.T).T
    ny, nx = target.shape[1:]
    of_t = slice(
        max((row.stop for c, row in zip(cells, rows, strict=True) if not c.fields.start), default=0)
    )
    for maps, rng in zip(values, generators, strict=True):
        guess, fresh = np.zeros(target.shape), np.zeros(len(noise))
        if rng is not None:
            guess = signal.draw(rng)[:, :ny, :nx]
            guess[target] += np.sqrt(variance[target]) * rng.standard_normal(target.sum())
            fresh = np.sqrt(noise) * rng.standard_normal(len(noise))
        pyramid = _pyramid(maps - guess, levels, np.add, 1 / 4)
        rest = np.concatenate([c.means(pyramid) for c in cells]) - fresh
        offset = rest[of_t].sum() / max(of_t.stop, 1)  # T may lie far from 0
        rest[of_t] -= offset
        guess[0] += offset
        weights = linalg.cho_solve((upper, False), rest, check_finite=False)
        spread = np.zeros((len(maps), *signal.shape))
        for squares, row in zip(cells, rows, strict=True):
            squares.spread(weights[row], spread)
        maps[target] = guess[target] + signal.apply(spread)[:, :ny, :nx][target]


def _cells(known: np.ndarray, target: np.ndarray, levels: int, gaps: np.ndarray) -> list[_Cells]:
    """Cover the known pixels with squares, each as far from the target as it is wide.

    Small ones need only their field's share `gaps` of that.
    """
    if len(known) > 1 and all(np.array_equal(*maps[:2]) for maps in (known, target, gaps)):
        of_t = _cells(known[:1], target[:1], levels, gaps)
        return of_t + [cells._replace(fields=slice(1, 3)) for cells in of_t]
    found = []
    for fields in field_groups(len(known)):
        own = target[fields.start]
        distance = ndimage.distance_transform_edt(~(own if own.any() else target.any(axis=0)))
        nearest = _pyramid(distance, levels, np.minimum)
        whole = _pyramid(known[fields.start], levels, np.logical_and)
        covered = np.zeros_like(whole[-1])
        for level in reversed(range(levels)):
            side, usable = 2**level, whole[level] & ~covered
            if level and own.any():
                usable &= nearest[level] > side * (gaps[fields.start] if side <= _SMALL_CELL else 1)
            if (
                corners := np.argwhere(usable & (nearest[level] <= _FARTHEST * side)).T * side
            ).size:
                found.append(_Cells(fields, level, corners))
            covered = (covered | usable).repeat(2, 0).repeat(2, 1)
    return found


def _pyramid(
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


def _tiles(wanted: np.ndarray, known: np.ndarray, box: Box) -> list[Box]:
    """The parts of the box that hold some of the hole, the nearest to its shore first."""
    starts = (range(side.start, side.stop, _TILE) for side in box)
    tiles = [
        (slice(y, min(y + _TILE, box[0].stop)), slice(x, min(x + _TILE, box[1].stop)))
        for y, x in product(*starts)
    ]
    if len(tiles) == 1:
        return tiles
    distance = ndimage.distance_transform_edt(~known.all(axis=0))
    return sorted((t for t in tiles if wanted[:, *t].any()), key=lambda t: distance[t].mean())


def _grown(box: Box, margin: int, multiple: int) -> Box:
    y, x = (
        slice(
            s.start - margin, s.start + margin + multiple * math.ceil((s.stop - s.start) / multiple)
        )
        for s in box
    )
    return y, x


def _relative(box: Box, origin: Box) -> Box:
    y, x = (slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, origin, strict=True))
    return y, x
