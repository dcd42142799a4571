"""The one reader of maps, for files and Python objects alike."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Geometry, Healpix, WcsImage, is_survey_image
from resunet_cmb.common.io.fits import fits_source, is_set, open_fits
from resunet_cmb.common.io.layers import Kind, Layer, Source, object_source
from resunet_cmb.common.outputs import PathLike, require_file
from resunet_cmb.common.skymap import FRAMES, Form, SkyMap, is_gap, shared_by_q_and_u
from resunet_cmb.common.units import conversion

Columns = Sequence[str | int] | str | int | None
"""Columns, planes or extensions: by name, by Stokes letter, or by number from 0."""

MOST_PIXELS = 2**31
_COARSEST_POLARIZED_STACK = 64  # Nside. Coarser maps hold nothing to reconstruct.


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def is_npy(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".npy"


def load_npy(path: PathLike) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(require_file(path), "r").view(np.ndarray)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a NumPy array of numbers, or is truncated.") from error


@contextmanager
def open_source(
    source: Any, name: str, *, nest: bool | None = None, coarsest_stack: int = 1
) -> Iterator[Source]:
    """Yield the layers of a FITS or npy file, or of the object that messages call `name`."""
    if not is_path(source):
        yield object_source(source, name, nest=bool(nest), coarsest_stack=coarsest_stack)
    elif is_npy(source):
        array = load_npy(source)
        found = object_source(array, str(source), nest=bool(nest), coarsest_stack=coarsest_stack)
        layers = [replace(one, form=replace(one.form, path=str(source))) for one in found.layers]
        yield replace(found, layers=layers)
    else:
        with open_fits(source) as hdus:
            yield fits_source(hdus, source, nest)


def chosen_layers(source: Source, columns: Columns) -> list[Layer]:
    listed = [columns] if isinstance(columns, str | int) else columns or ()
    return [source.named(column) for column in listed]


def read_sky(
    sky: Any,
    *,
    columns: Columns = None,
    polarized: bool = True,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
) -> SkyMap:
    """Read one sky in float64: I, Q, U if it has them and lies on the sky, or else one scalar.

    `unit`, `convention` and `nest` overrule what the input says. Unless `polarized`, a file's
    Q and U are left out.
    """
    with open_source(sky, "The map", nest=nest) as source:
        layers = chosen_layers(source, columns)
        if not layers:
            layers = _default_sky(source, polarized)
            source.tell(layers, " as I, Q and U" * (len(layers) == 3))
        if len(layers) > 1 and not _can_be_polarized(layers[0].geometry):
            raise ValueError(
                f"{source.title} has {len(layers)} planes. Without sky coordinates, or on pixels "
                "wider than 20′, images are taken one at a time. Choose one with `columns`."
            )
        if len(layers) not in (1, 3):
            raise ValueError(
                f"{source.title} has {len(layers)} maps. Give one sky at a time: T as [npix], or "
                "I, Q, U as [3, npix]."
            )
        alone = layers[0].stokes if layers[0].stokes in ("Q", "U") else "I"
        components = ("I", "Q", "U") if len(layers) == 3 else (alone,)
        whole = len(layers) == len(source.layers) and not layers[0].form.is_fits
        leading = source.leading if whole else (3,) * (len(layers) == 3)
        return _assemble([layers], components, leading, unit, convention, np.float64)


def read_polarization(
    q: Any,
    u: Any = None,
    *,
    columns: Columns = None,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
) -> SkyMap:
    """Read Q and U in float32, of one sky or of a batch. Without `u`, `q` holds both."""
    options: dict[str, Any] = {"nest": nest, "coarsest_stack": _COARSEST_POLARIZED_STACK}
    with ExitStack() as stack:
        first = stack.enter_context(open_source(q, "q", **options))
        leading: tuple[int, ...] = ()
        if u is None:
            rows = [chosen_layers(first, columns)[-2:] or _default_q_and_u(first)]
        else:
            second = stack.enter_context(open_source(u, "u", **options))
            if first.layers[0].form.is_fits or second.layers[0].form.is_fits or columns is not None:
                rows = [_one_from_each(first, second, columns)]
            else:
                leading = _common_batch(first, second)
                rows = [list(pair) for pair in zip(first.layers, second.layers, strict=True)]
        if len(rows[0]) != 2:
            raise ValueError("`columns` must name two: that of Q, and then that of U.")
        return _assemble(rows, ("Q", "U"), leading, unit, convention, np.float32)


def read_intensity(
    t: Any, count: int, *, unit: str | None = None, nest: bool | None = None
) -> SkyMap:
    """Read the T of `count` skies in float32: a batch of it, or one sky's, alone or in I, Q, U."""
    with open_source(t, "t", nest=nest, coarsest_stack=_COARSEST_POLARIZED_STACK) as source:
        layers = source.layers
        if layers[0].form.is_fits:
            layers = _default_sky(source, polarized=False)
            source.tell(layers, " as T")
        elif count == 1 and len(layers) == 3:
            layers = layers[:1]
        if len(layers) != count or layers[0].stokes in ("Q", "U"):
            wanted = "one map" if count == 1 else f"{count} maps"
            raise ValueError(f"{source.title} has {source.contents}, and T must be {wanted}.")
        return _assemble([[layer] for layer in layers], ("I",), (), unit, None, np.float32)


