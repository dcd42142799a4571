import numpy as np
import pytest

from resunet_cmb.common.curve_files import chosen_spectra, read_curve
from resunet_cmb.common.spectra import ELL, TABLES, Spectra

SPARSE = np.geomspace(2, 7000, 30).round()
PAPER = Spectra.of()


def test_a_table_of_c_or_of_d_gives_the_same_spectrum(tmp_path):
    cl = np.interp(SPARSE, ELL, PAPER.alpha)
    np.savetxt(tmp_path / "c.txt", np.c_[SPARSE, cl])
    dl = cl * SPARSE * (SPARSE + 1) / (2 * np.pi)
    np.savetxt(tmp_path / "d.csv", np.c_[SPARSE, dl][::-1], delimiter=",", header="ell,D_l")
    np.savetxt(tmp_path / "bare.txt.gz", PAPER.alpha)
    for name in ("c.txt", "d.csv", "bare.txt.gz"):
        found = chosen_spectra(alpha_spectrum=tmp_path / name).alpha
        np.testing.assert_allclose(found[20:], PAPER.alpha[20:], 2e-3)


def test_a_header_that_spells_out_d_is_understood():
    found = chosen_spectra(tau_spectrum=TABLES / "patchy_tau.txt").tau
    np.testing.assert_allclose(found[200:2000], PAPER.tau[200:2000], 0.1)


def test_unlabelled_d_is_refused(tmp_path):
    np.savetxt(tmp_path / "d.txt", np.c_[SPARSE, np.full(30, 4e-6)])
    with pytest.raises(ValueError, match="plain C_ℓ"):
        chosen_spectra(alpha_spectrum=tmp_path / "d.txt")


def test_cambs_table_gives_its_lensed_spectra_too(tmp_path):
    ee, zero = PAPER.ee * ELL * (ELL + 1) / (2 * np.pi), 0 * ELL
    table = np.c_[ELL, zero, ee, zero, zero, PAPER.kappa * 2 / np.pi, zero, zero][2:4500]
    np.savetxt(tmp_path / "camb.dat", table, header="L TT EE BB TE PP TP EP")
    found = chosen_spectra(tmp_path / "camb.dat")
    for name in ("ee", "kappa", "ee_lensed", "bb_lensed"):
        np.testing.assert_allclose(
            getattr(found, name)[50:1500], getattr(PAPER, name)[50:1500], 0.02
        )


@pytest.mark.parametrize("rows", [np.ones((5, 3)), [[0, 1], [0, 1]], [[0, 1], [500, -1]], [1.0]])
def test_a_malformed_table_is_refused(rows):
    with pytest.raises(ValueError, match="beam"):
        read_curve(np.array(rows), "beam")
