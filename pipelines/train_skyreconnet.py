"""Train an inpainting network, and score it on unseen maps beside the exact fill.

Examples:
  python -m pipelines.train_skyreconnet --out runs/fast
  python -m pipelines.train_skyreconnet --preset paper --mask planck
  python -m pipelines.train_skyreconnet --data dust_patches.npy
  python -m pipelines.train_skyreconnet --score --mask galactic --test-maps 200
"""

import argparse
from pathlib import Path

from pipelines import command
from pipelines.command import positive_float, positive_int
from resunet_cmb.common.outputs import require_free, run_folder

SHIPPED = Path("shipped")
PRESET_CHANGES = {
    "width": "filters at the U-Net's top level (fast: 4, or 16 with --data; paper: 16)",
    "kernel_size": "side of the convolutions (default 3)",
    "batch_size": "maps a step (fast: 1 to 8; paper: 25)",
    "epochs": "most epochs (fast: 10; paper: 10,000)",
    "steps_per_epoch": "steps between validations",
}


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = command.make_parser("train_skyreconnet", __doc__)
    add = parser.add_argument
    add("--preset", choices=["fast", "paper"], default="fast", help="default: fast")
    add(
        "--mask",
        metavar="circles|galactic|planck|FILE",
        help="the mask to train for and score on (default: the fast network trains on varied "
        "masks and is scored on circles, the paper's discs); planck is downloaded once",
    )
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
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    folder = run_folder(options.out, "train_skyreconnet")
    names = ["scores.json", "summary.png"]
    if options.score is None:
        names = ["model.keras", "history.csv", *names]
    outputs = [folder / name for name in names]
    devices = command.chosen_devices(options)
    if devices.is_chief:
        require_free(*outputs, overwrite=command.may_replace(options, folder))

    from skyreconnet.network.run import score_saved, train_and_score

    shared = {
        "mask_name": options.mask,
        "data_paths": options.data,
        "test_maps": options.test_maps,
        "seed": options.seed,
    }
    if options.score is None:
        changes = {name: getattr(options, name) for name in (*PRESET_CHANGES, "minutes", "nside")}
        scores = train_and_score(
            folder,
            preset=options.preset,
            resume=options.resume,
            devices=devices,
            **shared,
            **changes,
        )
    else:
        scores = score_saved(folder, None if options.score is SHIPPED else options.score, **shared)
    if scores is not None:
        print(scores.table())
        command.report_written(*outputs)


if __name__ == "__main__":
    command.run(main)
