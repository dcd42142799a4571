"""A sky's longest modes: whether it has a monopole and dipole, and the doubt in their power."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from skyreconnet.gaussian.conditional import ExactFill
from skyreconnet.gaussian.sky_signal import SkySignal
from skyreconnet.gaussian.sky_spectrum import PseudoSpectra

DIPOLES = ("auto", "free", "removed")
DRAWN_BELOW = 16  # the ℓ from which a whole sphere's power is as good as known

_LEFT_OVER = 1e-6  # C_0 and C_1 of a map that has had them removed, over its mean C_2 to C_5
_CHANCE = 1e-3  # that a map with neither is taken to have them, if its spectrum is known
_FEWEST_MODES = 5  # to draw a band's power from, below which its mean would be far too large
_HIGHER_DRAWS = 0.02  # their share
_TREND_REACH = 6  # the ℓ up to which a fitted trend takes power, times the root of the seen share


def with_removed_dipole(signal: SkySignal) -> SkySignal:
    spectra = signal.spectra.copy()
    spectra[0, 0, :2] = _LEFT_OVER * spectra[0, 0, 2:6].mean()
    return replace(signal, spectra=spectra)


def agrees_with_no_dipole(fill: ExactFill, temperature: np.ndarray) -> bool:
    """Test t = W d against its covariance W C Wᵀ, where W weighs the trends by about C⁻¹."""
    assert isinstance(fill.signal, SkySignal)
    signal, seen, weights = with_removed_dipole(fill.signal), fill.seen[0], fill.whitened_trends
    transform, spectrum = signal.transform, signal.spectra[0, 0]
    spread, alm = np.zeros((1, len(seen))), np.empty((len(weights), len(transform.ell)), complex)
    for row, weight in zip(alm, weights, strict=True):
        spread[0, seen] = weight
        row[:] = transform.transpose(spread)[0]
    covariance = transform.spectra(alm) @ (spectrum * (2 * np.arange(len(spectrum)) + 1))
    covariance += np.einsum("ip,jp,p", weights, weights, fill.noise[: weights.shape[1]])
    found = np.einsum("ip,p", weights, temperature[seen])
    return bool(found @ np.linalg.solve(covariance, found) < chdtri(len(found), _CHANCE))


def with_trend_restored(
    signal: SkySignal, pseudo: PseudoSpectra, temperature: np.ndarray
) -> SkySignal:
    """Give TT back the power that was lost when a trend was fitted to the seen sky."""
    transform, bands = pseudo.transform, pseudo.bands
    whole = transform.spectra(transform.analysis(temperature * pseudo.weights[:1]))[0, 0]
    smooth = bands.interpolate(np.log(bands.mean(pseudo.measured[0, 0]) + 1e-300))
    before, after = (bands.mean(x / np.exp(smooth)) for x in (pseudo.measured[0, 0], whole))
    factors = np.where(bands.knots < _TREND_REACH / pseudo.seen_share**0.5, after / before, 1)
    return _scaled(signal, np.log(factors), pseudo)


def with_drawn_spectrum(
    signal: SkySignal, pseudo: PseudoSpectra, rng: np.random.Generator
) -> SkySignal:
    """Draw TT given the map, as a Gibbs sampler does: C_b = Ĉ_b ν / χ²_ν for ν seen modes."""
    modes = _seen_modes(pseudo)
    factors = np.log(modes / rng.chisquare(modes))
    return _scaled(signal, factors, pseudo, DRAWN_BELOW / pseudo.transform.share**0.5)


def with_high_draw(signal: SkySignal, pseudo: PseudoSpectra) -> SkySignal:
    """For the preconditioner, which suffers from too little power and hardly from too much."""
    modes = _seen_modes(pseudo)
    return _scaled(signal, np.log(modes / chdtri(modes, 1 - _HIGHER_DRAWS)), pseudo)


def _seen_modes(pseudo: PseudoSpectra) -> np.ndarray:
    return np.maximum(pseudo.seen_share * pseudo.bands.totals, _FEWEST_MODES)


def _scaled(
    signal: SkySignal, log_factors: np.ndarray, pseudo: PseudoSpectra, below: float = np.inf
) -> SkySignal:
    """Multiply TT by a factor in each band, and keep its correlation with E."""
    gains = np.ones(signal.spectra.shape[1:])
    gains[0] = np.exp(pseudo.bands.interpolate(log_factors) / 2 * (pseudo.bands.ell < below))
    return replace(signal, spectra=signal.spectra * gains * gains[:, None])
