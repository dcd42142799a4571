import healpy as hp
import numpy as np
import pytest

from resunet_cmb.common.plotting import load_numbers, picture, save_numbers
from skyreconnet.figures import FIGURES, study, trials


@pytest.fixture(scope="module")
def small_study():
    return study(models=[], count=3, full=False, seed=0, mask="galactic")


@pytest.mark.parametrize("number", [1, 3, 8, 9, 10, 11])
def test_a_figure_is_drawn_from_its_saved_numbers(small_study, tmp_path, number):
    save_numbers(tmp_path / "numbers.npz", FIGURES[number].compute(small_study))
    with picture(tmp_path / "figure.png", FIGURES[number].size) as figure:
        FIGURES[number].draw(figure, load_numbers(tmp_path / "numbers.npz"))
    texts = [text.get_text() for axes in figure.axes for text in axes.texts]
    if number == 1:
        assert {"unet4\n192×64×1", "decoder4\n12×4×128"} <= set(texts)
    else:
        assert "synthetic Galactic mask" in figure.get_suptitle()
        assert f"{1 if number < 10 else 3} unseen sk" in figure.get_suptitle()


def test_the_spectra_are_anafast_of_the_maps_over_the_beam(small_study):
    assert list(FIGURES) == list(range(1, 12))
    maps, spectra = FIGURES[8].compute(small_study), FIGURES[9].compute(small_study)
    beam = hp.gauss_beam(np.deg2rad(0.92), 128)
    for name in ("target", "mean", "sample"):
        expected = hp.anafast(maps[name].astype(float), lmax=128) / beam**2
        np.testing.assert_allclose(spectra[name][0, 2:], expected[2:], rtol=1e-3)


def test_offline_the_galactic_mask_is_synthetic_and_says_so(monkeypatch):
    def offline():
        raise ValueError("Could not download Planck's mask.")

    monkeypatch.setattr(trials, "fetch_planck_mask", offline)
    numbers = FIGURES[3].compute(study(models=[], count=None, full=False, seed=0))
    assert "not Planck's (22% hidden)" in numbers["caption"]
