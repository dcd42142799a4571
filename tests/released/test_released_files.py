"""Files that release 0.1.0 wrote, with what that release made of them. Never rewrite them."""

import tarfile
from pathlib import Path

import healpy as hp
import numpy as np
import pytest

import resunet_cmb
import skyreconnet
from resunet_cmb.common.io.datasets import open_dataset
from resunet_cmb.common.io.maps import read_sky
from tests.helpers import relative_difference


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def expected_of(folder, name):
    with np.load(folder / "expected.npz") as stored:
        return {key.split("/")[1]: stored[key] for key in stored if key.startswith(f"{name}/")}


@pytest.mark.parametrize(("name", "noise"), [("resunet_guided", 2.0), ("resunet_paper", 1.0)])
def test_a_reconstruction_model_gives_the_same_maps(folder, name, noise):
    expected = expected_of(folder, name)
    model = resunet_cmb.load_model(folder / f"{name}.keras")
    assert (model.record.experiment.noise, model.record.seed) == (noise, 0)
    maps = resunet_cmb.reconstruct(*np.moveaxis(expected.pop("qu"), -1, 0), noise, model=model)
    assert relative_difference(maps.unbiased().e[::4, ::4], expected.pop("unbiased_e")) < 1e-3
    for field, values in expected.items():
        # τ shares an FFT with E, whose rounding errors are 2e-3 of it and differ between CPUs.
        tolerance = 4e-3 if (name, field) == ("resunet_guided", "tau") else 1e-3
        assert relative_difference(getattr(maps, field)[::4, ::4], values) < tolerance


@pytest.mark.parametrize("noise", [0.0, 0.2, 1.0])
def test_a_shipped_model_gives_the_same_lensing_of_the_same_seed(folder, noise):
    sky = resunet_cmb.simulate(noise, seed=21)
    kappa = resunet_cmb.reconstruct(sky.q, sky.u, noise).kappa[::4, ::4]
    tolerance = 5e-3 if noise == 0.2 else 1e-3  # the head that it had then moved κ by 4e-3
    assert relative_difference(kappa, expected_of(folder, f"shipped_{noise}")["kappa"]) < tolerance


@pytest.mark.parametrize("kind", ["fast", "paper", "image"])
def test_an_inpainting_model_gives_the_same_fill(folder, kind):
    expected = expected_of(folder, f"skyreconnet_{kind}")
    model = skyreconnet.load_model(folder / f"skyreconnet_{kind}.keras")
    assert model.record["steps"] == (20 if kind == "paper" else 10)
    hidden = np.isnan(expected["sky"])
    mean = skyreconnet.inpaint(expected["sky"], model=model, samples=0, check=False).mean
    assert relative_difference(mean[hidden], expected["mean"][hidden]) < 1e-3
    if kind == "paper":  # twenty steps have taught it next to nothing
        with pytest.raises(ValueError, match="times the diffusive fill's"):
            skyreconnet.inpaint(expected["sky"], model=model, samples=0)


@pytest.mark.parametrize("suffix", [".h5", ".tfrecord"])
@pytest.mark.parametrize("sky", ["flat", "full"])
def test_a_dataset_holds_the_same_skies(folder, sky, suffix):
    data = open_dataset(folder / f"{sky}{suffix}")
    assert (data.header.sky, data.header.count, data.header.seed) == (sky, 3, 3)
    np.testing.assert_equal(data.read(range(3)), expected_of(folder, sky))


def test_a_fill_opens_with_both_of_its_samples(folder):
    for number in (0, 1):
        sky = read_sky(folder / "fill.fits", columns=number)
        np.testing.assert_array_equal(
            sky.values[0, 0], hp.read_map(folder / "fill.fits", hdu=number + 1)
        )
        assert (sky.unit, sky.form.frame, sky.form.nested) == ("uK", "G", True)
