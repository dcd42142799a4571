import time
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

import resunet_cmb
from resunet_cmb.common import operators
from resunet_cmb.common.couplings import Weights
from resunet_cmb.common.geometry import filter_maps
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.blocks import ResidualBlocks
from resunet_cmb.estimators.compiled import Compiled
from resunet_cmb.estimators.guided.interpolation import Interpolator
from resunet_cmb.estimators.guided.planes import hartley, plane_of
from resunet_cmb.estimators.guided.stages import gradients_of, undo
from resunet_cmb.estimators.paper import in_physical_units
from resunet_cmb.estimators.quadratic.estimator import FourierGradients
from tests.helpers import GRID, relative_difference, run_python


@pytest.mark.parametrize(("outputs", "expected"), [(4, 5_494_028), (3, 5_287_113)])
def test_the_papers_network_has_the_papers_size(outputs, expected):
    model = resunet_cmb.build_resunet(outputs)
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == expected


def test_taper_and_standardisation_live_inside_the_papers_model():
    network = resunet_cmb.build_resunet(width=2)
    moments = {name: (0.1 * n, 1.0 + n) for n, name in enumerate(("q", "u", *network.output))}
    qu = resunet_cmb.simulate(1.0, count=1).qu
    standard = network((qu * GRID.paper_taper()[..., None] - [0, 0.1]) / [1, 2])
    for name, maps in in_physical_units(network, moments)(qu).items():
        mean, deviation = moments[name]
        np.testing.assert_allclose(maps, np.asarray(standard[name]) * deviation + mean, atol=1e-3)


def as_arrays(*maps):
    return [np.asarray(one, np.float32)[None] for one in maps]


def as_tensors(*maps):
    return [keras.ops.convert_to_tensor(one) for one in as_arrays(*maps)]


on_both_engines = pytest.mark.parametrize("as_batch", [as_arrays, as_tensors])


def interpolator(maps, order):
    plane = plane_of(maps[0], GRID.pixel)
    return Interpolator(plane.fine_maps(*plane.modes(*maps), order=order), order)


def test_the_paired_transform_is_hartleys():
    maps = np.random.default_rng(0).standard_normal((2, 1, 12, 10)).astype(np.float32)
    modes = np.fft.fft2(maps, norm="ortho")
    np.testing.assert_allclose(
        np.array(hartley(*as_tensors(*maps[:, 0]))), modes.real - modes.imag, atol=1e-5
    )


@pytest.mark.parametrize(("order", "tolerance"), [(1, 0.02), (2, 0.002)])
@on_both_engines
def test_the_interpolator_reads_a_wave_between_pixels(order, tolerance, as_batch):
    y, x = np.indices((1, 32, 32), dtype=np.float32)[1:]
    dy, dx = np.random.default_rng(1).normal(0, 2, (2, *y.shape)).astype(np.float32)

    def wave(y, x):
        return np.sin(2 * np.pi * (3 * y + 2 * x) / 32)

    (found,) = interpolator(as_batch(wave(y, x)[0]), order)(*as_batch(dy[0], dx[0]))
    np.testing.assert_allclose(found, wave(y + dy, x + dx), atol=tolerance)


@on_both_engines
def test_the_stages_undo_what_the_simulator_does(as_batch):
    sky = resunet_cmb.simulate(0, periodic=True, seed=2)
    smooth = np.exp(-((GRID.ell / 1000) ** 2))
    q, u, alpha, tau = filter_maps(np.array([sky.q, sky.u, 5 * sky.alpha, 10 * sky.tau]), smooth)
    points = np.indices(GRID.shape).astype(float)

    def deflection(y, x):
        return 1.5 * np.array([np.sin(2 * np.pi * x / 64), np.cos(2 * np.pi * (x + y) / 128)])

    distorted = operators.screen(operators.rotate(q + 1j * u, alpha), tau)
    observed = operators.lens(distorted, points, deflection(*points))
    at_source = deflection(*points)
    for _ in range(10):
        at_source = deflection(*(points - at_source))
    data = interpolator(as_batch(observed.real, observed.imag), 2)
    found_q, found_u = undo(data, *as_batch(alpha, tau), as_batch(*at_source))
    assert relative_difference([observed.real, observed.imag], [q, u]) > 0.3
    assert relative_difference([found_q[0], found_u[0]], [q, u]) < 2e-3


@on_both_engines
def test_the_stages_first_gradient_is_the_quadratic_estimator(as_batch):
    sky = resunet_cmb.simulate(1.0, periodic=True, seed=3)
    plane = plane_of(*as_batch(sky.q), GRID.pixel)
    used, noise = GRID.resolved & (GRID.ell > 0), Experiment.of(1.0).noise_power(GRID.ell)
    signal = GRID.on_modes(Spectra.of().ee)
    weights = Weights(GRID, signal, used / (signal + noise), used / (10 * noise), 1.0 * used)
    e, b = plane.to_eb(*as_batch(sky.q, sky.u))
    wiener_e = e * plane.even(signal * weights.e)
    slopes = [plane.e_to_qu(wiener_e * k, odd=True) for k in plane.wavevector]
    residual = plane.to_qu(0 * e, b * plane.even(weights.b))
    found = gradients_of(
        residual, plane.e_to_qu(wiener_e), slopes, as_batch(*[1 + 0 * sky.q] * 3), plane
    )
    modes = [np.fft.rfft2(np.asarray(part)[0]) for part in plane.maps(e, b)]
    expected = np.fft.irfft2(FourierGradients(weights, with_ee=False)(*modes)[0])
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_difference(plane.maps(ours)[0][0], theirs) < 1e-4


def test_the_subsampled_shortcut_is_a_strided_convolution():
    maps = np.random.default_rng(0).standard_normal((1, 8, 8, 3)).astype(np.float32)
    source, target = keras.Input((8, 8, 3)), keras.Input((4, 4, 5))
    model = keras.Model([target, source], ResidualBlocks().add_shortcut(target, source, stride=2))
    strided = keras.ops.conv(maps, model.weights[0], strides=2) / np.sqrt(1 + 1e-3)
    np.testing.assert_allclose(model([np.zeros((1, 4, 4, 5), "float32"), maps]), strided, atol=1e-5)


def test_the_other_backend_gives_the_maps_that_numpy_does(tmp_path, monkeypatch):
    sky = resunet_cmb.simulate(1.0)
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow" if keras.backend.backend() == "jax" else "jax")
    script = (
        "import resunet_cmb as r, numpy, sys; model = r.load_model(r.shipped_model(1.0));"
        "numpy.save(sys.argv[1], model.predict_on_batch(r.simulate(1.0, count=1).qu)['kappa'][0])"
    )
    run_python("-c", script, tmp_path / "kappa.npy", check=True)
    expected = resunet_cmb.reconstruct(sky.q, sky.u, 1.0).kappa
    np.testing.assert_allclose(np.load(tmp_path / "kappa.npy"), expected, atol=2e-4)


def test_waiting_maps_share_a_batch_and_each_gets_its_own_answer():
    maps = keras.Input((4,))
    run = Compiled(keras.Model(maps, {"twice": 2 * maps}), 4)
    batches, whole = [], run._function

    def slowly(batch):
        batches.append(set(batch[:, 0] % 2))
        time.sleep(0.05)
        return whole(batch)

    run._function = slowly
    with ThreadPoolExecutor(12) as pool:
        found = list(pool.map(lambda n: run(np.full(4, n, np.float32), n % 2), range(24)))
    assert [one["twice"][0] for one in found] == list(range(0, 48, 2))
    assert len(batches) < 16
    assert all(len(kinds) == 1 for kinds in batches)
