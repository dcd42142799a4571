"""`reconstruct` and `quadratic_estimate`: from observed Q and U to maps of α, κ, τ, E and B."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.calibration import inverse_curve, measure_b_transfer, measure_gains
from resunet_cmb.common.curve_files import CurveSource
from resunet_cmb.common.experiment import Curve
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.spectra import Spectra
from resunet_cmb.models import Trained, choose_model
from resunet_cmb.patches import Estimator, Gains, Patch
from resunet_cmb.quadratic.estimator import QuadraticEstimator
from resunet_cmb.survey.band_powers import SIMULATIONS, BandPowers, measure_band_powers
from resunet_cmb.survey.mosaic import Mosaic
from resunet_cmb.survey.observation import observe

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class Reconstruction:
    """Estimates of window × field, shaped like q. Those that the estimator lacks are None."""

    alpha: Any  # radians
    kappa: Any
    tau: Any
    e: Any  # primordial, in µK
    b: Any  # in µK, with α, κ, τ and the beam undone, and `b_transfer` divided out
    window: np.ndarray
    rotation: Any  # the mean of α under the window, in radians; one for each map of a batch
    rotation_error: float
    b_transfer: Curve | None  # the raw B's response to primordial B
    _job: "_Job" = field(repr=False)

    def unbiased(self) -> "Reconstruction":
        """The same with A_ℓ applied, so that each map responds to its field with a factor of 1.

        That holds up to L = 3000, or 0.7 of the map's own limit. Shorter modes are left out.

        Unless the model has A_ℓ for this very patch, it is measured through the map's own mask
        and noise, which costs about ten reconstructions.
        """
        if self._job.trained is None or self._job.unbiased:
            return self
        return replace(replace(self._job, unbiased=True).run(), rotation=self.rotation)

    def spectra(self, *, simulations: int = SIMULATIONS, seed: int = 0) -> Any:
        """Return the debiased `BandPowers` of α, κ and τ, or a list of them for a batch.

        Calibrating them costs two reconstructions for each of `simulations`.
        """
        mosaic = self._job.mosaic
        found: list[BandPowers] = measure_band_powers(
            mosaic, self._job.estimator, simulations, seed
        )
        return found if mosaic.observation.is_batch else found[0]


@dataclass(frozen=True)
class _Job:
    mosaic: Mosaic
    estimator: Estimator
    trained: Trained | None = None
    unbiased: bool = False

    def run(self) -> Reconstruction:
        blended = self.mosaic.estimate(self.estimator, self._gains)
        observation = self.mosaic.observation
        maps = {name: observation.shaped(maps) for name, maps in blended.fields.items()}
        return Reconstruction(
            **dict.fromkeys(("alpha", "kappa", "tau", "e", "b")) | maps,
            window=observation.shaped(blended.window),
            rotation=blended.rotation if observation.is_batch else float(blended.rotation[0]),
            rotation_error=blended.rotation_error,
            b_transfer=self._b_transfer(self.mosaic.central.patch) if "b" in maps else None,
            _job=self,
        )

    def _gains(self, patch: Patch) -> Gains:
        if self.trained is None:
            return {}
        record = self.trained.record
        gains: dict[str, Curve] = {}
        if self.unbiased:
            stored = record.has_gains_for(patch)
            gains |= record.gains if stored else measure_gains(self.estimator, patch)
        if record.preset == "guided":
            gains["b"] = _inverse(self._b_transfer(patch))
        return gains

    def _b_transfer(self, patch: Patch) -> Curve:
        """It follows the noise level and hardly the mask, so like patches share one."""
        assert self.trained is not None
        record = self.trained.record
        if record.b_transfer and patch.experiment == record.experiment:
            return record.b_transfer
        return measure_b_transfer(self.estimator, replace(patch, depth=None))


_inverse = lru_cache(maxsize=64)(inverse_curve)


def reconstruct(
    q: Any,
    u: Any,
    noise: float,
    beam: float | CurveSource | None = None,
    *,
    model: "PathLike | keras.Model | None" = None,
    **options: Any,
) -> Reconstruction:
    """Return the least-error estimates of α, κ, τ and E, and B with the distortions undone.

    Args:
        q, u: As observed, untapered: arrays [y, x] or [n, y, x], pixell enmaps, or HEALPix
            arrays. NaN and UNSEEN are gaps; a gap in one map of a batch is a gap in all.
        noise: Δ_T in µK-arcmin. 0, 0.2, 1 and 2 pick the paper's beam.
        beam: FWHM in arcmin, or a table of ℓ and B_ℓ.
        model: A trained model or its path. The default is a shipped one.

    Keyword Args:
        pixel: The side of a bare array's pixels in arcmin. The default is 2.34375.
        periodic: Whether the map wraps around, as the paper's patches do.
        mask: 1 where the sky was seen. A pixel counts as seen above 0.5.
        ivar: Each pixel's inverse noise variance, in any unit.
        unit: Of q and u: "uK", "mK" or "K". Results are always in µK.
        nest: Whether HEALPix arrays are NESTED.
        noise_spectrum: A table of ℓ and C_ℓ of the noise in Q or U, in µK².
        transfer: A table of ℓ and a factor on the sky's amplitude, besides the beam.
        pixel_window: Whether pixels average the sky, and the beam leaves that out.
        lmin, lmax: Use only the modes between them.
    """
    observation = observe(q, u, noise, beam, **options)
    trained = choose_model(model, observation.nominal)
    record = trained.record
    mosaic = Mosaic(observation, record.spectra)
    if record.preset == "paper":
        patch = mosaic.central.patch
        if len(mosaic) > 1 or patch != Patch(observation.nominal, record.grid, patch.periodic):
            raise ValueError(
                "The paper's network takes only whole 128 × 128 patches of 2.34375′ pixels, with "
                "even white noise. For other maps leave out the model, or use a guided one."
            )
    return _Job(mosaic, trained.estimator, trained).run()


def quadratic_estimate(
    q: Any,
    u: Any,
    noise: float,
    beam: float | CurveSource | None = None,
    *,
    engine: str = "fft",
    harden: bool = False,
    with_ee: bool = False,
    **options: Any,
) -> Reconstruction:
    """Return the normalised EB estimates of α, κ and τ. The other options are `reconstruct`'s.

    Args:
        engine: "fft", or "symlens", the paper's, which gives the same maps more slowly.
        harden: Remove the response of τ to lensing, which otherwise dominates it.
        with_ee: Add the EE estimator to κ.
    """
    estimator = QuadraticEstimator(Spectra.of(), engine, harden, with_ee)
    return _Job(Mosaic(observe(q, u, noise, beam, **options), estimator.spectra), estimator).run()
