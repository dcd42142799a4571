"""Correcting estimated spectra for what a taper cannot keep apart: E from B, and loud from faint.

The map and a sky drawn from the model are both weighted by C⁻¹, which discounts the modes that may
be either. The likelihood peaks where the two then have the same power.
"""

import numpy as np

from skyreconnet.gaussian.conditional import Effort, ExactFill, GaussianModel
from skyreconnet.gaussian.sky_signal import SkySignal
from skyreconnet.gaussian.sky_spectrum import PseudoSpectra, limit_correlation

_DOUBTFUL_MODES = 16
_TOLERANCE = 1e-2
_B = 2
_B_STRIDE = 1.4  # each band of B is partly E and finer B, so a plain step falls short


def refined(
    pseudo: PseudoSpectra,
    maps: np.ndarray,
    seen: np.ndarray,
    model: GaussianModel,
    fields: list[int],
    effort: Effort,
    round_: int,
) -> tuple[np.ndarray, float]:
    """Return better spectra of signal plus noise, and the largest change in their logarithm.

    `fields` are those of T, E and B to change.
    """
    signal = model.signal
    assert isinstance(signal, SkySignal)
    transform, bands = signal.transform, pseudo.bands
    totals = signal.spectra + np.eye(len(maps))[..., None] * pseudo.white_level(model.noise)
    totals += signal.aliased_spectra()
    rng = np.random.default_rng([0x5EED, round_])
    alm = transform.draw(signal.spectra, rng)
    drawn = transform.synthesis(alm) + np.sqrt(model.noise) * rng.standard_normal(maps.shape)
    signal.add_grain(drawn, rng)
    fill = ExactFill(model, seen, effort)

    def band_means(spectra: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return bands.mean(np.diagonal(spectra).T[fields] * weights)

    autos = np.diagonal(totals).T[fields] + 1e-300
    found, expected = (
        band_means(transform.spectra(transform.transpose(fill.solve(values, _TOLERANCE)[0])), autos)
        for values in (maps, drawn)
    )
    # The drawn sky's own cosmic variance is known, and is taken out.
    luck = 1 + band_means(transform.spectra(alm) - signal.spectra, 1 / autos)
    changes = np.log(found / expected * luck + 1e-30)
    doubt = _DOUBTFUL_MODES / (pseudo.seen_share * bands.totals)
    for field, change, auto in zip(fields, changes, autos, strict=True):
        if field == _B:
            change[:] = _towards_white(np.log(bands.mean(auto)), _B_STRIDE * change, doubt)
        else:
            change[:] = _if_evident(change, doubt)
        totals[field, field] *= np.exp(bands.interpolate(change))
    evident = abs(changes) - doubt**0.5
    return limit_correlation(totals), float(evident.max())


def _if_evident(change: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """A band of few modes moves only if the change is large."""
    return change**3 / (change**2 + doubt**2)


def _towards_white(log_power: np.ndarray, change: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """The longest B hides behind E. Unless it shows, no band is louder than the next finer one."""
    new = log_power + change
    for band in reversed(range(len(new) - 1)):
        base = min(log_power[band], new[band + 1])
        new[band] = base + _if_evident(new[band] - base, doubt[band])
    return new - log_power
