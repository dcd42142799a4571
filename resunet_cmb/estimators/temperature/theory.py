"""The filters and the responses of the estimators that temperature adds.

The likelihood is p(Q, U) p(T | Q, U), so what the second factor measures is independent of any
estimate from polarization. It depends on the part of T that E does not predict,

    t = T - a E,      a = C^TE / C^EE,total,      V = <t²> = C^TT,total - a C^TE,

whose covariances with the sky's own T and E are c_T = C^TT - a C^TE and c_E = C^TE - a C^EE. For
modes ℓ₁ + ℓ₂ = L at an angle D, with g_i = 2 L·ℓ_i / L(L + 1), a unit κ(L) makes the correlations

    f^tt = g₁ (c_T₁ - c_E₁ a₂ cos 2D) + (1 ↔ 2)
    f^tE = g₁ c_E₁ cos 2D + g₂ (C^TE₂ - C^EE₂ a₁ cos 2D)
    f^tB = g₁ c_E₁ sin 2D

These are TT, TE and TB of Hu and Okamoto (2002, astro-ph/0111606), rearranged so that their noises
are uncorrelated. A unit α(L) makes f^tB = 2 c_E₁ cos 2D, and the like with sin 2D in the other two.
Each adds ∫ d²ℓ₁ / (2π)² f² / (V₁ C₂^total) to 1 / N_L, and tt half of that.

A point source makes f^tt = 1 and nothing else. Subtracting h times the multiple of its estimator
that would cancel it leaves 1 - h of its effect. If ρ is the squared correlation of the two
estimators, that multiplies N_L by 1 + h² ρ (1 - ρ) / (1 - h ρ)². So h is 1 only if the map's
power shows sources. Otherwise it is about a half, which leaves a third of their power.

Spectra are lensed, in µK², and have the beam divided out.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.geometry import Flat, cosine_ramp
from resunet_cmb.common.instrument import LEAST_TRANSFER, Curve, Experiment
from resunet_cmb.common.theory import ELL, Spectra

DEFAULT_LMAX = 3000.0
LOWEST_MODE = 60.0  # longer ones hold under 1% of the gradient's variance
_RISE = 40.0  # the range of ℓ over which their weight comes in
_HARDENING_COST = 0.05  # the most that it may add to N_L on a map that shows no sources
_LEAST_NOISE = 1e-9  # µK²
_LEAST_RESPONSE = 1e-9  # of the largest
_RADII, _ANGLES = 180, 96  # of the sums over ℓ₁
_NODES = np.append([0.001, 0.01, 0.02, 0.035], np.linspace(0.05, 1, 24) ** 1.5 + 0.04)  # of Nyquist
_PLANE_SIDE = 256
_TINY = 1e-100


class Legs(NamedTuple):
    """Curves for ℓ = 0 to 7000. The weights are 0 where modes are not used."""

    a: np.ndarray
    c_t: np.ndarray
    c_e: np.ndarray
    te: np.ndarray
    ee: np.ndarray
    variance: np.ndarray  # V
    t_weight: np.ndarray  # 1 / V
    e_weight: np.ndarray
    b_weight: np.ndarray
    whitening: np.ndarray  # what multiplies T before it is masked: the beam and the Laplacian
    noise: np.ndarray  # the amplitude of T's noise


class Responses(NamedTuple):
    """Curves of L, at `ell`. Those of κ are of the estimator that is hardened against sources."""

    ell: np.ndarray
    alpha: np.ndarray  # 1 / N_L
    kappa: np.ndarray
    unhardened: np.ndarray  # 1 / N_L of κ, if there were no sources to mind
    response: np.ndarray  # of the unnormalised estimator to κ
    hardening: np.ndarray  # the multiple of the sources' estimator that is subtracted from it
    to_mask: np.ndarray  # its response to a mode of the squared mask
    to_noise: np.ndarray  # and one of the noise's relative variance

    def at(self, name: str, ell: np.ndarray) -> np.ndarray:
        return np.interp(ell, self.ell, getattr(self, name))


class Dilation(NamedTuple):
    """A local estimator of κ's longest modes, Σ F t t / V², from the scale of t's spectrum."""

    filter: np.ndarray  # F, for ℓ = 0 to 7000, normalised
    to_mask: float
    to_noise: float


class TemperatureTheory:
    def __init__(
        self, of_p: Experiment, of_t: Experiment, spectra: Spectra, pixel: float, lmax: float
    ) -> None:
        self._hardens_fully = of_t.has_sources
        self._nyquist = Flat(pixel=pixel).nyquist
        self.lmax = min(lmax, of_t.passband[1], self._nyquist)
        self.legs = legs = _legs(of_p, of_t, spectra, self.lmax)
        # A filter that depends on direction is not undone, and lowers each response by its mean.
        plane = Flat((_PLANE_SIDE, _PLANE_SIDE), pixel)
        kept = np.interp(ELL, plane.ring_ell, plane.ring_mean(of_t.kept_of_sky(plane)))
        kept = kept if of_t.is_directional else 1
        weights = {name: getattr(legs, name) * kept for name in Legs._fields if "weight" in name}
        self._table = np.array(legs._replace(**weights))
        edges = np.linspace(LOWEST_MODE, self.lmax, _RADII + 1)
        self._radius = (edges[1:] + edges[:-1])[:, None] / 2
        self._area = self._radius * (edges[1] - edges[0]) / (2 * np.pi * _ANGLES)
        ell = _NODES * self._nyquist
        self.responses = Responses(ell, *np.transpose([self._sums(length) for length in ell]))
        self.dilation = self._dilation()

    def _pairs(self, length: float) -> tuple[Legs, Legs, np.ndarray, np.ndarray, np.ndarray]:
        """The two modes of each pair that sums to L, then g₁, g₂ and exp(2iD)."""
        first = self._radius * np.exp(1j * np.pi * (np.arange(_ANGLES) + 0.5) / _ANGLES)
        second = length - first
        turn = (first * second.conj()) ** 2
        g1, g2 = (2 * mode.real / (length + 1) for mode in (first, second))
        return self._at(self._radius), self._at(abs(second)), g1, g2, turn / abs(turn)

    def _at(self, ell: np.ndarray) -> Legs:
        ell = ell.clip(1, ELL[-2])
        below = ell.astype(int)
        low, high = (self._table.take(index, 1) for index in (below, below + 1))
        return Legs(*(low + (high - low) * (ell - below)))

    def _sums(self, length: float) -> tuple[float, ...]:
        one, two, g1, g2, turn = self._pairs(length)
        cosine, sine = turn.real, turn.imag
        weights = self._area * one.t_weight
        tt, te, tb = (weights * w for w in (two.t_weight / 2, two.e_weight, two.b_weight))
        lens = _lensing(one, two, g1, g2, cosine)
        lens_e = g1 * one.c_e * cosine + g2 * (two.te - two.ee * one.a * cosine)
        plain = np.sum(tt * lens**2 + te * lens_e**2 + tb * (g1 * one.c_e * sine) ** 2) + _TINY
        cancelling = np.sum(tt * lens) / (tt.sum() + _TINY)
        rho, cost = cancelling * np.sum(tt * lens) / plain, _HARDENING_COST**0.5
        affordable = cost / (np.sqrt(rho * (1 - rho)) + cost * rho + _TINY)
        h = 1 if self._hardens_fully else min(affordable, 1)
        hard, response = lens - h * cancelling, plain * (1 - h * rho)
        kappa = response * (1 - h * rho) / (1 - 2 * h * rho + h * h * rho)
        into_e = (
            tt * (one.c_e * two.a - two.c_e * one.a) ** 2 + te * (one.c_e + two.ee * one.a) ** 2
        )
        alpha = 4 * (into_e * sine**2 + tb * (one.c_e * cosine) ** 2)
        ratio = one.whitening / two.whitening
        masked = (one.variance * ratio + two.variance / ratio) / 2
        imitations = (np.sum(tt * hard * f) for f in (masked, one.noise * two.noise))
        return alpha.sum(), kappa, plain, response, h * cancelling, *imitations

    def _dilation(self) -> Dilation:
        one, two, g1, g2, turn = self._pairs(2.0)
        change = 1.5 * _lensing(one, two, g1, g2, turn.real).mean(1, keepdims=True)  # (L + 1) / L
        weights = self._area * _ANGLES * one.t_weight**2
        change -= np.average(change, weights=weights)
        change /= np.sum(weights * change**2)
        means = (float(np.sum(weights * change * f)) for f in (one.variance, one.noise**2))
        return Dilation(np.interp(ELL, self._radius[:, 0], change[:, 0]), *means)

    @property
    def information(self) -> tuple[Curve, ...]:
        """What forecasts add to 1 / N_L of α, κ and τ."""
        found = self.responses
        return tuple(Curve.of(found.ell, r) for r in (found.alpha, found.unhardened, 0 * found.ell))

    def inverse(self, name: str, ell: np.ndarray) -> np.ndarray:
        """Of one of the `responses`. That of "alpha" or "kappa" is its N_L."""
        response = self.responses.at(name, ell)
        return 1 / np.maximum(response, _LEAST_RESPONSE * getattr(self.responses, name).max())


temperature_theory = lru_cache(maxsize=64)(TemperatureTheory)


def _lensing(
    one: Legs, two: Legs, g1: np.ndarray, g2: np.ndarray, cosine: np.ndarray
) -> np.ndarray:
    return g1 * (one.c_t - one.c_e * two.a * cosine) + g2 * (two.c_t - two.c_e * one.a * cosine)


def _legs(of_p: Experiment, of_t: Experiment, spectra: Spectra, lmax: float) -> Legs:
    te, ee = spectra.te_lensed, spectra.ee_lensed
    noise_p, noise_t = (one.deconvolved_noise(ELL) + _LEAST_NOISE for one in (of_p, of_t))
    used = cosine_ramp((ELL - LOWEST_MODE) / _RISE) * (lmax >= ELL) * (of_t.band(ELL) == 1)
    a = te / (ee + noise_p)
    c_t = spectra.tt_lensed - a * te
    variance = np.maximum(c_t, 0) + noise_t
    transfer = np.maximum(of_t.transfer(ELL), LEAST_TRANSFER)
    weights = (used / total for total in (variance, ee + noise_p, spectra.bb_lensed + noise_p))
    noise = np.sqrt(of_t.noise_power(ELL)) / transfer
    whitening = transfer * ELL**2 + 1e-30
    return Legs._make([a, c_t, te - a * ee, te, ee, variance, *weights, whitening, noise])
