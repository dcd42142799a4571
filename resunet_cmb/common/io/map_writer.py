"""The one writer of maps. Each goes out in the form in which its input came."""

import gzip
import io
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.io.fits import FITS_SUFFIXES
from resunet_cmb.common.io.maps import is_npy
from resunet_cmb.common.outputs import PathLike, atomic_write, require_space
from resunet_cmb.common.skymap import UNSEEN, SkyMap

_FITS_BLOCK = 2880
_STOKES_COLUMNS = {"I": "TEMPERATURE", "Q": "Q_POLARISATION", "U": "U_POLARISATION"}


def require_suffix(path: PathLike, *, npy: bool) -> None:
    allowed = (*FITS_SUFFIXES[:-1], *[".npy"] * npy)
    if not Path(path).name.lower().endswith(allowed):
        raise ValueError(f"For this input, {path} must end in .fits{' or .npy' * npy}.")


def require_room(path: PathLike, count: int, values: int) -> None:
    """Check the disk for `count` maps of so many float64 values, before any is made."""
    each = 8 * values + 2 * _FITS_BLOCK * (not is_npy(path))
    require_space(path, count * each, "Write it elsewhere, or ask for fewer `samples`.")


def write_maps(
    path: PathLike, skies: Iterable[SkyMap], count: int = 1, cards: Mapping[str, Any] | None = None
) -> None:
    """Write `count` skies atomically, holding one at a time, through gzip if the name ends in .gz.

    In FITS each is an extension, and `cards` go in every header, as values or (value, comment).
    An npy file gets a leading axis if there are several.
    """
    zipped = Path(path).suffix.lower() == ".gz"
    with (
        atomic_write(path) as partial,
        gzip.open(partial, "wb", compresslevel=1) if zipped else partial.open("wb") as file,
    ):
        if is_npy(path):
            _write_npy(file, skies, count)  # type: ignore[arg-type]
        else:
            _write_fits(file, skies, cards or {})  # type: ignore[arg-type]


def _write_npy(file: IO[bytes], skies: Iterable[SkyMap], count: int) -> None:
    first = next(skies := iter(skies))
    shape = (count,) * (count > 1) + first.form.leading + first.geometry.shape
    header = {"descr": first.values.dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for sky in chain([first], skies):
        file.write(sky.as_given(sky.values[0]).tobytes())


def _write_fits(file: IO[bytes], skies: Iterable[SkyMap], cards: Mapping[str, Any]) -> None:
    """astropy reads a file through before it appends. So it writes each extension to memory."""
    from astropy.io import fits

    for number, sky in enumerate(skies):
        if isinstance(sky.geometry, Healpix):
            hdu = _table(sky, sky.geometry)
        else:
            planes = np.asarray(sky.as_given(sky.values[0]))
            kind = fits.ImageHDU if number else fits.PrimaryHDU
            hdu = kind(planes[0] if len(planes) == 1 else planes, sky.form.header)
        for key, card in cards.items():
            hdu.header[key] = _printable(card)
        is_primary = isinstance(hdu, fits.PrimaryHDU)
        if is_primary:
            hdu.header.set("EXTEND", True, after=f"NAXIS{hdu.header['NAXIS']}")
        memory = io.BytesIO()
        fits.HDUList([fits.PrimaryHDU()] * (not is_primary) + [hdu]).writeto(memory, "silentfix")
        file.write(memory.getbuffer()[_FITS_BLOCK * bool(number) :])


def _table(sky: SkyMap, sphere: Healpix) -> Any:
    from astropy.io import fits

    form, values = sky.form, sky.as_given(sky.values[0])
    names = form.names
    if len(set(filter(None, names))) < len(values):
        names = tuple(_STOKES_COLUMNS[letter] for letter in sky.components)
    code = "E" if values.dtype == np.float32 else "D"
    columns = [
        fits.Column(name, code, _printable(unit) or None, array=np.nan_to_num(row, nan=UNSEEN))
        for name, unit, row in zip(
            names, form.units or [sky.unit] * len(names), values, strict=True
        )
    ]
    extent = {
        "FIRSTPIX": 0,
        "LASTPIX": sphere.size - 1,
        "INDXSCHM": "IMPLICIT",
        "OBJECT": "FULLSKY",
    }
    if sphere.listed is not None:
        numbers = sphere.listed_as(nested=form.nested)
        columns.insert(0, fits.Column("PIXEL", "J" if numbers[-1] < 2**31 else "K", array=numbers))
        extent = {"OBS_NPIX": sphere.size, "INDXSCHM": "EXPLICIT", "OBJECT": "PARTIAL"}
    table = fits.BinTableHDU.from_columns(columns)
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="NESTED" if form.nested else "RING",
        NSIDE=sphere.nside,
        **extent,
        POLCCONV=form.convention or "COSMO",
    )
    if form.frame:
        table.header["COORDSYS"] = form.frame
    return table


def _printable(card: Any) -> Any:
    """FITS headers hold printable ASCII only, and a file's name or a unit may not be."""
    if isinstance(card, tuple):
        return tuple(map(_printable, card))
    if not isinstance(card, str):
        return card
    return card.replace("µK", "uK").replace("μK", "uK").encode("unicode_escape").decode()
