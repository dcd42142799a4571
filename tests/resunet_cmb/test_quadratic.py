from dataclasses import replace

import numpy as np
import pytest

import resunet_cmb
from resunet_cmb.common.couplings import Couplings
from resunet_cmb.common.flat_skies import DISTORTIONS, Simulator
from resunet_cmb.common.geometry import Flat, eb_to_qu, filter_maps
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.pure_modes import pure_modes
from resunet_cmb.estimators.quadratic.forecasts import Theory, forecast
from resunet_cmb.evaluation.scoring import BANDS
from tests.helpers import GRID, band_means, mean_power, relative_difference, scores_of

ONE = Experiment.of(1.0)


def estimate(skies, **options):
    return resunet_cmb.quadratic_estimate(skies.q, skies.u, 1.0, **options)


def test_the_responses_equal_a_direct_sum():
    grid = Flat((24, 24))
    e_weight, b_weight = (np.exp(-((grid.ell / s) ** 2)) * (grid.ell > 0) for s in (900, 1100))
    ell = grid.wavevector[1] + 1j * grid.wavevector[0]
    big, other = ell[1, 2], ell[1, 2] - ell
    twice = 2 * (np.angle(ell) - np.angle(other))
    lens = 2 * (ell * big.conj()).real / (abs(big) * (abs(big) + 1))
    alpha, kappa, tau = 2 * np.cos(twice), lens * np.sin(twice), -np.sin(twice)
    measure = e_weight * np.exp(-((abs(other) / 1100) ** 2)) * (abs(other) > 1) / grid.area
    couplings = Couplings(grid)
    expected = [np.sum(measure * f**2) for f in (alpha, kappa, tau)]
    np.testing.assert_allclose(couplings.eb_response(e_weight, b_weight)[:, 1, 2], expected, 1e-5)
    cross = couplings.kappa_tau_response(e_weight, b_weight)[1, 2]
    assert cross == pytest.approx(np.sum(measure * kappa * tau), 1e-5)


@pytest.mark.parametrize("options", [{}, {"harden": True, "with_ee": True, "periodic": True}])
def test_both_engines_give_the_same_maps(options):
    sky = resunet_cmb.simulate(1.0, shape=(64, 80), periodic="periodic" in options)
    ours, theirs = (estimate(sky, engine=engine, **options) for engine in ("fft", "symlens"))
    for name in DISTORTIONS:
        assert relative_difference(getattr(ours, name), getattr(theirs, name)) < 1e-4


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("name", DISTORTIONS)
def test_the_response_is_one(name, periodic):
    simulator = Simulator(ONE, periodic=periodic)
    lens = {"kappa": 0}  # the estimator finds α where lensing has moved it
    plus, minus = (simulator.skies(1, range(30), scale=lens | {name: sign}) for sign in (1, -1))
    found = [estimate(skies, periodic=periodic) for skies in (plus, minus)]
    change = (getattr(found[0], name) - getattr(found[1], name)) / 2
    scores = scores_of(getattr(plus, name), change, found[0].window)
    edges = BANDS if name != "tau" else BANDS[1:4]
    np.testing.assert_allclose(scores.response("field", edges).value, 1, atol=0.1)


def test_it_works_without_noise():
    skies = resunet_cmb.simulate(0, count=8)
    found = resunet_cmb.quadratic_estimate(skies.q, skies.u, 0)
    response = scores_of(skies.kappa, found.kappa, found.window).response("field", (250, 1500))
    assert response.value == pytest.approx(1, abs=0.1)


def test_noise_on_gaussian_maps_is_the_plain_forecast():
    spectra, rng = Spectra.of(), np.random.default_rng(2)
    sky_b = Theory(spectra, ONE.deconvolved_noise(ELL)).b_power()
    totals = [
        GRID.on_modes(cl) * ONE.transfer(GRID.ell) ** 2 + ONE.noise_power(GRID.ell)
        for cl in (spectra.ee_lensed, sky_b)
    ]
    e, b = (filter_maps(rng.standard_normal((200, 128, 128)), t**0.5 / GRID.step) for t in totals)
    found = resunet_cmb.quadratic_estimate(*eb_to_qu(e, b, GRID), 1.0, periodic=True, harden=False)
    for name in DISTORTIONS:
        expected = band_means(forecast(ONE).plain[name], BANDS)
        np.testing.assert_allclose(mean_power(getattr(found, name), BANDS), expected, 0.08)


def test_hardening_removes_the_lensing_from_tau():
    simulator = Simulator(ONE, periodic=True)
    plus, minus = (simulator.skies(3, range(30), scale={"kappa": sign}) for sign in (1, -1))
    leaks, edges = [], (100, 400, 900, 2500)
    for harden in (False, True):
        first, second = (estimate(s, periodic=True, harden=harden).tau for s in (plus, minus))
        leaks.append(scores_of(plus.kappa, first - second).response("field", edges).value)
    plain, hardened = abs(np.array(leaks))
    assert np.all(hardened < 0.1)
    assert np.all(plain[[0, 2]] > 0.25)  # it changes sign within the middle band
    assert np.all(hardened[[0, 2]] < 0.1 * plain[[0, 2]])


def test_ee_lowers_the_noise_of_kappa_and_leaves_its_response():
    skies = resunet_cmb.simulate(1.0, count=40, periodic=True)
    plain, joint = (
        scores_of(skies.kappa, estimate(skies, periodic=True, with_ee=ee).kappa)
        for ee in (False, True)
    )
    edges = (500, 1000, 2000)
    np.testing.assert_allclose(joint.response("field", edges).value, 1, atol=0.06)
    assert np.all(joint.noise("field", edges).value < 0.85 * plain.noise("field", edges).value)


def test_no_e_leaks_into_pure_b_under_a_mask():
    sky = Simulator(Experiment.of(0)).sky(0, scale=dict.fromkeys(DISTORTIONS, 0))
    seen = np.hypot(*(np.indices(GRID.shape) - 50)) > 7
    b = pure_modes(Patch(ONE, depth=seen.astype(float)))(sky.qu * seen[..., None]).pure_b
    leak = mean_power(np.fft.irfft2(b)[None], (100, 1000, 3000))
    assert np.all(leak < 0.01 * band_means(Spectra.of().bb_lensed, (100, 1000, 3000)))


def test_iterating_gains_only_where_there_is_b_to_remove():
    curves = forecast(ONE)
    assert 0.4 < curves.iterated["alpha"][150] / curves.plain["alpha"][150] < 0.5
    spectra = Spectra.of()
    faint = replace(spectra, **{name: 1e-6 * getattr(spectra, name) for name in DISTORTIONS})
    curves = forecast(ONE, replace(faint, ee_lensed=spectra.ee))
    np.testing.assert_allclose(
        curves.iterated["kappa"][50:3000], curves.plain["kappa"][50:3000], 1e-3
    )
