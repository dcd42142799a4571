"""Fourier transforms of pairs of real maps [batch, y, x], in the form that suits each engine."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import ducc0
import numpy as np

from resunet_cmb.common import ops
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.ops import Tensor
from resunet_cmb.estimators.guided.guide import table_index

Pair = tuple[Tensor, Tensor]
Several = Any  # a tuple with one tensor for each that was given
_AXES, _UNITARY = (1, 2), 1


def turn(first: Tensor, second: Tensor, cosine: Tensor, sine: Tensor) -> Pair:
    """Multiply first + i second by cosine + i sine."""
    real = sum_of_products((first, cosine), (second, sine), sign=-1)
    return real, sum_of_products((first, sine), (second, cosine))


def sum_of_products(*pairs: Pair, sign: int = 1) -> Tensor:
    """a b ± c d ± ..., summed in place if the engine can."""
    total = pairs[0][0] * pairs[0][1]
    for first, second in pairs[1:]:
        if sign > 0:
            total += first * second
        else:
            total -= first * second
    return total


def map_sum(maps: Tensor) -> Tensor:
    return ops.sum(maps, axis=(1, 2), keepdims=True)


class FourierPlane(ABC):
    """A grid's unitary transforms and its constants, with wavevectors in radians a pixel.

    An even filter multiplies modes as usual. An odd kernel k stands for i k, and the transform
    next to it must be told that it is `odd`.
    """

    def __init__(self, grid: Flat) -> None:
        self.grid = grid
        self.cosine, self.sine = self.even(grid.spin.real), self.even(grid.spin.imag)
        self._minus_sine = self.even(-grid.spin.imag)
        self.wavevector = [self._odd(k) for k in grid.wavevector * grid.resolved * grid.step]
        self.deflection_per_kappa = [self._odd(d) for d in grid.deflection_per_kappa]

    @abstractmethod
    def modes(self, *maps: Tensor, odd: bool = False) -> Several: ...

    @abstractmethod
    def maps(self, *modes: Tensor, odd: bool = False) -> Several: ...

    @abstractmethod
    def fine_maps(self, *modes: Tensor, order: int) -> Several:
        """The coefficients of B-splines through the maps, on a grid twice as fine."""

    @abstractmethod
    def even(self, values: np.ndarray) -> Tensor:
        """A filter that is given on the modes of `fft2`."""

    @abstractmethod
    def _odd(self, values: np.ndarray) -> Tensor: ...

    @abstractmethod
    def on_modes(self, table: Tensor) -> Tensor:
        """Filters from tables like the guide's, [..., ℓ]."""

    @abstractmethod
    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        """The sum over the pixels of the product of two maps, from their modes."""

    def to_eb(self, q: Tensor, u: Tensor) -> Pair:
        """From Q and U maps to E and B modes."""
        q, u = self.modes(q, u)
        return turn(q, u, self.cosine, self._minus_sine)

    def to_qu(self, e: Tensor, b: Tensor) -> Several:
        """From E and B modes to Q and U maps."""
        return self.maps(*turn(e, b, self.cosine, self.sine))

    def e_to_qu(self, e: Tensor, odd: bool = False) -> Several:
        return self.maps(e * self.cosine, e * self.sine, odd=odd)

    def deflection(self, kappa: Tensor) -> Several:
        """From κ modes to the maps of ∇φ in pixels, with φ = 2κ / ℓ(ℓ + 1)."""
        return self.maps(*(kappa * kernel for kernel in self.deflection_per_kappa), odd=True)

    def divergence(self, y: Tensor, x: Tensor, kernel: list[Tensor]) -> Tensor:
        """The modes of i kernel · (y, x), for two maps and an odd kernel."""
        return sum_of_products(*zip(self.modes(y, x, odd=True), kernel, strict=True))


