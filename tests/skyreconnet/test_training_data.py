from itertools import islice

import h5py
import healpy as hp
import numpy as np
import pytest

from resunet_cmb.common.geometry import Flat, Healpix
from resunet_cmb.common.io.datasets import Header, write_dataset
from skyreconnet.masks import varied_mask
from skyreconnet.skies import dataset_recipe
from skyreconnet.training import feeds
from skyreconnet.training.presets import recipe_for


def first_batches(data, first_step, count):
    batches = feeds.training_batches(
        data, lambda rng: varied_mask(data.grid, rng), 2, 0, first_step
    )
    return np.array([[*inputs, target] for inputs, target in islice(batches, count)])


def test_both_formats_give_the_same_batches_and_go_on_from_any_step(tmp_path):
    sources = []
    for name in ("skies.h5", "skies.tfrecord"):
        write_dataset(tmp_path / name, *dataset_recipe(nside=8, count=10, seed=0), workers=1)
        sources.append(feeds.stored_maps([tmp_path / name], 0, 20))
    batches = first_batches(sources[0], 0, 6)
    np.testing.assert_array_equal(first_batches(sources[1], 3, 3), batches[3:])
    masked, mask, target = batches[0, :, 0]
    assert not masked[mask == 0].any()
    assert target[mask == 1].std() == pytest.approx(1, abs=1e-5)


def test_fresh_skies_go_on_from_any_step_and_never_repeat():
    data = feeds.fresh_skies(Healpix(8), 0, miniature=True)
    batches = first_batches(data, 0, 3)
    np.testing.assert_array_equal(first_batches(data, 2, 1), batches[2:])
    assert len(np.unique(batches[:, 2, :, 0])) == 6


@pytest.mark.parametrize("name", ["own.npy", "own.h5"])
def test_no_map_serves_in_two_splits(tmp_path, name):
    images = np.arange(20.0)[:, None, None] + np.eye(16)
    np.save(tmp_path / "own.npy", images)
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["dust"] = images
    data = feeds.stored_maps([tmp_path / name], 0, 20)
    batches = islice(data.training(2, 0), 20)
    training = np.concatenate([maps() if callable(maps) else maps for maps in batches])
    splits = [{int(image[1]) for image in maps} for maps in (training, data.validation, data.test)]
    assert data.grid == Flat((16, 16))
    assert sorted(number for split in splits for number in split) == list(range(20))


def test_unfit_data_are_refused_before_training(tmp_path):
    with h5py.File(tmp_path / "gaps.h5", "w") as file:
        file["t"] = np.where(np.eye(10, 768), np.nan, 1.0)
    flat = Header("flat", 3, {"q": (8, 8)})
    write_dataset(tmp_path / "flat.h5", flat, lambda index: {"q": np.eye(8)}, workers=1)
    np.save(tmp_path / "few.npy", np.random.default_rng(0).normal(size=(4, 16, 16)))
    for name, message in {
        "gaps.h5": "has gaps",
        "flat.h5": "not whole skies",
        "few.npy": "5 or more",
    }.items():
        with pytest.raises(ValueError, match=message):
            feeds.stored_maps([tmp_path / name], 0, 20)


@pytest.mark.parametrize(("bent", "width"), [(False, 4), (True, 16)])
def test_the_maps_and_not_their_format_choose_the_architecture(tmp_path, bent, width):
    make = dataset_recipe(nside=16, count=6, seed=0)[1]
    skies = np.array([make(index)["t"] for index in range(6)])
    skies = np.exp(skies / 30) if bent else skies
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["t"] = skies
    np.save(tmp_path / "own.npy", skies)
    (tmp_path / "fits").mkdir()
    for index, sky in enumerate(skies):
        hp.write_map(tmp_path / "fits" / f"{index}.fits", sky)
    for name in ("own.h5", "own.npy", "fits"):
        data = feeds.stored_maps([tmp_path / name], 0, 20)
        assert recipe_for("fast", data, 1).architecture["width"] == width
