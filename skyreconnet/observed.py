"""What a user passes to `inpaint`, checked and put in the package's own terms."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from resunet_cmb.common.geometry import Healpix, Lattice, is_survey_image, lattice_of
from resunet_cmb.common.geometry.plane_waves import LARGEST_RADIUS
from resunet_cmb.common.instrument import spherical_beam
from resunet_cmb.common.io.curves import read_beams, read_cmb_spectra
from resunet_cmb.common.io.maps import Columns, read_sky
from resunet_cmb.common.io.ordering import require_true_ordering
from resunet_cmb.common.io.weights import SEEN_ABOVE, SEEN_SHARE, read_ivar, read_mask
from resunet_cmb.common.notices import note
from resunet_cmb.common.skymap import SkyMap, shared_by_q_and_u
from resunet_cmb.common.units import is_number, microkelvin_per, number_in
from skyreconnet.gaussian.conditional import field_groups

MIN_SEEN_PIXELS = 30
NSIDES = (2, 4096)
IMAGE_SIDES = (8, 4096)
POLARIZATION_VARIANCE = np.array([[1.0], [2.0], [2.0]])  # of I, Q and U, over that of I
_PATCH_RADIUS = math.acos(1 / 3)  # of a cap of a third of the sky, which no longer fixes the dipole
_SPECTRUM_PLACES = {"tt": (0, 0), "ee": (1, 1), "bb": (2, 2), "te": (0, 1)}


def observed_sky(
    sky: Any,
    mask: Any = None,
    *,
    pol_mask: Any = None,
    variance: Any = None,
    ivar: Any = None,
    threshold: float = SEEN_ABOVE,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
    columns: Columns = None,
    mask_column: Columns = None,
    pol_mask_column: Columns = None,
    variance_columns: Columns = None,
    ivar_column: Columns = None,
    polarized: bool = True,
) -> SkyMap:
    """Return a map with its masks and noise. `inpaint` explains the arguments."""
    if not 0 <= threshold < 1:
        raise ValueError(f"`threshold` must be 0 or more, and below 1, not {threshold}.")
    for name, source, choice in (
        ("mask_column", mask, mask_column),
        ("pol_mask_column", pol_mask, pol_mask_column),
        ("variance_columns", variance, variance_columns),
        ("ivar_column", ivar, ivar_column),
    ):
        if source is None and choice is not None:
            raise ValueError(f"`{name}` needs `{name.rpartition('_')[0]}`.")
    if variance is not None and ivar is not None:
        raise ValueError("Give `variance` or `ivar`, not both.")
    was_read = isinstance(sky, SkyMap)
    if not was_read:
        how: dict[str, Any] = {"unit": unit and str(unit), "convention": convention, "nest": nest}
        sky = read_sky(sky, columns=columns, polarized=polarized, **how)
    is_survey = is_survey_image(sky.geometry)
    if not (is_survey or _is_within(sky, LARGEST_RADIUS)):
        require_supported(lattice(sky))
    if pol_mask is not None and len(sky.components) == 1:
        raise ValueError("A polarization mask needs a map of I, Q and U, [3, npix].")
    seen = np.ones_like(sky.seen)
    for option, weights, column, rows in (
        ("mask", mask, mask_column, slice(None if pol_mask is None else 1)),
        ("pol_mask", pol_mask, pol_mask_column, slice(1, None)),
    ):
        if weights is not None:
            how = {"column": column, "threshold": threshold, "option": option}
            seen[rows] = read_mask(weights, sky.geometry, sky.components[rows], sky.form, **how)
    keeps_outside = is_survey and not was_read
    if keeps_outside:
        seen &= ~_padding(sky, seen[0])
    seen = shared_by_q_and_u(seen & sky.seen, sky.components)
    for option, weights, column in (
        ("variance", variance, variance_columns),
        ("ivar", ivar, ivar_column),
    ):
        if weights is not None:
            found = read_ivar(
                weights, replace(sky, seen=seen), columns=column, option=option, absolute=True
            )
            sky, seen = (
                replace(sky, ivar=found),
                shared_by_q_and_u(seen & (found > 0), sky.components),
            )
    if keeps_outside:
        unseen_values = np.where(sky.seen[~seen], sky.values[0][~seen], np.nan)
        np.copyto(sky.values, 0, where=~seen)  # it is our own copy, and too large for another
        sky = replace(sky, seen=seen, unseen_values=unseen_values)
    elif not np.array_equal(seen, sky.seen):
        sky = sky.masked(seen)
    if (count := sky.seen.sum(axis=1).min()) < MIN_SEEN_PIXELS:
        raise ValueError(
            f"The mask is empty or nearly so: it leaves {count} seen pixels, and a fill needs "
            f"{MIN_SEEN_PIXELS}. A mask is 1 where the sky was seen."
        )
    require_true_ordering(sky, stated=was_read or nest is not None)
    return sky


def _padding(sky: SkyMap, unmasked: np.ndarray) -> np.ndarray:
    """Map-makers write zeros where they have no data. A lone zero, or a count of 0, is a value."""
    zero, first = ((sky.values[0] == 0) & sky.seen).all(axis=0), sky.values[0, 0]
    if not zero.any() or np.array_equal(first, first.round()):
        return np.zeros(first.shape, bool)
    padding = ndimage.binary_opening(zero.reshape(sky.geometry.shape), np.ones((2, 2))).ravel()
    if count := np.count_nonzero(padding & unmasked):
        note(f"Took {count:,} pixels that are exactly 0 as gaps.")
    return padding


def lattice(sky: SkyMap) -> Lattice:
    """A map's pixels with their neighbours: HEALPix's, or an image's rows and columns."""
    geometry = sky.geometry
    return geometry if isinstance(geometry, Healpix) else lattice_of(geometry.shape)


