"""Batches for the guided network, with the holes, uneven depth and noise levels of real maps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from resunet_cmb.common.experiment import PAPER_BEAMS, Experiment
from resunet_cmb.common.fitting import Batch
from resunet_cmb.common.flat_simulation import (
    FIELDS,
    Simulator,
    Sky,
    Stream,
    draw_noise,
    shared_simulator,
    sky_rng,
)
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.common.spectra import Spectra
from resunet_cmb.networks.canvas import Canvas
from resunet_cmb.networks.guide import Guide, make_guide, table_index
from resunet_cmb.training.plan import WIDEST_BEAM

ROTATION_SCATTER = math.radians(0.4)
NULL_FRACTION = 0.1
_FIELD_WEIGHTS = {"alpha": 1.0, "kappa": 1.0, "tau": 0.5, "e": 0.1}
_LEAST_RECOVERED = 0.1
_KINDS = ("cut", "periodic", "cut", "holes", "cut", "holes and uneven")


def experiments_between(lowest: float, highest: float) -> list[Experiment]:
    """Noise levels spread evenly in their logarithm, with assorted beams, and the paper's."""
    levels = np.geomspace(lowest, highest, 2 + round(1.5 * math.log2(highest / lowest)))
    beams = (1.4, WIDEST_BEAM, 2.2, 3.5)
    spread = [Experiment(float(n), beams[i % len(beams)]) for i, n in enumerate(levels)]
    return spread + 2 * [Experiment.of(n) for n in PAPER_BEAMS if lowest <= n <= highest]


def random_holes(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """A mask with point-source holes and, half the time, a survey's slanted edge."""
    y, x = np.indices(shape)
    seen = np.ones(shape, bool)
    for _ in range(rng.integers(2, 14)):
        centre, radius = rng.uniform(0, shape), 1.5 * 6 ** rng.random() ** 2
        seen &= np.hypot(y - centre[0], x - centre[1]) > radius
    if rng.random() < 0.5:
        angle, reach = rng.uniform(0, 2 * np.pi), rng.uniform(0.15, 0.5)
        seen &= (y / shape[0] - 0.5) * np.sin(angle) + (x / shape[1] - 0.5) * np.cos(angle) < reach
    return seen


def _random_depth(shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    y, x = np.indices(shape) / max(shape)
    wave = np.sin(rng.normal(0, 5) * y + rng.normal(0, 5) * x + rng.uniform(0, 2 * np.pi))
    return np.minimum(np.exp(rng.uniform(0.3, 1.0) * (wave - 0.5)), 1)


@dataclass(frozen=True)
class GuidedBatches:
    """Turns skies into the network's inputs and the loss's targets."""

    canvas: Canvas
    spectra: Spectra
    stages: int
    seed: int

    def simulated(
        self, experiments: Sequence[Experiment], size: int, stream: Stream, first_step: int = 0
    ) -> Iterator[Batch]:
        """Endless fresh skies. Each batch has one experiment, and they take turns."""
        for step in count(first_step):
            turn, place = divmod(step, len(experiments))
            order = sky_rng(self.seed, Stream.MASKS, turn).permutation(len(experiments))
            experiment = experiments[order[place]]
            examples = []
            for index in range(step * size, (step + 1) * size):
                kind = _KINDS[index % len(_KINDS)]
                simulator = _simulator(experiment, self.spectra, self.canvas, kind == "periodic")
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
        self, sky: Sky, experiment: Experiment, index: int, kind: str
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Q, U and the weights on the canvas, and [field, y, x, 2]: each truth with its window."""
        canvas, qu = self.canvas, sky.qu
        truth = np.stack([getattr(sky, name) for name in FIELDS])
        if sky.q.shape != canvas.patch.shape:
            weights, truth = np.ones((*canvas.shape, 3), np.float32), truth[:, *canvas.inside]
        else:
            rng = sky_rng(self.seed, Stream.MASKS, index)
            depth = random_holes(sky.q.shape, rng) if "holes" in kind else np.ones(sky.q.shape)
            if "uneven" in kind:
                uneven = _random_depth(sky.q.shape, rng)
                extra = draw_noise(experiment, canvas.patch, rng=rng) * np.sqrt(1 / uneven - 1)
                qu, depth = qu + np.moveaxis(extra, 0, -1), depth * uneven
            qu, weights = np.pad(qu, [*canvas.margins, (0, 0)]), canvas.weights(depth)
        return qu, weights, np.stack(np.broadcast_arrays(truth, canvas.window(weights)), -1)

    def _batch(self, examples: Sequence[tuple[np.ndarray, ...]], experiment: Experiment) -> Batch:
        qu, weights, truth = (np.array(part, np.float32) for part in zip(*examples, strict=True))
        guide = make_guide(experiment, self.spectra, self.canvas.patch.pixel, self.stages)
        importance = np.broadcast_to(_importance(guide, self.canvas.patch), truth.shape[:-1])
        targets = np.concatenate([truth, importance[..., None]], -1, dtype=np.float32)
        inputs = {"qu": qu, "weights": weights, **guide.for_batch(len(qu))}
        return inputs, dict(zip(FIELDS, targets.swapaxes(0, 1), strict=True))


def _importance(guide: Guide, grid: Grid) -> np.ndarray:
    """Weights 1 / ρ² on each field's modes, with which a change in the loss is one in log N_L."""
    recovered = np.concatenate([1 - guide.unknown[-1], np.ones_like(guide.unknown[-1, :1])])
    weights = np.array([[_FIELD_WEIGHTS[name]] for name in FIELDS])
    return (weights / np.maximum(recovered, _LEAST_RECOVERED))[:, table_index(grid)]


def _simulator(
    experiment: Experiment, spectra: Spectra, canvas: Canvas, periodic: bool
) -> Simulator:
    """A periodic sky fills the whole canvas, and so also stands for the inside of a large map."""
    grid = replace(canvas.patch, shape=canvas.shape) if periodic else canvas.patch
    return shared_simulator(
        experiment,
        spectra,
        grid,
        periodic,
        null_fraction=NULL_FRACTION,
        rotation_scatter=ROTATION_SCATTER,
    )
