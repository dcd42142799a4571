"""The amplitude of a scale-invariant α spectrum, with intervals from simulated skies.

So few modes carry it that its distribution is far from Gaussian. The intervals are Neyman's.
"""

from typing import NamedTuple

import numpy as np

_SHARES = np.append(0, np.geomspace(1e-4, 300, 60))  # of the fiducial amplitude
_ITERATIONS = 20
_BELT_PERCENTILES = (5, 15.87, 50, 84.13)  # for the 95% limit, the 68% interval and the median


class Amplitude(NamedTuple):
    """ℓ² C^αα / 2π in deg². The value and the interval may be negative, as an unbiased one must."""

    value: float
    sigma: float
    low: float  # of the 68% interval
    high: float
    upper_limit: float  # at 95%, and never below the limit that a typical null sky gives

    def __str__(self) -> str:
        return (
            f"{self.value:.2g} ± {self.sigma:.2g} deg², 68% in [{self.low:.2g}, {self.high:.2g}], "
            f"below {self.upper_limit:.2g} at 95%"
        )


class PairedPowers(NamedTuple):
    """The band powers [sky, band] of pairs of skies that differ in α."""

    null: np.ndarray
    fiducial: np.ndarray
    cross: np.ndarray  # of the null estimate with what α adds to it
    is_alpha: np.ndarray  # [band]

    def at(self, share: float) -> np.ndarray:
        """What these skies would give at `share` of the fiducial amplitude, and with α reversed.

        An estimate is n + √share a, so its power is n² ± 2 √share n a + share a².
        """
        cross = 2 * (self.cross - self.cross.mean(0))
        change = self.fiducial - self.null - cross
        # The other fields' bands only shift with α. Their scatter stays that of one sky.
        even = self.null + share * np.where(self.is_alpha, change, change.mean(0))
        return np.concatenate([even + np.sqrt(share) * cross, even - np.sqrt(share) * cross])


class AmplitudeFit:
    """Weights each band by its variance at the fitted amplitude, as maximum likelihood would.

        s = Σ w_b (P_b - P_b^null) / Σ w_b ΔP_b,      w_b = ΔP_b / σ_b(s)²

    s is the amplitude over the fiducial one, P the band powers and ΔP what the fiducial α adds to
    them. The simulated skies then give the distribution of s at each true amplitude.
    """

    def __init__(self, paired: PairedPowers, fiducial: float) -> None:
        """`fiducial` is the amplitude of the fiducial skies, in deg²."""
        self._fiducial = fiducial
        self._offset, self._slope = paired.null.mean(0), (paired.fiducial - paired.null).mean(0)
        self._scatter = paired.null.std(0)
        self._growth = np.maximum(paired.fiducial.std(0) - self._scatter, 0)
        draws = np.array([self._solve(paired.at(share)) for share in _SHARES])
        self._mean, self._sigma = draws.mean(1), draws.std(1)
        self._belts = np.maximum.accumulate(np.percentile(draws, _BELT_PERCENTILES, axis=1), 1)

    def __call__(self, power: np.ndarray) -> Amplitude:
        found = float(self._solve(power[None])[0])
        lowest, lower, median, upper = self._belts
        value = _share_giving(found, np.maximum.accumulate(self._mean))
        sigma = float(np.interp(value, _SHARES, self._sigma))
        limit = _share_giving(max(found, median[0]), lowest)
        shares = value, sigma, _share_giving(found, upper), _share_giving(found, lower), limit
        return Amplitude(*(self._fiducial * share for share in shares))

    def _solve(self, powers: np.ndarray) -> np.ndarray:
        share = np.zeros((len(powers), 1))
        for _ in range(_ITERATIONS):
            weights = self._slope / (self._scatter + share.clip(0) * self._growth) ** 2
            fitted = np.sum(weights * (powers - self._offset), 1) / (weights @ self._slope)
            share = (share + fitted[:, None]) / 2
        return fitted


def _share_giving(found: float, belt: np.ndarray) -> float:
    """Invert a rising curve over _SHARES, continuing it past both ends."""
    beyond = min(found - belt[0], 0) + max(found - belt[-1], 0)
    return float(np.interp(found, belt, _SHARES) + beyond)
