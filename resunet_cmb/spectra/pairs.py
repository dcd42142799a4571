"""Simulating and reconstructing one sky of a calibration, on one of the map's pieces.

Each simulation is a pair with the same CMB, lensing and noise: a null sky with α = 0 and τ
reversed, and a fiducial one. The first few add a probe of one of the `gauges` to the null sky, and
one of the `VARIATIONS` of its spectra. On a large map only the first few have a fiducial sky.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS, AnySky, Stream, sky_rng
from resunet_cmb.common.operators import rotate
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.spectra import gauges
from resunet_cmb.spectra.bands import Bands
from resunet_cmb.spectra.null_sums import sky_sums, split_sums, temperature_sums
from resunet_cmb.spectra.pseudo_spectra import Footprint, Products, Readout, long_share
from resunet_cmb.spectra.responses import VARIATIONS, Variation
from resunet_cmb.survey.projected import simulate_as_cut

NULL, FIDUCIAL, TRUTH, _FIRST_PROBE = range(4)  # the order of one simulation's estimates
VARIED, VARIED_TRUTH = -2, -1
_PAIRS_PER_PROBE = 33  # of each gauge
_PAIRS_PER_VARIATION = 25
_STEP = 0.1  # of a variation, in power. Its sign alternates.
_LONE_STEP = 0.03  # where no second turn cancels the curvature
_NULL_SCALE = {"alpha": 0.0, "tau": -1.0}


def measure(estimator: Estimator, qu: np.ndarray, footprint: Footprint) -> Readout:
    """Return one sky's whitened estimate, with its gauges and null sums.

    A least-error map is so red that any window would leak its large scales into its small. The
    mean Q and U are taken out, since the simulated skies lack the long modes that make them.
    """
    patch, spectra = footprint.patch, estimator.spectra
    mean = np.tensordot(patch.seen / np.float32(patch.seen.sum()), qu)
    qu = qu - mean * (np.arange(len(mean)) < 2)
    estimate = estimator(qu, patch)
    if "alpha" not in estimate.fields:
        raise ValueError("Spectra need a model that estimates α.")
    left = gauges.left_modes(estimate, qu, patch, footprint.softly_owned, spectra)
    estimate = estimate._replace(fields={name: estimate.fields[name] for name in DISTORTIONS})
    fields = estimate.times(estimator.rough_gains(patch), patch.grid.pixel).on_patch()
    sums, read = (
        sky_sums(fields, estimate.window, left, footprint, spectra),
        gauges.read_gauges(left, patch, spectra),
    )
    if checks := estimate.checks:
        sums = np.vstack([sums, temperature_sums(checks, estimate.window, footprint)])
        white = checks["white_t"] * footprint.softly_owned
        read = np.append(read, gauges.read_t_gauges(white, estimator, patch))
    return Readout(fields, estimate.window, read, sums)


class Extras(NamedTuple):
    """What one simulation has besides its pair."""

    gauge: int | None  # that is probed
    variation: Variation | None
    step: float

    @classmethod
    def of(cls, number: int, paired: int, gauge_count: int) -> "Extras":
        probed = number // gauge_count < max(round(paired / _PAIRS_PER_PROBE), 1)
        turn, place = divmod(number, len(VARIATIONS))
        turns = max(round(paired / _PAIRS_PER_VARIATION), 1)
        gauge = number % gauge_count if probed else None
        step = _STEP * (-1) ** turn if turns > 1 else _LONE_STEP
        return cls(gauge, VARIATIONS[place] if turn < turns else None, step)

    @property
    def probes(self) -> list[int]:
        """The places of the probed estimates. Without any, the null one stands in."""
        if self.gauge is None:
            return [NULL]
        return [_FIRST_PROBE] if self.gauge in gauges.SCALED else [_FIRST_PROBE, _FIRST_PROBE + 1]


@dataclass(frozen=True)
class Pairs:
    estimator: Estimator
    bands: Bands
    spectra: Spectra  # with the fiducial α
    alpha_amplitude: float  # deg²: that of this α
    count: int
    paired: int  # how many of the simulations have a fiducial sky
    seed: int

    @cached_property
    def _short_modes(self) -> Spectra:
        return replace(self.spectra, alpha=self.spectra.alpha * (1 - long_share(ELL)))

    def simulate(
        self, footprint: Footprint, number: int, index: int, noise: np.ndarray | None
    ) -> tuple[Products, Readout]:
        """Return the products of simulation `number` on one piece, and its null estimate.

        `index` is unique to both. `noise`, [y, x, 2], takes the place of ours.
        """
        patch, texture = footprint.patch, footprint.texture
        extras = Extras.of(number, self.paired, gauges.count(patch))
        box, rng = patch.simulator(self.spectra).box, sky_rng(self.seed, Stream.SPLIT_NOISE, index)
        differences = np.moveaxis(texture.draw(patch, rng)[None], -1, 1) if texture else np.zeros(0)
        if texture and noise is None:
            noise = texture.draw(patch, rng)

        def draw(scale: Mapping[str, Any], long_kappa: np.ndarray = self.spectra.kappa) -> AnySky:
            options: dict[str, Any] = {"noise_scale": float(noise is None), "scale": dict(scale)}
            kappa: np.ndarray | int = 0
            if self.bands.has_long_kappa:
                kappa, options["deflection"] = footprint.long_lensing(long_kappa, self.seed, number)
                short = np.sqrt(1 - long_share(box.ell[box.half]), dtype=np.float32)
                options["scale"]["kappa"] = scale.get("kappa", 1) * short
            which = self._short_modes, self.seed, index
            sky = simulate_as_cut(footprint.drawn, *which, stream=Stream.CALIBRATION, **options)
            q, u = (0, 0) if noise is None else np.moveaxis(noise, -1, 0)
            return sky._replace(q=sky.q + q, u=sky.u + u, kappa=sky.kappa + kappa)

        def read(qu: np.ndarray) -> Readout:
            return measure(self.estimator, qu, footprint)

        null_sky = draw(_NULL_SCALE)
        null_qu = null_sky.observed
        null = fiducial = read(null_qu)
        long_alpha = footprint.long_modes(self.spectra.alpha, self.seed, number)
        alpha = patch.simulator(self._short_modes).alpha(self.seed, index, Stream.CALIBRATION)
        truth = {"alpha": alpha + long_alpha, "kappa": null_sky.kappa, "tau": -null_sky.tau}
        if number < self.paired:
            sky = draw({})
            turned = rotate(sky.q + 1j * sky.u, long_alpha)
            fiducial = read(sky._replace(q=turned.real, u=turned.imag).observed)
        found = [null, fiducial, null.showing(truth)]
        if extras.gauge in gauges.SCALED:
            louder = {gauges.SCALED[extras.gauge]: gauges.PROBE_FACTOR}
            found.append(read(draw(_NULL_SCALE | louder).observed))
        elif extras.gauge is not None:
            # Both signs, so that the probe's product with the sky cancels.
            probe = gauges.probe(extras.gauge, self.estimator, patch, self.seed, index)
            found += [read(null_qu + probe), read(null_qu - probe)]
        if extras.variation:
            name, low, high = extras.variation
            inside = ((low <= box.ell) & (box.ell < high))[box.half]
            factors = np.sqrt(1 + extras.step * inside, dtype=np.float32)
            more = extras.step * (name == "kappa") * (low <= ELL) * (high > ELL)
            scale = _NULL_SCALE | {"e" if name == "ee" else name: factors}
            varied = draw(scale, self.spectra.kappa * (1 + more))
            found += [read(varied.observed), null.showing(truth | {"kappa": varied.kappa})]
        of_splits = split_sums(null_qu, differences, footprint, self.estimator.spectra)
        return footprint.products(found, self.bands, of_splits), null
