"""Choosing the signal and the noise of a sky, from what the user states and what the map shows."""

import warnings
from dataclasses import replace
from functools import cached_property

import numpy as np

from resunet_cmb.common.geometry import Healpix
from skyreconnet.gaussian.aliasing import Grain
from skyreconnet.gaussian.conditional import Effort, GaussianModel, field_groups
from skyreconnet.gaussian.refinement import refined
from skyreconnet.gaussian.sky_signal import SkySignal
from skyreconnet.gaussian.sky_spectrum import PseudoSpectra, less_white
from skyreconnet.gaussian.white_noise import excess_variance

_LEAST_GUARD = 1e-5  # of the map's variance
_CLIFF_GUARD, _EDGE_GUARD = 0.002, 0.01  # of the power just before the spectrum, or the band, ends
_NOISE_ENOUGH = 0.05  # of a cliff's guard, with which a map needs none
_CLIFF_WIDTH, _CLIFF_FALL = 1.15, 100  # it ends where ℓ grows, and C_ℓ falls, by these factors
_BAND_EDGE_SHARE = 20  # the last 1/20 of the multipoles count as the highest
_MOST_GUARD = 0.3  # of the fainter spectrum there, so that B keeps most of its weight
_SIGNIFICANT_GAIN = 12.5  # in log-likelihood: five deviations
_MOST_ROUNDS, _ROUNDS_FOR_B, _ROUNDS_IF_ALIASED = 8, 3, 5  # of refinement
_SETTLED = 0.5  # the change in ln C_ℓ below which a round is the last
_ALIASED = 1.5  # the finest modes' power over the faintest BB, beyond which they are not white
_CHECKED_BANDS = (1 / 8, 1 / 2, 1, 2)  # their edges over Nside


class SkyEvidence:
    """Maps [fields, npix] with no trend and unit variance, and any stated variance of the noise."""

    def __init__(
        self, sphere: Healpix, maps: np.ndarray, seen: np.ndarray, variance: np.ndarray | None
    ) -> None:
        self.sphere, self.maps, self.seen = sphere, maps, seen
        self.pseudo = PseudoSpectra.of(sphere, maps, seen, variance)
        self.known = np.zeros((len(maps), 1)) if variance is None else variance

    def stated_model(self, spectra: np.ndarray) -> GaussianModel:
        """`spectra` are those of the signal, with the beam."""
        faintest = np.inf
        if len(self.maps) > 1:
            faintest = self.pseudo.faintest(self._first_estimate()[2, 2])
        model = self._with_noise(spectra, faintest, holds_noise=False)
        signal = model.signal
        assert isinstance(signal, SkySignal)
        stated = np.diagonal(signal.spectra + signal.aliased_spectra()).T
        edges = np.array(_CHECKED_BANDS) * self.sphere.nside
        self.pseudo.require_agreement(stated + self.pseudo.white_level(model.noise), edges)
        return model

    def estimated_model(self, effort: Effort) -> GaussianModel:
        totals = self._first_estimate()
        fields = [0] * self.pseudo.is_blurred_by_taper(totals[0, 0]) + [1, 2] * (len(self.maps) > 1)
        model = self._holding(totals)
        for round_ in range(_MOST_ROUNDS * bool(fields)):
            totals, change = refined(
                self.pseudo, self.maps, self.seen, model, fields, effort, round_
            )
            model = self._holding(totals)
            fewest = _ROUNDS_IF_ALIASED if getattr(model.signal, "aliased", 0) else _ROUNDS_FOR_B
            if change < _SETTLED and (len(totals) == 1 or round_ + 1 >= fewest):
                break
        return model

    def _first_estimate(self) -> np.ndarray:
        totals = self.pseudo.estimate()
        if len(totals) > 1:
            # E leaks into this estimate of BB, most at low ℓ. White is a safer start.
            third, ell = self.sphere.lmax // 3, self.pseudo.bands.ell
            white = totals[2, 2, third : 2 * third].mean()
            totals[2, 2] = np.clip(totals[2, 2], np.where(ell < 2 * third, white, 0), white)
        return totals

    def _holding(self, totals: np.ndarray) -> GaussianModel:
        spectra = less_white(totals, self.pseudo.white_level(self.known))
        faintest = self.pseudo.faintest(totals[2, 2]) if len(totals) > 1 else np.inf
        return self._with_noise(spectra, faintest, holds_noise=True)

    def _with_noise(
        self, spectra: np.ndarray, faintest: float, *, holds_noise: bool
    ) -> GaussianModel:
        """Give the model the known noise, what more the map shows, and a guard.

        White noise in Q and U cannot exceed the `faintest` BB of the map, so the rest is aliased.
        If `holds_noise`, the spectra include the excess, and it is taken out of them.
        """
        sphere, area = self.sphere, self.sphere.pixel_area
        spectra = spectra * (np.arange(spectra.shape[-1]) > 1)
        signal, aliased = SkySignal(sphere, spectra), 0.0
        excess, guard = np.zeros((2, len(self.maps), 1))
        for group in field_groups(len(self.maps)):
            stated = np.broadcast_to(self.known, self.maps.shape)[group]
            maps, seen = self.maps[group], self.seen[group.start]
            found, gain = excess_variance(signal, maps, seen, stated)
            if stated.any() and gain < _SIGNIFICANT_GAIN:
                continue
            level = self.pseudo.white_level(self.known)[-1, 0] / area
            if group.start and found + level > _ALIASED * faintest / area:
                found = 0 if stated.any() else faintest / area / 2
                aliased, _ = excess_variance(signal, maps, seen, stated + found, self._grain)
            elif stated.any():
                warnings.warn(
                    f"{'Q and U hold' if group.start else 'The map holds'} more fine structure "
                    "than the stated noise explains, as a degraded map does. The fill treats it "
                    f"as {found / stated.mean():.2g} times as much white noise again.",
                    stacklevel=2,
                )
            excess[group] = found
            if not stated.any():
                guard[group] = _guard(sphere, np.diagonal(spectra).T[group], found)
        if aliased:
            signal = replace(signal, aliased=aliased, grain=self._grain)
        if holds_noise:
            noise = excess * area + np.diagonal(signal.aliased_spectra()).T
            signal = replace(signal, spectra=less_white(spectra, noise))
        return GaussianModel(signal, self.known + excess, guard)

    @cached_property
    def _grain(self) -> Grain:
        return Grain(self.sphere)


def _guard(sphere: Healpix, autos: np.ndarray, noise: float) -> float:
    """What the solve must add to the noise. No local preconditioner follows a spectrum's end."""
    at_edge = autos[:, -1 - sphere.lmax // _BAND_EDGE_SHARE :].mean(axis=1)
    loudest, ell = autos.max(axis=0), np.arange(autos.shape[1])
    beyond = np.maximum.accumulate(loudest[::-1])[::-1]
    further = beyond[np.minimum(np.ceil(_CLIFF_WIDTH * ell).astype(int), sphere.lmax)]
    guard = _CLIFF_GUARD * loudest.max(where=loudest > _CLIFF_FALL * further, initial=0)
    guard *= noise * sphere.pixel_area < _NOISE_ENOUGH * guard
    edge_guard = _EDGE_GUARD * at_edge.max()
    if at_edge.min() > 0:
        edge_guard = min(edge_guard, _MOST_GUARD * at_edge.min())
    return max(max(guard, edge_guard) / sphere.pixel_area - noise, _LEAST_GUARD - noise, 0)
