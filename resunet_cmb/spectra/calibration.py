"""What simulated skies say of the band powers: their bias, response and scatter.

The noise bias lies between that of the null and of the fiducial skies. It also follows each sky's
own `gauges`, as the skies with a probe added show.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS, Stream, sky_rng
from resunet_cmb.common.theory import PAPER_ALPHA_AMPLITUDE, scale_invariant
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.spectra import gauges
from resunet_cmb.spectra.amplitude import PairedPowers
from resunet_cmb.spectra.bands import Bands
from resunet_cmb.spectra.null_tests import NullSkies
from resunet_cmb.spectra.pairs import FIDUCIAL, NULL, TRUTH, VARIED, VARIED_TRUTH, Extras, Pairs
from resunet_cmb.spectra.pseudo_spectra import Footprint, Products, Readout
from resunet_cmb.spectra.responses import VARIATIONS, BandModel
from resunet_cmb.spectra.tally import Tally
from resunet_cmb.spectra.unpaired import with_partners
from resunet_cmb.spectra.windows import WINDOW_ELL, couplings

_FIDUCIAL_DEVIATIONS = 8.0
_LOUDEST_ALPHA = 3.0  # deg². Beyond, rotation is no longer linear.
_PAIRED_PIXELS, _FEWEST_PAIRS = 256**2, 8  # the area that is paired for each simulation
_LOUD_MEAN_FIELD = 0.1  # in power, over that of the null skies


class Traced(NamedTuple):
    """The fiducial skies' estimates times their true fields, for cross-spectra."""

    response: np.ndarray  # the mean of that product
    truth: np.ndarray  # the power of the true field
    estimate: np.ndarray  # that of the null skies' estimate
    per_gauge: np.ndarray  # [gauge, band]: how the response moves
    scatter: np.ndarray  # [sky, band]: the product, over √(the two powers' product + its mean²)
    windows: np.ndarray  # [band, ℓ]


