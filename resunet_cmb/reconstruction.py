"""`reconstruct` and `quadratic_estimate`: from observed Q and U to maps of α, κ, τ, E and B."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.flat_skies import DISTORTIONS
from resunet_cmb.common.geometry import WcsImage
from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.io.curves import CurveSource, chosen_spectra
from resunet_cmb.common.io.maps import Columns
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.skymap import SkyMap
from resunet_cmb.common.theory import Cosmology
from resunet_cmb.estimators.gains import OutputGains
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.estimators.quadratic.estimator import QuadraticEstimator
from resunet_cmb.estimators.record import ModelRecord
from resunet_cmb.estimators.temperature.estimator import WithTemperature
from resunet_cmb.models import choose_model, open_model, shipped_pixels
from resunet_cmb.spectra.band_powers import band_powers
from resunet_cmb.spectra.cross import cross_spectra
from resunet_cmb.spectra.measurement import Measurement
from resunet_cmb.survey.blending import Blender
from resunet_cmb.survey.companions import read_tracers
from resunet_cmb.survey.description import Description
from resunet_cmb.survey.mosaic import Mosaic
from resunet_cmb.survey.observation import Observation, observe, observed_sky
from resunet_cmb.survey.temperature_map import with_temperature
from resunet_cmb.survey.whole import Whole

if TYPE_CHECKING:
    import keras

PLANES = {"alpha": "rad", "kappa": "", "tau": "", "e": "uK", "b": "uK", "window": ""}
FORMAT_VERSION = 1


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
        if self._job.record is None or self._job.unbiased:
            return self
        return replace(replace(self._job, unbiased=True).run(), rotation=self.rotation)

    def spectra(
        self,
        *,
        edges: Sequence[float] | None = None,
        simulations: int | None = None,
        seed: int | None = None,
        noise_maps: Any = None,
        calibration: PathLike | None = None,
    ) -> Any:
        """Return the debiased `BandPowers` of α, κ and τ, or a list of them for a batch.

        Args:
            edges: Of the bands, in L. The default suits the map's size.
            simulations: Skies, each of which costs 2.8 reconstructions, or half that on a large
                map. The default is 100, or one for each of `noise_maps`. They are drawn again if
                the map's B is not theirs.
            seed: Of those skies. The default is 0.
            noise_maps: The survey's own simulations of its noise and foregrounds, in place of ours:
                a list of files, a stack [n, 2 or 3, ...], or (q_stack, u_stack). They are read
                one by one, on the map's pixels and, unless they say otherwise, in its unit.
            calibration: An HDF5 file that keeps the calibration as it runs. If it exists it is
                finished or used, and gives the options above. Any map with the same mask, model
                and instrument then goes through just what the first one did.
        """
        measurement = Measurement(self._job.mosaic, self._job.estimator, self._job.mpi)
        outcome = measurement.run(edges, simulations, seed, noise_maps, calibration)
        return self._job.as_batch(band_powers(outcome))

    def cross_spectrum(
        self,
        tracer: Any,
        field: str = "kappa",
        *,
        tracer_mask: Any = None,
        tracer_column: Columns = None,
        edges: Sequence[float] | None = None,
        simulations: int | None = None,
        seed: int | None = None,
        noise_maps: Any = None,
    ) -> Any:
        """Return the unbiased `CrossSpectrum` of a field and a map, or a list of them for a batch.

        It is calibrated as `spectra` are, on the part of the sky that both maps have.

        Args:
            tracer: A scalar map on the same pixels, such as the overdensity of galaxies, or one
                for each map of a batch. NaN and UNSEEN are gaps. Its own beam is left in.
            field: "kappa", "alpha" or "tau".
            tracer_mask: 1 where the tracer was seen.
            tracer_column: Its column, plane or extension, if the file has several.
            edges, simulations, seed, noise_maps: As for `spectra`.
        """
        if field not in DISTORTIONS:
            raise ValueError(f'`field` must be "alpha", "kappa" or "tau", not {field!r}.')
        job = self._job
        tracers = read_tracers(tracer, job.mosaic.observation.sky, tracer_mask, tracer_column)
        measurement = Measurement(job.mosaic, job.estimator, job.mpi, tracers)
        return job.as_batch(
            cross_spectra(measurement.run(edges, simulations, seed, noise_maps), field)
        )

    @property
    def noise(self) -> float:
        """Δ_T in µK-arcmin, as stated or, if the map was to give it, as measured."""
        return self._job.mosaic.observation.experiment.noise

    @property
    def descriptions(self) -> list[Description]:
        """The E and B power that each tile has, and the model that was fitted to it."""
        return self._job.mosaic.descriptions

    @property
    def pixels(self) -> np.ndarray | None:
        """If the input was a partial HEALPix file, the numbers of the maps' pixels."""
        return self._job.mosaic.observation.sky.listed_pixels

    def as_sky_map(self) -> SkyMap:
        """The PLANES of a single map on the input's pixels, with NaN for any that is lacking."""
        sky = self._job.mosaic.observation.sky
        planes = np.empty((len(PLANES), *self.window.shape), np.float32)
        for plane, name in zip(planes, PLANES, strict=True):
            plane[...] = np.nan if getattr(self, name) is None else getattr(self, name)
        located = sky.geometry.wcs if isinstance(sky.geometry, WcsImage) else None
        form = replace(
            sky.form,
            convention="COSMO",
            names=tuple(name.upper() for name in PLANES),
            units=tuple(PLANES.values()),
            header=None if located is None else located.to_header(relax=True),
        )
        return replace(sky, components=tuple(PLANES), form=form).holding(planes)

    def cards(self) -> dict[str, Any]:
        """What a FITS header says of those planes."""
        cards: dict[str, Any] = {
            "FORMAT": (FORMAT_VERSION, "version of this layout"),
            "POLCCONV": "COSMO",
            "ALPHADEF": "Q + iU -> exp(2i alpha) (Q + iU), COSMO convention",
            "UNBIASED": (
                self._job.unbiased or self._job.record is None,
                "whether A_l was applied",
            ),
        }
        for number, (name, unit) in enumerate(PLANES.items(), 1):
            cards[f"PLANE{number}"] = f"{name} [{unit}]" if unit else name
        if math.isfinite(self.rotation_error):
            cards["ROTATION"] = (self.rotation, "[rad] uniform angle, included in alpha")
            cards["ROTERROR"] = (self.rotation_error, "[rad]")
        if of_t := self._job.mosaic.observation.temperature:
            cards["LMAX_T"] = (of_t.lmax, "temperature was used up to this l")
        if self.b_transfer:
            pairs = zip(self.b_transfer.ell, self.b_transfer.values, strict=True)
            for number, (ell, value) in enumerate(pairs, 1):
                comment = f"transfer at l = {ell:.0f}, divided out of b"
                cards[f"BTRANS{number}"] = round(value, 4), comment
        return cards


