"""The analytic filters that guide the stages, for one instrument and one set of spectra.

The stages follow approximate message passing, whose expected error after each round is the
iterated forecast. So the forecast's rounds give each stage's filters, and training corrects them.
"""

import math
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import LEAST_TRANSFER, Experiment, white_level
from resunet_cmb.common.resolution import USELESS_NOISE, coarseness
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.quadratic.forecasts import Theory

TABLE_SIZE = 384
# Lensing carries power past the grid's Nyquist frequency, which then acts as noise.
ALIAS_POWER = 3e-10  # µK²
_LEAST_NOISE = 3e-9  # µK². Filters that expect less ask for more than the stages can reach.
_ROUNDS = 3  # of the forecast, over which the stages are spread: a stage is a damped round
_LONGEST_MODE = 40.0  # the prior on longer modes is this one's
_LONGEST_TRAINED = 54.0  # the training canvas has no longer mode
_MODE_SPACING = 96.0  # of the forecast's Fourier plane; the filters are smooth
_INFORMATIVE_ELL = 1500.0
_E_CORRECTION_POWER = 0.05  # the share of E's power that the head may plausibly change
_ROTATION_WEIGHT_SCALE = 1e-8  # keeps the sums within float32; the angle does not depend on it
NOISE_ANCHORS = (0.2, 0.45, 1.0, 2.2, 6.0, 30.0)  # µK-arcmin


class Guide(NamedTuple):
    """Filters as tables along the last axis, at the multipoles of `table_ell`."""

    deconvolve: np.ndarray  # [ℓ] removes the beam
    rotation_weight: np.ndarray  # [ℓ] weights the modes in the fit of a uniform angle
    e_log_odds: np.ndarray  # [stage, ℓ] log of E's signal over what disturbs it
    e_weight: np.ndarray  # [stage, ℓ] 1 / C_E^total
    b_weight: np.ndarray  # [stage, ℓ] 1 / C_B^total
    b_memory: np.ndarray  # [stage, ℓ] the share of C_B^total that is not noise
    error: np.ndarray  # [stage, field, ℓ] the posterior power of α, κ, τ
    unknown: np.ndarray  # [stage, field, ℓ] the same over the prior power
    head_colour: np.ndarray  # [field + E, ℓ] the amplitude of a plausible correction
    deviations: np.ndarray  # [field + E + gradient of E] of the estimates, to standardise them
    known_modes: np.ndarray  # [] the E modes measured per steradian
    conditions: np.ndarray  # [1 + anchor] mixes the corrections trained for each noise level

    @staticmethod
    def shapes(stages: int) -> list[tuple[int, ...]]:
        n = TABLE_SIZE
        per_stage, per_field = [(stages, n)] * 4, [(stages, 3, n)] * 2
        return [(n,), (n,), *per_stage, *per_field, (4, n), (5,), (), (1 + len(NOISE_ANCHORS),)]

    def for_batch(self, size: int) -> dict[str, np.ndarray]:
        """The network's inputs. They are repeated so that a batch can be split over devices."""
        return {name: np.repeat(part[None], size, 0) for name, part in self._asdict().items()}


def table_ell(pixel: float) -> np.ndarray:
    """The tables' multipoles: closer at low ℓ, and ending in the grid's corner."""
    return np.linspace(0, 1, TABLE_SIZE) ** 2 * math.sqrt(2) * Flat(pixel=pixel).nyquist


def table_index(grid: Flat) -> np.ndarray:
    """Each mode's nearest entry in the tables."""
    position = np.sqrt(grid.ell / (math.sqrt(2) * grid.nyquist))
    return np.rint(position * (TABLE_SIZE - 1)).astype(np.int32)


def prior_table(curves: np.ndarray, pixel: float) -> np.ndarray:
    """From curves for ℓ = 0 to 7000 to tables, which are flat on the longest scales."""
    at = np.maximum(table_ell(pixel), _LONGEST_MODE / coarseness(pixel))
    return np.apply_along_axis(lambda curve: np.interp(at, ELL, curve), -1, curves)


def long_mode_share(pixel: float) -> np.ndarray:
    """A step in κ deflects by 1 / L. On modes longer than it was trained on, it would overshoot."""
    return np.minimum(table_ell(pixel) * coarseness(pixel) / _LONGEST_TRAINED, 1)


