"""A_ℓ and the transfer function of B, from pairs of skies that differ in one field's sign.

For a field θ with the estimate θ′, Guzman and Meyers define A_ℓ = <C^θθ> / <C^θθ′>, so that
A_ℓ θ′ responds to θ with a factor of 1. We put (θ′(+θ) - θ′(-θ)) / 2 for θ′, which has the same
mean and far less noise.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import fft

from resunet_cmb.common.flat_skies import Stream, sky_rng
from resunet_cmb.common.geometry import Flat, filter_maps
from resunet_cmb.common.instrument import Curve, Experiment, white_level
from resunet_cmb.common.resolution import coarseness
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.estimators.interface import Estimator, Gains, Patch
from resunet_cmb.estimators.record import ModelRecord

_FIELD_EDGES = (1, 50, 110, 180, 260, 360, 490, 650, 850, 1100, 1450, 1900, 2450, 3100, 3900, 7000)
_B_EDGES = (1, 330, 650, 1000, 1500, 2100, 2800, 3600, 7000)
_FIELD_SKIES, _B_SKIES = 48, 20  # on the paper's grid; a larger patch needs fewer
_FEWEST_SKIES = 3
_MANY_TILES, _POOLED_SKIES = 12, 36  # from so many tiles on, they share so many skies
_LONG_EDGES = (1, 22, 34)  # which that many skies resolve
_LEAST_RESPONSE = 0.01  # modes with less of the response expected of them are dropped
_LEAST_PLAIN_RESPONSE = 1e-7  # the same where nothing is expected
_EDGE_SLACK = 1.04  # lets the band that ends just past the highest L count
_MOST_EXTRA_SKIES = 4  # the factor by which a small patch gets more
_PROBE_POWER = 1e-10  # µK²: injected B, far too faint to change the fit of anything else
_PROBE_LMAX = 4000
_TYPICAL_ELL = np.array([0.1, 0.25, 0.5])  # of the Nyquist frequency

Pairs = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each field its tapered truth, and the part of the estimate that follows that sign."""


def measure_gains(estimator: Estimator, patch: Patch, skies: int = _FIELD_SKIES) -> Gains:
    """Return A_ℓ of each field, through this patch's own mask and noise."""
    return _gains(estimator, patch, _field_responses(estimator, (patch,), skies))


@lru_cache(maxsize=256)
def _field_responses(estimator: Estimator, patches: tuple[Patch, ...], skies: int) -> Gains:
    """Those that are left after the rough gains, over patches of one grid that take turns.

    Noise cancels between the skies of a pair, so that even the faint τ needs few of them.
    """
    first = patches[0]

    def respond(index: int) -> Pairs:
        patch = patches[index % len(patches)]
        rough, pixel = estimator.rough_gains(patch), patch.grid.pixel
        scales: tuple[dict[str, float], ...] = ({}, {"alpha": -1.0, "tau": -1.0}, {"kappa": -1.0})
        drawn = [
            patch.simulate(estimator.spectra, 0, index, stream=Stream.CALIBRATION, scale=scale)
            for scale in scales
        ]
        (plain, weight), (flipped, _), (lens_flipped, _) = (
            estimator(sky.observed, patch).times(rough, pixel).tapered(patch.grid) for sky in drawn
        )
        opposite = flipped | {"kappa": lens_flipped["kappa"], "e": -plain["e"]}
        names = [name for name in plain if name != "b"]
        return {n: (getattr(drawn[0], n) * weight, (plain[n] - opposite[n]) / 2) for n in names}

    top = _EDGE_SLACK * first.highest_mode if estimator.rough_gains(first) else math.inf
    edges = np.append(_FIELD_EDGES[0], np.divide(_FIELD_EDGES[1:], coarseness(first.grid.pixel)))
    edges = edges[edges <= top]
    if len(patches) == 1:
        return _responses(respond, first.grid, _count(skies, first), edges.tolist())
    finer = [*_LONG_EDGES, *edges[edges > _LONG_EDGES[-1]]]
    return _responses(respond, first.grid, skies, finer)


def _gains(estimator: Estimator, patch: Patch, responses: Gains) -> Gains:
    rough, gains = estimator.rough_gains(patch), {}
    for name, response in responses.items():
        ell = np.union1d(response.ell, rough[name].ell if name in rough else ())
        gain = (
            _inverse(response(ell)) * rough[name](ell)
            if rough
            else _inverse(response(ell), _LEAST_PLAIN_RESPONSE)
        )
        gains[name] = Curve.of(ell, gain)
    return gains


