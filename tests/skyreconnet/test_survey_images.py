"""Images on the sky, which are filled hole by hole. The skies are pixell's, on the sphere."""

from functools import cache
from itertools import permutations

import numpy as np
import pytest
from astropy.io import fits
from pixell import curvedsky, enmap, utils

from pipelines.inpaint import main
from resunet_cmb.common.io.maps import read_sky
from resunet_cmb.common.notices import Note
from skyreconnet import inpaint
from skyreconnet.local import evidence
from skyreconnet.local.cells import Cells
from skyreconnet.local.depth import Depth
from skyreconnet.local.torus import ImageSpectra, Torus

LMAX, PIXEL, NOISE = 1500, 4.0, 0.3
ELL = np.arange(LMAX + 1)
CL = np.outer(
    [1, 0.1, 0.002, 0.12], (ELL > 1) * 1e4 * np.exp(-((ELL / 600) ** 2)) / (ELL + 50) ** 2
)
PER_FIELD = np.array([1, 2, 2])[:, None, None]


def matrix(rows):
    tt, ee, bb, te = rows
    return np.array([[tt, te, 0 * tt], [te, ee, 0 * tt], [0 * tt, 0 * tt, bb]])


@cache
def clean_sky(projection="car"):
    """At declination -55°, where a CAR pixel is far from square."""
    middle, side = np.radians([-55, 30]), PIXEL * utils.arcmin
    if projection == "car":
        shape, wcs = enmap.fullsky_geometry(res=side)
        y = int(enmap.sky2pix(shape, wcs, middle)[0])
        geometry = enmap.slice_geometry(shape, wcs, np.s_[y - 80 : y + 80, :240])
    else:
        geometry = enmap.geometry(middle, side, (150, 150), proj="tan")
        geometry[1].wcs.pc = [[0.8, 0.6], [-0.6, 0.8]]
    alm = curvedsky.rand_alm(matrix(CL), seed=1)
    return curvedsky.alm2map(alm, enmap.zeros((3, *geometry[0]), geometry[1]), spin=[0, 2])


def observed(projection="car", pattern=1.0, fields=3):
    """The noisy sky, and the inverse variance of its T."""
    sky = clean_sky(projection)
    stretch = np.cos(sky.posaxes()[0])[:, None] if projection == "car" else 1
    variance = NOISE**2 * pattern / stretch * np.ones(sky.shape[1:])
    noise = np.random.default_rng(2).standard_normal(sky.shape) * np.sqrt(variance * PER_FIELD)
    return (sky + noise)[slice(3) if fields == 3 else 0], enmap.ndmap(1 / variance, sky.wcs)


def holes(shape, radius=4, spacing=36):
    y, x = np.indices(shape[-2:]) % spacing - spacing // 2
    return np.hypot(y, x) > radius


def rms(maps, where):
    return np.sqrt(np.mean(np.asarray(maps)[..., where] ** 2, axis=-1))


def test_the_covariance_of_cells_is_the_mean_over_their_pixels():
    signal = Torus(ImageSpectra(matrix(CL), ELL), (32, 32), (1e-3, 2e-4, 0, -7e-4), 4)
    impulse = np.zeros((3, 32, 32))
    impulse[1, 8:16, 16:24] = 1 / 64
    expected = signal.apply(impulse)[:, 2:4, 6:8].mean(axis=(1, 2))
    small = Cells(slice(0, 3), 1, np.array([[2], [6]]))
    large = Cells(slice(1, 2), 3, np.array([[8], [16]]))
    for first, second in permutations([small, large]):
        found = np.empty((first.size, second.size))
        signal.between(first, second, found)
        np.testing.assert_allclose(found.ravel(), expected)


def test_draws_have_the_covariance_that_is_applied():
    signal = Torus(ImageSpectra(matrix(CL), ELL), (8, 8), (6e-3, 1e-3, 0, -5e-3), 1)
    rng = np.random.default_rng(0)
    draws = np.array([signal.draw(rng, (6, 5))[1:].ravel() for _ in range(4000)])
    impulses = np.eye(60).reshape(60, 2, 6, 5)
    expected = np.array([signal.apply(one, first=1)[1:].ravel() for one in impulses])
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.08 * expected.max())


