"""What simulated skies say of the band powers, through a map's own pieces, mask and noise.

Each simulation is a pair with the same CMB, lensing and noise: a null sky with α = 0 and τ
reversed, and a fiducial one. The noise bias lies between the two. It also follows the B power that
the estimator leaves, as a few noisier skies show.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS, Stream
from resunet_cmb.common.operators import rotate
from resunet_cmb.common.theory import ELL, PAPER_ALPHA_AMPLITUDE, Spectra, scale_invariant
from resunet_cmb.common.workers import ordered_map, progress
from resunet_cmb.estimators.interface import Estimate, Estimator, Patch
from resunet_cmb.spectra.amplitude import PairedPowers
from resunet_cmb.spectra.pseudo_spectra import Bands, Footprint, Products, long_share

SIMULATIONS = 100
_FEWEST_SIMULATIONS = 10
_LOUDER = 1.1  # the noise of the noisier skies, in amplitude
_NOISIER_SHARE = 1 / 8  # of the simulations, which have such a sky
_NULL_SCALE = {"alpha": 0.0, "tau": -1.0}


@dataclass(frozen=True)
class Calibration:
    """Arrays end in the axis of `bands`. Powers are those of whitened, windowed estimates."""

    bands: Bands
    simulations: int
    fiducial: np.ndarray  # the mean C_ℓ in each band of the spectra that were simulated
    signal: np.ndarray  # the power that those spectra put in each band
    paired: PairedPowers  # of the statistic that `power` gives
    per_b_power: np.ndarray  # how far each band's bias moves with the B power that is left
    mean_fields: list[dict[str, np.ndarray]]  # of the null skies, on each piece

    def power(self, products: Products) -> np.ndarray:
        """One map's power in each band, less the part of the bias that follows its own B."""
        return products.gram(self.bands)[0, 0] - self.per_b_power * products.b_power[0]


class _Draw(NamedTuple):
    """One simulation's spectra over the whole map, each [band], and the B left in its skies."""

    null: np.ndarray
    fiducial: np.ndarray
    truth: np.ndarray
    null_by_fiducial: np.ndarray
    null_by_truth: np.ndarray
    fiducial_by_truth: np.ndarray
    null_b: np.ndarray
    fiducial_b: np.ndarray
    more_bias: np.ndarray  # of the noisier sky over the null one; 0 if there is none
    more_b: np.ndarray

    @classmethod
    def of(cls, products: Products, bands: Bands) -> "_Draw":
        """The estimates are in the order of `_simulate`."""
        null, fiducial, truth, *noisier = range(len(products.b_power))
        louder = noisier[0] if noisier else null
        gram, b = products.gram(bands), products.b_power
        return cls(
            null=gram[null, null],
            fiducial=gram[fiducial, fiducial],
            truth=gram[truth, truth],
            null_by_fiducial=gram[null, fiducial],
            null_by_truth=gram[null, truth],
            fiducial_by_truth=gram[fiducial, truth],
            null_b=b[null],
            fiducial_b=b[fiducial],
            more_bias=gram[louder, louder] - gram[null, null],
            more_b=b[louder] - b[null],
        )


def require_enough(simulations: int) -> None:
    if simulations < _FEWEST_SIMULATIONS:
        raise ValueError(
            f"Spectra need {_FEWEST_SIMULATIONS} or more `simulations`, not {simulations}."
        )


def whitened(estimator: Estimator, estimate: Estimate, patch: Patch) -> Estimate:
    """A least-error map is so red that any window would leak its large scales into its small."""
    if "alpha" not in estimate.fields:
        raise ValueError("Spectra need a model that estimates α.")
    return estimate.times(estimator.rough_gains(patch), patch.grid.pixel)


