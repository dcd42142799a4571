"""The paper's recipe: a fixed set of tapered, standardised skies, Adam at 0.25, and MSE."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from resunet_cmb.common.flat_skies import Simulator, Sky, Stream, output_fields
from resunet_cmb.common.geometry import Flat, eb_to_qu, qu_to_eb
from resunet_cmb.common.io.datasets import Dataset
from resunet_cmb.common.io.datasets.header import Example
from resunet_cmb.common.io.datasets.writing import make_examples
from resunet_cmb.common.learning.devices import prepared
from resunet_cmb.common.learning.recipe import Batch, LazyBatches, Recipe, Schedule
from resunet_cmb.evaluation.stored_skies import as_skies
from resunet_cmb.simulation import PAPER_NULL_FRACTION, dataset_recipe
from resunet_cmb.training.plan import Plan

if TYPE_CHECKING:
    import keras

PAPER_SKIES = 70_000
_RECIPE = Recipe(
    {"outputs": 4, "width": 64},
    batch_size=32,
    learning_rate=0.25,
    schedule=Schedule(epochs=1000, steps_per_epoch=0, plateau_delta=1e-4),
    advice='Without a GPU, `recipe="quick"` trains a narrower copy in about an hour.',
)
_TRAINING_PER_VALIDATION = 8
_MOMENT_SKIES = 1000  # of the training split: they fix each deviation to about 1%

Moments = dict[str, tuple[float, float]]


class PaperLesson:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        recipe = _RECIPE.changed(outputs=plan.outputs, **plan.changes)
        self.fields = output_fields(recipe.architecture["outputs"])
        self.batch_size = recipe.batch_size
        self.make: Callable[[int], Example] | None = None  # of simulated skies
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
        if self.make is None:
            stream = self.data.stream(self.batch_size, **options)
            return prepared(self._standardised, stream, threads=True)
        numbers = self.data.numbers("train", self.batch_size, **options)
        return prepared(partial(_simulated_batch, self.make, self.moments), numbers)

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
    def moments(self) -> Moments:
        """The mean and deviation of the tapered q, u and each output."""
        rows = self.data.split("train")[:_MOMENT_SKIES]
        names = ("q", "u", *self.fields)
        sums = np.zeros((len(names), 2))
        for index in rows:
            skies = as_skies(self.data, self.data.read([index]))
            tapered = _tapered(skies, names, self.data.header.tapered).values()
            sums += [[maps.mean(dtype=float), np.mean(maps**2, dtype=float)] for maps in tapered]
        mean, square = sums.T / len(rows)
        deviation = np.sqrt(square - mean**2)
        pairs = zip(mean.tolist(), np.where(deviation > 0, deviation, 1).tolist(), strict=True)
        return dict(zip(names, pairs, strict=True))

    def _standardised(self, batch: Example) -> Batch:
        return _standardised(as_skies(self.data, batch), self.moments, self.data.header.tapered)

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
        header, self.make = dataset_recipe(
            simulator, count=count, seed=plan.seed, stream=Stream.TRAINING
        )
        return Dataset(Path("simulated skies"), header, partial(make_examples, self.make))


def _simulated_batch(make: Callable[[int], Example], moments: Moments, rows: list[int]) -> Batch:
    return _standardised(Sky(**make_examples(make, rows)), moments, was_tapered=False)


def _standardised(skies: Sky, moments: Moments, was_tapered: bool) -> Batch:
    maps = {
        name: (tapered - moments[name][0]) / moments[name][1]
        for name, tapered in _tapered(skies, tuple(moments), was_tapered).items()
    }
    return np.stack([maps.pop("q"), maps.pop("u")], axis=-1), maps


def _tapered(skies: Sky, names: tuple[str, ...], was_tapered: bool) -> Example:
    """As in the authors' code, E is that of the tapered primordial Q and U.

    A dataset that was stored tapered already holds its own target.
    """
    grid = Flat()
    maps = {name: getattr(skies, name) * grid.paper_taper() for name in names}
    if not was_tapered:
        q, u = np.array(eb_to_qu(skies.e, 0 * skies.e, grid)) * grid.paper_taper()
        maps["e"] = qu_to_eb(q, u, grid)[0].astype(np.float32)
    return maps