def pixels_to_fill(sky: SkyMap, *, exact: bool) -> Lattice:
    """The whole sphere, but for the exact fill of a small patch, which stays within its outline."""
    grid = lattice(sky)
    if not isinstance(grid, Healpix):
        return grid
    is_small = exact and _is_within(sky, LARGEST_RADIUS)
    return grid.with_gaps_closed() if is_small else Healpix(grid.nside)


def require_supported(grid: Lattice) -> None:
    if isinstance(grid, Healpix):
        if not NSIDES[0] <= grid.nside <= NSIDES[1]:
            raise ValueError(
                f"A fill takes Nside {NSIDES[0]} to {NSIDES[1]}, or any in a partial file that "
                f"lies within {math.degrees(LARGEST_RADIUS):.0f}° of its middle. This map has "
                f"{grid}. Degrade it, or cut it up."
            )
    elif not all(IMAGE_SIDES[0] <= side <= IMAGE_SIDES[1] for side in grid.shape):
        raise ValueError(
            f"An image of {grid} is not supported. Each side needs {IMAGE_SIDES[0]} to "
            f"{IMAGE_SIDES[1]} pixels."
        )


def patch_around(sky: SkyMap) -> Healpix | None:
    """If a file lists only a small part of the sky, those pixels and the holes among them."""
    grid = lattice(sky)
    if isinstance(grid, Healpix) and _is_within(sky, _PATCH_RADIUS):
        return grid.with_gaps_closed()
    return None


def _is_within(sky: SkyMap, radius: float) -> bool:
    return isinstance(sky.geometry, Healpix) and sky.geometry.cap[1] < radius


def degraded(sky: SkyMap, coarse: Healpix) -> SkyMap:
    """Average the seen pixels on a coarser sphere. A pixel with too few of them is hidden."""
    fine = sky.geometry
    assert isinstance(fine, Healpix)
    share = np.array([coarse.average(row, fine) for row in sky.seen])
    total = np.array([coarse.average(row, fine) for row in sky.values[0]])
    seen = share >= SEEN_SHARE
    values = seen * total / np.maximum(share, SEEN_SHARE)
    return replace(sky, geometry=coarse, values=values[None], seen=seen, ivar=None)


