"""Checking a map's own power against the unit and the noise that were stated for it."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment, white_level
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import Modes, pure_modes

_NOISE_POWER_TOLERANCE = 1.5
_SIGNAL_POWER_TOLERANCE = 3.0
_MOST_SKY_B = 2.5  # times the fiducial lensing B, to allow for α, aliasing and other cosmologies
_MOST_LEAK = 0.25  # a wrong sign of U gives 0.5, and a rotation by 10° gives 0.12
_ALIASING_SLACK = 2.0  # it is not quite white
_FEWEST_MODES = 60
_PEAKS = (300, 1500)  # the ℓ of the acoustic peaks of E
_SMALL_SCALES = 0.65  # of the highest ℓ: beyond this, B is mostly noise
_SWAMPED = 20.0  # in power, beyond which no foreground is allowed for
_LOUDEST_SIGNAL = 1e4  # in power. Beyond this, only a wrong unit will explain it.
_LEAK_DEVIATIONS, _NOISE_DEVIATIONS = 5, 2  # that chance is allowed


class MeasuredPower(NamedTuple):
    """A map's power over what is expected of it."""

    signal: float  # of E and B near the acoustic peaks
    leak: float  # the share of E there that shows as B
    white_level: float  # the Δ_T in µK-arcmin that gives the small-scale B, less the sky's
    noise: float  # of small-scale B less the fiducial sky's, in units of the noise
    least_noise: float  # the same if the sky had as much B as is credible
    most_noise: float  # and if it had none


class _Expectation:
    def __init__(self, patch: Patch, spectra: Spectra) -> None:
        grid, experiment = patch.grid, patch.experiment
        self.peaks, self.small, at_peaks, at_small = _levels(experiment, grid, spectra)
        weight = pure_modes(patch).taper ** 2
        seen_share = float(weight.mean())
        self.to_power = grid.step**4 / grid.area / max(seen_share, 1e-30)
        self.unevenness = patch.mean_variance(weight)
        modes = len(self.peaks) * seen_share, len(self.small) * seen_share
        self.enough = min(modes) >= _FEWEST_MODES
        if self.enough:
            self.scatter, self.noise_scatter = (count**-0.5 for count in modes)
            others = at_peaks.noise * self.unevenness + at_peaks.excess
            self.e, self.b = at_peaks.ee + others, at_peaks.bb + others
            self.noise = at_small.noise * self.unevenness + 1e-30
            self.sky_b, self.excess = at_small.bb, at_small.excess
            self.aliasing = most_aliasing(experiment, spectra)


class _Levels(NamedTuple):
    """Mean powers over some modes, in µK²."""

    ee: float
    bb: float
    noise: float
    excess: float


@lru_cache(maxsize=8)
def _levels(
    experiment: Experiment, grid: Flat, spectra: Spectra
) -> tuple[np.ndarray, np.ndarray, _Levels, _Levels]:
    """The modes of `rfft2` near the peaks and on small scales, and what is expected of each set."""
    bottom, highest = experiment.passband
    ell, top = grid.ell[grid.half], min(grid.nyquist, highest)
    first, last = min(_PEAKS[0], top / 3), min(top, _PEAKS[1] + bottom)
    peaks = np.flatnonzero((ell > max(bottom, first)) & (ell < last))
    small = np.flatnonzero((ell > max(bottom, _SMALL_SCALES * top)) & (ell < top))
    of_sky = experiment.kept_of_sky(grid)[grid.half] ** 2
    beam = experiment.transfer(ell) ** 2 * of_sky
    powers = (
        *(np.interp(ell, ELL, cl) * beam for cl in (spectra.ee_lensed, spectra.bb_lensed)),
        experiment.noise_power(ell) * experiment.kept_of_noise(grid)[grid.half] ** 2,
        experiment.excess_power(ell) * of_sky,
    )
    at_peaks, at_small = (
        _Levels(*(power.take(modes).sum() / max(len(modes), 1) for power in powers))
        for modes in (peaks, small)
    )
    return peaks, small, at_peaks, at_small


_expectation = lru_cache(maxsize=4)(_Expectation)


@lru_cache(maxsize=8)
def most_aliasing(experiment: Experiment, spectra: Spectra) -> float:
    """Pixels of side π / lmax spread the variance of shorter modes evenly over E and B."""
    shorter = (experiment.lmax < ELL) * spectra.ee_lensed * experiment.transfer(ELL) ** 2
    variance = float(shorter @ ELL) / (2 * np.pi)
    return _ALIASING_SLACK * variance * (np.pi / experiment.lmax) ** 2 / 2


