"""The paper's SkyReconNet: our quick recipe for it, and the shipped copies."""

import numpy as np
import pytest

import skyreconnet
from resunet_cmb.common.geometry import Healpix
from skyreconnet import inpaint
from skyreconnet.figures import FIGURES, study
from skyreconnet.masks import named_mask
from skyreconnet.skies import TEST, TEST_VIEWING, numbered_sky
from skyreconnet.training import feeds, presets
from skyreconnet.training.quick_recipe import TiedLesson
from tests.helpers import correlation


@pytest.fixture(scope="module")
def lesson():
    data = feeds.quick_skies(Healpix(16), 0)
    recipe = presets.recipe_for("paper", data, 1, quick=True, width=2)
    return TiedLesson("paper", recipe, data, named_mask("circles", data.grid, 0), 0)


def test_four_copies_of_the_u_net_do_what_the_one_did(lesson):
    tied, rng = lesson.build(), np.random.default_rng(0)
    tied.set_weights([w + 0.1 * rng.random(w.shape) for w in tied.get_weights()])
    network, (inputs, _) = lesson.for_users(tied.get_weights()), lesson.validation()[0]
    assert network.count_params() == 4 * tied.count_params()
    expected = np.asarray(tied(list(inputs)))
    np.testing.assert_allclose(network(list(inputs)), expected, atol=1e-3 * expected.std())


def test_the_targets_are_exact_fills(lesson):
    ((masked,), _), (target,) = next(lesson.feed(0))
    np.testing.assert_array_equal(target[lesson.mask], masked[lesson.mask])
    exact = inpaint(masked, lesson.mask, samples=0, dipole="free").mean
    assert correlation(target[~lesson.mask], exact[~lesson.mask]) > 0.97


def test_the_shipped_copy_beats_diffusion_under_its_mask():
    model = skyreconnet.load_model(skyreconnet.shipped_model(preset="paper"))
    seen, errors = model.record.only_mask, []
    for index in range(3):
        sky = numbered_sky(Healpix(64), TEST_VIEWING, 7, TEST, index)[0]
        fills = inpaint(sky, seen, model=model, samples=0), inpaint(sky, seen, method="diffusive")
        errors.append([np.mean((fill.mean - sky) ** 2) for fill in fills])
    network, diffusive = np.sum(errors, axis=0)
    assert network < 0.99 * diffusive


def test_the_figures_come_from_the_papers_architecture():
    options = {"models": [], "count": 3, "full": False, "seed": 0, "preset": "paper"}
    caption = FIGURES[8].compute(study(**options))["caption"]
    assert "quick recipe" in caption
    assert "synthetic Galactic mask" in caption
    with pytest.raises(ValueError, match="learnt the synthetic"):
        study(**options, mask="planck")
