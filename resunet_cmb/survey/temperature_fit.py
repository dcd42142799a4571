"""Letting a patch of temperature describe itself, as `description` does for polarization.

The power of its masked Laplacian is fitted, up to `lmax_t`, with

    C^TT = g² b² C^TT,lensed + w N + p b² + a (ℓ / 500)^s,

where p is that of point sources, and the power law stands for the atmosphere and for dust. The
efficiency g is the same on every tile: a tile's own is how its longest modes of κ show.
"""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy import optimize

from resunet_cmb.common import fourier
from resunet_cmb.common.instrument import EXCESS_ELL, Curve, Experiment
from resunet_cmb.common.notices import note
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import as_complex
from resunet_cmb.estimators.temperature.masking import temperature_mask
from resunet_cmb.survey.terms import SLOPES, Fit, demanded, levelled, power_law

_EDGES = (130, 300, 500, 750, 1000, 1300, 1650, 2000, 2350, 2700, 3000, 3500, 4200)
_FEWEST_MODES, _FEWEST_BANDS = 20, 3
_BAND_ERROR = 0.015
_FILTER_ERROR = 0.25  # of the power that a filter removes: on a curved map, it varies over a tile
_CMB, _NOISE, _SOURCES, _EXCESS = range(4)
_STATED = np.array([1.0, 1.0, 0.0, 0.0])
_TRUSTED_TO = np.array([0.015, 0.02, 1e-6, 1e-6])
_ROUNDS = 3
_AS_GOOD = 4.0  # in χ²
_LEAST_NOISE = 0.01  # in power, over the stated
_CREDIBLE_POWER = (0.4, 2.5)  # of the CMB, over the model's
_SHAPE_TOLERANCE, _DEVIATIONS = 0.12, 5.0


class TemperatureFit(NamedTuple):
    efficiency: float = 1.0
    noise_factor: float = 1.0  # on the stated noise's amplitude
    sources: float = 0.0  # C_ℓ in µK², before the beam
    excess: float = 0.0  # C_ℓ at ℓ = 500
    slope: float = 0.0
    misfit: str = ""

    def applied_to(self, experiment: Experiment) -> Experiment:
        experiment = experiment.with_noise_times(self.noise_factor)
        experiment = replace(experiment, efficiency=experiment.efficiency * self.efficiency)
        if not self.sources and not self.excess:
            return experiment
        sources = self.sources * experiment.transfer(EXCESS_ELL) ** 2
        power = sources + self.excess * power_law(EXCESS_ELL, self.slope)
        return replace(experiment, excess=Curve.of(EXCESS_ELL, power), has_sources=self.sources > 0)


class _Bands:
    """What each term adds to the bands of one patch, through its taper."""

    def __init__(self, patch: Patch, spectra: Spectra, lmax: float) -> None:
        assert patch.temperature is not None
        self._mask = mask = temperature_mask(patch)
        grid, experiment = mask.grid, patch.temperature.experiment
        ell, (low, high) = grid.ell[grid.half], experiment.passband
        edges = np.unique(np.clip(_EDGES, low, min(high, lmax, grid.nyquist)))
        self._band = np.digitize(ell, edges).ravel()
        modes = 2 * np.bincount(self._band, minlength=len(edges) + 1) * mask.variance.mean()
        self._used = 1 + np.flatnonzero(modes[1:-1] >= _FEWEST_MODES)
        self.l_min, self.l_max, self.modes = *edges[[self._used - 1, self._used]], modes[self._used]
        if len(self._used) < _FEWEST_BANDS:
            return
        of_sky, of_noise = (
            kept(grid)[grid.half] ** 2
            for kept in (experiment.kept_of_sky, experiment.kept_of_noise)
        )
        kept = (self._sums(of_sky) / self._sums(np.ones_like(of_sky))).clip(1e-3)
        self._model_error = np.hypot(_BAND_ERROR, _FILTER_ERROR * (1 / kept - 1))
        beam = experiment.transfer(ell) ** 2 * of_sky
        unevenness = 1 + mask.unevenness.sum() / mask.variance.sum()
        parts = (
            grid.on_modes(spectra.tt_lensed)[grid.half] * beam,
            experiment.noise_power(ell) * of_noise * unevenness,
            beam,
            *(power_law(ell, slope) * of_sky for slope in SLOPES),
        )
        overlap = fourier.irfft2(abs(fourier.rfft2(mask.taper.astype(float))) ** 2, grid.shape)
        correlations = fourier.irfft2(np.array(parts) * mask.stencil**2, grid.shape)
        spread = fourier.rfft2(correlations * overlap / overlap[0, 0]).real
        self.templates = np.array([self._sums(part) for part in spread])

    def _sums(self, power: np.ndarray) -> np.ndarray:
        return np.bincount(self._band, power.ravel())[self._used]

    def measure(self, t: np.ndarray) -> np.ndarray:
        mask = self._mask
        power = self._sums(abs(mask.modes(t) * mask.stencil) ** 2)
        return power * mask.grid.step**2 / mask.variance.sum()

    def fit(self, measured: np.ndarray, maps: int, free: frozenset[int]) -> Fit:
        slopes = range(len(SLOPES)) if _EXCESS in free else [0]
        fits = (self._fit(measured, maps, free, slope) for slope in slopes)
        return min(fits, key=lambda fit: fit.chi2)

    def error(self, maps: int) -> np.ndarray:
        return np.sqrt(2 / (self.modes * maps) + self._model_error**2)

    def _fit(self, measured: np.ndarray, maps: int, free: frozenset[int], slope: int) -> Fit:
        templates = self.templates[[_CMB, _NOISE, _SOURCES, _EXCESS + slope]]
        # A unit of either excess is as much as the band has in which it shows most.
        units = np.where(_STATED, 1, np.min(measured / templates, axis=1))
        templates = templates * units[:, None]
        prior = np.diag([0 if term in free else 1 / s for term, s in enumerate(_TRUSTED_TO)])
        model = measured
        for _ in range(_ROUNDS):
            sigma = self.error(maps) * model
            terms, _ = optimize.nnls(
                np.vstack([(templates / sigma).T, prior]),
                np.append(measured / sigma, prior @ _STATED),
            )
            model = np.maximum(terms @ templates, 1e-6 * measured)
        ratio = measured / model
        chi2 = 2 / self.error(maps) ** 2 @ (ratio - 1 - np.log(ratio))
        return Fit(chi2 + np.sum((prior @ (terms - _STATED)) ** 2), terms * units, slope, model)


