"""Moving maps between scattered pixels and a flat grid, by non-uniform FFTs.

Interpolation would colour the noise, alias fine pixels and smear the edges of holes. So we fit a
band-limited map to the pixels by least squares. With S sampling its modes a at the points, W their
areas and d their values,

    (Sᴴ W S + N_ℓ / C_ℓ) a = Sᴴ W d,

where the ratio of noise to signal makes the fit continue smoothly into the gaps.
"""

from copy import copy
from typing import Self

import ducc0
import numpy as np
from scipy import fft

from resunet_cmb.common.geometry import ARCMIN, Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.solver import conjugate_gradients
from resunet_cmb.common.theory import Spectra

_ACCURACY = 1e-4
# Only modes that lie inside wide gaps converge slowly, and the estimators discard those pixels.
_ITERATIONS, _TOLERANCE = 8, 1e-6
_WORST_ERROR = 0.2  # skies under the most ragged masks leave 0.03
_NOISE_ELL = 2000.0  # where the noise is taken as white
_MOST_PENALTY = 1e6
_LEAST_NOISE = 2 * (0.4 * ARCMIN) ** 2  # µK²: keeps the fit well conditioned
_LONGEST_MODE = 140.0  # longer ones get this one's prior
_COVERED = 0.7  # the share of its surroundings that a grid pixel needs to count as seen
_COARSE = 1.2  # grid pixels between points, beyond which their aliases fall on the grid
_BLUR = 0.7  # pixels, the coarser of the two kinds


class Resampler:
    def __init__(
        self,
        grid: Flat,
        points: np.ndarray,
        areas: np.ndarray,
        experiment: Experiment,
        spacing: float = 1.0,
    ) -> None:
        """In grid pixels: `points` [n, (y, x)], the sky that each stands for, and their spacing."""
        self.spacing = spacing
        self.grid, self.points, self.areas = grid, points, areas.astype(np.float32)
        self._fine = (2 * grid.shape[0], 2 * grid.shape[1])
        self._coarse_modes = np.ix_(*(fft.fftfreq(n, 1 / n).astype(int) for n in grid.shape))
        coverage = self._to_modes(self.areas, self._fine)
        self._coverage_modes = coverage[self._coarse_modes]
        self._coverage = fft.ifft2(coverage, norm="forward").real.copy()
        self._expect(experiment)

    def for_experiment(self, experiment: Experiment) -> Self:
        """For another map on the same points."""
        other = copy(self)
        other._expect(experiment)
        return other

    def _expect(self, experiment: Experiment) -> None:
        grid, spacing, spectra = self.grid, self.spacing, Spectra.of()
        self._band = (experiment.band(grid.ell) * grid.resolved).astype(np.float32)
        ell = np.maximum(grid.ell, _LONGEST_MODE)
        spectrum = spectra.tt_lensed if experiment.is_scalar else spectra.ee_lensed
        signal = np.interp(ell, np.arange(len(spectrum)), spectrum) * experiment.transfer(ell) ** 2
        noise = max(float(experiment.noise_power(np.array(_NOISE_ELL))), _LEAST_NOISE)
        self._penalty = np.minimum(noise / (signal / 2 + 1e-30), _MOST_PENALTY).astype(np.float32)
        # Coarse points cannot tell a mode from its aliases, which would each take a share of it.
        distinct = grid.ell * spacing < grid.nyquist if spacing > _COARSE else True
        self._preconditioner = distinct / (1 + self._penalty)
        self._distinct = np.float32(distinct)

    def depth(self, variance: np.ndarray | None) -> np.ndarray:
        """1 over the local mean of the points' `variance`, and 0 where they leave a gap."""
        blur = np.exp(-((self.grid.ell * self.grid.step * _BLUR * max(self.spacing, 1)) ** 2) / 2)
        covered = fft.ifft2(self._coverage_modes * blur, norm="forward").real
        if variance is None:
            return (covered > _COVERED).astype(np.float32)
        modes = self._to_modes(self.areas * variance, self.grid.shape)
        mean = fft.ifft2(modes * blur, norm="forward").real / np.maximum(covered, _COVERED)
        return ((covered > _COVERED) / mean.clip(variance.min(), variance.max())).astype(np.float32)

    def to_grid(self, values: np.ndarray) -> np.ndarray:
        """Return the complex map that has these values, filtered to the experiment's band."""
        data = self._to_modes(values * self.areas, self.grid.shape) * self._distinct
        fit, residual, error, _ = conjugate_gradients(
            lambda modes: self._through_points(modes) * self._distinct + self._penalty * modes,
            data,
            lambda modes: modes * self._preconditioner,
            tolerance=_TOLERANCE,
            max_iterations=_ITERATIONS,
        )
        if not error < _WORST_ERROR:
            raise ValueError(
                f"No smooth map fits a part of this one: {error:.0%} of it is left over. Check its "
                "coordinates, and mask its brightest pixels."
            )
        # The data where there are any, and the fit in the gaps: data + fit - fit at the points.
        filled = residual + (1 + self._penalty) * fit
        return fft.ifft2(filled * self._band, norm="forward")

    def _through_points(self, modes: np.ndarray) -> np.ndarray:
        """Sample at the points and transform back. On a grid twice as fine that is a product."""
        rows, columns = (index.ravel() for index in self._coarse_modes)
        # Half of the fine grid's columns of modes are zero, and need no transform along y.
        narrow = np.zeros((self._fine[0], len(columns)), np.complex64)
        narrow[rows] = modes
        seen = np.zeros(self._fine, np.complex64)
        middle = (len(columns) + 1) // 2
        halves = np.s_[:, :middle], np.s_[:, middle - len(columns) :]
        for half in halves:
            ducc0.fft.c2c(narrow[half], (0,), forward=False, out=seen[half])
        ducc0.fft.c2c(seen, (1,), forward=False, out=seen)
        seen *= self._coverage
        ducc0.fft.c2c(seen, (1,), inorm=2, out=seen)
        for half in halves:
            ducc0.fft.c2c(seen[half], (0,), inorm=2, out=narrow[half])
        return narrow[rows]

    def _to_modes(self, values: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        modes = ducc0.nufft.nu2u(
            points=values.astype(np.complex64),
            coord=self.points,
            forward=True,
            epsilon=_ACCURACY,
            out=np.empty(shape, np.complex64),
            periodicity=self.grid.shape,
            fft_order=True,
        )
        return modes / np.float32(np.prod(self.grid.shape))
