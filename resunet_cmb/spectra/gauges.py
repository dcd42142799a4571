"""Gauges of a sky that the noise bias follows: the B that is left in bands of ℓ, and its E.

The simulated skies are never quite the map's. What they lack or have too much of shows in these
gauges, and probes of known shape tell how far each band power moves with each of them. Since the
network's B is delensed and derotated, a real α or more lensing hardly shows there. Temperature
adds its own power in bands. One of those stands for its amplitude, which the response follows too.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.flat_skies import Stream, sky_rng
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import EXCESS_ELL, LEAST_TRANSFER, Curve, Experiment
from resunet_cmb.common.resolution import coarseness
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Estimate, Estimator, Patch
from resunet_cmb.estimators.pure_modes import pure_modes
from resunet_cmb.estimators.temperature.estimator import WithTemperature

_B_BANDS = tuple(pairwise((20, 110, 250, 500, 1000, 1800, 3200)))
_T_EDGES = np.array([0, 600, 1300, 2000, 2500, 7000])  # on the paper's pixels
NAMES = (
    *(f"B at ℓ = {low}–{high}" for low, high in _B_BANDS),
    "E",
    *("long modes of T", "T", "middling modes of T", "short modes of T", "shortest modes of T"),
)
_OF_E = NAMES.index("E")
SCALED = {_OF_E: "e", NAMES.index("T"): "t"}  # the gauges whose probe is a factor on the sky
_LENSING_LEFT = 0.25  # roughly, of the lensing B power. It only shapes the weights.
_PROBE_POWER = 0.3  # of the B that is left
_T_PROBE_POWER = 0.1  # of all that T has
PROBE_FACTOR = 1.03  # in amplitude
_MOST_PROBES = 4.0  # the departure that is thought possible of a gauge that says little
_LINEAR_SHARE = 0.1  # of a gauge, within which the linear correction is enough
_LEAST_GROWTH = 0.2
_LONGEST_E = 200.0  # longer modes may be foregrounds


def count(patch: Patch) -> int:
    return len(NAMES) if patch.temperature else _OF_E + 1


def left_modes(
    estimate: Estimate, qu: np.ndarray, patch: Patch, owned: np.ndarray, spectra: Spectra
) -> np.ndarray:
    """The `rfft2` of filtered E and of deconvolved B: the estimate's, or else those of Q and U."""
    if "b" in estimate.fields:
        maps = np.array([estimate.unedged(name) for name in "eb"])
        return fourier.rfft2(maps * (estimate.edge * owned))
    *_, deconvolve, wiener = _weights(patch.experiment, patch.grid, spectra)
    modes = pure_modes(patch)(qu)
    return np.array([modes.e * deconvolve * wiener, modes.pure_b * deconvolve])


def read_gauges(left: np.ndarray, patch: Patch, spectra: Spectra) -> np.ndarray:
    """Σ w |B|² in each band, and Σ w |E|², from `left_modes`."""
    (e, b), (b_weights, e_weight, *_) = left, _weights(patch.experiment, patch.grid, spectra)
    sums = [*np.tensordot(b_weights, abs(b) ** 2), np.vdot(e_weight, abs(e) ** 2)]
    return np.array(sums, float) * patch.grid.step**4 / patch.grid.area


def read_t_gauges(white: np.ndarray, estimator: Estimator, patch: Patch) -> np.ndarray:
    """Σ |t|² / V in each band, from a windowed map of t / √V."""
    grid = patch.grid
    power = abs(fourier.rfft2(white)) ** 2 * grid.step**4 / grid.area
    return np.tensordot(_t_bands(estimator, patch, grid)[grid.half], power.astype(float))


def probe(gauge: int, estimator: Estimator, patch: Patch, seed: int, index: int) -> np.ndarray:
    """A faint foreground in the band of one gauge, in the form that the estimator takes."""
    rng, simulator = sky_rng(seed, Stream.PROBES, index), patch.simulator(estimator.spectra)
    found = np.zeros((*patch.grid.shape, 3 if patch.temperature else 2), np.float32)
    if gauge < _OF_E:
        power = _b_probe_power(gauge, patch, estimator.spectra)
        found[..., :2] = np.moveaxis(simulator.draw_excess(power, rng), 0, -1)
        return found
    assert isinstance(estimator, WithTemperature) and patch.temperature
    box = simulator.box
    power = box.on_modes(estimator.theory(patch).legs.variance) * _T_PROBE_POWER
    power *= patch.temperature.experiment.transfer(box.ell) ** 2
    found[..., 2] = simulator.draw_scalar(
        power * _t_bands(estimator, patch, box)[gauge - _OF_E - 1], rng
    )
    return found


