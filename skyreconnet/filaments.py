"""Simulated foregrounds: positive, patchy and filamentary maps, on a sphere or an image.

The logarithm starts as a Gaussian field g with a power-law spectrum. If Q + iU is the polarization
whose E is g, then g + Re[(Q + iU) ε e^(-2iψ)] has the spectrum P(k) [1 + ε cos 2(φ_k - ψ)]². So a
smooth, random ε e^(2iψ) draws g out into streaks that turn across the map. Patchy roughness, thin
ridges, sources, a beam and noise follow. Wavenumbers k are in radians a pixel.
"""

import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import Flat, Healpix, Lattice
from resunet_cmb.common.geometry.harmonics import harmonics

# Each map draws these evenly, or evenly in their logarithm.
_SLOPE = (2.2, 3.4)  # of the power, in -ln k
_FINE_CONTRAST = (0.03, 0.35)  # the deviation of the logarithm within about ten pixels
_STRETCH, _STRETCH_SCALE = (0.0, 0.9), (0.06, 0.5)  # the typical ε, and the k up to which it varies
_PATCHINESS, _PATCH_SCALE = (0.0, 0.7), (0.04, 0.5)  # the deviation of ln of the roughness
_RIDGE_SCALE, _RIDGE_WIDTH, _RIDGE_HEIGHT = (0.06, 0.4), (0.5, 1.5), (0.0, 3.0)  # k, pixels, rms
_SOURCE_DENSITY, _SOURCE_SLOPE = (1e-4, 1e-2), 1.5  # for each pixel, and of the counts' tail
_BEAM = (1.0, 3.5)  # FWHM in pixels
_NOISE = (1e-3, 0.3)  # over the fine contrast
_FINE_FROM, _LONGEST = 0.3, 0.04  # k of the fine structure, and below which the spectrum is flat
_BRIGHTEST = 5.0  # in the logarithm


def filamentary_map(grid: Lattice, rng: np.random.Generator) -> np.ndarray:
    """Return one map, [size], whose median is near 1."""
    waves = _SphereWaves(grid) if isinstance(grid, Healpix) else _ImageWaves(grid)

    def modes(gain: np.ndarray) -> np.ndarray:
        return waves.modes(rng.standard_normal(grid.size)) * gain

    def smooth(scales: tuple[float, float]) -> np.ndarray:
        return modes(np.exp(-((waves.k / _log_uniform(rng, scales)) ** 2) / 2))

    def patches(deviation: float) -> np.ndarray:
        return np.exp(deviation * _unit(waves.scalar(smooth(_PATCH_SCALE))))

    whole = modes(np.hypot(waves.k, _LONGEST) ** (-rng.uniform(*_SLOPE) / 2))
    fine = whole * -np.expm1(-((waves.k / _FINE_FROM) ** 2))
    broad = waves.scalar(whole - fine) / waves.scalar(fine).std()

    stretch = _unit(waves.polarized(smooth(_STRETCH_SCALE))) * rng.uniform(*_STRETCH)
    stretch /= np.hypot(1, abs(stretch))
    for _ in range(rng.integers(1, 3)):
        streaks = waves.scalar(fine) + (waves.polarized(fine) * stretch.conj()).real
        fine = waves.modes(streaks)
    roughness = patches(rng.uniform(*_PATCHINESS))
    structure = _unit(streaks) * roughness
    for _ in range(rng.integers(3)):
        # A ridge runs where a smooth field crosses zero.
        guide = smooth(_RIDGE_SCALE)
        across = waves.scalar(guide) / waves.scalar(guide * waves.k).std()
        height = rng.uniform(*_RIDGE_HEIGHT) * roughness * patches(0.7) / 2
        structure += height / (1 + (across / rng.uniform(*_RIDGE_WIDTH)) ** 2)
    contrast = _log_uniform(rng, _FINE_CONTRAST)
    logarithm = contrast * (structure / structure.std() + broad)
    sky = np.exp(_BRIGHTEST * np.tanh(logarithm / _BRIGHTEST))

    lit = rng.random(grid.size) < _log_uniform(rng, _SOURCE_DENSITY)
    sky[lit] += contrast * np.minimum(1 + rng.pareto(_SOURCE_SLOPE, lit.sum()), 100)
    width = rng.uniform(*_BEAM) / np.sqrt(8 * np.log(2))
    seen = waves.scalar(waves.modes(sky - sky.mean()) * np.exp(-((waves.k * width) ** 2) / 2))
    noise = contrast * _log_uniform(rng, _NOISE) * rng.standard_normal(grid.size)
    return np.maximum(sky.mean() + seen + noise * np.percentile(sky, 5), sky.min() / 2)


class _SphereWaves:
    def __init__(self, sphere: Healpix) -> None:
        self._transform = harmonics(sphere)
        self.k = self._transform.ell * np.sqrt(sphere.pixel_area)

    def modes(self, values: np.ndarray) -> np.ndarray:
        return self._transform.analysis(values[None], iterations=1)[0]

    def scalar(self, modes: np.ndarray) -> np.ndarray:
        return self._transform.synthesis(modes[None])[0]

    def polarized(self, modes: np.ndarray) -> np.ndarray:
        _, q, u = self._transform.synthesis(np.outer([0, 1, 0], modes))
        return q + 1j * u


class _ImageWaves:
    def __init__(self, plane: Flat) -> None:
        self._plane, self.k = plane, plane.ell * plane.step

    def modes(self, values: np.ndarray) -> np.ndarray:
        return fft.fft2(values.reshape(self._plane.shape))

    def scalar(self, modes: np.ndarray) -> np.ndarray:
        return fft.ifft2(modes).real.ravel()

    def polarized(self, modes: np.ndarray) -> np.ndarray:
        return fft.ifft2(modes * self._plane.spin).ravel()


def _unit(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std()


def _log_uniform(rng: np.random.Generator, limits: tuple[float, float]) -> float:
    return float(np.exp(rng.uniform(*np.log(limits))))
