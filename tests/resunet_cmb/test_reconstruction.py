import json
import zipfile

import keras
import numpy as np
import pytest

import resunet_cmb
from resunet_cmb.common.flat_skies import FIELDS, Simulator
from resunet_cmb.common.geometry import filter_maps
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.learning.archive import RECORD_MEMBER
from resunet_cmb.common.notices import Note
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.quadratic.forecasts import forecast
from tests.helpers import GRID, band_means, correlation, mean_power, relative_difference, scores_of

SKIES = resunet_cmb.simulate(1.0, count=48, seed=11)
Q, U = SKIES.q[0], SKIES.u[0]
HOLES = np.hypot(*(np.indices(GRID.shape) % 50 - 30)) > 5


@pytest.fixture(scope="module")
def found():
    return resunet_cmb.reconstruct(SKIES.q, SKIES.u, 1.0)


def noise_over_iterated(skies, found, name, experiment, edges, with_ee=False):
    noise = scores_of(getattr(skies, name), getattr(found, name), found.window).noise(
        "field", edges
    )
    return noise.value / band_means(forecast(experiment, with_ee=with_ee).iterated[name], edges)


def test_the_shipped_model_is_near_the_iterated_limit(found):
    one = Experiment.of(1.0)
    assert np.all(noise_over_iterated(SKIES, found, "kappa", one, (250, 500, 1000, 3000)) < 1.15)
    assert noise_over_iterated(SKIES, found, "alpha", one, (50, 300)) < 1.2
    assert scores_of(SKIES.e, found.e, found.window).r_squared("field") > 0.98


@pytest.mark.parametrize(
    ("noise", "beam", "name", "edges", "limit"),
    [
        (20.0, 2.0, "kappa", (100, 600), 1.3),
        (0.2, 1.0, "kappa", (250, 1500), 1.4),
    ],
)
def test_the_other_experiments_are_served(noise, beam, name, edges, limit):
    skies = resunet_cmb.simulate(noise, beam, count=40 if noise > 1 else 12, seed=12)
    found = resunet_cmb.reconstruct(skies.q, skies.u, noise, beam)
    assert (
        noise_over_iterated(skies, found, name, Experiment(noise, beam), edges, noise > 1) < limit
    )


def test_without_noise_alpha_is_at_the_documented_distance_from_the_iterated_limit():
    skies = resunet_cmb.simulate(0.0, count=60, seed=12)
    found, edges = resunet_cmb.reconstruct(skies.q, skies.u, 0.0), (50, 500)
    groups = zip(np.split(skies.alpha, 5), np.split(found.alpha, 5), strict=True)
    noises = [scores_of(*group, found.window).noise("field", edges).value for group in groups]
    ratios = np.ravel(noises) / band_means(forecast(Experiment.of(0)).iterated["alpha"], edges)
    assert np.median(ratios) == pytest.approx(1.4, abs=0.15)
    assert ratios.mean() < 1.55


def test_the_tau_map_responds_to_screening_with_one():
    """τ is far below the noise, so pairs of skies that differ in its sign show the response."""
    simulator = Simulator(Experiment.of(1.0))
    plus, minus = (simulator.skies(14, range(16), scale={"tau": sign}) for sign in (1, -1))
    first, second = (resunet_cmb.reconstruct(s.q, s.u, 1.0).unbiased() for s in (plus, minus))
    scores = scores_of(plus.tau, (first.tau - second.tau) / 2, first.window)
    np.testing.assert_allclose(scores.response("field", (100, 500, 1200)).value, 1, atol=0.12)
    assert np.all(scores.correlation("field", (100, 500, 1200)).value > 0.6)


def test_unbiased_maps_respond_with_one(found):
    unbiased = found.unbiased()
    for name, edges, tolerance in (
        ("kappa", (100, 500, 1500, 3000), 0.06),
        ("alpha", (50, 300), 0.15),
    ):
        scores = scores_of(getattr(SKIES, name), getattr(unbiased, name), found.window)
        np.testing.assert_allclose(scores.response("field", edges).value, 1, atol=tolerance)


def test_the_uniform_rotation_is_within_its_error(found):
    truth = (SKIES.alpha * found.window).sum((1, 2)) / found.window.sum()
    assert 0.7 < np.std(found.rotation - truth) / found.rotation_error < 1.35


