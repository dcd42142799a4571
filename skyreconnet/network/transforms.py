"""Nearly orthonormal harmonic transforms as matrix products, which Keras can differentiate.

Each works on maps in a layout of its own (`arrange`, `restore`), in which a value for each map
broadcasts as [n, 1]. Its coefficients are laid out for `gains`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.fft import dct
from scipy.special import sph_legendre_p_all

from resunet_cmb.common import ops
from resunet_cmb.common.geometry import Flat, Healpix, Lattice

Converter = Callable[[np.ndarray], Any]  # makes a table what the engine multiplies by

KNOTS = np.array([0, 0.02, 0.05, 0.1, 0.17, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.93, 1])
"""Where filters have a value of their own, as fractions of the highest wavenumber."""


class _Transform:
    def __init__(self, wavenumbers: np.ndarray, convert: Converter) -> None:
        hats = np.stack([np.interp(wavenumbers, KNOTS, row, 0, 0) for row in np.eye(len(KNOTS))])
        self.mode_shape = wavenumbers.shape
        self.hats = _table(convert, hats.reshape(len(KNOTS), -1))
        self.mode_counts = _table(convert, hats.reshape(len(KNOTS), -1).sum(axis=1) + 1e-3)

    def gains(self, at_knots: Any) -> Any:
        """Interpolate filters [n, knots] to every mode."""
        return ops.reshape(ops.matmul(at_knots, self.hats), (-1, *self.mode_shape))

    def mean_at_knots(self, per_mode: Any) -> Any:
        flat = ops.reshape(per_mode, (-1, self.hats.shape[1]))
        return ops.matmul(flat, ops.transpose(self.hats)) / self.mode_counts


class SphereTransform(_Transform):
    """Real spherical harmonics to ℓ = 3 Nside - 1, on maps [ring, hemisphere, n, pixel].

    Rings are padded to one length. Coefficients are [m, parity of ℓ - m, cos or sin, n, ℓ].
    """

    # Near the poles HEALPix aliases the highest ℓ, and YᵀY has eigenvalues up to 2 there.
    LARGEST_GAINS = np.interp(KNOTS, [0.6, 0.8], [1.05, 2.05])

    def __init__(self, sphere: Healpix, convert: Converter) -> None:
        nside, orders = sphere.nside, np.arange(sphere.lmax + 1)
        info = sphere.base.sht_info()
        # The polar rings differ in length. The others alternate between two phases.
        groups = [np.arange(nside - 1), *(np.arange(nside + k, 2 * nside, 2) for k in (-1, 0))]
        rings = np.concatenate(groups)
        self.group_ends = np.cumsum([len(group) for group in groups])[:-1].tolist()

        along = np.arange(4 * nside)
        lengths, starts = info["nphi"].astype(int), info["ringstart"].astype(int)
        pixels = starts[np.stack([rings, 4 * nside - 2 - rings], axis=1)][..., None] + along
        real = np.repeat(along < lengths[rings, None, None], 2, axis=1)
        real[rings == 2 * nside - 1, 1] = False  # the equator has no mirror image
        self.pixels = np.where(real, pixels, sphere.size).astype(np.int32)
        self.places = np.argsort(self.pixels.ravel())[: sphere.size].astype(np.int32)

        def waves(ring: np.integer, count: int) -> np.ndarray:
            length, m = lengths[ring], orders[:count]
            angles = np.outer(info["phi0"][ring] + 2 * np.pi * along / length, m)
            weights = np.where(m == 0, 1.0, 2.0)
            scale = np.sqrt(weights * sphere.pixel_area) * (along < length)[:, None]
            both = np.stack([np.cos(angles) * scale, np.sin(angles) * scale], axis=-1)
            return both.reshape(len(along), -1)

        # The polar rings are too short for the harmonics of the highest orders to reach them.
        self.polar_orders = 5 * nside // 2
        fourier = [np.stack([waves(ring, self.polar_orders) for ring in groups[0]])]
        fourier += [waves(group[0], len(orders)) for group in groups[1:]]
        self.fourier = [_table(convert, matrix) for matrix in fourier]

        m = orders[:, None, None]
        ell = m + np.arange(2)[:, None] + np.arange(0, len(orders), 2)
        table = sph_legendre_p_all(sphere.lmax, sphere.lmax, info["theta"][rings])[0]
        self.legendre = _table(
            convert, table[ell.clip(max=sphere.lmax), m] * (ell <= sphere.lmax)[..., None]
        )
        super().__init__(ell / sphere.lmax, convert)

    def arrange(self, maps: Any) -> Any:
        rings = ops.take(ops.pad(maps, [[0, 0], [0, 1]]), self.pixels, axis=1)
        return ops.transpose(rings, (1, 2, 0, 3))

    def restore(self, rings: Any) -> Any:
        flat = ops.reshape(ops.transpose(rings, (2, 0, 1, 3)), (-1, self.pixels.size))
        return ops.take(flat, self.places, axis=1)

    def analysis(self, rings: Any) -> Any:
        count, _, length = self.pixels.shape
        orders = self.legendre.shape[0]
        groups = ops.split(ops.reshape(_fold(rings), (count, -1, length)), self.group_ends)
        waves = [ops.matmul(*pair) for pair in zip(groups, self.fourier, strict=True)]
        waves[0] = ops.pad(waves[0], [[0, 0], [0, 0], [0, 2 * (orders - self.polar_orders)]])
        by_order = ops.reshape(ops.concatenate(waves), (count, 2, -1, orders, 2))
        by_order = ops.reshape(ops.transpose(by_order, (3, 1, 4, 2, 0)), (orders, 2, -1, count))
        modes = ops.matmul(by_order, ops.swapaxes(self.legendre, 2, 3))
        return ops.reshape(modes, (orders, 2, 2, -1, self.mode_shape[-1]))

    def synthesis(self, modes: Any) -> Any:
        count, _, length = self.pixels.shape
        orders = self.legendre.shape[0]
        by_order = ops.matmul(
            ops.reshape(modes, (orders, 2, -1, self.mode_shape[-1])), self.legendre
        )
        waves = ops.transpose(ops.reshape(by_order, (orders, 2, 2, -1, count)), (4, 1, 3, 0, 2))
        polar, *belt = ops.split(ops.reshape(waves, (count, -1, 2 * orders)), self.group_ends)
        parts = zip([polar[..., : 2 * self.polar_orders], *belt], self.fourier, strict=True)
        groups = [ops.matmul(part, ops.swapaxes(matrix, -1, -2)) for part, matrix in parts]
        return _fold(ops.reshape(ops.concatenate(groups), (count, 2, -1, length)))

    def gains(self, at_knots: Any) -> Any:
        return ops.transpose(super().gains(at_knots), (1, 2, 0, 3))[:, :, None]

    def power(self, modes: Any) -> Any:
        return self.mean_at_knots(ops.transpose(ops.mean(modes**2, axis=2), (2, 0, 1, 3)))


class PlaneTransform(_Transform):
    """The cosine transform, on maps [y, n, x] and with coefficients in the same layout."""

    LARGEST_GAINS = np.full(len(KNOTS), 1.05)

    def __init__(self, plane: Flat, convert: Converter) -> None:
        self.plane = plane
        self.rows, self.columns = (
            _table(convert, dct(np.eye(side), norm="ortho")) for side in plane.shape
        )
        ky, kx = (np.arange(side) / side for side in plane.shape)
        super().__init__(np.hypot(ky[:, None], kx) / np.sqrt(2), convert)

    def arrange(self, maps: Any) -> Any:
        return ops.transpose(ops.reshape(maps, (-1, *self.plane.shape)), (1, 0, 2))

    def restore(self, images: Any) -> Any:
        return ops.reshape(ops.transpose(images, (1, 0, 2)), (-1, self.plane.size))

    def analysis(self, images: Any) -> Any:
        return ops.einsum("yk,ynl->knl", self.rows, ops.matmul(images, self.columns))

    def synthesis(self, modes: Any) -> Any:
        return ops.einsum("ynl,xl->ynx", ops.einsum("yk,knl->ynl", self.rows, modes), self.columns)

    def gains(self, at_knots: Any) -> Any:
        return ops.transpose(super().gains(at_knots), (1, 0, 2))

    def power(self, modes: Any) -> Any:
        return self.mean_at_knots(ops.transpose(modes**2, (1, 0, 2)))


def transform_of(grid: Lattice, convert: Converter) -> SphereTransform | PlaneTransform:
    return (
        SphereTransform(grid, convert)
        if isinstance(grid, Healpix)
        else PlaneTransform(grid, convert)
    )


def _fold(rings: Any) -> Any:
    """Turn north and south into their sum and difference, or back."""
    north, south = ops.split(rings, 2, axis=1)
    return ops.concatenate([north + south, north - south], axis=1)


def _table(convert: Converter, array: np.ndarray) -> Any:
    # Denormal numbers, which Legendre functions reach near the poles, are slow to multiply.
    return convert(np.where(np.abs(array) < 1e-12, 0, array).astype("float32"))
