import gzip

import camb
import healpy as hp
import numpy as np
import pytest

from resunet_cmb.common.io.curves import read_cmb_spectra
from resunet_cmb.common.io.tables import HEALPY_ORDER, read_table

ELL = np.arange(30)
CL = np.outer([1e3, 10, 0.1, -30], (ELL > 1) / (ELL + 1) ** 2)
DL = CL * ELL * (ELL + 1) / (2 * np.pi)


@pytest.mark.parametrize(
    "text",
    [
        "# l cl\n2 0.5\n3 -1e-3\n",
        "\ufeffl,cl\r\n2,0.5\r\n3,-0.001\r\n,\r\n",
        'Our spectrum\n\n"l";"cl";\n"2";"0.5";\n"3";"−1E-3";\n',
        "#  made by hand\n#\tl\tcl\n#\n2\t.5  # first\n\n3\t-1D-3",
        "l,cl\n-,uK2\n2,0.5\n3,-0.001\n",
        "l, cl\r2, 0.5\r3, -0.001\r",
    ],
)
@pytest.mark.parametrize("zipped", [False, True])
def test_a_table_reads_alike_however_it_was_saved(tmp_path, text, zipped):
    path = tmp_path / ("table.txt.gz" if zipped else "table.txt")
    path.write_bytes(gzip.compress(text.encode()) if zipped else text.encode())
    table = read_table(path, "table")
    (column,) = table.columns
    assert column.name.split()[0] == "cl"
    np.testing.assert_array_equal([table.ell, column.values], [[2, 3], [0.5, -1e-3]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2;0,5\n3;0,25\n", "line 1: '2;0,5'"),
        ("2 0,5\n3 0,25\n", "line 1: '2 0,5'"),
        ("2 0.5\n3 nan\n", "not finite at ℓ = 3"),
        ("2,,0.5\n", "line 1: '2,,0.5'"),
        ("# l cl\n2 0.5\n3\n4 0.5", "line 3: '3'"),
        ("2 0.5\nTotal 0.5\n", "line 2: 'Total 0.5'"),
        ("l,Dl\n2,\n3,\n", "names 2 columns"),
        ("# nothing\n", "no rows"),
    ],
)
def test_an_ambiguous_table_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "t.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / "t.txt", "table")


def test_spectra_read_alike_from_camb_healpy_and_numpy(tmp_path):
    camb.results.save_cmb_power_array(str(tmp_path / "camb.txt"), DL.T, "TT EE BB TE", lmin=2)
    hp.write_cl(tmp_path / "healpy.fits", CL)
    np.savetxt(tmp_path / "plain.txt", CL.T)
    named = np.column_stack([DL[0], ELL, CL[3], CL[1], CL[2]])
    np.savetxt(tmp_path / "named.csv", named, delimiter=",", header="Dl_TT,ell,Cl_TE,C_EE,C_BB")
    dimensionless = np.column_stack([ELL, *DL[[0, 1, 3, 2]] / 2.7255e6**2])[2:]
    np.savetxt(tmp_path / "class.dat", dimensionless, header="total\n\n1:l 2:TT 3:EE 4:TE 5:BB")
    np.save(tmp_path / "rows.npy", CL)
    for path in tmp_path.iterdir():
        spectra = read_cmb_spectra(path, "mK")
        factor = 1e-6 if path.name in ("camb.txt", "class.dat") else 1
        np.testing.assert_allclose([spectra[name] for name in HEALPY_ORDER], CL * factor, 1e-6)


def test_a_spectrum_that_skips_multipoles_is_refused(tmp_path):
    np.savetxt(tmp_path / "s.txt", np.column_stack([ELL, DL[0]])[::2], header="l Dl_TT")
    with pytest.raises(ValueError, match="every ℓ"):
        read_cmb_spectra(tmp_path / "s.txt", "")