@lru_cache(maxsize=4)
def _t_bands(estimator: WithTemperature, patch: Patch, grid: Flat) -> np.ndarray:
    used = grid.on_modes(estimator.theory(patch).legs.t_weight) > 0
    edges = pairwise(_T_EDGES / coarseness(grid.pixel))
    return np.array([used & (low <= grid.ell) & (grid.ell < high) for low, high in edges])


def _b_probe_power(gauge: int, patch: Patch, spectra: Spectra) -> np.ndarray:
    simulator, experiment = patch.simulator(spectra), patch.experiment
    ell, (low, high) = simulator.box.ell, _B_BANDS[gauge]
    inside = (low <= ell) & (ell < high) & (experiment.band(ell) == 1)
    power = _PROBE_POWER * b_left(experiment, ell, spectra) * inside
    return power * experiment.transfer(ell) ** 2


class Gauging(NamedTuple):
    """How the gauges of one piece, or of the whole map, behave in simulated skies."""

    skies: np.ndarray  # [sky, gauge]
    probes_per_gauge: np.ndarray  # [probe, gauge]: turns a departure into amounts of the probes

    @classmethod
    def of(cls, skies: np.ndarray, responses: np.ndarray) -> "Gauging":
        """Invert `responses`, [probe, gauge], with a loose prior for bands that the map lacks."""
        scatter = skies.std(0)
        weighted = responses / np.where(scatter > 0, scatter, np.inf) ** 2
        normal = weighted @ responses.T + np.eye(len(responses)) / _MOST_PROBES**2
        return cls(skies, np.linalg.solve(normal, weighted))

    def departures(self, read: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A map's gauges over the skies' mean, and that in deviations.

        A gauge of few modes is skewed like a χ², whose cube root is nearly normal.
        """
        mean = self.skies.mean(0)
        ratio = np.divide(read, mean, out=np.ones(len(mean)), where=mean > 0)
        return ratio, 3 * (np.cbrt(ratio) - 1) * mean / np.where(mean > 0, self.skies.std(0), 1)

    def b_is_far(self, read: np.ndarray, least_deviations: float) -> bool:
        ratio, deviations = self.departures(read)
        far = (abs(deviations) > least_deviations) & (abs(ratio - 1) > _LINEAR_SHARE)
        return bool(far[: len(_B_BANDS)].any())

    def amounts(self, read: np.ndarray) -> np.ndarray:
        return self.probes_per_gauge @ (read - self.skies.mean(0))


def probed_excess(
    experiment: Experiment, drawn: Experiment, amounts: np.ndarray, spectra: Spectra
) -> Curve | None:
    """The excess of the `drawn` skies with these amounts of B's probes added, smoothly in ℓ."""
    ell, centres = EXCESS_ELL, np.mean(_B_BANDS, axis=1)
    growth = np.log(np.maximum(1 + _PROBE_POWER * amounts[: len(centres)], _LEAST_GROWTH))
    factor = np.exp(np.interp(np.log(ell), np.log(centres), growth))
    added = (factor - 1) * b_left(experiment, ell, spectra) * experiment.transfer(ell) ** 2
    power = np.maximum(drawn.excess_power(ell) + added * (experiment.band(ell) == 1), 0)
    return Curve.of(ell, power) if power.any() else None


def b_left(experiment: Experiment, ell: np.ndarray, spectra: Spectra) -> np.ndarray:
    lensing = _LENSING_LEFT * np.interp(ell, ELL, spectra.bb_lensed)
    return experiment.deconvolved_noise(ell) + lensing + 1e-14


@lru_cache(maxsize=4)
def _weights(experiment: Experiment, grid: Flat, spectra: Spectra) -> tuple[np.ndarray, ...]:
    """A mode adds to the bias as its power over its variance squared, and so is weighted."""
    ell, ee = grid.ell, grid.on_modes(spectra.ee) + 1e-14
    used = experiment.band(ell) == 1
    b = used / b_left(experiment, ell, spectra) ** 2
    parts = (
        np.array([b * ((low <= ell) & (ell < high)) for low, high in _B_BANDS]),
        used * (ell > _LONGEST_E) * (ell < _B_BANDS[-1][1]) / ee,
        used / np.maximum(experiment.transfer(ell), LEAST_TRANSFER),
        ee / (ee + experiment.deconvolved_noise(ell)),
    )
    return tuple(part[grid.half] for part in parts)
