"""The paper's ResUNet: what each recipe feeds it, and what the shipped copies have learnt."""

import json
from functools import partial
from itertools import islice

import numpy as np
import pytest
from pixell import enmap

import resunet_cmb
from pipelines import figures, train_resunet
from resunet_cmb.common.flat_skies import Simulator, Stream
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.learning import devices
from resunet_cmb.estimators import paper
from resunet_cmb.evaluation.scored_skies import forecast_bands
from resunet_cmb.evaluation.study import open_study
from resunet_cmb.training.paper_preset import PaperLesson
from resunet_cmb.training.plan import make_plan
from resunet_cmb.training.quick_recipe import QuickLesson
from tests.helpers import GRID, correlation, relative_difference, run_python


def plan(**options):
    fixed = {"noise": 0.0, "beam": None, "data": None, "periodic": None, "outputs": None}
    return make_plan(preset="paper", spectra={}, **fixed | options)


def test_the_published_recipe_has_the_authors_target_amplitude_and_plateau():
    lesson = PaperLesson(plan(skies=10, batch_size=1))
    assert lesson.recipe.schedule.plateau_delta == 1e-4
    ratio = lesson.plan.spectra.alpha[100] / plan(recipe="quick").spectra.alpha[100]
    assert ratio == pytest.approx(0.0144 / 0.014)

    mean, deviation = lesson.moments["e"]
    target = lesson.validation()[0][1]["e"][0] * deviation + mean
    e = lesson.data.read(lesson.data.split("validation")[:1])["e"][0]
    wcs = enmap.geometry(pos=(0, 0), shape=GRID.shape, res=GRID.step, proj="plain")[1]
    qu = enmap.harm2map(enmap.fft(enmap.ndmap(np.array([e, 0 * e]), wcs)), spin=2)
    expected = enmap.ifft(enmap.map2harm(qu * GRID.paper_taper(), spin=2)).real[0]
    assert relative_difference(target, expected) < 0.01
    assert 0.04 < relative_difference(target, e * GRID.paper_taper()) < 0.15


def test_loud_fields_fade_to_the_true_skies():
    lesson = QuickLesson(plan(recipe="quick", crop=128, batch_size=2, epochs=1, steps_per_epoch=10))
    simulator, deviations = Simulator(Experiment.of(0), periodic=True), lesson.crops.deviations
    for step, is_true in ((0, False), (9, True)):
        qu, targets = next(lesson.feed(step))
        sky = simulator.sky(0, step, stream=Stream.TRAINING)
        assert (relative_difference(qu[0] * deviations["q"], sky.qu) < 1e-5) == is_true
        pair = targets["alpha"] * deviations["alpha"]
        np.testing.assert_allclose(pair, [sky.alpha, -sky.alpha], atol=1e-7)


def test_other_processes_prepare_the_same_batches(monkeypatch):
    lesson = QuickLesson(plan(recipe="quick", crop=64, batch_size=2))
    alone = list(islice(lesson.feed(0), 3, 10))
    monkeypatch.setattr(devices, "has_gpu", lambda: True)
    monkeypatch.setattr(devices, "available_cores", lambda: 3)
    np.testing.assert_equal(list(islice(lesson.feed(3), 7)), alone)


def test_the_quick_recipe_learns_e_within_seconds(tmp_path, monkeypatch):
    # The batch norms' running statistics would lag a run this short.
    monkeypatch.setattr(paper, "ResidualBlocks", partial(paper.ResidualBlocks, momentum=0.8))
    line = "--noise 0 --preset paper --recipe quick --width 4 --batch-size 4 --learning-rate 0.01"
    sizes = "--epochs 2 --steps-per-epoch 50 --test-skies 4"
    train_resunet.main([*line.split(), *sizes.split(), "--out", str(tmp_path)])
    assert json.loads((tmp_path / "scores.json").read_text())["r_squared"]["e"] > 0.3


def test_refining_starts_from_the_model_and_goes_on_with_new_skies_at_their_true_size():
    shipped = resunet_cmb.shipped_model(0, preset="paper")
    lesson = QuickLesson(plan(recipe="quick", refine=shipped))
    network, deviations = lesson.build(), lesson.crops.deviations
    qu, targets = next(lesson.feed(0))
    found = np.asarray(network(qu, training=True)["kappa"])
    expected = resunet_cmb.load_model(shipped)(qu * deviations["q"])["kappa"]
    assert relative_difference(found * deviations["kappa"] * GRID.paper_taper(), expected) < 1e-3
    assert correlation(found, targets["kappa"]) > 0.7
    first = Simulator(Experiment.of(0), periodic=True).sky(0, 0, stream=Stream.TRAINING)
    assert abs(correlation(targets["e"][0], first.e)) < 0.2


