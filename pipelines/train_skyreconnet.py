"""Train an inpainting network, and score it on unseen maps beside the exact fill.

Examples:
  python -m pipelines.train_skyreconnet --out runs/fast
  python -m pipelines.train_skyreconnet --preset paper --mask planck
  python -m pipelines.train_skyreconnet --preset paper --recipe quick
  python -m pipelines.train_skyreconnet --preset foreground
  python -m pipelines.train_skyreconnet --data dust_patches.npy
  python -m pipelines.train_skyreconnet --score --mask galactic --test-maps 200
"""

import argparse
from pathlib import Path

from pipelines import command
from pipelines.command import positive_float, positive_int
from resunet_cmb.common.outputs import claim, run_folder

SHIPPED = Path("shipped")
PRESET_CHANGES = {
    "width": "first filters (fast: 4, or 16 with --data; paper, foreground: 16; quick: 12)",
    "kernel_size": "side of the convolutions (default 3)",
    "batch_size": "maps a step (fast: 1 to 8; paper: 25; quick: 1; foreground: 8)",
    "epochs": "most epochs (fast: 10; paper: 10,000; quick: 16; foreground: 15)",
    "steps_per_epoch": "steps between validations",
}


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("train_skyreconnet", __doc__)
    add = parser.add_argument
    add("--preset", choices=["fast", "paper", "foreground"], default="fast", help="default: fast")
    command.add_recipe(parser)
    add(
        "--mask",
        metavar="circles|galactic|planck|FILE",
        help="the mask to train for and score on (default: the fast network trains on varied "
        "masks and is scored on circles, the paper's discs); planck is downloaded once",
    )
    add("--mask-column", metavar="NAME", help="if that file holds several")
    add(
        "--data",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="your own whole HEALPix maps or 2-D images (FITS, npy, or a folder of them), "
        "or one .h5 or .tfrecord dataset",
    )
    add("--nside", type=positive_int, help="of the simulated skies (default 64)")
    for name, text in PRESET_CHANGES.items():
        add(f"--{name.replace('_', '-')}", type=positive_int, help=text)
    add("--minutes", type=positive_float, help="stop training after this long")
    add("--test-maps", type=positive_int, default=20, help="maps to score on (default 20)")
    add(
        "--score",
        type=Path,
        nargs="?",
        const=SHIPPED,
        metavar="MODEL",
        help="train nothing, and score a saved model (default: the shipped one) on simulated "
        "skies, or on the test split of --data",
    )
    add("--out", type=Path, metavar="DIR", help="default: a new folder under data/runs")
    command.add_seed(parser)
    command.add_long_run_options(parser)
    return parser


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    devices = command.chosen_devices(options)

    from pipelines.reports import TRAINING_OUTPUTS, report_fills
    from skyreconnet.training.run import Material, score_saved, train_and_score

    folder = run_folder(options.out, "train_skyreconnet")
    chosen = command.picked(options, "mask", "mask_column", "test_maps", "seed")
    material = Material(options.data, **chosen)
    if options.score is not None:
        outputs = [folder / name for name in TRAINING_OUTPUTS]
        with claim(*outputs, overwrite=options.overwrite):
            model = None if options.score is SHIPPED else options.score
            report_fills(score_saved(model, material), folder)
        command.report_written(*outputs)
        return
    with command.claim_run(options, folder, *TRAINING_OUTPUTS) as outputs:
        if scores := train_and_score(
            folder,
            material,
            recipe_name=options.recipe,
            devices=devices,
            changes=command.picked(options, *PRESET_CHANGES, "minutes"),
            **command.picked(options, "preset", "nside", "resume"),
        ):
            report_fills(scores, folder)
            command.report_written(*outputs)


if __name__ == "__main__":
    command.run(main)
