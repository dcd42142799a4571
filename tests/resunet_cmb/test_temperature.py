import math

import numpy as np
import pytest
from astropy.io import fits

from pipelines import reconstruct as reconstruct_command
from pipelines import simulate as simulate_command
from resunet_cmb import quadratic_estimate, reconstruct, shipped_model, simulate
from resunet_cmb.common.geometry import PAPER_PIXEL, Flat, filter_maps, qu_to_eb
from resunet_cmb.common.instrument import Experiment, gaussian_beam
from resunet_cmb.common.io.datasets import open_dataset
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.temperature.theory import temperature_theory
from resunet_cmb.simulation import make_simulator

GRID, SPECTRA = Flat(), Spectra.of()
ACT = {"noise": 10.0, "beam": 1.4}
EDGES = (250, 500, 1000, 1500)


@pytest.fixture(scope="module")
def skies():
    return simulate(**ACT, seed=17, count=24, temperature=True)


def power(first, second, edges=EDGES):
    """Of maps under the paper's taper, in bands, and averaged over a batch."""
    taper = GRID.paper_taper()
    modes = GRID.cross_power(*np.fft.fft2(np.array([first, second]) * taper))
    return GRID.band_mean(modes.reshape(-1, *GRID.shape).mean(0), edges) / np.mean(taper**2)


def kappa_of(sky, number=0, **options):
    options = {"t": sky.t[number]} | ACT | options
    return quadratic_estimate(sky.q[number], sky.u[number], **options).kappa


def test_temperature_leaves_the_other_maps_as_they_were(skies):
    plain = simulate(**ACT, seed=17, count=2)
    for name in plain._fields:
        np.testing.assert_array_equal(getattr(plain, name), getattr(skies, name)[:2])


def test_simulated_temperature_has_cambs_lensed_spectra():
    sky = simulate(**ACT, seed=3, count=40, periodic=True, temperature=True)
    t, e = np.fft.fft2([sky.t, qu_to_eb(sky.q, sky.u, GRID)[0]])
    beam = gaussian_beam(GRID.ell, 1.4) ** 2
    noise = Experiment(**ACT, is_scalar=True).noise_power(GRID.ell)
    for other, expected, edges, tolerance in (
        (t, GRID.on_modes(SPECTRA.tt_lensed) * beam + noise, (500, 1200, 2000, 2600, 3200), 0.03),
        (e, GRID.on_modes(SPECTRA.te_lensed) * beam, (680, 830), 0.1),
    ):
        found = GRID.band_mean(GRID.cross_power(t, other).mean(0), edges)
        np.testing.assert_allclose(found, GRID.band_mean(expected, edges), rtol=tolerance)


def test_without_polarization_the_forecast_is_symlenss_tt():
    import symlens
    from pixell import enmap

    shape, wcs = enmap.geometry(
        pos=(0, 0), shape=(256, 256), res=math.radians(1.6 / 60), proj="plain"
    )
    ell, of_t = np.array(enmap.modlmap(shape, wcs)), Experiment(**ACT, is_scalar=True)
    tt = np.interp(ell, ELL, SPECTRA.tt_lensed)
    spectra = {"uC_T_T": tt, "tC_T_T": tt + of_t.deconvolved_noise(ell)}
    used = (ell > 130) & (ell < 3000)
    theirs = symlens.N_l_optimal(shape, wcs, spectra, "hu_ok", "TT", xmask=used, ymask=used)
    theory = temperature_theory(Experiment(1e5, 1.4), of_t, SPECTRA, PAPER_PIXEL, 3000.0)
    ratio = np.array(theirs) / theory.inverse("unhardened", ell)
    for low, high in ((200, 500), (500, 1000), (1000, 2000)):
        assert ratio[(low < ell) & (ell < high)].mean() == pytest.approx(1, abs=0.03)


