"""The piece of any map that is resampled onto one tile."""

import math
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import ndimage

from resunet_cmb.common.directional import Steps
from resunet_cmb.common.flat_skies import AnySky
from resunet_cmb.common.geometry import Flat, Geometry, Healpix, filter_maps, unit_vectors
from resunet_cmb.common.geometry.tangent import from_plane, spin_onto_plane
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.operators import remap
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Estimate, Patch
from resunet_cmb.estimators.temperature.theory import LOWEST_MODE
from resunet_cmb.survey.observation import Observation
from resunet_cmb.survey.pieces import (
    CHECKED_MAPS,
    SHALLOWEST,
    Observed,
    Pasted,
    joined,
    levelled_patch,
    offset_of,
)
from resunet_cmb.survey.resampling import Resampler
from resunet_cmb.survey.tiling import Tile

_BORDER = 16  # pixels about a tile, so that the fit to its pixels does not wrap around


class Projected:
    def __init__(
        self,
        observation: Observation,
        tile: Tile,
        pixel: float,
        maps: list[Observed],
        spacing: float,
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
        self.patch = joined(
            *(levelled_patch(one, d[self._inside], pixel, False) for one, d in pairs)
        )

    def _sample_temperature(
        self,
        own: Observed,
        areas: np.ndarray,
        other_ivar: np.ndarray | None,
        other_depth: np.ndarray,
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
        middle = _BORDER + (np.array(self._tile.shape)[:, None, None] - 1) / 2
        stretch = (
            np.sum((np.indices(resampler.grid.shape) - middle) ** 2, 0)
            / (2 * self._tile.radius) ** 2
        )
        on_grid = resampler.to_grid(t.astype(np.float32)).real
        return _unstretched(on_grid, stretch, experiment, resampler.grid)[self._inside]

    def cut_other(self, qu: np.ndarray) -> np.ndarray:
        qu = qu.take(self._index, axis=1)
        q, u = qu - offset_of(qu.mean(axis=1, keepdims=True))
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


def _unstretched(
    t: np.ndarray, stretch: np.ndarray, experiment: Experiment, grid: Flat
) -> np.ndarray:
    """Lengths grow by 1 + ε towards a tile's rim, which T's estimator would take for κ.

    That changes the local spectrum by ε d ln ℓ²C / d ln ℓ, and so much is taken out again.
    """
    total = Spectra.of().tt_lensed * experiment.transfer(ELL) ** 2 + experiment.noise_power(ELL)
    slope = (2 + ELL * np.gradient(np.log(total + 1e-30))) * (ELL > LOWEST_MODE)
    return t - stretch.astype(np.float32) * filter_maps(t, grid.on_modes(slope / 2))
