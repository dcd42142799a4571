"""What simulated skies say of the band powers: their bias, response and scatter.

The noise bias lies between that of the null and of the fiducial skies. It also follows each sky's
own `gauges`, as the skies with a probe added show.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import Stream, sky_rng
from resunet_cmb.common.theory import PAPER_ALPHA_AMPLITUDE, scale_invariant
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.spectra import gauges
from resunet_cmb.spectra.amplitude import PairedPowers
from resunet_cmb.spectra.pairs import FIDUCIAL, FIRST_PROBE, NULL, TRUTH, Pairs, probe_count
from resunet_cmb.spectra.pseudo_spectra import Bands, Footprint, Products, expected_long_power

SIMULATIONS = 100
_FEWEST_SIMULATIONS = 10
_FIDUCIAL_DEVIATIONS = 8.0
_LOUDEST_ALPHA = 3.0  # deg². Beyond, rotation is no longer linear.
_LOUD_MEAN_FIELD = 0.1  # in power, over that of the null skies


@dataclass(frozen=True)
class Calibration:
    """Arrays end in the axis of `bands`. Powers are those of whitened, windowed estimates."""

    bands: Bands
    simulations: int
    alpha_amplitude: float  # deg²: that of the fiducial skies
    fiducial: np.ndarray  # the mean C_ℓ in each band of the spectra that were simulated
    signal: np.ndarray  # the power that those spectra put in each band
    paired: PairedPowers  # of the statistic that `power` gives
    mixtures: PairedPowers  # many more skies, for α's bands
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
        gram = products.gram(bands)
        probed = list(range(FIRST_PROBE, len(gram))) or [NULL]
        return cls(
            null=gram[NULL, NULL],
            fiducial=gram[FIDUCIAL, FIDUCIAL],
            truth=gram[TRUTH, TRUTH],
            null_by_fiducial=gram[NULL, FIDUCIAL],
            null_by_truth=gram[NULL, TRUTH],
            fiducial_by_truth=gram[FIDUCIAL, TRUTH],
            probe_power=gram[probed, probed].mean(0) - gram[NULL, NULL],
        )


def require_enough(simulations: int) -> None:
    if simulations < _FEWEST_SIMULATIONS:
        raise ValueError(
            f"Spectra need {_FEWEST_SIMULATIONS} or more `simulations`, not {simulations}."
        )


@lru_cache(maxsize=2)
def calibrate(
    estimator: Estimator, footprints: tuple[Footprint, ...], count: int, seed: int
) -> Calibration:
    """Reconstruct `count` pairs of skies on every piece."""
    require_enough(count)
    bands = Bands.of(footprints)
    amplitude = _fiducial_amplitude(estimator, footprints)
    spectra = replace(estimator.spectra, alpha=scale_invariant(amplitude))
    sums, read, means = Pairs(estimator, footprints, bands, spectra, count, seed).run()
    draws = _Draw(*map(np.array, zip(*(_Draw.of(p, bands) for p in sums), strict=True)))

    gauging = _gauging([products.gauges for products in sums])
    per_gauge = gauging.probes_per_gauge.T @ _mean_by_probe(draws.probe_power[: probe_count(count)])
    of_means = (
        place.products([mean], bands) for place, mean in zip(footprints, means, strict=True)
    )
    loud, lost = _mean_field(reduce(Products.plus, of_means).gram(bands)[0, 0], draws.null, bands)
    # So few modes carry α's first bands that the skies' luck there, which is known, is divided out.
    expected = expected_long_power(spectra.alpha, footprints, [m.window for m in means], bands)
    luck = np.ones(len(bands.field))
    luck[: len(expected)] = draws.truth.mean(0)[: len(expected)] / expected

    null, cross, added = _paired(draws, luck, bands)
    of_null, of_fiducial = np.swapaxes([products.gauges[:TRUTH] for products in sums], 0, 1)
    added -= (of_fiducial - of_null) @ per_gauge
    # The other fields' bands only shift with α. Their scatter stays that of one sky.
    is_alpha = bands.field == "alpha"
    added = np.where(is_alpha, added, added.mean(0))
    paired = PairedPowers(null - lost - of_null @ per_gauge, cross, added)
    modes = _long_modes(sums, luck, bands, less_mean_field="alpha" in loud)
    return Calibration(
        bands=bands,
        simulations=count,
        alpha_amplitude=amplitude,
        fiducial=bands.mean_of(spectra),
        signal=_signal(draws, bands) / luck,
        paired=paired,
        mixtures=paired.of_bands(is_alpha).mixed(modes, sky_rng(seed, Stream.MIXTURES, 0)),
        gauging=gauging,
        piece_gaugings=[_gauging(of_piece) for of_piece in read],
        per_gauge=per_gauge,
        mean_fields=[{name: mean.fields[name] for name in loud} for mean in means],
    )


def _signal(draws: _Draw, bands: Bands) -> np.ndarray:
    """If an estimate is R × truth + noise, its signal is R² C = <estimate × truth>² / <truth²>."""
    # α is 0 and τ reversed in the null sky, so a difference gives their response free of noise.
    plain = draws.fiducial_by_truth.mean(0)
    difference = plain - draws.null_by_truth.mean(0)
    fields = [bands.field == "alpha", bands.field == "tau"]
    return np.select(fields, [difference, difference / 2], plain) ** 2 / draws.truth.mean(0)


def _mean_field(power: np.ndarray, null: np.ndarray, bands: Bands) -> tuple[set[str], np.ndarray]:
    """The fields whose mean is worth subtracting, and the power that a new sky then loses.

    That is the mean field's true power, less the noise in our mean of the `null` skies. A faint
    one does less harm than that noise, and stays in the bias.
    """
    count, null = len(null), null.mean(0)
    loud = set(bands.field[power > (_LOUD_MEAN_FIELD + 1 / count) * null])
    return loud, (power - 2 * (null - power) / (count - 1)) * np.isin(bands.field, list(loud))


def _paired(draws: _Draw, luck: np.ndarray, bands: Bands) -> PairedPowers:
    """The mean of n a is of second order in α, and so counts with a².

    In the bands on the sphere it is far below its own scatter, and is left out.
    """
    cross = (draws.null_by_fiducial - draws.null) * (bands.field == "alpha")
    cross[:, len(bands.on_sphere) :] -= cross[:, len(bands.on_sphere) :].mean(0)
    added = draws.fiducial - draws.null - 2 * cross
    return PairedPowers(draws.null, cross / np.sqrt(luck), added / luck)


def _long_modes(
    sums: list[Products], luck: np.ndarray, bands: Bands, *, less_mean_field: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each band on the sphere, the modes of n and of a, [sky, mode]."""
    found = []
    for band, skies in enumerate(zip(*(p.long_alpha(bands) for p in sums), strict=True)):
        null, fiducial = np.swapaxes([estimates[:TRUTH] for estimates in skies], 0, 1)
        found.append((null - null.mean(0) * less_mean_field, (fiducial - null) / luck[band] ** 0.5))
    return found


