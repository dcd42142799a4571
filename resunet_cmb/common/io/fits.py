"""The layers of FITS files, in the layouts of HEALPix, healpy, Planck, WMAP, ACT and SPT."""

import warnings
import zlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Flat, Healpix, WcsImage, nside_of
from resunet_cmb.common.io.layers import Kind, Layer, Source, in_ring, meaning, name_matrix
from resunet_cmb.common.notices import note
from resunet_cmb.common.outputs import PathLike, require_file
from resunet_cmb.common.skymap import FRAMES, Form
from resunet_cmb.common.units import stated_unit

FITS_SUFFIXES = (".fits", ".fit", ".fts", ".fits.gz", ".fit.gz", ".fits.fz")
_FRAME_WORDS = {"EQU": "C", "ICR": "C", "FK5": "C", "J20": "C", "Q": "C"}
_PIXEL_COLUMNS = ("PIXEL", "PIXELS", "PIX", "IPIX", "INDEX")
_STALE_CARDS = ("BLANK", "CHECKSUM", "DATASUM", "DATAMIN", "DATAMAX")


@contextmanager
def open_fits(path: PathLike) -> Iterator[Any]:
    """Open a FITS file, plain or compressed. A damaged one raises ValueError."""
    from astropy.io import fits

    require_file(path)
    with _as_damage(path):
        hdus = fits.open(path)
    with hdus:
        with _as_damage(path):
            for hdu in hdus:
                for card in hdu.header.cards:
                    card.verify("silentfix+ignore")
                for number in range(1, hdu.header.get("TFIELDS", 0) + 1):
                    if not hdu.header.get(f"TTYPE{number}"):  # astropy cannot read such a table
                        hdu.header[f"TTYPE{number}"] = f"COLUMN_{number}"
        yield hdus


@contextmanager
def _as_damage(path: PathLike) -> Iterator[None]:
    from astropy.io import fits

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fits.verify.VerifyWarning)
            warnings.filterwarnings("error", message=".*(truncated|Error validating header).*")
            yield
    except (
        OSError,
        EOFError,
        TypeError,
        ValueError,
        zlib.error,
        fits.VerifyError,
        Warning,
    ) as error:
        raise ValueError(f"{path} is not a FITS file, or is truncated: {error}") from error


def column_values(table: Any, name: str, path: PathLike) -> np.ndarray:
    with _as_damage(path):
        return np.ravel(table.data[name])


def keyword(cards: Mapping[str, Any], *keys: str) -> str:
    """The first of these keywords that has a value, as upper-case text."""
    texts = (str(cards[key]).strip().upper() for key in keys if cards.get(key) is not None)
    return next(filter(None, texts), "")


def is_set(cards: Mapping[str, Any], key: str) -> bool:
    return keyword(cards, key) in ("T", "TRUE", "1")


def is_map_table(table: Any, primary: Any) -> bool:
    """healpy needs no keyword at all, if the number of pixels is that of a sky."""
    if not hasattr(table, "columns") or not len(table.columns) or not table.header["NAXIS2"]:
        return False
    if any(key in table.header for key in ("PIXTYPE", "ORDERING")):
        return True
    lists_pixels = table.columns[0].name.upper() in _PIXEL_COLUMNS
    has_nside = "NSIDE" in table.header or "NSIDE" in primary
    return bool(nside_of(_column_size(table))) or (lists_pixels and has_nside)


def fits_source(hdus: Any, path: PathLike, nest: bool | None) -> Source:
    """`nest` overrules the file's ORDERING."""
    primary, layers, unread = hdus[0].header, [], []
    names = [hdu.name for hdu in hdus]
    holds_maps = [
        len(hdu.shape) >= 2 and 0 not in hdu.shape if hdu.is_image else is_map_table(hdu, primary)
        for hdu in hdus
    ]
    several, distinct = sum(holds_maps) > 1, len(set(names)) == len(names)
    for number, (hdu, is_map) in enumerate(zip(hdus, holds_maps, strict=True)):
        place = hdu.name if distinct and hdu.name and number else f"extension {number}"
        if not is_map:
            unread += [place] * bool(hdu.size)
            continue
        cards = ChainMap(hdu.header, primary)
        form = Form(convention=_convention(cards), path=str(path), is_fits=True)
        if hdu.is_image:
            found = _image_layers(hdu, cards, form)
        else:
            found = _table_layers(hdu, cards, form, nest)
        layers += [replace(layer, extension=place * several) for layer in found]
    if not layers:
        raise ValueError(f"{path} holds neither an image nor a HEALPix table.")
    return Source(str(path), _with_cut_sky_order(layers), unread=tuple(unread))


