"""Maps with what real ones have. The contaminants are made here, without the package's code."""

import numpy as np
import pytest
from pixell import enmap

import resunet_cmb
from pipelines.pictures import draw_fields
from resunet_cmb.common.directional import Pattern, Stripes
from resunet_cmb.common.geometry import ARCMIN, Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.notices import Note
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import pure_modes
from resunet_cmb.estimators.quadratic.forecasts import forecast
from resunet_cmb.survey.pseudo_power import Correlations, PseudoPower
from tests.helpers import GRID, band_means, correlation, mean_power, relative_difference

BOX, SIDE = Flat((192, 192)), 128


def dust_power(ell, d80):
    ell = np.maximum(ell, 10)
    return d80 * 2 * np.pi / ell**2 * (ell / 80) ** -0.42


def gaussian_field(power, seed, box=BOX):
    """Q + iU with `power` in E and in B."""
    white = np.random.default_rng(seed).normal(size=(2, *box.shape))
    return np.fft.ifft2(np.fft.fft2(white[0] + 1j * white[1]) * power**0.5 / box.step)


def skies(count, change=lambda sky, seed: sky, box=BOX, side=SIDE, noise=1.0, **options):
    """Q and U, cut from periodic skies after `change`."""
    drawn = (
        resunet_cmb.simulate(noise, 1.4, seed=seed, shape=box.shape, periodic=True, **options)
        for seed in range(count)
    )
    maps = np.array([change(sky.q + 1j * sky.u, seed) for seed, sky in enumerate(drawn)])
    return maps.real[:, :side, :side].squeeze(), maps.imag[:, :side, :side].squeeze()


def dusty(d80, box=BOX):
    return lambda sky, seed: sky + gaussian_field(dust_power(box.ell, d80), seed, box)


def scanned(sky, seed):
    lx = Flat(sky.shape).wavevector[1]
    return np.fft.ifft2(np.fft.fft2(sky) * (abs(lx) > 120))


def lensing_amplitude(all_bands):
    def of(bands):
        used = (bands.field == "kappa") & (bands.l_max <= 2000)
        weights = (bands.fiducial / bands.sigma)[used] ** 2
        return np.average((bands.cl / bands.fiducial)[used], weights=weights)

    return np.mean([of(bands) for bands in all_bands])


@pytest.mark.parametrize("periodic", [False, True])
def test_expected_pseudo_power_is_the_mean_of_gaussian_skies(periodic):
    seen = np.ones((96, 96))
    seen[30:40, 50:70] = 0
    patch = Patch(Experiment.of(0.0), Flat(seen.shape), periodic, seen)
    power, box = PseudoPower(patch), patch.grid if periodic else Flat((288, 288))
    ee, bb = (lambda ell, cl=cl: np.interp(ell, ELL, cl) * (ell > 0) for cl in lensed_spectra())
    measured = []
    for seed in range(150):
        e, b = np.fft.fft2(np.random.default_rng(seed).normal(size=(2, *box.shape))) / box.step
        sky = np.fft.ifft2((e * ee(box.ell) ** 0.5 + 1j * b * bb(box.ell) ** 0.5) * box.spin)
        modes = pure_modes(patch)(np.stack([sky.real, sky.imag], -1)[:96, :96])
        measured.append(power.in_bands(power.measure(modes)))
    ell = power.plane.ell[power.plane.half]
    expected = power.in_bands(power.expect(Correlations.of(ee(ell), bb(ell), power.plane)))
    error = np.std(measured, axis=0) / 150**0.5
    assert np.all(abs(np.mean(measured, axis=0) - expected) < 4 * error + 0.03 * expected)


def lensed_spectra():
    return Spectra.of().ee_lensed, Spectra.of().bb_lensed