def require_same_frame(form: Form, other: Form, name: str) -> None:
    if form.frame and other.frame and form.frame != other.frame:
        raise ValueError(
            f"The map is in the {FRAMES[form.frame]} frame and {name} in the "
            f"{FRAMES[other.frame]} frame. Rotate one of them, for example with healpy.Rotator."
        )


def _first_of(source: Source, letters: str) -> list[Layer]:
    """The first map of each of these Stokes parameters, or none unless all are there."""
    maps = {layer.stokes: layer for layer in reversed(source.of_kind(Kind.MAP))}
    return [maps[letter] for letter in letters] if set(letters) <= set(maps) else []


def _default_sky(source: Source, polarized: bool) -> list[Layer]:
    first = source.layers[0]
    is_healpix = isinstance(first.geometry, Healpix)
    polarized = polarized and _can_be_polarized(first.geometry)
    if not first.form.is_fits:
        leaves_out = first.form.path and is_healpix and not polarized and len(source.layers) == 3
        return [first] if leaves_out else source.layers
    named = (polarized and _first_of(source, "IQU")) or _first_of(source, "I")
    if named or len(source.layers) == 1:
        return named or [first]
    unnamed = source.of_kind(Kind.UNKNOWN)
    if not unnamed or (not is_healpix and not first.name and len(unnamed) == 2):
        raise ValueError(
            f"{source.title} has {source.contents}, and no temperature. Choose with `columns`."
        )
    is_cube = polarized and not is_healpix and len(unnamed) == len(source.layers) == 3
    return unnamed if is_cube else unnamed[:1]


def _can_be_polarized(geometry: Geometry) -> bool:
    return isinstance(geometry, Healpix) or is_survey_image(geometry)


def _default_q_and_u(source: Source) -> list[Layer]:
    layers = _first_of(source, "QU")
    others = [one for one in source.layers if one.kind in (Kind.MAP, Kind.UNKNOWN)]
    unnamed = len(others) in (2, 3) and all(one.kind is Kind.UNKNOWN for one in others[-2:])
    if not layers and not unnamed:
        raise ValueError(
            f"{source.title} has {len(source.layers)} planes or columns ({source.contents}), and "
            "Q and U are not among them. Give I, Q, U or Q, U together, or Q and then U apart, "
            "or name the two with `columns`."
        )
    source.tell(layers or others[-2:], " as Q and U")
    return layers or others[-2:]


def _one_from_each(first: Source, second: Source, columns: Columns) -> list[Layer]:
    if columns is not None:
        if isinstance(columns, str | int) or len(columns) != 2:
            return []
        return [first.named(columns[0]), second.named(columns[1])]
    if not _first_of(first, "Q") and _first_of(first, "U") and _first_of(second, "Q"):
        first, second = second, first
    layers = []
    for source, letter in ((first, "Q"), (second, "U")):
        maps = [one for one in source.layers if one.kind in (Kind.MAP, Kind.UNKNOWN)]
        # healpy calls any single column the temperature.
        found = _first_of(source, letter) or [one for one in maps if one.stokes in ("", "I")]
        if len(found) != 1:
            raise ValueError(
                f"{source.title} should hold {letter}, and has {source.contents}. Give the file "
                "of Q and then the file of U, or name the two with `columns`."
            )
        source.tell(found, f" as {letter}")
        layers += found
    return layers


