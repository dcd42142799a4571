"""The conditional mean S z + T t, where (S + N) z + T t = d and Tᵀz = 0 on the seen pixels.

T holds the trends (monopole and dipole), whose amplitudes t have an infinitely wide prior. S
and N are the covariances of signal and noise between pixels, and d is the map. This is the Wiener
filter, or universal kriging.
"""

from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from tqdm import tqdm

from resunet_cmb.common.geometry import Lattice
from resunet_cmb.common.solver import conjugate_gradients
from skyreconnet.gaussian.conditioning import BlockSizes
from skyreconnet.gaussian.preconditioner import LocalInverse

# Where the trends are not free, a faint one outlasts the rest of the residual by many iterations.
# Polarization gets no slack: what is left of its long E would pass for B.
_TREND_SLACK = 3.0


class Signal(Protocol):
    """A Gaussian field on a grid. Maps are [fields, size]."""

    @property
    def grid(self) -> Lattice: ...

    def apply(self, maps: np.ndarray) -> np.ndarray: ...

    def draw(self, rng: np.random.Generator) -> np.ndarray: ...

    def between(self, pixels: np.ndarray, polarized: bool) -> np.ndarray: ...


@dataclass(frozen=True)
class GaussianModel:
    signal: Signal
    noise: np.ndarray  # the variance of each pixel; it broadcasts to [fields, size]
    guard: np.ndarray | float = 0.0  # more, which the map lacks, to keep the solve well conditioned

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        signal = self.signal.draw(rng)
        return signal + np.sqrt(self.noise) * rng.standard_normal(signal.shape)


@dataclass(frozen=True)
class Effort:
    max_iterations: int
    progress: bool
    blocks: BlockSizes


def field_groups(fields: int) -> list[slice]:
    """T, then Q and U, which share a mask and are preconditioned together."""
    return [slice(0, 1), slice(1, 3)][: 1 if fields == 1 else 2]


class ExactFill:
    """Holds all that depends only on the mask and the covariance, for any number of maps.

    `seen` is [fields, size]. The maps should be of order one, since the preconditioner is kept in
    single precision.
    """

    def __init__(self, model: GaussianModel, seen: np.ndarray, effort: Effort) -> None:
        signal = model.signal
        self.signal, self.seen, self.effort = signal, seen, effort
        self.noise = np.broadcast_to(model.noise + model.guard, seen.shape)[seen]
        self.iterations = 0
        groups = field_groups(len(seen))
        self.inverses = []
        total = sum(np.count_nonzero(seen[group.start]) for group in groups)
        with self._bar("Preconditioner", total=total, unit="pixel", unit_scale=True) as bar:
            # Doubling the noise softens the band limit, which no local inverse can follow.
            for group, variances in zip(groups, self._by_group(2 * self.noise), strict=True):
                between = partial(signal.between, polarized=group.start > 0)
                pixels = np.flatnonzero(seen[group.start])
                self.inverses.append(
                    LocalInverse(signal.grid, pixels, between, variances, effort.blocks, bar.update)
                )
        # In single precision, like the preconditioner. `einsum` sums them in double without a copy.
        self.trends = signal.grid.trends().astype(np.float32)
        self.known_trends = self.trends.compress(seen[0], axis=1)
        self.whitened_trends = np.array(
            [self.inverses[0](trend[:, None])[:, 0] for trend in self.known_trends]
        )
        overlaps = np.einsum("ip,jp", self.whitened_trends, self.known_trends, dtype=float)
        self.trend_covariance = np.linalg.pinv(overlaps, 1e-8)

    def assuming(self, signal: Signal, *, free_trends: bool) -> "ExactFill":
        """Return the fill for a similar signal, which this one's preconditioner serves too."""
        other = copy(self)
        other.signal = signal
        other.trend_covariance = self.trend_covariance * free_trends
        return other

    def __call__(self, maps: np.ndarray, tolerance: float) -> np.ndarray:
        """Return the mean of signal and trend everywhere, given the seen pixels of `maps`."""
        weights, amplitudes = self.solve(maps, tolerance)
        mean = self.signal.apply(weights)
        mean[0] += np.einsum("i,ip", amplitudes, self.trends)
        return mean

    def solve(self, maps: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """Return z as maps, and t."""
        spread, amplitudes = np.zeros(self.seen.shape), np.zeros(len(self.trends))

        def covariance(values: np.ndarray) -> np.ndarray:
            spread[self.seen] = values
            return self.signal.apply(spread)[self.seen] + self.noise * values

        def deflate(residual: np.ndarray) -> None:
            amplitudes[:] += self._take_trend_from(residual)

        def watch(error: float) -> None:
            bar.set_postfix_str(f"residual {error:.1e} of {tolerance:g}", refresh=False)
            bar.update()

        with self._bar("Solving", unit="step") as bar:
            spread[self.seen], _, error, self.iterations = conjugate_gradients(
                covariance,
                maps[self.seen].astype(float, copy=False),
                self._precondition,
                tolerance=tolerance,
                max_iterations=self.effort.max_iterations,
                slack=1.0 if self.trend_covariance.any() or len(maps) > 1 else _TREND_SLACK,
                deflate=deflate,
                watch=watch,
            )
        if not error <= tolerance:
            raise ValueError(
                f"The exact fill did not converge: after {self.iterations} iterations the residual "
                f"is {error:.1e}, not {tolerance:g}. Raise `max_iterations`, or give more `noise`."
            )
        return spread, amplitudes

    def _take_trend_from(self, residual: np.ndarray) -> np.ndarray:
        """Subtract the best trend in place, which keeps the search orthogonal to the trends."""
        if not self.trend_covariance.any():
            return np.zeros(len(self.trends))
        temperature = residual[: self.known_trends.shape[1]]
        amplitudes = self.trend_covariance @ np.einsum("ip,p", self.whitened_trends, temperature)
        temperature -= np.einsum("i,ip", amplitudes, self.known_trends)
        return amplitudes

    def _precondition(self, values: np.ndarray) -> np.ndarray:
        parts = zip(self.inverses, self._by_group(values), strict=True)
        return np.concatenate([inverse(part).T.ravel() for inverse, part in parts], dtype=float)

    def _by_group(self, values: np.ndarray) -> list[np.ndarray]:
        """Split the seen values into T, [pixels, 1], and Q, U, [pixels, 2]."""
        temperature, polarization = np.split(values, [np.count_nonzero(self.seen[0])])
        return [temperature[:, None], polarization.reshape(2, -1).T][: 1 + (len(self.seen) > 1)]

    def _bar(self, title: str, **options: object) -> tqdm:
        return tqdm(desc=title, disable=not self.effort.progress, delay=2, leave=False, **options)
