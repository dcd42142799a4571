"""Null tests, the survey's own noise, likelihood products and cross-spectra, on 25 deg² skies."""

import numpy as np
import pytest
import sacc
from cobaya.model import get_model
from cobaya.theory import Theory
from pixell import enmap
from scipy import stats

import resunet_cmb
from resunet_cmb.common.geometry import ARCMIN, Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.notices import Note
from resunet_cmb.common.operators import remap
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.spectra.bands import averaging
from resunet_cmb.spectra.responses import hartlap_factor, likelihood_factor
from resunet_cmb.spectra.windows import WINDOW_ELL, in_the_plane
from resunet_cmb.survey.split_noise import with_measured_noise
from resunet_cmb.survey.texture import Texture
from tests.helpers import GRID

PAPER = Spectra.of()
COUNT, SIMULATIONS = 24, 40
SKIES = resunet_cmb.simulate(0.0, 1.4, count=COUNT, seed=11, alpha_amplitude=0)
CMB = SKIES.q + 1j * SKIES.u


def white(seed, *leading, shape=GRID.shape):
    """Q + iU of 1 µK-arcmin."""
    q, u = np.random.default_rng(seed).normal(size=(2, *leading, *shape))
    return (q + 1j * u) * 2**0.5 * ARCMIN / GRID.step


def striped(seed, *leading):
    """Stripes along x on the left of the map, and along a slant on its right."""
    (ly, lx), right = GRID.wavevector, np.linspace(0, 1, GRID.shape[1])
    along_x, slanted = (
        np.fft.ifft2(np.fft.fft2(white([seed, n], *leading)) * 4 * np.exp(-((across / 300) ** 2)))
        for n, across in enumerate([lx, 0.6 * lx + 0.8 * ly])
    )
    return white([seed, 2], *leading) + (1 - right) * along_x + right * slanted


def estimate(maps, splits=None, run=resunet_cmb.quadratic_estimate, **options):
    splits = None if splits is None else (splits.real, splits.imag)
    return run(maps.real, maps.imag, beam=1.4, splits=splits, **options)


def pulls(found, spectra=PAPER):
    expected = found[0].predict(kappa=spectra.kappa, ee=spectra.ee, tau=spectra.tau)
    return np.array([(bands.cl - expected) / bands.sigma for bands in found])


@pytest.fixture(scope="module")
def clean():
    splits = CMB + 3**0.5 * white(0, 3, COUNT)
    return estimate(splits.mean(0), splits).spectra(simulations=SIMULATIONS)


def test_clean_skies_have_uniform_p_values(clean):
    names = "curl", "alpha_kappa", "split_gain", "split_angle", "split_lensing"
    assert tuple(clean[0].checks) == names
    for name in names:
        assert stats.kstest([bands.checks[name] for bands in clean], "uniform").pvalue > 0.002


@pytest.mark.parametrize(
    ("factor", "failed"), [(1.05, "split_gain"), (np.exp(0.04j), "split_angle")]
)
def test_splits_that_differ_fail_and_still_give_their_noise(factor, failed):
    splits = np.array([CMB[0] * factor**0.5, CMB[0] / factor**0.5]) + 2**0.5 * white(1, 2)
    maps = estimate(splits.mean(0), splits)
    assert maps.noise == pytest.approx(1, abs=0.03)
    with pytest.warns(Note, match="fails the null test"):
        checks = maps.spectra(simulations=20).checks
    assert [name for name in ("split_gain", "split_angle") if checks[name] < 1e-3] == [failed]


def test_a_curl_is_caught():
    box = Flat((192, 192))
    sky = resunet_cmb.simulate(0.0, 1.4, seed=1, shape=box.shape, periodic=True)
    omega = np.fft.fft2(np.random.default_rng(0).normal(size=box.shape)) / box.step
    omega *= np.sqrt(box.on_modes(PAPER.kappa) / 4)
    along_y, along_x = np.fft.ifft2(1j * box.deflection_per_kappa * omega).real
    moved = remap(sky.q + 1j * sky.u, np.indices(box.shape) + np.array([along_x, -along_y]))
    maps = estimate(moved[:128, :128] + white(2), run=resunet_cmb.reconstruct, noise=1.0)
    assert maps.spectra(simulations=20).checks["curl"] < 0.01


def test_unequal_splits_give_the_noise_of_their_coadd():
    levels = np.array([2.0, 3.0, 6.0])[:, None, None]
    splits = CMB[0] + levels * white(3, 3)
    coadd = np.sum(splits / levels**2, axis=0) / np.sum(levels**-2)
    assert estimate(coadd, splits).noise == pytest.approx(np.sum(levels**-2) ** -0.5, rel=0.02)


