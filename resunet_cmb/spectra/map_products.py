"""Measuring the user's maps on every piece, just as the simulated skies were."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from resunet_cmb.common.workers import Relay, relayed_map
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.spectra.bands import Bands
from resunet_cmb.spectra.calibration import Calibration
from resunet_cmb.spectra.null_sums import split_sums
from resunet_cmb.spectra.pairs import measure
from resunet_cmb.spectra.pseudo_spectra import Footprint, Products
from resunet_cmb.survey.observation import Observation
from resunet_cmb.survey.pieces import Piece, cut_differences


@dataclass(frozen=True)
class MapProducts:
    observation: Observation
    makers: Sequence[Callable[[], Piece]]
    estimator: Estimator
    tracers: np.ndarray | None
    mpi: bool

    def __call__(
        self, footprints: Sequence[Footprint], calibration: Calibration
    ) -> tuple[dict[str, Products], np.ndarray]:
        """Each map's products, under what messages call it; and their mean gauges on each piece."""
        observation, tracers = self.observation, self.tracers

        def on_piece(relay: Relay, job: tuple[int, Piece, int]) -> tuple[int, int, Products]:
            place, piece, number = job
            tracer = None
            if tracers is not None:
                tracer, _ = piece.cut_scalar(tracers[number % len(tracers)])
            cuts = piece.cut(number), cut_differences(observation, piece, number), tracer
            of_piece = footprints[place], calibration.mean_fields[place]
            return (
                place,
                number,
                relay(_products, self.estimator, calibration.bands, *of_piece, *cuts),
            )

        pieces = enumerate(self.makers[footprint.place]() for footprint in footprints)
        jobs = ((*piece, number) for piece in pieces for number in range(observation.count))
        found: dict[str, Products] = {}
        read = np.zeros((len(footprints), len(calibration.per_gauge)))
        for place, number, products in relayed_map(on_piece, jobs, mpi=self.mpi):
            name = f"map {number} of the batch" if observation.is_batch else "the map"
            found[name] = products.plus(found.get(name))
            read[place] += products.gauges[0] / observation.count
        return found, read


def _products(
    estimator: Estimator,
    bands: Bands,
    footprint: Footprint,
    mean_field: dict[str, np.ndarray],
    qu: np.ndarray,
    differences: np.ndarray,
    tracer: np.ndarray | None,
) -> Products:
    found = measure(estimator, qu, footprint)
    fields = {name: maps - mean_field.get(name, 0) for name, maps in found.fields.items()}
    traced = [] if tracer is None else [found.showing(dict.fromkeys(fields, tracer))]
    of_splits = split_sums(qu, differences, footprint, estimator.spectra)
    return footprint.products([found._replace(fields=fields), *traced], bands, of_splits)
