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

from resunet_cmb.common.geometry import WcsImage
from skyreconnet.gaussian.conditional import field_groups
from skyreconnet.local.depth import Depth
from skyreconnet.local.holes import Box, Hole, binned, rounded_steps, window_of
from skyreconnet.local.torus import ImageSpectra, Torus, torus

_TILE = 64  # pixels on a side that are filled at once
_LEVELS, _LEVELS_IF_WIDE = 5, 7  # the largest cells have a side of 2 to one less than this
_REACH = 2  # of those cells, beyond the tile
_FARTHEST = 5  # of its own sides from the hole, beyond which a cell is left out
_TORUS_OVER_WINDOW = 1.3
_NOISE_FLOOR = 1e-10  # of the signal's variance

Generators = Sequence[np.random.Generator | None]


class _Cells(NamedTuple):
    """The squares of one size whose means are data, for T or for Q and U."""

    fields: slice
    level: int
    corners: np.ndarray  # [(y, x), cell], in the window

    def means(self, maps: np.ndarray) -> np.ndarray:
        """From [fields, y, x] to these fields' cells, in one row."""
        y, x = self.corners >> self.level
        return binned(maps[self.fields], self.level, np.mean)[:, y, x].ravel()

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
    levels = _LEVELS_IF_WIDE if hole.is_wide else _LEVELS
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
        cells = _cells(known[:, *box], target, levels)
        _krige(values[..., *box], target, cells, signal, variance, generators)
        known[:, *box] |= target
    field, y, x = np.nonzero(wanted)
    places = field * image.size + (y + region[0].start) * image.shape[1] + x + region[1].start
    return places, values[:, wanted]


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
    noise = np.concatenate([c.means(variance) / 4**c.level for c in cells])
    covariance[np.diag_indices_from(covariance)] += noise + np.finfo(float).tiny
    factor = linalg.cho_factor(covariance.T, lower=True, overwrite_a=True, check_finite=False)
    ny, nx = target.shape[1:]
    for maps, rng in zip(values, generators, strict=True):
        guess = np.zeros(target.shape)
        if rng is not None:
            guess = signal.draw(rng)[:, :ny, :nx] + np.sqrt(variance) * rng.standard_normal(
                guess.shape
            )
        of_t = [c.means(maps - guess) for c in cells if c.fields.start == 0]
        guess[0] += np.concatenate(of_t).mean() if of_t else 0
        rest = maps - guess
        weights = linalg.cho_solve(
            factor, np.concatenate([c.means(rest) for c in cells]), check_finite=False
        )
        spread = np.zeros((len(maps), *signal.shape))
        for squares, row in zip(cells, rows, strict=True):
            squares.spread(weights[row], spread)
        maps[target] = (guess + signal.apply(spread)[:, :ny, :nx])[target]


def _cells(known: np.ndarray, target: np.ndarray, levels: int) -> list[_Cells]:
    """Cover the known pixels with squares, each no nearer to the target than it is wide."""
    found = []
    for fields in field_groups(len(known)):
        own = target[fields.start]
        distance = ndimage.distance_transform_edt(~(own if own.any() else target.any(axis=0)))
        covered = np.zeros(own.shape, bool)
        for level in reversed(range(levels)):
            side, nearest = 2**level, binned(distance, level, np.min)
            usable = binned(known[fields.start] & ~covered, level, np.all)
            if level and own.any():
                usable &= nearest > side
            covered |= usable.repeat(side, 0).repeat(side, 1)
            if (corners := np.argwhere(usable & (nearest <= _FARTHEST * side)).T * side).size:
                found.append(_Cells(fields, level, corners))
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