@dataclass(frozen=True)
class Calibration:
    """Arrays end in the axis of `bands`. Powers are those of whitened, windowed estimates."""

    bands: Bands
    simulations: int
    alpha_amplitude: float  # deg²: that of the fiducial skies
    fiducial: np.ndarray  # the mean C_ℓ in each band of the spectra that were simulated
    signal: np.ndarray  # the power that those spectra put in each band
    paired: PairedPowers  # of the statistic that `power` gives
    mixtures: PairedPowers  # many more skies, for α's standard bands
    gauging: gauges.Gauging  # of the null skies
    piece_gaugings: list[gauges.Gauging]
    per_gauge: np.ndarray  # [gauge, band]: how far each band's power moves with each gauge
    mean_fields: list[dict[str, np.ndarray]]  # of the null skies, on each piece
    model: BandModel
    null_skies: NullSkies
    traced: Traced

    def power(self, products: Products) -> np.ndarray:
        """One map's power in each band, less the part of the bias that follows its gauges."""
        return products.gram(self.bands)[0, 0] - products.gauges[0] @ self.per_gauge

    @classmethod
    def of(cls, pairs: Pairs, footprints: Sequence[Footprint], tally: Tally) -> "Calibration":
        bands, spectra = pairs.bands, pairs.spectra
        sums = with_partners(tally.sums, pairs.paired, bands)
        gauge_count = tally.gauges.shape[-1]
        extras = [Extras.of(number, pairs.paired, gauge_count) for number in range(pairs.count)]
        grams = [products.gram(bands) for products in sums]
        draws = _Draw(*map(np.array, zip(*map(_Draw.of, grams, extras), strict=True)))
        gauging = _gauging(tally.gauges.sum(0), extras)
        per_gauge = _per_gauge(draws.probe_power, gauging, extras)
        means = [dict(zip(DISTORTIONS, fields, strict=True)) for fields in tally.means]
        loud, lost = _mean_field(_power_of(means, footprints, tally, bands), draws.null, bands)
        coupling = couplings(footprints, list(tally.windows), bands)
        own_spectra = np.array([getattr(spectra, name)[WINDOW_ELL] for name in bands.field])
        # So few modes carry the first bands that the skies' known luck there is divided out.
        truth = np.where(bands.on_sphere, np.sum(coupling * own_spectra, 1), draws.truth.mean(0))
        luck = draws.truth.mean(0) / truth

        null, cross, added = _paired(draws, luck, bands)
        of_null, of_fiducial = np.swapaxes([products.gauges[:TRUTH] for products in sums], 0, 1)
        added -= (of_fiducial - of_null) @ per_gauge
        # The other fields' bands only shift with α. Their scatter stays that of one sky.
        is_alpha = bands.field == "alpha"
        added = np.where(is_alpha, added, added.mean(0))
        paired = PairedPowers(null - lost - of_null @ per_gauge, cross, added)
        modes = _long_modes(sums, luck, bands, less_mean_field="alpha" in loud)
        rng = sky_rng(pairs.seed, Stream.MIXTURES, 0)

        fiducial, response = bands.mean_of(spectra), _response(draws, bands) / luck
        signal = response**2 / truth
        gain = _on_multipoles(response / truth, bands) * footprints[0].patch.kept(WINDOW_ELL)
        windows, cross_windows = (
            shape * (fiducial / np.sum(shape * own_spectra, 1))[:, None]
            for shape in (coupling * gain**2, coupling * gain)
        )
        slopes = _slopes(grams, sums, extras, per_gauge, fiducial / signal, fiducial / truth)
        by_truth = draws.fiducial_by_truth
        spread = draws.fiducial.mean(0) * draws.truth.mean(0) + by_truth.mean(0) ** 2
        return cls(
            bands=bands,
            simulations=pairs.count,
            alpha_amplitude=pairs.alpha_amplitude,
            fiducial=fiducial,
            signal=signal,
            paired=paired,
            mixtures=paired.of_bands(is_alpha & bands.is_standard).mixed(modes, rng),
            gauging=gauging,
            piece_gaugings=[_gauging(read, extras) for read in tally.gauges],
            per_gauge=per_gauge,
            mean_fields=[{name: mean[name] for name in loud} for mean in means],
            model=BandModel(
                bands.field, windows, VARIATIONS, _variances(pairs, footprints), slopes
            ),
            null_skies=_null_skies(sums, gauging, extras, footprints[0].patch.highest_mode),
            traced=Traced(
                response,
                truth,
                null.mean(0) - lost,
                # The null skies hold only κ as it is in the truth.
                _per_gauge(draws.probe_by_truth, gauging, extras) * (bands.field == "kappa"),
                by_truth / np.sqrt(spread),
                cross_windows,
            ),
        )


class _Draw(NamedTuple):
    """One simulation's spectra over the whole map, each [band]."""

    null: np.ndarray
    fiducial: np.ndarray
    truth: np.ndarray
    null_by_fiducial: np.ndarray
    null_by_truth: np.ndarray
    fiducial_by_truth: np.ndarray
    probe_power: np.ndarray  # what a probe adds to the null sky; 0 if there is none
    probe_by_truth: np.ndarray

    @classmethod
    def of(cls, gram: np.ndarray, extras: Extras) -> "_Draw":
        return cls(
            null=gram[NULL, NULL],
            fiducial=gram[FIDUCIAL, FIDUCIAL],
            truth=gram[TRUTH, TRUTH],
            null_by_fiducial=gram[NULL, FIDUCIAL],
            null_by_truth=gram[NULL, TRUTH],
            fiducial_by_truth=gram[FIDUCIAL, TRUTH],
            probe_power=gram[extras.probes, extras.probes].mean(0) - gram[NULL, NULL],
            probe_by_truth=gram[extras.probes, TRUTH].mean(0) - gram[NULL, TRUTH],
        )


