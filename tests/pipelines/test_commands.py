import csv
import json
import os
from itertools import islice

import numpy as np
import pytest
from astropy.io import fits

import resunet_cmb
from pipelines import benchmark, evaluate_resunet, figures, reconstruct, simulate, train_resunet
from pipelines.__main__ import COMMANDS
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import Spectra
from resunet_cmb.training.guided_preset import GuidedLesson
from resunet_cmb.training.plan import Plan
from tests.helpers import correlation, run_python
from tests.resunet_cmb.test_inputs import QU, SKY, write


def run(command, *words):
    command.main([str(word) for word in words])


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_loads_no_framework(name):
    result = run_python("-X", "importtime", "-m", f"pipelines.{name}", "--help", check=True)
    assert f"  python -m pipelines.{name} " in result.stdout
    assert not {"keras", "tensorflow", "matplotlib"} & set(result.stderr.split())


def test_simulating_and_quadratic_estimates_load_no_framework():
    script = "import resunet_cmb as r, sys; s = r.simulate(1); r.quadratic_estimate(s.q, s.u, 1)"
    run_python("-c", f"{script}; assert 'keras' not in sys.modules", check=True)


def test_bad_input_gives_one_message_and_no_output(tmp_path):
    path = write(tmp_path / "map.fits", QU, BUNIT="uK")
    result = run_python(
        "-m", "pipelines.reconstruct", path, "--noise", 2, "--out", tmp_path / "o.fits"
    )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: The map's small-scale power")
    assert len(result.stderr.splitlines()) == 1
    assert os.listdir(tmp_path) == ["map.fits"]


def test_reconstruct_runs_the_quadratic_estimators_and_measures_the_noise(tmp_path):
    path, out = write(tmp_path / "map.fits", QU, BUNIT="uK"), tmp_path / "out.fits"
    options = "--beam", 1.4, "--stripes", 10, 0, "--spectra", tmp_path / "s.csv", "--out", out
    run(reconstruct, path, "--quadratic", "--with-ee", "--simulations", 14, *options)
    planes, header = fits.getdata(out, header=True)
    expected = resunet_cmb.quadratic_estimate(QU, beam=1.4, stripes=(10, 0), with_ee=True)
    np.testing.assert_allclose(planes[1], expected.kappa, atol=1e-4)
    assert header["NOISE"] == pytest.approx(1, abs=0.05)
    assert 0 < json.loads((tmp_path / "s_amplitude.json").read_text())["goodness"]["p_value"] < 1
    with pytest.raises(ValueError, match="are for --quadratic"):
        run(reconstruct, path, "--noise", 1, "--with-ee", "--out", tmp_path / "other.fits")


def test_reconstruct_writes_its_planes_and_spectra_and_overwrites_nothing(tmp_path):
    path, out = write(tmp_path / "map.fits", QU, BUNIT="uK"), tmp_path / "out.fits"
    run(
        reconstruct,
        path,
        "--noise",
        1,
        "--out",
        out,
        "--spectra",
        tmp_path / "s.csv",
        "--simulations",
        10,
    )
    planes, header = fits.getdata(out, header=True)
    assert planes.shape == (6, 128, 128)
    assert header["CDELT1"] == pytest.approx(QU.wcs.wcs.cdelt[0])
    assert correlation(planes[1, :, ::-1], SKY.kappa) > 0.55
    assert correlation(planes[3, :, ::-1], SKY.e) > 0.95
    assert (tmp_path / "out.png").exists()
    rows = rows_of(tmp_path / "s.csv")
    assert list(rows[0]) == ["field", "l_min", "l_max", "cl", "sigma"]
    covariance = np.loadtxt(tmp_path / "s_covariance.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(np.diag(covariance), [float(row["sigma"]) ** 2 for row in rows])
    with pytest.raises(ValueError, match="--overwrite"):
        run(reconstruct, path, "--noise", 1, "--out", out)
    with pytest.raises(ValueError, match="one of the inputs"):
        run(reconstruct, path, "--noise", 1, "--out", path, "--overwrite")


def test_the_guided_network_trains_and_its_model_reconstructs(tmp_path):
    sizes = "--stages", 2, "--width", 4, "--epochs", 3, "--steps-per-epoch", 6, "--test-skies", 12
    run(train_resunet, "--noise", 2, *sizes, "--out", tmp_path)
    losses = [float(row["val_loss"]) for row in rows_of(tmp_path / "history.csv")]
    assert losses[-1] < losses[0]
    assert json.loads((tmp_path / "scores.json").read_text())["r_squared"]["e"] > 0.9
    assert resunet_cmb.load_model(tmp_path / "model.keras").record.noise_range == (2, 2)
    with pytest.raises(ValueError, match="batch_size was 2, and is now 4"):
        run(train_resunet, "--noise", 2, *sizes, "--out", tmp_path, "--resume", "--batch-size", 4)
    with pytest.raises(ValueError, match="This model is for 2 µK"):
        resunet_cmb.reconstruct(SKY.q, SKY.u, 1.0, model=tmp_path / "model.keras")


def test_the_papers_network_trains_from_a_dataset_and_loads_with_keras_alone(tmp_path):
    data, model = tmp_path / "skies.tfrecord", tmp_path / "model.keras"
    run(simulate, "--noise", 1, "--count", 40, "--periodic", "--workers", 1, "--out", data)
    line = "-m pipelines.train_resunet --noise 1 --preset paper --width 8 --batch-size 4 --epochs 2"
    # TensorFlow picks oneDNN's kernels by itself on newer CPUs, and some crash on narrow layers.
    onednn = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    words = *line.split(), "--test-skies", 4, "--data", data, "--out", tmp_path
    trained = run_python(*words, env=onednn)
    assert trained.returncode == 0, trained.stderr
    assert np.isfinite([float(row["loss"]) for row in rows_of(tmp_path / "history.csv")]).all()
    np.save(tmp_path / "qu.npy", SKY.qu[None])
    script = (
        "import keras, numpy; model = keras.models.load_model('model.keras');"
        "numpy.save('e.npy', model.predict(numpy.load('qu.npy'))['e'][0])"
    )
    run_python("-c", script, cwd=tmp_path, check=True)
    found = resunet_cmb.reconstruct(SKY.q, SKY.u, 1.0, model=model)
    # Batch norms that have not settled can give the map any size.
    np.testing.assert_allclose(np.load(tmp_path / "e.npy"), found.e, atol=1e-4 * found.e.std())
    assert found.b is None
    with pytest.raises(ValueError, match="only whole 128"):
        resunet_cmb.reconstruct(SKY.q[:100], SKY.u[:100], 1.0, model=model)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--noise", 1, "--outputs", 3], "--preset paper"),
        (["--noise", 1, "--mixed-precision"], "float32"),
        (["--noise", 1, "--resume"], "--out"),
        (["--noise", 1, "--noise-range", 2, 5], "--noise-range"),
        (["--noise", 7], "beam"),
    ],
)
def test_training_refuses_options_that_do_not_go_together(words, cause):
    with pytest.raises(ValueError, match=cause):
        run(train_resunet, *words)


