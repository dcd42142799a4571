"""Null tests: whether a map's `null_sums` are those of the skies that calibrated it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from resunet_cmb.spectra.bands import Ranges
from resunet_cmb.spectra.null_sums import FIELD_BANDS, SPLIT_BANDS, TEMPERATURE_CHECKS

MEANINGS = {
    "curl": "the curl of the deflection",
    "alpha_kappa": "α × κ",
    "t_versus_p": "κ from T less κ from Q and U",
    "t_curl": "the curl from T",
    "split_gain": "E of the splits' difference × E",
    "split_angle": "B of the splits' difference × E",
    "split_lensing": "lensing in the splits' difference",
}


class NullTest(NamedTuple):
    l_min: np.ndarray
    l_max: np.ndarray
    deviations: np.ndarray  # from the skies' mean, in their σ: [map or each difference, band]
    p_value: float


@dataclass(frozen=True)
class NullSkies:
    """The sums of the calibration's skies, less the part that follows their gauges."""

    null: np.ndarray  # [sky, test, band]
    added: np.ndarray  # what the fiducial α adds to them
    per_gauge: np.ndarray  # [gauge, test, band]
    splits: np.ndarray  # [sky, sum], with no skies unless the noise came from splits
    highest_mode: float

    def tests(
        self, sums: np.ndarray, gauges: np.ndarray, splits: np.ndarray, alpha_share: float
    ) -> dict[str, NullTest]:
        """Of one map, whose α has this share of the fiducial power."""
        own = sums - np.tensordot(gauges, self.per_gauge, 1)
        names = ("curl", "alpha_kappa", *TEMPERATURE_CHECKS)[: len(own)]
        # α × κ is linear in α. The rest feel only the α that is not undone, which soon levels off.
        shares = [[alpha_share if n == "alpha_kappa" else min(alpha_share, 1)] for n in names]
        skies = self.null + np.sqrt(shares) * self.added
        used = np.array(FIELD_BANDS)[:, 1] <= max(self.highest_mode, FIELD_BANDS[0][1])
        found = {
            name: _compared(own[None, row], skies[:, row], FIELD_BANDS, used)
            for row, name in enumerate(names)
        }
        if len(splits) and len(self.splits):
            cuts = [len(SPLIT_BANDS), 2 * len(SPLIT_BANDS)]
            gain, angle, lensing = zip(
                *(np.split(sums, cuts, axis=1) for sums in (splits, self.splits)), strict=True
            )
            # The noise was measured from these very differences, so only its shape in L is a test.
            ours, theirs = (power / power[:, used].sum(1, keepdims=True) for power in lensing)
            found |= {
                "split_gain": _compared(gain[0], gain[1], SPLIT_BANDS),
                "split_angle": _compared(angle[0], angle[1], SPLIT_BANDS),
                "split_lensing": _compared(ours, theirs, FIELD_BANDS, np.append(used[1:], False)),
            }
        return {name: test for name, test in found.items() if test.deviations.size}


def _compared(
    found: np.ndarray, skies: np.ndarray, bands: Ranges, used: np.ndarray | bool = True
) -> NullTest:
    """Hotelling's test, which allows for a mean and a covariance S that come from n skies.

    For a departure d in p bands, n (n - p) dᵀ S⁻¹ d / (p (n² - 1)) follows F(p, n - p). The rows of
    `found` are independent, and their p-values are combined as Fisher's -2 Σ ln p.
    """
    used = used & (skies.std(0) > 0)
    found, skies, (l_min, l_max) = found[:, used], skies[:, used], np.array(bands)[used].T
    (count, size), deviations = skies.shape, (found - skies.mean(0)) / skies.std(0, ddof=1)
    if not size:
        return NullTest(l_min, l_max, deviations, np.nan)
    correlation = np.atleast_2d(np.corrcoef(skies, rowvar=False))
    squared = np.sum(deviations.T * np.linalg.solve(correlation, deviations.T), axis=0)
    each = special.fdtrc(
        size, count - size, squared * count * (count - size) / size / (count**2 - 1)
    )
    p_value = special.chdtrc(2 * len(each), -2 * np.log(each.clip(1e-300)).sum())
    return NullTest(l_min, l_max, deviations, float(p_value))
