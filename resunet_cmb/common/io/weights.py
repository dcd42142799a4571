"""Masks, noise weights, filters and tracers, read from files or objects onto a map's own pixels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Geometry, Healpix, is_survey_image
from resunet_cmb.common.geometry.healpix import MAX_NSIDE
from resunet_cmb.common.io.layers import Kind, Layer, Source
from resunet_cmb.common.io.maps import (
    Columns,
    chosen_layers,
    is_npy,
    is_path,
    open_source,
    require_same_frame,
)
from resunet_cmb.common.notices import log, note
from resunet_cmb.common.skymap import Form, SkyMap, is_gap
from resunet_cmb.common.units import conversion, is_temperature, split_power

SEEN_ABOVE = 0.5
"""A pixel of an apodized mask counts as seen above this weight."""
SEEN_SHARE = 0.9
"""A pixel counts as seen if this share of it is, in a finer mask. Planck uses the same rule."""

_OVERSHOOT = 0.25  # past 0 and 1, which smoothing or reprojecting a mask can give
_MASK_KINDS = (Kind.MASK, Kind.MAP, Kind.UNKNOWN)
_NOISE_KINDS = (
    Kind.INVERSE_VARIANCE,
    Kind.VARIANCE,
    Kind.NOISE_MATRIX,
    Kind.HITS,
    Kind.MAP,
    Kind.UNKNOWN,
)
_POWERS = {Kind.VARIANCE: 2, Kind.INVERSE_VARIANCE: -2, Kind.DEVIATION: 1}


def read_mask(
    mask: Any,
    geometry: Geometry,
    components: Sequence[str] = ("I",),
    form: Form | None = None,
    *,
    column: Columns = None,
    threshold: float = SEEN_ABOVE,
    option: str = "mask",
) -> np.ndarray:
    """Return which pixels of a map were seen, [component, pixel]. Gaps in the mask were not.

    A mask may have one layer, one for T and one for polarization, or one for each component.
    `option` is the name under which the user gave it.
    """
    with _beside(mask, f"The {option}", geometry, form or Form()) as source:
        layers = _one_each(source, components, column, _MASK_KINDS, f"{option}_column")
        seen = {layer: _seen(source, layer, geometry, threshold, option) for layer in set(layers)}
        return np.array([seen[layer] for layer in layers])


def read_ivar(
    noise: Any, sky: SkyMap, *, columns: Columns, option: str, absolute: bool
) -> np.ndarray:
    """Return the inverse variance of the noise, [component, pixel], with 0 in gaps.

    The input's unit, or else its name, says whether it holds a variance or the inverse. If
    neither does, `option` does: "variance" or "ivar". If `absolute`, the result is in
    1 / (the map's unit)². Otherwise only its pattern counts, so hits and other Nsides will do.
    """
    with _beside(noise, f"The {option}", sky.geometry, sky.form) as source:
        choice = f"{option}_columns" if absolute else f"{option}_column"
        layers = _one_each(source, sky.components, columns, _NOISE_KINDS, choice)
        found = {
            layer: _ivar(source, layer, sky, absolute, option, choice) for layer in set(layers)
        }
    dtype = np.float32 if is_survey_image(sky.geometry) else sky.values.dtype  # those are large
    ivar = np.array([found[layer] for layer in layers], dtype)
    if len(layers) == 3 and layers[0] is layers[1]:
        ivar[1:] /= 2  # Q and U each get half of a detector's time
    if ((ivar < 0) & sky.seen).any():
        raise ValueError(
            f"{source.title} is negative in seen pixels, or is a variance of 0 there. Noise "
            "weights must be positive."
        )
    return ivar


def read_fourier_plane(table: Any, shape: tuple[int, int], option: str) -> np.ndarray:
    """Return one real array on an image's own modes, which are in the order of `fft2`."""
    with open_source(table, f"`{option}`", nest=None, coarsest_stack=MAX_NSIDE) as source:
        if len(source.layers) > 1 or source.layers[0].geometry.shape != shape:
            raise ValueError(
                f"{source.title} must be one array of the map's shape, {shape}, in the order of "
                f"numpy.fft.fft2. It has {len(source.layers)} of {source.layers[0].geometry.shape}."
            )
        values = source.layers[0].read().reshape(shape).astype(np.float32)
        if not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
            raise ValueError(f"{source.title} must be finite, 0 or more, and not all 0.")
        return values


def read_scalars(maps: Any, sky: SkyMap, name: str, *, column: Columns = None) -> np.ndarray:
    """Return one map for each sky of the batch, or one for all, [n, pixel], with NaN in gaps."""
    with _beside(maps, name, sky.geometry, sky.form) as source:
        layers = chosen_layers(source, column) or source.layers
        is_batch = not layers[0].form.is_fits and len(layers) == len(sky.values)
        if len(layers) > 1 and not is_batch:
            raise ValueError(
                f"{source.title} has {source.contents}. Give one map, or one for each of a batch, "
                "or choose with `tracer_column`."
            )
        values = [sky.geometry.gather(one.read(), one.geometry, source.title) for one in layers]
        return np.where(is_gap(np.array(values)), np.nan, values).astype(np.float32)


def ordering_beside(maps: Any, name: str, form: Form) -> bool | None:
    """Whether they are NESTED. A bare array has the map's ordering, if that too was bare."""
    is_fits = is_path(maps) and not is_npy(maps)
    if not is_fits and form.is_fits and form.nested:
        raise ValueError(f"The map is NESTED, and {name.lower()} states no ordering. Give FITS.")
    return None if is_fits else form.nested


@contextmanager
def _beside(weights: Any, name: str, geometry: Geometry, form: Form) -> Iterator[Source]:
    is_healpix = isinstance(geometry, Healpix)
    nest, coarsest = ordering_beside(weights, name, form), 1 if is_healpix else MAX_NSIDE
    with open_source(weights, name, nest=nest, coarsest_stack=coarsest) as source:
        first = source.layers[0]
        if isinstance(first.geometry, Healpix) != is_healpix:
            raise ValueError(
                f"{source.title} has {first.geometry}, and the map has {geometry}. Their shapes "
                "must match, or both must be HEALPix."
            )
        require_same_frame(form, first.form, source.title)
        yield source


def _one_each(
    source: Source, components: Sequence[str], columns: Columns, kinds: Sequence[Kind], choice: str
) -> list[Layer]:
    """The layer that serves each component: the user's, or else of the first kind that is there."""
    named = chosen_layers(source, columns)
    kind = next(filter(source.of_kind, kinds), None)
    alike = named or (source.of_kind(kind) if kind else source.layers)
    letters = [layer.stokes for layer in alike]
    by_position = bool(named) or not any(layer.name for layer in alike)
    if by_position:
        pair = "IP" if "I" in components else "QU"
        letters = list({2: pair, 3: "IQU"}.get(len(alike), " " * len(alike)))
    layers = []
    for component in components:
        wanted = (component, "P") if component != "I" else ("I",)
        fitting = [layer for layer, s in zip(alike, letters, strict=True) if s in wanted]
        if len(alike) > 1 and len(fitting) != 1:
            raise ValueError(
                f"{source.title} has {source.contents}, and it is not clear which is for "
                f"{component}. Choose with `{choice}`."
            )
        layers.append((fitting or alike)[0])
    if not named:
        source.tell(layers)
    return layers


def _seen(
    source: Source, layer: Layer, geometry: Geometry, threshold: float, option: str
) -> np.ndarray:
    weights = layer.read()
    if weights.dtype.kind == "f":
        weights = np.where(is_gap(weights), 0, weights)
    least, most = float(weights.min()), float(weights.max())
    if least < -_OVERSHOOT or most > 1 + _OVERSHOOT:
        raise ValueError(
            f"{source.title} must lie between 0 and 1, with 1 where the sky was seen. Its values "
            f"run from {least:.4g} to {most:.4g}."
        )
    if most <= threshold and len(source.layers) > 1:
        others = ", ".join(source.label(other) for other in source.layers if other is not layer)
        raise ValueError(
            f"{source.title}: {source.label(layer)} is empty. If the mask is in another column "
            f"({others}), choose it with `{option}_column`."
        )
    if weights.dtype.kind == "f" and ((weights > 0) & (weights < 1)).any():
        log.info("%s is not binary. Pixels above %g count as seen.", source.title, threshold)
    seen = weights > threshold
    if isinstance(geometry, Healpix) and isinstance(layer.geometry, Healpix):
        return geometry.average(seen, layer.geometry) >= SEEN_SHARE
    return geometry.gather(seen, layer.geometry, source.title)


def _ivar(
    source: Source, layer: Layer, sky: SkyMap, absolute: bool, option: str, choice: str
) -> np.ndarray:
    """Impossible values come back negative."""
    root, power = split_power(layer.unit)
    scaled = bool(layer.unit) and (abs(power) == 2 or (absolute and layer.kind is not Kind.HITS))
    if not scaled:
        power = _POWERS.get(layer.kind, 2 if option == "variance" else -2)
    if power not in (2, -2) or (absolute and layer.kind is Kind.HITS):
        raise ValueError(
            f"{source.title}: {source.label(layer)} is in {layer.unit or 'no unit'}, and is not a "
            f"variance or its inverse. Square deviations, or choose another with `{choice}`."
        )
    if (power == 2) != (option == "variance"):
        held = "a variance" if power == 2 else "an inverse variance"
        note(f"{source.title}: {source.label(layer)} is {held}, and is taken as one.")
    values = layer.read()
    gaps = is_gap(values)
    if power == 2:
        values = np.divide(1, values, out=np.full(values.shape, -1.0), where=values != 0)
    values = np.where(gaps, 0, values)
    geometry = sky.geometry
    if not absolute and isinstance(geometry, Healpix) and isinstance(layer.geometry, Healpix):
        return geometry.average(values, layer.geometry)
    values = np.nan_to_num(geometry.gather(values, layer.geometry, source.title))
    if not (absolute and scaled):
        return values
    if not sky.unit and not is_temperature(root):
        return values
    if not sky.unit:
        note(f"The map states no unit. For a variance in {layer.unit}, it is taken to be in µK.")
    return values / conversion(root, sky.unit or "uK") ** 2
