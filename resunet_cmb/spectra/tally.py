"""Running a calibration's simulations over every piece, and adding up what they give."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS
from resunet_cmb.common.workers import Relay, progress, relayed_map
from resunet_cmb.spectra import gauges
from resunet_cmb.spectra.pairs import NULL, Extras, Pairs
from resunet_cmb.spectra.pseudo_spectra import Footprint, Products, Readout
from resunet_cmb.survey.companions import NoiseMaps
from resunet_cmb.survey.pieces import Piece

_HELD_BYTES = 2**30  # of noise maps


@dataclass
class Tally:
    """Jobs are added in one order, so that a resumed or spread run has the very same sums."""

    gauges: np.ndarray  # [piece, simulation, (the null sky's, what its probe adds), gauge]
    means: np.ndarray  # [piece, field, y, x], of the null skies
    windows: np.ndarray  # [piece, y, x]
    sums: list[Products] = field(default_factory=list)  # of each simulation, over the pieces
    done: int = 0  # jobs

    @classmethod
    def empty(cls, footprints: Sequence[Footprint], count: int) -> "Tally":
        pieces, shape = len(footprints), footprints[0].patch.grid.shape
        return cls(
            np.zeros((pieces, count, 2, gauges.count(footprints[0].patch))),
            np.zeros((pieces, len(DISTORTIONS), *shape), np.float32),
            np.zeros((pieces, *shape), np.float32),
        )

    @property
    def has_splits(self) -> bool:
        return bool(len(self.sums[0].splits))

    def add(self, place: int, number: int, products: Products, null: Readout, paired: int) -> None:
        count, read = self.gauges.shape[1], products.gauges
        probed = read[Extras.of(number, paired, read.shape[1]).probes].mean(0)
        self.gauges[place, number] = read[NULL], probed - read[NULL]
        self.means[place] += np.array([null.fields[name] for name in DISTORTIONS]) / count
        self.windows[place] = null.window
        if number < len(self.sums):
            self.sums[number] = products.plus(self.sums[number])
        else:
            self.sums.append(products)
        self.done += 1


class GivenNoise(NamedTuple):
    maps: NoiseMaps
    makers: Sequence[Callable[[], Piece]]  # of the pieces that cut them


def fill(
    tally: Tally,
    pairs: Pairs,
    footprints: Sequence[Footprint],
    noise: GivenNoise | None = None,
    *,
    mpi: bool = False,
    keep: Callable[[], None] | None = None,
) -> None:
    """Run the jobs that the tally lacks, and call `keep` after each."""
    pieces, count = len(footprints), pairs.count
    # A piece's filters are kept while its skies run. Noise maps are whole, so few are held at once.
    held = count if noise is None else 1 if pieces == 1 else max(_HELD_BYTES // noise.maps.bytes, 1)
    order = [
        (place, number)
        for first in range(0, count, held)
        for place in range(pieces)
        for number in range(first, min(first + held, count))
    ][tally.done :]

    def jobs() -> Iterator[tuple[int, int, Piece | None, np.ndarray | None]]:
        if noise is None:
            yield from ((*job, None, None) for job in order)
            return
        read = lru_cache(held)(noise.maps.read)
        piece = lru_cache(1)(lambda place: noise.makers[footprints[place].place]())
        yield from ((place, number, piece(place), read(number)) for place, number in order)

    def simulate(
        relay: Relay, job: tuple[int, int, Piece | None, np.ndarray | None]
    ) -> tuple[Products, Readout]:
        place, number, piece, whole = job
        cut = None if piece is None or whole is None else piece.cut_other(whole)
        return relay(pairs.simulate, footprints[place], number, number * pieces + place, cut)

    results = progress(relayed_map(simulate, jobs(), mpi=mpi), "Calibrating spectra", len(order))
    for job, result in zip(order, results, strict=True):
        tally.add(*job, *result, pairs.paired)
        if keep:
            keep()
