"""Filling the logarithm of a foreground, whose structure grows with its brightness.

With y = ln(d - floor) filled as a Gaussian field, the fill is floor + exp(y). So it never falls
below the floor, and a sample is as rough as the seen sky about it is bright. Even y is rougher in
some places than in others, so its scatter in a hole is scaled to the seen pixels about that hole.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from resunet_cmb.common.skymap import SkyMap
from skyreconnet.methods.interface import Method, Seeds
from skyreconnet.observed import lattice
from skyreconnet.roughness import fine_structure, neighbourhoods, relative_roughness

_FEWEST_PIXELS = 300
_MARGIN = 0.2  # of the floor below the least value, over the median's height above that
_LOPSIDED = 1.5  # the reach of the brightest 5% from the median, over that of the faintest
_GAIN = 1.5  # the factor by which the logarithm must lower the kurtosis of the fine structure


class Logarithm(Method):
    def __init__(self, sky: SkyMap, method_for: Callable[[SkyMap], Method]) -> None:
        self._floor = floor_of(sky.values[0][sky.seen])
        logs = np.log(sky.values - self._floor, out=np.zeros_like(sky.values), where=sky.seen)
        self._logs = replace(sky, values=logs, unit="")
        self._inner = method_for(self._logs)
        self.filled, self.name = self._inner.filled, self._inner.name

    def mean(self) -> np.ndarray:
        return self._floor + np.exp(self._mean)

    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]:
        for sample in self._inner.samples(seeds):
            yield self._floor + np.exp(self._mean + self._roughness * (sample - self._mean))

    @cached_property
    def _mean(self) -> np.ndarray:
        return self._inner.mean()

    @cached_property
    def _roughness(self) -> np.ndarray:
        logs, holes = self._logs, np.flatnonzero(self.filled)
        return relative_roughness(lattice(logs), logs.values[0, 0], logs.seen[0], holes)


def is_nearer_gaussian_as_logarithm(sky: SkyMap) -> bool:
    """Sources on the CMB are not enough: they leave the bulk of its values symmetric."""
    values = sky.values[0, 0][neighbourhoods(lattice(sky), sky.seen[0])]
    if len(values) < _FEWEST_PIXELS:
        return False
    low, middle, high = np.percentile(values[:, 0], [5, 50, 95])
    if not high - middle > _LOPSIDED * (middle - low) > 0:
        return False
    heights = values - floor_of(sky.values[0][sky.seen])
    return _kurtosis(heights) > _GAIN * _kurtosis(np.log(heights))


def _kurtosis(values: np.ndarray) -> float:
    fine = fine_structure(values)
    return float(np.mean((fine / (fine.std() or 1)) ** 4))


def floor_of(values: np.ndarray) -> float:
    """A little below the faintest pixel, and not below 0 for a map that is positive."""
    least = values.min()
    floor = least - _MARGIN * (np.median(values) - least or values.std() or 1)
    return float(max(floor, 0) if least > 0 else floor)
