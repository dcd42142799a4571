"""Reading Q and U with their mask from FITS files, and writing the results on the same pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common import healpix_files
from resunet_cmb.common.healpix_files import HealpixMap, is_gap, is_healpix_file
from resunet_cmb.common.image_files import Image, read_image
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.units import microkelvin_per
from resunet_cmb.reconstruction import Reconstruction

PLANES = {"alpha": "rad", "kappa": "", "tau": "", "e": "uK", "b": "uK", "window": ""}
FORMAT_VERSION = 1
_CREDIBLE_DEVIATION = (1.0, 200.0)  # µK in a pixel. The units lie further apart than these.


@dataclass(frozen=True)
class MapFile:
    """Q and U as `reconstruct` takes them, in the COSMO convention and the file's own unit."""

    q: np.ndarray
    u: np.ndarray
    unit: str
    healpix: HealpixMap | None = None  # how the file held them, without the values

    def read_weights(self, path: PathLike, name: str) -> np.ndarray:
        """Read a mask or an inverse variance. Of one for each of I, Q and U, take that of Q."""
        if is_healpix_file(path) != (self.healpix is not None):
            raise ValueError(f"The {name} {path} and the map must both be HEALPix, or both images.")
        if self.healpix is None:
            image = read_image(path)
            return _located(image.planes[int(len(image.planes) == 3)], image)
        weights = healpix_files.read_map(path, signed=False)
        healpix_files.require_same_frame(self.healpix, weights, name)
        values = np.nan_to_num(weights.values[int(len(weights.values) == 3)])
        nside = math.isqrt(self.q.size // 12)
        if name == "mask":
            return healpix_files.seen_pixels(healpix_files.check_mask(values), nside)
        return healpix_files.regrade(values, nside)

    def write(self, path: PathLike, maps: Reconstruction, notes: dict[str, Any]) -> None:
        """A field that the estimator lacks is written as NaN, or UNSEEN."""
        planes = np.empty((len(PLANES), *self.q.shape), np.float32)
        for plane, name in zip(planes, PLANES, strict=True):
            plane[...] = np.nan if getattr(maps, name) is None else getattr(maps, name)
        cards = {
            "FORMAT": (FORMAT_VERSION, "version of this layout"),
            "POLCCONV": "COSMO",
            "ALPHADEF": "Q + iU -> exp(2i alpha) (Q + iU), COSMO convention",
            **{
                f"PLANE{i}": f"{name} [{unit}]" if unit else name
                for i, (name, unit) in enumerate(PLANES.items(), 1)
            },
            **notes,
        }
        if math.isfinite(maps.rotation_error):
            cards["ROTATION"] = (maps.rotation, "[rad] uniform angle, included in alpha")
            cards["ROTERROR"] = (maps.rotation_error, "[rad]")
        if maps.b_transfer:
            pairs = zip(maps.b_transfer.ell, maps.b_transfer.values, strict=True)
            for i, (ell, value) in enumerate(pairs, 1):
                cards[f"BTRANS{i}"] = (
                    round(value, 4),
                    f"transfer at l = {ell:.0f}, divided out of b",
                )
        if self.healpix is not None:
            names, units = tuple(name.upper() for name in PLANES), tuple(PLANES.values())
            columns = replace(self.healpix, values=planes, names=names, units=units, iau=False)
            healpix_files.write_maps(path, [columns], cards)
            return
        from astropy.io import fits

        header = self.q.wcs.to_header() if hasattr(self.q, "wcs") else None
        healpix_files.write_extensions(path, [fits.PrimaryHDU(planes, header)], cards)


def read_polarization(
    paths: Sequence[Path], unit: str | None, convention: str | None, pixel: float | None
) -> MapFile:
    """Read one file of I, Q, U or Q, U, or a file of Q and one of U. Options overrule headers."""
    if len(paths) not in (1, 2):
        raise ValueError("Give one file with Q and U, or the file of Q and then the file of U.")
    kinds = {is_healpix_file(path) for path in paths}
    if len(kinds) > 1:
        raise ValueError("The files of Q and U must both be HEALPix, or both images.")
    (q, u), units, is_iau, layout = _read_healpix(paths) if kinds.pop() else _read_images(paths)
    if layout is None and pixel is None and not hasattr(q, "wcs"):
        raise ValueError(
            f"{paths[0]} has no sky coordinates. Give --pixel, the side in arcmin, to read it as a "
            "bare array, whose polarization angles start from its x axis."
        )
    if is_iau if convention is None else convention == "IAU":
        u = u * np.where(is_gap(u), 1, -1).astype(u.dtype)
    if unit is None:
        if len({microkelvin_per(stated) for stated in units if stated}) > 1:
            raise ValueError(f"Q and U are in different units, {' and '.join(units)}. Convert one.")
        unit = max(units) or _evident_unit(q, paths[0])
    return MapFile(q, u, unit, layout)


def _read_images(paths: Sequence[Path]) -> tuple[list[np.ndarray], list[str], bool, None]:
    images = [read_image(path) for path in paths]
    planes = [_located(plane, image) for image in images for plane in image.planes]
    if len(planes) not in ((2, 3) if len(paths) == 1 else (2,)):
        raise ValueError(
            f"{' and '.join(map(str, paths))}: {len(planes)} planes. Give one file of I, Q, U or "
            "Q, U, or the file of Q and then the file of U."
        )
    is_iau = "IAU" in (image.convention for image in images)
    return planes[-2:], [image.unit for image in images], is_iau, None


def _read_healpix(paths: Sequence[Path]) -> tuple[list[np.ndarray], list[str], bool, HealpixMap]:
    """Return U as the file holds it."""
    files: list[HealpixMap] = []
    is_iau = False
    for path in paths:
        with healpix_files.open_fits(path) as hdus:
            table = next(hdu for hdu in hdus if not hdu.is_image)
            names = [name.upper() for name in table.columns.names if name.upper() != "PIXEL"]
            is_iau |= str(table.header.get("POLCCONV", "")).strip().upper() == "IAU"
        columns: list[Any] = ["Q", "U"]
        if len(paths) == 2 and len(names) == 1:
            columns = [0]
        elif len(paths) == 2:
            columns = [columns[len(files)]]
        elif len(names) in (2, 3) and not any("Q" in name for name in names):
            columns = [len(names) - 2, len(names) - 1]
        files.append(healpix_files.read_map(path, columns, signed=False))
    healpix_files.require_same_frame(files[0], files[-1], "file of U")
    maps = [values.astype(np.float32) for file in files for values in file.values]
    units = [unit for file in files for unit in file.units]
    return maps, units, is_iau, replace(files[0], values=np.empty((0, 0)))


def _located(plane: np.ndarray, image: Image) -> np.ndarray:
    from pixell import enmap

    return plane if image.wcs is None else enmap.ndmap(plane, image.wcs)


def _evident_unit(q: np.ndarray, path: Path) -> str:
    values = np.asarray(q)[~is_gap(q) & (q != 0)]
    deviation = 1.48 * np.median(abs(values - np.median(values))) if values.size else 0.0
    low, high = _CREDIBLE_DEVIATION
    for unit in ("uK", "mK", "K"):
        if low < deviation * microkelvin_per(unit) < high:
            print(f"{path} states no unit. Its amplitude fits only {unit}.")
            return unit
    raise ValueError(f"{path} states no unit, and its values fit none. Give --unit K, mK or uK.")
