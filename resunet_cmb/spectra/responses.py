"""What a theory predicts for the band powers: their windows, and how the estimator itself responds.

An estimate's response and noise bias depend on the sky's true lensing and E. To first order,

    <C_b> = Σ_ℓ W_bℓ C_ℓ + Σ_r s_br (V_r / V_r^calibration - 1),

where W are the windows of the band's own field, V_r = Σ (2ℓ + 1) C_ℓ over a range r of κ or of
unlensed E, and the slopes s come from pairs of skies that differ in that range alone.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS


class Variation(NamedTuple):
    spectrum: str  # its name in `Spectra`
    l_min: int
    l_max: int

    def variance(self, cl: np.ndarray) -> float:
        return float(cl[self.l_min : self.l_max] @ (2 * np.arange(self.l_min, self.l_max) + 1))


VARIATIONS = (
    *(Variation("kappa", *edges) for edges in pairwise((2, 250, 600, 1200, 2200, 3501))),
    *(Variation("ee", *edges) for edges in pairwise((2, 600, 1100, 1600, 2300, 3501))),
)


@dataclass(frozen=True)
class BandModel:
    field: np.ndarray  # [band]
    windows: np.ndarray  # [band, ℓ], from ℓ = 0
    variations: tuple[Variation, ...]
    variances: np.ndarray  # [variation], of the calibration's skies
    slopes: np.ndarray  # [band, variation]

    def of_bands(self, chosen: np.ndarray) -> "BandModel":
        parts = {name: getattr(self, name)[chosen] for name in ("field", "windows", "slopes")}
        return replace(self, **parts)

    def predict(
        self, *, kappa: Any, ee: Any, alpha: Any = None, tau: Any = None, calibration: float = 1.0
    ) -> np.ndarray:
        """Return the mean band powers of skies with these spectra.

        Args:
            kappa, alpha, tau: Plain C_ℓ from ℓ = 0 to 3500 or more, in rad² for α. None is 0.
            ee: The same of the unlensed E, in µK².
            calibration: A factor on the amplitude of the sky's Q and U in the map.
        """
        size = self.windows.shape[1]
        given = {"alpha": alpha, "kappa": kappa, "tau": tau, "ee": ee}
        spectra = {
            k: np.zeros(size) if cl is None else np.array(cl, float) for k, cl in given.items()
        }
        for name, cl in spectra.items():
            if cl.ndim != 1 or len(cl) < size or not np.isfinite(cl[:size]).all():
                raise ValueError(f"`{name}` must be a finite C_ℓ for ℓ = 0 to {size - 1} or more.")
        spectra["ee"] *= calibration**2
        ratios = [one.variance(spectra[one.spectrum]) for one in self.variations] / self.variances
        own = np.array([spectra[name][:size] for name in self.field])
        return np.sum(self.windows * own, axis=1) + self.slopes @ (ratios - 1)

    def slope(self, spectrum: str) -> np.ndarray:
        """What the slopes add to d C_b / d ln C, for all of one spectrum."""
        return self.slopes @ [one.spectrum == spectrum for one in self.variations]

    def responses(self) -> dict[str, np.ndarray]:
        """d C_b / d C_ℓ of each spectrum, [band, ℓ]; and d C_b / d ln `calibration`, [band]."""
        found = {name: self.windows * (self.field == name)[:, None] for name in DISTORTIONS}
        found["ee"] = np.zeros_like(self.windows)
        for (name, low, high), slope in zip(
            self.variations, self.slopes.T / self.variances[:, None], strict=True
        ):
            found[name][:, low:high] += np.outer(slope, 2 * np.arange(low, high) + 1)
        return found | {"calibration": 2 * self.slope("ee")}


def hartlap_factor(simulations: int, bands: int) -> float:
    """What makes the inverse of a simulated covariance unbiased (Hartlap et al. 2007)."""
    _require_invertible(simulations, bands, 2)
    return (simulations - bands - 2) / (simulations - 1)


def likelihood_factor(simulations: int, bands: int, parameters: int) -> float:
    """The factor on that inverse with which a Gaussian likelihood's intervals cover.

    With n skies, p bands and k parameters, the plain inverse makes a posterior's variance
    (n - p + k - 1) / (n - 1) times the ideal, while its noise raises that of the best fit by
    1 + (p - k) (n - p - 2) / ((n - p - 1) (n - p - 4)) (Percival et al. 2022).
    """
    _require_invertible(simulations, bands, 4)
    spare = simulations - bands
    scatter = 1 + max(bands - parameters, 0) * (spare - 2) / ((spare - 1) * (spare - 4))
    return (spare + min(parameters, bands) - 1) / (simulations - 1) / scatter


def _require_invertible(simulations: int, bands: int, spare: int) -> None:
    if simulations <= bands + spare:
        raise ValueError(
            f"A covariance from {simulations} skies cannot be inverted for {bands} bands. Use "
            "fewer bands, or several times as many `simulations` as bands."
        )
