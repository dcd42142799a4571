"""Band windows: the weight that each band power gives to each multipole of its own field.

For a field with the correlation function ξ, under the weight w and less its mean there, a band
whose own modes have the correlation function K gets the power

    Σ_ij w_i w_j K_ij (ξ_ij - 2 m_i + <m>),      m_i = Σ_j ξ_ij w_j / Σ w.

That is linear in the spectrum, and both functions below give its coefficients, [band, ℓ].
"""

from collections.abc import Sequence

import ducc0
import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.geometry.correlation import SCALAR, correlation, spectrum_of
from resunet_cmb.common.geometry.harmonics import degrees_and_orders, synthesis_at, transpose_at
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.spectra.bands import Bands, Ranges
from resunet_cmb.spectra.pseudo_spectra import Footprint

WINDOW_ELL = np.arange(3501)
_LEAKING_LMAX = 300  # shorter modes add nothing to the bands on the sphere


def couplings(
    footprints: Sequence[Footprint], windows: Sequence[np.ndarray], bands: Bands
) -> np.ndarray:
    """Every band's coefficients. Only those on the sphere have the scale of `Products.gram`."""
    weights = [window * f.owned for f, window in zip(footprints, windows, strict=True)]
    found, ranges = np.zeros((len(bands.field), len(WINDOW_ELL))), bands.ranges(~bands.on_sphere)
    distinct = tuple(dict.fromkeys(ranges))
    flat = in_the_plane(weights, footprints[0].patch, distinct)
    found[~bands.on_sphere] = flat[[distinct.index(own) for own in ranges]]
    cells = np.concatenate([Footprint.cell_sums(weight).ravel() for weight in weights])
    places = np.concatenate([footprint.places for footprint in footprints])
    found[bands.on_sphere, : _LEAKING_LMAX + 1] = _on_the_sphere(cells, places, bands)
    return found


def in_the_plane(weights: Sequence[np.ndarray], patch: Patch, ranges: Ranges) -> np.ndarray:
    """Summed over pieces like `patch`. Unless its sky wraps, sums run on a plane twice as wide."""
    grid, folds = patch.grid, 1 if patch.periodic else 2
    plane = Flat((folds * grid.shape[0], folds * grid.shape[1]), grid.pixel)
    kernels = [((low <= grid.ell) & (grid.ell < high))[grid.half] for low, high in ranges]
    overlap = np.zeros(plane.ell[plane.half].shape)
    of_means = np.zeros((len(ranges), *overlap.shape))
    for weight in (w.astype(float) for w in weights if w.any()):
        modes, own = fourier.padded_rfft2(weight, plane.shape), fourier.rfft2(weight)
        overlap += abs(modes) ** 2
        mean = modes / weight.sum()
        for total, kernel in zip(of_means, kernels, strict=True):
            banded = weight * fourier.irfft2(own * kernel, grid.shape)
            banded_modes = fourier.padded_rfft2(banded, plane.shape)
            total += ((banded.sum() * mean - 2 * banded_modes) * mean.conj()).real
    pairs, found = fourier.irfft2(overlap, plane.shape), []
    ring, squared = plane.ring[plane.half].ravel(), plane.ell[plane.half].ravel() ** 2
    members = np.bincount(ring).clip(1)
    for total, kernel in zip(of_means, kernels, strict=True):
        tiled = np.tile(fourier.irfft2(kernel.astype(complex), grid.shape), (folds, folds))
        per_mode = total + fourier.rfft2(pairs * tiled).real
        # In ℓ², since without its mean a field's longest modes count for that much.
        at, power = (np.bincount(ring, x) / members for x in (squared, per_mode.ravel()))
        found.append(WINDOW_ELL * np.interp(WINDOW_ELL**2, at, power).clip(0))
    return np.array(found)


def _on_the_sphere(weight: np.ndarray, places: np.ndarray, bands: Bands) -> np.ndarray:
    lmax = _LEAKING_LMAX + bands.sphere_lmax
    (ell, m), degrees = degrees_and_orders(lmax), np.arange(lmax + 1)
    window = transpose_at(weight, lmax, places)

    def with_window(alm: np.ndarray) -> np.ndarray:
        return np.bincount(ell, (alm * window.conj()).real * np.where(m > 0, 2, 1))

    theta, quadrature = ducc0.misc.GL_thetas(lmax + 1), ducc0.misc.GL_weights(lmax + 1, 1)
    overlap, found = with_window(window), []
    pairs = correlation(overlap / (2 * degrees + 1), theta, SCALAR) * quadrature
    for low, high in bands.sphere_ranges:
        kernel = ((low <= degrees) & (degrees < high)).astype(float)
        plain = spectrum_of(correlation(kernel, theta, SCALAR) * pairs, theta, SCALAR, lmax)
        banded = weight * synthesis_at(window * kernel[ell], lmax, places) / weight.sum()
        of_means = banded.sum() * overlap / weight.sum()
        of_means -= 2 * with_window(transpose_at(banded, lmax, places))
        found.append((2 * degrees + 1) * plain + of_means)
    return np.array(found)[:, : _LEAKING_LMAX + 1]
