"""FITS images with sky coordinates, as ACT and the Simons Observatory publish them."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from resunet_cmb.common.healpix_files import open_fits
from resunet_cmb.common.outputs import PathLike

_ALIGNMENT = 0.02  # pixels


@dataclass(frozen=True)
class Image:
    planes: np.ndarray  # [plane, y, x], as the file holds them
    wcs: Any  # None if the header gives no sky coordinates
    unit: str  # "" if it states none
    convention: str  # "COSMO", "IAU", or "" if it states none


def read_image(path: PathLike) -> Image:
    """Read the planes of a file's first image, or the extensions named Q and U if it has them."""
    from astropy.wcs import WCS, FITSFixedWarning

    with open_fits(path) as hdus:
        images = [hdu for hdu in hdus if hdu.is_image and len(hdu.shape) >= 2]
        if not images:
            raise ValueError(f"{path} holds neither an image nor a HEALPix table.")
        named = [hdu for letter in "QU" for hdu in images if hdu.name.upper() == letter]
        chosen = named if len(named) == 2 else images[:1]
        header = chosen[0].header
        planes = np.array([hdu.data for hdu in chosen], np.float32).reshape(
            -1, *chosen[0].shape[-2:]
        )
        stated = {
            key: str(header.get(key, hdus[0].header.get(key, ""))).strip()
            for key in ("BUNIT", "POLCCONV", "POLCONV")
        }
    convention = (stated["POLCCONV"] or stated["POLCONV"]).upper()
    if convention not in ("", "COSMO", "IAU"):
        raise ValueError(f"{path} has POLCCONV = {convention}. Set it to COSMO or IAU.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FITSFixedWarning)
        wcs = WCS(header, naxis=2)
    return Image(planes, wcs if wcs.has_celestial else None, stated["BUNIT"], convention)


def matching_pixels(
    maps: np.ndarray, wcs: Any, shape: tuple[int, ...], wanted: Any, name: str
) -> np.ndarray:
    """Return the part of `maps` on the pixels of `shape` and `wanted`, mirrored to match."""
    maps = np.asarray(maps)
    if maps.shape[-2:] == shape and wcs.wcs.compare(wanted.wcs, cmp=1, tolerance=1e-9):
        return maps
    y, x = np.array([[0.25, 0.25, 0.75], [0.25, 0.75, 0.25]]) * np.array(shape)[:, None] // 1
    own_x, own_y = wcs.all_world2pix(*wanted.all_pix2world(x, y, 0), 0)
    indices = []
    for here, there, size, held in zip((y, x), (own_y, own_x), shape, maps.shape[-2:], strict=True):
        step = 1 if there[here.argmax()] > there[here.argmin()] else -1
        start = np.round(np.nan_to_num(there[0] - step * here[0]))
        index = (start + step * np.arange(size)).astype(int)
        aligned = np.all(abs(start + step * here - there) < _ALIGNMENT)
        if (
            not aligned
            or index.min() < 0
            or index.max() >= held
            or list(wcs.wcs.ctype) != list(wanted.wcs.ctype)
        ):
            raise ValueError(
                f"{name} is not on the same pixels as the map. Reproject it onto them."
            )
        indices.append(index)
    return maps[..., indices[0][:, None], indices[1]]
