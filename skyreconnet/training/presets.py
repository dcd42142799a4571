"""The recipes of the two networks, and a lesson made of one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import Healpix, Lattice
from resunet_cmb.common.learning.recipe import Batch, Recipe, Schedule
from skyreconnet.masks import varied_mask
from skyreconnet.network.designs import DESIGNS, PAPER_WIDTH
from skyreconnet.training import feeds

if TYPE_CHECKING:
    import keras

_OWN_MASK_SHARE = 0.5  # of a fast network's maps, if a mask is given

_PAPER = Recipe(
    {"width": PAPER_WIDTH, "kernel_size": 3},
    batch_size=25,
    learning_rate=1e-4,
    schedule=Schedule(
        epochs=10_000,
        steps_per_epoch=0,  # once through the training maps
        plateau_patience=50,
        plateau_factor=0.75,
        min_learning_rate=1e-6,
        stop_patience=250,
        stop_only_at_floor=True,
    ),
    advice='Without a GPU, `recipe="quick"` trains a narrower copy in about an hour.',
)
_QUICK = Recipe(
    {"width": 12, "kernel_size": 3},
    batch_size=1,
    learning_rate=5e-3,
    schedule=Schedule.annealed(epochs=16, steps_per_epoch=300),
    optimizer={"adam_beta_2": 0.99, "weight_decay": 0.05},
    muon=True,
)
# On a Gaussian sky the best fill is linear, so the filter steps do most of the work.
_GAUSSIAN = Recipe(
    {"width": 4, "kernel_size": 3, "levels": 2, "stages": 3, "steps": 8},
    batch_size=4,
    learning_rate=3e-3,
    schedule=Schedule(10, 100, plateau_patience=6, stop_patience=20, anneal=True),
    optimizer={"global_clipnorm": 0.1},
    has_physics=True,
)
_OTHER_SKIES = _GAUSSIAN.changed(
    width=16, levels=3, stages=1, steps=10, batch_size=2, learning_rate=2e-3
)
_IMAGES = _OTHER_SKIES.changed(batch_size=8)


def recipe_for(
    preset: str, data: feeds.TrainingData, replicas: int, quick: bool = False, **changes: Any
) -> Recipe:
    """Return a preset's recipe for these maps, with the user's changes."""
    if not DESIGNS[preset].has_physics:
        recipe = _QUICK if quick else _PAPER
    elif not isinstance(data.grid, Healpix):
        recipe = _IMAGES
    elif not data.gaussian:
        recipe = _OTHER_SKIES
    else:
        recipe = _GAUSSIAN.changed(
            batch_size=1 if data.grid.nside > feeds.MINIATURE_NSIDE else None
        )
    recipe = recipe.changed(batch_size=math.ceil(recipe.batch_size / replicas) * replicas)
    recipe = recipe.changed(**changes)
    one_pass = math.ceil((data.training_count or 1) / recipe.batch_size)
    return recipe.changed(steps_per_epoch=recipe.schedule.steps_per_epoch or one_pass)


@dataclass(frozen=True)
class FillLesson:
    """The paper's network learns `mask` alone. The fast one learns varied masks, and it too."""

    preset: str
    recipe: Recipe
    data: feeds.TrainingData
    mask: np.ndarray | None
    seed: int

    def build(self) -> "keras.Model":
        from skyreconnet.network.architectures import build

        return build(self.preset, self.data.grid, self.recipe.architecture)

    def loss(self) -> Any:
        from skyreconnet.training.loss import mse_and_ssim

        return mse_and_ssim

    def feed(self, first_step: int) -> Iterator[Batch]:
        size = self.recipe.batch_size
        return feeds.training_batches(self.data, self._masks, size, self.seed, first_step)

    def validation(self) -> list[Any]:
        size = self.recipe.batch_size
        return feeds.validation_batches(self.data, self._masks, size, self.seed)

    def for_users(self, weights: list[np.ndarray]) -> "keras.Model":
        from skyreconnet.network.architectures import build

        return build(self.preset, self.data.model_grid, self.recipe.architecture, weights)

    @property
    def _masks(self) -> feeds.DrawMask:
        return partial(_draw_mask, self.data.grid, self.mask, DESIGNS[self.preset].learns_one_mask)


def _draw_mask(
    grid: Lattice, own: np.ndarray | None, always: bool, rng: np.random.Generator
) -> np.ndarray:
    if own is not None and (always or rng.random() < _OWN_MASK_SHARE):
        return own
    return varied_mask(grid, rng)
