"""The fixed steps round a U-Net: standardising, tiling, and a first rough fill."""

import numpy as np

from resunet_cmb.common import ops
from resunet_cmb.common.geometry import Lattice
from resunet_cmb.common.learning.saved_graph import doubled
from resunet_cmb.common.ops import Tensor
from skyreconnet.network.strips import pixel_places, tile_pixels

_PYRAMID_LEVELS, _SWEEPS = 5, 2  # of the rough fill, and its rounds of averaging on each


def standardise(grid: Lattice, sky: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """Remove the trend and the scale of the seen pixels, and zero the others.

    Returns the standardised map, the seen pixels and the trend, each [n, size], and the scale.
    The scale takes the sign of the skewness, so that negating a map negates its fill.
    """
    trends = grid.trends().astype("float32")
    known = ops.reshape(mask, (-1, grid.size)) > 0.5
    seen = ops.cast(known, "float32")
    sky = ops.where(known, ops.reshape(sky, (-1, grid.size)), 0.0)
    count = ops.sum(seen, axis=1, keepdims=True)
    overlaps = ops.einsum("np,ijp->nij", seen, trends[:, None] * trends) / count[:, None]
    inverse = ops.inv(overlaps + 1e-6 * np.eye(len(trends), dtype="float32"))
    amplitudes = ops.einsum("nij,nj->ni", inverse, ops.matmul(sky, trends.T))
    trend = ops.matmul(amplitudes / count, trends)
    residual = seen * (sky - trend)
    peak = ops.max(ops.abs(residual), axis=1, keepdims=True) + 1e-30
    residual = residual / peak
    deviation = ops.sqrt(ops.sum(residual**2, axis=1, keepdims=True) / count + 1e-12)
    deviation = ops.where(ops.sum(residual**3, axis=1, keepdims=True) < 0, -deviation, deviation)
    return residual / deviation, seen, trend, deviation * peak


def restore(grid: Lattice, maps: Tensor, trend: Tensor, scale: Tensor) -> Tensor:
    """Undo `standardise`."""
    return ops.reshape(maps * scale + trend, (-1, *grid.shape))


def keep_seen(filled: Tensor, sky: Tensor, mask: Tensor) -> Tensor:
    return ops.where(mask > 0.5, sky, filled)


def to_tiles(grid: Lattice, halo: int, maps: list[Tensor]) -> Tensor:
    """A list of maps [n, size] becomes the channels of [n × tiles, rows, columns, channels]."""
    pixels = tile_pixels(grid, halo)
    tiles = ops.take(ops.stack(maps, axis=-1), pixels.ravel().astype(np.int32), axis=1)
    return ops.reshape(tiles, (-1, *pixels.shape[1:], len(maps)))


def from_tiles(grid: Lattice, halo: int, tiles: Tensor) -> Tensor:
    """Tiles of one channel, in the order of `to_tiles`, become maps [n, size]."""
    flat = ops.reshape(tiles, (-1, tile_pixels(grid, halo).size))
    return ops.take(flat, pixel_places(grid, halo).astype(np.int32), axis=1)


def split_strips(tiles: Tensor) -> list[Tensor]:
    """Give each of a sky's four strips a tensor of its own."""
    return list(ops.unstack(ops.reshape(tiles, (-1, 4, *tiles.shape[1:])), axis=1))


def pyramid_fill(tiles: Tensor) -> Tensor:
    """Diffuse the seen pixels of tiles (map, seen) into the holes, from coarse to fine."""
    pyramid = [tiles]
    while len(pyramid) < _PYRAMID_LEVELS and not (
        pyramid[-1].shape[1] % 2 or pyramid[-1].shape[2] % 2
    ):
        pyramid.append(ops.average_pool(pyramid[-1], 2))
    filled = None
    for level in reversed(pyramid):
        total, share = level[..., :1], level[..., 1:]
        filled = ops.zeros_like(total) if filled is None else doubled(filled)
        for _ in range(_SWEEPS):
            filled = total + (1 - share) * _neighbourhood_mean(filled)
    return filled


def _neighbourhood_mean(tiles: Tensor) -> Tensor:
    padded = ops.pad(tiles[..., 0], [[0, 0], [1, 1], [1, 1]], mode="symmetric")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:])[..., None] / 9
