"""The one training runner. Each network brings a `Lesson`: its graph, its loss and its batches."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from resunet_cmb.common.learning.devices import Devices, has_gpu
from resunet_cmb.common.learning.recipe import Batch, Recipe

if TYPE_CHECKING:
    import keras


class Lesson(Protocol):
    """It must not load Keras before `build` is called: the devices choose the backend."""

    @property
    def recipe(self) -> Recipe: ...

    def build(self) -> "keras.Model": ...

    def loss(self) -> Any: ...

    def feed(self, first_step: int) -> Iterable[Batch]:
        """The endless batches that follow this many steps. Each depends on its number alone."""

    def validation(self) -> Sequence[Batch]: ...


class Learnt(NamedTuple):
    weights: list[np.ndarray]  # the best, for a network built anew outside the devices' scope
    history: list[dict[str, float]]
    steps: int
    settings: dict[str, Any]  # all that defines the run, for the model's record


def train(
    lesson: Lesson,
    folder: Path,
    *,
    seed: int,
    settings: dict[str, Any],
    resume: bool,
    devices: Devices,
) -> Learnt:
    """Fit a network, keeping its history and checkpoint in `folder`.

    `settings` is what defines the run besides its recipe and seed, as JSON.
    """
    recipe = lesson.recipe
    if devices.mixed_precision and recipe.has_physics:
        raise ValueError(
            "This network subtracts nearly equal maps, which needs float32. Leave out "
            "`mixed_precision`."
        )
    devices.require_divisible(recipe.batch_size)
    settings = settings | recipe.settings()
    settings |= {"seed": seed, "mixed_precision": devices.mixed_precision}
    with devices.scope():
        import keras

        from resunet_cmb.common.learning.fit import fit
        from resunet_cmb.common.learning.muon import ConvolutionMuon

        keras.utils.set_random_seed(seed % 2**32)  # Keras draws initial weights from global state
        model = lesson.build()
        kind = ConvolutionMuon if recipe.muon else keras.optimizers.Adam
        optimizer = kind(recipe.learning_rate, **recipe.optimizer)
        xla = devices.jit_compile(on_cpu=recipe.has_physics)
        model.compile(optimizer, lesson.loss(), jit_compile=xla)
        history = fit(
            model,
            lesson.feed,
            lesson.validation(),
            recipe.schedule,
            folder,
            resume=resume,
            settings=settings,
            devices=devices,
            advice="" if has_gpu() else recipe.advice,
        )
        return Learnt(model.get_weights(), history, int(optimizer.iterations.numpy()), settings)
