import subprocess
import sys
from pathlib import Path

import camb
import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

import skyreconnet
from pipelines.inpaint import main
from resunet_cmb.common.outputs import claim
from tests.skyreconnet.references import band_and_holes, healpy_sky, toy_spectra

EXAMPLE = Path(__file__).parents[2] / "data" / "example_sky.fits"
RNG = np.random.default_rng(0)
CL = toy_spectra(8)
IQU = healpy_sky(8, CL, RNG) + RNG.normal(size=(3, 768)) * [[1], [2**0.5], [2**0.5]]
SKY, SEEN = IQU[0], band_and_holes(8, RNG)
MASK = SEEN.astype(float)
NOISE = hp.nside2resol(8, arcmin=True)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "pipelines.pictures.draw_fill", lambda *arguments: None
    )  # most of a run's time
    hp.write_map("sky.fits", SKY, coord="G", column_units="uK")
    hp.write_map("mask.fits", MASK)


def run(line):
    main([*line.split(), "--out", "out.fits", "--overwrite", "--seed", "0"])
    return hp.read_map("out.fits", None)


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max(axis=-1).min())


def test_the_example_fills_with_a_picture_and_without_tensorflow():
    code = (
        "import sys; from pipelines.inpaint import main; main(sys.argv[1:]); "
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    line = [sys.executable, "-c", code, EXAMPLE, "--out", "out.fits"]
    said = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert "A sample has the right power" in said
    before, after = hp.read_map(EXAMPLE), hp.read_map("out.fits")
    seen = ~hp.mask_bad(before)
    np.testing.assert_array_equal(after[seen], before[seen])
    assert after[~seen].std() == pytest.approx(after[seen].std(), rel=0.15)
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "values", "options", "line"),
    [
        ("a.fits", hp.reorder(SKY, r2n=True), {"nest": True}, "a.fits --mask mask.fits"),
        ("a.fits.gz", SKY, {}, "a.fits.gz --mask mask.fits"),
        ("a.fits", np.where(SEEN, SKY, np.nan), {}, "a.fits"),
        ("a.fits", np.where(SEEN, SKY, hp.UNSEEN), {"dtype": np.float32}, "a.fits"),
        ("a.fits", np.where(SEEN, SKY, hp.UNSEEN), {"partial": True}, "a.fits"),
        ("a.fits", [MASK, SKY], {"column_names": ["HITS", "T"]}, "a.fits --mask mask.fits"),
        (
            "a.fits",
            [SKY, MASK],
            {"column_names": ["T", "TMASK"]},
            "a.fits --mask a.fits --mask-column TMASK",
        ),
        (
            "m.fits",
            hp.ud_grade(MASK, 32, order_out="NEST"),
            {"nest": True},
            "sky.fits --mask m.fits",
        ),
        ("m.fits", 0.1 + 0.8 * MASK, {"coord": "G"}, "sky.fits --mask m.fits"),
        ("m.fits", 0.2 * MASK, {}, "sky.fits --mask m.fits --threshold 0"),
    ],
)
def test_every_form_gives_the_clean_files_answer(name, values, options, line):
    hp.write_map(name, values, **options)
    assert_same(run(line), skyreconnet.inpaint(SKY, SEEN, seed=0).samples[0])
    assert fits.getval("out.fits", "ORDERING", 1) == fits.getval(line.split()[0], "ORDERING", 1)


@pytest.mark.parametrize(
    "stated", [f"--cl camb.txt --noise {NOISE}", "--cl cl.fits --variance v.fits"]
)
def test_spectra_and_noise_are_brought_to_the_maps_unit(stated):
    hp.write_map("k.fits", SKY * 1e-6, column_units="K_CMB", coord="G")
    hp.write_map("v.fits", np.full(768, 1e-6), column_units="mK^2")
    hp.write_cl("cl.fits", CL * 1e-12)
    ell = np.arange(24)
    camb.results.save_cmb_power_array(
        "camb.txt", (CL * ell * (ell + 1) / 2 / np.pi).T, "TT EE BB TE"
    )
    found = run(f"k.fits --mask mask.fits --fill mean {stated}")
    assert_same(found * 1e6, skyreconnet.inpaint(SKY, SEEN, cl=CL, noise=NOISE).mean)
    header = fits.getheader("out.fits", 1)
    cards = [header[key] for key in ("TUNIT1", "COORDSYS", "METHOD", "FILL", "SPECTRUM")]
    assert cards == ["K_CMB", "G", "exact", "mean", stated.split()[1]]


def test_an_iau_file_keeps_its_convention_and_gets_samples_and_a_positive_scatter():
    flip, iau = np.array([[1], [1], [-1]]), {"extra_header": [("POLCCONV", "IAU")]}
    hp.write_map("iau.fits", IQU * flip, **iau)
    hp.write_map("pol.fits", [MASK * (IQU[1] < 8)] * 3, **iau)
    hp.write_cl("cl.fits", CL)
    run(
        f"iau.fits --mask mask.fits --pol-mask pol.fits --cl cl.fits --noise {NOISE} --samples 2 "
        "--std std.fits --std-samples 3"
    )
    options = {"pol_mask": MASK * (IQU[1] < 8), "cl": CL, "noise": NOISE}
    fill = skyreconnet.inpaint(IQU, SEEN, samples=2, seed=0, **options)
    for index, sample in enumerate(fill.samples):
        assert_same(hp.read_map("out.fits", None, hdu=index + 1), sample * flip)
    assert_same(hp.read_map("std.fits", None), fill.std(3))