def _convention(cards: Mapping[str, Any]) -> str:
    stated = keyword(cards, "POLCCONV", "POLCONV", "POL_CONV")
    return {"HEALPIX": "COSMO", "NONE": "", "UNKNOWN": ""}.get(stated, stated)


def _unit(cards: Mapping[str, Any], own: object = None) -> str:
    stated = (own, *(cards.get(key) for key in ("BUNIT", "TUNIT", "UNITS")))
    return next(filter(None, map(stated_unit, stated)), "")


def _image_layers(hdu: Any, cards: Mapping[str, Any], form: Form) -> list[Layer]:
    from astropy.wcs import WCS, FITSFixedWarning

    header = hdu.header.copy(strip=True)
    for stale in _STALE_CARDS:
        header.remove(stale, ignore_missing=True)
    axes = [axis for axis, length in enumerate(hdu.shape[::-1], 1) if length > 1]
    if len(axes) < 2:
        raise ValueError(f"{form.path} holds an image of shape {hdu.shape}, which is not 2-D.")
    *leading, ny, nx = (length for length in hdu.shape if length > 1)
    located = next((h for h in (hdu.header, cards.maps[1]) if "CRPIX1" in h), None)  # type: ignore
    geometry: Flat | WcsImage = Flat((ny, nx))
    if located is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FITSFixedWarning)
            try:
                geometry = WcsImage((ny, nx), WCS(located, naxis=axes[:2]))
            except ValueError as error:
                raise ValueError(f"The coordinates in {form.path} are invalid: {error}") from error

    def read(plane: int) -> np.ndarray:
        with _as_damage(form.path):
            return _without_bad_data(hdu.data.reshape(-1, ny * nx)[plane], cards)

    layers = []
    for plane, name in enumerate(_plane_names(hdu, leading, axes)):
        kind, stokes = meaning(name)
        kind = Kind.INVERSE_VARIANCE if is_set(hdu.header, "ISWEIGHT") else kind
        about: dict[str, Any] = {"name": name, "kind": kind, "stokes": stokes, "cards": cards}
        with_header = replace(form, header=header)
        layers.append(Layer(geometry, partial(read, plane), _unit(cards), with_header, **about))
    return name_matrix(layers, tuple(leading))


def _plane_names(hdu: Any, leading: list[int], axes: list[int]) -> list[str]:
    """SPT names an image by POLTYPE or WTYPE, and FITS itself numbers I, Q, U, V from 1."""
    header = hdu.header
    if not leading:
        name = keyword(header, "WTYPE", "POLTYPE", "EXTNAME")
        return ["" if name == "PRIMARY" else name]
    axis = axes[2]
    if len(leading) == 1 and keyword(header, f"CTYPE{axis}") == "STOKES":
        steps = np.arange(1, leading[0] + 1) - header.get(f"CRPIX{axis}", 0)
        codes = header.get(f"CRVAL{axis}", 0) + steps * header.get(f"CDELT{axis}", 1)
        return [dict(enumerate("IQUV", 1)).get(round(code), "") for code in codes]
    planes = range(1, int(np.prod(leading)) + 1)
    return [keyword(header, f"PLANE{plane}").partition(" ")[0] for plane in planes]


def _table_layers(
    table: Any, cards: Mapping[str, Any], form: Form, nest: bool | None
) -> list[Layer]:
    path, columns = form.path, list(enumerate(table.columns, 1))
    frame = keyword(cards, "COORDSYS")
    frame = _FRAME_WORDS.get(frame[:3], frame[:1])
    form = replace(form, nested=_is_nested(cards, path, nest), frame=frame * (frame in FRAMES))
    first = table.columns[0]
    said_partial = "EXPLICIT" in keyword(cards, "INDXSCHM") or keyword(cards, "OBJECT") == "PARTIAL"
    numbers = None
    if len(columns) > 1 and (
        first.name.upper() in _PIXEL_COLUMNS or (said_partial and first.dtype.base.kind in "iu")
    ):
        numbers = column_values(table, columns.pop(0)[1].name, path).astype(np.int64)
    geometry, order = _healpix_pixels(numbers, _column_size(table), cards, form)

    def read(column: Any) -> np.ndarray:
        values = column_values(table, column.name, path)
        if len(values) != geometry.size:
            raise ValueError(f"The column {column.name} of {path} is not as long as the map.")
        values = _without_bad_data(values, cards, column.null)
        return in_ring(values, geometry, form) if order is None else values[order]

    # In HEALPix's cut-sky format each Stokes parameter has an extension, with its own hits.
    shared_stokes = meaning(table.name)[1] * (meaning(table.name)[0] is Kind.MAP)
    one_map = sum(meaning(column.name)[0] is Kind.MAP for _, column in columns) == 1
    layers = []
    for number, column in columns:
        if "A" in str(column.format):
            continue
        kind, stokes = meaning(column.name)
        kind = Kind.INVERSE_VARIANCE if is_set(cards, f"TISWGT{number}") else kind
        if one_map and shared_stokes and stokes in ("", "I"):
            stokes = shared_stokes
        about: dict[str, Any] = {
            "name": column.name,
            "kind": kind,
            "stokes": stokes,
            "cards": cards,
        }
        unit = _unit(cards, column.unit)
        layers.append(Layer(geometry, partial(read, column), unit, form, **about))
    return layers


