"""Draw a paper's figures from simulations and a model, and save the numbers behind each.

Examples:
  python -m pipelines.figures resunet
  python -m pipelines.figures resunet --preset paper
  python -m pipelines.figures skyreconnet 7 11 --mask planck --full --pdf
  python -m pipelines.figures resunet 5 --out my_figures --redraw --overwrite
"""

import argparse
from importlib import import_module
from pathlib import Path

from pipelines import command
from pipelines.command import positive_int
from resunet_cmb.common.outputs import claim, run_folder

PACKAGES = {"resunet": "resunet_cmb.figures", "skyreconnet": "skyreconnet.figures"}


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("figures", __doc__)
    add = parser.add_argument
    add("paper", choices=list(PACKAGES))
    add("numbers", type=int, nargs="*", metavar="NUMBER", help="default: all the paper's figures")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under data/runs")
    networks = parser.add_mutually_exclusive_group()
    networks.add_argument(
        "--preset",
        choices=["paper"],
        help="the shipped copies of the paper's own architecture (default: our networks)",
    )
    networks.add_argument(
        "--model",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="your own models",
    )
    add("--count", type=positive_int, help="skies for each curve")
    add("--full", action="store_true", help="as many skies as the paper used")
    add("--mask", metavar="planck|galactic|FILE", help="skyreconnet's Galactic mask")
    add("--mask-column", metavar="NAME", help="if that file holds several")
    add("--pdf", action="store_true", help="write PDF as well as PNG")
    add("--redraw", action="store_true", help="draw again from the numbers in --out")
    command.add_seed(parser)
    return parser


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    if options.mask and options.paper != "skyreconnet":
        raise ValueError("--mask is for skyreconnet's figures only.")
    if options.redraw and options.out is None:
        raise ValueError("--redraw needs --out, the folder that holds the numbers.")

    from resunet_cmb.common.plotting import load_numbers, picture, save_numbers

    paper = import_module(PACKAGES[options.paper])
    chosen = list(dict.fromkeys(options.numbers or paper.FIGURES))
    if not set(chosen) <= set(paper.FIGURES):
        raise ValueError(f"That paper has figures 1 to {max(paper.FIGURES)}.")
    folder = run_folder(options.out, f"figures-{options.paper}")
    formats = ["png", "pdf"] if options.pdf else ["png"]
    suffixes = formats if options.redraw else [*formats, "npz"]
    outputs = [folder / f"figure_{number}.{suffix}" for number in chosen for suffix in suffixes]
    with claim(*outputs, overwrite=options.overwrite):
        if not options.redraw:
            sizes = command.picked(options, "count", "full", "seed", "preset")
            mask = command.picked(options, "mask", "mask_column") if options.mask else {}
            study = paper.study(models=options.model, **sizes, **mask)
        for number in chosen:
            figure, stem = paper.FIGURES[number], folder / f"figure_{number}"
            print(f"Figure {number}: {figure.title}", flush=True)
            if not options.redraw:
                save_numbers(stem.with_suffix(".npz"), figure.compute(study))
            numbers = load_numbers(stem.with_suffix(".npz"))
            for suffix in formats:
                with picture(stem.with_suffix(f".{suffix}"), figure.size) as canvas:
                    figure.draw(canvas, numbers)
    command.report_written(*outputs)


if __name__ == "__main__":
    command.run(main)
