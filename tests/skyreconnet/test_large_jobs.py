"""Many pixels, many samples, and networks without Keras."""

import healpy as hp
import numpy as np
import pytest

import skyreconnet
from resunet_cmb.common.geometry import Healpix
from skyreconnet.gaussian import dense, preconditioner
from skyreconnet.masks import named_mask
from skyreconnet.network.fill import predictor
from skyreconnet.skies import TEST, TEST_VIEWING, numbered_sky
from tests.helpers import relative_difference


def sky_and_mask(nside):
    sphere = Healpix(nside)
    return numbered_sky(sphere, TEST_VIEWING, 5, TEST, 0)[0], named_mask("galactic", sphere, 5)


def test_shared_blocks_give_the_same_fill_as_soon_under_uneven_noise(monkeypatch):
    sky, mask = sky_and_mask(256)
    variance = np.where(hp.pix2vec(256, np.arange(sky.size))[0] > 0.3, 180.0, 9.0)
    sky = sky + np.sqrt(variance - 9) * np.random.default_rng(0).standard_normal(sky.size)
    fills = []
    for least in (np.inf, 1000):
        monkeypatch.setattr(preconditioner, "SHARED_FROM", least)
        fills.append(skyreconnet.inpaint(sky, mask, variance=variance, samples=0, dipole="free"))
    plain, shared = (fill._way._exact for fill in fills)
    blocks = [(len(slots), factors.ndim == 2) for slots, factors in shared.inverses[0].parts]
    assert np.average([is_shared for _, is_shared in blocks], weights=[n for n, _ in blocks]) > 0.1
    assert shared.iterations <= 1.2 * plain.iterations
    assert relative_difference(*(fill.mean[~mask] for fill in fills)) < 2e-3


@pytest.mark.parametrize("dipole", ["free", "removed"])
def test_many_samples_start_as_a_few_do(dipole):
    sky, mask = sky_and_mask(16)
    fill = skyreconnet.inpaint(sky, mask, samples=0, seed=1, dipole=dipole)
    few = skyreconnet.inpaint(sky, mask, samples=3, seed=1, dipole=dipole, tolerance=1e-7).samples
    assert dense.repays(fill._way._exact, 50) and not dense.repays(fill._way._exact, 3)
    many = np.array(list(fill.stream(50)))
    assert relative_difference(many[:3, ~mask], few[:, ~mask]) < 2e-4


@pytest.mark.parametrize("preset", ["fast", "paper", "foreground"])
def test_numpy_gives_what_keras_does(preset):
    path, rng = skyreconnet.shipped_model(preset=preset), np.random.default_rng(0)
    model = skyreconnet.load_model(path)
    sky, mask = (rng.standard_normal((2, *shape[1:]), np.float32) for shape in model.input_shape)
    inputs = [sky, (mask > -1).astype(np.float32)]
    assert relative_difference(predictor(path)(inputs), np.asarray(model(inputs))) < 1e-4
