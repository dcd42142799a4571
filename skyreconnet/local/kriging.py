"""Filling one hole from the pixels about it.

With the covariance C = S + N of the `Evidence` d, and a fresh sky s and noise n,

    sample = s + n + S C⁻¹ (d - d[s + n]),      mean = S C⁻¹ d.

A large hole is filled in tiles from its shore inwards, each of which counts the earlier as seen.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
from scipy import linalg, ndimage

from resunet_cmb.common.geometry import ARCMIN, WcsImage
from skyreconnet.local.depth import Depth
from skyreconnet.local.evidence import Evidence
from skyreconnet.local.holes import (
    TILE,
    Box,
    Filled,
    Hole,
    middle_of,
    relative,
    rounded_steps,
    window_with_fills,
)
from skyreconnet.local.torus import ImageSpectra, torus

_LEVELS = (5, 7)  # the fewest and the most. The largest cells have a side of 2 to one less.
_REACH = 2  # of those cells, beyond the tile
_POLARIZED_REACH = 37 * ARCMIN  # with less, the E of a sample would leak into B at ℓ < 500
_MOST_REACH = 128  # pixels
_SEAM = 32  # pixels that at least part the two ends of a window on its torus
_NOISE_FLOOR = 1e-10  # of the signal's variance

Generators = Sequence[np.random.Generator | None]


def fill_hole(
    spectra: ImageSpectra,
    depth: Depth,
    hole: Hole,
    generators: Generators,
    earlier: Callable[[Box], list[Filled]],
) -> Filled:
    """Return a sample, or the mean, for each generator. `earlier` gives the fills in a region."""
    sky, image = depth.sky, depth.sky.geometry
    assert isinstance(image, WcsImage)
    levels, margins = _surroundings(image, hole)
    cell = 2 ** (levels - 1)
    region = _grown(hole.box, margins, cell)
    within = relative(hole.box, region)
    the_image = relative((slice(0, image.shape[0]), slice(0, image.shape[1])), region)
    values, known = window_with_fills(sky, region, earlier(region), len(generators))
    wanted = np.zeros_like(known)
    wanted[:, *within] = hole.pixels
    first_tile = tuple(slice(side.start, min(side.stop, side.start + TILE)) for side in hole.box)
    ny, nx = (_torus_side(side, cell) for side in _grown(first_tile, margins, cell))
    for tile in _tiles(wanted, known, within):
        box = _grown(tile, margins, cell)
        target = np.zeros_like(known[:, *box])
        target[:, *relative(tile, box)] = wanted[:, *tile]
        on_image = relative(box, the_image)
        middle = middle_of(target, on_image) if hole.is_wide else middle_of(hole.pixels, hole.box)
        signal = torus(spectra, (ny, nx), rounded_steps(image, *middle), levels)
        variance = depth.variance(on_image, signal.finest)
        variance += _NOISE_FLOOR * signal.variance[:, None, None]
        evidence = Evidence(signal, variance, target, known[:, *box], levels)
        _krige(values[..., *box], target, evidence, generators)
        known[:, *box] |= target
    field, y, x = np.nonzero(wanted)
    places = field * image.size + (y + region[0].start) * image.shape[1] + x + region[1].start
    return places, values[:, wanted]


def _surroundings(image: WcsImage, hole: Hole) -> tuple[int, tuple[int, ...]]:
    """The levels of cells, and the pixels that they reach along y and along x."""
    fewest, most = _LEVELS
    if hole.is_wide or len(hole.pixels) == 1:
        levels = most if hole.is_wide else fewest
        return levels, (_REACH << levels - 1,) * 2
    middle = ((side.start + side.stop) / 2 for side in hole.box)
    sides = np.linalg.norm(image.steps_at(*middle), axis=1)
    reach = np.clip(_POLARIZED_REACH / sides, _REACH << fewest - 1, _MOST_REACH)
    levels = 1 + round(math.log2(reach.min() / _REACH))
    cell = 2 ** (levels - 1)
    return levels, tuple(cell * math.ceil(pixels / cell) for pixels in reach)


def _torus_side(window: slice, cell: int) -> int:
    """One of few sizes, so that tiles and holes share their torus."""
    step = max(cell, _SEAM)
    return step * math.ceil((window.stop - window.start + _SEAM) / step)


def _krige(
    values: np.ndarray, target: np.ndarray, evidence: Evidence, generators: Generators
) -> None:
    """Fill the `target` pixels of each of `values`, [sample, fields, y, x], in place."""
    signal, of_t = evidence.signal, evidence.of_t
    # SciPy's factorisation would keep the other threads waiting.
    upper = np.linalg.cholesky(evidence.upper_covariance().T).T
    for maps, rng in zip(values, generators, strict=True):
        guess = np.zeros_like(evidence.variance)
        if rng is not None:
            guess = np.sqrt(evidence.variance) * rng.standard_normal(target.shape, np.float32)
            guess += signal.draw(rng, target.shape)
        rest = evidence.of(maps - guess)
        offset = rest[of_t].sum() / max(of_t.stop, 1)  # T may lie far from 0
        rest[of_t] -= offset
        guess[0] += offset
        weights = linalg.cho_solve((upper, False), rest, check_finite=False)
        maps[target] = guess[target] + signal.apply(evidence.spread(weights))[target]


def _tiles(wanted: np.ndarray, known: np.ndarray, box: Box) -> list[Box]:
    """The parts of the box that hold some of the hole, the nearest to its shore first."""
    starts = (range(side.start, side.stop, TILE) for side in box)
    tiles = [
        (slice(y, min(y + TILE, box[0].stop)), slice(x, min(x + TILE, box[1].stop)))
        for y, x in product(*starts)
    ]
    if len(tiles) == 1:
        return tiles
    distance = ndimage.distance_transform_edt(~known.all(axis=0))
    return sorted((t for t in tiles if wanted[:, *t].any()), key=lambda t: distance[t].mean())


def _grown(box: Sequence[slice], margins: tuple[int, ...], multiple: int) -> Box:
    sides = (multiple * math.ceil((s.stop - s.start) / multiple) for s in box)
    spans = zip(box, sides, margins, strict=True)
    y, x = (slice(s.start - margin, s.start + n + margin) for s, n, margin in spans)
    return y, x
