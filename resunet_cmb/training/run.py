"""A whole run of `train_resunet`: fit, calibrate, save, score and draw."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from resunet_cmb.calibration import measure_b_transfer, measure_gains
from resunet_cmb.common.experiment import Curve
from resunet_cmb.common.outputs import write_json
from resunet_cmb.evaluation.pictures import draw_summary
from resunet_cmb.evaluation.scored_skies import noise_rows, noise_table, score
from resunet_cmb.evaluation.study import Study, calibration_skies
from resunet_cmb.models import ModelRecord, Trained
from resunet_cmb.patches import Gains
from resunet_cmb.stored_skies import held_out
from resunet_cmb.training.plan import WIDEST_BEAM, Plan

OUTPUTS = ("model.keras", "history.csv", "scores.json", "summary.png")


def train(plan: Plan, folder: Path, *, resume: bool = False) -> None:
    """Write OUTPUTS to `folder` and print the scores."""
    with plan.devices.scope():
        import keras

        from resunet_cmb.common.fitting import fit
        from resunet_cmb.training.guided_preset import GuidedPreset
        from resunet_cmb.training.paper_preset import PaperPreset

        preset = PaperPreset(plan) if plan.preset == "paper" else GuidedPreset(plan)
        plan.devices.require_divisible(preset.batch_size)
        keras.utils.set_random_seed(plan.seed)
        network = preset.build()
        preset.compile(network)
        options: dict[str, Any] = {
            "resume": resume,
            "settings": plan.settings(),
            "devices": plan.devices,
        }
        fit(network, preset.feed, preset.validation(), preset.schedule, folder, **options)
        weights = network.get_weights()
    if plan.devices.is_chief:
        trained = Trained(_record(plan), preset.for_users(weights))
        print("Calibrating A_ℓ.", flush=True)
        trained.record = replace(trained.record, gains=_calibrate(trained, plan))
        if plan.preset == "guided":
            transfer = measure_b_transfer(
                trained.estimator, plan.patch, calibration_skies(plan.test_skies) // 2
            )
            trained.record = replace(trained.record, b_transfer=transfer)
        trained.save(folder / "model.keras")
        _report(trained, plan, folder)


def _record(plan: Plan) -> ModelRecord:
    noise, beam = plan.experiment.noise, plan.experiment.beam
    return ModelRecord(
        preset=plan.preset,
        experiment=plan.experiment,
        noise_range=plan.noise_range or (noise, noise),
        beam_range=(0, max(beam, WIDEST_BEAM)) if plan.noise_range else (beam, beam),
        grid=plan.patch.grid,
        periodic=plan.periodic,
        spectra=plan.spectra,
        seed=plan.seed,
        training=plan.settings(),
    )


def _calibrate(trained: Trained, plan: Plan) -> Gains:
    """From paired skies, or from the validation split where we cannot draw more like it."""
    if plan.data is None or plan.data.header.sky == "flat" or plan.preset == "guided":
        return measure_gains(trained.estimator, plan.patch, calibration_skies(plan.test_skies))
    skies = held_out(plan.data, "validation", plan.test_skies)
    scores = score(trained.estimator, plan.patch, skies, {}, "Calibrating").biased
    return {name: Curve.of(scores.grid.ring_ell, scores.bias(name).value) for name in scores.fields}


def _report(trained: Trained, plan: Plan, folder: Path) -> None:
    patch = plan.patch
    study = Study(trained, patch, plan.test_skies, 0, plan.seed, plan.data)
    scored, skies, title = study.network, study.skies, study.title
    rows = noise_rows(scored, patch, plan.spectra)
    r_squared = {name: scored.biased.r_squared(name) for name in scored.biased.fields}
    summary = {"format_version": 1, "what": title, "r_squared": r_squared, "bands": rows}
    write_json(folder / "scores.json", summary)
    sky = skies.get(skies.indices[0])
    draw_summary(folder / "summary.png", title, sky, trained.estimator(sky.qu, patch), patch.grid)
    print(f"\n{title}", noise_table(rows), sep="\n")
    print("R²:", ", ".join(f"{name} {value:.3f}" for name, value in r_squared.items()))
