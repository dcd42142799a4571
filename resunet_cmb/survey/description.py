"""Letting a patch describe itself: its noise, the amplitude of its E, and its power beyond both.

Its E and B band powers are fitted with

    C^EE = g² b² C^EE,lensed     + w N + r a (ℓ / 500)^s
    C^BB = g² b² A C^BB,lensed   + w N + a (ℓ / 500)^s

where b is the beam, N the stated noise, g the efficiency, and the power law stands for foregrounds
and 1/f noise alike. Its r is drawn towards 1 unless the map shows more, as bright dust does.
Lensing's amplitude A is left loose, so that more lensing is not taken for a
foreground. A band with ν modes, the power d and the model m adds ν (d/m - 1 - ln d/m) to χ².

Only what the map demands is changed, so a map that is as stated is left exactly so. The spectra
correct for whatever small departure remains.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import EXCESS_ELL, Curve, Experiment
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.plausibility import most_aliasing
from resunet_cmb.estimators.pure_modes import Modes
from resunet_cmb.survey.anisotropy import Anisotropy, Sectors
from resunet_cmb.survey.patchiness import patchiness
from resunet_cmb.survey.pseudo_power import Correlations, PseudoPower
from resunet_cmb.survey.temperature_fit import TemperatureFit
from resunet_cmb.survey.terms import SLOPES, Fit, demanded, levelled, power_law

_WHITE_ELL = 500.0  # where the noise is taken as white
_WORTH_FITTING = 3.0  # deviations, in a linear test of each term
_BAND_ERROR = 0.02  # of each band's model
_SKY_B_ERROR = 0.1  # more, of its lensing B, for α, τ and aliasing
# More still, of B in the bands that end at these ℓ: a few modes of reionization's E leak there.
_LEAK_ERROR = (70, 120, 190), (1.0, 0.2, 0.0)
_SHAPE_FROM, _SHAPE_TOLERANCE, _SHAPE_DEVIATIONS = 400, 0.12, 5.0
_ITERATIONS = 12

# The terms are factors on the CMB, more lensing B, the noise, the power law, and more of it in E.
_CMB, _LENSING, _NOISE, _EXCESS, _EXCESS_E = range(5)
_STATED = np.array([1.0, 0.0, 1.0, 0.0, 0.0])
_TRUSTED_TO = np.array([0.015, 0.15, 0.04, 1e-9, 1e-9])
_FREE = 1e6

_PHRASES = {
    "excess": (0, "foregrounds or 1/f noise of {} µK² at ℓ = 500"),
    "patchiness": (0, "patches in that, whose log amplitude scatters by {}"),
    "aliasing": (0, "white power, as from aliasing, of {} µK²"),
    "noise_factor": (1, "{} times the stated noise"),
    "efficiency": (1, "{} times the model's E"),
}
_TEMPERATURE_PHRASES = {
    "excess": (0, "foregrounds or 1/f noise in T of {} µK² at ℓ = 500"),
    "sources": (0, "point sources of {} µK² in T"),
    "noise_factor": (1, "{} times the stated noise in T"),
    "efficiency": (1, "{} times the model's T"),
}


@dataclass(frozen=True)
class Description:
    """What was measured of one piece. Powers are in µK², as [(E, B), band], under a taper."""

    l_min: np.ndarray
    l_max: np.ndarray
    measured: np.ndarray
    sigma: np.ndarray
    stated: np.ndarray  # what the CMB and the stated noise would give
    fitted: np.ndarray
    anisotropy: Anisotropy | None
    efficiency: float = 1.0  # the amplitude of E over the model's
    noise_factor: float = 1.0  # on the stated noise's amplitude
    excess: float = 0.0  # C^BB at ℓ = 500, beyond the CMB and that noise
    slope: float = 0.0  # of the excess with ℓ
    excess_ee: float = 1.0  # the excess in E over that in B
    patchiness: float = 0.0  # of the excess, as `Experiment` has it
    aliasing: float = 0.0  # the white C_ℓ that coarse pixels make of shorter modes
    temperature: TemperatureFit | None = None

    @property
    def misfit(self) -> str:
        """What is wrong with the shape of E, which no term of the fit can follow, or nothing."""
        ratio = self.measured[0] / self.fitted[0]
        off = (self.l_min >= _SHAPE_FROM) & (abs(ratio - 1) > _SHAPE_TOLERANCE)
        deviations = off * abs(self.measured[0] - self.fitted[0]) / self.sigma[0]
        if not np.any(deviations > _SHAPE_DEVIATIONS):
            return self.temperature.misfit if self.temperature else ""
        at = deviations.argmax()
        return (
            f"At ℓ = {self.l_min[at]:.0f}–{self.l_max[at]:.0f} the map has {ratio[at]:.2f} times "
            "the E power that fits its other scales. Check `beam`, `transfer` and `pixel_window`, "
            "and that its cosmology is the model's."
        )

    def with_excess(self, experiment: Experiment) -> Experiment:
        if not self.excess and not self.aliasing:
            return experiment
        power = self.excess * power_law(EXCESS_ELL, self.slope) + self.aliasing
        return replace(
            experiment,
            excess=Curve.of(EXCESS_ELL, power),
            excess_ee=self.excess_ee,
            patchiness=self.patchiness,
        )

    def with_levels(self, experiment: Experiment) -> Experiment:
        if self.noise_factor != 1:
            experiment = experiment.with_noise_times(self.noise_factor)
        return replace(experiment, efficiency=self.efficiency)


def summary(descriptions: list[Description]) -> str:
    """What the pieces showed beyond what was stated, or nothing."""
    found, tiles = [], len(descriptions)
    of_t = [one.temperature for one in descriptions if one.temperature]
    for fits, phrases in ((descriptions, _PHRASES), (of_t, _TEMPERATURE_PHRASES)):
        for name, (stated, phrase) in phrases.items():
            if values := [value for fit in fits if (value := getattr(fit, name)) != stated]:
                ends = dict.fromkeys(f"{value:.3g}" for value in (min(values), max(values)))
                some = f" in {len(values)} of {tiles} tiles" if tiles > 1 else ""
                found.append(phrase.format(" to ".join(ends)) + some)
    return "; ".join(found)


@lru_cache(maxsize=2)
def _parts(experiment: Experiment, grid: Flat, spectra: Spectra) -> np.ndarray:
    """EE, BB, the noise and each power law, as they are observed on the modes of `rfft2`."""
    ell = grid.ell[grid.half]
    of_sky, of_noise = (
        kept(grid)[grid.half] ** 2 * (ell > 0)
        for kept in (experiment.kept_of_sky, experiment.kept_of_noise)
    )
    beam = experiment.transfer(ell) ** 2 * of_sky
    cmb = (np.interp(ell, ELL, cl) * beam for cl in (spectra.ee_lensed, spectra.bb_lensed))
    laws = (power_law(ell.astype(np.float32), slope) * of_sky for slope in SLOPES)
    return np.array([*cmb, experiment.noise_power(ell) * of_noise, *laws], np.float32)


@lru_cache(maxsize=2)
def _as_stated(experiment: Experiment, plane: Flat, spectra: Spectra, noise: float) -> Correlations:
    """The CMB, and the noise with this factor on its power."""
    ee, bb, white, *_ = _parts(experiment, plane, spectra)
    return Correlations.of(ee + noise * white, bb + noise * white, plane)


class _Model:
    """What each term adds to each band of one patch. Bands of E and of B are in one row."""

    def __init__(self, patch: Patch, spectra: Spectra) -> None:
        self.power = power = PseudoPower(patch)
        self._patch, self._spectra, experiment = patch, spectra, patch.experiment
        self.white = float(experiment.noise_power(np.array(_WHITE_ELL))) * power.unevenness
        self.on_modes = power.expect(_as_stated(experiment, power.plane, spectra, power.unevenness))
        self.sectors = Sectors(patch, self.on_modes, power.freedom_per_mode)
        self.stated = power.in_bands(self.on_modes).ravel() + 1e-30
        ee, bb, *both = power.in_bands(_parts(experiment, patch.grid, spectra))
        untapered = np.array([np.append(ee, 0 * ee), np.append(0 * bb, bb), *np.tile(both, 2)])
        # A unit of each power law doubles the band in which it shows most.
        self.units = 1 / np.max(untapered[3:] / self.stated, axis=1, initial=1e-30)
        self._rough = self._as_templates(untapered)
        leak_error = np.interp(power.l_max, *_LEAK_ERROR)
        self._sky_b_error = (
            _SKY_B_ERROR * untapered[1] + np.append(0 * ee, leak_error) * self.stated
        )

    @cached_property
    def templates(self) -> np.ndarray:
        """[slope, term, band], through the taper. Only a map that is not as stated needs them."""
        power = self.power
        ee, bb, *both = _parts(self._patch.experiment, power.plane, self._spectra)
        pairs = [(ee, 0 * ee), (0 * bb, bb), *zip(both, both, strict=True)]
        expected = (power.expect(Correlations.of(*pair, power.plane)) for pair in pairs)
        return self._as_templates(np.array([power.in_bands(part).ravel() for part in expected]))

    def _as_templates(self, parts: np.ndarray) -> np.ndarray:
        e, b, noise = parts[:3]
        # The power law's E is taken to leak nowhere. Where it matters, B has as much of its own.
        in_e = np.repeat([1, 0], len(self.power.modes))
        laws, noise = parts[3:] * self.units[:, None], noise * self.power.unevenness
        return np.array([[e + b, b, noise, law, law * in_e] for law in laws])

    def variance(self, model: np.ndarray, maps: int) -> np.ndarray:
        chance = 2 / (np.tile(self.power.modes, 2) * maps)
        return (chance + _BAND_ERROR**2) * model**2 + self._sky_b_error**2

    @lru_cache(maxsize=8)  # noqa: B019
    def tests(self, maps: int) -> np.ndarray:
        """Rows that give the deviations by which the bands ask for more of each term."""
        loose = self._rough[0] * _TRUSTED_TO[:, None]
        covariance = np.diag(self.variance(self.stated, maps)) + loose.T @ loose
        terms = np.array([*self._rough[0, [_CMB, _NOISE]], *self._rough[:, _EXCESS]])
        scaled = covariance / np.outer(self.stated, self.stated)
        rows = np.linalg.solve(scaled, (terms / self.stated).T).T / self.stated
        return rows / np.sqrt(np.maximum((rows * terms).sum(1, keepdims=True), 1e-30))

    def fit(self, measured: np.ndarray, maps: int, free: frozenset[int]) -> Fit:
        slopes = range(len(SLOPES)) if _EXCESS in free else [0]
        fits = (self._fit(measured, maps, free, slope) for slope in slopes)
        return min(fits, key=lambda fit: fit.chi2)

    def _fit(self, measured: np.ndarray, maps: int, free: frozenset[int], slope: int) -> Fit:
        """Least squares with the errors of the last round's model, which maximises likelihood."""
        templates = self.templates[slope]
        precision = np.array([_FREE if k in free else s for k, s in enumerate(_TRUSTED_TO)]) ** -2
        model = np.maximum(measured, self.stated)
        for _ in range(_ITERATIONS):
            weighted = templates / self.variance(model, maps)
            terms = np.linalg.solve(
                weighted @ templates.T + np.diag(precision),
                weighted @ measured + precision * _STATED,
            )
            terms = np.maximum(terms, [0, -1, 0, 0, 0])
            precision[_EXCESS_E] = max(terms[_EXCESS], _TRUSTED_TO[_EXCESS_E]) ** -2
            model = np.sqrt(model * np.maximum(terms @ templates, 1e-6 * self.stated))
        ratio = np.maximum(measured / model, 1e-30)
        modes = 2 * model**2 / self.variance(model, maps)
        chi2 = modes @ (ratio - 1 - np.log(ratio)) + precision @ (terms - _STATED) ** 2
        return Fit(float(chi2), terms, slope, model)