def test_a_teacher_gives_targets_that_are_the_truth_on_average_for_another_experiment():
    start = resunet_cmb.shipped_model(0, preset="paper")
    lesson = QuickLesson(plan(noise=1.0, recipe="quick", refine=start, teacher=True, batch_size=8))
    _, targets = next(lesson.feed(0))
    first = lesson.plan.round * 2**32
    truth = lesson.simulator.skies(0, range(first, first + 8), stream=Stream.TRAINING)
    alpha, kappa = (targets[name] * lesson.crops.deviations[name] for name in ("alpha", "kappa"))
    assert relative_difference(kappa, truth.kappa) < 1e-6
    assert alpha.var() < 0.4 * truth.alpha.var()
    assert np.sum(alpha * truth.alpha) / np.sum(alpha**2) == pytest.approx(1, abs=0.2)
    with pytest.raises(ValueError, match="needs a model to `refine`"):
        plan(recipe="quick", teacher=True)


@pytest.mark.parametrize(
    ("noise", "preset", "options", "cause"),
    [
        (0, "guided", {}, "a model of the quick recipe"),
        (0, "paper", {"teacher": True, "periodic": False}, "`teacher` needs periodic skies"),
        (0, "paper", {"width": 8}, "has `width` 16"),
        (0, "paper", {"recipe": None}, 'for `recipe="quick"` only'),
    ],
)
def test_a_model_that_cannot_be_refined_is_refused(noise, preset, options, cause):
    with pytest.raises(ValueError, match=cause):
        plan(
            refine=resunet_cmb.shipped_model(noise, preset=preset), **{"recipe": "quick"} | options
        )


def test_the_offsets_that_crops_leave_are_removed():
    lesson = QuickLesson(plan(recipe="quick", width=2))
    network = lesson.build()
    paper.shift_output(network, "kappa", 50.0)
    qu = resunet_cmb.simulate(0.0, periodic=True, seed=3).qu[None]
    assert np.mean(network(qu[:, :32, :32] / 100)["kappa"]) > 40
    kappa = np.asarray(lesson.for_users(network.get_weights())(qu)["kappa"])
    assert abs(kappa.mean()) < 0.2 * kappa.std()


@pytest.mark.parametrize(("noise", "gains"), [(0, {"alpha": 4, "kappa": 3}), (1, {"kappa": 1.2})])
def test_the_shipped_copies_beat_the_plain_quadratic_estimator(noise, gains):
    model, edges = resunet_cmb.shipped_model(noise, preset="paper"), (250, 1000)
    study = open_study(Experiment.of(noise), model=model, count=24, seed=4, periodic=True)
    for name, gain in gains.items():
        plain = forecast_bands(study.patch, study.spectra, name, edges)["plain"]
        assert 0 < study.network.smooth_noise(name, edges) < plain / gain


def test_a_shipped_copy_opens_with_keras_alone_and_sees_tau_apart_from_lensing(tmp_path):
    simulator = Simulator(Experiment.of(0), periodic=True)
    plus, minus = (simulator.skies(8, range(2), scale={"tau": sign}) for sign in (1, -1))
    np.save(tmp_path / "qu.npy", np.concatenate([plus.qu, minus.qu]))
    script = (
        "import keras, numpy, sys; model = keras.saving.load_model(sys.argv[1]);"
        "numpy.save('tau', model.predict(numpy.load('qu.npy'))['tau']);"
        "assert 'resunet_cmb' not in sys.modules"
    )
    run_python("-c", script, resunet_cmb.shipped_model(0, preset="paper"), cwd=tmp_path, check=True)
    tau = np.load(tmp_path / "tau.npy")
    assert correlation(tau[:2] - tau[2:], plus.tau * GRID.paper_taper()) > 0.2


def test_the_figures_come_from_the_papers_architecture(tmp_path):
    figures.main(["resunet", "2", "--preset", "paper", "--count", "3", "--out", str(tmp_path)])
    with np.load(tmp_path / "figure_2.npz") as numbers:
        assert "quick recipe" in str(numbers["source"])
        assert correlation(numbers["truth"][0], numbers["estimate"][0]) > 0.4
    with pytest.raises(ValueError, match="No shipped model covers"):
        resunet_cmb.shipped_model(2.0, preset="paper")
