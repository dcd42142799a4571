"""The power of windowed maps in bands: piece by piece in the plane, and the longest modes whole.

Modes longer than a piece carry most of what a map knows of birefringence, so for L below 100 the
pieces' α is gathered in spherical harmonics. So is κ, on large maps with temperature.
"""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import ducc0
import numpy as np
from scipy import ndimage
from scipy.interpolate import RectBivariateSpline

from resunet_cmb.common import fourier
from resunet_cmb.common.flat_skies import DISTORTIONS, Stream, sky_rng
from resunet_cmb.common.geometry import cosine_ramp
from resunet_cmb.common.geometry.harmonics import degrees_and_orders, synthesis_at, transpose_at
from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.theory import ELL
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.spectra.bands import Bands, Ranges, averaging
from resunet_cmb.survey.pieces import Piece
from resunet_cmb.survey.texture import Texture

_HANDOVER = (60, 140)  # simulated modes are drawn on the sphere below this, and on each piece above
_SOFT_EDGE = 3.0  # pixels
_CELL = 4  # pixels on a side that share a place on the sphere


def long_share(ell: np.ndarray) -> np.ndarray:
    """The share of the power at each ℓ that is drawn on the sphere."""
    low, high = _HANDOVER
    return cosine_ramp((high - ell) / (high - low))


class Readout(NamedTuple):
    """What is taken of one sky on one piece."""

    fields: dict[str, np.ndarray]  # window × α, κ and τ
    window: np.ndarray
    gauges: np.ndarray
    null_sums: np.ndarray

    def showing(self, fields: dict[str, np.ndarray]) -> "Readout":
        """Known fields, under the same window."""
        windowed = {name: maps * self.window for name, maps in fields.items()}
        return Readout(windowed, self.window, 0 * self.gauges, 0 * self.null_sums)


class Products(NamedTuple):
    """What several estimates of one sky add up to, over its pieces."""

    flat: np.ndarray  # [estimate, estimate, band]
    harmonics: np.ndarray  # [estimate of α + any of κ + window, coefficient]
    gauges: np.ndarray  # [estimate, gauge]
    null_sums: np.ndarray  # [estimate, test, band]
    splits: np.ndarray  # [difference, sum]

    def plus(self, other: "Products | None") -> "Products":
        return self if other is None else Products(*map(np.add, self, other))

    def gram(self, bands: Bands) -> np.ndarray:
        """Each pair of estimates' cross power in each band."""
        gram = self.flat.copy()
        for band, modes in zip(
            np.flatnonzero(bands.on_sphere), self.long_modes(bands), strict=True
        ):
            gram[..., band] = modes @ modes.T
        return gram

    def long_modes(self, bands: Bands) -> list[np.ndarray]:
        """The real modes of each band on the sphere, [estimate, mode], less the uniform part."""
        window, alm = self.harmonics[-1], self.harmonics[:-1].astype(complex)
        alm -= np.outer(alm[:, 0] / window[0], window)
        of_field = dict(
            zip(DISTORTIONS, alm.reshape(-1, len(self.flat), len(window)), strict=False)
        )
        places = _coefficients(bands.sphere_ranges, bands.sphere_lmax)
        return [
            (of_field[name].take(own, 1) * weight).view(float)
            for name, (own, weight) in zip(bands.field[bands.on_sphere], places, strict=True)
        ]


@lru_cache(maxsize=2)
def _coefficients(ranges: Ranges, lmax: int) -> list[tuple[np.ndarray, ...]]:
    """The places of each range's a_ℓm, and the factor by which they stand for -m too."""
    ell, m = degrees_and_orders(lmax)
    places = (np.flatnonzero((low <= ell) & (ell < high)) for low, high in ranges)
    return [(own, np.where(m[own] > 0, math.sqrt(2), 1)) for own in places]


