"""The power of windowed maps in bands: piece by piece in the plane, and α's longest modes whole.

Modes longer than a piece carry most of what a map knows of birefringence, so for L below 100 the
pieces' α is gathered in spherical harmonics.
"""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import ducc0
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, sparse

from resunet_cmb.common import fourier
from resunet_cmb.common.flat_skies import DISTORTIONS, Stream, sky_rng
from resunet_cmb.common.geometry import Flat, cosine_ramp
from resunet_cmb.common.geometry.correlation import SCALAR, correlation, spectrum_of
from resunet_cmb.common.geometry.harmonics import degrees_and_orders, synthesis_at, transpose_at
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Estimate
from resunet_cmb.survey.pieces import Piece

_EDGES = (5, 10, 20, 35, 60, 100, 170, 250, 375, 500, 750, 1000, 1500, 2000, 3000)
_TAU_LMAX = 1500
_SPHERE_BELOW = 100
_HANDOVER = (60, 140)  # simulated α is drawn on the sphere below this, and on each piece above
_LEAKING_LMAX = 300  # shorter modes add nothing to the bands on the sphere
_SOFT_EDGE = 3.0  # pixels
_CELL = 4  # pixels on a side that share a place on the sphere
_LOWEST_FLAT_MODE = 60  # of κ and τ, which are measured on each piece alone


def long_share(ell: np.ndarray) -> np.ndarray:
    """The share of α's power at each ℓ that is drawn on the sphere."""
    low, high = _HANDOVER
    return cosine_ramp((high - ell) / (high - low))


class Bands(NamedTuple):
    field: np.ndarray
    l_min: np.ndarray
    l_max: np.ndarray
    sphere_lmax: int

    @classmethod
    def of(cls, footprints: Sequence["Footprint"]) -> "Bands":
        """Bands no narrower than the map resolves, from half its fundamental mode up."""
        area = sum(footprint.area for footprint in footprints)
        fundamental = 2 * math.pi / math.sqrt(area)
        top = footprints[0].patch.highest_mode
        edges = [edge for edge in _EDGES if 0.9 * fundamental < edge <= top]
        if not edges or edges[-1] <= _LOWEST_FLAT_MODE or edges[0] > _TAU_LMAX:
            raise ValueError(
                f"This map is too small for spectra. Its {area * math.degrees(1) ** 2:.2g} deg² "
                f"resolve modes from L = {fundamental:.0f}, and it measures them only to "
                f"{top:.0f}, which leaves no band. Use a larger map, or a higher `lmax`."
            )
        first = max(2, round(fundamental / 2))
        flat = [
            max(first, _LOWEST_FLAT_MODE),
            *(edge for edge in edges if edge > _LOWEST_FLAT_MODE),
        ]
        per_field = [first, *edges], flat, [edge for edge in flat if edge <= _TAU_LMAX]
        rows = [
            (n, *band) for n, e in zip(DISTORTIONS, per_field, strict=True) for band in pairwise(e)
        ]
        field, l_min, l_max = map(np.array, zip(*rows, strict=True))
        return cls(field, l_min, l_max, max(_SPHERE_BELOW, edges[0]) - 1)

    def edges(self, name: str) -> list[int]:
        own = self.field == name
        return [*self.l_min[own], self.l_max[own][-1]]

    @property
    def on_sphere(self) -> tuple[tuple[int, int], ...]:
        """The ranges of ℓ behind α's first bands. The lowest starts at 0."""
        ranges = pairwise([0, *self.edges("alpha")[1:]])
        return tuple((low, high) for low, high in ranges if high <= self.sphere_lmax + 1)

    def mean_of(self, spectra: Spectra) -> np.ndarray:
        """Σ (2ℓ + 1) C_ℓ / Σ (2ℓ + 1) over each band."""
        return np.array(
            [
                np.average(getattr(spectra, name)[low:high], weights=2 * ELL[low:high] + 1)
                for name, low, high in zip(*self[:3], strict=True)
            ]
        )


class Products(NamedTuple):
    """What several estimates of one sky add up to, over its pieces."""

    flat: np.ndarray  # [estimate, estimate, band]
    harmonics: np.ndarray  # [estimate + window, coefficient] of α
    gauges: np.ndarray  # [estimate, gauge]

    def plus(self, other: "Products | None") -> "Products":
        return self if other is None else Products(*map(np.add, self, other))

    def gram(self, bands: Bands) -> np.ndarray:
        """Each pair of estimates' cross power in each band."""
        gram = self.flat.copy()
        for band, modes in enumerate(self.long_alpha(bands)):
            gram[..., band] = modes @ modes.T
        return gram

    def long_alpha(self, bands: Bands) -> list[np.ndarray]:
        """The real modes of each band on the sphere, [estimate, mode], less the uniform α."""
        window, alm = self.harmonics[-1], self.harmonics[:-1]
        alm = alm - np.outer(alm[:, 0] / window[0], window)
        return [
            (alm.take(own, 1) * weight).view(float)
            for own, weight in _coefficients(bands.on_sphere, bands.sphere_lmax)
        ]


@lru_cache(maxsize=2)
def _coefficients(ranges: tuple[tuple[int, int], ...], lmax: int) -> list[tuple[np.ndarray, ...]]:
    """The places of each range's a_ℓm, and the factor by which they stand for -m too."""
    ell, m = degrees_and_orders(lmax)
    places = (np.flatnonzero((low <= ell) & (ell < high)) for low, high in ranges)
    return [(own, np.where(m[own] > 0, math.sqrt(2), 1)) for own in places]


