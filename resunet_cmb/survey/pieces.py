"""What every flat piece of an observation offers, and how its `Patch` is made."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.estimators.interface import Estimate, Patch
from resunet_cmb.survey.observation import Observation

CHECKED_MAPS = 4  # of a batch, which are cut twice: to be described, and to be reconstructed
_FILTER_PERCENTILE = 70  # of a patch's depth, for which its filters are made
_LEVELS_PER_OCTAVE = 3  # of depth; patches with the same level share their filters
SHALLOWEST = 0.01  # of the median depth: noisier pixels count as unseen
_LARGEST_OFFSET = 0.7  # µK: the CMB's own mean Q or U over a patch stays below this


class Pasted(NamedTuple):
    """One piece's estimates on the input's pixels."""

    index: Any
    blend: np.ndarray | float
    fields: dict[str, np.ndarray]  # with the window under "window"


class Piece(Protocol):
    patch: Patch

    def cut(self, number: int) -> np.ndarray:
        """Q and U of one map of the batch on the patch, [y, x, 2], and then T if it has any."""

    def cut_other(self, qu: np.ndarray) -> np.ndarray:
        """Any other Q and U on the map's pixels, [2, pixel]."""

    def cut_scalar(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A map [pixel] with NaN in its gaps as [y, x], unfiltered; and where it is seen."""

    def paste(self, estimate: Estimate) -> Pasted: ...

    def owned(self) -> np.ndarray:
        """The pixels that no other piece answers for."""

    def directions(self) -> np.ndarray:
        """Each pixel's place on the sky, [3, y, x]."""


class Observed(NamedTuple):
    """How Q and U were observed, or how T was."""

    experiment: Experiment
    seen: np.ndarray
    ivar: np.ndarray | None
    typical_depth: float = 1.0  # the median of `ivar`, for the area of a working pixel


def observed_maps(observation: Observation) -> list[Observed]:
    found = [Observed(observation.experiment, observation.seen, observation.ivar)]
    if of_t := observation.temperature:
        ivar = observation.ivar if of_t.sky.ivar is None else of_t.sky.ivar[0]
        found.append(Observed(of_t.experiment, of_t.sky.seen[0], ivar))
    return found


def cut_differences(observation: Observation, piece: Piece, number: int) -> np.ndarray:
    """The differences of one map's splits on the piece, [k - 1, 2, y, x]. There may be none."""
    differences = () if observation.differences is None else observation.differences[:, number]
    return np.array([np.moveaxis(piece.cut_other(qu), -1, 0) for qu in differences])


def levelled_patch(
    experiment: Experiment, depth: np.ndarray, pixel: float, periodic: bool
) -> Patch:
    """The filters take a level near the patch's deepest, from few enough levels to share them."""
    grid = Flat((depth.shape[0], depth.shape[1]), pixel)
    if depth.min() == depth.max() == 1:
        return Patch(experiment, grid, periodic)
    deep = np.percentile(depth[depth > 0], _FILTER_PERCENTILE) if depth.any() else 1.0
    level = 2 ** (round(_LEVELS_PER_OCTAVE * math.log2(deep)) / _LEVELS_PER_OCTAVE)
    depth = (depth / level).astype(np.float32)
    even = bool(np.all(abs(depth - 1) < 1e-3))
    return Patch(experiment.with_noise_times(level**-0.5), grid, periodic, None if even else depth)


def joined(polarization: Patch, temperature: Patch | None = None) -> Patch:
    return replace(polarization, temperature=temperature)


def windowed(observation: Observation, experiment: Experiment, side: float) -> Experiment:
    """`side` is that of the map's own pixels, in arcmin."""
    return replace(experiment, pixel_side=round(side, 3) if observation.pixel_window else 0.0)


def offset_of(mean: np.ndarray) -> np.ndarray:
    """What a mean Q and U has beyond the CMB's. It would look like B at every edge."""
    return mean - mean.clip(-_LARGEST_OFFSET, _LARGEST_OFFSET)
