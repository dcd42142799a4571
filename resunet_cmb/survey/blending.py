"""Running an estimator over every piece of a mosaic, and putting the results together again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.workers import Relay, progress, relayed_map
from resunet_cmb.estimators.interface import Estimate, Estimator, Gains, Patch
from resunet_cmb.survey.mosaic import Mosaic
from resunet_cmb.survey.pieces import Pasted


class Blended(NamedTuple):
    fields: dict[str, np.ndarray]  # [map, pixel]
    window: np.ndarray  # [pixel]
    rotation: np.ndarray  # [map], in radians
    rotation_error: float


class _Part(NamedTuple):
    """One map's estimate on one piece."""

    number: int
    patch: Patch
    pasted: Pasted
    area: float  # ∫ window dΩ over what the piece owns, in steradians
    alpha_integral: float  # ∫ window α dΩ


@dataclass(frozen=True)
class Blender:
    mosaic: Mosaic
    estimator: Estimator
    gains: Callable[[Patch], Gains]  # by which to filter each piece's estimates
    mpi: bool = False

    def blend(self) -> Blended:
        """Each field is Σ w θ / Σ w over the pieces, whose weights w fall off where they overlap.

        The uniform rotation is the mean of α under the window. A piece of area Ω, with a noise
        N at the longest scales, adds Ω N to the variance of its integral.
        """
        observation = self.mosaic.observation
        count, size = observation.count, observation.sky.geometry.size
        fields: dict[str, np.ndarray] = {}
        window, total = np.zeros((2, size), np.float32)
        integrals, area, variance = np.zeros(count), 0.0, 0.0
        for part in self._parts():
            index, weight, found = part.pasted
            if part.number == 0:
                window[index] += weight * found["window"]
                total[index] += weight
                area += part.area
                variance += part.area * self.estimator.rotation_noise(part.patch)
            integrals[part.number] += part.alpha_integral
            for name in found.keys() - {"window"}:
                if name not in fields:
                    fields[name] = np.zeros((count, size), np.float32)
                fields[name][part.number, index] += weight * found[name]
        if not area > 0:
            raise ValueError("The seen pixels are too scattered to measure. Check the mask.")
        if not all(np.isfinite(maps.sum()) for maps in fields.values()):
            raise ValueError("The estimate is not finite. Mask the map's brightest sources.")
        total[total == 0] = 1
        for maps in (window, *fields.values()):
            maps /= total
        return Blended(fields, window, integrals / area, math.sqrt(variance) / area)

    def _parts(self) -> Iterator[_Part]:
        """Threads share out the maps of a batch if there is one piece, and else the pieces."""
        numbers = range(self.mosaic.observation.count)
        jobs: list[tuple[int, Sequence[int]]]
        self.gains(self.mosaic.central.patch)  # what pieces share is measured now, and only once
        if len(self.mosaic) == 1:
            jobs = [(0, [number]) for number in numbers]
        else:
            jobs = [(place, numbers) for place in range(len(self.mosaic))]
        results = relayed_map(self._estimate, jobs, mpi=self.mpi)
        return chain.from_iterable(
            progress(results, "Reconstructing", len(jobs)) if len(jobs) > 1 else results
        )

    def _estimate(self, relay: Relay, job: tuple[int, Sequence[int]]) -> list[_Part]:
        place, numbers = job
        piece = self.mosaic.piece(place)
        if piece is None:
            return []
        patch, parts = piece.patch, []
        pixel_area = piece.owned() * np.float32(patch.grid.step**2)
        for number in numbers:
            estimate = relay(_filtered, self.estimator, self.gains, piece.cut(number), patch)
            has_alpha = "alpha" in estimate.fields
            alpha = estimate.unedged("alpha") * estimate.edge if has_alpha else np.nan
            area, integral = (float(np.sum(pixel_area * m)) for m in (estimate.window, alpha))
            parts.append(_Part(number, patch, piece.paste(estimate), area, integral))
        return parts


def _filtered(
    estimator: Estimator, gains: Callable[[Patch], Gains], qu: np.ndarray, patch: Patch
) -> Estimate:
    return estimator(qu, patch).times(gains(patch), patch.grid.pixel)
