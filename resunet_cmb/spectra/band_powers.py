"""Debiased band powers of α, κ and τ, with their covariance and the amplitude of α."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from resunet_cmb.common.outputs import PathLike, write_csv, write_json
from resunet_cmb.common.theory import PAPER_ALPHA_AMPLITUDE, Spectra
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.spectra.amplitude import Amplitude, AmplitudeFit
from resunet_cmb.spectra.calibration import Calibration, calibrate
from resunet_cmb.spectra.gauges import COUNT, with_probes
from resunet_cmb.spectra.goodness import Goodness, goodness, require_described, require_possible
from resunet_cmb.spectra.pairs import measure
from resunet_cmb.spectra.pseudo_spectra import Bands, Footprint, Products
from resunet_cmb.survey.mosaic import Mosaic
from resunet_cmb.survey.pieces import Piece

_AMPLITUDE_LMAX = 1000
_MOST_CALIBRATIONS = 3
_FAR_OVERALL, _FAR_IN_A_PIECE = 3.0, 4.0  # deviations of a gauge


@dataclass(frozen=True)
class BandPowers:
    """`cl` is the mean C_ℓ over the modes in [l_min, l_max): rad² for α."""

    field: np.ndarray
    l_min: np.ndarray
    l_max: np.ndarray
    cl: np.ndarray
    covariance: np.ndarray
    fiducial: np.ndarray  # the same mean of the model's spectra, with α at the paper's amplitude
    amplitude: Amplitude  # of a scale-invariant α spectrum
    goodness: Goodness

    @property
    def sigma(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @staticmethod
    def paths(path: PathLike) -> list[Path]:
        """The files of the band powers, their covariance and the amplitude."""
        path = Path(path)
        ends = ("_covariance.csv", "_amplitude.json")
        return [path, *(path.with_name(path.stem + end) for end in ends)]

    def save(self, path: PathLike) -> None:
        powers, covariance, amplitude = self.paths(path)
        columns = ("field", "l_min", "l_max", "cl", "sigma")
        rows = list(zip(*(getattr(self, name).tolist() for name in columns), strict=True))
        names = [f"{field}_{l_min}_{l_max}" for field, l_min, l_max, *_ in rows]
        write_csv(powers, (dict(zip(columns, row, strict=True)) for row in rows))
        write_csv(covariance, (dict(zip(names, row, strict=True)) for row in self.covariance))
        found = self.amplitude._asdict() | {"goodness": self.goodness._asdict()}
        write_json(amplitude, {"format_version": 1, "unit": "deg2", **found})


def measure_band_powers(
    mosaic: Mosaic, estimator: Estimator, simulations: int, seed: int
) -> list[BandPowers]:
    """Return the band powers of each map of the observation."""
    footprints = tuple(Footprint(piece) for piece in mosaic.pieces())
    if mosaic.misfit:
        raise ValueError(f"No spectra. {mosaic.misfit}")
    for rounds_left in reversed(range(_MOST_CALIBRATIONS)):
        calibration = calibrate(estimator, footprints, simulations, seed)
        data, read = _measure_maps(mosaic, estimator, footprints, calibration)
        closer = _closer_to(read, footprints, calibration, estimator.spectra)
        if closer == footprints or not rounds_left:
            break
        footprints = closer
    bands = calibration.bands
    fitted = np.flatnonzero((bands.field == "alpha") & (bands.l_max <= _AMPLITUDE_LMAX))
    paired = calibration.mixtures.of_bands(fitted)
    fit, found = AmplitudeFit(paired, calibration.alpha_amplitude), []
    for number, products in enumerate(data):
        name = f"map {number} of the batch" if mosaic.observation.is_batch else "the map"
        require_described(products.gauges[0], calibration, name)
        power = calibration.power(products)
        found.append(_debiased(power, fit(power[fitted]), calibration))
        require_possible(found[-1].cl, found[-1].covariance, bands, name)
    return found


def _measure_maps(
    mosaic: Mosaic,
    estimator: Estimator,
    footprints: tuple[Footprint, ...],
    calibration: Calibration,
) -> tuple[list[Products], np.ndarray]:
    """Each map's products, and the maps' mean gauges on each piece, [piece, gauge]."""
    data: dict[int, Products] = {}
    read = np.zeros((len(footprints), COUNT))
    places = zip(mosaic.pieces(), footprints, calibration.mean_fields, strict=True)
    for mean_gauges, place in zip(read, places, strict=True):
        on_piece = partial(_products, estimator, calibration.bands, *place)
        numbers = range(mosaic.observation.count)
        for number, products in enumerate(ordered_map(on_piece, numbers, threads=True)):
            data[number] = products.plus(data.get(number))
            mean_gauges += products.gauges[0] / len(numbers)
    return list(data.values()), read


def _closer_to(
    read: np.ndarray,
    footprints: tuple[Footprint, ...],
    calibration: Calibration,
    spectra: Spectra,
) -> tuple[Footprint, ...]:
    """The footprints with the excess that the maps' B asks for, if it is far from their skies'.

    Delensed B shows a foreground that the map's own B, under lensing's, does not.
    """
    everywhere = calibration.gauging.b_is_far(read.sum(0), _FAR_OVERALL)
    return tuple(
        footprint.observed_by(
            with_probes(footprint.patch.experiment, gauging.amounts(own), spectra)
        )
        if everywhere or gauging.b_is_far(own, _FAR_IN_A_PIECE)
        else footprint
        for footprint, gauging, own in zip(
            footprints, calibration.piece_gaugings, read, strict=True
        )
    )


def _products(
    estimator: Estimator,
    bands: Bands,
    piece: Piece,
    footprint: Footprint,
    mean_field: dict[str, np.ndarray],
    number: int,
) -> Products:
    estimate, gauges = measure(estimator, piece.cut(number), footprint)
    fields = {name: maps - mean_field.get(name, 0) for name, maps in estimate.fields.items()}
    return footprint.products([estimate._replace(fields=fields)], bands, [gauges])


def _debiased(power: np.ndarray, amplitude: Amplitude, calibration: Calibration) -> BandPowers:
    """C_b = C_b^model + (P_b - <P_b>) C_b^fiducial / S_b.

    P is the measured power, S the fiducial spectra's part of it, and <P> the mean of the
    simulations at the model's α amplitude, which is the fitted one. The covariance is theirs,
    times 1 + 1/n for the error of that mean.
    """
    bands, fiducial = calibration.bands, calibration.fiducial
    share = max(amplitude.value / calibration.alpha_amplitude, 0)
    expected, per_power = calibration.paired.at(share), fiducial / calibration.signal
    is_alpha = bands.field == "alpha"
    model = fiducial * np.where(is_alpha, share, 1)
    cl = model + (power - expected.mean(0)) * per_power
    covariance = np.cov(expected * per_power, rowvar=False) * (1 + 1 / calibration.simulations)
    papers = fiducial * np.where(is_alpha, PAPER_ALPHA_AMPLITUDE / calibration.alpha_amplitude, 1)
    fit = goodness(cl, model, covariance, bands)
    return BandPowers(bands.field, bands.l_min, bands.l_max, cl, covariance, papers, amplitude, fit)
