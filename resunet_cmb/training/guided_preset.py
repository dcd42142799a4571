"""How our guided network is trained."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.flat_skies import FIELDS, Stream
from resunet_cmb.common.geometry import PAPER_PIXEL, Flat
from resunet_cmb.common.io.datasets.header import Example
from resunet_cmb.common.learning.recipe import Batch, Recipe, Schedule
from resunet_cmb.estimators.guided.canvas import Canvas
from resunet_cmb.estimators.guided.weights import Corrections
from resunet_cmb.evaluation.stored_skies import as_skies
from resunet_cmb.training.guided_batches import GuidedBatches, experiments_between, wide_experiments
from resunet_cmb.training.plan import Plan

if TYPE_CHECKING:
    import keras

_VALIDATION_SKIES = 24
_QUIET = 0.6  # µK-arcmin. Below this the estimator needs more rounds and a finer spline.
_SILENT = 0.15  # and below this, more rounds still

_USUAL = Recipe(
    {"stages": 6, "order": 1, "width": 0, "pixel": PAPER_PIXEL},
    batch_size=2,  # on each device
    learning_rate=0.02,
    schedule=Schedule(epochs=8, steps_per_epoch=40, anneal=True),
    optimizer={"beta_2": 0.99, "global_clipnorm": 1.0},
    has_physics=True,
)
_RECIPES_FROM_NOISE = {
    _QUIET: _USUAL,
    _SILENT: _USUAL.changed(stages=12, order=2, learning_rate=0.012),
    0.0: _USUAL.changed(stages=18, order=2, learning_rate=0.012),
}
_WIDE = replace(
    _USUAL, architecture=_USUAL.architecture | {"beam_floor": 0.06}, learning_rate=0.012
)
_WIDE_AND_QUIET = _WIDE.changed(stages=10)


class GuidedLesson:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.noise = plan.noise_range[0] if plan.noise_range else plan.experiment.noise
        recipe = next(one for least, one in _RECIPES_FROM_NOISE.items() if self.noise >= least)
        if plan.is_wide:
            recipe = _WIDE_AND_QUIET if self.noise < _QUIET else _WIDE
        recipe = recipe.changed(batch_size=recipe.batch_size * plan.devices.replicas)
        self.recipe = recipe.changed(stages=plan.stages, **plan.changes)
        settings, canvas = self.recipe.architecture, Canvas(Flat(), plan.periodic)
        self.batches = GuidedBatches(
            canvas,
            plan.spectra,
            settings["stages"],
            plan.seed,
            settings.get("beam_floor", 0.0),
            plan.pixel_range,
        )
        self.experiments = [plan.experiment]
        if plan.noise_range and plan.is_wide:
            self.experiments = wide_experiments(*plan.noise_range, plan.beam_range[1])
        elif plan.noise_range:
            self.experiments = experiments_between(*plan.noise_range)

    def build(self) -> "keras.Model":
        from resunet_cmb.estimators.guided.network import GuidedNetwork

        network = GuidedNetwork(self.recipe.architecture)
        if self.noise < _QUIET and not self.plan.is_wide:
            network.start_from(Corrections.cautious(network.layout.stages))
        return network

    def loss(self) -> dict[str, Any]:
        from resunet_cmb.estimators.band_loss import BandLoss

        return {name: BandLoss(self.batches.canvas) for name in FIELDS}

    def feed(self, first_step: int) -> Iterator[Batch]:
        data, size = self.plan.data, self.recipe.batch_size
        if data is None:
            return self.batches.simulated(self.experiments, size, Stream.TRAINING, first_step)
        stream = data.stream(size, seed=self.plan.seed, first_step=first_step)
        stored = partial(self._stored, self.batches)
        return map(stored, stream, count(first_step))

    def validation(self) -> list[Batch]:
        data, size = self.plan.data, self.recipe.batch_size
        batches = replace(self.batches, masks=Stream.VALIDATION_MASKS)
        steps = max(-(-_VALIDATION_SKIES // size), len(self.experiments))
        steps = min(steps, self.recipe.schedule.steps_per_epoch)
        if data is None:
            return list(islice(batches.simulated(self.experiments, size, Stream.VALIDATION), steps))
        stored = partial(self._stored, batches)
        return list(map(stored, data.arrays("validation", size, seed=0), range(steps)))

    def for_users(self, weights: list[np.ndarray]) -> "keras.Model":
        from resunet_cmb.estimators.guided.model import GuidedModel

        model = GuidedModel(self.recipe.architecture)
        model.network.set_weights(weights)
        model.set_experiment(self.plan.experiment, self.plan.spectra, self.plan.patch.grid.pixel)
        return model

    def _stored(self, batches: GuidedBatches, batch: Example, step: int) -> Batch:
        assert self.plan.data is not None
        return batches.stored(as_skies(self.plan.data, batch), self.plan.experiment, step)