def design(
    estimator: Estimator,
    footprints: Sequence[Footprint],
    edges: Sequence[int],
    count: int,
    seed: int,
) -> Pairs:
    """The skies that calibrate these pieces."""
    if count < (needed := gauges.count(footprints[0].patch)):
        raise ValueError(f"With temperature, spectra need {needed} or more `simulations`.")
    area = sum(footprint.area for footprint in footprints)
    bands = Bands.of(area, footprints[0].patch, edges)
    pixels = sum(footprint.pixels for footprint in footprints)
    paired = max(round(count * _PAIRED_PIXELS / pixels), _FEWEST_PAIRS)
    amplitude = _fiducial_amplitude(estimator, footprints)
    spectra = replace(estimator.spectra, alpha=scale_invariant(amplitude))
    return Pairs(
        estimator, bands, spectra, amplitude, count, count if 2 * paired > count else paired, seed
    )


def _response(draws: _Draw, bands: Bands) -> np.ndarray:
    """<estimate × truth>. If an estimate is R × truth + noise, that is R C, and its signal R² C."""
    # α is 0 and τ reversed in the null sky, so a difference gives their response free of noise.
    plain = draws.fiducial_by_truth.mean(0)
    difference = plain - draws.null_by_truth.mean(0)
    fields = [bands.field == "alpha", bands.field == "tau"]
    return np.select(fields, [difference, difference / 2], plain)


def _on_multipoles(values: np.ndarray, bands: Bands) -> np.ndarray:
    """For each band, the curve through the values of its field's standard bands, [band, ℓ]."""
    middles, values = (bands.l_min + bands.l_max) / 2, abs(values)
    fields = (bands.is_standard & (bands.field == name) for name in bands.field)
    return np.array([np.interp(WINDOW_ELL, middles[own], values[own]) for own in fields])


def _slopes(
    grams: list[np.ndarray],
    sums: list[Products],
    extras: list[Extras],
    per_gauge: np.ndarray,
    per_power: np.ndarray,
    per_truth: np.ndarray,
) -> np.ndarray:
    """What a variation does to the bands beyond what it does to the truth, [band, variation]."""
    changes = []
    for gram, products, (_, variation, step) in zip(grams, sums, extras, strict=True):
        if variation:
            power = np.einsum("eeb->eb", gram) - products.gauges @ per_gauge
            found, true = power[[VARIED, VARIED_TRUTH]] - power[[NULL, TRUTH]]
            changes.append((found * per_power - true * per_truth) / step)
    return np.reshape(changes, (-1, len(VARIATIONS), len(per_power))).mean(0).T


def _variances(pairs: Pairs, footprints: Sequence[Footprint]) -> np.ndarray:
    """Those of the skies, whose E has the efficiency that was fitted to the map."""
    squares = [footprint.patch.experiment.efficiency**2 for footprint in footprints]
    efficiency = np.average(squares, weights=[footprint.area for footprint in footprints])
    spectra = {"kappa": pairs.spectra.kappa, "ee": pairs.spectra.ee * efficiency}
    return np.array([one.variance(spectra[one.spectrum]) for one in VARIATIONS])


def _null_skies(
    sums: list[Products], gauging: gauges.Gauging, extras: list[Extras], highest_mode: float
) -> NullSkies:
    probed = [
        p.null_sums[e.probes].mean(0) - p.null_sums[NULL] for p, e in zip(sums, extras, strict=True)
    ]
    per_gauge = _per_gauge(np.array(probed), gauging, extras)
    per_gauge[:, 1] = 0  # α × κ has no bias to follow them
    level = [(p.null_sums - np.tensordot(p.gauges, per_gauge, 1))[:TRUTH] for p in sums]
    null, fiducial = np.swapaxes(level, 0, 1)
    splits = np.concatenate([products.splits for products in sums])
    return NullSkies(null, fiducial - null, per_gauge, splits, highest_mode)


