import healpy as hp
import numpy as np
import pytest
from astropy import units
from hypothesis import given, settings
from hypothesis import strategies as st
from pixell import enmap

from resunet_cmb.common.geometry import Flat, Healpix
from skyreconnet import inpaint
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.gaussian import memory
from tests.skyreconnet.references import (
    band_and_holes,
    dense_covariance,
    dense_fill,
    healpy_sky,
    toy_spectra,
)


def noisy_sky(nside, rng, cl=None, noise=2.0):
    sky = healpy_sky(nside, toy_spectra(nside)[0] if cl is None else cl, rng)
    return sky + noise * rng.normal(size=sky.shape)


def arcmin(nside):
    return hp.nside2resol(nside, arcmin=True)


@pytest.fixture(scope="module")
def covariance():
    return dense_covariance(8, toy_spectra(8))


def test_temperature_mean_and_scatter_equal_a_dense_solve(covariance):
    rng = np.random.default_rng(0)
    sky, seen = noisy_sky(8, rng) + 500, band_and_holes(8, rng, 0.3)
    mean, deviation = dense_fill(sky, seen, covariance[:768, :768] + 4 * np.eye(768), 8)
    fill = inpaint(sky, seen, cl=toy_spectra(8)[0], noise=2 * arcmin(8), tolerance=1e-7, seed=0)
    np.testing.assert_allclose(fill.mean, mean, atol=1e-5 * sky.std())
    scatter = fill.std(samples=200)
    assert not scatter[seen].any()
    np.testing.assert_allclose(scatter[~seen], deviation[~seen], rtol=0.2)
    assert np.mean(scatter[~seen] / deviation[~seen]) == pytest.approx(1, abs=0.02)


def test_with_the_dipole_removed_the_mean_is_the_plain_wiener_filter(covariance):
    rng = np.random.default_rng(11)
    sky, seen = noisy_sky(8, rng), band_and_holes(8, rng, 0.3)
    total = covariance[:768, :768] + 4 * np.eye(768)
    mean = total[:, seen] @ np.linalg.solve(total[seen][:, seen], sky[seen])
    fill = inpaint(sky, seen, cl=toy_spectra(8)[0], noise=2 * arcmin(8), tolerance=1e-7, samples=0)
    assert fill.dipole == "removed"
    np.testing.assert_allclose(fill.mean, mean, atol=1e-3 * sky.std())


def test_polarized_mean_equals_a_dense_solve_with_two_masks_and_uneven_noise(covariance):
    rng = np.random.default_rng(1)
    variance = rng.uniform(0.5, 2, (3, 768)) * [[4], [0.1], [0.2]]
    sky = noisy_sky(8, rng, toy_spectra(8), np.sqrt(variance))
    mask, pol_mask = band_and_holes(8, rng), band_and_holes(8, rng, 0.3)
    seen = np.array([mask, pol_mask, pol_mask])
    mean, _ = dense_fill(sky, seen, covariance + np.diag(variance.ravel()), 8)
    options = {"cl": toy_spectra(8), "variance": variance, "tolerance": 1e-7, "dipole": "free"}
    fill = inpaint(sky, mask, pol_mask=pol_mask, samples=0, **options)
    assert (np.abs(fill.mean - mean).max(axis=1) < 1e-5 * sky.std(axis=1)).all()


def test_with_an_estimated_spectrum_the_error_is_least_and_samples_have_the_right_power():
    rng = np.random.default_rng(2)
    seen, errors, spectra = band_and_holes(32, rng), [], []
    for seed in range(10):
        sky = noisy_sky(32, rng)
        fill = inpaint(sky, seen, seed=seed)
        told = inpaint(sky, seen, samples=0, cl=toy_spectra(32)[0], noise=2 * arcmin(32))
        fills = fill.mean, told.mean, DiffusiveFill(Healpix(32), seen)(sky)
        errors.append([np.mean((values - sky)[~seen] ** 2) for values in fills])
        spectra.append([hp.anafast(m, lmax=64)[20:] for m in (fill.samples[0], fill.mean, sky)])
    estimated, best, diffusive = np.mean(errors, axis=0)
    assert estimated < 1.03 * best
    assert estimated < 0.97 * diffusive
    sample, mean, truth = np.mean(spectra, axis=0)
    assert np.mean(sample / truth) == pytest.approx(1, abs=0.02)
    assert np.mean(mean / truth) < 0.92


def test_polarized_samples_have_the_right_power_with_estimated_spectra():
    rng = np.random.default_rng(3)
    seen, spectra = band_and_holes(16, rng), []
    for seed in range(5):
        sky = noisy_sky(16, rng, toy_spectra(16), np.array([[2], [0.1], [0.1]]))
        sample = inpaint(sky, seen, seed=seed).samples[0]
        spectra.append([hp.anafast(maps, lmax=32)[:4, 8:] for maps in (sample, sky)])
    sample, truth = np.mean(spectra, axis=0)
    np.testing.assert_allclose(np.mean(sample / truth, axis=1), 1, atol=0.08)


