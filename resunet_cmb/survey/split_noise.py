"""The noise of one piece, measured from the differences of its splits.

Its spectrum in ℓ and its depth go into the patch, where the filters follow them. What is left once
both are divided out is its `Texture`: a dependence on direction that changes from place to place.

Differences are Q and U in µK, [n, 2, y, x], each with as much noise as the map.
"""

import hashlib
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
from scipy import ndimage, special

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import filter_maps
from resunet_cmb.common.instrument import EXCESS_ELL, Curve, white_level
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import as_complex, pure_modes
from resunet_cmb.survey.pieces import SHALLOWEST, levelled_patch

_EDGES = (25, 70, 120, 190, 280, 400, 550, 750, 1000, 1350, 1800, 2400, 3100, 3900, 7000)
_FEWEST_MODES = 50  # in a band, in all the differences together
_EVIDENT = 1e-3  # the p-value below which the stated shape of the noise is given up
_LEVEL_ELL = 2000.0
_LEAST_KEPT = 0.3  # of a mode's amplitude, below which a stated filter is not undone
_DEPTH_BLUR = 8.0  # pixels of the map's own
_UNEVEN = 0.12  # the deviation of the log variance that is worth weighting by
_SKY_ELL = (300, 2000)  # where a gain shows best
_HOP = 32  # pixels between cells, each twice as wide
_CELL_BLUR, _MODE_BLUR = 0.7, 1.5  # in cells, and in a cell's modes


def without_sky(differences: np.ndarray, qu: np.ndarray, patch: Patch) -> np.ndarray:
    """Take out the share of the map, [y, x, 2], that unequal gains or angles leave in them."""
    ell, taper, sky = patch.grid.ell, pure_modes(patch).taper, as_complex(qu)
    noise = differences[:, 0] + 1j * differences[:, 1]
    used = (_SKY_ELL[0] < ell) & (ell < _SKY_ELL[1])
    of_sky, of_noise = (fourier.fft2(maps * taper)[..., used] for maps in (sky, noise))
    noise -= np.multiply.outer(of_noise @ of_sky.conj() / (np.vdot(of_sky, of_sky) + 1e-30), sky)
    return np.stack([noise.real, noise.imag], axis=1)


def with_measured_noise(patch: Patch, differences: np.ndarray, *, depth_too: bool) -> Patch:
    """The patch whose noise spectrum, and perhaps depth, are those of the differences."""
    measured = _with_spectrum(patch, differences)
    depth = _depth(measured, differences) if depth_too else None
    if depth is None:
        return measured
    uneven = levelled_patch(patch.experiment, depth, patch.grid.pixel, patch.periodic)
    return _with_spectrum(uneven, differences)


def _with_spectrum(patch: Patch, differences: np.ndarray) -> Patch:
    """Scale the stated noise by the whitened power: overall, or band by band if that differs."""
    ell, experiment, taper = patch.grid.ell, patch.experiment, pure_modes(patch).taper
    if not taper.any():
        return patch
    whitened = _whitened(patch, differences)
    power = np.mean(abs(fourier.fft2(whitened)) ** 2, axis=(0, 1)) / np.sum(taper**2)
    used = (experiment.kept_of_noise(patch.grid) > _LEAST_KEPT) & (ell > 0) & patch.grid.resolved
    freedom = 2 * len(differences) * np.mean(taper**2) ** 2 / np.mean(taper**4)
    band = np.digitize(ell[used], _EDGES)
    sparse = np.flatnonzero(np.cumsum(np.bincount(band)) * freedom < _FEWEST_MODES)
    _, band = np.unique(np.maximum(band, len(sparse)), return_inverse=True)
    modes, level = np.bincount(band), power[used].mean()
    ratio, centre = (np.bincount(band, values[used]) / modes for values in (power, np.log1p(ell)))
    chi2 = freedom * modes @ (ratio / level - 1 - np.log(ratio / level))
    if len(modes) == 1 or special.chdtrc(len(modes) - 1, chi2) > _EVIDENT:
        factor = float(f"{level**0.5:.3g}")
        return replace(patch, experiment=experiment.with_noise_times(factor))
    factors = np.exp(np.interp(np.log1p(EXCESS_ELL), centre, np.log(ratio)))
    curve = Curve.of(EXCESS_ELL, experiment.noise_power(EXCESS_ELL) * factors)
    noise = white_level(curve(np.array(_LEVEL_ELL)))
    return replace(patch, experiment=replace(experiment, noise=noise, noise_curve=curve))


