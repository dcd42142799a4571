"""Simulating and reconstructing the skies of a calibration, through a map's own pieces.

Each simulation is a pair with the same CMB, lensing and noise: a null sky with α = 0 and τ
reversed, and a fiducial one. The first few have a probe of one of the `gauges` as well.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS, Sky, Stream
from resunet_cmb.common.operators import rotate
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.common.workers import ordered_map, progress
from resunet_cmb.estimators.interface import Estimate, Estimator
from resunet_cmb.spectra import gauges
from resunet_cmb.spectra.pseudo_spectra import Bands, Footprint, Products, long_share
from resunet_cmb.survey.pieces import simulate_as_cut

NULL, FIDUCIAL, TRUTH, FIRST_PROBE = range(4)  # the order of one simulation's estimates
_SIMULATIONS_PER_PROBE = 33  # of each gauge
_NULL_SCALE = {"alpha": 0.0, "tau": -1.0}


def measure(
    estimator: Estimator, qu: np.ndarray, footprint: Footprint
) -> tuple[Estimate, np.ndarray]:
    """Return one sky's whitened estimate and its gauges.

    A least-error map is so red that any window would leak its large scales into its small. The
    mean Q and U are taken out, since the simulated skies lack the long modes that make them.
    """
    patch = footprint.patch
    qu = qu - np.tensordot(patch.seen / np.float32(patch.seen.sum()), qu)
    estimate = estimator(qu, patch)
    if "alpha" not in estimate.fields:
        raise ValueError("Spectra need a model that estimates α.")
    read = gauges.read_gauges(estimate, qu, patch, footprint.softly_owned, estimator.spectra)
    estimate = estimate._replace(fields={name: estimate.fields[name] for name in DISTORTIONS})
    return estimate.times(estimator.rough_gains(patch), patch.grid.pixel), read


def probe_count(simulations: int) -> int:
    return gauges.COUNT * max(round(simulations / _SIMULATIONS_PER_PROBE), 1)


class Simulated(NamedTuple):
    sums: list[Products]  # of each simulation, over the pieces
    gauges: list[list[np.ndarray]]  # [piece][simulation], each [estimate, gauge]
    means: list[Estimate]  # of the null skies, on each piece


@dataclass(frozen=True)
class Pairs:
    estimator: Estimator
    footprints: tuple[Footprint, ...]
    bands: Bands
    spectra: Spectra  # with the fiducial α
    count: int
    seed: int

    def run(self) -> Simulated:
        jobs = list(product(range(len(self.footprints)), range(self.count)))
        results = ordered_map(self._simulate, jobs, threads=True)
        sums: dict[int, Products] = {}
        means: dict[int, Estimate] = {}
        read: list[list[np.ndarray]] = [[] for _ in self.footprints]
        shown = progress(results, "Calibrating spectra", len(jobs))
        for (place, number), (products, null) in zip(jobs, shown, strict=True):
            read[place].append(products.gauges)
            sums[number] = products.plus(sums.get(number))
            mean = means.setdefault(place, null._replace(fields={})).fields
            mean |= {
                name: mean.get(name, 0) + null.fields[name] / self.count for name in DISTORTIONS
            }
        return Simulated(list(sums.values()), read, list(means.values()))

    @cached_property
    def _short_modes(self) -> Spectra:
        return replace(self.spectra, alpha=self.spectra.alpha * (1 - long_share(ELL)))

    def _simulate(self, job: tuple[int, int]) -> tuple[Products, Estimate]:
        """Return the products of one simulation on one piece, and its null estimate."""
        place, number = job
        footprint, index = self.footprints[place], number * len(self.footprints) + place
        which = footprint.patch, self._short_modes, self.seed, index

        def draw(scale: dict[str, float]) -> Sky:
            return simulate_as_cut(*which, stream=Stream.CALIBRATION, scale=scale)

        sky, long_alpha = draw({}), footprint.long_modes(self.spectra.alpha, self.seed, number)
        turned = rotate(sky.q + 1j * sky.u, long_alpha)
        maps = [draw(_NULL_SCALE).qu, np.stack([turned.real, turned.imag], axis=-1)]
        gauge = number % gauges.COUNT if number < probe_count(self.count) else None
        if gauge == gauges.COUNT - 1:
            maps.append(draw(_NULL_SCALE | {"e": gauges.PROBE_OF_E}).qu)
        elif gauge is not None:
            # Both signs, so that the probe's product with the sky cancels.
            probe = gauges.probe_of_b(gauge, *which)
            maps += [maps[NULL] + probe, maps[NULL] - probe]
        estimates, read = zip(*(measure(self.estimator, qu, footprint) for qu in maps), strict=True)
        null, fiducial, *probed = estimates
        fields = {"alpha": sky.alpha + long_alpha, "kappa": sky.kappa, "tau": sky.tau}
        truth = Estimate(fields, 0, null.window, null.window)
        with_truth = np.insert(read, TRUTH, 0, axis=0)
        return footprint.products([null, fiducial, truth, *probed], self.bands, with_truth), null
