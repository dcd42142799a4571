"""Curved maps. Their skies come from ducc0's spherical harmonics, and know nothing of our tiles."""

import ducc0
import healpy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pixell import enmap, utils
from scipy import stats

import resunet_cmb
from resunet_cmb.common.geometry import (
    PAPER_PIXEL,
    Flat,
    Healpix,
    filter_maps,
    qu_to_eb,
    unit_vectors,
)
from resunet_cmb.common.theory import Spectra, scale_invariant
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import pure_modes
from resunet_cmb.spectra.amplitude import AmplitudeFit, PairedPowers
from resunet_cmb.spectra.bands import Bands
from resunet_cmb.spectra.pseudo_spectra import Footprint, Readout
from resunet_cmb.spectra.windows import WINDOW_ELL, couplings
from resunet_cmb.survey import tiling
from resunet_cmb.survey.layout import lay_out
from resunet_cmb.survey.observation import observe, observed_sky
from tests.helpers import correlation, relative_difference

LMAX = 1300


@pytest.fixture(scope="module")
def sphere():
    """Returns HEALPix Q, U and E at any colatitudes and longitudes, of a sky with no B."""
    ell = healpy.Alm.getlm(LMAX)[0]
    white = np.random.default_rng(0).standard_normal((len(ell), 2)).view(complex).T / np.sqrt(2)
    alm = white * np.sqrt(Spectra.of().ee_lensed[ell])

    def at(theta, phi, spin=2):
        where = np.stack([np.ravel(theta), np.ravel(phi) % (2 * np.pi)], axis=-1)
        options = {"lmax": LMAX, "loc": where, "epsilon": 1e-4, "spin": spin}
        mode = "GRAD_ONLY" if spin else "STANDARD"
        maps = ducc0.sht.synthesis_general(alm=alm.astype(np.complex64), mode=mode, **options)
        return maps.reshape(-1, *np.shape(theta))

    return at


def curved_map(kind, sphere):
    if kind == "healpix":
        seen = healpy.query_disc(1024, healpy.ang2vec(0.01, 1.0), 0.06)
        qu = np.full((2, 12 * 1024**2), healpy.UNSEEN, np.float32)
        qu[:, seen] = sphere(*healpy.pix2ang(1024, seen))
        return qu
    if kind == "car":
        box = np.radians([[-53, 184], [-47, 175]])
        shape, wcs = enmap.geometry(box, res=3 * utils.arcmin, proj="car")
    else:
        shape, wcs = enmap.geometry(np.radians([75, 30]), 2 * utils.arcmin, (170, 170), proj=kind)
    dec, ra = enmap.posmap(shape, wcs)
    return enmap.enmap(sphere(np.pi / 2 - dec, ra), wcs)


@pytest.mark.parametrize("kind", ["car", "zea", "healpix"])
def test_a_tile_carries_the_sky_with_its_polarization_basis(sphere, kind):
    (make,) = lay_out(observe(*observed_sky(*curved_map(kind, sphere)), 0.2, 0.0))
    piece = make()
    middle = np.array(piece.patch.grid.shape) // 2
    inner = np.s_[middle[0] - 50 : middle[0] + 50, middle[1] - 50 : middle[1] + 50]
    grid, qu = Flat((100, 100)), piece.cut(0)[inner]
    taper = grid.paper_taper()
    e, _ = qu_to_eb(qu[..., 0] * taper, qu[..., 1] * taper, grid)
    (true_e,) = sphere(*healpy.vec2ang(np.moveaxis(piece.directions(), 0, -1)[inner]), spin=0)
    assert relative_difference(e, true_e.reshape(100, 100) * taper) < 0.15
    modes = pure_modes(Patch(piece.patch.experiment, grid))(qu)
    b = modes.pure_b * np.cos(2 * modes.rotation) + modes.e * np.sin(2 * modes.rotation)
    assert np.fft.irfft2(b).std() < 0.004 * true_e.std()


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.floats(0, np.pi), st.floats(0, 6.28), st.floats(0.1, 3.2))
def test_every_seen_pixel_lies_well_inside_the_one_tile_that_owns_it(theta, phi, radius):
    pixels, seen = (
        Healpix(32),
        healpy.query_disc(32, healpy.ang2vec(theta, phi), radius),
    )
    vectors, owners = unit_vectors(*pixels.angles(seen)), np.zeros(len(seen))
    for tile in tiling.cover(pixels, seen, PAPER_PIXEL):
        x, y, z = tile.frame @ vectors
        latitude, longitude = np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)
        bottom, top, left, right = tile.cell
        own = (bottom <= latitude) & (latitude < top) & (left <= longitude) & (longitude < right)
        y, x, scale = tile.project(vectors[:, own])
        assert min(y.min(), x.min(), tile.shape[0] - 1 - y.max(), tile.shape[1] - 1 - x.max()) > 0
        assert scale.max() < 1.015
        owners += own
    assert np.all(owners == 1)


