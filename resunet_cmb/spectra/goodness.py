"""Whether a map's band powers and gauges are those of the skies that calibrated them."""

from typing import NamedTuple

import numpy as np
from scipy import special

from resunet_cmb.spectra import gauges
from resunet_cmb.spectra.bands import Bands
from resunet_cmb.spectra.calibration import Calibration

_IMPOSSIBLE = 6.0  # deviations
_LINEAR_RANGE = 1.6  # the factor on a gauge, within which the bias follows it
_TRUSTED_CORRECTION = 2.0  # deviations of a band power, up to which a rough correction will do


class Goodness(NamedTuple):
    """Of the fiducial spectra, with the amplitudes of α and of lensing fitted."""

    chi2: float
    bands: int
    p_value: float

    def __str__(self) -> str:
        return f"χ² = {self.chi2:.1f} for {self.bands} bands, p = {self.p_value:.2g}"


def goodness(cl: np.ndarray, model: np.ndarray, covariance: np.ndarray, bands: Bands) -> Goodness:
    """χ² sums each standard band's own deviation squared: the covariance is too noisy to invert.

    With R the correlation of the n bands, it is distributed as n / ν times a χ² with
    ν = n² / Σ R² degrees of freedom (Satterthwaite). The two fitted amplitudes take one each.
    """
    used = bands.is_standard
    cl, model, covariance = cl[used], model[used], covariance[np.ix_(used, used)]
    sigma = np.sqrt(np.diag(covariance))
    deviations, lensing = (cl - model) / sigma, (bands.field[used] == "kappa") * model / sigma
    deviations -= lensing * (lensing @ deviations) / (lensing @ lensing)
    chi2, count = float(deviations @ deviations), len(cl)
    freedom = count**2 / np.sum((covariance / np.outer(sigma, sigma)) ** 2)
    scale = max(count - 2, 1) / freedom
    return Goodness(chi2, count, float(special.chdtrc(freedom, chi2 / scale)))


def require_described(read: np.ndarray, calibration: Calibration, name: str) -> None:
    """Stop if one map's gauges are beyond what the simulated ones can correct, and that matters."""
    gauging = calibration.gauging
    ratio, deviations = gauging.departures(read)
    per_gauge = abs(calibration.per_gauge / calibration.paired.null.std(0))
    per_gauge = per_gauge[:, calibration.bands.is_standard].max(1)
    matters = abs(read - gauging.skies.mean(0)) * per_gauge > _TRUSTED_CORRECTION
    beyond = abs(deviations) * matters * (abs(np.log(ratio)) > np.log(_LINEAR_RANGE))
    if beyond[worst := beyond.argmax()] > _IMPOSSIBLE:
        raise ValueError(
            f"No spectra: {name} has {ratio[worst]:.2g} times the {gauges.NAMES[worst]} of any sky "
            "that could be fitted to it. Likely causes are a filter that `transfer`, `stripes` "
            "or `lmin` does not state, bright sources, or maps of a batch that differ."
        )


def require_possible(cl: np.ndarray, covariance: np.ndarray, bands: Bands, name: str) -> None:
    """No sky has negative power, so a band far below zero has a wrong noise bias."""
    deviations = cl / np.sqrt(np.diag(covariance)) * bands.is_standard
    if deviations[worst := deviations.argmin()] < -_IMPOSSIBLE:
        raise ValueError(
            f"No spectra: in {name}, {bands.field[worst]} at L = {bands.l_min[worst]}–"
            f"{bands.l_max[worst]} lies {-deviations[worst]:.0f}σ below zero. Likely causes are "
            "noise that depends on direction or place, a wrong beam, or bright foregrounds. Give "
            "`splits`, `noise_maps`, `stripes` or `ivar`, or mask them."
        )