def test_a_matched_filter_undoes_the_covariance():
    signal = Torus(ImageSpectra(matrix(CL), ELL), (32, 32), (1e-3, 2e-4, 0, -7e-4), 1)
    pattern = 1.0 * ~holes((32, 32))
    for weights, unit in zip(signal.matched_filters(pattern, 0.3), np.eye(2), strict=True):
        found = signal.apply(weights, first=1)[1:] + 0.3 * weights
        np.testing.assert_allclose(found, 0.3 * unit[:, None, None] * pattern, atol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("projection", "stated"), [("car", True), ("car", False), ("tan", True)])
def test_i_q_u_are_filled_within_their_stated_error(projection, stated):
    sky, ivar = observed(projection)
    seen = holes(sky.shape, spacing=28)
    fill = inpaint(sky, seen, seed=0, **{"cl": CL, "ivar": ivar} if stated else {})
    assert fill.mean.wcs.wcs.compare(sky.wcs.wcs)
    assert fill.samples.shape == (1, *sky.shape)
    assert np.array_equal(fill.samples[0][:, seen], sky[:, seen])
    error = rms(fill.mean - sky, ~seen)
    np.testing.assert_allclose(rms(fill.std(16), ~seen), error, rtol=0.2)
    diffusive = inpaint(sky, seen, method="diffusive").mean
    assert np.all(error < 0.6 * rms(diffusive - sky, ~seen))


@pytest.mark.parametrize("unit", [1e-20, 1e12])
def test_a_noisy_map_has_the_same_fill_in_any_unit_and_so_in_either_precision(unit, monkeypatch):
    sky = observed(pattern=100.0)[0][:, :80, :120]
    seen, chosen, choose = holes(sky.shape), [], evidence._precision
    monkeypatch.setattr(evidence, "_precision", lambda *v: chosen.append(choose(*v)) or chosen[-1])
    single = inpaint(sky, seen, cl=CL, samples=0).mean
    double = inpaint(sky * unit, seen, cl=CL * unit**2, samples=0).mean / unit
    assert (chosen[0], chosen[-1]) == (np.float32, np.float64)
    assert np.all(rms(single - double, ~seen) < 0.005 * rms(double - sky, ~seen))


def test_a_sample_leaks_no_e_into_b():
    sky, _ = observed()
    seen = holes(sky.shape)

    def b_power(maps):
        alm = curvedsky.map2alm(enmap.apod(maps, 40), lmax=LMAX, spin=[0, 2], niter=0)
        return curvedsky.alm2cl(alm[2])[300:800].sum()

    assert b_power(inpaint(sky, seen, seed=0).samples[0]) == pytest.approx(b_power(sky), rel=0.06)
    assert b_power(sky * seen) > 1.5 * b_power(sky)


def test_crowded_holes_build_on_each_other_and_their_samples_get_a_warning():
    sky, ivar = (maps[..., :64, :64] for maps in observed())
    seen, options = holes(sky.shape, 8, 32), {"cl": CL, "ivar": ivar, "convention": "COSMO"}
    with pytest.warns(UserWarning, match="Holes hide 19% of Q and U"):
        inpaint(sky, seen, **options)
    together = inpaint(sky, seen, samples=0, **options).mean
    changes = []
    for one in (np.s_[y : y + 32, x : x + 32] for y in (0, 32) for x in (0, 32)):
        others_seen = np.ones_like(seen)
        others_seen[one] = seen[one]
        again = inpaint(together, others_seen, samples=0, **options).mean
        changes.append(rms(again - together, ~others_seen) / rms(together - sky, ~seen))
    assert np.min(changes, axis=0) == pytest.approx(0, abs=1e-3)  # the last one saw all the rest


@pytest.mark.parametrize("given", ["nothing", "ivar", "ivar with holes"])
def test_deep_and_shallow_holes_get_their_own_noise(given):
    shallow = np.indices((160, 240))[1] >= 180
    sky, ivar = observed(pattern=np.where(shallow, 100, 1), fields=1)
    seen = holes(sky.shape, 6)
    options = {"nothing": {}, "ivar": {"ivar": ivar}, "ivar with holes": {"ivar": ivar * seen}}
    samples = inpaint(sky, seen, seed=0, samples=4, **options[given]).samples
    fine = [np.diff(np.diff(np.array(maps), 2, -2), 2, -1) for maps in (samples, sky)]
    inner = ~holes(sky.shape, 4)[1:-1, 1:-1]
    for part in (shallow[1:-1, 1:-1], ~shallow[1:-1, 1:-1]):
        found, true = (rms(maps, inner & part) for maps in fine)
        assert found.mean() == pytest.approx(true, rel=0.15)