def test_told_that_bb_is_zero_the_mean_leaks_no_b():
    rng = np.random.default_rng(4)
    cl = toy_spectra(16) * [[1], [1], [0], [1]]
    sky, seen = healpy_sky(16, cl, rng), band_and_holes(16, rng)
    mean = inpaint(sky, seen, samples=0, cl=cl).mean
    leaked, by_zeros = (hp.anafast(maps)[2, 2:33] for maps in (mean, sky * seen))
    assert np.all(leaked < by_zeros / 100)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), scale=st.sampled_from([1e-12, 1e-6, 3.0, 1e9]))
def test_the_fill_follows_unit_and_trend_and_ignores_what_is_hidden(seed, scale):
    rng = np.random.default_rng(seed)
    sky, seen = noisy_sky(8, rng), band_and_holes(8, rng)
    trend = 2.7e6 + 3e3 * rng.normal(size=3) @ hp.pix2vec(8, np.arange(768))
    changed = np.where(seen, scale * (sky + trend), rng.choice([np.nan, hp.UNSEEN, 1e20], 768))
    plain, other = inpaint(sky, seen, seed=seed, dipole="free"), inpaint(changed, seen, seed=seed)
    for ours, theirs in ((plain.mean, other.mean), (plain.samples[0], other.samples[0])):
        np.testing.assert_array_equal(theirs[seen], changed[seen])
        np.testing.assert_allclose(theirs / scale - trend, ours, atol=0.01 * sky.std())


def test_samples_repeat_with_their_seed_and_stream_in_order():
    rng = np.random.default_rng(5)
    sky, seen = noisy_sky(8, rng), band_and_holes(8, rng)
    samples = inpaint(sky, seen, samples=3, seed=7).samples
    np.testing.assert_allclose(list(inpaint(sky, seen, seed=7).stream(3, first=1)), samples[1:])
    assert np.std((samples[0] - inpaint(sky, seen, seed=8).samples[0])[~seen]) > 10


def test_a_smooth_image_is_filled_far_better_than_by_diffusion():
    rng = np.random.default_rng(6)
    ky, kx = np.meshgrid(np.fft.fftfreq(96), np.fft.fftfreq(96))
    modes = np.fft.fft2(rng.normal(size=(96, 96))) * np.exp(-(kx**2 + ky**2) / 0.02)
    image = np.fft.ifft2(modes).real[:48, :64]
    seen = np.kron(rng.random((16, 16)) > 0.15, np.ones((3, 4))) > 0
    diffusive = DiffusiveFill(Flat((48, 64)), seen.ravel())(image.ravel()).reshape(48, 64)
    assert np.std(inpaint(image, seen).mean - image) < 0.5 * np.std(diffusive - image)


SKY = noisy_sky(8, np.random.default_rng(7))
SEEN = band_and_holes(8, np.random.default_rng(7))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": np.zeros(768)}, "mask is empty"),
        ({"mask": np.ones(768)}, "Nothing is hidden"),
        ({"mask": 255.0 * SEEN}, "between 0 and 1"),
        ({"mask": SEEN.reshape(24, 32)}, "must match"),
        ({"sky": SKY[:-1]}, "12 Nside²"),
        ({"sky": np.array([SKY, SKY])}, "one sky at a time"),
        ({"samples": -1}, "whole number"),
        ({"method": "best"}, "'exact', 'network' or 'diffusive'"),
        ({"max_iterations": 1}, "did not converge"),
        ({"cl": 1e-12 * toy_spectra(8)[0], "noise": 1e-3}, "Check the units"),
        ({"cl": toy_spectra(8)[0, :10]}, "ends at ℓ = 9"),
        ({"noise": 1.0, "variance": np.ones(768)}, "not both"),
        ({"method": "network"}, "trained at Nside 64"),
    ],
)
@pytest.mark.filterwarnings("ignore:The map holds more")
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        inpaint(**{"sky": SKY, "mask": SEEN} | changes)


def test_a_bright_source_or_a_small_patch_gets_a_warning():
    with pytest.warns(UserWarning, match="Mask them too"):
        inpaint(SKY + 1e5 * (np.arange(768) == SEEN.argmax()), SEEN)
    with pytest.warns(UserWarning, match="too small to fix the monopole"):
        inpaint(SKY, np.arange(768) < 100)


def test_a_job_too_large_for_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "bytes_available", lambda: 1e9)
    with pytest.raises(ValueError, match=r"needs about 6\.1 GB"):
        inpaint(SKY, SEEN, samples=10**6)