def equivalent_noise(experiment: Experiment, pixel: float) -> float:
    """The white, beamless Δ_T with the same power a third of the way to Nyquist's ℓ."""
    return white_level(experiment.deconvolved_noise(np.array(_INFORMATIVE_ELL / coarseness(pixel))))


@lru_cache(maxsize=64)
def make_guide(
    experiment: Experiment, spectra: Spectra, pixel: float, stages: int, beam_floor: float = 0.0
) -> Guide:
    """Return the filters of each stage, for pixels of `pixel` arcmin.

    With n the deconvolved noise and b the B power that earlier stages left, both in µK², a stage
    weighs E by 1 / (C^EE + n + b) and B by 1 / (n + b). A field with the prior C_L, measured with
    the noise N_L, keeps the share 1 / (1 + C_L / N_L) of its power unknown.

    The beam is left in where it is below `beam_floor`. Dividing a wide one out would make the noise
    so blue that every edge spread it over the long modes.
    """
    ell = table_ell(pixel)
    step, table = Flat(pixel=pixel).step, partial(prior_table, pixel=pixel)

    def total(power: np.ndarray) -> np.ndarray:
        return np.trapezoid(power * ell / (2 * np.pi), ell)

    noise_curve = np.maximum(experiment.deconvolved_noise(ELL) + ALIAS_POWER, _LEAST_NOISE)
    theory = Theory(spectra, noise_curve, pixel=pixel, spacing=_MODE_SPACING)
    rounds = list(islice(theory.iterations(with_ee=True), _ROUNDS + 1))
    b_left, response = (
        _between(table(np.array(logs)), stages) for logs in zip(*rounds, strict=True)
    )
    noise, ee, ee_lensed = table(np.array([noise_curve, spectra.ee, spectra.ee_lensed]))
    prior = table(np.array([getattr(spectra, name) for name in DISTORTIONS]))
    unknown = 1 / (1 + prior * response)
    ee = np.maximum(ee, 1e-20)
    e_wiener = ee / (ee + noise + b_left[-1])
    known = np.concatenate([prior * (1 - unknown[-1]), [ee * e_wiener, ee * e_wiener * ell**2]])
    # Dividing out a wide beam is stopped where it would raise nothing but noise.
    transfer = np.maximum(experiment.transfer(ell), LEAST_TRANSFER)
    lost = noise / (USELESS_NOISE * ee_lensed + 1e-30) + (beam_floor / transfer) ** 2
    useful = 1 / (1 + lost)
    deconvolve = useful / transfer
    colour = np.sqrt(known[:4] * [*unknown[-1], np.full(ell.shape, _E_CORRECTION_POWER)]) / step
    error = prior * unknown
    error[:, DISTORTIONS.index("kappa")] *= long_mode_share(pixel)
    guide = Guide(
        deconvolve=deconvolve,
        rotation_weight=deconvolve**2 * e_wiener / (b_left[0] + noise) * _ROTATION_WEIGHT_SCALE,
        e_log_odds=np.log(ee / (noise + b_left)),
        e_weight=1 / (ee + noise + b_left) / useful,
        b_weight=1 / (noise + b_left) / useful,
        b_memory=b_left / (noise + b_left),
        error=error,
        unknown=unknown,
        head_colour=colour,
        deviations=np.sqrt(total(known)) * [1, 1, 1, 1, step] + 1e-12,
        known_modes=total(e_wiener),
        conditions=_conditions(experiment, pixel),
    )
    return Guide(*(np.asarray(part, dtype=np.float32) for part in guide))


def _between(rounds: np.ndarray, stages: int) -> np.ndarray:
    """Interpolate positive curves geometrically from rounds to stages."""
    whole, part = np.divmod(_ROUNDS * np.arange(stages), stages)
    share = (part / stages).reshape(-1, *[1] * (rounds.ndim - 1))
    return rounds[whole] ** (1 - share) * rounds[whole + 1] ** share


def _conditions(experiment: Experiment, pixel: float) -> np.ndarray:
    """1, and then the weights that interpolate between NOISE_ANCHORS in log noise."""
    level = math.log(max(equivalent_noise(experiment, pixel), NOISE_ANCHORS[0]))
    hats = [np.interp(level, np.log(NOISE_ANCHORS), row) for row in np.eye(len(NOISE_ANCHORS))]
    return np.array([1.0, *hats])
