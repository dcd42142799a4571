"""Finding a direction in which a patch has more or less E power than was stated."""

from typing import NamedTuple

import numpy as np

from resunet_cmb.estimators.interface import Patch

_ELL_RANGE = (400, 1500)  # where E stands above foregrounds, and a stripe is still wide
_SECTORS = 48  # in 180°. Each is tested together with the next.
_EVIDENT = 26.0  # in χ²: chance gives this to one patch in 50,000
_FACTOR = 1.6  # in power, below which a difference is not looked into


class Anisotropy(NamedTuple):
    angle: float  # of the modes' wavevectors, in degrees from the patch's x axis
    ratio: float  # their power over that of the other directions

    def __str__(self) -> str:
        cause = (
            "A scan filter does that. Give `stripes`, the |ℓx| and |ℓy| below which it cut."
            if self.ratio < 1
            else "Stripes of noise or a bright filament do that. Mask them, or remove those modes "
            "and give `stripes`."
        )
        return (
            f"The map's power depends on direction: modes with ℓ at {self.angle:.0f}° from the x "
            f"axis have {self.ratio:.2g} times the E power of the others. {cause}"
        )


class Sectors:
    def __init__(self, patch: Patch, expected: np.ndarray, freedom_per_mode: float) -> None:
        """`expected` is the E power on the modes of `rfft2`."""
        grid, half = patch.grid, patch.grid.half
        (ly, lx), ell = grid.wavevector[half], grid.ell[half]
        used = (_ELL_RANGE[0] < ell) & (ell < _ELL_RANGE[1]) & ((lx > 0) | (ly > 0))
        self._used = np.flatnonzero(
            used & (patch.experiment.kept(grid)[half] == 1) & (expected > 0)
        )
        turns = np.arctan2(ly, lx).take(self._used) / np.pi
        self._sector = np.floor(turns * _SECTORS).astype(int) % _SECTORS
        self._expected = expected.take(self._used)
        self._members, self._freedom_per_mode = self._paired(None), freedom_per_mode

    def worst(self, power: np.ndarray, maps: int) -> Anisotropy | None:
        """`power` is the mean of so many maps."""
        ratios = power.take(self._used) / self._expected
        if not ratios.any():
            return None
        sums, members = self._paired(ratios / ratios.mean()), self._members
        ratio = np.divide(sums, members, out=np.ones(_SECTORS), where=members > 0).clip(1e-30)
        chi2 = members * self._freedom_per_mode * maps * (ratio - 1 - np.log(ratio))
        chi2[abs(np.log(ratio)) < np.log(_FACTOR)] = 0
        if chi2[at := chi2.argmax()] < _EVIDENT:
            return None
        return Anisotropy(float((at + 1) % _SECTORS * 180 / _SECTORS), float(ratio[at]))

    def _paired(self, values: np.ndarray | None) -> np.ndarray:
        sums = np.bincount(self._sector, values, _SECTORS)
        return sums + np.roll(sums, -1)
