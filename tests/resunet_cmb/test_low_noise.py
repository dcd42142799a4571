"""The steps that follow the stages where there is little noise or none."""

import numpy as np
import pytest
from scipy import fft

import resunet_cmb
from resunet_cmb.common.flat_skies import Simulator, Stream
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.guided import estimator
from resunet_cmb.estimators.guided.mass_sheet import uniform_kappa
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.evaluation.scored_skies import forecast_bands
from tests.helpers import GRID, mean_power

NOISELESS, BAND = Patch(Experiment.of(0), periodic=True), (250, 1500)


def kappa_error(q, u, kappa):
    found = resunet_cmb.reconstruct(q, u, 0, periodic=True).kappa
    forecast = forecast_bands(NOISELESS, Spectra.of(), "kappa", BAND)["iterated"]
    return (mean_power(np.reshape(found - kappa, (-1, *GRID.shape)), BAND) / forecast).item()


def test_noiseless_lensing_nears_the_iterated_forecast_at_any_uniform_angle():
    sky = resunet_cmb.simulate(0, periodic=True, count=3, seed=40)
    turned = (sky.q + 1j * sky.u) * np.exp(0.1j)
    assert kappa_error(turned.real, turned.imag, sky.kappa) < 1.25


def test_a_map_that_was_smoothed_before_sampling_keeps_the_stages_estimate(monkeypatch):
    fine = Simulator(Experiment.of(0), grid=Flat((256, 256), GRID.pixel / 2), periodic=True)
    modes = fft.fftshift(fft.fft2(fine.sky(41)[:2]), (1, 2))[:, 64:192, 64:192]
    q, u = fft.ifft2(fft.ifftshift(modes, (1, 2)) * GRID.resolved).real / 4
    found = resunet_cmb.reconstruct(q, u, 0, periodic=True).kappa
    monkeypatch.setattr(estimator, "is_point_sampled", lambda patch: False)
    np.testing.assert_array_equal(found, resunet_cmb.reconstruct(q, u, 0, periodic=True).kappa)


def test_a_sky_on_which_the_stages_run_away_is_mended(monkeypatch):
    sky = NOISELESS.simulator(Spectra.of()).sky(11, 221, stream=Stream.SCORING)
    assert kappa_error(sky.q, sky.u, sky.kappa) < 1.5
    monkeypatch.setattr(estimator, "_CAUTIONS", ())
    assert kappa_error(sky.q, sky.u, sky.kappa) > 3


@pytest.mark.parametrize("gain", [1.0, 1.05])
def test_a_magnified_sky_shows_its_uniform_kappa_whatever_the_gain(gain):
    patch, kappa = Patch(Experiment.of(0.2)), 0.01
    means = []
    for pixel in (GRID.pixel, GRID.pixel * (1 - kappa)):
        skies = Simulator(Experiment.of(0), grid=Flat(pixel=pixel)).skies(42, range(20))
        means.append(np.mean([uniform_kappa(gain * e, patch, Spectra.of()) for e in skies.e]))
    assert abs(means[0]) < 0.15 * kappa
    assert 0.5 < (means[1] - means[0]) / kappa < 1  # the least-error estimate is shrunk
