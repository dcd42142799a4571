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

import numpy as np
from scipy import linalg, ndimage

from resunet_cmb.common.geometry import ARCMIN, WcsImage
from skyreconnet.local.cells import Cells, cells_about, pyramid
from skyreconnet.local.depth import Depth
from skyreconnet.local.holes import Box, Hole, rounded_steps, window_of
from skyreconnet.local.torus import ImageSpectra, Torus, torus

_TILE = 64  # pixels on a side that are filled at once
_LEVELS = (5, 7)  # the fewest and the most. The largest cells have a side of 2 to one less.
_POLARIZED_REACH = 35 * ARCMIN  # with less, the E of a sample would leak into B at ℓ < 1000
_REACH = 2  # of those cells, beyond the tile
_TORUS_OVER_WINDOW = 1.2
_NOISE_FLOOR = 1e-10  # of the signal's variance

Generators = Sequence[np.random.Generator | None]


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
    the_image = _relative((slice(0, image.shape[0]), slice(0, image.shape[1])), region)
    known = window_of(sky.seen.reshape(-1, *image.shape), region)
    values = np.array([window_of(sky.values.reshape(-1, *image.shape), region)] * len(generators))
    wanted = np.zeros_like(known)
    wanted[:, *within] = hole.pixels
    for tile in _tiles(wanted, known, within):
        box = _grown(tile, _REACH * cell, cell)
        target = np.zeros_like(known[:, *box])
        target[:, *_relative(tile, box)] = wanted[:, *tile]
        on_image = _relative(box, the_image)
        middle = np.argwhere(target)[:, 1:].mean(0) + [side.start for side in on_image]
        ny, nx = (_TILE * math.ceil(_TORUS_OVER_WINDOW * n / _TILE) for n in target.shape[1:])
        signal = torus(spectra, (ny, nx), rounded_steps(image, *middle), levels)
        variance = depth.variance(on_image, signal.finest)
        variance += _NOISE_FLOOR * signal.variance[:, None, None]
        is_noisy = signal.roughness < np.min(variance, (1, 2))
        cells = cells_about(target, known[:, *box], levels, is_noisy)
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
    cells: list[Cells],
    signal: Torus,
    variance: np.ndarray,
    generators: Generators,
) -> None:
    """Fill the `target` pixels of each of `values`, [sample, fields, y, x], in place."""
    ends = np.cumsum([0, *(squares.size for squares in cells)])
    rows = [slice(start, stop) for start, stop in pairwise(ends)]
    covariance = _upper_covariance(signal, cells, rows)
    levels = 1 + max(c.level for c in cells)
    of_noise = pyramid(variance, levels, np.add, 1 / 16)
    noise = np.concatenate([c.means(of_noise) for c in cells])
    covariance[np.diag_indices_from(covariance)] += noise + np.finfo(float).tiny
    # SciPy's factorisation would keep the other threads waiting.
    upper = np.linalg.cholesky(covariance.T).T
    ny, nx = target.shape[1:]
    of_t = slice(sum(squares.size for squares in cells if squares.fields.start == 0))
    for maps, rng in zip(values, generators, strict=True):
        guess, fresh = np.zeros(target.shape), np.zeros(len(noise))
        if rng is not None:
            guess = signal.draw(rng)[:, :ny, :nx]
            guess[target] += np.sqrt(variance[target]) * rng.standard_normal(target.sum())
            fresh = np.sqrt(noise) * rng.standard_normal(len(noise))
        of_rest = pyramid(maps - guess, levels, np.add, 1 / 4)
        rest = np.concatenate([c.means(of_rest) for c in cells]) - fresh
        offset = rest[of_t].sum() / max(of_t.stop, 1)  # T may lie far from 0
        rest[of_t] -= offset
        guess[0] += offset
        weights = linalg.cho_solve((upper, False), rest, check_finite=False)
        spread = np.zeros((len(maps), *signal.shape))
        for squares, row in zip(cells, rows, strict=True):
            squares.spread(weights[row], spread)
        maps[target] = guess[target] + signal.apply(spread)[:, :ny, :nx][target]


def _upper_covariance(signal: Torus, cells: list[Cells], rows: list[slice]) -> np.ndarray:
    covariance = np.zeros((rows[-1].stop, rows[-1].stop))
    pairs = combinations_with_replacement(zip(cells, rows, strict=True), 2)
    for (first, own), (second, other) in pairs:
        offsets = first.corners[:, :, None] - second.corners[:, None]
        block = signal.between((first.fields, second.fields), (first.level, second.level), offsets)
        covariance[own, other] = np.block(block)
    return covariance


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
    sides = (multiple * math.ceil((s.stop - s.start) / multiple) for s in box)
    y, x = (slice(s.start - margin, s.start + n + margin) for s, n in zip(box, sides, strict=True))
    return y, x


def _relative(box: Box, origin: Box) -> Box:
    y, x = (slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, origin, strict=True))
    return y, x
