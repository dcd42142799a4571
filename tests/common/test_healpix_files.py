"""healpy writes the files that we read, and reads the files that we write."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

from resunet_cmb.common import healpix_files as healpix

IQU = np.random.default_rng(0).normal(size=(3, 768))


@pytest.mark.parametrize("name", ["map.fits", "map.fits.gz"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("convention", ["COSMO", "IAU"])
def test_a_file_comes_in_as_ring_cosmo_and_goes_out_as_it_came(tmp_path, name, nested, convention):
    stored = IQU * [[1], [1], [-1 if convention == "IAU" else 1]]
    stored = hp.reorder(stored, r2n=True) if nested else stored
    header = [("POLCCONV", convention)]
    hp.write_map(tmp_path / name, stored, nested, coord="G", column_units="mK", extra_header=header)
    sky = healpix.read_map(tmp_path / name)
    np.testing.assert_array_equal(sky.values, IQU)
    assert (sky.units, sky.frame, sky.nside) == (("mK",) * 3, "G", 8)

    healpix.write_maps(tmp_path / f"out_{name}", [sky], {"SOURCE": "größe.fits"})
    again, cards = hp.read_map(tmp_path / f"out_{name}", None, nest=None, h=True)
    np.testing.assert_array_equal(again, stored)
    assert dict(cards)["ORDERING"] == ("NESTED" if nested else "RING")
    assert (dict(cards)["COORDSYS"], dict(cards)["TUNIT1"]) == ("G", "mK")


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unseen_and_unlisted_pixels_are_gaps(tmp_path, partial, dtype):
    hp.write_map(
        tmp_path / "m.fits", np.where(IQU[0] > 1, hp.UNSEEN, IQU[0]), partial=partial, dtype=dtype
    )
    values = healpix.read_map(tmp_path / "m.fits").values[0]
    np.testing.assert_allclose(values, np.where(IQU[0] > 1, np.nan, IQU[0]), rtol=1e-6)


def test_columns_are_chosen_by_name_letter_or_number(tmp_path):
    path = tmp_path / "m.fits"
    hp.write_map(path, IQU, column_names=["N_OBS", "I_STOKES", "Q_STOKES"])
    np.testing.assert_array_equal(healpix.read_map(path).values, IQU[1:2])
    np.testing.assert_array_equal(healpix.read_map(path, ["q", 0]).values, IQU[[2, 0]])
    with pytest.raises(ValueError, match="no column U"):
        healpix.read_map(path, ["U"])


@pytest.mark.parametrize("nside", [2, 8, 32])
def test_regrade_is_ud_grade(nside):
    np.testing.assert_allclose(healpix.regrade(IQU, nside), hp.ud_grade(IQU, nside), atol=1e-12)


def test_damaged_and_ambiguous_files_are_refused(tmp_path):
    path = tmp_path / "m.fits"
    hp.write_map(path, IQU, coord="G")
    with pytest.raises(ValueError, match="between 0 and 1"):
        healpix.read_mask(path)
    hp.write_map(tmp_path / "c.fits", np.ones(768), coord="C")
    with pytest.raises(ValueError, match=r"galactic frame .* equatorial"):
        healpix.require_same_frame(healpix.read_map(path), healpix.read_mask(tmp_path / "c.fits"))
    (tmp_path / "cut.fits").write_bytes(path.read_bytes()[:9000])
    with pytest.raises(ValueError, match="truncated"):
        healpix.read_map(tmp_path / "cut.fits")
    fits.delval(path, "ORDERING", ext=1)
    with pytest.raises(ValueError, match="ORDERING"):
        healpix.read_map(path)