def test_splits_tell_red_noise_from_dust():
    red = np.fft.ifft2(np.fft.fft2(white(4, 4)) * 1500 / np.maximum(GRID.ell, 70)) * 2
    of_noise, of_sky = (CMB[0] + 2 * white(5, 4) + extra for extra in (red, red.mean(0)))
    found = [
        estimate(splits.mean(0), splits).descriptions[0].excess for splits in (of_noise, of_sky)
    ]
    assert found[0] == 0
    assert found[1] == pytest.approx(2 * (3 * ARCMIN) ** 2, rel=0.5)


def test_drawn_noise_has_the_power_of_the_splits_in_each_place_and_direction():
    deeper = np.linspace(0.5, 1.5, GRID.shape[0])[:, None]
    true = striped(6, 40) * deeper
    true = np.stack([true.real, true.imag * 0.5], axis=1).astype(np.float32)
    patch = with_measured_noise(Patch(Experiment.of(1.0)), true[:3], depth_too=True)
    texture, rng = Texture(patch, true[:3]), np.random.default_rng(0)
    drawn = np.moveaxis([texture.draw(patch, rng) for _ in range(40)], -1, 1)
    ly, lx = Flat((64, 64)).wavevector
    sectors = [abs(lx) < abs(ly) / 2, lx * ly < -((lx**2 + ly**2) / 3), lx * ly > 0]

    def powers(noise):
        quarters = noise.reshape(40, 2, 2, 64, 2, 64).swapaxes(3, 4)
        return np.tensordot(np.mean(abs(np.fft.fft2(quarters)) ** 2, 0), sectors, ([3, 4], [1, 2]))

    assert np.ptp(np.log(powers(true).sum(0))) > 1.5
    np.testing.assert_allclose(powers(drawn).sum(0), powers(true).sum(0), rtol=0.25)
    assert drawn.var() == pytest.approx(true.var(), rel=0.05)
    assert drawn[:, 0].var() > 3 * drawn[:, 1].var()  # 4 times in the truth, which the cells blur


def test_noise_that_no_option_describes_gives_unbiased_spectra():
    splits, noise = CMB + 3 * 2**0.5 * striped(7, 2, COUNT), 3 * striped(8, SIMULATIONS)
    maps = estimate(splits.mean(0))
    with pytest.raises(ValueError, match=r"No spectra.*depends on direction.*`noise_maps`"):
        maps.spectra()
    given = pulls(maps.spectra(noise_maps=(noise.real, noise.imag)))
    measured = pulls(estimate(splits.mean(0), splits).spectra(simulations=SIMULATIONS))
    assert abs(given.mean()) < 0.25  # 40 simulations and 24 skies leave about 0.1
    assert abs(measured.mean() - given.mean()) < 0.2
    assert [given.std(), measured.std()] == pytest.approx([1.05, 1.05], abs=0.25)


def test_a_foreground_that_the_noise_maps_lack_is_added():
    dust = np.fft.ifft2(np.fft.fft2(white(1, COUNT)) * 5 * (500 / np.maximum(GRID.ell, 70)) ** 1.2)
    maps, noise = estimate(CMB + dust + white(2, COUNT), noise=1.0), white(3, SIMULATIONS)
    with pytest.warns(Note, match="more B than `noise_maps` explain"):
        found = maps.spectra(noise_maps=(noise.real, noise.imag))
    assert abs(pulls(found).mean()) < 0.25


