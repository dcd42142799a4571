import healpy
import numpy as np
import pytest
from astropy.io import fits
from pixell import enmap, utils

import resunet_cmb
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.survey.map_files import read_polarization
from resunet_cmb.survey.pictures import draw_maps
from tests.helpers import relative_difference

SKY = resunet_cmb.simulate(1.0, seed=1)
SHAPE, WCS = enmap.geometry(np.radians([0, 40]), 2.34375 * utils.arcmin, (128, 128), proj="car")
# RA falls with x, and angles on the sky start from south, not east.
QU = enmap.enmap(-np.array([SKY.q, SKY.u])[..., ::-1], WCS)


def write(path, maps, **cards):
    header = maps.wcs.to_header()
    header.update(cards)
    fits.writeto(path, np.array(maps), header)
    return path


def kappa_of(paths, unit=None, convention=None):
    source = read_polarization(paths, unit, convention, None)
    return resunet_cmb.quadratic_estimate(source.q, source.u, 1.0, unit=source.unit).kappa


FORMS = {
    "plain": lambda at: [write(at / "a.fits", QU, BUNIT="uK")],
    "with I": lambda at: [
        write(at / "a.fits", QU[[0, 0, 1]] * np.array([[[30]], [[1]], [[1]]]), BUNIT="uK")
    ],
    "two files": lambda at: [write(at / f"{n}.fits", QU[n], BUNIT="muK") for n in (0, 1)],
    "kelvin": lambda at: [write(at / "a.fits", QU.astype(float) * 1e-6, BUNIT="K_CMB")],
    "no unit": lambda at: [write(at / "a.fits", QU * 1e-3)],
    "IAU": lambda at: [write(at / "a.fits", QU * np.array([[[1]], [[-1]]]), POLCCONV="iau")],
    "gzip": lambda at: [write(at / "a.fits.gz", QU, BUNIT="UK")],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_image_gives_what_the_bare_array_does(tmp_path, form):
    expected = resunet_cmb.quadratic_estimate(SKY.q, SKY.u, 1.0).kappa
    assert relative_difference(kappa_of(FORMS[form](tmp_path))[:, ::-1], expected) < 1e-4


@pytest.mark.parametrize("declination", [0, -50])
def test_axes_may_run_either_way_in_the_map_and_in_its_mask(tmp_path, declination):
    sky = resunet_cmb.simulate(1.0, pixel=2.0, seed=2) if declination else SKY
    wcs = enmap.geometry(np.radians([declination, 40]), 2 * utils.arcmin, SHAPE, proj="tan")[1]
    maps = enmap.enmap(-np.array([sky.q, sky.u])[..., ::-1], wcs if declination else WCS)
    mask = enmap.enmap((np.hypot(*(np.indices(SHAPE) - 40)) > 9).astype(np.uint8), maps.wcs)
    mask_path, found = write(tmp_path / "mask.fits", mask), []
    for name, mirror in (("a", np.s_[..., :, :]), ("b", np.s_[..., ::-1, ::-1])):
        source = read_polarization(
            [write(tmp_path / f"{name}.fits", maps[mirror])], "uK", None, None
        )
        weights = source.read_weights(mask_path, "mask")
        found.append(
            resunet_cmb.quadratic_estimate(source.q, source.u, 1.0, mask=weights).kappa[mirror]
        )
    assert relative_difference(*found) < 2e-3


def test_every_form_of_a_healpix_file_reads_the_same(tmp_path):
    qu = np.random.default_rng(0).normal(0, 4, (2, 12 * 8**2))
    qu[:, :100] = healpy.UNSEEN
    iau = np.where(qu == healpy.UNSEEN, qu, qu * [[1], [-1]])
    forms = {
        "two": (qu, {}),
        "three": ([qu[0], *qu], {"dtype": np.float32}),
        "nested": (healpy.reorder([qu[0], *qu], r2n=True), {"nest": True}),
        "partial": ([qu[0], *qu], {"partial": True}),
        "iau": (iau, {"extra_header": [("POLCCONV", "IAU")], "column_names": ["Q", "U"]}),
        "q": (qu[0], {}),
        "u": (iau[1], {"extra_header": [("POLCCONV", "IAU")]}),
    }
    for name, (maps, options) in forms.items():
        healpy.write_map(tmp_path / f"{name}.fits", maps, column_units="uK", **options)
    for names in (["two"], ["three"], ["nested"], ["partial"], ["iau"], ["q", "u"]):
        source = read_polarization([tmp_path / f"{n}.fits" for n in names], None, None, None)
        np.testing.assert_allclose([source.q, source.u], np.where(qu > -1e9, qu, np.nan), 1e-6)


def test_results_go_back_on_a_healpix_files_own_pixels(tmp_path):
    seen = healpy.query_disc(256, (0, 0, 1), 0.15)
    shape = (128, 128)
    y, x = (
        np.rint(v / Grid(shape, 14.0).step).astype(int) for v in healpy.pix2vec(256, seen)[1::-1]
    )
    sky = resunet_cmb.simulate(30.0, 5.0, pixel=14.0, periodic=True)
    on_sphere = (sky.q + 1j * sky.u)[y, x] * np.exp(-2j * healpy.pix2ang(256, seen)[1])
    qu = np.full((2, 12 * 256**2), healpy.UNSEEN)
    qu[:, seen] = on_sphere.real, on_sphere.imag
    layout = {"nest": True, "coord": "G", "column_units": "uK", "partial": True}
    healpy.write_map(tmp_path / "qu.fits", healpy.reorder(qu, r2n=True), **layout)
    source = read_polarization([tmp_path / "qu.fits"], None, None, None)
    maps = resunet_cmb.quadratic_estimate(source.q, source.u, 30.0, 5.0)
    source.write(tmp_path / "out.fits", maps, {})
    draw_maps(tmp_path / "out.png", maps, "$ a title")
    columns, header = healpy.read_map(tmp_path / "out.fits", field=None, h=True)
    assert (dict(header)["ORDERING"], dict(header)["COORDSYS"]) == ("NESTED", "G")
    np.testing.assert_array_equal(columns[[1, 5]], [maps.kappa, maps.window])
    assert set(np.flatnonzero(maps.window)) <= set(seen)
    assert maps.window[seen].mean() > 0.8


def test_doubtful_files_are_refused_with_the_option_to_give(tmp_path):
    with pytest.raises(ValueError, match="--unit"):
        kappa_of([write(tmp_path / "a.fits", QU / 10)])
    silent_iau = [write(tmp_path / "b.fits", QU * np.array([[[1]], [[-1]]]))]
    with pytest.raises(ValueError, match="--convention"):
        kappa_of(silent_iau)
    assert np.isfinite(kappa_of(silent_iau, convention="IAU")).all()
    fits.writeto(tmp_path / "c.fits", np.array(QU))
    with pytest.raises(ValueError, match="--pixel"):
        kappa_of([tmp_path / "c.fits"])
    with pytest.raises(ValueError, match="1 planes"):
        kappa_of([write(tmp_path / "d.fits", QU[0])])
    elsewhere = enmap.ones(
        *enmap.geometry(np.radians([0, 41]), WCS.wcs.cdelt[1] * utils.degree, SHAPE)
    )
    with pytest.raises(ValueError, match="same pixels"):
        resunet_cmb.quadratic_estimate(*QU, 1.0, mask=elsewhere)