@lru_cache(maxsize=2)
def calibrate(
    estimator: Estimator, footprints: tuple[Footprint, ...], count: int, seed: int
) -> Calibration:
    """Reconstruct `count` pairs of skies on every piece.

    If an estimate is R × truth + noise, its signal is R² C = <estimate × truth>² / <truth²>.
    """
    require_enough(count)
    bands = Bands.of(footprints)
    spectra = replace(estimator.spectra, alpha=scale_invariant(PAPER_ALPHA_AMPLITUDE))
    short_modes = replace(spectra, alpha=spectra.alpha * (1 - long_share(ELL)))
    simulate = partial(_simulate, estimator, footprints, bands, spectra, short_modes, count, seed)
    jobs = list(product(range(len(footprints)), range(count)))
    results = progress(ordered_map(simulate, jobs, threads=True), "Calibrating spectra", len(jobs))
    sums: dict[int, Products] = {}
    means: dict[int, Estimate] = {}
    for (place, number), (products, null_sky) in zip(jobs, results, strict=True):
        sums[number] = products.plus(sums.get(number))
        mean = means.setdefault(place, null_sky._replace(fields={})).fields
        mean |= {name: mean.get(name, 0) + null_sky.fields[name] / count for name in DISTORTIONS}
    of_means = (footprints[place].products([mean], bands) for place, mean in means.items())
    mean_power = reduce(Products.plus, of_means).gram(bands)[0, 0]
    draws = _Draw(*map(np.array, zip(*(_Draw.of(p, bands) for p in sums.values()), strict=True)))

    more_b = draws.more_b.sum()
    per_b_power = draws.more_bias.sum(0) / (more_b if more_b > 0 else np.inf)
    # What a new sky's power loses to the mean field: its true power, less the noise in our mean.
    lost = mean_power - 2 * (draws.null.mean(0) - mean_power) / (count - 1)
    is_alpha = bands.field == "alpha"
    paired = PairedPowers(
        null=draws.null - lost - np.outer(draws.null_b, per_b_power),
        fiducial=draws.fiducial - lost - np.outer(draws.fiducial_b, per_b_power),
        cross=np.where(is_alpha, draws.null_by_fiducial - draws.null, 0),
        is_alpha=is_alpha,
    )
    # α is 0 and τ reversed in the null sky, so a difference gives their response free of noise.
    plain = draws.fiducial_by_truth.mean(0)
    difference = plain - draws.null_by_truth.mean(0)
    response = np.select([is_alpha, bands.field == "tau"], [difference, difference / 2], plain)
    return Calibration(
        bands=bands,
        simulations=count,
        fiducial=bands.mean_of(spectra),
        signal=response**2 / draws.truth.mean(0),
        paired=paired,
        per_b_power=per_b_power,
        mean_fields=[mean.fields for mean in means.values()],
    )


def _simulate(
    estimator: Estimator,
    footprints: tuple[Footprint, ...],
    bands: Bands,
    spectra: Spectra,
    short_modes: Spectra,
    count: int,
    seed: int,
    job: tuple[int, int],
) -> tuple[Products, Estimate]:
    """Return the products of null, fiducial, truth and any noisier sky, and the null estimate."""
    place, number = job
    footprint, index = footprints[place], number * len(footprints) + place
    patch = footprint.patch
    draw = partial(patch.simulate, short_modes, seed, index, stream=Stream.CALIBRATION)
    sky, long_alpha = draw(), footprint.long_modes(spectra.alpha, seed, number)
    turned = rotate(sky.q + 1j * sky.u, long_alpha)
    maps = [draw(scale=_NULL_SCALE).qu, np.stack([turned.real, turned.imag], axis=-1)]
    if number < math.ceil(_NOISIER_SHARE * count):
        maps.append(draw(scale=_NULL_SCALE, noise_scale=_LOUDER).qu)
    null, fiducial, *noisier = (whitened(estimator, estimator(qu, patch), patch) for qu in maps)
    fields = {"alpha": sky.alpha + long_alpha, "kappa": sky.kappa, "tau": sky.tau}
    truth = Estimate(fields, 0, null.window, null.window)
    return footprint.products([null, fiducial, truth, *noisier], bands), null
