"""The fixed layers round a U-Net: standardising, tiling, and a first rough fill."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from resunet_cmb.common.geometry import lattice_of
from skyreconnet.network.strips import pixel_places, tile_pixels

_PYRAMID_LEVELS, _SWEEPS = 5, 2  # of the rough fill, and its rounds of averaging on each

register = keras.saving.register_keras_serializable(package="skyreconnet")


class GridLayer(keras.layers.Layer):
    """A layer for maps of one shape. Its tables follow from that, so they are not saved."""

    def __init__(self, map_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})  # also under mixed precision
        self.grid = lattice_of(tuple(map_shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "map_shape": list(self.grid.shape)}


@register
class Standardise(GridLayer):
    """Remove the trend and the scale of the seen pixels, and zero the others.

    Returns the standardised map, the seen pixels and the trend, each [n, size], and the scale.
    The scale takes the sign of the skewness, so that negating a map negates its fill.
    """

    def call(self, sky: Any, mask: Any) -> tuple[Any, Any, Any, Any]:
        trends = ops.convert_to_tensor(self.grid.trends().astype("float32"))
        known = ops.reshape(mask, (-1, self.grid.size)) > 0.5
        seen = ops.cast(known, "float32")
        sky = ops.where(known, ops.reshape(sky, (-1, self.grid.size)), 0.0)
        count = ops.sum(seen, axis=1, keepdims=True)
        overlaps = ops.einsum("np,ijp->nij", seen, trends[:, None] * trends) / count[:, None]
        inverse = ops.inv(overlaps + 1e-6 * ops.eye(trends.shape[0]))
        amplitudes = ops.einsum("nij,nj->ni", inverse, ops.matmul(sky, ops.transpose(trends)))
        trend = ops.matmul(amplitudes / count, trends)
        residual = seen * (sky - trend)
        peak = ops.max(ops.abs(residual), axis=1, keepdims=True) + 1e-30
        residual = residual / peak
        deviation = ops.sqrt(ops.sum(residual**2, axis=1, keepdims=True) / count + 1e-12)
        deviation *= ops.where(ops.sum(residual**3, axis=1, keepdims=True) < 0, -1.0, 1.0)
        return residual / deviation, seen, trend, deviation * peak


@register
class Restore(GridLayer):
    """Undo `Standardise`."""

    def call(self, maps: Any, trend: Any, scale: Any) -> Any:
        return ops.reshape(maps * scale + trend, (-1, *self.grid.shape))


@register
class KeepSeen(keras.layers.Layer):
    def call(self, filled: Any, sky: Any, mask: Any) -> Any:
        return ops.where(mask > 0.5, sky, filled)


class TileLayer(GridLayer):
    def __init__(self, map_shape: Sequence[int], halo: int, **kwargs: Any) -> None:
        super().__init__(map_shape, **kwargs)
        self.halo = halo

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "halo": self.halo}


@register
class ToTiles(TileLayer):
    """A list of maps [n, size] becomes the channels of [n × tiles, rows, columns, channels]."""

    def call(self, maps: list[Any]) -> Any:
        pixels = tile_pixels(self.grid, self.halo)
        tiles = ops.take(ops.stack(maps, axis=-1), pixels.ravel().astype(np.int32), axis=1)
        return ops.reshape(tiles, (-1, *pixels.shape[1:], len(maps)))


@register
class FromTiles(TileLayer):
    """Tiles of one channel, in the order of `ToTiles`, become maps [n, size]."""

    def call(self, tiles: Any) -> Any:
        flat = ops.reshape(tiles, (-1, tile_pixels(self.grid, self.halo).size))
        return ops.take(flat, pixel_places(self.grid, self.halo).astype(np.int32), axis=1)

    def compute_output_shape(self, tiles_shape: Any) -> Any:
        return None, self.grid.size


@register
class SplitStrips(keras.layers.Layer):
    """Give each of a sky's four strips a tensor of its own."""

    def call(self, tiles: Any) -> list[Any]:
        return ops.unstack(ops.reshape(tiles, (-1, 4, *tiles.shape[1:])), num=4, axis=1)

    def compute_output_shape(self, tiles_shape: Any) -> Any:
        return [(None, *tiles_shape[1:])] * 4


@register
class PyramidFill(keras.layers.Layer):
    """Diffuse the seen pixels of tiles (map, seen) into the holes, from coarse to fine."""

    def call(self, tiles: Any) -> Any:
        pyramid = [tiles]
        while len(pyramid) < _PYRAMID_LEVELS and not (
            pyramid[-1].shape[1] % 2 or pyramid[-1].shape[2] % 2
        ):
            pyramid.append(ops.average_pool(pyramid[-1], 2, strides=2))
        filled = None
        for level in reversed(pyramid):
            total, share = level[..., :1], level[..., 1:]
            if filled is None:
                filled = ops.zeros_like(total)
            else:
                filled = ops.repeat(ops.repeat(filled, 2, axis=1), 2, axis=2)
            for _ in range(_SWEEPS):
                filled = total + (1 - share) * _neighbourhood_mean(filled)
        return filled


def _neighbourhood_mean(tiles: Any) -> Any:
    padded = ops.pad(tiles[..., 0], [[0, 0], [1, 1], [1, 1]], mode="symmetric")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:])[..., None] / 9
