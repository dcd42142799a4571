"""A stationary Gaussian sky on a small periodic grid of an image's own pixels.

Its T, Q and U have, on the mode with the wavevector ℓ at the angle φ from east to north,

    Q + iU = -(E + iB) exp(2iφ)      in the COSMO convention.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from resunet_cmb.common import fourier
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
        rows = [np.interp(ell, self.ell, row) for row in self.values.reshape(fields**2, -1)]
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
        self._root = _root(power, np.exp(2j * np.arctan2(north, east)))
        self._power = np.einsum("ikyx,jkyx->ijyx", self._root, self._root)
        correlation = fourier.irfft2(self._power, shape)
        self.variance = np.diagonal(correlation[..., 0, 0])
        nearest = np.minimum(correlation[..., 0, 1], correlation[..., 1, 0])
        self.roughness = 2 * (self.variance - np.diagonal(nearest))  # the mean square step
        self.finest = np.einsum("iiyx,yx->i", self._power, finest_response(shape)) / north.size
        self._between = _between_cells(correlation, levels)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return self._filter(self._root, rng.standard_normal((len(self._root), *self.shape)))

    def apply(self, maps: np.ndarray) -> np.ndarray:
        """Multiply by the covariance."""
        return self._filter(self._power, maps)

    def between(
        self, fields: tuple[slice, slice], levels: tuple[int, int], offsets: np.ndarray
    ) -> list[list[np.ndarray]]:
        """The covariance of the means of two square cells, [field][field][...].

        Their sides are 2 to the `levels`, and `offsets` [(y, x), ...] lead to the first one's
        corner from the second's, in pixels.
        """
        if levels[0] > levels[1]:
            levels, offsets = (levels[1], levels[0]), -offsets
        table = self._between[levels][fields]
        y, x = offsets >> levels[0]
        places = (y + (x < 0)) * table.shape[3] + x  # negative ones count from the end
        return [[pair.take(places) for pair in row] for row in table]

    def _filter(self, matrices: np.ndarray, maps: np.ndarray) -> np.ndarray:
        modes = fourier.rfft2(maps)
        product = matrices[:, 0] * modes[0]
        for field in range(1, len(modes)):
            product += matrices[:, field] * modes[field]
        return fourier.irfft2(product, self.shape)


torus = lru_cache(maxsize=2)(Torus)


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
        table = tables[0, coarse] = correlation
        for fine in range(1, coarse + 1):
            table = (table[..., ::2, :] + table[..., 1::2, :]) / 2
            table = tables[fine, coarse] = (table[..., ::2] + table[..., 1::2]) / 2
        for axis in (-2, -1):
            correlation = (correlation + np.roll(correlation, 2**coarse, axis)) / 2
    return tables
