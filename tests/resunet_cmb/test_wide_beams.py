import healpy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from resunet_cmb import quadratic_estimate, reconstruct, simulate
from resunet_cmb.common.geometry import PAPER_PIXEL, Flat, qu_to_eb
from resunet_cmb.common.instrument import Experiment, gaussian_beam
from resunet_cmb.common.resolution import working_pixel
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.models import all_shipped, choose_model
from resunet_cmb.spectra.bands import Bands
from resunet_cmb.spectra.pseudo_spectra import Footprint

SPECTRA = Spectra.of()


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(0.2, 100), st.floats(0, 40), st.sampled_from([819, 1638, np.inf]))
def test_a_shipped_model_serves_on_a_pixel_that_loses_no_signal(noise, beam, sampled):
    experiment = Experiment(noise, beam)
    pixel = working_pixel(experiment, sampled=sampled)
    finest, coarsest = choose_model(None, experiment, pixel).record.pixel_range
    assert finest <= pixel <= coarsest
    if pixel > PAPER_PIXEL:
        lost = (Flat(pixel=pixel).nyquist < ELL) & (sampled > ELL)
        assert np.all(SPECTRA.ee_lensed[lost] < experiment.deconvolved_noise(ELL[lost]) / 100)


def test_the_guided_models_take_under_ten_megabytes():
    assert sum(trained.source.stat().st_size for trained in all_shipped("guided")) < 10e6


@pytest.mark.parametrize("pixel", [4.6875, 9.375, 14.0625])
def test_coarse_skies_have_all_of_cambs_lensing_b(pixel):
    grid, beam = Flat(pixel=pixel), 3 * pixel
    sky = simulate(0.0, beam, pixel=pixel, periodic=True, count=20, null_fraction=1.0, seed=2)
    b, edges = (
        np.fft.fft2(qu_to_eb(sky.q, sky.u, grid)[1]),
        np.array([0.05, 0.25, 0.5]) * grid.nyquist,
    )
    expected = grid.on_modes(SPECTRA.bb_lensed) * gaussian_beam(grid.ell, beam) ** 2
    found = grid.band_mean(grid.cross_power(b, b).mean(0), edges)
    np.testing.assert_allclose(found, grid.band_mean(expected, edges), rtol=0.05)


@pytest.fixture(scope="module")
def cap():
    """A sphere from healpy, rotated by a loud α, with a 30′ beam and 2 µK-arcmin."""
    nside, lmax, rng = 256, 760, np.random.default_rng(5)

    def draw(cl):
        white = rng.standard_normal((2, healpy.Alm.getsize(lmax)))
        white[:, : lmax + 1] *= [[2**0.5], [0]]
        return healpy.almxfl((white[0] + 1j * white[1]) / 2**0.5, np.sqrt(cl[: lmax + 1]))

    alpha = healpy.alm2map(draw(10 * SPECTRA.alpha * (ELL < 60)), nside)
    q, u = healpy.alm2map_spin([draw(SPECTRA.ee_lensed), draw(SPECTRA.bb_lensed)], nside, 2, lmax)
    turned = (q + 1j * u) * np.exp(2j * alpha)
    _, q, u = healpy.smoothing(
        [0 * q, turned.real, turned.imag], np.radians(0.5), lmax=lmax, iter=1
    )
    q, u = np.array([q, u]) + rng.normal(0, 8**0.5 / healpy.nside2resol(nside, True), (2, len(q)))
    return q, u, alpha, healpy.pix2vec(nside, np.arange(len(q)))[2] > 0.85


def test_a_wide_beam_works_on_coarse_tiles_and_keeps_modes_longer_than_one(cap):
    q, u, alpha, seen = cap
    maps = reconstruct(q, u, 2.0, 30.0, mask=seen).unbiased()
    assert maps._job.mosaic.central.patch.grid.pixel == 4 * PAPER_PIXEL
    assert len(maps.descriptions) >= 12
    ell = healpy.Alm.getlm(60)[0]
    truth, found = (healpy.map2alm(m, 60, iter=0) for m in (alpha * maps.window, maps.alpha))
    for band in (ell < 10, ell >= 10):
        response = np.vdot(truth[band], found[band]).real / np.vdot(truth[band], truth[band]).real
        assert response == pytest.approx(1, abs=0.1)


def test_long_modes_of_lensing_are_drawn_with_their_own_deflection(cap):
    q, u, _, seen = cap
    piece = quadratic_estimate(q, u, 2.0, 30.0, mask=seen)._job.mosaic.central
    footprint, cl = Footprint.of(piece, 0), SPECTRA.kappa * (ELL < 60)
    kappa, (along_y, along_x) = footprint.long_lensing(cl, 0, 0)
    divergence = np.gradient(along_y, axis=0) + np.gradient(along_x, axis=1)
    assert np.std(kappa + divergence / 2) < 0.05 * np.std(kappa)
    variance = np.mean([footprint.long_lensing(cl, 0, n)[0] ** 2 for n in range(20)])
    assert variance == pytest.approx(cl @ (2 * ELL + 1) / (4 * np.pi), rel=0.15)


def test_whole_skies_have_alpha_from_2_and_with_temperature_kappa_from_10():
    plain = Patch(Experiment(35, 7), Flat((320, 320), 1.5 * PAPER_PIXEL))
    both = Patch(plain.experiment, plain.grid, temperature=plain)
    for patch, lowest_kappa in ((plain, 60), (both, 10)):
        bands = Bands.of(8.0, patch)
        assert bands.l_min[bands.field == "alpha"][0] == 2
        assert bands.l_min[bands.field == "kappa"][0] == lowest_kappa
    own = Bands.of(8.0, both, (2, 10, 16, 200))
    shown = {name: own.ranges(own.is_shown & (own.field == name)) for name in set(own.field)}
    assert shown["alpha"] == ((2, 10), (10, 16), (16, 200))
    assert shown["kappa"] == shown["alpha"][1:]
    assert shown["tau"] == shown["alpha"][2:]


def test_an_angle_that_is_all_noise_is_not_taken_for_a_wrong_sign():
    sky = simulate(100.0, 40.0, pixel=6 * PAPER_PIXEL, count=4, seed=3)
    maps = quadratic_estimate(sky.q, sky.u, 100.0, 40.0, pixel=6 * PAPER_PIXEL)
    assert abs(maps.rotation).max() > np.radians(15)
