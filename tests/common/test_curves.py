import camb
import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

from resunet_cmb.common.io.curves import (
    chosen_spectra,
    read_beams,
    read_cmb_spectra,
    read_noise_spectrum,
    read_transfer,
)
from resunet_cmb.common.theory import ELL, TABLES, Spectra

SPARSE = np.geomspace(2, 7000, 30).round()
PAPER = Spectra.of()
PER_ELL = ELL * (ELL + 1) / (2 * np.pi)
BEAMS = hp.gauss_beam(np.radians(5 / 60), 7000, pol=True)

pytestmark = pytest.mark.filterwarnings("ignore::resunet_cmb.common.notices.Note")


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


def cosmology_files():
    ee, pp, zero = PAPER.ee * PER_ELL, PAPER.kappa * 2 / np.pi, 0 * ELL
    phi, scale = pp / np.maximum(ELL * (ELL + 1), 1), 2.7255e6**-2
    return {
        "L TT EE BB TE PP TP EP": [ee, ee, zero, zero, pp, zero, zero],
        "": [ee, ee, zero, zero, pp, zero, zero],
        "1:l 2:TT 3:EE 4:BB 5:TE 6:dd 7:dT 8:dE": [ee, ee, zero, zero, pp, zero, zero],
        "1:l 2:TT 3:EE 4:TE 5:BB 6:phiphi 7:TPhi 8:Ephi": [ee * scale] * 3
        + [zero, phi, zero, zero],
    }


@pytest.mark.parametrize("header", cosmology_files())
def test_cambs_and_classs_tables_give_their_lensed_spectra_too(tmp_path, header):
    table = np.column_stack([ELL, *cosmology_files()[header]])[2:4500]
    np.savetxt(tmp_path / "cl.dat", table, header=header)
    found = chosen_spectra(tmp_path / "cl.dat")
    for name in ("ee", "kappa", "ee_lensed", "bb_lensed"):
        np.testing.assert_allclose(
            getattr(found, name)[50:1500], getattr(PAPER, name)[50:1500], 0.02
        )


def test_lensed_spectra_are_not_lensed_again(tmp_path):
    ee, bb, zero = PAPER.ee_lensed * PER_ELL, PAPER.bb_lensed * PER_ELL, 0 * ELL
    table = np.column_stack([ee, ee, bb, zero, PAPER.kappa * 2 / np.pi, zero, zero])
    camb.results.save_cmb_power_array(str(tmp_path / "cl.dat"), table, "TT EE BB TE PP PT PE")
    with pytest.raises(ValueError, match=r"lensed again.*lenspotentialCls"):
        chosen_spectra(tmp_path / "cl.dat")


@pytest.mark.parametrize(
    ("header", "is_d_ell"),
    [
        ("C_l = 2 pi A / l(l+1)", False),
        ("Cl (not Dl)", False),
        ("Dl spectrum, converted", False),
        ("l(l+1) has been divided out\nell C_ell", False),
        ("l TT", True),
        ("l Dl_TT [uK^2]", True),
        ("ell D_\\ell", True),
        ("l l(l+1)Cl/2pi", True),
        ("l l*(l+1)*C_l/(2*pi)", True),
    ],
)
def test_only_a_columns_name_says_d_ell_and_every_reader_agrees(tmp_path, header, is_d_ell):
    path = tmp_path / "table.txt"
    np.savetxt(path, np.c_[ELL, PAPER.alpha * (PER_ELL if is_d_ell else 1)], header=header)
    noise, alpha = read_noise_spectrum(path)(ELL), chosen_spectra(alpha_spectrum=path).alpha
    for found in (noise, alpha, read_cmb_spectra(path, "uK")["tt"]):
        np.testing.assert_allclose(found[2:], PAPER.alpha[2:], 1e-9)


