"""An instrument: its noise and its beam."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from resunet_cmb.common.flat_sky import ARCMIN

PAPER_BEAMS = {0.0: 0.0, 0.2: 1.0, 1.0: 1.4, 2.0: 1.4}


def gaussian_beam(ell: np.ndarray, fwhm: float) -> np.ndarray:
    """The flat-sky transfer function of a beam of `fwhm` arcmin."""
    return np.exp(-((fwhm * ARCMIN * ell) ** 2) / (16 * math.log(2)))


@dataclass(frozen=True)
class Curve:
    """A function of ℓ from a table: linear between its rows and constant beyond them."""

    ell: tuple[float, ...]
    values: tuple[float, ...]

    @classmethod
    def of(cls, ell: Any, values: Any) -> "Curve":
        return cls(tuple(map(float, ell)), tuple(map(float, values)))

    def __call__(self, ell: np.ndarray) -> np.ndarray:
        return np.interp(ell, self.ell, self.values)


@dataclass(frozen=True)
class Experiment:
    """White noise and a Gaussian beam, which measured curves may refine."""

    noise: float  # Δ_T in µK-arcmin; Q and U have √2 times more
    beam: float  # FWHM in arcmin
    noise_curve: Curve | None = None  # C_ℓ of the noise in E and in B, in place of the white level
    transfer_curve: Curve | None = None  # multiplies the beam

    def __post_init__(self) -> None:
        for name, unit in (("noise", "µK-arcmin"), ("beam", "arcmin")):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be 0 or more {unit}, not {getattr(self, name)}.")

    @classmethod
    def of(cls, noise: float, beam: float | None = None) -> "Experiment":
        """Return the experiment with this noise, which picks the paper's beam if none is given."""
        if beam is None and 0 <= noise < math.inf and noise not in PAPER_BEAMS:
            raise ValueError(
                f"The paper's experiments have noise 0, 0.2, 1 and 2 µK-arcmin. For {noise:g}, "
                "also give beam, the FWHM in arcmin."
            )
        return cls(float(noise), float(PAPER_BEAMS.get(noise, 0.0) if beam is None else beam))

    def __str__(self) -> str:
        return f"{self.noise:g} µK-arcmin with a {self.beam:g}′ beam"

    def transfer(self, ell: np.ndarray) -> np.ndarray:
        beam = gaussian_beam(ell, self.beam)
        return beam if self.transfer_curve is None else beam * self.transfer_curve(ell)

    def noise_power(self, ell: np.ndarray) -> np.ndarray:
        """C_ℓ of the noise in the Q, U, E or B map, in µK²."""
        if self.noise_curve is not None:
            return self.noise_curve(ell)
        return np.full(np.shape(ell), 2 * (self.noise * ARCMIN) ** 2)

    def deconvolved_noise(self, ell: np.ndarray) -> np.ndarray:
        """The noise power once the beam is divided out."""
        return self.noise_power(ell) / np.maximum(self.transfer(ell), 1e-8) ** 2
