import healpy as hp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pixell import enmap

from resunet_cmb.common.geometry import Flat, Healpix, WcsImage, eb_to_qu, qu_to_eb


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(4, 21), st.integers(4, 21), st.floats(-1.5, 1.5))
def test_a_uniform_rotation_mixes_e_and_b_by_twice_its_angle(ny, nx, angle):
    grid = Flat((ny, nx))
    e, b = np.random.default_rng(ny * nx).standard_normal((2, ny, nx))
    q, u = eb_to_qu(e, b, grid)
    turned = (q + 1j * u) * np.exp(2j * angle)
    found_e, found_b = qu_to_eb(turned.real, turned.imag, grid)
    np.testing.assert_allclose(found_e + 1j * found_b, (e + 1j * b) * np.exp(2j * angle), atol=1e-9)


def test_e_and_b_are_pixells_with_angles_from_the_other_axis():
    grid = Flat((33, 45))
    qu = np.random.default_rng(0).standard_normal((2, *grid.shape))
    qu -= qu.mean((1, 2), keepdims=True)
    _, wcs = enmap.geometry((0, 0), grid.step, grid.shape, proj="plain")
    wcs.wcs.cdelt = np.abs(wcs.wcs.cdelt)
    expected = enmap.ifft(enmap.map2harm(enmap.enmap(-qu, wcs), spin=2, iau=False)).real
    np.testing.assert_allclose(qu_to_eb(*qu, grid), expected, atol=1e-9)


def test_the_taper_is_the_papers():
    assert np.mean(Flat().paper_taper() ** 2) == pytest.approx(0.385757, abs=1e-6)


@pytest.mark.parametrize("nside", [2, 8, 32])
def test_averaging_is_ud_grade(nside):
    values = np.random.default_rng(0).normal(size=768)
    found = Healpix(nside).average(values, Healpix(8))
    np.testing.assert_allclose(found, hp.ud_grade(values, nside), atol=1e-12)


@pytest.mark.parametrize(("coarse", "fine"), [(12, 64), (16, 48), (48, 32)])
def test_averaging_between_any_nsides_keeps_a_dipole(coarse, fine):
    source, target = (np.array(hp.pix2vec(n, np.arange(12 * n**2))).sum(0) for n in (fine, coarse))
    found = Healpix(coarse).average(source, Healpix(fine))
    np.testing.assert_allclose(found, target, atol=2 * hp.nside2resol(fine))


def test_a_partial_sky_finds_its_own_pixels_and_neighbours():
    listed = hp.query_disc(64, [1, 0, 0], 0.2)
    part, centre = Healpix(64, listed), hp.ang2vec(1.5, 0.15)
    expected = np.intersect1d(listed, hp.query_disc(64, centre, 0.1))
    np.testing.assert_array_equal(listed[part.near(centre, 0.1)], expected)
    around, theirs = part.neighbours(np.arange(part.size)), hp.get_all_neighbours(64, listed).T
    np.testing.assert_array_equal(around >= 0, np.isin(theirs, listed))
    np.testing.assert_array_equal(listed[around][around >= 0], theirs[around >= 0])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.integers(0, 60), st.integers(-30, 350), st.sampled_from([1, -1]), st.sampled_from([1, -1])
)
def test_a_cut_out_gathers_what_pixell_extracts_from_a_whole_sky(y, x, y_step, x_step):
    whole = enmap.zeros(*enmap.fullsky_geometry(res=np.radians(1), variant="fejer1"))
    whole[:] = np.random.default_rng(0).normal(size=whole.shape)
    part = whole.extract_pixbox([[y, x], [y + 20, x + 30]])[::y_step, ::x_step]
    found = WcsImage(part.shape, part.wcs).gather(
        whole.ravel(), WcsImage(whole.shape, whole.wcs), ""
    )
    np.testing.assert_array_equal(found, np.ravel(part))


@pytest.mark.parametrize("change", ["crpix", "cdelt", "ctype"])
def test_other_pixels_are_refused(change):
    shape, wcs = enmap.geometry(pos=(0, 0), shape=(40, 40), res=1e-3, proj="tan")
    other = wcs.deepcopy()
    changed = {"crpix": wcs.wcs.crpix + 0.3, "cdelt": wcs.wcs.cdelt * 1.01}
    setattr(other.wcs, change, changed.get(change, ["GLON-TAN", "GLAT-TAN"]))
    with pytest.raises(ValueError, match="same pixels"):
        WcsImage(shape, wcs).gather(np.ones(1600), WcsImage(shape, other), "The mask")