@pytest.mark.filterwarnings("error")
def test_a_map_that_is_as_stated_is_left_so():
    for q, u in zip(*skies(20), strict=True):
        (found,) = resunet_cmb.quadratic_estimate(q, u, 1.0).descriptions
        assert (found.excess, found.efficiency, found.noise_factor) == (0, 1, 1)


def test_a_map_too_small_to_describe_itself_is_taken_as_stated(tmp_path):
    sky = resunet_cmb.simulate(1.0, shape=24)
    maps = resunet_cmb.quadratic_estimate(sky.q, sky.u, 1.0)
    assert maps.descriptions[0].excess == 0
    draw_fields(tmp_path / "small.png", maps.as_sky_map(), "", maps.descriptions)
    with pytest.raises(ValueError, match="too small to show its own noise"):
        resunet_cmb.quadratic_estimate(sky.q, sky.u, beam=1.4)


def test_dust_and_efficiency_are_measured_and_more_lensing_is_not_taken_for_them():
    with pytest.warns(Note, match="foregrounds or 1/f noise.*times the model's E"):
        maps = resunet_cmb.quadratic_estimate(*skies(4, lambda s, n: dusty(0.3)(0.9 * s, n)), 1.0)
    (found,) = maps.descriptions
    assert found.excess == pytest.approx(dust_power(500, 0.3), rel=0.3)
    assert found.efficiency == pytest.approx(0.9, abs=0.02)
    patch = Patch(Experiment.of(1.0))
    more = [patch.simulate(Spectra.of(), 0, n, scale={"kappa": 1.1, "alpha": 2}) for n in range(4)]
    q, u = np.array([sky[:2] for sky in more]).swapaxes(0, 1)
    assert resunet_cmb.quadratic_estimate(q, u, 1.0).descriptions[0].excess == 0


@pytest.mark.parametrize("sigma", [0, 0.4])
def test_patchy_dust_is_told_from_gaussian_dust(sigma):
    box = Flat((320, 320))  # on four maps of 25 deg², σ = 0.4 is only just evident

    def change(sky, seed):
        blurred = gaussian_field(np.exp(-((box.ell / 100) ** 2)), 50 + seed, box).real
        dust = gaussian_field(dust_power(box.ell, 0.3) * (box.ell > 100), seed, box)
        return sky + dust * np.exp(sigma * blurred / blurred.std() - sigma**2)

    (found,) = resunet_cmb.quadratic_estimate(*skies(4, change, box, 256), 1.0).descriptions
    assert found.patchiness == pytest.approx(sigma, abs=0.11 * bool(sigma))


@pytest.mark.parametrize("noise", [0.5, 8.0, 25.0])
def test_noise_is_measured_if_it_is_left_out(noise):
    with pytest.warns(Note, match="The map shows a noise of"):
        maps = resunet_cmb.quadratic_estimate(*skies(1, dusty(0.1), noise=noise), beam=1.4)
    assert maps.noise == pytest.approx(noise, rel=0.06)


def test_lensing_keeps_its_amplitude_on_maps_that_are_not_clean():
    def amplitude(change=lambda sky, seed: sky, **options):
        maps = resunet_cmb.reconstruct(*skies(12, change), 1.0, **options)
        return lensing_amplitude(maps.spectra(simulations=33))

    clean = amplitude()
    knee = 2 * ARCMIN**2 * (700 / np.maximum(BOX.ell, 20)) ** 2
    assert amplitude(dusty(0.1)) == pytest.approx(clean, abs=0.05)
    assert amplitude(lambda s, n: s + gaussian_field(knee, n)) == pytest.approx(clean, abs=0.04)
    assert amplitude(lambda sky, seed: 0.96 * sky) == pytest.approx(clean, abs=0.03)
    assert amplitude(scanned, stripes=(120, 0)) == pytest.approx(clean, abs=0.06)


