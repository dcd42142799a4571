"""Finding a direction in which a patch has more or less power than was stated."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.estimators.interface import Patch

# E stands above foregrounds there, and a stripe is still wide. Beyond, B shows the noise.
_ELL_RANGES = {"E": (400, 1500), "B": (1500, 3500)}
_SECTORS = 48  # in 180°. Each is tested together with the next.
_EVIDENT = 27.0  # in χ²: chance gives this to one patch in 50,000
_FACTOR = 1.6  # in power, below which a difference is not looked into


class Anisotropy(NamedTuple):
    field: str
    angle: float  # of the modes' wavevectors, in degrees from the patch's x axis
    ratio: float  # their power over that of the other directions

    @property
    def is_filter(self) -> bool:
        """Whether the sky itself lacks modes. Otherwise noise could be the cause."""
        return self.field == "E" and self.ratio < 1

    def __str__(self) -> str:
        cause = (
            "A scan filter does that. Give `stripes`, the |ℓx| and |ℓy| below which it cut, or "
            "`transfer_2d`."
            if self.is_filter
            else "Stripes of noise or a bright filament do that. Give `splits`, `noise_maps` or "
            "`noise_2d`, or mask them."
        )
        return (
            f"The map's power depends on direction: modes with ℓ at {self.angle:.0f}° from the x "
            f"axis have {self.ratio:.2g} times the {self.field} power of the others. {cause}"
        )


class Sectors:
    def __init__(self, patch: Patch, expected: np.ndarray, freedom_per_mode: float) -> None:
        """`expected` is the power on the modes of `rfft2`, [(E, B), y, x]."""
        grid, experiment = patch.grid, patch.experiment
        used, bins = _layout(grid, experiment.passband)
        if experiment.is_directional:
            # What was stated is not tested: its direction on a curved map is only a mean.
            factors = np.array([experiment.kept_of_sky(grid), experiment.kept_of_noise(grid)])
            is_stated = (abs(factors[grid.half] ** 2 - 1) > 1 - 1 / _FACTOR).any(0)
            plain = ~np.array([is_stated, is_stated]).take(used)
            used, bins = used[plain], bins[plain]
        self._used, self._bins = used, bins
        self._inverse = 1 / np.maximum(expected.take(used), 1e-30)
        self._members, self._freedom_per_mode = self._paired(None), freedom_per_mode

    def worst(self, power: np.ndarray, maps: int) -> Anisotropy | None:
        """`power` is the mean of so many maps."""
        sums, members = self._paired(power.take(self._used) * self._inverse), self._members
        even = members * sums.sum(1, keepdims=True) / members.sum(1, keepdims=True).clip(1)
        ratio = np.divide(sums, even, out=np.ones_like(even), where=even > 0).clip(1e-30)
        chi2 = members * self._freedom_per_mode * maps * (ratio - 1 - np.log(ratio))
        chi2[abs(np.log(ratio)) < np.log(_FACTOR)] = 0
        found = {}
        for field, evidence, ratios in zip(_ELL_RANGES, chi2, ratio, strict=True):
            if evidence[at := evidence.argmax()] >= _EVIDENT:
                angle = float(at + 1) % _SECTORS * 180 / _SECTORS
                found[Anisotropy(field, angle, float(ratios[at]))] = evidence[at]
        return max(found, key=lambda one: (one.is_filter, found[one]), default=None)

    def _paired(self, values: np.ndarray | None) -> np.ndarray:
        sums = np.bincount(self._bins, values, 2 * _SECTORS).reshape(2, _SECTORS)
        return sums + np.roll(sums, -1, axis=1)


@lru_cache(maxsize=4)
def _layout(grid: Flat, passband: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """The places in [(E, B), y, x] that are tested, and the field and sector of each."""
    (ly, lx), ell = grid.wavevector[grid.half], grid.ell[grid.half]
    tested = (passband[0] < ell) & (ell < passband[1]) & ((lx > 0) | (ly > 0))
    used = np.flatnonzero([tested & (a < ell) & (ell < b) for a, b in _ELL_RANGES.values()])
    sector = np.floor(np.arctan2(ly, lx) / np.pi * _SECTORS).astype(int) % _SECTORS
    return used, np.array([sector, sector + _SECTORS]).take(used)
