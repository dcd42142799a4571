"""healpy and astropy write the files that we read, and read the files that we write."""

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from pixell import enmap

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.io.map_writer import write_maps
from resunet_cmb.common.io.maps import read_polarization, read_sky
from resunet_cmb.common.io.weights import read_ivar, read_mask

RNG = np.random.default_rng(0)
IQU = RNG.normal(size=(3, 768))
T_MASK, P_MASK = (RNG.random((2, 768)) > 0.3) * 1.0
T_VARIANCE, P_VARIANCE = RNG.uniform(1, 2, (2, 768))
SPHERE = Healpix(8)
IMAGES = enmap.enmap(IQU.reshape(3, 24, 32), enmap.geometry((0, 0), 1e-3, (24, 32))[1])

pytestmark = pytest.mark.filterwarnings("ignore::resunet_cmb.common.notices.Note")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(columns, units=None, **cards):
    made = fits.BinTableHDU(np.rec.fromarrays(columns.values(), names=list(columns)))
    for column, unit in zip(made.columns, units or (), strict=False):
        column.unit = unit
    made.header.update({"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": 8} | cards)
    return made


def image(values, **cards):
    made = fits.ImageHDU(np.array(values), IMAGES.wcs.to_header())
    made.header.update(cards)
    return made


def save(*extensions, name="map.fits", **primary):
    hdus = fits.HDUList([fits.PrimaryHDU(header=fits.Header(primary)), *extensions])
    hdus.writeto(name, overwrite=True)
    return name


def planck_map():
    columns = dict(zip(("I_STOKES", "Q_STOKES", "U_STOKES"), IQU, strict=True))
    columns |= {"TMASK": T_MASK, "PMASK": P_MASK, "HITS": np.arange(768)}
    covariances = {"II": T_VARIANCE, "IQ": IQU[0], "QQ": P_VARIANCE, "UU": 2 * P_VARIANCE}
    columns |= {f"{name}_COV": values for name, values in covariances.items()}
    return save(table(columns, ["K_CMB"] * 3 + [""] * 3 + ["(K_CMB)^2"] * 4))


