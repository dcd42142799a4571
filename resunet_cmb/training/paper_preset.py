"""The paper's recipe: a fixed set of tapered, standardised skies, Adam at 0.25, and MSE."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from resunet_cmb.common.flat_skies import Simulator, Stream, output_fields
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.io.datasets import Dataset
from resunet_cmb.common.io.datasets.header import Example
from resunet_cmb.common.io.datasets.writing import make_examples
from resunet_cmb.common.learning.recipe import Batch, LazyBatches, Recipe, Schedule
from resunet_cmb.evaluation.stored_skies import as_skies
from resunet_cmb.simulation import PAPER_NULL_FRACTION, dataset_recipe
from resunet_cmb.training.plan import Plan

if TYPE_CHECKING:
    import keras

PAPER_SKIES = 70_000
_RECIPE = Recipe({"outputs": 4, "width": 64}, 32, 0.25, Schedule(epochs=1000, steps_per_epoch=0))
_TRAINING_PER_VALIDATION = 8
_MOMENT_SKIES = 1000  # of the training split: they fix each deviation to about 1%


class PaperLesson:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        recipe = _RECIPE.changed(outputs=plan.outputs, **plan.changes)
        self.fields = output_fields(recipe.architecture["outputs"])
        self.batch_size = recipe.batch_size
        self.data = plan.data or self._simulated()
        whole_split = max(len(self.data.split("train")) // self.batch_size, 1)
        self.recipe = recipe.changed(steps_per_epoch=plan.steps_per_epoch or whole_split)

    def build(self) -> "keras.Model":
        from resunet_cmb.estimators.paper import build_resunet

        return build_resunet(**self.recipe.architecture)

    def loss(self) -> dict[str, str]:
        return dict.fromkeys(self.fields, "mse")

    def feed(self, first_step: int) -> Iterator[Batch]:
        options = {"seed": self.plan.seed, "first_step": first_step}
        if self.plan.data is None:
            return map(self._standardised, self.data.arrays("train", self.batch_size, **options))
        stream = self.data.batches("train", self.batch_size, **options)
        return map(self._standardised, stream.as_numpy_iterator())

    def validation(self) -> Sequence[Batch]:
        """The whole split, or as large a share of it as an epoch is of the training split."""
        rows, size = self.data.split("validation"), self.batch_size
        steps = min(
            len(rows) // size, self.recipe.schedule.steps_per_epoch // _TRAINING_PER_VALIDATION
        )

        def read(step: int) -> Batch:
            indices = np.take(rows, range(step * size, (step + 1) * size), mode="wrap")
            return self._standardised(self.data.read(indices.tolist()))

        return LazyBatches(read, max(steps, 1))

    def for_users(self, weights: list[np.ndarray]) -> "keras.Model":
        from resunet_cmb.estimators.paper import in_physical_units

        network = self.build()
        network.set_weights(weights)
        return in_physical_units(network, self.moments)

    @cached_property
    def moments(self) -> dict[str, tuple[float, float]]:
        """The mean and deviation of the tapered q, u and each output."""
        rows = self.data.split("train")[:_MOMENT_SKIES]
        sums = np.zeros((2 + len(self.fields), 2))
        for index in rows:
            tapered = self._tapered(self.data.read([index])).values()
            sums += [[maps.mean(dtype=float), np.mean(maps**2, dtype=float)] for maps in tapered]
        mean, square = sums.T / len(rows)
        deviation = np.sqrt(square - mean**2)
        pairs = zip(mean.tolist(), np.where(deviation > 0, deviation, 1).tolist(), strict=True)
        return dict(zip(("q", "u", *self.fields), pairs, strict=True))

    def _tapered(self, batch: Example) -> Example:
        skies, taper = as_skies(self.data, batch), Flat().paper_taper()
        return {name: getattr(skies, name) * taper for name in ("q", "u", *self.fields)}

    def _standardised(self, batch: Example) -> Batch:
        maps = {
            name: (tapered - self.moments[name][0]) / self.moments[name][1]
            for name, tapered in self._tapered(batch).items()
        }
        return np.stack([maps.pop("q"), maps.pop("u")], axis=-1), maps

    def _simulated(self) -> Dataset:
        """The same skies in every epoch, drawn again each time in place of 50 GB on disk."""
        plan = self.plan
        simulator = Simulator(
            plan.experiment,
            plan.spectra,
            periodic=plan.periodic,
            null_fraction=PAPER_NULL_FRACTION,
            null_fields=("alpha",) if "alpha" in self.fields else ("kappa", "tau"),
        )
        count = plan.skies or PAPER_SKIES
        header, make = dataset_recipe(
            simulator, count=count, seed=plan.seed, stream=Stream.TRAINING
        )
        return Dataset(Path("simulated skies"), header, partial(make_examples, make))
