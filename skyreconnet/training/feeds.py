"""What a network learns from: sets of whole maps, and the masked batches made of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
from tqdm import trange

from resunet_cmb.common.geometry import Healpix, Lattice, lattice_of
from resunet_cmb.common.io.datasets import Dataset, open_dataset
from resunet_cmb.common.io.datasets.reading import FORMATS
from resunet_cmb.common.skymap import is_gap
from skyreconnet.observed import fitted_trend, require_supported
from skyreconnet.skies import (
    MASKS,
    ORDER,
    PAPER_VIEWING,
    TRAINING,
    VALIDATION,
    numbered_sky,
    varied_viewing,
)
from skyreconnet.training.examples import looks_gaussian, read_examples

Batch = tuple[tuple[np.ndarray, np.ndarray], np.ndarray]
DrawMask = Callable[[np.random.Generator], np.ndarray]

PAPER_SPLIT = 850, 150, 200
MIN_EXAMPLES, MAX_VALIDATION = 5, 150
MAP_NAMES = ("t", "sky", "maps", "images")
MINIATURE_NSIDE = 32


@dataclass(frozen=True)
class TrainingData:
    """Maps are flat, [size]. Any source of maps can train a network by filling this in."""

    grid: Lattice
    description: str
    training: Callable[[int, int], Iterator[np.ndarray]]  # batch size, first step -> [n, size]
    training_count: int | None  # None if no map is shown twice
    validation: Sequence[np.ndarray]
    test: Sequence[np.ndarray] | None  # None to score on simulated skies
    gaussian: bool = True
    shrink: int = 1  # the maps are miniatures of those that the network is for

    @property
    def model_grid(self) -> Lattice:
        return self.grid if self.shrink == 1 else lattice_of((self.grid.size * self.shrink**2,))


def fresh_skies(sphere: Healpix, seed: int, *, miniature: bool) -> TrainingData:
    """No weight of the fast network depends on Nside, so it can learn on smaller spheres."""
    shrink = max(1, sphere.nside // MINIATURE_NSIDE) if miniature else 1
    small = Healpix(sphere.nside // shrink)

    def sky(stream: int, index: int) -> np.ndarray:
        return numbered_sky(small, partial(varied_viewing, shrink=shrink), seed, stream, index)[0]

    description = (
        "fresh simulated skies round Planck 2018, with beams of 0 to 3 pixels and 0.7 to 30 µK of "
        "noise a pixel, a quarter of them averaged from a finer map"
    )
    if shrink > 1:
        description += f", as miniatures of {small} with the same statistics from pixel to pixel"
    validation = [sky(VALIDATION, index) for index in range(16 * shrink**2)]
    training = _in_turn(partial(sky, TRAINING))
    return TrainingData(small, description, training, None, validation, None, shrink=shrink)


def paper_skies(sphere: Healpix, seed: int) -> TrainingData:
    @cache
    def sky(stream: int, index: int) -> np.ndarray:
        return numbered_sky(sphere, PAPER_VIEWING, seed, stream, index)[0].astype(np.float32)

    training, validation, _ = PAPER_SPLIT
    description = f"{training} noiseless simulated skies round Planck 2018, with a one-pixel beam"
    shuffled = _shuffled(partial(sky, TRAINING), training, seed)
    held_out = [sky(VALIDATION, index) for index in range(validation)]
    return TrainingData(sphere, description, shuffled, training, held_out, None)


def stored_maps(paths: Sequence[Path], seed: int, test_maps: int) -> TrainingData:
    """Stream one dataset, or hold FITS and npy maps and split them 70:15:15 in their order."""
    if any(path.suffix.lower() in FORMATS for path in paths):
        if len(paths) > 1:
            raise ValueError("Give `data` one dataset, or any number of FITS and npy files.")
        return _streamed(open_dataset(paths[0]), seed, test_maps)
    examples = read_examples(paths)
    if len(examples) < MIN_EXAMPLES:
        raise ValueError(
            f"Training needs {MIN_EXAMPLES} or more maps or image patches, to hold some out. The "
            f"data have {len(examples)}."
        )
    grid = lattice_of(examples[0].shape)
    require_supported(grid)
    maps = [example.ravel() for example in examples]
    held_out = max(1, round(0.15 * len(maps)))
    training = len(maps) - 2 * held_out
    description = f"{training} maps of {grid} from {', '.join(path.name for path in paths[:3])}"
    shuffled = _shuffled(maps.__getitem__, training, seed)
    validation = maps[training:-held_out][:MAX_VALIDATION]
    test = maps[-held_out:][:test_maps]
    gaussian = looks_gaussian(grid, maps[0])
    return TrainingData(grid, description, shuffled, training, validation, test, gaussian)


def _streamed(dataset: Dataset, seed: int, test_maps: int) -> TrainingData:
    header, path = dataset.header, dataset.path
    if header.sky == "flat":
        raise ValueError(
            f"{path} holds polarized patches for train_resunet, not whole skies of temperature."
        )
    names = [name for name in MAP_NAMES if name in header.shapes] or list(header.shapes)
    if len(names) > 1:
        raise ValueError(f"{path} holds {', '.join(names)}. Name the one array to train on 't'.")
    name = names[0]
    grid = lattice_of(header.shapes[name])
    require_supported(grid)

    def read(rows: range) -> list[np.ndarray]:
        return [dataset.read([row])[name].ravel() for row in rows]

    if header.sky == "own":
        for row in trange(header.count, desc="Checking", delay=2, leave=False):
            values = dataset.read([row])[name]
            if is_gap(values).any() or not np.ptp(values):
                raise ValueError(f"Map {row} of {path} has gaps or is blank. Train on whole maps.")

    def batches(size: int, first_step: int) -> Iterator[np.ndarray]:
        stream = dataset.batches("train", size, seed=seed, first_step=first_step)
        return (batch[name].reshape(size, -1) for batch in stream.as_numpy_iterator())

    training = len(dataset.split("train"))
    return TrainingData(
        grid,
        f"{training} maps of {grid} from {path.name}",
        batches,
        training,
        read(dataset.split("validation")[:MAX_VALIDATION]),
        read(dataset.split("test")[:test_maps]),
        gaussian=looks_gaussian(grid, read(range(1))[0]),
    )


def training_batches(
    data: TrainingData, draw_mask: DrawMask, size: int, seed: int, first_step: int
) -> Iterator[Batch]:
    """Yield batches for ever. Each depends only on the seed and its step."""
    for step, maps in enumerate(data.training(size, first_step), first_step):
        yield _batch(data.grid, maps, draw_mask, np.random.default_rng([seed, MASKS, 1, step]))


def validation_batches(
    data: TrainingData, draw_mask: DrawMask, size: int, seed: int
) -> list[Batch]:
    rng = np.random.default_rng([seed, MASKS, 2])
    # Whole batches compile once and split over any devices. Too few maps repeat, under new masks.
    count = max(1, len(data.validation) // size)
    rows = np.arange(count * size).reshape(count, size) % len(data.validation)
    return [_batch(data.grid, [data.validation[i] for i in row], draw_mask, rng) for row in rows]


def _batch(
    grid: Lattice,
    maps: Sequence[np.ndarray] | np.ndarray,
    draw_mask: DrawMask,
    rng: np.random.Generator,
) -> Batch:
    """Standardise by the seen pixels, so that the loss weighs every map alike."""
    masks, targets = [draw_mask(rng) for _ in maps], []
    for values, seen in zip(maps, masks, strict=True):
        residual = values - fitted_trend(grid, values, seen)
        targets.append(residual / (residual[seen].std() or 1.0))
    mask, target = (np.array(x, np.float32).reshape(-1, *grid.shape) for x in (masks, targets))
    return (target * mask, mask), target


def _in_turn(shown: Callable[[int], np.ndarray]) -> Callable[[int, int], Iterator[np.ndarray]]:
    def batches(size: int, first_step: int) -> Iterator[np.ndarray]:
        for step in count(first_step):
            yield np.array([shown(step * size + index) for index in range(size)])

    return batches


def _shuffled(
    example: Callable[[int], np.ndarray], examples: int, seed: int
) -> Callable[[int, int], Iterator[np.ndarray]]:
    def shown(position: int) -> np.ndarray:
        epoch, index = divmod(position, examples)
        order = np.random.default_rng([seed, ORDER, epoch]).permutation(examples)
        return example(int(order[index]))

    return _in_turn(shown)