def test_measured_noise_stays_on_its_own_side_of_a_step():
    y, x = np.indices((160, 240))
    across = (x + y / 2 - 170) / np.hypot(1, 1 / 2)
    sky, ivar = observed(pattern=np.where(across > 0, 100, 1), fields=1)
    found = Depth(read_sky(sky), None).variance(np.s_[0:160, 0:240])[0] * np.array(ivar)
    for near in ((across > -12) & (across < -4), (across > 4) & (across < 12)):
        assert np.sqrt(found[near].mean()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("padding", [0.0, np.nan])
def test_the_outside_of_the_footprint_is_left_alone_unless_asked(padding):
    sky, _ = observed(fields=1)
    seen, outside = holes(sky.shape), np.indices(sky.shape)[1] > 205
    padded = enmap.ndmap(np.where(outside, padding, sky), sky.wcs)
    with pytest.warns(Note, match="outside the footprint"):
        fill = inpaint(padded, seen, seed=0)
    np.testing.assert_array_equal(fill.samples[0][outside], padded[outside])
    assert np.array_equal(fill.filled, ~seen & ~outside)
    assert rms(fill.mean - sky, fill.filled) < 1.1 * rms(inpaint(sky, seen).mean - sky, fill.filled)
    whole = inpaint(padded, seen, seed=0, fill_outside=True).samples[0]
    assert np.diff(whole[:, 206:], axis=0).std() == pytest.approx(
        np.diff(sky, axis=0).std(), rel=0.15
    )


@pytest.mark.parametrize("gaps", ["a row", "corners", "scattered"])
def test_gaps_at_the_edges_of_an_image_of_any_size_are_filled(gaps):
    sky = observed(fields=1)[0][:75, :101]
    y, x = np.indices(sky.shape)
    seen = {
        "a row": y != 40,
        "corners": (abs(y - 37) < 33) | (abs(x - 50) < 46),
        "scattered": np.random.default_rng(0).random(sky.shape) > 0.3,
    }[gaps]
    fill = inpaint(sky, seen, samples=0)
    assert np.array_equal(fill.filled, ~seen)
    assert rms(fill.mean - sky, ~seen) < rms(
        inpaint(sky, seen, method="diffusive").mean - sky, ~seen
    )


def test_zero_counts_are_data():
    counts = np.random.default_rng(0).poisson(0.3, (60, 60))
    fill = inpaint(enmap.ndmap(counts, clean_sky().wcs), holes(counts.shape), samples=0)
    assert np.array_equal(fill.seen, holes(counts.shape))


def test_t_and_polarization_may_have_their_own_masks():
    sky, ivar = observed()
    of_t, of_p = holes(sky.shape, 2, 72), holes(sky.shape, 5, 72)
    mean = inpaint(sky, of_t, pol_mask=of_p, cl=CL, ivar=ivar, samples=0).mean
    assert np.array_equal(mean[0][of_t], sky[0][of_t])
    alone = inpaint(sky[0], of_t, cl=CL, ivar=ivar, samples=0).mean
    assert rms(mean[0] - sky[0], ~of_t) < 1.05 * rms(alone - sky[0], ~of_t)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ([[[1]], [[1]], [[-1]]], {}, "other sign of U"),
        (1, {"cl": 9 * CL}, "Check the units"),
        (1e-6, {"noise": NOISE}, "Check its unit"),
    ],
)
def test_a_map_that_is_not_as_stated_is_refused(change, options, message):
    sky, _ = observed()
    with pytest.raises(ValueError, match=message):
        inpaint(sky * change, holes(sky.shape), **options)


def test_the_command_fills_a_cube_with_a_fresh_seed_that_it_records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sky, ivar = observed()
    seen = holes(sky.shape, spacing=72)
    for name, maps in (("sky", sky), ("ivar", ivar), ("mask", enmap.ndmap(1.0 * seen, sky.wcs))):
        enmap.write_map(f"{name}.fits", maps)
    for name in "ab":
        main(f"sky.fits --mask mask.fits --ivar ivar.fits --out {name}.fits".split())
    assert not np.array_equal(fits.getdata("a.fits"), fits.getdata("b.fits"))
    again = inpaint(sky, seen, ivar=ivar, seed=int(fits.getval("a.fits", "SEED")))
    np.testing.assert_allclose(enmap.read_map("a.fits"), again.samples[0], atol=1e-3)
