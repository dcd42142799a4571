"""Checking what the user passed to `inpaint`, and putting it in the package's own terms."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from resunet_cmb.common.healpix_files import SEEN_ABOVE, check_mask, is_gap
from skyreconnet.exact.solver import field_groups
from skyreconnet.grids import Grid, Sphere, fitted_trend, grid_of, is_healpix_stack
from skyreconnet.harmonics import gaussian_beam

MIN_SEEN_PIXELS = 30
_BRIGHTEST_DEVIATIONS = 12
_WEAKEST_TREND = 0.03  # as in a cap of about a third of the sky
_SPECTRUM_PLACES = {"tt": (0, 0), "ee": (1, 1), "bb": (2, 2), "te": (0, 1)}


@dataclass(frozen=True)
class Observed:
    """A masked map. Its arrays are [fields, size]."""

    grid: Grid
    shape: tuple[int, ...]  # of the user's array
    values: np.ndarray  # zero where not seen
    seen: np.ndarray

    def standardised(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split into trend + scale × standard. Returns standard, trend (of T) and scale."""
        trend = fitted_trend(self.grid, self.values[0], self.seen[0])
        standard = self.values.copy()
        standard[0] -= trend * self.seen[0]
        scale = np.empty((len(standard), 1))
        for group in field_groups(len(standard)):
            scale[group] = np.sqrt(np.mean(standard[group][self.seen[group]] ** 2))
        return standard / np.where(scale > 0, scale, 1), trend, scale


def warn_if_unlike_a_sky(sphere: Sphere, standard: np.ndarray, seen: np.ndarray) -> None:
    """Say when a standardised sky, [fields, npix], breaks what the fills assume of it."""
    if (peak := np.abs(standard).max()) > _BRIGHTEST_DEVIATIONS:
        warnings.warn(
            f"A seen pixel lies {peak:.0f} deviations from the mean. Sources or Galactic emission "
            "left outside the mask spread their power over every sample. Mask them too.",
            stacklevel=2,
        )
    trends = sphere.trends()[:, seen[0]]
    if np.linalg.eigvalsh(trends @ trends.T / trends.shape[1])[0] < _WEAKEST_TREND:
        warnings.warn(
            "The seen sky is too small to fix the monopole and the dipole. Trust the fill only "
            "near the seen pixels.",
            stacklevel=2,
        )


def observe(
    sky: Any, mask: Any, pol_mask: Any = None, variance: Any = None, threshold: float = SEEN_ABOVE
) -> Observed:
    """Combine the masks with the gaps (NaN, UNSEEN, masked entries, infinite variance)."""
    values = _real_array(sky, "map")
    shape = values.shape
    grid = grid_of(_map_shape(shape))
    values = values.reshape(-1, grid.size)
    seen = ~is_gap(values)
    if mask is not None:
        rows = len(values) if pol_mask is None else 1
        seen[:rows] &= _seen(mask, grid, len(values), threshold)[:rows]
    if pol_mask is not None:
        if len(values) == 1:
            raise ValueError("A polarization mask needs a map of I, Q and U, [3, npix].")
        seen[1:] &= _seen(pol_mask, grid, 3, threshold)[1:]
    if variance is not None:
        seen &= ~is_gap(_variance_maps(variance, values.shape))
    seen[1:] = seen[1:].all(axis=0)
    if (count := seen.sum(axis=1).min()) < MIN_SEEN_PIXELS:
        raise ValueError(
            f"The mask is empty or nearly so: it leaves {count} seen pixels, and a fill needs "
            f"{MIN_SEEN_PIXELS}. A mask is 1 where the sky was seen."
        )
    if seen.all():
        raise ValueError(
            "Nothing is hidden, so there is nothing to fill. Give a mask that is 0 in the holes, "
            "or mark them in the map with NaN or UNSEEN."
        )
    return Observed(grid, shape, np.where(seen, values, 0.0), seen)


def noise_variance(observed: Observed, noise: float | None, variance: Any) -> np.ndarray | None:
    """Return the stated variance of each pixel, which broadcasts to [fields, size]."""
    if variance is not None:
        if noise is not None:
            raise ValueError("Give a noise level or a variance map, not both.")
        maps = _variance_maps(variance, observed.values.shape)
        if (maps[observed.seen] <= 0).any():
            raise ValueError("The variance must be positive in every seen pixel.")
        typical = np.mean(maps, axis=1, where=observed.seen, keepdims=True)
        return np.where(observed.seen, maps, typical)
    if noise is None:
        return None
    if not 0 <= noise < np.inf:
        raise ValueError(f"The noise must be zero or positive, not {noise}.")
    assert isinstance(observed.grid, Sphere)
    polarization_factor = np.array([[1.0], [2.0], [2.0]])[: len(observed.values)]
    return (noise / observed.grid.pixel_arcmin) ** 2 * polarization_factor


