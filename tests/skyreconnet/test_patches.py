"""Partial HEALPix files, whose fill works with plane waves."""

import tracemalloc

import ducc0
import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

import skyreconnet
from pipelines import inpaint as command
from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.geometry.harmonics import harmonics
from skyreconnet.gaussian.sky_signal import SkySignal

POLE, SOUTH = [0, 0, 1], hp.ang2vec(40, -60, lonlat=True)


def spectra(lmax, scale):
    """TT, EE, BB and TE that peak near ℓ = `scale`."""
    ell = np.arange(lmax + 1) / scale
    return np.outer([100, 10, 1, 12], ell**2 * np.exp(-(ell**2)) / scale**2)


def as_matrix(rows):
    tt, ee, bb, te = rows
    return np.array([[tt, te, 0 * tt], [te, ee, 0 * tt], [0 * tt, 0 * tt, bb]])


def write_partial(path, nside, pixels, maps):
    columns = [fits.Column("PIXEL", "K", array=pixels)]
    names = ("I_STOKES", "Q_STOKES", "U_STOKES")
    columns += [fits.Column(n, "D", "uK", array=m) for n, m in zip(names, maps, strict=False)]
    table = fits.BinTableHDU.from_columns(columns)
    table.header.update(PIXTYPE="HEALPIX", ORDERING="RING", NSIDE=nside, INDXSCHM="EXPLICIT")
    table.writeto(path)
    return path


def holed_patch(nside, radius, lmax, fields):
    """Its pixels, a sky from spherical harmonics with a little noise, and which pixels are seen."""
    pixels, rng = hp.query_disc(nside, SOUTH, radius), np.random.default_rng(0)
    np.random.seed(0)  # noqa: NPY002
    alm = np.array(hp.synalm(spectra(lmax, lmax / 3), new=True))
    options = {"lmax": lmax, "loc": np.transpose(hp.pix2ang(nside, pixels)).copy(), "epsilon": 1e-8}
    parts = ((alm[:1], 0), (alm[1:], 2))
    maps = np.concatenate([ducc0.sht.synthesis_general(alm=a, spin=s, **options) for a, s in parts])
    maps = maps + 0.03 * maps.std(1, keepdims=True) * rng.standard_normal(maps.shape)
    centres = rng.choice(hp.query_disc(nside, SOUTH, 0.7 * radius), 12)
    holes = [hp.query_disc(nside, hp.pix2vec(nside, centre), radius / 14) for centre in centres]
    return pixels, maps[:fields], ~np.isin(pixels, np.concatenate(holes))


@pytest.mark.parametrize("middle", [POLE, SOUTH])
def test_plane_waves_have_the_spheres_covariance(middle):
    whole = Healpix(128)
    patch = Healpix(128, whole.near(np.array(middle, float), 0.15))
    impulses = np.zeros((3, whole.size))
    impulses[[0, 1, 2], patch.listed[[150, 400, 800]]] = 0.3, 1, -1
    matrix = as_matrix(spectra(whole.lmax, 120))
    expected = SkySignal(whole, matrix).apply(impulses)[:, patch.listed]
    found = SkySignal(patch, matrix).apply(impulses[:, patch.listed])
    assert np.all(abs(found - expected).max(1) < 0.01 * abs(expected).max(1))


def test_the_coupling_of_plane_waves_is_the_mean_of_tapered_skies():
    patch = Healpix(256, Healpix(256).near(SOUTH, 0.1))
    transform, rng = harmonics(patch), np.random.default_rng(1)
    matrix, taper = as_matrix(spectra(patch.lmax, 250)), rng.random(patch.size) > 0.2
    skies = (transform.synthesis(transform.draw(matrix, rng)) for _ in range(400))
    found = np.mean([transform.spectra(transform.analysis(sky * taper)) for sky in skies], axis=0)
    overlap = transform.overlaps(taper[None].astype(float))[0, 0]
    plus, minus = (
        transform.couple(matrix[1, 1] + sign * matrix[2, 2], (2, 2 * sign), overlap)
        for sign in (1, -1)
    )
    expected = {(1, 1): (plus + minus) / 2, (2, 2): (plus - minus) / 2}
    expected[0, 1] = transform.couple(matrix[0, 1], (2, 0), overlap)
    for place, power in expected.items():
        assert found[place][100:500].sum() == pytest.approx(power[100:500].sum(), rel=0.02)


def test_a_patch_of_i_q_u_is_filled_within_its_stated_error(tmp_path):
    pixels, maps, seen = holed_patch(512, 0.07, 900, 3)
    path = write_partial(tmp_path / "patch.fits", 512, pixels[seen], maps[:, seen])
    fill = skyreconnet.inpaint(path, seed=0)
    assert np.array_equal(fill.pixels, pixels)
    assert np.array_equal(fill.samples[0][:, seen], maps[:, seen])
    error, stated = (np.sqrt(np.mean(x[:, ~seen] ** 2, 1)) for x in (fill.mean - maps, fill.std(8)))
    np.testing.assert_allclose(error, stated, rtol=0.3)
    assert np.all(error < 0.3 * maps.std(1))


def test_memory_and_output_follow_the_listed_pixels_at_nside_8192(tmp_path):
    pixels, maps, seen = holed_patch(8192, 0.008, 1500, 1)
    path = write_partial(tmp_path / "patch.fits", 8192, pixels[seen], maps[:, seen])
    tracemalloc.start()
    command.main([str(path), "--fill", "mean", "--out", str(tmp_path / "out.fits")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e8  # one whole map is 6e9
    table = fits.getdata(tmp_path / "out.fits")
    assert np.array_equal(table["PIXEL"], pixels)
    assert np.std((table["I_STOKES"] - maps[0])[~seen]) < 0.1 * maps.std()


def test_a_wide_partial_file_at_nside_8192_is_refused_at_once(tmp_path):
    pixels = np.arange(0, 12 * 8192**2, 10**6)
    path = write_partial(tmp_path / "wide.fits", 8192, pixels, [np.ones(len(pixels))])
    with pytest.raises(ValueError, match="within 20° of its middle"):
        skyreconnet.inpaint(path)
