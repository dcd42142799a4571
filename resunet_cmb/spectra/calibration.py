"""What simulated skies say of the band powers, through a map's own pieces, mask and noise.

Each simulation is a pair with the same CMB, lensing and noise: a null sky with α = 0 and τ
reversed, and a fiducial one. The noise bias lies between the two. It also follows each sky's own
`gauges`, as a few skies with a probe added show.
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
from resunet_cmb.estimators.interface import Estimate, Estimator
from resunet_cmb.spectra import gauges
from resunet_cmb.spectra.amplitude import PairedPowers
from resunet_cmb.spectra.pseudo_spectra import Bands, Footprint, Products, long_share

SIMULATIONS = 100
_FEWEST_SIMULATIONS = 10
_SIMULATIONS_PER_PROBE = 33  # of each gauge
_FIDUCIAL_DEVIATIONS = 8.0
_LOUDEST_ALPHA = 3.0  # deg². Beyond, rotation is no longer linear.
_NULL_SCALE = {"alpha": 0.0, "tau": -1.0}


@dataclass(frozen=True)
class Calibration:
    """Arrays end in the axis of `bands`. Powers are those of whitened, windowed estimates."""

    bands: Bands
    simulations: int
    alpha_amplitude: float  # deg²: that of the fiducial skies
    fiducial: np.ndarray  # the mean C_ℓ in each band of the spectra that were simulated
    signal: np.ndarray  # the power that those spectra put in each band
    paired: PairedPowers  # of the statistic that `power` gives
    gauging: gauges.Gauging  # of the null skies
    piece_gaugings: list[gauges.Gauging]
    per_gauge: np.ndarray  # [gauge, band]: how far each band's power moves with each gauge
    mean_fields: list[dict[str, np.ndarray]]  # of the null skies, on each piece

    def power(self, products: Products) -> np.ndarray:
        """One map's power in each band, less the part of the bias that follows its gauges."""
        return products.gram(self.bands)[0, 0] - products.gauges[0] @ self.per_gauge


class _Draw(NamedTuple):
    """One simulation's spectra over the whole map, each [band]."""

    null: np.ndarray
    fiducial: np.ndarray
    truth: np.ndarray
    null_by_fiducial: np.ndarray
    null_by_truth: np.ndarray
    fiducial_by_truth: np.ndarray
    probe_power: np.ndarray  # what a probe adds to the null sky; 0 if there is none

    @classmethod
    def of(cls, products: Products, bands: Bands) -> "_Draw":
        """The estimates are in the order of `_simulate`."""
        gram = products.gram(bands)
        null, fiducial, truth, *probed = range(len(gram))
        probed = probed or [null]
        return cls(
            null=gram[null, null],
            fiducial=gram[fiducial, fiducial],
            truth=gram[truth, truth],
            null_by_fiducial=gram[null, fiducial],
            null_by_truth=gram[null, truth],
            fiducial_by_truth=gram[fiducial, truth],
            probe_power=gram[probed, probed].mean(0) - gram[null, null],
        )


def require_enough(simulations: int) -> None:
    if simulations < _FEWEST_SIMULATIONS:
        raise ValueError(
            f"Spectra need {_FEWEST_SIMULATIONS} or more `simulations`, not {simulations}."
        )


def measure(
    estimator: Estimator, qu: np.ndarray, footprint: Footprint
) -> tuple[Estimate, np.ndarray]:
    """Return one sky's whitened estimate and its gauges.

    A least-error map is so red that any window would leak its large scales into its small.
    """
    patch = footprint.patch
    estimate = estimator(qu, patch)
    if "alpha" not in estimate.fields:
        raise ValueError("Spectra need a model that estimates α.")
    read = gauges.read_gauges(estimate, qu, patch, footprint.softly_owned, estimator.spectra)
    return estimate.times(estimator.rough_gains(patch), patch.grid.pixel), read


