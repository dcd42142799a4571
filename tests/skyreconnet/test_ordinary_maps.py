"""Spheres as people have them: degraded, smoothed, band-limited, or with their dipole removed."""

import healpy as hp
import numpy as np
import pytest

from resunet_cmb.common.theory import Spectra
from skyreconnet import inpaint
from tests.skyreconnet.references import band_and_holes, healpy_sky, toy_spectra


def roughness(sky, where):
    pixels = np.flatnonzero(where)
    around = hp.get_all_neighbours(hp.get_nside(sky), pixels)
    return np.std(sky[pixels] - sky[np.where(around < 0, pixels, around)].mean(axis=0))


def test_e_that_was_aliased_by_degrading_is_not_taken_for_long_b():
    rng, theory = np.random.default_rng(0), Spectra.of()
    cl = np.array([100 * theory.ee_lensed, theory.ee_lensed, theory.bb_lensed, 0 * theory.ee])
    fine = healpy_sky(128, cl[:, :384] * hp.gauss_beam(np.radians(0.5), 383) ** 2, rng)
    sky = hp.ud_grade(fine + 0.1 * rng.normal(size=fine.shape), 32)
    sample = inpaint(sky, band_and_holes(32, rng, 0.25), seed=0).samples[0]
    found, true = (hp.anafast(maps)[2] for maps in (sample, sky))
    assert true[80:].mean() > 5 * true[2:20].mean()  # or white noise would do
    for band, factor in ((slice(2, 10), 2), (slice(10, 25), 1.5), (slice(25, 65), 1.2)):
        assert 1 / factor < found[band].mean() / true[band].mean() < factor


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize(("degrees", "lmax"), [(12, 95), (0, 64)])
def test_a_smooth_or_band_limited_sky_keeps_its_roughness(degrees, lmax, stated):
    rng = np.random.default_rng(1)
    cl = toy_spectra(32)[0] * hp.gauss_beam(np.radians(degrees), 95) ** 2 * (np.arange(96) <= lmax)
    sky, seen = healpy_sky(32, cl, rng), band_and_holes(32, rng, 0.25)
    sample = inpaint(sky, seen, seed=0, cl=cl if stated else None).samples[0]
    assert roughness(sample, ~seen) == pytest.approx(roughness(sky, ~seen), rel=0.2)


def test_a_hidden_half_has_the_right_variance_and_no_invented_dipole():
    rng = np.random.default_rng(2)
    directions = np.array(hp.pix2vec(8, np.arange(768)))
    seen, squares, dipoles = directions[2] > 0, [], []
    for seed in range(40):
        sky = healpy_sky(8, toy_spectra(8)[0], rng)
        fill = inpaint(sky, seen, seed=seed, samples=2)
        squares.append([np.mean(x[..., ~seen] ** 2) for x in (fill.samples, sky)])
        if fill.dipole == "removed":
            dipoles.append(abs(directions @ fill.samples[0]).max() / 768 / sky.std())
    found, true = np.mean(squares, axis=0)
    assert found == pytest.approx(true, rel=0.3)
    assert len(dipoles) > 32
    assert max(dipoles) < 0.01


def test_a_dipole_that_is_there_is_left_free():
    rng = np.random.default_rng(3)
    sky, seen = healpy_sky(16, toy_spectra(16)[0], rng), band_and_holes(16, rng)
    assert inpaint(sky, seen, samples=0).dipole == "removed"
    sky += sky.std() * hp.pix2vec(16, np.arange(3072))[0]
    found, free = (inpaint(sky, seen, samples=0, dipole=choice) for choice in ("auto", "free"))
    assert found.dipole == "free"
    np.testing.assert_array_equal(found.mean, free.mean)
    with pytest.warns(UserWarning, match="seems to have a monopole or dipole"):
        inpaint(sky, seen, samples=0, dipole="removed")


def test_the_true_long_modes_lie_within_the_samples_scatter():
    rng, count = np.random.default_rng(4), 12
    seen, (ell, _) = band_and_holes(8, rng, 0.3), hp.Alm.getlm(5)
    squares = []
    for seed in range(30):
        sky = healpy_sky(8, toy_spectra(8)[0], rng)
        maps = [sky, *inpaint(sky, seen, samples=count, seed=seed).samples]
        true, *drawn = (hp.map2alm(m, lmax=5, iter=0).real[ell > 1] for m in maps)
        squares.append((true - np.mean(drawn, 0)) ** 2 / np.var(drawn, 0, ddof=1))
    of_student = (1 + 1 / count) * (count - 1) / (count - 3)
    assert np.mean(squares) / of_student == pytest.approx(1, abs=0.25)