def test_the_quadratic_estimate_stays_normalised_and_is_as_quiet_as_forecast(skies):
    alone, both = (
        quadratic_estimate(skies.q, skies.u, **ACT, with_ee=True, t=t) for t in (None, skies.t)
    )
    truth = skies.kappa * both.window
    response = power(both.kappa, truth, (100, 1000)) / power(truth, truth, (100, 1000))
    assert response == pytest.approx(1, abs=0.12)
    noise = power(both.kappa - truth, both.kappa - truth)
    # LensIt's forecasts for TT, TE, TB, EE and EB together.
    np.testing.assert_allclose(noise / [7.09e-8, 9.05e-8, 1.15e-7], 1.08, atol=0.1)
    assert np.all(power(both.alpha, both.alpha) < power(alone.alpha, alone.alpha))


def test_the_network_gains_in_every_band(skies):
    def correlation(t):
        kappa, edges = reconstruct(skies.q, skies.u, **ACT, t=t).kappa, (50, 250, 500, 1000)
        own = power(kappa, kappa, edges) * power(skies.kappa, skies.kappa, edges)
        return power(kappa, skies.kappa, edges) / np.sqrt(own)

    assert np.all(correlation(skies.t) > 1.1 * correlation(None))


def test_the_networks_alpha_is_no_noisier_once_it_is_unbiased(skies):
    def noise(t):
        job = reconstruct(skies.q[:8], skies.u[:8], **ACT, t=t)._job
        patch = job.mosaic.central.patch
        gains = job.estimator.rough_gains(patch)
        found = job.estimator.batch((skies.qu if t is None else skies.observed)[:8], patch)
        return np.var([one.times(gains, PAPER_PIXEL).on_patch()["alpha"] for one in found])

    assert noise(skies.t[:8]) < noise(None)


def test_the_maps_behind_the_checks_are_white_noise(skies):
    job = reconstruct(skies.q[0], skies.u[0], **ACT, t=skies.t[0])._job
    checks = job.estimator(skies.observed[0], job.mosaic.central.patch).checks
    for maps in checks.values():
        np.testing.assert_allclose(power(maps, maps, (100, 700, 1500)), 1, atol=0.5)
        assert abs(maps).max() < 10 / GRID.step


def test_a_point_source_imitates_little_lensing(skies):
    """Its mean effect is what is even in its sign. Unhardened, that has 2e-12 sr² at L = 400."""
    spike = np.zeros(GRID.shape, np.float32)
    spike[64, 64] = 2.5e-5 / GRID.step**2  # 10 mJy at 150 GHz
    source = filter_maps(spike, gaussian_beam(GRID.ell, 1.4))
    up, none, down = (kappa_of(skies, t=skies.t[0] + sign * source) for sign in (1, 0, -1))
    imitated = abs(np.fft.fft2((up + down) / 2 - none) * GRID.step**2) ** 2
    per_square_degree = GRID.band_mean(imitated, (100, 1000)) * math.degrees(1) ** 2
    assert per_square_degree < 0.02 * GRID.band_mean(GRID.on_modes(SPECTRA.kappa), (100, 1000))


def test_a_monopole_a_dipole_and_modes_beyond_lmax_t_change_nothing(skies):
    y, x = np.indices(GRID.shape)
    junk = np.random.default_rng(0).normal(0, 4, GRID.shape)
    junk = filter_maps(junk, 1.0 * (GRID.ell > 3500))
    plain, spoilt = (
        kappa_of(skies, t=skies.t[0] + extra, lmax_t=2500) for extra in (0, 3000 + 2 * x - y + junk)
    )
    assert np.std(spoilt - plain) < 0.01 * np.std(plain)


def test_gaps_in_temperature_alone_leave_the_networks_polarization_there(skies):
    t = skies.t[0].copy()
    t[:, :48], t[60:63, 90:93] = 0, np.nan
    with pytest.warns(UserWarning, match="T is exactly 0"):
        both = reconstruct(skies.q[0], skies.u[0], **ACT, t=t)
    alone = reconstruct(skies.q[0], skies.u[0], **ACT)
    np.testing.assert_array_equal(both.window, alone.window)
    np.testing.assert_allclose(both.kappa[:, :48], alone.kappa[:, :48], atol=1e-6)
    assert np.std((both.kappa - alone.kappa)[:, 60:]) > 0.5 * np.std(alone.kappa)