class HalfPlane(FourierPlane):
    """For NumPy: the complex modes of `rfft2`."""

    def __init__(self, grid: Flat) -> None:
        super().__init__(grid)
        self._index = table_index(grid)[grid.half].astype(np.intp)
        columns = np.arange(self._index.shape[1])
        self.copies = np.where(2 * columns % grid.shape[1], 2, 1).astype(np.float32)

    def modes(self, *maps: np.ndarray, odd: bool = False) -> Several:
        return tuple(ducc0.fft.r2c(one, _AXES, inorm=_UNITARY) for one in maps)

    def maps(self, *modes: np.ndarray, odd: bool = False) -> Several:
        nx = self.grid.shape[1]
        return tuple(ducc0.fft.c2r(one, _AXES, nx, False, _UNITARY) for one in modes)

    def fine_maps(self, *modes: np.ndarray, order: int) -> Several:
        ny, nx = self.grid.shape
        rows, columns = (ny + 1) // 2, (nx + 1) // 2
        along_y, along_x = (_refinement(n, order) / np.float32(math.sqrt(n)) for n in (ny, nx))
        found = []
        for one in modes:
            fine = np.zeros((len(one), 2 * ny, nx + 1), np.complex64)
            held = fine[..., :columns]  # the other columns stay empty, and need no transform
            for part in (np.s_[:rows], np.s_[1 - rows :]):
                held[:, part] = one[:, part, :columns] * np.outer(along_y[part], along_x[:columns])
            ducc0.fft.c2c(held, (1,), False, out=held)
            found.append(ducc0.fft.c2r(fine, (2,), 2 * nx, False))
        return tuple(found)

    def even(self, values: np.ndarray) -> np.ndarray:
        # NumPy multiplies two complex arrays faster than a real and a complex one.
        return values[self.grid.half].astype(np.complex64)

    def _odd(self, values: np.ndarray) -> np.ndarray:
        return self.even(1j * values)

    def on_modes(self, table: np.ndarray) -> np.ndarray:
        return table.astype(np.complex64).take(self._index, axis=-1, mode="clip")

    def dot(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return map_sum((first * second.conj()).real * self.copies)


class HartleyPlane(FourierPlane):
    """For Keras, which has no real transform in two dimensions: the modes Re F - Im F.

    They are real, the transform is its own inverse, and one complex FFT gives it for two maps. A
    derivative multiplies them by k and mirrors them through the origin.
    """

    def modes(self, *maps: Tensor, odd: bool = False) -> Several:
        return tuple(-one if odd else one for one in self.maps(*maps, odd=odd))

    def maps(self, *modes: Tensor, odd: bool = False) -> Several:
        pairs = zip(modes[::2], (*modes[1::2], modes[-1]), strict=False)
        return tuple(one for pair in pairs for one in hartley(*pair, odd))[: len(modes)]

    def fine_maps(self, *modes: Tensor, order: int) -> Several:
        refine = 2 * np.outer(*(_refinement(n, order) for n in self.grid.shape))
        return self.maps(*(ops.tile(one, (1, 2, 2)) * refine for one in modes))

    def even(self, values: np.ndarray) -> Tensor:
        import keras

        return keras.ops.convert_to_tensor(values.astype(np.float32))

    _odd = even

    def on_modes(self, table: Tensor) -> Tensor:
        return ops.take(table, table_index(self.grid), axis=-1)

    def dot(self, first: Tensor, second: Tensor) -> Tensor:
        return map_sum(first * second)


def plane_of(maps: Tensor, pixel: float) -> FourierPlane:
    """That of maps [batch, y, x, ...]."""
    grid = Flat(tuple(maps.shape[1:3]), pixel)
    return _half_plane(grid) if ops.is_numpy(maps) else HartleyPlane(grid)


_half_plane = lru_cache(maxsize=4)(HalfPlane)


def hartley(first: Tensor, second: Tensor, mirrored: bool = False) -> Pair:
    """Return the unitary Hartley transforms of two Keras maps, or their mirror images."""
    scale = 0.5 / math.sqrt(first.shape[-2] * first.shape[-1])
    real, imaginary = ops.fft2((first, second))
    minus, plus = (real - imaginary) * scale, (real + imaginary) * scale
    if mirrored:
        return _mirror(minus) + plus, _mirror(plus) - minus
    return minus + _mirror(plus), plus - _mirror(minus)


def _mirror(maps: Tensor) -> Tensor:
    maps = ops.concatenate([maps[:, :1], ops.flip(maps[:, 1:], 1)], 1)
    return ops.concatenate([maps[:, :, :1], ops.flip(maps[:, :, 1:], 2)], 2)


def _refinement(side: int, order: int) -> np.ndarray:
    """Along one axis of the fine grid: keeps the coarse modes, and undoes the spline's blur."""
    frequency = np.fft.fftfreq(2 * side)
    return ((abs(frequency) < 0.25 - 1e-9) / np.sinc(frequency) ** (order + 1)).astype(np.float32)
