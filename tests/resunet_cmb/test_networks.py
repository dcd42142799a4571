import keras
import numpy as np
import pytest

import resunet_cmb
from resunet_cmb.networks.fourier_ops import Interpolator, hartley
from resunet_cmb.networks.paper import in_physical_units
from tests.helpers import GRID, run_python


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


def test_the_paired_transform_is_hartleys():
    maps = np.random.default_rng(0).standard_normal((2, 1, 12, 10)).astype(np.float32)
    modes = np.fft.fft2(maps, norm="ortho")
    np.testing.assert_allclose(np.array(hartley(*maps)), modes.real - modes.imag, atol=1e-5)


@pytest.mark.parametrize(("order", "tolerance"), [(1, 0.02), (2, 0.002)])
def test_the_interpolator_reads_a_wave_between_pixels(order, tolerance):
    y, x = np.indices((1, 32, 32), dtype=np.float32)[1:]
    dy, dx = np.random.default_rng(1).normal(0, 2, (2, *y.shape)).astype(np.float32)

    def wave(y, x):
        return np.sin(2 * np.pi * (3 * y + 2 * x) / 32)

    (found,) = Interpolator([hartley(wave(y, x), y * 0)], 1, order)(dy, dx)
    np.testing.assert_allclose(found, wave(y + dy, x + dx), atol=tolerance)


def test_jax_gives_the_same_maps(tmp_path, monkeypatch):
    sky = resunet_cmb.simulate(1.0)
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow" if keras.backend.backend() == "jax" else "jax")
    script = (
        "import resunet_cmb as r, numpy, sys; s = r.simulate(1.0);"
        "numpy.save(sys.argv[1], r.reconstruct(s.q, s.u, 1.0).kappa)"
    )
    run_python("-c", script, tmp_path / "kappa.npy", check=True)
    expected = resunet_cmb.reconstruct(sky.q, sky.u, 1.0).kappa
    np.testing.assert_allclose(np.load(tmp_path / "kappa.npy"), expected, atol=2e-4)
