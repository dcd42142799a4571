"""The two presets, and training one of them through the shared fit path."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from resunet_cmb.common.devices import Devices
from resunet_cmb.common.fitting import Schedule, fit
from skyreconnet.grids import Plane, Sphere
from skyreconnet.masks import varied_mask
from skyreconnet.network.architectures import PAPER_WIDTH, build
from skyreconnet.network.feeds import (
    MINIATURE_NSIDE,
    TrainingData,
    training_batches,
    validation_batches,
)
from skyreconnet.network.loss import mse_and_ssim
from skyreconnet.network.storage import pack_mask


@dataclass(frozen=True)
class Recipe:
    preset: str
    architecture: dict[str, int]
    batch_size: int
    learning_rate: float
    schedule: Schedule


def recipe_for(preset: str, data: TrainingData, replicas: int, **changes: Any) -> Recipe:
    """Return a preset, with any of width, kernel_size, batch_size, epochs and minutes changed."""
    if preset == "paper":
        schedule = Schedule(10_000, 0, 50, 0.75, 1e-6, stop_patience=250, stop_only_at_floor=True)
        recipe = Recipe(preset, {"width": PAPER_WIDTH, "kernel_size": 3}, 25, 1e-4, schedule)
    elif data.gaussian:
        # On a Gaussian sky the best fill is linear, so the filter steps do most of the work.
        sizes = {"width": 4, "kernel_size": 3, "levels": 2, "stages": 3, "steps": 8}
        batch_size = 4 if data.grid.size <= Sphere(MINIATURE_NSIDE).size else 1
        recipe = Recipe(preset, sizes, batch_size, 3e-3, _annealed(epochs=10, steps=100))
    else:
        sizes = {"width": 16, "kernel_size": 3, "levels": 3, "stages": 1, "steps": 10}
        batch_size = 8 if isinstance(data.grid, Plane) else 2
        recipe = Recipe(preset, sizes, batch_size, 2e-3, _annealed(epochs=10, steps=100))
    changes = {name: value for name, value in changes.items() if value is not None}
    batch_size = changes.pop("batch_size", math.ceil(recipe.batch_size / replicas) * replicas)
    sizes = {name: changes.pop(name, size) for name, size in recipe.architecture.items()}
    if preset == "paper":
        changes.setdefault("steps_per_epoch", math.ceil((data.training_count or 1) / batch_size))
    schedule = replace(recipe.schedule, **changes)
    return replace(recipe, architecture=sizes, batch_size=batch_size, schedule=schedule)


def train(
    recipe: Recipe,
    data: TrainingData,
    mask: np.ndarray | None,
    mask_name: str,
    folder: Path,
    seed: int,
    resume: bool,
    devices: Devices,
) -> tuple[list[np.ndarray], dict[str, Any], list[dict[str, float]]]:
    """Train in the scope of `devices`. Return the best weights, their record and the history.

    The paper's network learns `mask` alone. The fast one learns varied masks, and `mask`, if it
    is given, on half of its maps.
    """
    paper = recipe.preset == "paper"
    devices.require_divisible(recipe.batch_size)
    keras.utils.set_random_seed(seed % 2**32)  # Keras draws initial weights from global state
    model = build(recipe.preset, data.grid, recipe.architecture)
    optimizer = keras.optimizers.Adam(recipe.learning_rate, global_clipnorm=None if paper else 0.1)
    model.compile(optimizer, mse_and_ssim, jit_compile=devices.jit_compile(on_cpu=not paper))

    def draw_mask(rng: np.random.Generator) -> np.ndarray:
        if mask is not None and (paper or rng.random() < 0.5):
            return mask
        return varied_mask(data.grid, rng)

    masks = [] if paper else ["varied"]
    record: dict[str, Any] = {
        "preset": recipe.preset,
        "map_shape": list(data.model_grid.shape),
        "nside": getattr(data.model_grid, "nside", None),
        "architecture": recipe.architecture,
        "training_skies": data.description,
        "training_masks": " and ".join(masks + [mask_name] * (mask is not None)),
        "only_mask": pack_mask(mask) if paper and mask is not None else None,
        "batch_size": recipe.batch_size,
        "steps_per_epoch": recipe.schedule.steps_per_epoch,
        "seed": seed,
    }
    history = fit(
        model,
        partial(training_batches, data, draw_mask, recipe.batch_size, seed),
        validation_batches(data, draw_mask, recipe.batch_size, seed),
        recipe.schedule,
        folder,
        resume=resume,
        settings=record,
        devices=devices,
    )
    return model.get_weights(), record | {"steps": int(optimizer.iterations.numpy())}, history


def _annealed(epochs: int, steps: int) -> Schedule:
    return Schedule(epochs, steps, plateau_patience=6, stop_patience=20, anneal=True)
