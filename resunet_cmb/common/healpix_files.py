"""HEALPix FITS files: maps and masks come in as RING and COSMO, and go out as they came."""

import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ducc0
import numpy as np

from resunet_cmb.common.outputs import PathLike, atomic_write, require_file

if TYPE_CHECKING:
    from astropy.io import fits

UNSEEN = -1.6375e30
SEEN_ABOVE = 0.5
"""A pixel of an apodized mask counts as seen above this weight."""
SEEN_SHARE = 0.9
"""A pixel counts as seen if this share of it is, in a finer mask. Planck uses the same rule."""

_FRAMES = {"G": "galactic", "C": "equatorial", "Q": "equatorial", "E": "ecliptic"}
_FRAME_WORDS = {"EQU": "C", "ICR": "C", "FK5": "C", "J20": "C"}
_STOKES_NAMES = {
    "I": r"(I|T|TEMP|TEMPERATURE|INTENSITY|SIGNAL)(_?STOKES)?|STOKES_?I",
    "Q": r"Q([_ -]?(STOKES|POLARI[SZ]ATION|POL|MAP))?|STOKES_?Q",
    "U": r"U([_ -]?(STOKES|POLARI[SZ]ATION|POL|MAP))?|STOKES_?U",
}


@dataclass(frozen=True)
class HealpixMap:
    """Columns of a file, and how the file held them."""

    values: np.ndarray  # [columns, npix], RING, U in the COSMO convention, NaN in gaps
    names: tuple[str, ...]
    units: tuple[str, ...]  # "" where the file states none
    nested: bool = False
    frame: str | None = None  # "G", "C" or "E"
    iau: bool = False

    @property
    def nside(self) -> int:
        return _nside(self.values.shape[-1])


@contextmanager
def open_fits(path: PathLike) -> Iterator["fits.HDUList"]:
    """Open a FITS file, plain or compressed. A damaged one raises ValueError."""
    from astropy.io import fits

    require_file(path)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*(truncated|Error validating header).*")
            with fits.open(path) as hdus:
                yield hdus
    except (OSError, EOFError, TypeError, zlib.error, Warning) as error:
        raise ValueError(f"{path} is not a FITS file, or is truncated: {error}") from error


def is_healpix_file(path: PathLike) -> bool:
    with open_fits(path) as hdus:
        return _map_table(hdus) is not None


def read_map(
    path: PathLike, columns: Sequence[str | int] | None = None, *, signed: bool = True
) -> HealpixMap:
    """Read the columns given by name, by Stokes letter or by number from 0.

    By default that is I, Q, U if the file names all three, and otherwise I or the first column.
    Masks and variances are not `signed`: their U column is the same in either convention.
    """
    with open_fits(path) as hdus:
        table = _map_table(hdus)
        if table is None:
            raise ValueError(f"{path} holds no HEALPix table.")
        header, held = table.header, list(table.columns)
        partial = _keyword(header, "INDXSCHM") == "EXPLICIT" or held[0].name.upper() == "PIXEL"
        pixels = np.ravel(table.data[held.pop(0).name]) if partial else None
        chosen = [held[index] for index in _choose([c.name for c in held], columns, path)]
        values = np.array([np.ravel(table.data[column.name]) for column in chosen], float)
    values[is_gap(values) | (values == header.get("BAD_DATA", UNSEEN))] = np.nan
    values = _full_sky(values, pixels, header, path)
    ordering, convention = _keyword(header, "ORDERING"), _keyword(header, "POLCCONV")
    if ordering not in ("RING", "NEST", "NESTED"):
        raise ValueError(f"{path} does not state its ORDERING. Set it to RING or NESTED.")
    if convention not in ("", "COSMO", "IAU"):
        raise ValueError(f"{path} has POLCCONV = {convention}. Set it to COSMO or IAU.")
    names = tuple(column.name for column in chosen)
    if ordering != "RING":
        values = values[:, _nested_index(values.shape[1])]
    if convention == "IAU" and signed:
        values[_u_rows(names)] *= -1
    units = [str(column.unit or header.get("BUNIT", "")).strip() for column in chosen]
    units = ["" if unit.lower() in ("unknown", "none", "n/a") else unit for unit in units]
    frame = _keyword(header, "COORDSYS")
    frame = _FRAME_WORDS.get(frame[:3], frame[:1].replace("Q", "C"))
    return HealpixMap(
        values,
        names,
        tuple(units),
        nested=ordering != "RING",
        frame=frame if frame in _FRAMES else None,
        iau=convention == "IAU" and signed,
    )