def test_noise_maps_give_the_same_from_files_in_any_unit_and_convention(tmp_path):
    wcs = enmap.geometry((0, 0), GRID.step, GRID.shape, proj="tan")[1]
    sky, noise = -CMB[0, :, ::-1] + white(9), white(10, 10)
    noise = np.stack([noise.real, noise.imag], axis=1)
    maps = resunet_cmb.quadratic_estimate(enmap.enmap([sky.real, sky.imag], wcs), noise=1.0)
    for number, (q, u) in enumerate(noise):
        planes, cards = enmap.enmap([0 * q, q, -u], wcs) * 1e-6, {"BUNIT": "K", "POLCCONV": "IAU"}
        enmap.write_map(str(tmp_path / f"{number}.fits"), planes, extra=cards)
    np.save(tmp_path / "stack.npy", noise)
    expected = maps.spectra(noise_maps=noise)
    for source in (tmp_path.glob("*.fits"), tmp_path / "stack.npy"):
        assert np.all(abs(maps.spectra(noise_maps=source).cl - expected.cl) < 1e-3 * expected.sigma)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": [300, 200]}, "rising multipoles"),
        ({"edges": [100, 4000]}, "up to L = 3000"),
        ({"edges": [10, 20, 300]}, "No mode of this map lies between"),
        ({"noise_maps": white(0, 3, 2).real}, "10 or more `noise_maps`"),
        ({"noise_maps": white(0, 10, 2).real, "simulations": 11}, "need as many"),
        ({"noise_maps": np.ones((10, 2, 128, 128))}, "the same map"),
        ({"noise_maps": white(0, 10, 2).real[..., :100]}, "Noise map 0 has shape"),
        ({"noise_maps": white(0, 10, 2).real * 1e-3}, "0.001 times the map's noise"),
    ],
)
def test_spectra_refuse_what_cannot_be_right(options, message):
    with pytest.raises(ValueError, match=message):
        estimate(CMB[0] + white(0), noise=1.0).spectra(**options)


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (CMB[:1], "2 to 64"),
        (CMB[[0, 0]], "the same map"),
        (CMB[1] + white(0, 2), "no weighted mean"),
        (1e-3 * (CMB[0] + white(0, 2)), "no weighted mean"),
    ],
)
def test_splits_must_be_those_of_the_map(splits, message):
    with pytest.raises(ValueError, match=message):
        estimate(CMB[0] + white(0, 2).mean(0), splits)


def test_the_users_edges_change_the_bands_and_not_the_amplitudes():
    maps = estimate(CMB[0] + white(0), noise=1.0)
    usual, own = (maps.spectra(simulations=20, edges=edges) for edges in (None, [40, 250, 375]))
    assert list(zip(own.field, own.l_min, strict=True))[1:3] == [("alpha", 250), ("kappa", 40)]
    np.testing.assert_allclose(own.cl[own.l_min == 250], usual.cl[usual.l_min == 250], rtol=1e-6)
    np.testing.assert_allclose(own.amplitude, usual.amplitude, rtol=1e-6)
    np.testing.assert_allclose(own.lensing_amplitude, usual.lensing_amplitude, rtol=1e-6)


def test_a_cb_is_the_amplitude_in_the_published_unit(clean):
    in_radians = clean[0].amplitude.upper_limit * np.radians(1) ** 2
    assert 1 < clean[0].a_cb.upper_limit * 1e-4 / in_radians < 1.03  # L(L + 1) over L²


def test_windows_give_the_mean_power_of_masked_gaussian_fields():
    grid, box, ranges = Flat((48, 64)), Flat((192, 192)), ((100, 300), (300, 900))
    weight = np.tril(np.ones(grid.shape), 30)
    windows, ratios = in_the_plane([weight], Patch(Experiment.of(1.0), grid), ranges), []
    for cl in (np.exp(-ELL / 80), np.exp(-(((ELL - 1000) / 150) ** 2)), 1.0 * (ELL < 3000)):
        modes = np.fft.fft2(white(0, 400, shape=box.shape).real) * box.on_modes(cl) ** 0.5
        maps = np.fft.ifft2(modes).real[:, :48, :64]
        maps = weight * (maps - np.tensordot(maps, weight)[:, None, None] / weight.sum())
        power = averaging(grid, ranges) @ np.mean(abs(np.fft.rfft2(maps)) ** 2, 0).ravel()
        ratios.append(power / (windows @ cl[WINDOW_ELL]))
    np.testing.assert_allclose(np.array(ratios) / ratios[-1], 1, rtol=0.15)


def test_windows_and_responses_predict_other_spectra():
    tilt = (np.maximum(ELL, 300) / 1000) ** 0.1
    other = Spectra.from_dict(
        PAPER.as_dict() | {"kappa": 1.15 * PAPER.kappa / tilt, "ee": PAPER.ee * tilt}
    )
    patch, found = Patch(Experiment.of(1.0)), []
    for spectra in (PAPER, other):
        skies = [patch.simulate(spectra, 5, n, scale={"alpha": 0}) for n in range(COUNT)]
        maps = np.array([sky.q + 1j * sky.u for sky in skies])
        found.append(estimate(maps, run=resunet_cmb.reconstruct, noise=1.0).spectra(simulations=50))
    kappa = found[0][0].field == "kappa"
    shift = (pulls(found[1]) - pulls(found[0])).mean(0)
    unexplained = (pulls(found[1], other) - pulls(found[0])).mean(0)
    assert shift[kappa].max() > 0.9
    assert abs(unexplained[kappa]).max() < 0.33


