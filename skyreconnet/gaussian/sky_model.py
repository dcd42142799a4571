"""Choosing the signal and the noise of a sky, from what the user states and what the map shows."""

import warnings

import numpy as np

from resunet_cmb.common.geometry import Healpix
from skyreconnet.gaussian.conditional import Effort, ExactFill, GaussianModel, field_groups
from skyreconnet.gaussian.sky_signal import SkySignal
from skyreconnet.gaussian.sky_spectrum import PseudoSpectra, less_white, limit_correlation
from skyreconnet.gaussian.white_noise import excess_variance

_NOISE_FLOOR = 1e-5  # of the map's variance
_BAND_EDGE_FLOOR = 0.01  # of the power at the highest ℓ
_SIGNIFICANT_GAIN = 12.5  # in log-likelihood: five deviations
_REFINEMENTS = 3
_DOUBTFUL_MODES = 16
_BAND_EDGE_SHARE = 20  # the last 1/20 of the multipoles count as the highest
_MOST_FLOOR = 0.3  # of the fainter spectrum there, so that B keeps most of its power
_REFINING_TOLERANCE = 1e-2
_CHECKED_BANDS = (1 / 8, 1 / 2, 1, 2)  # their edges over Nside


def sky_model(
    sphere: Healpix,
    maps: np.ndarray,
    seen: np.ndarray,
    spectra: np.ndarray | None,
    variance: np.ndarray | None,
    effort: Effort,
) -> GaussianModel:
    """Return the model of maps [fields, npix] that have no trend and unit variance.

    `spectra` (of the signal, with the beam) and `variance` (of the noise) are estimated if None.
    """
    pseudo = PseudoSpectra.of(sphere, maps, seen, variance)
    known = np.zeros((len(maps), 1)) if variance is None else variance
    if spectra is not None:
        model = _add_noise(sphere, pseudo, maps, seen, spectra, known, holds_noise=False)
        assert isinstance(model.signal, SkySignal)
        stated = np.diagonal(model.signal.spectra).T + pseudo.white_level(model.noise)
        pseudo.require_agreement(stated, np.array(_CHECKED_BANDS) * sphere.nside)
        return model
    totals = pseudo.estimate()
    if len(maps) > 1:
        # E leaks into this estimate of BB, most at low ℓ. White is a safer start for refining it.
        third = sphere.lmax // 3
        white = totals[2, 2, third : 2 * third].mean()
        totals[2, 2] = np.clip(
            totals[2, 2], np.where(pseudo.bands.ell < 2 * third, white, 0), white
        )
    model = _add_noise(sphere, pseudo, maps, seen, totals, known, holds_noise=True)
    if len(maps) > 1:
        for round_ in range(_REFINEMENTS):
            totals = _refine_polarization(pseudo, maps, seen, model, effort, round_)
            model = _add_noise(sphere, pseudo, maps, seen, totals, known, holds_noise=True)
    return model


def _add_noise(
    sphere: Healpix,
    pseudo: PseudoSpectra,
    maps: np.ndarray,
    seen: np.ndarray,
    spectra: np.ndarray,
    known: np.ndarray,
    *,
    holds_noise: bool,
) -> GaussianModel:
    """Give the model the `known` noise, what more the map shows, and a floor.

    If `holds_noise`, the spectra are the map's total, so that all noise is taken out of them.
    """
    if holds_noise:
        spectra = less_white(spectra, pseudo.white_level(known))
    signal = SkySignal(sphere, spectra)
    excess, floor = np.zeros((2, len(maps), 1))
    for group in field_groups(len(maps)):
        stated = np.broadcast_to(known, maps.shape)[group]
        found, gain = excess_variance(signal, maps[group], seen[group.start], stated)
        if not stated.any():
            excess[group] = found
            floor[group] = max(_floor(sphere, np.diagonal(spectra).T[group]) - found, 0)
        elif gain > _SIGNIFICANT_GAIN:
            excess[group] = found
            warnings.warn(
                f"{'Q and U hold' if group.start else 'The map holds'} more fine structure than "
                "the stated noise explains, as a degraded map does. The fill treats it as "
                f"{found / stated.mean():.2g} times as much white noise again.",
                stacklevel=2,
            )
    # The floor is borrowed from the signal, so that a sample gains no power from it.
    borrowed = (floor + excess * holds_noise) * sphere.pixel_area
    return GaussianModel(SkySignal(sphere, less_white(spectra, borrowed)), known + excess + floor)


def _floor(sphere: Healpix, autos: np.ndarray) -> float:
    """The least noise to assume. Below it the fill gains little, and the solve slows down."""
    at_edge = autos[:, -1 - sphere.lmax // _BAND_EDGE_SHARE :].mean(axis=1) / sphere.pixel_area
    floor = _BAND_EDGE_FLOOR * at_edge.max()
    if at_edge.min() > 0:
        floor = min(floor, _MOST_FLOOR * at_edge.min())
    return max(floor, _NOISE_FLOOR)


def _refine_polarization(
    pseudo: PseudoSpectra,
    maps: np.ndarray,
    seen: np.ndarray,
    model: GaussianModel,
    effort: Effort,
    round_: int,
) -> np.ndarray:
    """Return the spectra with EE and BB corrected for the mask's mixing of them.

    The map and a sky drawn from the model are both weighted by C⁻¹, which discounts the modes
    that may be either. The likelihood peaks where the two then have the same power.
    """
    signal = model.signal
    assert isinstance(signal, SkySignal)
    transform, bands = signal.transform, pseudo.bands
    totals = signal.spectra + np.eye(3)[..., None] * pseudo.white_level(model.noise)
    rng = np.random.default_rng([0x5EED, round_])
    alm = transform.draw(signal.spectra, rng)
    drawn = transform.synthesis(alm) + np.sqrt(model.noise) * rng.standard_normal(maps.shape)
    fill = ExactFill(model, seen, effort)

    def band_means(spectra: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return bands.mean(np.diagonal(spectra).T[1:] * weights)

    autos = np.diagonal(totals).T[1:]
    found, expected = (
        band_means(
            transform.spectra(transform.transpose(fill.solve(values, _REFINING_TOLERANCE)[0])),
            autos,
        )
        for values in (maps, drawn)
    )
    # The drawn sky's own cosmic variance is known, and is taken out.
    luck = 1 + band_means(transform.spectra(alm) - signal.spectra, 1 / autos)
    changes = np.log(found / expected * luck + 1e-30)
    # A band of few modes moves only if the change is large.
    doubt = _DOUBTFUL_MODES / (pseudo.seen_share * bands.totals)
    for field, change in enumerate(changes, 1):
        totals[field, field] *= np.exp(bands.interpolate(change**3 / (change**2 + doubt**2)))
    return limit_correlation(totals)
