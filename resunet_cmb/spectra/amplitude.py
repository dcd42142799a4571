"""The amplitude of a scale-invariant α spectrum, with intervals from simulated skies.

So few modes carry it that its distribution is far from Gaussian. The intervals are Neyman's.
"""

from typing import NamedTuple

import numpy as np

from resunet_cmb.common.theory import scale_invariant

_SHARES = np.append(0, np.geomspace(1e-3, 300, 40))  # of the fiducial amplitude
_ITERATIONS = 8
_MIXTURES = 3000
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
            f"{self.value:.2g} ± {self.sigma:.2g} {self.unit}, 68% in [{self.low:.2g}, "
            f"{self.high:.2g}], below {self.upper_limit:.2g} at 95%"
        )

    @property
    def unit(self) -> str:
        """That of all five numbers."""
        return "deg²"


class PublishedAmplitude(Amplitude):
    """A_CB, as published limits have it: L(L + 1) C^αα / 2π in 10⁻⁴ rad²."""

    @classmethod
    def of(
        cls, amplitude: Amplitude, windows: np.ndarray, shares: np.ndarray
    ) -> "PublishedAmplitude":
        """The two shapes differ at low L, so the fit's bands and their `shares` in it matter."""
        ell = np.arange(windows.shape[1])
        ratios = windows @ published_spectrum(ell) / (windows @ scale_invariant(1.0)[ell])
        return cls(*(number / float(shares @ ratios) for number in amplitude))

    @property
    def unit(self) -> str:
        return "× 10⁻⁴ rad²"


def published_spectrum(ell: np.ndarray) -> np.ndarray:
    """C^αα in rad² for A_CB = 1."""
    return (ell >= 2) * 2e-4 * np.pi / np.maximum(ell * (ell + 1), 1)


class PairedPowers(NamedTuple):
    """The band powers [sky, band] of pairs of skies that differ in α.

    At a share s of the fiducial amplitude an estimate is n + √s a, so its power is
    n² + 2 √s n a + s a².
    """

    null: np.ndarray  # n²
    cross: np.ndarray  # n a
    added: np.ndarray  # a²

    def at(self, share: float) -> np.ndarray:
        """What these skies would give at that share, and with α reversed."""
        even, odd = self.null + share * self.added, 2 * np.sqrt(share) * self.cross
        return np.concatenate([even + odd, even - odd])

    def of_bands(self, chosen: np.ndarray) -> "PairedPowers":
        return PairedPowers(*(part[:, chosen] for part in self))

    def mixed(
        self, modes: list[tuple[np.ndarray, np.ndarray]], rng: np.random.Generator
    ) -> "PairedPowers":
        """Many more skies, with the same mean powers. `modes` has n and a of the first bands.

        A hundred skies fix no 5% tail. But a sum Σ c_i n_i of Gaussian skies with Σ c_i² = 1 is
        another such sky, and these sums use the product of every pair of them. The other bands
        hold many modes and little weight, and are taken from skies at random.
        """
        count = len(self.null)
        null, cross, added = (part[rng.permutation(_MIXTURES) % count] for part in self)
        first, second = rng.standard_normal((2, _MIXTURES, count))
        for factors in (first, second):
            factors /= np.linalg.norm(factors, axis=1, keepdims=True)
        for band, (n, a) in enumerate(modes):
            null[:, band] = np.sum(first @ (n @ n.T) * first, axis=1)
            cross[:, band] = np.sum(first @ (n @ a.T) * second, axis=1)
            added[:, band] = np.sum(second @ (a @ a.T) * second, axis=1)
        null += self.null.mean(0) - null.mean(0)
        added += self.added.mean(0) - added.mean(0)
        return PairedPowers(null, cross, added)


class AmplitudeFit:
    """Weights each band by its variance at the fitted amplitude, as maximum likelihood would.

        s = Σ w_b (P_b - P_b^null) / Σ w_b ΔP_b,      w_b = ΔP_b / σ_b(s)²

    s is the amplitude over the fiducial one, P the band powers and ΔP what the fiducial α adds to
    them. The simulated skies then give the distribution of s at each true amplitude.
    """

    def __init__(self, paired: PairedPowers, fiducial: float) -> None:
        """`fiducial` is the amplitude of the fiducial skies, in deg²."""
        self._fiducial = fiducial
        self._offset, self._slope = paired.null.mean(0), paired.added.mean(0)
        self._variances = np.array(
            [paired.null.var(0), 4 * paired.cross.var(0), paired.added.var(0)]
        )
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

    def shares(self, share: float) -> np.ndarray:
        """How much of the fit rests on each band, at this share of the fiducial amplitude."""
        parts = self._weights(np.array([share]))[0] * self._slope
        return parts / parts.sum()

    def _weights(self, share: np.ndarray) -> np.ndarray:
        return self._slope / (np.array([share**0, share, share**2]).T @ self._variances)

    def _solve(self, powers: np.ndarray) -> np.ndarray:
        share, excess = np.zeros(len(powers)), powers - self._offset
        for _ in range(_ITERATIONS):
            weights = self._weights(share)
            fitted = np.einsum("nb,nb->n", weights, excess) / (weights @ self._slope)
            share = (share + fitted.clip(0)) / 2
        return fitted


def _share_giving(found: float, belt: np.ndarray) -> float:
    """Invert a rising curve over _SHARES, continuing it past both ends."""
    beyond = min(found - belt[0], 0) + max(found - belt[-1], 0)
    return float(np.interp(found, belt, _SHARES) + beyond)