def test_any_nside_in_ring_is_filled_as_a_dense_solve_fills_it():
    rng = np.random.default_rng(8)
    sky, seen = noisy_sky(6, rng), band_and_holes(6, rng)
    covariance = dense_covariance(6, toy_spectra(6))[:432, :432] + 4 * np.eye(432)
    options = {"cl": toy_spectra(6)[0], "noise": 2 * arcmin(6), "tolerance": 1e-7, "dipole": "free"}
    fill = inpaint(sky, seen, samples=0, **options)
    np.testing.assert_allclose(fill.mean, dense_fill(sky, seen, covariance, 6)[0], atol=1e-3)


@pytest.mark.parametrize(
    "given",
    [
        {"sky": SKY * units.uK},
        {"sky": np.ma.masked_array(SKY, ~SEEN), "mask": None},
        {"sky": np.ma.masked_array(SKY * units.uK, ~SEEN), "mask": None},
        {"sky": list(SKY)},
        {"mask": np.where(SEEN, 1, hp.UNSEEN)},
        {"mask": np.where(SEEN, 1.04, -0.03)},
        {"mask": np.ma.masked_array(np.ones(768), ~SEEN)},
        {"mask": hp.ud_grade(1.0 * SEEN, 32)},
    ],
)
def test_the_objects_that_users_hold_give_the_plain_arrays_fill(given):
    found = inpaint(**{"sky": SKY, "mask": SEEN} | given, samples=0).mean
    np.testing.assert_array_equal(found, inpaint(SKY, SEEN, samples=0).mean)


def test_a_nested_array_comes_back_nested_and_is_refused_as_ring():
    rng = np.random.default_rng(9)
    sky, seen = noisy_sky(16, rng), band_and_holes(16, rng)
    nested = hp.reorder([sky, seen], r2n=True)
    found, expected = inpaint(*nested, nest=True, seed=1), inpaint(sky, seen, seed=1)
    np.testing.assert_array_equal(found.samples[0], hp.reorder(expected.samples[0], r2n=True))
    with pytest.raises(ValueError, match="smooth only as NESTED"):
        inpaint(*nested)
    with pytest.raises(ValueError, match="its mask is NESTED"):
        inpaint(sky, hp.reorder(hp.pix2vec(16, np.arange(3072))[0] > 0.7, r2n=True))
    with pytest.raises(ValueError, match="smooth only as RING"):
        inpaint(sky, seen, nest=True)


def test_an_enmap_comes_back_as_one_and_its_mask_may_be_mirrored():
    shape, wcs = enmap.geometry(pos=(0, 0), shape=(24, 32), res=1e-3)
    image = enmap.enmap(np.random.default_rng(0).normal(size=shape).cumsum(0).cumsum(1), wcs)
    mask = enmap.ones(shape, wcs)
    mask[3:8, 4:9] = 0
    fill = inpaint(image, mask[::-1, ::-1])
    assert all(maps.wcs.wcs.compare(wcs.wcs) for maps in (fill.mean, fill.samples))
    np.testing.assert_array_equal(fill.mean, inpaint(image, np.array(mask)).mean)


def test_the_wrong_sign_of_u_is_noticed():
    rng = np.random.default_rng(10)
    cl = toy_spectra(32)
    sky, seen = noisy_sky(32, rng, cl, 0.01), band_and_holes(32, rng)
    with pytest.raises(ValueError, match="other sign of U"):
        inpaint(sky * [[1], [1], [-1]], seen)


def test_a_variance_in_another_unit_than_an_unlabelled_map_is_converted_or_refused():
    expected = inpaint(SKY, SEEN, variance=np.full(768, 4.0), samples=0).mean
    in_kelvin = np.full(768, 4e-12) * units.K**2
    with pytest.warns(UserWarning, match="taken to be in µK"):
        np.testing.assert_allclose(inpaint(SKY, SEEN, variance=in_kelvin).mean, expected, atol=0.01)
        with pytest.raises(ValueError, match="`unit`"):
            inpaint(SKY * 1e-6, SEEN, variance=in_kelvin)


def test_a_beam_table_equals_its_width():
    options = {"cl": toy_spectra(8)[0] / hp.gauss_beam(np.radians(4), 23) ** 2, "samples": 0}
    table = np.c_[np.arange(24), 1e-7 * hp.gauss_beam(np.radians(4), 23), np.zeros(24)]
    with pytest.warns(UserWarning, match="normalised|left out"):
        found = inpaint(SKY, SEEN, beam=table, **options).mean
    np.testing.assert_allclose(found, inpaint(SKY, SEEN, beam=240, **options).mean, atol=0.01)
