"""Choosing an observation's working pixel and pieces: itself if it is a patch, or else tiles."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from resunet_cmb.common.geometry import ARCMIN, Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.notices import note
from resunet_cmb.common.resolution import PIXELS, working_pixel
from resunet_cmb.survey.observation import LEAST_OCTAVE, Observation
from resunet_cmb.survey.pieces import (
    Observed,
    Piece,
    observed_maps,
    windowed,
)
from resunet_cmb.survey.projected import Projected
from resunet_cmb.survey.tiling import cover
from resunet_cmb.survey.whole import Whole

_LARGEST_WHOLE = 512  # pixels on a side
_MOST_OVERSAMPLED = 2  # the working pixel over the side of those that such a map keeps
_FEWEST_COARSENED = 256**2  # working pixels
_SAMPLED_PIXELS = 400_000  # enough to find a map's outline and its median depth
_LOWEST_BAND_LIMIT = 500


def lay_out(observation: Observation) -> list[Callable[[], Piece]]:
    """Return what makes each piece, so that only those in use take memory."""
    geometry, experiment = observation.sky.geometry, observation.experiment
    # A filter needs the gaps and the border filled first, which a tile's resampling does.
    wraps = (
        observation.periodic
        and experiment.lmax >= _LOWEST_BAND_LIMIT
        and all(one.seen.all() for one in observed_maps(observation))
    )
    if max(geometry.shape) <= _LARGEST_WHOLE and (wraps or not experiment.is_band_limited):
        for pixel in _pixels_to_keep(observation):
            if orientation := geometry.orientation(pixel):
                return [partial(Whole, observation, pixel, *orientation)]
    sample = _sample(observation.seen)
    sampled = geometry.band_limit(sample)
    working = Flat(pixel=_tile_pixel(observation, sample, sampled))
    if observation.periodic:
        note(
            "Treated the map as cut, which loses a little at its edges. `periodic` needs up to "
            f"{_LARGEST_WHOLE} pixels of {working.pixel:g}′ a side, and no gaps if it is filtered."
        )
    lmax = min(sampled, working.nyquist, experiment.lmax)
    if lmax < _LOWEST_BAND_LIMIT or LEAST_OCTAVE * experiment.lmin > lmax:
        raise ValueError(
            f"This map reaches only ℓ = {lmax:.0f}. Reconstruction needs ℓ = {_LOWEST_BAND_LIMIT} "
            "or more, and 1.5 times `lmin`: pixels of 20′ or less, or Nside 256 or more."
        )
    areas = geometry.areas(sample) / working.step**2
    side = math.sqrt(np.nanmedian(areas)) * working.pixel
    observed = [
        _on_pixels(observation, own, side, round(lmax), sample, areas)
        for own in observed_maps(observation)
    ]
    return [
        partial(Projected, observation, tile, working.pixel, observed, working.nyquist / sampled)
        for tile in cover(geometry, sample, working.pixel)
    ]


def _on_pixels(
    observation: Observation,
    own: Observed,
    side: float,
    lmax: int,
    sample: np.ndarray,
    areas: np.ndarray,
) -> Observed:
    """For pixels of `side` arcmin that reach `lmax`, a `sample` of which has these `areas`."""
    own = own._replace(experiment=replace(windowed(observation, own.experiment, side), lmax=lmax))
    if own.ivar is None:
        return own
    depth = own.ivar[sample] / areas
    return own._replace(typical_depth=np.nanmedian(depth[depth > 0]))


def _as_used(observation: Observation) -> list[Experiment]:
    of_t = observation.temperature
    cut = [replace(of_t.experiment, lmax=min(of_t.experiment.lmax, of_t.lmax))] if of_t else []
    return [observation.experiment, *cut]


def _signal_pixel(observation: Observation) -> float:
    """The working pixel that the beam and the noise alone allow."""
    unlimited = (replace(one, lmax=math.inf) for one in _as_used(observation))
    return working_pixel(*unlimited, within=observation.pixel_range)


def _tile_pixel(observation: Observation, sample: np.ndarray, sampled: float) -> float:
    """Edges cost some pixels of any size, so a small map is not coarsened for its own cut-off."""
    area = np.nanmean(observation.sky.geometry.areas(sample)) * np.count_nonzero(observation.seen)
    finest, coarsest = _signal_pixel(observation), observation.pixel_range[1]
    within = finest, min(coarsest, math.sqrt(area / _FEWEST_COARSENED) / ARCMIN)
    return working_pixel(*_as_used(observation), sampled=sampled, within=within)


def _pixels_to_keep(observation: Observation) -> list[float]:
    """Those on which a small, flat map is not worth resampling."""
    coarsest = _signal_pixel(observation)
    finest = max(observation.pixel_range[0], coarsest / _MOST_OVERSAMPLED)
    return [pixel for pixel in PIXELS if finest <= pixel <= coarsest]


def _sample(seen: np.ndarray) -> np.ndarray:
    """The numbers of evenly spread seen pixels, found without listing them all."""
    stride = -(-np.count_nonzero(seen) // _SAMPLED_PIXELS) | 1
    chunk = stride << 18
    starts = range(0, seen.size, chunk)
    return np.concatenate([at + np.flatnonzero(seen[at : at + chunk])[::stride] for at in starts])