@dataclass(frozen=True, eq=False)
class Footprint:
    """The part of the sky that one piece answers for. Equal ones can share a calibration."""

    place: int  # in the mosaic
    patch: Patch  # which the estimator's filters follow
    drawn: Patch  # of the simulated skies: the same, but for an excess that the user's maps hold
    owned: np.ndarray
    places: np.ndarray  # on the sphere, of each cell
    texture: Texture | None = None  # of the noise, if splits gave it

    @classmethod
    def of(cls, piece: Piece, place: int, within: np.ndarray | bool = True) -> "Footprint":
        cells = cls.cell_sums(piece.directions()).reshape(3, -1).T
        return cls(
            place, piece.patch, piece.patch, piece.owned() & within, ducc0.healpix.vec2ang(cells)
        )

    def drawing(self, excess: Curve | None) -> "Footprint":
        experiment = replace(self.patch.experiment, excess=excess)
        return replace(self, drawn=replace(self.patch, experiment=experiment))

    @property
    def pixels(self) -> int:
        return int(np.count_nonzero(self.owned & self.patch.seen))

    @property
    def area(self) -> float:
        return self.pixels * self.patch.grid.step**2

    @cached_property
    def softly_owned(self) -> np.ndarray:
        """For the gauges: a sharp cut would leak bright, long modes into faint, short ones."""
        return ndimage.gaussian_filter(self.owned.astype(np.float32), _SOFT_EDGE)

    @cached_property
    def _digest(self) -> tuple[str, ...]:
        where = hashlib.sha256(self.places.tobytes() + self.owned.tobytes()).hexdigest()
        return (
            self.patch.digest,
            self.drawn.digest,
            where,
            self.texture.digest if self.texture else "",
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Footprint) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def long_modes(self, cl: np.ndarray, seed: int, number: int) -> np.ndarray:
        """This piece's part of one sphere of α, with the modes that the flat skies leave out."""
        values = self._on_cells(cl, sky_rng(seed, Stream.LONG_MODES, number))
        y, x = (np.arange(n) // _CELL for n in self.patch.grid.shape)
        return values[np.ix_(y, x)].astype(np.float32)

    def long_lensing(self, cl: np.ndarray, seed: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The same of κ = -∇²φ / 2, and its deflection ∇φ in pixels, [(y, x), y, x]."""
        grid = self.patch.grid
        potential = 4 * cl / np.maximum(ELL * (ELL + 1), 1) ** 2 / grid.step**4
        values = self._on_cells(potential, sky_rng(seed, Stream.LONG_LENSING, number))
        y, x = (np.arange(n) for n in grid.shape)
        middles = (np.bincount(at // _CELL, at) / np.bincount(at // _CELL) for at in (y, x))
        phi = RectBivariateSpline(*middles, values, [0, y[-1], 0, x[-1]], kx=5, ky=5)
        kappa = -(phi(y, x, 2, 0) + phi(y, x, 0, 2)) / 2
        return kappa.astype(np.float32), np.array([phi(y, x, 1, 0), phi(y, x, 0, 1)], np.float32)

    def _on_cells(self, cl: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        ell, m = degrees_and_orders(_HANDOVER[1])
        parts = rng.standard_normal((2, len(ell)))
        white = np.where(m > 0, (parts[0] + 1j * parts[1]) / math.sqrt(2), parts[0])
        values = synthesis_at(white * np.sqrt(cl[ell] * long_share(ell)), _HANDOVER[1], self.places)
        return values.reshape(math.ceil(self.patch.grid.shape[0] / _CELL), -1)

    def modes(self, maps: np.ndarray, window: np.ndarray) -> np.ndarray:
        """The `rfft2` of windowed maps where they are owned, less their means under the window."""
        maps, weight = maps * self.owned, window * self.owned
        return fourier.rfft2(
            maps - maps.sum((1, 2), keepdims=True) / max(weight.sum(), 1e-6) * weight
        )

    def products(self, found: list[Readout], bands: Bands, splits: np.ndarray) -> Products:
        """The spectra of several estimates of one sky."""
        window, flat = found[0].window, np.empty((len(found), len(found), len(bands.field)))
        for name in DISTORTIONS:
            own = bands.field == name
            stack = np.array([readout.fields[name] for readout in found])
            modes = self.modes(stack, window).reshape(len(stack), -1)
            weights = averaging(self.patch.grid, bands.ranges(own))
            for band, row in zip(np.flatnonzero(own), weights, strict=True):
                parts = (modes.take(row.indices, 1) * np.sqrt(row.data)).view(float)
                flat[..., band] = parts @ parts.T
        names = ("alpha", "kappa") if bands.has_long_kappa else ("alpha",)
        whole = (*(readout.fields[name] for name in names for readout in found), window)
        long_modes = [self._harmonics(maps * self.owned, bands.sphere_lmax) for maps in whole]
        return Products(
            flat,
            np.array(long_modes, np.complex64),
            np.array([readout.gauges for readout in found]),
            np.array([readout.null_sums for readout in found]),
            splits,
        )

    def _harmonics(self, maps: np.ndarray, lmax: int) -> np.ndarray:
        return transpose_at(self.cell_sums(maps).ravel(), lmax, self.places)

    @staticmethod
    def cell_sums(maps: np.ndarray) -> np.ndarray:
        for axis in (-2, -1):
            maps = np.add.reduceat(maps, np.arange(0, maps.shape[axis], _CELL), axis)
        return maps