def read_mask(path: PathLike, columns: Sequence[str | int] | None = None) -> HealpixMap:
    """Read weights between 0 and 1, with 0 in gaps. Columns are chosen as by `read_map`."""
    mask = read_map(path, columns, signed=False)
    mask.values[:] = check_mask(np.nan_to_num(mask.values, nan=0.0), f"The mask {path}")
    return mask


def check_mask(weights: np.ndarray, name: str = "The mask") -> np.ndarray:
    """Return weights that lie between 0 and 1, but for rounding."""
    if not np.all((weights >= -1e-6) & (weights <= 1 + 1e-6)):
        raise ValueError(
            f"{name} must lie between 0 and 1, with 1 where the sky was seen. Its values run "
            f"from {weights.min():.4g} to {weights.max():.4g}."
        )
    return weights.clip(0, 1)


def seen_pixels(weights: np.ndarray, nside: int, threshold: float = SEEN_ABOVE) -> np.ndarray:
    """Return which pixels at `nside` a RING mask of any Nside, [..., npix], has seen."""
    return regrade(weights > threshold, nside) >= SEEN_SHARE


def regrade(maps: np.ndarray, nside: int) -> np.ndarray:
    """Average or repeat the pixels of RING maps, [..., npix], as `healpy.ud_grade` does."""
    old, new = maps.shape[-1], 12 * nside**2
    if old == new:
        return maps
    nested = np.empty_like(maps)
    nested[..., _nested_index(old)] = maps
    if new > old:
        return nested[..., _nested_index(new) // (new // old)]
    return nested.reshape(*maps.shape[:-1], new, -1).mean(axis=-1)[..., _nested_index(new)]


def is_gap(values: np.ndarray) -> np.ndarray:
    """NaN, infinite or UNSEEN, also where a change of unit has rescaled UNSEEN."""
    return ~np.isfinite(values) | (values < UNSEEN * 1e-10)


def require_same_frame(sky: HealpixMap, other: HealpixMap, name: str = "mask") -> None:
    if sky.frame and other.frame and sky.frame != other.frame:
        raise ValueError(
            f"The map is in the {_FRAMES[sky.frame]} frame and the {name} in the "
            f"{_FRAMES[other.frame]} frame. Rotate one of them, for example with healpy.Rotator."
        )


def write_maps(
    path: PathLike, maps: Iterable[HealpixMap], cards: Mapping[str, Any] | None = None
) -> None:
    """Write each map as one full-sky extension, holding only one in memory at a time.

    `cards` go in every header, as values or (value, comment).
    """
    write_extensions(path, (_table(sky) for sky in maps), cards or {})


def write_extensions(path: PathLike, extensions: Iterable[Any], cards: Mapping[str, Any]) -> None:
    """Write FITS extensions one by one, atomically, through gzip if the name ends in .gz."""
    import gzip
    import shutil

    from astropy.io import fits

    with atomic_write(path) as partial:
        plain = partial.with_name(partial.name + ".fits")
        try:
            for extension in extensions:
                for key, card in cards.items():
                    extension.header[key] = _printable(card)
                with fits.open(plain, mode="append") as hdus:
                    hdus.append(extension)
            if partial.suffix != ".gz":
                plain.replace(partial)
                return
            with plain.open("rb") as source, gzip.open(partial, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
        finally:
            plain.unlink(missing_ok=True)


def _table(sky: HealpixMap) -> "fits.BinTableHDU":
    from astropy.io import fits

    values = sky.values.astype(float)
    if sky.iau:
        values[_u_rows(sky.names)] *= -1
    if sky.nested:
        values[:, _nested_index(values.shape[1])] = values.copy()
    values[np.isnan(values)] = UNSEEN
    table = fits.BinTableHDU.from_columns(
        [
            fits.Column(name, "D", unit or None, array=column)
            for name, unit, column in zip(sky.names, sky.units, values, strict=True)
        ]
    )
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="NESTED" if sky.nested else "RING",
        NSIDE=sky.nside,
        FIRSTPIX=0,
        LASTPIX=values.shape[1] - 1,
        INDXSCHM="IMPLICIT",
        OBJECT="FULLSKY",
        POLCCONV="IAU" if sky.iau else "COSMO",
    )
    if sky.frame:
        table.header["COORDSYS"] = sky.frame
    return table


def _printable(card: Any) -> Any:
    """FITS headers hold printable ASCII only, and a file's name may not be."""
    if isinstance(card, tuple):
        return tuple(map(_printable, card))
    return card.encode("unicode_escape").decode() if isinstance(card, str) else card


def _map_table(hdus: "fits.HDUList") -> Any:
    marks = ("PIXTYPE", "NSIDE", "ORDERING")
    tables = (hdu for hdu in hdus if not hdu.is_image and any(k in hdu.header for k in marks))
    return next(tables, None)


def _keyword(header: "fits.Header", key: str) -> str:
    return str(header.get(key, "")).strip().upper()


def _stokes(name: str) -> str | None:
    matches = (s for s, pattern in _STOKES_NAMES.items() if re.fullmatch(pattern, name.upper()))
    return next(matches, None)


def _u_rows(names: Sequence[str]) -> list[int]:
    """The columns named as U. Of three that are read together under other names, the last."""
    named = [row for row, name in enumerate(names) if _stokes(name) == "U"]
    return named or ([2] if len(names) == 3 else [])


def _choose(names: list[str], wanted: Sequence[str | int] | None, path: PathLike) -> list[int]:
    stokes, upper = [_stokes(name) for name in names], [name.upper() for name in names]
    if wanted is None:
        if all(letter in stokes for letter in "IQU"):
            return [stokes.index(letter) for letter in "IQU"]
        if "I" not in stokes and stokes[0] in ("Q", "U"):
            raise ValueError(f"{path} has the columns {', '.join(names)}, and no temperature.")
        return [stokes.index("I") if "I" in stokes else 0]
    chosen = []
    for column in (str(column).upper() for column in wanted):
        if column in upper:
            chosen.append(upper.index(column))
        elif _stokes(column) and _stokes(column) in stokes:
            chosen.append(stokes.index(_stokes(column)))
        elif column.isdigit() and int(column) < len(names):
            chosen.append(int(column))
        else:
            raise ValueError(f"{path} has no column {column}. It has {', '.join(names)}.")
    return chosen


def _full_sky(
    values: np.ndarray, pixels: np.ndarray | None, header: "fits.Header", path: PathLike
) -> np.ndarray:
    count = values.shape[1]
    if pixels is not None and "NSIDE" not in header:
        raise ValueError(f"{path} lists its pixels but does not state NSIDE.")
    nside = int(header.get("NSIDE", _nside(count)))
    if not 1 <= nside <= 8192 or nside & (nside - 1):
        raise ValueError(f"{path} has Nside {nside}. Use a power of two up to 8192.")
    size = 12 * nside**2
    if pixels is None:
        if count != size:
            raise ValueError(f"{path} has {count} pixels, and Nside {nside} needs {size}.")
        return values
    if count and (pixels.min() < 0 or pixels.max() >= size or len(np.unique(pixels)) < count):
        raise ValueError(f"{path} lists pixels twice, or outside 0 to {size - 1}.")
    full = np.full((len(values), size), np.nan)
    full[:, pixels.astype(np.int64)] = values
    return full


def _nside(size: int) -> int:
    return round((size / 12) ** 0.5)


def _nested_index(size: int) -> np.ndarray:
    """The NESTED number of each RING pixel."""
    return ducc0.healpix.Healpix_Base(_nside(size), "RING").ring2nest(np.arange(size))