def _fiducial_amplitude(estimator: Estimator, footprints: tuple[Footprint, ...]) -> float:
    """An α amplitude in deg² that stands well above this map's noise, and the paper's at least.

    With a flat noise N over an area Ω, the modes from L = 2π / √Ω up measure ℓ² C / 2π to √2 N / Ω.
    """
    areas = np.array([footprint.area for footprint in footprints])
    noises = np.array([estimator.rotation_noise(footprint.patch) for footprint in footprints])
    sigma = math.sqrt(2) / np.sum(areas / noises) * math.degrees(1) ** 2
    wanted = np.nan_to_num(_FIDUCIAL_DEVIATIONS * sigma)
    return float(np.clip(wanted, PAPER_ALPHA_AMPLITUDE, _LOUDEST_ALPHA))


def _gauging(read: list[np.ndarray]) -> gauges.Gauging:
    """`read` has each simulation's gauges, [estimate, gauge]."""
    probed = [own[FIRST_PROBE:].mean(0) - own[NULL] for own in read[: probe_count(len(read))]]
    return gauges.Gauging.of(
        np.array([own[NULL] for own in read]), _mean_by_probe(np.array(probed))
    )


def _mean_by_probe(changes: np.ndarray) -> np.ndarray:
    return changes.reshape(-1, gauges.COUNT, changes.shape[1]).mean(0)
