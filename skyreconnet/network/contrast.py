"""What the foreground network sees of a map: its structure, free of its level and its contrast."""

from typing import Any

import keras
from keras import ops

from skyreconnet.network.layers import register

_WINDOW = 13  # pixels, over which the roughness of the seen sky is averaged
_TILE_WEIGHT = 0.02  # of the tile's mean roughness, which holds deep inside a hole
_LEAST_ROUGHNESS = 1e-6  # in the logarithm, near the rounding of float32
_LARGEST = 6.0  # deviations, beyond which a channel is squashed
_ORDERS = 3


@register
class Contrast(keras.layers.Layer):
    """From ln(map) and its mask, each [n, y, x], make channels, and the unit of a correction.

    With H the map less its 3 × 3 blur, the channels hold the gradient, H, H² and H³ of the
    logarithm, and H³ of the map itself, which a beam keeps small. Each is divided by its own
    local deviation, and the logarithms of those deviations' ratios follow.
    """

    def call(self, logarithm: Any, mask: Any) -> tuple[Any, Any]:
        seen = mask[..., None]
        level = logarithm[..., None] - ops.mean(logarithm, axis=(1, 2))[:, None, None, None]
        padded = _padded(level)
        parts = [
            padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1],
            padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2],
        ]
        fine, linear = level, ops.exp(level)
        for _ in range(_ORDERS):
            fine, linear = fine - _blurred(fine), linear - _blurred(linear)
            parts.append(fine)
        parts.append(linear / _blurred(ops.exp(level)))
        stacked = ops.concatenate(parts, axis=-1)
        slope = (parts[0] ** 2 + parts[1] ** 2) / 2
        power = ops.concatenate([slope, slope, stacked[..., 2:] ** 2], axis=-1)
        deviations = ops.sqrt(_about(power * seen) / (_about(seen) + 1e-9)) + _LEAST_ROUGHNESS
        logs = ops.log(deviations[..., 1:])
        channels = [
            _LARGEST * ops.tanh(stacked / deviations / _LARGEST),
            logs[..., 1:] - logs[..., :-1] + 1,
            ops.tanh(5 * deviations[..., :1]),
            seen,
        ]
        return ops.concatenate(channels, axis=-1), deviations[..., 2:3]


@register
class Correct(keras.layers.Layer):
    def call(self, guess: Any, mask: Any, correction: Any, unit: Any) -> Any:
        return guess + (1 - mask) * (correction * unit)[..., 0]


def _padded(tiles: Any) -> Any:
    return ops.pad(tiles, [[0, 0], [1, 1], [1, 1], [0, 0]], mode="symmetric")


def _blurred(tiles: Any) -> Any:
    padded = _padded(tiles)
    rows = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + 2 * rows[:, :, 1:-1] + rows[:, :, 2:]) / 16


def _about(tiles: Any) -> Any:
    """The mean over a window about each pixel. The rim of a tile, which is mirrored, has no say."""
    inner = tiles[:, _ORDERS:-_ORDERS, _ORDERS:-_ORDERS]
    means = ops.pad(inner, [[0, 0], [_ORDERS] * 2, [_ORDERS] * 2, [0, 0]])
    for window in ((_WINDOW, 1), (1, _WINDOW)):
        means = ops.average_pool(means, window, strides=1, padding="same")
    return means + _TILE_WEIGHT * ops.mean(inner, axis=(1, 2), keepdims=True)
