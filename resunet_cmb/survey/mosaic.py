"""An observation's pieces, checked against what was stated of it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from resunet_cmb.common.theory import Spectra
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.estimators.plausibility import measure_power, require_plausible
from resunet_cmb.survey.observation import Observation
from resunet_cmb.survey.pieces import Piece, lay_out

_FEWEST_SEEN = 400  # pixels: less than a square degree holds nothing to measure
_WELL_SEEN = 0.3  # the share of a piece that makes it fit to stand for the map
_CHECKED_MAPS = 4  # of a batch in full; the others must have a like amplitude
_BATCH_TOLERANCE = 4.0  # in power, between those others and the first
_SCALE_TOLERANCE = 1.2  # in power, between the stated noise and the map's


class Mosaic:
    """Pieces are made when they are asked for, so that memory does not grow with the map."""

    def __init__(self, observation: Observation, spectra: Spectra) -> None:
        self.observation, self.spectra = observation, spectra
        self._makers = lay_out(observation)
        if observation.ivar is not None:
            self._scale_noise_to_the_map()
        _require_alike(observation)
        if not _is_usable(self.central):
            raise ValueError(
                "Too little of this map is seen in one piece: it needs about a square degree."
            )
        require_plausible(self.central.cut(0), self.central.patch, spectra)

    def __len__(self) -> int:
        return len(self._makers)

    @cached_property
    def _central(self) -> tuple[int, Piece]:
        middle = len(self) // 2
        best = middle, self._makers[middle]()
        for place in sorted(range(len(self)), key=lambda place: abs(place - middle))[1:]:
            if best[1].patch.seen.mean() > _WELL_SEEN:
                break
            best = max(best, (place, self._makers[place]()), key=lambda p: p[1].patch.seen.sum())
        return best

    @property
    def central(self) -> Piece:
        """A piece from the middle of the layout with as much seen sky as any near it."""
        return self._central[1]

    def piece(self, place: int) -> Piece | None:
        """None if too little of it is seen."""
        piece = self.central if place == self._central[0] else self._makers[place]()
        return piece if _is_usable(piece) else None

    def pieces(self) -> Iterator[Piece]:
        return filter(None, ordered_map(self.piece, range(len(self)), threads=True))

    def checked_cut(self, piece: Piece, number: int) -> np.ndarray:
        """Q and U of one map of the batch on a piece, if they can be the CMB as it was stated."""
        qu = piece.cut(number)
        if number < _CHECKED_MAPS and (number or piece is not self.central):
            require_plausible(qu, piece.patch, self.spectra)
        return qu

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
            del self._central


def _is_usable(piece: Piece) -> bool:
    return int(np.count_nonzero(piece.patch.seen)) >= _FEWEST_SEEN


def _require_alike(observation: Observation) -> None:
    if observation.count > _CHECKED_MAPS:
        values = observation.sky.values
        power = np.einsum("nsp,nsp->n", values, values)
        alike = (power[0] / _BATCH_TOLERANCE <= power) & (power <= _BATCH_TOLERANCE * power[0])
        if not alike.all():
            raise ValueError(
                f"Map {alike.argmin()} of the batch is far louder or fainter than map 0. Check "
                "its unit."
            )
