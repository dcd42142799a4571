"""Noise forecasts of the plain and the iterated quadratic estimators.

Iterating follows Smith et al. (2012, arXiv:1010.0048), as Guzman and Meyers extend it to three
fields. If B[C^EE, C^θθ] is the B power that the fields make of E, each round leaves

    C^BB,left = B[C^EE, C^θθ] - B[C^EE² / (C^EE + n), C^θθ² / (C^θθ + N_L)],

which with the instrument's noise n gives the next N_L. That is in rad² for α, and has no unit
for κ and τ.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import fft

from resunet_cmb.common.couplings import Couplings
from resunet_cmb.common.flat_skies import DISTORTIONS
from resunet_cmb.common.geometry import ARCMIN, PAPER_PIXEL, Flat
from resunet_cmb.common.instrument import Curve, Experiment
from resunet_cmb.common.resolution import coarseness, is_complete
from resunet_cmb.common.theory import ELL, LMAX, Spectra

PAPER_LMAX = 6100
ITERATIONS = 25
NOISE_FLOOR = 1e-14  # µK², so that a noiseless experiment has finite weights


class Forecast(NamedTuple):
    """N_L of α, κ and τ for L = 0 to 7000."""

    plain: dict[str, np.ndarray]
    iterated: dict[str, np.ndarray]


class Iteration(NamedTuple):
    """One round of the iterated estimator, as curves for ℓ = 0 to 7000."""

    b_power: np.ndarray  # what the earlier rounds left, without the instrument's noise
    response: np.ndarray  # 1 / N_L, [field, L]


class Theory:
    """The estimators' sums for one noise curve, on a Fourier plane with modes `spacing` apart.

    `noise` is C_ℓ in µK² for ℓ = 0 to 7000, with the beam divided out.
    The E mode lies on the map's grid and the other mode runs to `lmax`, as in the paper. On pixels
    coarser than the paper's, `lmax` and `spacing` shrink in proportion. `information` is what other
    data add to each field's 1 / N_L.
    """

    def __init__(
        self,
        spectra: Spectra,
        noise: np.ndarray,
        *,
        pixel: float = PAPER_PIXEL,
        spacing: float = 48.0,
        lmax: float = PAPER_LMAX,
        information: tuple[Curve, ...] = (),
    ) -> None:
        nyquist, scale = Flat(pixel=pixel).nyquist, coarseness(pixel)
        spacing, lmax = spacing / scale, lmax / scale
        reach = min(nyquist, lmax) + lmax + LMAX / scale
        side = fft.next_fast_len(math.ceil(reach / spacing), True)
        self.plane = plane = Flat((side, side), 2 * math.pi / (side * spacing) / ARCMIN)
        self.couplings = Couplings(plane)
        self.in_range = (plane.ell > 0) & (plane.ell < lmax)
        self.on_grid = self.in_range & np.all(abs(plane.wavevector) < nyquist, axis=0)
        self.noise = np.interp(plane.ell, ELL, noise) + NOISE_FLOOR
        self.ee = plane.on_modes(spectra.ee) * self.on_grid
        self.added = np.array([curve(plane.ell) for curve in information]) if information else 0
        self.ee_lensed = plane.on_modes(spectra.ee_lensed)
        # Without noise the B power from beyond the tables matters; α and κ fall there as 1 / L².
        tail = (plane.ell > 0) * (LMAX / np.maximum(plane.ell, LMAX)) ** 2
        self.fields = tail * [np.interp(plane.ell, ELL, getattr(spectra, f)) for f in DISTORTIONS]
        self.bb = self.couplings.b_power(self.ee, self.fields)
        if not is_complete(pixel):
            own = self.couplings.b_power(self.ee, self.fields * [[[0]], [[1]], [[0]]])
            self.bb += np.maximum(plane.on_modes(spectra.bb_lensed) - own, 0)

    def plain(self, with_ee: bool = False) -> np.ndarray:
        """1 / N_L with nothing undone, [field, L]."""
        response = self._eb(self.ee**2 / (self.ee_lensed + self.noise), self.bb)
        return self._curve(response + self.added + (self._ee() if with_ee else 0))

    def b_power(self) -> np.ndarray:
        """The B power that α, κ and τ make, for ℓ = 0 to 7000."""
        return self._curve(self.bb)

    def iterations(self, with_ee: bool = False) -> Iterator[Iteration]:
        """Each round removes the B power that Wiener-filtered E, α, κ and τ predict."""
        known_e = self.ee**2 / (self.ee + self.noise)
        from_ee = self._ee() if with_ee else 0
        left = self.bb
        while True:
            response = np.maximum(self._eb(known_e, left) + from_ee + self.added, 0)
            yield Iteration(self._curve(left), self._curve(response))
            known_fields = self.fields**2 * response / (1 + self.fields * response)
            left = np.maximum(self.bb - self.couplings.b_power(known_e, known_fields), 0)

    def _eb(self, e_weight: np.ndarray, b_power: np.ndarray) -> np.ndarray:
        return self.couplings.eb_response(e_weight, self.in_range / (abs(b_power) + self.noise))

    def _ee(self) -> np.ndarray:
        return self.couplings.ee_response(self.ee, self.on_grid / (self.ee_lensed + self.noise))

    def _curve(self, modes: np.ndarray) -> np.ndarray:
        rings = np.log(np.maximum(self.plane.ring_mean(modes)[..., 1:], 1e-30))
        centres = np.log(self.plane.ring_ell[1:])
        log_ell = np.log(np.maximum(ELL, 1))
        return np.exp(
            np.apply_along_axis(lambda ring: np.interp(log_ell, centres, ring), -1, rings)
        )


@lru_cache(maxsize=16)
def forecast(
    experiment: Experiment,
    spectra: Spectra | None = None,
    *,
    pixel: float = PAPER_PIXEL,
    with_ee: bool = False,
    information: tuple[Curve, ...] = (),
) -> Forecast:
    """Return the EB noise curves, or those of EB and EE together, with any `information`."""
    noise = experiment.deconvolved_noise(ELL)
    theory = Theory(spectra or Spectra.of(), noise, pixel=pixel, information=information)
    last = next(islice(theory.iterations(with_ee), ITERATIONS - 1, None))
    curves = (theory.plain(with_ee), last.response)
    return Forecast(*(dict(zip(DISTORTIONS, 1 / response, strict=True)) for response in curves))
