"""Debiased band powers of α, κ and τ, with all that a likelihood and a reader need of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.notices import note
from resunet_cmb.common.outputs import PathLike, require_new, write_csv, write_json
from resunet_cmb.common.theory import PAPER_ALPHA_AMPLITUDE
from resunet_cmb.spectra.amplitude import Amplitude, AmplitudeFit, PublishedAmplitude
from resunet_cmb.spectra.calibration import Calibration
from resunet_cmb.spectra.goodness import Goodness, goodness, require_possible
from resunet_cmb.spectra.measurement import Outcome
from resunet_cmb.spectra.null_tests import MEANINGS, NullTest
from resunet_cmb.spectra.pseudo_spectra import Products
from resunet_cmb.spectra.responses import BandModel, hartlap_factor
from resunet_cmb.spectra.sacc_file import SaccBands

_AMPLITUDE_LMAX = 1000
_MOST_SIGNAL = 0.95  # of a band's power. Chance can give few skies more.
_FAILED = 1e-3  # the p-value below which a null test gets a note


class RelativeAmplitude(NamedTuple):
    """Of a spectrum, over the fiducial one."""

    value: float
    sigma: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ± {self.sigma:.3f}"


@dataclass(frozen=True)
class BandTable:
    """`cl` is the mean C_ℓ over the modes in [l_min, l_max), with α in radians."""

    field: np.ndarray
    l_min: np.ndarray
    l_max: np.ndarray
    cl: np.ndarray
    covariance: np.ndarray
    simulations: int  # from which the covariance comes

    @property
    def sigma(self) -> np.ndarray:
        """Each band's error."""
        return np.sqrt(np.diag(self.covariance))

    def precision(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The unbiased inverse of the covariance of these bands alone."""
        sigma = self.sigma[chosen]
        scale = np.outer(sigma, sigma)
        factor = hartlap_factor(self.simulations, len(sigma))
        return factor * np.linalg.inv(self.covariance[chosen][:, chosen] / scale) / scale

    @classmethod
    def paths(cls, path: PathLike) -> list[Path]:
        """The files of the band powers and of their covariance."""
        return [Path(path), Path(path).with_name(f"{Path(path).stem}_covariance.csv")]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the bands as CSV, and beside them their covariance."""
        for one in self.paths(path):
            require_new(one, overwrite=overwrite)
        powers, covariance, *_ = self.paths(path)
        columns = ("field", "l_min", "l_max", "cl", "sigma")
        rows = list(zip(*(getattr(self, name).tolist() for name in columns), strict=True))
        names = [f"{field}_{l_min}_{l_max}" for field, l_min, l_max, *_ in rows]
        write_csv(powers, (dict(zip(columns, row, strict=True)) for row in rows))
        write_csv(covariance, (dict(zip(names, row, strict=True)) for row in self.covariance))


@dataclass(frozen=True)
class BandPowers(BandTable):
    """Debiased spectra. `cl` is the mean C_ℓ in [l_min, l_max), with α in radians."""

    fiducial: np.ndarray  # the same mean of the model's spectra, with α at the paper's amplitude
    amplitude: Amplitude  # of a scale-invariant α spectrum
    a_cb: PublishedAmplitude  # the same as published limits state it
    lensing_amplitude: RelativeAmplitude
    goodness: Goodness
    null_tests: dict[str, NullTest] = field(repr=False)
    model: BandModel = field(repr=False)

    @property
    def checks(self) -> dict[str, float]:
        """Each null test's p-value."""
        return {name: test.p_value for name, test in self.null_tests.items()}

    @property
    def windows(self) -> np.ndarray:
        """[band, ℓ] from ℓ = 0: the weights with which each band sums its own field's C_ℓ."""
        return self.model.windows

    @property
    def responses(self) -> dict[str, np.ndarray]:
        """The whole derivative of each band by each spectrum, and by the calibration."""
        return self.model.responses()

    @property
    def predict(self) -> Callable[..., np.ndarray]:
        """From a theory's spectra to its band powers, as `BandModel.predict`."""
        return self.model.predict

    @classmethod
    def paths(cls, path: PathLike) -> list[Path]:
        """The files of the band powers, their covariance, and the amplitudes and checks."""
        return [*super().paths(path), Path(path).with_name(f"{Path(path).stem}_amplitude.json")]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the bands as CSV, and beside them their covariance, amplitudes and checks."""
        super().save(path, overwrite=overwrite)
        others = {
            name: getattr(self, name)._asdict()
            for name in ("a_cb", "lensing_amplitude", "goodness")
        }
        found = self.amplitude._asdict() | others | {"checks": self.checks}
        write_json(self.paths(path)[-1], {"format_version": 1, "unit": "deg2", **found})

    def to_sacc(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the bands as SACC, with their covariance, windows and responses."""
        require_new(path, overwrite=overwrite)
        columns = self.l_min, self.l_max, self.cl, self.covariance, self.fiducial
        SaccBands(*columns, self.simulations, self.model).write(path)


def band_powers(outcome: Outcome) -> list[BandPowers]:
    """Return those of each map of the observation."""
    calibration, bands = outcome.calibration, outcome.calibration.bands
    fitted = np.flatnonzero(
        bands.is_standard & (bands.field == "alpha") & (bands.l_max <= _AMPLITUDE_LMAX)
    )
    fit = AmplitudeFit(calibration.mixtures.of_bands(fitted), calibration.alpha_amplitude)
    model = calibration.model.of_bands(bands.is_shown)
    found = [_debiased(*pair, calibration, fit, fitted, model) for pair in outcome.maps.items()]
    for name, p_value in found[0].checks.items():
        if len(found) == 1 and p_value < _FAILED:
            note(f"The map fails the null test of {MEANINGS[name]}: p = {p_value:.1g}.")
    return found


def _debiased(
    name: str,
    products: Products,
    calibration: Calibration,
    fit: AmplitudeFit,
    fitted: np.ndarray,
    shown_model: BandModel,
) -> BandPowers:
    """C_b = C_b^model + (P_b - <P_b>) C_b^fiducial / S_b.

    P is the measured power, S the fiducial spectra's part of it, and <P> the mean of the
    simulations at the model's α amplitude, which is the fitted one. The covariance is theirs,
    times 1 + 1/n for the error of that mean.
    """
    bands, fiducial, power = calibration.bands, calibration.fiducial, calibration.power(products)
    amplitude = fit(power[fitted])
    share = max(amplitude.value / calibration.alpha_amplitude, 0)
    expected, per_power = calibration.paired.at(share), fiducial / calibration.signal
    is_alpha = bands.field == "alpha"
    model = fiducial * np.where(is_alpha, share, 1)
    cl = model + (power - expected.mean(0)) * per_power
    covariance = np.cov(expected * per_power, rowvar=False) * (1 + 1 / calibration.simulations)
    covariance = _at_fitted_lensing(covariance, cl, calibration)
    require_possible(cl, covariance, bands, name)
    papers = fiducial * np.where(is_alpha, PAPER_ALPHA_AMPLITUDE / calibration.alpha_amplitude, 1)
    shown, windows = bands.is_shown, calibration.model.windows[fitted]
    return BandPowers(
        field=bands.field[shown],
        l_min=bands.l_min[shown],
        l_max=bands.l_max[shown],
        cl=cl[shown],
        covariance=covariance[np.ix_(shown, shown)],
        simulations=calibration.simulations,
        fiducial=papers[shown],
        amplitude=amplitude,
        a_cb=PublishedAmplitude.of(amplitude, windows, fit.shares(share)),
        lensing_amplitude=_lensing_amplitude(cl, covariance, calibration),
        goodness=goodness(cl, model, covariance, bands),
        null_tests=calibration.null_skies.tests(
            products.null_sums[0], products.gauges[0], products.splits, share
        ),
        model=shown_model,
    )


def _at_fitted_lensing(
    covariance: np.ndarray, cl: np.ndarray, calibration: Calibration
) -> np.ndarray:
    """A band's σ is in proportion to its whole power, of which more lensing raises the signal."""
    more = max(_lensing_amplitude(cl, covariance, calibration).value, 0) - 1
    share = (calibration.signal / calibration.traced.estimate).clip(0, _MOST_SIGNAL)
    factors = 1 + more * share * (calibration.bands.field == "kappa")
    return covariance * np.outer(factors, factors)


def _lensing_amplitude(
    cl: np.ndarray, covariance: np.ndarray, calibration: Calibration
) -> RelativeAmplitude:
    """A = 1 + w·(C - C^fiducial) / w·R, where R = dC / dA and w = C^fiducial / σ².

    These weights need no inverse of a noisy covariance. The error takes all of it.
    """
    bands, fiducial = calibration.bands, calibration.fiducial
    weights = (bands.is_standard & (bands.field == "kappa")) * fiducial / np.diag(covariance)
    weights /= weights @ (fiducial + calibration.model.slope("kappa"))
    variance = weights @ covariance @ weights
    return RelativeAmplitude(float(1 + weights @ (cl - fiducial)), float(variance**0.5))
