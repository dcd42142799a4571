"""Maps that are far from Gaussian, or unevenly noisy."""

import healpy as hp
import numpy as np
import pytest

from resunet_cmb.common.notices import Note
from skyreconnet import inpaint
from tests.skyreconnet.references import healpy_sky, toy_spectra

NSIDE = 32
RNG = np.random.default_rng(0)
GAUSSIAN = healpy_sky(NSIDE, toy_spectra(NSIDE)[0] * hp.gauss_beam(0.06, 3 * NSIDE - 1) ** 2, RNG)
DUST = np.exp(1.5 * GAUSSIAN / GAUSSIAN.std())
SEEN = np.ones(GAUSSIAN.size, bool)
for centre in RNG.choice(GAUSSIAN.size, 120):
    SEEN[hp.query_disc(NSIDE, hp.pix2vec(NSIDE, centre), 0.07)] = False


def error(filled, where=~SEEN):
    return np.mean((filled - DUST)[where] ** 2)


def test_a_foreground_is_filled_as_its_logarithm_and_samples_follow_its_brightness():
    with pytest.warns(Note, match="Filled its logarithm"):
        fill = inpaint(DUST, SEEN, seed=0)
    plain, diffusive = (
        inpaint(DUST, SEEN, seed=0, **o) for o in ({"logarithm": False}, {"method": "diffusive"})
    )
    assert plain.samples.min() < 0 < fill.samples.min()
    assert error(fill.mean) < 0.7 * error(diffusive.mean)
    faint = ~SEEN & (np.median(DUST) > fill.mean)
    assert error(fill.samples[0], faint) < 0.05 * error(plain.samples[0], faint)
    assert np.corrcoef(np.log([fill.std(20)[~SEEN], fill.mean[~SEEN]]))[0, 1] > 0.8


def test_a_foreground_whose_mean_was_removed_is_noticed_too():
    fill = inpaint(DUST - DUST.mean(), SEEN, samples=0)
    assert fill.of_logarithm
    assert error(fill.mean + DUST.mean()) < error(inpaint(DUST, SEEN, method="diffusive").mean)


@pytest.mark.filterwarnings("ignore:A seen pixel lies")
def test_the_cmb_is_not_taken_for_a_foreground_even_with_its_monopole_or_sources():
    sources = 3e3 * (RNG.random(GAUSSIAN.size) < 0.01)
    for sky in (GAUSSIAN, GAUSSIAN + 2.7e6, GAUSSIAN + sources):
        assert not inpaint(sky, SEEN, samples=0, tolerance=0.01).of_logarithm


def test_a_sample_is_rough_only_where_the_logarithm_is():
    north = hp.pix2vec(NSIDE, np.arange(GAUSSIAN.size))[2]
    sky = np.exp(GAUSSIAN / GAUSSIAN.std() * (1 + 0.6 * np.tanh(5 * north)))
    fill = inpaint(sky, SEEN, method="exact", logarithm=True, samples=4, seed=0)
    for part in (~SEEN & (north > 0.4), ~SEEN & (north < -0.4)):
        scatter, miss = (np.log(x / fill.mean)[..., part].std() for x in (fill.samples, sky))
        assert scatter == pytest.approx(miss, rel=0.35)


def test_a_map_that_is_nowhere_negative_stays_so():
    intensity = abs(GAUSSIAN)
    plain, kept = (inpaint(intensity, SEEN, seed=0, logarithm=x) for x in (False, None))
    assert not kept.of_logarithm
    assert plain.samples.min() < 0 < kept.samples.min()


def test_the_diffusive_fill_has_no_samples():
    fill = inpaint(DUST, SEEN, method="diffusive")
    assert not len(fill.samples)
    with pytest.raises(ValueError, match="only a mean"):
        fill.std()
    with pytest.raises(ValueError, match="only a mean"):
        inpaint(DUST, SEEN, method="diffusive", samples=2)


@pytest.mark.parametrize("in_holes", [None, np.nan, 0])
def test_holes_get_the_variance_that_is_given_in_them_or_about_them(in_holes):
    height = hp.pix2vec(NSIDE, np.arange(GAUSSIAN.size))[2]
    variance = np.where(height > 0, 1.0, 100.0)
    sky = 0.01 * GAUSSIAN + np.random.default_rng(1).normal(size=variance.size) * variance**0.5
    given = variance if in_holes is None else np.where(SEEN, variance, in_holes)
    cl = 1e-4 * toy_spectra(NSIDE)[0] * hp.gauss_beam(0.06, 3 * NSIDE - 1) ** 2
    for options in ({}, {"cl": cl}):
        sample = inpaint(sky, SEEN, variance=given, seed=0, **options).samples[0]
        for part in (height > 0.1, height < -0.1):
            assert sample[part & ~SEEN].std() == pytest.approx(sky[part].std(), rel=0.1)


def test_noise_is_in_microkelvin_arcmin_whatever_unit_the_map_states():
    sky, noise = GAUSSIAN + RNG.normal(size=GAUSSIAN.size), hp.nside2resol(NSIDE, arcmin=True)
    in_kelvin = inpaint(1e-6 * sky, SEEN, unit="K", noise=noise, samples=0).mean
    np.testing.assert_allclose(1e6 * in_kelvin, inpaint(sky, SEEN, noise=noise).mean, atol=0.05)