def _column_size(table: Any) -> int:
    return table.header["NAXIS2"] * int(np.prod(table.columns.dtype[0].shape))


def _is_nested(cards: Mapping[str, Any], path: str, nest: bool | None) -> bool:
    ordering = keyword(cards, "ORDERING")
    if ordering == "NUNIQ":
        raise ValueError(
            f"{path} is a multi-order map (ORDERING = NUNIQ). Bring it to one Nside first."
        )
    if nest is not None:
        return nest
    if ordering in ("", "UNDEF", "UNKNOWN"):
        note(f"{path} does not state its ORDERING. It is read as RING, as healpy would.")
    elif ordering not in ("RING", "NEST", "NESTED"):
        raise ValueError(f"{path} has ORDERING = {ordering}. Set it to RING or NESTED.")
    return ordering.startswith("NEST")


def _healpix_pixels(
    numbers: np.ndarray | None, count: int, cards: Mapping[str, Any], form: Form
) -> tuple[Healpix, np.ndarray | None]:
    """Return the pixels and, if the file lists them, what puts its rows in RING order."""
    path, stated = form.path, keyword(cards, "NSIDE").removesuffix(".0")
    if not stated.isdigit() and (numbers is not None or not nside_of(count)):
        raise ValueError(f"{path} does not hold a whole sky, and does not state NSIDE.")
    sphere = Healpix(int(stated) if stated.isdigit() else nside_of(count))
    if form.nested and not sphere.can_nest:
        raise ValueError(f"{path} is NESTED, so its Nside must be a power of two, not {stated}.")
    if numbers is None and count == sphere.size:
        return sphere, None
    if numbers is None:
        first, last = cards.get("FIRSTPIX"), cards.get("LASTPIX")
        if not (isinstance(first, int) and last == first + count - 1):
            raise ValueError(f"{path} has {count} pixels, and {sphere} needs {sphere.size}.")
        numbers = first + np.arange(count)
    if numbers.min() < 0 or numbers.max() >= sphere.size:
        raise ValueError(f"{path} lists pixels outside 0 to {sphere.size - 1}.")
    numbers = sphere.base.nest2ring(numbers) if form.nested else numbers
    order = np.argsort(numbers, kind="stable")
    listed = numbers[order]
    if not np.diff(listed).all():
        raise ValueError(f"{path} lists pixels twice.")
    return (sphere if count == sphere.size else Healpix(sphere.nside, listed)), order


def _without_bad_data(values: np.ndarray, cards: Mapping[str, Any], null: Any = None) -> np.ndarray:
    """The header's value has been through decimal text, and the data's perhaps through float32."""
    bad = cards.get("BAD_DATA") if null in (None, "") else null
    try:
        bad = float(bad)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return values
    margin = 1e-6 * abs(bad) * (values.dtype.kind == "f")
    found = (values >= bad - margin) & (values <= bad + margin)
    return np.where(found, np.nan, values) if found.any() else values


def _with_cut_sky_order(layers: list[Layer]) -> list[Layer]:
    """Three cut-sky extensions are I, Q and U in turn, whatever they are called."""
    signals = [layer for layer in layers if layer.name.upper() == "SIGNAL"]
    if [layer.stokes for layer in signals] != ["I"] * 3 or not is_set(signals[0].cards, "POLAR"):
        return layers
    letters = {layer.extension: letter for layer, letter in zip(signals, "IQU", strict=True)}
    return [replace(layer, stokes=letters.get(layer.extension, layer.stokes)) for layer in layers]