def _depth(patch: Patch, differences: np.ndarray) -> np.ndarray | None:
    """1 over the local variance, or None if that is even."""
    weight = pure_modes(patch).taper ** 2
    if not weight.any():
        return None
    blur = _DEPTH_BLUR * max(patch.grid.nyquist / patch.experiment.lmax, 1)
    squares = np.mean(_whitened(patch, differences) ** 2, axis=(0, 1))
    squares *= weight.sum() / squares.sum()
    total, covered = (ndimage.gaussian_filter(m, blur) + 1e-4 for m in (squares, weight))
    variance = total / covered
    if np.cov(np.log(variance).ravel(), aweights=weight.ravel()) < _UNEVEN**2:
        return None
    return patch.seen * np.maximum(np.median(variance[patch.seen]) / variance, SHALLOWEST)


def _colour(patch: Patch) -> np.ndarray:
    """The factor on the modes of unit white noise that gives the patch's, at a depth of 1."""
    experiment, grid = patch.experiment, patch.grid
    kept = np.maximum(experiment.kept_of_noise(grid), _LEAST_KEPT)
    return np.sqrt(experiment.noise_power(grid.ell)) * kept / grid.step


def _whitened(patch: Patch, differences: np.ndarray) -> np.ndarray:
    """The taper times unit white noise, if the patch describes the differences."""
    taper = pure_modes(patch).taper
    even = differences * (1 if patch.depth is None else np.sqrt(patch.depth))
    even -= np.sum(even * taper, axis=(-2, -1), keepdims=True) / max(taper.sum(), 1e-30)
    return filter_maps(even * taper, 1 / _colour(patch))


class Texture:
    """The covariance of whitened Q and U on each mode of overlapping cells, which draws more noise.

    Each cell has a window w, with Σ w² = 1 in every pixel. Its spectrum is smoothed until chance
    leaves about 10%, since what is left would be a false mean field.
    """

    def __init__(self, patch: Patch, differences: np.ndarray) -> None:
        self._shape = patch.grid.shape
        products = np.zeros((*self._cells, 3, 2 * _HOP, 2 * _HOP), np.float32)
        for maps in _whitened(patch, differences):
            q, u = np.moveaxis(fourier.fft2(self._in_cells(maps)), 2, 0)
            products += np.stack([q * q.conj(), q * u.conj(), u * u.conj()], axis=2).real
        covered = np.sum(self._in_cells(pure_modes(patch).taper[None]) ** 2, axis=(2, 3, 4))
        # A cell in a gap takes a trace of the mean, for the seen pixels that the taper hides.
        mean = products.sum((0, 1)) / max(covered.sum(), 1e-30)
        products = ndimage.gaussian_filter(products + mean, _CELL_BLUR, axes=(0, 1))
        covered = ndimage.gaussian_filter(covered + 1, _CELL_BLUR) * len(differences)
        power = ndimage.gaussian_filter(products, _MODE_BLUR, mode="wrap", axes=(3, 4))
        qq, qu, uu = np.moveaxis(power[..., : _HOP + 1] / covered[..., None, None, None], 2, 0)
        shared = qu / np.sqrt(qq + 1e-30)
        roots = [np.sqrt(qq), shared, np.sqrt(np.maximum(uu - shared**2, 0))]
        self._cholesky = np.array(roots, np.float16)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._cholesky.tobytes()).hexdigest()

    def draw(self, patch: Patch, rng: np.random.Generator) -> np.ndarray:
        """Q and U of noise with this texture, and the patch's spectrum and depth, [y, x, 2]."""
        (rows, columns), side = self._cells, 2 * _HOP
        first, second = fourier.rfft2(rng.standard_normal((2, rows, columns, side, side), "f4"))
        qq, shared, uu = self._cholesky.astype(np.float32)
        modes = np.array([qq * first, shared * first + uu * second])
        cells = fourier.irfft2(modes, (side, side)) * _window()
        canvas = np.zeros((2, (rows + 1) * _HOP, (columns + 1) * _HOP), np.float32)
        for row, column in product(range(rows), range(columns)):
            canvas[:, row * _HOP :, column * _HOP :][:, :side, :side] += cells[:, row, column]
        ny, nx = self._shape
        noise = filter_maps(canvas[:, _HOP : _HOP + ny, _HOP : _HOP + nx], _colour(patch))
        return np.moveaxis(noise * patch.noise_scale, 0, -1)

    @property
    def _cells(self) -> tuple[int, ...]:
        return tuple(-(-side // _HOP) + 1 for side in self._shape)

    def _in_cells(self, maps: np.ndarray) -> np.ndarray:
        """From [n, y, x] to windowed cells, [row, column, n, y, x]."""
        after = (cells * _HOP - side for cells, side in zip(self._cells, self._shape, strict=True))
        padded = np.pad(maps, [(0, 0), *((_HOP, rest) for rest in after)])
        cells = np.lib.stride_tricks.sliding_window_view(padded, (2 * _HOP,) * 2, axis=(1, 2))
        return np.moveaxis(cells[:, ::_HOP, ::_HOP], 0, 2) * _window()


def _window() -> np.ndarray:
    sine = np.sin(np.pi * (np.arange(2 * _HOP, dtype=np.float32) + 0.5) / (2 * _HOP))
    return np.outer(sine, sine)
