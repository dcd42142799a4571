"""The foreground network's lesson: exact fills of simulated filaments, and what each got wrong."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import Flat, Healpix, Lattice
from resunet_cmb.common.learning.recipe import Batch, Recipe, Schedule
from skyreconnet.filaments import filamentary_map
from skyreconnet.inpainting import inpaint
from skyreconnet.masks import scattered_holes
from skyreconnet.network.designs import TILE
from skyreconnet.network.strips import tile_pixels
from skyreconnet.network.whitened import WhitenedTile
from skyreconnet.skies import ORDER, TEST, TRAINING, VALIDATION
from skyreconnet.training.scores import HeldOut

if TYPE_CHECKING:
    import keras

RECIPE = Recipe(
    {"width": 16, "kernel_size": 3, "levels": 2},
    batch_size=8,
    learning_rate=3e-3,
    schedule=Schedule(20, 400, plateau_patience=20, stop_patience=20, anneal=True),
    adam={"global_clipnorm": 1.0},
)
SPHERE, IMAGE = Healpix(64), Flat((128, 128))
DESCRIPTION = f"simulated filamentary foregrounds, on spheres of {SPHERE} and on images"

_TILES_A_SPHERE, _MOST_SPHERES = 400, 200  # shown in a run
_VALIDATION_BATCHES = 24
_MARGIN = 10  # pixels at a tile's rim that the loss leaves out
_SCORED = 96  # hidden pixels of a tile
_CORE = np.pad(np.ones((TILE - 2 * _MARGIN,) * 2, bool), _MARGIN)
_HALO = 8  # pixels of true neighbours about a sphere's strips


@dataclass(frozen=True)
class ForegroundLesson:
    recipe: Recipe
    seed: int

    def build(self) -> "keras.Model":
        from skyreconnet.network.architectures import build_foreground

        return build_foreground(**self.recipe.architecture)

    def loss(self) -> Any:
        from skyreconnet.training.loss import log_error_ratio

        return log_error_ratio

    def feed(self, first_step: int) -> Iterator[Batch]:
        return (self._batch(TRAINING, self.spheres, step) for step in count(first_step))

    def validation(self) -> list[Batch]:
        spheres = 1 + self.spheres // 20
        return [self._batch(VALIDATION, spheres, step) for step in range(_VALIDATION_BATCHES)]

    @property
    def spheres(self) -> int:
        """How many it learns from, beside as many pixels of images."""
        schedule = self.recipe.schedule
        shown = schedule.epochs * schedule.steps_per_epoch * self.recipe.batch_size
        return min(1 + shown // _TILES_A_SPHERE, _MOST_SPHERES)

    def _batch(self, stream: int, spheres: int, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, ORDER, stream, step])
        examples: list[tuple[np.ndarray, ...]] = []
        while len(examples) < self.recipe.batch_size:
            grid: Lattice = SPHERE if rng.random() < 0.5 else IMAGE
            maps = spheres * (SPHERE.size // grid.size)
            planes = rng.choice(_solved(grid, self.seed, stream, int(rng.integers(maps))))
            y, x = rng.integers(np.array(planes.shape[:2]) - TILE + 1)
            turned = np.rot90(planes[y : y + TILE, x : x + TILE], rng.integers(4))
            truth, guess, seen = np.moveaxis(turned[:: rng.choice([-1, 1])], -1, 0)
            tile = WhitenedTile(guess, seen > 0)
            if len(scored := np.flatnonzero(_CORE[tile.free])) >= _SCORED:
                places = rng.choice(scored, _SCORED, replace=False)
                target = [(truth - guess)[tile.free][places, None], tile.responses(places)]
                examples.append((tile.channels(), seen, np.hstack(target, dtype=np.float32)))
        channels, masks, targets = map(np.array, zip(*examples, strict=True))
        return (channels, masks), targets


def held_out_cases(mask: np.ndarray | None, count: int, seed: int) -> Iterator[HeldOut]:
    for index in range(count):
        sky, seen = _masked(SPHERE, seed, TEST, index)
        yield sky, seen if mask is None else mask, None


def _masked(grid: Lattice, seed: int, stream: int, index: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, grid.size, index)))
    return filamentary_map(grid, rng), scattered_holes(grid, rng)


@cache
def _solved(grid: Lattice, seed: int, stream: int, index: int) -> np.ndarray:
    """The logarithms of a map and of its exact fill, and its mask: [strips, y, x, 3]."""
    sky, seen = _masked(grid, seed, stream, index)
    logs = np.log(sky).reshape(grid.shape)
    with warnings.catch_warnings(action="ignore"):
        guess = inpaint(logs, seen.reshape(grid.shape), samples=0, dipole="free", logarithm=False)
    planes = np.stack([logs.ravel(), guess.mean.ravel(), seen], axis=-1, dtype=np.float32)
    return planes[tile_pixels(grid, _HALO if isinstance(grid, Healpix) else 0)]