@lru_cache(maxsize=6)
def _averaging(grid: Flat, edges: tuple[int, ...]) -> sparse.csr_array:
    """Takes products of the modes of `rfft2` to the mean C_ℓ of each band, [band, mode]."""
    band = np.digitize(grid.ell[grid.half], edges) - 1
    twice = np.broadcast_to(np.arange(band.shape[1]) % (grid.shape[1] / 2) > 0, band.shape)
    members = np.array([(band == own) * (1 + twice) for own in range(len(edges) - 1)])
    members = members.reshape(len(members), -1)
    return sparse.csr_array(
        members / members.sum(1, keepdims=True).clip(1) * grid.step**4 / grid.area
    )


class Footprint:
    """The part of the sky that one piece answers for. Equal ones can share a calibration."""

    def __init__(self, piece: Piece) -> None:
        self.patch, self.owned = piece.patch, piece.owned()
        self.area = float(np.sum(self.owned & self.patch.seen)) * self.patch.grid.step**2
        # For the gauges: a sharp cut would leak bright, long modes into faint, short ones.
        self.softly_owned = ndimage.gaussian_filter(self.owned.astype(np.float32), _SOFT_EDGE)
        cells = self.cell_sums(piece.directions())
        self.places = ducc0.healpix.vec2ang(cells.reshape(3, -1).T)  # of the cells
        self._place_digest = hashlib.sha256(self.places.tobytes()).hexdigest()

    def observed_by(self, experiment: Experiment) -> "Footprint":
        other = copy.copy(self)
        other.patch = replace(self.patch, experiment=experiment)
        return other

    @property
    def _digest(self) -> tuple[str, str]:
        return self.patch.digest, self._place_digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Footprint) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def long_modes(self, cl: np.ndarray, seed: int, number: int) -> np.ndarray:
        """This piece's part of one sphere of α, with the modes that the flat skies leave out."""
        ell, m = degrees_and_orders(_HANDOVER[1])
        parts = sky_rng(seed, Stream.LONG_MODES, number).standard_normal((2, len(ell)))
        white = np.where(m > 0, (parts[0] + 1j * parts[1]) / math.sqrt(2), parts[0])
        alm = white * np.sqrt(cl[ell] * long_share(ell))
        values = synthesis_at(alm, _HANDOVER[1], self.places)
        y, x = (np.arange(n) // _CELL for n in self.patch.grid.shape)
        return values.reshape(y[-1] + 1, x[-1] + 1)[np.ix_(y, x)].astype(np.float32)

    def products(self, estimates: list[Estimate], bands: Bands, gauges: ArrayLike = 0) -> Products:
        """The spectra of several estimates of one sky, less the mean of each under the window."""
        grid, weight = self.patch.grid, estimates[0].window * self.owned
        maps = [{k: m * self.owned for k, m in found.on_patch().items()} for found in estimates]
        flat = []
        for name in DISTORTIONS:
            stack = np.array([found[name] for found in maps])
            stack -= stack.sum((1, 2), keepdims=True) / max(weight.sum(), 1e-6) * weight
            modes = fourier.rfft2(stack).reshape(len(stack), -1).T
            pairs = (modes[:, :, None] * modes[:, None].conj()).real.reshape(len(modes), -1)
            means = _averaging(grid, tuple(bands.edges(name))) @ pairs
            flat.append(means.T.reshape(len(stack), len(stack), -1))
        long_modes = [
            self._harmonics(m, bands.sphere_lmax) for m in (*(f["alpha"] for f in maps), weight)
        ]
        return Products(np.concatenate(flat, -1), np.array(long_modes), np.array(gauges))

    def _harmonics(self, maps: np.ndarray, lmax: int) -> np.ndarray:
        return transpose_at(self.cell_sums(maps).ravel(), lmax, self.places)

    @staticmethod
    def cell_sums(maps: np.ndarray) -> np.ndarray:
        for axis in (-2, -1):
            maps = np.add.reduceat(maps, np.arange(0, maps.shape[axis], _CELL), axis)
        return maps


def expected_long_power(
    cl: np.ndarray, footprints: Sequence[Footprint], windows: Sequence[np.ndarray], bands: Bands
) -> np.ndarray:
    """The mean of `gram` in the bands on the sphere, for a field with this spectrum.

    With w the window, ξ the correlation function, and K that of a band's own ℓ, it is

        Σ_ij w_i w_j K_ij (ξ_ij - 2 m_i + <m>),      m_i = Σ_j ξ_ij w_j / Σ w,

    where the terms in m take out the field's mean under the window.
    """
    pairs = zip(footprints, windows, strict=True)
    weight = np.concatenate([f.cell_sums(window * f.owned).ravel() for f, window in pairs])
    places, cl = np.concatenate([f.places for f in footprints]), cl[: _LEAKING_LMAX + 1]
    lmax = _LEAKING_LMAX + bands.sphere_lmax
    ell, m = degrees_and_orders(lmax)
    window = transpose_at(weight, lmax, places)
    means = synthesis_at(window * np.pad(cl, (0, bands.sphere_lmax))[ell], lmax, places)
    means /= weight.sum()
    of_means = transpose_at(weight * (np.average(means, weights=weight) - 2 * means), lmax, places)
    overlap, from_means = (
        np.bincount(ell, (alm * window.conj()).real * np.where(m > 0, 2, 1))
        for alm in (window, of_means)
    )
    theta, quadrature = ducc0.misc.GL_thetas(lmax + 1), ducc0.misc.GL_weights(lmax + 1, 1)
    pair_density = correlation(overlap / (2 * np.arange(lmax + 1) + 1), theta, SCALAR)
    weighted = correlation(cl, theta, SCALAR) * pair_density * quadrature
    power = spectrum_of(weighted, theta, SCALAR, lmax) * (2 * np.arange(lmax + 1) + 1) + from_means
    return np.array([power[low:high].sum() for low, high in bands.on_sphere])