def fitted_trend(grid: Lattice, values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return the monopole and dipole, or the plane, that fits the seen pixels of a map best."""
    trends = grid.trends()
    known = trends[:, seen]
    # On a small patch the trends are nearly degenerate. The cut-off keeps the fit bounded.
    inverse = np.linalg.pinv(known @ known.T, rcond=1e-10, hermitian=True)
    return inverse @ (known @ values[seen]) @ trends


class Standardised(NamedTuple):
    """A map as trend + scale × maps, so that no fill depends on its unit."""

    maps: np.ndarray  # [fields, size]: of unit variance where seen, and 0 elsewhere
    trend: np.ndarray  # [size], of the first field
    scale: np.ndarray  # [fields, 1]; Q and U have the same

    @classmethod
    def of(cls, sky: SkyMap) -> "Standardised":
        maps, seen = sky.values[0].copy(), sky.seen
        trend = fitted_trend(lattice(sky), maps[0], seen[0])
        maps[0] -= trend * seen[0]
        scale = np.empty((len(maps), 1))
        for group in field_groups(len(maps)):
            scale[group] = np.sqrt(np.mean(maps[group][seen[group]] ** 2))
        return cls(maps / np.where(scale > 0, scale, 1), trend, scale)


def stated_noise(sky: SkyMap, noise: float | None) -> float | None:
    """From µK-arcmin to the map's unit × arcmin. A map that states no unit is taken as in µK."""
    if noise is None:
        return None
    if sky.ivar is not None:
        raise ValueError("Give `noise`, or `variance` or `ivar`, not both.")
    noise = number_in("uK arcmin", noise, "noise")
    if not 0 <= noise < np.inf:
        raise ValueError(f"`noise` must be zero or positive, not {noise}.")
    return noise / microkelvin_per(sky.unit or "uK")


def noise_variance(sky: SkyMap, noise: float | None) -> np.ndarray | None:
    """Return the stated variance of each HEALPix pixel, which broadcasts to [fields, size].

    White noise Δ gives Δ² / Ω_pixel in T. A hole in `ivar` gets the depth of the pixels about it.
    """
    sphere = sky.geometry
    assert isinstance(sphere, Healpix)
    if sky.ivar is None:
        factors = POLARIZATION_VARIANCE[: len(sky.components)]
        return None if noise is None else (noise / sphere.pixel_arcmin) ** 2 * factors
    variance = np.divide(1, sky.ivar, out=np.zeros(sky.seen.shape), where=sky.ivar > 0)
    for row in variance:
        _continue_into_gaps(sphere, row)
    return variance


def _continue_into_gaps(sphere: Healpix, values: np.ndarray) -> None:
    """Give each 0 the value of the nearest positive pixel, in place."""
    gaps = np.flatnonzero(values == 0)
    if len(gaps):
        around = sphere.neighbours(gaps)
        shore = np.unique(around[(around >= 0) & (values[around] > 0)])
        nearest = KDTree(sphere.positions(shore)).query(sphere.positions(gaps))[1]
        values[gaps] = values[shore[nearest]]


def signal_spectra(sky: SkyMap, cl: Any, beam: Any) -> np.ndarray | None:
    """Return the stated spectra times their beams, b_ℓ^X b_ℓ^Y C_ℓ^XY, [fields, fields, ℓ].

    On HEALPix they reach the map's highest ℓ, and on an image their own.
    """
    if cl is None:
        return None
    geometry, fields, named = sky.geometry, len(sky.components), read_cmb_spectra(cl, sky.unit)
    lmax, reach = max(map(len, named.values())) - 1, 0
    if isinstance(geometry, Healpix):
        lmax, reach = geometry.lmax, 2 * geometry.nside
    spectra = np.zeros((fields, fields, lmax + 1))
    for name, (row, column) in list(_SPECTRUM_PLACES.items())[: 1 if fields == 1 else 4]:
        if name not in named:
            raise ValueError(f"The spectra lack {name.upper()}. I, Q, U need TT, EE, BB and TE.")
        spectrum = named[name][2 : lmax + 1]
        if len(spectrum) < reach - 1:
            raise ValueError(
                f"The spectrum ends at ℓ = {len(spectrum) + 1}, and {geometry} has modes up to "
                f"{lmax}. Extend it, or give none, and it is estimated."
            )
        if row == column and (spectrum < 0).any():
            raise ValueError(f"The {name.upper()} spectrum has negative values.")
        spectra[[row, column], [column, row], 2 : len(spectrum) + 2] = spectrum
    if fields > 1 and (spectra[0, 1] ** 2 > 1.0001 * spectra[0, 0] * spectra[1, 1]).any():
        raise ValueError("TE² exceeds TT × EE. The order of the spectra is TT, EE, BB, TE.")
    beams = _beams(beam, fields, lmax, reach)
    return spectra * beams * beams[:, None]


def _beams(beam: Any, fields: int, lmax: int, reach: int) -> np.ndarray:
    """b_ℓ of T, or of T, E and B. A table must go up to `reach`."""
    if beam is None or is_number(beam):
        width = 0.0 if beam is None else number_in("arcmin", beam, "beam")
        if not 0 <= width < np.inf:
            raise ValueError(f"`beam` must be a FWHM in arcmin, zero or positive, not {beam}.")
        return np.array([spherical_beam(width, lmax, spin) for spin in (0, 2, 2)[:fields]])
    curves = read_beams(beam, ("tt", "ee", "ee")[:fields], reach=reach)
    return np.array([curve(np.arange(lmax + 1)) for curve in curves])
