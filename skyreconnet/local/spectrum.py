"""The spectra of an image on the sky, measured or checked in a few windows of it."""

import math

import numpy as np
from threadpoolctl import threadpool_limits

from resunet_cmb.common.geometry import WcsImage, cosine_ramp
from resunet_cmb.common.workers import ordered_map
from skyreconnet import checks
from skyreconnet.local.depth import Depth
from skyreconnet.local.holes import Box, Hole, edges_of, overlap
from skyreconnet.local.sequence import fill_holes
from skyreconnet.local.torus import ImageSpectra
from skyreconnet.local.windows import SIDE, Window, boxes

_WINDOWS = 3
_WIDE_ENOUGH = math.radians(8)  # a narrower window cannot resolve the acoustic peaks
_WIDE_LEVEL = 2  # the wide window has cells of 4 × 4 pixels
_WIDE_BELOW = 0.7  # of its highest ℓ. It has far more modes than the narrow ones.
_CHECKED_BANDS = (1 / 64, 1 / 24, 1 / 6, 1 / 3, 2 / 3)  # their edges over the highest ℓ


def image_spectra(
    depth: Depth, holes: list[Hole], stated: ImageSpectra | None, *, sign_is_stated: bool
) -> ImageSpectra:
    """Return the `stated` spectra if the map agrees with them, or else its own.

    Holes leak so much E into B that BB cannot be read under their taper. So they are first filled
    with a sample of that rough estimate.
    """
    sky, image = depth.sky, depth.sky.geometry
    assert isinstance(image, WcsImage)
    narrow = boxes(depth, _WINDOWS)
    first = Window.of(depth, narrow[0], [])
    if sky.ivar is not None or depth.noise:
        checks.require_noise_within_map(first.maps, 1 / first.variance, first.pseudo.weights > 0)
    if len(sky.components) == 3 and not sign_is_stated:
        checks.require_true_convention(first.pseudo.transform, first.maps, first.pseudo.weights[1])
    if stated:
        _check(first, stated)
        return stated
    has_wide = SIDE * min(image.pixel_sides) < _WIDE_ENOUGH and min(image.shape) > 1.5 * SIDE
    windows = [(box, _WIDE_LEVEL) for box in boxes(depth, 1, _WIDE_LEVEL)] if has_wide else []
    windows += [(box, 0) for box in narrow]
    near = [
        hole
        for hole in holes
        if not hole.is_wide and any(overlap(edges_of(hole.box), box) for box, _ in windows)
    ]
    rough = first.estimate()
    fills = list(fill_holes(rough, depth, near, lambda n: [np.random.default_rng([0x5EED, n])]))

    def estimate(window: tuple[Box, int]) -> ImageSpectra:
        box, level = window
        return Window.of(depth, box, fills, level).estimate()

    with threadpool_limits(1, "blas"):
        found = list(ordered_map(estimate, windows, threads=True))
    wide = found.pop(0) if has_wide else None
    spectra = np.mean([one.at(rough.ell) for one in found], axis=0)
    if wide:
        share = cosine_ramp(3 * (1 - rough.ell / (_WIDE_BELOW * wide.ell[-1])))
        spectra += share * (wide.at(rough.ell) - spectra)
    return ImageSpectra(spectra, rough.ell, is_stated=False)


def _check(window: Window, stated: ImageSpectra) -> None:
    transform = window.pseudo.transform
    ell = np.arange(transform.lmax + 1)
    autos = np.diagonal(stated.at(ell * window.zoom)).T * window.zoom**2
    if stated.has_pixel_window:
        autos = autos * np.exp(-(ell**2) * np.mean(transform.areas) / 12)
    edges = np.array(_CHECKED_BANDS) * transform.lmax
    window.pseudo.require_agreement((autos + window.white) * window.gains**2, edges, window.zoom)
