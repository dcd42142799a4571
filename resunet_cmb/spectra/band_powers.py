"""Debiased band powers of α, κ and τ, with their covariance and the amplitude of α."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from resunet_cmb.common.outputs import PathLike, write_csv, write_json
from resunet_cmb.common.theory import PAPER_ALPHA_AMPLITUDE
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.spectra.amplitude import Amplitude, AmplitudeFit, PairedPowers
from resunet_cmb.spectra.calibration import Calibration, calibrate, whitened
from resunet_cmb.spectra.pseudo_spectra import Bands, Footprint, Products
from resunet_cmb.survey.mosaic import Mosaic
from resunet_cmb.survey.pieces import Piece

_AMPLITUDE_LMAX = 1000


@dataclass(frozen=True)
class BandPowers:
    """`cl` is the mean C_ℓ over the modes in [l_min, l_max): rad² for α."""

    field: np.ndarray
    l_min: np.ndarray
    l_max: np.ndarray
    cl: np.ndarray
    covariance: np.ndarray
    fiducial: np.ndarray  # the same mean of the spectra that were simulated
    amplitude: Amplitude  # of a scale-invariant α spectrum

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
        write_json(amplitude, {"format_version": 1, "unit": "deg2", **self.amplitude._asdict()})


def measure_band_powers(
    mosaic: Mosaic, estimator: Estimator, simulations: int, seed: int
) -> list[BandPowers]:
    """Return the band powers of each map of the observation."""
    footprints = tuple(Footprint(piece) for piece in mosaic.pieces())
    calibration = calibrate(estimator, footprints, simulations, seed)
    bands, numbers = calibration.bands, range(mosaic.observation.count)
    data: dict[int, Products] = {}
    for place in zip(mosaic.pieces(), footprints, calibration.mean_fields, strict=True):
        measure = partial(_products, estimator, bands, *place)
        for number, products in enumerate(ordered_map(measure, numbers, threads=True)):
            data[number] = products.plus(data.get(number))
    fitted = (bands.field == "alpha") & (bands.l_max <= _AMPLITUDE_LMAX)
    fit = AmplitudeFit(PairedPowers(*(part[..., fitted] for part in calibration.paired)))
    powers = (calibration.power(products) for products in data.values())
    return [_debiased(power, fit(power[fitted]), calibration) for power in powers]


def _products(
    estimator: Estimator,
    bands: Bands,
    piece: Piece,
    footprint: Footprint,
    mean_field: dict[str, np.ndarray],
    number: int,
) -> Products:
    estimate = whitened(estimator, estimator(piece.cut(number), piece.patch), piece.patch)
    fields = {name: maps - mean_field.get(name, 0) for name, maps in estimate.fields.items()}
    return footprint.products([estimate._replace(fields=fields)], bands)


def _debiased(power: np.ndarray, amplitude: Amplitude, calibration: Calibration) -> BandPowers:
    """C_b = C_b^model + (P_b - <P_b>) C_b^fiducial / S_b.

    P is the measured power, S the fiducial spectra's part of it, and <P> the mean of the
    simulations at the model's α amplitude, which is the fitted one. The covariance is theirs,
    times 1 + 1/n for the error of that mean.
    """
    bands, fiducial = calibration.bands, calibration.fiducial
    share = max(amplitude.value / PAPER_ALPHA_AMPLITUDE, 0)
    expected, per_power = calibration.paired.at(share), fiducial / calibration.signal
    model = fiducial * np.where(bands.field == "alpha", share, 1)
    cl = model + (power - expected.mean(0)) * per_power
    covariance = np.cov(expected * per_power, rowvar=False) * (1 + 1 / calibration.simulations)
    return BandPowers(bands.field, bands.l_min, bands.l_max, cl, covariance, fiducial, amplitude)
