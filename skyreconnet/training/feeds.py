"""What a network learns from: sets of whole maps, and the masked batches made of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import trange

from resunet_cmb.common.geometry import Healpix, Lattice, lattice_of
from resunet_cmb.common.io.datasets import Dataset, open_dataset
from resunet_cmb.common.io.datasets.reading import FORMATS
from resunet_cmb.common.learning.devices import prepared
from resunet_cmb.common.skymap import is_gap
from skyreconnet.observed import fitted_trend, require_supported
from skyreconnet.skies import (
    MASKS,
    ORDER,
    PAPER_VIEWING,
    TRAINING,
    VALIDATION,
    Viewing,
    numbered_sky,
    varied_viewing,
)
from skyreconnet.training.examples import looks_gaussian, read_examples

Batch = tuple[tuple[np.ndarray, np.ndarray], np.ndarray]
Maps = np.ndarray | Callable[[], np.ndarray]  # [n, size], or what makes them
DrawMask = Callable[[np.random.Generator], np.ndarray]

PAPER_SPLIT = 850, 150, 200
MIN_EXAMPLES, MAX_VALIDATION = 5, 150
MAP_NAMES = ("t", "sky", "maps", "images")
MINIATURE_NSIDE = 32
_QUICK_NOISE = 4.0  # µK in a pixel, at most


@dataclass(frozen=True)
class TrainingData:
    """Maps are flat, [size]. Any source of maps can train a network by filling this in."""

    grid: Lattice
    description: str
    training: Callable[[int, int], Iterator[Maps]]  # from the batch size and the first step
    training_count: int | None  # None if no map is shown twice
    validation: Sequence[np.ndarray]
    test: Sequence[np.ndarray] | None  # None to score on simulated skies
    gaussian: bool = True
    simulated: bool = False  # so that other processes can make the maps
    shrink: int = 1  # the maps are miniatures of those that the network is for

    @property
    def model_grid(self) -> Lattice:
        return self.grid if self.shrink == 1 else lattice_of((self.grid.size * self.shrink**2,))


def fresh_skies(sphere: Healpix, seed: int, *, miniature: bool) -> TrainingData:
    """No weight of the fast network depends on Nside, so it can learn on smaller spheres."""
    shrink = max(1, sphere.nside // MINIATURE_NSIDE) if miniature else 1
    small = Healpix(sphere.nside // shrink)
    sky = partial(_sky, small, partial(varied_viewing, shrink=shrink), seed)
    description = (
        "fresh simulated skies round Planck 2018, with beams of 0 to 3 pixels and 0.7 to 30 µK of "
        "noise a pixel, a quarter of them averaged from a finer map"
    )
    if shrink > 1:
        description += f", as miniatures of {small} with the same statistics from pixel to pixel"
    validation = [sky(VALIDATION, index) for index in range(16 * shrink**2)]
    training = partial(_in_turn, partial(sky, TRAINING))
    return TrainingData(
        small, description, training, None, validation, None, simulated=True, shrink=shrink
    )


def paper_skies(sphere: Healpix, seed: int) -> TrainingData:
    sky = partial(_sky, sphere, PAPER_VIEWING, seed)
    training, validation, _ = PAPER_SPLIT
    description = f"{training} noiseless simulated skies round Planck 2018, with a one-pixel beam"
    shuffled = partial(_in_turn, partial(_shuffled, partial(sky, TRAINING), training, seed))
    held_out = [sky(VALIDATION, index) for index in range(validation)]
    return TrainingData(sphere, description, shuffled, training, held_out, None, simulated=True)


def quick_skies(sphere: Healpix, seed: int) -> TrainingData:
    """The paper's skies, but never twice and with some noise, so that real maps are in reach."""
    sky = partial(_sky, sphere, _quick_viewing, seed)
    description = (
        "fresh simulated skies round Planck 2018, with a one-pixel beam and up to "
        f"{_QUICK_NOISE:g} µK of noise a pixel"
    )
    training = partial(_in_turn, partial(sky, TRAINING))
    held_out = [sky(VALIDATION, index) for index in range(16)]
    return TrainingData(sphere, description, training, None, held_out, None, simulated=True)


def _quick_viewing(rng: np.random.Generator) -> Viewing:
    return Viewing(pixel_noise=rng.uniform(0, _QUICK_NOISE))


def _sky(sphere: Healpix, viewing: Any, seed: int, stream: int, index: int) -> np.ndarray:
    return numbered_sky(sphere, viewing, seed, stream, index)[0]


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
    shuffled = partial(_in_turn, partial(_shuffled, maps.__getitem__, training, seed))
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
        stream = dataset.stream(size, seed=seed, first_step=first_step)
        return (batch[name].reshape(size, -1) for batch in stream)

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
    data: TrainingData,
    draw_mask: DrawMask,
    size: int,
    seed: int,
    first_step: int,
    finish: Callable[[Batch], Batch] | None = None,
) -> Iterator[Batch]:
    """Return endless batches. Each depends only on the seed and its step."""
    jobs = enumerate(data.training(size, first_step), first_step)
    make = partial(_training_batch, data.grid, draw_mask, seed, finish)
    return prepared(make, jobs, threads=not data.simulated)


def _training_batch(
    grid: Lattice,
    draw_mask: DrawMask,
    seed: int,
    finish: Callable[[Batch], Batch] | None,
    job: tuple[int, Maps],
) -> Batch:
    step, maps = job
    rng = np.random.default_rng([seed, MASKS, 1, step])
    batch = _batch(grid, maps() if callable(maps) else maps, draw_mask, rng)
    return finish(batch) if finish else batch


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


def _in_turn(shown: Callable[[int], np.ndarray], size: int, first_step: int) -> Iterator[Maps]:
    for step in count(first_step):
        yield partial(_stacked, shown, range(step * size, (step + 1) * size))


def _stacked(shown: Callable[[int], np.ndarray], positions: range) -> np.ndarray:
    return np.array([shown(position) for position in positions])


def _shuffled(
    example: Callable[[int], np.ndarray], examples: int, seed: int, position: int
) -> np.ndarray:
    epoch, index = divmod(position, examples)
    return example(int(np.random.default_rng([seed, ORDER, epoch]).permutation(examples)[index]))