@lru_cache(maxsize=64)
def measure_b_transfer(estimator: Estimator, patch: Patch, skies: int = _B_SKIES) -> Curve:
    """Return the response of the estimator's B to primordial B, some of which the fit absorbs."""
    box = patch.simulator(estimator.spectra).box
    colour = (box.ell < _PROBE_LMAX) * math.sqrt(_PROBE_POWER) / box.step
    ny, nx = patch.grid.shape

    def respond(index: int) -> Pairs:
        white = sky_rng(0, Stream.PRIMORDIAL_B, index).standard_normal(box.shape, np.float32)
        probe = filter_maps(white, colour)
        drawn = (
            patch.simulate(estimator.spectra, 0, index, stream=Stream.CALIBRATION, primordial_b=b)
            for b in (probe, -probe)
        )
        (plus, weight), (minus, _) = (
            estimator(sky.observed, patch).tapered(patch.grid) for sky in drawn
        )
        return {"b": (probe[:ny, :nx] * weight, (plus["b"] - minus["b"]) / 2)}

    edges = np.divide(_B_EDGES, coarseness(patch.grid.pixel)).tolist()
    return _responses(respond, patch.grid, _count(skies, patch), edges)["b"]


@dataclass(frozen=True)
class OutputGains:
    """By what each patch's estimates are filtered before the user gets them."""

    estimator: Estimator
    record: ModelRecord | None = None  # of a network
    unbiased: bool = False
    tile_count: int = 1
    tiles: tuple[Patch, ...] = ()  # all that are used, which are known once `unbiased` is asked for

    def __call__(self, patch: Patch) -> Gains:
        if self.record is None:
            return self.estimator.rough_gains(patch)
        gains: dict[str, Curve] = {}
        if self.unbiased:
            stored = self.record.has_gains_for(patch)
            gains |= self.record.gains if stored else self._measured(patch)
        if self.record.architecture.makes_b:
            gains["b"] = _inverse_curve(self.b_transfer(patch))
        return gains

    def _measured(self, patch: Patch) -> Gains:
        """Each of many tiles has its own rough gains, and one correction serves them all."""
        if self.tile_count < _MANY_TILES:
            return measure_gains(self.estimator, patch)
        places = np.linspace(0, len(self.tiles) - 1, _POOLED_SKIES).round().astype(int)
        sampled = tuple(self.tiles[place] for place in places)
        return _gains(
            self.estimator, patch, _field_responses(self.estimator, sampled, _POOLED_SKIES)
        )

    def b_transfer(self, patch: Patch) -> Curve:
        """It follows the noise level and hardly the mask, so like patches share one."""
        assert self.record is not None
        patch = patch.polarization
        is_own = patch.experiment == self.record.experiment
        if self.record.b_transfer and is_own and patch.grid.pixel == self.record.grid.pixel:
            return self.record.b_transfer
        if self.tile_count < _MANY_TILES:
            return measure_b_transfer(self.estimator, replace(patch, depth=None))
        typical = Patch(_typical(patch.experiment, patch.grid), patch.grid)
        return measure_b_transfer(self.estimator, typical, _FEWEST_SKIES)


def _typical(experiment: Experiment, grid: Flat) -> Experiment:
    """One of few experiments: its noise and excess together are within √2 of this one's."""
    if not experiment.noise:
        return experiment
    ell = _TYPICAL_ELL * grid.nyquist
    power = experiment.noise_power(ell) + experiment.excess_power(ell)
    curve = Curve.of(ell, 2 ** np.log2(power).round())
    plain = replace(experiment, excess=None, excess_ee=1.0, patchiness=0.0, efficiency=1.0)
    return replace(plain, noise=white_level(curve.values[-1]), noise_curve=curve)


@lru_cache(maxsize=64)
def _inverse_curve(response: Curve) -> Curve:
    ell = np.linspace(0, response.ell[-1], 256)
    return Curve.of(ell, _inverse(response(ell)))


def _inverse(response: np.ndarray, least: float = _LEAST_RESPONSE) -> np.ndarray:
    return (response > least) / np.maximum(response, least)


def _count(skies: int, patch: Patch) -> int:
    smallness = min(Flat().size / patch.seen.sum(), _MOST_EXTRA_SKIES)
    return max(_FEWEST_SKIES, round(skies * smallness))


def _responses(
    respond: Callable[[int], Pairs], grid: Flat, count: int, edges: Sequence[float]
) -> dict[str, Curve]:
    """The mean of <truth × estimate> / <truth²> in bands, over so many skies."""
    sums: dict[str, np.ndarray] = {}
    for pairs in ordered_map(respond, range(count), threads=True):
        for name, pair in pairs.items():
            true, found = fft.fft2(pair)
            power = np.array([grid.cross_power(true, true), grid.cross_power(true, found)])
            sums[name] = sums.get(name, 0) + power
    curves = {}
    for name, power in sums.items():
        true, cross, moment = grid.band_mean(np.array([*power, power[0] * grid.ell]), edges)
        used = true > 0
        if used.any():
            curves[name] = Curve.of(moment[used] / true[used], cross[used] / true[used])
    return curves
