"""Maps and images on disk: reading them with their masks, and writing fills in the same form."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common import healpix_files as healpix
from resunet_cmb.common.outputs import atomic_write, require_file
from resunet_cmb.common.units import microkelvin_per
from skyreconnet.grids import Grid, Sphere, grid_of, is_healpix_stack

FITS_SUFFIXES = (".fits", ".fit", ".fts", ".fits.gz")
PATCH_SIDE = 128  # larger training images are cut up


@dataclass(frozen=True)
class MapFile:
    """A file's values as `inpaint` takes them, and what writing them back needs."""

    values: np.ndarray
    unit: str = ""
    sky: healpix.HealpixMap | None = None
    image_header: Any = None

    @property
    def is_image(self) -> bool:
        return self.sky is None and self.values.ndim == 2 and len(self.values) > 3

    def read_mask(self, path: Path, threshold: float, column: str | None = None) -> np.ndarray:
        """Return which of this map's pixels the mask in `path` has seen."""
        mask = self._companion(path, "mask", [column] if column else None)
        weights = healpix.check_mask(np.nan_to_num(mask.values, nan=0.0), f"The mask {path}")
        if ((weights > 0) & (weights < 1)).any():
            print(f"{path.name} is not binary. Pixels above {threshold:g} count as seen.")
        if mask.sky is None or self.is_image:
            return weights > threshold
        rows = np.atleast_2d(weights)[: len(np.atleast_2d(self.values))]
        sphere = grid_of(self.values.shape[-1:])
        assert isinstance(sphere, Sphere)
        return healpix.seen_pixels(rows, sphere.nside, threshold)

    def read_variance(self, path: Path, columns: Sequence[str] | None, unit: str) -> np.ndarray:
        """Return it in `unit` squared, which a file that states no unit is taken to be in."""
        variance = self._companion(path, "variance map", columns)
        values = variance.values
        if values.ndim == 2 and self.values.ndim == 1:
            values = values[0]
        root = re.sub(r"(\*\*|\^)?2|[²()]", "", variance.unit)
        if not unit or not root:
            return values
        if root == variance.unit:
            raise ValueError(
                f"{path} is in {variance.unit}, which is not the unit of a variance. Square the "
                "deviations, or choose other columns with --variance-columns."
            )
        return values * (1 if root == unit else microkelvin_per(root) / microkelvin_per(unit)) ** 2

    def degraded(self, seen: np.ndarray, coarse: Grid) -> "MapFile":
        """Average the seen pixels on a coarser sphere, with NaN where too few were seen."""
        assert isinstance(coarse, Sphere)
        nside = coarse.nside
        share = healpix.regrade(seen.astype(float), nside)
        total = healpix.regrade(np.where(seen, self.values, 0.0), nside)
        values = total / np.where(share >= healpix.SEEN_SHARE, share, np.nan)
        sky = self.sky and replace(self.sky, values=np.atleast_2d(values))
        return replace(self, values=values.reshape(*self.values.shape[:-1], -1), sky=sky)

    def write(
        self,
        path: Path,
        maps: Iterable[np.ndarray],
        count: int,
        cards: Mapping[str, Any],
        signed: bool = True,
    ) -> None:
        """Write `count` maps in this file's form, one at a time.

        In FITS each is an extension. A .npy file gets a leading axis if there are several.
        A map that is not `signed`, such as a scatter, keeps the sign of its U in an IAU file.
        """
        if self.sky is not None:
            sky = replace(self.sky, iau=self.sky.iau and signed)
            healpix.write_maps(path, (replace(sky, values=np.atleast_2d(m)) for m in maps), cards)
        elif not is_npy(path):
            from astropy.io import fits

            images = (fits.ImageHDU(image, self.image_header) for image in maps)
            healpix.write_extensions(path, images, cards)
        else:
            shape = (count,) * (count > 1) + self.values.shape
            with atomic_write(path) as partial:
                stored = np.lib.format.open_memmap(partial, "w+", float, shape)
                for index, values in enumerate(maps):
                    stored.reshape(count, *self.values.shape)[index] = values
                stored.flush()

    def require_writable_as(self, path: Path) -> None:
        allowed = FITS_SUFFIXES * bool(self.sky or self.is_image) + (".npy",) * (not self.sky)
        if not path.name.lower().endswith(allowed):
            raise ValueError(f"For this input, {path} must end in {' or '.join(allowed)}.")

    def _companion(self, path: Path, name: str, columns: Sequence[str] | None = None) -> "MapFile":
        other = read_map_file(path, columns, signed=False)
        if self.sky and other.sky:
            healpix.require_same_frame(self.sky, other.sky, name)
        elif self.sky and self.sky.nested:
            raise ValueError(f"The map is NESTED, and {path} states no ordering. Give it as FITS.")
        elif self.image_header and other.image_header:
            _require_same_coordinates(self.image_header, other.image_header, path)
        return other


