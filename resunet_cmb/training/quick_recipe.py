"""Our quick recipe for the paper's ResUNet: crops of fresh skies whose faint fields start loud.

Later rounds refine its model on whole skies, which alone hold the long modes of κ.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.flat_skies import AnySky, Stream, output_fields
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.learning.devices import prepared
from resunet_cmb.common.learning.recipe import Batch, Recipe, Schedule
from resunet_cmb.estimators.quadratic.forecasts import forecast
from resunet_cmb.training.crops import Crops
from resunet_cmb.training.plan import Plan

if TYPE_CHECKING:
    import keras

_RECIPE = Recipe(
    {"outputs": 4, "width": 16, "crop": 32},
    batch_size=16,
    learning_rate=3e-3,
    schedule=Schedule.annealed(epochs=12, steps_per_epoch=750),
    optimizer={"adam_beta_2": 0.99},
    muon=True,
)
_REFINING = _RECIPE.changed(crop=128, batch_size=2, learning_rate=1e-3, steps_per_epoch=250)
_FIELD_WEIGHTS = {"alpha": 1.0, "kappa": 1.0, "tau": 0.5, "e": 0.3}
_LEAST_RECOVERED = 0.1
_TAUGHT_WEIGHTS = {"alpha": 1.0, "kappa": 1.5, "tau": 0.2, "e": 0.3}
_LONG_MODES = (250, 1000)  # with a teacher, a mode's weight doubles below each of these L
_MOMENT_SKIES, _VALIDATION_SKIES = 64, 32


class QuickLesson:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        recipe = (
            _REFINING.changed(width=plan.refine.record.training["width"])
            if plan.refine
            else _RECIPE
        )
        self.recipe = recipe.changed(outputs=plan.outputs, crop=plan.crop, **plan.changes)
        self.simulator = plan.patch.simulator(plan.spectra)
        self.fields = output_fields(self.recipe.architecture["outputs"])
        self.side = self.recipe.architecture["crop"]

    @cached_property
    def typical_skies(self) -> AnySky:
        return self.simulator.skies(0, range(_MOMENT_SKIES), stream=Stream.TRAINING)

    @cached_property
    def crops(self) -> Crops:
        plan, skies, schedule = self.plan, self.typical_skies, self.recipe.schedule
        deviations = {name: float(getattr(skies, name).std()) or 1 for name in ("q", *self.fields)}
        steps, batch_size = schedule.epochs * schedule.steps_per_epoch, self.recipe.batch_size
        teacher = partial(_guided_estimates, plan) if plan.teacher else None
        return Crops(
            self.simulator, deviations, self.side, batch_size, plan.seed, steps, plan.round, teacher
        )

    def build(self) -> "keras.Model":
        from resunet_cmb.estimators.paper import freeze_norms, network_within

        network = self._untrained(self.side)
        if self.plan.refine:
            network.set_weights(network_within(self.plan.refine.model).get_weights())
            freeze_norms(network)  # a batch of one pair would lose its long modes to them
        return network

    def loss(self) -> dict[str, Any]:
        from resunet_cmb.estimators.band_loss import CropLoss

        grid, whole = Flat((self.side, self.side)), self.plan.r2_weight or 1
        if self.plan.teacher:
            emphasis = 2.0 ** np.sum([grid.ell < edge for edge in _LONG_MODES], axis=0)
            weights = _TAUGHT_WEIGHTS.items()
            return {name: CropLoss(grid, w * emphasis, w * whole) for name, w in weights}
        return {name: CropLoss(grid, self._importance(name, grid), whole) for name in self.fields}

    def feed(self, first_step: int) -> Iterator[Batch]:
        turn, used = divmod(first_step, self.crops.per_sky)
        made = prepared(self.crops.training, count(turn), threads=bool(self.plan.teacher))
        return islice(chain.from_iterable(made), used, None)

    def validation(self) -> Sequence[Batch]:
        turns = range(-(-_VALIDATION_SKIES // self.recipe.batch_size))
        made = (self.crops.batches(turn, Stream.VALIDATION, {}) for turn in turns)
        return list(islice(chain.from_iterable(made), self.recipe.schedule.steps_per_epoch))

    def for_users(self, weights: list[np.ndarray]) -> "keras.Model":
        from resunet_cmb.estimators.paper import in_physical_units

        network = self._untrained(Flat().shape[0])
        network.set_weights(weights)
        self._remove_offsets(network)
        moments = {name: (0.0, deviation) for name, deviation in self.crops.deviations.items()}
        return in_physical_units(network, moments | {"u": moments["q"]}, taper_first=False)

    def _untrained(self, side: int) -> "keras.Model":
        from resunet_cmb.estimators.paper import build_resunet

        width = self.recipe.architecture["width"]
        return build_resunet(len(self.fields), width, side=side, dropout=0)

    def _remove_offsets(self, network: "keras.Model") -> None:
        """In a crop, every pixel feels an edge. Far from any, each output gains a constant."""
        from resunet_cmb.estimators.compiled import compiled
        from resunet_cmb.estimators.paper import shift_output

        skies, deviations, taper = self.typical_skies, self.crops.deviations, Flat().paper_taper()
        found = [compiled(network)(qu / deviations["q"]) for qu in skies.qu]
        for name in self.fields:
            truth = getattr(skies, name).mean(axis=0) / deviations[name]
            error = np.mean([maps[name] for maps in found], axis=0) - truth
            shift_output(network, name, -np.average(error, weights=taper))

    def _importance(self, name: str, grid: Flat) -> np.ndarray:
        """Weights 1 / ρ² on the modes, with which a change in the loss is one in ln N_L."""
        recovered = np.ones(grid.shape)
        if name != "e":
            signal = grid.on_modes(getattr(self.plan.spectra, name))
            noise = grid.on_modes(forecast(self.plan.experiment, self.plan.spectra).plain[name])
            recovered = np.divide(signal, signal + noise, out=recovered, where=signal + noise > 0)
        return _FIELD_WEIGHTS[name] / np.maximum(recovered, _LEAST_RECOVERED)


def _guided_estimates(plan: Plan, qu: np.ndarray) -> dict[str, np.ndarray]:
    assert plan.teacher
    return plan.teacher.estimator(qu, plan.patch).on_patch()