def test_images_come_back_as_images():
    image = np.random.default_rng(1).normal(size=(20, 30)).cumsum(0).cumsum(1)
    image[5:9, 10:16] = np.nan
    np.save("image.npy", image)
    fits.writeto("image.fits", image, fits.Header({"BUNIT": "Jy", "CRVAL1": 12.5}))
    for suffix in ("npy", "fits"):
        main([f"image.{suffix}", "--out", f"filled.{suffix}", "--seed", "0"])
    assert np.isfinite(np.load("filled.npy")).all()
    np.testing.assert_array_equal(np.load("filled.npy"), fits.getdata("filled.fits"))
    assert fits.getval("filled.fits", "CRVAL1") == 12.5


def test_degrade_averages_a_finer_map_down_for_the_network():
    coarse = hp.read_map(EXAMPLE).astype(float)
    hp.write_map("fine.fits", hp.ud_grade(coarse, 128))
    found = run("fine.fits --method network --degrade --fill mean")
    assert_same(found, skyreconnet.inpaint(coarse, method="network", samples=0).mean)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sky.fits --mask equatorial.fits", "galactic frame"),
        ("sky.fits", "Nothing is hidden"),
        ("sky.fits --mask sky.fits", "between 0 and 1"),
        ("sky.fits --mask mask.fits --max-iterations 1", "did not converge"),
        ("sky.fits --mask mask.fits --std mask.fits", "replace one of the inputs"),
        ("sky.fits --mask mask.fits --std std.txt", "must end in"),
        ("sky.fits --mask mask.fits --fill mean --samples 2", "only one mean"),
        ("sky.fits --mask mask.fits --model mask.fits", "not a .keras model"),
    ],
)
def test_a_mistake_names_its_cause_and_leaves_nothing(line, message):
    hp.write_map("equatorial.fits", MASK, coord="C")
    before = set(Path().iterdir())
    with pytest.raises(ValueError, match=message):
        run(line)
    assert set(Path().iterdir()) == before


def test_an_output_is_not_replaced_unasked():
    Path("out.fits").write_text("mine")
    with pytest.raises(ValueError, match="--overwrite"):
        main(["sky.fits", "--mask", "mask.fits", "--out", "out.fits"])
    assert Path("out.fits").read_text() == "mine"


def test_a_second_run_on_one_output_is_refused_even_with_overwrite():
    with claim("out.fits", overwrite=False), pytest.raises(ValueError, match="Another job"):
        run("sky.fits --mask mask.fits")
    assert np.isfinite(run("sky.fits --mask mask.fits")).all()


def test_more_samples_than_the_disk_holds_are_refused_before_any_is_drawn(monkeypatch):
    monkeypatch.setattr("skyreconnet.inpainting.inpaint", None)
    with pytest.raises(ValueError, match=r"GB free.*--samples"):
        run(f"sky.fits --mask mask.fits --samples {10**12}")


def test_a_stated_convention_is_used_and_written():
    flip = np.array([[1], [1], [-1]])
    hp.write_map("iau.fits", IQU * flip)
    hp.write_cl("cl.fits", CL)
    found = run(
        f"iau.fits --mask mask.fits --convention iau --cl cl.fits --noise {NOISE} --fill mean"
    )
    assert_same(found * flip, skyreconnet.inpaint(IQU, SEEN, cl=CL, noise=NOISE, samples=0).mean)
    assert fits.getval("out.fits", "POLCCONV", 1) == "IAU"


@pytest.mark.filterwarnings("ignore:The seen sky is too small")
@pytest.mark.parametrize("nest", [False, True])
def test_a_small_partial_file_comes_back_partial_with_its_holes_filled(nest):
    sky = healpy_sky(32, toy_spectra(32)[0], np.random.default_rng(1))
    patch, hole = (hp.query_disc(32, [1, 0, 0], radius) for radius in (0.4, 0.04))
    listed = np.where(np.isin(np.arange(sky.size), np.setdiff1d(patch, hole)), sky, hp.UNSEEN)
    hp.write_map("part.fits", hp.reorder(listed, r2n=True) if nest else listed, nest, partial=True)
    found = run("part.fits --fill mean")
    assert fits.getval("out.fits", "NAXIS2", 1) < 1.1 * len(patch)
    assert np.std((found - sky)[hole]) < 0.5 * sky.std()
    np.testing.assert_array_equal(found[listed > -1e9], sky[listed > -1e9])


def test_what_is_left_out_is_named_with_the_commands_own_flags(capsys):
    hp.write_map("two.fits", [SKY, MASK], column_names=["TEMPERATURE", "N_OBS"])
    run("two.fits --mask mask.fits")
    assert "Note: two.fits: took TEMPERATURE, and left out N_OBS." in capsys.readouterr().out
    hp.write_map("galactic.fits", [MASK, MASK], column_names=["GAL020", "GAL099"])
    with pytest.raises(ValueError, match=r"GAL020, GAL099.*--mask-column"):
        run("sky.fits --mask galactic.fits")
