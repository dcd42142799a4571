import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pixell import enmap

from resunet_cmb.common.flat_sky import Grid, eb_to_qu, qu_to_eb


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(4, 21), st.integers(4, 21), st.floats(-1.5, 1.5))
def test_a_uniform_rotation_mixes_e_and_b_by_twice_its_angle(ny, nx, angle):
    grid = Grid((ny, nx))
    e, b = np.random.default_rng(ny * nx).standard_normal((2, ny, nx))
    q, u = eb_to_qu(e, b, grid)
    turned = (q + 1j * u) * np.exp(2j * angle)
    found_e, found_b = qu_to_eb(turned.real, turned.imag, grid)
    np.testing.assert_allclose(found_e + 1j * found_b, (e + 1j * b) * np.exp(2j * angle), atol=1e-9)


def test_e_and_b_are_pixells_with_angles_from_the_other_axis():
    grid = Grid((33, 45))
    qu = np.random.default_rng(0).standard_normal((2, *grid.shape))
    qu -= qu.mean((1, 2), keepdims=True)
    _, wcs = enmap.geometry((0, 0), grid.step, grid.shape, proj="plain")
    wcs.wcs.cdelt = np.abs(wcs.wcs.cdelt)
    expected = enmap.ifft(enmap.map2harm(enmap.enmap(-qu, wcs), spin=2, iau=False)).real
    np.testing.assert_allclose(qu_to_eb(*qu, grid), expected, atol=1e-9)


def test_the_taper_is_the_papers():
    assert np.mean(Grid().paper_taper() ** 2) == pytest.approx(0.385757, abs=1e-6)