@lru_cache(maxsize=2)
def calibrate(
    estimator: Estimator, footprints: tuple[Footprint, ...], count: int, seed: int
) -> Calibration:
    """Reconstruct `count` pairs of skies on every piece.

    If an estimate is R × truth + noise, its signal is R² C = <estimate × truth>² / <truth²>.
    """
    require_enough(count)
    bands = Bands.of(footprints)
    amplitude = _fiducial_amplitude(estimator, footprints)
    spectra = replace(estimator.spectra, alpha=scale_invariant(amplitude))
    short_modes = replace(spectra, alpha=spectra.alpha * (1 - long_share(ELL)))
    simulate = partial(_simulate, estimator, footprints, bands, spectra, short_modes, count, seed)
    jobs = list(product(range(len(footprints)), range(count)))
    results = progress(ordered_map(simulate, jobs, threads=True), "Calibrating spectra", len(jobs))
    sums: dict[int, Products] = {}
    means: dict[int, Estimate] = {}
    read: list[list[np.ndarray]] = [[] for _ in footprints]
    for (place, number), (products, null_sky) in zip(jobs, results, strict=True):
        read[place].append(products.gauges)
        sums[number] = products.plus(sums.get(number))
        mean = means.setdefault(place, null_sky._replace(fields={})).fields
        mean |= {name: mean.get(name, 0) + null_sky.fields[name] / count for name in DISTORTIONS}
    of_means = (footprints[place].products([mean], bands) for place, mean in means.items())
    mean_power = reduce(Products.plus, of_means).gram(bands)[0, 0]
    draws = _Draw(*map(np.array, zip(*(_Draw.of(p, bands) for p in sums.values()), strict=True)))

    gauging = _gauging([products.gauges for products in sums.values()])
    per_gauge = gauging.probes_per_gauge.T @ _mean_by_probe(draws.probe_power[: _probes(count)])
    fiducial_gauges = np.array([products.gauges[1] for products in sums.values()])
    # What a new sky's power loses to the mean field: its true power, less the noise in our mean.
    lost = mean_power - 2 * (draws.null.mean(0) - mean_power) / (count - 1)
    is_alpha = bands.field == "alpha"
    paired = PairedPowers(
        null=draws.null - lost - gauging.skies @ per_gauge,
        fiducial=draws.fiducial - lost - fiducial_gauges @ per_gauge,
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
        alpha_amplitude=amplitude,
        fiducial=bands.mean_of(spectra),
        signal=response**2 / draws.truth.mean(0),
        paired=paired,
        gauging=gauging,
        piece_gaugings=[_gauging(of_piece) for of_piece in read],
        per_gauge=per_gauge,
        mean_fields=[mean.fields for mean in means.values()],
    )


def _fiducial_amplitude(estimator: Estimator, footprints: tuple[Footprint, ...]) -> float:
    """An α amplitude in deg² that stands well above this map's noise, and the paper's at least.

    With a flat noise N over an area Ω, the modes from L = 2π / √Ω up measure ℓ² C / 2π to √2 N / Ω.
    """
    areas = np.array([footprint.area for footprint in footprints])
    noises = np.array([estimator.rotation_noise(footprint.patch) for footprint in footprints])
    sigma = math.sqrt(2) / np.sum(areas / noises) * math.degrees(1) ** 2
    wanted = np.nan_to_num(_FIDUCIAL_DEVIATIONS * sigma)
    return float(np.clip(wanted, PAPER_ALPHA_AMPLITUDE, _LOUDEST_ALPHA))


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
    """Return the products of null, fiducial, truth and any probed skies, and the null estimate."""
    place, number = job
    footprint, index = footprints[place], number * len(footprints) + place
    patch = footprint.patch
    draw = partial(patch.simulate, short_modes, seed, index, stream=Stream.CALIBRATION)
    sky, long_alpha = draw(), footprint.long_modes(spectra.alpha, seed, number)
    turned = rotate(sky.q + 1j * sky.u, long_alpha)
    maps = [draw(scale=_NULL_SCALE).qu, np.stack([turned.real, turned.imag], axis=-1)]
    if number < _probes(count) and number % gauges.COUNT == gauges.COUNT - 1:
        maps.append(draw(scale=_NULL_SCALE | {"e": gauges.PROBE_OF_E}).qu)
    elif number < _probes(count):
        # Both signs, so that the probe's product with the sky cancels.
        probe = gauges.probe_of_b(number % gauges.COUNT, patch, short_modes, seed, index)
        maps += [maps[0] + probe, maps[0] - probe]
    estimates, read = zip(*(measure(estimator, qu, footprint) for qu in maps), strict=True)
    null, fiducial, *probed = estimates
    fields = {"alpha": sky.alpha + long_alpha, "kappa": sky.kappa, "tau": sky.tau}
    truth = Estimate(fields, 0, null.window, null.window)
    with_truth = np.insert(read, 2, 0, axis=0)
    return footprint.products([null, fiducial, truth, *probed], bands, with_truth), null


def _gauging(read: list[np.ndarray]) -> gauges.Gauging:
    """`read` has each simulation's gauges, [estimate, gauge], in the order of `_simulate`."""
    probed = [np.mean(probes, 0) - null for null, _, _, *probes in read[: _probes(len(read))]]
    return gauges.Gauging.of(
        np.array([null for null, *_ in read]), _mean_by_probe(np.array(probed))
    )


def _mean_by_probe(changes: np.ndarray) -> np.ndarray:
    return changes.reshape(-1, gauges.COUNT, changes.shape[1]).mean(0)


def _probes(count: int) -> int:
    return gauges.COUNT * max(round(count / _SIMULATIONS_PER_PROBE), 1)
