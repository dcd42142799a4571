"""A_ℓ and the transfer function of B, from pairs of skies that differ in one field's sign.

For a field θ with the estimate θ′, Guzman and Meyers define A_ℓ = <C^θθ> / <C^θθ′>, so that
A_ℓ θ′ responds to θ with a factor of 1. We put (θ′(+θ) - θ′(-θ)) / 2 for θ′, which has the same
mean and far less noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import fft

from resunet_cmb.common.flat_skies import Stream, sky_rng
from resunet_cmb.common.geometry import Flat, filter_maps
from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.estimators.interface import Estimator, Gains, Patch
from resunet_cmb.estimators.record import ModelRecord

_FIELD_EDGES = (1, 50, 110, 180, 260, 360, 490, 650, 850, 1100, 1450, 1900, 2450, 3100, 3900, 7000)
_B_EDGES = (1, 330, 650, 1000, 1500, 2100, 2800, 3600, 7000)
_FIELD_SKIES, _B_SKIES = 48, 20  # on the paper's grid; a larger patch needs fewer
_FEWEST_SKIES = 3
_LEAST_RESPONSE = 0.01  # modes with less of the response expected of them are dropped
_LEAST_PLAIN_RESPONSE = 1e-7  # the same where nothing is expected
_EDGE_SLACK = 1.04  # lets the band that ends just past the highest L count
_MOST_EXTRA_SKIES = 4  # the factor by which a small patch gets more
_PROBE_POWER = 1e-10  # µK²: injected B, far too faint to change the fit of anything else
_PROBE_LMAX = 4000

Pairs = dict[str, tuple[np.ndarray, np.ndarray]]
"""For each field its tapered truth, and the part of the estimate that follows that sign."""


@lru_cache(maxsize=256)
def measure_gains(estimator: Estimator, patch: Patch, skies: int = _FIELD_SKIES) -> Gains:
    """Return A_ℓ of each field, through this patch's own mask and noise.

    Noise cancels between the skies of a pair, so that even the faint τ needs few of them.
    """
    rough, pixel = estimator.rough_gains(patch), patch.grid.pixel

    def respond(index: int) -> Pairs:
        scales: tuple[dict[str, float], ...] = ({}, {"alpha": -1.0, "tau": -1.0}, {"kappa": -1.0})
        drawn = [
            patch.simulate(estimator.spectra, 0, index, stream=Stream.CALIBRATION, scale=scale)
            for scale in scales
        ]
        (plain, weight), (flipped, _), (lens_flipped, _) = (
            estimator(sky.qu, patch).times(rough, pixel).tapered(patch.grid) for sky in drawn
        )
        opposite = flipped | {"kappa": lens_flipped["kappa"], "e": -plain["e"]}
        names = [name for name in plain if name != "b"]
        return {n: (getattr(drawn[0], n) * weight, (plain[n] - opposite[n]) / 2) for n in names}

    gains = {}
    edges = tuple(
        edge for edge in _FIELD_EDGES if not rough or edge <= _EDGE_SLACK * patch.highest_mode
    )
    for name, response in _responses(respond, patch, skies, edges).items():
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
        (plus, weight), (minus, _) = (estimator(sky.qu, patch).tapered(patch.grid) for sky in drawn)
        return {"b": (probe[:ny, :nx] * weight, (plus["b"] - minus["b"]) / 2)}

    return _responses(respond, patch, skies, _B_EDGES)["b"]


@dataclass(frozen=True)
class OutputGains:
    """By what each patch's estimates are filtered before the user gets them."""

    estimator: Estimator
    record: ModelRecord | None = None  # of a network
    unbiased: bool = False

    def __call__(self, patch: Patch) -> Gains:
        if self.record is None:
            return self.estimator.rough_gains(patch)
        gains: dict[str, Curve] = {}
        if self.unbiased:
            stored = self.record.has_gains_for(patch)
            gains |= self.record.gains if stored else measure_gains(self.estimator, patch)
        if self.record.architecture.makes_b:
            gains["b"] = _inverse_curve(self.b_transfer(patch))
        return gains

    def b_transfer(self, patch: Patch) -> Curve:
        """It follows the noise level and hardly the mask, so like patches share one."""
        assert self.record is not None
        if self.record.b_transfer and patch.experiment == self.record.experiment:
            return self.record.b_transfer
        return measure_b_transfer(self.estimator, replace(patch, depth=None))


@lru_cache(maxsize=64)
def _inverse_curve(response: Curve) -> Curve:
    ell = np.linspace(0, response.ell[-1], 256)
    return Curve.of(ell, _inverse(response(ell)))


def _inverse(response: np.ndarray, least: float = _LEAST_RESPONSE) -> np.ndarray:
    return (response > least) / np.maximum(response, least)


def _responses(
    respond: Callable[[int], Pairs],
    patch: Patch,
    skies: int,
    edges: tuple[int, ...],
) -> dict[str, Curve]:
    """The mean of <truth × estimate> / <truth²> in bands."""
    grid = patch.grid
    smallness = min(Flat().size / patch.seen.sum(), _MOST_EXTRA_SKIES)
    count = max(_FEWEST_SKIES, round(skies * smallness))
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
