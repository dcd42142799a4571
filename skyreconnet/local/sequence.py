"""Filling many holes, each of which counts its earlier neighbours as seen.

Holes that were drawn apart would disagree on the modes that they share, and that turns E into B.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future

import numpy as np
from threadpoolctl import threadpool_limits

from resunet_cmb.common.workers import ordered_map
from skyreconnet.local.depth import Depth
from skyreconnet.local.holes import Box, Filled, Hole, edges_of, overlap
from skyreconnet.local.kriging import Generators, fill_hole
from skyreconnet.local.torus import ImageSpectra


def fill_holes(
    spectra: ImageSpectra, depth: Depth, holes: list[Hole], generators: Callable[[int], Generators]
) -> Iterator[Filled]:
    """Yield each hole's fills in turn. `generators` gives those of the hole with a number."""
    edges = np.array([edges_of(hole.box) for hole in holes])
    fills = [Future[Filled]() for _ in holes]

    def fill(number: int) -> Filled:
        def earlier(region: Box) -> list[Filled]:
            return [fills[n].result() for n in np.flatnonzero(overlap(edges[:number], region))]

        try:
            fills[number].set_result(
                fill_hole(spectra, depth, holes[number], generators(number), earlier)
            )
        except BaseException as error:  # or its neighbours would wait for ever
            fills[number].set_exception(error)
        return fills[number].result()

    with threadpool_limits(1, "blas"):
        yield from ordered_map(fill, range(len(holes)), threads=True)