_bands = lru_cache(maxsize=4)(_Bands)


def fit_temperature(
    maps: list[np.ndarray], patch: Patch, spectra: Spectra, lmax: float, *, efficiency_too: bool
) -> TemperatureFit:
    """Fit the mean power of Q, U and T in µK, each [y, x, 3], that were observed alike."""
    bands, count = _bands(patch, spectra, lmax), len(maps)
    if len(bands.modes) < _FEWEST_BANDS:
        return TemperatureFit()
    measured = np.mean([bands.measure(qut[..., 2]) for qut in maps], axis=0) + 1e-30
    terms = {_NOISE, _SOURCES, _EXCESS} | ({_CMB} if efficiency_too else set())
    free, fit = demanded(partial(bands.fit, measured, count), terms, set())
    if _NOISE in free and _SOURCES not in free:
        # Under a narrow beam the two look alike, and sources are the more harmful.
        swapped = free - {_NOISE} | {_SOURCES}
        if (other := bands.fit(measured, count, swapped)).chi2 < fit.chi2 + _AS_GOOD:
            free, fit = swapped, other
    cmb, noise, sources, excess = (
        float(fit.terms[term]) if term in free else stated
        for term, stated in enumerate(_STATED.tolist())
    )
    if not _CREDIBLE_POWER[0] < cmb < _CREDIBLE_POWER[1]:
        ratio = measured[0] / (bands.templates[:2, 0].sum())
        raise ValueError(
            f"`t` is no map of the CMB's temperature: at its first acoustic peak it has "
            f"{ratio:.2g} times the power. Check its unit and beam, and mask bright foregrounds."
        )
    ratio = measured / fit.model
    deviations = abs(ratio - 1) / bands.error(count) * (abs(ratio - 1) > _SHAPE_TOLERANCE)
    at = deviations.argmax()
    misfit = (
        f"At ℓ = {bands.l_min[at]:.0f}–{bands.l_max[at]:.0f} the map has {ratio[at]:.2f} times the "
        "T power that fits its other scales. Check `beam` and `transfer`, or lower `lmax_t`."
    )
    return TemperatureFit(
        round(math.sqrt(cmb), 2),
        float(f"{math.sqrt(max(noise, _LEAST_NOISE)):.3g}"),
        levelled(sources),
        levelled(excess),
        SLOPES[fit.slope] if excess else 0.0,
        misfit if deviations[at] > _DEVIATIONS else "",
    )


def require_correlated(qut: np.ndarray, patch: Patch, spectra: Spectra, lmax: float) -> None:
    """T must follow E as C^TE says, since the estimators rely on that."""
    assert patch.temperature is not None
    mask, of_p, of_t = temperature_mask(patch), patch.experiment, patch.temperature.experiment
    grid = mask.grid
    ell = grid.ell[grid.half]
    tt, ee, te = (
        grid.on_modes(cl)[grid.half]
        for cl in (spectra.tt_lensed, spectra.ee_lensed, spectra.te_lensed)
    )
    used = (_EDGES[0] < ell) & (ell < lmax) & (of_t.band(ell) == 1)
    weight = used * te / (tt + of_t.deconvolved_noise(ell)) / (ee + of_p.deconvolved_noise(ell))
    information = 2 * np.sum(weight * te) * mask.variance.mean()
    if not information > 0:
        return
    product = (mask.modes(qut[..., 2]) * mask.e_and_b(as_complex(qut))[0].conj()).real
    product /= np.maximum(of_p.transfer(ell) * of_t.transfer(ell), 1e-30)
    found = 2 * np.sum(weight * product) * grid.step**4 / grid.area / information
    deviation = information**-0.5
    if found < -_DEVIATIONS * deviation:
        raise ValueError(
            f"T is correlated with E by {found:.2f} times the CMB's C^TE. The sign of T, or of "
            "both Q and U, is reversed."
        )
    if found < min(0.5, 1 - _DEVIATIONS * deviation):
        note(
            f"T is correlated with E by only {found:.2f} ± {deviation:.2f} times the CMB's C^TE. "
            "If it is not of the same sky and pixels, κ is wrong."
        )
