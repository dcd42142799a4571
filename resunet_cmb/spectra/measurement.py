"""Calibrating a map, round after round, until the simulated skies are like it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from resunet_cmb.common.notices import log, note
from resunet_cmb.common.outputs import PathLike, claim
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.spectra.calibration import Calibration, design
from resunet_cmb.spectra.calibration_file import CalibrationFile, Owner, Progress
from resunet_cmb.spectra.gauges import probed_excess
from resunet_cmb.spectra.goodness import require_described
from resunet_cmb.spectra.map_products import MapProducts
from resunet_cmb.spectra.options import SpectraOptions
from resunet_cmb.spectra.pseudo_spectra import Footprint, Products
from resunet_cmb.spectra.tally import GivenNoise, Tally, fill
from resunet_cmb.survey.companions import NoiseMaps
from resunet_cmb.survey.mosaic import FEWEST_SEEN, Mosaic
from resunet_cmb.survey.split_noise import require_like_noise

_MOST_ROUNDS = 3
_FAR_OVERALL, _FAR_IN_A_PIECE = 3.0, 4.0  # deviations of a gauge


class Outcome(NamedTuple):
    calibration: Calibration
    maps: dict[str, Products]  # of each map of the batch, under what messages call it


@dataclass(frozen=True)
class Measurement:
    mosaic: Mosaic
    estimator: Estimator
    mpi: bool = False
    tracers: np.ndarray | None = None  # [map or 1, pixel]: measured too, and only where they are

    def run(
        self,
        edges: Any,
        simulations: int | None,
        seed: int | None,
        noise_maps: Any,
        calibration: PathLike | None = None,
    ) -> Outcome:
        """`Reconstruction.spectra` explains the arguments."""
        sky, reading = self.mosaic.observation.sky, self.mosaic.observation.reading
        noise = None if noise_maps is None else NoiseMaps(noise_maps, sky, reading)
        asked = SpectraOptions.of(edges, simulations, seed, noise)
        if calibration is None:
            return self._finished(self._begun(asked), noise, None)
        file = CalibrationFile(Path(calibration))
        if file.path.exists() and file.is_complete():  # any number of jobs may read it at once
            return self._finished(self._resumed(file, asked), noise, file)
        with claim(file.path, overwrite=True):
            progress = self._resumed(file, asked) if file.path.exists() else self._begun(asked)
            return self._finished(progress, noise, file)

    def _begun(self, asked: SpectraOptions) -> Progress:
        options, has_noise = asked.with_defaults(), bool(asked.noise_maps)
        places = self.mosaic.measurable(noise_is_given=has_noise)
        found = filter(None, map(self._footprint, places))
        footprints = tuple(one.drawing(None) if has_noise else one for one in found)
        if not footprints:
            raise ValueError("The tracer and the map share less than a square degree.")
        tally = Tally.empty(footprints, options.simulations)
        return Progress(Owner.of(self.mosaic, self.estimator), options, footprints, tally)

    def _footprint(self, place: int) -> Footprint | None:
        piece = self.mosaic.piece(place)
        assert piece is not None
        within = True if self.tracers is None else piece.cut_scalar(self.tracers[0])[1]
        footprint = replace(Footprint.of(piece, place, within), texture=self.mosaic.texture(place))
        return footprint if self.tracers is None or footprint.pixels >= FEWEST_SEEN else None

    def _resumed(self, file: CalibrationFile, asked: SpectraOptions) -> Progress:
        progress = file.read(self.mosaic, self.estimator)
        if difference := asked.difference(progress.options):
            raise ValueError(
                f"{file.path} was made with {difference}. Give the same, or another `calibration`."
            )
        if progress.is_complete:
            if self.mosaic.observation.differences is not None and not progress.tally.has_splits:
                note(f"{file.path} was made without `splits`, so they are not tested.")
            return progress
        same_maps = progress.owner.maps == Owner.of(self.mosaic, self.estimator).maps
        if not same_maps or asked.noise_maps != progress.options.noise_maps:
            raise ValueError(
                f"{file.path} is unfinished. Finish it with the map, and any `splits` and "
                "`noise_maps`, that it was begun with."
            )
        log.info("Going on with %s.", file.path)
        progress.footprints = tuple(
            replace(one, texture=self.mosaic.texture(one.place)) for one in progress.footprints
        )
        return progress

    def _finished(
        self, progress: Progress, noise: NoiseMaps | None, file: CalibrationFile | None
    ) -> Outcome:
        makers = self.mosaic.makers_at(progress.owner.noise)
        of_maps = MapProducts(
            self.mosaic.observation, makers, self.estimator, self.tracers, self.mpi
        )
        given, central = None if noise is None else GivenNoise(noise, makers), self.mosaic.central
        if noise is not None:
            require_like_noise(central.patch, central.cut_other(noise.read(0)))
        keep = None if file is None else partial(file.write_if_due, progress)
        while True:
            calibration = self._calibration(progress, given, keep)
            maps, read = of_maps(progress.footprints, calibration)
            if not progress.is_complete:
                closer = self._closer_to(read, progress, calibration)
                progress.is_complete = (
                    closer == progress.footprints or progress.round == _MOST_ROUNDS
                )
                if not progress.is_complete:
                    progress.begin_round(closer)
                if file:
                    file.write(progress)
            if progress.is_complete:
                break
        if progress.options.noise_maps and any(
            f.drawn.experiment.excess for f in progress.footprints
        ):
            note(
                "The map has more B than `noise_maps` explain. Added that as a Gaussian foreground."
            )
        for name, products in maps.items():
            require_described(products.gauges[0], calibration, name)
        return Outcome(calibration, maps)

    def _calibration(
        self, progress: Progress, noise: GivenNoise | None, keep: Callable[[], None] | None
    ) -> Calibration:
        edges, count, seed, _ = progress.options
        asked = self.estimator, progress.footprints, tuple(edges), count, seed
        if noise is None and keep is None:
            return _remembered(*asked, self.mpi)
        pairs = design(*asked)
        if not progress.is_complete:
            fill(progress.tally, pairs, progress.footprints, noise, mpi=self.mpi, keep=keep)
        return Calibration.of(pairs, progress.footprints, progress.tally)

    def _closer_to(
        self, read: np.ndarray, progress: Progress, calibration: Calibration
    ) -> tuple[Footprint, ...]:
        """The footprints with the excess that the maps' B asks for, if their skies' is far.

        Delensed B shows a foreground that the map's own B, under lensing's, does not. Beside the
        user's noise maps, it is drawn only as far as they lack it, and the filters stay.
        """
        everywhere, closer = calibration.gauging.b_is_far(read.sum(0), _FAR_OVERALL), []
        for one, gauging, own in zip(
            progress.footprints, calibration.piece_gaugings, read, strict=True
        ):
            if everywhere or gauging.b_is_far(own, _FAR_IN_A_PIECE):
                experiments = one.patch.experiment, one.drawn.experiment
                one = one.drawing(
                    probed_excess(*experiments, gauging.amounts(own), self.estimator.spectra)
                )
                one = one if progress.options.noise_maps else replace(one, patch=one.drawn)
            closer.append(one)
        return tuple(closer)


@lru_cache(maxsize=2)
def _remembered(
    estimator: Estimator,
    footprints: tuple[Footprint, ...],
    edges: tuple[int, ...],
    count: int,
    seed: int,
    mpi: bool,
) -> Calibration:
    """Maps that were observed alike share one."""
    pairs, tally = design(estimator, footprints, edges, count, seed), Tally.empty(footprints, count)
    fill(tally, pairs, footprints, mpi=mpi)
    return Calibration.of(pairs, footprints, tally)