@dataclass(frozen=True)
class _Job:
    mosaic: Mosaic
    estimator: Estimator
    record: ModelRecord | None = None  # of a network
    mpi: bool = False
    unbiased: bool = False

    def as_batch(self, found: list[Any]) -> Any:
        return found if self.mosaic.observation.is_batch else found[0]

    def report(self) -> Reconstruction:
        """Run, and say what the map showed of itself."""
        reconstruction = self.run()
        is_fixed = self.record is not None and self.record.architecture.tapers
        self.mosaic.report(filters_follow=not is_fixed)
        return reconstruction

    def run(self) -> Reconstruction:
        tiles = len(self.mosaic), tuple(self.mosaic.patches)
        gains = OutputGains(self.estimator, self.record, self.unbiased, *tiles)
        blended = Blender(self.mosaic, self.estimator, gains, self.mpi).blend()
        observation = self.mosaic.observation
        as_given = partial(observation.sky.as_given, signed=False)
        maps = {
            name: as_given(maps if observation.is_batch else maps[0])
            for name, maps in blended.fields.items()
        }
        return Reconstruction(
            **dict.fromkeys(("alpha", "kappa", "tau", "e", "b")) | maps,
            window=as_given(blended.window),
            rotation=blended.rotation if observation.is_batch else float(blended.rotation[0]),
            rotation_error=blended.rotation_error,
            b_transfer=gains.b_transfer(self.mosaic.central.patch) if "b" in maps else None,
            _job=self,
        )