def test_turning_the_map_adds_to_alpha_alone(found):
    turned = (Q + 1j * U) * np.exp(2j * 0.03)
    again = resunet_cmb.reconstruct(turned.real, turned.imag, 1.0)
    assert again.rotation - found.rotation[0] == pytest.approx(0.03, 1e-3)
    assert relative_difference(again.kappa, found.kappa[0]) < 1e-3


def test_b_is_delensed_and_keeps_a_primordial_signal(found):
    simulator, edges = Simulator(Experiment.of(1.0)), (100, 600)
    white = np.random.default_rng(0).standard_normal((16, *simulator.box.shape), np.float32)
    probes = filter_maps(white, (simulator.box.ell < 700) * 4e-4 / GRID.step)
    skies = [simulator.sky(11, n, primordial_b=probe) for n, probe in enumerate(probes)]
    with_b = resunet_cmb.reconstruct([s.q for s in skies], [s.u for s in skies], 1.0).b
    scores = scores_of(probes[:, :128, :128], with_b - found.b[:16], found.window)
    assert scores.response("field", edges).value == pytest.approx(1, abs=0.12)
    taper = GRID.paper_taper()
    left = mean_power(found.b * taper, edges) / np.mean(taper**2)
    assert left < 0.55 * band_means(Spectra.of().bb_lensed, edges)


def test_predict_and_a_loaded_model_give_the_same_maps(found):
    model = resunet_cmb.load_model(resunet_cmb.shipped_model(1.0))
    assert model.record.experiment == Experiment.of(1.0)
    predicted, called = model.predict(SKIES.qu[:3]), model(SKIES.qu[:1])
    for name in FIELDS:
        assert relative_difference(predicted[name], getattr(found, name)[:3]) < 1e-4
        assert relative_difference(called[name], getattr(found, name)[:1]) < 1e-2
    np.testing.assert_allclose(
        resunet_cmb.reconstruct(Q, U, 1.0, model=model).e, found.e[0], atol=1e-3
    )
    batches = []
    counter = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda n, logs: batches.append(n))
    in_pairs = model.predict(SKIES.qu[:4], batch_size=2, verbose=0, callbacks=[counter])
    assert batches == [0, 1]
    assert relative_difference(in_pairs["kappa"], found.kappa[:4]) < 1e-2
    with pytest.raises(ValueError, match="shape"):
        model.predict(SKIES.qu[:, :64])


@pytest.mark.parametrize("filling", [np.nan, -1.6375e30, 1e6])
def test_what_lies_under_the_mask_changes_nothing(filling):
    clean = resunet_cmb.reconstruct(Q, U, 1.0, mask=HOLES)
    mask = HOLES if filling == 1e6 else None
    dirty = resunet_cmb.reconstruct(np.where(HOLES, Q, filling), U, 1.0, mask=mask)
    np.testing.assert_array_equal(dirty.kappa, clean.kappa)
    assert not clean.window[~HOLES].any()
    assert correlation(clean.kappa, SKIES.kappa[0] * clean.window) > 0.55


def test_a_large_offset_in_q_and_u_does_little(found):
    shifted = resunet_cmb.reconstruct(Q + 40, U - 25, 1.0)
    assert correlation(shifted.kappa, found.kappa[0]) > 0.9


@pytest.mark.parametrize("stated", [1.0, 3.0])
def test_an_inverse_variance_map_weights_the_noisy_part_down(stated):
    skies = resunet_cmb.simulate(0.0, 1.4, count=6, seed=13)
    level = np.where(np.arange(128) < 50, 3.0, 1.0) * np.ones((128, 1))
    noise = (
        np.random.default_rng(0).standard_normal((2, *skies.q.shape)) * level * 2**0.5 / GRID.pixel
    )
    found = resunet_cmb.quadratic_estimate(
        *np.add([skies.q, skies.u], noise), stated, 1.4, ivar=7 / level**2
    )
    assert found._job.mosaic.central.patch.experiment.noise == pytest.approx(1, abs=0.1)
    if stated == 1:
        found = resunet_cmb.reconstruct(*np.add([skies.q, skies.u], noise), 1.0, ivar=7 / level**2)
        assert correlation(found.kappa[..., 60:], (skies.kappa * found.window)[..., 60:]) > 0.57


