"""The spectrum of a masked map: taper it, then find the smooth spectrum that explains its power."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from resunet_cmb.common.geometry import Healpix, Lattice

_TAPER_PIXELS = (8, 5, 3)
_KEPT_WEIGHT = 0.45
_RELATIVE_WIDTH = 0.2  # of a band at low ℓ
_PEAK_WIDTH, _PEAK_WIDENING = 25, 0.01  # Δℓ that resolves the acoustic peaks, and its growth with ℓ
_MASK_BLUR = 3  # Δℓ, over the root of the share that is seen


def taper(grid: Lattice, seen: np.ndarray, spacing: float) -> np.ndarray:
    """Return the widest smooth taper of the mask that keeps enough of the seen pixels' weight.

    `spacing` is the side of a pixel in the units of the grid's positions.
    """
    if isinstance(grid, Healpix) and grid.listed is not None:
        # A patch's edge needs tapering as much as its holes do.
        wider = grid.with_rim()
        places, within = wider.places(grid.listed), np.zeros(wider.size, bool)
        within[places] = seen
        return _taper(wider, within, spacing)[places]
    return _taper(grid, seen, spacing)


def _taper(grid: Lattice, seen: np.ndarray, spacing: float) -> np.ndarray:
    hidden = np.flatnonzero(~seen)
    if not len(hidden):
        return seen.astype(float)
    shore = np.concatenate(
        [
            part[seen[grid.neighbours(part)].any(axis=1)]
            for part in np.array_split(hidden, 1 + len(hidden) // 2**20)
        ]
    )
    reached, front = ~seen, shore
    for _ in range(_TAPER_PIXELS[0] + 1):
        around = grid.neighbours(front).ravel()
        front = np.unique(around[(around >= 0) & ~reached[around]])
        reached[front] = True
    near = np.flatnonzero(reached & seen)
    distance = KDTree(grid.positions(shore)).query(grid.positions(near))[0] / spacing
    weights = seen.astype(float)
    for width in _TAPER_PIXELS:
        weights[near] = np.sin(np.pi / 2 * np.minimum(distance / width, 1)) ** 2
        if weights @ weights > _KEPT_WEIGHT * np.count_nonzero(seen):
            return weights
    return seen.astype(float)


class SmoothBands:
    """Overlapping triangular bands in ℓ, each of enough modes to measure under a mask."""

    def __init__(
        self, modes: np.ndarray, first: int, seen_share: float, smooth_over: float = 0
    ) -> None:
        """`modes` counts the modes of each ℓ on the full grid. Those below `first` are ignored.

        A spectrum that has no features at low ℓ is measured better in bands `smooth_over` wide.
        """
        self.ell = np.arange(len(modes))
        self.modes = np.where(self.ell < first, 0, modes)
        last = len(modes) - 1
        knots = [float(first)]
        while knots[-1] < last:
            # Narrower than an acoustic peak, and wider than what the mask blurs.
            step = max(
                min(_RELATIVE_WIDTH * knots[-1], _PEAK_WIDTH + _PEAK_WIDENING * knots[-1]),
                _MASK_BLUR / np.sqrt(seen_share),
                min(2 * knots[-1], smooth_over),
            )
            knots.append(knots[-1] + step)
        self.knots = first + (np.array(knots) - first) * (last - first) / (knots[-1] - first)
        self.hats = np.array([self.interpolate(row) for row in np.eye(len(knots))]) * self.modes
        self.totals = self.hats.sum(axis=1)

    def interpolate(self, at_knots: np.ndarray) -> np.ndarray:
        return np.interp(np.log1p(self.ell), np.log1p(self.knots), at_knots)

    def mean(self, spectrum: np.ndarray) -> np.ndarray:
        return spectrum @ self.hats.T / self.totals

    def deconvolve(
        self, measured: np.ndarray, couple: Callable[[np.ndarray], np.ndarray], rounds: int = 25
    ) -> np.ndarray:
        """Return positive spectra [n, ℓ] whose `couple` has the `measured` power in each band.

        Each round takes C_b → C_b <measured / coupled>_b, as Richardson and Lucy's method does.
        """
        measured = measured + 1e-30
        log_knots = np.log(self.mean(measured))
        for _ in range(rounds + 1):
            spectra = np.exp([self.interpolate(row) for row in log_knots]) * (self.modes > 0)
            coupled = couple(spectra)
            log_knots += np.log(self.mean(measured / np.maximum(coupled, 1e-14 * coupled.max())))
        return spectra
