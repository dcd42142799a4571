"""Running an estimator over many skies, and its noise beside the forecasts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from resunet_cmb.common.flat_simulation import DISTORTIONS, FIELDS, Simulator, Sky, Stream
from resunet_cmb.common.spectra import Spectra
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.patches import Estimator, Gains, Patch
from resunet_cmb.quadratic.forecasts import forecast
from resunet_cmb.scoring import BANDS, Measured, Scores

_PAIRED_TAU_FROM = 1000
SYMBOLS = {"alpha": "α", "kappa": "κ", "tau": "τ", "e": "E"}


class Skies(NamedTuple):
    """Skies that are made when they are needed."""

    get: Callable[[int], Sky]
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
        return Measured(np.where(starts >= _PAIRED_TAU_FROM, paired, noise.resamples))


def score(
    estimator: Estimator,
    patch: Patch,
    skies: Skies,
    gains: Gains,
    label: str,
    crossed_with: dict[str, str] | None = None,
) -> Scored:
    """`crossed_with` names, for each true field, the estimate to compare it with: by default its own."""
    grid = patch.grid

    def run(index: int) -> tuple[dict[str, np.ndarray], ...]:
        sky = skies.get(index)
        estimate = estimator(sky.qu, patch)
        biased, weight = estimate.tapered(grid)
        unbiased = estimate.times(gains, grid.pixel).tapered(grid)[0] if gains else biased
        pairs = crossed_with or {name: name for name in FIELDS if name in biased}
        truth = {name: getattr(sky, name) * weight for name in pairs}
        return truth, *({t: maps[e] for t, e in pairs.items()} for maps in (biased, unbiased))

    biased = Scores(grid)
    unbiased = Scores(grid) if gains else biased
    results = ordered_map(run, skies.indices, threads=True)
    bar = tqdm(results, label, len(skies.indices), False, unit=" skies", delay=2, mininterval=2)
    for truth, *estimates in bar:
        for scores, estimate in zip(dict.fromkeys((biased, unbiased)), estimates, strict=False):
            scores.add(truth, estimate)
    return Scored(biased, unbiased)


def noise_rows(scored: Scored, patch: Patch, spectra: Spectra) -> list[dict[str, Any]]:
    """One row for each field and band: A_ℓ, N_ℓ, the stored A_ℓ's response, and the forecasts."""
    grid, rows = patch.grid, []
    eb, with_ee = (forecast(patch.experiment, spectra, with_ee=ee) for ee in (False, True))
    for name in (name for name in DISTORTIONS if name in scored.biased.fields):
        measured = {
            "bias": scored.biased.bias(name, BANDS),
            "noise": scored.noise(name, BANDS),
            "response": scored.unbiased.response(name, BANDS),
        }
        columns = {"signal": scored.biased.signal(name, BANDS).value}
        for key, result in measured.items():
            columns |= {key: result.value, f"{key}_error": result.error}
        curves = {"plain": eb.plain, "iterated": eb.iterated, "iterated_with_ee": with_ee.iterated}
        columns |= {k: grid.band_mean(grid.on_modes(c[name]), BANDS) for k, c in curves.items()}
        rows += [
            {"field": name, "l_min": BANDS[band], "l_max": BANDS[band + 1]}
            | {key: float(values[band]) for key, values in columns.items()}
            for band in range(len(BANDS) - 1)
        ]
    return rows


def noise_table(rows: list[dict[str, Any]]) -> str:
    lines = [f"{'':<2}{'L':>10}{'N_L':>11}{'plain':>11}{'iterated':>11}   N_L / iterated"]
    lines += [
        f"{SYMBOLS[row['field']]:<2}{row['l_min']:>5}–{row['l_max']:<4}{row['noise']:>11.2e}"
        f"{row['plain']:>11.2e}{row['iterated']:>11.2e}   {row['noise'] / row['iterated']:.3g}"
        f" ± {row['noise_error'] / row['iterated']:.2g}"
        for row in rows
    ]
    return "\n".join(lines)
