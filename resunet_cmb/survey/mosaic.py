"""Running an estimator over every piece of an observation, and blending the results."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.spectra import Spectra
from resunet_cmb.common.workers import ordered_map, progress
from resunet_cmb.patches import Estimator, Gains, Patch
from resunet_cmb.plausibility import measure_power, require_plausible
from resunet_cmb.survey.observation import Observation
from resunet_cmb.survey.pieces import Pasted, Piece, lay_out

_FEWEST_SEEN = 400  # pixels: less than a square degree holds nothing to measure
_CHECKED_MAPS = 4  # of a batch in full; the others must have a like amplitude
_SCALE_TOLERANCE = 1.2  # in power


class Blended(NamedTuple):
    fields: dict[str, np.ndarray]  # [map, pixel]
    window: np.ndarray  # [pixel]
    rotation: np.ndarray  # [map]
    rotation_error: float


class _Part(NamedTuple):
    number: int
    pasted: Pasted
    area: float  # under the window, in steradians
    alpha_integral: float
    patch: Patch


class Mosaic:
    """An observation's pieces, checked against the noise that was stated for it."""

    def __init__(self, observation: Observation, spectra: Spectra) -> None:
        self.observation, self.spectra = observation, spectra
        self._makers = lay_out(observation)
        if observation.ivar is not None:
            self._scale_noise_to_the_map()
        _require_alike(observation)
        if not self.central.patch.seen.sum() >= _FEWEST_SEEN:
            raise ValueError(
                "Too little of this map is seen in one piece: it needs about a square degree."
            )
        self._checked: Piece | None = None
        self.cut(self.central, 0)
        self._checked = self.central

    @cached_property
    def central(self) -> Piece:
        """A piece from the middle of the layout with as much seen sky as any near it."""
        middle = len(self._makers) // 2
        order = sorted(range(len(self._makers)), key=lambda place: abs(place - middle))
        best = self._makers[middle]()
        for place in order[1:]:
            if best.patch.seen.mean() > 0.3:
                break
            best = max(best, self._makers[place](), key=lambda piece: piece.patch.seen.sum())
        return best

    def pieces(self) -> Iterator[Piece]:
        if len(self._makers) == 1:
            return iter([self.central])
        made = ordered_map(lambda make: make(), self._makers, threads=True)
        return (piece for piece in made if piece.patch.seen.sum() >= _FEWEST_SEEN)

    def __len__(self) -> int:
        return len(self._makers)

    def cut(self, piece: Piece, number: int) -> np.ndarray:
        qu = piece.cut(number)
        if number < _CHECKED_MAPS and (number or piece is not self._checked):
            require_plausible(qu, piece.patch, self.spectra)
        return qu

    def estimate(self, estimator: Estimator, gains: Callable[[Patch], Gains]) -> Blended:
        count, size = self.observation.qu.shape[:2]
        fields: dict[str, np.ndarray] = {}
        window, total = np.zeros((2, size), np.float32)
        integrals, area, variance = np.zeros(count), 0.0, 0.0
        for part in self._parts(estimator, gains):
            index, blend, found = part.pasted
            if part.number == 0:
                window[index] += blend * found["window"]
                total[index] += blend
                area += part.area
                variance += part.area * estimator.rotation_noise(part.patch)
            integrals[part.number] += part.alpha_integral
            for name in found.keys() - {"window"}:
                if name not in fields:
                    fields[name] = np.zeros((count, size), np.float32)
                fields[name][part.number, index] += blend * found[name]
        if not area > 0:
            raise ValueError(
                "The seen pixels are too scattered to measure anything. Check the mask."
            )
        if not all(np.isfinite(maps.sum()) for maps in fields.values()):
            raise ValueError("The estimate is not finite. Mask the map's brightest sources.")
        total[total == 0] = 1
        for maps in (window, *fields.values()):
            maps /= total
        return Blended(fields, window, integrals / area, math.sqrt(variance) / area)

    def _parts(self, estimator: Estimator, gains: Callable[[Patch], Gains]) -> Iterator[_Part]:
        """Threads share out the maps of a batch if there is one piece, and else the pieces."""
        numbers = range(len(self.observation.qu))

        def run(piece: Piece, numbers: range) -> list[_Part]:
            patch, parts = piece.patch, []
            if patch.seen.sum() < _FEWEST_SEEN:
                return []
            pixel_area = piece.owned() * np.float32(patch.grid.step**2)
            for number in numbers:
                estimate = estimator(self.cut(piece, number), patch).times(
                    gains(patch), patch.grid.pixel
                )
                alpha = (
                    estimate.unedged("alpha") * estimate.edge
                    if "alpha" in estimate.fields
                    else np.nan
                )
                sums = (float(np.sum(pixel_area * maps)) for maps in (estimate.window, alpha))
                parts.append(_Part(number, piece.paste(estimate), next(sums), next(sums), patch))
            return parts

        if len(self) == 1:
            gains(self.central.patch)
            jobs = [numbers[n : n + 1] for n in numbers]
            results = ordered_map(lambda some: run(self.central, some), jobs, threads=True)
        else:
            results = ordered_map(lambda make: run(make(), numbers), self._makers, threads=True)
        total = len(self) if len(self) > 1 else len(numbers)
        shown = progress(results, "Reconstructing", total) if total > 1 else results
        return (part for parts in shown for part in parts)

    def _scale_noise_to_the_map(self) -> None:
        """ivar gives only the noise's pattern, and `noise` may be its level anywhere in the map."""
        observation, piece = self.observation, self.central
        measured = measure_power(piece.cut(0), piece.patch, self.spectra)
        if measured is None or measured.noise <= 0 or observation.ivar is None:
            return
        if measured.least_noise < _SCALE_TOLERANCE and measured.most_noise > 1 / _SCALE_TOLERANCE:
            return
        shallow, typical, deep = np.percentile(observation.ivar[observation.seen], [0.1, 50, 100])
        if shallow / _SCALE_TOLERANCE < measured.noise * typical < deep * _SCALE_TOLERANCE:
            scaled = observation.experiment.with_noise_times(round(measured.noise**0.5, 2))
            self.observation = replace(observation, experiment=scaled)
            self._makers = lay_out(self.observation)
            del self.central


def _require_alike(observation: Observation) -> None:
    if len(observation.qu) > _CHECKED_MAPS:
        power = np.einsum("nps,nps->n", observation.qu, observation.qu)
        odd = np.flatnonzero(~((power[0] / 4 <= power) & (power <= 4 * power[0])))
        if odd.size:
            raise ValueError(
                f"Map {odd[0]} of the batch is far louder or fainter than map 0. Check its unit."
            )