def test_the_map_shows_its_atmosphere_and_its_noise(skies):
    rng = np.random.default_rng(1)
    air = np.sqrt(0.05 * (np.maximum(GRID.ell, 30) / 500) ** -3) / GRID.step
    t = skies.t[:4] + filter_maps(rng.standard_normal((4, *GRID.shape)), air)
    with pytest.warns(UserWarning, match="1/f noise in T"):
        (found,) = quadratic_estimate(skies.q[:4], skies.u[:4], **ACT, t=t).descriptions
    assert found.temperature.slope == -3
    assert found.temperature.excess == pytest.approx(0.05, rel=0.3)
    assert found.temperature.efficiency == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {"t": t * 1e-6}, "unit"),
        (lambda t: {"t": t * 1e3}, "unit"),
        (lambda t: {"t": -t}, "sign of T"),
        (lambda t: {"t": t[:100]}, "shape|match"),
        (lambda t: {"t": np.array([t, t])}, "one map"),
        (lambda t: {"lmax_t": 100}, "lmax_t"),
        (lambda t: {"t": None, "lmax_t": 2000}, "need a temperature"),
        (lambda t: {"mask_t": 0 * t}, "seen|mask"),
    ],
)
def test_a_wrong_temperature_is_refused_with_its_cause(skies, change, cause):
    with pytest.raises(ValueError, match=cause):
        kappa_of(skies, **change(skies.t[0]))


def test_the_papers_network_takes_no_temperature():
    sky = simulate(1.0, temperature=True)
    with pytest.raises(ValueError, match="no temperature"):
        reconstruct(sky.q, sky.u, 1.0, t=sky.t, model=shipped_model(1.0, preset="paper"))


def test_spectra_are_tighter_and_catch_a_temperature_that_was_lensed_otherwise(tmp_path):
    simulator = make_simulator(3.0, 1.4, shape=192, temperature=True)
    sky, other = simulator.sky(4), simulator.sky(4, scale={"kappa": -1.0})
    batch = [np.array([maps, maps]) for maps in (sky.q, sky.u)]
    maps = quadratic_estimate(*batch, 3.0, 1.4, t=np.array([sky.t, other.t]))
    options = {"simulations": 24, "calibration": tmp_path / "calibration.h5"}
    sound, spoilt = maps.spectra(**options)
    assert abs(sound.lensing_amplitude.value - 1) < 3 * sound.lensing_amplitude.sigma
    assert min(sound.checks[name] for name in ("t_versus_p", "t_curl", "curl")) > 1e-3
    assert spoilt.checks["t_versus_p"] < 1e-5
    np.testing.assert_array_equal(maps.spectra(**options)[0].cl, sound.cl)
    with pytest.raises(ValueError, match="`t`"):
        quadratic_estimate(sky.q, sky.u, 3.0, 1.4).spectra(**options)


def test_the_commands_store_and_use_temperature(tmp_path):
    path = tmp_path / "skies.h5"
    simulate_command.main(
        f"--noise 10 --beam 1.4 --count 3 --workers 1 --temperature --out {path}".split()
    )
    stored = {name: maps[0] for name, maps in open_dataset(path).read([0]).items()}
    np.testing.assert_array_equal(stored["t"], simulate(**ACT, temperature=True).t)
    iqu = np.array([stored[name] for name in "tqu"]) * 1e-6
    fits.writeto(tmp_path / "iqu.fits", iqu, fits.Header({"BUNIT": "K"}))
    line = f"--noise 10 --beam 1.4 --pixel {PAPER_PIXEL} --quadratic --temperature --lmax-t 2500"
    reconstruct_command.main(
        [str(tmp_path / "iqu.fits"), *line.split(), "--out", str(tmp_path / "out.fits")]
    )
    expected = quadratic_estimate(stored["q"], stored["u"], **ACT, t=stored["t"], lmax_t=2500)
    np.testing.assert_allclose(fits.getdata(tmp_path / "out.fits")[1], expected.kappa, atol=1e-3)