@pytest.mark.parametrize("name", ["map.fits", "map.fits.gz"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("convention", ["COSMO", "IAU"])
def test_a_file_comes_in_as_ring_cosmo_and_goes_out_as_it_came(name, nested, convention):
    stored = IQU * [[1], [1], [-1 if convention == "IAU" else 1]]
    stored = hp.reorder(stored, r2n=True) if nested else stored
    header = [("POLCCONV", convention)]
    hp.write_map(name, stored, nested, coord="G", column_units="mK", extra_header=header)
    sky = read_sky(name)
    np.testing.assert_array_equal(sky.values[0], IQU)
    assert (sky.unit, sky.form.frame, sky.geometry) == ("mK", "G", SPHERE)

    write_maps(f"out_{name}", [sky, sky], 2, {"SOURCE": "größe.fits"})
    again, cards = hp.read_map(f"out_{name}", None, nest=None, h=True, hdu=2)
    np.testing.assert_array_equal(again, stored)
    assert dict(cards)["ORDERING"] == ("NESTED" if nested else "RING")
    assert (dict(cards)["COORDSYS"], dict(cards)["TUNIT1"]) == ("G", "mK")


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_unseen_and_unlisted_pixels_are_gaps(partial, dtype):
    hp.write_map("m.fits", np.where(T_MASK, IQU[0], hp.UNSEEN), partial=partial, dtype=dtype)
    sky = read_sky("m.fits").on(SPHERE)
    np.testing.assert_array_equal(sky.seen[0], T_MASK)
    np.testing.assert_allclose(sky.values[0, 0], IQU[0] * T_MASK, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_files_own_bad_value_is_a_gap(dtype):
    values = np.where(T_MASK, IQU[0], -999.9).astype(dtype)
    np.testing.assert_array_equal(
        read_sky(save(table({"T": values}, BAD_DATA=-999.9))).seen[0], T_MASK
    )


def cut_sky(names):
    return [
        table(
            {"PIXEL": np.arange(768)[::-1], "SIGNAL": m[::-1], "N_OBS": T_MASK, "SERROR": T_MASK},
            INDXSCHM="EXPLICIT",
            POLAR=True,
            EXTNAME=name,
        )
        for m, name in zip(IQU, names, strict=True)
    ]


def named(*names, maps=IQU, **options):
    return table(dict(zip(names, maps, strict=True)), **options)


IAU = IQU * [[1], [1], [-1]]
LAYOUTS = {
    "POLCONV": lambda: save(named(*"IQU", maps=IAU, POLCONV="IAU")),
    "POLCCONV in the primary": lambda: save(named(*"IQU", maps=IAU), POLCCONV="IAU"),
    "HEALPix's Fortran": lambda: save(named("TEMPERATURE", "Q-POLARISATION", "U-POLARISATION")),
    "lower case": lambda: save(named("t", "q_pol", "u_pol", ORDERING="ring", NSIDE="8")),
    "cut sky": lambda: save(*cut_sky(["TEMPERATURE", "Q_POLARISATION", "U_POLARISATION"])),
    "unnamed cut sky": lambda: save(*cut_sky(["CUT SKY"] * 3)),
    "mislabelled as explicit": lambda: save(named(*"IQU", INDXSCHM="EXPLICIT")),
    "no keywords": lambda: save(fits.BinTableHDU(np.rec.fromarrays(IQU, names="T,Q,U"))),
    "WMAP": lambda: save(
        named(
            *("TEMPERATURE", "Q_POLARISATION", "U_POLARISATION", "N_OBS"),
            maps=[*IQU, T_MASK],
            units=["mK", "mK,thermodynamic", "mK, thermodynamic", "counts"],
        ),
        named("N_OBS", "QQ", "QU", "UU", maps=[T_MASK] * 4),
    ),
    "Planck": planck_map,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_healpix_layout_gives_the_same_sky(layout):
    path = LAYOUTS[layout]()
    np.testing.assert_array_equal(read_sky(path).values[0], IQU)
    np.testing.assert_allclose(read_polarization(path).values[0], IQU[1:], 1e-6)


def test_columns_in_different_temperature_units_are_converted():
    path = save(named(*"IQU", maps=IQU * [[1], [1e3], [1e-3]], units=["mK", "uK", "K_CMB"]))
    np.testing.assert_allclose(read_sky(path).values[0], IQU)


def spt(letters, maps, **cards):
    return [
        image(m, **{"POLTYPE": letter} | cards) for letter, m in zip(letters, maps, strict=True)
    ]


IMAGE_LAYOUTS = {
    "cube": lambda: save(image(IMAGES)),
    "SPT": lambda: save(
        *spt("TQU", IMAGES, WEIGHTED=False), image(IMAGES[0], WTYPE="QQ", ISWEIGHT=True)
    ),
    "compressed": lambda: save(
        *(
            fits.CompImageHDU(h.data, h.header, compression_type="GZIP_2", quantize_level=0)
            for h in spt("UTQ", IMAGES[[2, 0, 1]])
        )
    ),
    "Stokes axis": lambda: save(
        image(IMAGES[None, ::-1], CTYPE3="STOKES", CRPIX3=1, CRVAL3=3, CDELT3=-1)
    ),
}


@pytest.mark.parametrize("layout", IMAGE_LAYOUTS)
def test_every_image_layout_gives_the_same_sky(layout):
    path = IMAGE_LAYOUTS[layout]()
    np.testing.assert_allclose(read_polarization(path).values[0], IQU[1:], 1e-6)
    with pytest.warns(UserWarning, match="left out"):
        np.testing.assert_array_equal(read_sky(path, polarized=False).values[0], IQU[:1])
    np.testing.assert_array_equal(read_sky(path).values[0], IQU)
    np.testing.assert_array_equal(read_sky(path, columns="Q").values[0], IQU[1:2])


@pytest.mark.parametrize("card", ["WEIGHTED", "FLATPOL"])
def test_spts_weighted_and_flattened_maps_are_refused_by_name(card):
    with pytest.raises(ValueError, match=f"{card} = T"):
        read_polarization(save(*spt("TQU", IMAGES, **{card: True})))


def test_columns_are_chosen_by_name_letter_or_number():
    path = save(named("N_OBS", "I_STOKES", "Q_STOKES"))
    with pytest.warns(UserWarning, match="took I_STOKES, and left out N_OBS, Q_STOKES"):
        np.testing.assert_array_equal(read_sky(path).values[0], IQU[1:2])
    np.testing.assert_array_equal(
        read_sky(path, columns=["q", 0, "i_stokes"]).values[0], IQU[[2, 0, 1]]
    )
    with pytest.raises(ValueError, match="no column U"):
        read_sky(path, columns="U")
    with pytest.raises(ValueError, match="Q and U are not among them"):
        read_polarization(path)


def test_each_stokes_parameter_gets_its_own_of_plancks_masks_and_covariances():
    path = planck_map()
    sky, polarization = read_sky(path), read_polarization(path)
    np.testing.assert_array_equal(read_mask(path, SPHERE, "IQU"), [T_MASK, P_MASK, P_MASK])
    np.testing.assert_array_equal(read_mask(path, SPHERE, "QU"), [P_MASK, P_MASK])
    np.testing.assert_array_equal(read_mask(path, SPHERE, "QU", column="tmask"), [T_MASK, T_MASK])
    variances = np.array([T_VARIANCE, P_VARIANCE, 2 * P_VARIANCE])
    np.testing.assert_allclose(
        read_ivar(path, sky, columns=None, option="variance", absolute=True), 1 / variances
    )
    found = read_ivar(path, polarization, columns=None, option="ivar", absolute=False)
    np.testing.assert_allclose(found, 1 / variances[1:], 1e-6)
    found = read_ivar(path, polarization, columns="HITS", option="ivar", absolute=False)
    np.testing.assert_array_equal(found[1], np.arange(768))


def test_acts_noise_matrix_gives_its_diagonal():
    matrix = np.arange(1.0, 10).reshape(3, 3, 1, 1) * np.ones((24, 32))
    found = read_ivar(
        save(image(matrix)), read_polarization(IMAGES), columns=None, option="ivar", absolute=False
    )
    np.testing.assert_array_equal(found[:, 0], [5, 9])


def test_a_file_of_several_masks_or_an_empty_first_one_names_the_choices():
    path = save(named("GAL020", "GAL099", maps=[T_MASK, P_MASK]))
    with pytest.raises(ValueError, match=r"GAL020, GAL099.*mask_column"):
        read_mask(path, SPHERE)
    path = save(named("TEMPERATURE", "N_OBS", maps=[0 * T_MASK, P_MASK]))
    with pytest.raises(ValueError, match=r"TEMPERATURE is empty.*N_OBS"):
        read_mask(path, SPHERE, "QU")
    np.testing.assert_array_equal(read_mask(path, SPHERE, column="N_OBS")[0], P_MASK)


@pytest.mark.parametrize(
    ("unit", "stored"),
    [
        ("uK^-2", 1 / T_VARIANCE),
        ("uK**-2", 1 / T_VARIANCE),
        ("1/uK^2", 1 / T_VARIANCE),
        ("(mK_CMB)^(-2)", 1e6 / T_VARIANCE),
        ("uK-2", 1 / T_VARIANCE),
        ("Kcmb^2", 1e-12 * T_VARIANCE),
        ("", T_VARIANCE),
    ],
)
def test_a_variances_unit_says_whether_it_is_the_inverse(unit, stored):
    path, sky = save(table({"T": stored}, [unit])), read_sky(IQU, unit="uK")
    expected = 1 / T_VARIANCE * [[1], [0.5], [0.5]]
    np.testing.assert_allclose(
        read_ivar(path, sky, columns=None, option="variance", absolute=True), expected
    )


@pytest.mark.parametrize(("name", "unit"), [("T", "uK"), ("N_OBS", "counts"), ("SERROR", "")])
def test_deviations_and_hits_are_no_variance(name, unit):
    with pytest.raises(ValueError, match="not a variance"):
        read_ivar(
            save(table({name: T_VARIANCE}, [unit])),
            read_sky(IQU),
            columns=None,
            option="variance",
            absolute=True,
        )


@pytest.mark.parametrize("matrix", ["CD", "PC"])
def test_a_masks_coordinates_may_be_in_a_matrix(matrix):
    mask = image(T_MASK.reshape(24, 32))
    for axis in (1, 2):
        mask.header[f"{matrix}{axis}_{axis}"] = mask.header.pop(f"CDELT{axis}")
    sky = read_sky(save(image(IMAGES[0])))
    np.testing.assert_array_equal(read_mask(save(mask, name="mask.fits"), sky.geometry)[0], T_MASK)


def test_damaged_and_ambiguous_files_are_refused(tmp_path):
    hp.write_map("m.fits", IQU, coord="G")
    with pytest.raises(ValueError, match="between 0 and 1"):
        read_mask("m.fits", SPHERE)
    hp.write_map("c.fits", np.ones(768), coord="C")
    with pytest.raises(ValueError, match=r"galactic frame .* equatorial"):
        read_mask("c.fits", SPHERE, "I", read_sky("m.fits").form)
    (tmp_path / "cut.fits").write_bytes((tmp_path / "m.fits").read_bytes()[:9000])
    with pytest.raises(ValueError, match="truncated"):
        read_sky("cut.fits")
    for cards, cause in [({"ORDERING": "NUNIQ"}, "multi-order"), ({"NSIDE": 16}, "needs 3072")]:
        with pytest.raises(ValueError, match=cause):
            read_sky(save(named(*"IQU", **cards)))
