"""The normalised EB quadratic estimators of α, κ and τ."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

from resunet_cmb.common.experiment import Experiment
from resunet_cmb.common.flat_simulation import DISTORTIONS, Stream
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.common.spectra import ELL, Spectra
from resunet_cmb.patches import Estimate, Gains, Patch
from resunet_cmb.quadratic.couplings import Couplings
from resunet_cmb.quadratic.forecasts import NOISE_FLOOR, Theory
from resunet_cmb.quadratic.pure_modes import pure_modes

_MEAN_FIELD_SKIES = 200


class Weights(NamedTuple):
    """The filters on a grid's modes. They include the beam, so they act on the observed modes."""

    grid: Grid
    signal: np.ndarray  # C_E
    e: np.ndarray  # 1 / C_E^total
    b: np.ndarray  # 1 / C_B^total
    deconvolve: np.ndarray


@dataclass(frozen=True)
class QuadraticEstimator:
    """On a cut or masked patch it uses pure B modes, so that the mask makes no mean field in EB."""

    spectra: Spectra
    engine: str = "fft"
    harden: bool = False  # remove the response of τ to lensing
    with_ee: bool = False  # add the EE estimator to κ

    def __post_init__(self) -> None:
        if self.engine not in ("fft", "symlens"):
            raise ValueError(f"engine must be 'fft' or 'symlens', not {self.engine!r}.")

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        modes = self._modes(qu, patch)
        window = pure_modes(patch).taper ** 2
        if window.min() < 1:
            modes[1] -= _ee_mean_field(self, patch) if self.with_ee else 0
            modes[1] *= _shear_correction(patch, self.spectra)
        fields = dict(zip(DISTORTIONS, fft.irfft2(modes, patch.grid.shape), strict=True))
        return Estimate(fields, 0, window, np.ones_like(window))

    def rough_gains(self, patch: Patch) -> Gains:
        return {}

    def rotation_noise(self, patch: Patch) -> float:
        return float(_engine(self, patch.experiment, patch.grid).norm[0, 0, 1])

    def _modes(self, qu: np.ndarray, patch: Patch) -> np.ndarray:
        engine = _engine(self, patch.experiment, patch.grid)
        eb, ee = engine.gradients(*pure_modes(patch)(qu))
        if self.harden:
            eb[2] -= engine.tau_per_kappa * eb[1]
        eb[1] += ee
        return eb * engine.norm


class FourierGradients:
    """Each estimator is a product of two filtered maps."""

    def __init__(self, weights: Weights, with_ee: bool) -> None:
        self.weights, self.with_ee, grid = weights, with_ee, weights.grid
        half = np.s_[..., : grid.shape[1] // 2 + 1]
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

    def __call__(self, e: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The same estimators before normalisation, from the `rfft2` of E and B."""
        shape = self.weights.grid.shape
        signal = fft.irfft2(self._signal * e, shape)
        residual = fft.irfft2(self._residual_b * b, shape)
        products = np.empty((4, *shape), np.float32)
        np.einsum("fsyx,syx->fyx", signal, residual, out=products[1:])
        products[0] = signal[0, 0] * residual[1] - signal[0, 1] * residual[0]
        modes = fft.rfft2(products)
        eb = np.array([2 * modes[0], (modes[2:] * self._to_kappa).sum(0), -modes[1]])
        if not self.with_ee:
            return eb, 0.0
        flow = (signal[1:] * fft.irfft2(self._residual_e * e, shape)).sum(1)
        return eb, (fft.rfft2(flow) * self._to_kappa).sum(0)


class _Engine:
    """An estimator's gradients with their normalisation, for one grid and instrument."""

    def __init__(self, estimator: QuadraticEstimator, experiment: Experiment, grid: Grid) -> None:
        weights = _weights(estimator.spectra, experiment, grid)
        self.gradients: Any
        if estimator.engine == "symlens":
            from resunet_cmb.quadratic.symlens_engine import SymlensGradients

            self.gradients = SymlensGradients(weights, estimator.with_ee)
        else:
            self.gradients = FourierGradients(weights, estimator.with_ee)
        half = np.s_[..., : grid.shape[1] // 2 + 1]
        response, from_ee = self.gradients.responses()
        if estimator.harden:
            cross = Couplings(grid).kappa_tau_response(weights.signal**2 * weights.e, weights.b)
            tau_per_kappa = cross * _reciprocal(response[1])
            response[2] -= tau_per_kappa * cross
            self.tau_per_kappa = tau_per_kappa[half].astype(np.float32)
        response[1] += from_ee
        response[1:, 0, 0] = 0  # a uniform κ or τ makes no B
        self.norm = np.array([_reciprocal(r) * grid.resolved for r in response], np.float32)[half]


_engine = lru_cache(maxsize=8)(_Engine)


def _reciprocal(response: np.ndarray) -> np.ndarray:
    """Zero where the band of ℓ leaves a mode with no response."""
    usable = response > 1e-9 * response.max()
    return usable / np.where(usable, response, 1)


def _weights(spectra: Spectra, experiment: Experiment, grid: Grid) -> Weights:
    noise = experiment.deconvolved_noise(ELL) + NOISE_FLOOR
    used = grid.resolved & (grid.ell > 0) & (experiment.band(grid.ell) > 0.5)
    totals = spectra.ee_lensed + noise, Theory(spectra, noise, spacing=96.0).b_power() + noise
    e, b = (used / np.interp(grid.ell, ELL, total) for total in totals)
    transfer = experiment.transfer(grid.ell) * experiment.band(grid.ell)
    return Weights(grid, grid.on_modes(spectra.ee), e, b, used / np.maximum(transfer, 1e-8))


@lru_cache(maxsize=4)
def _shear_correction(patch: Patch, spectra: Spectra) -> np.ndarray:
    """EB sees shear. A window turns the longest modes, whose shear then gives too little κ."""
    grid = patch.grid
    spread = fft.fft2(abs(fft.fft2(pure_modes(patch).taper.astype(float) ** 2)) ** 2)
    power = grid.on_modes(spectra.kappa)
    turned, plain = fft.ifft2(spread * fft.fft2([power * grid.spin, power]))
    response = (turned * grid.spin.conj()).real / plain.real
    return (1 / response.clip(0.5, 1))[:, : grid.shape[1] // 2 + 1].astype(np.float32)


@lru_cache(maxsize=4)
def _ee_mean_field(estimator: QuadraticEstimator, patch: Patch) -> np.ndarray:
    """The κ that the mask alone gives, from undistorted skies with the lensed E spectrum."""
    spectra = replace(estimator.spectra, ee=estimator.spectra.ee_lensed)
    options = {"stream": Stream.CALIBRATION, "scale": dict.fromkeys(DISTORTIONS, 0.0)}
    fast = replace(estimator, engine="fft")
    skies = (patch.simulate(spectra, 0, index, **options) for index in range(_MEAN_FIELD_SKIES))
    return np.asarray(sum(fast._modes(sky.qu, patch)[1] for sky in skies)) / _MEAN_FIELD_SKIES
