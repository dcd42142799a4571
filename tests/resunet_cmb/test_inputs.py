import tracemalloc

import healpy
import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from pixell import enmap, utils

import resunet_cmb
from pipelines.pictures import draw_fields
from resunet_cmb.common.geometry import Flat, Healpix
from resunet_cmb.common.io.map_writer import write_maps
from resunet_cmb.common.io.maps import read_polarization
from tests.helpers import relative_difference

SKY = resunet_cmb.simulate(1.0, seed=1)
SHAPE, WCS = enmap.geometry(np.radians([0, 40]), 2.34375 * utils.arcmin, (128, 128), proj="car")
# RA falls with x, and angles on the sky start from south, not east.
QU = enmap.enmap(-np.array([SKY.q, SKY.u])[..., ::-1], WCS)

pytestmark = pytest.mark.filterwarnings("ignore::resunet_cmb.common.notices.Note")


def write(path, maps, **cards):
    header = maps.wcs.to_header()
    header.update(cards)
    fits.writeto(path, np.array(maps), header)
    return path


def kappa_of(paths, **options):
    return resunet_cmb.quadratic_estimate(*paths, noise=1.0, **options).kappa


FORMS = {
    "plain": lambda at: [write(at / "a.fits", QU, BUNIT="uK")],
    "with I": lambda at: [
        write(at / "a.fits", QU[[0, 0, 1]] * np.array([[[30]], [[1]], [[1]]]), BUNIT="uK")
    ],
    "two files": lambda at: [write(at / f"{n}.fits", QU[n], BUNIT="muK") for n in (0, 1)],
    "kelvin": lambda at: [write(at / "a.fits", QU.astype(float) * 1e-6, BUNIT="K_CMB")],
    "no unit": lambda at: [write(at / "a.fits", QU * 1e-3)],
    "IAU": lambda at: [write(at / "a.fits", QU * np.array([[[1]], [[-1]]]), POLCCONV="iau")],
    "enmaps": lambda at: list(QU),
    "one enmap": lambda at: [QU],
    "a list": lambda at: [list(QU)],
    "mirrored U": lambda at: [QU[0], QU[1, ::-1]],
    "masked": lambda at: [np.ma.masked_invalid(maps) for maps in QU],
    "swapped": lambda at: [write(at / f"{n}.fits", QU[n], POLTYPE="QU"[n]) for n in (1, 0)],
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
        path = write(tmp_path / f"{name}.fits", maps[mirror])
        found.append(kappa_of([path], unit="uK", mask=mask_path)[mirror])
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
        sky = read_polarization(*(tmp_path / f"{n}.fits" for n in names)).on(Healpix(8))
        np.testing.assert_allclose(sky.values[0], qu * (qu > -1e9), 1e-6)
        np.testing.assert_array_equal(sky.seen, qu > -1e9)


def polar_cap():
    """Its pixels, and Q and U at Nside 256 with 30 µK-arcmin of noise and a 5′ beam."""
    seen = healpy.query_disc(256, (0, 0, 1), 0.15)
    shape = (128, 128)
    y, x = (
        np.rint(v / Flat(shape, 14.0).step).astype(int) for v in healpy.pix2vec(256, seen)[1::-1]
    )
    sky = resunet_cmb.simulate(30.0, 5.0, pixel=14.0, periodic=True)
    on_sphere = (sky.q + 1j * sky.u)[y, x] * np.exp(-2j * healpy.pix2ang(256, seen)[1])
    qu = np.full((2, 12 * 256**2), healpy.UNSEEN)
    qu[:, seen] = on_sphere.real, on_sphere.imag
    return seen, qu


def test_nested_arrays_give_the_same_maps_nested():
    _, qu = polar_cap()
    nested = healpy.reorder(qu, r2n=True)
    expected = healpy.reorder(resunet_cmb.quadratic_estimate(*qu, 30.0, 5.0).kappa, r2n=True)
    found = resunet_cmb.quadratic_estimate(*nested, 30.0, 5.0, nest=True, mask=nested[0] > -1e9)
    np.testing.assert_array_equal(found.kappa, expected)
    with pytest.raises(ValueError, match="nest=True"):
        resunet_cmb.quadratic_estimate(*nested, 30.0, 5.0)


@pytest.mark.parametrize("partial", [False, True])
def test_results_go_back_on_a_healpix_files_own_pixels(tmp_path, partial):
    seen, qu = polar_cap()
    layout = {"nest": True, "coord": "G", "column_units": "uK", "partial": partial}
    healpy.write_map(tmp_path / "qu.fits", healpy.reorder(qu, r2n=True), **layout)
    maps = resunet_cmb.quadratic_estimate(tmp_path / "qu.fits", noise=30.0, beam=5.0)
    write_maps(tmp_path / "out.fits", [maps.as_sky_map()], cards=maps.cards())
    draw_fields(tmp_path / "out.png", maps.as_sky_map(), "$ a title", maps.descriptions)
    columns, header = healpy.read_map(tmp_path / "out.fits", field=None, h=True)
    assert (dict(header)["ORDERING"], dict(header)["COORDSYS"]) == ("NESTED", "G")
    assert dict(header)["NAXIS2"] == (len(seen) if partial else 12 * 256**2)
    expected = resunet_cmb.quadratic_estimate(*qu, 30.0, 5.0)
    assert relative_difference(columns[1, seen], expected.kappa[seen]) < 1e-3
    assert set(np.flatnonzero(columns[5] > 0)) <= set(seen)
    assert columns[5, seen].mean() > 0.8
    if partial:
        np.testing.assert_array_equal(maps.pixels, np.sort(healpy.ring2nest(256, seen)))


def test_memory_follows_the_pixels_that_a_partial_file_lists(tmp_path):
    pixels = healpy.query_disc(8192, (1, 0, 0), np.radians(1.2))
    sky = resunet_cmb.simulate(1.0, shape=512, pixel=0.35)
    _, x, y = (
        np.rint(v / Flat(pixel=0.35).step).astype(int) + 256 for v in healpy.pix2vec(8192, pixels)
    )
    white = np.random.default_rng(0).normal(size=(2, len(pixels))) * 8 * 2**0.5 / 0.43
    columns = {"PIXEL": pixels, "Q": white[0] - sky.q[y, x], "U": white[1] - sky.u[y, x]}
    table = fits.BinTableHDU(np.rec.fromarrays(columns.values(), names=list(columns)))
    table.header.update(NSIDE=8192, ORDERING="RING", BUNIT="uK")
    table.writeto(tmp_path / "part.fits")
    tracemalloc.start()
    maps = resunet_cmb.quadratic_estimate(
        tmp_path / "part.fits", noise=8, beam=1.4, mask=np.ones(768)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert maps.kappa.shape == pixels.shape
    assert peak < 3e8


def test_a_list_of_enmaps_is_one_stacked_enmap():
    pair = [QU, -QU]
    found = resunet_cmb.quadratic_estimate(*([maps[n] for maps in pair] for n in (0, 1)), 1.0)
    expected = resunet_cmb.quadratic_estimate(*enmap.enmap(pair, WCS).swapaxes(0, 1), 1.0)
    np.testing.assert_array_equal(found.kappa, expected.kappa)
    assert found.kappa.wcs.wcs.compare(WCS.wcs)


def test_quantities_are_converted():
    q, u = (SKY.q * 1e-6) << units.K, (SKY.u * 1e-3) << units.mK
    noise, beam = 1e-3 * units.mK * units.arcmin, 84 * units.arcsec
    found = resunet_cmb.quadratic_estimate(q, u, noise, beam, pixel=5 / 128 * units.deg)
    assert relative_difference(found.kappa, kappa_of([SKY.q, SKY.u])) < 1e-4


def test_doubtful_files_are_refused_with_the_option_to_give(tmp_path):
    with pytest.raises(ValueError, match="`unit`"):
        kappa_of([write(tmp_path / "a.fits", QU / 10)])
    silent_iau = [write(tmp_path / "b.fits", QU * np.array([[[1]], [[-1]]]))]
    with pytest.raises(ValueError, match="`convention`"):
        kappa_of(silent_iau)
    assert np.isfinite(kappa_of(silent_iau, convention="IAU")).all()
    fits.writeto(tmp_path / "c.fits", np.array(QU))
    with pytest.raises(ValueError, match="`pixel`"):
        kappa_of([tmp_path / "c.fits"])
    with pytest.raises(ValueError, match="1 planes"):
        kappa_of([write(tmp_path / "d.fits", QU[0])])
    elsewhere = enmap.ones(
        *enmap.geometry(np.radians([0, 41]), WCS.wcs.cdelt[1] * utils.degree, SHAPE)
    )
    with pytest.raises(ValueError, match="same pixels"):
        resunet_cmb.quadratic_estimate(*QU, 1.0, mask=elsewhere)
