"""A whole run of `train_resunet`: fit, calibrate and save."""

from dataclasses import replace
from pathlib import Path

from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.learning.archive import save_archive
from resunet_cmb.common.learning.recipe import QUICK
from resunet_cmb.common.learning.run import train
from resunet_cmb.common.notices import log
from resunet_cmb.estimators.gains import measure_b_transfer, measure_gains
from resunet_cmb.estimators.interface import Gains
from resunet_cmb.estimators.record import ModelRecord
from resunet_cmb.evaluation.scored_skies import score
from resunet_cmb.evaluation.stored_skies import held_out
from resunet_cmb.evaluation.study import Study, calibration_skies
from resunet_cmb.models import Trained
from resunet_cmb.training.guided_preset import GuidedLesson
from resunet_cmb.training.paper_preset import PaperLesson
from resunet_cmb.training.plan import Plan
from resunet_cmb.training.quick_recipe import QuickLesson

_LESSONS: dict[str, type[GuidedLesson | PaperLesson | QuickLesson]] = {
    "guided": GuidedLesson,
    "paper": PaperLesson,
    QUICK: QuickLesson,
}


def train_resunet(plan: Plan, folder: Path, *, resume: bool = False) -> Study | None:
    """Write model.keras and history.csv to `folder`, and return the model's trial on unseen skies.

    Of several hosts, only the first saves. The others return None.
    """
    lesson = _LESSONS[QUICK if plan.recipe == QUICK else plan.preset](plan)
    learnt = train(
        lesson,
        folder,
        seed=plan.seed,
        settings=plan.settings(),
        resume=resume,
        devices=plan.devices,
    )
    if not plan.devices.is_chief:
        return None
    noise = plan.experiment.noise
    record = ModelRecord(
        preset=plan.preset,
        experiment=plan.experiment,
        noise_range=plan.noise_range or (noise, noise),
        beam_range=plan.beam_range,
        pixel_range=plan.pixel_range,
        grid=plan.patch.grid,
        periodic=plan.periodic,
        spectra=plan.spectra,
        seed=plan.seed,
        training=learnt.settings,
    )
    trained = Trained(record, lesson.for_users(learnt.weights))
    log.info("Calibrating A_ℓ.")
    record = replace(record, gains=_calibrate(trained, plan))
    if record.architecture.makes_b:
        skies = calibration_skies(plan.test_skies) // 2
        record = replace(
            record, b_transfer=measure_b_transfer(trained.estimator, plan.patch, skies)
        )
    save_archive(trained.model, record, folder / "model.keras")
    return Study(
        replace(trained, record=record), plan.patch, plan.test_skies, 0, plan.seed, plan.data
    )


def _calibrate(trained: Trained, plan: Plan) -> Gains:
    """From paired skies, or from the validation split where we cannot draw more like it."""
    tapers = trained.record.architecture.tapers
    if plan.data is None or plan.data.header.sky == "flat" or not tapers:
        return measure_gains(trained.estimator, plan.patch, calibration_skies(plan.test_skies))
    skies = held_out(plan.data, "validation", plan.test_skies)
    scores = score(trained.estimator, plan.patch, skies, {}, "Calibrating").biased
    return {name: Curve.of(scores.grid.ring_ell, scores.bias(name).value) for name in scores.fields}
