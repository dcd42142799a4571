"""What a user says of a map and its instrument, checked and put in the package's own terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from resunet_cmb.common.directional import Pattern, Stripes
from resunet_cmb.common.geometry import Flat, Healpix, WcsImage
from resunet_cmb.common.instrument import Curve, Experiment, gaussian_beam, white_level
from resunet_cmb.common.io.curves import CurveSource, read_beams, read_noise_spectrum, read_transfer
from resunet_cmb.common.io.maps import Columns, read_polarization
from resunet_cmb.common.io.ordering import require_true_ordering
from resunet_cmb.common.io.weights import read_fourier_plane, read_ivar, read_mask
from resunet_cmb.common.notices import note
from resunet_cmb.common.resolution import ANY_PIXEL
from resunet_cmb.common.skymap import SkyMap
from resunet_cmb.common.units import is_number, microkelvin_per, number_in
from resunet_cmb.survey.companions import Reading, with_splits

LEAST_OCTAVE = 1.5  # lmax over lmin
_GUESSED_NOISE = 1.0  # µK-arcmin
_NOMINAL_NOISES = (0.2, 100.0)  # µK-arcmin: the range of the shipped models that have a beam
_WIDEST_STRIPE = 1000
_SHORTEST_SIDE = 8  # pixels
_REFERENCE_ELL = 2000.0  # where a table is compared with a number
_FAINT_BEAM = 0.1
_CREDIBLE_DEVIATION = (1.0, 200.0)  # µK in a pixel. The units lie further apart than these.
_DEVIATION_PER_MEDIAN = 1.48  # of a Gaussian, over its median absolute deviation


@dataclass(frozen=True)
class TemperatureMap:
    sky: SkyMap  # T in µK. Without weights of its own, it has those of Q and U.
    experiment: Experiment
    lmax: float  # beyond which it is not used
    noise_is_stated: bool  # if not, it is taken to be that of Q and U, over √2


@dataclass(frozen=True)
class Observation:
    sky: SkyMap  # Q and U in µK
    experiment: Experiment
    nominal: Experiment  # the white noise and Gaussian beam by which a model is chosen
    reading: Reading
    periodic: bool = False
    pixel_window: bool = False
    pixel_range: tuple[float, float] = ANY_PIXEL  # arcmin: of those that the estimator takes
    noise_is_stated: bool = True  # if not, the experiments' is a guess for the map to correct
    differences: np.ndarray | None = None  # of the splits, [k - 1, map, 2, pixel] in µK
    temperature: TemperatureMap | None = None

    def with_noise_times(self, factor: float) -> "Observation":
        """Filters follow any noise, so the nearest model serves for one that was measured."""
        quietest, loudest = _NOMINAL_NOISES
        nominal = replace(
            self.nominal, noise=min(max(self.nominal.noise * factor, quietest), loudest)
        )
        experiment = self.experiment.with_noise_times(factor)
        of_t = self.temperature
        if of_t and not of_t.noise_is_stated:
            of_t = replace(of_t, experiment=of_t.experiment.with_noise_times(factor))
        return replace(
            self, experiment=experiment, nominal=nominal, noise_is_stated=True, temperature=of_t
        )

    @property
    def count(self) -> int:
        return len(self.sky.values)

    @property
    def is_batch(self) -> bool:
        return bool(self.sky.form.leading)

    @property
    def seen(self) -> np.ndarray:
        return self.sky.seen[0]

    @cached_property
    def ivar(self) -> np.ndarray | None:
        """1 over the mean of the variances of Q and U, [pixel], in any unit."""
        if self.sky.ivar is None:
            return None
        q, u = self.sky.ivar
        share = np.divide(u, q + u, out=np.zeros_like(q), where=self.seen)
        return 2 * q * share


def observed_sky(
    q: Any,
    u: Any = None,
    *,
    pixel: float | None = None,
    mask: Any = None,
    ivar: Any = None,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
    columns: Columns = None,
    mask_column: Columns = None,
    ivar_column: Columns = None,
) -> tuple[SkyMap, Reading]:
    """Return Q and U in µK with their mask and weights, and how they were read.

    `reconstruct` explains the arguments.
    """
    if (mask is None and mask_column is not None) or (ivar is None and ivar_column is not None):
        raise ValueError("`mask_column` needs `mask`, and `ivar_column` needs `ivar`.")
    unit = None if unit is None else str(unit)
    sky = read_polarization(q, u, columns=columns, unit=unit, convention=convention, nest=nest)
    if not isinstance(sky.geometry, Healpix) and min(sky.geometry.shape) < _SHORTEST_SIDE:
        raise ValueError(f"Q and U need 8 × 8 pixels or more. Their shape is {sky.geometry.shape}.")
    if mask is not None:
        sky = sky.masked(read_mask(mask, sky.geometry, "QU", sky.form, column=mask_column))
    if ivar is not None:
        sky = sky.weighted(read_ivar(ivar, sky, columns=ivar_column, option="ivar", absolute=False))
    sky = _without_padding(sky)
    if not sky.seen.any():
        raise ValueError(
            "No pixel is seen. A mask is 1 where the sky was seen, and NaN or Q = U = 0 is a gap."
        )
    require_true_ordering(sky, stated=nest is not None)
    sky = _with_pixel(sky, pixel)
    own_unit = sky.unit or (_evident_unit(sky) if sky.form.path else "uK")
    factor = microkelvin_per(own_unit)
    sky = replace(sky, values=sky.values if factor == 1 else sky.values * factor, unit="uK")
    return sky, Reading(own_unit, unit, convention, nest, columns)


def observe(
    sky: SkyMap,
    reading: Reading,
    noise: float | None,
    beam: float | CurveSource | None = None,
    *,
    periodic: bool = False,
    noise_spectrum: CurveSource | None = None,
    transfer: CurveSource | None = None,
    stripes: Sequence[float] | None = None,
    transfer_2d: Any = None,
    noise_2d: Any = None,
    pixel_window: bool = False,
    lmin: float | None = None,
    lmax: float | None = None,
    splits: Any = None,
) -> Observation:
    """Add the instrument to a sky. `reconstruct` explains the arguments."""
    lmin, lmax = lmin or 0.0, math.inf if lmax is None else lmax
    if not 0 <= LEAST_OCTAVE * lmin < lmax:
        raise ValueError(
            f"`lmax` must be above {LEAST_OCTAVE} times `lmin`, and that 0 or more. They are "
            f"{lmax} and {lmin}."
        )
    if noise is None and beam is None:
        raise ValueError("Give `beam`, the FWHM in arcmin, or the `noise` of a paper's experiment.")
    noise_curve = None if noise_spectrum is None else read_noise_spectrum(noise_spectrum)
    sky_pattern = _pattern(transfer_2d, sky, "transfer_2d")
    if noise_pattern := _pattern(noise_2d, sky, "noise_2d"):
        if noise_curve:
            raise ValueError("Give `noise_spectrum` or `noise_2d`, not both.")
        noise_curve = Curve.of(noise_pattern.ell, noise_pattern.typical)
    is_stated = noise is not None or noise_curve is not None
    if noise is None:
        noise = _GUESSED_NOISE if noise_curve is None else _level(noise_curve)
    noise = number_in("uK arcmin", noise, "noise")
    tables = [] if transfer is None else [read_transfer(transfer)]
    if sky_pattern:
        tables.append(Curve.of(sky_pattern.ell, np.sqrt(sky_pattern.typical)))
    if beam is None or is_number(beam):
        width = None if beam is None else number_in("arcmin", beam, "beam")
        experiment = nominal = Experiment.of(noise, width)
    else:
        tables += read_beams(beam)  # type: ignore[arg-type]
        experiment, nominal = Experiment.of(noise, 0.0), Experiment.of(noise, _width(tables[-1]))
    if tables:
        ell = np.unique(np.concatenate([curve.ell for curve in tables]))
        product = Curve.of(ell, np.prod([curve(ell) for curve in tables], axis=0))
        experiment = replace(experiment, transfer_curve=product)
    if noise_curve is not None:
        _require_level(noise_curve, noise)
        experiment = replace(experiment, noise_curve=noise_curve)
    experiment = replace(experiment, lmin=float(lmin), lmax=float(lmax), stripes=_stripes(stripes))
    experiment = replace(experiment, sky_pattern=sky_pattern, noise_pattern=noise_pattern)
    observation = Observation(
        sky, experiment, nominal, reading, periodic, pixel_window, noise_is_stated=is_stated
    )
    if splits is None:
        return observation
    if not noise:
        raise ValueError("`splits` measure noise, and `noise` says that there is none. Drop one.")
    sky, differences = with_splits(sky, splits, reading)
    return replace(observation, sky=sky, differences=differences)


def _without_padding(sky: SkyMap) -> SkyMap:
    """Map-makers write zeros where they have no data. No observed pixel has Q = U = 0 exactly."""
    observed = (sky.values != 0).any(axis=1).all(axis=0)
    padding = np.count_nonzero(sky.seen[0] & ~observed)
    if not padding:
        return sky
    note(f"Took the {padding:,} pixels where Q and U are exactly 0 as gaps.")
    return sky.masked(observed)


def _with_pixel(sky: SkyMap, pixel: float | None) -> SkyMap:
    """An image with no sky coordinates is a bare array, with pixels of the side given."""
    geometry = sky.geometry
    if isinstance(geometry, Healpix) or (
        isinstance(geometry, WcsImage) and geometry.wcs.has_celestial
    ):
        if pixel is not None:
            raise ValueError("`pixel` is for bare arrays. This map's coordinates give its own.")
        return sky
    if pixel is None and sky.form.path:
        raise ValueError(
            f"{sky.form.path} has no sky coordinates. Give `pixel`, the side in arcmin, to read "
            "it as a bare array, whose polarization angles start from its x axis."
        )
    if pixel is None:
        return sky
    return replace(sky, geometry=Flat(geometry.shape, number_in("arcmin", pixel, "pixel")))


def _evident_unit(sky: SkyMap) -> str:
    q = sky.values[0, 0]
    q = q[q != 0]
    deviation = _DEVIATION_PER_MEDIAN * np.median(abs(q - np.median(q))) if q.size else 0.0
    low, high = _CREDIBLE_DEVIATION
    for unit in ("uK", "mK", "K"):
        if low < deviation * microkelvin_per(unit) < high:
            note(f"{sky.form.path} states no unit. Its amplitude fits only {unit}.")
            return unit
    raise ValueError(
        f"{sky.form.path} states no unit, and its values fit none. Give `unit`: K, mK or uK."
    )


def _width(beam: Curve) -> float:
    """The FWHM in arcmin of the Gaussian that equals this beam at the reference ℓ.

    A wide beam is compared where it has fallen to a tenth, if that comes sooner.
    """
    faint = np.array(beam.ell)[(np.array(beam.values) < _FAINT_BEAM) & (np.array(beam.ell) > 2)]
    ell = np.array(faint.min(initial=_REFERENCE_ELL))
    loss = math.log(max(float(beam(ell)), 1e-30)) / math.log(gaussian_beam(ell, 1.0))
    return round(math.sqrt(max(loss, 0)), 2)


def _stripes(cuts: Sequence[float] | None) -> Stripes | None:
    if cuts is None:
        return None
    if np.shape(cuts) != (2,) or not all(is_number(c) and 0 <= c <= _WIDEST_STRIPE for c in cuts):
        raise ValueError(
            f"`stripes` must be two multipoles from 0 to {_WIDEST_STRIPE}, below which |ℓx| and "
            f"|ℓy| were removed, not {cuts!r}."
        )
    return Stripes(*map(float, cuts)) if any(cuts) else None


def _pattern(table: Any, sky: SkyMap, option: str) -> Pattern | None:
    if table is None:
        return None
    if isinstance(sky.geometry, Healpix):
        raise ValueError(f"`{option}` lies on an image's Fourier grid. For HEALPix give `stripes`.")
    values = read_fourier_plane(table, sky.geometry.shape, option)
    is_filter = option == "transfer_2d"
    return Pattern.of(
        values**2 if is_filter else values, sky.geometry.pixel_sides, is_filter=is_filter
    )


def _level(noise_curve: Curve) -> float:
    return white_level(noise_curve(np.array(_REFERENCE_ELL)))


def _require_level(noise_curve: Curve, noise: float) -> None:
    level = _level(noise_curve)
    if not noise / 2 <= level <= 2 * noise:
        raise ValueError(
            f"At ℓ = 2000 the noise spectrum gives Δ_T = {level:.2g} µK-arcmin, and `noise` is "
            f"{noise:g}. It must be plain C_ℓ of Q or U in µK², not divided by the beam, under a "
            "name such as N_EE. A bare EE means D_ℓ."
        )