def reconstruct(
    q: Any,
    u: Any = None,
    noise: float | None = None,
    beam: float | CurveSource | None = None,
    *,
    model: "PathLike | keras.Model | None" = None,
    pixel: float | None = None,
    periodic: bool = False,
    mask: Any = None,
    ivar: Any = None,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
    columns: Columns = None,
    mask_column: Columns = None,
    ivar_column: Columns = None,
    noise_spectrum: CurveSource | None = None,
    transfer: CurveSource | None = None,
    stripes: tuple[float, float] | None = None,
    transfer_2d: Any = None,
    noise_2d: Any = None,
    pixel_window: bool = False,
    lmin: float | None = None,
    lmax: float | None = None,
    splits: Any = None,
    t: Any = None,
    lmax_t: float | None = None,
    noise_t: float | None = None,
    mask_t: Any = None,
    ivar_t: Any = None,
    mpi: bool = False,
    gpu: bool = False,
) -> Reconstruction:
    """Return the least-error estimates of α, κ, τ and E, and B with the distortions undone.

    The map is taken to be Q + iU = beam * [exp(-τ + 2iα) P](x + ∇φ) + noise, with κ = -∇²φ / 2.
    Maps, masks and tables may be objects or the paths of files.

    Args:
        q, u: As observed, untapered: arrays [y, x] or [n, y, x], pixell enmaps, HEALPix arrays,
            Quantities, masked arrays, or lists of them. Without `u`, `q` holds Q, U or I, Q, U.
            NaN, UNSEEN and Q = U = 0 are gaps; a gap in one map of a batch is a gap in all.
        noise: Δ_T in µK-arcmin. The default is to measure it. 0, 0.2, 1 and 2 pick the paper's
            beam, if none is given.
        beam: FWHM in arcmin, or a table of ℓ and B_ℓ.
        model: A trained model or its path. The default is a shipped one.
        pixel: The side of a bare array's pixels in arcmin. The default is 2.34375.
        periodic: Whether the map wraps around, as the paper's patches do.
        mask: 1 where the sky was seen. A pixel counts as seen above 0.5.
        ivar: Each pixel's inverse noise variance, in any unit.
        unit: "uK", "mK" or "K", in place of the map's own. An array that has none is in µK.
            Results are always in µK.
        convention: "COSMO" or "IAU", in place of the file's. With "IAU", U is negated.
        nest: Whether HEALPix maps are NESTED, in place of the file's ORDERING.
        columns: The columns, planes or extensions of Q and U, by name or by number from 0.
        mask_column, ivar_column: The same for those, if the file leaves a choice.
        noise_spectrum: A table of ℓ and C_ℓ of the noise in Q or U, in µK².
        transfer: A table of ℓ and a factor on the sky's amplitude, besides the beam.
        stripes: The map-maker removed |ℓx| and |ℓy| below these two, along the map's own axes. On
            a HEALPix map x runs east.
        transfer_2d: Any factor on the sky's amplitude, as an array of the image's shape in the
            order of `numpy.fft.fft2`. The map shows whether it filtered the noise too.
        noise_2d: C_ℓ of the noise in Q or U in µK², in the same form.
        pixel_window: Whether pixels average the sky, and the beam leaves that out.
        lmin, lmax: Use only the modes between them.
        splits: Maps of the same sky with independent noise, whose coadd is the map: their files,
            or (q_splits, u_splits), each [k, ...]. Their differences give the noise, with its
            dependence on place and direction, and null tests.
        t: Temperature on the same pixels, or a file or stack whose I it is. It improves κ and α,
            and is used only if it is given. It has the beam and the filters of Q and U.
        lmax_t: Use no shorter modes of it. The default is 3000.
        noise_t: Its white noise in µK-arcmin. The default is `noise`, unless the map shows more or
            less.
        mask_t: 1 where it may be used, within `mask`. The default is any that `mask` has for T.
        ivar_t: Its inverse variance. The default is the pattern of `ivar`.
        mpi: Spread the tiles and the calibrations over the ranks of `mpi4py.futures`.
        gpu: Load Keras, and run the network on its GPU, on several maps or tiles at once.
    """
    observation = _observe(locals())
    # The map may change the noise, and so the model. Shipped ones share a grid and spectra.
    record = (
        choose_model(None, observation.nominal) if model is None else open_model(model)
    ).record
    if observation.noise_is_stated and observation.ivar is None and splits is None:
        record.require_covers(observation.nominal)
    if observation.temperature:
        record.require_takes_temperature()
    pixels = shipped_pixels(observation.nominal) if model is None else record.pixel_range
    mosaic = Mosaic(replace(observation, pixel_range=pixels), record.spectra)
    observation = mosaic.observation
    trained = choose_model(model, observation.nominal, mosaic.central.patch.grid.pixel)
    if mpi and (gpu or not isinstance(trained.source, Path)):
        raise ValueError("With `mpi`, give `model` as a path that all ranks see, and no `gpu`.")
    if gpu:
        trained = trained.on_gpu()
    if record.architecture.tapers:
        patch = mosaic.central.patch
        plain = observation.experiment == observation.nominal and not observation.pixel_window
        is_whole = (
            patch.grid == record.grid and patch.depth is None and isinstance(mosaic.central, Whole)
        )
        if not (plain and is_whole):
            raise ValueError(
                "The paper's network takes only whole 128 × 128 patches of 2.34375′ pixels, with "
                "even white noise. For other maps leave out the model, or use a guided one."
            )
    return _Job(mosaic, _for(observation, trained.estimator), trained.record, mpi).report()


