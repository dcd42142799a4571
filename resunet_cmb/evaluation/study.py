"""The paper's tests of one model on one experiment. Each is run when it is first asked for."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS, Simulator
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.io.datasets import Dataset
from resunet_cmb.common.theory import (
    LOW_ALPHA_AMPLITUDE,
    PAPER_ALPHA_AMPLITUDE,
    Spectra,
    scale_invariant,
)
from resunet_cmb.estimators.gains import measure_gains
from resunet_cmb.estimators.interface import Estimator, Gains, Patch
from resunet_cmb.estimators.quadratic.estimator import QuadraticEstimator
from resunet_cmb.estimators.temperature.estimator import WithTemperature
from resunet_cmb.estimators.temperature.theory import DEFAULT_LMAX
from resunet_cmb.evaluation.scored_skies import Scored, Skies, score
from resunet_cmb.evaluation.stored_skies import held_out, open_skies
from resunet_cmb.models import Trained, choose_model

AMPLITUDES = (PAPER_ALPHA_AMPLITUDE, LOW_ALPHA_AMPLITUDE)
CURVE_EDGES = (50, 130, 210, 310, 430, 570, 740, 950, 1200, 1500, 1900, 2400, 3000)
_MOST_CALIBRATION_SKIES = 96
_FEWEST_SKIES = 3


@dataclass(frozen=True, eq=False)
class Study:
    trained: Trained
    patch: Patch
    count: int  # skies for A_ℓ and N_ℓ
    test_count: int  # skies for the null test and for each fixed-field test
    seed: int
    data: Dataset | None = None  # its test split replaces the fresh skies for A_ℓ and N_ℓ

    @property
    def spectra(self) -> Spectra:
        return self.trained.record.spectra

    @property
    def simulator(self) -> Simulator:
        return self.patch.simulator(self.spectra)

    @cached_property
    def estimator(self) -> Estimator:
        return self._for_patch(self.trained.estimator)

    def _for_patch(self, estimator: Estimator) -> Estimator:
        return WithTemperature(estimator, DEFAULT_LMAX) if self.patch.temperature else estimator

    @property
    def title(self) -> str:
        kind = "periodic" if self.patch.periodic else "cut"
        return (
            f"{self.trained.description}, {self.patch.experiment}, "
            f"{len(self.skies.indices)} unseen {kind} patches"
        ) + (", with temperature" if self.patch.temperature else "")

    @cached_property
    def skies(self) -> Skies:
        if self.data is not None:
            return held_out(self.data, "test", self.count, temperature=bool(self.patch.temperature))
        return Skies.unseen(self.simulator, self.seed, self.count)

    @cached_property
    def gains(self) -> Gains:
        """The A_ℓ that `unbiased()` applies. It never saw the skies that are scored here."""
        if self.trained.record.has_gains_for(self.patch):
            return self.trained.record.gains
        return measure_gains(self.estimator, self.patch, calibration_skies(self.count))

    @cached_property
    def network(self) -> Scored:
        return self.score(self.skies, "Network")

    @cached_property
    def quadratic(self) -> Scored:
        return self._score_quadratic(self.skies)

    @cached_property
    def null(self) -> Scored:
        """The estimate of α on skies with α = 0, crossed with their true κ and τ."""
        skies = Skies.unseen(self.simulator, self.seed, self.test_count, scale={"alpha": 0.0})
        return self.score(skies, "Null test", crossed_with={"kappa": "alpha", "tau": "alpha"})

    def fixed_fields(self, amplitude: float) -> dict[str, np.ndarray]:
        """Mean spectra of α when every sky has the same α, κ and τ, in the bands of CURVE_EDGES."""
        spectra = replace(self.spectra, alpha=scale_invariant(amplitude))
        simulator = replace(self.simulator, spectra=spectra, fixed_fields=self.seed)
        skies = Skies.unseen(simulator, self.seed, self.test_count)
        network = self.score(skies, "Fixed fields").unbiased
        plain = self._score_quadratic(skies).biased
        return {
            "truth": network.signal("alpha", CURVE_EDGES).value,
            "network": network.power("alpha", CURVE_EDGES).value,
            "quadratic": plain.power("alpha", CURVE_EDGES).value,
        }

    def score(self, skies: Skies, label: str, crossed_with: dict[str, str] | None = None) -> Scored:
        return score(self.estimator, self.patch, skies, self.gains, label, crossed_with)

    def _score_quadratic(self, skies: Skies) -> Scored:
        estimator = self._for_patch(QuadraticEstimator(self.spectra))
        return score(estimator, self.patch, skies, {}, "Quadratic")

    @property
    def distortions(self) -> list[str]:
        return [name for name in DISTORTIONS if name in self.trained.record.gains]


def calibration_skies(scored_skies: int) -> int:
    """How many pairs of skies give A_ℓ about as well as this many give N_ℓ."""
    return min(scored_skies // 4, _MOST_CALIBRATION_SKIES)


def open_study(
    experiment: Experiment,
    *,
    model: Path | None,
    count: int,
    seed: int,
    periodic: bool,
    test_count: int | None = None,
    data: Path | None = None,
    temperature: bool = False,
) -> Study:
    test_count = test_count or max(count // 4, _FEWEST_SKIES)
    if min(count, test_count) < _FEWEST_SKIES:
        raise ValueError(f"Errors need {_FEWEST_SKIES} or more skies.")
    trained, skies = choose_model(model, experiment), None
    if data is not None:
        untapered = not trained.record.architecture.tapers
        fields = (*trained.record.gains, *(["t"] if temperature else []))
        skies = open_skies(data, experiment, fields, untapered=untapered)
        if skies.header.sky == "flat":
            periodic = skies.header.settings["periodic"]
    of_t = replace(experiment, is_scalar=True)
    grid = (
        Flat() if skies else trained.record.grid_for(experiment, *([of_t] if temperature else []))
    )
    patch = Patch(experiment, grid, periodic)
    if temperature:
        trained.record.require_takes_temperature()
        patch = replace(patch, temperature=Patch(of_t, grid, periodic))
    return Study(trained, patch, count, test_count, seed, skies)