def test_tiles_blend_to_what_one_patch_gives(monkeypatch):
    sky = resunet_cmb.simulate(1.0, shape=(128, 200), seed=2, rotation=0.005)
    monkeypatch.setattr(tiling, "LARGEST_CELL", 130 * Flat().step)
    tiled = resunet_cmb.reconstruct(sky.q, sky.u, 1.0, lmax=4400)
    assert len(tiled._job.mosaic) == 2
    np.testing.assert_allclose(tiled.window[5:-5, 5:-5], 1, atol=1e-3)
    seam, elsewhere = np.s_[8:-8, 85:115], np.s_[8:-8, np.r_[20:60, 140:180]]
    errors = [np.std((tiled.kappa - sky.kappa)[part]) for part in (seam, elsewhere)]
    assert errors[0] < 1.05 * errors[1]
    assert correlation(tiled.kappa[seam], sky.kappa[seam]) > 0.55
    assert abs(tiled.rotation - sky.alpha.mean()) < 4 * tiled.rotation_error


def test_finer_pixels_give_the_same_lensing():
    sky = resunet_cmb.simulate(1.0, shape=200, pixel=1.5, seed=3)
    found = resunet_cmb.quadratic_estimate(sky.q, sky.u, 1.0, pixel=1.5)
    smooth = (Flat((200, 200), 1.5).ell < 600).astype(np.float32)
    truth, estimate = (
        filter_maps(maps, smooth) for maps in (sky.kappa * found.window, found.kappa)
    )
    assert correlation(truth, estimate) > 0.75
    assert np.sum(truth * estimate) / np.sum(truth**2) == pytest.approx(1, abs=0.15)


def test_modes_below_lmin_do_not_matter():
    sky = resunet_cmb.simulate(1.0, seed=4)
    stripes = 5 * np.sin(np.arange(128) * Flat().step * 60)
    clean, striped = (
        resunet_cmb.quadratic_estimate(sky.q + extra, sky.u, 1.0, lmin=300)
        for extra in (0, stripes)
    )
    assert relative_difference(striped.kappa, clean.kappa) < 0.1


def test_spectra_recover_what_was_put_in():
    skies = resunet_cmb.simulate(1.0, count=12, seed=5, alpha_amplitude=0.03, rotation=0.02)
    found = resunet_cmb.reconstruct(skies.q, skies.u, 1.0).spectra(simulations=40)
    first = found[0]
    expected = first.fiducial * np.where(first.field == "alpha", 0.03 / 0.014, 1)
    pulls = np.array([(powers.cl - expected) / powers.sigma for powers in found])
    assert abs(pulls.mean()) < 0.3
    assert 0.8 < pulls.std() < 1.35
    assert np.mean([powers.amplitude.value for powers in found]) == pytest.approx(0.03, 0.35)