def is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_map_file(path: Path, columns: Sequence[str] | None = None, signed: bool = True) -> MapFile:
    """Read a HEALPix FITS table, a FITS image or a NumPy array (RING, if it is HEALPix)."""
    if not is_npy(path) and healpix.is_healpix_file(path):
        sky = healpix.read_map(path, columns, signed=signed)
        if len({unit.lower() for unit in sky.units if unit}) > 1:
            raise ValueError(f"The columns of {path} differ in unit: {', '.join(sky.units)}.")
        return MapFile(sky.values[0] if len(sky.values) == 1 else sky.values, sky.units[0], sky)
    if columns is not None:
        raise ValueError(f"{path} is not a HEALPix table, so it has no columns to choose.")
    if is_npy(path):
        try:
            values = np.load(require_file(path), allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise ValueError(f"{path} is not a NumPy array of numbers, or is truncated.") from error
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            raise ValueError(f"{path} does not hold one array of real numbers.")
        return MapFile(values.astype(float, copy=False))
    with healpix.open_fits(path) as hdus:
        image = next((hdu for hdu in hdus if hdu.is_image and hdu.data is not None), None)
        if image is None:
            raise ValueError(f"{path} holds neither a HEALPix table nor an image.")
        header = image.header.copy(strip=True)
        for stale in ("BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX"):
            header.remove(stale, ignore_missing=True)
        return MapFile(image.data.squeeze().astype(float), header.get("BUNIT", ""), None, header)


def _require_same_coordinates(header: Any, other: Any, path: Path) -> None:
    for key in (f"{name}{axis}" for name in ("CTYPE", "CRVAL", "CRPIX", "CDELT") for axis in "12"):
        ours, theirs = header.get(key), other.get(key)
        if None in (ours, theirs) or ours == theirs:
            continue
        if isinstance(ours, str) or isinstance(theirs, str) or not np.isclose(ours, theirs):
            raise ValueError(
                f"The image has {key} = {ours}, and {path} has {theirs}. Put both on the same "
                "pixels."
            )


def read_examples(paths: Sequence[Path]) -> list[np.ndarray]:
    """Read whole maps to train on, from files and folders. Patches with gaps are left out."""
    files = []
    for path in paths:
        inside = sorted(path.iterdir()) if path.is_dir() else []
        files += [f for f in inside if f.name.lower().endswith((*FITS_SUFFIXES, ".npy"))] or [path]
    examples = [example for file in files for example in _examples_in(file)]
    if len(shapes := {example.shape for example in examples}) > 1:
        raise ValueError(f"The training maps differ in shape: {sorted(shapes)[:4]}.")
    whole = [x for x in examples if not healpix.is_gap(x).any() and np.ptp(x) > 0]
    if len(whole) < len(examples):
        print(f"Left out {len(examples) - len(whole)} training maps that have gaps or are blank.")
    return whole


def _examples_in(path: Path) -> list[np.ndarray]:
    file = read_map_file(path)
    values = file.values
    if file.sky is not None:
        return [file.sky.values[0]]
    if values.ndim == 1 or (values.ndim == 2 and is_healpix_stack(values.shape)):
        return list(np.atleast_2d(values))
    if values.ndim not in (2, 3):
        raise ValueError(f"{path} has shape {values.shape}. Give [n, npix], [y, x] or [n, y, x].")
    height, width = (min(side, PATCH_SIDE) for side in values.shape[-2:])
    return [
        image[y : y + height, x : x + width]
        for image in values.reshape(-1, *values.shape[-2:])
        for y in range(0, image.shape[0] - height + 1, height)
        for x in range(0, image.shape[1] - width + 1, width)
    ]