def quadratic_estimate(
    q: Any,
    u: Any = None,
    noise: float | None = None,
    beam: float | CurveSource | None = None,
    *,
    engine: str = "fft",
    harden: bool = True,
    with_ee: bool = False,
    cosmology: Cosmology | Mapping[str, float] | PathLike | None = None,
    pixel: float | None = None,
    periodic: bool = False,
    mask: Any = None,
    ivar: Any = None,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
    columns: Columns = None,
    mask_column: Columns = None,
    ivar_column: Columns = None,
    noise_spectrum: CurveSource | None = None,
    transfer: CurveSource | None = None,
    stripes: tuple[float, float] | None = None,
    transfer_2d: Any = None,
    noise_2d: Any = None,
    pixel_window: bool = False,
    lmin: float | None = None,
    lmax: float | None = None,
    splits: Any = None,
    t: Any = None,
    lmax_t: float | None = None,
    noise_t: float | None = None,
    mask_t: Any = None,
    ivar_t: Any = None,
    mpi: bool = False,
) -> Reconstruction:
    """Return the normalised EB estimates of α, κ and τ. The other arguments are `reconstruct`'s.

    They hold modes up to L = 3000, or 0.7 of the map's own limit. With `t`, α and κ also have the
    TT, TE and TB estimators.

    Args:
        engine: "fft", or "symlens", the paper's, which gives the same maps more slowly.
        harden: Remove the response of τ to lensing, which otherwise dominates it.
        with_ee: Add the EE estimator to κ.
        cosmology: That of the filters and the normalisation, as `simulate` takes it.
    """
    observation = _observe(locals())
    estimator = QuadraticEstimator(chosen_spectra(cosmology), engine, harden, with_ee)
    return _Job(
        Mosaic(observation, estimator.spectra), _for(observation, estimator), mpi=mpi
    ).report()


_OF_THE_MAP = list(inspect.signature(observed_sky).parameters)
_OF_THE_INSTRUMENT = list(inspect.signature(observe).parameters)[2:]
_OF_TEMPERATURE = list(inspect.signature(with_temperature).parameters)[1:]


def _observe(arguments: dict[str, Any]) -> Observation:
    """Hand the arguments that both functions share to those that read them."""
    read = observed_sky(**{name: arguments[name] for name in _OF_THE_MAP})
    observation = observe(*read, **{name: arguments[name] for name in _OF_THE_INSTRUMENT})
    return with_temperature(observation, **{name: arguments[name] for name in _OF_TEMPERATURE})


def _for(observation: Observation, estimator: Estimator) -> Estimator:
    of_t = observation.temperature
    return WithTemperature(estimator, of_t.lmax) if of_t else estimator
