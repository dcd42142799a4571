"""Spectra of whole maps of either kind, for tables and pictures."""

from itertools import pairwise

import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import Healpix, Lattice
from resunet_cmb.common.geometry.harmonics import full_sky_spectra
from skyreconnet.gaussian.image_model import Rings, edge_taper
from skyreconnet.gaussian.sky_spectrum import PseudoSpectra

_BAND_EDGES = np.array([10, 30, 60, 100, 129])  # at Nside 64; they scale with the resolution


def auto_spectra(grid: Lattice, maps: np.ndarray) -> np.ndarray:
    """Return [fields, ℓ] to 2 Nside, or for an image [plane, waves across it] to its limit."""
    if isinstance(grid, Healpix) and grid.listed is not None:
        maps = maps.reshape(-1, grid.size)
        pseudo = PseudoSpectra.of(grid, maps, np.ones(maps.shape, bool))
        of_white = pseudo.couple(np.ones((1, grid.lmax + 1)))
        return (np.diagonal(pseudo.measured).T / of_white)[:, : 2 * grid.nside + 1]
    if isinstance(grid, Healpix):
        return np.diagonal(full_sky_spectra(grid, maps.reshape(-1, grid.size))).T
    weights, rings = edge_taper(grid), Rings(grid.shape)
    modes = (fft.rfft2((plane - plane.mean()) * weights) for plane in maps.reshape(-1, *grid.shape))
    power = np.array([rings.mean(np.abs(own) ** 2) for own in modes]) / np.sum(weights**2)
    return power[:, : max(grid.shape) // 2 + 1]


def band_ratios(spectrum: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Return the mean ratio in each of four bands, named by their ends."""
    edges = np.unique(np.rint(_BAND_EDGES / _BAND_EDGES[-1] * len(truth)).astype(int).clip(2))
    return {
        f"{low}-{min(high, len(truth) - 1)}": float(np.mean(spectrum[low:high] / truth[low:high]))
        for low, high in pairwise(edges)
    }
