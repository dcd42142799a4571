"""Checking the maps and options that a user passed, and putting them in the package's own terms."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resunet_cmb.common.curve_files import CurveSource, read_curve
from resunet_cmb.common.experiment import Curve, Experiment, gaussian_beam
from resunet_cmb.common.flat_sky import ARCMIN, PAPER_PIXEL
from resunet_cmb.common.healpix_files import SEEN_ABOVE, check_mask, is_gap
from resunet_cmb.common.image_files import matching_pixels
from resunet_cmb.common.units import microkelvin_per
from resunet_cmb.survey.pixels import FlatPixels, HealpixPixels, ImagePixels, Pixels

_MOST_PIXELS = 2**31
_REFERENCE_ELL = 2000.0  # where a table is compared with a number


@dataclass(frozen=True)
class Observation:
    qu: np.ndarray  # [map, pixel, 2] in µK, and 0 where unseen
    seen: np.ndarray  # [pixel]
    ivar: np.ndarray | None  # [pixel], in any unit
    pixels: Pixels
    experiment: Experiment
    nominal: Experiment  # the white noise and Gaussian beam by which a model is chosen
    periodic: bool
    pixel_window: bool
    is_batch: bool
    wcs: Any = None

    def shaped(self, maps: np.ndarray) -> np.ndarray:
        """Give [map, pixel] or [pixel] the shape and the coordinates of the input."""
        batch = maps.shape[:-1] if self.is_batch else ()
        maps = maps.reshape(*batch, *self.pixels.shape)
        if self.wcs is None:
            return maps
        from pixell import enmap

        return enmap.ndmap(maps, self.wcs)


def observe(
    q: Any,
    u: Any,
    noise: float,
    beam: float | CurveSource | None = None,
    *,
    pixel: float | None = None,
    periodic: bool = False,
    mask: Any = None,
    ivar: Any = None,
    unit: str = "uK",
    nest: bool = False,
    noise_spectrum: CurveSource | None = None,
    transfer: CurveSource | None = None,
    pixel_window: bool = False,
    lmin: float | None = None,
    lmax: float | None = None,
) -> Observation:
    """See `resunet_cmb.reconstruct` for the arguments."""
    experiment, nominal = _instrument(noise, beam, noise_spectrum, transfer)
    lmin, lmax = lmin or 0.0, math.inf if lmax is None else lmax
    if not 0 <= 1.5 * lmin < lmax:
        raise ValueError(f"lmax must be above 1.5 lmin, and lmin 0 or more, not {lmax} and {lmin}.")
    wcs = getattr(q, "wcs", None)
    q, u = (_numbers(maps, name, wcs, np.shape(q)) for name, maps in (("q", q), ("u", u)))
    if q.shape != u.shape:
        raise ValueError(f"q and u must have one shape, not {q.shape} and {u.shape}.")
    pixels = _pixels(q.shape, wcs, pixel, nest)
    size = math.prod(pixels.shape)
    qu = np.empty((q.size // size, size, 2), np.float32)
    seen = ~(is_gap(q) | is_gap(u)).reshape(-1, size).any(0)
    if mask is not None:
        weights = _per_pixel(mask, "mask", pixels, wcs)
        seen &= check_mask(weights) > SEEN_ABOVE
    if ivar is not None:
        ivar = _per_pixel(ivar, "ivar", pixels, wcs)
        if (ivar[seen] < 0).any():
            raise ValueError("ivar is an inverse variance, and must not be negative.")
        seen &= ivar > 0
    if not seen.any():
        raise ValueError("No pixel is seen. A mask is 1 where the sky was seen, and NaN is a gap.")
    for part, maps in zip(np.moveaxis(qu, -1, 0), (q, u), strict=True):
        part[...] = np.where(seen, maps.reshape(-1, size), 0) * microkelvin_per(unit)
    experiment = replace(experiment, lmin=float(lmin), lmax=float(lmax))
    is_batch = q.ndim > len(pixels.shape)
    return Observation(
        qu, seen, ivar, pixels, experiment, nominal, periodic, pixel_window, is_batch, wcs
    )


def _numbers(maps: Any, name: str, wcs: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return real numbers on the pixels of q, with NaN where a masked array hides them."""
    if np.ndim(maps) >= 2 and wcs is not None and getattr(maps, "wcs", wcs) is not wcs:
        maps = matching_pixels(maps, maps.wcs, shape[-2:], wcs, name)
    if np.ma.isMaskedArray(maps):
        maps = np.ma.filled(maps.astype(float), np.nan)
    maps = np.asarray(maps)
    if maps.dtype.kind not in "fiub":
        raise ValueError(f"{name} must hold real numbers, not {maps.dtype}.")
    return maps if maps.dtype.kind == "f" else maps.astype(np.float32)


