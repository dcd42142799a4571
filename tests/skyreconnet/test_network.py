import healpy as hp
import numpy as np
import pytest
from keras import ops

import skyreconnet
from resunet_cmb.common.geometry import Healpix
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.masks import named_mask
from skyreconnet.network.storage import model_record
from skyreconnet.network.transforms import KNOTS, SphereTransform
from skyreconnet.skies import PAPER_VIEWING, TEST, TEST_VIEWING, numbered_sky
from skyreconnet.training.loss import mse_and_ssim

SPHERE = Healpix(64)
SEEN = named_mask("circles", SPHERE, 5)


def unseen_sky(index):
    return numbered_sky(SPHERE, TEST_VIEWING, 5, TEST, index)[0]


def test_the_loss_is_the_papers_equations_3_to_5():
    y, noise = np.random.default_rng(0).normal(0.3, 1, (2, 500)).astype("float32")
    p = 0.7 * y + 0.4 * noise
    ssim = (2 * y.mean() * p.mean() + 0.01) * (2 * np.cov(y, p, ddof=0)[0, 1] + 0.03)
    ssim /= (y.mean() ** 2 + p.mean() ** 2 + 0.01) * (y.var() + p.var() + 0.03)
    expected = 5 * np.mean((y - p) ** 2) + 1 - ssim
    assert float(mse_and_ssim(y[None], p[None])[0]) == pytest.approx(expected, rel=1e-5)


def test_the_networks_transform_filters_as_healpy_does():
    sky = np.random.default_rng(1).normal(size=(1, 3072)).astype("float32")
    gains = np.exp(-3 * KNOTS, dtype="float32")
    transform = SphereTransform(Healpix(16), ops.convert_to_tensor)
    modes = transform.analysis(transform.arrange(ops.convert_to_tensor(sky))) * transform.gains(
        gains[None]
    )
    filtered = ops.convert_to_numpy(transform.restore(transform.synthesis(modes)))[0]
    alm = hp.almxfl(hp.map2alm(sky[0], iter=0), np.interp(np.arange(48) / 47, KNOTS, gains))
    np.testing.assert_allclose(filtered, hp.alm2map(alm, 16), atol=1e-3)


def test_the_papers_network_has_four_unets_of_mixed_layers_and_ignores_what_is_hidden():
    model = skyreconnet.build_skyreconnet(nside=16, width=2)
    rates = [layer.dilation_rate for layer in model.layers if layer.name.endswith("_dilated")]
    assert rates == [(2, 2)] * 4 * 9 * 2
    assert model.get_layer("unet4_pool4").output.shape[1:3] == (3, 1)
    for layer in (model.get_layer(f"unet{n}_out") for n in range(1, 5)):
        layer.set_weights([np.ones_like(weight) for weight in layer.get_weights()])
    seen = named_mask("circles", Healpix(16), 0)
    sky = np.random.default_rng(2).normal(size=3072)
    skies = np.array([sky, np.where(seen, 100 * sky, np.nan)], "float32")
    filled = ops.convert_to_numpy(model([skies, np.array([seen, seen], "float32")]))
    np.testing.assert_allclose(filled[1] / 100, filled[0], atol=1e-3 * filled[0].std())


def test_the_shipped_network_nears_the_exact_fill_and_its_samples_have_the_right_power():
    errors, spectra = [], []
    for index in range(4):
        sky = unseen_sky(index)
        fill = skyreconnet.inpaint(sky, SEEN, method="network", seed=index)
        exact = skyreconnet.inpaint(sky, SEEN, samples=0, tolerance=1e-3).mean
        fills = DiffusiveFill(SPHERE, SEEN)(sky), fill.mean, exact
        errors.append([np.mean((values - sky)[~SEEN] ** 2) for values in fills])
        spectra.append([hp.anafast(values, lmax=128)[30:] for values in (fill.samples[0], sky)])
    diffusive, network, exact = np.mean(errors, axis=0)
    assert (diffusive - network) / (diffusive - exact) > 0.75
    sample, truth = np.mean(spectra, axis=0)
    assert np.mean(sample / truth) == pytest.approx(1, abs=0.03)


def test_the_shipped_network_is_stable_near_the_poles_of_a_noiseless_sky():
    """There HEALPix aliases the highest ℓ, and filter steps that are too bold diverge."""
    sky = numbered_sky(SPHERE, PAPER_VIEWING, 5, TEST, 0)[0]
    seen = named_mask("galactic", SPHERE, 5)
    polar = ~seen & (np.abs(hp.pix2vec(64, np.arange(SPHERE.size))[2]) > 0.7)
    mean = skyreconnet.inpaint(sky, seen, method="network", samples=0).mean
    diffusive = DiffusiveFill(SPHERE, seen)(sky)
    assert np.std((mean - sky)[polar]) < 0.5 * np.std((diffusive - sky)[polar])


def test_filter_steps_that_diverge_near_the_poles_are_refused():
    """Longer training makes the steps at two thirds of the highest ℓ as bold as this."""
    model = skyreconnet.load_model()
    for layer in model.get_layer("filter_steps").settings:
        kernel, bias = layer.get_weights()
        bias.reshape(-1, 3, len(KNOTS))[:, 1, (KNOTS > 0.5) & (KNOTS < 0.8)] += 1.2
        layer.set_weights([kernel, bias])
    sky = numbered_sky(SPHERE, PAPER_VIEWING, 5, TEST, 0)[0]
    seen = named_mask("galactic", SPHERE, 5)
    mean = skyreconnet.inpaint(sky, seen, model=model, check=False, samples=0).mean
    assert abs(hp.pix2vec(64, abs(mean - sky).argmax())[2]) > 0.8
    with pytest.raises(ValueError, match="hidden as a trial"):
        skyreconnet.inpaint(sky, seen, model=model, samples=0)


def test_a_map_too_smooth_for_the_network_gets_a_warning():
    smooth = hp.smoothing(unseen_sky(0), np.radians(5))
    with pytest.warns(UserWarning, match="smoother than those that it learnt from"):
        skyreconnet.inpaint(smooth, SEEN, method="network", samples=0)


@pytest.mark.parametrize("scale", [1e-6, -2.0])
def test_the_network_follows_unit_and_trend_and_ignores_what_is_hidden(scale):
    sky = unseen_sky(0)
    trend = 2.7e6 + 3e3 * hp.pix2vec(64, np.arange(SPHERE.size))[0]
    changed = np.where(SEEN, scale * (sky + trend), 1e9)
    plain, other = (
        skyreconnet.inpaint(values, SEEN, method="network", samples=0).mean
        for values in (sky, changed)
    )
    np.testing.assert_array_equal(other[SEEN], changed[SEEN])
    np.testing.assert_allclose(other / scale - trend, plain, atol=1e-3 * sky.std())


def test_the_shipped_model_records_its_training_and_refuses_a_finer_map():
    record = model_record(None)
    assert (record["nside"], record["training_masks"], record["format_version"]) == (
        64,
        "varied",
        1,
    )
    finer = hp.ud_grade(unseen_sky(0), 128)
    with pytest.raises(ValueError, match="degrade"):
        skyreconnet.inpaint(finer, finer > 0, method="network")
