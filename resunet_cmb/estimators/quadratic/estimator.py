"""The normalised EB quadratic estimators of α, κ and τ.

For an E mode ℓ₁ and a B mode ℓ₂ = L - ℓ₁, with the response f = g C^EE(ℓ₁) × (cos or sin 2D) that
`couplings` lists,

    θ(L) = N_L ∫ d²ℓ₁ / (2π)²  f E(ℓ₁) B(ℓ₂) / (C^EE,total C^BB,total)

    1 / N_L = ∫ d²ℓ₁ / (2π)²  f² / (C^EE,total C^BB,total)

These are the estimators of Hu and Okamoto (2002, astro-ph/0111606) for κ, of Yadav et al. (2009,
arXiv:0902.4466) for α, and of Dvorkin and Smith (2009, arXiv:0812.1566) for τ. Hardening follows
Namikawa, Hanson and Takahashi (2013, arXiv:1209.0091): g_τ → g_τ - (R^τκ / R^κκ) g_κ, where R is
the response of an unnormalised estimator g.
"""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.couplings import Couplings, Weights
from resunet_cmb.common.flat_skies import DISTORTIONS, Stream
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import LEAST_TRANSFER, Curve, Experiment
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Accuracy, Estimate, Estimator, Patch
from resunet_cmb.estimators.pure_modes import Modes, pure_modes
from resunet_cmb.estimators.quadratic.forecasts import NOISE_FLOOR, Theory
from resunet_cmb.estimators.quadratic.holes import holes

_MEAN_FIELD_SKIES = 200
_MODE_SPACING = 96.0  # of the Fourier plane on which the sky's B power is predicted
_LEAST_RESPONSE = 1e-9  # of the largest
_LEAST_SHEAR_RESPONSE = 0.5
_LEAST_KEPT = 0.5  # of a mode's amplitude, below which a filter is not undone


@dataclass(frozen=True)
class QuadraticEstimator(Estimator):
    """It fills small holes. Beside other gaps it uses pure B, so that they make no mean field."""

    spectra: Spectra
    engine: str = "fft"
    harden: bool = False  # remove the response of τ to lensing
    with_ee: bool = False  # add the EE estimator to κ

    is_normalised = True

    def __post_init__(self) -> None:
        if self.engine not in ("fft", "symlens"):
            raise ValueError(f"engine must be 'fft' or 'symlens', not {self.engine!r}.")

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        gaps = holes(patch, self.spectra)
        taken = self._taken(qu, patch)
        modes = self._modes(taken, gaps.closed)
        if pure_modes(patch).is_tapered:
            modes[1] -= _ee_mean_field(self, patch) if self.with_ee else 0
            modes[1] *= _shear_correction(gaps.closed, self.spectra)
        fields = dict(zip(DISTORTIONS, fourier.irfft2(modes, patch.grid.shape), strict=True))
        fields["alpha"] += taken.rotation * gaps.taper
        return Estimate(fields, 0, gaps.window, gaps.edge)

    @property
    def digest(self) -> str:
        return f"quadratic {self.harden} {self.with_ee} {self.spectra.digest}"

    def accuracy(self, patch: Patch) -> dict[str, Accuracy]:
        grid, whole = patch.grid, Curve.of([0], [1])
        responses = grid.ring_mean(self._engine_for(holes(patch, self.spectra).closed).response)
        noises = 1 / np.maximum(responses, _LEAST_RESPONSE * responses.max(1, keepdims=True))
        pairs = zip(DISTORTIONS, noises, strict=True)
        return {name: Accuracy(whole, Curve.of(grid.ring_ell, noise)) for name, noise in pairs}

    def rotation_noise(self, patch: Patch) -> float:
        return float(self._engine_for(holes(patch, self.spectra).closed).norm[0, 0, 1])

    def _engine_for(self, patch: Patch) -> "_Engine":
        return _engine(self, patch.experiment, patch.grid, pure_modes(patch).moments)

    def _taken(self, qu: np.ndarray, patch: Patch) -> Modes:
        """A uniform angle is fitted first: it would make B far beyond what the filters expect."""
        gaps = holes(patch, self.spectra)
        modes = pure_modes(patch)(qu)
        return pure_modes(gaps.closed)(gaps.filled(qu, modes.rotation)) if gaps.fills else modes

    def _modes(self, taken: Modes, patch: Patch) -> np.ndarray:
        engine = self._engine_for(patch)
        eb, ee = engine.gradients(taken.e, taken.pure_b)
        if self.harden:
            eb[2] -= engine.tau_per_kappa * eb[1]
        if self.with_ee:
            eb[1] += ee
        eb *= engine.norm
        return eb