def _power_of(
    means: list[dict[str, np.ndarray]], footprints: Sequence[Footprint], tally: Tally, bands: Bands
) -> np.ndarray:
    nothing = np.zeros(0)
    parts = (
        footprint.products([Readout(mean, window, nothing, nothing)], bands, nothing)
        for footprint, mean, window in zip(footprints, means, tally.windows, strict=True)
    )
    return reduce(Products.plus, parts).gram(bands)[0, 0]


def _mean_field(power: np.ndarray, null: np.ndarray, bands: Bands) -> tuple[set[str], np.ndarray]:
    """The fields whose mean is worth subtracting, and the power that a new sky then loses.

    That is the mean field's true power, less the noise in our mean of the `null` skies. A faint
    one does less harm than that noise, and stays in the bias.
    """
    count, null = len(null), null.mean(0)
    loud = set(bands.field[bands.is_standard & (power > (_LOUD_MEAN_FIELD + 1 / count) * null)])
    return loud, (power - 2 * (null - power) / (count - 1)) * np.isin(bands.field, list(loud))


def _paired(draws: _Draw, luck: np.ndarray, bands: Bands) -> PairedPowers:
    """The mean of n a is of second order in α, and so counts with a².

    In the bands on the sphere it is far below its own scatter, and is left out.
    """
    cross = (draws.null_by_fiducial - draws.null) * (bands.field == "alpha")
    cross -= cross.mean(0) * ~bands.on_sphere
    added = draws.fiducial - draws.null - 2 * cross
    return PairedPowers(draws.null, cross / np.sqrt(luck), added / luck)


def _long_modes(
    sums: list[Products], luck: np.ndarray, bands: Bands, *, less_mean_field: bool
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each standard band of α on the sphere, the modes of n and of a, [sky, mode]."""
    found = []
    for band, skies in enumerate(zip(*(p.long_modes(bands) for p in sums), strict=True)):
        if band == np.count_nonzero(bands.on_sphere & bands.is_standard & (bands.field == "alpha")):
            break
        null, fiducial = np.swapaxes([estimates[:TRUTH] for estimates in skies], 0, 1)
        found.append((null - null.mean(0) * less_mean_field, (fiducial - null) / luck[band] ** 0.5))
    return found


def _fiducial_amplitude(estimator: Estimator, footprints: Sequence[Footprint]) -> float:
    """An α amplitude in deg² that stands well above this map's noise, and the paper's at least.

    With a flat noise N over an area Ω, the modes from L = 2π / √Ω up measure ℓ² C / 2π to √2 N / Ω.
    """
    areas = np.array([footprint.area for footprint in footprints])
    noises = np.array([estimator.rotation_noise(footprint.patch) for footprint in footprints])
    sigma = math.sqrt(2) / np.sum(areas / noises) * math.degrees(1) ** 2
    wanted = np.nan_to_num(_FIDUCIAL_DEVIATIONS * sigma)
    return float(np.clip(wanted, PAPER_ALPHA_AMPLITUDE, _LOUDEST_ALPHA))


def _gauging(read: np.ndarray, extras: list[Extras]) -> gauges.Gauging:
    """`read` is one piece's part of `Tally.gauges`, or their sum."""
    return gauges.Gauging.of(read[:, 0], _mean_by_probe(read[:, 1], extras))


def _per_gauge(changes: np.ndarray, gauging: gauges.Gauging, extras: list[Extras]) -> np.ndarray:
    """From what each simulation's probe did to some sums, to how they move with each gauge."""
    return np.tensordot(gauging.probes_per_gauge.T, _mean_by_probe(changes, extras), 1)


def _mean_by_probe(changes: np.ndarray, extras: list[Extras]) -> np.ndarray:
    gauged = [one.gauge for one in extras]
    probed = changes[[gauge is not None for gauge in gauged]]
    return probed.reshape(-1, len(set(gauged) - {None}), *changes.shape[1:]).mean(0)
