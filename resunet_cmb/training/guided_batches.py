"""Batches for the guided network, with the holes, uneven depth and noise levels of real maps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from resunet_cmb.common.flat_skies import (
    FIELDS,
    AnySky,
    Simulator,
    Sky,
    Stream,
    draw_noise,
    shared_simulator,
    sky_rng,
)
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import PAPER_BEAMS, Experiment
from resunet_cmb.common.learning.recipe import Batch
from resunet_cmb.common.resolution import PAPER_ONLY, working_pixel
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.guided.canvas import Canvas
from resunet_cmb.estimators.guided.guide import Guide, make_guide, table_index
from resunet_cmb.training.plan import WIDEST_NARROW_BEAM

ROTATION_SCATTER = math.radians(0.4)
NULL_FRACTION = 0.1
_FIELD_WEIGHTS = {"alpha": 1.0, "kappa": 1.0, "tau": 0.5, "e": 0.1}
_LEAST_RECOVERED = 0.1
_HOLE_COUNTS = (2, 14)
_SMALLEST_HOLE, _HOLE_RANGE = 1.5, 6  # a radius in pixels, and the largest over that
_EDGE_REACH = (0.15, 0.5)  # of a survey's edge from the patch's middle, in sides
_DEPTH_WAVENUMBER = 5  # its deviation, in radians across the patch
_DEPTH_CONTRAST = (0.3, 1.0)  # the amplitude of that wave in log depth
_LEVELS_PER_OCTAVE = 1.5  # of noise
_MAP_LIMITS = (1640, 820, 2300, 1640, math.inf)  # the ℓ that such maps reach
_KINDS = ("cut", "periodic", "cut", "holes", "cut", "holes and uneven")


def experiments_between(lowest: float, highest: float) -> list[Experiment]:
    """Noise levels spread evenly in their logarithm, with assorted beams, and the paper's."""
    levels = _noise_levels(lowest, highest)
    beams = (1.4, WIDEST_NARROW_BEAM, 2.2, 3.5)
    spread = [Experiment(float(n), beams[i % len(beams)]) for i, n in enumerate(levels)]
    return spread + 2 * [Experiment.of(n) for n in PAPER_BEAMS if lowest <= n <= highest]


def wide_experiments(lowest: float, highest: float, widest: float) -> list[Experiment]:
    """Each noise level with three wide beams, and with a narrow one, mostly on coarse pixels."""
    found = []
    for turn, noise in enumerate(_noise_levels(lowest, highest).tolist()):
        shares = (np.arange(3) + turn % 3 / 2) / 3
        beams = WIDEST_NARROW_BEAM * (widest / WIDEST_NARROW_BEAM) ** shares
        found += [Experiment(noise, beam) for beam in beams.tolist()]
        found.append(Experiment(noise, 2.0, lmax=_MAP_LIMITS[turn % len(_MAP_LIMITS)]))
    return found


def _noise_levels(lowest: float, highest: float) -> np.ndarray:
    count = 2 + round(_LEVELS_PER_OCTAVE * math.log2(highest / lowest))
    return np.geomspace(lowest, highest, count)


