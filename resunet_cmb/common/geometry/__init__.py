"""Where a map's pixels are: on a flat grid, on an image with sky coordinates, or on HEALPix.

Inside the package a map of any kind is a 1-D array of `size` pixels. Every geometry has

    shape, size            of one map as users hold it
    angles(index)          latitude and longitude, in radians
    areas(index)           in steradians
    near(centre, distance) the pixels about a unit vector
    band_limit(index)      the highest ℓ that the pixels sample
    gather(values, source) another map's values on these pixels: the one test of "same pixels"

A `Lattice` also knows each pixel's neighbours, which is what inpainting needs.
"""

from resunet_cmb.common.geometry.flat import (
    ARCMIN,
    PAPER_PIXEL,
    Flat,
    cosine_ramp,
    cosine_taper,
    eb_to_qu,
    filter_maps,
    qu_to_eb,
)
from resunet_cmb.common.geometry.healpix import Healpix, nside_of
from resunet_cmb.common.geometry.image import WcsImage, unit_vectors

__all__ = [
    "ARCMIN",
    "PAPER_PIXEL",
    "Flat",
    "Geometry",
    "Healpix",
    "Lattice",
    "WcsImage",
    "cosine_ramp",
    "cosine_taper",
    "eb_to_qu",
    "filter_maps",
    "is_survey_image",
    "lattice_of",
    "nside_of",
    "qu_to_eb",
    "unit_vectors",
]

Geometry = Flat | WcsImage | Healpix
Lattice = Flat | Healpix

_WIDEST_SURVEY_PIXEL = 20 * ARCMIN


def is_survey_image(geometry: Geometry) -> bool:
    """Whether it has sky coordinates, and pixels so fine that the sky is flat over many of them."""
    on_sky = isinstance(geometry, WcsImage) and geometry.wcs.has_celestial
    return on_sky and max(geometry.pixel_sides) <= _WIDEST_SURVEY_PIXEL  # type: ignore[union-attr]


def lattice_of(shape: tuple[int, ...]) -> Lattice:
    """Return the pixels of one bare map of this shape: [npix] or [y, x]."""
    if len(shape) == 2:
        return Flat((shape[0], shape[1]))
    if len(shape) != 1 or not nside_of(shape[0]):
        raise ValueError(
            f"An array of shape {shape} is neither a HEALPix map, which has 12 Nside² pixels, "
            "nor a 2-D image."
        )
    return Healpix(nside_of(shape[0]))
