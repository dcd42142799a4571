import csv
import json
from functools import partial

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import skyreconnet
from pipelines.train_skyreconnet import main
from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.learning import fit
from resunet_cmb.common.learning.recipe import Schedule
from skyreconnet.training import feeds, foregrounds, presets, run


def test_a_killed_run_on_images_resumes_and_its_model_fills_other_sizes(
    tmp_path, monkeypatch, capsys
):
    images = gaussian_filter(np.random.default_rng(0).normal(size=(20, 24, 24)), (0, 2, 2))
    np.save(tmp_path / "images.npy", images)
    line = f"--data {tmp_path}/images.npy --out {tmp_path}/run --epochs 3 --steps-per-epoch 10"
    line += " --width 2 --batch-size 2"
    recipe_for, write_csv = presets.recipe_for, fit.write_csv

    def killed_after_writing(*arguments):
        write_csv(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "recipe_for", partial(recipe_for, levels=1, steps=2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit, "write_csv", killed_after_writing)
        main(line.split())
    assert not (tmp_path / "run" / "model.keras").exists()
    with pytest.raises(ValueError, match="epochs was 3, and is now 5"):
        main([*line.split(), "--resume", "--epochs", "5"])
    main([*line.split(), "--resume"])

    assert "Resuming after epoch 1" in capsys.readouterr().out
    history = list(csv.DictReader((tmp_path / "run" / "history.csv").read_text().splitlines()))
    assert len(history) == 3
    assert float(history[-1]["val_loss"]) < float(history[0]["val_loss"])
    errors = json.loads((tmp_path / "run" / "scores.json").read_text())["error_in_mask"]
    assert errors["exact"] < errors["diffusive"] < errors["zeros"]
    model = skyreconnet.load_model(tmp_path / "run" / "model.keras")
    assert model.record["steps"] == 30
    image = np.hstack(images[-2:])
    seen = np.random.default_rng(1).random(image.shape) > 0.1
    mean = skyreconnet.inpaint(image, seen, model=model, samples=0).mean
    assert np.std((mean - image)[~seen]) < 0.6 * image.std()


def test_the_fast_network_learns_on_a_sphere_and_scores_the_same_once_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "recipe_for", partial(presets.recipe_for, levels=1, stages=1, steps=4))
    line = f"--nside 8 --width 2 --epochs 3 --steps-per-epoch 15 --test-maps 3 --out {tmp_path}/a"
    main(line.split())
    history = list(csv.DictReader((tmp_path / "a" / "history.csv").read_text().splitlines()))
    assert float(history[-1]["val_loss"]) < float(history[0]["val_loss"])
    main(f"--score {tmp_path}/a/model.keras --test-maps 3 --out {tmp_path}/b".split())
    trained, saved = (
        json.loads((tmp_path / name / "scores.json").read_text())["error_in_mask"] for name in "ab"
    )
    assert saved == pytest.approx(trained, rel=1e-3)
    assert saved["exact, true spectrum"] < saved["zeros"]
    assert saved["network"] < saved["zeros"]
    assert sorted(path.name for path in (tmp_path / "b").iterdir()) == [
        "scores.json",
        "summary.png",
    ]


def test_the_foreground_network_learns_and_is_scored_on_unseen_filaments(tmp_path, monkeypatch):
    monkeypatch.setattr(foregrounds, "GRIDS", (Healpix(32),))
    monkeypatch.setattr(foregrounds, "_VALIDATION_BATCHES", 4)
    line = "--preset foreground --width 4 --epochs 2 --steps-per-epoch 20 --batch-size 4"
    main([*line.split(), "--test-maps", "1", "--out", str(tmp_path)])
    history = list(csv.DictReader((tmp_path / "history.csv").read_text().splitlines()))
    assert float(history[-1]["loss"]) < 0  # the logarithm of its error over the exact fill's
    errors = json.loads((tmp_path / "scores.json").read_text())["error_in_mask"]
    assert errors["network"] < errors["diffusive"]
    assert skyreconnet.load_model(tmp_path / "model.keras").record.preset == "foreground"


def test_the_paper_preset_is_the_papers_schedule():
    data = feeds.paper_skies(Healpix(16), 0)
    recipe = presets.recipe_for("paper", data, 1)
    assert (data.training_count, len(data.validation)) == (850, 150)
    assert (recipe.batch_size, recipe.learning_rate) == (25, 1e-4)
    assert recipe.schedule == Schedule(
        epochs=10_000,
        steps_per_epoch=34,
        plateau_patience=50,
        plateau_factor=0.75,
        min_learning_rate=1e-6,
        stop_patience=250,
        stop_only_at_floor=True,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nside 512", "Nside 8 to 128"),
        ("--preset paper --nside 8", "Nside 16 to"),
        ("--nside 8 --mask missing.fits", "no file missing.fits"),
        ("--mixed-precision", "needs float32"),
        ("--nside 8 --width 3", "must be even"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, line, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        main([*line.split(), "--out", str(tmp_path / "run")])
    assert not (tmp_path / "run").exists()
