"""The noise of one piece, measured from the differences of its splits.

Its spectrum in ℓ and its depth go into the patch, where the filters follow them. What is left once
both are divided out is its `texture`.

Differences are Q and U in µK, [n, 2, y, x], each with as much noise as the map.
"""

from dataclasses import replace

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
_UNLIKE = 4.0  # in amplitude
_SKY_ELL = (300, 2000)  # where a gain shows best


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


def require_like_noise(patch: Patch, qu: np.ndarray) -> None:
    """Stop if a simulated noise map, [y, x, 2], is as far from the patch's as a wrong unit is."""
    grid, taper = patch.grid, pure_modes(patch).taper
    if not patch.experiment.noise or not taper.any():
        return
    top = min(grid.nyquist, patch.experiment.lmax)
    small = (grid.ell > top / 2) & (patch.experiment.kept_of_noise(grid) > _LEAST_KEPT)
    ratio = mode_power(whitened(patch, np.moveaxis(qu[None], -1, 1)), taper)[:, small].mean() ** 0.5
    if not 1 / _UNLIKE < ratio < _UNLIKE:
        raise ValueError(
            f"On small scales `noise_maps` have {ratio:.2g} times the map's noise. Check their "
            "unit: if they state none, it is the map's."
        )


def _with_spectrum(patch: Patch, differences: np.ndarray) -> Patch:
    """Scale the stated noise by the whitened power: overall, or band by band if that differs."""
    grid, experiment, taper = patch.grid, patch.experiment, pure_modes(patch).taper
    if not taper.any():
        return patch
    power = mode_power(whitened(patch, differences), taper).mean(0)
    used = (experiment.kept_of_noise(grid) > _LEAST_KEPT) & (grid.ell > 0) & grid.resolved
    freedom = 2 * len(differences) * np.mean(taper**2) ** 2 / np.mean(taper**4)
    band = np.digitize(grid.ell[used], _EDGES)
    sparse = np.count_nonzero(np.cumsum(np.bincount(band)) * freedom < _FEWEST_MODES)
    _, band = np.unique(np.maximum(band, sparse), return_inverse=True)
    modes = np.bincount(band)
    ratio, centre = (np.bincount(band, x[used]) / modes for x in (power, np.log1p(grid.ell)))
    level = np.average(ratio, weights=modes)
    chi2 = freedom * modes @ (ratio / level - 1 - np.log(ratio / level))
    if len(ratio) == 1 or special.chdtrc(len(ratio) - 1, chi2) > _EVIDENT:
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
    squares = np.mean(whitened(patch, differences) ** 2, axis=(0, 1))
    squares *= weight.sum() / squares.sum()
    total, covered = (ndimage.gaussian_filter(m, blur) + 1e-4 for m in (squares, weight))
    variance = total / covered
    if np.cov(np.log(variance).ravel(), aweights=weight.ravel()) < _UNEVEN**2:
        return None
    return patch.seen * np.maximum(np.median(variance[patch.seen]) / variance, SHALLOWEST)


def colour(patch: Patch) -> np.ndarray:
    """The factor on the modes of unit white noise that gives the patch's, at a depth of 1."""
    experiment, grid = patch.experiment, patch.grid
    kept = np.maximum(experiment.kept_of_noise(grid), _LEAST_KEPT)
    return np.sqrt(experiment.noise_power(grid.ell)) * kept / grid.step


def whitened(patch: Patch, differences: np.ndarray) -> np.ndarray:
    """The taper times unit white noise, if the patch describes the differences."""
    taper = pure_modes(patch).taper
    even = differences * (1 if patch.depth is None else np.sqrt(patch.depth))
    even -= np.sum(even * taper, axis=(-2, -1), keepdims=True) / max(taper.sum(), 1e-30)
    return filter_maps(even * taper, 1 / colour(patch))


def mode_power(maps: np.ndarray, taper: np.ndarray) -> np.ndarray:
    """Of whitened maps on the modes of `fft2`, [2, y, x]. It is 1 for unit white noise."""
    return np.mean(abs(fourier.fft2(maps)) ** 2, axis=0) / np.sum(taper**2)