def test_a_scan_filter_must_be_stated():
    q, u = skies(1, scanned, Flat((256, 256)), 192)
    with pytest.raises(ValueError, match=r"depends on direction.* at 90° .*`stripes`"):
        resunet_cmb.quadratic_estimate(q, u, 1.0)
    with pytest.raises(ValueError, match="depends on direction"):
        resunet_cmb.quadratic_estimate(q, u, 1.0, stripes=(0, 120))
    for options in ({}, {"lmax": 3000}):  # whole, and on a tile
        maps = resunet_cmb.quadratic_estimate(q, u, 1.0, stripes=(120, 0), **options)
        assert maps.descriptions[0].efficiency == 1


@pytest.mark.parametrize("angle", [0.0, 0.4])
def test_stripes_remove_their_area_of_the_fourier_plane(angle):
    grid = Flat((100, 140))
    lost = 1 - Stripes(90, 0, angle).kept(grid)[grid.ell < 3000] ** 2
    assert lost.mean() == pytest.approx(2 * 90 * 6000 / (np.pi * 3000**2), rel=0.02)


def test_a_table_of_stripes_is_the_same_filter_on_a_turned_grid():
    pixels, grid, step = Flat((900, 1200), 2.0), Flat((100, 140)), 2.0 * ARCMIN
    pattern = Pattern.of(abs(pixels.wavevector[1]) > 90, (step, step), is_filter=True)
    cosine, sine = step * np.cos(0.4), step * np.sin(0.4)
    steps = (cosine, -sine), (sine, cosine)
    table, cut = pattern.along(steps).amplitude(grid), Stripes(90, 0).along(steps).kept(grid)
    used = (grid.ell > 150) & (grid.ell < 3000)
    assert abs(table**2 - cut**2)[used].max() < 0.25
    assert np.mean(1 - table[used] ** 2) == pytest.approx(np.mean(1 - cut[used] ** 2), rel=0.05)


def elliptical_beam(grid):
    ly, lx = grid.wavevector
    return np.exp(-(((lx + ly) / 4500) ** 2))


def striped_noise(grid):
    """Ten times the power of 1 µK-arcmin, near one slanted line of the Fourier plane."""
    ly, lx = grid.wavevector
    return 2 * ARCMIN**2 * (1 + 9 * np.exp(-(((lx + 0.5 * ly) / 300) ** 2)))


def observed_through(transfer, noise):
    return lambda sky, seed: (
        np.fft.ifft2(np.fft.fft2(sky) * transfer) + gaussian_field(noise, 100 + seed)
    )


def test_lensing_keeps_its_amplitude_through_any_filter_and_noise_that_are_stated():
    def amplitude(transfer=1, noise=2 * ARCMIN**2, **options):
        q, u = skies(12, observed_through(transfer, noise), noise=0.0)
        maps = resunet_cmb.reconstruct(q, u, beam=1.4, **options)
        assert maps.descriptions[0].efficiency == 1
        return lensing_amplitude(maps.spectra(simulations=33))

    clean = amplitude()
    beam = amplitude(elliptical_beam(BOX), transfer_2d=elliptical_beam(GRID))
    assert beam == pytest.approx(clean, abs=0.05)
    stripes = amplitude(noise=striped_noise(BOX), noise_2d=striped_noise(GRID))
    assert stripes == pytest.approx(clean, abs=0.06)


@pytest.mark.parametrize("noise_too", [False, True])
def test_the_map_shows_whether_a_filter_took_its_noise_too(noise_too, recwarn):
    kept = abs(BOX.wavevector[1]) > 200
    q, u = skies(1, observed_through(kept, 2 * ARCMIN**2 * kept**noise_too), noise=0.0)
    resunet_cmb.quadratic_estimate(q, u, 1.0, transfer_2d=abs(GRID.wavevector[1]) > 200)
    assert any("noise depends on direction" in str(w.message) for w in recwarn) == noise_too


