"""An instrument: its noise and its beam."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resunet_cmb.common.directional import Pattern, Steps, Stripes
from resunet_cmb.common.geometry import ARCMIN, Flat, cosine_ramp

PAPER_BEAMS = {0.0: 0.0, 0.2: 1.0, 1.0: 1.4, 2.0: 1.4}
_ROLL_OFF = 0.1  # the share of lmin and lmax over which the band's filter falls to zero
LEAST_TRANSFER = 1e-8  # below this, dividing by the beam stops
EXCESS_ELL = np.geomspace(30, 7000, 80)  # where an excess is tabulated
_CUT_POWER = 1e-7  # µK²: the noise that stands for what the filter takes away


def gaussian_beam(ell: np.ndarray, fwhm: float) -> np.ndarray:
    """b_ℓ = exp(-ℓ² θ² / (16 ln 2)) on the flat sky, for a FWHM θ of `fwhm` arcmin."""
    return np.exp(-((fwhm * ARCMIN * ell) ** 2) / (16 * math.log(2)))


def white_level(power: float | np.ndarray) -> float:
    """The Δ_T in µK-arcmin of white noise that has this C_ℓ in Q or U, in µK²."""
    return math.sqrt(power / 2) / ARCMIN


def spherical_beam(fwhm: float, lmax: int, spin: int = 0) -> np.ndarray:
    """The same on the sphere for ℓ = 0 to lmax, with ℓ(ℓ + 1) - s² for ℓ², as in healpy."""
    ell = np.arange(lmax + 1.0)
    return gaussian_beam(np.sqrt(np.maximum(ell * (ell + 1) - spin**2, 0)), fwhm)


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
    pixel_side: float = 0.0  # arcmin, if pixels average the sky and so have a window
    lmin: float = 0.0
    lmax: float = math.inf
    stripes: Stripes | None = None
    sky_pattern: Pattern | None = None  # how the transfer depends on direction
    noise_pattern: Pattern | None = None  # and how the noise does
    efficiency: float = 1.0  # the amplitude of the sky's polarization in the map, over the model's
    excess: Curve | None = None  # C^BB of foregrounds and noise that nobody stated
    excess_ee: float = 1.0  # their C^EE over that, which for dust is about 2
    patchiness: float = 0.0  # the deviation of the log of their amplitude from place to place
    is_scalar: bool = False  # the map is temperature, which every C_ℓ above then refers to
    has_sources: bool = False  # some of its excess is from point sources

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
                "also give `beam`, the FWHM in arcmin."
            )
        return cls(float(noise), float(PAPER_BEAMS.get(noise, 0.0) if beam is None else beam))

    def __str__(self) -> str:
        return f"{self.noise:g} µK-arcmin with a {self.beam:g}′ beam"

    def transfer(self, ell: np.ndarray) -> np.ndarray:
        """What multiplies the sky's modes but not the noise's: beam × pixel window × any table.

        The efficiency is part of it.
        A square pixel of side s has the window sinc(ℓx s/2) sinc(ℓy s/2) ≈ exp(-ℓ² s² / 24).
        """
        pixel_window = np.exp(-((ell * self.pixel_side * ARCMIN) ** 2) / 24)
        beam = self.efficiency * gaussian_beam(ell, self.beam) * pixel_window
        return beam if self.transfer_curve is None else beam * self.transfer_curve(ell)

    @property
    def is_band_limited(self) -> bool:
        return self.lmin > 0 or self.lmax < math.inf

    @property
    def passband(self) -> tuple[float, float]:
        """The range of ℓ that `band` leaves untouched."""
        return (1 + _ROLL_OFF) * self.lmin, (1 - _ROLL_OFF) * self.lmax

    def band(self, ell: np.ndarray) -> np.ndarray:
        """The filter on sky and noise alike that keeps lmin to lmax."""
        rising = cosine_ramp((ell / self.lmin - 1) / _ROLL_OFF) if self.lmin else 1
        return rising * cosine_ramp((1 - ell / self.lmax) / _ROLL_OFF)

    @property
    def is_directional(self) -> bool:
        return bool(self.stripes or self.sky_pattern or self.noise_pattern)

    @property
    def is_filtered(self) -> bool:
        return self.is_band_limited or self.is_directional

    def kept_of_sky(self, grid: Flat) -> np.ndarray:
        """The factor on each of a grid's modes besides `transfer`. It acts on the excess too."""
        return self._kept(grid, self.sky_pattern)

    def kept_of_noise(self, grid: Flat) -> np.ndarray:
        """The same for the amplitude of the noise."""
        return self._kept(grid, self.noise_pattern)

    def _kept(self, grid: Flat, pattern: Pattern | None) -> np.ndarray:
        kept = self.band(grid.ell) if self.is_band_limited else np.ones(grid.shape)
        kept = kept * self.stripes.kept(grid) if self.stripes else kept
        return kept * pattern.amplitude(grid) if pattern else kept

    def along(self, steps: Steps) -> "Experiment":
        """The same on a grid where the map's own axes run so."""
        return replace(
            self,
            stripes=self.stripes and self.stripes.along(steps),
            sky_pattern=self.sky_pattern and self.sky_pattern.along(steps),
            noise_pattern=self.noise_pattern and self.noise_pattern.along(steps),
        )

    def with_noise_times(self, factor: float) -> "Experiment":
        """The same instrument with `factor` times the noise in amplitude."""
        curve = self.noise_curve
        scaled = curve and Curve.of(curve.ell, factor**2 * np.array(curve.values))
        return replace(self, noise=self.noise * factor, noise_curve=scaled)

    def noise_power(self, ell: np.ndarray) -> np.ndarray:
        """C_ℓ of the noise in µK². White noise has 2 Δ_T² in Q, U, E or B, and Δ_T² in T."""
        if self.noise_curve is not None:
            return self.noise_curve(ell)
        return np.full(np.shape(ell), (1 if self.is_scalar else 2) * (self.noise * ARCMIN) ** 2)

    def excess_power(self, ell: np.ndarray) -> np.ndarray:
        """C^BB in µK². Unlike the noise, it does not follow the map's depth."""
        return np.zeros(np.shape(ell)) if self.excess is None else self.excess(ell)

    def deconvolved_noise(self, ell: np.ndarray) -> np.ndarray:
        """N_ℓ / b_ℓ² in µK²: noise and excess with the beam divided out. Huge outside the band."""
        band = self.band(ell)
        noise = self.noise_power(ell) + self.excess_power(ell) + (1 - band) * _CUT_POWER
        return noise / np.maximum(self.transfer(ell) * band**2, LEAST_TRANSFER) ** 2