class FourierGradients:
    """Each estimator is a product of two filtered maps: S from Wiener-filtered E, r from B / C^BB.

    g_α = 2 Im(S* r)      g_τ = -Re(S* r)      g_φ = -∇ · Re(∇S* r)
    """

    def __init__(self, weights: Weights, with_ee: bool) -> None:
        self.weights, self.with_ee, grid = weights, with_ee, weights.grid
        half = grid.half
        along_e = np.array([grid.spin.real, grid.spin.imag]) * weights.deconvolve
        wiener = along_e * weights.signal * weights.e
        slopes = 1j * grid.wavevector[:, None] * wiener
        self._signal = np.array([wiener, *slopes], np.complex64)[half]
        self._residual_b = np.array([-along_e[1], along_e[0]] * weights.b, np.float32)[half]
        self._residual_e = (along_e * weights.e).astype(np.float32)[half]
        self._to_kappa = (-1j * grid.wavevector * grid.potential_per_kappa)[half].astype(
            np.complex64
        )

    def responses(self) -> tuple[np.ndarray, np.ndarray | float]:
        """1 / N_L of the three EB estimators, and of the EE estimator of κ if it is used."""
        grid, signal, e, b, _ = self.weights
        couplings = Couplings(grid)
        from_ee = couplings.ee_response(signal, e)[1] if self.with_ee else 0.0
        return couplings.eb_response(signal**2 * e, b), from_ee

    def products(self, e: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the `rfft2` of E and B: the modes of Im(S* r), Re(S* r) and Re(∇S* r); and S, ∇S."""
        shape = self.weights.grid.shape
        signal = fourier.irfft2(self._signal * e, shape)
        residual = fourier.irfft2(self._residual_b * b, shape)
        products = np.empty((4, *shape), np.float32)
        np.einsum("fsyx,syx->fyx", signal, residual, out=products[1:])
        products[0] = signal[0, 0] * residual[1] - signal[0, 1] * residual[0]
        return fourier.rfft2(products), signal

    def __call__(self, e: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The same estimators before normalisation, from the `rfft2` of E and B."""
        shape, (modes, signal) = self.weights.grid.shape, self.products(e, b)
        eb = np.array([2 * modes[0], (modes[2:] * self._to_kappa).sum(0), -modes[1]])
        if not self.with_ee:
            return eb, 0.0
        flow = (signal[1:] * fourier.irfft2(self._residual_e * e, shape)).sum(1)
        return eb, (fourier.rfft2(flow) * self._to_kappa).sum(0)


class _Engine:
    """An estimator's gradients with their normalisation, for one grid and instrument."""

    def __init__(
        self,
        estimator: QuadraticEstimator,
        experiment: Experiment,
        grid: Flat,
        moments: tuple[float, float],
    ) -> None:
        weights = _weights(estimator.spectra, experiment, grid)
        # Making B pure costs noise on scales longer than the taper's, so those count for less.
        squared = np.maximum(grid.ell, 1) ** 2
        cost = 1 + 4 * moments[0] / squared + moments[1] / squared**2
        weights = weights._replace(b=weights.b / cost)
        self.gradients: Any
        if estimator.engine == "symlens":
            from resunet_cmb.estimators.quadratic.symlens_engine import SymlensGradients

            self.gradients = SymlensGradients(weights, estimator.with_ee)
        else:
            self.gradients = FourierGradients(weights, estimator.with_ee)
        half = grid.half
        response, from_ee = self.gradients.responses()
        if estimator.harden:
            cross = Couplings(grid).kappa_tau_response(weights.signal**2 * weights.e, weights.b)
            tau_per_kappa = cross * _reciprocal(response[1])
            response[2] -= tau_per_kappa * cross
            self.tau_per_kappa = tau_per_kappa[half].astype(np.float32)
        response[1] += from_ee
        response[1:, 0, 0] = 0  # a uniform κ or τ makes no B
        self.response = response
        # The noise grows without bound with L, and would leak.
        kept = Patch(experiment, grid).kept(grid.ell) * grid.resolved
        self.norm = np.array([_reciprocal(r)[half] * kept[half] for r in response], np.float32)


_engine = lru_cache(maxsize=8)(_Engine)


def _reciprocal(response: np.ndarray) -> np.ndarray:
    """Zero where the band of ℓ leaves a mode with no response."""
    usable = response > _LEAST_RESPONSE * response.max()
    return usable / np.where(usable, response, 1)


def _weights(spectra: Spectra, experiment: Experiment, grid: Flat) -> Weights:
    ell, kept = grid.ell, experiment.kept_of_sky(grid)
    used = grid.resolved & (ell > 0) & (kept > _LEAST_KEPT)
    deconvolve = used / np.maximum(experiment.transfer(ell) * kept, LEAST_TRANSFER)
    noise = experiment.noise_power(ell) * experiment.kept_of_noise(grid) ** 2
    noise = (noise + experiment.excess_power(ell) * kept**2) * deconvolve**2 + NOISE_FLOOR
    theory = Theory(spectra, experiment.deconvolved_noise(ELL) + NOISE_FLOOR, spacing=_MODE_SPACING)
    e, b = (
        used / (np.interp(ell, ELL, cl) + noise) for cl in (spectra.ee_lensed, theory.b_power())
    )
    return Weights(grid, grid.on_modes(spectra.ee), e, b, deconvolve)


@lru_cache(maxsize=4)
def _shear_correction(patch: Patch, spectra: Spectra) -> np.ndarray:
    """EB sees shear. A window turns the longest modes, whose shear then gives too little κ.

    The response is <cos 2(φ_L - φ_L′)> over the modes L′ of κ that the window mixes into L. Like
    A_ℓ it is taken under the paper's taper: what is lost at the rim would be too much inside.
    """
    grid = patch.grid
    window = pure_modes(patch).taper.astype(float) ** 2
    spread = fourier.fft2(
        abs(fourier.fft2(window if patch.periodic else window * grid.paper_taper())) ** 2
    )
    power = grid.on_modes(spectra.kappa)
    turned, plain = fourier.ifft2(spread * fourier.fft2(np.array([power * grid.spin, power])))
    response = (turned * grid.spin.conj()).real / plain.real
    return (1 / response.clip(_LEAST_SHEAR_RESPONSE, 1))[grid.half].astype(np.float32)


@lru_cache(maxsize=4)
def _ee_mean_field(estimator: QuadraticEstimator, patch: Patch) -> np.ndarray:
    """The κ that the mask alone gives, from undistorted skies with the lensed E spectrum."""
    spectra = replace(estimator.spectra, ee=estimator.spectra.ee_lensed)
    options = {"stream": Stream.CALIBRATION, "scale": dict.fromkeys(DISTORTIONS, 0.0)}
    fast = replace(estimator, engine="fft")
    skies = (patch.simulate(spectra, 0, index, **options) for index in range(_MEAN_FIELD_SKIES))
    closed = holes(patch, estimator.spectra).closed
    fields = (fast._modes(fast._taken(sky.qu, patch), closed)[1] for sky in skies)
    return np.asarray(sum(fields)) / _MEAN_FIELD_SKIES
