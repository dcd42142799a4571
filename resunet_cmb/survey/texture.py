"""How the splits' noise depends on direction and place, and drawing more noise like it.

The power of its whitened E and B is P(ℓ) m(x, ℓ). P has nearly the piece's own resolution in ℓ,
since broadened stripes would add to the noise bias of κ. The modulation m is a covariance of E and
B on the modes of overlapping cells, each with a window w, so that Σ w² = 1 in every pixel.
"""

import hashlib
from functools import cached_property
from itertools import product

import numpy as np
from scipy import ndimage

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import eb_to_qu, filter_maps, qu_to_eb
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import pure_modes
from resunet_cmb.survey.split_noise import colour, mode_power, whitened

_FINE_BLUR = 1.2  # of P, in the piece's modes
_HOP = 32  # pixels between cells, each twice as wide
_CELL_BLUR, _MODE_BLUR = 0.4, 0.7  # of m, in cells and in their modes
_SINE = np.sin(np.pi * (np.arange(2 * _HOP, dtype=np.float32) + 0.5) / (2 * _HOP))
_WINDOW = np.outer(_SINE, _SINE)


class Texture:
    def __init__(self, patch: Patch, differences: np.ndarray) -> None:
        """`differences` are as in `split_noise`, and `patch` has their spectrum and depth."""
        grid, taper = patch.grid, pure_modes(patch).taper
        q, u = whitened(patch, differences).swapaxes(0, 1)
        maps = np.stack(qu_to_eb(q, u, grid), axis=1)
        self._amplitudes = _amplitudes(maps, taper).astype(np.float16)
        modulation, mean, variance = _modulation(maps, taper)
        # What chance put into m would be a false mean field. White noise shows how much that is.
        white = np.random.default_rng(0).standard_normal(maps.shape, np.float32) * taper
        chance = _modulation(white, taper)[2].mean()
        real = 1 - chance / np.maximum(variance, chance + 1e-30)
        ee, eb, bb = np.moveaxis((mean + real * (modulation - mean))[..., : _HOP + 1], 2, 0)
        shared = eb / np.sqrt(ee + 1e-30)
        roots = [np.sqrt(ee), shared, np.sqrt(np.maximum(bb - shared**2, 0))]
        self._cholesky = np.array(roots, np.float16)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._cholesky.tobytes() + self._amplitudes.tobytes()).hexdigest()

    def draw(self, patch: Patch, rng: np.random.Generator) -> np.ndarray:
        """Q and U of noise with this texture, and the patch's spectrum and depth, [y, x, 2]."""
        ee, shared, bb = self._cholesky.astype(np.float32)
        (rows, columns), (ny, nx), side = ee.shape[:2], patch.grid.shape, 2 * _HOP
        first, second = fourier.rfft2(
            rng.standard_normal((2, rows, columns, side, side), np.float32)
        )
        cells = fourier.irfft2(np.array([ee * first, shared * first + bb * second]), (side, side))
        cells *= _WINDOW
        canvas = np.zeros((2, (rows + 1) * _HOP, (columns + 1) * _HOP), np.float32)
        for row, column in product(range(rows), range(columns)):
            canvas[:, row * _HOP :, column * _HOP :][:, :side, :side] += cells[:, row, column]
        amplitudes = colour(patch)[patch.grid.half] * self._amplitudes
        e, b = filter_maps(canvas[:, _HOP : _HOP + ny, _HOP : _HOP + nx], amplitudes)
        noise = np.array(eb_to_qu(e, b, patch.grid), np.float32)
        return np.moveaxis(noise * patch.noise_scale, 0, -1)


def _amplitudes(maps: np.ndarray, taper: np.ndarray) -> np.ndarray:
    """√P on the modes of `rfft2`, [(E, B), y, x]."""
    power = ndimage.gaussian_filter(mode_power(maps, taper), _FINE_BLUR, mode="wrap", axes=(1, 2))
    return np.sqrt(power[..., : taper.shape[1] // 2 + 1])


def _modulation(maps: np.ndarray, taper: np.ndarray) -> tuple[np.ndarray, ...]:
    """m as [row, column, (EE, EB, BB), y, x], and its mean and variance over the cells."""
    covered = np.sum(_in_cells(taper[None]) ** 2, axis=(2, 3, 4))
    products = np.zeros((*covered.shape, 3, *_WINDOW.shape), np.float32)
    for pair in maps:
        e, b = np.moveaxis(fourier.fft2(_in_cells(pair)), 2, 0)
        products += np.stack([e * e.conj(), e * b.conj(), b * b.conj()], axis=2).real
    products = ndimage.gaussian_filter(products, _MODE_BLUR, mode="wrap", axes=(3, 4))
    mean = products.sum((0, 1)) / covered.sum()
    # A cell in a gap takes a trace of the mean, for the seen pixels that the taper hides.
    found = ndimage.gaussian_filter(products + mean, _CELL_BLUR, axes=(0, 1))
    found /= ndimage.gaussian_filter(covered + 1, _CELL_BLUR)[..., None, None, None]
    scale = np.sqrt(mean[[0, 0, 2]] * mean[[0, 2, 2]]) + 1e-30
    found, mean = found / scale, mean / scale
    variance = np.tensordot(covered / covered.sum(), (found[:, :, ::2].mean(2) - 1) ** 2)
    return found, mean, ndimage.gaussian_filter(variance, _MODE_BLUR, mode="wrap")


def _in_cells(maps: np.ndarray) -> np.ndarray:
    """From [n, y, x] to windowed cells, [row, column, n, y, x]."""
    padded = np.pad(maps, [(0, 0), *((_HOP, _HOP + -side % _HOP) for side in maps.shape[1:])])
    cells = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW.shape, axis=(1, 2))
    return np.moveaxis(cells[:, ::_HOP, ::_HOP], 0, 2) * _WINDOW
