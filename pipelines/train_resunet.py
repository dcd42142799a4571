"""Train a network that recovers α, κ, τ and E from Q and U, and score it on unseen skies.

The default, the guided network, is ours and trains in minutes. --preset paper is the network
and recipe of Guzman and Meyers, which needs a GPU for hours. --recipe quick is ours for their
network, and takes about an hour on a CPU.

Examples:
  python -m pipelines.train_resunet --noise 1.0
  python -m pipelines.train_resunet --noise 0 --preset paper --recipe quick
"""

import argparse
from pathlib import Path

from pipelines import command, sky_options
from pipelines.command import positive_float, positive_int
from resunet_cmb.common.outputs import run_folder

SIZES = {
    "stages": "rounds of the estimator (guided: 6, and more below 0.6 µK-arcmin)",
    "skies": "skies to split 80:10:10 (paper: 70,000; guided skies are always fresh)",
    "width": "filters in the first block (paper: 64; quick: 16; guided: no such block)",
    "batch_size": "skies a step (guided: 2 a device; paper: 32; quick: 16 crops)",
    "epochs": "most epochs (guided: 8; paper: until it stops gaining; quick: 12)",
    "steps_per_epoch": "between validations (guided: 40; paper: the training split; quick: 750)",
}


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("train_resunet", __doc__)
    add = parser.add_argument
    sky_options.add_experiment(parser)
    add("--preset", choices=["guided", "paper"], default="guided", help="default: guided")
    command.add_recipe(parser)
    add("--crop", type=int, choices=[32, 64, 128], help="pixels a side that quick learns from (32)")
    add(
        "--refine",
        type=Path,
        metavar="MODEL",
        help="go on from this model of the quick recipe, with 6,000 whole skies of any experiment",
    )
    add(
        "--teacher",
        action="store_true",
        help="refine α and τ towards the guided network's estimates, which are less noisy targets",
    )
    add(
        "--r2-weight",
        type=positive_float,
        metavar="WEIGHT",
        help="above 1, quick favours the scales with most of each field's variance (default 1)",
    )
    add("--data", type=Path, metavar="FILE", help="train on this .h5, .tfrecord or .npz dataset")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under data/runs")
    add(
        "--noise-range",
        type=positive_float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="make one guided model for all these noise levels",
    )
    add("--widest-beam", type=positive_float, help="that such a model covers (default 5′)")
    add(
        "--outputs",
        type=int,
        choices=[3, 4],
        help="3 leaves α out of the paper's network and skies",
    )
    add(
        "--periodic",
        action=argparse.BooleanOptionalAction,
        help="skies that wrap around (default: for the paper preset only)",
    )
    for name, text in SIZES.items():
        add(f"--{name.replace('_', '-')}", type=positive_int, help=text)
    add("--learning-rate", type=positive_float, help="guided: 0.02; paper: 0.25; quick: 0.003")
    add("--minutes", type=positive_float, help="stop training after this long")
    add("--test-skies", type=positive_int, default=1000, help="skies to score on (default 1000)")
    command.add_seed(parser)
    sky_options.add_spectra(parser)
    command.add_long_run_options(parser)
    return parser


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    devices = command.chosen_devices(options)

    from pipelines.reports import TRAINING_OUTPUTS, report_training
    from resunet_cmb.training.plan import make_plan
    from resunet_cmb.training.run import train_resunet

    folder = run_folder(options.out, "train_resunet")
    names = (*SIZES, "preset", "noise", "beam", "data", "periodic", "outputs", "learning_rate")
    with command.claim_run(options, folder, *TRAINING_OUTPUTS) as outputs:
        plan = make_plan(
            **command.picked(options, *names, "minutes", "test_skies", "seed"),
            **command.picked(options, "recipe", "crop", "refine", "teacher", "r2_weight"),
            widest_beam=options.widest_beam,
            noise_range=options.noise_range and tuple(options.noise_range),
            spectra=sky_options.given_spectra(options),
            devices=devices,
        )
        if plan.preset == "guided":
            print("Training our guided network. For the paper's, pass --preset paper.")
        if study := train_resunet(plan, folder, resume=options.resume):
            report_training(study, folder)
            command.report_written(*outputs)


if __name__ == "__main__":
    command.run(main)
