"""How our guided network is trained."""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import keras
import numpy as np

from resunet_cmb.common.datasets.header import Example
from resunet_cmb.common.fitting import Batch, Schedule
from resunet_cmb.common.flat_simulation import FIELDS, Stream
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.networks.band_loss import BandLoss
from resunet_cmb.networks.canvas import Canvas
from resunet_cmb.networks.guided import GuidedModel, GuidedNetwork
from resunet_cmb.stored_skies import as_skies
from resunet_cmb.training.guided_batches import GuidedBatches, experiments_between
from resunet_cmb.training.plan import Plan

_VALIDATION_SKIES = 24
_QUIET = 0.6  # µK-arcmin. Below this the estimator needs more rounds and a finer spline.


class GuidedPreset:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        noise = plan.noise_range[0] if plan.noise_range else plan.experiment.noise
        self.quiet = noise < _QUIET
        stages = plan.stages or (6 if not self.quiet else 12 if noise >= 0.15 else 18)
        self.settings: dict[str, Any] = {
            "stages": stages,
            "order": 2 if self.quiet else 1,
            "width": plan.width or 16,
            "pixel": Grid().pixel,
        }
        self.batch_size = plan.batch_size or 2 * plan.devices.count * plan.devices.processes
        self.schedule = Schedule(
            plan.epochs or 8, plan.steps_per_epoch or 40, anneal=True, minutes=plan.minutes
        )
        self.batches = GuidedBatches(Canvas(Grid(), plan.periodic), plan.spectra, stages, plan.seed)
        self.experiments = [plan.experiment]
        if plan.noise_range:
            self.experiments = experiments_between(*plan.noise_range)

    def build(self) -> keras.Model:
        network = GuidedNetwork(**self.settings)
        if self.quiet:
            network.stages.start_cautiously()
        return network

    def compile(self, network: keras.Model) -> None:
        rate = self.plan.learning_rate or (0.012 if self.quiet else 0.02)
        network.compile(
            keras.optimizers.Adam(rate, beta_2=0.99, global_clipnorm=1.0),
            loss={name: BandLoss(self.batches.canvas) for name in FIELDS},
            jit_compile=self.plan.devices.jit_compile(on_cpu=True),
        )

    def feed(self, first_step: int) -> Iterator[Batch]:
        data, size = self.plan.data, self.batch_size
        if data is None:
            return self.batches.simulated(self.experiments, size, Stream.TRAINING, first_step)
        stream = data.batches("train", size, seed=self.plan.seed, first_step=first_step)
        return map(self._stored, stream.as_numpy_iterator(), count(first_step))

    def validation(self) -> list[Batch]:
        data, size = self.plan.data, self.batch_size
        steps = max(-(-_VALIDATION_SKIES // size), len(self.experiments))
        steps = min(steps, self.schedule.steps_per_epoch)
        if data is None:
            return list(
                islice(self.batches.simulated(self.experiments, size, Stream.VALIDATION), steps)
            )
        return list(map(self._stored, data.arrays("validation", size, seed=0), range(steps)))

    def for_users(self, weights: list[np.ndarray]) -> keras.Model:
        model = GuidedModel(self.settings)
        model.network.set_weights(weights)
        model.set_experiment(self.plan.experiment, self.plan.spectra)
        return model

    def _stored(self, batch: Example, step: int) -> Batch:
        assert self.plan.data is not None
        return self.batches.stored(as_skies(self.plan.data, batch), self.plan.experiment, step)
