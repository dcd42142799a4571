"""The cross-spectrum of α, κ or τ with a map of the user's."""

from dataclasses import dataclass, field

import numpy as np

from resunet_cmb.spectra.band_powers import BandTable
from resunet_cmb.spectra.calibration import Calibration
from resunet_cmb.spectra.measurement import Outcome
from resunet_cmb.spectra.pseudo_spectra import Products

_ESTIMATE, _TRACER = range(2)


@dataclass(frozen=True)
class CrossSpectrum(BandTable):
    """`cl` is in the field's unit times the tracer's."""

    response: np.ndarray  # of the whitened estimate to its field. It has been divided out.
    windows: np.ndarray = field(repr=False)  # [band, ℓ], from ℓ = 0


def cross_spectra(outcome: Outcome, name: str) -> list[CrossSpectrum]:
    """Return those of one field, for each map of the observation."""
    return [_cross(products, outcome.calibration, name) for products in outcome.maps.values()]


def _cross(products: Products, calibration: Calibration, name: str) -> CrossSpectrum:
    """C_b = X_b C_b^fiducial / K_b, where K is the mean X of a tracer that is the field itself.

    A Gaussian X has the variance (P^estimate P^tracer + X²) / ν. The simulated skies give the ν of
    each band, and the correlation between bands, under the same mask.
    """
    bands, skies = calibration.bands, calibration.traced
    own, gram = bands.is_shown & (bands.field == name), products.gram(bands)
    cross = gram[_ESTIMATE, _TRACER]
    expected = (
        skies.response + (products.gauges[0] - calibration.gauging.skies.mean(0)) @ skies.per_gauge
    )
    per_cross = (calibration.fiducial / expected)[own]
    # The map's own power is the noisier figure, but only it knows how much α there is.
    estimate = gram[_ESTIMATE, _ESTIMATE] if name == "alpha" else skies.estimate
    spread = estimate * gram[_TRACER, _TRACER] + cross**2
    scaled = skies.scatter[:, own] * np.sqrt(spread[own]) * per_cross
    covariance = np.atleast_2d(np.cov(scaled, rowvar=False)) * (1 + 1 / calibration.simulations)
    return CrossSpectrum(
        field=bands.field[own],
        l_min=bands.l_min[own],
        l_max=bands.l_max[own],
        cl=cross[own] * per_cross,
        covariance=covariance,
        simulations=calibration.simulations,
        response=(expected / skies.truth)[own],
        windows=skies.windows[own],
    )
