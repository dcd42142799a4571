"""An observation as flat patches on the networks' pixels: itself if it is one, or else tiles."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import ndimage

from resunet_cmb.common.directional import Steps
from resunet_cmb.common.flat_skies import AnySky
from resunet_cmb.common.geometry import ARCMIN, Flat, Geometry, Healpix, filter_maps, unit_vectors
from resunet_cmb.common.geometry.tangent import from_plane, spin_onto_plane
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.notices import note
from resunet_cmb.common.operators import remap
from resunet_cmb.common.resolution import PIXELS, working_pixel
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Estimate, Patch
from resunet_cmb.estimators.temperature.theory import LOWEST_MODE
from resunet_cmb.survey.observation import LEAST_OCTAVE, Observation
from resunet_cmb.survey.resampling import Resampler
from resunet_cmb.survey.tiling import Tile, cover

CHECKED_MAPS = 4  # of a batch, which are cut twice: to be described, and to be reconstructed
_LARGEST_WHOLE = 512  # pixels on a side
_MOST_OVERSAMPLED = 2  # the working pixel over the side of those that such a map keeps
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


def lay_out(observation: Observation) -> list[Callable[[], Piece]]:
    """Return what makes each piece, so that only those in use take memory."""
    geometry, experiment = observation.sky.geometry, observation.experiment
    # A filter needs the gaps and the border filled first, which a tile's resampling does.
    wraps = (
        observation.periodic and experiment.lmax >= _LOWEST_BAND_LIMIT and observation.seen.all()
    )
    if max(geometry.shape) <= _LARGEST_WHOLE and (wraps or not experiment.is_band_limited):
        for pixel in _pixels_to_keep(observation):
            if orientation := geometry.orientation(pixel):
                return [partial(Whole, observation, pixel, *orientation)]
    sample = _sample(observation.seen)
    sampled = geometry.band_limit(sample)
    used = _as_used(observation)
    working = Flat(pixel=working_pixel(*used, sampled=sampled, within=observation.pixel_range))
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
        _on_pixels(observation, own, side, round(lmax), sample, areas) for own in _maps(observation)
    ]
    return [
        partial(Projected, observation, tile, working.pixel, observed, working.nyquist / sampled)
        for tile in cover(geometry, sample, working.pixel)
    ]


class _Map(NamedTuple):
    """How Q and U were observed, or how T was."""

    experiment: Experiment
    seen: np.ndarray
    ivar: np.ndarray | None
    typical_depth: float = 1.0  # the median of `ivar`, for the area of a working pixel


def _maps(observation: Observation) -> list[_Map]:
    found = [_Map(observation.experiment, observation.seen, observation.ivar)]
    if of_t := observation.temperature:
        ivar = observation.ivar if of_t.sky.ivar is None else of_t.sky.ivar[0]
        found.append(_Map(of_t.experiment, of_t.sky.seen[0], ivar))
    return found


def _on_pixels(
    observation: Observation,
    own: _Map,
    side: float,
    lmax: int,
    sample: np.ndarray,
    areas: np.ndarray,
) -> _Map:
    """For pixels of `side` arcmin that reach `lmax`, a `sample` of which has these `areas`."""
    own = own._replace(experiment=replace(_windowed(observation, own.experiment, side), lmax=lmax))
    if own.ivar is None:
        return own
    depth = own.ivar[sample] / areas
    return own._replace(typical_depth=np.nanmedian(depth[depth > 0]))


def _as_used(observation: Observation) -> list[Experiment]:
    of_t = observation.temperature
    cut = [replace(of_t.experiment, lmax=min(of_t.experiment.lmax, of_t.lmax))] if of_t else []
    return [observation.experiment, *cut]


def _pixels_to_keep(observation: Observation) -> list[float]:
    """Those on which a small, flat map is not worth resampling."""
    unlimited = (replace(one, lmax=math.inf) for one in _as_used(observation))
    coarsest = working_pixel(*unlimited, within=observation.pixel_range)
    finest = max(observation.pixel_range[0], coarsest / _MOST_OVERSAMPLED)
    return [pixel for pixel in PIXELS if finest <= pixel <= coarsest]


class Whole:
    """A small flat map that already has the networks' pixels, and needs at most mirroring."""

    def __init__(
        self, observation: Observation, pixel: float, y_step: int, x_step: int, sign: float
    ) -> None:
        self._observation, self._sign = observation, np.float32(sign)
        self._mirror = np.s_[::y_step, ::x_step]
        shape, step, patches = observation.sky.geometry.shape, pixel * ARCMIN, []
        for experiment, seen, ivar, _ in _maps(observation):
            depth = seen.astype(np.float32)
            if ivar is not None:
                depth = depth * ivar / np.median(ivar[seen])
            depth = np.where(depth > SHALLOWEST, depth, 0).reshape(shape)[self._mirror]
            experiment = _windowed(observation, experiment, pixel)
            if experiment.is_directional:
                experiment = experiment.along(((y_step * step, 0), (0, x_step * step)))
            patches.append(levelled_patch(experiment, depth, pixel, observation.periodic))
        self.patch = _joined(*patches)

    def cut(self, number: int) -> np.ndarray:
        qu, of_t = (
            self.cut_other(self._observation.sky.values[number]),
            self._observation.temperature,
        )
        if of_t is None:
            return qu
        t = of_t.sky.values[number, 0].reshape(self.patch.grid.shape)
        if of_t.experiment.is_band_limited:
            t = filter_maps(t, of_t.experiment.band(self.patch.grid.ell))
        return np.dstack([qu, t[self._mirror]])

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
        self, observation: Observation, tile: Tile, pixel: float, maps: list[_Map], spacing: float
    ) -> None:
        """`spacing` is the side of the map's pixels over that of the tile's, which is `pixel`."""
        self._observation, self._tile, geometry = observation, tile, observation.sky.geometry
        grid, (experiment, _, ivar, typical_depth) = Flat(tile.shape, pixel), maps[0]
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
        if ivar is not None:
            variance = typical_depth * areas / ivar[index]
            used &= variance < 1 / SHALLOWEST
            variance = variance[used]
        self._index, self._points = index[used], points[used].astype(np.float32)
        self._on_tile = np.flatnonzero((from_middle[used] < reach - _BORDER / 2).all(1))
        spin = spin_onto_plane(tile.axes, vectors[:, used], longitude[used])
        self._spin = (geometry.basis_sign * spin).astype(np.complex64)
        if not used.any():
            self.patch = levelled_patch(experiment, np.zeros(tile.shape), pixel, periodic=False)
            return
        inside, stretched = self._points + _BORDER, (areas * scale**2)[used]
        self._resampler = Resampler(grid.bordered(_BORDER), inside, stretched, experiment, spacing)
        depths = [self._resampler.depth(variance)]
        if len(maps) > 1:
            depths.append(self._sample_temperature(maps[1], areas[used], ivar, depths[0]))
        experiments = [one.experiment for one in maps]
        if experiment.is_directional:
            steps = _steps(self._points * grid.step, _places_on_map(geometry, self._index, tile))
            experiments = [one.along(steps) for one in experiments]
        pairs = zip(experiments, depths, strict=True)
        self.patch = _joined(
            *(levelled_patch(one, d[self._inside], pixel, False) for one, d in pairs)
        )

    def _sample_temperature(
        self, own: _Map, areas: np.ndarray, other_ivar: np.ndarray | None, other_depth: np.ndarray
    ) -> np.ndarray:
        """Choose T's points among those of Q and U, and return its depth."""
        shared, seen = self._resampler, own.seen[self._index]
        self._t_index = self._index[seen]
        if seen.all():
            self._t_resampler = shared.for_experiment(own.experiment)
            if own.ivar is other_ivar:
                return other_depth
        elif seen.any():
            chosen = shared.points[seen], shared.areas[seen]
            self._t_resampler = Resampler(shared.grid, *chosen, own.experiment, shared.spacing)
        else:
            return 0 * other_depth
        if own.ivar is None:
            return self._t_resampler.depth(None)
        return self._t_resampler.depth(own.typical_depth * areas[seen] / own.ivar[self._t_index])

    def cut(self, number: int) -> np.ndarray:
        if number in self._cuts:
            return self._cuts[number]
        cut = self.cut_other(self._observation.sky.values[number])
        if of_t := self._observation.temperature:
            cut = np.dstack(
                [cut, self._cut_temperature(of_t.sky.values[number, 0], of_t.experiment)]
            )
        if number < CHECKED_MAPS:
            self._cuts[number] = cut
        return cut

    def _cut_temperature(self, t: np.ndarray, experiment: Experiment) -> np.ndarray:
        if not self._t_index.size:
            return np.zeros(self._tile.shape, np.float32)
        resampler, t = self._t_resampler, t.take(self._t_index)
        # A dipole's slope would make the fit ring at every edge.
        centred = resampler.points - resampler.points.mean(0, float)
        t = t - t.mean(dtype=float)
        t -= centred @ np.linalg.lstsq(centred.T @ centred, centred.T @ t)[0]
        y, x = (
            np.indices(resampler.grid.shape)
            - _BORDER
            - (np.array(self._tile.shape)[:, None, None] - 1) / 2
        )
        stretch = (y * y + x * x) / (2 * self._tile.radius) ** 2
        on_grid = resampler.to_grid(t.astype(np.float32)).real
        return _unstretched(on_grid, stretch, experiment, resampler.grid)[self._inside]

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


