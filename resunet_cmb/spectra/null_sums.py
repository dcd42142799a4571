"""The sums behind the null tests, on one piece. Each has a known mean on a sound map.

With S the filtered E as Q + iU, and r the weighted B, lensing shows in the divergence of the flow
Re(∇S* r). No deflection by matter gives it a curl. The network's E and B are delensed, so its curl
is measured with the low noise of an iterated estimator.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise

import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.couplings import Weights
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import LEAST_TRANSFER, Experiment
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.pure_modes import pure_modes
from resunet_cmb.estimators.quadratic.estimator import FourierGradients
from resunet_cmb.spectra.bands import averaging
from resunet_cmb.spectra.gauges import b_left
from resunet_cmb.spectra.pseudo_spectra import Footprint

FIELD_BANDS = tuple(pairwise((60, 250, 500, 750, 1000, 1500, 2000, 3000)))  # of L
SPLIT_BANDS = tuple(pairwise((100, 600, 1200, 3000)))  # of ℓ
TEMPERATURE_CHECKS = ("t_versus_p", "t_curl")


def sky_sums(
    fields: dict[str, np.ndarray],
    window: np.ndarray,
    e_and_b: np.ndarray,
    footprint: Footprint,
    spectra: Spectra,
) -> np.ndarray:
    """The power of the curl, and α × κ, as [2, band]. `e_and_b` is from `gauges.left_modes`."""
    grid = footprint.patch.grid
    curl, _ = _flow(footprint.patch.experiment, grid, spectra, of_noise=False)(*e_and_b)
    alpha, kappa = footprint.modes(np.array([fields["alpha"], fields["kappa"]]), window)
    products = np.array([abs(curl) ** 2, (alpha * kappa.conj()).real]).reshape(2, -1)
    return products @ averaging(grid, FIELD_BANDS).T


def temperature_sums(
    checks: Mapping[str, np.ndarray], window: np.ndarray, footprint: Footprint
) -> np.ndarray:
    """The power of each of TEMPERATURE_CHECKS, [check, band]."""
    modes = footprint.modes(np.array([checks[name] for name in TEMPERATURE_CHECKS]), window)
    return abs(modes.reshape(len(modes), -1)) ** 2 @ averaging(footprint.patch.grid, FIELD_BANDS).T


def split_sums(
    qu: np.ndarray, differences: np.ndarray, footprint: Footprint, spectra: Spectra
) -> np.ndarray:
    """For a map [y, x, 2] and differences of splits [n, 2, y, x], return [n, sum].

    The map's E times a difference's E shows unequal gains, and times its B unequal angles: each in
    SPLIT_BANDS. Then comes the power of the lensing that this B implies, in FIELD_BANDS.
    """
    if not len(differences):
        return np.zeros((0, 2 * len(SPLIT_BANDS) + len(FIELD_BANDS)))
    grid, experiment = footprint.patch.grid, footprint.patch.experiment
    taper, spin = pure_modes(footprint.patch).taper * footprint.softly_owned, grid.spin[grid.half]
    q, u = fourier.rfft2(
        np.array([np.moveaxis(qu[..., :2], -1, 0), *differences]) * taper
    ).swapaxes(0, 1)
    (sky, *of_e), (_, *of_b) = spin.real * q + spin.imag * u, spin.real * u - spin.imag * q
    ell = grid.ell[grid.half]
    signal = grid.on_modes(spectra.ee_lensed)[grid.half] * experiment.transfer(ell) ** 2
    noise = experiment.noise_power(ell)
    sky = sky * signal / (signal + noise + experiment.excess_power(ell))
    flow, found = _flow(experiment, grid, spectra, of_noise=True), []
    for e, b in zip(of_e, of_b, strict=True):
        leaks = (np.array([e, b]) * sky.conj() / noise).real.reshape(2, -1)
        lensing = averaging(grid, FIELD_BANDS) @ abs(flow(sky, b)[1].ravel()) ** 2
        found.append(np.append(leaks @ averaging(grid, SPLIT_BANDS).T, lensing))
    return np.array(found)


class _Flow:
    def __init__(
        self, experiment: Experiment, grid: Flat, spectra: Spectra, *, of_noise: bool
    ) -> None:
        """B is that of noise as it is observed, or else what a deconvolved estimate leaves."""
        ell, ones = grid.ell, np.ones(grid.shape)
        used = (
            (experiment.band(ell) == 1)
            * grid.resolved
            * (experiment.transfer(ell) > LEAST_TRANSFER)
        )
        power = experiment.noise_power(ell) if of_noise else b_left(experiment, ell, spectra)
        self._gradients = FourierGradients(Weights(grid, ones, ones, 1 / power, used), False)
        self._unit = (grid.wavevector / np.maximum(ell, 1))[grid.half]

    def __call__(self, e: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The modes of the flow across L, and along it."""
        (*_, along_y, along_x), _ = self._gradients.products(e.astype("F"), b.astype("F"))
        y, x = self._unit
        return y * along_x - x * along_y, y * along_y + x * along_x


_flow = lru_cache(maxsize=4)(_Flow)