def _per_pixel(weights: Any, name: str, pixels: Pixels, wcs: Any) -> np.ndarray:
    weights = _numbers(weights, name, wcs, pixels.shape)
    if weights.shape != pixels.shape:
        raise ValueError(f"{name} must have one map's shape, {pixels.shape}, not {weights.shape}.")
    return np.where(is_gap(weights), 0, weights).ravel()


def _pixels(shape: tuple[int, ...], wcs: Any, pixel: float | None, nest: bool) -> Pixels:
    nside = round(math.sqrt(shape[-1] / 12)) if shape else 0
    is_healpix = nside >= 1 and 12 * nside**2 == shape[-1] and (len(shape) == 1 or nside >= 64)
    if is_healpix and wcs is None and len(shape) <= 2 and 0 not in shape:
        if nside & (nside - 1) and nest:
            raise ValueError(f"A NESTED map's Nside is a power of two, not {nside}.")
        pixels: Pixels = HealpixPixels(nside, nest)
    elif len(shape) not in (2, 3) or min(shape) < 1 or min(shape[-2:]) < 8:
        raise ValueError(
            f"q and u must be maps [y, x] of at least 8 × 8, batches [n, y, x] or HEALPix arrays. "
            f"Their shape is {shape}."
        )
    else:
        flat = wcs is None
        pixels = (
            FlatPixels(shape[-2:], PAPER_PIXEL if pixel is None else pixel)
            if flat
            else ImagePixels(shape[-2:], wcs)
        )
    if math.prod(shape) > _MOST_PIXELS:
        raise ValueError(f"Maps of shape {shape} exceed the limit of 2³¹ pixels. Split them.")
    if pixel is not None and not isinstance(pixels, FlatPixels):
        raise ValueError("pixel is for bare arrays. This map's coordinates give its own.")
    return pixels


def _instrument(
    noise: float,
    beam: float | CurveSource | None,
    noise_spectrum: CurveSource | None,
    transfer: CurveSource | None,
) -> tuple[Experiment, Experiment]:
    """Return the instrument, and the white, Gaussian one that is most like it."""
    if not isinstance(noise, numbers.Real):
        raise ValueError(f"noise must be Δ_T in µK-arcmin, not {noise!r}.")
    tables = [] if transfer is None else [read_curve(transfer, "transfer function")]
    if beam is None or isinstance(beam, numbers.Real):
        experiment = nominal = Experiment.of(float(noise), None if beam is None else float(beam))
    else:
        tables.append(read_curve(beam, "beam"))  # type: ignore[arg-type]
        loss = math.log(max(float(tables[-1](np.array(_REFERENCE_ELL))), 1e-30))
        width = math.sqrt(max(loss / math.log(gaussian_beam(np.array(_REFERENCE_ELL), 1.0)), 0))
        experiment, nominal = Experiment.of(noise, 0.0), Experiment.of(noise, round(width, 2))
    for curve in tables:
        if not 0.5 < max(curve.values) < 1.5:
            raise ValueError(
                f"A beam or transfer function peaks near 1, not at {max(curve.values):.3g}. "
                "Normalise it."
            )
    if tables:
        ell = np.unique(np.concatenate([curve.ell for curve in tables]))
        product = Curve.of(ell, np.prod([curve(ell) for curve in tables], axis=0))
        experiment = replace(experiment, transfer_curve=product)
    if noise_spectrum is not None:
        curve = read_curve(noise_spectrum, "noise spectrum")
        level = math.sqrt(curve(np.array(_REFERENCE_ELL)) / 2) / ARCMIN
        if not noise / 2 <= level <= 2 * noise:
            raise ValueError(
                f"At ℓ = 2000 the noise spectrum gives Δ_T = {level:.2g} µK-arcmin, and noise is "
                f"{noise:g}. It must be plain C_ℓ of Q or U in µK², not divided by the beam."
            )
        experiment = replace(experiment, noise_curve=curve)
    return experiment, nominal