@pytest.mark.parametrize("pixel", [2.34375, 2.345])  # whole, and on a tile
def test_a_table_follows_the_axes_of_a_mirrored_image(pixel):
    q, u = skies(1, observed_through(1, striped_noise(BOX)), noise=0.0)
    wcs = enmap.geometry((0, 0), pixel * ARCMIN, q.shape, proj="tan")[1]
    image = enmap.enmap(-np.array([q, u])[..., ::-1], wcs)
    options = {"beam": 1.4} | ({"lmax": 4000} if pixel != 2.34375 else {})
    mirrored = np.roll(striped_noise(GRID)[:, ::-1], 1, axis=1)
    maps = resunet_cmb.quadratic_estimate(image, noise_2d=mirrored, **options)
    assert maps.descriptions[0].noise_factor == 1
    for wrong in ({"noise_2d": striped_noise(GRID)}, {}):
        cause = r"depends on direction.*B power.*`noise_2d`"
        with pytest.warns(Note, match=cause):
            maps = resunet_cmb.quadratic_estimate(image, **wrong, **options)
        with pytest.raises(ValueError, match=f"No spectra.*{cause}"):
            maps.spectra()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.ones((128, 65)), "one array of the map's shape"),
        (-np.ones((128, 128)), "0 or more"),
        (np.ones((128, 128), complex), "real numbers"),
    ],
)
def test_a_table_of_modes_must_fit_the_map(table, message):
    with pytest.raises(ValueError, match=message):
        resunet_cmb.quadratic_estimate(*skies(1), 1.0, transfer_2d=table)


def test_the_longest_modes_of_a_large_map_do_not_spoil_the_rest():
    def error(side, count):
        sky = resunet_cmb.simulate(0.2, shape=side, count=count)
        kappa = resunet_cmb.reconstruct(sky.q, sky.u, 0.2).kappa
        return (kappa - sky.kappa)[:, 20:-20, 20:-20].std()

    assert error(448, 2) < 1.03 * error(128, 8)


def test_small_holes_cost_the_quadratic_estimator_next_to_nothing():
    sky, seen = resunet_cmb.simulate(1.0, count=6, rotation=0.03), np.ones(GRID.shape, bool)
    for y, x in np.random.default_rng(0).uniform(8, 120, (25, 2)):
        seen &= np.hypot(*(np.indices(GRID.shape) - [[[y]], [[x]]])) > 2
    whole, holed = (resunet_cmb.quadratic_estimate(sky.q, sky.u, 1.0, mask=m) for m in (None, seen))
    assert np.array_equal(holed.window, whole.window * seen)
    for name in ("alpha", "kappa"):
        assert relative_difference(getattr(holed, name), getattr(whole, name) * seen) < 0.3


def test_a_batch_whose_maps_differ_gets_no_spectra():
    q, u = skies(6, lambda sky, seed: dusty(1.0 if seed == 5 else 0.0)(sky, seed))
    with pytest.raises(ValueError, match=r"No spectra: .*of the batch"):
        resunet_cmb.reconstruct(q, u, 1.0).spectra(simulations=14)


def test_one_dusty_tile_is_left_out():
    box = Flat((128, 1300))
    sky = resunet_cmb.simulate(1.0, seed=1, shape=box.shape)
    dust = gaussian_field(dust_power(box.ell, 100), 0, box) * np.clip(
        2 - np.arange(1300) / 100, 0, 1
    )
    with pytest.warns(Note, match="Left out 1 of 4 tiles"):
        maps = resunet_cmb.quadratic_estimate(sky.q + dust.real, sky.u + dust.imag, 1.0)
    assert not maps.window[:, :250].any()
    assert maps.window[30:-30, 400:-30].min() > 0.9


def test_a_map_that_is_mostly_dust_is_refused_as_no_cmb():
    with pytest.raises(ValueError, match="no map of the CMB"):
        resunet_cmb.quadratic_estimate(*skies(1, dusty(1000)), 1.0)


