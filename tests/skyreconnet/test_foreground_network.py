"""The network for foregrounds."""

import numpy as np
import pytest
from pixell import enmap
from scipy import ndimage

import skyreconnet
from resunet_cmb.common.geometry import Flat, Healpix
from resunet_cmb.common.notices import Note
from skyreconnet import inpaint
from skyreconnet.filaments import filamentary_map
from skyreconnet.masks import named_mask, scattered_holes
from skyreconnet.network.strips import TileCover
from skyreconnet.network.whitened import WhitenedTile
from skyreconnet.skies import TEST, TEST_VIEWING, numbered_sky


def masked(grid, seed):
    rng = np.random.default_rng(seed)
    return [x.reshape(grid.shape) for x in (filamentary_map(grid, rng), scattered_holes(grid, rng))]


def error_over_the_exact_fills(sky, seen):
    network, exact = (
        inpaint(sky, seen, method=method, logarithm=True, check=False, samples=0).mean
        for method in ("network", "exact")
    )
    assert np.array_equal(network[seen], sky[seen])
    return np.mean(np.log(network / sky) ** 2) / np.mean(np.log(exact / sky) ** 2)


@pytest.mark.parametrize("grid", [Healpix(8), Healpix(24), Healpix(64), Flat((20, 150))])
def test_tiles_hold_each_hole_once_among_its_true_neighbours(grid):
    holes = np.random.default_rng(0).permutation(grid.size)[:300]
    cover, found = TileCover(grid, holes), []
    for number, pixels in enumerate(cover.pixels(np.arange(cover.count))):
        which, y, x = cover.holes_in(number)
        np.testing.assert_array_equal(pixels[y, x], holes[which])
        for beside in (pixels[y + 1, x], pixels[y, x - 1]):
            is_neighbour = (grid.neighbours(holes[which]) == beside[:, None]).any(axis=1)
            assert is_neighbour[beside >= 0].all()
        found += list(which)
    assert sorted(found) == list(range(300))


def test_a_white_answer_moves_the_holes_as_far_as_the_exact_fill_errs():
    rng = np.random.default_rng(1)
    sky = ndimage.gaussian_filter(rng.normal(size=(64, 64)), 1.5) + 0.01 * rng.normal(size=(64, 64))
    seen = np.kron(rng.random((16, 16)) > 0.15, np.ones((4, 4))) > 0
    guess = inpaint(sky, seen, samples=0).mean
    tile = WhitenedTile(guess, seen, 0 * guess, np.ones_like(seen))
    answers = rng.normal(size=(4, 64, 64))
    changes = np.array([tile.correction(answer)[tile.free] for answer in answers])
    assert changes.std() == pytest.approx((sky - guess)[tile.free].std(), rel=0.3)
    learnt_from = tile.responses(np.arange(tile.free.sum())) @ answers[0].ravel()
    np.testing.assert_allclose(learnt_from, changes[0], atol=1e-3 * changes.std())


@pytest.mark.parametrize("grid", [Healpix(32), Flat((100, 140))])
def test_the_network_beats_the_exact_fill_on_unseen_filaments(grid):
    assert np.mean([error_over_the_exact_fills(*masked(grid, seed)) for seed in range(4)]) < 0.93


def test_it_does_no_harm_on_a_gaussian_logarithm_with_a_wide_hole():
    sky = np.exp(numbered_sky(Healpix(32), TEST_VIEWING, 5, TEST, 0)[0] / 50)
    assert error_over_the_exact_fills(sky, named_mask("galactic", Healpix(32), 0)) < 1.1


def test_it_is_the_default_for_a_foreground_on_a_surveys_image_with_zeros_outside():
    sky, seen = masked(Flat((128, 160)), 4)
    sky = sky**4 * (np.arange(160) < 120)
    wcs = enmap.geometry(pos=(0, 0), shape=sky.shape, res=1e-3)[1]
    with pytest.warns(Note, match="Filled its logarithm"):
        fill = inpaint(enmap.ndmap(sky, wcs), seen, seed=0)
    assert fill.method == "network"
    assert fill.samples[0][:, :112].min() > 0
    assert not fill.samples[0][:, 120:].any()


def test_a_foreground_network_that_does_harm_is_refused_or_passed_over(monkeypatch):
    sky, seen = masked(Flat((100, 140)), 0)
    model = skyreconnet.load_model(skyreconnet.shipped_model(preset="foreground"))
    last = model.get_layer("unet1_out")
    last.set_weights([-5 * weight for weight in last.get_weights()])
    with pytest.raises(ValueError, match="hidden as a trial"):
        inpaint(sky, seen, model=model)
    assert inpaint(sky, seen, model=model, check=False).method == "network"
    monkeypatch.setattr("skyreconnet.request.predictor", lambda _: model.predict_on_batch)
    with pytest.warns(Note, match="Used the exact fill"):
        assert inpaint(sky, seen, logarithm=True).method == "exact"
