"""Running an estimator over many skies, and its noise beside the forecasts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS, FIELDS, AnySky, Simulator, Stream
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.resolution import coarseness
from resunet_cmb.common.theory import Spectra
from resunet_cmb.common.workers import ordered_map, progress
from resunet_cmb.estimators.interface import Estimator, Gains, Patch
from resunet_cmb.estimators.quadratic.forecasts import forecast
from resunet_cmb.estimators.temperature.theory import DEFAULT_LMAX, temperature_theory
from resunet_cmb.evaluation.scoring import BANDS, Measured, Scores

_PAIRED_TAU_FROM = 1000
_NOISE_DOMINATED = 2  # noise over signal
SYMBOLS = {"alpha": "α", "kappa": "κ", "tau": "τ", "e": "E"}


class Skies(NamedTuple):
    """Skies that are made when they are needed."""

    get: Callable[[int], AnySky]
    indices: Sequence[int]

    @classmethod
    def unseen(cls, simulator: Simulator, seed: int, count: int, **options: Any) -> "Skies":
        """Skies that no training, validation or calibration draws, whatever its seed."""
        return cls(lambda i: simulator.sky(seed, i, stream=Stream.SCORING, **options), range(count))


class Scored(NamedTuple):
    """The spectra of an estimator's own output, and of that output times its A_ℓ."""

    biased: Scores
    unbiased: Scores

    def noise(self, name: str, edges: Sequence[float] | None = None) -> Measured:
        """N_ℓ as in the paper, but for τ at small scales, where only paired skies give its A_ℓ."""
        noise = self.biased.noise(name, edges)
        if name != "tau":
            return noise
        paired = (
            self.unbiased.power(name, edges).resamples - self.biased.signal(name, edges).resamples
        )
        starts = self.biased.grid.ring_ell if edges is None else np.array(edges[:-1])
        # A network that has not learnt τ has no A_ℓ, and so no unbiased power.
        usable = (starts >= _PAIRED_TAU_FROM) & (paired[0] > 0)
        return Measured(np.where(usable, paired, noise.resamples))

    def smooth_noise(self, name: str, edges: Sequence[float]) -> np.ndarray:
        """N_ℓ for curves from few skies: where noise dominates, it rests on paired skies' A_ℓ."""
        signal = self.unbiased.signal(name, edges).value
        paired = self.unbiased.power(name, edges).value - signal
        return np.where(
            paired > _NOISE_DOMINATED * signal, paired, self.unbiased.noise(name, edges).value
        )


def score(
    estimator: Estimator,
    patch: Patch,
    skies: Skies,
    gains: Gains,
    label: str,
    crossed_with: dict[str, str] | None = None,
) -> Scored:
    """`crossed_with` pairs true fields with estimates other than their own."""
    grid = patch.grid

    def run(index: int) -> tuple[dict[str, np.ndarray], ...]:
        sky = skies.get(index)
        estimate = estimator(sky.observed, patch)
        biased, weight = estimate.tapered(grid)
        unbiased = estimate.times(gains, grid.pixel).tapered(grid)[0] if gains else biased
        pairs = crossed_with or {name: name for name in FIELDS if name in biased}
        truth = {name: getattr(sky, name) * weight for name in pairs}
        return truth, *({t: maps[e] for t, e in pairs.items()} for maps in (biased, unbiased))

    biased = Scores(grid)
    unbiased = Scores(grid) if gains else biased
    results = ordered_map(run, skies.indices, threads=True)
    for truth, *estimates in progress(results, label, len(skies.indices)):
        for scores, estimate in zip(dict.fromkeys((biased, unbiased)), estimates, strict=False):
            scores.add(truth, estimate)
    return Scored(biased, unbiased)


def forecast_bands(
    patch: Patch, spectra: Spectra, name: str, edges: Sequence[float]
) -> dict[str, np.ndarray]:
    """The forecasts of N_L, averaged over each band's modes. They have any temperature too."""
    grid = patch.grid
    information: tuple[Curve, ...] = ()
    if patch.temperature:
        experiments = patch.experiment, patch.temperature.experiment
        information = temperature_theory(
            *experiments, spectra, grid.pixel, DEFAULT_LMAX
        ).information
    eb, with_ee = (
        forecast(patch.experiment, spectra, pixel=grid.pixel, with_ee=ee, information=information)
        for ee in (False, True)
    )
    curves = {"plain": eb.plain, "iterated": eb.iterated, "iterated_with_ee": with_ee.iterated}
    return {key: grid.band_mean(grid.on_modes(curve[name]), edges) for key, curve in curves.items()}


def bands_on(grid: Flat) -> tuple[int, ...]:
    """The edges of the tables' bands, which shrink as pixels grow."""
    return tuple(round(edge / coarseness(grid.pixel)) for edge in BANDS)


def band_rows(
    name: str, columns: Mapping[str, Measured | np.ndarray], edges: Sequence[float] = BANDS
) -> list[dict[str, Any]]:
    """One row a band. A measured column is followed by its error."""
    flat: dict[str, np.ndarray] = {}
    for key, column in columns.items():
        if isinstance(column, Measured):
            flat |= {key: column.value, f"{key}_error": column.error}
        else:
            flat[key] = column
    return [
        {"field": name, "l_min": low, "l_max": high} | {k: float(c[band]) for k, c in flat.items()}
        for band, (low, high) in enumerate(pairwise(edges))
    ]


def noise_rows(
    scored: Scored, patch: Patch, spectra: Spectra, quadratic: Scored | None = None
) -> list[dict[str, Any]]:
    """For each field and band: A_ℓ, N_ℓ, the response once unbiased, and the forecasts."""
    rows, edges = [], bands_on(patch.grid)
    for name in (name for name in DISTORTIONS if name in scored.biased.fields):
        columns: dict[str, Measured | np.ndarray] = {
            "signal": scored.biased.signal(name, edges).value,
            "bias": scored.biased.bias(name, edges),
            "noise": scored.noise(name, edges),
            "response": scored.unbiased.response(name, edges),
            **forecast_bands(patch, spectra, name, edges),
        }
        if quadratic is not None:
            columns["quadratic"] = quadratic.smooth_noise(name, edges)
            columns["quadratic_response"] = quadratic.biased.response(name, edges)
        rows += band_rows(name, columns, edges)
    return rows