def test_responses_are_the_derivatives_of_the_prediction(clean):
    bands, spectra = (
        clean[0],
        {name: getattr(PAPER, name) for name in ("alpha", "kappa", "tau", "ee")},
    )
    for name, cl in spectra.items():
        change = 0.1 * cl * np.sin(ELL / 300)
        moved = bands.predict(**spectra | {name: cl + change}) - bands.predict(**spectra)
        np.testing.assert_allclose(
            (bands.responses[name] @ change[WINDOW_ELL] - moved) / bands.sigma, 0, atol=1e-9
        )
    moved = bands.predict(**spectra, calibration=1.001) - bands.predict(**spectra)
    np.testing.assert_allclose(moved, 1e-3 * bands.responses["calibration"], rtol=1e-3)
    np.testing.assert_allclose(bands.predict(**spectra), bands.fiducial, rtol=1e-6)


def test_the_corrections_of_a_simulated_covariance_are_right_for_wisharts():
    rng, (skies, bands) = np.random.default_rng(0), (25, 10)
    precision = np.linalg.inv(stats.wishart(skies - 1, np.eye(bands)).rvs(5000, rng) / (skies - 1))
    unbiased = hartlap_factor(skies, bands) * precision.mean(0)
    np.testing.assert_allclose(unbiased, np.eye(bands), atol=0.04)
    weights = precision.sum(1)
    fitted = np.sum(weights * rng.normal(size=weights.shape), axis=1) / weights.sum(1)
    stated = 1 / (likelihood_factor(skies, bands, 1) * weights.sum(1))
    assert fitted.var() == pytest.approx(stated.mean(), rel=0.06)
    with pytest.raises(ValueError, match="cannot be inverted"):
        hartlap_factor(12, 10)


class ScaledLensing(Theory):
    params = {"A_lens": None}  # noqa: RUF012

    def calculate(self, state, want_derived, **values):
        state["pp"] = values["A_lens"] * PAPER.kappa * 4 / np.maximum(ELL * (ELL + 1), 1) ** 2

    def get_Cl(self, **options):
        return {"pp": self.current_state["pp"]}

    def get_unlensed_Cl(self, **options):
        return {"ee": PAPER.ee}


def test_sacc_reads_our_file_and_cobaya_finds_the_amplitude_in_it(clean, tmp_path):
    bands, path = clean[0], tmp_path / "bands.fits"
    bands.to_sacc(path)
    file, kappa = sacc.Sacc.load_fits(str(path)), bands.field == "kappa"
    _, cl, covariance, places = file.get_ell_cl(
        "cl_00", "kappa", "kappa", return_cov=True, return_ind=True
    )
    np.testing.assert_array_equal(cl, bands.cl[kappa])
    np.testing.assert_array_equal(covariance, bands.covariance[np.ix_(kappa, kappa)])
    np.testing.assert_array_equal(file.get_bandpower_windows(places).weight.T, bands.windows[kappa])
    with pytest.raises(ValueError, match="exists"):
        bands.to_sacc(path)

    likelihood = {"resunet_cmb.likelihood.BandLikelihood": {"file": str(path)}}
    info = {"theory": {"scaled": ScaledLensing}, "params": {"A_lens": {"prior": [0, 2]}}}
    model, trials = get_model(info | {"likelihood": likelihood}), [0.5, 1, 1.5]
    curvature, slope, _ = np.polyfit(trials, [model.loglike([a])[0] for a in trials], 2)
    value, sigma = bands.lensing_amplitude
    assert -slope / curvature / 2 == pytest.approx(value, abs=sigma)
    assert (-2 * curvature) ** -0.5 == pytest.approx(sigma, rel=0.3)


@pytest.mark.parametrize("options", [{}, {"lmin": 100}])  # whole, and on a tile
def test_a_cross_spectrum_is_unbiased_under_the_tracers_own_mask(options):
    others = resunet_cmb.simulate(0.0, count=COUNT, seed=12).kappa
    tracers = 5 + 0.7 * SKIES.kappa + 0.51**0.5 * others
    seen = np.indices(GRID.shape)[1] < 90
    maps = estimate(CMB + white(0, COUNT), noise=1.0, **options)
    found = maps.cross_spectrum(
        np.where(seen, tracers, 99), tracer_mask=seen, simulations=SIMULATIONS
    )
    expected = 0.7 * found[0].windows @ PAPER.kappa[WINDOW_ELL]
    cl, sigma = np.array([[one.cl, one.sigma] for one in found]).swapaxes(0, 1)
    assert np.average(
        cl.mean(0) / expected, weights=(expected / sigma.mean(0)) ** 2
    ) == pytest.approx(1, abs=0.05)
    assert np.std((cl - expected) / sigma) == pytest.approx(1, abs=0.2)
    with pytest.raises(ValueError, match="missing or constant"):
        maps.cross_spectrum(np.ones(GRID.shape))
