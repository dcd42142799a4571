"""Filling a patch's small holes, so that a quadratic estimator need not taper them.

A hole gets the conditional mean C_hs C_ss⁻¹ d of the seen pixels d about it, where C is the
covariance of Q and U: the lensed CMB, any excess, and the noise. That has next to no B, so it adds
next to nothing to an EB estimator.
"""

from functools import lru_cache

import numpy as np
from scipy import linalg, ndimage

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.operators import rotate
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import as_complex, pure_modes

_WIDEST = 20  # pixels across a hole that is filled
_SHORE = 4  # pixels about it that are used
_PLANE_SIDE = 256  # pixels of the torus on which the covariance is tabulated
_LEAST_VARIANCE = 1e-3  # µK²: what a pixel has beyond any band-limited sky


class Holes:
    """The holes of one patch.

    Attributes:
        fills: Each hole's pixels, those about it, and the matrix from the latter to the former.
        closed: The patch with these holes counted as seen.
        taper: What the estimates on `closed` are multiplied by.
        edge: 0 in these holes and 1 elsewhere.
    """

    def __init__(self, patch: Patch, spectra: Spectra) -> None:
        self.fills: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self.edge, self.closed = np.ones(patch.grid.shape, np.float32), patch
        found = [] if patch.depth is None else small_holes(patch.seen, _WIDEST)
        if found:
            assert patch.depth is not None
            table, noise = _covariances(patch, spectra)
            for hole, shore in found:
                among = _between(table, shore, shore, patch.grid)
                extra = noise * (1 / patch.depth.take(shore) - 1).clip(0) + _LEAST_VARIANCE
                among[np.diag_indices_from(among)] += np.repeat(extra, 2)
                across = _between(table, shore, hole, patch.grid)
                weights = linalg.cho_solve(linalg.cho_factor(among), across).T
                self.fills.append((hole, shore, weights.astype(np.float32)))
                self.edge.flat[hole] = 0
            depth = np.where(self.edge, patch.depth, 1).astype(np.float32)
            self.closed = Patch(patch.experiment, patch.grid, patch.periodic, depth)
        self.taper = pure_modes(self.closed).taper ** 2
        self.window = self.taper * self.edge

    def filled(self, qu: np.ndarray, rotation: float) -> np.ndarray:
        """Q and U, [y, x, 2], of a sky that is turned by this uniform angle in radians."""
        polarization = as_complex(qu)
        forth, back = rotate(1, np.array([rotation, -rotation], np.float32))
        for hole, shore, weights in self.fills:
            known = (polarization.take(shore) * back).view(np.float32)
            polarization.flat[hole] = (weights @ known).view(np.complex64) * forth
        return polarization[..., None].view(np.float32)


holes = lru_cache(maxsize=4)(Holes)


def small_holes(seen: np.ndarray, widest: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pixels of each gap that is narrow and clear of the rim, and the seen ones about it."""
    labels, _ = ndimage.label(~seen, np.ones((3, 3)))
    pixels, found = np.arange(seen.size).reshape(seen.shape), []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        sides = zip(box, seen.shape, strict=True)
        if all(0 < s.start < s.stop < min(n, s.start + widest + 1) for s, n in sides):
            near = tuple(slice(max(s.start - _SHORE, 0), s.stop + _SHORE) for s in box)
            hole = labels[near] == label
            shore = seen[near] & (ndimage.distance_transform_edt(~hole) <= _SHORE)
            found.append((pixels[near][hole], pixels[near][shore]))
    return found


def _covariances(patch: Patch, spectra: Spectra) -> tuple[np.ndarray, float]:
    """<Q Q>, <Q U> and <U U> at each separation, [y, x, 2, 2], and a pixel's noise variance."""
    plane, experiment = Flat((_PLANE_SIDE, _PLANE_SIDE), patch.grid.pixel), patch.experiment
    ell, of_sky = plane.ell, experiment.kept_of_sky(plane) ** 2
    noise = experiment.noise_power(ell) * experiment.kept_of_noise(plane) ** 2
    ee, bb = (
        (plane.on_modes(cl) * experiment.transfer(ell) ** 2 + share * experiment.excess_power(ell))
        * of_sky
        + noise
        for cl, share in ((spectra.ee_lensed, experiment.excess_ee), (spectra.bb_lensed, 1))
    )
    cosine, sine = plane.fourth_harmonics * (ee - bb) / 2
    power = np.array([[(ee + bb) / 2 + cosine, sine], [sine, (ee + bb) / 2 - cosine]])
    table = fourier.irfft2(power[plane.half], plane.shape) / plane.step**2
    return table.transpose(2, 3, 0, 1).copy(), float(noise.mean()) / plane.step**2


def _between(table: np.ndarray, rows: np.ndarray, columns: np.ndarray, grid: Flat) -> np.ndarray:
    """The covariance of two lists of pixels, with Q and U in turn."""
    dy, dx = (
        a[:, None] - b
        for a, b in zip(*(np.divmod(p, grid.shape[1]) for p in (rows, columns)), strict=True)
    )
    return table[dy, dx].swapaxes(1, 2).reshape(2 * len(rows), 2 * len(columns))