_model = lru_cache(maxsize=4)(_Model)


def describe(
    maps: list[Modes], patch: Patch, spectra: Spectra, *, noise_is_stated: bool = True
) -> Description:
    """Fit the mean power of maps in µK that were observed alike."""
    model, count = _model(patch, spectra), len(maps)
    on_modes = reduce(np.add, map(model.power.measure, maps)) / count
    measured = model.power.in_bands(on_modes).ravel()
    fitted, found = model.stated, {}
    departures = model.tests(count) @ (measured - model.stated)
    if measured.size and (not noise_is_stated or abs(departures).max() > _WORTH_FITTING):
        always = set() if noise_is_stated else {_NOISE}
        free, fit = demanded(partial(model.fit, measured, count), {_CMB, _NOISE, _EXCESS}, always)
        fitted = fit.model if free else fitted
        if _CMB in free:
            found["efficiency"] = round(float(fit.terms[_CMB]) ** 0.5, 2)
        if _NOISE in free:
            more = (fit.terms[_NOISE] - 1) * model.white
            if noise_is_stated and 0 < more < most_aliasing(patch.experiment, spectra):
                found["aliasing"] = float(f"{more:.2g}")
            else:
                found["noise_factor"] = float(f"{fit.terms[_NOISE] ** 0.5:.3g}")
        if _EXCESS in free and fit.terms[_EXCESS] > 0:
            found["excess"] = levelled(fit.terms[_EXCESS] * model.units[fit.slope])
            found["excess_ee"] = 1 + round(2 * fit.terms[_EXCESS_E] / fit.terms[_EXCESS]) / 2
            found["slope"] = SLOPES[fit.slope]
    sigma = np.sqrt(model.variance(fitted, count))
    description = Description(
        l_min=model.power.l_min,
        l_max=model.power.l_max,
        measured=measured.reshape(2, -1),
        sigma=sigma.reshape(2, -1),
        stated=model.stated.reshape(2, -1),
        fitted=fitted.reshape(2, -1),
        anisotropy=model.sectors.worst(on_modes, count),
        **found,
    )
    if not description.excess:
        return description
    dusty = replace(patch, experiment=description.with_excess(patch.experiment))
    return replace(description, patchiness=patchiness(maps, dusty, spectra))


def surprise(maps: list[Modes], patch: Patch, spectra: Spectra) -> float:
    """Σ (d/m + ln m) over the modes of B, for powers d where the patch's experiment expects m."""
    model = _model(patch, spectra)
    measured = np.mean([model.power.measure(modes)[1] for modes in maps], axis=0)
    expected = model.on_modes[1] + _BAND_ERROR * model.white + 1e-30
    used = patch.grid.ell[patch.grid.half] > _SHAPE_FROM
    return float(np.sum((measured / expected + np.log(expected))[used]))
