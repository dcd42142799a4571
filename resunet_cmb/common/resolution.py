"""The working pixel: the coarsest that holds all that a map can tell."""

import math
from functools import lru_cache

import numpy as np

from resunet_cmb.common.couplings import Couplings
from resunet_cmb.common.geometry import PAPER_PIXEL, Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import ELL, Spectra

PIXELS = tuple(PAPER_PIXEL * scale for scale in (1, 1.5, 2, 3, 4, 6))  # arcmin
PAPER_ONLY, ANY_PIXEL = (PAPER_PIXEL, PAPER_PIXEL), (PAPER_PIXEL, PIXELS[-1])
USELESS_NOISE = 300  # over the signal's power
OVERSAMPLING = 1.25  # of a map that is cut off while its signal is still strong
_COMPLETE_PIXEL = 1.6 * PAPER_PIXEL  # finer grids hold all but 1% of what makes lensing's B
_PLANE_SIDE = 96


def signal_limit(experiment: Experiment) -> float:
    """The ℓ beyond which the noise swamps the CMB. Excess power is not known yet."""
    spectra = Spectra.of()
    signal = spectra.tt_lensed if experiment.is_scalar else spectra.ee_lensed
    heard = USELESS_NOISE * signal * experiment.transfer(ELL) ** 2 >= experiment.noise_power(ELL)
    return float(np.max(ELL[heard], initial=0))


def working_pixel(
    *experiments: Experiment, sampled: float = math.inf, within: tuple[float, float] = ANY_PIXEL
) -> float:
    """In arcmin, for a map whose own pixels reach ℓ = `sampled`."""
    needed = max(
        min(signal_limit(one), OVERSAMPLING * min(one.lmax, sampled)) for one in experiments
    )
    finest, coarsest = within
    fitting = [p for p in PIXELS if p <= coarsest and Flat(pixel=p).nyquist >= needed]
    return max([finest, *fitting])


def coarseness(pixel: float) -> float:
    """The factor by which every scale on this grid is longer than on the paper's, or 1."""
    return max(pixel / PAPER_PIXEL, 1)


def is_complete(pixel: float) -> bool:
    """Whether such a grid holds the modes of E and κ that make lensing's B."""
    return pixel < _COMPLETE_PIXEL


@lru_cache(maxsize=8)
def lensing_beyond_grid(spectra: Spectra, pixel: float) -> np.ndarray:
    """The C^BB in µK² that lensing makes of modes too short for these pixels, for each of ELL.

    It is the whole of it less what the grid's own modes give to first order, aliases and all.
    """
    grid = Flat((_PLANE_SIDE, _PLANE_SIDE), pixel)
    ee, kappa = (grid.on_modes(cl) * grid.resolved for cl in (spectra.ee, spectra.kappa))
    own = Couplings(grid).b_power(ee, np.array([0 * kappa, kappa, 0 * kappa]))
    lacking = grid.ring_mean(grid.on_modes(spectra.bb_lensed) - own).clip(0)
    return np.interp(ELL, grid.ring_ell[1:], lacking[1:])