def measure_power(modes: Modes, patch: Patch, spectra: Spectra) -> MeasuredPower | None:
    """Compare a map's modes in µK with theory. None if there are too few of them to tell."""
    expected = _expectation(patch, spectra)
    if not expected.enough:
        return None

    def power(field: np.ndarray, places: np.ndarray) -> float:
        chosen = field.take(places).astype(complex)
        return float(np.vdot(chosen, chosen).real) / len(places) * expected.to_power

    e_power, b_power = power(modes.e, expected.peaks), power(modes.pure_b, expected.peaks)
    signal = (e_power + b_power) / (expected.e + expected.b)
    credible_b = signal * expected.b * (1 + _LEAK_DEVIATIONS * expected.scatter)
    leak = (b_power - credible_b) / max(signal * (expected.e - expected.b), 1e-300)
    angle_error = expected.scatter * math.sqrt(expected.e * expected.b) / 2
    angle_error /= max(expected.e - expected.b, 1e-300)
    angle = max(abs(modes.rotation) - _LEAK_DEVIATIONS * angle_error, 0)
    leak = max(leak, math.sin(2 * angle) ** 2)
    small = power(modes.pure_b, expected.small)
    chance = 1 + _NOISE_DEVIATIONS * expected.noise_scatter
    most_sky = _MOST_SKY_B * expected.sky_b + expected.excess + expected.aliasing
    bounds = ((1, expected.sky_b + expected.excess), (1 / chance, most_sky), (chance, 0))
    noises = [max(small * luck - sky, 0) for luck, sky in bounds]
    level = white_level(noises[0] / expected.unevenness)
    return MeasuredPower(signal, leak, level, *(noise / expected.noise for noise in noises))


def require_plausible(qu: np.ndarray, patch: Patch, spectra: Spectra) -> None:
    """Stop if Q and U, [y, x, 2], cannot be the CMB in µK with the patch's noise."""
    measured = measure_power(pure_modes(patch)(qu), patch, spectra)
    require_polarization(measured)
    require_levels(measured, patch)


def require_polarization(measured: MeasuredPower | None) -> None:
    """Stop if the map is far from the CMB in µK, whatever its noise and foregrounds."""
    if measured is None:
        return
    if not 1 / _SIGNAL_POWER_TOLERANCE**2 < measured.signal < _LOUDEST_SIGNAL:
        raise ValueError(
            f"The amplitude of Q and U is {math.sqrt(measured.signal):.2g} times the CMB's in µK. "
            "Check their unit (`unit` takes K, mK or uK), pixel size and beam."
        )
    if measured.signal > _SWAMPED:
        raise ValueError(
            f"This is no map of the CMB: Q and U have {measured.signal:.2g} times its power at its "
            "acoustic peaks. Check the unit, and mask bright foregrounds."
        )
    if measured.leak > _MOST_LEAK and measured.signal < _SIGNAL_POWER_TOLERANCE:
        raise ValueError(
            "Much of the map's E appears as B, as when U has the wrong sign or Q and U are "
            "swapped. Check their order, and state the `convention` of U: IAU or COSMO."
        )


def require_levels(measured: MeasuredPower | None, patch: Patch) -> None:
    """Stop if the map's noise or its acoustic peaks are not the patch's."""
    if measured is None:
        return
    if measured.least_noise > _NOISE_POWER_TOLERANCE or (
        measured.most_noise < 1 / _NOISE_POWER_TOLERANCE
    ):
        raise ValueError(
            f"The map's small-scale power gives a noise of {measured.white_level:.2g} µK-arcmin, "
            f"not the stated {patch.experiment.noise:.2g}. Give `noise` as Δ_T, or leave it "
            "out to have it measured. Add `ivar` if it is uneven, and `lmax` if the map was "
            "filtered. Pass the map untapered, with a mask for its gaps."
        )
    if not 1 / _SIGNAL_POWER_TOLERANCE < measured.signal < _SIGNAL_POWER_TOLERANCE:
        raise ValueError(
            f"Q and U have {measured.signal:.2g} times the CMB's power at its acoustic peaks. "
            "Check the unit, pixel size and beam. Pass it untapered, with bright sources masked."
        )