def simulate_as_cut(
    patch: Patch, spectra: Spectra, seed: int, index: int, **options: Any
) -> AnySky:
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


def _joined(polarization: Patch, temperature: Patch | None = None) -> Patch:
    return replace(polarization, temperature=temperature)


def _windowed(observation: Observation, experiment: Experiment, side: float) -> Experiment:
    """`side` is that of the map's own pixels, in arcmin."""
    return replace(experiment, pixel_side=round(side, 3) if observation.pixel_window else 0.0)


def _unstretched(
    t: np.ndarray, stretch: np.ndarray, experiment: Experiment, grid: Flat
) -> np.ndarray:
    """Lengths grow by 1 + ε towards a tile's rim, which T's estimator would take for κ.

    That changes the local spectrum by ε d ln ℓ²C / d ln ℓ, and so much is taken out again.
    """
    total = Spectra.of().tt_lensed * experiment.transfer(ELL) ** 2 + experiment.noise_power(ELL)
    slope = (2 + ELL * np.gradient(np.log(total + 1e-30))) * (ELL > LOWEST_MODE)
    return t - stretch.astype(np.float32) * filter_maps(t, grid.on_modes(slope / 2))


def _offset(mean: np.ndarray) -> np.ndarray:
    """What a mean Q and U has beyond the CMB's. It would look like B at every edge."""
    return mean - mean.clip(-_LARGEST_OFFSET, _LARGEST_OFFSET)


def _sample(seen: np.ndarray) -> np.ndarray:
    """The numbers of evenly spread seen pixels, found without listing them all."""
    stride = -(-np.count_nonzero(seen) // _SAMPLED_PIXELS) | 1
    chunk = stride << 18
    starts = range(0, seen.size, chunk)
    return np.concatenate([at + np.flatnonzero(seen[at : at + chunk])[::stride] for at in starts])
