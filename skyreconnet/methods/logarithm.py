"""Filling the logarithm of a foreground, whose structure grows with its brightness.

With y = ln(d - floor) filled as a Gaussian field, the fill is floor + exp(y). So it never falls
below the floor, and a sample is as rough as the seen sky about it is bright.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from resunet_cmb.common.skymap import SkyMap
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.observed import lattice

_SAMPLED_PIXELS = 200_000
_FEWEST_PIXELS = 300
_MARGIN = 0.2  # of the floor below the least value, over the median's height above that
_LOPSIDED = 1.5  # the reach of the brightest 5% from the median, over that of the faintest
_GAIN = 1.5  # the factor by which the logarithm must lower the kurtosis of the fine structure


class Logarithm(Method):
    def __init__(self, sky: SkyMap, method_for: Callable[[SkyMap], Method]) -> None:
        self._floor = _floor(sky)
        logs = np.log(sky.values - self._floor, out=np.zeros_like(sky.values), where=sky.seen)
        self._inner = method_for(replace(sky, values=logs, unit=""))
        self.filled, self.name = self._inner.filled, self._inner.name

    def mean(self) -> np.ndarray:
        return self._floor + np.exp(self._inner.mean())

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        return (self._floor + np.exp(sample) for sample in self._inner.samples(seeds))


def is_nearer_gaussian_as_logarithm(sky: SkyMap) -> bool:
    """Sources on the CMB are not enough: they leave the bulk of its values symmetric."""
    values, seen = sky.values[0, 0], sky.seen[0]
    stride = max(seen.size // _SAMPLED_PIXELS, 1) | 1
    pixels = stride * np.flatnonzero(seen[::stride])
    around = lattice(sky).neighbours(pixels)
    whole = ((around >= 0) & seen[around]).all(axis=1)
    if np.count_nonzero(whole) < _FEWEST_PIXELS:
        return False
    low, middle, high = np.percentile(values[pixels], [5, 50, 95])
    if not high - middle > _LOPSIDED * (middle - low) > 0:
        return False
    heights = values[np.column_stack([pixels, around])[whole]] - _floor(sky)
    return _kurtosis(heights) > _GAIN * _kurtosis(np.log(heights))


def _kurtosis(neighbourhoods: np.ndarray) -> float:
    """Of each pixel less the mean of its neighbours."""
    fine = neighbourhoods[:, 0] - neighbourhoods[:, 1:].mean(axis=1)
    return float(np.mean((fine / (fine.std() or 1)) ** 4))


def _floor(sky: SkyMap) -> float:
    """A little below the faintest pixel, and not below 0 for a map that is positive."""
    values = sky.values[0][sky.seen]
    least = values.min()
    floor = least - _MARGIN * (np.median(values) - least or values.std() or 1)
    return float(max(floor, 0) if least > 0 else floor)
