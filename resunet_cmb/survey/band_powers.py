"""Debiased band powers of α, κ and τ, calibrated on simulations through the map's own pieces.

Each simulation is a pair with the same CMB, lensing and noise: one with α = 0 and one with the
fiducial α. The noise bias lies between the two, and follows the B power left in the data.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.flat_simulation import DISTORTIONS, Stream
from resunet_cmb.common.outputs import PathLike, write_csv, write_json
from resunet_cmb.common.spectra import ELL, PAPER_ALPHA_AMPLITUDE, Spectra, scale_invariant
from resunet_cmb.common.workers import ordered_map, progress
from resunet_cmb.patches import Estimate, Estimator, Patch
from resunet_cmb.survey.amplitude import Amplitude, AmplitudeFit, PairedPowers
from resunet_cmb.survey.mosaic import Mosaic
from resunet_cmb.survey.pieces import Piece
from resunet_cmb.survey.pseudo_spectra import Bands, Footprint, Products, long_share

SIMULATIONS = 100
_FEWEST_SIMULATIONS = 10
_LOUDER = 1.1  # the noise of the skies that show how the bias follows it
_NULL, _FIDUCIAL, _TRUTH, _NOISIER = range(4)
_AMPLITUDE_LMAX = 1000

Fields = dict[str, np.ndarray]


@dataclass(frozen=True)
class BandPowers:
    """`cl` is the mean C_ℓ over the modes in [l_min, l_max): rad² for α."""

    field: np.ndarray
    l_min: np.ndarray
    l_max: np.ndarray
    cl: np.ndarray
    covariance: np.ndarray
    fiducial: np.ndarray  # the same mean of the spectra that were simulated
    amplitude: Amplitude  # of a scale-invariant α spectrum

    @property
    def sigma(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @staticmethod
    def paths(path: PathLike) -> list[Path]:
        """The files of the band powers, their covariance and the amplitude."""
        path = Path(path)
        ends = ("_covariance.csv", "_amplitude.json")
        return [path, *(path.with_name(path.stem + end) for end in ends)]

    def save(self, path: PathLike) -> None:
        powers, covariance, amplitude = self.paths(path)
        columns = ("field", "l_min", "l_max", "cl", "sigma")
        rows = list(zip(*(getattr(self, name).tolist() for name in columns), strict=True))
        names = [f"{field}_{l_min}_{l_max}" for field, l_min, l_max, *_ in rows]
        write_csv(powers, (dict(zip(columns, row, strict=True)) for row in rows))
        write_csv(covariance, (dict(zip(names, row, strict=True)) for row in self.covariance))
        write_json(amplitude, {"format_version": 1, "unit": "deg2", **self.amplitude._asdict()})


class _Calibration(NamedTuple):
    paired: PairedPowers  # of the statistic that follows the noise
    per_b_power: np.ndarray  # how far each band's bias moves with the B power that is left
    signal: np.ndarray  # what the fiducial spectra put in each band
    mean_fields: list[Fields]  # of the null skies, on each piece


def require_enough(simulations: int) -> None:
    if simulations < _FEWEST_SIMULATIONS:
        raise ValueError(
            f"Spectra need {_FEWEST_SIMULATIONS} or more simulations, not {simulations}."
        )


def measure_band_powers(
    mosaic: Mosaic, estimator: Estimator, simulations: int, seed: int
) -> list[BandPowers]:
    """Return the band powers of each map of the observation."""
    require_enough(simulations)
    footprints = tuple(Footprint(piece) for piece in mosaic.pieces())
    bands = Bands.of(footprints)

    calibration = _calibrate(estimator, footprints, simulations, seed)

    def measure(piece: Piece, footprint: Footprint, mean: Fields, number: int) -> Products:
        estimate = _whitened(estimator, piece.cut(number), piece.patch)
        fields = {name: maps - mean.get(name, 0) for name, maps in estimate.fields.items()}
        return footprint.products([estimate._replace(fields=fields)], bands)

    data: dict[int, Products] = {}
    numbers = range(len(mosaic.observation.qu))
    for place in zip(mosaic.pieces(), footprints, calibration.mean_fields, strict=True):
        measured = ordered_map(partial(measure, *place), numbers, threads=True)
        for number, products in enumerate(measured):
            data[number] = products.plus(data.get(number))
    fiducial = bands.mean_of(_fiducial(estimator))
    is_alpha = bands.field == "alpha"
    fitted = is_alpha & (bands.l_max <= _AMPLITUDE_LMAX)
    fit = AmplitudeFit(PairedPowers(*(part[..., fitted] for part in calibration.paired)))
    per_power = fiducial / calibration.signal
    results = []
    for products in data.values():
        power = products.gram(bands)[0, 0] - calibration.per_b_power * products.b_power[0]
        amplitude = fit(power[fitted])
        share = max(amplitude.value / PAPER_ALPHA_AMPLITUDE, 0)
        expected = calibration.paired.at(share)
        cl = fiducial * np.where(is_alpha, share, 1) + (power - expected.mean(0)) * per_power
        covariance = np.cov(expected * per_power, rowvar=False) * (1 + 1 / simulations)
        results.append(BandPowers(*bands[:3], cl, covariance, fiducial, amplitude))
    return results


def _fiducial(estimator: Estimator) -> Spectra:
    return replace(estimator.spectra, alpha=scale_invariant(PAPER_ALPHA_AMPLITUDE))


def _whitened(estimator: Estimator, qu: np.ndarray, patch: Patch) -> Estimate:
    """A least-error map is so red that any window would leak its large scales into its small."""
    estimate = estimator(qu, patch)
    if "alpha" not in estimate.fields:
        raise ValueError("Spectra need a model that estimates α.")
    return estimate.times(estimator.rough_gains(patch), patch.grid.pixel)


@lru_cache(maxsize=2)
def _calibrate(
    estimator: Estimator, footprints: tuple[Footprint, ...], count: int, seed: int
) -> _Calibration:
    bands, spectra = Bands.of(footprints), _fiducial(estimator)
    short_modes = replace(spectra, alpha=spectra.alpha * (1 - long_share(ELL)))
    noisier_count = math.ceil(count / 8)

    def simulate(job: tuple[int, int]) -> tuple[Products, Estimate]:
        place, number = job
        footprint, index = footprints[place], number * len(footprints) + place
        patch = footprint.patch
        draw = partial(patch.simulate, short_modes, seed, index, stream=Stream.CALIBRATION)
        null = {"alpha": 0.0, "tau": -1.0}
        sky = draw()
        long_alpha = footprint.long_modes(spectra.alpha, seed, number)
        turned = (sky.q + 1j * sky.u) * np.exp(2j * long_alpha)
        maps = [draw(scale=null).qu, np.stack([turned.real, turned.imag], axis=-1)]
        if number < noisier_count:
            maps.append(draw(scale=null, noise_scale=_LOUDER).qu)
        estimates = [_whitened(estimator, qu, patch) for qu in maps]
        truth = {"alpha": sky.alpha + long_alpha, "kappa": sky.kappa, "tau": sky.tau}
        window = estimates[0].window
        estimates.insert(_TRUTH, Estimate(truth, 0, window, window))
        return footprint.products(estimates, bands), estimates[_NULL]

    jobs = list(product(range(len(footprints)), range(count)))
    sums: dict[int, Products] = {}
    results = progress(ordered_map(simulate, jobs, threads=True), "Calibrating spectra", len(jobs))
    means: dict[int, Estimate] = {}
    for (place, number), (products, null_sky) in zip(jobs, results, strict=True):
        sums[number] = products.plus(sums.get(number))
        mean = means.setdefault(place, null_sky._replace(fields={})).fields
        mean |= {name: mean.get(name, 0) + null_sky.fields[name] / count for name in DISTORTIONS}
    of_means = (footprints[place].products([mean], bands) for place, mean in means.items())
    mean_power = reduce(Products.plus, of_means).gram(bands)[0, 0]
    grams = [products.gram(bands) for products in sums.values()]
    b_powers = [products.b_power for products in sums.values()]

    noisier = list(zip(grams[:noisier_count], b_powers, strict=False))
    more_bias = sum(gram[_NOISIER, _NOISIER] - gram[_NULL, _NULL] for gram, _ in noisier)
    more_b = sum(b[_NOISIER] - b[_NULL] for _, b in noisier)
    per_b_power = np.asarray(more_bias) / (more_b if more_b > 0 else np.inf)

    gram = np.moveaxis(np.array([gram[:3, :3] for gram in grams]), 0, 2)
    # What a new sky's power loses to the mean field: its true power, less the noise in our mean.
    lost = mean_power - 2 * (gram[_NULL, _NULL].mean(0) - mean_power) / (count - 1)
    null, fiducial = (
        gram[run, run] - lost - np.outer([b[run] for b in b_powers], per_b_power)
        for run in (_NULL, _FIDUCIAL)
    )
    cross = np.where(bands.field == "alpha", gram[_NULL, _FIDUCIAL] - gram[_NULL, _NULL], 0)
    # α is 0 and τ reversed in the null sky, so a difference gives their response free of noise.
    with_truth = gram[:, _TRUTH].mean(1)
    difference = with_truth[_FIDUCIAL] - with_truth[_NULL]
    options = dict(
        zip(DISTORTIONS, (difference, with_truth[_FIDUCIAL], difference / 2), strict=True)
    )
    response = np.select([bands.field == name for name in options], list(options.values()))
    paired = PairedPowers(null, fiducial, cross, bands.field == "alpha")
    mean_fields = [mean.fields for mean in means.values()]
    return _Calibration(paired, per_b_power, response**2 / with_truth[_TRUTH], mean_fields)
