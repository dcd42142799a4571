"""An observation as flat patches on the networks' pixels: itself if it is one, or else tiles."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import ndimage

from resunet_cmb.common.directional import Steps
from resunet_cmb.common.flat_skies import Sky
from resunet_cmb.common.geometry import ARCMIN, Flat, Geometry, Healpix, filter_maps, unit_vectors
from resunet_cmb.common.geometry.tangent import from_plane, spin_onto_plane
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.notices import note
from resunet_cmb.common.operators import remap
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Estimate, Patch
from resunet_cmb.survey.observation import LEAST_OCTAVE, Observation
from resunet_cmb.survey.resampling import Resampler
from resunet_cmb.survey.tiling import Tile, cover

CHECKED_MAPS = 4  # of a batch, which are cut twice: to be described, and to be reconstructed
_LARGEST_WHOLE = 512  # pixels on a side
_SAMPLED_PIXELS = 400_000  # enough to find a map's outline and its median depth
_BORDER = 16  # pixels about a tile, so that the fit to its pixels does not wrap around
_LOWEST_BAND_LIMIT = 500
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
        """Q and U of one map of the batch on the patch, [y, x, 2]."""

    def cut_other(self, qu: np.ndarray) -> np.ndarray:
        """The same of any other Q and U on the map's pixels, [2, pixel]."""

    def cut_scalar(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A map [pixel] with NaN in its gaps as [y, x], unfiltered; and where it is seen."""

    def paste(self, estimate: Estimate) -> Pasted: ...

    def owned(self) -> np.ndarray:
        """The pixels that no other piece answers for."""

    def directions(self) -> np.ndarray:
        """Each pixel's place on the sky, [3, y, x]."""


def lay_out(observation: Observation) -> list[Callable[[], Piece]]:
    """Return what makes each piece, so that only those in use take memory."""
    geometry, experiment = observation.sky.geometry, observation.experiment
    working = Flat(pixel=observation.working_pixel)
    # A filter needs the gaps and the border filled first, which a tile's resampling does.
    wraps = (
        observation.periodic and experiment.lmax >= _LOWEST_BAND_LIMIT and observation.seen.all()
    )
    if max(geometry.shape) <= _LARGEST_WHOLE and (wraps or not experiment.is_band_limited):
        orientation = geometry.orientation(working.pixel)
        if orientation:
            return [partial(Whole, observation, *orientation)]
    if observation.periodic:
        note(
            "Treated the map as cut, which loses a little at its edges. `periodic` needs up to "
            f"{_LARGEST_WHOLE} pixels of {working.pixel:g}′ a side, and no gaps if it is filtered."
        )
    sample = _sample(observation.seen)
    sampled = geometry.band_limit(sample)
    lmax = min(sampled, working.nyquist, experiment.lmax)
    if lmax < _LOWEST_BAND_LIMIT or LEAST_OCTAVE * experiment.lmin > lmax:
        raise ValueError(
            f"This map reaches only ℓ = {lmax:.0f}. Reconstruction needs ℓ = {_LOWEST_BAND_LIMIT} "
            "or more, and 1.5 times `lmin`: pixels of 20′ or less, or Nside 256 or more."
        )
    areas = geometry.areas(sample) / working.step**2
    experiment = replace(_with_pixel_window(observation, np.nanmedian(areas)), lmax=round(lmax))
    typical = 1.0 if observation.ivar is None else np.nanmedian(observation.ivar[sample] / areas)
    return [
        partial(Projected, observation, tile, experiment, typical, working.nyquist / sampled)
        for tile in cover(geometry, sample, working.pixel)
    ]


class Whole:
    """A small flat map that already has the networks' pixels, and needs at most mirroring."""

    def __init__(self, observation: Observation, y_step: int, x_step: int, sign: float) -> None:
        self._observation, self._sign = observation, np.float32(sign)
        self._mirror = np.s_[::y_step, ::x_step]
        shape = observation.sky.geometry.shape
        depth = observation.seen.astype(np.float32)
        if observation.ivar is not None:
            depth = depth * observation.ivar / np.median(observation.ivar[observation.seen])
        depth = np.where(depth > SHALLOWEST, depth, 0).reshape(shape)[self._mirror]
        experiment = _with_pixel_window(observation, 1.0)
        if experiment.is_directional:
            step = observation.working_pixel * ARCMIN
            experiment = experiment.along(((y_step * step, 0), (0, x_step * step)))
        self.patch = levelled_patch(
            experiment, depth, observation.working_pixel, observation.periodic
        )

    def cut(self, number: int) -> np.ndarray:
        return self.cut_other(self._observation.sky.values[number])

    def cut_other(self, qu: np.ndarray) -> np.ndarray:
        seen = self.patch.seen
        weights = seen[self._mirror].ravel().astype(np.float32)
        offset = _offset(qu @ weights / np.float32(np.count_nonzero(seen)))
        qu = (qu - offset[:, None] if offset.any() else qu) * self._sign
        qu, experiment = qu.reshape(2, *seen.shape), self.patch.experiment
        if experiment.is_band_limited:
            qu = filter_maps(qu, experiment.band(self.patch.grid.ell))
        return np.moveaxis(qu, 0, -1)[self._mirror]

    def cut_scalar(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = values.reshape(self.patch.grid.shape)[self._mirror]
        return np.nan_to_num(values), np.isfinite(values)

    def paste(self, estimate: Estimate) -> Pasted:
        fields = estimate.on_patch() | {"window": estimate.window}
        return Pasted(np.s_[:], 1.0, {k: maps[self._mirror].ravel() for k, maps in fields.items()})

    def owned(self) -> np.ndarray:
        return np.ones(self.patch.grid.shape, bool)

    def directions(self) -> np.ndarray:
        y, x = np.indices(self.patch.grid.shape) * self.patch.grid.step
        return from_plane(y - y.mean(), x - x.mean())


class Projected:
    """The part of any map that falls on one tile."""

    def __init__(
        self,
        observation: Observation,
        tile: Tile,
        experiment: Experiment,
        typical_depth: float,
        spacing: float,
    ) -> None:
        """`spacing` is the side of the map's pixels over that of the tile's."""
        self._observation, self._tile, geometry = observation, tile, observation.sky.geometry
        grid = Flat(tile.shape, observation.working_pixel)
        self._inside = _inside(tile.shape)
        self.owned = tile.owned
        self._cuts: dict[int, np.ndarray] = {}
        # Pixels just outside the tile keep its rim free of the fit's edge effects.
        reach = np.array(tile.shape) / 2 + _BORDER / 2
        index = geometry.near(tile.axes[0], math.hypot(*reach) * grid.step)
        index = index[observation.seen[index]]
        latitude, longitude = geometry.angles(index)
        vectors = unit_vectors(latitude, longitude)
        y, x, scale = tile.project(vectors)
        points, areas = np.stack([y, x], axis=-1), geometry.areas(index) / grid.step**2
        from_middle = abs(points - (np.array(tile.shape) - 1) / 2)
        used = (from_middle < reach).all(1) & (areas > 0)
        variance = None
        if observation.ivar is not None:
            variance = typical_depth * areas / observation.ivar[index]
            used &= variance < 1 / SHALLOWEST
            variance = variance[used]
        self._index, self._points = index[used], points[used].astype(np.float32)
        self._on_tile = np.flatnonzero((from_middle[used] < reach - _BORDER / 2).all(1))
        spin = spin_onto_plane(tile.axes, vectors[:, used], longitude[used])
        self._spin = (geometry.basis_sign * spin).astype(np.complex64)
        depth = np.zeros(tile.shape, np.float32)
        if used.any():
            bordered, areas = grid.bordered(_BORDER), (areas * scale**2)[used]
            inside = self._points + _BORDER
            self._resampler = Resampler(bordered, inside, areas, experiment, spacing)
            depth = self._resampler.depth(variance)[self._inside]
        if experiment.is_directional and used.any():
            places = _places_on_map(geometry, self._index, tile)
            experiment = experiment.along(_steps(self._points * grid.step, places))
        self.patch = levelled_patch(experiment, depth, grid.pixel, periodic=False)

    def cut(self, number: int) -> np.ndarray:
        qu = self._observation.sky.values[number]
        if number >= CHECKED_MAPS:
            return self.cut_other(qu)
        if number not in self._cuts:
            self._cuts[number] = self.cut_other(qu)
        return self._cuts[number]

    def cut_other(self, qu: np.ndarray) -> np.ndarray:
        qu = qu.take(self._index, axis=1)
        q, u = qu - _offset(qu.mean(axis=1, keepdims=True))
        on_grid = self._resampler.to_grid((q + 1j * u) * self._spin)
        return np.stack([on_grid.real, on_grid.imag], axis=-1)[self._inside]

    def cut_scalar(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, own, shape = values[self._index], self._resampler, self._tile.shape
        seen = np.isfinite(values)
        if not seen.any():
            return np.zeros(shape, np.float32), np.zeros(shape, bool)
        unfiltered = replace(self.patch.experiment, lmin=0.0)
        resampler = Resampler(own.grid, own.points[seen], own.areas[seen], unfiltered, own.spacing)
        mean = values[seen].mean()  # the fit would ring about it, and the tiles must agree on it
        on_grid = resampler.to_grid(values[seen] - mean).real + mean
        return on_grid[self._inside], resampler.depth(None)[self._inside] > 0

    def paste(self, estimate: Estimate) -> Pasted:
        points = self._points[self._on_tile].T
        window, edge = (
            ndimage.map_coordinates(maps, points, order=1, mode="nearest")
            for maps in (estimate.window, estimate.edge)
        )
        fields, names = {"window": window}, list(estimate.fields)
        # Two fields share a complex transform. They are scaled alike so that neither drowns.
        for pair in (names[start : start + 2] for start in range(0, len(names), 2)):
            scales = [float(estimate.fields[name].std()) or 1.0 for name in pair]
            packed = sum(
                part * estimate.fields[name] / scale
                for part, name, scale in zip((1 + 0j, 1j), pair, scales, strict=False)
            )
            values = remap(np.asarray(packed), points + estimate.border) * edge
            for name, part, scale in zip(pair, (values.real, values.imag), scales, strict=False):
                fields[name] = part * scale
        return Pasted(self._index[self._on_tile], self._blend, fields)

    @cached_property
    def _blend(self) -> np.ndarray:
        return self._tile.blend(*self._points[self._on_tile].T)

    def directions(self) -> np.ndarray:
        vectors = self._tile.directions()
        radius = self._observation.sky.geometry.radius
        if radius == 1:
            return vectors
        # A flat map's huge sphere is shrunk to the sky's.
        _, x, y = np.tensordot(self._tile.frame, vectors, 1) * radius
        return from_plane(y, x)


def cut_differences(observation: Observation, piece: Piece, number: int) -> np.ndarray:
    """The differences of one map's splits on the piece, [k - 1, 2, y, x]. There may be none."""
    differences = () if observation.differences is None else observation.differences[:, number]
    return np.array([np.moveaxis(piece.cut_other(qu), -1, 0) for qu in differences])


def simulate_as_cut(patch: Patch, spectra: Spectra, seed: int, index: int, **options: Any) -> Sky:
    """A sky that went through the data's steps: `lmin` is applied to what the gaps leave of it.

    `lmax` is not, since it is so far from the longest modes that the order makes no difference.
    """
    if patch.periodic or not patch.experiment.lmin:
        return patch.simulate(spectra, seed, index, **options)
    unfiltered = replace(patch, experiment=replace(patch.experiment, lmin=0.0))
    sky = unfiltered.simulate(spectra, seed, index, **options)
    seen = (sky.q + 1j * sky.u)[patch.seen]
    on_grid = _own_resampler(patch).to_grid(seen)[_inside(patch.grid.shape)]
    return sky._replace(q=on_grid.real, u=on_grid.imag)


@lru_cache(maxsize=2)
def _own_resampler(patch: Patch) -> Resampler:
    points = np.argwhere(patch.seen).astype(np.float32) + _BORDER
    return Resampler(patch.grid.bordered(_BORDER), points, np.ones(len(points)), patch.experiment)


def _inside(shape: tuple[int, int]) -> tuple[slice, ...]:
    return tuple(slice(_BORDER, _BORDER + side) for side in shape)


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


def _places_on_map(geometry: Geometry, index: np.ndarray, tile: Tile) -> np.ndarray:
    """Each pixel's (row, column), counted on from the tile's. On HEALPix, its two angles."""
    if not isinstance(geometry, Healpix):
        rows, columns = np.divmod(index, geometry.shape[1])
        if np.ptp(columns) > geometry.shape[1] / 2 > np.count_nonzero(np.bincount(columns)):
            columns = (columns + geometry.shape[1] // 2) % geometry.shape[1]  # across the seam
        return np.stack([rows, columns], axis=-1)
    latitude, longitude = geometry.angles(index)
    middle = complex(*tile.axes[0, :2])
    return np.stack([latitude, np.angle(np.exp(1j * longitude) * middle.conjugate())], axis=-1)


def _steps(points: np.ndarray, places: np.ndarray) -> Steps:
    """How the points on a tile move, on average, with each of their places on the map."""
    steps, *_ = np.linalg.lstsq(places - places.mean(0), points - points.mean(0))
    (yy, yx), (xy, xx) = steps.tolist()
    return (yy, yx), (xy, xx)


def _with_pixel_window(observation: Observation, area: float) -> Experiment:
    """`area` is that of the map's own pixels, in working pixels."""
    side = round(math.sqrt(area) * observation.working_pixel, 3)
    return replace(observation.experiment, pixel_side=side if observation.pixel_window else 0.0)


def _offset(mean: np.ndarray) -> np.ndarray:
    """What a mean Q and U has beyond the CMB's. It would look like B at every edge."""
    return mean - mean.clip(-_LARGEST_OFFSET, _LARGEST_OFFSET)


def _sample(seen: np.ndarray) -> np.ndarray:
    """The numbers of evenly spread seen pixels, found without listing them all."""
    stride = -(-np.count_nonzero(seen) // _SAMPLED_PIXELS) | 1
    chunk = stride << 18
    starts = range(0, seen.size, chunk)
    return np.concatenate([at + np.flatnonzero(seen[at : at + chunk])[::stride] for at in starts])
