"""Filters and noise that depend on the direction of a mode, and not only on ℓ.

Users state them along their map's own axes. `along` carries them to a grid that lies otherwise.
"""

import hashlib
import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import product

import numpy as np

from resunet_cmb.common.geometry import Flat

_RING_EDGES = np.append(np.arange(0, 600, 20), np.arange(600, 7300, 100))
_LEAST_RING = 1e-4  # of the median, in power
_IN_A_CELL = (-1 / 3, 0, 1 / 3)  # where a grid's Fourier cell is sampled

Steps = tuple[tuple[float, float], tuple[float, float]]
"""One pixel's step along the map's y and along its x, each as (y, x) on a grid, in radians."""


@dataclass(frozen=True)
class Stripes:
    """A map-maker's filter, which removed |ℓx| < `lx` and |ℓy| < `ly` from sky and noise alike."""

    lx: float
    ly: float
    angle: float = 0.0  # radians from a grid's x axis to the map's own, towards y

    def kept(self, grid: Flat) -> np.ndarray:
        """The factor on each mode, which keeps the power of as much of its cell as is left."""
        (ly, lx), power = grid.wavevector, np.ones(grid.shape)
        cell_y, cell_x = grid.cell
        for cut, angle in ((self.lx, self.angle), (self.ly, self.angle + np.pi / 2)):
            cosine, sine = math.cos(angle), math.sin(angle)
            along, cell = lx * cosine + ly * sine, math.hypot(cell_x * cosine, cell_y * sine)
            lost = np.minimum(along + cell / 2, cut) - np.maximum(along - cell / 2, -cut)
            power *= 1 - np.clip(lost / cell, 0, 1)
        return np.sqrt(power)

    def along(self, steps: Steps) -> "Stripes":
        return replace(self, angle=round(math.atan2(*steps[1]), 2))


@dataclass(frozen=True)
class Pattern:
    """Power on the map's own Fourier grid, over its typical value at the same ℓ.

    The typical value is a curve in ℓ, which the isotropic filters can follow.
    """

    power: np.ndarray = field(compare=False, repr=False)  # [y, x], in the order of `fft2`
    ell: np.ndarray = field(compare=False, repr=False)
    typical: np.ndarray = field(compare=False, repr=False)  # at `ell`
    digest: str
    steps: Steps

    @classmethod
    def of(cls, power: np.ndarray, sides: tuple[float, float], *, is_filter: bool) -> "Pattern":
        """`sides` are those of the map's pixels along y and x, in radians.

        A ring's typical value is its mean, which for a filter is over the modes that it keeps.
        A loss of long modes is not counted as typical: undoing it would raise what edges leak.
        """
        power = power.astype(np.float32)
        ly, lx = (
            2 * np.pi * np.fft.fftfreq(*axis) for axis in zip(power.shape, sides, strict=True)
        )
        ell = np.hypot(ly[:, None], lx, dtype=np.float32).ravel()
        ring = np.digitize(ell, _RING_EDGES)
        weight = np.sqrt(power).ravel() + 1e-15 if is_filter else np.ones_like(ell)
        total, *sums = (np.bincount(ring, weight * x) for x in (1, ell, power.ravel()))
        ells, powers = np.array(sums)[:, total > 0] / total[total > 0]
        if is_filter:
            powers = np.maximum.accumulate(powers[::-1])[::-1]
        typical = np.maximum(powers, _LEAST_RING * np.median(powers[powers > 0]))
        digest = hashlib.sha256(power.tobytes()).hexdigest()
        return cls(power, ells, typical, digest, ((sides[0], 0.0), (0.0, sides[1])))

    def along(self, steps: Steps) -> "Pattern":
        return replace(self, steps=steps)

    @lru_cache(maxsize=12)  # noqa: B019
    def amplitude(self, grid: Flat) -> np.ndarray:
        """The factor on each of a grid's modes, from the mean power over its cell."""
        (ny, nx), total = self.power.shape, np.zeros(grid.shape)
        to_index = np.array(self.steps) * [[ny], [nx]] / (2 * np.pi)
        index = np.tensordot(to_index, grid.wavevector, 1)
        for offset in product(_IN_A_CELL, repeat=2):
            shift = to_index @ np.multiply(offset, grid.cell)
            y, x = np.rint(index + shift[:, None, None]).astype(int)
            total += self.power[y % ny, x % nx] + self.power[-y % ny, -x % nx]
        return np.sqrt(
            total / (2 * len(_IN_A_CELL) ** 2) / np.interp(grid.ell, self.ell, self.typical)
        )