@pytest.mark.parametrize("undefined", [np.nan, np.inf])
def test_undefined_first_rows_leave_ell_in_its_place(tmp_path, undefined):
    np.savetxt(tmp_path / "alone.txt", np.where(ELL < 2, undefined, PAPER.alpha))
    np.testing.assert_allclose(
        chosen_spectra(alpha_spectrum=tmp_path / "alone.txt").alpha, PAPER.alpha
    )
    np.testing.assert_allclose(read_cmb_spectra(tmp_path / "alone.txt", "")["tt"], PAPER.alpha)


@pytest.mark.parametrize("header", ["l Dl -dDl +dDl", "l Dl_TT [uK^2] err1 err2"])
def test_plancks_table_is_in_microkelvin_whatever_the_map(tmp_path, header):
    np.savetxt(tmp_path / "tt.txt", np.c_[ELL, PAPER.ee * PER_ELL, ELL, ELL][2:], header=header)
    np.testing.assert_allclose(
        read_cmb_spectra(tmp_path / "tt.txt", "K_CMB")["tt"], PAPER.ee * 1e-12
    )


def save_beam(path, form):
    if form == "healpy FITS":
        return hp.write_cl(path, BEAMS.T)
    if form == "Planck":
        sky = fits.BinTableHDU.from_columns([fits.Column("I_STOKES", "E", array=np.zeros(12))])
        sky.header.update(PIXTYPE="HEALPIX", ORDERING="NESTED", NSIDE=1)
        both = {"INT_BEAM": BEAMS[:, 0] ** 2, "POL_BEAM": BEAMS[:, 1] * (ELL > 1)}
        beams = fits.BinTableHDU.from_columns(
            [fits.Column(n, "D", array=b) for n, b in both.items()]
        )
        return fits.HDUList([fits.PrimaryHDU(), sky, beams]).writeto(path)
    rows, header = {
        "healpy text": (BEAMS, ""),
        "in rows": (BEAMS.T, ""),
        "formula": (np.c_[ELL, BEAMS[:, 1]], "B_l = exp(-l(l+1) sigma^2/2)"),
        "ACT": (np.c_[ELL, BEAMS[:, 1], np.sin(ELL), -np.cos(ELL)] * [1, 4e-7, 1e-10, 1e-10], ""),
        "named": (np.c_[ELL, BEAMS[:, 0] ** 2, BEAMS[:, 1]], "ell B_T B_E"),
    }[form]
    return np.savetxt(path, rows, header=header)


@pytest.mark.parametrize(
    "form", ["healpy FITS", "Planck", "healpy text", "in rows", "formula", "ACT", "named"]
)
def test_every_form_of_a_beam_gives_polarizations(tmp_path, form):
    path = tmp_path / ("beam.fits" if form in ("healpy FITS", "Planck") else "beam.txt")
    save_beam(path, form)
    np.testing.assert_allclose(read_beams(path)[0](ELL), BEAMS[:, 1], 1e-5)


def test_normalising_a_beam_and_leaving_columns_out_are_said(tmp_path):
    save_beam(tmp_path / "act.txt", "ACT")
    with pytest.warns(UserWarning) as said:
        read_beams(tmp_path / "act.txt")
    assert "left out column 2, column 3" in str(said[0].message)
    assert "normalised" in str(said[1].message)


def test_the_noise_of_q_and_u_is_the_mean_of_e_and_b(tmp_path):
    table = np.c_[ELL, 9 + 0 * ELL, 1 + 0 * ELL, 3 + 0 * ELL]
    np.savetxt(tmp_path / "noise.txt", table, header="ell N_TT N_EE N_BB")
    assert read_noise_spectrum(tmp_path / "noise.txt")(500) == 2
    with pytest.raises(ValueError, match="not clear which"):
        read_noise_spectrum(table)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (np.ones((5, 3)), "must reach 100"),
        ([[0, 1], [500, -1]], "negative"),
        ([[0, 1], [500, np.nan]], "not finite at ℓ = 500"),
        ([1.0], "two or more rows"),
        (np.c_[ELL, 40 * BEAMS[:, 0]], "Normalise it"),
    ],
)
def test_a_malformed_table_is_refused(rows, cause):
    with pytest.raises(ValueError, match=f"transfer function .*{cause}"):
        read_transfer(np.array(rows))
