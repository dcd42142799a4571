"""Choosing a few windows of an image, and measuring the power in each."""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from resunet_cmb.common.geometry import Flat, WcsImage, unit_vectors
from resunet_cmb.common.geometry.plane_waves import LARGEST_RADIUS, PlaneWaves
from resunet_cmb.common.geometry.tangent import angles_of, axes_at
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.gaussian.deconvolution import taper
from skyreconnet.gaussian.image_model import edge_taper
from skyreconnet.gaussian.sky_spectrum import PseudoSpectra, depth_weights, less_white
from skyreconnet.local.depth import Depth
from skyreconnet.local.holes import Box, Filled, binned, window_with_fills
from skyreconnet.local.torus import ImageSpectra
from skyreconnet.observed import fitted_trend

SIDE = 384  # cells of a window
_CANDIDATES_A_SIDE = 5
_WELL_SEEN = 0.7  # of the best candidate's share
_SHALLOWER = 2.0  # than the median candidate, beyond which one is not used
_SOFT = (1, 9, 9)  # cells over which a change of depth is spread
_TRUSTED_BAND = 0.9  # of the highest ℓ. Above, noise leaks in from beyond it.
_FINEST_ELL = 24_000  # the sky of finer pixels is magnified to this
_BLUR, _TAKEN_OUT = 7.0, 0.97  # a blur's deviation times the highest ℓ, and its share of T


def boxes(depth: Depth, count: int, level: int = 0) -> list[Box]:
    """Windows that are spread over the image, well seen, and not unusually shallow.

    Their cells are squares of pixels with a side of 2 to the `level`.
    """
    image = depth.sky.geometry
    assert isinstance(image, WcsImage)
    widest = int(LARGEST_RADIUS * math.sqrt(2) / max(image.pixel_sides))
    seen = np.min(depth.sky.seen, axis=0).reshape(image.shape)
    ranges = []
    for axis in (0, 1):
        first, last = np.flatnonzero(seen.any(axis=1 - axis))[[0, -1]] + [0, 1]
        side = min(SIDE << level, widest, last - first) >> level << level
        steps = min(math.ceil((last - first) / side), _CANDIDATES_A_SIDE)
        ranges.append(
            [slice(at, at + side) for at in np.linspace(first, last - side, steps, dtype=int)]
        )
    shares = [(seen[y, x].mean(), (y, x)) for y, x in product(*ranges)]
    best = max(share for share, _ in shares)
    if not best:
        raise ValueError("The seen pixels are too scattered to show a spectrum. Check the mask.")
    found = [box for share, box in shares if share >= _WELL_SEEN * best]
    if len(found) <= count:
        return found
    noise = np.array([depth.variance(_middle(box))[0].mean() for box in found])
    deep = np.flatnonzero(noise <= _SHALLOWER * np.median(noise))
    return [
        found[deep[at]]
        for at in np.unique(((np.arange(count) + 0.5) * len(deep) / count).astype(int))
    ]


class Window(NamedTuple):
    pseudo: PseudoSpectra  # of the maps times `gains`
    gains: np.ndarray  # on each field's amplitude, [fields, ℓ]
    maps: np.ndarray
    variance: np.ndarray  # of the noise
    zoom: float  # by which its sky is magnified
    smearing: float  # the variance along an axis of a pixel's place in its cell, in radians²

    @classmethod
    def of(cls, depth: Depth, box: Box, fills: list[Filled], level: int = 0) -> "Window":
        """T's long modes are weakened first, or any taper would spread them over its short ones."""
        image, side = depth.sky.geometry, 2**level
        assert isinstance(image, WcsImage)
        (maps,), seen = window_with_fills(depth.sky, box, fills)
        seen = binned(seen, level, np.all)
        plane, rows = Flat(seen.shape[1:]), (len(seen), -1)
        maps, seen = (binned(maps, level, np.mean) * seen).reshape(rows), seen.reshape(rows)
        variance = binned(depth.variance(box), level, np.mean).reshape(rows) / side**2
        maps[0] -= fitted_trend(plane, maps[0], seen[0]) * seen[0]
        weights = np.array(
            [taper(plane, own, 1.0) * edge_taper(plane, SIDE).ravel() for own in seen[:2]]
        )
        deep = ndimage.minimum_filter(
            depth_weights(variance, seen).reshape(-1, *plane.shape), _SOFT
        )
        weights *= ndimage.uniform_filter(deep, _SOFT).reshape(weights.shape)

        y, x = np.mgrid[box][:, ::side, ::side].reshape(2, -1)
        latitude, longitude = image.angles_at(y + (side - 1) / 2, x + (side - 1) / 2)
        index = y * image.shape[1] + x
        areas, limit = image.areas(index) * side**2, image.band_limit(index) / side
        used = np.isfinite(latitude + areas)  # a projection may have pixels that are off the sky
        vectors, zoom = unit_vectors(latitude[used], longitude[used]), max(limit / _FINEST_ELL, 1)
        axes = axes_at(*angles_of(vectors.mean(axis=1)))
        transform = PlaneWaves(axes, vectors, longitude[used], areas[used], int(limit / zoom), zoom)

        flattened, gains = maps.copy(), np.ones((len(maps), transform.lmax + 1))
        steps = np.linalg.norm(image.steps_at(y.mean(), x.mean()), axis=1)
        blur, smearing = _BLUR / limit / (side * steps), (side**2 - 1) * np.mean(steps**2) / 12
        closed = DiffusiveFill(plane, seen[0])(maps[0]).reshape(plane.shape)
        flattened[0] -= _TAKEN_OUT * ndimage.gaussian_filter(closed, blur).ravel()
        gains[0] -= _TAKEN_OUT * np.exp(-(np.linspace(0, _BLUR, transform.lmax + 1) ** 2) / 2)
        pseudo = PseudoSpectra(transform, flattened[:, used], weights[:, used])
        return cls(pseudo, gains, maps[:, used], variance[:, used], zoom, smearing)

    @property
    def white(self) -> np.ndarray:
        return self.pseudo.white_level(self.variance)

    def estimate(self) -> ImageSpectra:
        spectra = less_white(self.pseudo.estimate() / self.gains / self.gains[:, None], self.white)
        ell = np.arange(int(_TRUSTED_BAND * spectra.shape[-1]))
        kept = np.exp(-((ell * self.zoom) ** 2) * self.smearing) * self.zoom**2
        return ImageSpectra(spectra[..., ell] / kept, ell * self.zoom, is_stated=False)


def _middle(box: Box) -> Box:
    """At most a window's side of it."""
    y, x = (
        slice(s.start + (cut := max(s.stop - s.start - SIDE, 0) // 2), s.stop - cut) for s in box
    )
    return y, x