def test_spectra_keep_a_mode_that_is_longer_than_the_tiles(monkeypatch):
    sky = resunet_cmb.simulate(1.0, shape=(96, 300), seed=7, alpha_amplitude=0)
    tilt = np.radians(0.5) * np.cos(np.linspace(0, np.pi, 300))
    turned = (sky.q + 1j * sky.u) * np.exp(2j * np.array([0 * tilt, tilt])[:, None])
    monkeypatch.setattr(tiling, "LARGEST_CELL", 110 * Flat().step)
    ivar = np.linspace(0.9, 1.1, 300) * np.ones((96, 1))
    found = resunet_cmb.quadratic_estimate(turned.real, turned.imag, 1.0, lmax=4000, ivar=ivar)
    assert len(found._job.mosaic) == 3
    level, tilted = found.spectra(simulations=48)
    assert abs(level.cl[0]) < 3 * level.sigma[0]
    assert tilted.cl[0] > max(4 * level.sigma[0], 10 * abs(level.cl[0]))
    kappa = level.field == "kappa"
    assert np.all(abs(level.cl - level.fiducial)[kappa] < 4 * level.sigma[kappa])


@pytest.mark.parametrize("share", [0.0, 0.1, 1.0])
def test_the_amplitude_is_unbiased_and_its_interval_covers(share):
    """In a linear toy with a few modes in its loudest band."""
    rng, modes = np.random.default_rng(6), np.repeat(np.arange(5), [3, 8, 25, 80, 250])
    signal = np.sqrt(np.array([20, 6, 2, 0.5, 0.1]))[modes]

    def power(first, second):
        return np.array([(first * second)[:, modes == band].sum(1) for band in range(5)]).T

    def draw(count):
        return rng.standard_normal((2, count, len(modes)))

    noise, field = draw(400)
    added = signal * field
    paired = PairedPowers(power(noise, noise), power(noise, added), power(added, added))
    first_bands = [(noise[:, modes == band], added[:, modes == band]) for band in range(2)]
    fit = AmplitudeFit(paired.mixed(first_bands, rng), fiducial=0.014)
    noise, field = draw(600)
    data = noise + np.sqrt(share) * signal * field
    value, sigma, low, high, limit = np.array([fit(row) for row in power(data, data)]).T / 0.014
    assert abs(value.mean() - share) < 0.2 * sigma.mean()
    assert np.mean((low <= share) & (share <= high)) == pytest.approx(0.68, abs=0.06)
    assert np.mean(share <= limit) > 0.92


def test_mixtures_of_few_skies_have_the_tail_of_many():
    rng, found = np.random.default_rng(0), []
    for _ in range(20):
        n, a = rng.standard_normal((2, 100, 6))
        paired = PairedPowers(*((x * y).sum(1, keepdims=True) for x, y in ((n, n), (n, a), (a, a))))
        found.append([np.percentile(p.null, 5) for p in (paired, paired.mixed([(n, a)], rng))])
    plain, mixed = np.transpose(found) / stats.chi2(6).ppf(0.05)
    assert mixed.mean() == pytest.approx(1, abs=0.06)
    assert mixed.std() < 0.5 * plain.std()


def test_the_expected_power_of_long_modes_is_that_of_healpys_skies():
    (make,) = lay_out(observe(*observed_sky(*np.ones((2, 160, 200))), 1.0))
    footprint, window = Footprint.of(make(), 0), np.tril(np.ones((160, 200)), 120)
    bands, cl = Bands.of(footprint.area, footprint.patch, (30, 70)), scale_invariant(1.0)
    pixels, weights = healpy.get_interp_weights(256, *footprint.places.T)
    np.random.seed(0)  # noqa: NPY002
    found = []
    for _ in range(150):
        cells = (healpy.synfast(cl[:200], 256, lmax=199)[pixels] * weights).sum(0).reshape(40, 50)
        fields = dict.fromkeys(("alpha", "kappa", "tau"), np.kron(cells, np.ones((4, 4))))
        products = footprint.products([Readout({}, window, 0, 0).showing(fields)], bands, None)
        found.append(products.gram(bands)[0, 0, bands.on_sphere])
    expected = couplings([footprint], [window], bands)[bands.on_sphere] @ cl[WINDOW_ELL]
    assert np.all(abs(np.mean(found, 0) - expected) < 3 * np.std(found, 0) / 150**0.5)