def random_holes(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """A mask with point-source holes and, half the time, a survey's slanted edge."""
    y, x = np.indices(shape)
    seen = np.ones(shape, bool)
    for _ in range(rng.integers(*_HOLE_COUNTS)):
        centre, radius = rng.uniform(0, shape), _SMALLEST_HOLE * _HOLE_RANGE ** rng.random() ** 2
        seen &= np.hypot(y - centre[0], x - centre[1]) > radius
    if rng.random() < 0.5:
        angle, reach = rng.uniform(0, 2 * np.pi), rng.uniform(*_EDGE_REACH)
        seen &= (y / shape[0] - 0.5) * np.sin(angle) + (x / shape[1] - 0.5) * np.cos(angle) < reach
    return seen


def _random_depth(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    y, x = np.indices(shape) / max(shape)
    along_y, along_x = rng.normal(0, _DEPTH_WAVENUMBER, 2)
    wave = np.sin(along_y * y + along_x * x + rng.uniform(0, 2 * np.pi))
    return np.minimum(np.exp(rng.uniform(*_DEPTH_CONTRAST) * (wave - 0.5)), 1)


@dataclass(frozen=True)
class GuidedBatches:
    """Turns skies into the network's inputs and the loss's targets."""

    canvas: Canvas
    spectra: Spectra
    stages: int
    seed: int
    beam_floor: float = 0.0
    pixel_range: tuple[float, float] = PAPER_ONLY
    masks: Stream = Stream.MASKS  # of the holes, the depths and their extra noise

    def simulated(
        self, experiments: Sequence[Experiment], size: int, stream: Stream, first_step: int = 0
    ) -> Iterator[Batch]:
        """Endless fresh skies. Each batch has one experiment, and they take turns."""
        for step in count(first_step):
            turn, place = divmod(step, len(experiments))
            order = sky_rng(self.seed, self.masks, turn).permutation(len(experiments))
            experiment = experiments[order[place]]
            examples = []
            for index in range(step * size, (step + 1) * size):
                kind = _KINDS[index % len(_KINDS)]
                simulator = self._simulator(experiment, periodic=kind == "periodic")
                sky = simulator.sky(self.seed, index, stream=stream)
                examples.append(self._example(sky, experiment, index, kind))
            yield self._batch(examples, experiment)

    def stored(self, skies: Sky, experiment: Experiment, step: int) -> Batch:
        """A batch of a dataset's skies."""
        examples = [
            self._example(Sky(*maps), experiment, index, _KINDS[index % len(_KINDS)])
            for index, maps in enumerate(zip(*skies, strict=True), step * len(skies.q))
        ]
        return self._batch(examples, experiment)

    def _example(
        self, sky: AnySky, experiment: Experiment, index: int, kind: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Q, U and the weights on the canvas, and [field, y, x, 2]: each truth with its window."""
        canvas, qu = self.canvas, sky.qu
        truth = np.stack([getattr(sky, name) for name in FIELDS])
        if sky.q.shape != canvas.patch.shape:
            weights, truth = np.ones((*canvas.shape, 3), np.float32), truth[:, *canvas.inside]
        else:
            rng = sky_rng(self.seed, self.masks, index)
            depth = random_holes(sky.q.shape, rng) if "holes" in kind else np.ones(sky.q.shape)
            if "uneven" in kind:
                uneven = _random_depth(sky.q.shape, rng)
                extra = draw_noise(experiment, self._grid(experiment), rng=rng) * np.sqrt(
                    1 / uneven - 1
                )
                qu, depth = qu + np.moveaxis(extra, 0, -1), depth * uneven
            qu, weights = np.pad(qu, [*canvas.margins, (0, 0)]), canvas.weights(depth)
        return qu, weights, np.stack(np.broadcast_arrays(truth, canvas.window(weights)), -1)

    def _batch(self, examples: Sequence[tuple[np.ndarray, ...]], experiment: Experiment) -> Batch:
        qu, weights, truth = (np.array(part, np.float32) for part in zip(*examples, strict=True))
        pixel = self._grid(experiment).pixel
        guide = make_guide(experiment, self.spectra, pixel, self.stages, self.beam_floor)
        importance = np.broadcast_to(_importance(guide, self.canvas.patch), truth.shape[:-1])
        targets = np.concatenate([truth, importance[..., None]], -1, dtype=np.float32)
        inputs = {"qu": qu, "weights": weights, **guide.for_batch(len(qu))}
        return inputs, dict(zip(FIELDS, targets.swapaxes(0, 1), strict=True))

    def _grid(self, experiment: Experiment) -> Flat:
        return replace(self.canvas.patch, pixel=working_pixel(experiment, within=self.pixel_range))

    def _simulator(self, experiment: Experiment, *, periodic: bool) -> Simulator:
        """A periodic sky fills the whole canvas, and so stands for the inside of a large map."""
        grid = self._grid(experiment)
        return shared_simulator(
            experiment,
            self.spectra,
            replace(grid, shape=self.canvas.shape) if periodic else grid,
            periodic,
            null_fraction=NULL_FRACTION,
            rotation_scatter=ROTATION_SCATTER,
        )


def _importance(guide: Guide, grid: Flat) -> np.ndarray:
    """Weights 1 / ρ² on each field's modes, with which a change in the loss is one in log N_L."""
    recovered = np.concatenate([1 - guide.unknown[-1], np.ones_like(guide.unknown[-1, :1])])
    weights = np.array([[_FIELD_WEIGHTS[name]] for name in FIELDS])
    return (weights / np.maximum(recovered, _LEAST_RECOVERED))[:, table_index(grid)]