def test_zeros_are_gaps():
    q, u = skies(1)
    outside = np.hypot(*np.indices(q.shape) - 64) > 60
    with pytest.warns(Note, match="exactly 0"):
        zeros = resunet_cmb.quadratic_estimate(q * ~outside, u * ~outside, 1.0)
    gaps = resunet_cmb.quadratic_estimate(np.where(outside, np.nan, q), u, 1.0)
    assert np.array_equal(zeros.kappa, gaps.kappa)
    assert not zeros.window[outside].any()


def test_the_quadratic_estimator_takes_out_a_uniform_rotation():
    plain = resunet_cmb.quadratic_estimate(*skies(1), 1.0)
    turned = resunet_cmb.quadratic_estimate(*skies(1, lambda s, n: s * np.exp(2j * 0.035)), 1.0)
    assert turned.rotation - plain.rotation == pytest.approx(0.035, abs=1e-4)
    assert relative_difference(turned.alpha - 0.035 * turned.window, plain.alpha) < 0.05
    assert relative_difference(turned.kappa, plain.kappa) < 1e-3


@pytest.mark.parametrize("step", [2, 3, 5])
def test_coarse_pixels_give_what_fine_ones_give_from_the_same_modes(step):
    sky, lmax = resunet_cmb.simulate(1.0, seed=3, shape=240, periodic=True), Flat().nyquist / step
    kept = Flat((240, 240)).ell < lmax
    q, u = (np.fft.ifft2(np.fft.fft2(maps) * kept).real for maps in sky[:2])
    fine = resunet_cmb.quadratic_estimate(q, u, 1.0, lmax=lmax).kappa[::step, ::step]
    coarse = resunet_cmb.quadratic_estimate(
        q[::step, ::step], u[::step, ::step], 1.0, pixel=2.34375 * step
    ).kappa
    inner = np.s_[8:-8, 8:-8]
    assert correlation(fine[inner], coarse[inner]) > 0.9
    assert coarse[inner].std() == pytest.approx(fine[inner].std(), rel=0.1)


def test_what_coarse_pixels_alias_is_not_blamed_on_the_noise():
    sky = resunet_cmb.simulate(1.0, seed=3, shape=240)
    with pytest.warns(Note, match="as from aliasing"):
        maps = resunet_cmb.quadratic_estimate(
            sky.q[::3, ::3], sky.u[::3, ::3], 1.0, pixel=3 * 2.34375
        )
    shorter = Spectra.of().ee_lensed * (Flat().nyquist / 3 < ELL) * ELL / (2 * np.pi)
    assert maps.descriptions[0].aliasing == pytest.approx(
        shorter.sum() * (3 * Flat().step) ** 2 / 2, rel=0.6
    )


def test_a_filtered_map_stays_periodic_or_says_why_not():
    sky = resunet_cmb.simulate(1.0, periodic=True)
    assert (
        resunet_cmb.quadratic_estimate(sky.q, sky.u, 1.0, periodic=True, lmin=300).window.min() == 1
    )
    with pytest.warns(Note, match="Treated the map as cut"):
        resunet_cmb.quadratic_estimate(
            sky.q, sky.u, 1.0, periodic=True, lmin=300, mask=np.indices(sky.q.shape)[0] > 9
        )


def test_the_quadratic_estimators_noise_on_cut_patches_is_near_its_forecast():
    sky, edges = resunet_cmb.simulate(20.0, 5.0, count=60), (250, 1500)
    maps = resunet_cmb.quadratic_estimate(sky.q, sky.u, 20.0, 5.0)
    window = maps.window * GRID.paper_taper()
    for name, expected in forecast(Experiment.of(20.0, 5.0)).plain.items():
        error = (getattr(maps, name) - getattr(sky, name) * maps.window) * GRID.paper_taper()
        ratio = mean_power(error, edges) / np.mean(window**2) / band_means(expected, edges)
        assert name == "tau" or 0.8 < ratio < 1.3