def _common_batch(q: Source, u: Source) -> tuple[int, ...]:
    shapes = [source.leading + source.layers[0].geometry.shape for source in (q, u)]
    located = all(isinstance(source.layers[0].geometry, WcsImage) for source in (q, u))
    if q.leading != u.leading or (shapes[0] != shapes[1] and not located):
        raise ValueError(f"q and u must have one shape, not {shapes[0]} and {shapes[1]}.")
    if len(q.leading) > 1:
        raise ValueError(f"q and u must be one map or a batch of them. Their shape is {shapes[0]}.")
    return q.leading


def _assemble(
    rows: list[list[Layer]],
    components: tuple[str, ...],
    leading: tuple[int, ...],
    unit: str | None,
    convention: str | None,
    dtype: type,
) -> SkyMap:
    """Put the layers, [sky][component], on one geometry, in one unit and in COSMO."""
    layers = [layer for row in rows for layer in row]
    first, geometry = layers[0], _common_geometry(layers)
    if len(rows) * geometry.size > MOST_PIXELS:
        raise ValueError(f"{len(rows)} maps of {geometry} exceed the limit of 2³¹ pixels.")
    convention = _convention(layers, convention, "U" in components)
    stated = next((layer.unit for layer in layers if layer.unit), "")
    values: np.ndarray = np.empty((len(rows), len(components), geometry.size), dtype)
    seen = np.ones(values.shape[1:], bool)
    for sky, row in zip(values, rows, strict=True):
        for place, (layer, letter) in enumerate(zip(row, components, strict=True)):
            _require_plain(layer, letter)
            require_same_frame(first.form, layer.form, f"its {letter}")
            with np.errstate(over="ignore"):
                sky[place] = geometry.gather(layer.read(), layer.geometry, letter)
            seen[place] &= ~is_gap(sky[place])
            factor = conversion(layer.unit, stated) if layer.unit and not unit else 1
            factor *= -1 if letter == "U" and convention == "IAU" else 1
            if factor != 1:
                np.multiply(sky[place], factor, out=sky[place], where=seen[place])
    if not seen.all():
        np.copyto(values, 0, where=~shared_by_q_and_u(seen, components))
    names = tuple(layer.name for layer in rows[0])
    form = replace(first.form, leading=leading, convention=convention, names=names)
    return SkyMap(geometry, components, values, seen, unit or stated, form=form)


def _common_geometry(layers: list[Layer]) -> Geometry:
    """The first that has coordinates. Partial skies may each list other pixels."""
    geometries = [layer.geometry for layer in layers]
    first = next((one for one in geometries if isinstance(one, WcsImage)), geometries[0])
    if not isinstance(first, Healpix) or all(one == first for one in geometries):
        return first
    lists = [getattr(one, "listed", None) for one in geometries]
    whole = any(listed is None for listed in lists)
    return Healpix(first.nside, None if whole else reduce(np.union1d, lists))  # type: ignore


def _convention(layers: list[Layer], given: str | None, matters: bool) -> str:
    if given is not None:
        if str(given).upper() not in ("COSMO", "IAU"):
            raise ValueError(f"`convention` must be COSMO or IAU, not {given!r}.")
        return given.upper()
    said = [layer.form for layer in reversed(layers) if layer.form.convention]
    if said and said[0].convention not in ("COSMO", "IAU"):
        if not matters:
            return ""
        raise ValueError(
            f"{said[0].path} has POLCCONV = {said[0].convention}. Give COSMO or IAU as "
            "`convention`."
        )
    return said[0].convention if said else ""


def _require_plain(layer: Layer, letter: str) -> None:
    """SPT's software can store maps in two states that look like ordinary ones."""
    if is_set(layer.cards, "WEIGHTED") and layer.kind is not Kind.INVERSE_VARIANCE:
        raise ValueError(
            f"{layer.form.path} has WEIGHTED = T: its maps are multiplied by their weights. "
            "Remove those first, as spt3g.maps.RemoveWeights does."
        )
    if letter != "I" and is_set(layer.cards, "FLATPOL"):
        raise ValueError(
            f"{layer.form.path} has FLATPOL = T: its Q and U are flattened to follow the pixel "
            "grid. Turn them back to the meridian, as spt3g.maps.FlattenPol(invert=True) does."
        )
