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
from resunet_cmb.common.workers import progress
from skyreconnet.filaments import filamentary_map
from skyreconnet.inpainting import inpaint
from skyreconnet.masks import scattered_holes
from skyreconnet.methods.corrected import whitened_tile
from skyreconnet.methods.logarithm import floor_of
from skyreconnet.network.designs import TILE
from skyreconnet.network.strips import TileCover
from skyreconnet.skies import ORDER, TEST, TRAINING, VALIDATION
from skyreconnet.training.scores import HeldOut

if TYPE_CHECKING:
    import keras

RECIPE = Recipe(
    {"width": 16, "kernel_size": 3, "levels": 2},
    batch_size=8,
    learning_rate=3e-3,
    schedule=Schedule.annealed(epochs=15, steps_per_epoch=400),
    optimizer={"global_clipnorm": 1.0},
)
# It is scored on the first.
GRIDS: tuple[Lattice, ...] = (Healpix(64), Healpix(32), Flat((192, 192)))
DESCRIPTION = "simulated filamentary foregrounds, on spheres and on images"

_TILES_A_MAP, _MOST_MAPS = 300, 150  # shown in a run, and made on each grid
_VALIDATION_BATCHES = 32
_MARGIN = 14  # pixels at a tile's rim that the loss leaves out
_SCORED = 64  # hidden pixels of a tile
_CORE = np.pad(np.ones((TILE - 2 * _MARGIN,) * 2, bool), _MARGIN)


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
        maps = [(grid, index) for grid in GRIDS for index in range(self.maps)]
        for grid, index in progress(maps, "Filling the training maps", len(maps)):
            _solved(grid, self.seed, TRAINING, index)  # now, or the first steps' pace would mislead
        return (self._batch(TRAINING, self.maps, step) for step in count(first_step))

    def validation(self) -> list[Batch]:
        maps = 2 + self.maps // 10
        return [self._batch(VALIDATION, maps, step) for step in range(_VALIDATION_BATCHES)]

    @property
    def maps(self) -> int:
        """How many it learns from on each grid."""
        schedule = self.recipe.schedule
        shown = schedule.epochs * schedule.steps_per_epoch * self.recipe.batch_size
        return min(2 + shown // _TILES_A_MAP, _MOST_MAPS)

    def _batch(self, stream: int, maps: int, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, ORDER, stream, step])
        examples: list[tuple[np.ndarray, ...]] = []
        while len(examples) < self.recipe.batch_size:
            grid = GRIDS[rng.integers(len(GRIDS))]
            error, guess, seen = _solved(grid, self.seed, stream, int(rng.integers(maps)))
            pixels = np.rot90(rng.choice(_tiles(grid)), int(rng.integers(4)))
            pixels = pixels[:: rng.choice([-1, 1])]
            tile = whitened_tile(grid, pixels, guess, seen, ~seen)
            if len(scored := np.flatnonzero(_CORE[tile.free])) >= _SCORED:
                places = rng.choice(scored, _SCORED, replace=False)
                target = [error[pixels[tile.free][places], None], tile.responses(places)]
                examples.append((tile.channels(), tile.seen, np.hstack(target, dtype=np.float32)))
        channels, masks, targets = map(np.array, zip(*examples, strict=True))
        return (channels, masks.astype(np.float32)), targets


def held_out_cases(mask: np.ndarray | None, count: int, seed: int) -> Iterator[HeldOut]:
    for index in range(count):
        sky, seen = _masked(GRIDS[0], seed, TEST, index)
        yield sky, seen if mask is None else mask, None


def _masked(grid: Lattice, seed: int, stream: int, index: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, grid.size, index)))
    return filamentary_map(grid, rng), scattered_holes(grid, rng)


@cache
def _solved(grid: Lattice, seed: int, stream: int, index: int) -> tuple[np.ndarray, ...]:
    """The error of the exact fill of a map's logarithm, that fill, and the mask."""
    sky, seen = _masked(grid, seed, stream, index)
    logs = np.log(sky - floor_of(sky)).reshape(grid.shape)
    with warnings.catch_warnings(action="ignore"):
        guess = inpaint(logs, seen.reshape(grid.shape), samples=0, dipole="free", logarithm=False)
    return (logs - guess.mean).ravel(), guess.mean.ravel(), seen


@cache
def _tiles(grid: Lattice) -> np.ndarray:
    cover = TileCover(grid, np.arange(grid.size))
    return cover.pixels(np.arange(cover.count))
