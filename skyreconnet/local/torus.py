"""A stationary Gaussian sky on a small periodic grid of an image's own pixels.

Its T, Q and U have, on the mode with the wavevector ℓ at the angle φ from east to north,

    Q + iU = -(E + iB) exp(2iφ)      in the COSMO convention.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations_with_replacement, product

import numpy as np

from resunet_cmb.common import fourier
from skyreconnet.local.cells import Cells, pyramid
from skyreconnet.local.depth import finest_response

_FREE_OFFSET = 10.0  # the variance of T's mean, over that of its other modes
_TAIL_SLOPE = -4.0  # of an estimated spectrum, in the corners of the Fourier plane


@dataclass(frozen=True, eq=False)
class ImageSpectra:
    """Of the signal with its beam, [fields, fields, ℓ] over T or T, E, B."""

    values: np.ndarray
    ell: np.ndarray
    has_pixel_window: bool = False  # which is yet to be applied
    is_stated: bool = True

    def at(self, ell: np.ndarray) -> np.ndarray:
        fields = len(self.values)
        rows = [
            np.interp(ell, self.ell, row) if row.any() else 0 * ell
            for row in self.values.reshape(fields**2, -1)
        ]
        beyond = np.maximum(ell / self.ell[-1], 1)
        tail = beyond == 1 if self.is_stated else beyond**_TAIL_SLOPE
        return np.reshape(rows, (fields, fields, *ell.shape)) * tail


class Torus:
    """`steps` are the four numbers of `steps_at`. Maps are [..., fields, y, x]."""

    def __init__(
        self, spectra: ImageSpectra, shape: tuple[int, int], steps: tuple[float, ...], levels: int
    ) -> None:
        self.shape, matrix = shape, np.reshape(steps, (2, 2))
        turns = np.array(
            np.meshgrid(np.fft.fftfreq(shape[0]), np.fft.rfftfreq(shape[1]), indexing="ij")
        )
        north, east = np.tensordot(np.linalg.inv(matrix), 2 * np.pi * turns, 1)
        area = abs(np.linalg.det(matrix))
        power = spectra.at(np.hypot(north, east)) / area
        power *= (abs(turns) < 0.5).all(axis=0)  # a Nyquist mode has no one direction
        if spectra.has_pixel_window:
            power *= np.sinc(turns).prod(axis=0) ** 2
        # The uniform mode stands for all that are longer than the torus.
        longest = np.sqrt(4 * np.pi / (area * np.prod(shape)) * np.linspace(0.01, 1, 50))
        uniform = np.diagonal(spectra.at(longest).mean(axis=-1)).copy() / area
        uniform[0] += _FREE_OFFSET * 2 * power[0, 0].sum()
        uniform[1:] = uniform[1:].sum() / 2
        power[..., 0, 0] = np.diag(uniform)
        root = _root(power, np.exp(2j * np.arctan2(north, east)))
        power = np.einsum("ikyx,jkyx->ijyx", root, root)
        root *= np.sqrt(np.prod(shape) / 2)
        root[..., 0] *= np.sqrt(2)  # `irfft2` keeps only the Hermitian half of this column
        self._root = root.astype(np.float32).repeat(2, -1)
        self._power = cache(lambda precision: power.astype(precision).repeat(2, -1))
        self.finest = np.einsum("iiyx,yx->i", power, finest_response(shape)) / north.size
        self._between = {
            pair: _between_cells(fourier.irfft2(power[pair], shape), levels)
            for pair in combinations_with_replacement(range(len(power)), 2)
        }
        near = np.array([self._between[i, i][0, 0][:2, :2] for i in range(len(power))])
        self.variance = near[:, 0, 0]
        nearest = np.minimum(near[:, 0, 1], near[:, 1, 0])
        self.roughness = 2 * (self.variance - nearest)  # the mean square step

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """A sky, in the corner that has this shape."""
        white = rng.standard_normal(self._root.shape[1:], np.float32).view(np.complex64)
        return self._maps(_product(self._root, white), shape)

    def apply(self, maps: np.ndarray, first: int = 0) -> np.ndarray:
        """Multiply by the covariance. `maps` fill a corner, and hold the fields from `first` on."""
        power = self._power(maps.dtype)[:, first:]
        return self._maps(_product(power, self._modes(maps)), maps.shape)

    def matched_filters(self, pattern: np.ndarray, variance: float) -> np.ndarray:
        """(S + N)⁻¹ of `pattern` [y, x] in Q alone, and in U alone, [2, (Q, U), y, x].

        The noise is taken as even, with this variance. The scale is arbitrary.
        """
        (qq, qu), (_, uu) = self._power(pattern.dtype)[1:, 1:, :, ::2] / variance
        qq, uu = qq + 1, uu + 1
        modes = self._modes(pattern) * (1 / np.maximum(qq * uu - qu**2, 1))
        return self._maps(np.array([uu, -qu, qq]) * modes, pattern.shape)[[[0, 1], [1, 2]]]

    def between(self, first: Cells, second: Cells, out: np.ndarray) -> None:
        """Write the covariance of the `means` of two sets of cells into `out`."""
        fine, coarse = sorted([first.level, second.level])
        sign = 1 if first.level == fine else -1
        (y, x), (other_y, other_x) = (sign * (own.corners >> fine) for own in (first, second))
        width = self.shape[1] >> fine
        places = (y * width + x)[:, None] - (other_y * width + other_x)
        np.add(places, width, out=places, where=x[:, None] < other_x)  # each row wraps around
        for (i, rows), (j, columns) in product(first.rows, second.rows):
            out[rows, columns] = self._between[min(i, j), max(i, j)][fine, coarse].take(places)

    def _modes(self, corner: np.ndarray) -> np.ndarray:
        return fourier.padded_rfft2(corner, self.shape)

    def _maps(self, modes: np.ndarray, corner: tuple[int, ...]) -> np.ndarray:
        return fourier.cropped_irfft2(modes, self.shape, corner[-2:])


torus = lru_cache(maxsize=2)(Torus)


def _product(matrices: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """The real `matrices` hold each entry twice, for the two parts of a mode. That is faster."""
    return np.einsum("ijyx,jyx->iyx", matrices, modes.view(matrices.dtype)).view(modes.dtype)


def _root(power: np.ndarray, spin: np.ndarray) -> np.ndarray:
    """R with R Rᵀ the power of T, Q and U on each mode, from that of T, E and B."""
    t = np.sqrt(power[0, 0])
    if len(power) == 1:
        return t[None, None]
    shared = np.divide(power[0, 1], t, out=np.zeros_like(t), where=t > 0)
    e, b = np.sqrt((power[1, 1] - shared**2).clip(0)), np.sqrt(power[2, 2])
    cosine, sine = -spin.real, -spin.imag
    return np.array(
        [
            [t, 0 * t, 0 * t],
            [cosine * shared, cosine * e, -sine * b],
            [sine * shared, sine * e, cosine * b],
        ]
    )


def _between_cells(correlation: np.ndarray, levels: int) -> dict[tuple[int, int], np.ndarray]:
    """For each pair of levels, the covariance at offsets that are multiples of the finer cell."""
    tables = {}
    for coarse in range(levels):
        for fine, table in enumerate(pyramid(correlation, coarse + 1, np.add, 1 / 4)):
            tables[fine, coarse] = table
        if coarse + 1 < levels:
            for axis in (-2, -1):
                shifted = np.roll(correlation, 2**coarse, axis)
                correlation = np.add(correlation, shifted, out=shifted)
            correlation /= 4
    return tables
