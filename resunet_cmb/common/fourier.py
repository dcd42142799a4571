"""Transforms over the last two axes, as `scipy.fft` defines them. ducc0's are a third faster."""

import ducc0
import numpy as np

_AXES, _OVER_SIZE = (-2, -1), 2


def rfft2(maps: np.ndarray) -> np.ndarray:
    return ducc0.fft.r2c(maps, _AXES)


def irfft2(modes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    modes = modes.astype(np.result_type(modes, np.complex64), copy=False)
    return ducc0.fft.c2r(modes, _AXES, shape[1], forward=False, inorm=_OVER_SIZE)


def padded_rfft2(corner: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """`rfft2` of maps of `shape` that are 0 outside a corner. Their empty rows cost nothing."""
    *leading, ny, nx = corner.shape
    rows = np.zeros((*leading, ny, shape[1]), corner.dtype)
    rows[..., :nx] = corner
    modes = np.zeros((*leading, shape[0], shape[1] // 2 + 1), np.result_type(corner, 1j))
    ducc0.fft.r2c(rows, (-1,), out=modes[..., :ny, :])
    return ducc0.fft.c2c(modes, (-2,), out=modes)


def cropped_irfft2(
    modes: np.ndarray, shape: tuple[int, int], corner: tuple[int, ...]
) -> np.ndarray:
    """A corner of `irfft2`. It overwrites `modes`."""
    ducc0.fft.c2c(modes, (-2,), forward=False, inorm=_OVER_SIZE, out=modes)
    rows = modes[..., : corner[0], :]
    return ducc0.fft.c2r(rows, (-1,), shape[1], forward=False, inorm=_OVER_SIZE)[..., : corner[1]]


def fft2(maps: np.ndarray) -> np.ndarray:
    return ducc0.fft.c2c(maps, _AXES)


def ifft2(modes: np.ndarray) -> np.ndarray:
    return ducc0.fft.c2c(modes, _AXES, forward=False, inorm=_OVER_SIZE)
