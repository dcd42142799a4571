"""Transforms and interpolation of real maps [batch, y, x] in `keras.ops`.

Modes are kept in the Hartley form, Re F - Im F. It is real, it is its own inverse, and one complex
FFT gives it for two maps at once. An even filter multiplies it as usual, and a derivative
multiplies it by -k and mirrors it through the origin.
"""

import math
from typing import Any

import numpy as np
from keras import ops

from resunet_cmb.common.geometry import Flat

Tensor = Any
MAX_SHIFT = 10  # pixels; lensing reaches about 4


def hartley(first: Tensor, second: Tensor, mirrored: bool = False) -> tuple[Tensor, Tensor]:
    """Return the unitary Hartley transforms of two maps, or their mirror images."""
    scale = 0.5 / math.sqrt(first.shape[-2] * first.shape[-1])
    real, imaginary = ops.fft2((first, second))
    minus, plus = (real - imaginary) * scale, (real + imaginary) * scale
    if mirrored:
        return _mirror(minus) + plus, _mirror(plus) - minus
    return minus + _mirror(plus), plus - _mirror(minus)


def _mirror(maps: Tensor) -> Tensor:
    maps = ops.concatenate([maps[:, :1], ops.flip(maps[:, 1:], 1)], 1)
    return ops.concatenate([maps[:, :, :1], ops.flip(maps[:, :, 1:], 2)], 2)


def turn(first: Tensor, second: Tensor, cosine: Tensor, sine: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply first + i second by cosine + i sine."""
    return first * cosine - second * sine, first * sine + second * cosine


def map_sum(maps: Tensor) -> Tensor:
    return ops.sum(maps, axis=(1, 2), keepdims=True)


class Interpolator:
    """Reads periodic maps between their pixels, by a B-spline on a grid twice as fine.

    The maps are refined once, so that each reading needs only (order + 1)² points.
    """

    def __init__(self, modes: list[tuple[Tensor, Tensor]], channels: int, order: int) -> None:
        """`modes` holds pairs of Hartley transforms, of which the first `channels` are read."""
        ny, nx = modes[0][0].shape[1:]
        self.order, self.margin = order, 2 * MAX_SHIFT + 2
        refine = _refinement((ny, nx), order)
        fine = [
            maps
            for pair in modes
            for maps in hartley(*(ops.tile(part, (1, 2, 2)) * refine for part in pair))
        ]
        table = ops.stack(fine[:channels], axis=-1)
        m = self.margin
        table = ops.concatenate([table[:, -m:], table, table[:, :m]], 1)
        table = ops.concatenate([table[:, :, -m:], table, table[:, :, :m]], 2)
        rows, self.columns = table.shape[1:3]
        self.table = ops.reshape(table, (-1, channels))
        y, x = 2 * np.indices((ny, nx), dtype=np.int32) + m
        first = ops.arange(ops.shape(table)[0], dtype="int32") * (rows * self.columns)
        self.home = first[:, None, None] + (y * self.columns + x)

    def __call__(self, dy: Tensor, dx: Tensor) -> list[Tensor]:
        """Return each map at (y + dy, x + dx), for shifts in pixels."""
        (y, y_weights), (x, x_weights) = self._taps(dy), self._taps(dx)
        corner = self.home + y * self.columns + x
        values = sum(
            ops.take(self.table, corner + (i * self.columns + j), axis=0) * (wy * wx)[..., None]
            for i, wy in enumerate(y_weights)
            for j, wx in enumerate(x_weights)
        )
        return list(ops.unstack(values, axis=-1))

    def _taps(self, shift: Tensor) -> tuple[Tensor, list[Tensor]]:
        position = 2 * ops.clip(shift, -MAX_SHIFT, MAX_SHIFT) - (self.order - 1) / 2
        start = ops.stop_gradient(ops.floor(position))
        t = position - start
        if self.order == 1:
            return ops.cast(start, "int32"), [1 - t, t]
        return ops.cast(start, "int32"), [(1 - t) * (1 - t) / 2, 0.5 + t * (1 - t), t * t / 2]


def _refinement(shape: tuple[int, int], order: int) -> np.ndarray:
    """Keeps the coarse grid's modes on the fine one, and undoes the spline's smoothing."""
    frequency = np.meshgrid(*(np.fft.fftfreq(2 * n) for n in shape), indexing="ij")
    kept = np.prod([(abs(f) < 0.25 - 1e-9) / np.sinc(f) ** (order + 1) for f in frequency], axis=0)
    return (2 * kept).astype(np.float32)


class FourierPlane:
    """A grid's constants in float32, with wavevectors in radians a pixel."""

    def __init__(self, grid: Flat) -> None:
        def constant(array: np.ndarray) -> Tensor:
            return ops.convert_to_tensor(array.astype(np.float32))

        self.grid = grid
        self.cosine, self.sine = constant(grid.spin.real), constant(grid.spin.imag)
        self.wavevector = [constant(k) for k in grid.wavevector * grid.resolved * grid.step]
        self.deflection_per_kappa = [constant(d) for d in grid.deflection_per_kappa]
        self.resolved = constant(grid.resolved)

    def to_eb(self, q: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """From Q and U maps to E and B modes."""
        return turn(*hartley(q, u), self.cosine, -self.sine)

    def to_qu(self, e: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """From E and B modes to Q and U maps."""
        return hartley(*turn(e, b, self.cosine, self.sine))

    def e_to_qu(self, e: Tensor, mirrored: bool = False) -> tuple[Tensor, Tensor]:
        return hartley(e * self.cosine, e * self.sine, mirrored)

    def deflection(self, kappa: Tensor) -> tuple[Tensor, Tensor]:
        """From κ modes to the maps of ∇φ in pixels, with φ = 2κ / ℓ(ℓ + 1)."""
        along_y, along_x = self.deflection_per_kappa
        return hartley(kappa * along_y, kappa * along_x, mirrored=True)

    def divergence(self, y: Tensor, x: Tensor, kernel: list[Tensor]) -> Tensor:
        """The modes of i kernel · (y, x), for two maps and an odd kernel."""
        y, x = hartley(y, x, mirrored=True)
        return -(kernel[0] * y + kernel[1] * x)