def test_tables_of_a_white_noise_and_a_gaussian_beam_equal_the_numbers():
    one = Experiment.of(1.0)
    tables = {"beam": one.transfer(ELL), "noise_spectrum": np.c_[ELL, one.noise_power(ELL)]}
    from_tables, plain = (resunet_cmb.quadratic_estimate(Q, U, 1.0, **o) for o in (tables, {}))
    assert relative_difference(from_tables.kappa, plain.kappa) < 1e-3


def filtered_skies(response, count):
    """Periodic skies at 1 µK-arcmin, whose signal but not noise has been filtered."""
    skies = resunet_cmb.simulate(0.0, 1.4, count=count, seed=15, periodic=True)
    noise = np.random.default_rng(0).standard_normal((2, *skies.q.shape)) * 2**0.5 / GRID.pixel
    return skies, filter_maps(np.array([skies.q, skies.u]), response) + noise


def e_response(skies, qu, **options):
    found = resunet_cmb.reconstruct(*qu, 1.0, periodic=True, **options)
    return scores_of(skies.e, found.e).response("field", (1500, 2300)).value


def test_a_stated_pixel_window_is_divided_out():
    """The window here is that of square pixels, which averaging finer ones gives."""
    skies, plain = filtered_skies(np.ones(GRID.shape), 4)
    _, qu = filtered_skies(np.prod(np.sinc(GRID.wavevector * GRID.step / (2 * np.pi)), axis=0), 4)
    expected = e_response(skies, plain)
    assert e_response(skies, qu, pixel_window=True) == pytest.approx(expected, abs=0.01)
    assert e_response(skies, qu) < expected - 0.02


def test_a_stated_transfer_function_is_divided_out():
    table = np.array([[0, 1], [1000, 1], [2000, 0.8], [7000, 0.8]])
    skies, plain = filtered_skies(np.ones(GRID.shape), 4)
    _, qu = filtered_skies(np.interp(GRID.ell, *table.T), 4)
    expected = e_response(skies, plain)
    assert e_response(skies, qu, transfer=table) == pytest.approx(expected, abs=0.02)
    with pytest.warns(Note, match="Check `beam`, `transfer`"):
        unstated = resunet_cmb.reconstruct(*qu, 1.0, periodic=True)
    with pytest.raises(ValueError, match=r"No spectra.* times the E power"):
        unstated.spectra()


def test_a_map_too_small_for_spectra_says_so():
    sky = resunet_cmb.simulate(1.0, shape=32)
    with pytest.raises(ValueError, match="too small for spectra"):
        resunet_cmb.quadratic_estimate(sky.q, sky.u, 1.0, lmax=500).spectra()


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((Q * 1e-6, U * 1e-6, 1.0), {}, "unit"),
        ((Q * 1e3, U * 1e3, 1.0), {}, "unit"),
        ((Q, U, 2.0), {}, r"noise of (1|0\.9)"),
        ((Q, U, 0.2), {}, r"noise of (1|0\.9)"),
        ((Q, -U, 1.0), {}, "sign"),
        ((Q * GRID.paper_taper(), U * GRID.paper_taper(), 1.0), {}, "untapered"),
        ((Q, U[:64], 1.0), {}, "one shape"),
        ((Q[0], U[0], 1.0), {}, "neither a HEALPix map"),
        ((Q * np.nan, U, 1.0), {}, "No pixel"),
        ((Q, U, 1.0), {"mask": 2 * HOLES}, "between 0 and 1"),
        ((Q, U, 1.0), {"mask": HOLES[1:]}, "shape"),
        ((Q, U, 1.0), {"ivar": -HOLES.astype(float)}, "negative"),
        ((Q, U, 1.0), {"pixel": 60.0}, "reaches only"),
        ((Q, U, 1.0), {"noise_spectrum": np.ones(3000)}, "plain C_ℓ"),
        ((Q, U, 200.0, 2.0), {}, "No shipped model"),
        ((Q, U, 1.0), {"model": resunet_cmb.shipped_model(0.0)}, "This model is for 0 µK"),
        ((Q, U, 1.0), {"model": __file__}, "not a .keras model"),
    ],
)
def test_maps_that_do_not_fit_are_refused(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        resunet_cmb.reconstruct(*arguments, **options)


def test_a_model_of_a_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.keras", "w") as archive:
        archive.writestr(RECORD_MEMBER, json.dumps({"system": "ResUNet-CMB", "format_version": 4}))
    with pytest.raises(ValueError, match="Upgrade"):
        resunet_cmb.load_model(tmp_path / "new.keras")