def signal_spectra(observed: Observed, cl: Any, beam: float | None) -> np.ndarray | None:
    """Return the stated spectra with the beam applied, [fields, fields, ℓ]."""
    if beam is not None and not 0 <= beam < np.inf:
        raise ValueError(f"The beam must be a FWHM in arcmin, zero or positive, not {beam}.")
    if cl is None:
        return None
    sphere, fields = observed.grid, len(observed.values)
    assert isinstance(sphere, Sphere)
    if not isinstance(cl, Mapping):
        rows = np.atleast_2d(_real_array(cl, "spectrum"))
        if rows.ndim > 2 or len(rows) not in (1, 4, 6):
            raise ValueError(
                f"cl has shape {rows.shape}. Give TT as [ℓ], or TT, EE, BB, TE as [4, ℓ]."
            )
        cl = dict(zip(_SPECTRUM_PLACES, rows, strict=False))
    named = {name.lower(): spectrum for name, spectrum in cl.items()}
    spectra = np.zeros((fields, fields, sphere.lmax + 1))
    for name, (row, column) in list(_SPECTRUM_PLACES.items())[: 1 if fields == 1 else 4]:
        if name not in named:
            raise ValueError(f"The spectra lack {name.upper()}. I, Q, U need TT, EE, BB and TE.")
        spectrum = _real_array(named[name], "spectrum")[2 : sphere.lmax + 1]
        if len(spectrum) < 2 * sphere.nside - 1:
            raise ValueError(
                f"The spectrum ends at ℓ = {len(spectrum) + 1}, and {sphere} has modes up to "
                f"{sphere.lmax}. Extend it, or give none, and it is estimated."
            )
        if not np.isfinite(spectrum).all() or (row == column and (spectrum < 0).any()):
            raise ValueError(f"The {name.upper()} spectrum has negative or non-finite values.")
        spectra[[row, column], [column, row], 2 : len(spectrum) + 2] = spectrum
    if fields > 1 and (spectra[0, 1] ** 2 > 1.0001 * spectra[0, 0] * spectra[1, 1]).any():
        raise ValueError("TE² exceeds TT × EE. The order of the spectra is TT, EE, BB, TE.")
    beams = np.array([gaussian_beam(beam or 0, sphere.lmax, spin) for spin in (0, 2, 2)[:fields]])
    return spectra * beams * beams[:, None]


def _real_array(values: Any, name: str) -> np.ndarray:
    array = np.ma.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"The {name} must be an array of real numbers, not of {array.dtype}.")
    return np.ma.filled(array.astype(float, copy=False), np.nan)


def _map_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 2 or not is_healpix_stack(shape):
        return shape
    if shape[0] not in (1, 3):
        raise ValueError(
            f"The map has shape {shape}. Give one sky at a time: T as [npix], or I, Q, U as "
            "[3, npix]."
        )
    return shape[1:]


def _seen(mask: Any, grid: Grid, fields: int, threshold: float) -> np.ndarray:
    """Return rows for T, Q and U from a mask of one row, of T and P, or of T, Q and U."""
    weights = _real_array(mask, "mask")
    rows = weights.shape[: weights.ndim - len(grid.shape)]
    if weights.shape[len(rows) :] != grid.shape or rows not in [(), (1,), (2,), (3,)][: fields + 1]:
        raise ValueError(
            f"The mask has shape {weights.shape}, and the map's pixels have {grid.shape}. They "
            "must match."
        )
    seen = check_mask(weights).reshape(-1, grid.size) > threshold
    return seen[[0, min(1, len(seen) - 1), -1]]


def _variance_maps(variance: Any, shape: tuple[int, ...]) -> np.ndarray:
    maps = np.atleast_2d(_real_array(variance, "variance"))
    if maps.shape not in (shape, (1, shape[1])):
        raise ValueError(f"The variance has shape {np.shape(variance)}, and the map has {shape}.")
    return maps if maps.shape == shape else maps * np.array([[1.0], [2.0], [2.0]])