def test_evaluation_measures_noise_and_runs_the_papers_tests(tmp_path):
    counts = "--count", 24, "--test-count", 12
    run(evaluate_resunet, "--noise", 1, *counts, "--out", tmp_path)
    kappa = [row for row in rows_of(tmp_path / "noise.csv") if row["field"] == "kappa"][2]
    assert float(kappa["noise"]) < 0.6 * float(kappa["quadratic"])
    for row in rows_of(tmp_path / "null.csv"):
        assert abs(float(row["correlation_with_kappa"])) < 5 * float(
            row["correlation_with_kappa_error"]
        )
    louder, fainter = (
        row for row in rows_of(tmp_path / "fixed_fields.csv") if row["l_min"] == "50"
    )
    assert float(louder["truth"]) / float(fainter["truth"]) == pytest.approx(0.014 / 0.0016, 1e-3)


def test_figures_are_drawn_and_redrawn_from_their_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("resunet_cmb.figures.studies.PAPER_BEAMS", [1.0])
    run(figures, "resunet", "--count", 4, "--out", tmp_path)
    assert len(list(tmp_path.glob("figure_?.png"))) == 7
    assert "4 periodic patches" in str(np.load(tmp_path / "figure_5.npz")["source"])
    drawn = (tmp_path / "figure_5.png").read_bytes()
    monkeypatch.setattr("resunet_cmb.figures.study", None)
    run(figures, "resunet", 5, "--redraw", "--pdf", "--overwrite", "--out", tmp_path)
    assert (tmp_path / "figure_5.png").read_bytes() == drawn
    assert (tmp_path / "figure_5.pdf").read_bytes().startswith(b"%PDF")


def test_the_benchmark_times_a_case_with_its_peer(tmp_path):
    assert {case.peer for case in benchmark.all_cases().values()} <= {None, *benchmark.all_cases()}
    run(benchmark, "--only", "quadratic estimates, one patch", "--out", tmp_path / "t.json")
    cases = json.loads((tmp_path / "t.json").read_text())["cases"]
    assert list(cases) == ["symlens engine", "quadratic estimates, one patch"]
    peer, ours = cases.values()
    assert ours["peer"] == "symlens engine"
    assert ours["speedup"] == pytest.approx(peer["seconds"] / ours["seconds"])
    assert 0.01 < ours["peak_gb"] < 100


def test_an_internal_error_is_not_shown_as_the_users():
    script = (
        "import resunet_cmb.simulation as s; from pipelines import command, simulate;"
        "s._grid = lambda *_: s.Flat((8, 8), __import__('numpy').ones(2));"
        "command.run(lambda: simulate.main('--noise 1 --count 3'.split()))"
    )
    result = run_python("-c", script)
    assert result.returncode == 1
    assert "Traceback" in result.stderr
    assert result.stderr.splitlines()[-1].startswith("This is an internal error")


def test_reconstruct_refuses_an_output_that_is_not_fits(tmp_path):
    path = write(tmp_path / "map.fits", QU, BUNIT="uK")
    with pytest.raises(ValueError, match=r"must end in \.fits"):
        run(reconstruct, path, "--noise", 1, "--out", tmp_path / "x.npy")


def test_guided_validation_has_masks_and_extra_noise_of_its_own():
    lesson = GuidedLesson(Plan("guided", Experiment.of(1.0), Spectra.of(), periodic=False))
    training, validation = (
        np.concatenate([inputs["weights"] for inputs, _ in islice(batches, 3)])
        for batches in (lesson.feed(0), lesson.validation())
    )
    plain, holes, uneven = 0, 3, 5
    np.testing.assert_array_equal(training[plain], validation[plain])
    for kind in (holes, uneven):
        assert (training[kind, ..., 0] != validation[kind, ..., 0]).any()
