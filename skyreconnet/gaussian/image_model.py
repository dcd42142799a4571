"""An image as a stationary, isotropic Gaussian field, with the spectrum of its seen pixels."""

import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import Flat
from skyreconnet.gaussian.conditional import GaussianModel
from skyreconnet.gaussian.deconvolution import SmoothBands, taper

_EDGE_TAPER = 8  # pixels, or an eighth of the side if that is less
_NOISE_FLOOR = 1e-4  # of the image's variance


class ImageSignal:
    """S = Fᴴ P(|k|) F, where P is the variance of each Fourier mode, on the grid of `rfft2`.

    The field lives on a torus twice the image's size, so that opposite edges are not tied.
    """

    def __init__(self, plane: Flat, power: np.ndarray) -> None:
        self.grid, self.power = plane, power
        self.torus = torus_of(plane)
        self.correlation = fft.irfft2(power, self.torus)

    def apply(self, maps: np.ndarray) -> np.ndarray:
        return self._filter(maps.reshape(self.grid.shape), self.power)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return self._filter(rng.standard_normal(self.torus), np.sqrt(self.power))

    def between(self, pixels: np.ndarray, polarized: bool) -> np.ndarray:
        y, x = np.divmod(pixels, self.grid.shape[1])
        return self.correlation[y[:, :, None] - y[:, None], x[:, :, None] - x[:, None]]

    def _filter(self, image: np.ndarray, gain: np.ndarray) -> np.ndarray:
        filtered = fft.irfft2(fft.rfft2(image, self.torus) * gain, self.torus)
        return filtered[: self.grid.shape[0], : self.grid.shape[1]].reshape(1, -1)


class Rings:
    """Annuli in the Fourier plane of an array, one fundamental of its longer side wide."""

    def __init__(self, shape: tuple[int, int]) -> None:
        radius = np.hypot(fft.fftfreq(shape[0])[:, None], fft.rfftfreq(shape[1])) * max(shape)
        self.index = np.rint(radius).astype(int)
        self.modes = np.bincount(self.index.ravel())

    def mean(self, power: np.ndarray) -> np.ndarray:
        return np.bincount(self.index.ravel(), power.ravel()) / np.maximum(self.modes, 1)


def torus_of(plane: Flat) -> tuple[int, int]:
    height, width = (fft.next_fast_len(2 * side, True) for side in plane.shape)
    return height, width


def image_model(plane: Flat, image: np.ndarray, seen: np.ndarray) -> GaussianModel:
    """Return the model of an image [1, size] that has no trend and unit variance."""
    torus = torus_of(plane)
    rings = Rings(torus)
    weights = taper(plane, seen[0], 1.0).reshape(plane.shape) * edge_taper(plane)
    measured = rings.mean(np.abs(fft.rfft2(image.reshape(plane.shape) * weights, torus)) ** 2)
    overlap = fft.irfft2(np.abs(fft.rfft2(weights, torus)) ** 2, torus)

    def couple(spectra: np.ndarray) -> np.ndarray:
        correlation = fft.irfft2(spectra[0, rings.index], torus)
        return rings.mean(fft.rfft2(correlation * overlap).real)[None]

    bands = SmoothBands(rings.modes, 0, float(np.mean(weights**2)))
    power = bands.deconvolve(measured[None], couple)[0, rings.index]
    return GaussianModel(ImageSignal(plane, power), np.full((1, 1), _NOISE_FLOOR))


def edge_taper(plane: Flat, widest: int = _EDGE_TAPER) -> np.ndarray:
    def along(side: int) -> np.ndarray:
        distance = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1))
        return np.sin(np.pi / 2 * np.minimum(distance / min(widest, side / 8), 1)) ** 2

    return np.outer(*map(along, plane.shape))
